"""A TLS 1.3 connection, authenticated by a pre-shared key, that carries frames.

A frame is one byte for its type, its payload's length as an 8-byte little-endian integer, and the
payload.
"""

import select
import socket
import ssl
import struct
import threading
import time
from collections.abc import Buffer, Callable
from contextlib import suppress
from enum import IntEnum
from typing import Any

import numpy as np

from megatron_ext.transport.messages import MAX_MESSAGE_BYTES, ProtocolError

FRAME_HEADER = struct.Struct("<BQ")

_PSK_IDENTITY = "megatron-ext"
_POLL_INTERVAL_MILLISECONDS = 200
_SEND_CHUNK_BYTES = 256 * 1024  # Limits how long the sender holds the lock.
# A longer payload's buffer grows as data arrives, so a false length cannot exhaust memory.
_INITIAL_BUFFER_BYTES = 16 * 1024**2
_BUFFER_GROWTH_FACTOR = 4


class FrameType(IntEnum):
    """The first byte of a frame. Only DATA and FAILURE frames have a payload."""

    DATA = 0
    HEARTBEAT = 1
    CLOSE = 2
    FAILURE = 3
    ACKNOWLEDGMENT = 4


_MAX_PAYLOAD_BYTES = {FrameType.DATA: MAX_MESSAGE_BYTES, FrameType.FAILURE: 1024**2}


def create_tls_context(key: bytes, is_server: bool) -> ssl.SSLContext:
    """Return a context whose handshake succeeds only with a peer that has `key`."""
    # The server has no certificate. The client requires a trusted one from a server that ignores
    # the key, and trusts none.
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER if is_server else ssl.PROTOCOL_TLS_CLIENT)
    context.minimum_version = ssl.TLSVersion.TLSv1_3
    if is_server:
        context.num_tickets = 0
        context.set_psk_server_callback(lambda _identity: key)
    else:
        context.check_hostname = False
        context.set_psk_client_callback(lambda _hint: (_PSK_IDENTITY, key))
    return context


class Connection:
    """Transfers frames over an established TLS socket. One thread may send while another receives.

    OpenSSL does not allow concurrent calls on one connection. The socket is therefore non-blocking,
    each call holds a lock, and threads wait for the socket without the lock.

    Attributes:
        timeout_seconds: A transfer raises `TimeoutError` after this long without progress.
        receive_seconds: Total time from the end of each frame's header to the end of its payload.
        local_address: The IP address of this endpoint.
    """

    def __init__(self, tls_socket: ssl.SSLSocket, timeout_seconds: float) -> None:
        tls_socket.setblocking(False)
        tls_socket.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        self.timeout_seconds = timeout_seconds
        self.receive_seconds = 0.0
        self.local_address: str = tls_socket.getsockname()[0]
        self._socket = tls_socket
        self._descriptor = tls_socket.fileno()
        self._lock = threading.Lock()

    def send_frame(self, frame_type: FrameType, payload: Buffer = b"") -> None:
        """Send one frame. Raises `OSError` if the connection fails."""
        payload_view = memoryview(payload)
        header = FRAME_HEADER.pack(frame_type, len(payload_view))
        for remaining in memoryview(header), payload_view:
            while remaining:
                sent_count = self._transfer(self._socket.send, remaining[:_SEND_CHUNK_BYTES])
                remaining = remaining[sent_count:]

    def receive_frame(self) -> tuple[FrameType, np.ndarray]:
        """Return the next frame's type and its payload, as a uint8 array.

        Raises:
            OSError: The connection failed, or ended before the end of the frame.
            ProtocolError: The frame's type or length is invalid.
        """
        type_code, length = FRAME_HEADER.unpack(self._receive_bytes(FRAME_HEADER.size).data)
        if type_code not in FrameType or length > _MAX_PAYLOAD_BYTES.get(type_code, 0):
            raise ProtocolError(f"a frame of type {type_code} cannot have {length:,} bytes")
        start_time = time.perf_counter()
        payload = self._receive_bytes(length)
        if length:
            self.receive_seconds += time.perf_counter() - start_time
        return FrameType(type_code), payload

    def is_readable(self) -> bool:
        """Return whether the peer has sent data or disconnected."""
        return self._poll_socket(select.POLLIN, 0)

    def close(self) -> None:
        """Close the connection. A transfer on another thread then raises `OSError`."""
        with self._lock:
            with suppress(OSError):  # Also affects the descriptors that forked processes hold.
                self._socket.shutdown(socket.SHUT_RDWR)
            self._socket.close()

    def _receive_bytes(self, length: int) -> np.ndarray:
        buffer = np.empty(min(length, _INITIAL_BUFFER_BYTES), np.uint8)
        offset = 0
        while offset < length:
            if offset == len(buffer):
                received = buffer
                buffer = np.empty(min(length, _BUFFER_GROWTH_FACTOR * offset), np.uint8)
                buffer[:offset] = received
            received_count = self._transfer(self._socket.recv_into, buffer.data[offset:])
            if not received_count:
                raise ConnectionResetError("the peer closed the connection")
            offset += received_count
        return buffer

    def _transfer(self, operation: Callable[[Any], int], buffer: memoryview) -> int:
        """Retry the socket's `operation` on `buffer` until it succeeds; return its byte count."""
        waited_seconds = 0.0
        while waited_seconds < self.timeout_seconds:
            try:
                with self._lock:
                    return operation(buffer)
            except ssl.SSLWantReadError:
                event = select.POLLIN
            except ssl.SSLWantWriteError:
                event = select.POLLOUT
            if not self._poll_socket(event, _POLL_INTERVAL_MILLISECONDS):
                waited_seconds += _POLL_INTERVAL_MILLISECONDS / 1000
        raise TimeoutError(f"no response for {self.timeout_seconds:g} s")

    def _poll_socket(self, event: int, timeout_milliseconds: int) -> bool:
        poller = select.poll()
        poller.register(self._descriptor, event)
        return bool(poller.poll(timeout_milliseconds))
