"""Tasks defined in one file outside the package: training, resuming, evaluating and predicting."""

import runpy
from dataclasses import replace
from functools import partial
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F
from transformers import AutoModel, AutoTokenizer

from megatron_ext import load_predictor
from megatron_ext.checkpoint import HEADS, open_model
from megatron_ext.cli.finetuning import run_finetuning
from megatron_ext.cli.main import main
from megatron_ext.utils.errors import UserError
from tests.helpers.classifier import create_finetune_runner, generate_rows, write_rows
from tests.helpers.ranks import launch_ranks, run_on_ranks
from tests.helpers.runs import assert_logs_match, assert_runs_match, read_predictions, read_rows
from tests.helpers.tasks import assert_rows_match

TASK_FILES = {
    "tags": Path(__file__).parents[2] / "examples/multi_label_task.py",
    "token-remainder": Path(__file__).with_name("token_task.py"),
}
LENGTH_TASK_FILE = Path(__file__).with_name("length_task.py")
TENSOR_2_PIPELINE_2 = "--tensor-model-parallel-size 2 --pipeline-model-parallel-size 2"
# A larger epsilon keeps Adam from amplifying rounding errors in gradients that are nearly zero.
FLAGS = "--adam-eps 1e-6 --micro-batch-size 2"


def finetune_custom_task(task_name, argv):
    runpy.run_path(TASK_FILES.get(task_name, LENGTH_TASK_FILE))
    return run_finetuning(task_name, argv)


def run_command(task_name, argv):
    runpy.run_path(TASK_FILES.get(task_name, LENGTH_TASK_FILE))
    main(argv)


def predict(task_name, run_directory, records):
    runpy.run_path(TASK_FILES.get(task_name, LENGTH_TASK_FILE))
    return load_predictor(run_directory, device="cpu").predict(records)


def generate_tagged_rows(row_count, seed):
    rows = generate_rows(row_count, seed)
    return [
        row | {"tags": ", ".join(sorted(set(row["text"].split()[:2]) - {"w0"}))} for row in rows
    ]


@pytest.fixture(scope="module")
def runners(corpus, tmp_path_factory):
    runner = create_finetune_runner(corpus, tmp_path_factory)
    write_rows(runner.directory / "train.jsonl", generate_tagged_rows(37, seed=0))
    write_rows(runner.directory / "valid.jsonl", generate_tagged_rows(19, seed=1))
    return {
        name: replace(runner, command=partial(finetune_custom_task, name)) for name in TASK_FILES
    }


@pytest.fixture(scope="module", params=TASK_FILES)
def trained(request, runners, tmp_path_factory):
    """A task's name, its runner, and a single-process run with its directory."""
    runner = runners[request.param]
    directory = tmp_path_factory.mktemp("run")
    return (
        request.param,
        runner,
        runner.run_finetuning_job(0, f"{FLAGS} --save {directory}"),
        directory,
    )


def test_parallel_run_resumes_and_matches_one_process(trained, tmp_path):
    _, runner, expected, _ = trained
    flags = f"{FLAGS} --save {tmp_path} --load {tmp_path}"
    first = runner.run_finetuning_job(
        4, f"{flags} {TENSOR_2_PIPELINE_2} --sequence-parallel --exit-interval 7"
    )
    second = runner.run_finetuning_job(2, f"{flags} --use-torch-fsdp2")
    second.rows[:0] = first.rows
    assert_runs_match(second, expected)
    losses = expected.column("loss", "valid")
    assert losses[1] < losses[0]


def test_custom_loss_has_no_perplexity(trained):
    output = trained[2].output
    assert "task loss value" in output and "PPL" not in output


@pytest.mark.parametrize(("world_size", "layout"), [(0, ""), (4, TENSOR_2_PIPELINE_2), (2, "")])
def test_evaluate_reproduces_the_validation_metrics(trained, tmp_path, world_size, layout):
    task_name, runner, run, directory = trained
    argv = ["evaluate", "--load", str(max(directory.glob("iter_*"))), "--device", "cpu"]
    argv += ["--valid-data", str(runner.directory / "valid.jsonl"), *layout.split()]
    run_on_ranks(world_size, run_command, task_name, [*argv, f"--metrics-file={tmp_path}/m.jsonl"])
    expected = run.rows[-1] | {"iteration": 0, "consumed_samples": 0}
    del expected["epoch"]
    assert_logs_match(read_rows(tmp_path / "m.jsonl"), [expected], tolerance=1e-5)


def test_predictions_match_transformers(trained, tmp_path):
    task_name, runner, run, directory = trained
    checkpoint = max(directory.glob("iter_*"))
    texts = [row["text"] for row in read_rows(runner.directory / "valid.jsonl")]
    (rows,) = run_on_ranks(0, predict, task_name, checkpoint, texts)

    main(
        ["convert-checkpoint", f"--load={checkpoint}", f"--save={tmp_path}/hf", "--to=huggingface"]
    )
    encoder = AutoModel.from_pretrained(tmp_path / "hf")
    tokenizer = AutoTokenizer.from_pretrained(tmp_path / "hf")
    head_name = f"{task_name.replace('-', '_')}_task_head"
    head = (run.weights[f"{head_name}.weight"], run.weights[f"{head_name}.bias"])
    for text, row, stored_row in zip(texts, rows, read_predictions(directory), strict=True):
        hidden = encoder(**tokenizer(text, return_tensors="pt")).last_hidden_state[0]
        expected = F.linear(hidden, *head).detach()
        for candidate in (row, stored_row):
            if task_name == "tags":
                actual = torch.tensor(list(candidate["probabilities"].values()))
                torch.testing.assert_close(actual, expected[0].sigmoid(), rtol=0, atol=1e-5)
            else:
                actual = torch.tensor(candidate["logits"])
                torch.testing.assert_close(actual, expected, rtol=0, atol=1e-5)


def test_sharded_infer_writes_the_rows_of_the_predictor(trained, tmp_path):
    task_name, runner, _, directory = trained
    path = runner.directory / "valid.jsonl"
    argv = f"infer --load {directory} --input {path} --output {tmp_path}/rows.jsonl --device cpu"
    run_on_ranks(2, run_command, task_name, [*argv.split(), "--partition", "1,7,8,16"])
    (expected,) = run_on_ranks(0, predict, task_name, directory, read_rows(path))
    assert_rows_match(read_rows(tmp_path / "rows.jsonl"), expected)


def test_unregistered_task_is_rejected_by_name(trained):
    task_name, _, _, directory = trained
    with pytest.raises(UserError, match=f"the task '{task_name}', which is not registered"):
        load_predictor(directory)
    with pytest.raises(UserError, match="_task_head"):
        open_model(directory).build()
    assert open_model(directory).build(without=HEADS)


def test_resuming_another_task_is_rejected(runners, tmp_path):
    flags = f"--save {tmp_path} --load {tmp_path}"
    runners["tags"].run_finetuning_job(0, f"{flags} --exit-interval 1")
    message = runners["token-remainder"].get_error_message(0, flags)
    assert "a run of another task: tags, not token-remainder" in message


def test_invalid_target_is_reported_with_its_line(runners, tmp_path):
    rows = [{"text": "w1", "tags": "w1"}, {"text": "w2", "tags": "unseen"}]
    path = write_rows(tmp_path / "valid.jsonl", rows)
    message = runners["tags"].get_error_message(0, f"--valid-data {path}")
    assert f"{path}, line 2: the tag 'unseen' is not in the training data." in message


def test_registered_task_has_a_command_and_help():
    assert "finetune-tags " in launch_ranks(0, run_command, "tags", ["--help"]).output
    assert "--threshold" in launch_ranks(0, run_command, "tags", ["finetune-tags", "--help"]).output


def test_head_of_other_labels_is_rejected_on_resume_and_otherwise_replaced(runners, tmp_path):
    def write_tags(*tags):
        rows = [{"text": f"w{index}", "tags": tag} for index, tag in enumerate(tags)]
        path = write_rows(tmp_path / f"{''.join(tags)}.jsonl", rows)
        return f"--train-data {path} --valid-data {path}"

    runner = runners["tags"]
    run_flags = f"--save {tmp_path}/run --load {tmp_path}/run"
    first = runner.run_finetuning_job(
        0, f"{write_tags('b', 'c')} {run_flags} --exit-interval 1 --epochs 5"
    )
    message = runner.get_error_message(0, f"{write_tags('a', 'b')} {run_flags}")
    assert "tag_names is ['b', 'c'] there and ['a', 'b'] here" in message
    pretrained_flags = f"--pretrained-checkpoint {tmp_path}/run --lr 0"
    kept = runner.run_finetuning_job(0, f"{write_tags('c', 'b')} {pretrained_flags}")
    assert torch.equal(
        kept.weights["tags_task_head.weight"], first.weights["tags_task_head.weight"]
    )
    replaced = runner.run_finetuning_job(0, f"{write_tags('a', 'b')} {pretrained_flags}")
    assert not replaced.weights["tags_task_head.bias"].any()
    assert torch.equal(replaced.weights["words.weight"], first.weights["words.weight"])


def test_native_conversion_keeps_the_head(trained, tmp_path):
    task_name, _, _, directory = trained
    main(["convert-checkpoint", f"--load={directory}", f"--save={tmp_path}/run", "--to=native"])
    expected = run_on_ranks(0, predict, task_name, directory, ["w1 w2"])
    assert run_on_ranks(0, predict, task_name, tmp_path / "run", ["w1 w2"]) == expected


def test_numpy_values_and_undefined_metrics_are_stored(runners, tmp_path):
    runner = replace(runners["tags"], command=partial(finetune_custom_task, "relative-length"))
    flags = f"--save {tmp_path} --load {tmp_path} --epochs 3"
    flags += f" --pretrained-checkpoint {runner.directory}/modern"
    runner.run_finetuning_job(0, f"{flags} --exit-interval 7")
    run = runner.run_finetuning_job(0, flags)
    assert "different validation data" not in run.output
    assert run.column("undefined", "valid") == [None, None]
    losses = {row["iteration"]: row["loss"] for row in run.rows if row["split"] == "valid"}
    best_iteration = int((tmp_path / "best_checkpointed_iteration.txt").read_text())
    assert best_iteration == min(losses, key=losses.get)
    texts = [row["text"] for row in read_rows(runner.directory / "valid.jsonl")]
    (rows,) = run_on_ranks(0, predict, "relative-length", max(tmp_path.glob("iter_*")), texts)
    expected = [row["length"] for row in read_predictions(tmp_path)]
    assert [row["length"] for row in rows] == pytest.approx(expected, abs=1e-4)


def test_verify_layout_disables_the_dropout_of_a_head(runners):
    argv = runners["tags"].build_argv("--tensor-model-parallel-size 2 --verify-steps 1")
    argv = ["verify-layout", "finetune-relative-length", *argv]
    assert "matches one process" in launch_ranks(2, run_command, "relative-length", argv).output
