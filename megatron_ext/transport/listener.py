"""Accepts and authenticates the connections of other ranks.

Handshakes proceed concurrently without blocking, so idle or slow clients cannot delay a rank.
"""

import selectors
import socket
import ssl
import struct
import time
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple, Self, cast

from megatron_ext.transport.connection import create_tls_context
from megatron_ext.transport.secret import Secret
from megatron_ext.utils.log import ANY_RANK, get_logger

logger = get_logger(__name__)

_HELLO = struct.Struct("<III")
# Beyond this count, the oldest unauthenticated connection is closed. A rank then connects again.
_MAX_PENDING_CONNECTIONS = 128
_MAX_REPORTED_ADDRESSES = 8


class Hello(NamedTuple):
    """The first data that a client sends after the TLS handshake."""

    source_rank: int
    destination_rank: int
    world_size: int

    def to_bytes(self) -> bytes:
        return _HELLO.pack(*self)


@dataclass(frozen=True)
class Client:
    """An authenticated connection, with its remote IP address and its `Hello`."""

    socket: ssl.SSLSocket
    address: str
    hello: Hello


class Listener:
    """Listens on `addresses`, until the end of a `with` block.

    Args:
        addresses: Local IPv4 addresses.
        port: The port for all of `addresses`, or 0 to choose a free one.
        secret: The key that clients must have.
    """

    def __init__(self, addresses: Sequence[str], port: int, secret: Secret) -> None:
        self.addresses = addresses
        self.port = port
        self.rejected_addresses: set[str] = set()
        self._secret_path = secret.path
        self._context = create_tls_context(secret.key, is_server=True)
        self._selector = selectors.DefaultSelector()
        self._pending: dict[ssl.SSLSocket, str] = {}  # remote addresses, oldest connection first
        try:
            for address in addresses:
                server = socket.create_server((address, self.port), backlog=socket.SOMAXCONN)
                server.setblocking(False)
                self._selector.register(server, selectors.EVENT_READ)
                self.port = server.getsockname()[1]
        except OSError:
            self.__exit__()
            raise

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        for key in list(self._selector.get_map().values()):
            cast(socket.socket, key.fileobj).close()
        self._selector.close()

    def accept_client(self, deadline: float) -> Client | None:
        """Return the next client that has the key, or None at `deadline`, a monotonic time."""
        while (remaining_seconds := deadline - time.monotonic()) > 0:
            for key, _ in self._selector.select(min(remaining_seconds, 60)):
                ready = cast(socket.socket, key.fileobj)
                if not isinstance(ready, ssl.SSLSocket):
                    self._start_handshake(ready)
                elif ready in self._pending and (client := self._continue_handshake(ready)):
                    return client
        return None

    def _start_handshake(self, server: socket.socket) -> None:
        if len(self._pending) >= _MAX_PENDING_CONNECTIONS:
            self._remove_pending(next(iter(self._pending))).close()
        try:
            plain_socket, (address, _) = server.accept()
            with plain_socket:  # On success, `wrap_socket` detaches it.
                plain_socket.setblocking(False)
                tls_socket = self._context.wrap_socket(
                    plain_socket, server_side=True, do_handshake_on_connect=False
                )
        except OSError:  # The client has already disconnected.
            return
        self._pending[tls_socket] = address
        self._selector.register(tls_socket, selectors.EVENT_READ)

    def _continue_handshake(self, tls_socket: ssl.SSLSocket) -> Client | None:
        address = self._pending[tls_socket]
        try:
            tls_socket.do_handshake()
            hello = Hello(*_HELLO.unpack(tls_socket.recv(_HELLO.size)))
        except ssl.SSLWantReadError:
            self._selector.modify(tls_socket, selectors.EVENT_READ)
        except ssl.SSLWantWriteError:
            self._selector.modify(tls_socket, selectors.EVENT_WRITE)
        except (OSError, struct.error) as error:
            self._remove_pending(tls_socket).close()
            if type(error) is ssl.SSLError:  # A port scan or a health check only disconnects.
                self._report_rejection(address)
        else:
            return Client(self._remove_pending(tls_socket), address, hello)
        return None

    def _remove_pending(self, tls_socket: ssl.SSLSocket) -> ssl.SSLSocket:
        del self._pending[tls_socket]
        self._selector.unregister(tls_socket)
        return tls_socket

    def _report_rejection(self, address: str) -> None:
        rejected = self.rejected_addresses
        if address not in rejected and len(rejected) < _MAX_REPORTED_ADDRESSES:
            rejected.add(address)
            logger.warning(
                f"Rejected a connection from {address}, which does not have this job's key. If it "
                f"is one of the ranks, copy {self._secret_path} to that machine.",
                extra=ANY_RANK,
            )
