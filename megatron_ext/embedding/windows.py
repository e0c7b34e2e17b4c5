"""Tokenizing texts into windows, the model's input sequences. A long text may have several."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import chain

import numpy as np

from megatron_ext.embedding.corpus import Text
from megatron_ext.embedding.vector_config import VectorConfig
from megatron_ext.tokenization.tokenizer import Tokenizer
from megatron_ext.utils.errors import UserError


@dataclass(frozen=True)
class Windows:
    """The windows of a list of texts, in text order."""

    tokens: np.ndarray  # all windows concatenated, including special tokens
    lengths: np.ndarray  # [windows]
    window_counts: np.ndarray  # [texts]
    weights: np.ndarray  # [windows], each window's weight in its text's vector
    overlong_count: int  # texts that were truncated or split into several windows


class Windower:
    """Tokenizes texts, and truncates them or splits them into windows.

    Attributes:
        prefix_ids: The special tokens before each window.
        suffix_ids: The special tokens after each window.
        unpooled_token_count: Number of leading tokens that pooling skips in order to exclude the
            prompt.
    """

    def __init__(self, tokenizer: Tokenizer, vector_config: VectorConfig) -> None:
        self.tokenizer = tokenizer
        self.vector_config = vector_config
        # Encode a one-letter text to find the special tokens of the tokenizer's template.
        probe = tokenizer.backend.encode("a")
        text_indices = [i for i, sequence in enumerate(probe.sequence_ids) if sequence is not None]
        self.prefix_ids = probe.ids[: text_indices[0]]
        self.suffix_ids = probe.ids[text_indices[-1] + 1 :]
        special_count = len(self.prefix_ids) + len(self.suffix_ids)
        self._max_text_length = vector_config.seq_length - special_count
        # BPE merges a prompt's trailing space into the text's first token, so the prompt that is
        # repeated in each window has no trailing space.
        prompt = vector_config.prompt
        unstripped_prompt_ids, self._prompt_ids = tokenizer.encode(
            [self._preprocess_text(prompt), self._preprocess_text(prompt.rstrip())]
        )
        self.unpooled_token_count = 0
        if unstripped_prompt_ids and not vector_config.pools_prompt:
            self.unpooled_token_count = len(self.prefix_ids) + len(unstripped_prompt_ids)
        if self._max_text_length <= len(self._prompt_ids):
            raise UserError(
                f"--seq-length {vector_config.seq_length} must be greater than "
                f"{special_count + len(self._prompt_ids)}, the length of the special tokens and "
                "the prompt."
            )

    def create_windows(self, texts: Sequence[Text]) -> Windows:
        """Tokenize `texts`, each with the prompt, into windows of at most the sequence length."""
        rows = self._encode_texts(texts)
        max_length = self._max_text_length
        prompt_length = len(self._prompt_ids)
        overlong_indices = [i for i, row in enumerate(rows) if len(row) > max_length]
        window_counts = np.ones(len(rows), np.int64)
        if self.vector_config.long_texts == "cut":
            for i in overlong_indices:
                rows[i] = self.tokenizer.truncate(rows[i], max_length)
        else:
            stride = max_length - prompt_length  # every window repeats the prompt
            window_counts[overlong_indices] = [
                -(-(len(rows[i]) - prompt_length) // stride) for i in overlong_indices
            ]
            rows = [
                row[:prompt_length] + row[start : start + stride]
                for row, count in zip(rows, window_counts.tolist(), strict=True)
                for start in range(prompt_length, prompt_length + count * stride, stride)
            ]
        row_lengths = np.fromiter(map(len, rows), np.int64)
        lengths = row_lengths + len(self.prefix_ids) + len(self.suffix_ids)
        token_ids = chain.from_iterable(self.prefix_ids + row + self.suffix_ids for row in rows)
        token_counts = np.maximum(row_lengths - prompt_length, 1)
        text_token_counts = np.add.reduceat(token_counts, window_counts.cumsum() - window_counts)
        return Windows(
            tokens=np.fromiter(token_ids, np.int64, lengths.sum()),
            lengths=lengths,
            window_counts=window_counts,
            weights=token_counts / text_token_counts.repeat(window_counts),
            overlong_count=len(overlong_indices),
        )

    def _encode_texts(self, texts: Sequence[Text]) -> list[list[int]]:
        prompt = self.vector_config.prompt
        strings = [self._preprocess_text(prompt + text) for text in texts if isinstance(text, str)]
        if self.vector_config.long_texts == "cut":
            encoded = iter(self.tokenizer.encode_prefixes(strings, self._max_text_length))
        else:
            encoded = iter(self.tokenizer.encode(strings))
        return [
            next(encoded) if isinstance(text, str) else self._prompt_ids + text for text in texts
        ]

    def _preprocess_text(self, text: str) -> str:
        if self.vector_config.drops_endoftext:
            text = text.replace("<|endoftext|>", "")
        if self.vector_config.lower_case:
            # `tokenizers` lowercases each character independently, so it emits no final sigma.
            text = text.replace("Σ", "σ").lower()
        return text
