"""Substitutes gloo for NCCL, and enforces each backend's constraints on tensor devices.

gloo can access the simulated device memory, unlike that of a real GPU.
"""

import torch.distributed as dist
from launches import list_tensors

_init_process_group = dist.init_process_group
_new_group = dist.new_group
_get_backend = dist.get_backend
_host_groups = []
_simulates_nccl = False


def simulate_collectives():
    dist.init_process_group = _init_with_gloo
    dist.new_group = _create_and_record_group
    dist.get_backend = _get_requested_backend
    for name in ("send", "recv", "allreduce", "broadcast", "allgather"):
        setattr(dist.ProcessGroup, name, _add_device_check(name, getattr(dist.ProcessGroup, name)))


def _init_with_gloo(backend=None, *args, **kwargs):
    global _simulates_nccl
    _simulates_nccl = backend == "nccl"
    if _simulates_nccl:
        backend = "gloo"
        kwargs["device_id"] = None
    _init_process_group(backend, *args, **kwargs)


def _create_and_record_group(*args, backend=None, **kwargs):
    group = _new_group(*args, backend=backend, **kwargs)
    if backend == "gloo":
        _host_groups.append(group)
    return group


def _is_nccl(group):
    return _simulates_nccl and group not in _host_groups


def _get_requested_backend(group=None):
    return "nccl" if _is_nccl(group) else _get_backend(group)


def _add_device_check(name, method):
    def call_with_check(group, *args, **kwargs):
        for tensor in list_tensors(args):
            if tensor.is_cpu and _is_nccl(group):
                raise RuntimeError(f"NCCL cannot {name} a CPU tensor.")
            if tensor.is_cuda and name in ("send", "recv") and not _is_nccl(group):
                raise RuntimeError(f"gloo cannot {name} a CUDA tensor.")
        return method(group, *args, **kwargs)

    return call_with_check
