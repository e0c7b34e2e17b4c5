"""Writes a checkpoint's predictions and validation scores, and tracks the best checkpoint."""

import json
import math
from pathlib import Path
from typing import Any

from megatron_ext.checkpoint import directories
from megatron_ext.data.epochs import fingerprint_samples
from megatron_ext.training.monitoring.sinks import replace_non_finite
from megatron_ext.training.task import EvaluationResult, FinetuneSpec
from megatron_ext.utils.files import atomic_write
from megatron_ext.utils.json_values import to_json_value
from megatron_ext.utils.log import get_logger

logger = get_logger(__name__)

PREDICTIONS_FILE = "predictions.jsonl"
SCORES_FILE = "scores.json"


def is_scored(checkpoint: Path) -> bool:
    """Return whether the evaluation results of `checkpoint` are completely written."""
    return _read_scores(checkpoint) is not None


def record_evaluation(checkpoint: Path, result: EvaluationResult, spec: FinetuneSpec) -> None:
    """Write `result` into `checkpoint`, and update the run's best-checkpoint tracker.

    Args:
        checkpoint: The `iter_*` directory that was evaluated.
        result: The checkpoint's validation losses, scores and predictions.
        spec: Provides the validation samples and the metric that selects the best checkpoint.
    """
    loss = result.losses["loss"]
    scores = {
        "loss": loss,
        **result.scores,
        "validation": fingerprint_samples(spec.validation.samples),
    }
    run_directory = checkpoint.parent
    metric = spec.best_by
    restore_best_tracker(run_directory, metric)
    is_best = _is_better_than(
        scores, directories.read_tracker(run_directory, directories.BEST_TRACKER), metric
    )
    with directories.report_write_errors(checkpoint):
        with atomic_write(checkpoint / PREDICTIONS_FILE) as file:
            file.writelines(map(_encode_json_line, result.predictions))
        if is_best:
            iteration = int(checkpoint.name.removeprefix("iter_"))
            directories.write_tracker(run_directory, directories.BEST_TRACKER, iteration)
        # Written last, because its presence means that the evaluation is complete.
        with atomic_write(checkpoint / SCORES_FILE) as file:
            file.write(_encode_json_line(scores))
    logger.info(
        f"Wrote {checkpoint / PREDICTIONS_FILE}. The best checkpoint by {metric} is "
        f"{directories.read_tracker(run_directory, directories.BEST_TRACKER)}."
    )


def restore_best_tracker(run_directory: Path, metric: str) -> None:
    """If the best-checkpoint tracker names no checkpoint, rewrite it from the stored scores."""
    best = directories.read_tracker(run_directory, directories.BEST_TRACKER)
    if best and best.is_dir():
        return
    scores = {
        iteration: values
        for iteration, path in directories.list_native_checkpoints(run_directory).items()
        if (values := _read_scores(path))
    }
    if not scores:
        return
    validation = scores[max(scores)]["validation"]
    best_iteration = max(
        (iteration for iteration in scores if scores[iteration]["validation"] == validation),
        key=lambda iteration: _get_ranking_key(scores[iteration], metric),
    )
    with directories.report_write_errors(run_directory / directories.BEST_TRACKER):
        directories.write_tracker(run_directory, directories.BEST_TRACKER, best_iteration)
    logger.info(f"Rebuilt {directories.BEST_TRACKER}: iteration {best_iteration} is the best.")


def _read_scores(checkpoint: Path) -> dict[str, Any] | None:
    """Return the scores of `checkpoint`, or None if they are absent or damaged."""
    try:
        scores = dict(json.loads((checkpoint / SCORES_FILE).read_bytes()))
    except OSError, TypeError, ValueError:
        return None
    return scores if scores.keys() >= {"loss", "validation"} else None


def _is_better_than(scores: dict[str, Any], best_checkpoint: Path | None, metric: str) -> bool:
    best_scores = _read_scores(best_checkpoint) if best_checkpoint else None
    if best_scores is None:
        return True
    if best_scores["validation"] != scores["validation"]:
        logger.info(
            f"{best_checkpoint} was scored on different validation data, "
            "so it is no longer the best checkpoint."
        )
        return True
    return _get_ranking_key(scores, metric) > _get_ranking_key(best_scores, metric)


def _get_ranking_key(scores: dict[str, Any], metric: str) -> tuple[float, float]:
    """Return a key that is higher for better scores. The loss breaks ties, as when BLEU is 0."""
    scores = replace_non_finite(scores)  # matches the stored form; non-finite values rank last
    loss = math.inf if scores["loss"] is None else scores["loss"]
    score = 0.0 if metric == "loss" else scores.get(metric)
    return -math.inf if score is None else score, -loss


def _encode_json_line(row: dict[str, Any]) -> bytes:
    return (
        json.dumps(replace_non_finite(row), ensure_ascii=False, default=to_json_value).encode()
        + b"\n"
    )
