"""Seeded random tokenizer directories that vary every key which can change token ids."""

import json
import string

import tokenizers
from tokenizers import pre_tokenizers

CHARACTERS = string.ascii_letters + string.digits + "éÉοδσςΟΔΣ東京のﬁ<>/[]_.,'"
SUBWORDS = ["th", "the", "ca", "caf", "ok", "oka", "pi", "en", "end", "12"]
MERGES = [["t", "h"], ["th", "e"], ["c", "a"], ["o", "k"], ["ok", "a"], ["e", "n"], ["1", "2"]]
BERT_TOKENS = {
    "pad_token": "[PAD]",
    "unk_token": "[UNK]",
    "cls_token": "[CLS]",
    "sep_token": "[SEP]",
    "mask_token": "[MASK]",
}
ROBERTA_TOKENS = {
    "cls_token": "<s>",
    "pad_token": "<pad>",
    "sep_token": "</s>",
    "unk_token": "<unk>",
    "mask_token": "<mask>",
}
T5_TOKENS = {"pad_token": "<pad>", "eos_token": "</s>", "unk_token": "<unk>"}
# The model type of tokenizer.json, and the special tokens. A generic class takes any model type.
TOKENIZER_CLASSES = {
    "BertTokenizer": ("WordPiece", BERT_TOKENS),
    "RobertaTokenizer": ("BPE", ROBERTA_TOKENS),
    "BlenderbotTokenizer": ("BPE", ROBERTA_TOKENS),
    "XLMRobertaTokenizer": ("Unigram", ROBERTA_TOKENS),
    "T5Tokenizer": ("Unigram", T5_TOKENS),
    "PreTrainedTokenizerFast": (None, BERT_TOKENS),
}
ROLES = ["bos_token", "eos_token", *BERT_TOKENS]
BOOLEANS = [False, True]
# The values of tokenizer_config.json's keys, other than those that hold tokens.
SETTING_VALUES = {
    "add_bos_token": BOOLEANS,
    "add_eos_token": BOOLEANS,
    "add_prefix_space": BOOLEANS,
    "clean_up_tokenization_spaces": BOOLEANS,
    "do_lower_case": BOOLEANS,
    "extra_ids": [0, 2, 100],
    "fix_mistral_regex": BOOLEANS,
    "legacy": BOOLEANS,
    "max_len": [8, 512],
    "model_input_names": [["input_ids"], ["input_ids", "token_type_ids", "attention_mask"]],
    "model_max_length": [8, 512],
    "padding_side": ["left", "right"],
    "split_special_tokens": BOOLEANS,
    "strip_accents": [None, False, True],
    "tokenize_chinese_chars": BOOLEANS,
    "trim_offsets": BOOLEANS,
    "truncation_side": ["left", "right"],
}
# The keys that `write_random_tokenizer` sets in addition to `SETTING_VALUES`.
TOKEN_KEYS = {
    *ROLES,
    "added_tokens_decoder",
    "additional_special_tokens",
    "extra_special_tokens",
    "fast_tokenizer_files",
    "tokenizer_class",
}


def write_random_tokenizer(directory, class_name, rng):
    """Write a tokenizer of `class_name`, and return the contents of its JSON files by name."""
    model_type, role_tokens = TOKENIZER_CLASSES[class_name]
    model_type = model_type or rng.choice(["WordPiece", "BPE", "Unigram", "WordLevel"])
    pipeline = create_random_pipeline(model_type, role_tokens, rng)
    settings = {"tokenizer_class": class_name}
    if class_name == "PreTrainedTokenizerFast":
        # The keys that transformers saves, or those of `Tokenizer.save`.
        added_tokens = pipeline["added_tokens"]
        special_tokens = [token["content"] for token in added_tokens if token["special"]]
        settings |= role_tokens | rng.choice(
            [{"backend": "tokenizers"}, {"additional_special_tokens": special_tokens}, {}]
        )
    # Sparse settings matter too: they have the layout that is loaded without transformers.
    density = rng.choice([0, 0.2, 0.5])
    for key, values in SETTING_VALUES.items():
        if rng.random() < density:
            settings[key] = rng.choice(values)
    if rng.random() < 0.5:
        for key in ("model_input_names", "clean_up_tokenization_spaces"):
            settings[key] = rng.choice(SETTING_VALUES[key])

    files = {"tokenizer_config.json": settings}
    for role in ROLES:
        if rng.random() < density / 2:
            token = create_added_token(rng.choice([role_tokens.get(role, "§"), f"[{role}]"]), rng)
            if rng.random() < 0.5:
                settings[role] = rng.choice([token["content"], token | {"__type": "AddedToken"}])
            else:
                value = rng.choice([token["content"], token])
                files.setdefault("special_tokens_map.json", {})[role] = value
    if rng.random() < density:
        name = rng.choice(["tokenizer_config.json", "special_tokens_map.json"])
        key, value = rng.choice(
            [
                ("additional_special_tokens", ["<e1>", "</e1>"]),
                ("extra_special_tokens", ["<e1>", "</e1>"]),
                ("extra_special_tokens", {"entity_token": "<e1>"}),
                ("entity_token", "<e1>"),
            ]
        )
        files.setdefault(name, {})[key] = value
    next_id = max(len(pipeline["model"]["vocab"]), pipeline["added_tokens"][-1]["id"] + 1)
    if rng.random() < density:
        settings["added_tokens_decoder"] = {
            token["id"]: {key: value for key, value in token.items() if key != "id"}
            | ({} if token["content"] in role_tokens.values() else {"special": rng.random() < 0.5})
            for token in pipeline["added_tokens"]
        } | {next_id: create_added_token("Zebra", rng) | {"special": rng.choice(BOOLEANS)}}
    elif rng.random() < density:
        files["added_tokens.json"] = {"Zebra": next_id}

    if class_name == "BertTokenizer" and rng.random() < 0.3:
        (directory / "vocab.txt").write_text("\n".join(pipeline["model"]["vocab"]) + "\n")
    elif class_name == "RobertaTokenizer" and rng.random() < 0.3:
        files["vocab.json"] = pipeline["model"]["vocab"]
        merges = "".join(f"{first} {second}\n" for first, second in MERGES)
        (directory / "merges.txt").write_text(f"#version: 0.2\n{merges}")
    else:
        files["tokenizer.json"] = pipeline
        if rng.random() < density / 2:
            settings["fast_tokenizer_files"] = ["tokenizer.4.0.0.json"]
            versioned = create_random_pipeline(model_type, role_tokens, rng)
            files["tokenizer.4.0.0.json"] = versioned
    for name, content in files.items():
        (directory / name).write_text(json.dumps(content))
    return files


def create_added_token(content, rng):
    options = ("single_word", "lstrip", "rstrip", "normalized")
    return {"content": content} | {option: rng.random() < 0.3 for option in options}


def create_random_pipeline(model_type, role_tokens, rng):
    """Return the contents of a tokenizer.json, with a random value for each of its keys."""
    special_tokens = list(role_tokens.values())
    model = create_random_model(model_type, special_tokens, role_tokens["unk_token"], rng)
    added_tokens = [
        {"id": token_id, **create_added_token(token, rng), "special": True}
        for token_id, token in enumerate(special_tokens)
    ]
    for token_id, token in enumerate(["Okapi", "<e2>"][: rng.randrange(3)], len(model["vocab"])):
        is_special = rng.choice(BOOLEANS)
        added_tokens.append(
            {"id": token_id, **create_added_token(token, rng), "special": is_special}
        )
    truncation = {
        "direction": rng.choice(["Left", "Right"]),
        "max_length": 6,
        "strategy": rng.choice(["LongestFirst", "OnlyFirst"]),
        "stride": 0,
    }
    padding = {
        "strategy": {"Fixed": 40},
        "direction": rng.choice(["Left", "Right"]),
        "pad_to_multiple_of": None,
        "pad_id": special_tokens.index(role_tokens["pad_token"]),
        "pad_type_id": 0,
        "pad_token": role_tokens["pad_token"],
    }
    return {
        "version": "1.0",
        "truncation": rng.choice([None, truncation]),
        "padding": rng.choice([None, padding]),
        "added_tokens": added_tokens,
        "normalizer": serialize_component(create_random_normalizer(rng)),
        "pre_tokenizer": serialize_component(create_random_pre_tokenizer(model_type, rng)),
        "post_processor": serialize_component(create_random_post_processor(role_tokens, rng)),
        "decoder": None,  # It does not affect encoding.
        "model": model,
    }


def serialize_component(component):
    return component and json.loads(component.__getstate__())


def create_random_model(model_type, special_tokens, unk_token, rng):
    tokens = [*special_tokens, *CHARACTERS, *SUBWORDS]
    model = {"type": model_type}
    if model_type == "Unigram":
        tokens += ["▁", *(f"▁{subword}" for subword in SUBWORDS)]
        return model | {
            "vocab": [[token, -rng.randint(1, 99) / 8] for token in tokens],
            "unk_id": special_tokens.index(unk_token),
            "byte_fallback": rng.choice(BOOLEANS),
        }
    if model_type == "WordPiece":
        tokens += [f"{prefix}{token}" for prefix in ("##", "@@") for token in CHARACTERS]
        model["continuing_subword_prefix"] = rng.choice(["##", "##", "@@"])
        model["max_input_chars_per_word"] = rng.choice([4, 100])
    elif model_type == "BPE":
        tokens += sorted(pre_tokenizers.ByteLevel.alphabet())
        tokens += [f"{token}</w>" for token in CHARACTERS]
        model |= {option: rng.choice(BOOLEANS) for option in ("fuse_unk", "ignore_merges")}
        model["byte_fallback"] = rng.choice(BOOLEANS)
        model["end_of_word_suffix"] = rng.choice([None, None, "</w>"])
        model["continuing_subword_prefix"] = rng.choice([None, ""])
        model["dropout"] = None  # Any other value makes the ids random.
        model["merges"] = MERGES
    vocabulary = {token: token_id for token_id, token in enumerate(dict.fromkeys(tokens))}
    return model | {"vocab": vocabulary, "unk_token": unk_token}


def create_random_normalizer(rng):
    normalizers = tokenizers.normalizers
    choices = [
        normalizers.BertNormalizer(*(rng.choice(BOOLEANS) for _ in range(4))),
        normalizers.NFC(),
        normalizers.NFKD(),
        normalizers.Lowercase(),
        normalizers.StripAccents(),
        normalizers.Replace("  ", " "),
        normalizers.Strip(),
        normalizers.Nmt(),
    ]
    return rng.choice([None, rng.choice(choices), normalizers.Sequence(rng.sample(choices, 3))])


def create_random_pre_tokenizer(model_type, rng):
    if model_type == "BPE" and rng.random() < 0.7:
        last = pre_tokenizers.ByteLevel(add_prefix_space=rng.choice(BOOLEANS))
    elif model_type == "Unigram":
        scheme = rng.choice(["always", "first", "never"])
        last = pre_tokenizers.Metaspace(prepend_scheme=scheme, split=rng.choice(BOOLEANS))
    else:
        last = rng.choice([pre_tokenizers.BertPreTokenizer(), pre_tokenizers.Whitespace()])
    first = rng.choice([pre_tokenizers.Digits(True), pre_tokenizers.Punctuation()])
    return rng.choice([last, pre_tokenizers.Sequence([first, last])])


def create_random_post_processor(role_tokens, rng):
    processors = tokenizers.processors
    ids = {token: token_id for token_id, token in enumerate(role_tokens.values())}
    start = role_tokens.get("cls_token", role_tokens["pad_token"])
    end = role_tokens.get("sep_token") or role_tokens["eos_token"]
    single, pair = rng.choice(
        [
            (f"{start} $A {end}", f"{start} $A {end} $B:1 {end}:1"),
            (f"$A {end}", f"$A {end} $B {end}"),
            (f"$A {end} {start}:2", f"$B:1 {end}:1 $A {end} {start}:2"),
        ]
    )
    template = processors.TemplateProcessing(single, pair, list(ids.items()))
    return rng.choice(
        [
            None,
            template,
            processors.Sequence([processors.ByteLevel(), template]),
            processors.BertProcessing((end, ids[end]), (start, ids[start])),
            processors.RobertaProcessing((end, ids[end]), (start, ids[start])),
        ]
    )
