"""Classification and regression metrics. A metric that is undefined is reported as 0."""

import math
from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray


def compute_classification_metrics(
    expected: NDArray, predicted: NDArray, class_count: int
) -> dict[str, float]:
    """Compute accuracy, F1 and the Matthews correlation coefficient.

    With two classes, F1 is that of class 1. With more, it is the macro average over the classes
    that occur in `expected` or `predicted`.

    Args:
        expected: True class index of each sample.
        predicted: Predicted class index of each sample.
        class_count: Number of classes of the model.
    """
    true_positives, predicted_counts, expected_counts = count_class_matches(
        expected, predicted, class_count
    )
    sample_count = len(expected)
    occurrences = expected_counts + predicted_counts
    class_f1 = 2 * true_positives / np.maximum(occurrences, 1)
    mcc_numerator = true_positives.sum() * sample_count - expected_counts @ predicted_counts
    mcc_denominator = math.sqrt(
        (sample_count**2 - expected_counts @ expected_counts)
        * (sample_count**2 - predicted_counts @ predicted_counts)
    )
    return {
        "accuracy": float(true_positives.sum() / sample_count),
        "f1": float(class_f1[1] if class_count == 2 else class_f1[occurrences > 0].mean()),
        "mcc": float(mcc_numerator / mcc_denominator) if mcc_denominator else 0.0,
    }


def compute_f1_scores(
    correct_count: int, predicted_count: int, expected_count: int
) -> dict[str, float]:
    """Compute precision, recall and F1 from the correct, predicted and expected counts."""
    return {
        "precision": float(correct_count / max(predicted_count, 1)),
        "recall": float(correct_count / max(expected_count, 1)),
        "f1": float(2 * correct_count / max(predicted_count + expected_count, 1)),
    }


def compute_class_scores(
    names: Sequence[str], correct: NDArray, predicted: NDArray, expected: NDArray
) -> dict[str, dict[str, float]]:
    """Compute `compute_f1_scores` and the support of each class, from its three counts."""
    return {
        name: compute_f1_scores(*counts) | {"support": int(counts[2])}
        for name, *counts in zip(names, correct, predicted, expected, strict=True)
    }


def count_class_matches(
    expected: NDArray, predicted: NDArray, class_count: int
) -> tuple[NDArray, ...]:
    """Return each class's counts for `compute_class_scores`, from the samples' class indices."""
    return tuple(
        np.bincount(indices, minlength=class_count).astype(float)
        for indices in (expected[expected == predicted], predicted, expected)
    )


def compute_multi_label_metrics(
    expected: NDArray, predicted: NDArray, names: Sequence[str]
) -> tuple[dict[str, float], dict[str, dict[str, float]]]:
    """Compute the overall and the per-label scores from boolean [samples, labels] arrays.

    `macro_f1` averages over all labels, like scikit-learn's with `zero_division=0`.
    """
    counts = [values.sum(0) for values in (expected & predicted, predicted, expected)]
    class_scores = compute_class_scores(names, *counts)
    macro_f1 = float(np.mean([scores["f1"] for scores in class_scores.values()]))
    micro_scores = compute_f1_scores(*(count.sum() for count in counts))
    return micro_scores | {"macro_f1": macro_f1}, class_scores


def compute_binary_metrics(
    is_positive: NDArray, logits: NDArray
) -> tuple[dict[str, float], dict[str, dict[str, float]]]:
    """Compute the overall and the per-class scores from one boolean and one logit per sample."""
    from sklearn.metrics import average_precision_score  # slow to import

    is_defined = is_positive.any() and np.isfinite(logits).all()
    scores = {
        "accuracy": float(np.mean((logits > 0) == is_positive)),
        "average_precision": float(
            average_precision_score(is_positive, logits) if is_defined else 0
        ),
    }
    counts = count_class_matches(is_positive.astype(int), (logits > 0).astype(int), 2)
    return scores, compute_class_scores(("0", "1"), *counts)


def compute_regression_metrics(expected: NDArray, predicted: NDArray) -> dict[str, float]:
    """Compute the Pearson and Spearman correlations of `predicted` with `expected`."""
    return {
        "pearson": _compute_correlation(expected, predicted),
        "spearman": _compute_correlation(_rank_values(expected), _rank_values(predicted)),
    }


def _compute_correlation(first: NDArray, second: NDArray) -> float:
    return float(np.corrcoef(first, second)[0, 1]) if np.ptp(first) and np.ptp(second) else 0.0


def _rank_values(values: NDArray) -> NDArray:
    """Return the 1-based rank of each value. Ties get their average rank."""
    _, inverse_indices, counts = np.unique(values, return_inverse=True, return_counts=True)
    return (counts.cumsum() - (counts - 1) / 2)[inverse_indices]
