"""Flags shared by the commands that run a saved model."""

from dataclasses import dataclass

from megatron_ext.base.flags import Config, flag
from megatron_ext.utils.errors import UserError


@dataclass(frozen=True, kw_only=True)
class DtypeConfig(Config):
    """The compute dtype for inference. The default is float32."""

    bf16: bool = flag(False, "Compute in bfloat16")
    fp16: bool = flag(False, "Compute in float16")

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.bf16 and self.fp16:
            raise UserError("Pass only one of --bf16 and --fp16.")

    @property
    def dtype_name(self) -> str:
        return "bfloat16" if self.bf16 else "float16" if self.fp16 else "float32"


# The fields of ParallelConfig that also apply to inference.
LAYOUT_FLAGS = (
    "tensor_model_parallel_size",
    "pipeline_model_parallel_size",
    "device",
    "distributed_backend",
    "distributed_timeout_minutes",
)


@dataclass(frozen=True, kw_only=True)
class LoadConfig(DtypeConfig):
    """The model to load, and its compute dtype."""

    load: str = flag(help="A native or Megatron-LM checkpoint, or a Hugging Face name or directory")


@dataclass(frozen=True, kw_only=True)
class QuantizableLoadConfig(LoadConfig):
    """The model to load, and its compute dtype, for the commands that support int8."""

    int8: bool = flag(False, "Multiply matrices in int8 on a CPU: faster, and approximate")

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.int8 and (self.bf16 or self.fp16):
            raise UserError("Pass only one of --int8, --bf16 and --fp16.")

    @property
    def precision_name(self) -> str:
        """The precision of the GEMMs: "int8", or `dtype_name`."""
        return "int8" if self.int8 else self.dtype_name
