"""Regression labels of any magnitude train like standardized ones, and keep their units."""

import numpy as np
import pytest
from transformers import AutoModelForSequenceClassification, AutoTokenizer

from tests.helpers.checkpoints import convert_checkpoint
from tests.helpers.classifier import create_finetune_runner, generate_rows, write_rows
from tests.helpers.runs import read_predictions

ROWS = generate_rows(37, seed=0)
SCORES = np.array([row["score"] for row in ROWS])
STANDARDIZED = (SCORES - SCORES.mean()) / SCORES.std()


@pytest.fixture(scope="module")
def runner(corpus, tmp_path_factory):
    return create_finetune_runner(corpus, tmp_path_factory)


def finetune_on_labels(runner, labels, directory, flags=""):
    rows = [row | {"label": label} for row, label in zip(ROWS, labels.tolist(), strict=True)]
    path = write_rows(directory / "rows.jsonl", rows)
    flags += f" --train-data {path} --valid-data {path} --label-type numbers --adam-eps 1e-6"
    return runner.run_finetuning_job(0, f"{flags} --save {directory}/run --load {directory}/run")


def read_predicted_values(directory):
    return np.array([row["prediction"] for row in read_predictions(directory / "run")])


@pytest.fixture(scope="module")
def reference(runner, tmp_path_factory):
    directory = tmp_path_factory.mktemp("reference")
    return finetune_on_labels(runner, STANDARDIZED, directory), read_predicted_values(directory)


@pytest.mark.parametrize(("mean", "scale"), [(3e5, 6e4), (2e-6, 1e-6), (-40, 2)])
def test_scaled_labels_match_standardized_labels(runner, reference, tmp_path, mean, scale):
    expected_run, expected = reference
    labels = STANDARDIZED * scale + mean
    finetune_on_labels(runner, labels, tmp_path, "--exit-interval 6")
    run = finetune_on_labels(runner, labels, tmp_path)
    actual = read_predicted_values(tmp_path)
    np.testing.assert_allclose((actual - mean) / scale, expected, atol=1e-4)
    np.testing.assert_allclose(run.column("loss"), expected_run.column("loss")[6:], atol=1e-4)
    assert run.rows[-1]["label_loss"] == pytest.approx(run.rows[-1]["loss"] * scale**2)

    exported = convert_checkpoint(max((tmp_path / "run").glob("iter_*")), tmp_path / "exported")
    inputs = AutoTokenizer.from_pretrained(exported)(ROWS[0]["text"], return_tensors="pt")
    output = AutoModelForSequenceClassification.from_pretrained(exported)(**inputs).logits.item()
    assert (output - mean) / scale == pytest.approx(expected[0], abs=1e-4)
