"""`CachedEncoder` gives the ids of `Tokenizer.encode`, for any pipeline and any text."""

import json
import random
from array import array

import pytest
import tokenizers

from megatron_ext.tokenization import word_cache
from megatron_ext.tokenization.tokenizer import Tokenizer
from megatron_ext.tokenization.word_cache import CachedEncoder
from tests.helpers.tokenizer_files import BERT_TOKENS, create_random_pipeline

MINILM = "sentence-transformers/all-MiniLM-L6-v2"
FRAGMENTS = [
    *[" "] * 30,
    *["the", "The", "okapi", "Okapi", "end", "it's", "'ll", "1234", "ΟΔΟΣ", "İ", "ﬁn", "x" * 101],
    *["[MASK]", "<mask>", "</s>", "<extra_id_0>", "<e2>", "[unused1]", "##", "▁", "Ġ"],
    *".,<=_-'。，東京の한é☃",
    *"\t\n\r\x0b\x0c\x1c\x85\xa0\u2000\u2028\u3000",  # whitespace in Python
    *"\0\x01\x7f\xad\u180e\u200b\u200d\ufeff\ufffd",  # deleted by some normalizers
    *"\u0301\u0338\u093e\u0e33\uff9e\u0600\u0d4e\xa8\uf900",  # combining, or changed by NFKD
]


def create_random_texts(rng, count):
    def choose_fragment():
        return chr(rng.randrange(0xD800)) if rng.random() < 0.05 else rng.choice(FRAGMENTS)

    return ["".join(choose_fragment() for _ in range(rng.randrange(16))) for _ in range(count)]


def assert_ids_match(encoder, tokenizer, texts):
    for text, ids, expected in zip(
        texts, encoder.encode(texts), tokenizer.encode(texts), strict=True
    ):
        assert array("i", ids).tolist() == expected, ascii(text)


@pytest.mark.parametrize("model_type", ["WordPiece", "BPE", "Unigram", "WordLevel"])
def test_random_pipelines_match_tokenizer(model_type):
    cached_count = 0
    for seed in range(60):
        rng = random.Random(seed)
        pipeline = create_random_pipeline(model_type, BERT_TOKENS, rng)
        if model_type == "Unigram" and seed % 2:
            steps = [{"type": "WhitespaceSplit"}, pipeline["pre_tokenizer"]]
            pipeline["pre_tokenizer"] = {"type": "Sequence", "pretokenizers": steps}
        backend = tokenizers.Tokenizer.from_str(json.dumps(pipeline))
        backend.add_tokens(rng.choice([[], [], [], ["the end"], ["東京"], ["e."]]))
        tokenizer = Tokenizer(backend, parses_special_tokens=rng.random() < 0.5)
        encoder = CachedEncoder(tokenizer, "i")
        cached_count += encoder.is_cached
        assert_ids_match(encoder, tokenizer, ["the end.", *create_random_texts(rng, 60)])
    assert cached_count > 0


@pytest.mark.parametrize(
    "name",
    [
        MINILM,
        "google-bert/bert-base-cased",
        "FacebookAI/roberta-base",
        "answerdotai/ModernBERT-base",
        "google-t5/t5-small",
    ],
)
def test_public_tokenizers_match(name):
    default = Tokenizer.open(name)
    for tokenizer in (default, default.with_special_token_parsing(True)):
        encoder = CachedEncoder(tokenizer, "i")
        assert encoder.is_cached
        assert_ids_match(encoder, tokenizer, create_random_texts(random.Random(0), 1000))


@pytest.fixture
def encoded_texts(monkeypatch):
    """The texts that `Tokenizer.encode` has received."""
    recorded_texts = []
    encode = Tokenizer.encode

    def record_texts(self, texts):
        recorded_texts.extend(texts)
        return encode(self, texts)

    monkeypatch.setattr(Tokenizer, "encode", record_texts)
    return recorded_texts


@pytest.fixture(scope="module")
def tokenizer():
    return Tokenizer.open(MINILM)


def test_each_distinct_word_is_encoded_once(tokenizer, encoded_texts):
    encoder = CachedEncoder(tokenizer, "H")
    encoder.encode(["à été, à öl", "à öl, à été"])
    encoder.encode(["été öl"])
    assert encoded_texts == ["à", "été", ",", "öl"]


def test_full_cache_is_cleared(tokenizer, monkeypatch, encoded_texts):
    monkeypatch.setattr(word_cache, "_MAX_CACHED_WORDS", 2)
    CachedEncoder(tokenizer, "H").encode(["ä ö ä ü ä"])
    assert encoded_texts == ["ä", "ö", "ü", "ä"]


def test_cache_is_bypassed_temporarily_after_many_misses(tokenizer, encoded_texts):
    encoder = CachedEncoder(tokenizer, "H")
    rows = [encoder.encode(["ä ö ü"]) for _ in range(20)]
    assert rows == [rows[0]] * 20
    assert encoded_texts == ["ä", "ö", "ü"] + ["ä ö ü"] * word_cache._BYPASSED_BATCH_COUNT
