"""Missing-label markers, overlapping files, unknown tokens, and the keys stored for `infer`."""

import json
from pathlib import Path

import pytest

from megatron_ext.cli.main import main
from megatron_ext.tasks.classification.labels import Row, find_labels
from megatron_ext.utils.errors import UserError
from tests.helpers.classifier import create_finetune_runner, generate_rows, write_rows

UNKNOWN_ROWS = [{"text": "один два три четыре", "label": "ab"[index % 2]} for index in range(40)]


@pytest.fixture(scope="module")
def runner(corpus, tmp_path_factory):
    return create_finetune_runner(corpus, tmp_path_factory)


@pytest.fixture(scope="module")
def run(runner):
    """Train and validate on one file, whose `gold` field is -1 in 2 of its 12 rows."""
    rows = [
        {"title": row["text"], "gold": -1.0 if index < 2 else index % 3, "label": "outdated"}
        for index, row in enumerate(generate_rows(12, seed=0))
    ]
    path = write_rows(runner.directory / "gold.jsonl", rows)
    return runner.run_finetuning_job(
        0,
        f"--train-data {path} --valid-data {path} --text-keys title --label-key gold "
        f"--missing-labels -1 --epochs 1 --save {runner.directory}/run",
    )


def run_inference(flags):
    main(["infer", "--device", "cpu", *flags.split()])


def find_label_names(labels, label_type=None):
    rows = [Row(line, ("w1",), label) for line, label in enumerate(labels.split(), 1)]
    return find_labels(rows, Path("train.csv"), label_type).names


@pytest.mark.parametrize(
    ("labels", "marker"),
    [
        ("0 1 2 -1", "-1"),
        ("1 2 3 4 5 -1.0", "-1.0"),
        ("0 1 " * 20 + "-1", "-1"),
        ("0 1 -100", "-100"),
        ("0.5 3.2 4 -1", "-1"),
        ("entailment neutral -", "-"),
        ("yes no N/A", "N/A"),
    ],
)
def test_missing_label_marker_is_rejected_unless_label_type_is_set(labels, marker):
    line = len(labels.split())
    with pytest.raises(UserError, match=f"line {line}: .* --missing-labels {marker},"):
        find_label_names(labels)
    assert marker in find_label_names(labels, "classes")


@pytest.mark.parametrize(
    "labels", ["-1 1", "-1 0 1", "-2 -1 0 1 2", "+ - neutral", "None low high"]
)
def test_polarity_scales_are_classes(labels):
    assert sorted(find_label_names(labels)) == sorted(labels.split())


def test_missing_labels_are_neither_trained_on_nor_scored(run):
    assert "3 classes: '0' (3), '1' (3), '2' (4)." in run.output
    assert run.output.count("12 row(s); 2 with no label") == 2


def test_validation_overlap_with_training_data_is_reported(run):
    assert "overlaps --train-data: the input of 10 of its 10 row(s)" in run.output


def test_inference_scores_against_the_training_label_key(runner, run, tmp_path, capsys):
    flags = f"--load {runner.directory}/run --output {tmp_path}/out.jsonl"
    run_inference(f"{flags} --input {runner.directory}/gold.jsonl")
    output = capsys.readouterr().out
    (accuracy,) = (row["accuracy"] for row in run.rows if "accuracy" in row)
    assert f"Accuracy: {accuracy:.2%}, {round(10 * accuracy)} of 10." in output
    assert "unscored" not in output
    other = tmp_path / "other.jsonl"
    other.write_text(json.dumps({"title": "w1", "label": 0}))
    run_inference(f"{flags} --input {other}")
    assert " of 1." in capsys.readouterr().out
    headerless = tmp_path / "headerless.csv"
    headerless.write_text("w1,0\nw2,1\n")
    with pytest.raises(SystemExit, match="trained with --text-keys title"):
        run_inference(f"{flags} --input {headerless}")


def test_mostly_unknown_tokens_are_rejected_by_finetuning_and_inference(runner, tmp_path):
    path = write_rows(tmp_path / "foreign.jsonl", UNKNOWN_ROWS)
    expected = f"100% of the text tokens sampled from {path} are the unknown token"
    assert expected in runner.get_error_message(0, f"--train-data {path} --eval-iters 0")
    flags = f"--load {runner.directory}/bert --input {path} --output {tmp_path}/out.jsonl"
    with pytest.raises(SystemExit, match=expected):
        run_inference(flags)
    assert not list(tmp_path.glob("out*"))


def test_class_of_loaded_model_is_not_a_missing_label_marker():
    known_labels = ("yes", "no", "N/A")
    rows = [Row(line, ("w1",), label) for line, label in enumerate(known_labels, 1)]
    assert find_labels(rows, Path("train.csv"), None, known_labels).names == known_labels
