"""Collectives for Python values, waits for slow ranks, and the addresses that a job listens on."""

import json
import os
import signal
import subprocess
import sys
import time
from pathlib import Path

import numpy as np
import psutil
import pytest
import torch
import torch.distributed as dist
from hypothesis import given, settings
from hypothesis import strategies as st

from megatron_ext.base.model_config import ModelConfig
from megatron_ext.base.parallel_config import ParallelConfig
from megatron_ext.cli.failures import report_failures
from megatron_ext.parallel.mesh import Mesh
from megatron_ext.parallel.objects import deserialize_value, serialize_value
from megatron_ext.transport.messages import Message
from megatron_ext.utils.errors import UserError
from tests.helpers.ranks import launch_ranks, run_on_ranks
from tests.helpers.runs import create_tiny_flags, pretrain_bert

SCALARS = st.none() | st.booleans() | st.integers() | st.floats(allow_nan=False) | st.text()
KEYS = SCALARS | st.tuples(SCALARS, SCALARS) | st.builds(range, st.integers(0, 9))
VALUES = st.recursive(
    KEYS | st.slices(9) | st.just(Path("a/b")) | st.sets(st.integers()),
    lambda inner: st.lists(inner) | st.tuples(inner) | st.dictionaries(KEYS, inner),
    max_leaves=8,
)


def round_trip(value):
    return deserialize_value(serialize_value(value))


@settings(max_examples=100, deadline=None, derandomize=True)
@given(VALUES)
def test_builtin_values_survive_serialization(value):
    assert round_trip(value) == value


def test_arrays_and_package_types_survive_serialization():
    arrays = [np.arange(6.0).reshape(2, 3).T, np.zeros((0, 2), np.int8), np.array(True)]
    config = ModelConfig(
        num_layers=1, hidden_size=8, num_attention_heads=2, max_position_embeddings=4, vocab_size=9
    )
    message, error = round_trip([Message(arrays, config), UserError("The disk is full.")])
    assert message.header == config
    for actual, expected in zip(message.tensors, arrays, strict=True):
        np.testing.assert_array_equal(actual, expected, strict=True)
    assert repr(error) == "UserError('The disk is full.')"


@pytest.mark.parametrize(
    "encoded",
    [
        ["instance", "builtins", "print", "text"],
        ["instance", "megatron_ext.parallel.objects", "Path", "text"],
        ["instance", "megatron_ext.parallel.mesh", "Mesh"],
        ["array", "O", [1]],
    ],
)
def test_other_types_are_not_restored(encoded):
    text = json.dumps(encoded).encode()
    data = torch.tensor(list(len(text).to_bytes(8, "little") + text), dtype=torch.uint8)
    with pytest.raises(ValueError, match="unsupported"):
        deserialize_value(data)


def pretrain_without_unpickling(argv):
    # torch's pipelining and checkpointing would also unpickle through this function.
    del dist.distributed_c10d._tensor_to_object
    pretrain_bert(argv)
    sockets = psutil.Process().net_connections("tcp")
    return {entry.laddr.ip for entry in sockets if entry.status == psutil.CONN_LISTEN}


def test_pipelined_run_unpickles_nothing_and_listens_only_on_loopback(corpus, tmp_path):
    flags = f"--pipeline-model-parallel-size 2 --save {tmp_path} --load {tmp_path} --train-iters 2"
    argv = create_tiny_flags(corpus, flags)
    assert run_on_ranks(2, pretrain_without_unpickling, argv) == [{"127.0.0.1"}] * 2


def wait_for_rank_zero(behavior):
    def run_work():
        deadline = time.monotonic() + 5
        if mesh.rank == 0 and behavior == "slow input":
            while time.monotonic() < deadline:
                time.sleep(0.3)
        elif mesh.rank == 0 and behavior == "busy child":
            code = "import time\nfor _ in range(50): time.sleep(0.1); print(' ' * 50000)"
            subprocess.run([sys.executable, "-c", code], stdout=subprocess.DEVNULL, check=True)
        elif mesh.rank == 0 and behavior == "blocked":
            os.read(os.pipe()[0], 1)
        elif mesh.rank == 0:
            os.kill(os.getpid(), signal.SIGSTOP)
        return mesh.rank

    mesh = Mesh(ParallelConfig(device="cpu", distributed_timeout_minutes=0.05))
    mesh.all_reduce_on_host([0])  # Rank 1 needs rank 0's store until it has created its groups.
    with report_failures():
        return mesh.broadcast_object(mesh.run_rank_zero_first(run_work))


@pytest.mark.parametrize("behavior", ["slow input", "busy child"])
def test_ranks_wait_beyond_the_timeout_for_a_rank_that_makes_progress(behavior):
    assert run_on_ranks(2, wait_for_rank_zero, behavior) == [0, 0]


@pytest.mark.parametrize(
    ("behavior", "message"), [("blocked", "Rank 0 has stalled"), ("frozen", "Timed out waiting")]
)
def test_stalled_rank_ends_the_job(behavior, message):
    output = launch_ranks(2, wait_for_rank_zero, behavior, seconds=60).output
    assert message in output and "--distributed-timeout-minutes" in output
