"""The simulated GPU detects the errors that docs/architecture.md lists."""

import pytest
import torch
import torch.distributed as dist

from megatron_ext.base.parallel_config import ParallelConfig
from megatron_ext.parallel.mesh import Mesh
from tests.helpers.ranks import run_on_ranks

pytestmark = [pytest.mark.gpu, pytest.mark.gpu_smoke]


@pytest.fixture
def ones():
    if torch.cuda.get_device_name() != "Simulated GPU":
        pytest.skip("some of these errors are nondeterministic on a real GPU")
    return torch.ones(4, device="cuda")


def capture_graph(function):
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        return graph, function()


@pytest.mark.parametrize("other_device", ["cpu", "cuda:1"])
def test_devices_cannot_be_mixed(ones, other_device):
    other = torch.zeros(4, device=other_device)
    with pytest.raises(RuntimeError, match="GPU"):
        ones + other
    torch._foreach_copy_([ones], [other])  # copies between devices are allowed
    assert not ones.any()


def test_reused_memory_block_is_filled_with_nan(ones):
    address = (ones + 1).data_ptr()
    reused = torch.empty_like(ones)
    assert reused.data_ptr() == address and reused.isnan().all()


def test_an_event_waits_only_for_the_copies_before_it(ones):
    first = ones.to("cpu", non_blocking=True)
    event = torch.cuda.current_stream().record_event()
    second = ones.to("cpu", non_blocking=True)
    assert first.isnan().all()
    event.synchronize()
    assert (first == 1).all() and second.isnan().all()
    torch.cuda.synchronize()
    assert (second == 1).all()


@pytest.mark.filterwarnings("ignore:Synchronization debug mode")
@pytest.mark.parametrize(
    "synchronizing_operation",
    [
        lambda x: x[0].item(),
        lambda x: x[x > 0],
        lambda x: x.index_put_((x.long(),), torch.tensor(2.0)),
    ],
    ids=["item", "mask", "assignment"],
)
def test_synchronizing_operation_is_detected(ones, synchronizing_operation):
    torch.cuda.set_sync_debug_mode("error")
    try:
        with pytest.raises(RuntimeError, match="synchronizing"):
            synchronizing_operation(ones)
    finally:
        torch.cuda.set_sync_debug_mode("default")


def test_graph_replay_rereads_device_tensors_and_freezes_cpu_scalars(ones):
    factor = torch.tensor(2.0)
    graph, output = capture_graph(lambda: ones * factor)
    ones.fill_(5)
    factor.fill_(3)
    graph.replay()
    assert (output == 10).all()


def send_tensors_on_wrong_devices():
    mesh = Mesh(ParallelConfig(device="cuda"))
    with pytest.raises(RuntimeError, match="NCCL cannot"):
        dist.all_reduce(torch.ones(4))
    with pytest.raises(RuntimeError, match="gloo cannot"):
        dist.send(torch.ones(4, device="cuda"), 1 - mesh.rank, mesh.control_group)
    return dist.get_backend(), dist.get_backend(mesh.control_group)


def test_backends_reject_tensors_on_the_wrong_device(ones):
    assert run_on_ranks(2, send_tensors_on_wrong_devices) == [("nccl", "gloo")] * 2
