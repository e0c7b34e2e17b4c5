"""Substitutes CPU operators for CUDA kernels, with CUDA's device and synchronization rules."""

import ctypes
import warnings
from functools import partial

import torch
import torch.nn.functional as F
from launches import launch_kernel, list_tensors, view_on_host
from torch.utils._pytree import tree_map_only

aten = torch.ops.aten
_library = torch.library.Library("aten", "IMPL")

_OPERATORS_WITHOUT_KERNELS = {
    *("empty", "empty_strided", "resize_", "set_", "is_set_to", "record_stream", "is_pinned"),
    *("_local_scalar_dense", "_efficientzerotensor"),
}
_INDEXING_OPERATORS = {"index", "_index_put_impl_"}
_SYNCHRONIZING_TAGS = {torch.Tag.dynamic_output_shape, torch.Tag.data_dependent_output}


def simulate_operators():
    cuda_only = {
        aten.addmm.dtype_out: _addmm_into_fp32,
        aten._foreach_norm.Scalar: _compute_accurate_norms,
        aten._softmax.default: partial(_softmax, torch.softmax),
        aten._log_softmax.default: partial(_softmax, torch.log_softmax),
        aten.cudnn_convolution.default: _cudnn_convolution,
        aten.cudnn_batch_norm.default: _cudnn_batch_norm,
        aten._scaled_dot_product_efficient_attention.default: _efficient_attention,
    }
    wrappers = {
        "copy_": _copy_tensor,
        "empty.memory_format": _allocate_poisoned,
        "empty_strided": _allocate_poisoned,
    }
    original_kernels = {
        name: torch.library.get_kernel(f"aten::{name}", "CUDA") for name in wrappers
    }
    with warnings.catch_warnings(action="ignore"):  # torch warns about replaced kernels
        for registered in torch._C._dispatch_get_registrations_for_dispatch_key("CUDA"):
            namespace, _, overload = registered.partition("::")
            name, _, variant = overload.partition(".")
            if namespace != "aten" or name in {*_OPERATORS_WITHOUT_KERNELS, "_foreach_copy_"}:
                continue
            operator = getattr(getattr(aten, name), variant or "default")
            if not operator.is_view:
                function = cuda_only.get(operator) or _resolve_scalar_overload(operator)
                _library.impl(overload, partial(_run_operator, operator, function), "CUDA")
        for name, wrapper in wrappers.items():
            _library.impl(name, partial(wrapper, original_kernels[name]), "CUDA", with_keyset=True)
        _library.impl("_foreach_copy_", _copy_tensors, "CUDA")
    for kernel in ("cudnn", "flash", "mem_efficient"):  # other libraries then use math attention
        getattr(torch.backends.cuda, f"enable_{kernel}_sdp")(False)


def _resolve_scalar_overload(operator):
    """A scalar passed as a tensor reaches Python as a number, which needs another overload."""
    return operator.overloadpacket if torch.Tag.pointwise in operator.tags else operator


def _run_operator(operator, function, *args, **kwargs):
    arguments = operator._schema.arguments
    named_arguments = (
        dict(zip((argument.name for argument in arguments), args, strict=False)) | kwargs
    )
    outputs = [a.name for a in arguments if a.alias_info and a.alias_info.is_write]
    device = _validate_devices(operator, named_arguments, outputs)
    if kwargs.get("generator"):
        kwargs["generator"] = _create_host_generator(kwargs["generator"])
    if kwargs.get("device"):
        kwargs["device"] = torch.device("cpu")

    written = list_tensors([named_arguments[name] for name in outputs])
    # A CPU scalar is read at launch time, so a graph keeps that value.
    host_tensors = {
        id(t): view_on_host(t) if t.is_cuda else t.clone() for t in list_tensors(named_arguments)
    }
    # An empty `out` is resized, which the CPU operator must do in its own memory.
    resized = [tensor for tensor in written if not tensor.numel()]
    host_tensors |= {id(tensor): host_tensors[id(tensor)].clone() for tensor in resized}
    args, kwargs = tree_map_only(
        torch.Tensor, lambda tensor: host_tensors[id(tensor)], (args, kwargs)
    )
    results = []

    def run_kernel():
        results[:] = [function(*args, **kwargs)]

    launch_kernel(run_kernel, [host_tensors[id(tensor)] for tensor in written if tensor.numel()])
    for tensor in resized:
        target = view_on_host(tensor.resize_(host_tensors[id(tensor)].shape))
        launch_kernel(partial(target.copy_, host_tensors[id(tensor)]), [target])
    originals = {id(host_tensors[id(tensor)]): tensor for tensor in written}
    result_indices = iter(range(len(list_tensors(results))))

    def to_device(result):
        result_index = next(result_indices)
        if id(result) in originals:
            return originals[id(result)]
        target = view_on_host(tensor := torch.empty_like(result, device=device))
        launch_kernel(lambda: target.copy_(list_tensors(results)[result_index]), [target])
        return tensor

    return tree_map_only(torch.Tensor, to_device, results[0])


def _validate_devices(operator, named_arguments, outputs):
    is_indexing = operator.overloadpacket.__name__ in _INDEXING_OPERATORS
    synchronizes = (
        not is_indexing
        and _SYNCHRONIZING_TAGS & set(operator.tags)
        and named_arguments.get("output_size") is None
    )
    for name, value in named_arguments.items():
        for tensor in list_tensors(value):
            if is_indexing and name == "indices":
                synchronizes = synchronizes or tensor.is_cpu or tensor.dtype == torch.bool
            elif tensor.is_cpu and (tensor.ndim or name in outputs):
                raise RuntimeError(f"{operator} runs on the GPU, but its `{name}` is on the CPU.")
            elif is_indexing and tensor.is_cpu:  # copying a CPU value synchronizes
                synchronizes = True
    devices = {tensor.device for tensor in list_tensors(named_arguments) if tensor.is_cuda}
    if len(devices) > 1:
        raise RuntimeError(f"{operator} received tensors on different GPUs.")
    device = devices.pop() if devices else named_arguments["device"]
    if synchronizes:
        torch.cuda.current_stream(device).synchronize()
    return device


def _create_host_generator(generator):
    if generator.device.type != "cuda":
        raise RuntimeError("A GPU operator cannot use a CPU generator.")
    generator.set_offset(generator.get_offset() + 4)
    return torch.Generator().manual_seed(hash((generator.initial_seed(), generator.get_offset())))


def _allocate_poisoned(original_empty, dispatch_keys, *args, **kwargs):
    """Fill new tensors with 0xFF, so that stale values in reused blocks cannot look valid."""
    tensor = original_empty.call_boxed(dispatch_keys, *args, **kwargs)
    ctypes.memset(tensor.data_ptr(), 0xFF, tensor.untyped_storage().nbytes())
    return tensor


def _copy_tensor(original_copy, dispatch_keys, target, source, non_blocking=False):
    if target.is_cuda and source.is_cuda:
        launch_kernel(
            partial(view_on_host(target).copy_, view_on_host(source)), [view_on_host(target)]
        )
        return target
    if torch.cuda.is_current_stream_capturing():
        raise RuntimeError("A graph would use the same host address at every replay.")
    return original_copy.call_boxed(dispatch_keys, target, source, non_blocking)


def _copy_tensors(targets, sources, non_blocking=False):
    """Like `copy_`, this supports copies between devices."""
    for target, source in zip(targets, sources, strict=True):
        target.copy_(source, non_blocking)


def _addmm_into_fp32(total, left, right, out_dtype, *, out):
    assert left.dtype == right.dtype and total.dtype == out.dtype == out_dtype == torch.float32
    return torch.addmm(total, left.float(), right.float(), out=out)


def _compute_accurate_norms(tensors, order=2, dtype=None):
    """A GPU uses a tree reduction, which is far more accurate than the CPU's sequential sum."""
    return [tensor.double().norm(order).to(dtype or tensor.dtype) for tensor in tensors]


def _softmax(function, x, dim, half_to_float):
    return function(x, dim, torch.float32 if half_to_float else None)


def _cudnn_convolution(
    x, weight, padding, stride, dilation, groups, _benchmark, _deterministic, allows_tf32
):
    if allows_tf32 and x.dtype == torch.float32:  # TF32 keeps 10 mantissa bits
        x, weight = ((t.view(torch.int32) + 2**12 & -(2**13)).view(t.dtype) for t in (x, weight))
    return F.conv2d(x, weight, None, stride, padding, dilation, groups)


def _cudnn_batch_norm(*arguments):
    return *torch.native_batch_norm(*arguments), torch.empty(0, dtype=torch.uint8)


def _efficient_attention(query, key, value, bias, compute_log_sum_exp, *options, scale=None):
    assert not compute_log_sum_exp, "only the forward pass is simulated"
    output = F.scaled_dot_product_attention(query, key, value, bias, *options, scale=scale)
    return output, *(torch.empty(0) for _ in range(3))
