"""Entire two-rank jobs reject clients without their key, and send only ciphertext."""

import random
import shlex
import ssl
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

import psutil
import pytest

from megatron_ext.cli import failures
from megatron_ext.cli.main import main
from megatron_ext.transport.connection import Connection
from megatron_ext.transport.secret import load_secret
from tests.helpers.checkpoints import create_huggingface_model
from tests.helpers.inference import assert_column_matches, create_tiny_classifier, read_rows
from tests.helpers.network import (
    LOOPBACK,
    connect_when_listening,
    list_listen_addresses,
    open_relay,
)
from tests.helpers.ranks import find_free_port, launch_ranks, run_on_ranks
from tests.helpers.split import create_job_flags

TLS_ALERT_BYTES = 7
EXCERPT_BYTES = 16


def run_command(command):
    """Run `command`, and return the payloads that it sent, as they were before encryption."""
    payloads = []
    send_frame = Connection.send_frame

    def record_and_send_frame(connection, frame_type, payload=b""):
        payloads.append(bytes(payload))
        send_frame(connection, frame_type, payload)

    Connection.send_frame = record_and_send_frame
    failures._GRACE_SECONDS = 0
    main(shlex.split(command))
    return payloads


def launch_rank(command, rank, port, secret_path):
    flags = f"--rank {rank} --address {LOOPBACK} --port {port} --secret-file {secret_path}"
    return launch_ranks(0, run_command, f"{command} {flags}", seconds=300)


def assert_clients_without_a_key_are_rejected(port):
    with connect_when_listening(port) as client, suppress(ConnectionResetError):
        client.sendall(random.Random(0).randbytes(1000))
        assert len(client.recv(1000)) <= TLS_ALERT_BYTES
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
    context.check_hostname = False
    context.verify_mode = ssl.CERT_NONE
    with connect_when_listening(port) as client, pytest.raises(ssl.SSLError):
        context.wrap_socket(client)


def assert_rank_is_rejected(command, port, secret_path):
    with open_relay(port) as relay:
        outcome = launch_rank(command, 1, relay.port, secret_path)
    assert outcome.exit_codes == [1] and "Traceback" not in outcome.output, outcome.output
    assert f"key in {secret_path}. Copy rank 0's secret file" in outcome.output
    assert relay.client_bytes and len(relay.server_bytes) <= TLS_ALERT_BYTES


def assert_payloads_are_encrypted(payloads, relayed_bytes):
    """Assert that the start (a header) and the middle (tensor data) of no payload was relayed."""
    assert len(relayed_bytes) > sum(map(len, payloads)) > 500
    excerpts = {
        payload[offset : offset + EXCERPT_BYTES]
        for payload in payloads
        if len(payload) >= 2 * EXCERPT_BYTES
        for offset in (0, len(payload) // 2)
    } - {bytes(EXCERPT_BYTES)}  # A TLS handshake may be padded with zeros.
    assert excerpts
    assert not [excerpt for excerpt in excerpts if excerpt in relayed_bytes]


def run_job_with_unauthorized_clients(command, directory):
    """Start rank 0, connect without its key, and then run rank 1 through a relay."""
    port = find_free_port()
    secret_path = load_secret(directory / "secret").path
    with ThreadPoolExecutor(1) as executor:
        rank_zero = executor.submit(launch_rank, command, 0, port, secret_path)
        with connect_when_listening(port) as idle_client:
            processes = psutil.Process().children(recursive=True)
            addresses = set()
            for process in processes:
                with suppress(psutil.NoSuchProcess):
                    addresses |= list_listen_addresses(process)
            assert {address for address in addresses if address[1] == port} == {(LOOPBACK, port)}
            assert_clients_without_a_key_are_rejected(port)
            assert_rank_is_rejected(command, port, load_secret(directory / "other_secret").path)
            assert_rank_is_rejected(command, port, directory / "missing_secret")
            with open_relay(port) as relay:
                second_outcome = launch_rank(command, 1, relay.port, secret_path)
                first_outcome = rank_zero.result()
            assert idle_client.recv(1000) == b""
    for outcome, relayed_bytes in [
        (first_outcome, relay.server_bytes),
        (second_outcome, relay.client_bytes),
    ]:
        assert outcome.exit_codes == [0], outcome.output
        assert_payloads_are_encrypted(outcome.results[0], relayed_bytes)
    assert f"listens at {LOOPBACK}:{port}." in first_outcome.output
    assert f"copy {secret_path} to that machine" in first_outcome.output


def test_infer_completes_with_only_its_authenticated_peer(tmp_path):
    case = create_tiny_classifier()
    output_path = tmp_path / "out.jsonl"
    flags = f"--device cpu --world-size 2 --partition 1,8,9,20 --output {output_path}"
    run_job_with_unauthorized_clients(f"infer {case.flags} {flags}", tmp_path)
    assert_column_matches(read_rows(output_path), "logits", case.expected_logits)


def test_split_finetune_completes_with_only_its_authenticated_peer(corpus, tmp_path):
    flags = create_job_flags(tmp_path, corpus, create_huggingface_model("BertForPreTraining"))
    command = (
        f"split-finetune {flags} --device cpu --split-layer 2 --epochs 1 --global-batch-size 8 "
        f"--log-interval 1 --metrics-file {tmp_path}"
    )
    run_on_ranks(2, run_command, f"{command}/expected.jsonl")
    run_job_with_unauthorized_clients(f"{command}/actual.jsonl", tmp_path)
    expected_losses, actual_losses = (
        [row["loss"] for row in read_rows(tmp_path / name) if "loss" in row]
        for name in ("expected.jsonl", "actual.jsonl")
    )
    assert len(expected_losses) >= 5
    assert actual_losses == expected_losses
