"""End-to-end tests of `pretrain-bert` and of user scripts that call `pretrain`."""

import json
import math
import os
import re
import runpy
import shlex
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import torch

from megatron_ext import pretrain
from megatron_ext.cli.main import main
from megatron_ext.models import StageModel
from megatron_ext.tasks import bert
from tests.helpers.ranks import launch_ranks
from tests.helpers.runs import (
    assert_logs_match,
    assert_runs_match,
    create_tiny_flags,
    get_error_message,
    get_weight_shards,
    run_pretraining_job,
)

ROOT = Path(__file__).parents[2]


def run_script(world_size, script, *flags, cwd):
    launcher = ["-m", "torch.distributed.run", "--standalone", "--local-addr=127.0.0.1"]
    command = [
        sys.executable,
        *([*launcher, f"--nproc_per_node={world_size}"] if world_size else []),
        script,
    ]
    return subprocess.run([*command, *flags], cwd=cwd, capture_output=True, text=True, timeout=150)


def run_script_on_forked_ranks(world_size, script, flags, directory):
    """Run `script` without the start-up time of an interpreter per rank, and return its output."""
    outcome = launch_ranks(world_size, execute_script, [str(script), *flags], directory)
    assert not any(outcome.exit_codes), outcome.output
    return outcome.output


def execute_script(argv, directory):
    os.chdir(directory)
    sys.argv = argv
    runpy.run_path(argv[0], run_name="__main__")


def test_user_script_matches_one_process(corpus, tmp_path):
    script = shutil.copy(ROOT / "examples/own_task.py", tmp_path)
    logs = []
    for world_size, layout in [
        (0, ""),
        (4, "--tensor-model-parallel-size 2 --pipeline-model-parallel-size 2"),
    ]:
        flags = create_tiny_flags(
            corpus, f"{layout} --length-loss-weight 3 --metrics-file {world_size}.jsonl"
        )
        run_script_on_forked_ranks(world_size, script, flags, tmp_path)
        logs.append([json.loads(line) for line in (tmp_path / f"{world_size}.jsonl").open()])
    assert_logs_match(*logs)
    first_row = logs[0][0]
    last_row = logs[0][-3]
    assert first_row["loss"] == pytest.approx(
        first_row["lm_loss"] + first_row["sop_loss"] + 3 * first_row["length_loss"]
    )
    assert last_row["length_loss"] < first_row["length_loss"] / 2


def test_demo_reduces_loss_and_fills_masks(tmp_path):
    flags = [
        "--demo",
        "--device=cpu",
        "--train-iters=40",
        "--log-interval=10",
        "--data-cache-path=.",
    ]
    output = run_script_on_forked_ranks(2, ROOT / "pretrain_bert.py", flags, tmp_path)
    losses = [float(loss) for loss in re.findall(r"\| lm loss: (\S+)", output)]
    assert len(losses) == 4
    assert losses[-1] < losses[0] - 0.5
    assert len(re.findall(r"\[MASK\].*\n    \S+ \(\d+%\), ", output)) == 4


@pytest.mark.parametrize(
    ("command", "flags", "expected_text"),
    [
        ("pretrain-bert", "--pretrained-checkpoint {run}", "Starting at iteration 0"),
        ("pretrain-bert", "--load {run}", "Resuming from"),
        ("pretrain-bert", "--load {run}/new --save {run}/new", "starting a fresh run"),
        ("pretrain-glm", "--pretrained-checkpoint {run}", "decoder predictions"),
        ("pretrain-glm", "--objective blank-infilling", "decoder predictions"),
    ],
)
def test_demo_preset_is_overridden_by_checkpoint_or_objective(
    corpus, tmp_path, command, flags, expected_text
):
    run_pretraining_job(0, corpus, f"--num-layers 1 --train-iters 1 --save {tmp_path}")
    flags = f"--demo {corpus} --device cpu --seq-length 32 --train-iters 2 --eval-iters 0 {flags}"
    outcome = launch_ranks(0, main, [command, *shlex.split(flags.format(run=tmp_path))])
    assert outcome.exit_codes == [0], outcome.output
    assert expected_text in outcome.output


class BagOfWords(StageModel):
    def __init__(self, job, stage):
        super().__init__(job.model, stage)
        self.words = torch.nn.Embedding(job.model.vocab_size, 4)
        self.dropout = torch.nn.Dropout(0.5)


def pretrain_custom_model(argv):
    def forward_step(job, model, batch, received):
        return dict.fromkeys(batch.counts, model.dropout(model.words(batch.tokens)).square().sum())

    torch.seed()  # give the forked ranks different default seeds, as separate processes have
    providers = bert.dataset_provider, BagOfWords, bert.get_batch, forward_step
    return get_weight_shards(pretrain(*providers, argv=argv))


def test_custom_model_dropout_is_identical_across_tensor_ranks(corpus):
    first_run = run_pretraining_job(
        2, corpus, "--tensor-model-parallel-size 2", pretrain_custom_model
    )
    repeated_run = run_pretraining_job(
        2, corpus, "--tensor-model-parallel-size 2", pretrain_custom_model
    )
    assert_runs_match(first_run, repeated_run, tolerance=0)


def test_custom_model_does_not_support_show_samples(corpus):
    assert "[MASK]" not in run_pretraining_job(0, corpus, "--demo", pretrain_custom_model).output
    assert "--show-samples" in get_error_message(
        0, corpus, "--show-samples 1", pretrain_custom_model
    )


def test_vocabulary_too_small_for_tensor_parallel_size_is_rejected(corpus, tmp_path):
    (tmp_path / "vocab.txt").write_text("[PAD]\n[UNK]\n[CLS]\n[SEP]\n[MASK]\na\nc\ng\nt\n")
    (tmp_path / "genes.txt").write_text("a c g t\n" * 20)
    flags = (
        f"--vocab-file {tmp_path}/vocab.txt --data-path {tmp_path}/genes.txt --bert-no-binary-head "
        f"--data-cache-path {tmp_path} --tensor-model-parallel-size 4"
    )
    assert "no part of a vocabulary of 9" in get_error_message(4, corpus, flags)


def test_user_error_is_printed_once_under_torchrun(corpus, tmp_path):
    flags = create_tiny_flags(corpus, "--data-path nowhere")
    result = run_script(2, ROOT / "pretrain_bert.py", *flags, cwd=tmp_path)
    assert result.returncode != 0
    assert len(re.findall("^error: .*nowhere", result.stderr, re.MULTILINE)) == 1
    assert "megatron_ext/" not in result.stderr


def test_help_does_not_import_torch(tmp_path):
    script = (
        "import atexit, runpy, sys; atexit.register(lambda: print('torch' in sys.modules));"
        f"runpy.run_path({str(ROOT / 'pretrain_bert.py')!r}, run_name='__main__')"
    )
    output = run_script(0, "-c", script, "--help", cwd=tmp_path).stdout
    assert "--tensor-model-parallel-size" in output
    assert output.endswith("False\n")


def test_metrics_file_console_and_tensorboard_aggregate_over_log_interval(
    corpus, tmp_path, one_process
):
    from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

    run = run_pretraining_job(0, corpus, f"--log-interval 4 --tensorboard-dir {tmp_path}")
    per_step_run = one_process()
    assert [(row["split"], row["iteration"]) for row in run.rows] == [
        *[("train", 4), ("valid", 5), ("train", 8), ("train", 10), ("valid", 10), ("test", 10)]
    ]
    assert run.column("consumed_samples") == [32, 64, 80]
    assert run.column("tokens")[0] == sum(per_step_run.column("tokens")[:4])
    assert run.column("lm_loss")[1] == pytest.approx(sum(per_step_run.column("lm_loss")[4:8]) / 4)
    assert re.search(
        r" iteration        4/      10 \| consumed samples:           32 \|.* "
        r"learning rate: 6.000E-04 \| global batch size:     8 \| lm loss: 4.\d{6}E\+00 \| "
        r"sop loss: .* grad norm: \d\.\d{3} \|",
        run.output,
    )
    events = EventAccumulator(str(tmp_path)).Reload().Scalars("lm loss vs samples")
    assert [event.step for event in events] == [32, 64, 80]
    assert [event.value for event in events] == pytest.approx(run.column("lm_loss"))


def train_with_torch_adamw(argv):
    """Train the same model and samples with `torch.optim.AdamW`, without micro-batching."""
    import numpy as np

    from megatron_ext.cli.pretrain import parse_pretraining_flags
    from megatron_ext.training.startup import set_up_training

    trainer, (samples, *_), *_ = set_up_training(bert.TASK, parse_pretraining_flags("test", argv))
    model = trainer.modules[0].model
    job = trainer.job
    param_groups = [
        {
            "params": [p for p in model.parameters() if (p.ndim > 1) == is_decayed],
            "weight_decay": 5 * is_decayed,
        }
        for is_decayed in (True, False)
    ]
    optimizer = torch.optim.AdamW(param_groups, betas=(0.8, 0.99))
    for step in range(10):
        for group in param_groups:
            group["lr"] = 1e-3 * (step / 2 if step <= 2 else 1 - (step - 2) / 8)
        batch = bert.get_batch(job, samples.take(np.arange(8 * step, 8 * step + 8)))
        loss_sums = model.losses(model(batch), batch)
        sum(loss_sum / batch.counts[name] for name, loss_sum in loss_sums.items()).backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 0.5)
        optimizer.step()
        optimizer.zero_grad()
    job.settings.logging.metrics_file.touch()
    return get_weight_shards(trainer)


def test_updates_match_torch_adamw_with_gradient_clipping(corpus):
    flags = "--weight-decay 5 --adam-beta1 0.8 --adam-beta2 0.99 --lr-warmup-fraction 0.2"
    actual = run_pretraining_job(0, corpus, flags)
    expected = run_pretraining_job(0, corpus, flags, train_with_torch_adamw)
    for name, weight in expected.weights.items():
        assert (actual.weights[name] - weight).abs().max() < 2e-5, name


def pretrain_with_sparse_targets(argv):
    """Pretrain with no targets in steps 1 and 2, and targets in one sample of each later step."""

    class SparseTargetDataset:
        def __init__(self, samples):
            self.samples = samples
            self.lengths = samples.lengths

        def take(self, indices):
            return [
                sample if index >= 16 and index % 8 == 0 else {"tokens": sample["tokens"]}
                for index, sample in zip(indices, self.samples.take(indices), strict=True)
            ]

    def provide_datasets(job):
        return SparseTargetDataset(bert.dataset_provider(job)[0]), None, None

    return get_weight_shards(
        pretrain(
            provide_datasets, bert.model_provider, bert.get_batch, bert.forward_step, argv=argv
        )
    )


def test_batches_without_targets_contribute_no_loss_or_gradient(corpus):
    reference_run = run_pretraining_job(
        0, corpus, "--bert-no-binary-head --micro-batch-size 8", pretrain_with_sparse_targets
    )
    assert reference_run.column("loss")[:2] == [None, None]
    assert reference_run.column("grad_norm")[:2] == [0, 0]
    assert reference_run.column("loss")[2] == pytest.approx(math.log(101), abs=0.3)
    flags = "--bert-no-binary-head --micro-batch-size 1 --pipeline-model-parallel-size 2"
    assert_runs_match(
        run_pretraining_job(4, corpus, flags, pretrain_with_sparse_targets), reference_run
    )


@pytest.mark.parametrize(
    ("world_size", "flags", "message"),
    [
        (2, "--data-path nowhere", "nowhere"),
        (3, "--tensor-model-parallel-size 2", "multiple of 2 ranks, but the job has 3"),
        (2, "--global-batch-size 6", "--global-batch-size 6 is not a multiple"),
        (2, "--no-such-flag", "--no-such-flag"),
        (0, "--tensor-model-parallel-size 3", "cannot split 4 attention heads"),
        (0, "--pipeline-model-parallel-size 5", "needs a layer for each stage"),
        (0, "--max-position-embeddings 16", "--seq-length 32 is beyond"),
        (0, "--hidden-dropout 1", "--hidden-dropout 1.0 must be below 1"),
        (0, "--lr nan", "--lr nan must be a finite"),
        (0, "--lr-warmup-iters 11", "warm-up"),
        (0, "--train-samples 7", "--train-samples 7 is less than one step of 8"),
        (2, "--metrics-file /dev/null/x", "--metrics-file"),
    ],
)
def test_invalid_flags_produce_one_error_message(corpus, world_size, flags, message):
    assert message in get_error_message(world_size, corpus, flags)


def test_invalid_files_produce_one_error_message(corpus, tmp_path):
    _, prefix, _, vocabulary = shlex.split(corpus)
    shutil.copy(f"{prefix}.bin", tmp_path / "truncated.bin")
    (tmp_path / "truncated.idx").write_bytes(Path(f"{prefix}.idx").read_bytes()[:-9])
    assert "truncated.idx" in get_error_message(2, corpus, f"--data-path {tmp_path}/truncated")
    (tmp_path / "small_vocab.txt").write_text(
        "".join(Path(vocabulary).read_text().splitlines(True)[:50])
    )
    assert "vocabulary" in get_error_message(2, corpus, f"--vocab-file {tmp_path}/small_vocab.txt")
    (tmp_path / "one.txt").write_text("w1 w2. w3 w4.\n")
    flags = f"--data-path {tmp_path}/one.txt --data-cache-path {tmp_path}"
    assert "--split" in get_error_message(2, corpus, flags)
