"""Text embedding: in memory, or into a directory of HDF5 blocks."""

import importlib
from typing import TYPE_CHECKING, Any

from megatron_ext.base.embedding_config import BlockConfig, EmbedderConfig
from megatron_ext.embedding.reader import Embeddings

if TYPE_CHECKING:
    from megatron_ext.embedding.disk import DiskDataParallelBertEmbedder
    from megatron_ext.embedding.embedder import BertEmbedder
    from megatron_ext.embedding.queries import open_query_embedder

__all__ = [
    "BertEmbedder",
    "BlockConfig",
    "DiskDataParallelBertEmbedder",
    "EmbedderConfig",
    "Embeddings",
    "open_query_embedder",
]
_LAZY_EXPORT_MODULES = {
    "BertEmbedder": "embedder",
    "DiskDataParallelBertEmbedder": "disk",
    "open_query_embedder": "queries",
}


def __getattr__(name: str) -> Any:
    # These modules import torch, so import them lazily: `Embeddings` does not require torch.
    if name in _LAZY_EXPORT_MODULES:
        return getattr(importlib.import_module(f"{__name__}.{_LAZY_EXPORT_MODULES[name]}"), name)
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
