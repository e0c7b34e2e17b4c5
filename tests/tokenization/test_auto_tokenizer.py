"""A directory gives the ids of `AutoTokenizer`, and so does its saved copy."""

import json
import pickle
import string
import subprocess
import sys
import unicodedata
from itertools import pairwise

import pytest
import tokenizers
from tokenizers import pre_tokenizers, processors
from transformers import AutoTokenizer

from megatron_ext.generation.texts import decode_target, encode_sources
from megatron_ext.tokenization import tokenizer_files
from megatron_ext.tokenization.text_encoding import encode_texts
from megatron_ext.tokenization.tokenizer import Tokenizer
from megatron_ext.tokenization.wordpiece import train_wordpiece
from megatron_ext.utils.errors import UserError
from tests.helpers.data import SPECIAL_TOKENS, open_hub_tokenizer

CHARACTERS = string.ascii_letters + "éÉοδσςΟΔΣ東京の<>/[]_.,012"
VOCABULARY = [
    *SPECIAL_TOKENS,
    "the",
    "東京",
    "[unused1]",
    *CHARACTERS,
    *(f"##{c}" for c in CHARACTERS),
]
TEXTS = [
    "The Café\u00a0of  the\tE\u0301te\u0301,\u200b ΟΔΟΣ.",
    "東京の 東京 の",
    "the <e1>Okapi</e1> okapi [unused1]",
    "the",
    "a b c " * 25 + "the end",
]
SIZE = len(VOCABULARY)
BERT = {"tokenizer_class": "BertTokenizer"}
JAPANESE = {"tokenizer_class": "BertJapaneseTokenizer"}
MARKERS = {"additional_special_tokens": ["<e1>", "</e1>", "[unused1]"]}
WORDPIECE_FILES = {
    "model_type": {"config.json": {"model_type": "bert"}},
    "cased": {"tokenizer_config.json": BERT | {"do_lower_case": False}},
    "accents": {"tokenizer_config.json": BERT | {"strip_accents": False}},
    "kanji": {"tokenizer_config.json": BERT | {"tokenize_chinese_chars": False}},
    "left": {"tokenizer_config.json": BERT | {"truncation_side": "left"}},
    "no_types": {"tokenizer_config.json": BERT | {"model_input_names": ["input_ids"]}},
    "markers": {"tokenizer_config.json": BERT | MARKERS},
    "split_markers": {"tokenizer_config.json": BERT | MARKERS | {"split_special_tokens": True}},
    "special_tokens_map": {"tokenizer_config.json": BERT, "special_tokens_map.json": MARKERS},
    "added_tokens": {"tokenizer_config.json": BERT, "added_tokens.json": {"okapi": SIZE}},
    "japanese": {"tokenizer_config.json": JAPANESE | MARKERS},
    "japanese_uncased": {"tokenizer_config.json": JAPANESE | {"do_lower_case": True}},
}


@pytest.fixture(autouse=True)
def isolate_cache(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))


def write_wordpiece(directory, files, vocabulary=VOCABULARY):
    directory.mkdir(exist_ok=True)
    (directory / "vocab.txt").write_text("\n".join(vocabulary) + "\n")
    for name, content in files.items():
        (directory / name).write_text(json.dumps(content))
    return directory


def assert_ids_match(tokenizer, reference, max_lengths):
    singles = [(text,) for text in TEXTS]
    pairs = [*pairwise(TEXTS), (TEXTS[0], TEXTS[0]), (TEXTS[-1], TEXTS[0])]
    for rows in (singles, pairs):
        for max_length in max_lengths:
            samples, _ = encode_texts(tokenizer, rows, max_length)
            for row, sample in zip(rows, samples, strict=True):
                expected = reference(*row, truncation=True, max_length=max_length)
                assert sample["tokens"].tolist() == expected.input_ids
                zeros = [0] * len(expected.input_ids)
                assert sample["types"].tolist() == expected.get("token_type_ids", zeros)


def assert_directory_matches(directory, output_directory):
    """Compare the first load, the cached load and the saved copy with transformers."""
    reference = AutoTokenizer.from_pretrained(directory)
    tokenizer = Tokenizer.open(directory)
    assert tokenizer.vocab_size == len(reference)
    assert_ids_match(tokenizer, reference, (11, 12, 512))
    assert_ids_match(Tokenizer.open(directory), reference, (11, 12, 512))
    tokenizer.save(output_directory)
    saved = Tokenizer.open(output_directory)
    assert saved.encoding_fingerprint == tokenizer.encoding_fingerprint
    assert_ids_match(saved, AutoTokenizer.from_pretrained(output_directory), (11, 12, 512))
    # Python classes and fast ones agree if the token budget of a pair's texts is even.
    assert_ids_match(saved, reference, (reference.num_special_tokens_to_add(pair=True) + 8, 512))


@pytest.mark.parametrize("name", WORDPIECE_FILES)
def test_wordpiece_directory_matches_transformers(tmp_path, name):
    directory = write_wordpiece(tmp_path / "source", WORDPIECE_FILES[name])
    assert_directory_matches(directory, tmp_path / "saved")


@pytest.mark.parametrize("add_prefix_space", [False, True])
def test_settings_override_tokenizer_json(tmp_path, add_prefix_space):
    backend = tokenizers.Tokenizer(tokenizers.models.BPE())
    backend.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=not add_prefix_space)
    special_tokens = ["<s>", "<pad>", "</s>", "<unk>", "<mask>"]
    trainer = tokenizers.trainers.BpeTrainer(special_tokens=special_tokens, show_progress=False)
    backend.train_from_iterator(TEXTS, trainer)
    backend.post_processor = processors.RobertaProcessing(("</s>", 2), ("<s>", 0))
    backend.save(str(tmp_path / "tokenizer.json"))
    settings = {"tokenizer_class": "RobertaTokenizer", "add_prefix_space": add_prefix_space}
    (tmp_path / "tokenizer_config.json").write_text(json.dumps(settings))
    assert_directory_matches(tmp_path, tmp_path / "saved")


def test_generation_sources_follow_the_truncation_side(tmp_path):
    directory = write_wordpiece(tmp_path, WORDPIECE_FILES["left"])
    expected = AutoTokenizer.from_pretrained(directory)(TEXTS, truncation=True, max_length=9)
    assert encode_sources(TEXTS, Tokenizer.open(directory), 9)[0] == expected.input_ids


def test_flan_t5_matches_transformers_on_odd_spaces():
    name = "google/flan-t5-small"
    texts = [" a\u2003b  c ", "a\n", "\tb\u0085c\u00a0"]
    expected = AutoTokenizer.from_pretrained(name)(texts, add_special_tokens=False).input_ids
    assert open_hub_tokenizer(name).encode(texts) == expected


@pytest.mark.parametrize(
    "name, expected",
    [
        ("google-bert/bert-base-uncased", "3f0b584faf28c33b"),
        ("FacebookAI/roberta-base", "b99ff63e95da051f"),
        ("google/flan-t5-small", "6f8aad1b23bc1f14"),
        ("openai-community/gpt2", "4063834ff40f72fc"),
    ],
)
def test_hub_tokenizer_has_the_fingerprint_in_stored_data(name, expected):
    """Release 6742bf5 wrote these values into manifests and embedding directories."""
    tokenizer = open_hub_tokenizer(name)
    assert tokenizer.fingerprint == tokenizer.encoding_fingerprint == expected


def test_control_tokens_stay_text_unless_parsed(tmp_path):
    control_tokens = ["[SEP]", "[MASK]", "<extra_id_0>"]
    settings = BERT | {"additional_special_tokens": ["<extra_id_0>", "<e1>"]}
    directory = write_wordpiece(tmp_path, {"tokenizer_config.json": settings})
    tokenizer = Tokenizer.open(directory)
    text = f"<e1> {' a '.join(control_tokens)}"
    expected = AutoTokenizer.from_pretrained(directory)(text, add_special_tokens=False).input_ids
    parsing = pickle.loads(pickle.dumps(tokenizer.with_special_token_parsing(True)))
    assert parsing.encode([text]) == [expected]
    assert parsing.encoding_fingerprint != tokenizer.encoding_fingerprint
    (ids,) = pickle.loads(pickle.dumps(tokenizer)).encode([text])
    assert [tokenizer.token(i) for i in ids if i in tokenizer.special_ids] == ["<e1>"]
    assert decode_target(expected, tokenizer) == "a a"


def test_appended_markers_keep_indexed_data_valid(tmp_path):
    plain, first, second = (
        Tokenizer.open(write_wordpiece(tmp_path, {"tokenizer_config.json": BERT | settings}))
        for settings in ({}, MARKERS, {"additional_special_tokens": ["<a>", "<b>"]})
    )
    assert first.accepts_fingerprint(plain.fingerprint)
    assert not plain.accepts_fingerprint(first.fingerprint)
    assert not second.accepts_fingerprint(first.fingerprint)
    assert first.encoding_fingerprint != plain.encoding_fingerprint


def test_saved_tokenizer_without_markers_keeps_splitting_special_tokens(tmp_path):
    """A model that was trained on split markers must still receive them split."""
    tokenizer = Tokenizer.open(write_wordpiece(tmp_path, {}))
    tokenizer.with_special_tokens(["<e1>"]).save(tmp_path / "saved")
    reopened = Tokenizer.open(tmp_path / "saved", is_stored=True)
    assert reopened.encode(["<e1>"]) == tokenizer.encode(["<e1>"])
    assert reopened.encoding_fingerprint == tokenizer.fingerprint
    assert Tokenizer.open(tmp_path / "saved").encode(["<e1>"]) == [[SIZE]]  # as in transformers


def test_saved_settings_reach_transformers(tmp_path):
    settings = {"padding_side": "left", "clean_up_tokenization_spaces": True}
    directory = write_wordpiece(tmp_path, {"tokenizer_config.json": BERT | MARKERS | settings})
    Tokenizer.open(directory).with_special_tokens(["[gMASK]"]).save(tmp_path / "saved")
    saved = AutoTokenizer.from_pretrained(tmp_path / "saved")
    assert {key: getattr(saved, key) for key in settings} == settings
    assert set(MARKERS["additional_special_tokens"]) <= set(saved.all_special_tokens)


def test_token_manually_added_to_saved_settings_is_applied(tmp_path):
    Tokenizer.open(write_wordpiece(tmp_path, {})).save(tmp_path)
    path = tmp_path / "tokenizer_config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | MARKERS))
    assert Tokenizer.open(tmp_path).encode(["<e1></e1>"]) == [[SIZE, SIZE + 1]]


def test_directory_without_a_class_infers_casing_and_token_types(tmp_path):
    tokenizer = Tokenizer.open(write_wordpiece(tmp_path, {"added_tokens.json": {"okapi": SIZE}}))
    assert tokenizer.encode(["A okapi"]) == [[VOCABULARY.index("A"), SIZE]]
    assert tokenizer.has_token_types


@pytest.mark.parametrize(
    "settings, message",
    [
        (JAPANESE | {"subword_tokenizer_type": "character"}, "subword_tokenizer_type character"),
        (JAPANESE | {"never_split": ["a.b"]}, "never_split"),
        ({"tokenizer_class": "EsmTokenizer"}, "tokenizer_class EsmTokenizer"),
    ],
)
def test_python_only_tokenizer_is_rejected_by_name(tmp_path, settings, message):
    with pytest.raises(UserError, match=message):
        Tokenizer.open(write_wordpiece(tmp_path, {"tokenizer_config.json": settings}))


def test_second_start_does_not_import_transformers(tmp_path):
    directory = write_wordpiece(tmp_path, WORDPIECE_FILES["markers"])
    expected = Tokenizer.open(directory).encode(["<e1> the"])
    script = (
        "import sys; from megatron_ext.tokenization.tokenizer import Tokenizer; "
        "print(Tokenizer.open(sys.argv[1]).encode(['<e1> the']), 'transformers' in sys.modules)"
    )
    output = subprocess.check_output([sys.executable, "-c", script, directory], text=True)
    assert output == f"{expected} False\n"


def test_damaged_or_unwritable_cache_does_not_change_the_ids(tmp_path, monkeypatch):
    directory = write_wordpiece(tmp_path / "source", WORDPIECE_FILES["markers"])
    expected = Tokenizer.open(directory).encode(TEXTS)
    (cached,) = (tmp_path / "cache").rglob(tokenizer_files.PIPELINE_FILE)
    cached.write_text("{")
    assert Tokenizer.open(directory).encode(TEXTS) == expected
    monkeypatch.setenv("XDG_CACHE_HOME", str(cached))  # a file, so nothing can be created in it
    assert Tokenizer.open(directory).encode(TEXTS) == expected


def test_cache_follows_the_model_config(tmp_path):
    for class_name, expected in {"BertTokenizer": True, "DistilBertTokenizer": False}.items():
        files = {"config.json": {"model_type": "bert", "tokenizer_class": class_name}}
        assert Tokenizer.open(write_wordpiece(tmp_path, files)).has_token_types == expected


@pytest.mark.parametrize("lowercase", [False, True])
@pytest.mark.parametrize("training_form", ["NFC", "NFD"])
def test_trained_vocabulary_treats_nfc_and_nfd_alike(lowercase, training_form):
    text = "Đẹp Élève Ångström 한글 がぎ"
    corpus = [unicodedata.normalize(training_form, text)]
    tokenizer = Tokenizer(train_wordpiece(corpus, 200, lowercase))
    composed, decomposed = tokenizer.encode([text, unicodedata.normalize("NFD", text)])
    assert composed == decomposed
    assert tokenizer.unk_id not in composed
