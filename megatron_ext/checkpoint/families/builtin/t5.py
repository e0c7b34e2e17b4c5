"""T5 (Raffel et al. 2020), and v1.1 and Flan-T5, which have a gated MLP and an untied output."""

from megatron_ext.base.model_config import ModelConfig
from megatron_ext.checkpoint.families.config_keys import (
    INITIALIZATION,
    Alias,
    Computed,
    Implemented,
    Inert,
    Rejected,
    format_activation,
    parse_activation,
)
from megatron_ext.checkpoint.families.family import Family, Head, Json
from megatron_ext.checkpoint.families.weight_names import Fused, WeightNames, expand_block_names

_SELF_ATTENTION_NAMES: WeightNames = {
    "attention_norm": "layer.0.layer_norm",
    "qkv": Fused(tuple(f"layer.0.SelfAttention.{name}" for name in "qkv"), 3, by_head=True),
    "attention_output": "layer.0.SelfAttention.o",
}
_CROSS_ATTENTION_NAMES: WeightNames = {
    "cross_norm": "layer.1.layer_norm",
    "cross_query": "layer.1.EncDecAttention.q",
    "cross_key_value": Fused(
        tuple(f"layer.1.EncDecAttention.{name}" for name in "kv"), 2, by_head=True
    ),
    "cross_output": "layer.1.EncDecAttention.o",
}


def _create_weight_names(config: ModelConfig) -> WeightNames:
    names: dict[str, str | Fused] = {"words": "shared", "output": "lm_head"}
    stacks = [("encoder", {}, "layer.1"), ("decoder", _CROSS_ATTENTION_NAMES, "layer.2")]
    for stack, cross_attention_names, mlp_sublayer in stacks:
        mlp = f"{mlp_sublayer}.DenseReluDense"
        block_names: WeightNames = {
            **_SELF_ATTENTION_NAMES,
            **cross_attention_names,
            "mlp_norm": f"{mlp_sublayer}.layer_norm",
            "mlp_up": Fused((f"{mlp}.wi_0", f"{mlp}.wi_1"), 2) if config.gated_mlp else f"{mlp}.wi",
            "mlp_down": f"{mlp}.wo",
        }
        names |= expand_block_names(stack, f"{stack}.block", block_names)
        names[f"{stack}.final_norm"] = f"{stack}.final_layer_norm"
        first_attention = f"{stack}.block.0.layer.0.SelfAttention"
        names[f"{stack}.relative_positions"] = f"{first_attention}.relative_attention_bias"
    return names


def _read_fields(values: Json) -> Json:
    # `feed_forward_proj` sets the defaults of `dense_act_fn` and `is_gated_act`.
    projection = values["feed_forward_proj"]
    if values["dense_act_fn"] is not None:
        activation = parse_activation("dense_act_fn", values["dense_act_fn"])
    elif projection == "gated-gelu":
        activation = "gelu_tanh"
    else:
        activation = parse_activation("feed_forward_proj", projection.removeprefix("gated-"))
    is_gated = values["is_gated_act"]
    # transformers 5 saves every T5 as tied, and identifies an untied one by its unscaled output.
    is_declared_tied = values["tie_word_embeddings"] is not False
    is_scaled = values["scale_decoder_outputs"]
    is_scaled = is_declared_tied if is_scaled is None else is_scaled
    return {
        "decoder_num_layers": values["num_decoder_layers"] or values["num_layers"],
        "gated_mlp": projection.startswith("gated-") if is_gated is None else is_gated,
        "activation": activation,
        "attention_dropout": values["dropout_rate"],
        "scale_logits": is_scaled,
        "untie_embeddings_and_output_weights": not (is_declared_tied and is_scaled),
    }


def _write_keys(config: ModelConfig) -> Json:
    activation = format_activation(config.activation, ["gelu_new"])
    projection = activation
    if config.gated_mlp:
        projection = "gated-gelu" if activation == "gelu_new" else f"gated-{activation}"
    return {
        "num_decoder_layers": config.decoder_num_layers,
        "feed_forward_proj": projection,
        "dense_act_fn": activation,
        "is_gated_act": config.gated_mlp,
        "tie_word_embeddings": not config.untie_embeddings_and_output_weights,
        "scale_decoder_outputs": config.scale_logits,
        "is_encoder_decoder": True,
    }


T5 = Family(
    model_type="t5",
    base_model_prefix="encoder",
    config_keys={
        "vocab_size": Implemented("vocab_size", 32128),
        "d_model": Implemented("hidden_size", 512),
        "d_kv": Implemented("kv_channels", 64),
        "d_ff": Implemented("ffn_hidden_size", 2048),
        "num_layers": Implemented("num_layers", 6),
        "num_heads": Implemented("num_attention_heads", 8),
        "n_positions": Implemented("max_position_embeddings", 512),
        "relative_attention_num_buckets": Implemented("relative_attention_num_buckets", 32),
        "relative_attention_max_distance": Implemented("relative_attention_max_distance", 128),
        "dropout_rate": Implemented("hidden_dropout", 0.1),
        "layer_norm_epsilon": Implemented("norm_epsilon", 1e-6),
        "num_decoder_layers": Computed(),
        "feed_forward_proj": Computed("relu"),
        "dense_act_fn": Computed(),
        "is_gated_act": Computed(),
        "tie_word_embeddings": Computed(),
        "scale_decoder_outputs": Computed(),
        "hidden_size": Alias("d_model"),
        "head_dim": Alias("d_kv"),
        "num_attention_heads": Alias("num_heads"),
        "num_hidden_layers": Alias("num_layers"),
        "is_causal": Rejected(unless=()),  # even null disables the decoder's causal mask
        "decoder_start_token_id": Inert("A generation setting: it selects the decoder's input."),
        "is_decoder": Inert("The model class sets it for each stack."),
        "classifier_dropout": Inert(
            "Only T5's classification heads, which are not loaded, use it."
        ),
        "initializer_factor": INITIALIZATION,
    },
    fixed_fields={
        "normalization": "RMSNorm",
        "position_embedding_type": "relative",
        "disable_bias_linear": True,
        "unscaled_attention": True,
        "num_tokentypes": 0,
        "no_lm_head": True,
        "classifier_head": "bert",  # for fine-tuning the encoder; no class of T5 has this head
        "hidden_dropout_sites": (
            "embeddings",
            "attention_output",
            "mlp_activation",
            "mlp_output",
            "final_norm",
            "classifier",
        ),
    },
    read_fields=_read_fields,
    write_keys=_write_keys,
    weight_names=_create_weight_names,
    heads=[
        Head(class_name="T5ForConditionalGeneration", module="decoder", kind="glm"),
        # A stored T5EncoderModel opens as an encoder-decoder whose decoder has no weights.
        Head(class_name="T5EncoderModel", module="encoder", kind="glm"),
        Head(class_name="T5EncoderModel", module="encoder"),
    ],
    tied_weights={
        f"{module}.weight": "shared.weight"
        for module in ("encoder.embed_tokens", "decoder.embed_tokens", "lm_head")
    },
    # The first releases saved this tensor, which `transformers` does not read.
    ignored_weights=("EncDecAttention.relative_attention_bias.weight",),
)
