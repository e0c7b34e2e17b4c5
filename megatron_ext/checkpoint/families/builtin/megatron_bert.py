"""Megatron-BERT (Shoeybi et al. 2019): BERT with pre-norm blocks, the default architecture."""

from dataclasses import replace

from megatron_ext.checkpoint.families.builtin.bert import (
    BERT,
    ENCODER_KEYS,
    create_encoder_names,
    create_heads,
)
from megatron_ext.checkpoint.families.config_keys import Implemented

MEGATRON_BERT = replace(
    BERT,
    model_type="megatron-bert",
    config_keys={
        **ENCODER_KEYS,
        "vocab_size": Implemented("vocab_size", 29056),
        "hidden_size": Implemented("hidden_size", 1024),
        "num_hidden_layers": Implemented("num_layers", 24),
        "num_attention_heads": Implemented("num_attention_heads", 16),
        "intermediate_size": Implemented("ffn_hidden_size", 4096),
    },
    fixed_fields={"classifier_head": "bert"},
    weight_names=create_encoder_names("bert", attention_norm="attention.ln", mlp_norm="ln"),
    heads=create_heads("MegatronBert"),
)
