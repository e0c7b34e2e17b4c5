"""Inference of the casing of --vocab-file from an indexed dataset's tokenizer fingerprint."""

from dataclasses import replace
from pathlib import Path

from megatron_ext.base.data_config import DataConfig, TokenizerConfig
from megatron_ext.data.indexed.outputs import find_parts, read_manifest
from megatron_ext.tokenization.loading import load_tokenizer
from megatron_ext.tokenization.tokenizer import Tokenizer


def load_data_tokenizer(config: TokenizerConfig, data: DataConfig) -> Tokenizer | None:
    """Return the tokenizer that `config` specifies, or None if it specifies none.

    A vocabulary file does not record whether text is lower-cased. Without --tokenizer-type, the
    casing is inferred from the first indexed training dataset in `data`, provided that the dataset
    was tokenized with the same vocabulary.
    """
    tokenizer = load_tokenizer(config)
    if tokenizer is None or not config.infers_casing:
        return tokenizer
    fingerprint = _find_tokenizer_fingerprint(data.data_path or data.train_data_path)
    if fingerprint in (None, tokenizer.fingerprint):
        return tokenizer
    for tokenizer_type in ("BertWordPieceLowerCase", "BertWordPieceCase"):
        candidate = load_tokenizer(replace(config, tokenizer_type=tokenizer_type))
        if candidate and candidate.fingerprint == fingerprint:
            return candidate
    return tokenizer


def _find_tokenizer_fingerprint(data_paths: tuple[str, ...]) -> str | None:
    for path in map(Path, data_paths):
        prefix = path.with_suffix("") if path.suffix in (".bin", ".idx") else path
        if not prefix.is_file() and (parts := find_parts(prefix)):
            manifest = read_manifest(parts[0])
            return manifest.tokenizer_fingerprint if manifest else None
    return None
