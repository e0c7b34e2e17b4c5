"""Parsing of blends and of --split, and the division of documents into splits."""

import math
import re
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from megatron_ext.data.indexed.dataset import DocumentRange, IndexedCorpus
from megatron_ext.utils.errors import UserError
from megatron_ext.utils.storage import compute_digest

SPLIT_NAMES = ("training", "validation", "test")


@dataclass(frozen=True)
class Source:
    """One component of a blend: document ranges that are shuffled together."""

    name: str
    weight: float
    ranges: tuple[DocumentRange, ...]

    @property
    def fingerprint(self) -> str:
        """A digest of the content of the source's files, and of its ranges in them."""
        return compute_digest(
            [(item.corpus.fingerprint, item.first, item.stop) for item in self.ranges]
        )


Split = tuple[Source, ...]
# The weight and the paths of each source.
WeightedPaths = list[tuple[float, list[Path]]]


def parse_blend(arguments: Sequence[str]) -> WeightedPaths:
    """Parse the `arguments` of a flag like --data-path: PATH... or WEIGHT PATH WEIGHT PATH...

    Paths without weights form one source, so each contributes in proportion to its size. Sources
    of weight 0 are dropped.
    """
    numbers = [_parse_number(argument) for argument in arguments]
    if all(number is None for number in numbers):
        return [(1.0, [Path(argument) for argument in arguments])] if arguments else []
    weights = [number for number in numbers[::2] if number is not None and 0 <= number < math.inf]
    if len(arguments) != 2 * len(weights) or not any(weights):
        raise UserError(
            f"Cannot parse the data paths {' '.join(arguments)!r}. Pass only paths, or a positive "
            "weight before each path: 0.7 PATH 0.3 PATH."
        )
    pairs = zip(weights, arguments[1::2], strict=True)
    return [(weight, [Path(path)]) for weight, path in pairs if weight]


def parse_split(text: str) -> list[float]:
    """Return the training, validation and test weights in `text`, the value of --split."""
    numbers = [_parse_number(item) for item in re.split(r"\s*[,/]\s*|\s+", text.strip())]
    weights = [number for number in numbers if number is not None and 0 <= number < math.inf]
    if len(weights) != len(numbers) or len(weights) > 3 or not weights[0]:
        raise UserError(
            f"--split {text} must be up to three non-negative weights, of which the first is "
            "positive, such as 969,30,1."
        )
    return weights + [0.0] * (3 - len(weights))


def select_split_ranges(
    parts: Sequence[IndexedCorpus], split_weights: Sequence[float], split_index: int
) -> list[DocumentRange]:
    """Return the contiguous documents of a dataset that belong to one split.

    Each split of non-zero weight gets at least one document, while documents remain.

    Args:
        parts: The parts of the dataset, in order.
        split_weights: The training, validation and test weights.
        split_index: The index of the split in `split_weights`.
    """
    document_count = sum(part.documents for part in parts)
    bounds = [0]
    for index, weight in enumerate(split_weights):
        bound = round(document_count * sum(split_weights[: index + 1]) / sum(split_weights))
        later_split_count = sum(later_weight > 0 for later_weight in split_weights[index + 1 :])
        bound = min(bound, document_count - later_split_count)
        bounds.append(min(document_count, max(bound, bounds[-1] + 1)) if weight else bounds[-1])
    ranges = []
    part_offset = 0
    for part in parts:
        start = max(bounds[split_index] - part_offset, 0)
        stop = min(bounds[split_index + 1] - part_offset, part.documents)
        if start < stop:
            ranges.append(DocumentRange(part, start, stop))
        part_offset += part.documents
    return ranges


def _parse_number(text: str) -> float | None:
    try:
        return float(text)
    except ValueError:
        return None
