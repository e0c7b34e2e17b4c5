"""The schema of `checkpoint.json`: every stored key, and the migrations between format versions.

Each table maps a stored key to the Python field that holds its value. To rename a field, change
only the dict value. A stored key never changes; a new key needs a default in `migrate_manifest`.
"""

import dataclasses
from collections.abc import Mapping
from typing import Any

FORMAT_VERSION = 2
VERSION_KEY = "format"
DIGEST_KEY = "sha256"  # The digest of all the other keys.

MANIFEST_KEYS = {
    "architecture": "architecture",
    "run": "run_state",
    "tokenizer": "tokenizer_digests",
    "sizes": "file_sizes",
    "pieces": "chunks",
}
CHUNK_KEYS = {
    "name": "tensor_name",
    "file": "file_name",
    "dtype": "dtype_name",
    "whole_shape": "global_shape",
    "origin": "offset",
    "shape": "shape",
    "rows_per_crc": "rows_per_checksum",
    "crc32": "checksums",
}
# The training loop defines the keys inside both values.
RUN_STATE_KEYS = {"progress": "progress", "settings": "settings"}
ARCHITECTURE_KEYS = {
    "kind": "kind",
    "config": "config",
    "declared": "declared",
    "half": "half",
    "task": "task",
}
TASK_KEYS = {"name": "name", "settings": "settings"}
# These two records of a split run are stored as lists, in the order of the keys.
SPLIT_MARKER_KEYS = {"layer": "layer", "pairing": "pairing"}
CUT_KEYS = {"method": "method", "layer": "layer", "rank": "rank"}
MODEL_CONFIG_KEYS = {
    "num_layers": "num_layers",
    "hidden_size": "hidden_size",
    "num_attention_heads": "num_attention_heads",
    "max_position_embeddings": "max_position_embeddings",
    "ffn_hidden_size": "ffn_hidden_size",
    "kv_channels": "kv_channels",
    "bert_no_binary_head": "bert_no_binary_head",
    "num_tokentypes": "num_tokentypes",
    "normalization": "normalization",
    "norm_epsilon": "norm_epsilon",
    "post_norm": "post_norm",
    "embedding_norm": "embedding_norm",
    "skip_first_norm": "skip_first_norm",
    "disable_bias_linear": "disable_bias_linear",
    "disable_bias_norm": "disable_bias_norm",
    "activation": "activation",
    "head_activation": "head_activation",
    "gated_mlp": "gated_mlp",
    "position_embedding_type": "position_embedding_type",
    "position_offset": "position_offset",
    "rotary_base": "rotary_base",
    "window_rotary_base": "window_rotary_base",
    "relative_attention_num_buckets": "relative_attention_num_buckets",
    "relative_attention_max_distance": "relative_attention_max_distance",
    "unscaled_attention": "unscaled_attention",
    "attention_window": "attention_window",
    "global_attention_every": "global_attention_every",
    "global_attention_layers": "global_attention_layers",
    "init_method_std": "init_method_std",
    "hidden_dropout": "hidden_dropout",
    "attention_dropout": "attention_dropout",
    "hidden_dropout_sites": "hidden_dropout_sites",
    "attention_dropout_sites": "attention_dropout_sites",
    "embedding_dropout": "embedding_dropout",
    "classifier_dropout": "classifier_dropout",
    "token_head_dropout": "token_head_dropout",
    "span_head_dropout": "span_head_dropout",
    "decoder_num_layers": "decoder_num_layers",
    "untie_embeddings_and_output_weights": "untie_embeddings_and_output_weights",
    "scale_logits": "scale_logits",
    "no_lm_head": "no_lm_head",
    "span_positions": "span_positions",
    "labels": "labels",
    "problem_type": "problem_type",
    "classifier_pooling": "classifier_pooling",
    "classifier_head": "classifier_head",
    "classifier_activation": "classifier_activation",
    "regression_mean": "regression_mean",
    "regression_scale": "regression_scale",
    "cut": "cut",
    "vocab_size": "vocab_size",
    "embedding_size": "embedding_size",
    "scale_embeddings": "scale_embeddings",
    "adds_relative_bias": "adds_relative_bias",
    "disentangled_terms": "disentangled_terms",
    "disentangled_max_distance": "disentangled_max_distance",
    "disentangled_buckets": "disentangled_buckets",
    "disentangled_shares_qkv": "disentangled_shares_qkv",
    "disentangled_norm": "disentangled_norm",
    "convolution_size": "convolution_size",
    "convolution_activation": "convolution_activation",
    "mlp_activation_dropout": "mlp_activation_dropout",
    "pooler_dropout": "pooler_dropout",
    "separate_decoder_embeddings": "separate_decoder_embeddings",
    "has_output_bias": "has_output_bias",
    "decoder_start_id": "decoder_start_id",
    "pooled_token_id": "pooled_token_id",
}

# The values that a format 1 checkpoint implies for the model keys that it may lack.
_FORMAT_1_MODEL_VALUES: dict[str, Any] = {
    # Absent from the earliest checkpoints.
    "relative_attention_num_buckets": 32,
    "relative_attention_max_distance": 128,
    "unscaled_attention": False,
    "decoder_num_layers": 0,
    "untie_embeddings_and_output_weights": False,
    "scale_logits": False,
    "no_lm_head": False,
    "span_positions": False,
    "labels": [],
    "classifier_pooling": "cls",
    "cut": None,
    # Added by format 2.
    "global_attention_layers": [],
    "hidden_dropout_sites": ["embeddings", "attention_output", "mlp_output", "classifier"],
    "attention_dropout_sites": ["attention_weights"],
    "embedding_dropout": None,
    "classifier_dropout": None,
    "classifier_activation": "tanh",
    "regression_mean": 0.0,
    "regression_scale": 1.0,
}

# The values of the model keys that earlier checkpoints of any format lack.
_ADDED_MODEL_VALUES: dict[str, Any] = {
    "problem_type": "single_label",
    "token_head_dropout": None,
    "span_head_dropout": None,
    "embedding_size": None,
    "scale_embeddings": False,
    "adds_relative_bias": False,
    "disentangled_terms": [],
    "disentangled_max_distance": 0,
    "disentangled_buckets": 0,
    "disentangled_shares_qkv": False,
    "disentangled_norm": False,
    "convolution_size": 0,
    "convolution_activation": "tanh",
    "mlp_activation_dropout": None,
    "pooler_dropout": None,
    "separate_decoder_embeddings": False,
    "has_output_bias": False,
    "decoder_start_id": None,
    "pooled_token_id": None,
}


class UnknownKeyError(Exception):
    """A stored record has a key that this release's schema lacks."""


def get_field_values(instance: Any) -> dict[str, Any]:
    """Return the fields of a dataclass instance by name, without copying or converting them."""
    return {field.name: getattr(instance, field.name) for field in dataclasses.fields(instance)}


def encode_record(values: Mapping[str, Any], keys: Mapping[str, str]) -> dict[str, Any]:
    """Return `values` with each field name replaced by its stored key in the table `keys`."""
    if unlisted := values.keys() - keys.values():
        raise TypeError(f"{__name__} has no stored key for {', '.join(sorted(unlisted))}.")
    return {key: values[field_name] for key, field_name in keys.items()}


def decode_record(record: Mapping[str, Any], keys: Mapping[str, str]) -> dict[str, Any]:
    """Return the values of a stored `record` by field name, using the table `keys`.

    Raises:
        UnknownKeyError: `record` has a key that is not in `keys`.
    """
    if unknown := record.keys() - keys.keys():
        raise UnknownKeyError(", ".join(sorted(unknown)))
    return {keys[key]: value for key, value in record.items()}


def encode_list(values: Mapping[str, Any], keys: Mapping[str, str]) -> list[Any]:
    """Like `encode_record`, for a record that is stored as a list."""
    return list(encode_record(values, keys).values())


def decode_list(record: list[Any], keys: Mapping[str, str]) -> dict[str, Any]:
    """Like `decode_record`, for a record that is stored as a list."""
    return dict(zip(keys.values(), record, strict=True))


def migrate_manifest(record: dict[str, Any], version: int) -> dict[str, Any]:
    """Return the content of a `checkpoint.json` of format `version` in the current format."""
    if version == 1:
        architecture = record["architecture"]
        config = architecture["config"]
        # Format 1 derived the head type from these two keys.
        head = "roberta" if config["position_offset"] else "bert"
        head = "modernbert" if config["skip_first_norm"] else head
        config = _FORMAT_1_MODEL_VALUES | {"classifier_head": head} | config
        record = record | {"architecture": {"task": None} | architecture | {"config": config}}
    architecture = record["architecture"]
    config = _ADDED_MODEL_VALUES | architecture["config"]
    return record | {"architecture": architecture | {"config": config}}
