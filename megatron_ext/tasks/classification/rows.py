"""The prediction row of a text or image classifier."""

from collections.abc import Sequence
from typing import Any

import numpy as np

DEFAULT_THRESHOLD = 0.5


def create_classifier_row(
    logits: np.ndarray,
    labels: Sequence[str],
    problem_type: str,
    threshold: float = DEFAULT_THRESHOLD,
) -> dict[str, Any]:
    """Return the row of one input. `probabilities` and `logits` are in the order of `labels`.

    Args:
        logits: The head's outputs, [labels].
        labels: The name of each output.
        problem_type: "single_label", "multi_label", "binary" or "regression".
        threshold: The probability above which a multi-label classifier predicts a label.
    """
    row: dict[str, Any] = {}
    if problem_type == "multi_label":
        probabilities = compute_sigmoid(logits)
        row["labels"] = [
            labels[index] for index in np.flatnonzero(probabilities > threshold).tolist()
        ]
        row["probabilities"] = probabilities.tolist()
    elif len(labels) == 1:
        row["label"] = labels[0]
        if problem_type == "binary":
            row["score"] = compute_sigmoid(logits).item()
    elif problem_type == "single_label":
        row["label"] = labels[int(logits.argmax())]
        row["probabilities"] = compute_softmax(logits).tolist()
    return row | {"logits": logits.tolist()}


def compute_sigmoid(logits: np.ndarray) -> np.ndarray:
    """Return the sigmoid of `logits` in float64, without overflow."""
    return np.exp(-np.logaddexp(0, -logits.astype(np.float64)))


def compute_softmax(logits: np.ndarray) -> np.ndarray:
    """Return the softmax over the last axis of `logits`, in float64."""
    weights = np.exp(logits.astype(np.float64) - logits.max(-1, keepdims=True))
    return weights / weights.sum(-1, keepdims=True)
