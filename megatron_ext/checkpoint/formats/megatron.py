"""Loader for Megatron-LM BERT checkpoints: weight names, arguments and training progress."""

import re
from collections.abc import Mapping
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

from torch import Tensor

from megatron_ext.base.data_config import TokenizerConfig
from megatron_ext.base.flags import format_flag_name
from megatron_ext.base.model_config import ModelConfig, ModelOverrides
from megatron_ext.checkpoint.architecture import Architecture
from megatron_ext.checkpoint.families.weight_names import expand_block_names, to_native_weights
from megatron_ext.checkpoint.formats.megatron_arguments import (
    COPIED_ARGUMENTS,
    list_unsupported_flags,
)
from megatron_ext.checkpoint.formats.megatron_files import read_megatron
from megatron_ext.checkpoint.lazy_tensor import LazyTensor, TensorChunk
from megatron_ext.checkpoint.source import ModelSource, RunState
from megatron_ext.tokenization.loading import load_tokenizer
from megatron_ext.tokenization.tokenizer import Tokenizer
from megatron_ext.utils.errors import UserError
from megatron_ext.utils.log import get_logger

logger = get_logger(__name__)

# Maps native module names to canonical Megatron-LM names. The final norm and LM head have the same
# names in both formats.
_BLOCK_NAMES = {
    "attention_norm": "input_norm",
    "qkv": "self_attention.linear_qkv",
    "attention_output": "self_attention.linear_proj",
    "mlp_norm": "pre_mlp_norm",
    "mlp_up": "mlp.linear_fc1",
    "mlp_down": "mlp.linear_fc2",
}
_MODULE_NAMES = {
    "words": "embedding.word_embeddings",
    "embeddings.positions": "embedding.position_embeddings",
    "embeddings.types": "embedding.tokentype_embeddings",
    **expand_block_names("encoder", "encoder.layers", _BLOCK_NAMES),
    "pooler": "pooler.dense",
    "sentence_head": "binary_head",
}
# Substitutions, applied in order, from every release's weight names to the canonical ones.
_NAME_SUBSTITUTIONS = {
    r"^language_model\.": "",
    r"^transformer\.": "encoder.",
    r"\.attention\.": ".self_attention.",
    r"self_attention\.linear_qkv\.layer_norm_": "input_norm.",
    r"mlp\.linear_fc1\.layer_norm_": "pre_mlp_norm.",
    r"layer_?norm": "norm",
    r"post_attention_norm": "pre_mlp_norm",
    r"query_key_value": "linear_qkv",
    r"self_attention\.dense": "self_attention.linear_proj",
    r"dense_h_to_4h": "linear_fc1",
    r"dense_4h_to_h": "linear_fc2",
    r"^output_layer\.bias": "lm_head.bias",
}
_WORD_EMBEDDING = "embedding.word_embeddings.weight"
_POSITION_EMBEDDING = "embedding.position_embeddings.weight"
_TIED_COPIES = ("word_embeddings_for_head.weight", "output_layer.weight")
_SCHEDULE_ARGUMENTS = (
    *["global_batch_size", "train_iters", "train_samples", "lr", "min_lr", "lr_decay_style"],
    *["lr_decay_iters", "lr_decay_samples"],
    *["lr_warmup_fraction", "lr_warmup_iters", "lr_warmup_samples"],
    *["lr_wsd_decay_iters", "lr_wsd_decay_samples", "lr_wsd_decay_style"],
    *["rampup_batch_size", "step_batch_size_schedule"],
)


def open_megatron(
    directory: Path, tokenizer_config: TokenizerConfig, overrides: ModelOverrides
) -> ModelSource:
    """Open one iteration of a Megatron-LM BERT. Its optimizer state is not read.

    Args:
        directory: An `iter_*` or `release` directory.
        tokenizer_config: The tokenizer, which Megatron-LM does not store.
        overrides: Values for the model fields that the checkpoint does not determine.
    """
    common_state, tensors = read_megatron(directory)
    args = dict(getattr(common_state.get("args"), "__dict__", {}))
    _reject_flags(directory, list_unsupported_flags(args))
    is_legacy = any(name.startswith("language_model.") for name in tensors)
    tensors = {
        _to_canonical_name(name): tensor
        for name, tensor in tensors.items()
        if "_extra_state" not in name
    }
    if not {_WORD_EMBEDDING, "lm_head.bias"} <= tensors.keys():
        raise UserError(
            f"{directory} lacks BERT's word embedding or LM head. Pass a complete BERT checkpoint."
        )
    tokenizer = _load_tokenizer(directory, tokenizer_config, args)
    _check_vocabulary_size(directory, tensors["lm_head.bias"], tokenizer.vocab_size, args)

    fields = dict(overrides) | _read_model_fields(args, tensors, is_legacy)
    fields |= _read_position_fields(directory, args, tensors, is_legacy)
    config = _create_model_config(
        directory, fields | {"vocab_size": tokenizer.vocab_size}, args, is_legacy
    )
    tensors = {name: tensor for name, tensor in tensors.items() if name not in _TIED_COPIES}
    weights = to_native_weights(_MODULE_NAMES, tensors, config)
    for name in ("words.weight", "lm_head.bias"):
        weights[name] = weights[name].slice_rows(0, config.vocab_size)
    version = common_state.get("checkpoint_version") or 0
    if is_legacy and version < 2:
        weights |= {
            name: _reorder_qkv(weight, config.head_size, version)
            for name, weight in weights.items()
            if ".qkv." in name
        }
    return ModelSource(
        name=str(directory),
        architecture=Architecture("bert", config),
        weights=weights,
        open_tokenizer=lambda: tokenizer,
        run=None if directory.name == "release" else _read_run_state(common_state, args),
    )


def _reject_flags(directory: Path, flags: list[str]) -> None:
    if flags:
        raise UserError(
            f"{directory} was trained with {', '.join(flags)}, which "
            f"{'is' if len(flags) == 1 else 'are'} not supported."
        )


def _to_canonical_name(name: str) -> str:
    for pattern, replacement in _NAME_SUBSTITUTIONS.items():
        name = re.sub(pattern, replacement, name)
    return name


def _load_tokenizer(directory: Path, config: TokenizerConfig, args: dict[str, Any]) -> Tokenizer:
    stored_type: Any = args.get("tokenizer_type") or ""
    if stored_type.startswith("BertWordPiece") and not config.tokenizer_type:
        config = replace(config, tokenizer_type=stored_type)
    tokenizer = load_tokenizer(config)
    if tokenizer is None:
        raise UserError(
            f"{directory} is a Megatron-LM checkpoint, which stores no tokenizer. Pass "
            "--vocab-file or --tokenizer-model."
        )
    return tokenizer


def _check_vocabulary_size(
    directory: Path, lm_bias: LazyTensor, vocab_size: int, args: dict[str, Any]
) -> None:
    """Raise `UserError` if `vocab_size` is inconsistent with the row count of `lm_bias`.

    Megatron-LM appends rows for [BOS], [EOS], extra ids and padding. These ids do not occur in
    BERT samples, so their rows are dropped.
    """
    tensor_size = max(args.get("tensor_model_parallel_size", 1), len(lm_bias.chunks))
    multiple = args.get("make_vocab_size_divisible_by", 128) * tensor_size
    if not 0 <= lm_bias.shape[0] - vocab_size < multiple + 2 + args.get("vocab_extra_ids", 0):
        raise UserError(
            f"The tokenizer has {vocab_size} tokens, but the padded vocabulary of {directory} has "
            f"{lm_bias.shape[0]}. Pass the --vocab-file that the model was trained with."
        )


def _read_model_fields(
    args: dict[str, Any], tensors: Mapping[str, LazyTensor], is_legacy: bool
) -> dict[str, Any]:
    """Return the fields of `ModelConfig` that the arguments and the weights' shapes determine."""
    args = {"norm_epsilon": args.get("layernorm_epsilon")} | args
    fields = {name: args[name] for name in COPIED_ARGUMENTS if args.get(name) is not None}
    if is_legacy and args.get("openai_gelu"):  # megatron-core's models store it, but ignore it.
        fields |= {"activation": "gelu_tanh", "head_activation": "gelu_tanh"}
    elif "bias_gelu_fusion" in args:  # The fused kernel computes the tanh approximation.
        fields["activation"] = "gelu_tanh" if args["bias_gelu_fusion"] else "gelu"
    row_counts = {name: tensor.shape[0] for name, tensor in tensors.items()}
    return fields | {
        "num_layers": sum(name.endswith("linear_fc1.weight") for name in tensors),
        "hidden_size": tensors[_WORD_EMBEDDING].shape[1],
        "ffn_hidden_size": row_counts.get("encoder.layers.0.mlp.linear_fc1.weight"),
        "num_tokentypes": row_counts.get("embedding.tokentype_embeddings.weight", 0),
        "bert_no_binary_head": "binary_head.weight" not in tensors,
    }


def _read_position_fields(
    directory: Path, args: dict[str, Any], tensors: Mapping[str, LazyTensor], is_legacy: bool
) -> dict[str, Any]:
    """Return the position encoding that the model had, which `args` alone does not determine.

    Megatron-LM's `pretrain_bert.py` builds megatron-core's BERT with learned positions whatever
    --position-embedding-type is. Only a legacy model can combine them with rotary positions.
    """
    position_type = args.get("position_embedding_type") or "learned_absolute"
    if args.get("use_rotary_position_embeddings"):
        position_type = "rope"
    if _POSITION_EMBEDDING in tensors:
        if is_legacy and position_type == "rope":
            _reject_flags(directory, ["--use-rotary-position-embeddings and learned positions"])
        return {"max_position_embeddings": tensors[_POSITION_EMBEDDING].shape[0]}
    if position_type not in ("learned_absolute", "rope"):
        _reject_flags(directory, [f"--position-embedding-type {position_type}"])
    return {"position_embedding_type": "rope"} if position_type == "rope" else {}


def _create_model_config(
    directory: Path, fields: dict[str, Any], args: dict[str, Any], is_legacy: bool
) -> ModelConfig:
    for name in ("num_attention_heads", "max_position_embeddings"):
        if name not in fields:
            raise UserError(f"{directory} does not store {format_flag_name(name)}. Pass that flag.")
    if "activation" not in fields:
        fields = fields | {"activation": "gelu_tanh" if is_legacy else "gelu"}
        logger.info(f"{directory} does not store --activation. Assuming {fields['activation']}.")
    config = ModelConfig(**fields)
    stored_base = args.get("rotary_base") or config.rotary_base
    is_rotary = config.position_embedding_type == "rope"
    if is_rotary and "rotary_base" not in fields and stored_base != config.rotary_base:
        logger.warning(
            f"{directory} stores --rotary-base {stored_base}, which Megatron-LM's BERT ignores. "
            f"Using {config.rotary_base:g}, as Megatron-LM does. Pass --rotary-base to override it."
        )
    return config


def _reorder_qkv(weight: LazyTensor, head_size: int, version: float) -> LazyTensor:
    """Convert a QKV weight or bias of checkpoint version 0 or 1 to [heads, 3, head size] order.

    Within each tensor-parallel shard, version 0 is [3, heads, head size] and version 1 is
    [heads, head size, 3].
    """

    def read_reordered_rows(shard: TensorChunk, rows: slice) -> Tensor:
        values = shard.read_rows(slice(0, shard.shape[0]))
        if version == 0:
            return values.unflatten(0, (3, -1, head_size)).transpose(0, 1).flatten(0, 2)[rows]
        return values.unflatten(0, (-1, head_size, 3)).transpose(1, 2).flatten(0, 2)[rows]

    chunks = [
        replace(chunk, read_rows=partial(read_reordered_rows, chunk)) for chunk in weight.chunks
    ]
    return replace(weight, chunks=chunks)


def _read_run_state(common_state: dict[str, Any], args: dict[str, Any]) -> RunState | None:
    if not isinstance(iteration := common_state.get("iteration"), int):
        return None
    scheduler = common_state.get("opt_param_scheduler") or common_state.get("lr_scheduler") or {}
    progress = {
        "iteration": iteration,
        # The oldest releases do not count samples.
        "consumed_samples": args.get("consumed_train_samples") or None,
        "scheduled_samples": scheduler.get("num_steps"),
    }
    settings = {name: args[name] for name in _SCHEDULE_ARGUMENTS if name in args}
    if rampup := settings.get("rampup_batch_size"):  # older releases store strings
        settings["rampup_batch_size"] = list(map(int, rampup))
    if settings.get("step_batch_size_schedule"):  # the stored size is then only a placeholder
        settings.pop("global_batch_size", None)
    return RunState(progress=progress, settings=settings, is_megatron=True)
