"""Converting a loaded model's weights to the fastest format for inference."""

import torch
from torch import nn

from megatron_ext.models.block import Block
from megatron_ext.models.stack import Stack
from megatron_ext.ops.int8 import Int8Weight
from megatron_ext.ops.int8_gemm import FloatGemm, select_gemm_class
from megatron_ext.ops.matmul import prepack_weight
from megatron_ext.parallel import ColumnParallelLinear, RowParallelLinear
from megatron_ext.utils.errors import UserError
from megatron_ext.utils.log import get_logger

logger = get_logger(__name__)

# The expected number of tokens in a batch. oneDNN selects a weight layout for it.
_EXPECTED_ROW_COUNT = 2048


def prepare_for_inference[ModuleT: nn.Module](model: ModuleT, *, int8: bool = False) -> ModuleT:
    """Freeze `model`, and prepack or quantize the linear layers of its encoder blocks, in place.

    Embeddings, heads and decoder blocks are unchanged. Afterwards the model can only run forward:
    it cannot be trained, saved, cast or moved.

    Args:
        model: Any module with loaded weights, such as a pipeline stage or a range of layers.
        int8: Whether to quantize the layers. The model must be in fp32 on a CPU.

    Returns:
        `model`.

    Raises:
        UserError: `int8` is set, and the model or its device or layout does not support it.
    """
    model.eval().requires_grad_(False)
    layers = [
        layer
        for block in model.modules()
        if isinstance(block, Block) and not block.is_decoder
        for layer in block.modules()
        if isinstance(layer, ColumnParallelLinear | RowParallelLinear)
    ]
    # A pipeline stage may hold an empty stack.
    if int8 and not any(isinstance(module, Stack | Block) for module in model.modules()):
        raise UserError("--int8 applies only to transformer models. Remove --int8.")
    if int8 and select_gemm_class() is FloatGemm:
        logger.warning("This CPU has no fast int8 GEMM, so --int8 is slower than the default.")
    for layer in layers:
        if isinstance(layer.weight, Int8Weight):  # from an earlier call
            continue
        if int8:
            check_int8_support(layer.weight.device, layer.group.size)
            weight = Int8Weight(layer.weight.data)
            del layer.weight
            layer.weight = weight  # type: ignore[assignment]
        elif not layer.weight.is_mkldnn:
            prepacked = prepack_weight(layer.weight.data, _EXPECTED_ROW_COUNT)
            if prepacked.is_mkldnn:
                layer.weight = nn.Parameter(prepacked, requires_grad=False)
    return model


def check_int8_support(device: torch.device, tensor_parallel_size: int = 1) -> None:
    """Raise a `UserError` unless `--int8` can run on `device` with `tensor_parallel_size` ranks."""
    if device.type != "cpu":
        raise UserError("--int8 runs only on a CPU. Add --device cpu, or use --bf16 on a GPU.")
    if tensor_parallel_size > 1:
        # Each rank would quantize its own input features, so the layout would change the result.
        raise UserError(
            f"--int8 does not support --tensor-model-parallel-size={tensor_parallel_size}. Use "
            "data or pipeline parallelism instead."
        )
