"""A masked language model made of megatron-core's layers, trained with `pretrain()`.

    pip install '.[megatron]'
    torchrun --standalone --nproc_per_node 2 examples/pretrain_megatron_core.py \
        --tensor-model-parallel-size 2 --data-path corpus.jsonl --bert-no-binary-head ...
"""

from collections.abc import Sequence

import torch.nn.functional as F
from megatron.core.tensor_parallel import (
    ColumnParallelLinear,
    RowParallelLinear,
    VocabParallelEmbedding,
)
from torch import Tensor, nn

from megatron_ext import pretrain
from megatron_ext.data.bert_batch import BertBatch, pack_bert_batch
from megatron_ext.data.samples import Sample
from megatron_ext.models import ModelConfig, StageModel
from megatron_ext.ops.attention import attention
from megatron_ext.parallel import Stage, vocab_parallel_cross_entropy
from megatron_ext.parallel.megatron_core import layer_options
from megatron_ext.tasks.bert import dataset_provider
from megatron_ext.training.task import Job


class Layer(nn.Module):
    def __init__(self, config: ModelConfig, stage: Stage) -> None:
        super().__init__()
        self.head_size, width = config.head_size, config.hidden_size
        heads_width = config.num_attention_heads * config.head_size
        column = layer_options(stage)
        row = column | {"bias": True, "input_is_parallel": True, "skip_bias_add": False}
        self.attention_norm, self.mlp_norm = nn.LayerNorm(width), nn.LayerNorm(width)
        self.qkv = ColumnParallelLinear(width, 3 * heads_width, **column)
        self.projection = RowParallelLinear(heads_width, width, **row)
        self.up = ColumnParallelLinear(width, config.mlp_size, **column)
        self.down = RowParallelLinear(config.mlp_size, width, **row)

    def forward(self, x: Tensor, batch: BertBatch) -> Tensor:
        qkv, _ = self.qkv(self.attention_norm(x))
        context = attention(qkv.unflatten(1, (-1, 3, self.head_size)), batch.segments)
        x = x + self.projection(context.flatten(1))[0]
        return x + self.down(F.gelu(self.up(self.mlp_norm(x))[0]))[0]


class MaskedLm(StageModel):
    def __init__(self, config: ModelConfig, stage: Stage) -> None:
        super().__init__(config, stage)
        width, options = config.hidden_size, layer_options(stage)
        # These layers split evenly. Pad alike for every tensor size, or checkpoints would differ.
        rows = -(-config.vocab_size // 128) * 128
        self.words = VocabParallelEmbedding(rows, width, **options)
        self.positions = nn.Embedding(config.max_position_embeddings, width)
        self.layers = nn.ModuleList(Layer(config, stage) for _ in range(config.num_layers))
        self.norm = nn.LayerNorm(width)
        self.output = ColumnParallelLinear(
            width, rows, skip_weight_param_allocation=True, **options
        )

    def forward(self, batch: BertBatch) -> Tensor:
        """This rank's columns of the masked tokens' logits."""
        x = self.words(batch.tokens) + self.positions(batch.positions)
        for layer in self.layers:
            x = layer(x, batch)
        return self.output(self.norm(x[batch.masked_rows]), weight=self.words.weight)[0]


def model_provider(job: Job, stage: Stage) -> MaskedLm:
    return MaskedLm(job.model, stage)


def get_batch(job: Job, samples: Sequence[Sample]) -> BertBatch:
    return pack_bert_batch(samples, job.packer)


def forward_step(job: Job, model: MaskedLm, batch: BertBatch, _: None) -> dict[str, Tensor]:
    losses = vocab_parallel_cross_entropy(model(batch), batch.masked_labels, model.stage.tensor)
    return {"lm_loss": losses.sum()}


if __name__ == "__main__":
    pretrain(dataset_provider, model_provider, get_batch, forward_step)
