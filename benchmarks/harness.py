"""Timing, metrics collection and process launching, shared by the benchmarks.

A baseline is another library's implementation of the same workload. File names and flags use the
term "peer" for a baseline.
"""

import contextlib
import io
import json
import multiprocessing
import os
import re
import socket
import statistics
import tempfile
import time
from collections.abc import Callable, Iterable, Sequence
from concurrent.futures import ProcessPoolExecutor, as_completed
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist

FORKSERVER = multiprocessing.get_context("forkserver")

MetricsRow = dict[str, Any]


def time_call[T](function: Callable[..., T], *arguments: Any) -> tuple[float, T]:
    """Return the wall time of `function(*arguments)` in seconds, and its result.

    The time includes any CUDA work that is still queued when the function returns.
    """
    start_time = time.perf_counter()
    result = function(*arguments)
    if torch.cuda.is_initialized():
        torch.cuda.synchronize()
    return time.perf_counter() - start_time, result


def run_with_metrics[T](
    run: Callable[[list[str]], T], argv: Sequence[str]
) -> tuple[T, list[MetricsRow]]:
    """Call `run` on `argv` plus a temporary --metrics-file. Return its result and the rows."""
    with tempfile.NamedTemporaryFile("r", encoding="utf-8") as metrics_file:
        result = run([*argv, f"--metrics-file={metrics_file.name}"])
        return result, [json.loads(line) for line in metrics_file]


def compute_median_throughput(rows: Iterable[MetricsRow]) -> float:
    """Return the median tokens per second over the log intervals in `rows`."""
    return statistics.median(row["tokens"] / row["seconds"] for row in rows)


def describe_device(device: torch.device) -> str:
    """Return the GPU's name or the CPU thread count, and the torch version."""
    if device.type == "cuda":
        return f"{torch.cuda.get_device_name(device)}, torch {torch.__version__}"
    return f"{torch.get_num_threads()} CPU thread(s), torch {torch.__version__}"


def read_memory_status(key: str) -> int:
    """Return a memory field of /proc/self/status, such as VmRSS, in bytes."""
    return 1024 * int(re.findall(rf"{key}:\s*(\d+)", Path("/proc/self/status").read_text())[0])


def write_text_records(path: Path, texts: Iterable[str]) -> Path:
    """Write `texts` to `path` as JSON Lines with a `text` field, and return `path`."""
    with path.open("w", encoding="utf-8") as file:
        file.writelines(json.dumps({"text": text}, ensure_ascii=False) + "\n" for text in texts)
    return path


def capture_stdout() -> contextlib.AbstractContextManager[io.StringIO]:
    """Return a context manager that redirects stdout, including log messages, to a buffer."""
    return contextlib.redirect_stdout(io.StringIO())


def pin_to_core(index: int) -> None:
    """Restrict this process to one of its allowed cores. `index` wraps around."""
    cores = sorted(os.sched_getaffinity(0))
    os.sched_setaffinity(0, {cores[index % len(cores)]})


def run_in_subprocess[T](function: Callable[..., T], *arguments: Any) -> T:
    """Return `function(*arguments)`, computed in a new single-threaded process without stdout."""
    with ProcessPoolExecutor(1, FORKSERVER) as pool:
        return pool.submit(_run_single_threaded, function, arguments).result()


def find_free_port() -> int:
    """Return a loopback port that is currently unused."""
    with socket.create_server(("127.0.0.1", 0)) as probe:
        return probe.getsockname()[1]


def run_on_ranks[T](world_size: int, function: Callable[..., T], *arguments: Any) -> list[T]:
    """Call `function(*arguments)` on `world_size` local ranks, and return each rank's result.

    Each rank has torchrun's environment variables, one thread pinned to its own core, and no
    stdout. If one rank fails, the others are killed and its exception is raised.
    """
    port = find_free_port()
    with ProcessPoolExecutor(world_size, FORKSERVER, max_tasks_per_child=1) as pool:
        futures = [
            pool.submit(_run_rank, rank, world_size, port, function, arguments)
            for rank in range(world_size)
        ]
        for future in as_completed(futures):
            if error := future.exception():
                pool.kill_workers()
                raise error
        return [future.result() for future in futures]


def _run_rank[T](
    rank: int, world_size: int, port: int, function: Callable[..., T], arguments: tuple
) -> T:
    pin_to_core(rank)
    os.environ.update(
        RANK=str(rank),
        LOCAL_RANK=str(rank),
        WORLD_SIZE=str(world_size),
        LOCAL_WORLD_SIZE=str(world_size),
        MASTER_ADDR="127.0.0.1",
        MASTER_PORT=str(port),
        GLOO_SOCKET_IFNAME="lo",
    )
    result = _run_single_threaded(function, arguments)
    if dist.is_initialized():
        dist.barrier()  # a rank that exits early would close connections that are still in use
    return result


def _run_single_threaded[T](function: Callable[..., T], arguments: tuple) -> T:
    torch.set_num_threads(1)
    with capture_stdout():
        return function(*arguments)
