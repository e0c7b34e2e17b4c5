"""Resolving the embedding settings: command-line flags override the model's settings."""

from dataclasses import dataclass
from typing import Any, get_args

from megatron_ext.base.embedding_config import EmbedderConfig, Pooling
from megatron_ext.base.model_config import check_sequence_length
from megatron_ext.checkpoint import SentenceSettings
from megatron_ext.embedding.schema import SettingKey
from megatron_ext.utils.errors import UserError


@dataclass(frozen=True, kw_only=True)
class VectorConfig:
    """The resolved settings for embedding a text.

    Attributes:
        seq_length: Maximum tokens per window, including special tokens.
        long_texts: "cut" to truncate longer texts, or "windows" to average their windows.
        pooling: The pooling modes, whose outputs are concatenated.
        normalize: Whether vectors are scaled to unit L2 norm.
        prompt: The prefix of every text.
        pools_prompt: Whether the prompt's tokens are included in the pooling.
        lower_case: Whether texts are lowercased before tokenization.
        drops_endoftext: Whether "<|endoftext|>" is removed from texts. Retro does so, because its
            texts are decoded from GPT tokens.
    """

    seq_length: int
    long_texts: str
    pooling: tuple[str, ...]
    normalize: bool
    prompt: str
    pools_prompt: bool
    lower_case: bool
    drops_endoftext: bool

    def to_settings(self) -> dict[str, Any]:
        """Return the values under the keys that an embedding directory stores."""
        return {
            SettingKey.SEQ_LENGTH: self.seq_length,
            SettingKey.LONG_TEXTS: self.long_texts,
            SettingKey.POOLING: self.pooling,
            SettingKey.NORMALIZE: self.normalize,
            SettingKey.PROMPT: self.prompt,
            SettingKey.POOLS_PROMPT: self.pools_prompt,
            SettingKey.LOWER_CASE: self.lower_case,
            SettingKey.DROPS_ENDOFTEXT: self.drops_endoftext,
        }


def resolve_vector_config(
    config: EmbedderConfig,
    settings: SentenceSettings | None,
    max_positions: int,
    position_type: str,
) -> VectorConfig:
    """Combine the user's flags with the model's settings. Flags take precedence.

    Args:
        config: The user's flags.
        settings: The model's sentence-transformers settings, or None for Retro's defaults.
        max_positions: The model's maximum sequence length.
        position_type: The model's position embedding type.
    """
    if settings:
        _check_support(config.load, settings)
    default_pooling = settings.pooling if settings else ("retro",)
    pooling = (config.pooling,) if config.pooling else default_pooling
    if unknown_modes := set(pooling) - set(get_args(Pooling)):
        raise UserError(
            f"{config.load} has the unsupported pooling mode {', '.join(unknown_modes)}. "
            "Select a supported mode with --pooling."
        )
    if config.seq_length:
        check_sequence_length(
            "--seq-length", config.seq_length, max_positions, position_type, config.load
        )
    default_length = (settings and settings.max_length) or max_positions
    if position_type == "learned_absolute":
        default_length = min(default_length, max_positions)
    default_normalize = bool(settings and settings.normalize)
    return VectorConfig(
        seq_length=config.seq_length or default_length,
        long_texts=config.long_texts,
        pooling=pooling,
        normalize=config.normalize or (default_normalize and not config.no_normalize),
        prompt=_resolve_prompt(config, settings),
        pools_prompt=settings is None or settings.include_prompt,
        lower_case=bool(settings and settings.lower_case),
        drops_endoftext=settings is None,
    )


def _check_support(name: str, settings: SentenceSettings) -> None:
    if settings.other_modules:
        raise UserError(
            f"{name} has the unsupported sentence-transformers module(s) "
            f"{', '.join(settings.other_modules)}. The supported modules are one Transformer and "
            "one Pooling, followed by any of Dense, LayerNorm, Dropout and Normalize."
        )
    if settings.unsupported_settings:
        raise UserError(
            f"{name} has unsupported sentence-transformers settings: "
            f"{'; '.join(settings.unsupported_settings)}."
        )


def _resolve_prompt(config: EmbedderConfig, settings: SentenceSettings | None) -> str:
    if config.prompt is not None:
        return config.prompt
    prompts = settings.prompts if settings else {}
    if config.prompt_name is not None and config.prompt_name not in prompts:
        raise UserError(
            f"--prompt-name {config.prompt_name} is unknown: {config.load} defines "
            f"{', '.join(prompts) or 'no prompts'}. Use --prompt to pass the prefix directly."
        )
    return prompts.get(config.prompt_name or (settings and settings.default_prompt) or "") or ""
