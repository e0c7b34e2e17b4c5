"""Registry of the optimizers that --optimizer selects. This module does not import torch."""

from collections.abc import Callable
from typing import TYPE_CHECKING

from megatron_ext.base.flags import Config
from megatron_ext.base.training_config import MuonConfig

if TYPE_CHECKING:
    from megatron_ext.optim.optimizer import Optimizer

# Built-in optimizers are stored as "module:Class" strings and imported on first use.
_OPTIMIZERS: dict[str, tuple[type[Config] | None, type[Optimizer] | str]] = {
    "adam": (None, "megatron_ext.optim.adamw:AdamW"),
    "muon": (MuonConfig, "megatron_ext.optim.muon:Muon"),
}


def register_optimizer[OptimizerT: Optimizer](
    name: str, config_type: type[Config] | None = None
) -> Callable[[type[OptimizerT]], type[OptimizerT]]:
    """Return a class decorator that makes an `Optimizer` available as `--optimizer NAME`.

    Args:
        name: The value of --optimizer.
        config_type: Config class of the optimizer's flags. Its instance becomes `self.options`.
    """

    def add_optimizer(optimizer_type: type[OptimizerT]) -> type[OptimizerT]:
        if name in _OPTIMIZERS:
            raise ValueError(f"An optimizer named {name!r} is already registered.")
        _OPTIMIZERS[name] = (config_type, optimizer_type)
        return optimizer_type

    return add_optimizer


def get_optimizer_config_types() -> dict[str, type[Config] | None]:
    """Return each registered optimizer's config class, by name."""
    return {name: config_type for name, (config_type, _) in _OPTIMIZERS.items()}


def get_optimizer_type(name: str) -> type[Optimizer]:
    from pkgutil import resolve_name  # deferred to keep --help fast

    _, optimizer_type = _OPTIMIZERS[name]
    return resolve_name(optimizer_type) if isinstance(optimizer_type, str) else optimizer_type
