"""An encoder with a sequence classification or regression head."""

import math

import torch
import torch.nn.functional as F
from torch import Tensor

from megatron_ext.base.model_config import DropoutSite, ModelConfig
from megatron_ext.data.bert_batch import BertBatch
from megatron_ext.models.bert import BertModel
from megatron_ext.models.costs import count_block_multiplications, estimate_lookup_cost
from megatron_ext.models.dropout import apply_dropout, derive_dropout_seeds
from megatron_ext.models.text_model import LmHead
from megatron_ext.ops.segments import Segments
from megatron_ext.parallel import IGNORE_INDEX, ColumnParallelLinear, Stage, TensorGroup
from megatron_ext.parallel.shards import get_local_storage

# The initial weights of a multi-label output layer have this norm in each row. With the usual
# small weights, many steps pass before any logit is large enough to predict a label.
_MULTI_LABEL_ROW_NORM = 2.0


class ClassifierModel(BertModel):
    """One pipeline stage of a classifier. `logits` applies the head to the output of `forward`.

    `config.classifier_head` selects the head. It is the one that `transformers` uses for the
    encoder's family, so that the model can be exported. The arguments are those of `BertModel`.
    """

    def __init__(
        self, config: ModelConfig, stage: Stage | None = None, layers: range | None = None
    ) -> None:
        stage = stage or Stage()
        if layers is None and not config.heads_read_decoder:
            layers = select_stage_layers(config, stage, config.classifier_pooling == "cls")
        super().__init__(config, stage, layers)
        if not stage.is_last:
            return
        if config.classifier_head == "modernbert":  # initialized from the masked-LM head
            self.lm_head = LmHead(config, None)
        else:
            self.pooler = ColumnParallelLinear(config.hidden_size, config.hidden_size)
        self.classifier = ColumnParallelLinear(config.hidden_size, len(config.labels))

    def logits(self, hidden: Tensor, batch: BertBatch) -> Tensor:
        """Return fp32 [segments, labels] logits: a row for each sample, then padding rows."""
        return self.classify_pooled(pool_hidden_states(hidden, batch, self.config), batch)

    def classify_pooled(self, pooled: Tensor, batch: BertBatch | None = None) -> Tensor:
        """Return fp32 [samples, labels] logits.

        Args:
            pooled: [samples, hidden] pooled hidden states.
            batch: The source of the dropout seed. None disables dropout.
        """
        config = self.config
        if config.classifier_head == "roberta":
            pooled = apply_head_dropout(self, pooled, batch, "pooler", seed_index=0)
        if config.classifier_head == "modernbert":
            features = self.lm_head(pooled)
        elif config.classifier_activation == "tanh":
            features = self.pooler(pooled).tanh()
        else:
            features = self.pooler(pooled, config.classifier_activation)
        logits = self.classifier(apply_head_dropout(self, features, batch, "classifier")).float()
        if len(config.labels) > 1:
            return logits
        return logits * config.regression_scale + config.regression_mean

    def init_std(self, name: str) -> float:
        if name == "classifier.weight" and self.config.problem_type == "multi_label":
            return _MULTI_LABEL_ROW_NORM / math.sqrt(self.config.hidden_size)
        return super().init_std(name)

    def initialize(self, name: str, parameter: Tensor, seed: int) -> None:
        super().initialize(name, parameter, seed)
        if name == "classifier.bias" and self.config.problem_type == "multi_label":
            # Start from a prior of about two labels per sample, rather than half of all labels.
            get_local_storage(parameter).fill_(-math.log(len(self.config.labels) / 2))


def apply_head_dropout(
    model: BertModel,
    values: Tensor,
    batch: BertBatch | None,
    site: DropoutSite,
    seed_index: int = 1,
) -> Tensor:
    """Apply the dropout of `site` in a head. `seed_index` distinguishes the head's two masks."""
    if batch is None or (seed := model.get_dropout_seed(batch)) is None:
        return values
    # Use the seeds of a block after the last. The head is replicated, so all ranks share them.
    extra_layer = range(model.config.total_layers, model.config.total_layers + 1)
    seed = derive_dropout_seeds(seed, extra_layer, TensorGroup())[0, seed_index]
    return apply_dropout(values, model.config.get_dropout(site), seed)


def pool_hidden_states(hidden: Tensor, batch: BertBatch, config: ModelConfig) -> Tensor:
    """Return each segment's first row, last row or mean, as `config.classifier_pooling` selects."""
    if config.classifier_pooling == "mean":
        return _compute_segment_means(hidden, batch.segments)
    if config.classifier_pooling == "last":
        return hidden.index_select(0, _find_last_rows(batch, config.pooled_token_id))
    return hidden.index_select(0, batch.first_rows)


def label_loss(logits: Tensor, labels: Tensor) -> Tensor:
    """Return the summed cross entropy or, for a single output, the summed squared error.

    Args:
        logits: [rows, outputs].
        labels: [rows] class indices or regression targets. Padding rows, which hold `IGNORE_INDEX`
            or NaN respectively, add no loss.
    """
    if logits.shape[1] > 1:
        return F.cross_entropy(logits, labels, ignore_index=IGNORE_INDEX, reduction="sum")
    return (logits[:, 0] - labels).masked_fill(labels.isnan(), 0).square().sum()


def binary_label_loss(logits: Tensor, targets: Tensor) -> Tensor:
    """Return the binary cross entropy, averaged over the outputs and summed over the rows.

    Args:
        logits: [rows, outputs].
        targets: [rows, outputs] probabilities. Padding rows hold NaN, and add no loss.
    """
    losses = F.binary_cross_entropy_with_logits(logits, targets.nan_to_num(), reduction="none")
    return losses.masked_fill(targets.isnan(), 0).mean(1).sum()


def select_stage_layers(config: ModelConfig, stage: Stage, reads_first_token: bool) -> range:
    """Return the blocks of `stage` in a balanced partition of an encoder with a small head."""
    qkv_cost, other_cost = count_block_multiplications(config)
    costs = [float(qkv_cost + other_cost)] * config.num_layers
    if reads_first_token:  # the last block computes one row per sample
        costs[-1] -= other_cost
    costs[0] += estimate_lookup_cost(config)
    return stage.partition_layers(costs)[stage.index]


def _find_last_rows(batch: BertBatch, token_id: int | None) -> Tensor:
    """Return each segment's last row with `token_id`, or its last row if it has none."""
    boundaries = batch.segments.cu_seqlens
    last_rows = (boundaries[1:] - 1).clamp_min(0)
    if token_id is None:
        return last_rows
    rows = torch.arange(len(batch.tokens), device=boundaries.device)
    latest_matches = torch.where(batch.tokens == token_id, rows, -1).cummax(0).values
    matches = latest_matches.index_select(0, last_rows)
    return torch.where(matches >= boundaries[:-1], matches, last_rows)


def _compute_segment_means(hidden: Tensor, segments: Segments) -> Tensor:
    """Return each segment's mean row. Uses a matmul, as GPU scatter-add is nondeterministic."""
    rows = torch.arange(len(hidden), device=hidden.device)
    boundaries = segments.cu_seqlens[:, None]
    mask = ((rows >= boundaries[:-1]) & (rows < boundaries[1:])).float()
    return (mask @ hidden.float() / mask.sum(1, keepdim=True).clamp_min(1)).to(hidden.dtype)
