"""BERT pretraining with Megatron's tensor, pipeline and data parallelism."""

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from megatron_ext.cli.finetune_function import finetune
    from megatron_ext.cli.pretrain import pretrain
    from megatron_ext.tasks.embedder.search import open_searcher
    from megatron_ext.tasks.predictor import load_predictor

__all__ = ["finetune", "load_predictor", "open_searcher", "pretrain"]

_MODULES = {
    "finetune": "cli.finetune_function",
    "load_predictor": "tasks.predictor",
    "open_searcher": "tasks.embedder.search",
    "pretrain": "cli.pretrain",
}


def __getattr__(name: str) -> Any:
    # Imported on first use, so that --help and preprocessing do not import torch.
    if name in _MODULES:
        return getattr(importlib.import_module(f"{__name__}.{_MODULES[name]}"), name)
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__})
