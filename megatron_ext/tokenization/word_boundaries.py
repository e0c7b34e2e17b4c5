"""Word boundary detection in token ids, for any tokenizer type and any script."""

import re
import unicodedata
from typing import Any

import numpy as np
from numpy.typing import NDArray
from tokenizers import decoders, models

from megatron_ext.tokenization.tokenizer import Tokenizer
from megatron_ext.tokenization.wordpiece import UNSEGMENTED_SCRIPTS

# Each token has a boundary score for its left side and for its right side. There is a word boundary
# between two tokens if their adjacent scores sum to `_BOUNDARY_SCORE` or more.
_CONTINUATION_SCORE = 0
_LETTER_SCORE = 1
_SEPARATOR_SCORE = 2
_BOUNDARY_SCORE = 3

# In a script without spaces, each token is a word, together with the combining marks after it.
_UNSPACED_CHARACTER = re.compile(
    f"[{UNSEGMENTED_SCRIPTS}\u3400-\u9fff\uf900-\ufaff\U00020000-\U0003ffff]"
)
# Byte-level BPE represents printable bytes as themselves, and the others as code points from 256.
_PRINTABLE_BYTES = [*range(33, 127), *range(161, 173), *range(174, 256)]
_BYTE_BY_CODE_POINT = dict(
    enumerate((byte for byte in range(256) if byte not in _PRINTABLE_BYTES), 256)
)


class WordBoundaries:
    """Finds the words in sequences of `tokenizer`'s ids. Each control token is a separate word."""

    def __init__(self, tokenizer: Tokenizer) -> None:
        model = tokenizer.backend.model
        if isinstance(model, models.WordPiece):
            prefix = model.continuing_subword_prefix
            scores = [_score_wordpiece_token(token, prefix) for token in tokenizer.vocabulary]
        elif isinstance(model, models.WordLevel):
            scores = [(_SEPARATOR_SCORE, _SEPARATOR_SCORE)] * tokenizer.vocab_size
        elif isinstance(tokenizer.backend.decoder, decoders.ByteLevel):
            tokens = (token.translate(_BYTE_BY_CODE_POINT) for token in tokenizer.vocabulary)
            scores = [_score_bytes(token.encode("latin-1", "replace")) for token in tokens]
        else:
            scores = [_score_sentencepiece_token(token) for token in tokenizer.vocabulary]
        score_table = np.array(scores, np.uint8)
        score_table[list(tokenizer.control_ids)] = _BOUNDARY_SCORE
        self._left_scores, self._right_scores = score_table.T.copy()

    def __call__(self, tokens: NDArray[Any]) -> list[int]:
        """Return the position of the first token of each word, followed by `len(tokens)`."""
        is_boundary = np.ones(len(tokens) + 1, np.bool_)
        scores = self._right_scores[tokens[:-1]] + self._left_scores[tokens[1:]]
        is_boundary[1:-1] = scores >= _BOUNDARY_SCORE
        return is_boundary.nonzero()[0].tolist()


def _score_wordpiece_token(token: str, subword_prefix: str) -> tuple[int, int]:
    if token == subword_prefix or not token.startswith(subword_prefix):
        return _SEPARATOR_SCORE, _LETTER_SCORE
    character = token[len(subword_prefix)]
    starts_word = _UNSPACED_CHARACTER.match(character) and not _is_combining_mark(character)
    return _SEPARATOR_SCORE if starts_word else _CONTINUATION_SCORE, _LETTER_SCORE


def _score_sentencepiece_token(token: str) -> tuple[int, int]:
    if re.fullmatch("<0x[0-9A-F]{2}>", token):
        return _score_bytes(bytes.fromhex(token[3:5]))
    return _score_text(token.replace("▁", " ").replace("</w>", " "))


def _score_bytes(token: bytes) -> tuple[int, int]:
    """Score UTF-8 bytes that may hold a partial character. Two-byte characters count as letters."""
    left_score, right_score = _score_text(token.decode(errors="replace"))
    if re.match(b"[\x80-\xbf]", token):
        left_score = _CONTINUATION_SCORE
    if re.fullmatch(b"[\xc2-\xdf]", token):
        left_score = _LETTER_SCORE
    if re.fullmatch(b"[\x80-\xbf]", token):
        right_score = _LETTER_SCORE
    return left_score, right_score


def _score_text(text: str) -> tuple[int, int]:
    if not text.strip():
        return _SEPARATOR_SCORE, _CONTINUATION_SCORE  # Whitespace belongs to the following word.
    left_score = _CONTINUATION_SCORE if _is_combining_mark(text[0]) else _score_character(text[0])
    return left_score, _score_character(text[-1])


def _score_character(character: str) -> int:
    is_word_character = character.isalnum() or _is_combining_mark(character)
    if is_word_character and not _UNSPACED_CHARACTER.match(character):
        return _LETTER_SCORE
    return _SEPARATOR_SCORE


def _is_combining_mark(character: str) -> bool:
    return unicodedata.category(character)[0] == "M"
