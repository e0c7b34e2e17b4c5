"""CUDA graph capture and replay of a stage's forward and backward passes, in every layout.

Tensor-parallel collectives are captured, because the ranks of a tensor group run the same shapes.
Data-parallel collectives are not captured: a backward graph records an event when each gradient
bucket is complete, and a step's last micro-batch starts each bucket's collective after its event.
"""

import atexit
from collections import Counter
from collections.abc import Callable, Hashable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field, is_dataclass, replace
from typing import Any, NamedTuple, NoReturn

import torch
from torch import Tensor

from megatron_ext.data.packing import PackedBatch
from megatron_ext.ops.segments import Segments
from megatron_ext.ops.torch_versions import foreach
from megatron_ext.ops.trees import list_leaves
from megatron_ext.parallel import TensorGroup
from megatron_ext.training.step.buckets import GradientReducer
from megatron_ext.utils.log import get_logger

logger = get_logger(__name__)

_MAX_GRAPHS_PER_SLOT = 64
_USABLE_MEMORY_FRACTION = 0.7  # the remainder allows for fragmentation
_CAPTURE_ERROR_NOTE = (
    "This error occurred during CUDA graph capture of forward_step, which cannot synchronize with "
    "the GPU or copy from the host. If forward_step calls .item(), indexes with a boolean mask or "
    "creates a tensor from a list, remove replayable=True from pretrain()."
)


class StageInputs(NamedTuple):
    """The inputs of a stage's forward pass for one micro-batch."""

    batch: PackedBatch
    received: Tensor | None  # the previous stage's output
    loss_factors: Tensor  # the multiplier of each loss


# The tensor to differentiate and, on the last stage, each loss's sum.
StageOutputs = tuple[Tensor, Tensor | None]


@dataclass
class _GraphPair:
    """The forward and backward graphs for one micro-batch shape."""

    inputs: list[Tensor]  # the batch's tensors and the loss factors, at fixed addresses
    forward: torch.cuda.CUDAGraph = field(default_factory=torch.cuda.CUDAGraph)
    backward: torch.cuda.CUDAGraph | None = None  # None for a frozen first stage
    losses: Tensor | None = None
    bucket_events: list[torch.cuda.Event] = field(default_factory=list)

    def record_bucket_event(self) -> None:
        self.bucket_events.append(torch.cuda.Event(external=True))
        self.bucket_events[-1].record()


class _ActivationSlot:
    """Memory for one micro-batch from forward to backward, shared by the graphs of all shapes."""

    def __init__(self, inputs: StageInputs, output_shape: tuple[int, ...], dtype: torch.dtype):
        self.pool = torch.cuda.graph_pool_handle()
        self.graphs: dict[Hashable, _GraphPair] = {}
        self.is_busy = False
        self.output = inputs.loss_factors.new_empty(output_shape, dtype=dtype)
        self.output_grad = torch.zeros_like(self.output)
        # On the first stage this is empty, and only makes autograd call `_GraphReplay.backward`.
        self.received = torch.zeros_like(
            self.output.new_empty(0) if inputs.received is None else inputs.received
        )
        self.received_grad = torch.zeros_like(self.received)


class GraphMemory:
    """Tracks whether the device has enough free memory for another capture, for all stages."""

    def __init__(self, group: TensorGroup) -> None:
        self._group = group
        self._baseline_bytes: int | None = None
        self._is_full = False
        self.pool_bytes = 0

    def end_step(self) -> None:
        """Record the baseline memory. Captures start after one eager step has set the peak."""
        if self._baseline_bytes is None:
            self._baseline_bytes = torch.cuda.memory_allocated()

    def has_capacity(self) -> bool:
        """Return whether another capture fits in memory on every rank of the tensor group.

        All of those ranks must call this, because NCCL requires them to capture together.
        """
        if self._baseline_bytes is None or self._is_full:
            return False
        peak_bytes = torch.cuda.max_memory_allocated()
        activation_bytes = peak_bytes - self._baseline_bytes  # upper bound for one capture
        free_bytes, _ = torch.cuda.mem_get_info()
        spare_bytes = free_bytes + torch.cuda.memory_reserved() - peak_bytes
        # A capture cannot reclaim cached blocks, and a new shape still runs outside the pools.
        self._is_full = (
            activation_bytes > _USABLE_MEMORY_FRACTION * free_bytes
            or self.pool_bytes + activation_bytes > _USABLE_MEMORY_FRACTION * spare_bytes
        )
        if self._group.size > 1:
            full_count = torch.tensor([self._is_full], dtype=torch.int32, device="cuda")
            self._is_full = bool(self._group.run_collective(full_count, "sum").item())
        return not self._is_full


class StageGraphs:
    """One stage's CUDA graphs. A shape runs eagerly once, and is captured when it recurs.

    Args:
        compute: The stage's forward pass.
        output_shape: The shape of the first result of `compute`.
        output_dtype: The dtype of the first result of `compute`.
        reducer: The stage's gradient reducer, or None with one data rank.
        memory: The memory tracker that this rank's stages share.
    """

    def __init__(
        self,
        compute: Callable[[StageInputs], StageOutputs],
        output_shape: tuple[int, ...],
        output_dtype: torch.dtype,
        reducer: GradientReducer | None,
        memory: GraphMemory,
    ) -> None:
        self._compute = compute
        self._output_type = output_shape, output_dtype
        self._reducer = reducer
        self._memory = memory
        self._slots: list[_ActivationSlot] = []
        self._shape_counts: Counter[Hashable] = Counter()
        self.is_enabled = True

    def replay(self, inputs: StageInputs, reduces_gradients: bool) -> StageOutputs | None:
        """Run a micro-batch from graphs, or return None if it must run eagerly.

        Args:
            inputs: The micro-batch.
            reduces_gradients: Whether its backward pass starts the data-parallel reduction.
        """
        tensors = list_leaves([inputs.batch, inputs.loss_factors], Tensor)
        shape = _get_shape_key(inputs.batch, tensors)
        self._shape_counts[shape] += 1
        if not self.is_enabled or self._shape_counts[shape] == 1:
            return None
        slot = next((slot for slot in self._slots if not slot.is_busy), None)
        if slot is None or shape not in slot.graphs:
            slot = self._try_capture(slot, shape, inputs)
        if slot is None:
            return None
        graphs = slot.graphs[shape]
        foreach.copy_(graphs.inputs, tensors)
        received = inputs.received
        if received is None:
            received = slot.received.detach().requires_grad_()
        reducer = self._reducer if reduces_gradients else None
        return _GraphReplay.apply(received, slot, graphs, reducer), graphs.losses

    def release(self) -> None:
        """Free the graphs. NCCL cannot destroy a communicator while a graph refers to it."""
        atexit.unregister(self.release)
        for slot in self._slots:
            slot.graphs.clear()
        self._slots.clear()

    def _try_capture(
        self, slot: _ActivationSlot | None, shape: Hashable, inputs: StageInputs
    ) -> _ActivationSlot | None:
        if (slot and len(slot.graphs) >= _MAX_GRAPHS_PER_SLOT) or not self._memory.has_capacity():
            return None
        if not self._slots:
            atexit.register(self.release)
        if slot is None:
            slot = _ActivationSlot(inputs, *self._output_type)
            self._slots.append(slot)
        reserved_bytes = torch.cuda.memory_reserved()
        try:
            slot.graphs[shape] = self._capture_passes(slot, inputs)
        except TypeError, AttributeError:  # caused by capture: this shape's eager run succeeded
            self.is_enabled = False
            logger.info(
                "forward_step reads non-tensor batch values. Continuing without CUDA graphs."
            )
            return None
        except RuntimeError as error:  # its traceback shows the failing line
            if not isinstance(error, torch.OutOfMemoryError):
                error.add_note(_CAPTURE_ERROR_NOTE)
            raise
        self._memory.pool_bytes += torch.cuda.memory_reserved() - reserved_bytes
        return slot

    def _capture_passes(self, slot: _ActivationSlot, inputs: StageInputs) -> _GraphPair:
        batch, loss_factors = _copy_for_capture([inputs.batch, inputs.loss_factors])
        graphs = _GraphPair(list_leaves([batch, loss_factors], Tensor))
        received = None if inputs.received is None else slot.received.detach().requires_grad_()
        with _capture_graph(graphs.forward, slot):
            output, graphs.losses = self._compute(StageInputs(batch, received, loss_factors))
            slot.output.copy_(output.detach())
        if not output.requires_grad:
            return graphs
        graphs.backward = torch.cuda.CUDAGraph()
        with _capture_graph(graphs.backward, slot):
            if self._reducer:
                self._reducer.register_backward_hooks(output, graphs.record_bucket_event)
            output.backward(slot.output_grad)
            if received is not None and received.grad is not None:
                slot.received_grad.copy_(received.grad)
        if self._reducer:
            self._reducer.remove_hooks()
        return graphs


class _GraphReplay(torch.autograd.Function):
    """Replays a graph pair, and returns copies: a pipeline send may outlive the slot's reuse."""

    @staticmethod
    def forward(
        ctx: Any,
        received: Tensor,
        slot: _ActivationSlot,
        graphs: _GraphPair,
        reducer: GradientReducer | None,
    ) -> Tensor:
        ctx.replay_state = slot, graphs, reducer
        slot.is_busy = True
        slot.received.copy_(received)
        graphs.forward.replay()
        return slot.output.clone()

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        slot, graphs, reducer = ctx.replay_state
        del ctx.replay_state  # the schedule may keep this node after `release`
        slot.output_grad.copy_(grad)
        if graphs.backward:
            graphs.backward.replay()
        slot.is_busy = False
        for event in graphs.bucket_events if reducer else ():
            reducer.reduce_next_bucket(event)
        return slot.received_grad.clone(), None, None, None


@contextmanager
def _capture_graph(graph: torch.cuda.CUDAGraph, slot: _ActivationSlot) -> Iterator[None]:
    # Use thread-local mode: during capture, the loader thread pins memory and NCCL's watchdog polls
    # events.
    graph.capture_begin(slot.pool, capture_error_mode="thread_local")
    try:
        yield
    finally:
        graph.capture_end()


class _UnavailableHostValue:
    """Replaces a batch's non-tensor value, which a graph would freeze for all later batches."""

    def _raise_type_error(self, *_: Any) -> NoReturn:
        raise TypeError("Non-tensor batch values are unavailable during CUDA graph capture.")

    __bool__ = __eq__ = __str__ = _raise_type_error


def _copy_for_capture(tree: Any) -> Any:
    """Clone the tensors in `tree`, and keep only the non-tensor values in the shape key."""
    if isinstance(tree, torch.Tensor):
        return tree.clone()
    if isinstance(tree, dict):
        return {key: _copy_for_capture(value) for key, value in tree.items()}
    if isinstance(tree, tuple | list):
        return type(tree)(map(_copy_for_capture, tree))
    if is_dataclass(tree) and not isinstance(tree, type):
        shape_fields = (
            {"max_seqlen": tree.max_seqlen, "row_count": tree.row_count}
            if isinstance(tree, Segments)
            else {}
        )
        return replace(tree, **_copy_for_capture(vars(tree)) | shape_fields)
    return None if tree is None else _UnavailableHostValue()


def _get_shape_key(batch: PackedBatch, tensors: list[Tensor]) -> Hashable:
    """Return a key of all values that determine the launched kernels and their grid sizes."""
    bounds = [
        (segments.max_seqlen, segments.row_count) for segments in list_leaves(batch, Segments)
    ]
    return *bounds, *((tensor.shape, tensor.dtype) for tensor in tensors)
