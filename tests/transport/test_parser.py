"""Truncated, oversized and random frames and messages are rejected, with bounded memory."""

import json
import random
import socket
import struct
import tracemalloc
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from megatron_ext.transport.connection import FRAME_HEADER, Connection, create_tls_context
from megatron_ext.transport.messages import (
    MAX_MESSAGE_BYTES,
    ProtocolError,
    deserialize_message,
    serialize_message,
)

MEMORY_LIMIT_BYTES = 40 * 1024**2
TENSORS = [torch.randn(3, 16), torch.arange(5), torch.zeros(0, 2)]
VALID_MESSAGES = [serialize_message(TENSORS, ["a"], bits).numpy().tobytes() for bits in (0, 3, 12)]


def parse_message(data):
    return deserialize_message(torch.tensor(list(data), dtype=torch.uint8), torch.device("cpu"))


def assert_rejected_or_small(data):
    try:
        message = parse_message(data)
    except ProtocolError:
        return
    assert sum(tensor.nbytes for tensor in message.tensors) <= 64 * len(data)


def add_length_prefix(metadata):
    return struct.pack("<I", len(metadata)) + metadata


@pytest.mark.parametrize("data", VALID_MESSAGES, ids=len)
def test_truncated_or_extended_message_is_rejected(data):
    assert len(parse_message(data).tensors) == len(TENSORS)
    for malformed in [*(data[:length] for length in range(len(data))), data + b"\0"]:
        with pytest.raises(ProtocolError):
            parse_message(malformed)


def test_mutated_and_random_messages_raise_only_protocol_errors():
    rng = random.Random(0)
    for _ in range(3000):
        data = bytearray(rng.choice(VALID_MESSAGES))
        for _ in range(rng.randint(1, 3)):
            data[rng.randrange(60)] = rng.choice([rng.randrange(256), *b'0123456789[],-."e'])
        assert_rejected_or_small(data)
        assert_rejected_or_small(rng.randbytes(rng.randrange(40)))


EDGE_VALUES = st.sampled_from([-1, 2**31, 2**32, 2**63, 10**30, 1.0, True, None, "1", []])


@settings(max_examples=400, deadline=None, derandomize=True)
@given(st.lists(st.lists(st.integers(0, 17) | EDGE_VALUES, max_size=7), max_size=2))
def test_arbitrary_descriptors_raise_only_protocol_errors(descriptors):
    sizes = [entry[2] for entry in descriptors if len(entry) > 2 and entry[2] in range(18)]
    metadata = json.dumps([None, *descriptors]).encode()
    assert_rejected_or_small(add_length_prefix(metadata) + bytes(int(sum(sizes))))


@pytest.mark.parametrize(
    "metadata",
    [
        b"[0,[0,0,0,1000000000]]",  # a large shape without data
        b"[0,[0,0,4000000000,1000000000]]",
        b"[0,[0,0,0,0,4000000000,4000000000,4000000000]]",
        b"[" * 200_000,
        b"[" + b"1" * 5000 + b"]",
        b"[0" + b",[0,0,0,0]" * 5000 + b"]",
        b"{}",
    ],
    ids=range(7),
)
def test_oversized_metadata_is_rejected(metadata):
    with pytest.raises(ProtocolError):
        parse_message(add_length_prefix(metadata))


def receive_frames(data):
    """Send `data` from an authenticated peer, and parse frames until an exception is raised."""
    client_context, server_context = (create_tls_context(bytes(32), side) for side in (False, True))

    def send_data(address):
        with client_context.wrap_socket(socket.create_connection(address, 30)) as client:
            client.sendall(data)

    with socket.create_server(("127.0.0.1", 0)) as server, ThreadPoolExecutor(1) as executor:
        executor.submit(send_data, server.getsockname())
        tls_socket = server_context.wrap_socket(server.accept()[0], server_side=True)
        with closing(Connection(tls_socket, 30)) as connection:
            while True:
                connection.receive_frame()


def test_malformed_frames_are_rejected_within_a_memory_limit():
    rng = random.Random(0)
    cases = [
        (FRAME_HEADER.pack(0, MAX_MESSAGE_BYTES + 1), ProtocolError),
        (FRAME_HEADER.pack(1, 1), ProtocolError),
        (FRAME_HEADER.pack(5, 0), ProtocolError),
        (FRAME_HEADER.pack(0, MAX_MESSAGE_BYTES) + bytes(100_000), ConnectionError),
        (FRAME_HEADER.pack(0, 10)[:5], ConnectionError),
        *((rng.randbytes(100), ProtocolError) for _ in range(30)),
    ]
    tracemalloc.start()
    try:
        for data, error_type in cases:
            with pytest.raises(error_type):
                receive_frames(data)
        _, peak_bytes = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert peak_bytes < MEMORY_LIMIT_BYTES
