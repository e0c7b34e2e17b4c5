"""Reading the texts of an embedding directory's rows back from the inputs of dump-embeddings."""

from collections.abc import Collection, Sequence
from pathlib import Path

import numpy as np

from megatron_ext.base.config_values import build_config
from megatron_ext.base.embedding_config import DumpConfig
from megatron_ext.embedding.inputs import find_inputs, open_corpus
from megatron_ext.embedding.reader import Embeddings
from megatron_ext.tokenization.tokenizer import Tokenizer
from megatron_ext.tokenization.unknown_tokens import StrideSampler
from megatron_ext.utils.errors import UserError


class PassageReader:
    """Reads texts by row, and verifies that they are the texts that were embedded.

    Args:
        embeddings: The embedding directory.
        paths: Replaces the recorded --input, unless it is empty.
        tokenizer: The embedder's tokenizer, which decodes the chunks of an indexed dataset.
        flag: The flag that requires the texts, for error messages.
    """

    def __init__(
        self, embeddings: Embeddings, paths: Sequence[Path], tokenizer: Tokenizer, flag: str
    ) -> None:
        self._embeddings = embeddings
        self._tokenizer = tokenizer
        stored = embeddings.inputs or {}
        paths = paths or [Path(path) for path in stored.get("input", ())]
        if not paths:
            raise UserError(
                f"{flag} needs the texts, and {embeddings.directory} does not record their "
                "files. Pass --corpus, or repeat its dump-embeddings command, which keeps the "
                "vectors."
            )
        values = stored | {"input": tuple(paths), "output": embeddings.directory}
        self._config = build_config(DumpConfig, values)
        try:
            self._corpus = open_corpus(find_inputs(self._config), self._config, tokenizer)
        except UserError as error:
            raise UserError(f"{flag} needs the texts; see --corpus. {error}") from None
        self._input_sizes, _ = self._corpus.scan_records(len(embeddings), StrideSampler())
        if sum(self._input_sizes) < len(embeddings):
            raise self._create_mismatch_error()

    def read_texts(self, rows: Collection[int]) -> dict[int, str]:
        """Return the text of each of `rows`. Each block that has one of them is read."""
        sorted_rows = np.unique(list(rows))

        def select_rows(start: int, stop: int) -> list[int]:
            return sorted_rows[slice(*sorted_rows.searchsorted([start, stop]))].tolist()

        digests = self._embeddings.texts_digests
        blocks = [block for block in digests if select_rows(block.start, block.stop)]
        digests_by_stop = {block.stop: digests[block] for block in blocks}
        texts = {}
        for part in self._corpus.read_slices(blocks, self._input_sizes):
            if digests_by_stop.get(part.stop, part.texts_digest) != part.texts_digest:
                raise self._create_mismatch_error()
            for row in select_rows(part.start, part.stop):
                text = part.texts[row - part.start]
                texts[row] = text if isinstance(text, str) else self._tokenizer.decode(text)
        return texts

    def _create_mismatch_error(self) -> UserError:
        return UserError(
            f"The texts or ids in {', '.join(map(str, self._config.input[:3]))} differ from those "
            f"of {self._embeddings.directory}. Pass the original files as --corpus, or run "
            "dump-embeddings again."
        )
