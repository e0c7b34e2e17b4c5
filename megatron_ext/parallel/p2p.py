"""Point-to-point transfer of tensors with variable shapes.

A header with the shapes is sent first on a host group, so that the receiver never synchronizes with
its device to read them. Tensor data is sent as bytes, because NCCL lacks some dtypes.
"""

from collections import deque
from collections.abc import Callable
from itertools import islice
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from megatron_ext.parallel.mesh import Mesh

DTYPES = (
    *(torch.float32, torch.float16, torch.bfloat16, torch.float64),
    *(torch.int64, torch.int32, torch.int16, torch.int8, torch.uint8, torch.bool),
)
# A header has the tensor count, then each tensor's dtype index, dimension count and sizes.
_HEADER_SIZE = 64
_MAX_PENDING_MESSAGES = 2  # sent and not yet completed


class P2PConnection:
    """One endpoint of an ordered connection between two ranks.

    Args:
        peer: The global rank of the other endpoint.
        device: The device that receives tensors.
        group: The group for tensor data. With NCCL, it must contain only the two endpoints, and
            only the main thread may use the connection.
        control: A gloo group that contains both endpoints, for headers.
    """

    def __init__(
        self,
        peer: int,
        device: torch.device,
        group: dist.ProcessGroup,
        control: dist.ProcessGroup,
    ) -> None:
        self.peer = peer
        self.device = device
        self.group = group
        self.control = control
        # gloo sends only from host memory.
        self._transfer_device = torch.device("cpu") if dist.get_backend(group) == "gloo" else device
        self._pending_sends: deque[tuple[list[Any], list[Tensor]]] = deque()

    def send(self, *tensors: Tensor) -> None:
        """Start sending `tensors` as one message.

        Do not modify them until the send completes. Call `flush` after the last message.
        """
        self.flush(max_pending=_MAX_PENDING_MESSAGES - 1)
        values = [len(tensors)]
        for tensor in tensors:
            values += [DTYPES.index(tensor.dtype), tensor.ndim, *tensor.shape]
        if len(values) > _HEADER_SIZE:
            raise ValueError(
                f"The shapes of {len(tensors)} tensors exceed {_HEADER_SIZE} header values. "
                "Send the tensors in several messages."
            )
        header = torch.tensor(values + [0] * (_HEADER_SIZE - len(values)), dtype=torch.int32)
        payloads = [tensor.detach().to(self._transfer_device).contiguous() for tensor in tensors]
        header_work = dist.isend(header, self.peer, self.control)
        self._pending_sends.append(
            ([header_work, *self._start_transfers(dist.isend, payloads)], [header, *payloads])
        )

    def receive(self) -> list[Tensor]:
        """Wait for the peer's next message, and return its tensors on `device`."""
        header = torch.empty(_HEADER_SIZE, dtype=torch.int32)
        dist.recv(header, self.peer, self.control)
        values = iter(header.tolist())
        tensors = []
        for _ in range(next(values)):
            dtype = DTYPES[next(values)]
            shape = tuple(islice(values, next(values)))
            tensors.append(torch.empty(shape, dtype=dtype, device=self._transfer_device))
        for work in self._start_transfers(dist.irecv, tensors):
            work.wait()
        return [tensor.to(self.device) for tensor in tensors]

    def flush(self, max_pending: int = 0) -> None:
        """Wait until at most `max_pending` sent messages are incomplete."""
        while len(self._pending_sends) > max_pending:
            works, _buffers = self._pending_sends.popleft()
            for work in works:
                work.wait()

    def _start_transfers(self, transfer: Callable[..., Any], tensors: list[Tensor]) -> list[Any]:
        # Always use a batch: NCCL puts unbatched sends on a different communicator.
        operations = [
            dist.P2POp(transfer, as_bytes(t), self.peer, self.group) for t in tensors if t.numel()
        ]
        return dist.batch_isend_irecv(operations) if operations else []


def create_pipeline_connection(
    mesh: Mesh, first_rank: int, second_rank: int
) -> P2PConnection | None:
    """Connect two pipeline ranks per replica. Call on all ranks; non-endpoints return None."""
    group = mesh.create_pipeline_group([first_rank, second_rank])
    if group is None:
        return None
    (peer,) = set(dist.get_process_group_ranks(group)) - {mesh.rank}
    return P2PConnection(peer, mesh.device, group, mesh.control_group)


def connect_adjacent_stages(mesh: Mesh) -> tuple[P2PConnection | None, P2PConnection | None]:
    """Return connections to the previous and the next pipeline rank. Call on all ranks."""
    connections = {
        i: create_pipeline_connection(mesh, i, i + 1) for i in range(mesh.config.pipeline_size - 1)
    }
    return connections.get(mesh.pipeline_rank - 1), connections.get(mesh.pipeline_rank)


def as_bytes(tensor: Tensor) -> Tensor:
    """Return a flat uint8 view of the contiguous `tensor`."""
    # `view(-1)` may keep a stride other than 1 for a single element, which the uint8 view rejects.
    return tensor.as_strided([tensor.numel()], [1]).view(torch.uint8)
