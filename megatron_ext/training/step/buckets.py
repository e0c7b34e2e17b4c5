"""Data-parallel gradient reduction with flat fp32 buckets.

Buckets are reduced once per step, overlapping the last micro-batch's backward pass. Earlier
micro-batches only accumulate into the buffers, and run no hook or collective.
"""

from collections import Counter, deque
from collections.abc import Callable, Sequence
from functools import cached_property, partial
from itertools import accumulate
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch.autograd.graph import Node, get_gradient_edge
from torch.utils.hooks import RemovableHandle

from megatron_ext.ops.torch_versions import all_gather_single, foreach, reduce_scatter_single
from megatron_ext.parallel.mesh import Mesh
from megatron_ext.parallel.shards import attach_gradient, get_local_storage, to_local
from megatron_ext.utils.errors import UserError

_ALIGNMENT = 64  # elements; GEMM kernels require aligned output addresses


class Bucket:
    """Gradients that are all-reduced over data ranks in one collective.

    Attributes:
        buffer: The flat storage of every parameter's `.grad`.
        reduced: For each parameter, the view of the reduced gradient that this rank's optimizer
            reads.
    """

    def __init__(self, parameters: list[Tensor], mesh: Mesh) -> None:
        self.parameters = parameters
        self._mesh = mesh
        self._shapes = [to_local(parameter).shape for parameter in parameters]
        sizes = [self._get_padded_size(shape) for shape in self._shapes]
        offsets = [0, *accumulate(size + -size % _ALIGNMENT for size in sizes)]
        self.buffer = torch.zeros(offsets.pop(), dtype=torch.float32, device=mesh.device)
        self.nbytes = self.buffer.nbytes
        self._segments = [
            self.buffer[offset : offset + size] for offset, size in zip(offsets, sizes, strict=True)
        ]
        self.reduced = _view_prefixes(self._segments, self._shapes)
        for parameter, gradient in zip(parameters, self.reduced, strict=True):
            attach_gradient(parameter, gradient)

    def start_reduction(self) -> Any:
        """Start summing over data ranks, and return the `Work` to wait for."""
        return dist.all_reduce(self.buffer, group=self._mesh.groups["data"], async_op=True)

    def _get_padded_size(self, shape: torch.Size) -> int:
        return shape.numel()


class ShardedBucket(Bucket):
    """A bucket of the distributed optimizer, reduce-scattered by the rows of each parameter."""

    def __init__(self, parameters: list[Tensor], mesh: Mesh) -> None:
        if any(parameter.ndim == 0 for parameter in parameters):
            raise UserError(
                "--use-distributed-optimizer shards parameters by rows, but the model has a "
                "scalar parameter. Reshape it to [1]."
            )
        super().__init__(parameters, mesh)
        self._weights = [get_local_storage(parameter) for parameter in parameters]
        self._shard_shapes = [mesh.get_data_shard(weight).shape for weight in self._weights]
        # Row r of each view is data rank r's shard, padded if the rows do not divide evenly.
        self._gradients_by_rank = [segment.view(mesh.data_size, -1) for segment in self._segments]
        self._shard_sizes = [by_rank.shape[1] for by_rank in self._gradients_by_rank]
        self._gradient_shard = self.buffer.new_zeros(sum(self._shard_sizes))
        self.nbytes += self._gradient_shard.nbytes
        self.reduced = self._view_shards(self._gradient_shard)

    def start_reduction(self) -> Any:
        by_rank = torch.cat(self._gradients_by_rank, dim=1)
        return reduce_scatter_single(
            self._gradient_shard, by_rank.view(-1), group=self._mesh.groups["data"], async_op=True
        )

    def gather_weights(self, main_shards: list[Tensor]) -> None:
        """Cast this rank's `main_shards`, and all-gather them into the parameters."""
        rank_count = self._mesh.data_size
        shard = self._weights[0].new_zeros(len(self._gradient_shard))
        foreach.copy_(self._view_shards(shard), main_shards)
        by_rank = shard.new_empty(rank_count, len(shard))
        all_gather_single(by_rank.view(-1), shard, group=self._mesh.groups["data"])
        targets = [
            weight
            if weight.is_contiguous() and weight.numel() == len(segment)
            else weight.new_empty(len(segment))
            for weight, segment in zip(self._weights, self._segments, strict=True)
        ]
        outputs = [target.view(rank_count, -1) for target in targets]
        torch.split_with_sizes_copy(by_rank, self._shard_sizes, dim=1, out=outputs)
        for weight, target in zip(self._weights, targets, strict=True):
            if target is not weight:
                weight.copy_(target[: weight.numel()].view(weight.shape))

    def _view_shards(self, shard: Tensor) -> list[Tensor]:
        return _view_prefixes(shard.split(self._shard_sizes), self._shard_shapes)

    def _get_padded_size(self, shape: torch.Size) -> int:
        return (shape[0] + -shape[0] % self._mesh.data_size) * shape[1:].numel()


def _view_prefixes(segments: Sequence[Tensor], shapes: Sequence[torch.Size]) -> list[Tensor]:
    return [
        segment[: shape.numel()].view(shape)
        for segment, shape in zip(segments, shapes, strict=True)
    ]


class GradientReducer:
    """Reduces one pipeline stage's buckets over data ranks, always in list order.

    Args:
        buckets: The buckets, in the order in which the backward pass completes them.
        mesh: The job's device mesh.
    """

    def __init__(self, buckets: list[Bucket], mesh: Mesh) -> None:
        self._buckets = buckets
        self._device_module = torch.get_device_module(mesh.device)
        self._stream = self._device_module.Stream()
        self._started_count = 0
        self._pending: deque[Any] = deque()
        self._hooks: list[RemovableHandle] = []

    def register_backward_hooks(self, output: Tensor, on_ready: Callable[[], None]) -> None:
        """Call `on_ready` once per bucket, in order, as the backward of `output` completes it."""
        if output.requires_grad:
            output.register_hook(lambda _: self._register_hooks(on_ready))

    def remove_hooks(self) -> None:
        while self._hooks:
            self._hooks.pop().remove()

    def reduce_next_bucket(self, ready_event: Any = None) -> None:
        """Start the next bucket's collective.

        Args:
            ready_event: The event after which the bucket's gradients are complete. The default is
                an event recorded now on the current stream.
        """
        bucket = self._buckets[self._started_count]
        self._started_count += 1
        self._stream.wait_event(ready_event or self._device_module.current_stream().record_event())
        with self._device_module.stream(self._stream):
            if isinstance(bucket, ShardedBucket):  # each pending reduction copies its gradients
                self._wait_for_pending()
            self._pending.append(bucket.start_reduction())

    def finish(self) -> None:
        """Reduce the buckets that the backward pass did not start, and wait for all reductions."""
        self.remove_hooks()
        while self._started_count < len(self._buckets):
            self.reduce_next_bucket()
        with self._device_module.stream(self._stream):
            self._wait_for_pending()
        self._device_module.current_stream().wait_stream(self._stream)
        self._started_count = 0

    def _wait_for_pending(self) -> None:
        while self._pending:
            self._pending.popleft().wait()

    @cached_property
    def _accumulators(self) -> list[list[set[Node]]]:
        """The gradient accumulator nodes, by bucket and parameter.

        A DTensor has two leaves: itself and its local shard.
        """
        return [
            [{get_gradient_edge(leaf).node for leaf in (p, to_local(p))} for p in bucket.parameters]
            for bucket in self._buckets
        ]

    def _register_hooks(self, on_ready: Callable[[], None]) -> None:
        """Hook the accumulator nodes, which run after all uses of a leaf, even fused ones."""
        remaining_counts: Counter[int] = Counter()
        incomplete_indices: deque[int] = deque()

        def count_gradient(index: int, *_: Any) -> None:
            remaining_counts[index] -= 1
            if remaining_counts[index] < 0:
                raise UserError(
                    "A parameter received a gradient after its reduction over data ranks had "
                    "started. Pass use_reentrant=False to torch.utils.checkpoint."
                )
            while incomplete_indices and not remaining_counts[incomplete_indices[0]]:
                incomplete_indices.popleft()
                on_ready()

        for index, accumulators in enumerate(self._accumulators):
            executed_nodes = [
                list(filter(torch._C._will_engine_execute_node, nodes)) for nodes in accumulators
            ]
            # A nested backward pass may still reach this bucket, so `finish` reduces it.
            if not all(executed_nodes):
                return
            incomplete_indices.append(index)
            hook = partial(count_gradient, index)
            for nodes in executed_nodes:
                remaining_counts[index] += len(nodes)
                self._hooks += [node.register_hook(hook) for node in nodes]
