"""Traversal of nested dataclasses, dicts, lists and tuples."""

import dataclasses
from collections.abc import Callable
from typing import Any

from torch import Tensor


def map_tensors(tree: Any, function: Callable[[Tensor], Tensor]) -> Any:
    """Return a copy of `tree` with each tensor replaced by `function(tensor)`."""
    if isinstance(tree, Tensor):
        return function(tree)
    if isinstance(tree, dict):
        return {key: map_tensors(value, function) for key, value in tree.items()}
    if isinstance(tree, tuple | list):
        return type(tree)(map_tensors(value, function) for value in tree)
    if dataclasses.is_dataclass(tree) and not isinstance(tree, type):
        return dataclasses.replace(tree, **map_tensors(vars(tree), function))
    return tree


def list_leaves(tree: Any, leaf_type: type) -> list[Any]:
    """Return the instances of `leaf_type` in `tree`, in depth-first order."""
    if isinstance(tree, leaf_type):
        return [tree]
    tree = vars(tree) if dataclasses.is_dataclass(tree) else tree
    children = (
        tree.values() if isinstance(tree, dict) else tree if isinstance(tree, tuple | list) else ()
    )
    return [leaf for child in children for leaf in list_leaves(child, leaf_type)]
