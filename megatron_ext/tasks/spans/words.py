"""Tokenizing texts and lists of words, and finding the first token of each word."""

from collections.abc import Sequence
from typing import NamedTuple

import regex

from megatron_ext.tasks.spans.windows import strip_span
from megatron_ext.tokenization.tokenizer import AlignedTokens, Tokenizer

# The positions next to punctuation or to a character of a script that is written without spaces.
_SEPARATE = r"[\p{P}\p{Han}\p{Hiragana}\p{Katakana}\p{Thai}]"
_WORD_BOUNDARY = regex.compile(rf"(?<={_SEPARATE})(?=\S)|(?<=\S)(?={_SEPARATE})")
# The positions inside a word at which the byte-level pre-tokenizer splits: at combining marks.
_MARK_BOUNDARY = regex.compile(r"(?<=\S)(?=\p{M})|(?<=\p{L}\p{M}+)(?=\p{L})")


class TokenizedWords(NamedTuple):
    """The tokens of one text."""

    token_ids: list[int]
    first_tokens: list[int]  # for each word, the index of its first token
    spans: list[tuple[int, int]] | None = None  # for each word of a raw text, its character offsets


def tokenize_words(
    tokenizer: Tokenizer, sentences: Sequence[Sequence[str]]
) -> list[TokenizedWords]:
    """Tokenize lists of words. A word that the normalizer deletes becomes the unknown token."""
    tokenizer = tokenizer.space_prefixed
    placeholder_id = tokenizer.encode(["?"])[0][0] if tokenizer.unk_id is None else tokenizer.unk_id
    rows = []
    encodings = tokenizer.encode_aligned(sentences, is_split_into_words=True)
    for words, tokens in zip(sentences, encodings, strict=True):
        ids_by_word: list[list[int]] = [[] for _ in words]
        for token_id, word_index in zip(tokens.ids, tokens.word_indices, strict=True):
            ids_by_word[word_index].append(token_id)
        row = TokenizedWords([], [])
        for ids in ids_by_word:
            row.first_tokens.append(len(row.token_ids))
            row.token_ids.extend(ids or [placeholder_id])
        rows.append(row)
    return rows


def tokenize_texts(tokenizer: Tokenizer, texts: Sequence[str]) -> list[TokenizedWords]:
    """Tokenize raw texts. Their words are those of the pre-tokenizer, joined at `_MARK_BOUNDARY`.

    SentencePiece splits only at spaces, so its words are also split at `_WORD_BOUNDARY`.
    """
    pre_tokenizer = tokenizer.backend.pre_tokenizer
    splits_further = pre_tokenizer is None or len(pre_tokenizer.pre_tokenize_str("a.")) == 1
    return [
        _find_words(text, tokens, splits_further)
        for text, tokens in zip(texts, tokenizer.encode_aligned(texts), strict=True)
    ]


def _find_words(text: str, tokens: AlignedTokens, splits_further: bool) -> TokenizedWords:
    words: list[list[int]] = []  # the first token's index, and the start and end offset
    previous_word_index = None
    for index, (_, (start, end), word_index) in enumerate(zip(*tokens, strict=True)):
        if word_index == previous_word_index:
            starts_word = (
                splits_further and start >= words[-1][2] and _is_word_boundary(text, start, end)
            )
        else:
            starts_word = not (words and _MARK_BOUNDARY.match(text, start))
        if starts_word:
            words.append([index, start, end])
        words[-1][2] = max(words[-1][2], end)
        previous_word_index = word_index
    spans = {index: strip_span(text, start, end) for index, start, end in words}
    spans = {index: (start, end) for index, (start, end) in spans.items() if start < end}
    return TokenizedWords(tokens.ids, list(spans), list(spans.values()))


def _is_word_boundary(text: str, start: int, end: int) -> bool:
    """Return whether the token at `text[start:end]` begins a word."""
    return text[start:end][:1].isspace() or _WORD_BOUNDARY.match(text, start) is not None
