"""Authentication and encryption, between ranks that run as threads on the loopback interface."""

import os
import random
import socket
import ssl
import stat
from concurrent.futures import ThreadPoolExecutor, as_completed
from contextlib import ExitStack, suppress
from datetime import timedelta

import psutil
import pytest
import torch

from megatron_ext.transport import addresses, rendezvous
from megatron_ext.transport.connection import FrameType
from megatron_ext.transport.messages import serialize_message
from megatron_ext.transport.secret import load_secret
from megatron_ext.utils.errors import UserError
from tests.helpers.network import (
    LOOPBACK,
    connect_when_listening,
    list_listen_addresses,
    open_relay,
)
from tests.helpers.ranks import find_free_port


@pytest.fixture
def start_rank(monkeypatch, tmp_path):
    """A function that starts one rank's rendezvous, and returns a future for its connections."""
    default_port = find_free_port()
    ranks = []

    def start_rank(rank, world_size=2, secret_name="secret", port=default_port, timeout=30):
        variables = {"RANK": rank, "WORLD_SIZE": world_size, "MASTER_PORT": port}
        with monkeypatch.context() as patch:
            for name, value in (variables | {"MASTER_ADDR": LOOPBACK}).items():
                patch.setenv(name, str(value))
            state = rendezvous._Rendezvous(None, tmp_path / secret_name, timedelta(seconds=timeout))
        ranks.append(state)
        return executor.submit(lambda: state.connect_all_ranks() and state.connections)

    start_rank.port = default_port
    with ThreadPoolExecutor(8) as executor:
        yield start_rank
    for state in ranks:
        for connection in state.connections.values():
            connection.close()


def assert_connected(sender, receiver):
    sender.send_frame(FrameType.DATA, b"payload")
    assert receiver.receive_frame()[1].tobytes() == b"payload"


def test_clients_without_the_key_get_no_data_and_do_not_block_the_real_peer(
    start_rank, tmp_path, capsys
):
    earlier_addresses = list_listen_addresses(psutil.Process())
    first = start_rank(0)
    with ExitStack() as stack:
        for index in range(200):  # more than the listener keeps; some send half of a TLS record
            idle_socket = stack.enter_context(connect_when_listening(start_rank.port))
            idle_socket.sendall(b"\x16\x03\x01\x02\x00\x01"[: index % 7])
        assert list_listen_addresses(psutil.Process()) - earlier_addresses == {
            (LOOPBACK, start_rank.port)
        }

        with connect_when_listening(start_rank.port) as plain_socket:
            plain_socket.sendall(random.Random(0).randbytes(1000))
            with suppress(ConnectionResetError):
                assert len(plain_socket.recv(1000)) <= 7  # at most a TLS alert

        context = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
        context.check_hostname = False
        context.verify_mode = ssl.CERT_NONE
        with connect_when_listening(start_rank.port) as plain_socket, pytest.raises(ssl.SSLError):
            context.wrap_socket(plain_socket)

        with pytest.raises(UserError, match=f"key in {tmp_path / 'other'}. Copy rank 0's"):
            start_rank(1, secret_name="other").result()
        assert not first.done()
        assert_connected(start_rank(1).result()[0], first.result()[1])
    assert capsys.readouterr().out.count(f"copy {tmp_path / 'secret'} to that machine") == 1
    assert list_listen_addresses(psutil.Process()) == earlier_addresses


def test_server_without_the_key_is_rejected_even_if_it_has_a_certificate():
    context = rendezvous.create_tls_context(bytes(32), is_server=False)
    assert context.verify_mode == ssl.CERT_REQUIRED
    assert context.cert_store_stats()["x509"] == 0


def test_relayed_bytes_hold_no_plaintext(start_rank):
    first = start_rank(0)
    with open_relay(start_rank.port) as relay:
        second = start_rank(1, port=relay.port)
        values = torch.full([2000], 1.2345)
        data = serialize_message([values], "private header", 0).numpy().tobytes()
        endpoints = first.result()[1], second.result()[0]
        for sender, receiver in endpoints, endpoints[::-1]:
            sender.send_frame(FrameType.DATA, data)
            assert receiver.receive_frame()[1].tobytes() == data
    relayed = relay.client_bytes + relay.server_bytes
    assert len(relayed) > 2 * len(data)
    for plaintext in b"private", LOOPBACK.encode(), values[:2].numpy().tobytes():
        assert plaintext not in relayed


def test_four_ranks_connect_pairwise(start_rank):
    futures = {rank: start_rank(rank, 4) for rank in (3, 1, 0, 2)}
    for rank, future in futures.items():
        assert future.result().keys() == futures.keys() - {rank}
        for peer_rank, connection in future.result().items():
            assert_connected(connection, futures[peer_rank].result()[rank])


def test_rank_with_other_flags_is_rejected_and_the_job_continues(start_rank):
    first = start_rank(0, 3)
    with pytest.raises(UserError, match="Rank 0 has --world-size 3, but rank 1 has 2"):
        start_rank(1, 2).result()
    duplicates = [start_rank(1, 3), start_rank(1, 3)]
    rejected = next(as_completed(duplicates))
    assert "already has a rank 1" in str(rejected.exception())
    assert start_rank(2, 3).result().keys() == {0, 1}
    assert first.result().keys() == {1, 2}


@pytest.mark.parametrize(
    ("host", "resolved", "interface_address", "expected"),
    [
        ("127.0.0.1", "127.0.0.1", None, ["127.0.0.1"]),
        ("localhost", "127.0.0.1", None, ["127.0.0.1"]),
        ("node", "192.0.2.1", None, ["192.0.2.1"]),
        ("node", "127.0.1.1", None, ["127.0.1.1", "192.0.2.1", "192.0.2.2"]),
        ("node", "127.0.1.1", "192.0.2.2", ["127.0.1.1", "192.0.2.2"]),
        ("gateway", "192.0.2.9", "192.0.2.2", ["192.0.2.2"]),
        ("gateway", "192.0.2.9", None, None),
    ],
)
def test_rank_zero_selects_its_listen_addresses(
    monkeypatch, host, resolved, interface_address, expected
):
    interfaces = {"lo": ["127.0.0.1"], "eth0": ["192.0.2.1"], "eth1": ["192.0.2.2"]}
    monkeypatch.setattr(addresses, "_list_interfaces", lambda: interfaces)
    monkeypatch.setattr(socket, "gethostbyname", lambda _host: resolved)
    if expected:
        assert addresses.select_rendezvous_addresses(host, interface_address) == expected
    else:
        with pytest.raises(UserError, match="add --interface on rank 0"):
            addresses.select_rendezvous_addresses(host, interface_address)


def test_concurrent_first_uses_create_one_private_secret_file(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CONFIG_HOME", str(tmp_path))
    with ThreadPoolExecutor(16) as executor:
        (secret,) = set(executor.map(load_secret, [None] * 16))
    assert list((tmp_path / "megatron_ext").iterdir()) == [secret.path]
    assert stat.S_IMODE(secret.path.stat().st_mode) == 0o600
    assert load_secret(tmp_path / "other").key != secret.key


def test_copied_secret_file_gives_the_same_key_and_a_warning_if_readable(tmp_path, capsys):
    secret = load_secret(tmp_path / "original")
    copy_path = tmp_path / "copy"
    copy_path.write_text(secret.path.read_text(), encoding="utf-8-sig", newline="\r\n")
    os.chmod(copy_path, 0o644)
    assert load_secret(copy_path).key == secret.key
    assert f"chmod 600 {copy_path}" in capsys.readouterr().out


@pytest.mark.parametrize("content", [b"", b"password\n", b"x" * 5000, None])
def test_unusable_secret_file_is_an_error(tmp_path, content):
    path = tmp_path
    if content is not None:
        path = tmp_path / "secret"
        path.write_bytes(content)
    with pytest.raises(UserError, match="--secret-file"):
        load_secret(path)
