"""Tokenizer loading, saving and training, word boundaries and sentence splitting."""

import pickle
import random
import shutil
from itertools import pairwise
from pathlib import Path

import numpy as np
import pytest
from huggingface_hub import hf_hub_download
from transformers import AutoTokenizer, MegatronBertConfig

from megatron_ext.base.data_config import TokenizerConfig
from megatron_ext.data.indexed.sentences import parse_language_code, split_sentences
from megatron_ext.tokenization import wordpiece
from megatron_ext.tokenization.loading import load_tokenizer
from megatron_ext.tokenization.tokenizer import Tokenizer
from megatron_ext.tokenization.word_boundaries import WordBoundaries
from megatron_ext.utils.errors import UserError
from tests.helpers.data import CHINESE, SPECIAL_TOKENS, THAI, open_hub_tokenizer

BERT = "google-bert/bert-base-uncased"
MBERT = "google-bert/bert-base-multilingual-cased"
ROBERTA = "FacebookAI/roberta-base"
XLMR = "FacebookAI/xlm-roberta-base"
T5 = "google-t5/t5-small"
TEXTS = ["Unbelievably, Zoë's café re-opened in 1987.", CHINESE, "किताब पढ़ना अच्छा है"]
ROLES = ("cls", "sep", "mask", "pad", "unk")


def train_tokenizer(texts, size=400) -> Tokenizer:
    return Tokenizer(wordpiece.train_wordpiece(texts, size, lowercase=False))


def split_words(tokenizer: Tokenizer, text: str) -> list[str]:
    ids = np.array(tokenizer.encode([text])[0])
    bounds = WordBoundaries(tokenizer)(ids)
    return [tokenizer.decode(ids[a:b]).strip().removeprefix("##") for a, b in pairwise(bounds)]


@pytest.mark.parametrize("name", [BERT, ROBERTA, T5])
def test_hub_tokenizers_and_their_saved_copies_equal_transformers(tmp_path, name):
    tokenizer = open_hub_tokenizer(name)
    reference = AutoTokenizer.from_pretrained(name)
    assert tokenizer.encode(TEXTS) == reference(TEXTS, add_special_tokens=False).input_ids
    assert tokenizer.vocab_size == len(reference)
    tokenizer.save(tmp_path)
    reopened = Tokenizer.open(tmp_path)
    exported = AutoTokenizer.from_pretrained(tmp_path)
    assert reopened.fingerprint == tokenizer.fingerprint
    for role in ROLES:
        expected = getattr(reference, f"{role}_token_id")
        assert getattr(tokenizer, f"{role}_id") == getattr(reopened, f"{role}_id") == expected
        assert getattr(exported, f"{role}_token_id") == expected
    pair = (f"The {reference.mask_token} sat.", TEXTS[0])
    assert dict(exported(*pair)) == dict(reference(*pair))


def test_trained_tokenizer_loads_in_transformers_from_a_model_directory(tmp_path):
    tokenizer = train_tokenizer([*TEXTS, THAI])
    tokenizer.save(tmp_path)
    MegatronBertConfig().save_pretrained(tmp_path)
    a, b = tokenizer.encode([TEXTS[0], THAI * 2])
    pair = AutoTokenizer.from_pretrained(tmp_path)(TEXTS[0] + "[MASK]", THAI * 2)
    assert pair.input_ids == [
        tokenizer.cls_id,
        *a,
        tokenizer.mask_id,
        tokenizer.sep_id,
        *b,
        tokenizer.sep_id,
    ]
    assert pair.token_type_ids == [0] * (len(a) + 3) + [1] * (len(b) + 1)


def test_directory_without_tokenizer_json_is_converted(tmp_path):
    for name in ("config.json", "vocab.json", "merges.txt"):
        shutil.copy(hf_hub_download(ROBERTA, name), tmp_path)
    assert Tokenizer.open(tmp_path).encode(TEXTS) == open_hub_tokenizer(ROBERTA).encode(TEXTS)


@pytest.mark.parametrize("name", [BERT, MBERT])
def test_vocabulary_file_matches_its_hub_tokenizer_only_with_the_same_casing(name):
    path = Path(hf_hub_download(name, "vocab.txt"))
    wrong_type = "BertWordPieceCase" if name == BERT else "BertWordPieceLowerCase"
    expected = open_hub_tokenizer(name).fingerprint
    assert load_tokenizer(TokenizerConfig(vocab_file=path)).fingerprint == expected
    other = load_tokenizer(TokenizerConfig(vocab_file=path, tokenizer_type=wrong_type))
    assert other.fingerprint != expected


@pytest.mark.parametrize(
    ("template", "newline", "warning"),
    [
        ("\ufeff{}", "\r\n", None),
        ("{} \n", "\n", None),
        ("{}\n\n", "\n", "line 7: the line is blank"),
        ("My tokens\n{}", "\n", "line 1: 'My tokens' contains a space"),
    ],
)
def test_vocabulary_file_variant_gives_the_same_ids_or_a_warning(
    tmp_path, capsys, template, newline, warning
):
    path = tmp_path / "vocab.txt"
    path.write_text(template.format("\n".join([*SPECIAL_TOKENS, "a"])), newline=newline)
    tokenizer = load_tokenizer(TokenizerConfig(vocab_file=path))
    output = capsys.readouterr().out
    if warning:
        assert warning in output
    else:
        assert (tokenizer.vocabulary, output) == ([*SPECIAL_TOKENS, "a"], "")


@pytest.mark.parametrize("name", [MBERT, ROBERTA, XLMR])
def test_special_tokens_in_text_stay_text(name):
    tokenizer = open_hub_tokenizer(name)
    ids = [getattr(tokenizer, f"{role}_id") for role in ROLES[:4]]
    text = "a " + " b ".join(map(tokenizer.token, ids))
    (encoded,) = tokenizer.encode([text])
    assert not set(encoded) & set(ids)
    assert tokenizer.decode(encoded).replace(" ", "") == text.replace(" ", "")


def test_pickled_tokenizer_gives_the_same_ids():
    tokenizer = train_tokenizer([*TEXTS, "[MASK]"])
    texts = ["[MASK] café"]
    assert pickle.loads(pickle.dumps(tokenizer)).encode(texts) == tokenizer.encode(texts)


def test_training_preserves_case_and_combining_marks_and_is_deterministic():
    texts = [*TEXTS, THAI.replace(" ", "") * 2]
    tokenizer = train_tokenizer(texts)
    for text, ids in zip(texts, tokenizer.encode(texts), strict=True):
        assert tokenizer.decode(ids).replace(" ", "") == text.replace(" ", "")
    assert {train_tokenizer(texts).fingerprint for _ in range(5)} == {tokenizer.fingerprint}


def test_training_respects_a_size_below_the_alphabet():
    assert train_tokenizer([CHINESE, THAI], size=40).vocab_size <= 40


def test_training_samples_all_parts_of_a_large_input(monkeypatch):
    monkeypatch.setattr(wordpiece, "MAX_TRAINING_CHARACTERS", 5000)
    assert {"alpha", "omega"} <= set(
        train_tokenizer(["alpha"] * 3000 + ["omega"] * 3000).vocabulary
    )


def test_training_skips_words_over_the_length_limit():
    """Training on it would take minutes, and fill the vocabulary with its substrings."""
    word = "".join(random.Random(0).choices("acgt", k=1_000_000))
    assert max(map(len, train_tokenizer(["a cat", word]).vocabulary)) == len("[MASK]")


@pytest.mark.parametrize("text", ["W7 w8, " * 500, "今天" * 500, "x" * 900 + " w7" * 9, "w7 w8"])
def test_encode_prefixes_matches_the_start_of_the_complete_encoding(text):
    tokenizer = train_tokenizer(["w7 w8, W7 今天"])
    (complete_ids,) = tokenizer.encode([text])
    (prefix_ids,) = tokenizer.encode_prefixes([text], 8)
    assert prefix_ids[:9] == complete_ids[:9]
    assert len(prefix_ids) < 99 or " " not in text


def test_chunking_a_long_paragraph_does_not_change_its_sentences():
    assert split_sentences(CHINESE * 4000, "zh") == split_sentences(CHINESE, "zh") * 4000


def test_invalid_tokenizer_sources_are_rejected(tmp_path):
    assert load_tokenizer(TokenizerConfig(vocab_size=100)) is None
    (tmp_path / "words.txt").write_text("\n".join(SPECIAL_TOKENS[:2]))
    (tmp_path / "utf16.txt").write_text("\n".join(SPECIAL_TOKENS), "utf-16")
    (tmp_path / "truncated").mkdir()
    (tmp_path / "truncated" / "tokenizer.json").write_text("{")
    for config, message in [
        (TokenizerConfig(vocab_file=tmp_path / "absent.txt"), "Cannot read the vocabulary"),
        (TokenizerConfig(vocab_file=tmp_path / "utf16.txt"), "is not UTF-8"),
        (TokenizerConfig(vocab_file=tmp_path / "words.txt"), r"lacks \[CLS\], \[SEP\]"),
        (TokenizerConfig(tokenizer_model=str(tmp_path / "absent")), "no such directory"),
        (TokenizerConfig(tokenizer_model=str(tmp_path)), "contains no vocabulary"),
        (TokenizerConfig(tokenizer_model=str(tmp_path / "truncated")), "tokenizer.json is invalid"),
    ]:
        with pytest.raises(UserError, match=message):
            load_tokenizer(config)


@pytest.mark.parametrize("name", [MBERT, ROBERTA, XLMR])
def test_word_boundaries_are_independent_of_the_tokenizer_type(name):
    text = "Unbelievably, the zoologist photographed 1987 naïve okapis. Привет 天气"
    expected = text.replace(",", " ,").replace(".", " .").split()
    actual = split_words(open_hub_tokenizer(name), text)
    assert actual[:10] == expected[:10]
    assert actual[10:] in (["天", "气"], ["天气"])


@pytest.mark.parametrize("name", [MBERT, ROBERTA, XLMR])
def test_thai_words_are_short_and_never_split_a_character(name):
    actual = split_words(open_hub_tokenizer(name), THAI)
    assert max(map(len, actual)) < 16
    assert not any("\ufffd" in word for word in actual)


@pytest.mark.parametrize(
    "language, text, count",
    [
        ("zh", CHINESE, 3),
        ("en", CHINESE, 3),
        ("japanese", "今日は晴れです。公園に行きましょう！どう思いますか？", 3),
        ("th", THAI, 3),
        ("english", "Dr. Smith came at 5.30 today.  He left\nat once.\n\nGood.", 3),
        ("en", 'A stray " mark.\nOne. Two.\nAnother " mark.', 4),
        ("de-AT", "Er kam am 3. Mai bzw. später. Dann ging er.", 2),
    ],
)
def test_sentence_splitting_preserves_the_text(language, text, count):
    sentences = split_sentences(text, parse_language_code(language))
    assert len(sentences) == count
    assert "".join(sentences) == text
