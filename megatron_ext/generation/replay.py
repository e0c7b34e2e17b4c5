"""CUDA graph replay of a decoding step, whose kernels take longer to launch than to run."""

import functools
import threading
from collections.abc import Callable, Hashable
from contextlib import AbstractContextManager, nullcontext

import torch
from torch import Tensor

_gpu_lock = threading.Lock()


class GraphReplayer:
    """Holds one CUDA graph at a time. Successive graphs reuse the same memory pool."""

    def __init__(self, device: torch.device) -> None:
        self._stream = torch.cuda.Stream(device)
        self._pool = torch.cuda.graph_pool_handle()
        self._warmup_key: Hashable = None
        self._captured_key: Hashable = None

    def run_graphed(
        self, key: Hashable, function: Callable[..., Tensor], *inputs: Tensor
    ) -> Tensor:
        """Return `function(*inputs)`: eagerly for a new `key`, and from a CUDA graph afterwards.

        Calls with the same `key` must launch the same kernels. The next call overwrites the result.
        """
        if key != self._warmup_key:  # kernels cannot be compiled during capture
            self._warmup_key = key
            return function(*inputs)
        if key != self._captured_key:
            graph = torch.cuda.CUDAGraph()
            self._static_inputs = [tensor.clone() for tensor in inputs]
            with torch.cuda.stream(self._stream):
                # "thread_local" lets a trainer's data loader thread pin memory during capture.
                graph.capture_begin(self._pool, capture_error_mode="thread_local")
                try:
                    self._static_output = function(*self._static_inputs)
                finally:
                    graph.capture_end()
            self._graph = graph
            self._captured_key = key
        for static_input, tensor in zip(self._static_inputs, inputs, strict=True):
            static_input.copy_(tensor)
        self._graph.replay()
        return self._static_output


@functools.cache
def get_graph_replayer(device: torch.device) -> GraphReplayer:
    """Return the cached `GraphReplayer` of `device`."""
    return GraphReplayer(device)


def lock_device(device: torch.device) -> AbstractContextManager[object]:
    """Serialize threads on a GPU, where they share a replayer's stream, memory pool and output."""
    return _gpu_lock if device.type == "cuda" else nullcontext()
