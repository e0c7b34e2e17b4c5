"""DistilBERT (Sanh et al. 2019): BERT without token types, and with a ReLU classification head."""

from megatron_ext.base.model_config import ModelConfig
from megatron_ext.checkpoint.families.classifiers import create_token_heads
from megatron_ext.checkpoint.families.config_keys import (
    Alias,
    Implemented,
    Inert,
    Rejected,
    parse_activation,
)
from megatron_ext.checkpoint.families.family import Family, Head, Json
from megatron_ext.checkpoint.families.weight_names import Fused, WeightNames, expand_block_names

_BLOCK_NAMES: WeightNames = {
    "qkv": Fused(tuple(f"attention.{name}_lin" for name in "qkv"), 3, by_head=True),
    "attention_output": "attention.out_lin",
    "attention_norm": "sa_layer_norm",
    "mlp_up": "ffn.lin1",
    "mlp_down": "ffn.lin2",
    "mlp_norm": "output_layer_norm",
}


def _read_fields(values: Json) -> Json:
    return {
        "head_activation": parse_activation("activation", values["activation"]),
        "token_head_dropout": values["dropout"],
    }


def _write_keys(config: ModelConfig) -> Json:
    return {
        "seq_classif_dropout": config.get_dropout("classifier"),
        "qa_dropout": config.get_dropout("span_head"),
    }


DISTILBERT = Family(
    model_type="distilbert",
    base_model_prefix="distilbert",
    config_keys={
        "vocab_size": Implemented("vocab_size", 30522),
        "dim": Implemented("hidden_size", 768),
        "n_layers": Implemented("num_layers", 6),
        "n_heads": Implemented("num_attention_heads", 12),
        "hidden_dim": Implemented("ffn_hidden_size", 3072),
        "max_position_embeddings": Implemented("max_position_embeddings", 512),
        "activation": Implemented("activation", "gelu"),
        "initializer_range": Implemented("init_method_std", 0.02),
        "dropout": Implemented("hidden_dropout", 0.1),
        "attention_dropout": Implemented("attention_dropout", 0.1),
        "seq_classif_dropout": Implemented("classifier_dropout", 0.2),
        "qa_dropout": Implemented("span_head_dropout", 0.1),
        "hidden_size": Alias("dim"),
        "num_hidden_layers": Alias("n_layers"),
        "num_attention_heads": Alias("n_heads"),
        "tie_word_embeddings": Rejected(unless=(True,)),
        "sinusoidal_pos_embds": Inert("Only initializes the position embeddings, which are saved."),
    },
    fixed_fields={
        "post_norm": True,
        "embedding_norm": True,
        "norm_epsilon": 1e-12,
        "num_tokentypes": 0,
        "hidden_dropout_sites": ("embeddings", "mlp_output", "classifier", "span_head"),
        "classifier_head": "bert",
        "classifier_activation": "relu",
    },
    read_fields=_read_fields,
    write_keys=_write_keys,
    weight_names={
        "words": "distilbert.embeddings.word_embeddings",
        "embeddings.positions": "distilbert.embeddings.position_embeddings",
        "embeddings.norm": "distilbert.embeddings.LayerNorm",
        **expand_block_names("encoder", "distilbert.transformer.layer", _BLOCK_NAMES),
    },
    heads=[
        Head(
            class_name="DistilBertForMaskedLM",
            module="lm_head",
            weight_names={
                "lm_head": "vocab_projector",
                "lm_head.dense": "vocab_transform",
                "lm_head.norm": "vocab_layer_norm",
            },
        ),
        Head(class_name="DistilBertModel", module="encoder"),
        Head(
            class_name="DistilBertForSequenceClassification",
            module="classifier",
            kind="classifier",
            weight_names={"pooler": "pre_classifier", "classifier": "classifier"},
        ),
        *create_token_heads("DistilBert"),
    ],
    tied_weights={"vocab_projector.weight": "distilbert.embeddings.word_embeddings.weight"},
)
