"""DeBERTa-v2 and v3 (He et al. 2021): BERT with disentangled attention on relative positions."""

from megatron_ext.base.model_config import ModelConfig
from megatron_ext.checkpoint.families.builtin.bert import LAYER_KEYS, create_encoder_names
from megatron_ext.checkpoint.families.classifiers import create_token_heads
from megatron_ext.checkpoint.families.config_keys import (
    Computed,
    Implemented,
    Rejected,
    UnsupportedConfigError,
    format_activation,
    parse_activation,
)
from megatron_ext.checkpoint.families.family import Family, Head, Json
from megatron_ext.checkpoint.families.weight_names import Fused, WeightNames, expand_block_names
from megatron_ext.checkpoint.lazy_tensor import LazyTensor

_TERMS = ("c2p", "p2c")
_ATTENTION_NAMES: WeightNames = {
    "qkv": Fused(
        tuple(f"attention.self.{name}_proj" for name in ("query", "key", "value")), 3, by_head=True
    ),
    "disentangled.key": "attention.self.pos_key_proj",
    "disentangled.query": "attention.self.pos_query_proj",
}
# The masked-LM head's names if `legacy` is false, and the default names that they correspond to.
_LM_HEAD_PREFIXES = {
    "lm_predictions.lm_head.bias": "cls.predictions.bias",
    "lm_predictions.lm_head.": "cls.predictions.transform.",
}


def _create_weight_names(config: ModelConfig) -> WeightNames:
    names = {
        **create_encoder_names("deberta"),
        **expand_block_names("encoder", "deberta.encoder.layer", _ATTENTION_NAMES),
        "encoder.relative_positions": "deberta.encoder.rel_embeddings",
        "encoder.relative_positions.norm": "deberta.encoder.LayerNorm",
        "encoder.blocks.0.convolution": "deberta.encoder.conv.conv",
        "encoder.blocks.0.convolution_norm": "deberta.encoder.conv.LayerNorm",
    }
    if not config.token_types:
        del names["embeddings.types"]
    return names


def _read_fields(values: Json) -> Json:
    hidden_size = values["hidden_size"]
    for key in ("embedding_size", "pooler_hidden_size"):
        if values[key] not in (None, hidden_size):
            raise UnsupportedConfigError.for_key(key, values[key], "it must equal hidden_size")
    if values["attention_head_size"] not in (None, hidden_size // values["num_attention_heads"]):
        reason = "it must be hidden_size / num_attention_heads"
        raise UnsupportedConfigError.for_key(
            "attention_head_size", values["attention_head_size"], reason
        )
    pooler_activation = values["pooler_hidden_act"]
    if pooler_activation != "tanh":
        pooler_activation = parse_activation("pooler_hidden_act", pooler_activation)
    return {
        "head_activation": parse_activation("hidden_act", values["hidden_act"]),
        "classifier_activation": pooler_activation,
        "token_head_dropout": values["hidden_dropout_prob"],
        **_read_position_fields(values),
        **_read_convolution_fields(values),
    }


def _read_position_fields(values: Json) -> Json:
    declared_terms = _parse_options(values["pos_att_type"])
    terms = tuple(term for term in _TERMS if term in declared_terms)
    has_norm = "layer_norm" in _parse_options(values["norm_rel_ebd"])
    is_absolute = values["position_biased_input"]
    if not values["relative_attention"]:
        conflicts = {
            "pos_att_type": terms,
            "norm_rel_ebd": has_norm,
            "position_biased_input": not is_absolute,
        }
        for key, has_conflict in conflicts.items():
            if has_conflict:
                reason = "it requires relative_attention"
                raise UnsupportedConfigError.for_key(key, values[key], reason)
        return {}
    if not terms:
        reason = "relative_attention requires c2p or p2c"
        raise UnsupportedConfigError.for_key("pos_att_type", values["pos_att_type"], reason)
    max_distance = values["max_relative_positions"]
    if max_distance < 1:
        max_distance = values["max_position_embeddings"]
    bucket_count = max(0, values["position_buckets"])
    if bucket_count == 1 or (bucket_count and bucket_count // 2 == max_distance - 1):
        reason = "the logarithmic buckets would have no range"
        raise UnsupportedConfigError.for_key("position_buckets", bucket_count, reason)
    return {
        "position_embedding_type": "learned_absolute" if is_absolute else "relative",
        "disentangled_terms": terms,
        "disentangled_max_distance": max_distance,
        "disentangled_buckets": bucket_count,
        "disentangled_shares_qkv": bool(values["share_att_key"]),
        "disentangled_norm": has_norm,
    }


def _read_convolution_fields(values: Json) -> Json:
    size = values["conv_kernel_size"]
    if size <= 0:
        return {}
    if size % 2 == 0:
        raise UnsupportedConfigError.for_key("conv_kernel_size", size, "it must be odd")
    if values["conv_act"] not in ("tanh", "gelu"):
        reason = "supported: tanh, gelu"
        raise UnsupportedConfigError.for_key("conv_act", values["conv_act"], reason)
    return {"convolution_size": size, "convolution_activation": values["conv_act"]}


def _parse_options(value: str | list[str] | None) -> list[str]:
    """Return the items of a list, or of a string such as "p2c|c2p"."""
    if isinstance(value, str):
        return [item.strip() for item in value.lower().split("|")]
    return value or []


def _write_keys(config: ModelConfig) -> Json:
    activation = config.classifier_activation
    keys = {
        "legacy": True,  # selects the names of the masked-LM head
        "pooler_hidden_act": "tanh" if activation == "tanh" else format_activation(activation),
        "pooler_dropout": config.get_dropout("pooler"),
        "position_biased_input": not (
            config.disentangled_terms and config.position_embedding_type == "relative"
        ),
        "relative_attention": bool(config.disentangled_terms),
    }
    if config.disentangled_terms:
        # The distance is explicit, since a longer context must not change the buckets.
        keys |= {
            "pos_att_type": list(config.disentangled_terms),
            "max_relative_positions": config.disentangled_max_distance,
            "position_buckets": config.disentangled_buckets or -1,
            "share_att_key": config.disentangled_shares_qkv,
            "norm_rel_ebd": "layer_norm" if config.disentangled_norm else "none",
        }
    if config.convolution_size:
        keys |= {
            "conv_kernel_size": config.convolution_size,
            "conv_act": config.convolution_activation,
        }
    return keys


def _select_weights(weights: dict[str, LazyTensor], values: Json) -> None:
    """Remove the pretraining tensors that `transformers` does not load, and rename the LM head."""
    unused_prefixes = ["mask_predictions.", "lm_predictions." if values["legacy"] else "cls."]
    if not values["position_biased_input"]:
        unused_prefixes.append("deberta.embeddings.position_embeddings.")
    for name in list(weights):
        if name.startswith(tuple(unused_prefixes)):
            del weights[name]
    for prefix, default_prefix in _LM_HEAD_PREFIXES.items():
        for name in [name for name in weights if name.startswith(prefix)]:
            weights[default_prefix + name.removeprefix(prefix)] = weights.pop(name)


DEBERTA_V2 = Family(
    model_type="deberta-v2",
    base_model_prefix="deberta",
    config_keys={
        **LAYER_KEYS,
        "vocab_size": Implemented("vocab_size", 128100),
        "hidden_size": Implemented("hidden_size", 1536),
        "num_hidden_layers": Implemented("num_layers", 24),
        "num_attention_heads": Implemented("num_attention_heads", 24),
        "intermediate_size": Implemented("ffn_hidden_size", 6144),
        "type_vocab_size": Implemented("num_tokentypes", 0),
        "layer_norm_eps": Implemented("norm_epsilon", 1e-7),
        "pooler_dropout": Implemented("pooler_dropout", 0.0),
        "cls_dropout": Implemented("classifier_dropout", None),
        "pooler_hidden_act": Computed("gelu"),
        "pooler_hidden_size": Computed(),
        "embedding_size": Computed(),
        "attention_head_size": Computed(),
        "relative_attention": Computed(False),
        "position_biased_input": Computed(True),
        "pos_att_type": Computed(),
        "max_relative_positions": Computed(-1),
        "position_buckets": Computed(-1),
        "share_att_key": Computed(False),
        "norm_rel_ebd": Computed("none"),
        "conv_kernel_size": Computed(0),
        "conv_act": Computed("tanh"),
        "conv_groups": Rejected(unless=(1,)),
        "legacy": Computed(True),
    },
    fixed_fields={"post_norm": True, "embedding_norm": True, "classifier_head": "roberta"},
    read_fields=_read_fields,
    write_keys=_write_keys,
    weight_names=_create_weight_names,
    heads=[
        Head(
            class_name="DebertaV2ForMaskedLM",
            module="lm_head",
            weight_names={
                "lm_head": "cls.predictions",
                "lm_head.dense": "cls.predictions.transform.dense",
                "lm_head.norm": "cls.predictions.transform.LayerNorm",
            },
        ),
        Head(class_name="DebertaV2Model", module="encoder"),
        Head(
            class_name="DebertaV2ForSequenceClassification",
            module="classifier",
            kind="classifier",
            weight_names={"pooler": "pooler.dense", "classifier": "classifier"},
        ),
        *create_token_heads("DebertaV2"),
    ],
    tied_weights={
        "cls.predictions.decoder.weight": "deberta.embeddings.word_embeddings.weight",
        "cls.predictions.decoder.bias": "cls.predictions.bias",
    },
    # v3's pretraining stored the difference from its generator's embeddings under this suffix.
    ignored_weights=("_embeddings._weight",),
    prepare_import=_select_weights,
)
