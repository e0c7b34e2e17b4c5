"""Connects every pair of ranks by TLS.

1. Every other rank connects to rank 0, which replies with all ranks' addresses.
2. Each rank between the first and the last listens on a free port, and rank 0 distributes these
   endpoints.
3. Each rank connects to the lower ranks, and accepts the higher ones.

Two ranks therefore need one port, on rank 0. No socket listens after the rendezvous.
"""

import os
import socket
import ssl
import time
from contextlib import ExitStack, suppress
from datetime import timedelta
from pathlib import Path
from typing import Any, NamedTuple

import torch
import torch.distributed as dist

from megatron_ext.parallel.rendezvous import (
    LOOPBACK_ADDRESS,
    check_rendezvous_variables,
    has_launcher_store,
)
from megatron_ext.transport.addresses import (
    find_source_address,
    get_interface_address,
    is_loopback,
    select_rendezvous_addresses,
)
from megatron_ext.transport.connection import Connection, FrameType, create_tls_context
from megatron_ext.transport.listener import Hello, Listener
from megatron_ext.transport.messages import ProtocolError, deserialize_message, serialize_message
from megatron_ext.transport.secret import load_secret
from megatron_ext.utils.errors import UserError
from megatron_ext.utils.log import ANY_RANK, get_logger

logger = get_logger(__name__)

_RETRY_INTERVAL_SECONDS = 0.05
_HANDSHAKE_TIMEOUT_SECONDS = 30
_PORT_KEY = "megatron_ext/transport/port"


class Network(NamedTuple):
    """This process's rank, every rank's address, and a connection to each other rank."""

    rank: int
    addresses: list[str]
    connections: dict[int, Connection]


def join_network(interface: str | None, secret_file: Path | None, timeout: timedelta) -> Network:
    """Connect to the other ranks that the environment variables describe, if there are any.

    Args:
        interface: The network interface to use. Default: the one that routes to the other ranks.
        secret_file: The file with the key that all ranks share. See `load_secret`.
        timeout: The maximum time to wait for the other ranks to join.
    """
    if "RANK" not in os.environ or os.environ.get("WORLD_SIZE") == "1":
        return Network(0, ["this machine"], {})
    check_rendezvous_variables()
    rendezvous = _Rendezvous(interface, secret_file, timeout)
    try:
        addresses = rendezvous.connect_all_ranks()
    except BaseException as error:
        for connection in rendezvous.connections.values():
            connection.close()
        if not isinstance(error, OSError | ProtocolError | dist.DistError):
            raise
        reason = str(error).partition("\n")[0].rstrip(".")
        raise UserError(
            f"Rendezvous failed: {rendezvous.world_size} ranks did not meet at "
            f"{rendezvous.endpoint}: {reason}. Start all ranks within "
            "--distributed-timeout-minutes, with a reachable --address and a free --port that no "
            "firewall blocks."
        ) from None
    return Network(rendezvous.rank, addresses, rendezvous.connections)


class _Rendezvous:
    """One rank's state during the rendezvous. `endpoint` is the address in use, for messages."""

    def __init__(self, interface: str | None, secret_file: Path | None, timeout: timedelta) -> None:
        environment = os.environ
        self.rank = int(environment["RANK"])
        self.world_size = int(environment["WORLD_SIZE"])
        self.connections: dict[int, Connection] = {}
        self._host = environment["MASTER_ADDR"]
        self._port = int(environment["MASTER_PORT"])
        if environment.get("LOCAL_WORLD_SIZE") == environment["WORLD_SIZE"]:
            self._host = LOOPBACK_ADDRESS
        self.endpoint = f"{self._host}:{self._port}"
        self._interface_address = get_interface_address(interface) if interface else None
        self._secret = load_secret(secret_file)
        self._timeout = timeout
        self._deadline = time.monotonic() + timeout.total_seconds()

    def connect_all_ranks(self) -> list[str]:
        """Fill `connections`, and return every rank's address."""
        store = None
        if has_launcher_store() or dist.is_initialized():
            # torch's store occupies MASTER_PORT. It is trusted only with the port of rank 0.
            store = dist.TCPStore(self._host, self._port, timeout=self._timeout)
        # Without torchrun, this rank may have been started long before the others.
        if "TORCHELASTIC_RUN_ID" not in os.environ:
            logger.info(
                f"Rank {self.rank} is waiting for the other rank(s) at {self.endpoint}.",
                extra=ANY_RANK,
            )
        return self._run_rank_zero(store) if self.rank == 0 else self._run_other_rank(store)

    def _run_rank_zero(self, store: dist.Store | None) -> list[str]:
        own_addresses = select_rendezvous_addresses(self._host, self._interface_address)
        with self._open_listener(own_addresses, 0 if store else self._port) as listener:
            if store:
                store.set(_PORT_KEY, str(listener.port))
            peer_addresses = self._accept_higher_ranks(listener)
        local_addresses = [connection.local_address for connection in self.connections.values()]
        addresses = [min(local_addresses, key=is_loopback), *peer_addresses]
        for rank in self.connections:
            self._send_value(rank, addresses)
        endpoints = [None, *map(self._receive_value, range(1, self.world_size))]
        for rank in self.connections:
            self._send_value(rank, endpoints)
        return addresses

    def _run_other_rank(self, store: dist.Store | None) -> list[str]:
        self._connect_to_rank(0, self._host, self._port, store)
        addresses = self._receive_value(0)
        address = self.connections[0].local_address
        logger.info(
            f"Rank {self.rank} of {self.world_size} connected from {address} to {self.endpoint}.",
            extra=ANY_RANK,
        )
        with ExitStack() as stack:
            listener = None
            if self.rank < self.world_size - 1:
                address = self._select_listen_address(address, addresses[self.rank + 1 :])
                listener = stack.enter_context(self._open_listener([address], 0))
            self._send_value(0, listener and [address, listener.port])
            endpoints = self._receive_value(0)
            for rank, (host, port) in enumerate(endpoints[1 : self.rank], 1):
                self._connect_to_rank(rank, host, port)
            if listener:
                self._accept_higher_ranks(listener)
        return addresses

    def _select_listen_address(self, source_address: str, client_addresses: list[str]) -> str:
        """Return an address that ranks at `client_addresses` can reach."""
        external_addresses = [address for address in client_addresses if not is_loopback(address)]
        if not external_addresses or not is_loopback(source_address):
            return source_address
        if self._interface_address:
            raise UserError(
                f"Rank {self.rank} would listen at {source_address}, which the rank at "
                f"{external_addresses[0]} cannot reach. Pass a different --interface."
            )
        return find_source_address(external_addresses[0])

    def _open_listener(self, addresses: list[str], port: int) -> Listener:
        listener = Listener(addresses, port, self._secret)
        self.endpoint = ", ".join(f"{address}:{listener.port}" for address in addresses)
        logger.info(
            f"Rank {self.rank} of {self.world_size} listens at {self.endpoint}.", extra=ANY_RANK
        )
        return listener

    def _accept_higher_ranks(self, listener: Listener) -> list[str]:
        """Accept a connection from each higher rank, and return their addresses in rank order."""
        expected_ranks = range(self.rank + 1, self.world_size)
        addresses: dict[int, str] = {}
        while missing_ranks := [rank for rank in expected_ranks if rank not in addresses]:
            client = listener.accept_client(self._deadline)
            if client is None:
                reason = f"rank(s) {', '.join(map(str, missing_ranks))} did not connect"
                if listener.rejected_addresses:
                    reason += f" with the key in {self._secret.path}"
                raise TimeoutError(reason)
            rank = client.hello.source_rank
            connection = Connection(client.socket, _HANDSHAKE_TIMEOUT_SECONDS)
            if problem := self._find_hello_problem(client.hello):
                logger.warning(f"Rejected a rank at {client.address}. {problem}", extra=ANY_RANK)
                with suppress(OSError):
                    connection.send_frame(FrameType.FAILURE, _encode_value(problem))
                connection.close()
                continue
            if rank in self.connections:
                self.connections[rank].close()
            self.connections[rank] = connection
            addresses[rank] = client.address
        return [addresses[rank] for rank in expected_ranks]

    def _find_hello_problem(self, hello: Hello) -> str | None:
        rank = hello.source_rank
        if hello.world_size != self.world_size:
            return (
                f"Rank {self.rank} has --world-size {self.world_size}, but rank {rank} has "
                f"{hello.world_size}. Use the same value on every rank."
            )
        if hello.destination_rank != self.rank or not self.rank < rank < self.world_size:
            return f"Rank {self.rank} expects no connection from rank {rank}. Check --port."
        # A rank sends nothing while it waits for rank 0, so a readable connection has ended.
        if rank in self.connections and not self.connections[rank].is_readable():
            return f"The job already has a rank {rank}. Pass each process its own --rank."
        return None

    def _connect_to_rank(
        self, rank: int, host: str, port: int, store: dist.Store | None = None
    ) -> None:
        """Connect to `rank`, retrying until the deadline unless it has another key.

        If `store` is set, the port is read from it instead.
        """
        context = create_tls_context(self._secret.key, is_server=False)
        while True:
            if store:  # At first, it may hold the port from before a restart.
                port = int(store.get(_PORT_KEY))
            self.endpoint = f"{host}:{port}"
            try:
                with socket.socket() as plain_socket:  # On success, `wrap_socket` detaches it.
                    plain_socket.settimeout(
                        min(_HANDSHAKE_TIMEOUT_SECONDS, self._get_remaining_seconds())
                    )
                    if self._interface_address:
                        plain_socket.bind((self._interface_address, 0))
                    plain_socket.connect((host, port))
                    if plain_socket.getsockname() == plain_socket.getpeername():
                        raise ConnectionRefusedError  # TCP connected a free local port to itself.
                    tls_socket = context.wrap_socket(plain_socket)
                tls_socket.sendall(Hello(self.rank, rank, self.world_size).to_bytes())
                self.connections[rank] = Connection(tls_socket, _HANDSHAKE_TIMEOUT_SECONDS)
                return
            except OSError as error:
                if type(error) in (ssl.SSLError, ssl.SSLCertVerificationError):
                    raise UserError(
                        f"Authentication with rank {rank} at {self.endpoint} failed: it does not "
                        f"have the key in {self._secret.path}. Copy rank 0's secret file to that "
                        "path, or pass a copy as --secret-file. Rank 0's log names its file."
                    ) from None
                if time.monotonic() >= self._deadline:
                    raise
            time.sleep(_RETRY_INTERVAL_SECONDS)

    def _send_value(self, rank: int, value: Any) -> None:
        self.connections[rank].send_frame(FrameType.DATA, _encode_value(value))

    def _receive_value(self, rank: int) -> Any:
        connection = self.connections[rank]
        connection.timeout_seconds = self._get_remaining_seconds()
        frame_type, payload = connection.receive_frame()
        value = deserialize_message(torch.from_numpy(payload), torch.device("cpu")).header
        if frame_type == FrameType.FAILURE:
            raise UserError(value)
        return value

    def _get_remaining_seconds(self) -> float:
        """Return the time until the deadline, but enough to complete an exchange in progress."""
        return max(self._deadline - time.monotonic(), 1)


def _encode_value(value: Any) -> memoryview:
    return serialize_message([], value, 0).numpy().data
