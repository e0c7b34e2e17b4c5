"""The Hugging Face model families, one module each, and the interface for defining another."""

from megatron_ext.checkpoint.families.classifiers import create_token_heads
from megatron_ext.checkpoint.families.config_keys import (
    Alias,
    Computed,
    Implemented,
    Inert,
    Rejected,
    UnsupportedConfigError,
    parse_activation,
)
from megatron_ext.checkpoint.families.family import Family, Head
from megatron_ext.checkpoint.families.registry import get_families, register_family
from megatron_ext.checkpoint.families.weight_names import Fused, expand_block_names

__all__ = [
    "Alias",
    "Computed",
    "Family",
    "Fused",
    "Head",
    "Implemented",
    "Inert",
    "Rejected",
    "UnsupportedConfigError",
    "create_token_heads",
    "expand_block_names",
    "get_families",
    "parse_activation",
    "register_family",
]
