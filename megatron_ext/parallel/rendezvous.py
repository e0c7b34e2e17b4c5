"""Rendezvous of a job's ranks, at the first start and after an elastic restart."""

import atexit
import os
import socket
import sys
import time
from datetime import timedelta

import torch
import torch.distributed as dist

from megatron_ext.utils.errors import UserError
from megatron_ext.utils.launchers import is_single_host_job

LOOPBACK_ADDRESS = "127.0.0.1"
_LOOPBACK_INTERFACE = "lo" if sys.platform == "linux" else "lo0"
_REQUIRED_VARIABLES = ("WORLD_SIZE", "MASTER_ADDR", "MASTER_PORT")


def check_rendezvous_variables() -> None:
    """Raise a `UserError` unless the environment has the variables that accompany `RANK`."""
    if unset := [name for name in _REQUIRED_VARIABLES if not os.environ.get(name)]:
        raise UserError(
            f"RANK is set, but not {', '.join(unset)}. Start the job with torchrun or srun, or "
            "unset RANK to run one process."
        )


def has_launcher_store() -> bool:
    """Return whether torchrun serves a key-value store at MASTER_ADDR and MASTER_PORT."""
    return os.environ.get("TORCHELASTIC_USE_AGENT_STORE") == "True"


def init_process_group_from_environment(
    backend: str,
    timeout: timedelta,
    device: torch.device | None = None,
) -> None:
    """Create the default process group. A job on one host listens only on loopback.

    Args:
        backend: "gloo" or "nccl".
        timeout: The timeout of the rendezvous, and of each collective.
        device: The GPU that NCCL binds its communicators to.
    """
    check_rendezvous_variables()
    rank = int(os.environ["RANK"])
    world_size = int(os.environ["WORLD_SIZE"])
    if is_single_host_job():
        os.environ.setdefault("GLOO_SOCKET_IFNAME", _LOOPBACK_INTERFACE)
        os.environ.setdefault("NCCL_SOCKET_IFNAME", _LOOPBACK_INTERFACE)
    try:
        store = _create_store(rank, world_size, timeout)
        # torchrun's store persists across restarts and retains the addresses of terminated ranks,
        # and its agents' restart counts can differ. The ranks therefore agree on a new key prefix.
        attempt = (
            _start_attempt(store, world_size) if rank == 0 else _join_attempt(store, rank, timeout)
        )
    except (dist.DistError, OSError) as error:
        expected_size, host, port = (os.environ[name] for name in _REQUIRED_VARIABLES)
        reason = str(error).partition("\n")[0].rstrip(".")
        raise UserError(
            f"Rendezvous failed: {expected_size} ranks did not meet at {host}:{port}: {reason}. "
            "Start all ranks within --distributed-timeout-minutes, with a reachable address and a "
            "free port (MASTER_ADDR and MASTER_PORT)."
        ) from None
    store = dist.PrefixStore(f"attempt-{attempt}", store)
    dist.init_process_group(
        backend, store=store, rank=rank, world_size=world_size, timeout=timeout, device_id=device
    )
    atexit.register(_destroy_process_group)


def _create_store(rank: int, world_size: int, timeout: timedelta) -> dist.Store:
    if has_launcher_store() or not is_single_host_job():
        store, _, _ = next(dist.rendezvous("env://", timeout=timeout))
        return store
    port = int(os.environ["MASTER_PORT"])
    descriptor = None
    if rank == 0:  # Without a socket of ours, the store would listen on all interfaces.
        descriptor = socket.create_server((LOOPBACK_ADDRESS, port)).detach()
    return dist.TCPStore(
        LOOPBACK_ADDRESS, port, world_size, rank == 0, timeout, master_listen_fd=descriptor
    )


def _destroy_process_group() -> None:
    if dist.is_initialized():
        dist.destroy_process_group()
    # gloo's threads need the GIL to free their last tensors, and cannot be joined. If the
    # interpreter shuts down first, they abort the process, and a successful job exits with an
    # error.
    time.sleep(0.5)


def _start_attempt(store: dist.Store, world_size: int) -> int:
    """On rank 0, create a new attempt number, and return it once all other ranks have joined."""
    attempt = store.add("attempts", 1)
    for rank in range(1, world_size):
        store.wait([f"joined/{attempt}/{rank}"])
    store.set(f"complete/{attempt}", "")
    return attempt


def _join_attempt(store: dist.Store, rank: int, timeout: timedelta) -> int:
    """Return the attempt number that this process has joined and rank 0 has marked complete."""
    deadline = time.monotonic() + timeout.total_seconds()
    last_attempt = 0
    has_joined = False
    while time.monotonic() < deadline:
        if (attempt := store.add("attempts", 0)) != last_attempt:
            last_attempt = attempt
            has_joined = store.add(f"joined/{attempt}/{rank}", 1) == 1
        if has_joined and store.check([f"complete/{attempt}"]):
            return attempt
        time.sleep(0.05)
    raise TimeoutError("some ranks have not started")
