"""Asynchronous copies between host and device."""

from collections.abc import Callable

import torch
from torch import Tensor

from megatron_ext.ops.trees import map_tensors


def to_device[T](tree: T, device: torch.device) -> T:
    """Start a non-blocking copy of every tensor in `tree` to `device`, and return the new tree."""
    if device.type == "cpu":
        return tree
    return map_tensors(tree, lambda tensor: tensor.pin_memory().to(device, non_blocking=True))


def to_host(tensor: Tensor) -> Callable[[], Tensor]:
    """Start a non-blocking copy of `tensor` to the host.

    Returns:
        A function that waits for the copy and returns it. Any thread may call it.
    """
    if tensor.is_cpu:
        return lambda: tensor
    host_tensor = tensor.to("cpu", non_blocking=True)  # into pinned memory
    copy_event = torch.cuda.current_stream(tensor.device).record_event()

    def wait_for_copy() -> Tensor:
        copy_event.synchronize()
        return host_tensor

    return wait_for_copy
