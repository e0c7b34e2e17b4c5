"""The registry of model families, by `model_type`."""

import re
from collections.abc import Mapping

from megatron_ext.checkpoint.families.builtin.bart import BART
from megatron_ext.checkpoint.families.builtin.bert import BERT
from megatron_ext.checkpoint.families.builtin.blenderbot import BLENDERBOT
from megatron_ext.checkpoint.families.builtin.deberta_v2 import DEBERTA_V2
from megatron_ext.checkpoint.families.builtin.deit import DEIT
from megatron_ext.checkpoint.families.builtin.distilbert import DISTILBERT
from megatron_ext.checkpoint.families.builtin.electra import ELECTRA
from megatron_ext.checkpoint.families.builtin.megatron_bert import MEGATRON_BERT
from megatron_ext.checkpoint.families.builtin.modernbert import MODERNBERT
from megatron_ext.checkpoint.families.builtin.mpnet import MPNET
from megatron_ext.checkpoint.families.builtin.roberta import ROBERTA
from megatron_ext.checkpoint.families.builtin.t5 import T5
from megatron_ext.checkpoint.families.builtin.vit import VIT
from megatron_ext.checkpoint.families.builtin.xlm_roberta import XLM_ROBERTA
from megatron_ext.checkpoint.families.family import Family, Json

# A model with no declared `model_type` exports to the first family that can express it.
_families = {
    family.model_type: family
    for family in (
        MEGATRON_BERT,
        BERT,
        ROBERTA,
        XLM_ROBERTA,
        MODERNBERT,
        T5,
        BLENDERBOT,
        VIT,
        DEIT,
        DISTILBERT,
        MPNET,
        ELECTRA,
        DEBERTA_V2,
        BART,
    )
}
_ORIGINAL_BERT_KEYS = {"hidden_size", "num_hidden_layers", "intermediate_size", "type_vocab_size"}


def register_family(family: Family) -> Family:
    """Register `family` for loading and export in this process, and return it.

    Raises:
        ValueError: Another family has the same `model_type`.
    """
    if _families.setdefault(family.model_type, family) is not family:
        raise ValueError(f"A family with the model_type {family.model_type} is already registered.")
    return family


def get_families() -> Mapping[str, Family]:
    """Return the families by `model_type`, in order of registration."""
    return dict(_families)


def infer_model_type(huggingface_config: Json) -> str | None:
    """Infer the `model_type` of a config.json that lacks the key. Return None if unknown."""
    if class_names := huggingface_config.get("architectures"):
        prefix = _get_class_prefix(class_names[0])
        matches = (
            family.model_type
            for family in _families.values()
            if prefix == _get_class_prefix(family.heads[0].class_name)
        )
        return next(matches, None)
    # RoBERTa has BERT's keys and weight names, but one token type and a padding id of 1.
    is_roberta_like = huggingface_config.get("type_vocab_size") == 1 or huggingface_config.get(
        "pad_token_id"
    )
    if huggingface_config.keys() >= _ORIGINAL_BERT_KEYS and not is_roberta_like:
        return BERT.model_type
    return None


def _get_class_prefix(class_name: str) -> str:
    """Return "Bert" for "BertModel" or "BertForMaskedLM"."""
    return re.sub(r"(Model|For[A-Z]\w*)$", "", class_name)
