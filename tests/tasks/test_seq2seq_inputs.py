"""Validation of `finetune-seq2seq`'s input files and flags, and its BLEU and ROUGE metrics."""

import math

import pytest

from megatron_ext.tasks.text_metrics import compute_text_metrics
from tests.helpers.runs import read_predictions
from tests.helpers.seq2seq import create_finetune_runner, write_rows


@pytest.fixture(scope="module")
def runner(corpus, tmp_path_factory):
    return create_finetune_runner(corpus, tmp_path_factory)


def test_empty_and_long_texts_are_counted_and_rows_stay_aligned(runner, tmp_path):
    long_text = "w1 " * 9
    pairs = [
        ("w1 w2", "w1"),
        (" ", "w2"),
        ("w3", None),
        (long_text, long_text),
        ("w1 w2", "w2"),
        ("", ""),
    ]
    path = write_rows(tmp_path / "odd.jsonl", pairs)
    file_flags = f"--train-data {path} --valid-data {path} --save {tmp_path}/run"
    run = runner.run_finetuning_job(
        0, f"{file_flags} --seq-length 6 --decoder-seq-length 4 --min-new-tokens 2"
    )
    report = (
        "3 pair(s); 2 row(s) with an empty source skipped; 1 row(s) with an empty target "
        "skipped; 1 source(s) truncated to --seq-length 6; 1 target(s) truncated to "
        "--decoder-seq-length 4."
    )
    assert run.output.count(report) == 2
    assert run.column("tokens") == [(4 + 2) + (6 + 4) + (4 + 2)] * 3
    rows = read_predictions(tmp_path / "run")
    assert [row["line"] for row in rows] == [1, 2, 3, 4, 5, 6]
    assert [row["score"] is None for row in rows] == [False, True, False, False, False, True]
    assert rows[0]["text"] == rows[4]["text"] != rows[1]["text"] == ""


def test_pairs_with_unknown_tokens_are_counted(runner, tmp_path):
    path = write_rows(tmp_path / "odd.jsonl", [("w1 天", "w1"), ("w1", "气"), ("w2", "w3")])
    output = runner.run_finetuning_job(0, f"--train-data {path} --epochs 1 --eval-iters 0").output
    assert "3 pair(s); 2 pair(s) with unknown tokens." in output


def test_rows_with_the_same_source_are_multiple_references(runner, tmp_path):
    flags = "--epochs 1 --min-new-tokens 5 --max-new-tokens 5"
    runner.run_finetuning_job(0, f"{flags} --save {tmp_path}")
    source, text = (read_predictions(tmp_path)[0][key] for key in ("source", "text"))
    path = write_rows(tmp_path / "two.jsonl", [(source, "w79 w78"), (f" {source} ", text)])
    (row,) = runner.run_finetuning_job(0, f"{flags} --load {tmp_path} --valid-data {path}").rows
    assert (row["bleu"], row["rouge_l"]) == pytest.approx((100, 1))


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--target-key answer", "tgt_txt"),
        ("--train-data {tmp}/empty.jsonl", "empty.jsonl contains no row"),
        ("--valid-data {tmp}/empty.csv", "empty.csv"),
        ("--valid-data {tmp}/absent.csv", "absent.csv does not exist"),
        ("--epochs 2 --train-iters 5", "only one of --epochs and --train-iters"),
        ("--load {data}/raw", "not a fine-tuning run"),
        ("--beam-size 2 --top-k 5", "--beam-size 2 searches"),
        ("--hidden-size 64", "--hidden-size is 32 there"),
    ],
)
def test_invalid_input_produces_one_error_message_before_training(runner, tmp_path, flags, message):
    for name in ("empty.jsonl", "empty.csv"):
        (tmp_path / name).touch()
    assert message in runner.get_error_message(2, flags.format(tmp=tmp_path, data=runner.directory))


def test_english_metrics_match_sacrebleu_and_rouge_score_defaults():
    import sacrebleu
    from rouge_score.rouge_scorer import RougeScorer

    text = "The Mill's a family-friendly pub, rated 5_of_5 near the river."
    references = ["Near the river is a pub, The Mill.", "The Mill is a family-friendly pub."]
    scores = compute_text_metrics([text], [references])
    assert (
        scores["bleu"]
        == sacrebleu.corpus_bleu([text], [[reference] for reference in references]).score
    )
    expected_scores = RougeScorer(["rouge1", "rouge2", "rougeL"]).score_multi(references, text)
    assert [scores[f"rouge_{suffix}"] for suffix in "12l"] == [
        score.fmeasure for score in expected_scores.values()
    ]


@pytest.mark.parametrize(
    ("text", "reference"),
    [
        ("今 天 天 气 很 冷", "今天天气很好"),  # WordPiece decodes with spaces
        ("あいうえおか", "あいうえおき"),
        ("यह घर बहुत ही अच्छा है", "यह घर बहुत ही अच्छा था"),
    ],
)
def test_metrics_segment_words_in_non_latin_scripts(text, reference):
    bleu = 100 * math.prod([5 / 6, 4 / 5, 3 / 4, 2 / 3]) ** 0.25
    assert compute_text_metrics([text], [[reference]]) == pytest.approx(
        {"bleu": bleu, "rouge_1": 5 / 6, "rouge_2": 4 / 5, "rouge_l": 5 / 6}
    )


def test_empty_text_scores_zero():
    assert set(compute_text_metrics(["", ""], [["a b"], ["c", "d"]]).values()) == {0}


def test_mostly_unknown_targets_are_rejected(runner, tmp_path):
    path = write_rows(tmp_path / "foreign.jsonl", [("w1 w2 w3 w4 w5", "один два")] * 20)
    assert "(key tgt_txt) are the unknown token" in runner.get_error_message(
        0, f"--train-data {path}"
    )


def test_validation_sources_that_are_trained_on_are_reported(runner, tmp_path):
    training = write_rows(tmp_path / "train.jsonl", [("w1", "w2"), ("w3", "w4"), ("w5", "")])
    validation = write_rows(tmp_path / "valid.jsonl", [("w1", "w6"), ("w5", "w2")])
    output = runner.run_finetuning_job(
        0, f"--train-data {training} --valid-data {validation} --epochs 1"
    ).output
    assert "overlaps --train-data: the input of 1 of its 2 row(s)" in output
