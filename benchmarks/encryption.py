"""Measures the cost of encryption in a two-rank job: `encryption.py COMMAND [FLAGS...]`.

COMMAND is `infer` or `split-finetune`. The job runs alternately unchanged and with the TLS layer
removed after the handshake, with one core per rank. The times exclude imports.
"""

import argparse
import socket
import statistics
import tempfile
import time

from harness import run_on_ranks

from megatron_ext.cli.main import main
from megatron_ext.transport import rendezvous
from megatron_ext.transport.connection import Connection


class PlaintextConnection(Connection):
    """A `Connection` that bypasses TLS, as the baseline."""

    def __init__(self, tls_socket, timeout_seconds):
        tls_socket.settimeout(timeout_seconds)
        plain_socket = socket.socket(fileno=tls_socket.unwrap().detach())
        super().__init__(plain_socket, timeout_seconds)
        plain_socket.settimeout(timeout_seconds)

    def _transfer(self, operation, buffer):
        return operation(buffer)


def time_command(argv, is_encrypted):
    """Return this rank's wall time and CPU time in seconds."""
    import megatron_ext.split.startup  # noqa: F401
    from megatron_ext.edge import inference  # noqa: F401

    if not is_encrypted:
        rendezvous.Connection = PlaintextConnection
    start_time = time.perf_counter()
    start_cpu_time = time.process_time()
    main(argv)
    return time.perf_counter() - start_time, time.process_time() - start_cpu_time


def measure_job(argv, is_encrypted):
    """Return the wall time of rank 0, and the CPU time of both ranks."""
    with tempfile.TemporaryDirectory() as directory:
        output_flags = [f"--output={directory}/rows.jsonl"] if argv[0] == "infer" else []
        results = run_on_ranks(2, time_command, [*argv, *output_flags], is_encrypted)
    return results[0][0], sum(cpu_seconds for _, cpu_seconds in results)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
    parser.add_argument("--repeats", type=int, default=3)
    options, argv = parser.parse_known_args()
    measure_job(argv, is_encrypted=True)  # fills the caches
    times = {True: [], False: []}
    for _ in range(options.repeats):
        for is_encrypted, measurements in times.items():
            measurements.append(measure_job(argv, is_encrypted))
    for index, name in enumerate(["Wall", "CPU"]):
        encrypted, plaintext = (
            statistics.median(measurement[index] for measurement in measurements)
            for measurements in times.values()
        )
        print(
            f"{name} time: {encrypted:.2f} s with TLS, {plaintext:.2f} s without "
            f"({encrypted / plaintext - 1:+.1%})."
        )
