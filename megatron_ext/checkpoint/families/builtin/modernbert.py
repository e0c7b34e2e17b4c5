"""ModernBERT (Warner et al. 2024): rotary positions, a gated MLP and sliding-window attention."""

from megatron_ext.base.model_config import ModelConfig
from megatron_ext.checkpoint.families.classifiers import create_token_heads
from megatron_ext.checkpoint.families.config_keys import (
    INITIALIZATION,
    RUNTIME_OPTION,
    TOKEN_ID,
    Computed,
    Implemented,
    Inert,
    Rejected,
    UnsupportedConfigError,
)
from megatron_ext.checkpoint.families.family import Family, Head, Json
from megatron_ext.checkpoint.families.weight_names import Fused, WeightNames, expand_block_names

_FULL = "full_attention"
_SLIDING = "sliding_attention"
_DEFAULT_PERIOD = 3
_BIAS_KEYS = ("attention_bias", "mlp_bias", "classifier_bias")
_BLOCK_NAMES: WeightNames = {
    "qkv": Fused(("attn.Wqkv",), 3, by_head=True),
    "attention_output": "attn.Wo",
    "attention_norm": "attn_norm",
    "mlp_up": Fused(("mlp.Wi",), 2),
    "mlp_down": "mlp.Wo",
    "mlp_norm": "mlp_norm",
}
_PREDICTION_HEAD_NAMES = {"lm_head.dense": "head.dense", "lm_head.norm": "head.norm"}


def _read_fields(values: Json) -> Json:
    for key in _BIAS_KEYS:
        if values[key] != values["attention_bias"]:
            reason = f"{', '.join(_BIAS_KEYS)} must be equal"
            raise UnsupportedConfigError.for_key(key, values[key], reason)
    if values["head_dim"] not in (None, values["hidden_size"] // values["num_attention_heads"]):
        reason = "it must be hidden_size / num_attention_heads"
        raise UnsupportedConfigError.for_key("head_dim", values["head_dim"], reason)
    if values["classifier_pooling"] not in ("cls", "mean"):
        raise UnsupportedConfigError.for_key("classifier_pooling", values["classifier_pooling"])
    return {
        "disable_bias_linear": not values["attention_bias"],
        "disable_bias_norm": not values["norm_bias"],
        **_read_rotary_bases(values),
        **_read_attention_pattern(values),
    }


def _read_rotary_bases(values: Json) -> Json:
    by_layer_type = values["rope_parameters"] or {}
    for layer_type, parameters in by_layer_type.items():
        is_unscaled = layer_type in (_FULL, _SLIDING) and all(
            name == "rope_theta" or (name, value) == ("rope_type", "default")
            for name, value in (parameters or {}).items()
        )
        if not is_unscaled:
            reason = 'each layer type may set only rope_theta and rope_type="default"'
            raise UnsupportedConfigError.for_key("rope_parameters", by_layer_type, reason)

    def get_base(layer_type: str, legacy_key: str) -> float | None:
        return (by_layer_type.get(layer_type) or {}).get("rope_theta") or values[legacy_key]

    if (full_base := get_base(_FULL, "global_rope_theta")) is None:
        raise UnsupportedConfigError.for_key("global_rope_theta", None)
    return {"rotary_base": full_base, "window_rotary_base": get_base(_SLIDING, "local_rope_theta")}


def _read_attention_pattern(values: Json) -> Json:
    """Return the attention window fields. Full-attention blocks are a period or an index list."""
    window = values["sliding_window"]  # per side; overrides the two-sided `local_attention`
    if window is None:
        window = values["local_attention"] // 2
    layer_count = values["num_hidden_layers"]
    declared_period = values["global_attn_every_n_layers"]
    period = declared_period or _DEFAULT_PERIOD
    if layer_types := values["layer_types"]:
        if len(layer_types) != layer_count or not set(layer_types) <= {_FULL, _SLIDING}:
            reason = f"expected {_FULL} or {_SLIDING} for each of {layer_count} layers"
            raise UnsupportedConfigError.for_key("layer_types", layer_types, reason)
        full_layers = [index for index, name in enumerate(layer_types) if name == _FULL]
        # If only block 0 has full attention, every period from `layer_count` on is equivalent.
        period = full_layers[1] if len(full_layers) > 1 else max(layer_count, declared_period or 0)
        if full_layers != list(range(0, layer_count, period)):
            return {"attention_window": window, "global_attention_layers": tuple(full_layers)}
    return {} if period == 1 else {"attention_window": window, "global_attention_every": period}


def _write_keys(config: ModelConfig) -> Json:
    window = config.attention_window
    period = 1 if window is None else config.global_attention_every
    window_base = None if window is None else config.window_rotary_base
    bases = {_FULL: config.rotary_base, _SLIDING: window_base or config.rotary_base}
    return {
        **dict.fromkeys(_BIAS_KEYS, not config.disable_bias_linear),
        "norm_bias": not config.disable_bias_norm,
        "embedding_dropout": config.get_dropout("embeddings"),
        "classifier_dropout": config.get_dropout("classifier"),
        **({} if window is None else {"local_attention": 2 * window}),
        "layer_types": [
            _FULL if config.get_window(layer) is None else _SLIDING
            for layer in range(config.num_layers)
        ],
        "rope_parameters": {
            layer_type: {"rope_type": "default", "rope_theta": base}
            for layer_type, base in bases.items()
        },
        # The same settings, under the keys that transformers 4 reads.
        **({"global_attn_every_n_layers": period} if period else {}),
        "global_rope_theta": bases[_FULL],
        "local_rope_theta": bases[_SLIDING],
    }


MODERNBERT = Family(
    model_type="modernbert",
    base_model_prefix="model",
    config_keys={
        "vocab_size": Implemented("vocab_size", 50368),
        "hidden_size": Implemented("hidden_size", 768),
        "num_hidden_layers": Implemented("num_layers", 22),
        "num_attention_heads": Implemented("num_attention_heads", 12),
        "intermediate_size": Implemented("ffn_hidden_size", 1152),
        "max_position_embeddings": Implemented("max_position_embeddings", 8192),
        "hidden_activation": Implemented("activation", "gelu"),
        "classifier_activation": Implemented("head_activation", "gelu"),
        "classifier_pooling": Implemented("classifier_pooling", "cls"),
        "norm_eps": Implemented("norm_epsilon", 1e-5),
        "initializer_range": Implemented("init_method_std", 0.02),
        "mlp_dropout": Implemented("hidden_dropout", 0.0),
        "attention_dropout": Implemented("attention_dropout", 0.0),
        "embedding_dropout": Implemented("embedding_dropout", 0.0),
        "classifier_dropout": Implemented("classifier_dropout", 0.0),
        **dict.fromkeys((*_BIAS_KEYS, "norm_bias"), Computed(False)),
        "head_dim": Computed(),
        "layer_types": Computed(),
        "global_attn_every_n_layers": Computed(is_inherited=False),
        "local_attention": Computed(128),
        "sliding_window": Computed(is_inherited=False),
        "rope_parameters": Computed(),
        "global_rope_theta": Computed(160000.0),
        "local_rope_theta": Computed(10000.0),
        "rope_theta": Inert("Each layer type has its own base, or the default one."),
        "rope_scaling": Rejected(),
        "partial_rotary_factor": Rejected(unless=(None, 1.0)),
        "decoder_bias": Rejected(unless=(True,)),
        "tie_word_embeddings": Rejected(unless=(True,)),
        "cls_token_id": TOKEN_ID,
        "initializer_cutoff_factor": INITIALIZATION,
        "deterministic_flash_attn": RUNTIME_OPTION,
        "reference_compile": RUNTIME_OPTION,
        "sparse_prediction": RUNTIME_OPTION,
        "sparse_pred_ignore_index": RUNTIME_OPTION,
    },
    fixed_fields={
        "position_embedding_type": "rope",
        "embedding_norm": True,
        "skip_first_norm": True,
        "gated_mlp": True,
        "num_tokentypes": 0,
        "classifier_head": "modernbert",
        "hidden_dropout_sites": ("embeddings", "mlp_activation", "classifier"),
        "attention_dropout_sites": ("attention_weights", "attention_output"),
    },
    read_fields=_read_fields,
    write_keys=_write_keys,
    weight_names={
        "words": "model.embeddings.tok_embeddings",
        "embeddings.norm": "model.embeddings.norm",
        **expand_block_names("encoder", "model.layers", _BLOCK_NAMES),
        "encoder.final_norm": "model.final_norm",
    },
    heads=[
        Head(
            class_name="ModernBertForMaskedLM",
            module="lm_head",
            weight_names={"lm_head": "decoder", **_PREDICTION_HEAD_NAMES},
        ),
        Head(class_name="ModernBertModel", module="encoder"),
        Head(
            class_name="ModernBertForSequenceClassification",
            module="classifier",
            kind="classifier",
            weight_names={"classifier": "classifier", **_PREDICTION_HEAD_NAMES},
        ),
        *create_token_heads("ModernBert", _PREDICTION_HEAD_NAMES, span_layer="classifier"),
    ],
    tied_weights={"decoder.weight": "model.embeddings.tok_embeddings.weight"},
)
