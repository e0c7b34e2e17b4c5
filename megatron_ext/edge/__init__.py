"""Sharded inference: a model's layers pipelined across heterogeneous machines."""

import importlib
from typing import Any

_MODULES_BY_EXPORT = {
    "infer": "inference",
    "module_shard_factory": "shards.factory",
    "open_sharded": "shards.factory",
}
__all__ = list(_MODULES_BY_EXPORT)


def __getattr__(name: str) -> Any:
    # Exports are imported lazily, so that `schedule` and `infer --list-models` do not load torch.
    if name in _MODULES_BY_EXPORT:
        return getattr(importlib.import_module(f"{__name__}.{_MODULES_BY_EXPORT[name]}"), name)
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
