"""A masked language model built from megatron-core layers, trained with `pretrain()`.

    pip install '.[megatron]'
    NPROC_PER_NODE=2 examples/launch.sh examples/pretrain_megatron_core.py \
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
        self.head_size = config.head_size
        hidden_size = config.hidden_size
        projection_size = config.num_attention_heads * config.head_size
        column_options = layer_options(stage)
        row_options = column_options | {
            "bias": True,
            "input_is_parallel": True,
            "skip_bias_add": False,
        }
        self.attention_norm = nn.LayerNorm(hidden_size)
        self.mlp_norm = nn.LayerNorm(hidden_size)
        self.qkv = ColumnParallelLinear(hidden_size, 3 * projection_size, **column_options)
        self.projection = RowParallelLinear(projection_size, hidden_size, **row_options)
        self.up = ColumnParallelLinear(hidden_size, config.mlp_size, **column_options)
        self.down = RowParallelLinear(config.mlp_size, hidden_size, **row_options)

    def forward(self, x: Tensor, batch: BertBatch) -> Tensor:
        qkv, _ = self.qkv(self.attention_norm(x))
        context = attention(qkv.unflatten(1, (-1, 3, self.head_size)), batch.segments)
        x = x + self.projection(context.flatten(1))[0]
        return x + self.down(F.gelu(self.up(self.mlp_norm(x))[0]))[0]


class MaskedLm(StageModel):
    def __init__(self, config: ModelConfig, stage: Stage) -> None:
        super().__init__(config, stage)
        hidden_size = config.hidden_size
        options = layer_options(stage)
        # These layers need equal shards. Pad to the same size for every tensor-parallel size, so
        # that checkpoints load in any layout.
        padded_vocab_size = -(-config.vocab_size // 128) * 128
        self.words = VocabParallelEmbedding(padded_vocab_size, hidden_size, **options)
        self.positions = nn.Embedding(config.max_position_embeddings, hidden_size)
        self.layers = nn.ModuleList(Layer(config, stage) for _ in range(config.num_layers))
        self.norm = nn.LayerNorm(hidden_size)
        self.output = ColumnParallelLinear(
            hidden_size, padded_vocab_size, skip_weight_param_allocation=True, **options
        )

    def forward(self, batch: BertBatch) -> Tensor:
        """Return this rank's vocabulary shard of the logits of the masked tokens."""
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
