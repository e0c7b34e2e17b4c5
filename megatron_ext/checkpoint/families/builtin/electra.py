"""ELECTRA (Clark et al. 2020): BERT's encoder, with embeddings that may be narrower than it."""

from megatron_ext.base.model_config import ModelConfig
from megatron_ext.checkpoint.families.builtin.bert import BERT, create_encoder_names
from megatron_ext.checkpoint.families.classifiers import create_token_heads
from megatron_ext.checkpoint.families.config_keys import Computed, Implemented, Inert
from megatron_ext.checkpoint.families.family import Family, Head, Json
from megatron_ext.checkpoint.lazy_tensor import LazyTensor

_PROJECTION = "electra.embeddings_project"
_SUMMARY_KEYS = (
    "type",
    "use_proj",
    "proj_to_labels",
    "activation",
    "first_dropout",
    "last_dropout",
)
_MULTIPLE_CHOICE = Inert("Only the multiple-choice head, which is not loaded, reads it.")


def _read_fields(values: Json) -> Json:
    size = values["embedding_size"]
    return {"embedding_size": None if size == values["hidden_size"] else size}


def _write_keys(config: ModelConfig) -> Json:
    return {"embedding_size": config.word_size}


def _remove_unused_projection(weights: dict[str, LazyTensor], values: Json) -> None:
    """Remove the projection that early releases saved even for equal sizes."""
    if values["embedding_size"] == values["hidden_size"]:
        for name in ("weight", "bias"):
            weights.pop(f"{_PROJECTION}.{name}", None)


ELECTRA = Family(
    model_type="electra",
    base_model_prefix="electra",
    config_keys={
        **BERT.config_keys,
        "embedding_size": Computed(128),
        "hidden_size": Implemented("hidden_size", 256),
        "num_attention_heads": Implemented("num_attention_heads", 4),
        "intermediate_size": Implemented("ffn_hidden_size", 1024),
        **{f"summary_{name}": _MULTIPLE_CHOICE for name in _SUMMARY_KEYS},
    },
    fixed_fields={
        "post_norm": True,
        "embedding_norm": True,
        "classifier_head": "roberta",
        "classifier_activation": "gelu",
    },
    read_fields=_read_fields,
    write_keys=_write_keys,
    weight_names={**create_encoder_names("electra"), "embeddings.projection": _PROJECTION},
    heads=[
        Head(
            class_name="ElectraForPreTraining",
            module="discriminator",
            weight_names={
                "discriminator.dense": "discriminator_predictions.dense",
                "discriminator.output": "discriminator_predictions.dense_prediction",
            },
        ),
        Head(
            class_name="ElectraForMaskedLM",
            module="lm_head",
            weight_names={
                "lm_head": "generator_lm_head",
                "lm_head.dense": "generator_predictions.dense",
                "lm_head.norm": "generator_predictions.LayerNorm",
            },
        ),
        Head(class_name="ElectraModel", module="encoder"),
        Head(
            class_name="ElectraForSequenceClassification",
            module="classifier",
            kind="classifier",
            weight_names={"pooler": "classifier.dense", "classifier": "classifier.out_proj"},
        ),
        *create_token_heads("Electra"),
    ],
    tied_weights={"generator_lm_head.weight": "electra.embeddings.word_embeddings.weight"},
    prepare_import=_remove_unused_projection,
)
