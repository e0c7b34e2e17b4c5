"""Fine-tuning outlives a non-finite record and damaged files, and validates many classes."""

import resource
from functools import partial

import pytest
import torch

from megatron_ext.checkpoint import directories
from megatron_ext.tasks.classifier import ClassifierTask
from tests.helpers.checkpoints import save_huggingface_model
from tests.helpers.classifier import (
    create_finetune_runner,
    create_huggingface_classifier,
    generate_rows,
    write_rows,
)
from tests.helpers.runs import read_predictions


@pytest.fixture(scope="module")
def runner(corpus, tmp_path_factory):
    return create_finetune_runner(corpus, tmp_path_factory)


def test_record_with_non_finite_loss_is_skipped_in_each_epoch(runner, corpus, tmp_path):
    model = create_huggingface_classifier("Bert")
    with torch.no_grad():
        model.bert.embeddings.position_embeddings.weight[30, ::2] = 3e38
        model.bert.embeddings.position_embeddings.weight[30, 1::2] = -3e38
    save_huggingface_model(model, tmp_path / "model", corpus)
    rows = generate_rows(31, seed=0)
    path = write_rows(tmp_path / "train.jsonl", [*rows, rows[0] | {"text": "w1 " * 30}])
    flags = f"--pretrained-checkpoint {tmp_path}/model --train-data {path} --log-interval 4"
    run = runner.run_finetuning_job(0, f"{flags} --micro-batch-size 1 --weight-decay 0")
    assert run.column("nan_iterations") == [1, 1]
    assert None not in run.column("loss") + run.column("loss", "valid")


def test_best_tracker_is_rebuilt_from_the_intact_checkpoints(runner, tmp_path):
    flags = f"--save {tmp_path} --load {tmp_path} --best-by loss --epochs 3"
    trained = runner.run_finetuning_job(0, flags)
    tracker = tmp_path / directories.BEST_TRACKER
    expected = tracker.read_text()
    tracker.write_bytes(b"\0\0")
    (tmp_path / "iter_0000015/checkpoint.json").write_text("{")
    resumed = runner.run_finetuning_job(0, flags)
    assert resumed.column("loss", "valid") == trained.column("loss", "valid")[-1:]
    assert tracker.read_text() == expected


def finetune_and_print_validation_memory(runner, argv):
    evaluate_model = ClassifierTask.evaluate_model

    def evaluate_and_measure(*arguments):
        before = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
        result = evaluate_model(*arguments)
        print("added kilobytes:", resource.getrusage(resource.RUSAGE_SELF).ru_maxrss - before)
        return result

    ClassifierTask.evaluate_model = evaluate_and_measure
    return runner.run_command(argv)


def test_validation_does_not_hold_the_logits_of_all_rows(runner, tmp_path):
    class_count = 5000
    rows = [{"text": "w1", "label": index % class_count} for index in range(10_000)]
    path = write_rows(tmp_path / "rows.jsonl", rows)
    flags = f"--train-data {path} --valid-data {path} --label-type classes --save {tmp_path}/run"
    flags += " --global-batch-size 128 --eval-interval 1 --exit-interval 1"
    run = runner.run_finetuning_job(0, flags, partial(finetune_and_print_validation_memory, runner))
    added_bytes = 1024 * int(run.output.partition("added kilobytes:")[2].split()[0])
    assert added_bytes < len(rows) * class_count * 4 / 2
    assert len(read_predictions(tmp_path / "run")) == len(rows)
