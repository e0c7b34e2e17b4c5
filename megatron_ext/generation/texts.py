"""Tokenizing an encoder-decoder's sources, and detokenizing its targets."""

import re
from collections.abc import Sequence

from tokenizers.models import BPE, WordPiece

from megatron_ext.data.pretraining.objectives import get_decoder_boundary_ids
from megatron_ext.tokenization.tokenizer import Tokenizer
from megatron_ext.utils.errors import UserError

# The spaces that `clean_up_tokenization_spaces` removes in transformers.
_TOKENIZATION_SPACES = re.compile(r" (') | (?=[.?!,]|n't|'(?:m|s|ve|re))")
_HAN_OR_KANA = "\u3040-\u30ff\u3400-\u9fff\uf900-\ufaff\U00020000-\U0003ffff"
_FULL_WIDTH_PUNCTUATION = "\u3001-\u303f\uff01-\uff60"
_HAN_NEIGHBOURS = f"{_HAN_OR_KANA}0-9“”‘’·—…"  # are written next to Han without a space
# WordPiece treats each Chinese character as a word, so decoding inserts spaces between them.
_CHINESE_SPACES = re.compile(
    f"(?<=[{_HAN_OR_KANA}]) (?=[{_HAN_NEIGHBOURS}])|(?<=[{_HAN_NEIGHBOURS}]) (?=[{_HAN_OR_KANA}])"
    f"|(?<=[{_FULL_WIDTH_PUNCTUATION}]) | (?=[{_FULL_WIDTH_PUNCTUATION}])"
)


def get_target_boundary_ids(tokenizer: Tokenizer) -> tuple[int, int]:
    """Return the ids of the tokens that start and end a target sequence."""
    start_id, end_id = get_decoder_boundary_ids(tokenizer)
    if start_id is None or end_id is None:
        raise UserError(
            "The tokenizer has no start and end tokens for the decoder. Use a model whose "
            "tokenizer has [CLS] and [SEP], or <pad> and </s>."
        )
    return start_id, end_id


def encode_sources(
    texts: Sequence[str], tokenizer: Tokenizer, max_length: int
) -> tuple[list[list[int]], int]:
    """Tokenize source texts for the encoder.

    Args:
        texts: The source texts. Leading and trailing whitespace is removed.
        tokenizer: The model's tokenizer.
        max_length: Maximum tokens per source, including special tokens.

    Returns:
        The token ids of each text, and the number of texts that were truncated.
    """
    prefix_ids, suffix_ids = _get_source_template(tokenizer)
    max_text_length = max_length - len(prefix_ids) - len(suffix_ids)
    # Some tokenizers encode a trailing newline as a token, which never occurs in fine-tuning.
    rows = tokenizer.encode_prefixes([text.strip() for text in texts], max_text_length)
    sources = [prefix_ids + tokenizer.truncate(ids, max_text_length) + suffix_ids for ids in rows]
    return sources, sum(len(ids) > max_text_length for ids in rows)


def decode_target(ids: Sequence[int], tokenizer: Tokenizer) -> str:
    """Decode `ids`, skipping special tokens and the unknown token, as `transformers` does."""
    text = tokenizer.decode([i for i in ids if i not in tokenizer.special_ids])
    if isinstance(tokenizer.backend.model, WordPiece):
        text = _CHINESE_SPACES.sub("", text)
    if tokenizer.cleans_up_spaces and not isinstance(tokenizer.backend.model, BPE):
        return _TOKENIZATION_SPACES.sub(r"\1", text)
    return text


def _get_source_template(tokenizer: Tokenizer) -> tuple[list[int], list[int]]:
    """Return the special tokens before and after a source."""
    probe = tokenizer.backend.encode("a")
    text_indices = [i for i, sequence in enumerate(probe.sequence_ids) if sequence is not None]
    if 0 < len(text_indices) < len(probe.ids):
        return probe.ids[: text_indices[0]], probe.ids[text_indices[-1] + 1 :]
    # The tokenizer has no template, so use the template of the pretraining samples.
    start_id, end_id = get_target_boundary_ids(tokenizer)
    return [start_id] if start_id == tokenizer.cls_id else [], [end_id]
