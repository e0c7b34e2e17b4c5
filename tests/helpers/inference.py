"""A tiny classifier with reference logits from `transformers`, and multi-rank `infer` runs."""

import functools
import json
import os
import random
import shlex
import tempfile
from dataclasses import dataclass
from pathlib import Path

import torch

from megatron_ext.cli.main import main
from tests.helpers.ranks import launch_ranks

LABELS = ["no", "maybe", "yes"]
_WORDS = [f"w{index}" for index in range(60)]
_get_temporary_directory = functools.cache(tempfile.TemporaryDirectory)


@dataclass
class ClassifierCase:
    """A saved classifier, an input file, and the logits that `transformers` computes for it."""

    model_directory: Path
    input_path: Path
    texts: list
    expected_logits: torch.Tensor

    @property
    def flags(self):
        return f"--load {self.model_directory} --input {self.input_path}"


@functools.cache
def create_tiny_classifier(seed=0):
    """Save a 20-layer BERT, and 60 texts of 1 to 40 words. It predicts the first 45 labels."""
    from transformers import BertConfig, BertForSequenceClassification, BertTokenizer

    directory = Path(_get_temporary_directory().name) / str(seed)
    rng = random.Random(0)
    torch.manual_seed(seed)
    vocabulary = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", *_WORDS]
    tokenizer = BertTokenizer({token: index for index, token in enumerate(vocabulary)})
    config = BertConfig(
        vocab_size=len(vocabulary),
        hidden_size=64,
        intermediate_size=256,
        num_attention_heads=4,
        num_hidden_layers=5,
        max_position_embeddings=48,
        initializer_range=0.15,
        id2label=dict(enumerate(LABELS)),
    )
    model = BertForSequenceClassification(config).eval()
    model.save_pretrained(directory)
    tokenizer.save_pretrained(directory)
    texts = [" ".join(rng.choices(_WORDS, k=rng.randint(1, 40))) for _ in range(60)]
    with torch.no_grad():
        logits = model(**tokenizer(texts, padding=True, return_tensors="pt")).logits
    predictions = logits.argmax(1).tolist()
    labels = [(prediction + (index >= 45)) % 3 for index, prediction in enumerate(predictions)]
    rows = [{"text": text, "label": label} for text, label in zip(texts, labels, strict=True)]
    input_path = directory / "texts.jsonl"
    input_path.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return ClassifierCase(directory, input_path, texts, logits)


def run_infer(flags, flags_by_rank=()):
    """Run `infer` in this process, with `flags` and this rank's entry of `flags_by_rank`."""
    rank_flags = dict(flags_by_rank).get(int(os.environ.get("RANK", 0)), "")
    main(["infer", "--device", "cpu", *shlex.split(f"{flags} {rank_flags}")])


def launch_infer(world_size, flags, flags_by_rank=(), entry_point=run_infer):
    """Run `infer` on `world_size` ranks, assert that it succeeds, and return its output."""
    outcome = launch_ranks(world_size, entry_point, flags, flags_by_rank)
    assert not any(outcome.exit_codes), outcome.output
    return outcome.output


def get_error_message(world_size, flags, flags_by_rank=(), entry_point=run_infer):
    """Run `infer` on `world_size` ranks, assert that it reports one error, and return it."""
    outcome = launch_ranks(world_size, entry_point, flags, flags_by_rank)
    assert all(outcome.exit_codes) and "Traceback" not in outcome.output, outcome.output
    assert outcome.output.count("error: ") == 1, outcome.output
    return outcome.output


def read_rows(path):
    return [json.loads(line) for line in path.read_text().splitlines()]


def assert_column_matches(rows, key, expected, tolerance=1e-4):
    actual = torch.tensor([row[key] for row in rows])
    torch.testing.assert_close(actual, expected, atol=tolerance, rtol=0)
