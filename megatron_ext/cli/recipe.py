"""`--recipe fast`: the settings that reach a given loss soonest, as measured in docs/recipe.md."""

import math
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

from megatron_ext.base.checkpoint_config import CheckpointConfig
from megatron_ext.base.config_values import build_config
from megatron_ext.utils.errors import UserError

# ModernBERT's architecture, so that a BERT exports as ModernBertForMaskedLM.
_ARCHITECTURE = {
    "position_embedding_type": "rope",
    "gated_mlp": True,
    "embedding_norm": True,
    "skip_first_norm": True,
    "disable_bias_linear": True,
    "disable_bias_norm": True,
    "bert_no_binary_head": True,
    "global_attention_every": 3,
}
# A narrow window makes attention find the neighboring tokens within the first steps. The low base
# makes every pair of features rotate measurably within that window.
_WINDOW = {"attention_window": 4, "window_rotary_base": 10.0}
_TRAINING = {
    "hidden_dropout": 0.0,
    "attention_dropout": 0.0,
    "optimizer": "muon",
    "adam_beta1": 0.8,
    "adam_beta2": 0.98,
    "lr_decay_style": "WSD",
}
_MASK_PROB = 0.3
_WARMUP_FRACTION = 0.2
_DECAY_FRACTION = 0.25
# The learning rate was tuned at this hidden size.
_REFERENCE_HIDDEN_SIZE = 64
_REFERENCE_LEARNING_RATE = 1e-2
_LEARNING_RATE_EXPONENT = -0.75
_PRETRAINED_LEARNING_RATE = 1e-4


def with_fast_recipe(arguments: Mapping[str, Any]) -> dict[str, Any]:
    """Return the explicit flags, plus the recipe's values that do not conflict with them."""
    preset: dict[str, Any] = dict(_TRAINING)
    checkpoints = build_config(CheckpointConfig, arguments)
    if not loads_model(checkpoints):
        preset |= _select_architecture(arguments)
    if checkpoints.load and not checkpoints.no_load_optim:
        preset["optimizer"] = _find_stored_optimizer(checkpoints) or preset["optimizer"]
    uses_muon = arguments.get("optimizer", preset["optimizer"]) == "muon"
    if checkpoints.pretrained_checkpoint or checkpoints.finetune:
        preset["lr"] = _PRETRAINED_LEARNING_RATE
    elif (hidden_size := arguments.get("hidden_size", 0)) > 0:
        preset["lr"] = _scale_learning_rate(hidden_size)
    if uses_muon and arguments.get("muon_momentum") != 0:
        preset["muon_nesterov"] = True
    if arguments.get("objective", "palm") == "palm":
        preset["mask_prob"] = _MASK_PROB
    if not arguments.keys() & {"lr_warmup_iters", "lr_warmup_samples"}:
        preset["lr_warmup_fraction"] = _WARMUP_FRACTION
    if arguments.get("lr_decay_style", "WSD") == "WSD":
        preset |= _select_decay(arguments)
    return preset | dict(arguments)


def loads_model(checkpoints: CheckpointConfig) -> bool:
    """Return whether the run takes its architecture from a stored model."""
    if not checkpoints.load:
        return bool(checkpoints.pretrained_checkpoint)
    from megatron_ext.training.resuming import find_origin  # imports torch

    return find_origin(checkpoints).model is not None


def _find_stored_optimizer(checkpoints: CheckpointConfig) -> str | None:
    """Return the optimizer whose state the run resumes, if there is one."""
    from megatron_ext.checkpoint.formats.native import open_native  # imports torch
    from megatron_ext.training.resuming import find_origin

    origin = find_origin(checkpoints)
    if origin.model and origin.resumes:
        with suppress(UserError, OSError):  # start-up reports or skips an unreadable checkpoint
            if run := open_native(Path(origin.model)).run:
                return run.settings.get("optimizer", "adam")
    return None


def _select_architecture(arguments: Mapping[str, Any]) -> dict[str, Any]:
    preset: dict[str, Any] = dict(_ARCHITECTURE)
    if arguments.get("attention_window") in (None, _WINDOW["attention_window"]):
        preset |= _WINDOW
    if "objective" in arguments or arguments.get("bert_binary_head"):
        del preset["bert_no_binary_head"]
    if arguments.get("objective") == "blank-infilling":  # requires learned position embeddings
        del preset["position_embedding_type"]
    if arguments.get("post_norm"):
        del preset["skip_first_norm"]
    if (hidden_size := arguments.get("hidden_size", 0)) > 0:
        # Three matrices of 8/3 x hidden_size have as many parameters as the default MLP's two.
        multiple = 64 if hidden_size >= 384 else 16
        preset["ffn_hidden_size"] = max(1, round(hidden_size * 8 / 3 / multiple)) * multiple
        preset["init_method_std"] = round(math.sqrt(0.4 / hidden_size), 4)
    return preset


def _scale_learning_rate(hidden_size: int) -> float:
    width_factor = (hidden_size / _REFERENCE_HIDDEN_SIZE) ** _LEARNING_RATE_EXPONENT
    learning_rate = _REFERENCE_LEARNING_RATE * width_factor
    return float(f"{learning_rate:.2g}")


def _select_decay(arguments: Mapping[str, Any]) -> dict[str, Any]:
    preset: dict[str, Any] = {"lr_wsd_decay_style": "linear"}
    if arguments.keys() & {"lr_wsd_decay_iters", "lr_wsd_decay_samples"}:
        return preset
    for name in ("lr_decay_iters", "lr_decay_samples", "train_iters", "train_samples"):
        if length := arguments.get(name):
            unit = name.rpartition("_")[2]
            return preset | {f"lr_wsd_decay_{unit}": max(1, int(_DECAY_FRACTION * length))}
    return preset | {"lr_wsd_decay_iters": 1}  # --skip-train requires no run length
