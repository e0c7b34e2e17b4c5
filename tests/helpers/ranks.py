"""Runs a function on several ranks, forked from a server process that has imported torch."""

import atexit
import faulthandler
import multiprocessing
import os
import pickle
import secrets
import socket
import sys
import tempfile
import time
from contextlib import suppress
from dataclasses import dataclass
from multiprocessing.connection import wait
from pathlib import Path

import torch

from megatron_ext.parallel import rendezvous

FORK_CONTEXT = multiprocessing.get_context("forkserver")
_PRELOADED_MODULES = [
    "numpy.ma",
    "pytest",
    "tests.helpers.runs",
    "torch._dynamo",
    "torch.distributed.checkpoint",
    "torch.distributed.fsdp",
    "torch.distributed.pipelining",
]
# A rank imports the test module that defines its function, and with it these slow libraries.
_ORACLE_MODULES = ["hypothesis", "rouge_score.rouge_scorer", "sacrebleu", "sentence_transformers"]


@dataclass
class LaunchResult:
    results: list  # each rank's return value
    exit_codes: list
    output: str  # stdout and stderr of all ranks, in order of writing


def configure_fork_server():
    """Preload the project, and the oracles' libraries if a collected test imports transformers."""
    oracle_modules = _ORACLE_MODULES if "transformers" in sys.modules else []
    FORK_CONTEXT.set_forkserver_preload(
        [*_PRELOADED_MODULES, *oracle_modules, "tests.helpers.preloading"]
    )


def configure_rank_scheduling():
    """Restrict this rank to its pytest-xdist worker's share of the cores, as a batch process.

    Otherwise a send wakes a peer that preempts the sender, whose gloo event loop then spins on the
    lock that the sender holds. That and the wake-ups across cores double a job's CPU time.
    """
    if sys.platform != "linux":
        return
    cores = sorted(os.sched_getaffinity(0))
    worker_index = int(os.environ.get("PYTEST_XDIST_WORKER", "gw0").removeprefix("gw"))
    share_count = min(int(os.environ.get("PYTEST_XDIST_WORKER_COUNT", 1)), len(cores))
    os.sched_setaffinity(0, cores[worker_index % share_count :: share_count])
    os.sched_setscheduler(0, os.SCHED_BATCH, os.sched_param(0))


def find_free_port():
    """Return a free port below the ephemeral range, which no outgoing connection can then take."""
    while True:
        port = 10000 + secrets.randbelow(19000)
        with socket.socket() as probe, suppress(OSError):
            probe.bind(("127.0.0.1", port))
            return port


def launch_ranks(world_size, function, *arguments, seconds=120):
    """Run `function(*arguments)` on each rank. Like `torchrun`, kill all ranks if one fails.

    A `world_size` of 0 runs one process without the distributed environment variables.
    """
    with tempfile.TemporaryDirectory() as directory_name:
        directory = Path(directory_name)
        port = find_free_port()
        (directory / "output").touch()
        processes = [
            FORK_CONTEXT.Process(
                target=_run_rank, args=(rank, world_size, port, directory, function, arguments)
            )
            for rank in range(max(world_size, 1))
        ]
        deadline = time.monotonic() + seconds
        try:
            for process in processes:
                process.start()
            while running_sentinels := [p.sentinel for p in processes if p.exitcode is None]:
                if any(process.exitcode for process in processes):
                    break
                if not wait(running_sentinels, deadline - time.monotonic()):
                    raise TimeoutError((directory / "output").read_text())
        finally:
            for process in processes:
                process.kill()
                process.join()
        result_files = [directory / str(rank) for rank in range(len(processes))]
        return LaunchResult(
            [pickle.loads(file.read_bytes()) if file.exists() else None for file in result_files],
            [process.exitcode for process in processes],
            (directory / "output").read_text(),
        )


def run_on_ranks(world_size, function, *arguments, seconds=120):
    """Run `function(*arguments)` on each rank, assert that all succeed, and return the results."""
    outcome = launch_ranks(world_size, function, *arguments, seconds=seconds)
    assert not any(outcome.exit_codes), outcome.output
    return outcome.results


def _run_rank(rank, world_size, port, directory, function, arguments):
    torch.set_num_threads(1)
    output = os.open(directory / "output", os.O_WRONLY | os.O_APPEND)
    os.dup2(output, 1)
    os.dup2(output, 2)
    faulthandler.enable(output)  # otherwise a crash leaves only its exit code
    if world_size > 1:
        configure_rank_scheduling()
    if world_size:
        os.environ.update(MASTER_ADDR="127.0.0.1", MASTER_PORT=str(port))
        os.environ.update(RANK=str(rank), LOCAL_RANK=str(rank))
        os.environ.update(WORLD_SIZE=str(world_size), LOCAL_WORLD_SIZE=str(world_size))
        if 0 < torch.cuda.device_count() < world_size:
            # NCCL rejects two ranks on one GPU of one host. As separate hosts, they use sockets.
            os.environ.update(NCCL_HOSTID=f"rank-{rank}", NCCL_IB_DISABLE="1", LOCAL_WORLD_SIZE="1")
    result = function(*arguments)
    (directory / str(rank)).write_bytes(pickle.dumps(result))
    if torch.distributed.is_initialized():
        torch.distributed.barrier()
        # A forked process does not shut its interpreter down, which this handler would delay.
        atexit.unregister(rendezvous._destroy_process_group)
