"""Tokenization of large corpora that runs the `tokenizers` pipeline once per distinct word.

The ids are identical to those of `Tokenizer.encode`. A text is divided only at positions that no
step of the pipeline can look across, and a pipeline with any other step is not cached.
"""

import json
import re
from array import array
from collections.abc import Callable, Sequence
from typing import Any

from megatron_ext.tokenization.tokenizer import Tokenizer

_MAX_CACHED_WORDS = 250_000  # about 30 MB
_MAX_WORD_LENGTH = 64  # in characters; longer words rarely repeat
# A cache miss costs about twice as much as a word in an entire text. After a batch with a higher
# miss rate than this, the next `_BYPASSED_BATCH_COUNT` batches bypass the cache.
_MAX_MISS_RATE = 0.5
_BYPASSED_BATCH_COUNT = 8

# BERT's pipeline isolates these characters: ASCII punctuation, tabs and common CJK ideographs.
_BERT_ISOLATED = r"!-/:-@\[-`{-~\t\r\u4e00-\u9fff"
_BERT_PIECE = re.compile(f"[{_BERT_ISOLATED}]|[^{_BERT_ISOLATED}]+")
# A single space that is a grapheme cluster of its own, since SentencePiece's normalizer maps entire
# clusters. The excluded characters cover Unicode's Prepend class before the space, and the letters
# of its Extend and SpacingMark classes after it.
_SEPARATING_SPACE = re.compile(
    r" (?<=[^\s\u0600-\u0605\u06dd\u070f\u0890\u0891\u08e2\u0d4e\U00011000-\U00011fff] )"
    r"(?=[!-~]|[^\W\u0e33\u0eb3\uff9e\uff9f])"
)
# These normalizers keep such a space, and normalize the texts before and after it independently.
_LOCAL_NORMALIZERS = {
    *("BertNormalizer", "Lowercase", "StripAccents", "Precompiled"),
    *("NFC", "NFD", "NFKC", "NFKD"),
}
_WHITESPACE_PRE_TOKENIZERS = {"BertPreTokenizer", "Whitespace", "WhitespaceSplit"}
# These pre-tokenizers do not depend on a word's position in the text.
_LOCAL_PRE_TOKENIZERS = {*_WHITESPACE_PRE_TOKENIZERS, "Punctuation", "Digits", "ByteLevel"}


class _WordCache(dict[str, bytes]):
    """A bounded mapping from a word to its packed ids, which calls `encode_word` on a miss."""

    def __init__(self, encode_word: Callable[[str], bytes]) -> None:
        self._encode_word = encode_word

    def __missing__(self, word: str) -> bytes:
        ids = self._encode_word(word)
        if len(word) <= _MAX_WORD_LENGTH:
            if len(self) >= _MAX_CACHED_WORDS:
                self.clear()
            self[word] = ids
        return ids


class CachedEncoder:
    """Encodes texts as `tokenizer.encode` does, but on one thread and into packed ids.

    Args:
        tokenizer: The tokenizer.
        typecode: The `array` type code of a packed id.

    Attributes:
        is_cached: Whether the tokenizer's pipeline allows caching.
    """

    def __init__(self, tokenizer: Tokenizer, typecode: str) -> None:
        self._tokenizer = tokenizer
        self._typecode = typecode
        normalizers = _list_steps(tokenizer.backend.normalizer, "normalizers")
        pre_tokenizers = _list_steps(tokenizer.backend.pre_tokenizer, "pretokenizers")
        self.is_cached = _is_separable_at_spaces(tokenizer, normalizers, pre_tokenizers)
        self._is_plain_bert = _is_plain_bert(tokenizer, normalizers, pre_tokenizers)
        self._lowercases = self._is_plain_bert and normalizers[0]["lowercase"]
        self._model = tokenizer.backend.model
        self._words = _WordCache(
            self._encode_bert_word if self._is_plain_bert else self._encode_word
        )
        self._words_after_space = _WordCache(lambda word: self._encode_word(f" {word}"))
        self._word_count = 0
        self._miss_count = 0
        self._remaining_bypass_count = 0

    def encode(self, texts: Sequence[str]) -> list[bytes]:
        """Return the packed ids of each text, without the template's special tokens."""
        if self._remaining_bypass_count or not self.is_cached:
            self._remaining_bypass_count = max(self._remaining_bypass_count - 1, 0)
            return self._encode_uncached(texts)
        self._word_count = self._miss_count = 0
        rows = list(
            map(self._encode_bert_text if self._is_plain_bert else self._encode_text, texts)
        )
        if self._miss_count > _MAX_MISS_RATE * self._word_count:
            self._remaining_bypass_count = _BYPASSED_BATCH_COUNT
        return rows

    def _encode_bert_text(self, text: str) -> bytes:
        # `str.split()` would also split at control characters, which BERT's normalizer deletes.
        words = text.replace("\n", " ").split(" ")
        self._word_count += len(words)
        return b"".join(map(self._words.__getitem__, words))

    def _encode_text(self, text: str) -> bytes:
        first_word, *words = _SEPARATING_SPACE.split(text)
        self._word_count += 1 + len(words)
        return self._words[first_word] + b"".join(map(self._words_after_space.__getitem__, words))

    def _encode_bert_word(self, word: str) -> bytes:
        if word.isascii() and word.isalnum():
            # The pipeline at most changes the case of such a word, and is slower than its model.
            tokens = self._model.tokenize(word.lower() if self._lowercases else word)
            ids = [token.id for token in tokens]
            if self._tokenizer.control_ids.isdisjoint(ids):
                self._miss_count += 1
                return array(self._typecode, ids).tobytes()
        elif len(pieces := _BERT_PIECE.findall(word)) > 1:
            self._word_count += len(pieces) - 1
            return b"".join(map(self._words.__getitem__, pieces))
        return self._encode_word(word)

    def _encode_word(self, word: str) -> bytes:
        self._miss_count += 1
        return self._encode_uncached([word])[0]

    def _encode_uncached(self, texts: Sequence[str]) -> list[bytes]:
        return [array(self._typecode, ids).tobytes() for ids in self._tokenizer.encode(texts)]


def _list_steps(component: Any, sequence_key: str) -> list[dict[str, Any]]:
    """Return the serialized steps of a normalizer or pre-tokenizer, which may be None."""
    if component is None:
        return []
    step = json.loads(component.__getstate__())
    return step.get(sequence_key, [step])


def _is_separable_at_spaces(
    tokenizer: Tokenizer, normalizers: list[dict[str, Any]], pre_tokenizers: list[dict[str, Any]]
) -> bool:
    """Return whether the texts before and from a `_SEPARATING_SPACE` are encoded independently."""
    normalizer_types = {step["type"] for step in normalizers}
    if not pre_tokenizers or not normalizer_types <= _LOCAL_NORMALIZERS:
        return False
    if any(step["type"] == "Precompiled" for step in normalizers[1:]):
        return False  # An earlier step could change the grapheme clusters.
    first_step, *later_steps = pre_tokenizers
    if not all(
        step["type"] in _LOCAL_PRE_TOKENIZERS
        or (step["type"] == "Metaspace" and step["prepend_scheme"] != "first")
        for step in later_steps
    ):
        return False
    is_byte_level = first_step["type"] == "ByteLevel" and first_step["use_regex"]
    if is_byte_level:
        # It groups adjacent whitespace, which other normalizers can create next to the space.
        if not normalizer_types <= {"NFC", "NFD"}:
            return False
    elif first_step["type"] not in _WHITESPACE_PRE_TOKENIZERS:
        return False
    normalizer = tokenizer.backend.normalizer
    # SentencePiece's character map is part of the file, so it could delete spaces.
    if normalizer and normalizer.normalize_str(" ") != " ":
        return False
    for token in tokenizer.backend.get_added_tokens_decoder().values():
        content = token.content
        if normalizer and token.normalized:
            content = normalizer.normalize_str(content)
        if not content or (is_byte_level and token.rstrip):
            return False
        # A run of whitespace, as in ModernBERT's vocabulary, cannot match at a single space.
        is_whitespace_run = is_byte_level and content.isspace() and len(content) > 1
        if any(map(str.isspace, content)) and not is_whitespace_run:
            return False
    return True


def _is_plain_bert(
    tokenizer: Tokenizer, normalizers: list[dict[str, Any]], pre_tokenizers: list[dict[str, Any]]
) -> bool:
    """Return whether the pipeline is BERT's, and matches no added token in a text."""
    added_tokens = tokenizer.backend.get_added_tokens_decoder().values()
    return (
        [step["type"] for step in normalizers + pre_tokenizers]
        == ["BertNormalizer", "BertPreTokenizer"]
        and normalizers[0]["handle_chinese_chars"]
        and all(token.special for token in added_tokens)
        and not (tokenizer.markers or tokenizer.parses_special_tokens)
    )
