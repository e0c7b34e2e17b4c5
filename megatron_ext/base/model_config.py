"""A model's architecture. The defaults describe Megatron's BERT."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, fields, replace
from typing import Any, Literal, NamedTuple

from megatron_ext.base.flags import Config, flag
from megatron_ext.utils.errors import UserError
from megatron_ext.utils.log import get_logger

logger = get_logger(__name__)

Activation = Literal["gelu", "gelu_tanh", "relu", "silu"]
# bert: dense, activation, dropout, linear. roberta: dropout, then the bert head.
# modernbert: the masked-LM head's dense, activation and norm, then dropout and linear.
ClassifierHead = Literal["bert", "roberta", "modernbert"]
# The meaning of a model's `labels`. single_label is regression if there is only one label.
ProblemType = Literal[
    "single_label", "multi_label", "binary", "token_classification", "question_answering"
]
SPAN_LABELS = ("start", "end")  # the labels of a question-answering model
DropoutSite = Literal[
    "embeddings",
    "attention_weights",
    "attention_output",  # after the output projection, in cross-attention too
    "mlp_activation",  # between the MLP's two linear layers
    "mlp_output",
    "final_norm",  # on the output of each stack
    "pooler",  # before the dense layer of a `roberta` head
    "classifier",
    "token_head",
    "span_head",  # of a question-answering model
]
# Probabilities that replace `hidden_dropout` at one site, unless they are None.
_SITE_DROPOUT_FIELDS = {
    "embeddings": "embedding_dropout",
    "mlp_activation": "mlp_activation_dropout",
    "pooler": "pooler_dropout",
    "classifier": "classifier_dropout",
    "token_head": "token_head_dropout",
    "span_head": "span_head_dropout",
}
# The fields that affect only dropout.
DROPOUT_FIELDS = (
    "hidden_dropout",
    "attention_dropout",
    "hidden_dropout_sites",
    "attention_dropout_sites",
    *_SITE_DROPOUT_FIELDS.values(),
)
_TUPLE_FIELDS = (
    "global_attention_layers",
    "disentangled_terms",
    "hidden_dropout_sites",
    "attention_dropout_sites",
)


class LowRankProjection(NamedTuple):
    """The low-rank projection that split fine-tuning inserts into one encoder block."""

    method: Literal["svd", "bottleneck"]
    layer: int  # the block's index, from 1
    rank: int  # values per token after the projection

    @property
    def flags(self) -> str:
        """The command-line flags that select this projection."""
        return f"--split-method {self.method} --split-layer {self.layer} --split-rank {self.rank}"


@dataclass(frozen=True, kw_only=True)
class ModelConfig(Config):
    """A model's architecture and dropout. Checkpoints store every field under its name."""

    num_layers: int = flag(
        help="Number of transformer blocks in the encoder",
        aliases=("--encoder-num-layers",),
        minimum=1,
    )
    hidden_size: int = flag(help="Size of the hidden state", minimum=1)
    num_attention_heads: int = flag(help="Number of attention heads in each block", minimum=1)
    max_position_embeddings: int = flag(help="Maximum sequence length of the model", minimum=1)
    ffn_hidden_size: int | None = flag(
        None, "Intermediate size of the MLP (default: 4 x --hidden-size)", minimum=1
    )
    kv_channels: int | None = flag(
        None, "Size of each attention head (default: hidden size / heads)", minimum=1
    )
    bert_no_binary_head: bool = flag(
        False, "Train only the masked-LM loss, without the sentence-order head or token types"
    )
    num_tokentypes: int | None = flag(
        None, "Number of token types (default: 2, or 0 with --bert-no-binary-head)", minimum=0
    )

    normalization: Literal["LayerNorm", "RMSNorm"] = flag("LayerNorm", "Normalization layer")
    norm_epsilon: float = flag(
        1e-5, "Epsilon of the normalization layers", aliases=("--layernorm-epsilon",), minimum=0
    )
    post_norm: bool = flag(False, "Normalize after each residual sum, as the original BERT does")
    embedding_norm: bool = flag(False, "Normalize the embeddings")
    skip_first_norm: bool = flag(False, "Omit the first block's attention norm, as ModernBERT does")
    disable_bias_linear: bool = flag(False, "Omit the biases of linear layers")
    disable_bias_norm: bool = flag(False, "Omit the biases of normalization layers")
    activation: Activation = flag("gelu", "Activation of the MLP; gelu is the erf form")
    head_activation: Activation = flag("gelu", "Activation of the masked-LM head")
    gated_mlp: bool = flag(False, "Use a gated MLP, such as GeGLU or SwiGLU")

    embedding_size: int | None = None  # ELECTRA: the size of embeddings that are then projected
    scale_embeddings: bool = False  # multiply word embeddings by the square root of their size

    position_embedding_type: Literal["learned_absolute", "rope", "relative"] = flag(
        "learned_absolute", "Position encoding: learned absolute, rotary or T5's relative bias"
    )
    position_offset: int = flag(
        0, "Index of the first position embedding in use (RoBERTa: 2)", minimum=0
    )
    rotary_base: float = flag(10000.0, "Base of the rotary frequencies", minimum=1)
    window_rotary_base: float | None = flag(
        None, "Rotary base in sliding-window blocks (default: --rotary-base)", minimum=1
    )
    relative_attention_num_buckets: int = flag(
        32, "Number of distance buckets of the relative position bias", minimum=4
    )
    relative_attention_max_distance: int = flag(
        128, "Distance beyond which relative positions share one bucket", minimum=1
    )
    adds_relative_bias: bool = False  # MPNet: the relative bias in addition to learned positions
    # The position terms of DeBERTa's attention. In the encoder, they replace the relative bias.
    disentangled_terms: tuple[Literal["c2p", "p2c"], ...] = ()
    disentangled_max_distance: int = 0
    disentangled_buckets: int = 0  # logarithmic buckets on each side; 0 for one per distance
    disentangled_shares_qkv: bool = False  # project the relative embeddings with the QKV layer
    disentangled_norm: bool = False  # normalize the relative embeddings
    convolution_size: int = 0  # DeBERTa-v2: the kernel size of the first block's convolution
    convolution_activation: Literal["tanh", "gelu"] = "tanh"
    unscaled_attention: bool = flag(
        False, "Do not divide attention scores by the square root of the head size"
    )
    attention_window: int | None = flag(
        None, "Use sliding-window attention over this many tokens on each side", minimum=0
    )
    global_attention_every: int | None = flag(
        None, "With --attention-window, use full attention in blocks 0, N, 2N...", minimum=1
    )
    # The blocks with full attention, for a pattern that `global_attention_every` cannot describe.
    global_attention_layers: tuple[int, ...] = ()

    init_method_std: float = flag(0.02, "Standard deviation of the initial weights", minimum=0)
    hidden_dropout: float = flag(
        0.1,
        "Dropout probability of embeddings, hidden states and heads",
        minimum=0,
        exclusive_maximum=1,
    )
    attention_dropout: float = flag(
        0.1, "Dropout probability of attention weights", minimum=0, exclusive_maximum=1
    )
    # The sites of each dropout probability. Defaults match Megatron; model families override them.
    hidden_dropout_sites: tuple[DropoutSite, ...] = (
        "embeddings",
        "attention_output",
        "mlp_output",
        "classifier",
    )
    attention_dropout_sites: tuple[DropoutSite, ...] = ("attention_weights",)
    embedding_dropout: float | None = None  # None: `hidden_dropout`
    mlp_activation_dropout: float | None = None  # None: `hidden_dropout`
    pooler_dropout: float | None = None  # None: the classifier's
    classifier_dropout: float | None = None  # None: `hidden_dropout`
    token_head_dropout: float | None = None  # None: the classifier's
    span_head_dropout: float | None = None  # None: the classifier's in a modernbert head, else 0

    decoder_num_layers: int = flag(
        0, "Number of blocks in a new decoder (default: --num-layers)", minimum=0
    )
    untie_embeddings_and_output_weights: bool = flag(
        False, "Do not tie the decoder's output layer to the word embedding"
    )
    scale_logits: bool = flag(
        False, "Divide the decoder's logits by the square root of the hidden size"
    )
    separate_decoder_embeddings: bool = False  # the decoder has its own positions and their norm
    has_output_bias: bool = False  # a constant bias on the decoder's logits
    # BART: the token that precedes the input in the decoder of a classifier or a span head.
    decoder_start_id: int | None = None
    # An encoder-decoder's objective sets `no_lm_head` and `span_positions`.
    no_lm_head: bool = False
    span_positions: bool = False  # a second position embedding, for the index within each blank
    # A classifier's outputs, in order. A single label means regression.
    labels: tuple[str, ...] = ()
    problem_type: ProblemType = "single_label"
    classifier_pooling: Literal["cls", "mean", "last"] = "cls"
    pooled_token_id: int | None = None  # if set, "last" pooling reads this token's last occurrence
    # Set by the model's family. None, for a new model, is replaced with the default head.
    classifier_head: ClassifierHead | None = None
    # The activation after the dense layer of a `bert` or `roberta` head.
    classifier_activation: Activation | Literal["tanh"] = "tanh"
    # A regression model predicts its head's output x `regression_scale` + `regression_mean`.
    regression_mean: float = 0.0
    regression_scale: float = 1.0
    cut: LowRankProjection | None = None

    vocab_size: int  # rows of the word embedding; from the tokenizer or the loaded model

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.classifier_head is None:
            head = _choose_default_classifier_head(self.skip_first_norm, self.position_offset)
            object.__setattr__(self, "classifier_head", head)
        if not self.labels:  # the head was dropped
            object.__setattr__(self, "problem_type", "single_label")
        for name in _TUPLE_FIELDS:
            object.__setattr__(self, name, tuple(getattr(self, name)))  # JSON arrays load as lists
        self._check_constraints()

    def _check_constraints(self) -> None:
        if self.kv_channels is None and self.hidden_size % self.num_attention_heads:
            raise UserError(
                f"--num-attention-heads {self.num_attention_heads} does not divide --hidden-size "
                f"{self.hidden_size}. Change one of them, or pass --kv-channels."
            )
        if self.position_embedding_type == "rope" and self.head_size % 2:
            raise UserError(
                f"Rotary embeddings require an even --kv-channels, not {self.head_size}."
            )
        if self.skip_first_norm and self.post_norm:
            raise UserError(
                "--skip-first-norm requires a pre-norm model. Remove it or --post-norm."
            )
        has_output_option = self.untie_embeddings_and_output_weights or self.scale_logits
        if has_output_option and not self.decoder_num_layers:
            raise UserError(
                "--untie-embeddings-and-output-weights and --scale-logits require a decoder."
            )
        if self.relative_attention_max_distance <= self.relative_attention_num_buckets // 2:
            raise UserError(
                f"--relative-attention-max-distance {self.relative_attention_max_distance} must "
                "be greater than half of --relative-attention-num-buckets "
                f"{self.relative_attention_num_buckets}."
            )
        if self.global_attention_every and self.attention_window is None:
            raise UserError("--global-attention-every requires --attention-window.")
        if self.embedding_size and self.decoder_num_layers:
            raise UserError(
                f"A decoder cannot share word embeddings of size {self.embedding_size} with a "
                f"hidden size of {self.hidden_size}. Start from a model in which they are equal."
            )
        if self.convolution_size and self.cut and self.cut.layer == 1:
            raise UserError(
                f"{self.cut.flags} would narrow the block that has this model's convolution. Pass "
                "a later --split-layer."
            )

    @property
    def head_size(self) -> int:
        return self.kv_channels or self.hidden_size // self.num_attention_heads

    @property
    def word_size(self) -> int:
        """The size of the word, position and token-type embeddings."""
        return self.embedding_size or self.hidden_size

    @property
    def heads_read_decoder(self) -> bool:
        """Whether a head on the input's tokens reads the decoder's output, as in BART."""
        return self.decoder_start_id is not None and self.decoder_num_layers > 0

    @property
    def total_layers(self) -> int:
        return self.num_layers + self.decoder_num_layers

    @property
    def mlp_size(self) -> int:
        return self.ffn_hidden_size or 4 * self.hidden_size

    @property
    def token_types(self) -> int:
        """The number of token types, with the default of `num_tokentypes` resolved."""
        if self.num_tokentypes is not None:
            return self.num_tokentypes
        return 0 if self.bert_no_binary_head else 2

    @property
    def attention_scale(self) -> float:
        return 1.0 if self.unscaled_attention else self.head_size**-0.5

    def without_decoder(self) -> ModelConfig:
        """Return the config of this model's encoder."""
        return replace(
            self,
            decoder_num_layers=0,
            untie_embeddings_and_output_weights=False,
            scale_logits=False,
            span_positions=False,
            separate_decoder_embeddings=False,
            has_output_bias=False,
            decoder_start_id=None,
            classifier_pooling="cls" if self.heads_read_decoder else self.classifier_pooling,
        )

    def get_window(self, layer: int) -> int | None:
        """Return encoder block `layer`'s attention window, or None for full attention."""
        period = self.global_attention_every
        is_global = layer in self.global_attention_layers or (period and layer % period == 0)
        return None if is_global else self.attention_window

    def get_dropout(self, site: DropoutSite) -> float:
        """Return the dropout probability at `site`, or 0 if the model has no dropout at `site`."""
        if site in _SITE_DROPOUT_FIELDS:
            probability = getattr(self, _SITE_DROPOUT_FIELDS[site])
            if probability is not None:
                return probability
        is_modernbert_span_head = site == "span_head" and self.classifier_head == "modernbert"
        if site in ("pooler", "token_head") or is_modernbert_span_head:
            return self.get_dropout("classifier")
        if site in self.attention_dropout_sites:
            return self.attention_dropout
        return self.hidden_dropout if site in self.hidden_dropout_sites else 0.0

    def check_sequence_length(self, flag_name: str, length: int, model_name: str = "") -> None:
        """Validate `length` against this model's `max_position_embeddings` and position type."""
        check_sequence_length(
            flag_name,
            length,
            self.max_position_embeddings,
            self.position_embedding_type,
            model_name,
        )


def _choose_default_classifier_head(skip_first_norm: bool, position_offset: int) -> ClassifierHead:
    """Return the classifier head type of the built-in family that matches the architecture."""
    if skip_first_norm:
        return "modernbert"
    return "roberta" if position_offset else "bert"


def check_sequence_length(
    flag_name: str,
    length: int,
    position_count: int,
    position_type: str = "learned_absolute",
    model_name: str = "",
) -> None:
    """Validate the sequence length `length` against the model's `position_count`.

    A `length` above `position_count` raises `UserError` for learned position embeddings, and logs
    a warning for rotary embeddings, which extrapolate. Relative positions have no limit.

    Args:
        flag_name: The flag that set `length`.
        length: The maximum number of tokens in a sequence.
        position_count: The model's `max_position_embeddings`.
        position_type: The model's `position_embedding_type`.
        model_name: The name of a loaded model. Empty for a new model configured by flags.
    """
    if length <= position_count or position_type == "relative":
        return
    limit = f"the {position_count} positions of {model_name}"
    if not model_name:
        limit = f"--max-position-embeddings {position_count}"
    if position_type == "learned_absolute":
        raise UserError(f"{flag_name} {length} is beyond {limit}. Pass at most {position_count}.")
    logger.warning(f"{flag_name} {length} is beyond {limit}, so rotary positions extrapolate.")


class ModelOverrides(Mapping[str, Any]):
    """The fields of `ModelConfig` that were set explicitly, to apply to a stored or a new model.

    Setting `hidden_dropout` also resets a stored model's embedding and head dropout
    probabilities, so that `--hidden-dropout 0 --attention-dropout 0` disables all dropout.
    """

    def __init__(self, **values: Any) -> None:
        if unknown := values.keys() - {field.name for field in fields(ModelConfig)}:
            raise TypeError(f"ModelConfig has no field {', '.join(sorted(unknown))}.")
        if "hidden_dropout" in values:
            values = dict.fromkeys(_SITE_DROPOUT_FIELDS.values()) | values
        self._values = values

    def __getitem__(self, name: str) -> Any:
        return self._values[name]

    def __iter__(self) -> Iterator[str]:
        return iter(self._values)

    def __len__(self) -> int:
        return len(self._values)

    def with_values(self, **values: Any) -> ModelOverrides:
        """Return a copy in which `values` take precedence."""
        return ModelOverrides(**self._values | values)


NO_OVERRIDES = ModelOverrides()
