"""Generating text from text with a saved model."""

import math
from collections.abc import Iterable, Iterator
from itertools import islice
from pathlib import Path
from typing import NamedTuple, cast

import torch

from megatron_ext.base.decoding_config import DecodingConfig, GeneratorConfig
from megatron_ext.base.parallel_config import ParallelConfig
from megatron_ext.checkpoint import open_model
from megatron_ext.generation.batches import BATCH_LIMITS
from megatron_ext.generation.engine import generate_ids
from megatron_ext.generation.search import Hypothesis
from megatron_ext.generation.settings import DecodingSettings, resolve_source_settings
from megatron_ext.generation.texts import decode_target, encode_sources
from megatron_ext.models import GlmModel
from megatron_ext.parallel.mesh import Mesh
from megatron_ext.parallel.objects import all_gather_values
from megatron_ext.utils.errors import UnknownFamilyError, UserError
from megatron_ext.utils.log import get_logger

logger = get_logger(__name__)

# Batches that are read and sorted together, so that each batch has sources of similar length.
_BATCHES_PER_CHUNK = 8


class Generated(NamedTuple):
    """A generated text and its length-normalized log-probability."""

    text: str
    score: float


class TextGenerator:
    """Generates text with an encoder-decoder.

    In a distributed job, every rank must make the same calls, and gets the same results.

    Args:
        config: The model's settings, or only its name or path.
        parallel: The parallel layout and the device.
    """

    def __init__(
        self, config: GeneratorConfig | str | Path, parallel: ParallelConfig | None = None
    ) -> None:
        if not isinstance(config, GeneratorConfig):
            config = GeneratorConfig(load=str(config))
        self.config = config
        self.mesh = Mesh(parallel or ParallelConfig())
        try:
            source = self.mesh.run_rank_zero_first(lambda: open_model(config.load))
        except UnknownFamilyError as error:
            raise UserError(
                f"{error} Of those model types, only t5 and bart can generate."
            ) from None
        self.source = source
        model_config = source.config
        if not model_config.decoder_num_layers:
            raise UserError(
                f"--load {config.load} is an encoder with no decoder, so it cannot generate. Pass "
                "an encoder-decoder, or add a decoder to this model with finetune-seq2seq."
            )
        if model_config.labels:
            raise UserError(
                f"--load {config.load} has a head that predicts labels, so it cannot generate. Run "
                "it with infer, or train it with finetune-seq2seq first."
            )
        self.seq_length = config.seq_length or model_config.max_position_embeddings
        model_config.check_sequence_length("--seq-length", self.seq_length, config.load)
        self.mesh.config.check_model(model_config)
        tokenizer = self.mesh.run_rank_zero_first(lambda: source.tokenizer)
        self.tokenizer = tokenizer.with_special_token_parsing(config.parse_special_tokens)
        dtype = getattr(torch, config.dtype_name)
        self.stages = [
            cast(GlmModel, source.build(stage, self.mesh.device, dtype))
            for stage in self.mesh.get_stages(model_config.total_layers)
        ]

    def resolve_settings(self, decoding: DecodingConfig | None = None) -> DecodingSettings:
        """Return `decoding` with its unset fields taken from the model's generation settings."""
        return resolve_source_settings(decoding or DecodingConfig(), self.source)

    def generate(
        self, texts: Iterable[str], decoding: DecodingConfig | None = None
    ) -> list[Generated]:
        """Return one result per source text, in input order."""
        return list(self.stream(texts, decoding))

    def stream(
        self, texts: Iterable[str], decoding: DecodingConfig | None = None
    ) -> Iterator[Generated]:
        """Yield one result per source text, in input order, reading only a few batches ahead."""
        for results in self.stream_chunks(texts, decoding):
            yield from results

    def stream_chunks(
        self, texts: Iterable[str], decoding: DecodingConfig | None = None, start_index: int = 0
    ) -> Iterator[list[Generated]]:
        """Yield the results of each chunk of batches, for the `texts` from `start_index` on."""
        if isinstance(texts, str):
            raise UserError("texts must be an iterable of strings, such as [text], not a string.")
        settings = self.resolve_settings(decoding)
        max_new_tokens = settings.max_new_tokens
        max_hypotheses = BATCH_LIMITS[self.mesh.device.type].max_hypotheses
        batch_size = self.config.micro_batch_size or max(1, max_hypotheses // settings.beam_size)
        chunk_size = _BATCHES_PER_CHUNK * batch_size * self.mesh.data_size
        text_iterator = islice(texts, start_index, None)
        result_count = 0
        empty_count = 0
        truncated_count = 0
        unfinished_count = 0
        while chunk := list(islice(text_iterator, chunk_size)):
            sources, chunk_truncated_count = encode_sources(chunk, self.tokenizer, self.seq_length)
            results = []
            first_index = start_index + result_count
            for ids, score in self._generate_on_replicas(sources, settings, first_index):
                result_count += 1
                unfinished_count += len(ids) == max_new_tokens - (
                    settings.forced_last_id == settings.end_id
                )
                if not math.isfinite(score):
                    raise UserError(
                        f"No hypothesis for source {start_index + result_count:,} has a finite "
                        "score. Remove --fp16, which can overflow, lower --min-new-tokens, or "
                        "check the model's weights."
                    )
                results.append(Generated(decode_target(ids, self.tokenizer), score))
            yield results
            empty_count += sum(not text.strip() for text in chunk)
            truncated_count += chunk_truncated_count
        for count, description in [
            (empty_count, "source(s) were empty; each still has an output row"),
            (
                truncated_count,
                f"source(s) were truncated to {self.seq_length} tokens (--seq-length)",
            ),
            (
                unfinished_count,
                f"text(s) were stopped at {max_new_tokens} tokens (--max-new-tokens)",
            ),
        ]:
            if count:
                logger.info(f"{count:,} of {result_count:,} {description}.")

    def _generate_on_replicas(
        self, sources: list[list[int]], settings: DecodingSettings, first_number: int
    ) -> list[Hypothesis]:
        """Balance the replicas' load by assigning the length-sorted sources round-robin."""
        mesh = self.mesh
        sorted_indices = sorted(range(len(sources)), key=lambda index: len(sources[index]))
        local_indices = sorted_indices[mesh.data_rank :: mesh.data_size]
        hypotheses = generate_ids(
            self.stages,
            mesh,
            [sources[index] for index in local_indices],
            settings,
            self.tokenizer,
            self.config.micro_batch_size,
            [first_number + index for index in local_indices],
        )
        local_results = dict(zip(local_indices, hypotheses, strict=True))
        gathered = [local_results]
        if mesh.data_size > 1:
            gathered = all_gather_values(local_results, mesh.control_group)
        results = {index: result for part in gathered for index, result in part.items()}
        return [results[index] for index in range(len(sources))]
