"""Embedding texts in memory."""

from collections import deque
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace
from functools import cached_property, partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from megatron_ext.base.data_config import TokenizerConfig
from megatron_ext.base.embedding_config import EmbedderConfig
from megatron_ext.base.model_config import NO_OVERRIDES, ModelOverrides
from megatron_ext.base.parallel_config import ParallelConfig
from megatron_ext.embedding.batches import Batcher, BatchPlan, WindowBatch
from megatron_ext.embedding.corpus import Corpus, CorpusSlice
from megatron_ext.embedding.encoders import HuggingFaceEncoder, PackedEncoder
from megatron_ext.embedding.inputs import TextDataset
from megatron_ext.embedding.output_head import OutputHead, compute_layers_digest
from megatron_ext.embedding.schema import SettingKey
from megatron_ext.embedding.vector_config import resolve_vector_config
from megatron_ext.embedding.windows import Windower
from megatron_ext.inference.concurrency import map_batches
from megatron_ext.ops.copies import to_device, to_host
from megatron_ext.parallel.mesh import Mesh
from megatron_ext.parallel.p2p import connect_adjacent_stages
from megatron_ext.utils.errors import UserError
from megatron_ext.utils.log import ANY_RANK, get_logger

logger = get_logger(__name__)


@dataclass(frozen=True)
class EmbeddedSlice:
    """A corpus slice and its vectors, whose device-to-host copy may still be in progress."""

    corpus_slice: CorpusSlice
    overlong_count: int  # texts longer than the sequence length
    wait_for_copy: Callable[[], Tensor]

    def get_vectors(self) -> np.ndarray:
        """Wait for the copy and return [texts, dimension]. Raises if a vector is not finite."""
        vectors = self.wait_for_copy().numpy()
        is_finite = np.isfinite(vectors).all(1)
        if not is_finite.all():
            raise UserError(
                f"The vector of row {self.corpus_slice.start + is_finite.argmin()} is not finite. "
                "Remove --fp16 and --output-dtype float16, which can overflow, or check the "
                "model's weights."
            )
        return vectors


class BertEmbedder:
    """Computes one vector per text.

    In a distributed job, all ranks of a model replica must make the same calls.

    Args:
        config: The embedding settings, or only the model's name or path.
        parallel: The parallel layout and the device.
        tokenizer: The tokenizer for a checkpoint that stores none, such as Megatron-LM's.
        overrides: Model settings that a Megatron-LM checkpoint does not store.
        single_process: Whether to run in this process only, even within a distributed job.
    """

    def __init__(
        self,
        config: EmbedderConfig | str | Path,
        parallel: ParallelConfig | None = None,
        tokenizer: TokenizerConfig | None = None,
        overrides: ModelOverrides = NO_OVERRIDES,
        single_process: bool = False,
    ) -> None:
        if not isinstance(config, EmbedderConfig):
            config = EmbedderConfig(load=str(config))
        self.config = config
        self.mesh = Mesh(parallel or ParallelConfig(), single_process)
        self._previous_stage, self._next_stage = connect_adjacent_stages(self.mesh)
        is_packed = config.bert_embedder_type == "megatron"
        encoder_class = PackedEncoder if is_packed else HuggingFaceEncoder
        self.encoder = encoder_class(config, self.mesh, tokenizer or TokenizerConfig(), overrides)
        self.vector_config = resolve_vector_config(
            config,
            self.encoder.sentence_settings,
            self.encoder.max_positions,
            self.encoder.position_type,
        )
        settings = self.encoder.sentence_settings
        self._output_layers = settings.output_layers if settings else ()
        pooled_dimension = self.encoder.hidden_size * len(self.vector_config.pooling)
        self._head = OutputHead(self._output_layers, pooled_dimension, config.load)
        self._head.to(self.mesh.device)
        self.dimension = self._head.dimension
        self.set_prompt(self.vector_config.prompt)

    def set_prompt(self, prompt: str) -> None:
        """Use `prompt` as the prefix of all further texts."""
        self.vector_config = replace(self.vector_config, prompt=prompt)
        self._windower = Windower(self.encoder.tokenizer, self.vector_config)
        self._batcher = Batcher(self._windower, self.mesh.device, self.config.micro_batch_size)
        vars(self).pop("identity", None)  # the cached value includes the prompt

    @cached_property
    def identity(self) -> dict[str, Any]:
        """The model and embedding settings that determine the vectors, keyed by `SettingKey`."""
        identity = {
            SettingKey.EMBEDDER_TYPE: self.config.bert_embedder_type,
            SettingKey.WEIGHTS: self.encoder.compute_weights_digest(),
            SettingKey.ARCHITECTURE: self.encoder.describe_architecture(),
            SettingKey.TOKENIZER: self.encoder.tokenizer.encoding_fingerprint,
            SettingKey.PRECISION: self.config.precision_name,
            **self.vector_config.to_settings(),
        }
        if self._output_layers:
            identity[SettingKey.OUTPUT_LAYERS] = compute_layers_digest(self._output_layers)
        return identity

    @property
    def is_output_rank(self) -> bool:
        """Whether this is the one rank of its replica that writes the vectors."""
        return self._next_stage is None and self.mesh.tensor.rank == 0

    def embed_text(self, text: str) -> np.ndarray:
        """Return the float32 vector [dimension] of `text`."""
        return self.embed_text_dataset([text])[0]

    def embed_text_dataset(self, text_dataset: Any) -> np.ndarray:
        """Return the float32 vectors [texts, dimension] on every rank of the replica.

        Args:
            text_dataset: A sequence of strings, or of dicts with a "text" key.
        """
        text_count = len(text_dataset)
        corpus = Corpus([TextDataset(text_dataset)])
        slices = corpus.read_slices([range(text_count)], [text_count], self.mesh.device.type)
        vectors = np.empty((text_count, self.dimension), np.float32)
        overlong_count = 0
        # Launch the next slice before waiting for this one, so that the device stays busy.
        for embedded in _delay_by_one(self.embed_slices(slices)):
            rows = slice(embedded.corpus_slice.start, embedded.corpus_slice.stop)
            vectors[rows] = embedded.get_vectors()
            overlong_count += embedded.overlong_count
        if self._next_stage:
            vectors = self._next_stage.receive()[0].cpu().numpy()
        if self._previous_stage:
            self._previous_stage.send(torch.from_numpy(vectors))
            self._previous_stage.flush()
        if overlong_count and self.is_output_rank:
            logger.info(self.describe_overlong_texts(overlong_count), extra=ANY_RANK)
        return vectors

    def embed_slices(
        self,
        slices: Iterator[CorpusSlice],
        dtype: torch.dtype = torch.float32,
        advance_progress: Callable[[float], None] = lambda text_count: None,
    ) -> Iterator[EmbeddedSlice]:
        """Embed `slices` without synchronizing the device. Only the last pipeline stage yields.

        Reading and tokenizing each run ahead in a background thread.

        Args:
            slices: The corpus slices to embed.
            dtype: The dtype of the vectors.
            advance_progress: Called after each batch with its approximate number of texts.
        """
        planned_slices = (
            (corpus_slice, self._plan_batches(corpus_slice)) for corpus_slice in _prefetch(slices)
        )
        # Collectives must run in order, and a `transformers` model may not be thread-safe.
        is_thread_safe = self.mesh.size == self.mesh.data_size and not self.encoder.pads_batches
        run_batches = partial(map_batches, device=self.mesh.device) if is_thread_safe else map
        for corpus_slice, plan in _prefetch(planned_slices):
            window_vectors = []
            for batch_vectors in run_batches(self._embed_batch, plan.batches):
                window_vectors += batch_vectors
                advance_progress(len(corpus_slice.texts) / len(plan.batches))
            if window_vectors:
                text_bags = to_device(plan.text_bags, self.mesh.device)
                vectors = self._head(text_bags.reduce(torch.cat(window_vectors)))
                if self.vector_config.normalize:
                    vectors = F.normalize(vectors)
                yield EmbeddedSlice(corpus_slice, plan.overlong_count, to_host(vectors.to(dtype)))
        if self._next_stage:
            self._next_stage.flush()

    def describe_overlong_texts(self, count: int) -> str:
        """Return the log message for `count` texts that exceeded the sequence length."""
        subject = f"{count:,} text(s) over {self.vector_config.seq_length} tokens"
        if self.vector_config.long_texts == "windows":
            return f"{subject} were embedded in windows."
        return f"{subject} were truncated. Pass --long-texts windows to embed them in full."

    def _plan_batches(self, corpus_slice: CorpusSlice) -> BatchPlan:
        windows = self._windower.create_windows(corpus_slice.texts)
        return self._batcher.plan_batches(windows, self.encoder.pads_batches)

    @torch.no_grad()
    def _embed_batch(self, batch: WindowBatch) -> list[Tensor]:
        """Return a list with the pooled windows on the last stage, and an empty list elsewhere."""
        batch = to_device(batch, self.mesh.device)
        received = self._previous_stage.receive()[0] if self._previous_stage else None
        hidden = self.encoder(batch, received)
        if self._next_stage:
            self._next_stage.send(hidden)
            return []
        hidden = hidden.float()
        return [torch.cat([bags.reduce(hidden) for bags in batch.pooling_bags], dim=1)]


def _prefetch[T](items: Iterator[T], depth: int = 2) -> Iterator[T]:
    """Yield `items`, which a background thread computes up to `depth` items ahead."""
    with ThreadPoolExecutor(1) as executor:
        futures = deque(executor.submit(next, items, None) for _ in range(depth))
        while (item := futures.popleft().result()) is not None:
            futures.append(executor.submit(next, items, None))
            yield item


def _delay_by_one[T](items: Iterator[T]) -> Iterator[T]:
    """Yield each item only after the following item has been computed."""
    pending: list[T] = []
    for item in items:
        yield from pending
        pending = [item]
    yield from pending
