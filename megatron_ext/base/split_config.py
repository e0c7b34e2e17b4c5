"""Configuration of split fine-tuning: the split point, and the compression of its activations."""

from dataclasses import asdict, dataclass, replace
from typing import Literal

from megatron_ext.base.flags import Config, flag, format_flag_name
from megatron_ext.base.model_config import LowRankProjection, ModelConfig
from megatron_ext.utils.errors import UserError


@dataclass(frozen=True, kw_only=True)
class SplitConfig(Config):
    """Split point between the edge and the server, and compression of the exchanged tensors."""

    split_layer: int = flag(help="The last transformer block that runs on the edge, counted from 1")
    split_method: Literal["exact", "svd", "bottleneck"] = flag(
        "exact",
        "Tensor sent by the edge: the hidden state (exact), the output of a low-rank factor of the "
        "MLP (svd), or a learned projection of the hidden state (bottleneck)",
    )
    split_rank: int | None = flag(None, "Values sent per token with svd or bottleneck")
    split_bits: int = flag(
        0, "Bits per value of the activations sent; 0 disables quantization", minimum=0, maximum=16
    )
    split_gradient_bits: int | None = flag(
        None,
        "Bits per value of the gradients returned (default: --split-bits)",
        minimum=0,
        maximum=16,
    )

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.split_method != "exact" and self.split_rank is None:
            raise UserError(f"--split-method {self.split_method} requires --split-rank.")

    @property
    def gradient_bits(self) -> int:
        """--split-gradient-bits with its default resolved."""
        return self.split_bits if self.split_gradient_bits is None else self.split_gradient_bits

    @property
    def effective_flags(self) -> str:
        """The flags that take effect, formatted as on a command line."""
        values = asdict(self) | ({"split_rank": None} if self.split_method == "exact" else {})
        return " ".join(
            f"{format_flag_name(name)} {value}" for name, value in values.items() if value
        )

    def apply_to_model(self, model: ModelConfig) -> ModelConfig:
        """Return `model` with this split's low-rank projection, if its method has one.

        Raises:
            UserError: If `split_layer` or `split_rank` is out of range for `model`, or `model`
                already has a different projection.
        """
        if not 1 <= self.split_layer <= model.num_layers:
            raise UserError(
                f"--split-layer {self.split_layer} is out of range: the model has "
                f"{model.num_layers} blocks, so choose from 1 to {model.num_layers}."
            )
        is_svd = self.split_method == "svd"
        max_rank = min(model.hidden_size, model.mlp_size) if is_svd else model.hidden_size
        if self.split_rank is not None and not 1 <= self.split_rank <= max_rank:
            raise UserError(
                f"--split-rank {self.split_rank} is out of range for this model; choose from 1 "
                f"to {max_rank}."
            )
        projection = None
        if self.split_method != "exact" and self.split_rank:
            projection = LowRankProjection(self.split_method, self.split_layer, self.split_rank)
        if model.cut and model.cut != projection:
            raise UserError(f"The model was trained with {model.cut.flags}. Pass the same flags.")
        return replace(model, cut=projection)
