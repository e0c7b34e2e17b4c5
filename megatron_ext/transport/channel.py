"""Asynchronous message channels between ranks, so that communication overlaps computation.

A sender has a limited number of unacknowledged messages. The receiver therefore never stops
reading, and notices a missing heartbeat or a failure even while its own messages are not consumed.
"""

import importlib.metadata
import queue
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from datetime import timedelta
from pathlib import Path
from typing import Any, Self

import torch
from torch import Tensor

from megatron_ext.transport.connection import FRAME_HEADER, Connection, FrameType
from megatron_ext.transport.messages import (
    Message,
    ProtocolError,
    deserialize_message,
    serialize_message,
)
from megatron_ext.transport.rendezvous import join_network
from megatron_ext.utils.errors import UserError
from megatron_ext.utils.stalls import StallDetector

_CPU = torch.device("cpu")
_POLL_INTERVAL_SECONDS = 0.2
_FAILURE_NOTIFICATION_TIMEOUT_SECONDS = 2
_MAX_FAILURE_MESSAGE_LENGTH = 10_000
# Bounded regardless of this rank's timeout, since a peer's timeout may be shorter.
_MAX_HEARTBEAT_INTERVAL_SECONDS = 1


class Peers:
    """Joins the distributed job, and holds a `Channel` to every other rank as `peers[rank]`.

    All traffic is authenticated and encrypted. A rank may be busy or wait for a peer indefinitely,
    since a background thread sends heartbeats. Once a rank disconnects or fails, or is silent or
    stalled for `timeout`, every blocking call on every channel raises a `UserError` that names that
    rank. Exiting the `with` block normally waits for the other ranks to exit their blocks. Exiting
    with an exception notifies them of the failure.

    Args:
        device: The device on which received tensors are placed.
        timeout: Timeout for the rendezvous, and for a silent or stalled rank.
        interface: The network interface to use. Default: the interface that routes to the peers.
        secret_file: The file with the key that all ranks share. Default: the user's secret file.
        max_in_flight: The number of messages that a peer can send before this rank receives one.
            It must be equal on all ranks.
        redacts_errors: Whether to omit this rank's error message from failure notifications.
        may_idle: Whether the calling thread may block indefinitely, such as on a stream of inputs.
    """

    def __init__(
        self,
        device: torch.device,
        timeout: timedelta,
        interface: str | None = None,
        secret_file: Path | None = None,
        *,
        max_in_flight: int = 4,
        redacts_errors: bool = False,
        may_idle: bool = False,
    ) -> None:
        self.device = device
        self.timeout_seconds = timeout.total_seconds()
        self.failure_message: str | None = None
        self._redacts_errors = redacts_errors
        self._stall_detector = None if may_idle else StallDetector()
        self.rank, self.addresses, connections = join_network(interface, secret_file, timeout)
        self.world_size = len(self.addresses)
        self._channels = {
            peer_rank: Channel(self, peer_rank, connection, max_in_flight)
            for peer_rank, connection in connections.items()
        }

    def __getitem__(self, peer_rank: int) -> Channel:
        return self._channels[peer_rank]

    def __enter__(self) -> Self:
        return self

    def __exit__(self, _type: object, error: BaseException | None, _traceback: object) -> None:
        channels = self._channels.values()
        try:
            if error is None:
                for channel in channels:
                    channel.enqueue_frame(FrameType.CLOSE)
                for channel in channels:
                    self.call_blocking(channel.join_threads)
                self.check_health()  # A peer's last frame may have been a failure frame.
            elif self.failure_message is None:
                self._notify_failure(self._describe_error(error))
            else:  # The other ranks must report the root cause, and not this rank's disconnection.
                self._notify_failure(self.failure_message)
        finally:
            for channel in channels:
                channel.connection.close()

    def all_gather_json(self, value: Any) -> list[Any]:
        """Return every rank's JSON-serialisable `value`, in rank order."""
        for channel in self._channels.values():
            channel.send(header=value)
        return [
            value if rank == self.rank else self[rank].receive().header
            for rank in range(self.world_size)
        ]

    def check_ranks_agree(
        self, value: Any, display_value: Any, mismatch: str, setting: str
    ) -> None:
        """Raise a `UserError` on every rank unless all ranks pass an equal `value`.

        Args:
            value: The JSON-serialisable value to compare.
            display_value: The representation of this rank's `value` in the error message.
            mismatch: The predicate of the error message, such as "opened different models".
            setting: The name of the flag or setting that must be equal on all ranks.
        """
        # The version check uses this message, so its layout must be the same in every release.
        values, display_values = zip(*self.all_gather_json([value, display_value]), strict=True)
        for rank in range(1, self.world_size):
            if values[rank] != values[0]:
                raise UserError(
                    f"Ranks 0 and {rank} {mismatch}: {display_values[0]} and "
                    f"{display_values[rank]}. Use the same {setting} on every rank."
                )

    def check_versions(self) -> None:
        """Raise a `UserError` unless all ranks run the same version of megatron-ext.

        Call this method before any other communication, since other messages vary by version.
        """
        version = importlib.metadata.version("megatron-ext")
        self.check_ranks_agree(
            version, version, "run different versions", "version of megatron-ext"
        )

    def call_blocking[T](self, operation: Callable[..., T]) -> T:
        """Retry `operation(timeout=...)` until it succeeds, or raise once a peer has failed.

        Args:
            operation: A queue's `get` or `put`, or any callable that raises `queue.Empty` or
                `queue.Full` on timeout.
        """
        while True:
            with suppress(queue.Empty, queue.Full):
                return operation(timeout=_POLL_INTERVAL_SECONDS)
            self.check_health()

    def check_health(self) -> None:
        """Raise a `UserError` if any rank has failed, disconnected or timed out."""
        if self.failure_message:
            raise UserError(self.failure_message)

    def record_failure(self, message: str) -> None:
        """Make all later blocking calls raise `message`, unless a failure is already recorded."""
        self.failure_message = self.failure_message or message

    def is_stalled(self) -> bool:
        """Return whether this rank has made no progress for longer than the timeout."""
        detector = self._stall_detector
        return detector is not None and detector.measure_stalled_seconds() > self.timeout_seconds

    def _notify_failure(self, description: str) -> None:
        deadline = time.monotonic() + _FAILURE_NOTIFICATION_TIMEOUT_SECONDS
        for channel in self._channels.values():
            channel.enqueue_failure(description)
        for channel in self._channels.values():
            channel.wait_until_sent(deadline)

    def _describe_error(self, error: BaseException) -> str:
        if isinstance(error, KeyboardInterrupt):
            return "It was interrupted."
        if isinstance(error, UserError) and not self._redacts_errors:
            return str(error)
        return "See that rank's output for the error."


class Channel:
    """An ordered, bidirectional channel to one peer. One thread may send while another receives.

    Attributes:
        connection: The connection that the background threads use.
        bytes_sent: Total size of the messages passed to `send`, including framing.
        bytes_received: Total size of the messages returned by `receive`, including framing.
    """

    def __init__(
        self, peers: Peers, peer_rank: int, connection: Connection, max_in_flight: int
    ) -> None:
        connection.timeout_seconds = peers.timeout_seconds
        self.connection = connection
        self.bytes_sent = 0
        self.bytes_received = 0
        self._peers = peers
        self._peer_description = f"Rank {peer_rank}, at {peers.addresses[peer_rank]},"
        self._max_in_flight = max_in_flight
        self._is_closed_by_peer = False
        self._unacknowledged = queue.Queue[None](max_in_flight)  # one item for each message
        self._send_queue = queue.SimpleQueue[tuple[FrameType, Tensor | None]]()
        self._receive_queue = queue.SimpleQueue[Tensor | None]()  # None follows the last message
        self._receive_thread = self._start_thread(self._run_receive_loop)
        self._send_thread = self._start_thread(self._run_send_loop)

    def send(self, *tensors: Tensor, header: Any = None, bits: int = 0) -> None:
        """Enqueue a copy of `tensors` with a JSON header. Blocks only while the peer lags behind.

        Floating-point tensors are quantized to `bits` bits per value, unless `bits` is 0.
        """
        data = serialize_message(tensors, header, bits)
        self.bytes_sent += FRAME_HEADER.size + len(data)
        self._peers.check_health()
        self._peers.call_blocking(self._reserve_capacity)
        self.enqueue_frame(FrameType.DATA, data)

    def receive(self) -> Message:
        """Block until the peer's next message arrives, and return it."""
        data = self._peers.call_blocking(self._receive_queue.get)
        if data is None:
            self._receive_queue.put(None)
            raise self._create_closed_error("sending")
        self.enqueue_frame(FrameType.ACKNOWLEDGMENT)
        self.bytes_received += FRAME_HEADER.size + len(data)
        try:
            return deserialize_message(data, self._peers.device)
        except ProtocolError as error:
            raise UserError(self._describe_failure(error)) from None

    def exchange_header(self, header: Any) -> Any:
        """Send `header` without tensors, and return the header of the peer's next message."""
        self.send(header=header)
        return self.receive().header

    @property
    def has_message(self) -> bool:
        """Whether `receive` would return without blocking."""
        return not self._receive_queue.empty()

    @property
    def receive_seconds(self) -> float:
        """Total transfer time of received frames, excluding the time spent waiting for them."""
        return self.connection.receive_seconds

    def enqueue_frame(self, frame_type: FrameType, payload: Tensor | None = None) -> None:
        """Pass a frame to the send thread, which ends after a CLOSE or FAILURE frame."""
        self._send_queue.put((frame_type, payload))

    def enqueue_failure(self, description: str) -> None:
        """Notify the peer that this rank has stopped, for the reason in `description`."""
        payload = serialize_message([], description[:_MAX_FAILURE_MESSAGE_LENGTH], 0)
        self.enqueue_frame(FrameType.FAILURE, payload)

    def wait_until_sent(self, deadline: float) -> None:
        """Wait for the last frame to be sent, until `deadline`, a value of `time.monotonic()`."""
        self._send_thread.join(max(0, deadline - time.monotonic()))

    def join_threads(self, timeout: float) -> None:
        """Wait `timeout` seconds for each background thread; raise `queue.Empty` on timeout."""
        for thread in self._send_thread, self._receive_thread:
            thread.join(timeout)
            if thread.is_alive():
                raise queue.Empty

    def _reserve_capacity(self, timeout: float) -> None:
        if self._is_closed_by_peer and self._unacknowledged.full():
            raise self._create_closed_error("receiving")
        self._unacknowledged.put(None, timeout=timeout)

    def _create_closed_error(self, action: str) -> UserError:
        return UserError(
            f"{self._peer_description} closed the connection before {action} an expected message. "
            "Run the same command on every rank."
        )

    def _describe_failure(self, error: Exception) -> str:
        if isinstance(error, TimeoutError):
            predicate = (
                f"timed out: no message or heartbeat for {self.connection.timeout_seconds:g} s. If "
                "the network is that slow, increase --distributed-timeout-minutes."
            )
        elif isinstance(error, ProtocolError):
            predicate = f"sent a malformed message: {error}."
        elif isinstance(error, MemoryError):
            predicate = "sent a message that does not fit in memory. Lower --micro-batch-size."
        else:
            predicate = "disconnected: its process exited or the connection failed."
        return f"{self._peer_description} {predicate}"

    def _start_thread(self, loop: Callable[[], None]) -> threading.Thread:
        def run_loop() -> None:
            try:
                loop()
            except (OSError, ProtocolError, MemoryError) as error:
                self._peers.record_failure(self._describe_failure(error))

        thread = threading.Thread(target=run_loop, daemon=True)
        thread.start()
        return thread

    def _run_send_loop(self) -> None:
        peers = self._peers
        interval = min(_MAX_HEARTBEAT_INTERVAL_SECONDS, peers.timeout_seconds / 4)
        frame_type = FrameType.HEARTBEAT
        while frame_type not in (FrameType.CLOSE, FrameType.FAILURE):
            try:
                frame_type, payload = self._send_queue.get(timeout=interval)
            except queue.Empty:
                frame_type = FrameType.HEARTBEAT
                payload = None
                if peers.is_stalled():
                    description = (
                        f"Rank {peers.rank} stalled: it neither computed nor transferred data for "
                        f"{peers.timeout_seconds:g} s (--distributed-timeout-minutes)."
                    )
                    peers.record_failure(description)
                    self.enqueue_failure(description)
            try:
                self.connection.send_frame(
                    frame_type, b"" if payload is None else payload.numpy().data
                )
            except OSError:
                # The peer may have sent the reason before it disconnected.
                self._receive_thread.join(_FAILURE_NOTIFICATION_TIMEOUT_SECONDS)
                raise

    def _run_receive_loop(self) -> None:
        while True:
            frame_type, payload = self.connection.receive_frame()
            match frame_type:
                case FrameType.DATA:
                    if self._receive_queue.qsize() >= self._max_in_flight:
                        raise ProtocolError(f"over {self._max_in_flight} messages are in flight")
                    self._receive_queue.put(torch.from_numpy(payload))
                case FrameType.ACKNOWLEDGMENT:
                    if self._unacknowledged.empty():
                        raise ProtocolError("it acknowledged a message that was not sent")
                    self._unacknowledged.get_nowait()
                case FrameType.FAILURE:
                    reason = deserialize_message(torch.from_numpy(payload), _CPU).header
                    self._peers.record_failure(f"{self._peer_description} has stopped. {reason}")
                    return
                case FrameType.CLOSE:
                    self._is_closed_by_peer = True
                    self._receive_queue.put(None)
                    return
