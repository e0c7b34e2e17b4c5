"""Resolution of a tokenizer directory by `transformers`, which is imported only on demand."""

import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import tokenizers
from tokenizers import AddedToken, Regex, decoders, models, normalizers, pre_tokenizers, processors

from megatron_ext.tokenization.special_tokens import ROLE_TOKENS, list_special_tokens
from megatron_ext.tokenization.wordpiece import has_capitals
from megatron_ext.utils.errors import UserError

# The settings that a `tokenizers` pipeline does not hold, other than the special tokens.
SETTING_KEYS = (
    "model_input_names",
    "clean_up_tokenization_spaces",
    "truncation_side",
    "padding_side",
    "split_special_tokens",
)


def resolve_tokenizer(
    source: str, directory: Path, declared_settings: Mapping[str, Any], has_class: bool
) -> tuple[str, dict[str, Any]]:
    """Return the tokenizer that `transformers` builds, as tokenizer.json's text and its settings.

    Args:
        source: The name to show in errors.
        directory: The directory that contains the tokenizer's files.
        declared_settings: The contents of tokenizer_config.json and special_tokens_map.json.
        has_class: Whether the files name a tokenizer class or a model type for `AutoTokenizer`.
    """
    import transformers

    if has_class:
        tokenizer = transformers.AutoTokenizer.from_pretrained(directory, trust_remote_code=False)
    elif (directory / "tokenizer.json").exists():
        tokenizer = transformers.PreTrainedTokenizerFast.from_pretrained(directory)
    elif (directory / "vocab.txt").exists():
        lowercase = declared_settings.get("do_lower_case")
        if lowercase is None:
            lowercase = not has_capitals((directory / "vocab.txt").read_text("utf-8").split("\n"))
        tokenizer = transformers.BertTokenizer.from_pretrained(directory, do_lower_case=lowercase)
    else:
        raise UserError(f"{source} specifies no tokenizer_class. Set it in tokenizer_config.json.")

    class_name = type(tokenizer).__name__
    if class_name == "BertJapaneseTokenizer":
        backend = _convert_japanese_tokenizer(source, tokenizer)
    elif tokenizer.is_fast:
        backend = _restore_special_flags(tokenizer.backend_tokenizer)
    else:
        raise UserError(
            f"{source} has the tokenizer_class {class_name}, which has only a Python "
            "implementation. Use a tokenizer that the tokenizers library can run."
        )

    settings = {key: getattr(tokenizer, key) for key in SETTING_KEYS}
    if not has_class and "model_input_names" not in declared_settings:
        del settings["model_input_names"]  # `Tokenizer` infers this key from the template.
    special_tokens = tokenizer.special_tokens_map.items()
    settings |= {role: str(token) for role, token in special_tokens if role in ROLE_TOKENS}
    is_unk_also_eos = settings.get("unk_token") == settings.get("eos_token")
    if is_unk_also_eos and "unk_token" not in declared_settings:
        # GPT-2's class default. No byte is unknown, and end-of-text must stay a control token.
        settings.pop("unk_token", None)
    settings["additional_special_tokens"] = list_special_tokens(backend)
    settings["is_fast"] = tokenizer.is_fast
    return backend.to_str(), settings


def _restore_special_flags(backend: tokenizers.Tokenizer) -> tokenizers.Tokenizer:
    """Return a pipeline whose serialized `special` flags describe how `backend` encodes.

    If two files disagree on a token's flag, `tokenizers` treats the token as special, but
    serializes the flag that was set last.
    """
    pipeline = json.loads(backend.to_str())
    copy = tokenizers.Tokenizer.from_str(backend.to_str())
    for candidate in (backend, copy):
        candidate.encode_special_tokens = True  # so that only a special token is split
    for token in pipeline["added_tokens"]:
        if not token["special"]:
            content = token["content"]
            token["special"] = backend.encode(content).ids != copy.encode(content).ids
    return tokenizers.Tokenizer.from_str(json.dumps(pipeline))


def _convert_japanese_tokenizer(source: str, tokenizer: Any) -> tokenizers.Tokenizer:
    """Build the pipeline of a `BertJapaneseTokenizer` that needs no morphological analyser."""
    supported_values = {
        "word_tokenizer_type": "basic",
        "subword_tokenizer_type": "wordpiece",
        "do_word_tokenize": True,
        "do_subword_tokenize": True,
        "never_split": None,
    }
    for key, expected in supported_values.items():
        if (getattr(tokenizer, key) or None) != expected:
            raise UserError(
                f"{source} is a BertJapaneseTokenizer with {key} {getattr(tokenizer, key)}, which "
                "is not supported. Use a model with the basic word tokenizer and WordPiece."
            )
    normalizer_steps: list[normalizers.Normalizer] = [
        normalizers.BertNormalizer(handle_chinese_chars=False, lowercase=False),
        normalizers.NFC(),
    ]
    if tokenizer.do_lower_case:
        # `str.lower` maps a word-final capital sigma to "ς", but `tokenizers` does not.
        normalizer_steps.append(normalizers.Replace(Regex(r"(?<=\p{Cased})Σ(?!\p{Cased})"), "ς"))
        normalizer_steps.append(
            normalizers.BertNormalizer(handle_chinese_chars=False, lowercase=True)
        )
    model = models.WordPiece(dict(tokenizer.vocab), unk_token=tokenizer.unk_token)
    backend = tokenizers.Tokenizer(model)
    backend.normalizer = normalizers.Sequence(normalizer_steps)
    backend.pre_tokenizer = pre_tokenizers.BertPreTokenizer()
    backend.decoder = decoders.WordPiece()
    for _, token in sorted(tokenizer.added_tokens_decoder.items()):
        is_special = token.special or token.content in tokenizer.all_special_tokens
        # The Python class matches added tokens before it normalises.
        options = {"single_word": token.single_word, "normalized": False, "special": is_special}
        backend.add_tokens([AddedToken(token.content, **options)])
    backend.post_processor = processors.BertProcessing(
        (tokenizer.sep_token, tokenizer.sep_token_id), (tokenizer.cls_token, tokenizer.cls_token_id)
    )
    return backend
