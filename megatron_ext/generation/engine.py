"""Generating token ids from source ids, in any parallel layout."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from itertools import accumulate, chain

import numpy as np
import torch
from torch import Tensor

from megatron_ext.base.decoding_config import DecodingConfig
from megatron_ext.data.bert_batch import pack_bert_batch
from megatron_ext.data.packing import Packer
from megatron_ext.generation.batches import plan_batches
from megatron_ext.generation.decoder import StageDecoder
from megatron_ext.generation.logits_processor import LogitsProcessor
from megatron_ext.generation.pipeline_communicator import (
    PipelineCommunicator,
    get_pipeline_communicator,
)
from megatron_ext.generation.replay import lock_device
from megatron_ext.generation.search import BeamSearch, BeamUpdate, Hypothesis
from megatron_ext.generation.settings import DecodingSettings, resolve_settings
from megatron_ext.models import GlmModel
from megatron_ext.ops.copies import to_device
from megatron_ext.ops.matmul import use_prepacked_weights
from megatron_ext.ops.segments import Segments
from megatron_ext.parallel.mesh import Mesh
from megatron_ext.parallel.shards import get_local_storage
from megatron_ext.tokenization.tokenizer import Tokenizer

_MAX_PREPACKED_BYTES = 2**30  # a prepacked weight is an additional copy


@torch.no_grad()
def generate_ids(
    stages: Sequence[GlmModel],
    mesh: Mesh | None,
    sources: Sequence[Sequence[int]],
    config: DecodingConfig | DecodingSettings,
    tokenizer: Tokenizer,
    batch_size: int | None = None,
    source_indices: Sequence[int] | None = None,
) -> list[Hypothesis]:
    """Generate a target for each source. Every rank must call this.

    Args:
        stages: This rank's stages, in pipeline order. They must not be managed by FSDP2.
        mesh: The process groups, or None in a single process.
        sources: This replica's sources, from `encode_sources`. May be empty.
        config: The decoding settings. Unset fields of a `DecodingConfig` use the defaults of
            transformers; call `resolve_settings` to apply the model's generation settings.
        tokenizer: The model's tokenizer.
        batch_size: Sources per batch, or None to choose it for the device.
        source_indices: Each source's index in the complete input. The index seeds the source's
            sampling, so sampled text does not depend on how the input is partitioned among
            replicas.

    Returns:
        The best hypothesis of each source, in input order, on every rank of the replica.
    """
    if isinstance(config, DecodingConfig):
        config = resolve_settings(config, stages[0].config, tokenizer)
    engine = _Engine(stages, get_pipeline_communicator(mesh), config, tokenizer)
    source_numbers = source_indices or range(len(sources))
    lengths = [len(ids) for ids in sources]
    batches = plan_batches(lengths, stages[0], config.beam_size, config.max_new_tokens, batch_size)
    results: dict[int, Hypothesis] = {}
    with (
        lock_device(engine.device),
        _use_inference_settings(stages),
        use_prepacked_weights(_select_weights_to_prepack(stages)),
    ):
        for indices in batches:
            decoders = engine.encode_batch([sources[index] for index in indices])
            hypotheses = engine.decode_batch(decoders, [source_numbers[index] for index in indices])
            results.update(zip(indices, hypotheses, strict=False))  # empty except on last stage
            del decoders  # free the KV caches before the next batch allocates its own
    return engine.broadcast_results([results[index] for index in sorted(results)])


class _Engine:
    """Runs this rank's part of encoding and decoding, one batch at a time."""

    def __init__(
        self,
        stages: Sequence[GlmModel],
        communicator: PipelineCommunicator,
        settings: DecodingSettings,
        tokenizer: Tokenizer,
    ) -> None:
        model = stages[-1]
        self.stages = stages
        self.communicator = communicator
        self.settings = settings
        self.device = next(model.parameters()).device
        self.first_decoder_stage = model.decoder_start
        # Lower pipeline ranks hold only encoder stages, and proceed to the next batch immediately.
        decoder_stages = range(self.first_decoder_stage, model.stage.count)
        self.first_decoder_rank = min(index % communicator.size for index in decoder_stages)
        # Rows of the word embedding that have no token in the tokenizer.
        unassigned_ids = [i for i, token in enumerate(tokenizer.vocabulary) if not token]
        unassigned_ids += range(tokenizer.vocab_size, model.config.vocab_size)
        self.logits_processor = LogitsProcessor(settings, unassigned_ids, self.device)

    def encode_batch(self, sources: list[Sequence[int]]) -> list[StageDecoder]:
        """Run the encoder, and return a `StageDecoder` for each local stage with decoder blocks."""
        communicator = self.communicator
        lengths = [len(ids) for ids in sources]
        packer = Packer.for_device(self.device, max(lengths))
        batch = pack_bert_batch([{"tokens": np.array(ids)} for ids in sources], packer)
        batch, segments = to_device((batch, Segments.from_lengths(lengths)), self.device)
        decoders = []
        for model in self.stages:
            received = None if model.stage.is_first else communicator.receive_from_previous_stage()
            encoded = model.encode(batch, received)
            if not model.stage.is_last:
                communicator.send_to_next_stage(encoded)
            if model.stage.index >= self.first_decoder_stage:
                decoder = StageDecoder(
                    model, encoded, segments, self.settings.beam_size, self.settings.max_new_tokens
                )
                decoders.append(decoder)
        return decoders

    def decode_batch(
        self, decoders: list[StageDecoder], source_numbers: list[int]
    ) -> list[Hypothesis]:
        """Decode until every source is done. Only the last stage's rank returns hypotheses."""
        if not decoders:
            return []
        communicator = self.communicator
        last_model = self.stages[-1]
        search = BeamSearch(self.settings, self.logits_processor, source_numbers, self.device)
        shape = (len(source_numbers), self.settings.beam_size)
        tokens = torch.full(shape, self.settings.start_id, device=self.device)
        update = BeamUpdate(
            tokens, torch.zeros_like(tokens), torch.arange(len(tokens), device=self.device)
        )
        while len(update.kept_indices_B):
            for decoder in decoders:
                stage = decoder.model.stage
                is_first = stage.index == self.first_decoder_stage
                received = None if is_first else communicator.receive_from_previous_stage()
                hidden = decoder.decode_step(update, received)
                if not stage.is_last:
                    communicator.send_to_next_stage(hidden)
            if last_model.stage.is_last:
                # All tensor-parallel ranks have the same logits, so their searches agree.
                update = search.extend_hypotheses(last_model.compute_output_logits(hidden))
            update = BeamUpdate(
                *communicator.broadcast_from_last_rank(update, self.first_decoder_rank)
            )
        return search.results if last_model.stage.is_last else []

    def broadcast_results(self, results: list[Hypothesis]) -> list[Hypothesis]:
        """Return the last pipeline rank's `results` on every pipeline rank."""
        tensors: Sequence[Tensor] = (
            torch.tensor(list(chain.from_iterable(ids for ids, _ in results)), dtype=torch.int64),
            torch.tensor([len(ids) for ids, _ in results], dtype=torch.int64),
            torch.tensor([score for _, score in results]),
        )
        tensors = self.communicator.broadcast_from_last_rank(tensors)
        ids, lengths, scores = (tensor.cpu() for tensor in tensors)
        self.communicator.flush()
        rows = zip(ids.split(lengths.tolist()), scores.tolist(), strict=True)
        return [Hypothesis(row.tolist(), score) for row, score in rows]


def _select_weights_to_prepack(stages: Sequence[GlmModel]) -> list[Tensor]:
    """Return the matrices that every decoding step uses, up to `_MAX_PREPACKED_BYTES`."""
    last_model = stages[-1]
    prefixes: tuple[str, ...] = ("decoder.blocks.",)
    if last_model.stage.is_last:
        is_untied = last_model.config.untie_embeddings_and_output_weights
        prefixes += ("output." if is_untied else "words.",)
    weights = [
        get_local_storage(weight)
        for model in stages
        for name, weight in model.named_parameters()
        if weight.ndim == 2 and name.startswith(prefixes) and "cross_key_value" not in name
    ]
    cumulative_bytes = accumulate(weight.nbytes for weight in weights)
    return [
        weight
        for weight, byte_count in zip(weights, cumulative_bytes, strict=True)
        if byte_count <= _MAX_PREPACKED_BYTES
    ]


@contextmanager
def _use_inference_settings(stages: Sequence[GlmModel]) -> Iterator[None]:
    """Disable dropout, and sequence parallelism, which cannot shard an arbitrary row count."""
    group = stages[0].stage.tensor
    was_training = stages[0].training
    was_sequence_parallel = group.sequence_parallel
    group.sequence_parallel = False
    for model in stages:
        model.eval()
    try:
        yield
    finally:
        group.sequence_parallel = was_sequence_parallel
        for model in stages:
            model.train(was_training)
