"""Infers a file's label set, as ordered classes or regression values, and validates it."""

import math
import re
import shlex
import unicodedata
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import NamedTuple

import numpy as np

from megatron_ext.base.model_config import ProblemType
from megatron_ext.utils.errors import UserError

_NUMBER = re.compile(r"[-+]?(\d+\.?\d*|\.\d+)([eE][-+]?\d+)?")
_DECIMAL_COMMA = re.compile(r"[-+]?\d+,\d+")
_NULL_VALUE = re.compile(r"nan|n/?a|null|-?inf|-|#.+", re.IGNORECASE)  # spreadsheet nulls
_MISSING_MARKER = re.compile(r"-1|-100|-+|\?|nan|#?n/a|<na>|null|\\N", re.IGNORECASE)
# With the labels -1, 0 and 1, -1 is a missing-label marker if its row fraction is below this value.
_MIN_CLASS_FRACTION = 0.05
# Maximum class count listed in a message. Up to this count is accepted regardless of the row count.
_MAX_LISTED_CLASSES = 20
_MAX_REGRESSION_TARGET = 1e15  # its square must fit in fp32


class Row(NamedTuple):
    """One record of a labelled file: its line number, one or two texts, and its label."""

    line: int
    texts: tuple[str, ...]
    label: str  # "" if the row is unlabelled
    label_list: tuple[str, ...] | None = None  # the labels of a labelled row, in a multi-label file


@dataclass(frozen=True)
class Labels:
    """The names of a model's outputs: one per class, or a single name for regression.

    Attributes:
        is_stored: Whether these are a loaded model's labels, rather than a training file's. A
            file's labels are then matched by `create_class_lookup`, as in `infer`.
    """

    names: tuple[str, ...]
    problem_type: ProblemType = "single_label"
    is_stored: bool = False

    @property
    def is_regression(self) -> bool:
        """Whether the task is regression."""
        return len(self.names) == 1 and self.problem_type == "single_label"

    def get_target(self, row: Row, path: Path) -> int | float | np.ndarray:
        """Return a labelled row's class index, its value, or its multi-hot vector.

        Raises:
            UserError: The label is not a known class, or not a number. The message cites `path`.
        """
        context = f"{path}, line {row.line}: the label {_quote_label(row.label)}"
        if self.problem_type == "multi_label":
            target = np.zeros(len(self.names), np.float32)
            target[[self._find_index(label, row, path) for label in row.label_list or ()]] = 1
            return target
        if self.problem_type == "binary":
            number = {"false": "0", "true": "1"}.get(row.label.lower(), row.label)
            if _NUMBER.fullmatch(number) and 0 <= float(number) <= 1:
                return float(number)
            raise UserError(
                f"{context} is not a number from 0 to 1, as --label-type binary requires. Correct "
                "it, list it in --missing-labels, or pass --label-type classes or numbers."
            )
        if self.is_regression:
            if _NUMBER.fullmatch(row.label) and abs(float(row.label)) < _MAX_REGRESSION_TARGET:
                return float(row.label)
            raise UserError(
                f"{context} is not a number such as 3.5, as regression requires. Correct it, or "
                "pass --label-type classes. If it denotes an unlabelled row, list it in "
                "--missing-labels."
            )
        return self._find_index(row.label, row, path)

    def _find_index(self, label: str, row: Row, path: Path) -> int:
        index = self._class_indices.get(_canonicalize_label(label))
        if index is None and self.is_stored:
            # A multi-hot vector must not be read as a list of class indices.
            if not (self.problem_type == "multi_label" and _NUMBER.fullmatch(label)):
                index = self._class_lookup(label)
            if index is None:
                raise UserError(
                    f"{path}, line {row.line}: the label {_quote_label(label)} is not one of the "
                    f"model's: {format_names(self.names)}. Correct the row, or list the label in "
                    "--missing-labels."
                )
        if index is None:
            raise UserError(
                f"{path}, line {row.line}: the label {_quote_label(label)} "
                f"is not in --train-data, which has {format_names(self.names)}. "
                "Correct the row, add training rows with that label, or list it in "
                "--missing-labels."
            )
        return index

    @cached_property
    def _class_lookup(self) -> Callable[[str], int | None]:
        return create_class_lookup(self.names)

    @cached_property
    def _class_indices(self) -> dict[str, int]:
        return {_canonicalize_label(name): index for index, name in enumerate(self.names)}


def create_class_lookup(*name_lists: Sequence[str]) -> Callable[[str], int | None]:
    """Return a function that maps a label to a model's class index, or to None.

    A label is first matched exactly as in training. Labels for models trained elsewhere often
    differ from the class names, so two fallbacks apply that training rejects: a match after case
    and punctuation folding, and, if no class name is numeric, the class index itself.

    Args:
        name_lists: Alternative lists of class names, each in class index order.
    """
    indexed_names = [pair for names in name_lists for pair in enumerate(names)]
    exact_matches = {_canonicalize_label(name): index for index, name in indexed_names}
    has_numeric_names = any(map(_NUMBER.fullmatch, exact_matches))
    indices_as_names = (
        [] if has_numeric_names else [(index, str(index)) for index, _ in indexed_names]
    )
    fuzzy_matches = {_fold_label(name): index for index, name in indices_as_names + indexed_names}

    def find_class_index(label: str) -> int | None:
        if not label:
            return None
        return exact_matches.get(_canonicalize_label(label), fuzzy_matches.get(_fold_label(label)))

    return find_class_index


def find_labels(
    rows: Sequence[Row], path: Path, label_type: str | None, known_labels: tuple[str, ...] = ()
) -> Labels:
    """Infer the label set of a training file. The result does not depend on the row order.

    Args:
        rows: The file's labelled rows.
        path: Path of the training file, used in error messages.
        label_type: The value of --label-type. None infers the type and rejects suspicious labels.
        known_labels: The loaded model's labels. Their order is kept if `rows` has the same set.

    Raises:
        UserError: All rows have one label, or a label is probably a mistake.
    """
    if rows[0].label_list is not None:
        return _find_multi_labels(rows, path, label_type is None, known_labels)
    counts = Counter(_canonicalize_label(row.label) for row in rows)
    if len(counts) == 1:
        raise UserError(
            f"Every row of {path} has the label {_quote_label(rows[0].label)}. Check "
            "--label-key, or add rows with another label."
        )
    has_known_labels = sorted(map(_canonicalize_label, known_labels)) == sorted(counts)
    if label_type is None:
        _reject_totals_rows(rows, path)
        if not has_known_labels:
            _reject_missing_markers(rows, counts, path)
    if (label_type or _infer_label_type(counts, path)) in ("numbers", "binary"):
        names = known_labels if len(known_labels) == 1 else ("score",)
        return Labels(names, "binary" if label_type == "binary" else "single_label")
    if label_type is None:
        _reject_likely_typos(rows, counts, path)
    return Labels(known_labels if has_known_labels else _sort_label_names(rows))


def _find_multi_labels(
    rows: Sequence[Row], path: Path, rejects_typos: bool, known_labels: tuple[str, ...]
) -> Labels:
    single_rows = [row._replace(label=label) for row in rows for label in row.label_list or ()]
    counts = Counter(_canonicalize_label(row.label) for row in single_rows)
    if counts.keys() <= {"0", "1"} and counts.total() > 2 * len(rows):
        raise UserError(
            f"The labels of {path} look like multi-hot vectors. List the names of each row's "
            'labels instead, such as ["card", "refund"].'
        )
    if all(len(row.label_list or ()) <= 1 for row in rows):
        for row in single_rows:
            if re.search("[;|]", row.label):
                raise UserError(
                    f"{path}, line {row.line}: {_quote_label(row.label)} looks like several "
                    "labels. Separate them with commas, or write a JSON list."
                )
    if len(counts) < 2:
        raise UserError(
            f"{path} has {len(counts)} different label(s), but a multi-label classifier needs two "
            "or more. Check --label-key, or use --label-type binary with the labels 0 and 1."
        )
    if rejects_typos:
        _reject_likely_typos(single_rows, counts, path, "multi-label")
    has_known_labels = sorted(map(_canonicalize_label, known_labels)) == sorted(counts)
    names = known_labels if has_known_labels else _sort_label_names(single_rows)
    return Labels(names, "multi_label")


def _sort_label_names(rows: Sequence[Row]) -> tuple[str, ...]:
    """Return the shortest spelling of each label, sorted by value if all are numeric."""
    spellings = sorted({row.label for row in rows}, key=lambda name: (len(name), name))
    names = {_canonicalize_label(name): name for name in reversed(spellings)}
    are_all_numeric = all(map(_NUMBER.fullmatch, names))
    order = sorted(
        names, key=lambda canonical: (float(canonical) if are_all_numeric else 0, canonical)
    )
    return tuple(names[canonical] for canonical in order)


def is_missing_label(label: str, missing_labels: Sequence[str]) -> bool:
    """Return whether `label` is one of --missing-labels, in any spelling of an integer."""
    return any(
        _canonicalize_label(label) == _canonicalize_label(marker) for marker in missing_labels
    )


def looks_like_header(rows: Sequence[Row]) -> bool:
    """Return whether the first row's label is non-numeric and unique, like a column name."""
    first_label = rows[0].label
    other_counts = Counter(row.label for row in rows[1:])
    if not other_counts or first_label in other_counts or _NUMBER.fullmatch(first_label):
        return False
    return all(map(_NUMBER.fullmatch, other_counts)) or min(other_counts.values()) >= 5


def format_names(names: Sequence[str], counts: Sequence[int] = ()) -> str:
    """Format class names for a message, each with its row count if `counts` is passed."""
    entries = [_quote_label(name) for name in names[:_MAX_LISTED_CLASSES]]
    entries = [
        f"{name} ({count:,})" for name, count in zip(entries, counts, strict=False)
    ] or entries
    omitted_count = len(names) - _MAX_LISTED_CLASSES
    return ", ".join(entries) + (f" and {omitted_count:,} more" if omitted_count > 0 else "")


def _infer_label_type(counts: Counter[str], path: Path) -> str:
    """Return "numbers" if most rows are numeric and some are fractional, else "classes".

    A majority suffices, so that a few non-numeric labels in a regression file are reported as
    errors instead of turning every value into a class.
    """
    numbers = [
        label for label in counts if _NUMBER.fullmatch(label) or _DECIMAL_COMMA.fullmatch(label)
    ]
    values = (float(number.replace(",", ".")) for number in numbers)
    has_fraction = any(math.isfinite(value) and value % 1 for value in values)
    if has_fraction and 2 * sum(counts[number] for number in numbers) > counts.total():
        return "numbers"
    if len(counts) > max(_MAX_LISTED_CLASSES, counts.total() / 2):
        raise UserError(
            f"{path} has {len(counts):,} different labels in {counts.total():,} rows. Check "
            "--label-key, or pass --label-type numbers (regression) or --label-type classes."
        )
    return "classes"


def _reject_totals_rows(rows: Sequence[Row], path: Path) -> None:
    """Raise for a row without text whose label is unique, such as a spreadsheet's totals row."""
    labels_with_text = {_canonicalize_label(row.label) for row in rows if any(row.texts)}
    if totals_row := next(
        (row for row in rows if _canonicalize_label(row.label) not in labels_with_text), None
    ):
        raise UserError(
            f"{path}, line {totals_row.line} has no text, and its label "
            f"{_quote_label(totals_row.label)} occurs in no row with text. Delete the line if it "
            "is a totals row, or pass --label-type to keep it."
        )


def _reject_missing_markers(rows: Sequence[Row], counts: Counter[str], path: Path) -> None:
    """Raise for a label that probably denotes an unlabelled row, not a class or a value."""
    for marker in filter(_MISSING_MARKER.fullmatch, counts):
        if _is_likely_marker(marker, counts):
            row = next(row for row in rows if _canonicalize_label(row.label) == marker)
            raise UserError(
                f"{path}, line {row.line}: the label {_quote_label(row.label)}, in "
                f"{counts[marker]:,} of {counts.total():,} rows, usually denotes an unlabelled "
                f"row. Skip those rows with --missing-labels {shlex.quote(row.label)}, or pass "
                "--label-type to train on them."
            )


def _is_likely_marker(marker: str, counts: Counter[str]) -> bool:
    others = [label for label in counts if not _MISSING_MARKER.fullmatch(label)]
    if len(others) < 2 or (marker.startswith("-") and "+" in others):
        return False  # The negative class of a polarity pair: -1 and 1, or - and +.
    if not all(map(_NUMBER.fullmatch, others)):
        return True
    if not _NUMBER.fullmatch(marker):
        return False  # A non-numeric label among numeric ones has its own error message.
    values = sorted(map(float, others))
    if values[0] < 0:
        return False
    if values == [0, 1] and marker == "-1":  # This may be a three-class sentiment scale.
        return counts[marker] < _MIN_CLASS_FRACTION * counts.total()
    is_enumeration = values[0] <= 1 and values[-1] - values[0] == len(values) - 1
    return is_enumeration or any(value % 1 for value in values)


def _reject_likely_typos(
    rows: Sequence[Row], counts: Counter[str], path: Path, label_type: str = "classes"
) -> None:
    """Raise for a near-duplicate of a more frequent label, or a null among numeric labels."""
    non_numeric = [canonical for canonical in counts if not _NUMBER.fullmatch(canonical)]
    has_null_values = len(non_numeric) < len(counts) and all(
        map(_NULL_VALUE.fullmatch, non_numeric)
    )
    most_frequent: dict[str, str] = {}
    for canonical, _ in counts.most_common():
        similar = most_frequent.setdefault(_fold_label(canonical), canonical)
        if similar != canonical or (has_null_values and canonical in non_numeric):
            row = next(row for row in rows if _canonicalize_label(row.label) == canonical)
            if similar != canonical:
                problem = f"is a near-duplicate of {_quote_label(similar)}"
                hint = ""
            else:
                problem = "is a null value among numeric labels"
                hint = " To skip its rows, list it in --missing-labels."
            raise UserError(
                f"{path}, line {row.line}: the label {_quote_label(row.label)} {problem}. Correct "
                f"it, or pass --label-type {label_type} to make it a separate class.{hint}"
            )


def _canonicalize_label(label: str) -> str:
    """Unify equivalent serializations of a label: 1 and 1.0, true and TRUE, NFC and NFD."""
    if label.lower() in ("true", "false"):
        return label.lower()
    return re.sub(r"^(-?\d+)\.0+$", r"\1", unicodedata.normalize("NFC", label))


def _fold_label(label: str) -> str:
    """Canonicalize, and also fold case, character width, a trailing period, and _ to a space."""
    folded = unicodedata.normalize("NFKC", _canonicalize_label(label.strip())).casefold()
    return folded.removesuffix(".").replace("_", " ")


def _quote_label(label: str) -> str:
    return repr(label if len(label) <= 60 else f"{label[:60]}...")
