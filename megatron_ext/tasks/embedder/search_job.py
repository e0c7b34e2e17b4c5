"""The `search` command: from a file of queries to a resumable file of results."""

from collections.abc import Iterator
from dataclasses import replace
from itertools import islice, tee
from pathlib import Path
from typing import Any

from megatron_ext.base.data_config import TokenizerConfig
from megatron_ext.base.model_config import ModelOverrides
from megatron_ext.base.retrieval_config import QueryConfig, SearchConfig
from megatron_ext.data.readers.field_values import convert_record_id
from megatron_ext.data.readers.records import RecordReader
from megatron_ext.embedding.blocks import list_block_paths
from megatron_ext.embedding.reader import Embeddings
from megatron_ext.embedding.schema import INDEX_FILE_NAME
from megatron_ext.tokenization.unknown_tokens import StrideSampler, check_unknown_text
from megatron_ext.utils.errors import UserError
from megatron_ext.utils.files import check_not_input
from megatron_ext.utils.log import get_logger
from megatron_ext.utils.progress import track_progress
from megatron_ext.utils.row_files import RowFile
from megatron_ext.utils.storage import hash_file

logger = get_logger(__name__)

_DEFAULT_QUERY_KEYS = ("query", "text")  # in order of preference


def search_to_file(
    config: SearchConfig,
    queries: QueryConfig,
    tokenizer: TokenizerConfig,
    overrides: ModelOverrides,
) -> None:
    """Write a row of results for each query, or resume an interrupted output.

    Args:
        config: The embedding directory and the search settings.
        queries: The queries and the output file.
        tokenizer: The tokenizer for a checkpoint that stores none.
        overrides: Model settings that a Megatron-LM checkpoint does not store.
    """
    # Read all queries first, so that a malformed record stops the run before it starts.
    sampler = StrideSampler(text for text, *_ in _read_queries(queries))
    if not sampler.item_count:
        raise UserError(f"--input {queries.input} holds no records.")
    embeddings = Embeddings(config.embeddings)
    for path in embeddings.directory / INDEX_FILE_NAME, *list_block_paths(embeddings.directory):
        check_not_input(queries.output_path, path, "a file in --embeddings")
    corpus_paths = config.corpus or map(Path, (embeddings.inputs or {}).get("input", ()))
    input_paths = [path for path in (queries.input, *corpus_paths) if path and path.is_file()]
    with RowFile(queries.output_path, input_paths) as output:
        # These import torch, which takes seconds, so the paths and queries are checked first.
        from megatron_ext.checkpoint.fingerprint import fingerprint_model
        from megatron_ext.tasks.embedder.search import Searcher

        searcher = Searcher(config, tokenizer, overrides)
        check_unknown_text(sampler.items, searcher.embedder.encoder.tokenizer, "the queries")
        start_index = output.resume_job(
            {
                "--embeddings": (embeddings.settings, list(embeddings.texts_digests.values())),
                "--reranker": searcher.reranker and fingerprint_model(searcher.reranker.source),
                "queries": (queries.input and hash_file(queries.input), queries),
                "flags": replace(config, load=None),
            }
        )
        records, id_records = tee(islice(_read_queries(queries), start_index, None))
        with track_progress("Searching", sampler.item_count - start_index, "queries") as advance:
            for rows in searcher.iterate_batches(text for text, *_ in records):
                output.write_rows(
                    {"id": record[1]} | row if queries.id_key else row
                    for row, record in zip(rows, id_records, strict=False)
                )
                advance(len(rows))
    if queries.output:
        logger.info(f"Wrote {sampler.item_count:,} row(s) to {queries.output}.")


def _read_queries(config: QueryConfig) -> Iterator[tuple[Any, ...]]:
    """Return each query's text, followed by its id if --id-key is set."""
    if not (path := config.input):
        return ((text,) for text in config.query)
    present_keys = (key for key in _DEFAULT_QUERY_KEYS if RecordReader(path, [key]).has_keys())
    # If the file has neither key, the reader's error lists the available keys.
    key = config.query_key or next(present_keys, _DEFAULT_QUERY_KEYS[0])
    keys = [key, config.id_key] if config.id_key else [key]
    reader = RecordReader(path, keys, raw_keys=set(keys) - {key})
    return ((text, *map(convert_record_id, ids)) for _, (text, *ids) in reader)
