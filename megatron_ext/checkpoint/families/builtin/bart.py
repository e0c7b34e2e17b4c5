"""BART (Lewis et al. 2020): a post-norm encoder-decoder whose stacks have their own positions."""

from torch import Tensor

from megatron_ext.base.model_config import ModelConfig
from megatron_ext.checkpoint.families.config_keys import (
    GENERATION_SETTING,
    Alias,
    Computed,
    Implemented,
    Rejected,
    UnsupportedConfigError,
)
from megatron_ext.checkpoint.families.family import Family, Head, Json
from megatron_ext.checkpoint.families.weight_names import Fused, WeightNames, expand_block_names
from megatron_ext.checkpoint.lazy_tensor import LazyTensor

_BLOCK_NAMES: WeightNames = {
    "attention_norm": "self_attn_layer_norm",
    "qkv": Fused(tuple(f"self_attn.{name}_proj" for name in "qkv"), 3, by_head=True),
    "attention_output": "self_attn.out_proj",
    "cross_norm": "encoder_attn_layer_norm",
    "cross_query": "encoder_attn.q_proj",
    "cross_key_value": Fused(("encoder_attn.k_proj", "encoder_attn.v_proj"), 2, by_head=True),
    "cross_output": "encoder_attn.out_proj",
    "mlp_norm": "final_layer_norm",
    "mlp_up": "fc1",
    "mlp_down": "fc2",
}
# The names that BART shares with the families that derive from it.
STACK_NAMES: WeightNames = {
    "words": "model.shared",
    "embeddings.positions": "model.encoder.embed_positions",
    **expand_block_names("encoder", "model.encoder.layers", _BLOCK_NAMES),
    **expand_block_names("decoder", "model.decoder.layers", _BLOCK_NAMES),
}
_STORED_BIAS = "final_logits_bias"  # [1, vocabulary]
_FLAT_BIAS = "final_logits.bias"  # [vocabulary], under a name that the table can express


def _read_fields(values: Json) -> Json:
    for suffix in ("attention_heads", "ffn_dim"):
        key = f"decoder_{suffix}"
        if values[key] != values[f"encoder_{suffix}"]:
            reason = f"it must equal encoder_{suffix}"
            raise UnsupportedConfigError.for_key(key, values[key], reason)
    if not values["decoder_layers"]:
        raise UnsupportedConfigError.for_key("decoder_layers", values["decoder_layers"])
    if values["decoder_start_token_id"] is None:
        reason = "it is the decoder's first input"
        raise UnsupportedConfigError.for_key("decoder_start_token_id", None, reason)
    end_id = values["eos_token_id"]
    return {"pooled_token_id": end_id if isinstance(end_id, int) else None}


def _write_keys(config: ModelConfig) -> Json:
    return {
        "decoder_attention_heads": config.num_attention_heads,
        "decoder_ffn_dim": config.mlp_size,
        "activation_dropout": config.get_dropout("mlp_activation"),
        "classifier_dropout": config.get_dropout("classifier"),
        "decoder_start_token_id": config.decoder_start_id or 0,
        **({} if config.pooled_token_id is None else {"eos_token_id": config.pooled_token_id}),
        "is_encoder_decoder": True,
    }


def _import_output_bias(weights: dict[str, LazyTensor], values: Json) -> None:
    """Flatten the output bias, or remove it if it is zero, as in the published models."""
    if _STORED_BIAS in weights and (bias := weights.pop(_STORED_BIAS).read()).any():
        weights[_FLAT_BIAS] = LazyTensor.from_tensor(bias.flatten())


def _export_output_bias(tensors: dict[str, Tensor], head: Head) -> None:
    if head.kind == "glm":
        words = tensors["model.shared.weight"]
        tensors[_STORED_BIAS] = tensors.pop(_FLAT_BIAS, words.new_zeros(len(words)))[None]


BART = Family(
    model_type="bart",
    base_model_prefix="model",
    config_keys={
        "vocab_size": Implemented("vocab_size", 50265),
        "d_model": Implemented("hidden_size", 1024),
        "max_position_embeddings": Implemented("max_position_embeddings", 1024),
        "encoder_layers": Implemented("num_layers", 12),
        "decoder_layers": Implemented("decoder_num_layers", 12),
        "encoder_attention_heads": Implemented("num_attention_heads", 16),
        "encoder_ffn_dim": Implemented("ffn_hidden_size", 4096),
        "activation_function": Implemented("activation", "gelu"),
        "scale_embedding": Implemented("scale_embeddings", False),
        "decoder_start_token_id": Implemented("decoder_start_id", 2),
        "dropout": Implemented("hidden_dropout", 0.1),
        "attention_dropout": Implemented("attention_dropout", 0.0),
        "activation_dropout": Implemented("mlp_activation_dropout", 0.0),
        "classifier_dropout": Implemented("classifier_dropout", 0.0),
        "init_std": Implemented("init_method_std", 0.02),
        "eos_token_id": Computed(2),
        "decoder_attention_heads": Computed(16),
        "decoder_ffn_dim": Computed(4096),
        "hidden_size": Alias("d_model"),
        "num_attention_heads": Alias("encoder_attention_heads"),
        "num_hidden_layers": Alias("encoder_layers"),
        "encoder_layerdrop": Rejected(unless=(0.0,)),
        "decoder_layerdrop": Rejected(unless=(0.0,)),
        "is_causal": Rejected(unless=()),  # even null disables the decoder's causal mask
        "tie_word_embeddings": Rejected(unless=(True,)),
        "is_decoder": Rejected(unless=(False,)),
        "forced_eos_token_id": GENERATION_SETTING,
    },
    fixed_fields={
        "post_norm": True,
        "embedding_norm": True,
        "position_offset": 2,
        "separate_decoder_embeddings": True,
        "num_tokentypes": 0,
        "no_lm_head": True,
        "classifier_head": "roberta",
        "classifier_pooling": "last",
        "hidden_dropout_sites": (
            "embeddings",
            "attention_output",
            "mlp_activation",
            "mlp_output",
            "classifier",
        ),
    },
    read_fields=_read_fields,
    write_keys=_write_keys,
    weight_names={
        **STACK_NAMES,
        "embeddings.norm": "model.encoder.layernorm_embedding",
        "decoder.embeddings.positions": "model.decoder.embed_positions",
        "decoder.embeddings.norm": "model.decoder.layernorm_embedding",
    },
    heads=[
        Head(
            class_name="BartForConditionalGeneration",
            module="decoder",
            kind="glm",
            weight_names={"output_bias": _FLAT_BIAS.removesuffix(".bias")},
        ),
        Head(
            class_name="BartForSequenceClassification",
            module="classifier",
            kind="classifier",
            weight_names={
                "pooler": "classification_head.dense",
                "classifier": "classification_head.out_proj",
            },
        ),
        Head(
            class_name="BartForQuestionAnswering",
            module="classifier",
            kind="question_answering",
            weight_names={"classifier": "qa_outputs"},
        ),
    ],
    tied_weights={
        f"{module}.weight": "model.shared.weight"
        for module in ("model.encoder.embed_tokens", "model.decoder.embed_tokens", "lm_head")
    },
    ignored_weights=("encoder.version", "decoder.version"),  # saved by fairseq
    default_label_count=3,
    prepare_import=_import_output_bias,
    finish_export=_export_output_bias,
)
