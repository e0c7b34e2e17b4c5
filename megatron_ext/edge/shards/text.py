"""Shards of any text encoder that the loader opens, with or without the head of a task.

Shapes: T packed tokens, D hidden size.
"""

from dataclasses import replace

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from megatron_ext.base.embedding_config import EmbedderConfig, Pooling
from megatron_ext.checkpoint import HEADS, ModelSource
from megatron_ext.checkpoint.source import get_shapes
from megatron_ext.edge.inputs.task_records import TaskReader
from megatron_ext.edge.inputs.texts import EmbeddingReader
from megatron_ext.edge.shards.base import Shard, ShardedModel
from megatron_ext.edge.shards.blocks import (
    BlockShard,
    compute_positions,
    group_weights_by_layer,
    load_weight_subset,
)
from megatron_ext.embedding.batches import create_pooling_bags
from megatron_ext.embedding.output_head import OutputHead
from megatron_ext.embedding.vector_config import VectorConfig, resolve_vector_config
from megatron_ext.embedding.windows import Windower
from megatron_ext.models import StageModel
from megatron_ext.ops.copies import to_device
from megatron_ext.parallel import Stage
from megatron_ext.tasks.encoder_task import ShardableTask
from megatron_ext.tasks.loading import EMBEDDER_TASK, find_task_record, restore_task
from megatron_ext.utils.errors import UserError


def can_shard(source: ModelSource) -> bool:
    """Return whether `source` outputs an embedding, or is an encoder with a task's head."""
    if not _has_task_head(source):
        return True
    task, _ = restore_task(source, {})
    return isinstance(task, ShardableTask) and not source.config.decoder_num_layers


def _has_task_head(source: ModelSource) -> bool:
    record = find_task_record(source)
    return record is not None and record.name != EMBEDDER_TASK


class TextShard(BlockShard):
    """A range of a text encoder's layers.

    Attributes:
        vector_config: The pooling and normalisation options for the hidden states.
        prompt_token_count: The number of leading tokens per text that are excluded from pooling.
        output_head: The layers of a sentence-transformers model that follow pooling.
        task: The task whose head produces the outputs, or None for an embedding.
    """

    vector_config: VectorConfig
    output_head: OutputHead
    task: ShardableTask | None
    prompt_token_count = 0

    def embed_inputs(self, *inputs: Tensor) -> tuple[Tensor, Tensor]:
        token_ids, token_types, lengths = inputs
        positions = compute_positions(lengths.cpu().numpy()).to(self.device)
        word_embeddings_TD = self.model.words(token_ids)
        x_TD = self.model.embeddings(word_embeddings_TD, positions, token_types.int(), None)
        return x_TD, lengths

    def apply_head(self, x_TD: Tensor, lengths: np.ndarray) -> Tensor:
        if self.task and self.task.output_level != "sample":
            return self.task.apply_head(self.model, x_TD)
        pooled = x_TD if self.head_token_count else self._pool_tokens(x_TD, lengths)
        if self.task:
            return self.task.apply_head(self.model, pooled.to(self.dtype))
        if not self.model.config.bert_no_binary_head:
            return self.model.pooler(pooled).tanh()
        pooled = self.output_head(pooled.float())
        return F.normalize(pooled) if self.vector_config.normalize else pooled

    def _pool_tokens(self, x_TD: Tensor, lengths: np.ndarray) -> Tensor:
        """Concatenate each text's vectors from all pooling modes."""
        vectors = []
        for mode in self.vector_config.pooling:
            bags = create_pooling_bags(mode, lengths, self.prompt_token_count)
            vectors.append(to_device(bags, self.device).reduce(x_TD.float()))
        return torch.cat(vectors, 1)


class ShardedEncoder(ShardedModel):
    """The encoder of `source`, followed by its task's head, its pooler, or token pooling."""

    def __init__(self, source: ModelSource) -> None:
        config = source.config
        self.name = source.name
        self.weights = source.weights
        self.labels = config.labels or None
        task_reader = TaskReader(source) if _has_task_head(source) else None
        task = task_reader and task_reader.task
        assert task is None or isinstance(task, ShardableTask)
        self._task = task
        if not task and any(name.startswith(("classifier.", "qa_")) for name in self.weights):
            raise UserError(
                f"The head of {self.name} is not supported. Pass a model for sequence "
                "classification, token classification or question answering, or a bare encoder."
            )
        sentence_settings = None if task else source.sentence_settings
        self._output_layers = sentence_settings.output_layers if sentence_settings else ()
        has_pooler = not (task or sentence_settings) and "pooler.weight" in self.weights
        pools_first_token = config.classifier_pooling == "cls" if task else has_pooler
        pooling: Pooling = "cls" if pools_first_token else "mean"
        vector_config = resolve_vector_config(
            EmbedderConfig(load=self.name, pooling=None if sentence_settings else pooling),
            sentence_settings,
            config.max_position_embeddings,
            config.position_embedding_type,
        )
        self.vector_config = replace(vector_config, drops_endoftext=False)
        self.reader = task_reader or EmbeddingReader(source, self.vector_config)

        encoder_config = replace(
            config.without_decoder(),
            num_tokentypes=config.token_types,
            no_lm_head=True,
            bert_no_binary_head=not has_pooler,
        )
        kind = "bert" if config.decoder_num_layers else source.architecture.kind
        architecture = replace(source.architecture, kind=kind, config=encoder_config)
        self.source = replace(source, architecture=architecture)
        shapes = {
            name: shape
            for name, shape in get_shapes(self._build_on_meta().named_parameters()).items()
            if not name.startswith("sentence_head.")
        }
        source.check_shapes(shapes, HEADS)
        self.layer_weight_names = group_weights_by_layer(shapes, encoder_config)

    def _build_on_meta(self) -> StageModel:
        if self._task is None:
            return self.source.build_on_meta()
        with torch.device("meta"):
            return self._task.create_model(self.source.config, Stage())

    def _build_shard(
        self, layer_indices: range, device: torch.device, dtype: torch.dtype, int8: bool
    ) -> Shard:
        model = self._build_on_meta()
        names = self.list_weight_names(layer_indices)
        load_weight_subset(model, self.weights, names, device, dtype, prepacks=not int8)
        config = self.vector_config
        pools_tokens = self._task is None or self._task.output_level == "sample"
        reads_only_first_token = pools_tokens and config.pooling == ("cls",) and config.pools_prompt
        shard = TextShard(
            model, layer_indices, 1 if reads_only_first_token else None, device, dtype
        )
        shard.vector_config = config
        shard.task = self._task
        pooled_dimension = model.config.hidden_size * len(config.pooling)
        shard.output_head = OutputHead(self._output_layers, pooled_dimension, self.name).to(device)
        if not config.pools_prompt:
            shard.prompt_token_count = Windower(self.source.tokenizer, config).unpooled_token_count
        return shard
