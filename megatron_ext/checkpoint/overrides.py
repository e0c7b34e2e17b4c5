"""Overrides of a loaded model's config by explicit model flags."""

from dataclasses import replace

from megatron_ext.base.flags import format_flag_name
from megatron_ext.base.model_config import ModelConfig, ModelOverrides
from megatron_ext.checkpoint.architecture import ADJUSTABLE_FIELDS, resolve_config_values
from megatron_ext.utils.errors import UserError


def apply_model_overrides(
    config: ModelConfig, overrides: ModelOverrides, model_name: str
) -> ModelConfig:
    """Return `config` with the dropout and head fields of `overrides`.

    Args:
        config: The stored config.
        overrides: The fields that were set explicitly.
        model_name: The model's path or hub name, for messages.

    Raises:
        UserError: Any other field of `overrides` differs from its stored value.
    """
    stored_values = resolve_config_values(config)
    adjustable = {*ADJUSTABLE_FIELDS, "span_positions"}
    if not (overrides.get("decoder_num_layers") and config.decoder_num_layers):
        adjustable.add("decoder_num_layers")  # An entire decoder is added or dropped like a head.
    changes = {name: value for name, value in overrides.items() if name in adjustable}
    if conflicts := [
        f"{format_flag_name(name)} is {_format_value(stored_values[name])} there, not {value}"
        for name, value in sorted(overrides.items())
        if name not in adjustable and value not in (stored_values[name], getattr(config, name))
    ]:
        raise UserError(
            f"The flags conflict with the architecture of {model_name}: {'; '.join(conflicts)}. "
            "Remove these flags to use the stored values."
        )
    if changes.get("decoder_num_layers") == 0:
        config = config.without_decoder()
    # Pin the token type count, whose default depends on `bert_no_binary_head`.
    return replace(config, num_tokentypes=config.token_types, **changes)


def _format_value(value: object) -> str:
    return "unused" if value is None else str(value)
