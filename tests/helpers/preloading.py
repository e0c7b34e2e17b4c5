"""Imported last by the fork server, which thereby does each rank's start-up work only once."""

import atexit
import functools
import gc
import importlib.metadata
import pkgutil

import megatron_ext

# These run a command, or import Triton or megatron-core.
_EXCLUDED_PREFIXES = (
    "megatron_ext.__main__",
    "megatron_ext.ops.cuda.",
    "megatron_ext.parallel.megatron_core",
)

for module in pkgutil.walk_packages(megatron_ext.__path__, "megatron_ext."):
    if not module.name.startswith(_EXCLUDED_PREFIXES):
        importlib.import_module(module.name)

# `init_process_group` reads the metadata of all installed packages to find its backends.
importlib.metadata.entry_points = functools.cache(importlib.metadata.entry_points)
importlib.metadata.entry_points(group="torch.distributed.backends")

gc.freeze()  # A collection in a rank would otherwise copy every page that holds an object.
atexit.register(gc.unfreeze)  # Triton reports the objects that are alive at exit.
