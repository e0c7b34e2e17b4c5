"""RoBERTa (Liu et al. 2019): BERT's encoder, with positions that start after the padding id."""

from megatron_ext.base.model_config import ModelConfig
from megatron_ext.checkpoint.families.builtin.bert import BERT, create_encoder_names
from megatron_ext.checkpoint.families.classifiers import create_token_heads
from megatron_ext.checkpoint.families.config_keys import (
    Computed,
    Implemented,
    UnsupportedConfigError,
)
from megatron_ext.checkpoint.families.family import Family, Head, Json


def create_heads(class_prefix: str) -> list[Head]:
    """Return RoBERTa's heads, for classes whose names start with `class_prefix`."""
    return [
        Head(
            class_name=f"{class_prefix}ForMaskedLM",
            module="lm_head",
            weight_names={
                "lm_head": "lm_head",
                "lm_head.dense": "lm_head.dense",
                "lm_head.norm": "lm_head.layer_norm",
            },
        ),
        Head(class_name=f"{class_prefix}Model", module="encoder"),
        Head(
            class_name=f"{class_prefix}ForSequenceClassification",
            module="classifier",
            kind="classifier",
            weight_names={"pooler": "classifier.dense", "classifier": "classifier.out_proj"},
            # Older releases saved the encoder's pooler, which this class does not use.
            ignored_weights=("pooler.dense.weight", "pooler.dense.bias"),
        ),
        *create_token_heads(class_prefix),
    ]


def _read_fields(values: Json) -> Json:
    if values["pad_token_id"] is None:
        raise UnsupportedConfigError.for_key("pad_token_id", None, "it sets the position offset")
    offset = values["pad_token_id"] + 1
    return {
        "position_offset": offset,
        "max_position_embeddings": values["max_position_embeddings"] - offset,
    }


def _write_keys(config: ModelConfig) -> Json:
    return {"max_position_embeddings": config.max_position_embeddings + config.position_offset}


ROBERTA = Family(
    model_type="roberta",
    base_model_prefix="roberta",
    config_keys={
        **BERT.config_keys,
        "vocab_size": Implemented("vocab_size", 50265),
        "max_position_embeddings": Computed(512),
        "pad_token_id": Computed(1),
    },
    fixed_fields={"post_norm": True, "embedding_norm": True, "classifier_head": "roberta"},
    read_fields=_read_fields,
    write_keys=_write_keys,
    weight_names=create_encoder_names("roberta"),
    heads=create_heads("Roberta"),
    tied_weights={
        "lm_head.decoder.weight": "roberta.embeddings.word_embeddings.weight",
        "lm_head.decoder.bias": "lm_head.bias",
    },
)
