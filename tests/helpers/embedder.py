"""Tiny sentence-transformers models and pair files for the `finetune-embedder` tests."""

import random
from functools import partial

import torch

from megatron_ext.cli.finetuning import run_finetuning
from tests.helpers.classifier import write_rows
from tests.helpers.embedding import VOCABULARY, save_model
from tests.helpers.runs import FinetuneRunner

TRAINING_ROW_COUNT = 37  # five batches at batch size 8; the last is partial
DEFAULT_FLAGS = (
    "--device cpu --global-batch-size 8 --epochs 1 --lr 1e-3 --lr-decay-style constant "
    "--lr-warmup-fraction 0 --weight-decay 0 --log-interval 1 --show-samples 0 "
    # The key bias has a zero gradient, whose rounding errors a smaller epsilon would amplify.
    "--adam-eps 1e-5"
)
PROMPTS = {"query": "w1 w2 ", "document": "w3 "}


def generate_pairs(row_count, seed):
    """Generate records of distinct texts, some of which exceed the model's positions."""
    rng = random.Random(seed)
    return [
        {
            key: " ".join(rng.choices(VOCABULARY[5:], k=rng.randint(4, 26)))
            for key in ("query", "positive", "negative", "other")
        }
        for _ in range(row_count)
    ]


def save_sentence_model(encoder, directory, pooling, has_dense=False, **options):
    """Save a model that excludes its prompts from pooling, if it has any."""
    from sentence_transformers import SentenceTransformer
    from sentence_transformers.sentence_transformer import modules

    torch.manual_seed(0)
    pooler = modules.Pooling(32, pooling_mode=pooling, include_prompt="prompts" not in options)
    parts = [modules.Transformer(str(encoder)), pooler]
    if has_dense:
        dense = modules.Dense(pooler.get_embedding_dimension(), 16)
        parts += [dense, modules.Dropout(0.0), modules.LayerNorm(16), modules.Normalize()]
    model = SentenceTransformer(modules=parts, device="cpu", **options)
    model.save(str(directory), create_model_card=False)
    return directory


def create_embedder_runner(tmp_path_factory):
    """Return a runner with the models `bert`, `cls` and `dense`, all without dropout."""
    directory = tmp_path_factory.mktemp("embedder")
    encoder = save_model(
        directory / "bert", hidden_dropout_prob=0.0, attention_probs_dropout_prob=0.0
    )
    save_sentence_model(encoder, directory / "cls", "cls", truncate_dim=20)
    save_sentence_model(encoder, directory / "dense", ("max", "mean"), True, prompts=PROMPTS)
    write_rows(directory / "train.jsonl", generate_pairs(TRAINING_ROW_COUNT, seed=0))
    write_rows(directory / "valid.jsonl", generate_pairs(19, seed=1))
    return FinetuneRunner(partial(run_finetuning, "embedder"), DEFAULT_FLAGS, directory, "dense")
