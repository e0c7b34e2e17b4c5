"""The tokenizer class of all model families, a wrapper of the `tokenizers` library."""

import json
from collections.abc import Mapping, Sequence, Set
from functools import cached_property
from pathlib import Path
from typing import Any, NamedTuple, cast

import tokenizers

from megatron_ext.tokenization.special_tokens import (
    find_markers,
    find_model_unknown_id,
    find_roles,
    list_special_tokens,
)
from megatron_ext.tokenization.tokenizer_files import (
    PIPELINE_FILE,
    SAVED_CLASS,
    SETTINGS_FILE,
    read_tokenizer,
    write_files,
)
from megatron_ext.utils.errors import UserError
from megatron_ext.utils.storage import compute_digest

_CHARACTERS_PER_TOKEN = 10  # about twice the typical value; it affects only speed
# Settings of `transformers` that are saved only if they differ from these defaults.
_OPTIONAL_SETTINGS = {
    "truncation_side": "right",
    "padding_side": "right",
    "split_special_tokens": False,
}
# Stored fingerprints include the encoding of this text, so it must not change.
_PROBE = "The Café's naïve ﬁ Ｂ test,\tof 1,234.5  İß Ωд 中文かな 한글 हिन्दी " + "น้ำ" * 20


class AlignedTokens(NamedTuple):
    """The tokens of one text. Each list has one entry per token."""

    ids: list[int]
    offsets: list[tuple[int, int]]  # the start and end character index
    word_indices: list[int]


class Tokenizer:
    """A `tokenizers` pipeline with the settings of tokenizer_config.json.

    Attributes:
        roles: The token of each role that the vocabulary has, such as `{"cls_token": "[CLS]"}`.
        markers: The special tokens that are matched in users' text, such as entity markers.
        special_ids: The ids of all special tokens.
        control_ids: `special_ids` without the markers and the unknown token.
    """

    def __init__(
        self,
        backend: tokenizers.Tokenizer,
        settings: Mapping[str, Any] | None = None,
        parses_special_tokens: bool = False,
    ) -> None:
        """Wrap a pipeline, and disable its padding and truncation.

        Args:
            backend: The `tokenizers` pipeline.
            settings: Values under the keys of tokenizer_config.json, such as `cls_token`.
            parses_special_tokens: Whether a control token such as "[MASK]" in input text is
                encoded as its token id, rather than as ordinary text.
        """
        self.backend = backend
        self.parses_special_tokens = parses_special_tokens
        settings = dict(settings or {})
        self._declared_settings = settings
        backend.no_padding()
        backend.no_truncation()
        backend.encode_special_tokens = True  # Encodes "[MASK]" in a text as ordinary text.
        self.roles = find_roles(backend, settings)
        self.markers = find_markers(backend, settings)
        # Whether decoding removes the spaces before punctuation.
        self.cleans_up_spaces = bool(settings.get("clean_up_tokenization_spaces"))
        self.truncates_left = settings.get("truncation_side") == "left"
        # False if converted from a Python tokenizer class. Not saved: saved tokenizers are fast.
        self.is_fast: bool = settings.get("is_fast", True)
        ids = {role: backend.token_to_id(token) for role, token in self.roles.items()}
        self.cls_id: int | None = ids.get("cls_token")
        self.sep_id: int | None = ids.get("sep_token")
        self.mask_id: int | None = ids.get("mask_token")
        self.pad_id: int | None = ids.get("pad_token")
        role_unk_id = ids.get("unk_token")
        model_unk_id = find_model_unknown_id(backend)
        self.unk_id: int | None = role_unk_id if model_unk_id is None else model_unk_id
        self.eos_id: int | None = ids.get("eos_token")
        special_ids = [*ids.values(), *map(backend.token_to_id, list_special_tokens(backend))]
        self.special_ids = frozenset(token_id for token_id in special_ids if token_id is not None)
        self.control_ids = self.special_ids - {self.unk_id, *map(backend.token_to_id, self.markers)}

    def __reduce__(self) -> tuple[Any, ...]:
        return Tokenizer, (self.backend, self._declared_settings, self.parses_special_tokens)

    @cached_property
    def has_token_types(self) -> bool:
        """Whether the model receives the template's token types, rather than zeros."""
        if "model_input_names" in self._declared_settings:
            return "token_type_ids" in self._declared_settings["model_input_names"]
        return any(self.backend.encode("a", "b").type_ids)

    @property
    def settings(self) -> dict[str, Any]:
        """A new dict of the settings that `backend` lacks, under tokenizer_config.json's keys."""
        types = ["token_type_ids"] if self.has_token_types else []
        settings: dict[str, Any] = {
            "model_input_names": ["input_ids", *types, "attention_mask"],
            **self.roles,
            "clean_up_tokenization_spaces": self.cleans_up_spaces,
        }
        for key, default in _OPTIONAL_SETTINGS.items():
            if self._declared_settings.get(key, default) != default:
                settings[key] = self._declared_settings[key]
        declared_tokens = self._declared_settings.get("additional_special_tokens", [])
        if tokens := [token for token in declared_tokens if token not in self.roles.values()]:
            settings["additional_special_tokens"] = tokens
        return settings

    @cached_property
    def vocabulary(self) -> list[str]:
        """The token of each id, or "" for an unassigned id."""
        tokens = {token_id: token for token, token_id in self.backend.get_vocab().items()}
        return [tokens.get(token_id, "") for token_id in range(max(tokens) + 1)]

    @property
    def vocab_size(self) -> int:
        return len(self.vocabulary)

    @cached_property
    def fingerprint(self) -> str:
        """A hash of the vocabulary and encoding, independent of file format and library version."""
        return self._compute_fingerprint(self.control_ids)

    @property
    def encoding_fingerprint(self) -> str:
        """`fingerprint`, extended by the settings that change a text's ids but not an id's meaning.

        This hash identifies results that are cached or resumed, such as indexed record files.
        """
        options = (self.markers, self.parses_special_tokens, self.truncates_left)
        return compute_digest(self.fingerprint, options) if any(options) else self.fingerprint

    def accepts_fingerprint(self, fingerprint: str) -> bool:
        """Return whether ids from a tokenizer with `fingerprint` are valid for this tokenizer.

        Markers that were appended after `fingerprint` was computed do not change existing ids.
        """
        if fingerprint == self.fingerprint:
            return True
        return fingerprint == self._compute_fingerprint(self.special_ids - {self.unk_id})

    def with_special_token_parsing(self, is_enabled: bool) -> Tokenizer:
        """Return a tokenizer that reads control tokens in a text as tokens if `is_enabled`."""
        if is_enabled == self.parses_special_tokens:
            return self
        return Tokenizer(self.backend, self._declared_settings, is_enabled)

    def with_mask_parsing(self) -> Tokenizer:
        """Return a tokenizer that reads the mask token in a text as that token."""
        tokenizer = Tokenizer(self.backend, self._declared_settings, self.parses_special_tokens)
        tokenizer.markers = [*self.markers, self.roles["mask_token"]]
        tokenizer.control_ids = self.control_ids - {self.mask_id}
        return tokenizer

    @cached_property
    def space_prefixed(self) -> Tokenizer:
        """A tokenizer that encodes a first word like any other. Only byte-level BPE differs."""
        pre_tokenizer = self.backend.pre_tokenizer
        is_byte_level = isinstance(pre_tokenizer, tokenizers.pre_tokenizers.ByteLevel)
        if not is_byte_level or pre_tokenizer.add_prefix_space:
            return self
        backend = tokenizers.Tokenizer.from_str(self.backend.to_str())
        backend.pre_tokenizer.add_prefix_space = True
        if hasattr(backend.post_processor, "add_prefix_space"):
            backend.post_processor.add_prefix_space = True  # or the first offset is wrong
        return Tokenizer(backend, self._declared_settings, self.parses_special_tokens)

    def without_control_tokens_from(self, vocab_size: int) -> Tokenizer:
        """Return a tokenizer without the appended control tokens whose id is `vocab_size` or more.

        A `transformers` class appends its default special tokens to a vocabulary that lacks them,
        even if the model has no embedding rows for them. Template tokens are never removed.
        """
        excess_ids = set(range(vocab_size, self.vocab_size))
        removable_ids = self.control_ids - set(self.backend.encode("", "").ids)
        if not excess_ids or not excess_ids <= removable_ids:
            return self
        pipeline = json.loads(self.backend.to_str())
        pipeline["added_tokens"] = [
            token for token in pipeline["added_tokens"] if token["id"] < vocab_size
        ]
        # bart-large-cnn has no row for "<mask>", which is also in its subword model's vocabulary.
        if isinstance(vocabulary := pipeline["model"]["vocab"], dict):
            pipeline["model"]["vocab"] = {
                token: token_id for token, token_id in vocabulary.items() if token_id < vocab_size
            }
        backend = tokenizers.Tokenizer.from_str(json.dumps(pipeline))
        settings = self.settings
        tokens = settings.get("additional_special_tokens", [])
        settings["additional_special_tokens"] = [
            token for token in tokens if backend.token_to_id(token) is not None
        ]
        return Tokenizer(backend, settings, self.parses_special_tokens)

    def with_special_tokens(
        self, tokens: Sequence[str], roles: Mapping[str, str] | None = None
    ) -> Tokenizer:
        """Return a tokenizer with the specified special tokens, appending any that are missing.

        Args:
            tokens: The required special tokens.
            roles: A token for each required role, used only if this tokenizer lacks the role.
        """
        roles = {**(roles or {}), **self.roles}
        required = [*tokens, *(token for role, token in roles.items() if role not in self.roles)]
        if roles == self.roles and set(list_special_tokens(self.backend)).issuperset(required):
            return self
        backend = tokenizers.Tokenizer.from_str(self.backend.to_str())
        backend.add_special_tokens(required)
        return Tokenizer(backend, self._declared_settings | roles, self.parses_special_tokens)

    def with_added_tokens(self, tokens: Sequence[str]) -> Tokenizer:
        """Return a tokenizer with `tokens` appended, as `add_tokens` of `transformers` does.

        Control tokens, and tokens that already encode to one id, are skipped. A bracketed
        vocabulary entry that the pre-tokenizer splits, such as BERT's `[unused1]`, keeps its id and
        becomes a marker. If all tokens are skipped, the result is `self`.
        """
        split_tokens = {
            token: self.backend.token_to_id(token)
            for token, ids in zip(tokens, self.encode(tokens), strict=True)
            if len(ids) > 1 or self.unk_id in ids
        }
        new_tokens = [token for token, token_id in split_tokens.items() if token_id is None]
        markers = [
            token
            for token, token_id in split_tokens.items()
            if token_id is not None and token_id not in self.special_ids and _is_bracketed(token)
        ]
        if not (new_tokens or markers):
            return self
        backend = tokenizers.Tokenizer.from_str(self.backend.to_str())
        backend.add_tokens(new_tokens)
        backend.add_special_tokens(markers)
        settings = dict(self._declared_settings)
        key = "additional_special_tokens"
        settings[key] = [*settings.get(key, []), *markers]
        return Tokenizer(backend, settings, self.parses_special_tokens)

    def split_probe_text(self) -> list[str]:
        """Return the words of `_PROBE` after normalization and pre-tokenization."""
        normalizer = self.backend.normalizer
        pre_tokenizer = self.backend.pre_tokenizer
        text = normalizer.normalize_str(_PROBE) if normalizer else _PROBE
        if pre_tokenizer is None:
            return [text]
        return [word for word, _ in pre_tokenizer.pre_tokenize_str(text)]

    def encode(self, texts: Sequence[str]) -> list[list[int]]:
        """Return the ids of each text, without the template's special tokens.

        A control token in a text is encoded as ordinary text, unless `parses_special_tokens`.
        """
        encodings = self._text_backend.encode_batch_fast(texts, add_special_tokens=False)
        rows = (encoding.ids for encoding in encodings)
        if self.parses_special_tokens:
            return list(rows)
        return [
            ids if self.control_ids.isdisjoint(ids) else self._split_control_tokens(ids)
            for ids in rows
        ]

    def encode_aligned(
        self, texts: Sequence[str] | Sequence[Sequence[str]], is_split_into_words: bool = False
    ) -> list[AlignedTokens]:
        """Like `encode`, but also return each token's character offsets and word index.

        Args:
            texts: Strings, or lists of words if `is_split_into_words`.
            is_split_into_words: Whether each text is a list of words, to which offsets then refer.
        """
        encodings = self._text_backend.encode_batch(
            texts, is_pretokenized=is_split_into_words, add_special_tokens=False
        )
        rows = []
        for encoding in encodings:
            row = AlignedTokens(encoding.ids, encoding.offsets, cast(list[int], encoding.word_ids))
            if not (self.parses_special_tokens or self.control_ids.isdisjoint(row.ids)):
                tokens: list[Any] = [
                    (split_id, offset, word_index)
                    for token_id, offset, word_index in zip(*row, strict=True)
                    for split_id in self._split_control_tokens([token_id])
                ]
                row = AlignedTokens(*([token[field] for token in tokens] for field in range(3)))
            rows.append(row)
        return rows

    def encode_prefixes(self, texts: Sequence[str], max_length: int) -> list[list[int]]:
        """Encode `texts` for truncation to `max_length`, without tokenizing all of a long text.

        A text of more than `max_length` tokens yields at least its first `max_length + 1` ids.
        """
        if self.truncates_left:
            return self.encode(texts)
        max_characters = max_length * _CHARACTERS_PER_TOKEN
        prefixes = [
            text if len(text) <= max_characters else text[:max_characters].rpartition(" ")[0]
            for text in texts
        ]
        rows = self.encode(prefixes)
        retry_indices = [
            index
            for index, text in enumerate(texts)
            if len(text) > max_characters and len(rows[index]) <= max_length
        ]
        complete_rows = self.encode([texts[index] for index in retry_indices])
        for index, row in zip(retry_indices, complete_rows, strict=True):
            rows[index] = row
        return rows

    def truncate(self, ids: list[int], max_length: int) -> list[int]:
        """Truncate `ids` to at most `max_length` entries, on the configured `truncation_side`."""
        return ids[max(len(ids) - max_length, 0) :] if self.truncates_left else ids[:max_length]

    def decode(self, ids: Sequence[int]) -> str:
        """Return the text of `ids`, including special tokens."""
        return self.backend.decode([int(token_id) for token_id in ids], skip_special_tokens=False)

    def token(self, id: int) -> str:
        """Return the vocabulary entry of `id`."""
        return self.vocabulary[id]

    def save(self, directory: Path) -> None:
        """Write files to `directory` that both `open` and `transformers.AutoTokenizer` read."""
        settings = {"tokenizer_class": SAVED_CLASS, **self.settings}
        if getattr(self.backend.pre_tokenizer, "add_prefix_space", False):
            settings["add_prefix_space"] = True  # or `transformers` overrides it with its default
        files = {SETTINGS_FILE: json.dumps(settings, indent=2)}
        if isinstance(self.backend.model, tokenizers.models.WordPiece):
            files["vocab.txt"] = "".join(f"{token}\n" for token in self.vocabulary)
        # Written last, so its presence implies that the directory is complete.
        files[PIPELINE_FILE] = self.backend.to_str()
        write_files(Path(directory), files)

    @classmethod
    def open(cls, source: str | Path, is_stored: bool = False) -> Tokenizer:
        """Load from a directory, or from a Hugging Face hub name with an optional `@REVISION`.

        `read_tokenizer` describes `is_stored`.
        """
        try:
            backend, settings = read_tokenizer(source, is_stored)
            _check_subword_model(source, backend)
            return cls(backend, settings)
        except UserError:
            raise
        except Exception as error:  # `tokenizers` raises plain `Exception`.
            reason = str(error).strip().partition("\n")[0].rstrip(".")
            raise UserError(
                f"Cannot open the tokenizer {source}: {reason}. "
                "Pass a hub name, or a directory that contains tokenizer.json or vocab.txt."
            ) from None

    @cached_property
    def _text_backend(self) -> tokenizers.Tokenizer:
        """The input-text pipeline: matches markers, or all special tokens if parsing is enabled.

        Parsing is controlled by `parses_special_tokens`.
        """
        if self.parses_special_tokens:
            return tokenizers.Tokenizer.from_str(self.backend.to_str())
        if not self.markers:
            return self.backend
        pipeline = json.loads(self.backend.to_str())
        markers = set(self.markers)
        for token in pipeline["added_tokens"]:
            token["special"] &= token["content"] not in markers
        backend = tokenizers.Tokenizer.from_str(json.dumps(pipeline))
        backend.encode_special_tokens = True
        return backend

    def _compute_fingerprint(self, appended_ids: Set[int | None]) -> str:
        """Hash the vocabulary without trailing `appended_ids`, and the encoding of `_PROBE`."""
        ids = self.backend.encode(_PROBE, add_special_tokens=False).ids
        base_vocab_size = self.vocab_size
        while base_vocab_size - 1 in appended_ids:  # such as an objective's tokens
            base_vocab_size -= 1
        return compute_digest(self.vocabulary[:base_vocab_size], self.split_probe_text(), ids)

    def _split_control_tokens(self, ids: list[int]) -> list[int]:
        """Encode control tokens per character. SentencePiece matches "</s>" as a normal piece."""
        split_ids = []
        for token_id in ids:
            if token_id in self.control_ids:
                for character in self.token(token_id):
                    split_ids += [token.id for token in self.backend.model.tokenize(character)]
            else:
                split_ids.append(token_id)
        return split_ids


def _is_bracketed(token: str) -> bool:
    return token[0] + token[-1] in ("[]", "<>")


def _check_subword_model(source: str | Path, backend: tokenizers.Tokenizer) -> None:
    model = backend.model
    if isinstance(model, tokenizers.models.BPE) and model.dropout:
        raise UserError(
            f"The tokenizer {source} has model.dropout {model.dropout:g}, which makes its ids "
            "random. Set it to null in tokenizer.json."
        )
    needs_unk_token = isinstance(model, tokenizers.models.WordPiece | tokenizers.models.WordLevel)
    if needs_unk_token and model.token_to_id(model.unk_token) is None:
        raise UserError(
            f"The tokenizer {source} has the unk_token {model.unk_token!r}, which is not in its "
            "vocabulary. Set unk_token to the vocabulary's unknown token."
        )
