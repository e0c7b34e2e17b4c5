"""A failing log destination costs a warning, and never the run."""

import json
import os
import resource

import pytest
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from megatron_ext.training.trainer import Trainer
from tests.helpers.ranks import launch_ranks
from tests.helpers.runs import (
    create_tiny_flags,
    get_error_message,
    pretrain_bert,
    run_pretraining_job,
)

_FILE_SIZE_LIMIT = 400


def pretrain_with_temporary_quota(argv):
    """Limit the size of files in iterations 1 to 5. The console output goes to /dev/null."""
    run_step = Trainer.run_step
    _, hard_limit = resource.getrlimit(resource.RLIMIT_FSIZE)

    def set_limit_and_run_step(trainer, batches):
        limit = _FILE_SIZE_LIMIT if trainer.progress.iteration < 5 else hard_limit
        resource.setrlimit(resource.RLIMIT_FSIZE, (limit, hard_limit))
        return run_step(trainer, batches)

    Trainer.run_step = set_limit_and_run_step
    os.dup2(os.open(os.devnull, os.O_WRONLY), 1)
    return pretrain_bert(argv)


def test_rows_of_a_temporary_write_failure_are_written_later(corpus, one_process, tmp_path):
    flags = f"--tensorboard-dir {tmp_path}"
    run = run_pretraining_job(0, corpus, flags, pretrain_with_temporary_quota)
    assert run.column("loss") == one_process().column("loss")
    events = EventAccumulator(str(tmp_path)).Reload().Scalars("lm loss")
    assert [event.step for event in events] == run.column("iteration")
    assert [event.value for event in events] == pytest.approx(run.column("lm_loss"))


@pytest.mark.skipif(not os.path.exists("/dev/full"), reason="needs /dev/full")
def test_full_metrics_file_warns_once(corpus, tmp_path):
    argv = create_tiny_flags(corpus, f"--metrics-file /dev/full --save {tmp_path}")
    outcome = launch_ranks(0, pretrain_bert, argv)
    assert outcome.exit_codes == [0]
    assert outcome.output.count("warning: Cannot write --metrics-file /dev/full: No space") == 1
    assert (tmp_path / "iter_0000010").is_dir()


def pretrain_with_full_standard_output(argv):
    os.dup2(os.open("/dev/full", os.O_WRONLY), 1)
    return pretrain_bert(argv)


@pytest.mark.skipif(not os.path.exists("/dev/full"), reason="needs /dev/full")
def test_full_standard_output_warns_once(corpus, one_process):
    run = run_pretraining_job(0, corpus, "", pretrain_with_full_standard_output)
    assert run.column("loss") == one_process().column("loss")
    assert run.output.count("warning: Cannot write to standard output: No space") == 1


def test_row_does_not_join_the_partial_line_of_a_killed_job(corpus, tmp_path):
    path = tmp_path / "metrics.jsonl"
    path.write_text('{"split": "tra')
    launch_ranks(0, pretrain_bert, create_tiny_flags(corpus, f"--metrics-file {path}"))
    assert json.loads(path.read_text().splitlines()[1])["iteration"] == 1


@pytest.mark.parametrize("flag", ["--metrics-file", "--tensorboard-dir"])
def test_wrong_path_is_an_error_before_the_first_step(corpus, tmp_path, flag):
    (tmp_path / "file").touch()
    assert f"Cannot write {flag}" in get_error_message(0, corpus, f"{flag} {tmp_path}/file/log")
