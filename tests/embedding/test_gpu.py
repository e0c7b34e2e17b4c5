"""dump-embeddings on a GPU, compared with the CPU. Each GPU run is a separate process."""

import pytest

from tests.helpers import gpus
from tests.helpers.embedding import (
    assert_close,
    compute_cosine_similarities,
    create_texts,
    run_dump,
    save_model,
    write_corpus,
)

pytestmark = gpus.MARKS

# Blocks of several batches and slices, with texts that span several tiles of the attention kernel.
COMMON_FLAGS = "--block-size 3000 --long-texts windows"


@pytest.fixture(scope="module")
def job(tmp_path_factory):
    directory = tmp_path_factory.mktemp("gpu")
    model = save_model(directory / "model", hidden_size=128, max_position_embeddings=160)
    texts = [f"w1 {text}" for text in create_texts(4000, max_words=200)]
    corpus = write_corpus(directory / "texts.jsonl", texts)
    return model, corpus, run_dump(model, corpus, directory / "cpu", COMMON_FLAGS)


@pytest.mark.parametrize(
    "world_size, flags",
    [
        (1, ""),
        (1, "--bert-embedder-type huggingface"),
        (2, "--distributed-backend gloo --pipeline-model-parallel-size 2"),
    ],
)
def test_fp32_matches_cpu(job, tmp_path, world_size, flags):
    model, corpus, expected = job
    vectors = run_dump(model, corpus, tmp_path, f"{COMMON_FLAGS} --device cuda {flags}", world_size)
    assert_close(vectors, expected, 1e-4)


@pytest.mark.parametrize("flags", ["--bf16", "--fp16 --output-dtype float16"])
def test_half_precision_has_high_cosine_similarity_to_fp32(job, tmp_path, flags):
    model, corpus, expected = job
    vectors = run_dump(
        model, corpus, tmp_path, f"{COMMON_FLAGS} --device cuda {flags}", world_size=1
    )
    assert compute_cosine_similarities(vectors.astype("float32"), expected).min() >= 0.999


def test_max_pooling_matches_cpu(job, tmp_path):
    model, corpus, _ = job
    flags = "--block-size 3000 --pooling max --normalize"
    vectors = run_dump(model, corpus, tmp_path / "gpu", f"{flags} --device cuda", world_size=1)
    assert_close(vectors, run_dump(model, corpus, tmp_path / "cpu", flags), 1e-4)
