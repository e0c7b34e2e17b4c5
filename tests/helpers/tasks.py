"""Tiny models, data and `transformers` references for the token, span and multi-label tasks."""

import random
from functools import partial

import torch
import transformers

from megatron_ext.cli.finetuning import run_finetuning
from tests.helpers.checkpoints import create_huggingface_model, save_huggingface_model
from tests.helpers.classifier import write_rows
from tests.helpers.runs import NO_DROPOUT, FinetuneRunner

TAGS = ["B-x", "O", "I-x", "B-y", "I-y"]  # deliberately not in sorted order
TOPICS = ["c", "a", "b"]
ROW_COUNT = 12
# Each case's task, `transformers` head, config settings and flags.
CASES = {
    "multi-label": (
        "classifier",
        "SequenceClassification",
        {"id2label": dict(enumerate(TOPICS)), "problem_type": "multi_label_classification"},
        "",
    ),
    "binary": (
        "classifier",
        "SequenceClassification",
        {"num_labels": 1},
        "--label-type binary --text-keys question context --label-key relevance",
    ),
    "tokens": ("token-classifier", "TokenClassification", {"id2label": dict(enumerate(TAGS))}, ""),
    "qa": ("qa", "QuestionAnswering", {}, ""),
}
# A larger epsilon keeps Adam from amplifying rounding errors in gradients that are nearly zero.
_FLAGS = (
    f"--device cpu --global-batch-size {ROW_COUNT} --epochs 5 --lr 1e-3 --lr-decay-style constant "
    f"--lr-warmup-fraction 0 --weight-decay 0 --adam-eps 1e-6 --log-interval 1 {NO_DROPOUT}"
)


def generate_record(rng, index, max_word_count=12):
    """Return a record with the fields of every case. A word such as `w3p1` has two tokens."""
    words = [
        f"w{rng.randrange(80)}" + rng.choice(["", "", f"p{rng.randrange(16)}"])
        for _ in range(rng.randint(3, max_word_count))
    ]
    first = rng.randrange(len(words))
    answer = " ".join(words[first : first + rng.randint(1, 2)]) if index % 4 else ""
    return {
        "id": index,
        "text": " ".join(words),
        "labels": rng.sample(TOPICS, index % 3),
        "relevance": rng.choice([0, 1, 0.25]),
        "tokens": words,
        "tags": rng.choices(TAGS, k=len(words)),
        "question": f"w{index} w{rng.randrange(80)}",
        "context": " ".join(words),
        "answer": answer,
        "answer_start": sum(len(word) + 1 for word in words[:first]) if answer else -1,
    }


def generate_records(count, seed, max_word_count=12):
    rng = random.Random(seed)
    return [generate_record(rng, index, max_word_count) for index in range(count)]


def create_runner(case, corpus, directory):
    """Save the model and data of `case` in `directory`, and return a runner over them."""
    task, head, settings, flags = CASES[case]
    model = create_huggingface_model(f"BertFor{head}", num_hidden_layers=2, **settings)
    save_huggingface_model(model, directory / "model", corpus)
    write_rows(directory / "train.jsonl", generate_records(ROW_COUNT, seed=0))
    write_rows(directory / "valid.jsonl", generate_records(9, seed=1))
    return FinetuneRunner(partial(run_finetuning, task), f"{_FLAGS} {flags}", directory, "model")


def load_reference(case, directory, **options):
    """Return the `transformers` model and tokenizer in `directory`."""
    model_class = getattr(transformers, f"AutoModelFor{CASES[case][1]}")
    model, report = model_class.from_pretrained(directory, output_loading_info=True, **options)
    assert not any(report.values()), report
    return model, transformers.AutoTokenizer.from_pretrained(directory)


def encode_reference(case, tokenizer, record):
    """Return the `transformers` inputs of one record, without padding."""
    if case == "tokens":
        return tokenizer(record["tokens"], is_split_into_words=True, return_tensors="pt")
    keys = ["text"] if case == "multi-label" else ["question", "context"]
    return tokenizer(*(record[key] for key in keys), return_tensors="pt")


def find_first_tokens(inputs):
    word_ids = inputs.word_ids()
    return [word_ids.index(word) for word in sorted(set(word_ids) - {None})]


def compute_reference_loss(case, model, tokenizer, records):
    """Return the mean loss that `transformers` computes for `records`."""
    losses = []
    weights = []
    for record in records:
        inputs = encode_reference(case, tokenizer, record)
        if case == "multi-label":
            targets = {"labels": torch.tensor([[float(t in record["labels"]) for t in TOPICS]])}
        elif case == "binary":
            model.config.problem_type = "multi_label_classification"
            targets = {"labels": torch.tensor([[float(record["relevance"])]])}
        elif case == "tokens":
            labels = torch.full_like(inputs.input_ids, -100)
            labels[0, find_first_tokens(inputs)] = torch.tensor(
                list(map(TAGS.index, record["tags"]))
            )
            targets = {"labels": labels}
        else:
            start = record["answer_start"]
            characters = (start, start + len(record["answer"]) - 1)
            span = [inputs.char_to_token(c, sequence_index=1) for c in characters if start >= 0]
            first, last = torch.tensor(span or [0, 0])[:, None]
            targets = {"start_positions": first, "end_positions": last}
        losses.append(model(**inputs, **targets).loss)
        weights.append(len(record["tags"]) if case == "tokens" else 1)
    return torch.stack(losses) @ torch.tensor(weights).float() / sum(weights)


@torch.no_grad()
def find_reference_answer(model, tokenizer, record, allows_no_answer, **window_options):
    """Return the best answer's character offsets, by trying every span of every window."""
    windows = tokenizer(
        record["question"],
        record["context"],
        truncation="only_second",
        return_overflowing_tokens=True,
        **{"max_length": model.config.max_position_embeddings} | window_options,
    )
    spans = []
    empty_logits = []
    for index, encoding in enumerate(windows.encodings):
        names = tokenizer.model_input_names
        outputs = model(**{name: torch.tensor([windows[name][index]]) for name in names})
        starts, ends = outputs.start_logits[0].tolist(), outputs.end_logits[0].tolist()
        positions = [i for i, sequence in enumerate(encoding.sequence_ids) if sequence == 1]
        empty_logits.append(starts[0] + ends[0])
        spans += [
            (starts[i] + ends[j], encoding.offsets[i][0], encoding.offsets[j][1])
            for i in positions
            for j in positions
            if 0 <= j - i < 30
        ]
    return max(spans + [(min(empty_logits), 0, 0)] * allows_no_answer)[1:]


def assert_rows_match(actual, expected, tolerance=1e-4):
    """Compare JSON values, with `tolerance` for floats."""
    if isinstance(expected, dict):
        assert actual.keys() == expected.keys()
        assert_rows_match([actual[key] for key in expected], list(expected.values()), tolerance)
    elif isinstance(expected, list):
        for actual_item, expected_item in zip(actual, expected, strict=True):
            assert_rows_match(actual_item, expected_item, tolerance)
    elif isinstance(expected, float):
        assert abs(actual - expected) <= tolerance
    else:
        assert actual == expected
