"""Records every collective call of a run, and checks the constraints of NCCL and gloo."""

import inspect
import threading
from dataclasses import dataclass

import pytest
import torch
import torch.distributed as dist
from torch.distributed import distributed_c10d as c10d
from torch.utils._pytree import tree_leaves

from megatron_ext.parallel import mesh
from megatron_ext.training.trainer import Trainer
from tests.helpers.ranks import run_on_ranks
from tests.helpers.runs import create_tiny_flags, pretrain_bert

COLLECTIVE_KEYWORDS = (
    "reduce",
    "gather",
    "scatter",
    "broadcast",
    "alltoall",
    "all_to_all",
    "barrier",
)
COLLECTIVE_METHODS = [
    name
    for name, member in inspect.getmembers(dist.ProcessGroup, callable)
    if name.startswith(("send", "recv")) or any(keyword in name for keyword in COLLECTIVE_KEYWORDS)
]


@dataclass(frozen=True)
class Call:
    name: str
    group: str
    ranks: tuple
    tensors: tuple  # of (shape, dtype)
    peer: int | None
    batch: int | None  # calls of one batch_isend_irecv share it


def record_collectives(argv, entry=pretrain_bert):
    """Run `entry`. Return this rank's calls on the model's groups, and the groups it created."""
    calls = []
    created_groups = []
    host_groups = set()
    state = {"batch": None, "started": False}

    def add_pre_hook(owner, name, hook):
        original = getattr(owner, name)

        def wrapper(*arguments, **options):
            hook(*arguments, **options)
            return original(*arguments, **options)

        setattr(owner, name, wrapper)

    def record_call(name, group, arguments):
        if group.group_name in host_groups:
            return
        tensors = [value for value in tree_leaves(arguments) if isinstance(value, torch.Tensor)]
        assert threading.current_thread() is threading.main_thread(), name
        assert all(t.is_contiguous() and t.dtype != torch.int16 for t in tensors), name
        assert name != "recv_anysource"
        ranks = tuple(dist.get_process_group_ranks(group))
        peer = None
        if name in ("send", "recv"):
            _, peer_index, tag = arguments
            assert tag == 0
            peer = ranks[peer_index]
        shapes = tuple((t.numel(), t.dtype) for t in tensors)
        calls.append(Call(name, group.group_name, ranks, shapes, peer, state["batch"]))

    for name in COLLECTIVE_METHODS:
        add_pre_hook(
            dist.ProcessGroup, name, lambda group, *rest, _n=name, **_: record_call(_n, group, rest)
        )

    def record_group(size, rank, ranks, backend, store, name, *_, **__):
        assert not state["started"], "a group was created after start-up"
        created_groups.append((name, tuple(ranks)))

    add_pre_hook(c10d, "_new_process_group_helper", record_group)
    add_pre_hook(Trainer, "run_step", lambda *_: state.update(started=True))
    add_pre_hook(mesh, "init_process_group_from_environment", lambda *_, **__: state["device"])
    add_pre_hook(mesh, "choose_device", lambda *_: state.update(device=True))
    create_host_group = mesh.Mesh.create_host_group
    batch_isend_irecv = dist.batch_isend_irecv

    def create_and_record_host_group(*arguments):
        group = create_host_group(*arguments)
        host_groups.add(group.group_name)
        return group

    def record_batch(operations):
        state["batch"] = len(calls)
        works = batch_isend_irecv(operations)
        state["batch"] = None
        return works

    mesh.Mesh.create_host_group = create_and_record_host_group
    dist.batch_isend_irecv = record_batch
    entry(argv)
    return list(calls), created_groups


def find_deadlocked_calls(traces):
    """Simulate `traces` with blocking calls, and return each deadlocked rank's pending calls."""
    queues = []
    for trace in traces:
        queues.append([])
        for index, call in enumerate(trace):
            if call.batch is None or call.batch == index:
                queues[-1].append([])
            queues[-1][-1].append(call)

    def find_matching_call(rank, call, other):
        """Return the call at the head of rank `other`'s queue that matches `call`, or None."""
        expected_name = {"send": "recv", "recv": "send"}.get(call.name, call.name)
        expected = (expected_name, call.group, call.tensors, None if call.peer is None else rank)
        head = queues[other][0] if queues[other] else []
        return next((c for c in head if (c.name, c.group, c.tensors, c.peer) == expected), None)

    def complete_next_call(rank):
        for call in queues[rank][0] if queues[rank] else []:
            others = [r for r in call.ranks if r != rank] if call.peer is None else [call.peer]
            matching_calls = {other: find_matching_call(rank, call, other) for other in others} | {
                rank: call
            }
            if all(matching_calls.values()):
                for member, matching_call in matching_calls.items():
                    queues[member][0].remove(matching_call)
                    if not queues[member][0]:
                        del queues[member][0]
                return True
        return False

    while any(complete_next_call(rank) for rank in range(len(queues))):
        pass
    return {rank: queue[0] for rank, queue in enumerate(queues) if queue}


def test_unbatched_opposing_sends_are_detected_as_deadlock():
    def create_exchange_traces(batch):
        return [
            [Call(name, "0", (0, 1), (), 1 - rank, batch) for name in ("send", "recv")]
            for rank in range(2)
        ]

    assert find_deadlocked_calls(create_exchange_traces(None))
    assert not find_deadlocked_calls(create_exchange_traces(0))


@pytest.mark.parametrize(
    ("world_size", "tensor_size", "pipeline_size", "flags"),
    [
        (8, 2, 2, "--sequence-parallel --use-distributed-optimizer"),
        (4, 1, 2, "--num-layers-per-virtual-pipeline-stage 1 --fp16"),
        (4, 1, 4, ""),
        (4, 2, 1, "--use-torch-fsdp2 --recompute-granularity full"),
    ],
)
def test_collective_calls_satisfy_nccl_constraints(
    corpus, tmp_path, world_size, tensor_size, pipeline_size, flags
):
    flags += f" --tensor-model-parallel-size {tensor_size}"
    flags += f" --pipeline-model-parallel-size {pipeline_size}"
    flags += f" --train-iters 3 --eval-interval 2 --save {tmp_path} --save-interval 2"
    traces, created_groups = zip(
        *run_on_ranks(world_size, record_collectives, create_tiny_flags(corpus, flags)), strict=True
    )
    assert len(created_groups[0]) > 1
    assert all(groups == created_groups[0] for groups in created_groups), (
        "ranks must create groups in the same order"
    )
    assert find_deadlocked_calls(traces) == {}

    # The trace must contain each kind of communication.
    calls = {(call.name, call.ranks) for call in traces[0]}
    assert any(name == "send" for name, _ in calls) == (pipeline_size > 1)
    assert tensor_size == 1 or ("allreduce", (0, 1)) in calls
    data_ranks = tuple(range(0, world_size // pipeline_size, tensor_size))
    assert len(data_ranks) == 1 or any(
        "reduce" in name and ranks == data_ranks for name, ranks in calls
    )


def list_backend_operations(argv):
    with torch.autograd.profiler.profile() as profile:
        pretrain_bert(argv)
    names = {event.name() for event in profile.kineto_results.events()}
    return {name.removeprefix("c10d::") for name in names if name.startswith("c10d::")}


def test_no_coalesced_gloo_collective_is_called(corpus):
    """Coalesced collectives can corrupt gloo's heap. The race is rare, so check for the calls."""
    flags = "--tensor-model-parallel-size 2 --sequence-parallel --use-torch-fsdp2 --train-iters 1"
    for names in run_on_ranks(4, list_backend_operations, create_tiny_flags(corpus, flags)):
        assert any("allgather" in name for name in names)
        assert not {name for name in names if "coalesced" in name}
