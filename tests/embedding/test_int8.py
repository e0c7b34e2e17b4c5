"""Embedding with --int8."""

import numpy as np
import pytest
import torch

from megatron_ext.base.parallel_config import ParallelConfig
from megatron_ext.embedding import BertEmbedder, EmbedderConfig
from megatron_ext.inference import check_int8_support
from megatron_ext.utils.errors import UserError
from tests.helpers.embedding import (
    assert_close,
    compute_cosine_similarities,
    compute_retro_vectors,
    create_texts,
    run_dump,
    save_model,
    write_corpus,
)

TEXTS = [text for text in create_texts(40) if text]


@pytest.fixture(scope="module")
def job(tmp_path_factory):
    directory = tmp_path_factory.mktemp("int8")
    model = save_model(directory / "model")
    corpus = write_corpus(directory / "texts.jsonl", TEXTS)
    return model, corpus, run_dump(model, corpus, directory / "vectors", "--int8")


def test_vectors_approximate_transformers(job):
    model, _, vectors = job
    expected = compute_retro_vectors(model, TEXTS)
    assert compute_cosine_similarities(vectors, expected).min() > 0.999
    assert np.abs(vectors - expected).max() > 1e-4, "the layers must be quantized"


@pytest.mark.parametrize(
    ("world_size", "flags"),
    [
        (0, "--micro-batch-size 1"),
        (0, "--block-size 1000"),
        (2, "--pipeline-model-parallel-size 2 --micro-batch-size 7"),
    ],
)
def test_vectors_are_independent_of_batch_and_layout(job, tmp_path, world_size, flags):
    model, corpus, expected = job
    assert_close(run_dump(model, corpus, tmp_path, f"--int8 {flags}", world_size), expected, 1e-6)


def test_directory_does_not_mix_precisions(job, tmp_path):
    model, corpus, _ = job
    run_dump(model, corpus, tmp_path, "--int8")
    with pytest.raises(SystemExit, match=r"'int8' \(now 'float32'"):
        run_dump(model, corpus, tmp_path)


@pytest.mark.parametrize(
    "settings", [{"bf16": True}, {"fp16": True}, {"bert_embedder_type": "huggingface"}]
)
def test_conflicting_settings_are_rejected(settings):
    with pytest.raises(UserError, match="--int8"):
        EmbedderConfig(load="model", int8=True, **settings)


def test_gpu_and_tensor_parallelism_are_rejected():
    with pytest.raises(UserError, match="--device cpu"):
        check_int8_support(torch.device("cuda"))
    with pytest.raises(UserError, match="--tensor-model-parallel-size=2"):
        check_int8_support(torch.device("cpu"), 2)


def test_pretrained_model_is_accurate_and_independent_of_batch():
    texts = [
        "The committee postponed its vote until the audit was complete.",
        "Why?",
        "Glaciers carve valleys, move boulders and leave lakes behind when they retreat. " * 4,
        "She tuned the violin twice before the concert began.",
    ]
    exact, quantized = (
        BertEmbedder(
            EmbedderConfig(load="sentence-transformers/all-MiniLM-L6-v2", int8=int8),
            ParallelConfig(device="cpu"),
        )
        for int8 in (False, True)
    )
    vectors = quantized.embed_text_dataset(texts)
    cosines = compute_cosine_similarities(vectors, exact.embed_text_dataset(texts))
    # Outlier activations of special tokens amplify the weights' rounding error. Those tokens are
    # half of "Why?", so its similarity is lower.
    np.testing.assert_array_less([0.998, 0.993, 0.998, 0.998], cosines)
    assert_close(np.stack([quantized.embed_text(text) for text in texts]), vectors, 1e-6)
