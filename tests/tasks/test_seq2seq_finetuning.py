"""`finetune-seq2seq` against `transformers`, in every layout, and across interruptions."""

import json
import re

import numpy as np
import pytest
import torch

from megatron_ext.base.training_config import BatchConfig
from megatron_ext.cli.main import main
from megatron_ext.data.epochs import EpochSamples
from megatron_ext.data.step_plan import BatchSizeSchedule
from tests.helpers.ranks import launch_ranks
from tests.helpers.runs import (
    DROPOUT,
    assert_logs_match,
    assert_runs_match,
    pretrain_glm,
    read_predictions,
    read_rows,
    run_pretraining_job,
)
from tests.helpers.seq2seq import TRAINING_ROW_COUNT, create_finetune_runner, write_rows

TENSOR_2 = "--tensor-model-parallel-size 2"
PIPELINE_2 = "--pipeline-model-parallel-size 2"
HYPERPARAMETERS = "--label-smoothing 0.1 --lr-warmup-iters 2 --weight-decay 0.1"


@pytest.fixture(scope="module")
def runner(corpus, tmp_path_factory):
    return create_finetune_runner(corpus, tmp_path_factory)


@pytest.fixture(scope="module")
def reference_run(runner):
    return runner.run_finetuning_job(0, f"{HYPERPARAMETERS} --save {runner.directory}/reference")


def export_and_load(run_directory, output_directory):
    from transformers import AutoModelForSeq2SeqLM, AutoTokenizer

    main(
        [
            "convert-checkpoint",
            f"--load={run_directory}",
            f"--save={output_directory}",
            "--to=huggingface",
        ]
    )
    model = AutoModelForSeq2SeqLM.from_pretrained(output_directory, dropout_rate=0.0)
    return model, AutoTokenizer.from_pretrained(output_directory)


def compute_huggingface_loss(model, tokenizer, rows, smoothing=0.0):
    sources, targets = (
        tokenizer([row[key] for row in rows], padding=True, return_tensors="pt")
        for key in ("src_txt", "tgt_txt")
    )
    logits = model(sources.input_ids, sources.attention_mask, targets.input_ids[:, :-1]).logits
    is_token = targets.attention_mask[:, 1:].bool()
    return torch.nn.functional.cross_entropy(
        logits[is_token], targets.input_ids[:, 1:][is_token], label_smoothing=smoothing
    )


def test_three_epochs_match_transformers(runner, reference_run, tmp_path):
    model, tokenizer = export_and_load(runner.directory / "t5", tmp_path / "start")
    param_groups = [
        {
            "params": [p for p in model.parameters() if (p.ndim > 1) == is_decayed],
            "weight_decay": weight_decay,
        }
        for is_decayed, weight_decay in [(True, 0.1), (False, 0.0)]
    ]
    optimizer = torch.optim.AdamW(param_groups)
    epochs = EpochSamples(read_rows(runner.directory / "train.jsonl"), 1234)
    losses = []
    grad_norms = []
    validation_losses = []
    consumed_samples = 0
    for batch_size in [8, 8, 5] * 3:
        for group in optimizer.param_groups:
            group["lr"] = 3e-3 * min(consumed_samples / 16, (63 - consumed_samples) / (63 - 16))
        loss = compute_huggingface_loss(
            model,
            tokenizer,
            epochs.take(np.arange(consumed_samples, consumed_samples + batch_size)),
            0.1,
        )
        loss.backward()
        losses.append(loss.item())
        grad_norms.append(torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0).item())
        optimizer.step()
        optimizer.zero_grad()
        consumed_samples += batch_size
        if batch_size == 5:
            rows = read_rows(runner.directory / "valid.jsonl")
            validation_losses.append(compute_huggingface_loss(model, tokenizer, rows).item())
    assert reference_run.column("loss") == pytest.approx(losses, rel=1e-4)
    assert reference_run.column("grad_norm") == pytest.approx(grad_norms, rel=1e-4)
    assert reference_run.column("loss", "valid") == pytest.approx(validation_losses, rel=1e-4)


def test_exported_model_generates_the_predicted_text(runner, reference_run, tmp_path):
    last_checkpoint = f"{runner.directory}/reference/iter_0000009"
    evaluation_run = runner.run_finetuning_job(
        0, f"--load {last_checkpoint} --save {tmp_path}/evaluation --beam-size 1 --max-new-tokens 6"
    )
    # Loading a finished run only evaluates it.
    assert [row["split"] for row in evaluation_run.rows] == ["valid"]
    model, tokenizer = export_and_load(tmp_path / "evaluation", tmp_path / "out")
    for row in read_predictions(tmp_path / "evaluation"):
        ids = tokenizer(row["source"], return_tensors="pt").input_ids
        (expected_ids,) = model.generate(ids, max_new_tokens=6)
        assert row["text"] == tokenizer.decode(expected_ids, skip_special_tokens=True) != ""


@pytest.mark.parametrize(
    ("world_size", "layout"),
    [
        (0, "--micro-batch-size 1 --recompute-granularity full"),
        (2, f"{TENSOR_2} --sequence-parallel"),
        (2, PIPELINE_2),
        (2, "--use-torch-fsdp2 --micro-batch-size 3"),
        (8, f"{TENSOR_2} {PIPELINE_2} --optimizer-cpu-offload"),
    ],
)
def test_layout_does_not_change_losses_metrics_or_text(
    runner, reference_run, tmp_path, world_size, layout
):
    assert_runs_match(
        runner.run_finetuning_job(world_size, f"{HYPERPARAMETERS} {layout} --save {tmp_path}"),
        reference_run,
    )
    expected = read_predictions(runner.directory / "reference")
    assert len({row["text"] for row in expected}) > 3
    for row, expected_row in zip(read_predictions(tmp_path), expected, strict=True):
        assert row == pytest.approx(expected_row, abs=1e-4)


def test_run_stopped_at_epoch_end_or_mid_epoch_resumes_exactly(runner, tmp_path):
    flags = f"{DROPOUT} --epochs 2"
    uninterrupted = runner.run_finetuning_job(0, flags)
    exit_flags = ["--exit-interval 3", "--exit-interval 4", ""]
    partial_runs = [
        runner.run_finetuning_job(0, f"{flags} --save {tmp_path} --load {tmp_path} {exit_flag}")
        for exit_flag in exit_flags
    ]
    assert_logs_match(
        [row for run in partial_runs for row in run.rows], uninterrupted.rows, tolerance=0
    )
    assert all(
        torch.equal(partial_runs[-1].weights[name], weight)
        for name, weight in uninterrupted.weights.items()
    )
    assert "Changed since" not in partial_runs[-1].output


def test_best_checkpoint_is_recorded_and_retained(runner, tmp_path):
    mismatched_data = write_rows(tmp_path / "mismatched.jsonl", [("w1 w2 w3", "w70 w71 w72")] * 24)
    flags = f"--train-data {mismatched_data} --best-by loss --keep-last 1 --save {tmp_path}/run"
    losses = runner.run_finetuning_job(0, flags).column("loss", "valid")
    assert losses == sorted(losses)  # training on mismatched targets raises the validation loss
    assert sorted(path.name for path in tmp_path.glob("run/iter_*")) == [
        "iter_0000003",
        "iter_0000009",
    ]
    assert (tmp_path / "run/best_checkpointed_iteration.txt").read_text() == "3"


def test_best_checkpoint_defaults_to_highest_bleu(runner, reference_run):
    rows = [row for row in reference_run.rows if row["split"] == "valid"]
    best = max(rows, key=lambda row: (row["bleu"], -row["loss"]))
    run_directory = runner.directory / "reference"
    assert int((run_directory / "best_checkpointed_iteration.txt").read_text()) == best["iteration"]
    scores = json.loads((run_directory / f"iter_{best['iteration']:07d}/scores.json").read_text())
    assert scores["rouge_l"] == best["rouge_l"] > 0
    assert reference_run.output.count("  source: ") == 3 * 3


def test_bert_checkpoint_gets_new_decoder(runner, corpus, tmp_path):
    bert = run_pretraining_job(0, corpus, f"--num-layers 2 --train-iters 1 --save {tmp_path}")
    run = runner.run_finetuning_job(
        2, f"--pretrained-checkpoint {tmp_path} {PIPELINE_2} --epochs 1 --lr 0"
    )
    assert "randomly initialized decoder of 2 layer(s)" in run.output
    for name, weight in bert.weights.items():
        if name.startswith(("words", "embeddings", "encoder")):
            assert torch.equal(run.weights[name], weight), name
    assert len(run.column("bleu", "valid")) == 1


def test_blank_infilling_model_finetunes_in_half_precision(runner, corpus, tmp_path):
    flags = f"--objective blank-infilling --num-layers 1 --train-iters 1 --save {tmp_path}"
    run_pretraining_job(0, corpus, flags, pretrain_glm)
    losses = runner.run_finetuning_job(0, f"--pretrained-checkpoint {tmp_path} --bf16").column(
        "loss", "valid"
    )
    assert losses[2] < losses[1] < losses[0]


def test_verify_layout_and_dry_run(runner):
    command = ["finetune-seq2seq", *runner.build_argv(PIPELINE_2)]
    assert "matches one process" in launch_ranks(2, main, ["verify-layout", *command]).output
    output = launch_ranks(0, main, [*command, "--dry-run", "--world-size=4"]).output
    assert re.search(r"\n0 +0-1 .*\n1 +2-3 ", output), output


@pytest.mark.parametrize(
    ("duration", "expected_sizes"),
    [
        ({"train_samples": 2 * TRAINING_ROW_COUNT}, [8, 8, 5, 8, 8, 5]),
        ({"train_samples": 30}, [8, 8, 5, 8, 1]),
        ({"train_iters": 4}, [8, 8, 5, 8]),
    ],
)
def test_no_batch_spans_two_epochs(duration, expected_sizes):
    config = BatchConfig(
        seq_length=8, micro_batch_size=8, epoch_samples=TRAINING_ROW_COUNT, **duration
    )
    assert [
        len(indices) for _, indices in BatchSizeSchedule(config, 1).iterate_steps(0, 0)
    ] == expected_sizes
    assert [
        len(indices) for _, indices in BatchSizeSchedule(config, 1).iterate_steps(2, 16)
    ] == expected_sizes[2:]


def test_each_epoch_has_every_sample_once_in_a_new_order():
    first, second = np.reshape(
        EpochSamples(range(50), seed=1).take(np.arange(100)), (2, 50)
    ).tolist()
    assert sorted(first) == sorted(second) == list(range(50)) != first != second
