"""Resolving decoding settings from the flags, the model, and the defaults of transformers."""

import json
import math
from dataclasses import dataclass, replace
from typing import Any, Literal, NoReturn

from megatron_ext.base.decoding_config import DecodingConfig
from megatron_ext.base.model_config import ModelConfig
from megatron_ext.checkpoint import ModelSource
from megatron_ext.checkpoint.families.config_keys import Computed, Rejected
from megatron_ext.checkpoint.formats.generation_config import (
    FILE_NAME,
    KEY_POLICIES,
    SAMPLING_KEY_POLICIES,
    apply_decoding_flags,
)
from megatron_ext.generation.texts import get_target_boundary_ids
from megatron_ext.tokenization.tokenizer import Tokenizer
from megatron_ext.utils.errors import UserError

_DEFAULT_MAX_NEW_TOKENS = 384  # transformers' default of 20 would truncate most texts
_MIN_DIVISOR = 1e-6  # dividing logits by a smaller value would overflow
# The defaults of version 0.1.0, which apply to the checkpoints that it trained.
_VERSION_0_1_SETTINGS = {"num_beams": 5, "length_penalty": 0.6, "top_k": 0}


@dataclass(frozen=True, kw_only=True)
class DecodingSettings:
    """The resolved decoding settings. The fields have the same semantics as in transformers.

    Attributes:
        start_id: The decoder's first input token.
        end_id: The token that finishes a hypothesis.
        banned_sequences: Token sequences that are never generated (`bad_words_ids`).
        suppressed_ids: Tokens that are never generated, even if forced.
        begin_suppressed_ids: Tokens suppressed at the first position without a forced token.
        uses_gnmt_penalty: Whether the length in the score is replaced by (5 + length) / 6.
    """

    start_id: int
    end_id: int
    beam_size: int
    max_new_tokens: int
    min_new_tokens: int
    length_penalty: float
    early_stopping: bool | Literal["never"]
    do_sample: bool
    temperature: float
    top_k: int
    top_p: float
    min_p: float
    seed: int
    repetition_penalty: float
    no_repeat_ngram_size: int
    banned_sequences: tuple[tuple[int, ...], ...]
    suppressed_ids: tuple[int, ...]
    begin_suppressed_ids: tuple[int, ...]
    forced_first_id: int | None
    forced_last_id: int | None
    renormalize_logits: bool
    uses_gnmt_penalty: bool = False

    def describe_strategy(self) -> str:
        """Return the strategy and its main parameters, for the log."""
        if self.do_sample:
            strategy = (
                f"sampling (temperature {self.temperature:g}, top-k {self.top_k}, "
                f"top-p {self.top_p:g})"
            )
        elif self.beam_size > 1:
            formula = "GNMT " if self.uses_gnmt_penalty else ""
            strategy = (
                f"beam search ({self.beam_size} beams, {formula}length penalty "
                f"{self.length_penalty:g})"
            )
        else:
            strategy = "greedy search"
        return f"{strategy}, up to {self.max_new_tokens} new tokens"


def resolve_source_settings(flags: DecodingConfig, source: ModelSource) -> DecodingSettings:
    """Resolve `flags` for a saved model. A checkpoint of version 0.1.0 keeps its defaults."""
    model = source.config
    if not source.is_trained_without_task_record:
        return resolve_settings(
            flags, model, source.tokenizer, source.generation_config, source.name
        )
    max_new_tokens = min(_DEFAULT_MAX_NEW_TOKENS, model.max_position_embeddings)
    defaults = _VERSION_0_1_SETTINGS | {"max_new_tokens": max_new_tokens}
    settings = resolve_settings(flags, model, source.tokenizer, defaults, source.name)
    return replace(settings, uses_gnmt_penalty=True)


def resolve_settings(
    flags: DecodingConfig,
    model: ModelConfig,
    tokenizer: Tokenizer,
    generation_config: dict[str, Any] | None = None,
    model_name: str = "the model",
) -> DecodingSettings:
    """Combine the user's flags with a model's generation settings.

    Args:
        flags: The decoding flags. Explicitly set flags override `generation_config`.
        model: The model's config.
        tokenizer: Supplies the start and end tokens that `generation_config` lacks.
        generation_config: The model's settings, under the keys of generation_config.json.
        model_name: The model's name in error messages.

    Raises:
        UserError: The model cannot generate, or a setting is invalid or not implemented.
    """
    if model.span_positions:
        raise UserError(
            "A model pretrained with --objective blank-infilling cannot generate, because it "
            "uses span positions. Fine-tune it with finetune-seq2seq first."
        )
    values = apply_decoding_flags(generation_config or {}, flags)
    reader = _SettingsReader(values, model_name, model.vocab_size)
    do_sample = bool(values.get("do_sample"))
    for key, policy in KEY_POLICIES.items():
        applies = do_sample or key not in SAMPLING_KEY_POLICIES
        if isinstance(policy, Rejected) and applies and values.get(key) not in policy.unless:
            reader.reject_key(key, "this setting is not implemented")
    beam_size = reader.get_integer("num_beams", 1)
    if do_sample and beam_size > 1:
        raise UserError(
            f"The generation settings of {model_name} combine do_sample with num_beams="
            f"{beam_size}, which is not implemented. Pass --beam-size for beam search, or "
            "--temperature for sampling."
        )
    early_stopping = reader.get_value("early_stopping")
    if early_stopping not in (True, False, "never"):
        reader.reject_key("early_stopping", 'the value must be true, false or "never"')
    start_id = reader.get_token_id("decoder_start_token_id")
    if start_id is None:
        start_id = reader.get_token_id("bos_token_id")
    if start_id is None:
        start_id = get_target_boundary_ids(tokenizer)[0]
    end_id = reader.get_token_id("eos_token_id")
    if end_id is None:
        end_id = get_target_boundary_ids(tokenizer)[1]
    min_new_tokens = reader.get_new_token_count("min_new_tokens", "min_length", 0) or 0
    return DecodingSettings(
        start_id=start_id,
        end_id=end_id,
        beam_size=beam_size,
        max_new_tokens=_resolve_max_new_tokens(flags, reader, model),
        min_new_tokens=min_new_tokens,
        length_penalty=reader.get_number("length_penalty", -10, 10),
        early_stopping=early_stopping if beam_size > 1 else True,
        do_sample=do_sample,
        temperature=reader.get_number("temperature", _MIN_DIVISOR) if do_sample else 1.0,
        top_k=reader.get_integer("top_k", 0) if do_sample else 0,
        top_p=reader.get_number("top_p", 0, 1) if do_sample else 1.0,
        min_p=reader.get_number("min_p", 0, 1) if do_sample and "min_p" in values else 0.0,
        seed=flags.seed,
        repetition_penalty=reader.get_number("repetition_penalty", _MIN_DIVISOR),
        no_repeat_ngram_size=reader.get_integer("no_repeat_ngram_size", 0),
        # transformers ignores a banned sequence that consists only of the end token.
        banned_sequences=tuple(ids for ids in reader.get_bad_words() if ids != (end_id,)),
        suppressed_ids=reader.get_token_ids("suppress_tokens"),
        begin_suppressed_ids=reader.get_token_ids("begin_suppress_tokens"),
        forced_first_id=reader.get_token_id("forced_bos_token_id"),
        forced_last_id=reader.get_token_id("forced_eos_token_id"),
        renormalize_logits=bool(values.get("renormalize_logits")),
    )


def _resolve_max_new_tokens(
    flags: DecodingConfig, reader: _SettingsReader, model: ModelConfig
) -> int:
    if flags.max_new_tokens:
        model.check_sequence_length("--max-new-tokens", flags.max_new_tokens, "the model")
        return flags.max_new_tokens
    count = reader.get_new_token_count("max_new_tokens", "max_length", 1) or _DEFAULT_MAX_NEW_TOKENS
    if model.position_embedding_type == "learned_absolute":
        count = min(count, model.max_position_embeddings)
    if flags.min_new_tokens:
        model.check_sequence_length("--min-new-tokens", flags.min_new_tokens, "the model")
        return max(count, flags.min_new_tokens)
    return count


@dataclass(frozen=True)
class _SettingsReader:
    """Reads validated values from generation settings. Each error names the key."""

    values: dict[str, Any]
    model_name: str
    vocab_size: int

    def reject_key(self, key: str, reason: str) -> NoReturn:
        raise UserError(
            f"Cannot generate with {key}={json.dumps(self.values[key])} from the generation "
            f"settings of {self.model_name}: {reason}. Change or remove the key in {FILE_NAME}, "
            "or in config.json if the model has no such file."
        )

    def get_value(self, key: str) -> Any:
        policy = KEY_POLICIES[key]
        assert isinstance(policy, Computed)
        return self.values.get(key, policy.default)

    def get_number(self, key: str, minimum: float, maximum: float = math.inf) -> float:
        value = self.get_value(key)
        if not isinstance(value, int | float) or not minimum <= value <= maximum:
            self.reject_key(key, f"the value must be a number in [{minimum}, {maximum}]")
        return value

    def get_integer(self, key: str, minimum: int) -> int:
        value = self.get_value(key)
        if not isinstance(value, int) or value < minimum:
            self.reject_key(key, f"the value must be an integer of at least {minimum}")
        return value

    def get_new_token_count(self, key: str, length_key: str, minimum: int) -> int | None:
        """Return the value of `key`, or else that of `length_key` minus 1 for the start token."""
        if key in self.values:
            return self.get_integer(key, minimum)
        if self.values.get(length_key):
            return self.get_integer(length_key, minimum + 1) - 1
        return None

    def get_token_id(self, key: str) -> int | None:
        ids = set(self.get_token_ids(key))
        if len(ids) > 1:
            self.reject_key(key, "only a single token id is implemented")
        return ids.pop() if ids else None

    def get_token_ids(self, key: str) -> tuple[int, ...]:
        return self._parse_token_ids(key, self.values.get(key, []))

    def get_bad_words(self) -> list[tuple[int, ...]]:
        sequences = self.values.get("bad_words_ids", [])
        if not isinstance(sequences, list) or not all(isinstance(ids, list) for ids in sequences):
            self.reject_key("bad_words_ids", "the value must be a list of lists of token ids")
        return [self._parse_token_ids("bad_words_ids", ids) for ids in sequences if ids]

    def _parse_token_ids(self, key: str, value: Any) -> tuple[int, ...]:
        ids = value if isinstance(value, list) else [value]
        if not all(isinstance(i, int) and 0 <= i < self.vocab_size for i in ids):
            self.reject_key(key, f"token ids must be integers in [0, {self.vocab_size})")
        return tuple(ids)
