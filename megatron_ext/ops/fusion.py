"""Kernel fusion with `torch.compile` on GPUs. CPUs run eagerly: compiling gives no speedup."""

import functools
import warnings
from collections.abc import Callable
from typing import Any, cast

import torch


def compile_on_gpu[FunctionT: Callable[..., Any]](function: FunctionT) -> FunctionT:
    """Decorate `function` to run compiled when its first argument is a CUDA tensor.

    Dimension 0 of every tensor is dynamic, so one compilation serves all row counts.
    """

    @functools.cache
    def get_compiled_function() -> Callable[..., Any]:
        # Inductor recommends TF32, which would lose fp32 precision.
        warnings.filterwarnings("ignore", "TensorFloat32")
        return torch.compile(function)

    @functools.wraps(function)
    def dispatch_call(*arguments: Any) -> Any:
        if torch.compiler.is_compiling() or not arguments[0].is_cuda:
            return function(*arguments)
        compiled_function = get_compiled_function()
        for argument in arguments:
            if isinstance(argument, torch.Tensor):
                torch._dynamo.maybe_mark_dynamic(argument, 0)
        return compiled_function(*arguments)

    return cast(FunctionT, dispatch_call)
