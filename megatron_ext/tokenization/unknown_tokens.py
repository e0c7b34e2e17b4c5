"""Detection of input that the tokenizer encodes largely as the unknown token."""

from collections.abc import Callable, Iterable, Sequence

import numpy as np
from numpy.typing import ArrayLike
from tokenizers.models import WordPiece

from megatron_ext.tokenization.tokenizer import Tokenizer
from megatron_ext.utils.errors import UserError
from megatron_ext.utils.log import get_logger

logger = get_logger(__name__)

WARNING_FRACTION = 0.05
MAX_FRACTION = 0.5
# The minimum unknown-token counts for an error instead of a warning. The inference threshold is
# higher, since inference often runs on only a few texts.
_MIN_REJECTED_COUNT = 32
_MIN_REJECTED_INFERENCE_COUNT = 128
_MAX_SAMPLED_ITEMS = 256
_MAX_SAMPLED_CHARACTERS = 500  # the length of the sampled prefix of each text


class StrideSampler[T]:
    """Keeps a bounded number of evenly spaced items from a stream of unknown length."""

    def __init__(self, items: Iterable[T] = ()) -> None:
        self.items: list[T] = []
        self.item_count = 0
        self._stride = 1
        for item in items:
            self.add(item)

    def add(self, item: T) -> None:
        """Count `item`, and keep it if its index is a multiple of the current stride."""
        if self.item_count % self._stride == 0:
            self.items.append(item)
            if len(self.items) > _MAX_SAMPLED_ITEMS:
                del self.items[1::2]
                self._stride *= 2
        self.item_count += 1


def _count_unknown_tokens(
    token_rows: Sequence[ArrayLike], tokenizer: Tokenizer
) -> tuple[int, float]:
    """Return the count of unknown tokens, and their fraction of the alphanumeric tokens.

    Spaces and punctuation are excluded: SentencePiece encodes each word of an unsupported script
    as a space and one unknown token, which would cap the fraction at one half.
    """
    if tokenizer.unk_id is None or not token_rows:
        return 0, 0.0
    token_ids = np.concatenate([np.asarray(row, np.int64) for row in token_rows])
    unknown_count = int((token_ids == tokenizer.unk_id).sum())
    if not unknown_count:
        return 0, 0.0
    unique_ids, counts = np.unique(token_ids, return_counts=True)
    known_count = sum(
        count
        for token_id, count in zip(unique_ids.tolist(), counts.tolist(), strict=True)
        if token_id != tokenizer.unk_id
        and token_id not in tokenizer.control_ids
        and any(map(str.isalnum, tokenizer.token(token_id)))
    )
    return unknown_count, unknown_count / (unknown_count + known_count)


def check_unknown_tokens(
    token_rows: Sequence[ArrayLike],
    tokenizer: Tokenizer,
    input_name: object,
    warn: Callable[[str], None] | None = logger.warning,
    min_rejected_count: int = _MIN_REJECTED_COUNT,
) -> None:
    """Raise `UserError` above `MAX_FRACTION` unknown tokens, and warn above `WARNING_FRACTION`.

    Args:
        token_rows: Token ids of the input, or of a sample of it.
        tokenizer: The tokenizer that produced `token_rows`.
        input_name: Names the input in the message.
        warn: Receives the warning. None if the caller reports unknown tokens itself.
        min_rejected_count: The minimum number of unknown tokens that raises `UserError`.
    """
    unknown_count, fraction = _count_unknown_tokens(token_rows, tokenizer)
    summary = f"{fraction:.0%} of the text tokens sampled from {input_name} are the unknown token"
    if fraction > MAX_FRACTION and unknown_count >= min_rejected_count:
        model = tokenizer.backend.model
        hint = ""
        if isinstance(model, WordPiece):
            hint = (
                f" WordPiece also encodes any word of over {model.max_input_chars_per_word} "
                "characters as unknown: for text without spaces, such as DNA, use a BPE tokenizer."
            )
        raise UserError(
            f"{summary}, so the model cannot process this text. Use a model or tokenizer whose "
            f"vocabulary covers its script and letter case.{hint}"
        )
    if fraction > WARNING_FRACTION and warn:
        warn(f"{summary}; the tokenizer's vocabulary covers this text poorly.")


def check_unknown_text(
    texts: Iterable[str],
    tokenizer: Tokenizer,
    input_name: object,
    warn: Callable[[str], None] | None = logger.warning,
) -> None:
    """Call `check_unknown_tokens` on the prefixes of evenly spaced `texts`, for inference."""
    prefixes = [text[:_MAX_SAMPLED_CHARACTERS] for text in StrideSampler(texts).items]
    token_rows = tokenizer.encode(prefixes)
    check_unknown_tokens(token_rows, tokenizer, input_name, warn, _MIN_REJECTED_INFERENCE_COUNT)


def replace_unknown_words(text: str, tokenizer: Tokenizer) -> str:
    """Return `text` with each word that has an unknown token replaced by a known word."""

    def is_known(word: str) -> bool:
        return tokenizer.unk_id not in tokenizer.encode([word])[0]

    decoded = (tokenizer.decode([token_id]).strip() for token_id in range(tokenizer.vocab_size))
    replacement = next((word for word in decoded if word.isalnum() and is_known(word)), "a")
    return " ".join(word if is_known(word) else replacement for word in text.split())
