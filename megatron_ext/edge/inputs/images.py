"""The reader of image files and directories."""

import os
from collections.abc import Iterable, Iterator, Sequence
from itertools import batched
from pathlib import Path

import torch

from megatron_ext.edge.inputs.base import BatchLimits, InputItem, InputReader, MicroBatch, Tensors
from megatron_ext.edge.inputs.preprocessing import Preprocessing
from megatron_ext.tasks.classification.labels import create_class_lookup
from megatron_ext.utils.errors import UserError

# Pillow cannot decode HEIC. It is listed so that HEIC files raise an error and are not skipped.
_EXTENSIONS = ".jpg .jpeg .jpe .jfif .png .webp .bmp .gif .tif .tiff .ppm .pgm .avif .heic .heif"


class ImageReader(InputReader):
    """Reads an image, or a directory tree whose top-level subdirectories may name the classes."""

    modality = "images"

    def __init__(self, preprocessing: Preprocessing, labels: Sequence[str] | None) -> None:
        super().__init__(labels)
        self.preprocessing = preprocessing

    def read_items(
        self, path: Path, text_keys: Sequence[str], label_key: str | None
    ) -> Iterator[InputItem]:
        if not path.is_dir():
            if not (path.exists() and _has_image_extension(path)):
                problem = "is not an image" if path.exists() else "does not exist"
                raise UserError(f"{path} {problem}. This model's input is a directory of images.")
            yield InputItem(path, None, path.name)
            return
        class_indices = self._map_subdirectories_to_classes(path)
        image_count = 0
        skipped_count = 0
        last_skipped_path = path
        for file in _walk_files(path, frozenset()):
            if not _has_image_extension(file):
                skipped_count += 1
                last_skipped_path = file
                continue
            image_count += 1
            relative_path = file.relative_to(path)
            target = class_indices.get(relative_path.parts[0])
            yield InputItem(file, target, relative_path.as_posix())
        if not image_count:
            raise UserError(f"{path} contains no images. Recognised extensions: {_EXTENSIONS}.")
        if skipped_count:
            self.warn_once(
                f"Skipped {skipped_count:,} file(s) that are not images, such as "
                f"{last_skipped_path}."
            )

    def create_batches(
        self, items: Iterable[InputItem], limits: BatchLimits
    ) -> Iterator[MicroBatch]:
        for group in batched(items, limits.max_samples, strict=False):
            pixels = [self.preprocessing.load_pixels(Path(item.content)) for item in group]
            yield MicroBatch(
                tensors=(torch.stack(pixels),),
                targets=[item.target for item in group],
                files=[item.relative_path or str(item.content) for item in group],
            )

    def create_random_input(self, batch_size: int, seq_length: int) -> Tensors:
        return (torch.randint(256, (batch_size, *self.preprocessing.shape), dtype=torch.uint8),)

    def _map_subdirectories_to_classes(self, directory: Path) -> dict[str, int]:
        """Map subdirectory names to class indices, or return {} if any name matches no class."""
        names = [name for name in _list_visible_names(directory) if (directory / name).is_dir()]
        if not self.labels:
            return {}
        # ImageNet's directories are WordNet ids, which sort in the order of its labels.
        if len(names) == len(self.labels) and all(map(_is_wordnet_id, names)):
            return {name: index for index, name in enumerate(names)}
        first_synonyms = [label.partition(",")[0] for label in self.labels]
        find_class = create_class_lookup(first_synonyms, self.labels)
        class_indices = {}
        for name in names:
            if (index := find_class(name)) is None:
                self.warn_once(
                    f"Accuracy is not computed: the subdirectory {name} matches none of the "
                    "model's labels."
                )
                return {}
            class_indices[name] = index
        return class_indices


def _is_wordnet_id(name: str) -> bool:
    return name.startswith("n") and name[1:].isdigit()


def _has_image_extension(path: Path) -> bool:
    return path.suffix.lower() in _EXTENSIONS.split()


def _list_visible_names(directory: Path) -> list[str]:
    """Return the sorted entries of `directory`, without hidden files or macOS archive metadata."""
    try:
        names = os.listdir(directory)
    except OSError as error:
        raise UserError(f"Cannot list the directory {directory}: {error.strerror}.") from None
    return sorted(name for name in names if not name.startswith((".", "__MACOSX")))


def _walk_files(directory: Path, ancestors: frozenset[Path]) -> Iterator[Path]:
    """Yield files recursively in name order, following symbolic links except into a cycle."""
    ancestors |= {directory.resolve()}
    for path in map(directory.joinpath, _list_visible_names(directory)):
        if not path.is_dir():
            yield path
        elif path.resolve() not in ancestors:
            yield from _walk_files(path, ancestors)
