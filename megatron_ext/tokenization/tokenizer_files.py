"""Tokenizer files in a directory or on the hub, and the cache of what `transformers` resolves."""

import hashlib
import json
from collections.abc import Mapping
from contextlib import suppress
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import tokenizers

from megatron_ext.tokenization.auto_tokenizer import SETTING_KEYS, resolve_tokenizer
from megatron_ext.tokenization.hub import (
    describe_download,
    download_snapshot,
    find_unverified_files,
)
from megatron_ext.tokenization.special_tokens import ROLE_TOKENS, list_special_tokens
from megatron_ext.tokenization.wordpiece import read_wordpiece
from megatron_ext.utils.errors import UserError
from megatron_ext.utils.files import atomic_write
from megatron_ext.utils.log import get_logger
from megatron_ext.utils.storage import compute_digest, get_cache_directory

logger = get_logger(__name__)

PIPELINE_FILE = "tokenizer.json"
SETTINGS_FILE = "tokenizer_config.json"
# The saved tokenizer_class. A model-specific class would rebuild the pipeline from its defaults.
SAVED_CLASS = "PreTrainedTokenizerFast"
VOCABULARY_PATTERNS = [PIPELINE_FILE, "vocab.txt", "vocab.json", "*.model"]

# A cache entry is a directory with PIPELINE_FILE and SETTINGS_FILE. SETTINGS_FILE has the keys
# SETTING_KEYS, ROLE_TOKENS, "additional_special_tokens" and "is_fast".
_CACHE_VERSION = 2  # Increment when the output of `resolve_tokenizer` changes.
_MODEL_CONFIG_FILE = "config.json"
_LEGACY_SETTINGS_FILES = ["special_tokens_map.json", "added_tokens.json"]
_PATTERNS = ["tokenizer*.json", "vocab.txt", *_LEGACY_SETTINGS_FILES]
_FALLBACK_PATTERNS = ["vocab.json", "merges.txt", "*.model"]  # used only without tokenizer.json
# The keys of config.json that affect `AutoTokenizer`.
_MODEL_CONFIG_KEYS = ("model_type", "tokenizer_class", "model_name", "transformers_version")
_SAVED_KEYS = {
    "tokenizer_class",
    "model_max_length",
    "additional_special_tokens",
    *SETTING_KEYS,
    *ROLE_TOKENS,
}


def read_tokenizer(
    source: str | Path, is_stored: bool = False
) -> tuple[tokenizers.Tokenizer, dict[str, Any]]:
    """Return the pipeline and the settings of a directory or hub name, as `transformers` would.

    Args:
        source: A directory, or a hub name. A `Path` is never a hub name.
        is_stored: Whether `source` belongs to a checkpoint or to indexed data. If so, a special
            token that the settings omit stays a control token, as when the files were written.
    """
    patterns = _PATTERNS
    directory = _fetch_files(source, [*patterns, _MODEL_CONFIG_FILE])
    has_pipeline = (directory / PIPELINE_FILE).exists()
    if not has_pipeline:
        patterns = patterns + _FALLBACK_PATTERNS
        _fetch_files(source, patterns)
    if not any(any(directory.glob(pattern)) for pattern in VOCABULARY_PATTERNS):
        raise FileNotFoundError(f"{directory} contains no vocabulary file")
    if find_unverified_files(str(source), directory, [SETTINGS_FILE]):
        problem = (
            f"The hub cache has no record of {SETTINGS_FILE} for {source}, so its casing and "
            f"special tokens are unknown. {describe_download(str(source))}"
        )
        if has_pipeline:  # `transformers` always saves both files
            raise UserError(problem)
        logger.warning(problem)

    settings = _read_json_object(directory / SETTINGS_FILE)
    has_legacy_settings = any((directory / name).exists() for name in _LEGACY_SETTINGS_FILES)
    if has_pipeline and not has_legacy_settings and _has_saved_layout(settings):
        backend, default_settings = _read_pipeline(directory / PIPELINE_FILE)
        named_tokens = [settings[role] for role in ROLE_TOKENS if role in settings]
        named_tokens += settings.get("additional_special_tokens", [])
        special_tokens = list_special_tokens(backend)
        if all(isinstance(token, str) and token in special_tokens for token in named_tokens):
            if not is_stored:  # `transformers` matches every special token of the pipeline
                settings["additional_special_tokens"] = special_tokens
            return backend, default_settings | settings

    model_config = _read_json_object(directory / _MODEL_CONFIG_FILE)
    model_config = {key: model_config.get(key) for key in _MODEL_CONFIG_KEYS}
    model_type = model_config["model_type"]
    if model_type == "modernbert" and not has_pipeline:
        model_type = None  # ModernBERT's tokenizer class reads only tokenizer.json.
    has_class = bool(
        settings.get("tokenizer_class") or model_config["tokenizer_class"] or model_type
    )
    if not (has_class or settings or has_legacy_settings):
        if has_pipeline:
            backend, settings = _read_pipeline(directory / PIPELINE_FILE)
            return backend, settings | {"additional_special_tokens": list_special_tokens(backend)}
        if (directory / "vocab.txt").exists():
            return read_wordpiece(directory / "vocab.txt", None), {}

    paths = sorted(path for pattern in patterns for path in directory.glob(pattern))
    cache_key = _compute_cache_key(paths, model_config)
    cache_entry = get_cache_directory(None) / "tokenizers" / cache_key
    # A missing or corrupt entry is rebuilt. `tokenizers` raises plain `Exception`.
    with suppress(Exception):
        backend = tokenizers.Tokenizer.from_file(str(cache_entry / PIPELINE_FILE))
        return backend, json.loads((cache_entry / SETTINGS_FILE).read_bytes())
    declared_settings = _read_json_object(directory / "special_tokens_map.json") | settings
    pipeline, settings = resolve_tokenizer(str(source), directory, declared_settings, has_class)
    with suppress(OSError):  # With a read-only cache, each run resolves the tokenizer again.
        write_files(cache_entry, {SETTINGS_FILE: json.dumps(settings), PIPELINE_FILE: pipeline})
    return tokenizers.Tokenizer.from_str(pipeline), settings


def write_files(directory: Path, files: Mapping[str, str]) -> None:
    """Write each text of `files` to its file name in `directory`, atomically and in order."""
    directory.mkdir(parents=True, exist_ok=True)
    for name, text in files.items():
        with atomic_write(directory / name) as file:
            file.write(text.encode())


def _read_pipeline(path: Path) -> tuple[tokenizers.Tokenizer, dict[str, Any]]:
    """Return the pipeline in `path`, and the default settings that `transformers` takes from it."""
    try:
        backend = tokenizers.Tokenizer.from_str(path.read_text("utf-8-sig"))
    except Exception as error:  # `tokenizers` raises plain `Exception`.
        raise ValueError(f"{path.name} is invalid ({error})") from None
    sections = {"truncation_side": backend.truncation, "padding_side": backend.padding}
    return backend, {key: section["direction"] for key, section in sections.items() if section}


def _has_saved_layout(settings: Mapping[str, Any]) -> bool:
    """Return whether `settings` have the keys of `Tokenizer.save`, which need no resolution."""
    required_keys = {"model_input_names", "clean_up_tokenization_spaces"}
    is_saved_class = settings.get("tokenizer_class") == SAVED_CLASS
    return is_saved_class and required_keys <= settings.keys() <= _SAVED_KEYS


def _compute_cache_key(paths: list[Path], model_config: Mapping[str, Any]) -> str:
    # transformers' __init__.py holds its version; importing `importlib.metadata` takes 30 ms.
    package = find_spec("transformers")
    assert package and package.origin
    paths = [*paths, Path(package.origin)]
    hashes = {path.name: hashlib.sha256(path.read_bytes()).hexdigest() for path in paths}
    return compute_digest(_CACHE_VERSION, tokenizers.__version__, hashes, model_config)


def _read_json_object(path: Path) -> dict[str, Any]:
    """Return a file's JSON object, which is empty if the file is absent."""
    if not path.exists():
        return {}
    try:
        return dict(json.loads(path.read_bytes()))
    except (ValueError, TypeError) as error:
        raise ValueError(f"{path.name} is not a JSON object ({error})") from None


def _fetch_files(source: str | Path, patterns: list[str]) -> Path:
    path = Path(source)
    if path.is_dir():
        return path
    if path.exists() or isinstance(source, Path) or source.startswith((".", "/", "~")):
        raise FileNotFoundError("there is no such directory")
    return download_snapshot(source, patterns)
