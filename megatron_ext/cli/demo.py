"""The `--demo` preset: a small model that --recipe fast trains in minutes on two CPU cores."""

from collections.abc import Mapping
from typing import Any

from megatron_ext.base.checkpoint_config import CheckpointConfig
from megatron_ext.base.config_values import build_config
from megatron_ext.cli.recipe import loads_model, with_fast_recipe

_MODEL_SIZES = {"num_layers": 2, "hidden_size": 128, "num_attention_heads": 4, "vocab_size": 4096}
_RUN_SETTINGS = {
    "seq_length": 64,
    "micro_batch_size": 16,
    "split": "95,5,0",
    "log_interval": 200,
    "eval_interval": 1000,
    "eval_iters": 10,
}

SENTENCES = (
    "If the key is not found, an exception is [MASK].",
    "The default [MASK] is None.",
    "Return the number [MASK] items in the list.",
    "This method can [MASK] used to read the data.",
)


def with_demo_preset(arguments: Mapping[str, Any]) -> dict[str, Any]:
    """Return the explicit flags, plus the demo's and --recipe fast's values for the others."""
    from megatron_ext.data.demo_corpus import prepare_demo_corpus

    preset: dict[str, Any] = _MODEL_SIZES | _RUN_SETTINGS
    if "objective" in arguments:
        preset["show_samples"] = 1
    if "train_samples" not in arguments:
        preset["train_iters"] = 2000
    if not arguments.keys() & {"data_path", "train_data_path"}:
        preset["data_path"] = [str(prepare_demo_corpus(arguments.get("data_cache_path")))]
    values = with_fast_recipe(preset | dict(arguments))
    if loads_model(build_config(CheckpointConfig, arguments)):
        for name in _MODEL_SIZES.keys() - arguments.keys():
            del values[name]
    return values
