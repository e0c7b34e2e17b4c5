"""The transformer block that every model uses.

Shapes: T tokens, D hidden size, H heads on this rank, K head size, F MLP units on this rank.
"""

from dataclasses import dataclass
from functools import partial
from typing import Any, Protocol

from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from megatron_ext.base.model_config import ModelConfig
from megatron_ext.data.bert_batch import OutputRows
from megatron_ext.models import dropout
from megatron_ext.models.disentangled import DisentangledAttention, RelativeInputs
from megatron_ext.ops.attention import Queries, attention
from megatron_ext.ops.residual import Branch, Norm, add_and_norm
from megatron_ext.ops.rotary import apply_rotary_embedding
from megatron_ext.ops.segments import Segments
from megatron_ext.parallel import ColumnParallelLinear, RowParallelLinear, TensorGroup

# Dropout depends only on explicit seeds, so recomputation needs no RNG state.
_run_with_recomputation = partial(checkpoint, use_reentrant=False, preserve_rng_state=False)


@dataclass(frozen=True)
class EncoderOutput:
    """The input of cross-attention: all of the encoder's rows, replicated across tensor ranks."""

    hidden_states: Tensor
    segments: Segments


class KeyValueCache(Protocol):
    """Attention over cached keys and values, for generation. Both methods return [T, H x K]."""

    def attend_to_past(self, block: Block, qkv_TH3K: Tensor) -> Tensor: ...

    def attend_to_source(self, block: Block, q_THK: Tensor) -> Tensor: ...


@dataclass(frozen=True)
class BlockInput:
    """A block's inputs, other than the hidden state."""

    segments: Segments
    positions: Tensor  # [T]
    seeds: Tensor | None = None  # a row of `derive_dropout_seeds`; None disables dropout
    kept: OutputRows | None = None  # if set, the block returns only these rows
    encoder_output: EncoderOutput | None = None  # for a decoder block
    position_bias: Tensor | RelativeInputs | None = None  # from `Stack.create_position_bias`
    cache: KeyValueCache | None = None  # replaces `segments`, `encoder_output` and the bias

    def get_seed(self, site: int) -> Tensor | None:
        """Return the dropout seed for `site`, an index constant of `models.dropout`."""
        return None if self.seeds is None else self.seeds[site]


class Block(nn.Module):
    """Self-attention, cross-attention in a decoder, and an MLP.

    The forward pass has four steps: `run_self_attention`, `project_attention_output`,
    `run_mlp_up` and `run_mlp_down`. Sharded inference runs the steps separately. A subclass may
    override each step, `create_mlp` and `run_steps`.

    Args:
        config: The model's architecture.
        layer: The block's index. Decoder block indices start at `config.num_layers`.
        group: The tensor-parallel group.
        recompute: The activation recomputation granularity: "full", "selective" or None.
    """

    def __init__(
        self, config: ModelConfig, layer: int, group: TensorGroup, recompute: str | None = None
    ) -> None:
        super().__init__()
        self.config = config
        self.group = group
        self.recompute = recompute
        self.is_decoder = layer >= config.num_layers
        self.window = None if self.is_decoder else config.get_window(layer)
        window_base = config.window_rotary_base if self.window is not None else None
        self.rotary_base = window_base or config.rotary_base
        self._attention_weights_dropout = config.get_dropout("attention_weights")
        self._attention_output_dropout = config.get_dropout("attention_output")
        self._mlp_activation_dropout = config.get_dropout("mlp_activation")
        self._mlp_output_dropout = config.get_dropout("mlp_output")

        hidden_size = config.hidden_size
        projection_size = config.num_attention_heads * config.head_size
        bias = not config.disable_bias_linear
        has_norm = layer > 0 or not config.skip_first_norm
        self.attention_norm = create_norm(config) if has_norm else None
        # The rows are ordered [heads, 3, head size], so that equal shards hold entire heads.
        self.qkv = ColumnParallelLinear(hidden_size, 3 * projection_size, group, bias)
        is_disentangled = config.disentangled_terms and not self.is_decoder
        self.disentangled = DisentangledAttention(config, group) if is_disentangled else None
        self.attention_output = RowParallelLinear(projection_size, hidden_size, group, bias)
        if self.is_decoder:
            self.cross_norm = create_norm(config)
            self.cross_query = ColumnParallelLinear(hidden_size, projection_size, group, bias)
            self.cross_key_value = ColumnParallelLinear(
                hidden_size, 2 * projection_size, group, bias
            )
            self.cross_output = RowParallelLinear(projection_size, hidden_size, group, bias)
        self.mlp_norm = create_norm(config)
        self.create_mlp(hidden_size)

    def create_mlp(self, input_size: int) -> None:
        """Create `mlp_up`, with `input_size` inputs, and `mlp_down`."""
        config = self.config
        bias = not config.disable_bias_linear
        # A gated MLP's gate and up rows alternate, so that equal shards hold entire pairs.
        up_size = config.mlp_size * (2 if config.gated_mlp else 1)
        self.mlp_up = ColumnParallelLinear(input_size, up_size, self.group, bias)
        self.mlp_down = RowParallelLinear(config.mlp_size, config.hidden_size, self.group, bias)

    def forward(self, x_TD: Tensor, inputs: BlockInput) -> Tensor:
        if self.recompute == "full":
            return _run_with_recomputation(self.run_steps, x_TD, inputs)
        return self.run_steps(x_TD, inputs)

    def run_steps(self, x_TD: Tensor, inputs: BlockInput) -> Tensor:
        """Run the four steps in order. Full recomputation wraps this method."""
        x_TD, context = self.run_self_attention(x_TD, inputs)
        x_TD, mlp_input_TD = self.project_attention_output(x_TD, context, inputs)
        return self.run_mlp_down(x_TD, self.run_mlp_up(mlp_input_TD), inputs)

    def run_self_attention(self, x_TD: Tensor, inputs: BlockInput) -> tuple[Tensor, Tensor]:
        """Run self-attention. Return the residual stream and the heads' [T, H x K] output."""
        config = self.config
        x_TD, input_TD = add_and_norm(x_TD, None, None if config.post_norm else self.attention_norm)
        qkv_TH3K = self.qkv(input_TD).unflatten(1, (-1, 3, config.head_size))
        if config.position_embedding_type == "rope":
            qkv_TH3K = apply_rotary_embedding(qkv_TH3K, inputs.positions, self.rotary_base)
        if inputs.cache:
            return x_TD, inputs.cache.attend_to_past(self, qkv_TH3K)
        if not inputs.kept:
            return x_TD, self._attend_to_all_rows(qkv_TH3K, inputs)

        kept_indices = inputs.kept.indices
        x_TD = self.group.scatter_to_sequence_parallel_region(
            self.group.gather_from_sequence_parallel_region(x_TD).index_select(0, kept_indices)
        )
        if self.window is not None or inputs.position_bias is not None:
            # The window and bias depend on the query position, so select rows after attention.
            return x_TD, self._attend_to_all_rows(qkv_TH3K, inputs).index_select(0, kept_indices)
        q_TH1K, kv_TH2K = qkv_TH3K.split([1, 2], dim=2)
        queries = Queries(q_TH1K.squeeze(2).index_select(0, kept_indices), inputs.kept.segments)
        seed = inputs.get_seed(dropout.ATTENTION_WEIGHTS)
        return x_TD, self._run_attention(seed, kv_TH2K, inputs.segments, queries)

    def project_attention_output(
        self, x_TD: Tensor, context: Tensor, inputs: BlockInput
    ) -> tuple[Tensor, Tensor]:
        """Apply the attention output projection, then a decoder's cross-attention.

        Returns:
            The residual stream, and the MLP's input.
        """
        probability = self._attention_output_dropout
        branch = _create_branch(
            self.attention_output, context, probability, inputs.get_seed(dropout.ATTENTION_OUTPUT)
        )
        if not self.is_decoder:
            return self._add_residual(x_TD, branch, self.attention_norm, self.mlp_norm)
        x_TD, input_TD = self._add_residual(x_TD, branch, self.attention_norm, self.cross_norm)
        q_THK = self.cross_query(input_TD).unflatten(1, (-1, self.config.head_size))
        if inputs.cache:
            context = inputs.cache.attend_to_source(self, q_THK)
        else:
            assert inputs.encoder_output
            context = self._run_attention(
                inputs.get_seed(dropout.CROSS_WEIGHTS),
                self.project_encoder_output(inputs.encoder_output.hidden_states),
                inputs.encoder_output.segments,
                Queries(q_THK, inputs.segments),
            )
        branch = _create_branch(
            self.cross_output, context, probability, inputs.get_seed(dropout.CROSS_OUTPUT)
        )
        return self._add_residual(x_TD, branch, self.cross_norm, self.mlp_norm)

    def project_encoder_output(self, encoder_states: Tensor) -> Tensor:
        """Return the [T, H, 2, K] cross-attention keys and values of an encoder's output."""
        keys_and_values = self.cross_key_value.apply_to_replicated(encoder_states)
        return keys_and_values.unflatten(1, (-1, 2, self.config.head_size))

    def run_mlp_up(self, input_TD: Tensor) -> Tensor:
        """Apply the MLP's first linear layer and its activation. Return [T, F]."""
        return self.mlp_up(input_TD, self.config.activation, self.config.gated_mlp)

    def run_mlp_down(self, x_TD: Tensor | None, up_TF: Tensor, inputs: BlockInput) -> Tensor:
        """Apply the MLP's second linear layer, and add the residual `x_TD` unless it is None."""
        if self._mlp_activation_dropout:
            # MLP units are sharded across tensor ranks, as attention heads are.
            seed = dropout.derive_secondary_seed(inputs.get_seed(dropout.ATTENTION_WEIGHTS))
            up_TF = dropout.apply_dropout(up_TF, self._mlp_activation_dropout, seed)
        branch = _create_branch(
            self.mlp_down, up_TF, self._mlp_output_dropout, inputs.get_seed(dropout.MLP_OUTPUT)
        )
        return self._add_residual(x_TD, branch, self.mlp_norm, None)[0]

    def _attend_to_all_rows(self, qkv_TH3K: Tensor, inputs: BlockInput) -> Tensor:
        """Return the [T, H x K] self-attention output for every query."""
        seed = inputs.get_seed(dropout.ATTENTION_WEIGHTS)
        if self.disentangled is None:
            return self._run_attention(
                seed,
                qkv_TH3K,
                inputs.segments,
                causal=self.is_decoder,
                bias=inputs.position_bias,
                window=self.window,
            )
        embedding_seed = dropout.derive_secondary_seed(inputs.get_seed(dropout.ATTENTION_OUTPUT))
        arguments = (qkv_TH3K, self.qkv, inputs.position_bias, seed, embedding_seed)
        if self.recompute == "selective":
            return _run_with_recomputation(self.disentangled, *arguments)
        return self.disentangled(*arguments)

    def _run_attention(self, seed: Tensor | None, *arguments: Any, **options: Any) -> Tensor:
        run = partial(
            attention,
            scale=self.config.attention_scale,
            dropout=self._attention_weights_dropout,
            seed=seed,
            **options,
        )
        if self.recompute == "selective":
            return _run_with_recomputation(run, *arguments).flatten(1)
        return run(*arguments).flatten(1)

    def _add_residual(
        self, x_TD: Tensor | None, branch: Branch, norm: Norm | None, next_norm: Norm | None
    ) -> tuple[Tensor, Tensor]:
        """Add `branch` to `x_TD`, fused with `norm` (post-norm) or `next_norm` (pre-norm).

        Returns:
            The residual stream, and the next sublayer's input.
        """
        if not self.config.post_norm:
            return add_and_norm(x_TD, branch, next_norm)
        _, x_TD = add_and_norm(x_TD, branch, norm)
        return x_TD, x_TD


def create_norm(config: ModelConfig, size: int | None = None) -> Norm:
    """Create the normalization layer that `config` selects. `size` defaults to the hidden size."""
    size = size or config.hidden_size
    if config.normalization == "RMSNorm":
        return nn.RMSNorm(size, config.norm_epsilon)
    return nn.LayerNorm(size, config.norm_epsilon, bias=not config.disable_bias_norm)


def _create_branch(
    linear: RowParallelLinear, x: Tensor, dropout_probability: float, seed: Tensor | None
) -> Branch:
    """Apply `linear`, leaving its bias and the dropout to the fused residual kernel."""
    if linear.fuses_bias:
        return Branch(linear(x), None, dropout_probability, seed)
    return Branch(linear(x, add_bias=False), linear.bias, dropout_probability, seed)
