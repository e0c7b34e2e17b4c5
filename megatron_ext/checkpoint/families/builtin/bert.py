"""BERT (Devlin et al. 2019): post-norm, with learned positions and token types."""

from megatron_ext.checkpoint.families.classifiers import create_token_heads
from megatron_ext.checkpoint.families.config_keys import (
    Implemented,
    Inert,
    KeyPolicy,
    Rejected,
    parse_activation,
)
from megatron_ext.checkpoint.families.family import Family, Head, Json
from megatron_ext.checkpoint.families.weight_names import Fused, WeightNames, expand_block_names

# The keys that BERT shares with every family that derives from it.
LAYER_KEYS: dict[str, KeyPolicy] = {
    "vocab_size": Implemented("vocab_size", 30522),
    "hidden_size": Implemented("hidden_size", 768),
    "num_hidden_layers": Implemented("num_layers", 12),
    "num_attention_heads": Implemented("num_attention_heads", 12),
    "intermediate_size": Implemented("ffn_hidden_size", 3072),
    "max_position_embeddings": Implemented("max_position_embeddings", 512),
    "hidden_act": Implemented("activation", "gelu"),
    "layer_norm_eps": Implemented("norm_epsilon", 1e-12),
    "initializer_range": Implemented("init_method_std", 0.02),
    "hidden_dropout_prob": Implemented("hidden_dropout", 0.1),
    "attention_probs_dropout_prob": Implemented("attention_dropout", 0.1),
    "embedding_size": Inert("Only disables the check that the heads divide hidden_size."),
    "tie_word_embeddings": Rejected(unless=(True,)),
}
ENCODER_KEYS: dict[str, KeyPolicy] = {
    **LAYER_KEYS,
    "type_vocab_size": Implemented("num_tokentypes", 2),
    "is_decoder": Rejected(unless=(False,)),
    "add_cross_attention": Rejected(unless=(False,)),
    # Only transformers 4 reads this key, but the weights of such a model depend on it.
    "position_embedding_type": Rejected(unless=("absolute",)),
}


def create_encoder_names(
    prefix: str,
    attention_norm: str = "attention.output.LayerNorm",
    mlp_norm: str = "output.LayerNorm",
) -> WeightNames:
    """Return the name table of an encoder whose modules are named as BERT's are.

    Args:
        prefix: The family's `base_model_prefix`.
        attention_norm: The name of the attention sublayer's norm, within a block.
        mlp_norm: The name of the MLP sublayer's norm, within a block.
    """
    qkv_names = tuple(f"attention.self.{name}" for name in ("query", "key", "value"))
    block_names: WeightNames = {
        "qkv": Fused(qkv_names, 3, by_head=True),
        "attention_output": "attention.output.dense",
        "attention_norm": attention_norm,
        "mlp_up": "intermediate.dense",
        "mlp_down": "output.dense",
        "mlp_norm": mlp_norm,
    }
    return {
        "words": f"{prefix}.embeddings.word_embeddings",
        "embeddings.positions": f"{prefix}.embeddings.position_embeddings",
        "embeddings.types": f"{prefix}.embeddings.token_type_embeddings",
        "embeddings.norm": f"{prefix}.embeddings.LayerNorm",
        **expand_block_names("encoder", f"{prefix}.encoder.layer", block_names),
        "encoder.final_norm": f"{prefix}.encoder.ln",
        "pooler": f"{prefix}.pooler.dense",
    }


def create_heads(class_prefix: str) -> list[Head]:
    """Return BERT's heads, for classes whose names start with `class_prefix`."""
    return [
        Head(
            class_name=f"{class_prefix}ForPreTraining",
            module="sentence_head",
            weight_names={"sentence_head": "cls.seq_relationship"},
        ),
        Head(
            class_name=f"{class_prefix}ForMaskedLM",
            module="lm_head",
            weight_names={
                "lm_head": "cls.predictions",
                "lm_head.dense": "cls.predictions.transform.dense",
                "lm_head.norm": "cls.predictions.transform.LayerNorm",
            },
        ),
        Head(class_name=f"{class_prefix}Model", module="encoder"),
        Head(
            class_name=f"{class_prefix}ForSequenceClassification",
            module="classifier",
            kind="classifier",
            weight_names={"classifier": "classifier"},
        ),
        *create_token_heads(class_prefix),
    ]


def _read_fields(values: Json) -> Json:
    return {"head_activation": parse_activation("hidden_act", values["hidden_act"])}


BERT = Family(
    model_type="bert",
    base_model_prefix="bert",
    config_keys=ENCODER_KEYS | {"classifier_dropout": Implemented("classifier_dropout", None)},
    fixed_fields={"post_norm": True, "embedding_norm": True, "classifier_head": "bert"},
    read_fields=_read_fields,
    weight_names=create_encoder_names("bert"),
    heads=create_heads("Bert"),
    tied_weights={
        "cls.predictions.decoder.weight": "bert.embeddings.word_embeddings.weight",
        "cls.predictions.decoder.bias": "cls.predictions.bias",
    },
)
