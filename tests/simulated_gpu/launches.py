"""Kernel launches on the simulated device, and their capture in CUDA graphs.

Device memory is host memory, so a CPU tensor can alias a device tensor.
"""

import torch
from torch.utils._pytree import tree_leaves

_capture = None
_unreplayed_graph = None  # the last captured graph, until any graph is replayed


def view_on_host(tensor):
    """Return a CPU alias of `tensor`. Like a kernel's pointer, it does not own the memory."""
    if not tensor.is_cuda:
        return tensor
    storage = tensor.untyped_storage()
    storage = torch._C._construct_storage_from_data_pointer(
        storage.data_ptr(), torch.device("cpu"), storage.nbytes()
    )
    empty = torch.empty(0, dtype=tensor.dtype, device="cpu")
    return empty.set_(storage, tensor.storage_offset(), tensor.shape, tensor.stride())


def list_tensors(tree):
    return [leaf for leaf in tree_leaves(tree) if isinstance(leaf, torch.Tensor)]


def launch_kernel(kernel, outputs):
    """Run `kernel`, which computes on host tensors and modifies only `outputs`."""
    if _capture:
        _capture.record_kernel(kernel, outputs)
    kernel()


class _Capture:
    """Runs kernels while recording them, to get output shapes, and then reverts their writes."""

    @torch.inference_mode()
    def __init__(self, preceding):
        """Rerun the `preceding` capture, because a backward pass reads its forward results."""
        self.kernels = []
        self.outputs = []
        self._saved_values = []
        if preceding:
            self._saved_values = [(tensor, tensor.clone()) for tensor in preceding.outputs]
            for kernel in preceding.kernels:
                kernel()

    def record_kernel(self, kernel, outputs):
        if not torch.cuda.is_current_stream_capturing():
            raise RuntimeError("A kernel was launched on a stream that is not being captured.")
        self.kernels.append(kernel)
        self.outputs += outputs
        self._saved_values += [(tensor, tensor.clone()) for tensor in outputs]

    @torch.inference_mode()
    def restore_outputs(self):
        while self._saved_values:
            tensor, values = self._saved_values.pop()
            tensor.copy_(values)


def simulate_graphs():
    Graph = torch.cuda.CUDAGraph
    begin = Graph.capture_begin
    end = Graph.capture_end
    replay = Graph.replay

    def begin_recording(graph, *args, **kwargs):
        global _capture
        begin(graph, *args, **kwargs)
        graph.capture_pool = args[0] if args else None
        shares_pool = _unreplayed_graph and args and _unreplayed_graph.capture_pool == args[0]
        _capture = graph.capture = _Capture(_unreplayed_graph.capture if shares_pool else None)

    def end_recording(graph):
        global _capture, _unreplayed_graph
        _capture = None
        _unreplayed_graph = graph
        graph.capture.restore_outputs()
        end(graph)

    @torch.inference_mode()
    def run_recording(graph):
        global _unreplayed_graph
        _unreplayed_graph = None
        replay(graph)
        for kernel in graph.capture.kernels:
            kernel()

    Graph.capture_begin = begin_recording
    Graph.capture_end = end_recording
    Graph.replay = run_recording
