"""ViT (Dosovitskiy et al. 2021), for inference. `families.vision` opens it."""

from megatron_ext.checkpoint.families.config_keys import (
    INITIALIZATION,
    Computed,
    Implemented,
    Inert,
    Rejected,
)
from megatron_ext.checkpoint.families.family import Family, Head
from megatron_ext.checkpoint.families.weight_names import Fused, WeightNames, expand_block_names

_QKV_NAMES = tuple(f"attention.attention.{name}" for name in ("query", "key", "value"))
_BLOCK_NAMES: WeightNames = {
    "attention_norm": "layernorm_before",
    "qkv": Fused(_QKV_NAMES, 3, by_head=True),
    "attention_output": "attention.output.dense",
    "mlp_norm": "layernorm_after",
    "mlp_up": "intermediate.dense",
    "mlp_down": "output.dense",
}
_TRAINING_ONLY = Inert("Vision models are not trained.")


def create_encoder_names(prefix: str) -> WeightNames:
    """Return the name table of a ViT encoder whose `base_model_prefix` is `prefix`."""
    return {
        "embeddings": f"{prefix}.embeddings",
        "embeddings.patches": f"{prefix}.embeddings.patch_embeddings.projection",
        **expand_block_names("encoder", f"{prefix}.encoder.layer", _BLOCK_NAMES),
        "encoder.final_norm": f"{prefix}.layernorm",
        "pooler": f"{prefix}.pooler.dense",
    }


def create_heads(class_prefix: str) -> list[Head]:
    """Return ViT's heads, for classes whose names start with `class_prefix`."""
    # The classifier's weights already have their native names.
    return [
        Head(
            class_name=f"{class_prefix}ForImageClassification", module="classifier", kind="vision"
        ),
        Head(class_name=f"{class_prefix}Model", module="encoder", kind="vision"),
    ]


VIT = Family(
    model_type="vit",
    base_model_prefix="vit",
    config_keys={
        "hidden_size": Implemented("hidden_size", 768),
        "num_hidden_layers": Implemented("num_layers", 12),
        "num_attention_heads": Implemented("num_attention_heads", 12),
        "head_dim": Implemented("kv_channels", None),
        "intermediate_size": Implemented("ffn_hidden_size", 3072),
        "hidden_act": Implemented("activation", "gelu"),
        "layer_norm_eps": Implemented("norm_epsilon", 1e-12),
        # `open_vision` reads these four keys.
        "image_size": Computed(224),
        "patch_size": Computed(16),
        "num_channels": Computed(3),
        "qkv_bias": Computed(True),
        "pooler_act": Rejected(unless=("tanh",)),
        "pooler_output_size": Inert("The shape of the pooler's weight determines it."),
        "encoder_stride": Inert("Only the masked image modelling head, which is ignored, uses it."),
        "hidden_dropout_prob": _TRAINING_ONLY,
        "attention_probs_dropout_prob": _TRAINING_ONLY,
        "initializer_range": INITIALIZATION,
    },
    # `ModelConfig` requires both fields, but the model has neither embedding.
    fixed_fields={"vocab_size": 0, "max_position_embeddings": 1},
    weight_names=create_encoder_names("vit"),
    heads=create_heads("ViT"),
    ignored_weights=(".mask_token", "decoder.0.weight", "decoder.0.bias"),  # masked pretraining
)
