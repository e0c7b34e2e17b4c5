"""Label parsing, tokenization and truncation, and classification and regression metrics."""

import io
import random
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
from scipy import stats
from sklearn import metrics
from tokenizers import Tokenizer as Backend
from tokenizers import processors

from megatron_ext.base.data_config import TokenizerConfig
from megatron_ext.base.finetune_config import ClassifierConfig
from megatron_ext.cli.failures import report_failures
from megatron_ext.data.readers.records import RecordReader
from megatron_ext.parallel import IGNORE_INDEX
from megatron_ext.tasks.classification.labelled_data import encode_rows, read_rows
from megatron_ext.tasks.classification.labels import Row, create_class_lookup, find_labels
from megatron_ext.tasks.classification.metrics import (
    compute_classification_metrics,
    compute_regression_metrics,
)
from megatron_ext.tokenization.loading import load_tokenizer
from megatron_ext.tokenization.text_encoding import encode_texts
from megatron_ext.utils.errors import UserError
from megatron_ext.utils.log import get_logger
from tests.helpers.checkpoints import get_vocab_file

PATH = Path("train.csv")


@pytest.fixture
def tokenizer(corpus):
    return load_tokenizer(TokenizerConfig(vocab_file=get_vocab_file(corpus)))


def parse_labels(label_text, label_type=None, known=()):
    """Return the class names and per-row targets for whitespace-separated labels."""
    rows = [Row(line, ("w1",), label) for line, label in enumerate(label_text.split(), 1)]
    labels = find_labels(rows, PATH, label_type, known)
    return labels.names, [labels.get_target(row, PATH) for row in rows]


@pytest.mark.parametrize(
    ("label_text", "options", "names", "expected"),
    [
        ("pos neg Pos", {"label_type": "classes"}, ("Pos", "neg", "pos"), [2, 1, 0]),
        ("10 -1 2.0 2 02", {}, ("-1", "02", "2", "10"), [3, 0, 2, 2, 1]),
        ("True FALSE true", {}, ("FALSE", "True"), [1, 0, 1]),
        ("é e\u0301 a", {}, ("a", "é"), [1, 1, 0]),
        ("1 other 2", {}, ("1", "2", "other"), [0, 2, 1]),
        ("a b", {"known": ("b", "a")}, ("b", "a"), [1, 0]),
        ("a b", {"known": ("b", "a", "c")}, ("a", "b"), [0, 1]),
        ("1 2.5 1e-1", {}, ("score",), [1, 2.5, 0.1]),
        ("1 5", {"label_type": "numbers"}, ("score",), [1, 5]),
        ("1.10 1.2 1.1", {"label_type": "classes"}, ("1.1", "1.10", "1.2"), [1, 2, 0]),
    ],
)
def test_label_names_and_targets_do_not_depend_on_row_order(label_text, options, names, expected):
    assert parse_labels(label_text, **options) == (names, expected)
    assert parse_labels(" ".join(reversed(label_text.split())), **options)[0] == names


@pytest.mark.parametrize(
    ("label_text", "message"),
    [
        ("1 1.0", "Every row of train.csv has the label '1'"),
        ("0.5 1.5 N/A", "line 3: the label 'N/A' is not a number"),
        ("pos Pos. neg pos", "line 2: the label 'Pos.' is a near-duplicate of 'pos'"),
        ("0 1 NaN 1", "line 3: the label 'NaN' is a null value among numeric labels"),
        ("0.5 1.5 1e999", "line 3"),
        ("1 3,5 2,5", "line 2: the label '3,5' is not a number such as 3.5"),
        (" ".join(map(str, range(30))), "30 different labels in 30 rows"),
    ],
)
def test_ambiguous_labels_are_rejected(label_text, message):
    with pytest.raises(UserError, match=message):
        parse_labels(label_text)


def test_labels_differing_only_by_underscore_and_space_are_rejected():
    rows = [Row(line, ("w1",), label) for line, label in enumerate(["a b", "a_b", "a b"], 1)]
    with pytest.raises(UserError, match="line 2: the label 'a_b' is a near-duplicate of 'a b'"):
        find_labels(rows, PATH, None)


def test_inference_class_lookup_matches_training_targets():
    label_text = "é e\u0301 É E\u0301 a_b A_b us US us. true TRUE 0 1 1.0 01 -1 -1.00 1.5 . _"
    rng = random.Random(0)
    for _ in range(300):
        sample = ["other", *rng.choices(label_text.split(), k=rng.randint(1, 9))]
        names, expected = parse_labels(" ".join(sample), "classes")
        assert list(map(create_class_lookup(names), [*sample, ""])) == [*expected, None]


@pytest.mark.parametrize(
    ("names", "label", "expected_index"),
    [
        (["NEGATIVE", "VERY_GOOD"], "very good.", 1),
        (["no", "yes"], "1.0", 1),
        (["no", "yes"], "2", None),
        (["-2", "-1"], "0", None),
        (["0.5", "1.5"], "1", None),
    ],
)
def test_class_lookup_handles_labels_that_training_rejects(names, label, expected_index):
    assert create_class_lookup(names)(label) == expected_index


@pytest.mark.parametrize(
    ("content", "keys", "message"),
    [
        ("text,label\nw1,0\nw2,1\n", "1 2", "line 1 looks like a header"),
        ("text,label\nw1,\n,1\n", "text label", "no row with both a text and a label"),
        ("", "text label", "no row"),
    ],
)
def test_files_with_unexpected_header_or_no_usable_rows_are_rejected(
    content, keys, message, tmp_path
):
    (path := tmp_path / "rows.csv").write_text(content)
    with pytest.raises(UserError, match=message):
        read_rows(RecordReader(path, keys.split()), skip_header_check=False)


@pytest.mark.parametrize("keys", [("a", "b", "c"), ("Label",)])
def test_invalid_text_keys_are_rejected(keys):
    with pytest.raises(UserError, match="--text-keys"):
        ClassifierConfig(text_keys=keys)


@pytest.mark.parametrize("label_text", ["0 1 1", "0.5 1.5 2.5"])
def test_totals_row_without_text_is_rejected(label_text):
    rows = [Row(line, ("w1",), label) for line, label in enumerate(label_text.split(), 1)]
    with pytest.raises(UserError, match="line 4 has no text, and its label '45' occurs in no row"):
        find_labels([*rows, Row(4, ("",), "45")], PATH, None)
    assert find_labels([*rows, Row(4, ("",), rows[0].label)], PATH, None) == find_labels(
        rows, PATH, None
    )


def test_all_rows_are_predicted_and_only_labelled_rows_are_scored(tokenizer, tmp_path, capsys):
    (path := tmp_path / "rows.tsv").write_text(
        "text\tlabel\nw1 w2 w3 w4\t yes \n[SEP]\t\n\tno\nw1\tno\n"
    )
    rows = read_rows(reader := RecordReader(path, ["text", "label"]))
    labels = find_labels([row for row in rows if row.label], path, None)
    labelled_file = encode_rows(reader, rows, labels, tokenizer, limit=5)
    assert (
        "4 row(s); 1 with no label, neither trained on nor scored; 1 with an empty text; 1 tr"
        in (capsys.readouterr().out)
    )
    assert labelled_file.samples[1]["tokens"].tolist().count(tokenizer.sep_id) == 1
    logits = torch.tensor([[0.0, 1], [0, 1], [1, 0], [0, 1]])
    targets = torch.tensor([sample.get("label", IGNORE_INDEX) for sample in labelled_file.samples])
    result = labelled_file.evaluate_outputs(labelled_file.reduce_logits(logits, targets))
    assert result.scores["accuracy"] == 2 / 3
    assert [(row["line"], row["label"], row["prediction"]) for row in result.predictions] == [
        (2, "yes", "yes"),
        (3, None, "yes"),
        (4, "no", "no"),
        (5, "no", "yes"),
    ]


@pytest.mark.parametrize("use_roberta_template", [False, True])
def test_tokenization_and_truncation_match_tokenizers_library(tokenizer, use_roberta_template):
    if use_roberta_template:
        special_tokens = ("[SEP]", tokenizer.sep_id), ("[CLS]", tokenizer.cls_id)
        tokenizer.backend.post_processor = processors.RobertaProcessing(*special_tokens)
    rng = random.Random(0)
    reference_tokenizer = Backend.from_str(tokenizer.backend.to_str())
    for _ in range(400):
        word_counts = [rng.randint(0, 12) for _ in range(rng.randint(1, 2))]
        texts = [
            " ".join(f"w{rng.randrange(80)}" for _ in range(word_count))
            for word_count in word_counts
        ]
        reference_tokenizer.enable_truncation(max_length := rng.randint(6, 20))
        (sample,), (is_truncated,) = encode_texts(tokenizer, [texts], max_length)
        expected = reference_tokenizer.encode(*texts)
        assert sample["tokens"].tolist() == expected.ids
        assert sample["types"].tolist() == expected.type_ids
        assert is_truncated == (len(tokenizer.backend.encode(*texts)) > max_length)


@pytest.mark.filterwarnings("ignore::UserWarning")  # warnings about undefined metrics
def test_metrics_match_scikit_learn_and_scipy():
    rng = np.random.default_rng(0)
    for _ in range(60):
        class_count = rng.integers(2, 6)
        sample_count = rng.integers(1, 30)
        expected, predicted = (
            rng.integers(rng.integers(1, class_count + 1), size=sample_count) for _ in range(2)
        )
        average = "binary" if class_count == 2 else "macro"
        assert compute_classification_metrics(expected, predicted, class_count) == pytest.approx(
            {
                "accuracy": metrics.accuracy_score(expected, predicted),
                "f1": metrics.f1_score(expected, predicted, average=average),
                "mcc": metrics.matthews_corrcoef(expected, predicted),
            }
        )
    expected = rng.integers(5, size=50) / 2
    predicted = rng.normal(size=50).round(1)
    assert compute_regression_metrics(expected, predicted) == pytest.approx(
        {
            "pearson": stats.pearsonr(expected, predicted)[0],
            "spearman": stats.spearmanr(expected, predicted)[0],
        }
    )
    assert compute_regression_metrics(expected, np.ones(50)) == {"pearson": 0, "spearman": 0}


def test_non_ascii_label_is_escaped_on_ascii_stdout(monkeypatch):
    stdout_bytes = io.BytesIO()
    monkeypatch.setattr(sys, "stdout", io.TextIOWrapper(stdout_bytes, encoding="ascii"))
    with report_failures():
        get_logger("megatron_ext.test").info("très bien")
    assert stdout_bytes.getvalue() == b"tr\\xe8s bien\n"
