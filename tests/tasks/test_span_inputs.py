"""The files, windows and errors of token classification and question answering."""

import csv
import gzip
import json
import random
import re
from types import SimpleNamespace

import numpy as np
import pytest
import torch

from megatron_ext import finetune, load_predictor
from megatron_ext.data.readers.field_values import decode_list
from megatron_ext.tasks.spans.answers import score_answer
from megatron_ext.tasks.spans.entities import compute_entity_metrics, decode_entities
from megatron_ext.utils.errors import UserError
from tests.helpers.classifier import write_rows
from tests.helpers.inference import run_infer
from tests.helpers.runs import read_rows
from tests.helpers.tasks import (
    assert_rows_match,
    create_runner,
    find_reference_answer,
    generate_records,
    load_reference,
)

RECORDS = generate_records(6, seed=2)


@pytest.fixture(scope="module")
def models(corpus, tmp_path_factory):
    return {
        case: create_runner(case, corpus, tmp_path_factory.mktemp(case)).directory / "model"
        for case in ("tokens", "qa", "multi-label")
    }


@pytest.fixture(scope="module")
def predictors(models):
    return {case: load_predictor(model, device="cpu") for case, model in models.items()}


def encode_entities(entities, length, scheme):
    tags = ["O"] * length
    for index, (label, start, end) in enumerate(entities):
        tags[start:end] = [f"I-{label}"] * (end - start)
        follows_same_type = index and entities[index - 1][::2] == (label, start)
        if scheme != "IOB1" or follows_same_type:
            tags[start] = f"B-{label}"
        if scheme in ("BIOES", "BILOU"):
            last, single = "ES" if scheme == "BIOES" else "LU"
            tags[end - 1] = f"{single if end - start == 1 else last}-{label}"
    return tags


@pytest.mark.parametrize("scheme", ["IOB1", "IOB2", "BIOES", "BILOU"])
def test_decoding_inverts_each_tagging_scheme(scheme):
    rng = random.Random(0)
    for _ in range(200):
        entities = []
        end = 0
        for _ in range(rng.randrange(6)):
            start = end + rng.randrange(2)
            end = start + rng.randint(1, 3)
            entities.append((rng.choice(["PER", "creative-work"]), start, end))
        assert decode_entities(encode_entities(entities, end + 1, scheme)) == entities


def test_entity_needs_its_type_and_both_boundaries():
    expected = [["B-a", "I-a", "O", "B-b"], ["B-a", "B-a"]]
    predicted = [["B-a", "O", "O", "I-b"], ["B-b", "B-a"]]
    scores, by_type = compute_entity_metrics(expected, predicted)
    assert scores == {"precision": 0.5, "recall": 0.5, "f1": 0.5, "accuracy": 0.5}
    assert by_type["a"] == {"precision": 0.5, "recall": 1 / 3, "f1": 0.4, "support": 3}


@pytest.mark.parametrize(
    ("prediction", "references", "expected"),
    [
        ("The  Eiffel Tower!", ["Paris", "eiffel tower"], (1, 1)),
        ("in May of May", ["May 1843"], (0, 1 / 3)),
        ("", [], (1, 1)),
        ("", ["Ada"], (0, 0)),
        ("Ada", [], (0, 0)),
    ],
)
def test_answer_scores_follow_squad(prediction, references, expected):
    assert score_answer(prediction, references) == pytest.approx(expected)


def format_conll(records, template, separator="\n"):
    sentences = (
        "".join(template.format(*pair) for pair in zip(r["tokens"], r["tags"], strict=True))
        for r in records
    )
    return separator.join(sentences)


def test_tagged_formats_are_equivalent(predictors, tmp_path):
    expected = predictors["tokens"].evaluate(RECORDS)
    cells = [f'"{r["tokens"]}",{" ".join(r["tags"])}\n' for r in RECORDS]
    files = {
        "tabs.conll": format_conll(RECORDS, "{}\t{}\n", "\t\n\n"),
        "2003.txt": "-DOCSTART- -X- O\n\n" + format_conll(RECORDS, "{} NN  {}\n"),
        "windows.conll": "\ufeff# sent_id = 1\r\n" + format_conll(RECORDS, "{} {}\r\n", "\r\n"),
        "compressed.conll.gz": format_conll(RECORDS, "{} {}\n").rstrip(),
        "table.csv": "tokens,tags\n" + "".join(cells),
        "arrays.csv": "tokens,tags\n"
        + "".join(f'"{np.array(r["tokens"])}","{np.array(r["tags"])}"\n' for r in RECORDS),
        "comments.iob2": "# newdoc id = 1\n# newpar\n" + format_conll(RECORDS, "{}\t{}\n"),
    }
    for name, content in files.items():
        data = content.encode()
        (tmp_path / name).write_bytes(gzip.compress(data) if name.endswith(".gz") else data)
        actual = predictors["tokens"].evaluate(tmp_path / name)
        assert (actual.losses, actual.scores) == (expected.losses, expected.scores), name


def test_infer_reads_conll_words_and_raw_lines(models, predictors, tmp_path):
    (tmp_path / "words.conll").write_text(format_conll(RECORDS, "{}\n"))
    (tmp_path / "lines.txt").write_text("".join(f"{record['text']}\n" for record in RECORDS))
    for name, key in (("words.conll", "tokens"), ("lines.txt", "text")):
        run_infer(
            f"--load {models['tokens']} --input {tmp_path / name} --output {tmp_path}/o.jsonl"
        )
        expected = predictors["tokens"].predict([record[key] for record in RECORDS])
        assert_rows_match(read_rows(tmp_path / "o.jsonl"), expected)
        assert predictors["tokens"].predict(tmp_path / name) == expected


@pytest.mark.parametrize(("seq_length", "overlap"), [(5, None), (12, 0), (12, 9), (40, None)])
def test_windows_tag_every_word_of_a_long_text(models, seq_length, overlap):
    predictor = load_predictor(
        models["tokens"], device="cpu", seq_length=seq_length, window_overlap=overlap
    )
    words = [word for record in generate_records(20, seed=3) for word in record["tokens"]]
    words[7] = "w1" + "p1" * 20  # longer than a window
    tagged, raw, deleted, *empty = predictor.predict(
        [words, "  ".join(words), ["w1", "\u200b", ""], "", []]
    )
    assert len(tagged["tags"]) == len(words) and len(deleted["tags"]) == 3
    assert [(entity["label"], entity["text"]) for entity in raw["entities"]] == [
        (label, "  ".join(words[start:end]))
        for label, start, end in decode_entities(tagged["tags"])
    ]
    assert empty == [{"entities": []}, {"tags": [], "scores": []}]


@torch.no_grad()
def test_word_is_tagged_in_the_window_with_most_context(models):
    model, tokenizer = load_reference("tokens", models["tokens"])
    words = [f"w{index}" for index in range(14)]
    predictor = load_predictor(models["tokens"], device="cpu", seq_length=12, window_overlap=6)
    left, right = (
        model(**tokenizer(" ".join(part), return_tensors="pt")).logits[0, 1:-1].softmax(1).amax(1)
        for part in (words[:10], words[4:])
    )
    assert_rows_match(
        predictor.predict([words])[0]["scores"], [*left[:7].tolist(), *right[3:].tolist()]
    )


@pytest.mark.parametrize(("allows_no_answer", "overlap"), [(False, 0), (False, 5), (True, 5)])
def test_windowed_answers_match_brute_force(models, allows_no_answer, overlap):
    model, tokenizer = load_reference("qa", models["qa"])
    records = generate_records(8, seed=4, max_word_count=40)
    settings = {"window_overlap": overlap, "allow_no_answer": allows_no_answer}
    rows = load_predictor(models["qa"], device="cpu", seq_length=16, **settings).predict(records)
    assert [(row["start"], row["end"]) for row in rows] == [
        find_reference_answer(model, tokenizer, r, allows_no_answer, max_length=16, stride=overlap)
        for r in records
    ]


def test_empty_context_and_long_question_have_rows(predictors):
    rows = predictors["qa"].predict([("w1", ""), ("w1 " * 99, "w2"), ("", "w3")])
    assert [row["answer"] for row in rows] == ["", "w2", "w3"]


def create_squad(records):
    paragraphs = [
        {
            "qas": [
                {
                    "id": f"q{record['id']}",
                    "question": record["question"],
                    "answers": [{"text": record["answer"], "answer_start": record["answer_start"]}]
                    * bool(record["answer"]),
                }
            ],
            "context": record["context"],
        }
        for record in records
    ]
    return {"version": "v2.0", "data": [{"title": 'Title "[1]"', "paragraphs": paragraphs}]}


def test_question_formats_are_equivalent(models, predictors, tmp_path):
    expected = predictors["qa"].evaluate(RECORDS)
    (tmp_path / "squad.json").write_text(json.dumps(create_squad(RECORDS)))
    nested = [
        {
            "question": record["question"],
            "context": record["context"],
            "answers": {"text": [record["answer"]], "answer_start": [record["answer_start"]]},
        }
        for record in RECORDS
    ]
    lines = [
        f"{r['question']},{r['context']},{r['answer']},{r['answer_start']}.0\n" for r in RECORDS
    ]
    (tmp_path / "table.csv").write_text("question,context,answer,answer_start\n" + "".join(lines))
    paragraphs = create_squad(RECORDS)["data"][0]["paragraphs"]
    objects = [paragraph["qas"][0] | {"context": paragraph["context"]} for paragraph in paragraphs]
    flattened = [
        {"question": r["question"], "context": r["context"]}
        | {f"answers.{key}": value for key, value in r["answers"].items()}
        for r in nested
    ]
    for name, records in {"objects.csv": objects, "nested.csv": nested}.items():
        with (tmp_path / name).open("w") as file:
            writer = csv.DictWriter(file, records[0])
            writer.writeheader()
            writer.writerows(records)
    file_names = ("squad.json", "table.csv", "objects.csv", "nested.csv")
    for data in (nested, objects, flattened, *(tmp_path / name for name in file_names)):
        actual = predictors["qa"].evaluate(data)
        assert (actual.losses, actual.scores) == (expected.losses, expected.scores)
    run_infer(
        f"--load {models['qa']} --input {tmp_path}/squad.json --id-key id "
        f"--output {tmp_path}/o.jsonl"
    )
    assert [row["id"] for row in read_rows(tmp_path / "o.jsonl")] == [f"q{n}" for n in range(6)]


@pytest.mark.parametrize(
    ("case", "fields", "message"),
    [
        ("tokens", {"tokens": ["w1", "w2"], "tags": ["O"]}, "has 2 tokens but 1 tags"),
        ("tokens", {"tokens": ["w1"], "tags": [None]}, "'tags' must be a list of strings"),
        ("tokens", {"tokens": ["w1"], "tags": ["B-z"]}, "the tag 'B-z' is not one of the model's"),
        ("qa", {"context": "w1 w2", "answer": "w2", "answer_start": 2}, "first occurs at 3"),
        ("qa", {"context": "w1", "answer": "w2", "answer_start": None}, "does not contain it"),
        ("qa", {"answer": ["w1", "w2"], "answer_start": [0]}, "has 2 answers but 1 offsets"),
        ("multi-label", {"labels": [{"name": "a"}]}, "'labels' must be a list of strings"),
    ],
)
def test_bad_record_is_reported_with_its_line_or_skipped(
    predictors, case, fields, message, tmp_path
):
    path = write_rows(tmp_path / "bad.jsonl", [RECORDS[1], RECORDS[2] | fields])
    with pytest.raises(UserError, match=f"{path}, line 2: .*{message}"):
        predictors[case].evaluate(path)
    assert len(predictors[case].evaluate(path, skip_bad_records=True).predictions) == 1


def test_answers_without_offsets_are_rejected(predictors):
    with pytest.raises(UserError, match=r'line 1: .*objects with "text" and "answer_start"'):
        predictors["qa"].evaluate([{"question": "w1", "context": "w2", "answers": ["w2"]}])


def test_missing_offset_column_does_not_leave_only_unanswerable_questions(predictors, tmp_path):
    path = tmp_path / "table.csv"
    path.write_text("question,context,answer,start\nw1,w2,,\nw1,w2,w2,0\n")
    with pytest.raises(UserError, match=r"'answer_start' but found .*'start'"):
        predictors["qa"].evaluate(path, skip_bad_records=True)


def test_answer_key_selects_a_field_of_objects(predictors):
    answers = [None, [{"text": "w3", "answer_start": 3}]]
    records = [{"question": "w1", "context": "w2 w3", "answer": answer} for answer in answers]
    expected = predictors["qa"].evaluate(
        [records[0] | {"answer_start": None}, records[1] | {"answer": "w3", "answer_start": 3}]
    )
    assert predictors["qa"].evaluate(records).losses == expected.losses


def test_conll_and_squad_errors_name_the_line(predictors, tmp_path):
    (tmp_path / "bad.conll").write_text("w1 O\n\nw2 O\nw3\n")
    with pytest.raises(UserError, match=r"bad\.conll, line 4: expected 2 columns but found 1"):
        predictors["tokens"].evaluate(tmp_path / "bad.conll")
    content = json.dumps(create_squad([RECORDS[1], RECORDS[2] | {"answer_start": 1}]), indent=1)
    (tmp_path / "bad.json").write_text(content)
    line = content[: content.rindex('"question"')].count("\n") + 1
    with pytest.raises(UserError, match=rf"bad\.json, line {line}: .* not at the character offset"):
        predictors["qa"].evaluate(tmp_path / "bad.json")


@pytest.mark.parametrize(
    ("task", "changes", "flags", "message"),
    [
        ("token-classifier", {"tokens": ["w1", "w2"], "tags": [0, 1]}, {}, "--tag-names O B-PER"),
        ("token-classifier", {}, {"window_overlap": 38}, "--window-overlap 38 must be less"),
        ("qa", {"answer": None}, {}, "No question of"),
        ("classifier", {"labels": [0, 1, 0]}, {}, "multi-hot"),
        ("classifier", {}, {"label_type": "binary", "label_key": "id"}, "line 3: the label '2'"),
        ("classifier", {}, {"label_key": "relevance", "threshold": 0.3}, "--threshold applies"),
        ("tagger", {}, {}, "Unknown task 'tagger'"),
        ("qa", {}, {"learning": 1}, "unrecognized arguments: --learning=1"),
    ],
)
def test_finetune_raises_user_errors(models, task, changes, flags, message):
    records = [record | changes for record in RECORDS]
    with pytest.raises(UserError, match=re.escape(message)):
        finetune(task, pretrained_checkpoint=models["qa"], train_data=records, **flags)


def test_finetune_learns_from_records_and_returns_a_predictor(models):
    records = [{"tokens": ["w1", "w2p3", "w4"], "tags": [0, 1, 2]}] * 4
    predictor = finetune(
        "token-classifier",
        pretrained_checkpoint=models["multi-label"],
        train_data=iter(records),
        tag_names=["O", "B-name", "I-name"],
        train_iters=15,
        eval_interval=None,
        bf16=False,
        lr=3e-3,
        device="cpu",
    )
    ((entity,),) = (row["entities"] for row in predictor.predict(["w1 w2p3 w4"]))
    assert (entity["label"], entity["start"], entity["end"]) == ("name", 3, 10)
    assert predictor.evaluate(records).scores["f1"] == 1


def test_finetune_resumes_a_run_on_records(models, tmp_path, capsys):
    flags = {"train_data": RECORDS, "valid_data": RECORDS, "device": "cpu", "epochs": 2}
    flags |= {"pretrained_checkpoint": models["tokens"], "global_batch_size": 4}
    assert finetune("qa", dry_run=True, **flags) is None
    expected = finetune("qa", **flags).predict(RECORDS)
    finetune("qa", save=tmp_path, exit_interval=1, **flags)
    capsys.readouterr()
    assert finetune("qa", save=tmp_path, load=tmp_path, **flags).predict(RECORDS) == expected
    assert "Starting at iteration 0" not in capsys.readouterr().out


def test_multi_label_cells_and_threshold(models, predictors, tmp_path):
    expected = predictors["multi-label"].evaluate(RECORDS)
    for format_cell in (str, json.dumps, ", ".join, lambda labels: str(np.array(labels))):
        cells = (format_cell(record["labels"]).replace('"', '""') for record in RECORDS)
        lines = (
            f'{record["text"]},"{cell}"\n' for record, cell in zip(RECORDS, cells, strict=True)
        )
        (tmp_path / "table.csv").write_text("text,labels\n" + "".join(lines))
        assert predictors["multi-label"].evaluate(tmp_path / "table.csv").losses == expected.losses
    (row,) = load_predictor(models["multi-label"], device="cpu", threshold=0).predict(["w1"])
    assert row["labels"] == ["c", "a", "b"]
    with pytest.raises(UserError, match="The task qa has no --threshold"):
        load_predictor(models["qa"], threshold=0.5)


@pytest.mark.parametrize(
    "items", [[], ["a"], ["it's", '"', "a b", "\\", "1", "]", "é\n"] * 9, [3, 10, -100] * 30]
)
def test_printed_arrays_decode_to_their_items(items):
    array = np.array(items)
    assert decode_list(str(array)) == decode_list(array) == decode_list(str(items)) == items


def test_underscore_separates_a_tag_prefix():
    assert decode_entities(["B_PER", "I_PER", "B_PER"]) == [("PER", 0, 2), ("PER", 2, 3)]


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.iob2", "# text = a\n1\tw1\tB-x\n2\tw2\tO\n", "line 2: the first column holds the"),
        ("a.conll", "word tag\nw1 B-x\nw2 O\n", "line 1: the tag 'tag' is not 'O'"),
        ("a.conll", "w1 B-x\nw2 O\n\nw1 O\nw3 o\n", "line 5: the tag 'o' is not 'O'"),
        ("a.tsv", "tokens\ttags\nw1\tB-x\nw2\tO\n\nw3\tO\n", "one sentence per row"),
        ("a.tsv", "w1\tB-x\nw2\tO\n", "end its name in .conll"),
        ("eng.train", "w1 B-x\nw2 O\n", "end its name in .conll"),
        ("labels.csv", "text,labels\nw1,a\nw2,a;b\n", "line 3: 'a;b' looks like several"),
        ("labels.csv", 'text,labels\nw1,a\nw2,"[a, b]"\n', "line 3: write the labels"),
        ("labels.csv", "text,labels\nw1,a\nw2,\"{'a', 'b'}\"\n", "line 3: write the labels"),
    ],
)
def test_ambiguous_training_files_are_rejected(models, tmp_path, name, content, message):
    (tmp_path / name).write_text(content)
    task = "classifier" if name == "labels.csv" else "token-classifier"
    flags = {"label_type": "multi-label"} if task == "classifier" else {}
    with pytest.raises(UserError, match=re.escape(message)):
        finetune(task, pretrained_checkpoint=models["qa"], train_data=tmp_path / name, **flags)


@pytest.mark.parametrize("case", ["tokens", "qa", "multi-label"])
def test_predict_reads_a_file_and_rejects_a_data_frame(predictors, case, tmp_path):
    path = write_rows(tmp_path / "records.jsonl", RECORDS)
    predict = predictors[case].predict
    assert predict(str(path), id_key="id") == predict(RECORDS, id_key="id")
    with pytest.raises(UserError, match=r"dataframe\.to_dict"):
        predict(SimpleNamespace(columns=["text"]))
