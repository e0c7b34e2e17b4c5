"""Channels and rendezvous, between processes on the loopback interface."""

import os
import signal
import sys
import threading
import time
from datetime import timedelta

import pytest
import torch

from megatron_ext.base.inference_config import NetworkConfig
from megatron_ext.base.parallel_config import ParallelConfig
from megatron_ext.cli.failures import report_failures
from megatron_ext.parallel.mesh import Mesh
from megatron_ext.transport.channel import Peers
from megatron_ext.utils.errors import UserError
from tests.helpers.ranks import find_free_port, launch_ranks, run_on_ranks

LOOPBACK_INTERFACE = "lo0" if sys.platform == "darwin" else "lo"


def create_peers(timeout_seconds=60, **options):
    return Peers(torch.device("cpu"), timedelta(seconds=timeout_seconds), **options)


def export_two_rank_environment(rank):
    config = NetworkConfig(rank=rank, world_size=2, address="127.0.0.1", port=find_free_port())
    config.export_environment()


def send_around_ring():
    with create_peers() as peers:
        previous_rank = (peers.rank - 1) % 3
        next_channel = peers[(peers.rank + 1) % 3]
        previous_channel = peers[previous_rank]
        for row_count in (5, 0, 100_000, 1):
            next_channel.send(torch.full((row_count, 3), peers.rank + 0.5), header=row_count)
            (values,), header = previous_channel.receive()
            assert header == row_count
            assert torch.equal(values, torch.full((row_count, 3), previous_rank + 0.5))
        return next_channel.bytes_sent, previous_channel.bytes_received, peers.addresses


def test_messages_of_any_size_arrive_in_order_with_equal_byte_counts():
    for bytes_sent, bytes_received, addresses in run_on_ranks(3, send_around_ring):
        assert bytes_sent == bytes_received
        assert 0 < bytes_sent - 12 * 100_006 < 4 * 64
        assert addresses == ["127.0.0.1"] * 3


def reply_after_peer_timeout():
    with create_peers() as peers:
        channel = peers[1 - peers.rank]
        channel.exchange_header(None)
        channel.connection.timeout_seconds = (3, 60)[peers.rank]
        time.sleep(4 * peers.rank)
        return channel.exchange_header("late")


def test_heartbeats_keep_a_busy_rank_alive_when_its_peer_has_a_shorter_timeout():
    assert run_on_ranks(2, reply_after_peer_timeout)[0] == "late"


def fail_on_rank_1(failure):
    try:
        with create_peers(redacts_errors=failure == "redacted error") as peers:
            if peers.rank == 0:
                peers[1].connection.timeout_seconds = 1 if failure == "hang" else 60
                peers[1].receive()
            elif failure == "exit":
                os._exit(0)
            elif failure == "interrupt":
                raise KeyboardInterrupt
            elif failure == "stall":
                peers.timeout_seconds = 1
                time.sleep(60)
            elif failure == "hang":
                os.kill(os.getpid(), signal.SIGSTOP)
            raise UserError("The label 'private' is new.")
    except (UserError, KeyboardInterrupt) as error:
        if os.environ["RANK"] == "0":
            print(error, flush=True)
            os._exit(1)
        time.sleep(30)


@pytest.mark.parametrize(
    ("failure", "message"),
    [
        ("exit", "disconnected"),
        ("hang", "timed out"),
        ("stall", "has stopped. Rank 1 stalled"),
        ("error", "has stopped. The label 'private' is new."),
        ("interrupt", "has stopped. It was interrupted."),
        ("redacted error", "has stopped. See that rank's output for the error."),
    ],
)
def test_peer_failure_is_reported_with_rank_and_address(failure, message):
    assert f"Rank 1, at 127.0.0.1, {message}" in launch_ranks(2, fail_on_rank_1, failure).output


def send_to_frozen_rank_with_unread_messages():
    with report_failures(), create_peers(max_in_flight=2) as peers:
        channel = peers[1 - peers.rank]
        channel.connection.timeout_seconds = 2
        if peers.rank == 1:
            threading.Timer(0.5, os.kill, [os.getpid(), signal.SIGSTOP]).start()
        while True:
            channel.send(torch.zeros(1000))


def test_sender_detects_a_frozen_peer_while_its_own_receive_queue_is_full():
    outcome = launch_ranks(2, send_to_frozen_rank_with_unread_messages, seconds=30)
    assert "Rank 1, at 127.0.0.1, timed out" in outcome.output


def exchange_large_messages_concurrently():
    tensors = [torch.arange(size, dtype=torch.int32) for size in (5_000_000, 70_001, 1) * 3]
    with create_peers() as peers:
        channel = peers[1 - peers.rank]
        sender = threading.Thread(target=lambda: [channel.send(tensor) for tensor in tensors])
        sender.start()
        is_equal = [torch.equal(channel.receive().tensors[0], tensor) for tensor in tensors]
        sender.join()
        return is_equal


def test_large_messages_cross_in_both_directions():
    assert run_on_ranks(2, exchange_large_messages_concurrently) == [[True] * 9] * 2


def join_twice_beside_a_process_group():
    Mesh(ParallelConfig(device="cpu"))
    results = []
    for _ in range(2):
        with create_peers() as peers:
            results.append(peers.all_gather_json(peers.rank))
    return results


def test_ranks_join_repeatedly_while_a_process_group_occupies_the_port():
    assert run_on_ranks(2, join_twice_beside_a_process_group) == [[[0, 1]] * 2] * 2


def join_without_rank_0(options):
    export_two_rank_environment(rank=1)
    with pytest.raises(UserError) as caught:
        create_peers(1, **options)
    return str(caught.value)


@pytest.mark.parametrize(
    ("options", "message"),
    [({}, "did not meet at 127.0.0.1:"), ({"interface": "none0"}, "--interface none0 has no")],
)
def test_rendezvous_error_names_the_address_or_interface(options, message):
    assert message in run_on_ranks(0, join_without_rank_0, options, seconds=30)[0]


def interrupt_rendezvous():
    export_two_rank_environment(rank=0)
    signal.signal(signal.SIGINT, signal.default_int_handler)
    threading.Timer(1, os.kill, [os.getpid(), signal.SIGINT]).start()
    with report_failures():
        create_peers(600)


def test_pending_rendezvous_is_logged_and_sigint_terminates_it():
    outcome = launch_ranks(0, interrupt_rendezvous, seconds=60)
    assert "Rank 0 is waiting for the other rank(s) at 127.0.0.1:" in outcome.output
    assert outcome.exit_codes == [128 + signal.SIGINT]


def join_on_loopback_interface():
    with create_peers(interface=LOOPBACK_INTERFACE) as peers:
        return peers.addresses


def test_interface_argument_is_used_and_each_rank_logs_its_address():
    outcome = launch_ranks(2, join_on_loopback_interface)
    assert outcome.results == [["127.0.0.1"] * 2] * 2, outcome.output
    assert "Rank 0 of 2 listens at 127.0.0.1:" in outcome.output
    assert "Rank 1 of 2 connected from 127.0.0.1 to 127.0.0.1:" in outcome.output


def test_incomplete_network_flags_error_lists_only_the_missing_flags():
    with pytest.raises(UserError, match=r"Missing --address\."):
        NetworkConfig(rank=0, world_size=2).export_environment()
