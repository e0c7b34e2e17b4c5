"""Encoding of single texts and text pairs with the template and truncation of `transformers`."""

from collections.abc import Sequence
from itertools import groupby
from typing import Any, NamedTuple

import numpy as np

from megatron_ext.tokenization.tokenizer import Tokenizer
from megatron_ext.utils.errors import UserError

_CHUNK_SIZE = 4096  # rows that are tokenized at once
# The texts of a pair are tokenized up to at least this length, to determine which is longer.
_MIN_COMPARED_TOKENS = 4096


class TemplatePart(NamedTuple):
    """A run of special tokens, or the placeholder of one text."""

    text_index: int | None  # 0 or 1 for a text, and None for special tokens
    special_ids: list[int]
    token_type: int


def encode_texts(
    tokenizer: Tokenizer, rows: Sequence[Sequence[str]], max_length: int
) -> tuple[list[dict[str, Any]], list[bool]]:
    """Encode `rows` as `transformers` does with `truncation=True`.

    Args:
        tokenizer: Supplies the vocabulary, the template and the truncation side.
        rows: All single texts, or all pairs. Surrounding whitespace is removed from each text.
        max_length: The maximum length of a sample, including special tokens.

    Returns:
        A sample with `tokens` and `types` for each row, and whether each row was truncated.
    """
    samples = []
    is_truncated = []
    for start in range(0, len(rows), _CHUNK_SIZE):
        columns = list(zip(*rows[start : start + _CHUNK_SIZE], strict=True))
        template = read_template(tokenizer, len(columns))
        max_text_length = max_length - sum(len(part.special_ids) for part in template)
        if max_text_length < len(columns):
            raise UserError(
                f"--seq-length {max_length} is too small for the special tokens plus text. "
                f"Pass at least {max_length - max_text_length + len(columns)}."
            )
        prefix_length = max_text_length
        if len(columns) > 1:
            prefix_length = max(max_text_length, _MIN_COMPARED_TOKENS)
        encoded_columns = [
            tokenizer.encode_prefixes([text.strip() for text in column], prefix_length)
            for column in columns
        ]
        for text_ids in zip(*encoded_columns, strict=True):
            is_truncated.append(sum(map(len, text_ids)) > max_text_length)
            truncated_ids = _truncate_longest_first(tokenizer, text_ids, max_text_length)
            samples.append(fill_template(template, truncated_ids))
    return samples, is_truncated


def fill_template(
    template: Sequence[TemplatePart], text_ids: Sequence[Sequence[int]]
) -> dict[str, Any]:
    """Return the sample, with `tokens` and `types`, that has the texts `text_ids` in `template`."""
    tokens: list[int] = []
    types: list[int] = []
    for text_index, special_ids, token_type in template:
        ids = special_ids if text_index is None else text_ids[text_index]
        tokens += ids
        types += [token_type] * len(ids)
    return {"tokens": np.array(tokens, np.int32), "types": np.array(types, np.int8)}


def read_template(tokenizer: Tokenizer, text_count: int) -> list[TemplatePart]:
    """Return the tokenizer's template for `text_count` texts, inferred from a probe encoding."""
    probe = tokenizer.backend.encode("a", "b" if text_count == 2 else None)
    if None not in probe.sequence_ids:
        raise UserError(
            "The tokenizer adds no special token, such as [CLS], to a text. Use a model whose "
            "tokenizer.json has a post_processor that adds one."
        )
    types = probe.type_ids if tokenizer.has_token_types else [0] * len(probe)
    tokens = zip(probe.sequence_ids, types, probe.ids, strict=True)
    parts = []
    for (text_index, token_type), group in groupby(tokens, key=lambda token: token[:2]):
        special_ids = [token_id for *_, token_id in group] if text_index is None else []
        parts.append(TemplatePart(text_index, special_ids, token_type))
    return parts


def _truncate_longest_first(
    tokenizer: Tokenizer, text_ids: Sequence[list[int]], max_length: int
) -> list[list[int]]:
    """Truncate one or two texts to `max_length` tokens in total, starting with the longer."""
    if len(text_ids) == 1:
        return [tokenizer.truncate(text_ids[0], max_length)]
    first, second = text_ids
    # If `max_length` is odd, the extra token goes to the longer text. The Python tokenizer classes
    # of transformers always give it to the first text.
    first_gets_extra = len(first) > len(second) or not tokenizer.is_fast
    first_length = max((max_length + first_gets_extra) // 2, max_length - len(second))
    second_length = max_length - min(len(first), first_length)
    return [tokenizer.truncate(first, first_length), tokenizer.truncate(second, second_length)]
