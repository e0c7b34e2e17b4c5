"""All differences between the supported torch releases, 2.11 and later.

Each name is selected by feature detection, so intermediate releases need no special case.
"""

import importlib.util
from types import SimpleNamespace
from typing import Any

import torch
import torch.distributed as dist

foreach: Any
if importlib.util.find_spec("torch.foreach"):
    foreach = importlib.import_module("torch.foreach")
else:
    foreach = SimpleNamespace(
        norm=torch._foreach_norm, zero_=torch._foreach_zero_, copy_=torch._foreach_copy_
    )

all_gather_single: Any = getattr(dist, "all_gather_single", None) or dist.all_gather_into_tensor
reduce_scatter_single: Any = (
    getattr(dist, "reduce_scatter_single", None) or dist.reduce_scatter_tensor
)


def get_pipeline_nccl_backend() -> str:
    """Return the pipeline's NCCL backend. "nccl-lazy" overlaps transfers to different peers."""
    return "nccl-lazy" if dist.is_backend_available("nccl-lazy") else "nccl"


def preallocates_receive_buffers() -> bool:
    """Return whether a pipeline schedule allocates a receive buffer for every micro-batch."""
    return importlib.util.find_spec("torch.distributed.pipelining._recv_buffers") is None


def init_fake_process_group(rank: int, world_size: int) -> None:
    """Initialize a default process group whose collectives transfer no data."""
    # Older releases register the backend in this import, and require a store.
    from torch.testing._internal.distributed.fake_pg import FakeStore

    dist.init_process_group("fake", rank=rank, world_size=world_size, store=FakeStore())
