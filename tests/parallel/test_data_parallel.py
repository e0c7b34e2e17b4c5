"""Data ranks reduce gradients once per step, overlapping the last backward pass."""

import itertools
from types import SimpleNamespace

import pytest
import torch
import torch.distributed as dist
from torch.utils.checkpoint import checkpoint

from megatron_ext import pretrain
from megatron_ext.base.parallel_config import ParallelConfig
from megatron_ext.models.block import Block
from megatron_ext.ops.torch_versions import init_fake_process_group
from megatron_ext.parallel.mesh import Mesh
from megatron_ext.parallel.shards import get_local_region, get_local_storage
from megatron_ext.tasks import bert
from megatron_ext.training.step.buckets import GradientReducer, ShardedBucket
from tests.helpers.ranks import run_on_ranks
from tests.helpers.runs import create_tiny_flags, get_error_message, pretrain_bert


def record_events(argv):
    """Return a step's events: "b" when a block's backward pass starts, "r" for a reduction."""
    events = []
    forward = Block.forward
    reduce_next_bucket = GradientReducer.reduce_next_bucket

    def record_backward(*arguments):
        output = forward(*arguments)
        output.register_hook(lambda _: events.append("b"))
        return output

    def record_reduction(*arguments):
        events.append("r")
        reduce_next_bucket(*arguments)

    Block.forward = record_backward
    GradientReducer.reduce_next_bucket = record_reduction
    pretrain_bert(argv)
    return "".join(events)


@pytest.mark.parametrize("pipeline_size", [1, 2])
@pytest.mark.parametrize("flags", ["", "--use-distributed-optimizer"])
def test_each_block_is_reduced_during_the_last_backward_pass(corpus, pipeline_size, flags):
    flags += f" --pipeline-model-parallel-size {pipeline_size} --micro-batch-size 1"
    argv = create_tiny_flags(corpus, f"{flags} --train-iters 1 --eval-iters 0")
    for events in run_on_ranks(2 * pipeline_size, record_events, argv):
        block_count = events.count("r") - 1  # the last bucket has the embeddings and the heads
        earlier_count = events.count("b") - block_count
        assert block_count == 4 // pipeline_size and earlier_count >= 2 * block_count
        assert events == "b" * earlier_count + "br" * block_count + "r"


def train_with_a_reentrant_checkpoint(argv):
    def forward_step(job, model, batch, received):
        norm = model.encoder.blocks["3"].mlp_norm
        hook = model.embeddings.register_forward_hook(
            lambda _module, _inputs, output: checkpoint(norm, output, use_reentrant=True)
        )
        with hook:
            return bert.forward_step(job, model, batch, received)

    pretrain(bert.dataset_provider, bert.model_provider, bert.get_batch, forward_step, argv=argv)


def test_gradient_after_its_reduction_raises_error(corpus):
    assert "use_reentrant=False" in get_error_message(
        2, corpus, "", train_with_a_reentrant_checkpoint
    )


def list_group_sizes(tensor_size):
    mesh = Mesh(ParallelConfig(device="cpu", tensor_model_parallel_size=tensor_size))
    return {name: group.size() for name, group in mesh.groups.items()}


def test_a_dimension_of_size_one_has_no_process_group():
    assert run_on_ranks(2, list_group_sizes, 1) == [{"data": 2}] * 2
    assert run_on_ranks(2, list_group_sizes, 2) == [{"tensor": 2}] * 2


def record_nccl_group_creation():
    """Build rank 5's mesh in a fake 2 x 4 x 2 job whose default group is bound to a GPU."""
    init_fake_process_group(5, 16)
    calls = []
    create_groups = dist.new_subgroups_by_enumeration

    def record_split(split_ranks, timeout):
        calls.append(("split", len(split_ranks)))
        return create_groups(split_ranks)[0]

    def record_new_groups(rows, timeout, backend):
        calls.append((backend, len(rows)))
        return create_groups(rows)

    dist.split_group = record_split
    dist.new_subgroups_by_enumeration = record_new_groups
    dist.group = SimpleNamespace(WORLD=SimpleNamespace(bound_device_id=torch.device("cuda", 0)))
    sizes = {"tensor_model_parallel_size": 2, "pipeline_model_parallel_size": 2}
    Mesh(ParallelConfig(device="cpu", **sizes))
    return calls


def test_nccl_groups_use_one_split_per_dimension():
    pipeline_backend = "nccl-lazy" if torch.__version__ >= "2.16" else "split"
    expected = [(pipeline_backend, 8), ("split", 4), ("split", 8)]
    assert run_on_ranks(0, record_nccl_group_creation) == [expected]


def gather_uneven_shards():
    mesh = Mesh(ParallelConfig(device="cpu", tensor_model_parallel_size=2))
    for row_count, dimension in itertools.product([2, 3, 7, 12], [0, 1]):
        expected = torch.arange(row_count * 5.0).view(row_count, 5)
        parameter = mesh.tensor.shard_parameter(torch.zeros_like(expected), dimension)
        bucket = ShardedBucket([parameter], mesh)
        shard = expected[get_local_region(mesh.shard_over_data_ranks(parameter))]
        bucket.gather_weights([shard])
        assert torch.equal(get_local_storage(parameter), expected[get_local_region(parameter)])
        get_local_storage(parameter.grad).copy_(get_local_storage(parameter))
        bucket.start_reduction().wait()
        assert torch.equal(bucket.reduced[0], mesh.data_size * shard)


def test_shards_of_uneven_and_empty_rows_match_their_placement():
    run_on_ranks(6, gather_uneven_shards)
