"""Point-to-point communication between the pipeline ranks of one replica."""

import functools
from collections.abc import Sequence

from torch import Tensor

from megatron_ext.parallel.mesh import Mesh
from megatron_ext.parallel.p2p import connect_adjacent_stages, create_pipeline_connection


class PipelineCommunicator:
    """Sends tensors between pipeline stages. Every rank of the job must construct it together.

    Args:
        mesh: The process groups, or None in a single process.
    """

    def __init__(self, mesh: Mesh | None) -> None:
        self._previous, self._next = connect_adjacent_stages(mesh) if mesh else (None, None)
        self.rank = mesh.pipeline_rank if mesh else 0
        self.size = mesh.config.pipeline_size if mesh else 1
        # Interleaved stages wrap around from the last rank to the first. With two ranks, the
        # wraparound reuses the existing connection.
        self._wraparound = self._previous or self._next
        if mesh and mesh.config.is_interleaved and self.size > 2:
            self._wraparound = create_pipeline_connection(mesh, 0, self.size - 1)

    def send_to_next_stage(self, tensor: Tensor) -> None:
        connection = self._next or self._wraparound
        assert connection
        connection.send(tensor)

    def receive_from_previous_stage(self) -> Tensor:
        connection = self._previous or self._wraparound
        assert connection
        return connection.receive()[0]

    def broadcast_from_last_rank(
        self, tensors: Sequence[Tensor], lowest_rank: int = 0
    ) -> Sequence[Tensor]:
        """Return the last rank's `tensors`. All ranks from `lowest_rank` up must call this."""
        if self._next:
            tensors = self._next.receive()
        if self._previous and self.rank > lowest_rank:
            self._previous.send(*tensors)
        return tensors

    def flush(self) -> None:
        """Wait for all pending sends."""
        for connection in filter(None, (self._previous, self._next, self._wraparound)):
            connection.flush()


@functools.cache
def get_pipeline_communicator(mesh: Mesh | None) -> PipelineCommunicator:
    """Return the cached communicator of `mesh`. Its process groups persist until the job ends."""
    return PipelineCommunicator(mesh)
