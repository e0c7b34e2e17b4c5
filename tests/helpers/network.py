"""Loopback connections to a job that a test has started."""

import socket
import threading
import time
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field

import psutil

LOOPBACK = "127.0.0.1"


@dataclass
class Relay:
    """The port of a TCP relay, and the bytes that it has forwarded in each direction."""

    port: int
    client_bytes: bytearray = field(default_factory=bytearray)
    server_bytes: bytearray = field(default_factory=bytearray)


def connect_when_listening(port):
    for _ in range(2400):
        with suppress(ConnectionRefusedError):
            return socket.create_connection((LOOPBACK, port), 120)
        time.sleep(0.05)
    raise TimeoutError(f"No process listens on port {port}.")


def list_listen_addresses(process):
    sockets = process.net_connections("tcp")
    return {tuple(entry.laddr) for entry in sockets if entry.status == psutil.CONN_LISTEN}


@contextmanager
def open_relay(server_port):
    """Yield a `Relay` that forwards its first connection to `server_port`."""

    def relay_connection():
        with (
            suppress(OSError),
            listener.accept()[0] as client,
            connect_when_listening(server_port) as server,
        ):
            arguments = server, client, relay.server_bytes
            thread = threading.Thread(target=_forward_bytes, args=arguments, daemon=True)
            thread.start()
            _forward_bytes(client, server, relay.client_bytes)
            thread.join()

    with socket.create_server((LOOPBACK, 0)) as listener:
        relay = Relay(listener.getsockname()[1])
        threading.Thread(target=relay_connection, daemon=True).start()
        yield relay


def _forward_bytes(source, destination, recording):
    with suppress(OSError):
        while data := source.recv(65536):
            recording.extend(data)
            destination.sendall(data)
    with suppress(OSError):
        destination.shutdown(socket.SHUT_WR)
