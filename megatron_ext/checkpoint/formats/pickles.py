"""A restricted unpickler for foreign checkpoints, which never runs code that a pickle names."""

import io
import pickle
import tarfile
import zipfile
from collections import OrderedDict
from collections.abc import Callable, Mapping
from functools import cache
from pathlib import Path
from types import SimpleNamespace
from typing import IO, Any

import torch
from torch import Tensor

from megatron_ext.checkpoint.lazy_tensor import report_read_errors

_ALLOWED_GLOBALS: dict[tuple[str, str], Any] = {
    ("collections", "OrderedDict"): OrderedDict,
    ("torch", "Size"): torch.Size,
    ("torch._utils", "_rebuild_tensor_v2"): torch._utils._rebuild_tensor_v2,
    ("torch._utils", "_rebuild_parameter"): torch._utils._rebuild_parameter,
    **{
        ("torch", name): value
        for name, value in vars(torch).items()
        if isinstance(value, torch.dtype)
    },
}


class PickleStub:
    """Replaces any class or function outside `_ALLOWED_GLOBALS`, and keeps its pickled state."""

    def __init__(self, *arguments: Any, **options: Any) -> None:
        pass

    def __setstate__(self, state: Any) -> None:
        vars(self).update(state if isinstance(state, dict) else {"state": state})

    def _discard_items(self, *items: Any) -> None:
        """Ignore the items with which a pickle fills a container."""

    __call__ = __setitem__ = append = extend = _discard_items


class _RestrictedUnpickler(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> Any:
        # A new subclass for each lookup, because a pickle can also set a class's attributes.
        return _ALLOWED_GLOBALS.get((module, name)) or type("PickleStub", (PickleStub,), {})


def load_pickle(file: IO[bytes], **options: Any) -> Any:
    """Like `pickle.load`, with a `PickleStub` in place of every global that is not allowed."""
    return _RestrictedUnpickler(file, **options).load()


def load_torch_file(path: Path) -> Any:
    """Load a `torch.save` file. Tensors are memory-mapped, except in the pre-1.6 format."""
    with report_read_errors(path):
        return _load_restricted(path)


def load_torch_record(path: Path, offset: int, length: int) -> Any:
    """Load the `torch.save` output that occupies `length` bytes at `offset` in a larger file."""
    with report_read_errors(path), path.open("rb") as file:
        file.seek(offset)
        return _load_restricted(io.BytesIO(file.read(length)))


def _load_restricted(source: Path | io.BytesIO) -> Any:
    if is_zip := zipfile.is_zipfile(source):
        with zipfile.ZipFile(source) as archive:
            is_unsafe = any(name.endswith("constants.pkl") for name in archive.namelist())
    else:
        is_unsafe = tarfile.is_tarfile(_rewind_buffer(source))
    if is_unsafe:  # torch opens TorchScript and tar archives with its own unpickler.
        raise ValueError("it is a TorchScript or tar archive, not a state dict")
    pickle_module = SimpleNamespace(
        __name__=__name__, Unpickler=_RestrictedUnpickler, load=load_pickle
    )
    use_mmap = is_zip and isinstance(source, Path)
    return torch.load(
        _rewind_buffer(source), "cpu", pickle_module, weights_only=False, mmap=use_mmap
    )


def _rewind_buffer(source: Path | io.BytesIO) -> Path | io.BytesIO:
    if isinstance(source, io.BytesIO):
        source.seek(0)
    return source


def flatten_tensors(nested: Mapping[Any, Any], prefix: str = "") -> dict[str, Tensor]:
    """Return the tensors in `nested` dicts by dotted name, and drop all other values."""
    tensors: dict[str, Tensor] = {}
    for key, value in nested.items():
        if isinstance(value, Mapping):
            tensors |= flatten_tensors(value, f"{prefix}{key}.")
        elif isinstance(value, Tensor):
            tensors[f"{prefix}{key}"] = value
    return tensors


def create_torch_file_loader() -> Callable[[Path], dict[str, Tensor]]:
    """Return a function that loads a file's tensors, and caches files that cannot be mapped."""

    def load_tensors(path: Path) -> dict[str, Tensor]:
        return flatten_tensors(load_torch_file(path))

    load_cached = cache(load_tensors)
    return lambda path: load_tensors(path) if zipfile.is_zipfile(path) else load_cached(path)
