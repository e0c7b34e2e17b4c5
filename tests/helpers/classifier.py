"""Tiny Hugging Face classifiers and labelled text files for the fine-tuning tests."""

import json
import random
from functools import partial

from megatron_ext.cli.finetuning import run_finetuning
from tests.helpers.checkpoints import (
    HUGGINGFACE_SETTINGS,
    create_huggingface_model,
    save_huggingface_model,
)
from tests.helpers.runs import NO_DROPOUT, FinetuneRunner

LABELS = {0: "very much", 1: "no", 2: "é"}  # deliberately not in sorted order
MODERNBERT_SETTINGS = HUGGINGFACE_SETTINGS["ModernBertForMaskedLM"]
TRAINING_ROW_COUNT = 37  # five batches at batch size 8; the last is partial
DEFAULT_FLAGS = (
    f"--device cpu --global-batch-size 8 --epochs 2 --lr 1e-3 --log-interval 1 {NO_DROPOUT}"
)


def create_huggingface_classifier(family, **settings):
    return create_huggingface_model(
        f"{family}ForSequenceClassification", **{"id2label": LABELS} | settings
    )


def write_rows(path, rows):
    path.write_text("".join(f"{json.dumps(row)}\n" for row in rows))
    return path


def generate_rows(row_count, seed):
    """Generate text pairs whose first word determines the label and the score."""
    rng = random.Random(seed)
    rows = []
    for _ in range(row_count):
        first_word, *words = [rng.randrange(6) for _ in range(rng.randint(4, 20))]
        split_index = rng.randrange(len(words))
        text, other = (
            " ".join(f"w{word_id}" for word_id in word_ids)
            for word_ids in ([first_word, *words[:split_index]], words[split_index:])
        )
        rows.append(
            {"text": text, "other": other, "label": LABELS[first_word % 3], "score": first_word / 4}
        )
    return rows


def create_finetune_runner(corpus, tmp_path_factory):
    """Return a runner over new training and validation files and models `bert` and `modern`."""
    directory = tmp_path_factory.mktemp("classifier")
    save_huggingface_model(create_huggingface_classifier("Bert"), directory / "bert", corpus)
    modernbert = create_huggingface_classifier(
        "ModernBert", **MODERNBERT_SETTINGS, classifier_pooling="mean"
    )
    save_huggingface_model(modernbert, directory / "modern", corpus)
    write_rows(directory / "train.jsonl", generate_rows(TRAINING_ROW_COUNT, seed=0))
    write_rows(directory / "valid.jsonl", generate_rows(19, seed=1))
    return FinetuneRunner(partial(run_finetuning, "classifier"), DEFAULT_FLAGS, directory, "bert")
