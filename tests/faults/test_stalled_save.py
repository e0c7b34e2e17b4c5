"""A run waits for a slow checkpoint write, but not for a stalled one."""

import os
import time

import pytest

from megatron_ext.checkpoint import saver
from megatron_ext.cli.main import main
from tests.helpers.ranks import launch_ranks


def train_with_delayed_write(argv, sleep_seconds):
    def write_after_delay(*arguments, write_shards=saver.write_shards):
        for seconds in sleep_seconds if os.environ.get("RANK", "1") == "1" else ():
            time.sleep(seconds)
        return write_shards(*arguments)

    saver.write_shards = write_after_delay
    main(argv)


def create_argv(corpus, flags):
    return (
        f"pretrain-bert {corpus} --device cpu --num-layers 1 --hidden-size 8 --seq-length 16 "
        f"--num-attention-heads 2 --micro-batch-size 2 --eval-iters 0 --lr 1e-3 {flags}"
    ).split()


@pytest.mark.parametrize(
    ("sleep_seconds", "message"), [([0.25] * 32, "Saved "), ([3600], "has stalled for 6 s")]
)
def test_only_a_stalled_write_ends_the_run(corpus, tmp_path, sleep_seconds, message):
    flags = f"--train-iters 1 --save {tmp_path} --distributed-timeout-minutes 0.1"
    outcome = launch_ranks(2, train_with_delayed_write, create_argv(corpus, flags), sleep_seconds)
    assert message in outcome.output and "Traceback" not in outcome.output, outcome.output
    assert any(outcome.exit_codes) == (len(sleep_seconds) == 1)


def test_stalled_timed_save_ends_a_single_process_before_its_last_step(corpus, tmp_path):
    flags = f"--train-iters 100 --save {tmp_path} --save-interval-in-mins 0"
    argv = create_argv(corpus, f"{flags} --distributed-timeout-minutes 0.02")
    outcome = launch_ranks(0, train_with_delayed_write, argv, [3600], seconds=60)
    assert outcome.exit_codes == [1]
    assert "has stalled for 1.2 s" in outcome.output and " iteration " not in outcome.output
