"""Training runs that stop on a signal or an exit flag, and runs that fail."""

import multiprocessing
import os
import signal
import socket
import subprocess
import time

import pytest

from megatron_ext import pretrain
from megatron_ext.tasks import bert
from megatron_ext.training.trainer import Trainer
from tests.helpers.ranks import find_free_port, launch_ranks
from tests.helpers.runs import (
    DROPOUT,
    assert_logs_match,
    create_tiny_flags,
    get_error_message,
    get_weight_shards,
    pretrain_bert,
    run_pretraining_job,
)

PIPELINE_2 = "--pipeline-model-parallel-size 2"


def pretrain_with_hook(argv, iteration, hook):
    """Pretrain, passing each forward output of `iteration` through `hook` on the last rank."""
    step = Trainer.run_step
    trainers = []
    Trainer.run_step = lambda self, batches: (trainers.append(self), step(self, batches))[1]

    def forward_step(*arguments):
        output = bert.forward_step(*arguments)
        trainer = trainers[-1]
        is_last_rank = trainer.mesh.rank == trainer.mesh.size - 1
        return (
            hook(output) if is_last_rank and trainer.progress.iteration + 1 == iteration else output
        )

    providers = bert.dataset_provider, bert.model_provider, bert.get_batch, forward_step
    try:
        return get_weight_shards(pretrain(*providers, argv=argv))
    except SystemExit:
        assert all(weight.values.isfinite().all() for weight in trainers[-1].weights.all)
        raise


def pretrain_with_signals(argv, signals=(signal.SIGTERM,)):
    signal.signal(signal.SIGINT, signal.default_int_handler)  # background jobs ignore it
    pending_signals = list(signals)

    def signal_rank_and_loaders(output):
        while pending_signals:
            signal_number = pending_signals.pop()
            for pid in [os.getpid(), *(child.pid for child in multiprocessing.active_children())]:
                # Send the signal from another process, as a launcher does.
                subprocess.run(["sh", "-c", f"kill -{signal_number:d} {pid}"], check=True)
        return output

    return pretrain_with_hook(argv, 3, signal_rank_and_loaders)


def pretrain_with_hangup(argv):
    signal.signal(signal.SIGHUP, signal.SIG_DFL)
    return pretrain_with_signals(argv, [signal.SIGHUP])


def pretrain_with_exception(argv):
    pretrain_with_hook(argv, 2, lambda _: [][0])


def pretrain_with_hang(argv):
    pretrain_with_hook(argv, 2, lambda _: time.sleep(3600))


def pretrain_with_closed_pipe(argv):
    def close_reader(output):
        read_end, write_end = os.pipe()
        os.dup2(write_end, 1)
        os.close(read_end)
        return output

    return pretrain_with_hook(argv, 3, close_reader)


def pretrain_under_nohup(argv):
    signal.signal(signal.SIGHUP, signal.SIG_IGN)
    return pretrain_with_signals(argv, [signal.SIGHUP])


def test_sigterm_to_one_rank_and_its_loaders_saves_resumable_checkpoint(corpus, tmp_path):
    flags = f"{PIPELINE_2} {DROPOUT}"
    checkpoint_flags = f"{flags} --save {tmp_path} --load {tmp_path}"
    stopped_run = run_pretraining_job(
        2, corpus, f"{checkpoint_flags} --num-workers 1", pretrain_with_signals
    )
    assert stopped_run.output.count("Stopping after iteration 3: SIGTERM") == 1
    rows = stopped_run.rows + run_pretraining_job(2, corpus, checkpoint_flags).rows
    assert_logs_match(rows, run_pretraining_job(2, corpus, flags).rows, tolerance=0)


@pytest.mark.parametrize(
    ("world_size", "has_save_flag", "interrupt_count", "expect_checkpoint"),
    [(0, True, 1, True), (2, True, 1, True), (0, True, 2, False), (0, False, 1, False)],
)
def test_ctrl_c_saves_unless_it_is_repeated(
    corpus, tmp_path, world_size, has_save_flag, interrupt_count, expect_checkpoint
):
    flags = create_tiny_flags(corpus, "--num-workers 1" + f" --save {tmp_path}" * has_save_flag)
    outcome = launch_ranks(
        world_size, pretrain_with_signals, flags, [signal.SIGINT] * interrupt_count
    )
    assert 130 in outcome.exit_codes and "Traceback" not in outcome.output, outcome.output
    assert ("Stopping after iteration 3: Ctrl-C" in outcome.output) == expect_checkpoint
    assert [path.name for path in tmp_path.glob("iter_*")] == ["iter_0000003"] * expect_checkpoint


@pytest.mark.parametrize(
    ("flag", "last_iteration"), [("--exit-duration-in-mins 0", 1), ("--exit-interval 4", 4)]
)
def test_exit_flags_save_and_stop(corpus, tmp_path, flag, last_iteration):
    run = run_pretraining_job(2, corpus, f"{flag} --save {tmp_path} --log-interval 100")
    assert run.column("iteration") == [last_iteration]
    assert f"Stopping after iteration {last_iteration}: {flag}." in run.output
    assert int((tmp_path / "latest_checkpointed_iteration.txt").read_text()) == last_iteration


@pytest.mark.parametrize("layout", ["", PIPELINE_2, "--tensor-model-parallel-size 2"])
def test_failed_rank_ends_job_and_reports_its_exception(corpus, layout):
    outcome = launch_ranks(
        2, pretrain_with_exception, create_tiny_flags(corpus, layout), seconds=60
    )
    assert outcome.exit_codes[1] == 1
    assert "IndexError" in outcome.output.split("Rank 1 failed:")[1]
    assert "Rank 0 failed" not in outcome.output


@pytest.mark.parametrize("layout", ["", PIPELINE_2])
def test_hung_rank_ends_job_after_distributed_timeout(corpus, layout):
    flags = create_tiny_flags(corpus, f"{layout} --distributed-timeout-minutes 0.05")
    outcome = launch_ranks(2, pretrain_with_hang, flags, seconds=60)
    assert outcome.exit_codes[0] == 1
    assert "iteration        1/" in outcome.output
    assert "--distributed-timeout-minutes" in outcome.output


@pytest.mark.parametrize(
    ("entry", "last_iteration"),
    [(pretrain_with_hangup, 3), (pretrain_with_closed_pipe, 4), (pretrain_under_nohup, 10)],
)
def test_lost_terminal_saves_before_exit(corpus, tmp_path, entry, last_iteration):
    run = run_pretraining_job(0, corpus, f"--save {tmp_path} --num-workers 1", entry)
    assert run.column("iteration")[-1] == last_iteration
    assert [path.name for path in tmp_path.glob("iter_*")] == [f"iter_{last_iteration:07d}"]
    assert "Traceback" not in run.output and "Exception" not in run.output


@pytest.mark.parametrize(
    ("stop_flag", "entry", "validated_before_exit"),
    [("--exit-interval 3", pretrain_bert, [3]), ("", pretrain_with_signals, [])],
)
def test_validation_at_a_stop_is_logged_exactly_once(
    corpus, tmp_path, stop_flag, entry, validated_before_exit
):
    flags = f"--eval-interval 3 --train-iters 4 --save {tmp_path} --load {tmp_path}"
    stopped_run = run_pretraining_job(0, corpus, f"{flags} {stop_flag}", entry)
    assert stopped_run.column("iteration", "valid") == validated_before_exit
    rows = stopped_run.rows + run_pretraining_job(0, corpus, flags).rows
    expected = run_pretraining_job(0, corpus, "--eval-interval 3 --train-iters 4")
    assert_logs_match(rows, expected.rows, tolerance=0)
    assert not list(tmp_path.glob("*/validation_pending"))


@pytest.mark.parametrize("flag", ["--loss-scale", "--initial-loss-scale 4e30 --min-loss-scale"])
def test_fp16_run_stops_after_persistent_overflow(corpus, flag):
    flags = f"--fp16 {flag} 1e30 --num-layers 1 --global-batch-size 2 --train-iters 60"
    message = get_error_message(0, corpus, f"{flags} --eval-iters 0")
    assert f"50 steps all overflowed at {flag.split()[-1]} 1e+30" in message


def pretrain_with_environment(argv, variables):
    os.environ.update(variables)
    pretrain_bert(argv)


@pytest.mark.parametrize("fault", ["missing rank", "port in use", "no launcher"])
def test_rendezvous_failure_reports_its_cause(corpus, fault):
    with socket.create_server(("127.0.0.1", 0)) as bound_socket:
        port = bound_socket.getsockname()[1] if fault == "port in use" else find_free_port()
        rendezvous_variables = {
            "WORLD_SIZE": "2",
            "MASTER_ADDR": "127.0.0.1",
            "MASTER_PORT": str(port),
        }
        variables = rendezvous_variables
        message = f"2 ranks did not meet at 127.0.0.1:{port}"
        if fault == "no launcher":
            variables = {}
            message = "RANK is set, but not WORLD_SIZE, MASTER_ADDR, MASTER_PORT"
        flags = create_tiny_flags(corpus, "--distributed-timeout-minutes 0.01")
        outcome = launch_ranks(
            0, pretrain_with_environment, flags, variables | {"RANK": "0"}, seconds=60
        )
    assert outcome.exit_codes == [1]
    assert message in outcome.output and "Traceback" not in outcome.output


def fail_with_world_size_set(argv):
    os.environ["WORLD_SIZE"] = "8"  # Megatron-LM's shell scripts set it without a launcher
    pretrain_with_exception(argv)


def test_single_process_reports_its_exception_when_world_size_is_set(corpus):
    outcome = launch_ranks(0, fail_with_world_size_set, create_tiny_flags(corpus))
    assert outcome.output.splitlines()[-1].startswith("IndexError")
