"""Accuracy baseline: fine-tunes with `transformers`, using finetune-classifier's defaults.

python benchmarks/classifier_peer.py MODEL train.tsv dev.tsv --text-key sentence --label-key label
"""

import argparse
import math

import torch
from sklearn.metrics import accuracy_score, matthews_corrcoef
from transformers import (
    AutoModelForSequenceClassification,
    AutoTokenizer,
    get_linear_schedule_with_warmup,
)

BATCH_SIZE = 32
# Micro-batches group similar lengths. This reduces padding and does not change the gradient.
MICRO_BATCH_SIZE = 8


def read_tsv(path, text_key, label_key):
    with open(path, encoding="utf-8") as file:
        rows = [line.rstrip("\n").split("\t") for line in file]
    if text_key.isdigit():
        return [(row[int(text_key) - 1], int(row[int(label_key) - 1])) for row in rows]
    text_column = rows[0].index(text_key)
    label_column = rows[0].index(label_key)
    return [(row[text_column], int(row[label_column])) for row in rows[1:]]


def iterate_micro_batches(tokenizer, rows):
    rows = sorted(rows, key=lambda row: len(row[0]))
    for start in range(0, len(rows), MICRO_BATCH_SIZE):
        texts, labels = zip(*rows[start : start + MICRO_BATCH_SIZE], strict=True)
        yield tokenizer(list(texts), padding=True, return_tensors="pt"), torch.tensor(labels)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    for name in ("model", "train", "valid", "--text-key", "--label-key"):
        parser.add_argument(name)
    parser.add_argument("--epochs", type=int, default=1)
    parser.add_argument("--lr", type=float, default=5e-5)
    parser.add_argument("--seed", type=int, default=1234)
    options = parser.parse_args()
    torch.manual_seed(options.seed)
    train_rows = read_tsv(options.train, options.text_key, options.label_key)
    validation_rows = read_tsv(options.valid, options.text_key, options.label_key)
    tokenizer = AutoTokenizer.from_pretrained(options.model)
    model = AutoModelForSequenceClassification.from_pretrained(options.model).train()
    param_groups = [
        {"params": [p for p in model.parameters() if p.ndim > 1], "weight_decay": 0.01},
        {"params": [p for p in model.parameters() if p.ndim == 1], "weight_decay": 0.0},
    ]
    optimizer = torch.optim.AdamW(param_groups, options.lr, fused=True)
    step_count = options.epochs * math.ceil(len(train_rows) / BATCH_SIZE)
    schedule = get_linear_schedule_with_warmup(optimizer, round(0.1 * step_count), step_count)
    for _ in range(options.epochs):
        for indices in torch.randperm(len(train_rows)).split(BATCH_SIZE):
            for inputs, labels in iterate_micro_batches(
                tokenizer, [train_rows[index] for index in indices]
            ):
                (model(**inputs, labels=labels).loss * len(labels) / len(indices)).backward()
            torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
            optimizer.step()
            schedule.step()
            optimizer.zero_grad()

    model.eval()
    expected = []
    predicted = []
    with torch.no_grad():
        for inputs, labels in iterate_micro_batches(tokenizer, validation_rows):
            expected += labels.tolist()
            predicted += model(**inputs).logits.argmax(1).tolist()
    accuracy = accuracy_score(expected, predicted)
    mcc = matthews_corrcoef(expected, predicted)
    print(f"accuracy {accuracy:.4f}, Matthews {mcc:.4f}")


if __name__ == "__main__":
    main()
