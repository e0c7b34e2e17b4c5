"""Random tokenizer directories give the ids of `AutoTokenizer`, before and after saving."""

import inspect
import json
import random
import re
from itertools import pairwise, product

import pytest
import tokenizers
import transformers
from transformers import AutoTokenizer

from megatron_ext.tokenization.text_encoding import encode_texts
from megatron_ext.tokenization.tokenizer import Tokenizer
from megatron_ext.utils.errors import UserError
from tests.helpers.tokenizer_files import (
    BERT_TOKENS,
    SETTING_VALUES,
    TOKEN_KEYS,
    TOKENIZER_CLASSES,
    create_random_pipeline,
    write_random_tokenizer,
)

SEED_COUNT = 20
# With the first two seeds, the files disagree on a token's `special`. With the others,
# tokenizer_config.json omits a special token of tokenizer.json.
RARE_CASES = [("PreTrainedTokenizerFast", seed) for seed in (51, 107, 108, 117)]
TEXTS = [
    "The Café\u00a0of  the\tE\u0301te\u0301,\u200b ΟΔΟΣ ﬁn 1234.",
    "東京の 東京 ☃☃ it's",
    "the <e1>Okapi</e1> okapi <e2> Okapis a<e1>b Zebra zebra",
    "the",
    "a b c " * 40 + "the end",
]
# The constructor arguments of transformers' tokenizers that the random directories do not vary.
UNVARIED_KEYS = {
    # Set by `from_pretrained` from the vocabulary files, which are varied.
    *("vocab", "merges", "vocab_file", "tokenizer_file", "tokenizer_object", "post_processor"),
    *("tokenizer_padding", "tokenizer_truncation", "unk_id", "model_specific_special_tokens"),
    *("tokenizer", "gguf_file", "name_or_path", "files_loaded"),
    # Read only for decoding, chat templates or logging.
    *("errors", "clean_up_tokenization_spaces_for_bpe_even_though_it_will_corrupt_output"),
    *("chat_template", "chat_control_tokens", "sanitize_control_tokens"),
    *("response_template", "response_schema", "processor_class", "backend", "verbose"),
}


@pytest.fixture(autouse=True)
def isolate_cache(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))


def assert_encodings_match(tokenizer, reference):
    assert tokenizer.vocab_size == len(reference)
    assert tokenizer.encode(TEXTS) == reference(TEXTS, add_special_tokens=False).input_ids
    control_text = " a".join(reference.all_special_tokens[:8]) + " b"
    expected = reference(control_text, add_special_tokens=False, split_special_tokens=False)
    assert tokenizer.with_special_token_parsing(True).encode([control_text]) == [expected.input_ids]
    for rows in ([(text,) for text in TEXTS], [*pairwise(TEXTS), (TEXTS[-1], TEXTS[0])]):
        if not reference.num_special_tokens_to_add(pair=len(rows[0]) == 2):
            with pytest.raises(UserError, match="post_processor"):
                encode_texts(tokenizer, rows, 512)
            continue
        for max_length in (11, 12, 512):
            samples, _ = encode_texts(tokenizer, rows, max_length)
            for row, sample in zip(rows, samples, strict=True):
                expected = reference(*row, truncation=True, max_length=max_length)
                assert sample["tokens"].tolist() == expected.input_ids
                zeros = [0] * len(expected.input_ids)
                assert sample["types"].tolist() == expected.get("token_type_ids", zeros)


@pytest.mark.parametrize(
    ("class_name", "seed"), [*product(TOKENIZER_CLASSES, range(SEED_COUNT)), *RARE_CASES]
)
def test_random_directory_matches_transformers(tmp_path, class_name, seed):
    directory = tmp_path / "source"
    directory.mkdir()
    write_random_tokenizer(directory, class_name, random.Random(f"{class_name} {seed}"))
    try:
        reference = AutoTokenizer.from_pretrained(directory)
    except (ValueError, TypeError) as error:  # Some combinations of keys contradict each other.
        with pytest.raises(UserError, match=re.escape(str(error)[:40])):
            Tokenizer.open(directory)
        return
    model = reference.backend_tokenizer.model
    is_wordpiece = isinstance(model, tokenizers.models.WordPiece)
    if is_wordpiece and model.token_to_id(model.unk_token) is None:
        with pytest.raises(UserError, match="unk_token"):  # transformers fails on unknown words
            Tokenizer.open(directory)
        return
    tokenizer = Tokenizer.open(directory)
    assert_encodings_match(tokenizer, reference)
    assert_encodings_match(Tokenizer.open(directory), reference)  # from the cache
    tokenizer.save(tmp_path / "saved")
    assert_encodings_match(Tokenizer.open(tmp_path / "saved"), reference)
    assert_encodings_match(tokenizer, AutoTokenizer.from_pretrained(tmp_path / "saved"))


@pytest.mark.parametrize("model_type", ["WordPiece", "BPE", "Unigram", "WordLevel"])
def test_unknown_text_gets_the_models_unknown_id_whatever_the_role_is(model_type):
    pipeline = create_random_pipeline(model_type, BERT_TOKENS, random.Random(0))
    backend = tokenizers.Tokenizer.from_str(json.dumps(pipeline | {"pre_tokenizer": None}))
    tokenizer = Tokenizer(backend, {"unk_token": "[PAD]"})
    assert tokenizer.encode(["☃"]) == [[tokenizer.unk_id]] == [[backend.token_to_id("[UNK]")]]


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig"])
def test_tokenizer_json_alone_sets_the_truncation_side(tmp_path, encoding):
    pipeline = create_random_pipeline("WordPiece", BERT_TOKENS, random.Random(0))
    pipeline["truncation"] = {"direction": "Left", "max_length": 6, "strategy": "LongestFirst"}
    pipeline["truncation"]["stride"] = 0
    (tmp_path / "tokenizer.json").write_text(json.dumps(pipeline))
    reference = transformers.PreTrainedTokenizerFast.from_pretrained(tmp_path)
    expected = reference(TEXTS[-1], add_special_tokens=False, truncation=True, max_length=3)
    (tmp_path / "tokenizer.json").write_text(json.dumps(pipeline), encoding)
    tokenizer = Tokenizer.open(tmp_path)
    assert tokenizer.truncate(tokenizer.encode([TEXTS[-1]])[0], 3) == expected.input_ids


def test_every_constructor_argument_of_transformers_is_classified():
    base_classes = [transformers.PreTrainedTokenizerBase, transformers.PreTrainedTokenizerFast]
    keys = set(transformers.PreTrainedTokenizerBase.SPECIAL_TOKENS_ATTRIBUTES)
    for tokenizer_class in [*base_classes, *map(transformers.__getattr__, TOKENIZER_CLASSES)]:
        constructor = tokenizer_class.__init__
        keys |= inspect.signature(constructor).parameters.keys() - {"self", "args", "kwargs"}
        source = inspect.getsource(constructor)
        keys.update(re.findall(r'kwargs\.(?:pop|get)\(\s*"(\w+)"', source))
    public_keys = {key for key in keys if not key.startswith("_")}
    assert public_keys - SETTING_VALUES.keys() - TOKEN_KEYS == UNVARIED_KEYS


@pytest.mark.parametrize("model_type", ["WordPiece", "BPE", "Unigram", "WordLevel"])
def test_random_pipeline_sets_every_key_of_tokenizer_json(model_type):
    pipeline = create_random_pipeline(model_type, BERT_TOKENS, random.Random(0))
    expected = json.loads(tokenizers.Tokenizer.from_str(json.dumps(pipeline)).to_str())
    assert pipeline.keys() == expected.keys()
    assert pipeline["model"].keys() == expected["model"].keys()
    assert pipeline["added_tokens"][0].keys() == expected["added_tokens"][0].keys()


def test_bpe_dropout_is_rejected_by_name(tmp_path):
    pipeline = create_random_pipeline("BPE", BERT_TOKENS, random.Random(0))
    pipeline["model"]["dropout"] = 0.1
    (tmp_path / "tokenizer.json").write_text(json.dumps(pipeline))
    with pytest.raises(UserError, match=r"model\.dropout"):
        Tokenizer.open(tmp_path)
