"""Text generation with an encoder-decoder: greedy decoding, beam search and sampling."""

import importlib
from typing import TYPE_CHECKING, Any

from megatron_ext.base.decoding_config import DecodingConfig, GeneratorConfig

if TYPE_CHECKING:
    from megatron_ext.generation.engine import generate_ids
    from megatron_ext.generation.generator import Generated, TextGenerator
    from megatron_ext.generation.search import Hypothesis
    from megatron_ext.generation.texts import decode_target, encode_sources

__all__ = [
    "DecodingConfig",
    "Generated",
    "GeneratorConfig",
    "Hypothesis",
    "TextGenerator",
    "decode_target",
    "encode_sources",
    "generate_ids",
]
_LAZY_EXPORT_MODULES = {
    "Generated": "generator",
    "Hypothesis": "search",
    "TextGenerator": "generator",
    "decode_target": "texts",
    "encode_sources": "texts",
    "generate_ids": "engine",
}


def __getattr__(name: str) -> Any:
    # These modules import torch, which `files` defers until it has validated the input file.
    if name in _LAZY_EXPORT_MODULES:
        return getattr(importlib.import_module(f"{__name__}.{_LAZY_EXPORT_MODULES[name]}"), name)
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
