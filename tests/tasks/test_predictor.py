"""`load_predictor` and `evaluate` on the built-in tasks."""

import pytest
import torch
from transformers import AutoModelForSequenceClassification, AutoTokenizer

from megatron_ext import load_predictor
from megatron_ext.cli.main import main
from megatron_ext.utils.errors import UserError
from tests.helpers import classifier, seq2seq
from tests.helpers.inference import get_error_message, run_infer
from tests.helpers.ranks import run_on_ranks
from tests.helpers.runs import read_predictions, read_rows, run_pretraining_job


@pytest.fixture(scope="module")
def runner(corpus, tmp_path_factory):
    return classifier.create_finetune_runner(corpus, tmp_path_factory)


@pytest.mark.parametrize("model_name", ["bert", "modern"])
def test_huggingface_classifier_matches_transformers(runner, model_name):
    directory = runner.directory / model_name
    texts = [row["text"] for row in read_rows(runner.directory / "valid.jsonl")]
    rows = load_predictor(directory, device="cpu").predict(texts)
    model = AutoModelForSequenceClassification.from_pretrained(directory)
    tokenizer = AutoTokenizer.from_pretrained(directory)
    for text, row in zip(texts, rows, strict=True):
        expected = model(tokenizer(text, return_tensors="pt").input_ids).logits[0].detach()
        torch.testing.assert_close(torch.tensor(row["logits"]), expected, rtol=0, atol=1e-4)
        assert row["label"] == model.config.id2label[expected.argmax().item()]


def test_classifier_checkpoint_stores_its_keys_and_length(runner, tmp_path):
    run = runner.run_finetuning_job(
        0, f"--text-keys text other --seq-length 9 --epochs 1 --save {tmp_path}"
    )
    predictor = load_predictor(tmp_path, device="cpu")
    result = predictor.evaluate(runner.directory / "valid.jsonl")
    assert result.losses["loss"] == pytest.approx(run.rows[-1]["loss"], abs=1e-5)
    assert result.scores["accuracy"] == run.rows[-1]["accuracy"]
    rows = predictor.predict(read_rows(runner.directory / "valid.jsonl"))
    assert [row["label"] for row in rows] == [
        row["prediction"] for row in read_predictions(tmp_path)
    ]
    assert predictor.predict([]) == []
    with pytest.raises(
        UserError, match="Record 0 must be a mapping with text in 'text' and 'other'"
    ):
        predictor.predict(["w1"])
    with pytest.raises(UserError, match="takes a list of records"):
        predictor.predict("w1")


def test_seq2seq_checkpoint_stores_its_decoding_settings(corpus, tmp_path, tmp_path_factory):
    runner = seq2seq.create_finetune_runner(corpus, tmp_path_factory)
    run = runner.run_finetuning_job(
        0, f"--beam-size 2 --min-new-tokens 2 --epochs 1 --save {tmp_path}"
    )
    predictor = load_predictor(tmp_path, device="cpu")
    result = predictor.evaluate(runner.directory / "valid.jsonl")
    assert result.losses["loss"] == pytest.approx(run.rows[-1]["loss"], abs=1e-5)
    expected = read_predictions(tmp_path)
    rows = predictor.predict([row["source"] for row in expected])
    assert [row["text"] for row in rows] == [row["text"] for row in expected]
    flags = f"--load {tmp_path} --input {runner.directory}/valid.jsonl --output {tmp_path}/o.jsonl"
    run_infer(flags)
    assert [row["text"] for row in read_rows(tmp_path / "o.jsonl")] == [r["text"] for r in expected]
    assert "cannot be sharded" in get_error_message(2, flags)


def test_pretraining_run_is_rejected(corpus, tmp_path):
    run_pretraining_job(0, corpus, f"--train-iters 1 --save {tmp_path}")
    with pytest.raises(UserError, match="records no fine-tuning task"):
        load_predictor(tmp_path)


def test_evaluate_takes_other_keys_and_skips_bad_records(runner, tmp_path):
    rows = read_rows(runner.directory / "valid.jsonl")
    path = classifier.write_rows(
        tmp_path / "rows.jsonl", [{"body": row["text"], "class": row["label"]} for row in rows]
    )
    path.write_text(path.read_text() + "{truncated\n")
    argv = (
        f"evaluate --load {runner.directory}/bert --valid-data {path} --device cpu --text-keys body"
    )
    argv += f" --label-key class --skip-bad-records --metrics-file {tmp_path}/metrics.jsonl"
    run_on_ranks(0, main, argv.split())
    expected = load_predictor(runner.directory / "bert").evaluate(runner.directory / "valid.jsonl")
    (row,) = read_rows(tmp_path / "metrics.jsonl")
    assert row["loss"] == pytest.approx(expected.losses["loss"], abs=1e-4)


def test_foreign_encoder_decoder_matches_generate(corpus, tmp_path, tmp_path_factory):
    directory = seq2seq.create_finetune_runner(corpus, tmp_path_factory).directory / "t5"
    path = classifier.write_rows(tmp_path / "sources.jsonl", [{"src_txt": "w1 w2"}])
    argv = (
        f"generate --load {directory} --input {path} --output {tmp_path}/texts.jsonl --device cpu"
    )
    run_on_ranks(0, main, argv.split())
    (row,) = load_predictor(directory, device="cpu").predict(["w1 w2"])
    assert row["text"] == read_rows(tmp_path / "texts.jsonl")[0]["text"]


def test_evaluate_matches_class_indices_and_other_spellings(runner):
    predictor = load_predictor(runner.directory / "bert", device="cpu")
    names = predictor.source.config.labels
    records = read_rows(runner.directory / "valid.jsonl")
    expected = predictor.evaluate(records)
    for convert_label in (names.index, str.swapcase):
        actual = predictor.evaluate([r | {"label": convert_label(r["label"])} for r in records])
        assert (actual.losses, actual.class_scores) == (expected.losses, expected.class_scores)
    with pytest.raises(UserError, match="line 1: the label '9' is not one of the model's"):
        predictor.evaluate([{"text": "w1", "label": 9}])
