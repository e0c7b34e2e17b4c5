"""Enabling CUDA graphs on a rank, and the stream and memory that its stages share."""

from collections.abc import Iterator
from contextlib import contextmanager

import torch

from megatron_ext.parallel.mesh import Mesh
from megatron_ext.training.step.graphs import GraphMemory, StageGraphs
from megatron_ext.training.step.stage_module import StageModule
from megatron_ext.utils.log import get_logger

logger = get_logger(__name__)


class CudaGraphManager:
    """Attaches `StageGraphs` to each stage, if the device, layout and task support capture.

    Args:
        modules: This rank's stages.
        mesh: The job's device mesh.
        dtype: The dtype of the hidden states between stages.
        is_replayable: Whether the task allows capturing its `forward_step`.
    """

    def __init__(
        self, modules: list[StageModule], mesh: Mesh, dtype: torch.dtype, is_replayable: bool
    ) -> None:
        self._graphs: list[StageGraphs] = []
        tensor_group = mesh.tensor.process_group
        # FSDP2 allocates weights from host code in every pass, and gloo communicates on the host.
        if (
            mesh.device.type != "cuda"
            or not is_replayable
            or mesh.uses_fsdp
            or (tensor_group and tensor_group.name() == "gloo")
        ):
            return
        self._stream = torch.cuda.Stream()
        self._generator = torch.cuda.default_generators[mesh.device.index]
        self._memory = GraphMemory(mesh.tensor)
        for module in modules:
            module.graphs = StageGraphs(
                module.run_forward_step,
                () if module.stage.is_last else module.boundary_shape,
                torch.float32 if module.stage.is_last else dtype,
                module.reducer,
                self._memory,
            )
            self._graphs.append(module.graphs)

    @contextmanager
    def run_step(self) -> Iterator[None]:
        """Run a training step on the capture stream.

        Autograd binds each gradient to a stream, so eager passes must use that stream too.
        """
        if not self._graphs:
            yield
            return
        random_offset = self._generator.get_offset()
        self._stream.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(self._stream):
            yield
        torch.cuda.current_stream().wait_stream(self._stream)
        self._memory.end_step()
        # Two graphs sample different random values, so recomputation could not reproduce the
        # dropout masks of the forward pass.
        if self._generator.get_offset() != random_offset and self._graphs[0].is_enabled:
            logger.info(
                "forward_step uses torch's random generator. Continuing without CUDA graphs."
            )
            for graphs in self._graphs:
                graphs.is_enabled = False

    def close(self) -> None:
        """Release all captured graphs."""
        for graphs in self._graphs:
            graphs.release()
