"""ERNIE, as a model family that is defined outside the package."""

from megatron_ext.checkpoint.families import (
    Family,
    Fused,
    Head,
    Implemented,
    Inert,
    Rejected,
    create_token_heads,
    expand_block_names,
    parse_activation,
    register_family,
)
from megatron_ext.cli.main import main

BLOCK_NAMES = {
    "qkv": Fused(
        ("attention.self.query", "attention.self.key", "attention.self.value"), 3, by_head=True
    ),
    "attention_output": "attention.output.dense",
    "attention_norm": "attention.output.LayerNorm",
    "mlp_up": "intermediate.dense",
    "mlp_down": "output.dense",
    "mlp_norm": "output.LayerNorm",
}

ERNIE = Family(
    model_type="ernie",
    base_model_prefix="ernie",
    config_keys={
        "vocab_size": Implemented("vocab_size", 30522),
        "hidden_size": Implemented("hidden_size", 768),
        "num_hidden_layers": Implemented("num_layers", 12),
        "num_attention_heads": Implemented("num_attention_heads", 12),
        "intermediate_size": Implemented("ffn_hidden_size", 3072),
        "max_position_embeddings": Implemented("max_position_embeddings", 512),
        "type_vocab_size": Implemented("num_tokentypes", 2),
        "hidden_act": Implemented("activation", "gelu"),
        "layer_norm_eps": Implemented("norm_epsilon", 1e-12),
        "initializer_range": Implemented("init_method_std", 0.02),
        "hidden_dropout_prob": Implemented("hidden_dropout", 0.1),
        "attention_probs_dropout_prob": Implemented("attention_dropout", 0.1),
        "classifier_dropout": Implemented("classifier_dropout", None),
        "use_task_id": Rejected(unless=(False,)),
        "is_decoder": Rejected(unless=(False,)),
        "add_cross_attention": Rejected(unless=(False,)),
        "tie_word_embeddings": Rejected(unless=(True,)),
        "task_type_vocab_size": Inert("Applies only with use_task_id, which is rejected."),
        "embedding_size": Inert("Only disables the check that the heads divide hidden_size."),
    },
    fixed_fields={"post_norm": True, "embedding_norm": True, "classifier_head": "bert"},
    read_fields=lambda values: {
        "head_activation": parse_activation("hidden_act", values["hidden_act"])
    },
    weight_names={
        "words": "ernie.embeddings.word_embeddings",
        "embeddings.positions": "ernie.embeddings.position_embeddings",
        "embeddings.types": "ernie.embeddings.token_type_embeddings",
        "embeddings.norm": "ernie.embeddings.LayerNorm",
        **expand_block_names("encoder", "ernie.encoder.layer", BLOCK_NAMES),
        "pooler": "ernie.pooler.dense",
    },
    heads=[
        Head(
            class_name="ErnieForMaskedLM",
            module="lm_head",
            weight_names={
                "lm_head": "cls.predictions",
                "lm_head.dense": "cls.predictions.transform.dense",
                "lm_head.norm": "cls.predictions.transform.LayerNorm",
            },
        ),
        Head(class_name="ErnieModel", module="encoder"),
        Head(
            class_name="ErnieForSequenceClassification",
            module="classifier",
            kind="classifier",
            weight_names={"classifier": "classifier"},
        ),
        *create_token_heads("Ernie"),
    ],
    tied_weights={
        "cls.predictions.decoder.weight": "ernie.embeddings.word_embeddings.weight",
        "cls.predictions.decoder.bias": "cls.predictions.bias",
    },
)

register_family(ERNIE)

if __name__ == "__main__":
    main()
