"""Queries are embedded in the corpus's vector space, and mostly unknown tokens are rejected."""

import pytest

from megatron_ext.embedding import Embeddings, open_query_embedder
from megatron_ext.utils.errors import UserError
from tests.helpers.embedding import assert_close, create_texts, run_dump, save_model, write_corpus

TEXTS = create_texts(4)


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return save_model(tmp_path_factory.mktemp("model"))


@pytest.mark.parametrize("embedder_type", ["megatron", "huggingface"])
def test_query_embedder_uses_corpus_pooling_and_rejects_other_model(model, tmp_path, embedder_type):
    flags = f"--pooling cls --normalize --bert-embedder-type {embedder_type}"
    run_dump(model, write_corpus(tmp_path / "texts.jsonl", TEXTS), tmp_path / "vectors", flags)
    embeddings = Embeddings(tmp_path / "vectors")
    assert_close(open_query_embedder(model, embeddings).embed_text(TEXTS[2]), embeddings[2])
    (other_directory := tmp_path / "other").mkdir()
    with pytest.raises(UserError, match=r"not the model that embedded .* differ in weights\."):
        open_query_embedder(save_model(other_directory, seed=1), embeddings)


def test_largely_unknown_text_is_rejected_before_any_output(model, tmp_path):
    corpus = write_corpus(tmp_path / "texts.jsonl", ["один два три четыре"] * 40)
    with pytest.raises(SystemExit, match=r"100% .* are the unknown token"):
        run_dump(model, corpus, tmp_path / "vectors")
    assert not (tmp_path / "vectors").exists()


def test_vectors_made_with_parsed_special_tokens_can_be_queried(model, tmp_path):
    corpus = write_corpus(tmp_path / "texts.jsonl", TEXTS)
    run_dump(model, corpus, tmp_path / "vectors", "--parse-special-tokens")
    embeddings = Embeddings(tmp_path / "vectors")
    assert_close(open_query_embedder(model, embeddings).embed_text(TEXTS[2]), embeddings[2])
