"""Tiny models and corpora for the embedding tests, and references independent of the package."""

import json
import random
import shlex

import h5py
import numpy as np
import torch

from megatron_ext.cli.main import main
from tests.helpers.ranks import launch_ranks

VOCABULARY = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", *(f"w{n}" for n in range(96))]
MAX_POSITIONS = 24


def save_model(directory, class_name="BertModel", seed=0, **settings):
    """Save a tiny `transformers` model and its tokenizer. Biases and norms are randomized too."""
    import transformers

    torch.manual_seed(seed)
    sizes = {"hidden_size": 32, "num_hidden_layers": 3, "num_attention_heads": 2}
    sizes |= {"intermediate_size": 64, "max_position_embeddings": MAX_POSITIONS}
    model_class = getattr(transformers, class_name)
    model = model_class(model_class.config_class(vocab_size=len(VOCABULARY), **sizes | settings))
    for parameter in model.parameters():
        parameter.data.add_(torch.randn_like(parameter), alpha=0.1)
    model.save_pretrained(directory)
    vocabulary = {token: i for i, token in enumerate(VOCABULARY)}
    transformers.BertTokenizer(vocab=vocabulary).save_pretrained(directory)
    return directory


def create_texts(count, max_words=30, seed=0):
    """Return random texts, including empty ones and ones longer than `MAX_POSITIONS`."""
    rng = random.Random(seed)
    return [
        " ".join(rng.choices(VOCABULARY[5:], k=rng.randint(0, max_words))) for _ in range(count)
    ]


def write_corpus(path, texts):
    records = ({"id": f"é{i}", "text": text} for i, text in enumerate(texts))
    path.write_text("".join(json.dumps(record) + "\n" for record in records))
    return path


def build_argv(model, corpus, output, flags=""):
    paths = ["--load", model, "--input", corpus, "--output", output]
    common = ["dump-embeddings", "--device", "cpu", "--block-size", "16"]
    return [*common, *map(str, paths), *shlex.split(flags)]


def run_dump(model, corpus, output, flags="", world_size=0):
    """Run dump-embeddings and return the vectors. A `world_size` of 0 runs it in this process."""
    argv = build_argv(model, corpus, output, flags)
    if world_size:
        outcome = launch_ranks(world_size, main, argv, seconds=500)
        assert not any(outcome.exit_codes), outcome.output
    else:
        main(argv)
    return read_blocks(output)


def read_blocks(directory, dataset="data"):
    """Concatenate every .hdf5 file in name order, as Retro does."""
    parts = []
    for path in sorted(directory.glob("*.hdf5")):
        with h5py.File(path) as file:
            parts.append(file[dataset][:])
    return np.concatenate(parts)


@torch.no_grad()
def compute_retro_vectors(name, texts, max_length=MAX_POSITIONS):
    """Average the hidden states of `transformers` between [CLS] and [SEP], one text at a time."""
    from transformers import AutoModel, AutoTokenizer

    model = AutoModel.from_pretrained(name).eval()
    tokenizer = AutoTokenizer.from_pretrained(name)
    vectors = []
    for text in texts:
        ids = tokenizer(text, truncation=True, max_length=max_length, return_tensors="pt").input_ids
        hidden = model(ids).last_hidden_state[0, 1:-1]
        vectors.append(hidden.sum(0) / max(len(hidden), 1))
    return torch.stack(vectors).numpy()


def assert_close(actual, expected, tolerance=1e-5):
    np.testing.assert_allclose(actual, expected, rtol=0, atol=tolerance, equal_nan=False)


def compute_cosine_similarities(first, second):
    norms = np.linalg.norm(first, axis=1) * np.linalg.norm(second, axis=1)
    return (first * second).sum(1) / norms
