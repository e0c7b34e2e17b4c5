"""The multi-label, binary, token and span tasks, against `transformers` and one process."""

import numpy as np
import pytest
import torch

from megatron_ext import load_predictor
from megatron_ext.cli.main import main
from megatron_ext.tasks.spans.answers import score_answer
from tests.helpers.checkpoints import TENSOR_2_PIPELINE_2, convert_checkpoint
from tests.helpers.inference import launch_infer, run_infer
from tests.helpers.runs import assert_runs_match, read_rows
from tests.helpers.tasks import (
    CASES,
    TAGS,
    TOPICS,
    assert_rows_match,
    compute_reference_loss,
    create_runner,
    encode_reference,
    find_first_tokens,
    find_reference_answer,
    load_reference,
)


@pytest.fixture(scope="module", params=CASES)
def trained(request, corpus, tmp_path_factory):
    """A case's name, its runner, its single-process run, and the last checkpoint of that run."""
    runner = create_runner(request.param, corpus, tmp_path_factory.mktemp(request.param))
    run = runner.run_finetuning_job(0, f"--save {runner.directory}/run")
    return request.param, runner, run, max(runner.directory.glob("run/iter_*"))


def test_five_steps_match_transformers(trained):
    case, runner, run, _ = trained
    model, tokenizer = load_reference(case, runner.directory / "model")
    records = read_rows(runner.directory / "train.jsonl")
    optimizer = torch.optim.AdamW(model.parameters(), 1e-3, eps=1e-6, weight_decay=0)
    losses = []
    norms = []
    for _ in range(5):
        loss = compute_reference_loss(case, model, tokenizer, records)
        loss.backward()
        losses.append(loss.item())
        norms.append(torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0).item())
        optimizer.step()
        optimizer.zero_grad()
    assert run.column("loss") == pytest.approx(losses, abs=1e-4)
    assert run.column("grad_norm") == pytest.approx(norms, rel=1e-4, abs=1e-4)


def test_2x2x2_resumes_in_another_layout_and_matches_one_process(trained, tmp_path):
    _, runner, expected, _ = trained
    flags = f"--save {tmp_path} --load {tmp_path} --micro-batch-size 1"
    first = runner.run_finetuning_job(
        8, f"{flags} {TENSOR_2_PIPELINE_2} --sequence-parallel --exit-interval 3"
    )
    second = runner.run_finetuning_job(2, flags)
    second.rows[:0] = first.rows
    assert_runs_match(second, expected)


@torch.no_grad()
def test_export_gives_the_same_predictions_in_transformers(trained, tmp_path):
    case, runner, _, checkpoint = trained
    records = read_rows(runner.directory / "valid.jsonl")
    rows = load_predictor(checkpoint, device="cpu").predict(records)
    exported = convert_checkpoint(checkpoint, tmp_path / "exported")
    assert load_predictor(exported, device="cpu").predict(records) == rows
    model, tokenizer = load_reference(case, exported)
    for record, row in zip(records, rows, strict=True):
        if case == "qa":
            start, end = find_reference_answer(model, tokenizer, record, allows_no_answer=True)
            assert (row["start"], row["end"]) == (start, end)
            assert row["answer"] == record["context"][start:end]
            continue
        inputs = encode_reference(case, tokenizer, record)
        logits = model(**inputs).logits[0]
        if case == "tokens":
            scores, indices = logits[find_first_tokens(inputs)].softmax(1).max(1)
            expected = {"tags": [TAGS[index] for index in indices], "scores": scores.tolist()}
        elif case == "binary":
            score = logits.sigmoid().item()
            expected = {"label": "LABEL_0", "score": score, "logits": logits.tolist()}
        else:
            expected = {
                "labels": [topic for topic, x in zip(TOPICS, logits, strict=True) if x > 0],
                "probabilities": logits.sigmoid().tolist(),
                "logits": logits.tolist(),
            }
        assert_rows_match(row, expected)
    if case == "binary":
        from sentence_transformers import CrossEncoder

        pairs = [(record["question"], record["context"]) for record in records]
        scores = CrossEncoder(str(exported), device="cpu").predict(pairs).tolist()
        assert_rows_match([row["score"] for row in rows], scores)


def test_sharded_infer_writes_the_rows_of_the_predictor(trained, tmp_path):
    _, runner, _, checkpoint = trained
    path = runner.directory / "valid.jsonl"
    # At this length, a text's windows span several micro-batches.
    expected = load_predictor(checkpoint, device="cpu", seq_length=12).predict(
        read_rows(path), "id"
    )
    assert [row["id"] for row in expected] == list(range(9))
    flags = f"--load {checkpoint} --input {path} --id-key id --seq-length 12 --output {tmp_path}"
    launch_infer(2, f"{flags}/sharded.jsonl --partition 1,5,6,8 --micro-batch-size 2")
    assert_rows_match(read_rows(tmp_path / "sharded.jsonl"), expected)
    run_infer(f"{flags}/int8.jsonl --int8")
    assert [row.keys() for row in read_rows(tmp_path / "int8.jsonl")] == [
        r.keys() for r in expected
    ]


def test_evaluate_matches_validation_and_reference_metrics(trained, tmp_path):
    from sklearn import metrics

    case, runner, run, checkpoint = trained
    path = runner.directory / "valid.jsonl"
    flags = f"--load {checkpoint} --valid-data {path} --metrics-file {tmp_path}/metrics.jsonl"
    main(["evaluate", "--device", "cpu", *flags.split()])
    (actual,) = read_rows(tmp_path / "metrics.jsonl")
    per_class = actual.pop("per_class")
    expected = run.rows[-1] | {"iteration": 0, "consumed_samples": 0}
    assert_rows_match(actual | {"epoch": expected["epoch"]}, expected)

    records = read_rows(path)
    rows = load_predictor(checkpoint, device="cpu").predict(records)
    if case == "multi-label":
        true, predicted = ([[t in r["labels"] for t in TOPICS] for r in x] for x in (records, rows))
        for key, average in (("f1", "micro"), ("macro_f1", "macro")):
            score = metrics.f1_score(true, predicted, average=average, zero_division=0)
            assert actual[key] == pytest.approx(score)
        scores = metrics.precision_recall_fscore_support(
            true, predicted, average=None, zero_division=0
        )
        assert np.allclose(
            [list(per_class[topic].values()) for topic in TOPICS], np.transpose(scores)
        )
    elif case == "binary":
        true = [record["relevance"] >= 0.5 for record in records]
        scores = np.array([row["score"] for row in rows])
        assert actual["accuracy"] == pytest.approx(metrics.accuracy_score(true, scores > 0.5))
        expected_precision = metrics.average_precision_score(true, scores)
        assert actual["average_precision"] == pytest.approx(expected_precision)
    elif case == "qa":
        scores = [
            score_answer(b["answer"], [a["answer"]]) for a, b in zip(records, rows, strict=True)
        ]
        assert [actual["exact_match"], actual["f1"]] == pytest.approx(np.mean(scores, 0))
        assert per_class["unanswerable"]["support"] == 3
    else:
        assert per_class.keys() == {"x", "y"}
        found_count = sum(scores["recall"] * scores["support"] for scores in per_class.values())
        support = sum(scores["support"] for scores in per_class.values())
        assert actual["recall"] == pytest.approx(found_count / support)
