"""Runs a command on forked ranks, and injects a fault at the n-th event of one rank.

A file event is a change under the working directory, which an audit hook observes just before it
happens. A compute event is the end of a module's forward pass.
"""

import errno
import os
import resource
import shlex
import signal
import sys
import time
from collections import Counter
from dataclasses import dataclass
from multiprocessing.connection import wait

import torch

from megatron_ext.cli.main import main
from megatron_ext.data.indexed import preprocess
from tests.helpers.ranks import FORK_CONTEXT, configure_rank_scheduling, find_free_port

_FILE_EVENTS = {"open", "os.mkdir", "os.rename", "os.remove", "os.rmdir", "os.truncate"}
_TIMEOUT_SECONDS = 150


@dataclass(frozen=True)
class Injection:
    """A fault, and the event at which it happens.

    Attributes:
        action: A signal's name, "full disk", "NaN", or "block" for a call that never returns.
        max_file_bytes: For "full disk", the size beyond which writes fail. At 0, creating a file
            or a directory fails instead.
    """

    action: str
    rank: int
    event_type: str
    event_index: int
    max_file_bytes: int = 0


@dataclass
class Outcome:
    exit_codes: list  # None for a rank that had to be killed
    output: str
    event_counts: dict  # for each rank that finished, the number of events by type
    is_injected: bool
    is_timed_out: bool

    @property
    def is_success(self):
        return all(code == 0 for code in self.exit_codes)


class _Injector:
    def __init__(self, injection, reports):
        self.event_counts = Counter()
        self._injection = injection
        self._reports = reports
        self._process_id = os.getpid()
        self._directory = os.getcwd()
        self._is_disk_full = False

    def handle_audit_event(self, name, arguments):
        if name not in _FILE_EVENTS or isinstance(arguments[0], int):
            return
        if name == "open" and not arguments[2] & (os.O_WRONLY | os.O_RDWR):
            return
        path = os.path.abspath(os.fsdecode(arguments[0]))
        if not path.startswith(self._directory):
            return
        self._count_event("file")
        if self._is_disk_full and name in ("open", "os.mkdir") and not os.path.exists(path):
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC), path)

    def handle_forward(self, _module, _inputs, output):
        is_tuple = type(output) is tuple and len(output) > 0
        tensor = output[0] if is_tuple else output
        is_activation = isinstance(tensor, torch.Tensor) and tensor.is_floating_point()
        if is_activation and self._count_event("compute") == "NaN":
            return (tensor * torch.nan, *output[1:]) if is_tuple else tensor * torch.nan
        return None

    def _count_event(self, event_type):
        """Count an event. If the fault is due, start it and return its action."""
        injection = self._injection
        index = self.event_counts[event_type]
        self.event_counts[event_type] += 1
        is_due = injection and (event_type, index) == (injection.event_type, injection.event_index)
        if not is_due or os.getpid() != self._process_id:
            return None
        self._reports.send("injected")
        if injection.action == "block":
            time.sleep(2 * _TIMEOUT_SECONDS)
        elif injection.action == "full disk" and injection.max_file_bytes:
            resource.setrlimit(resource.RLIMIT_FSIZE, (injection.max_file_bytes,) * 2)
        elif injection.action == "full disk":
            self._is_disk_full = True
        elif injection.action != "NaN":
            os.kill(os.getpid(), signal.Signals[injection.action])
        return injection.action


def _run_rank(directory, command, environment, injection, output, reports):
    os.dup2(output.fileno(), 1)
    os.dup2(output.fileno(), 2)
    sys.stdout = os.fdopen(1, "w", closefd=False)  # The inherited objects expect another file.
    sys.stderr = os.fdopen(2, "w", buffering=1, closefd=False)
    os.chdir(directory)
    os.environ.update(environment)
    if "RANK" in environment:
        configure_rank_scheduling()
    signal.signal(signal.SIGINT, signal.default_int_handler)
    signal.signal(signal.SIGHUP, signal.SIG_DFL)
    torch.set_num_threads(1)
    preprocess.BATCH_CHARACTERS = 500  # so that a tiny corpus has points to resume from
    preprocess.SAVE_INTERVAL_SECONDS = 0
    injector = _Injector(injection, reports)
    sys.addaudithook(injector.handle_audit_event)
    torch.nn.modules.module.register_module_forward_hook(injector.handle_forward)
    main(shlex.split(command))
    reports.send((int(environment.get("RANK", 0)), injector.event_counts))


def run_command(directory, command, world_size, injection=None):
    """Run `command` in `directory`. Like `torchrun`, kill all ranks once one has failed."""
    output_reader, output_writer = FORK_CONTEXT.Pipe(duplex=False)
    report_reader, report_writer = FORK_CONTEXT.Pipe(duplex=False)
    port = find_free_port()
    processes = []
    for rank in range(world_size):
        environment = {"XDG_CACHE_HOME": f"{directory}/cache", "XDG_CONFIG_HOME": f"{directory}/.."}
        if world_size > 1:
            environment |= {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(port)}
            environment |= dict.fromkeys(["RANK", "LOCAL_RANK"], str(rank))
            environment |= dict.fromkeys(["WORLD_SIZE", "LOCAL_WORLD_SIZE"], str(world_size))
        local_injection = injection if injection and injection.rank == rank else None
        arguments = (directory, command, environment, local_injection, output_writer, report_writer)
        processes.append(FORK_CONTEXT.Process(target=_run_rank, args=arguments))
    # A frozen rank cannot exit, so only its peers are waited for.
    is_stall = injection and injection.action in ("SIGSTOP", "block")
    awaited = [p for rank, p in enumerate(processes) if not (is_stall and rank == injection.rank)]
    output = bytearray()
    deadline = time.monotonic() + _TIMEOUT_SECONDS
    try:
        for process in processes:
            process.start()
        while sentinels := [process.sentinel for process in awaited if process.exitcode is None]:
            if any(process.exitcode for process in processes) or time.monotonic() > deadline:
                break
            if output_reader in wait([output_reader, *sentinels], 0.5):
                output += os.read(output_reader.fileno(), 1 << 16)
        exit_codes = [process.exitcode for process in processes]
    finally:
        for process in processes:
            process.kill()
            process.join()
    while output_reader.poll():
        output += os.read(output_reader.fileno(), 1 << 16)
    reports = []
    while report_reader.poll():
        reports.append(report_reader.recv())
    return Outcome(
        exit_codes,
        output.decode(errors="replace"),
        event_counts=dict(report for report in reports if report != "injected"),
        is_injected="injected" in reports,
        is_timed_out=bool(sentinels) and not any(exit_codes),
    )
