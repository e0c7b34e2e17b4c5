"""Runs the Triton kernels in Triton's interpreter.

The interpreter is too slow for training runs. Unless EXACT_KERNELS is set, attention launches run
the CPU implementation with the same arguments, and the other kernels use larger tiles.
"""

import inspect
import os
import threading
from types import SimpleNamespace

import torch
from launches import launch_kernel, list_tensors, view_on_host
from torch.utils._pytree import tree_map_only
from triton.runtime import interpreter

from megatron_ext.ops.attention.cpu import compute_cpu_attention
from megatron_ext.ops.cuda import gelu, residual
from megatron_ext.ops.segments import AttentionPlan, Segments

_interpret = interpreter.GridExecutor.__call__
_interpreter_lock = threading.Lock()  # the interpreter keeps its grid in a global
_IS_EXACT = bool(os.environ.get("EXACT_KERNELS"))


def simulate_triton():
    patch = interpreter._patch_lang
    patched = set()

    def patch_once(function):  # patching on every call takes half of the interpreter's time
        if function.__module__ not in patched:
            patched.add(function.__module__)
            patch(function)
        return interpreter._LangPatchScope()

    interpreter._patch_lang = patch_once
    options = interpreter.InterpreterOptions(sanitize_overflow=False)
    interpreter.interpreter_builder.options = options
    interpreter.GridExecutor.__call__ = _launch_triton_kernel
    if not _IS_EXACT:
        gelu._TILE_ROWS = 64
        gelu._TILE_WIDTH = 256
        residual._TILE_ELEMENTS = 2**14


def _launch_triton_kernel(executor, *args, **kwargs):
    current_device = torch.device("cuda", torch.cuda.current_device())
    if other_devices := {tensor.device for tensor in list_tensors((args, kwargs))} - {
        current_device
    }:
        raise ValueError(
            f"{executor.fn.__name__} runs on {current_device}, not on {other_devices}."
        )
    args, kwargs = tree_map_only(torch.Tensor, view_on_host, (args, kwargs))
    storages = {
        _get_storage_address(tensor): _view_full_storage(tensor)
        for tensor in list_tensors((args, kwargs))
    }
    run = _run_cpu_attention if "CuSeqlensQ" in executor.arg_names and not _IS_EXACT else _interpret

    def run_kernel():
        # The interpreter cannot compute in bf16, so it gets copies in fp32.
        fp32_storages = {
            address: storage.float()
            for address, storage in storages.items()
            if storage.dtype == torch.bfloat16
        }

        def to_fp32_view(tensor):
            storage = fp32_storages.get(_get_storage_address(tensor), tensor)
            return storage.as_strided(tensor.shape, tensor.stride(), tensor.storage_offset())

        fp32_args, fp32_kwargs = tree_map_only(torch.Tensor, to_fp32_view, (args, kwargs))
        with _interpreter_lock:
            run(executor, *fp32_args, **fp32_kwargs)
        for address, storage in fp32_storages.items():
            storages[address].copy_(storage)

    launch_kernel(run_kernel, storages.values())


def _get_storage_address(tensor):
    return tensor.untyped_storage().data_ptr()


def _view_full_storage(tensor):
    return tensor.as_strided([tensor.untyped_storage().nbytes() // tensor.element_size()], [1], 0)


def _run_cpu_attention(executor, *args, num_stages):
    named_arguments = inspect.getcallargs(executor.fn, *args)
    arguments = SimpleNamespace(**named_arguments)
    queries = Segments.from_lengths(arguments.CuSeqlensQ.diff())
    keys = Segments.from_lengths(arguments.CuSeqlensK.diff())
    tiled_segments = keys if "GradK" in named_arguments else queries
    assert executor.grid[0] * arguments.TILE >= tiled_segments.max_seqlen, (
        "the grid does not cover all rows"
    )
    plan = AttentionPlan(
        queries,
        keys,
        arguments.WINDOW_LEFT,
        arguments.WINDOW_RIGHT,
        arguments.SCALE,
        arguments.DROPOUT_THRESHOLD,
        arguments.Seed,
    )
    with torch.inference_mode(False), torch.set_grad_enabled("GradOut" in named_arguments):
        names = [name for name in ("Q", "K", "V", "Bias") if named_arguments[name] is not None]
        inputs = {name: named_arguments[name].float().clone().requires_grad_() for name in names}
        positions = torch.arange(keys.max_seqlen)
        bias = inputs.get("Bias")
        bias = (
            None
            if bias is None
            else bias[:, arguments.max_distance + positions - positions[:, None]]
        )
        output = compute_cpu_attention(
            torch.stack([inputs["K"], inputs["V"]], 2), inputs["Q"], bias, plan
        )
        if output.requires_grad:
            output.backward(arguments.GradOut.float().clone())
    if "GradOut" not in named_arguments:
        arguments.Out.copy_(output)
    for name, tensor in inputs.items():
        if (target := named_arguments.get(f"Grad{name}")) is not None:
            (target[0] if name == "Bias" else target).copy_(tensor.grad)
