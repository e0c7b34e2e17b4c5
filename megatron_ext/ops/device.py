"""Device selection and CPU allocator configuration."""

import ctypes
import os
import platform

import torch

from megatron_ext.utils.errors import UserError

# With AVX-512, oneDNN's fp32 GEMM is up to twice as fast as torch's default. It is selected by CPU
# capability rather than by timing, so that runs are bitwise reproducible.
PREFERS_ONEDNN = torch.backends.cpu.get_cpu_capability() == "AVX512" and hasattr(
    torch.ops.mkldnn, "_linear_pointwise"
)

# `mallopt` parameters, from glibc's malloc.h.
_M_TRIM_THRESHOLD = -1
_M_MMAP_MAX = -4


def choose_device(device_type: str | None) -> torch.device:
    """Select and configure the device of this rank.

    Args:
        device_type: "cpu", "cuda", or None to use a GPU if one is available.

    Raises:
        UserError: `device_type` is "cuda" and no GPU is available.
    """
    if device_type == "cpu" or (device_type is None and not torch.cuda.is_available()):
        configure_cpu_allocator()
        return torch.device("cpu")
    if not torch.cuda.is_available():
        raise UserError("--device cuda: torch finds no GPU. Remove --device cuda to use the CPU.")
    # The modulo handles launchers that make only one GPU visible to each rank.
    device = torch.device("cuda", int(os.environ.get("LOCAL_RANK", 0)) % torch.cuda.device_count())
    torch.cuda.set_device(device)
    return device


def configure_cpu_allocator() -> None:
    """Stop glibc from unmapping large tensors, whose page faults cost more than the computation."""
    if platform.libc_ver()[0] == "glibc":
        libc = ctypes.CDLL(None)
        libc.mallopt(_M_MMAP_MAX, 0)
        libc.mallopt(_M_TRIM_THRESHOLD, -1)
