"""XLM-RoBERTa (Conneau et al. 2020): RoBERTa's architecture under other class names."""

from dataclasses import replace

from megatron_ext.checkpoint.families.builtin.roberta import ROBERTA, create_heads
from megatron_ext.checkpoint.families.config_keys import Implemented

XLM_ROBERTA = replace(
    ROBERTA,
    model_type="xlm-roberta",
    config_keys={**ROBERTA.config_keys, "vocab_size": Implemented("vocab_size", 30522)},
    heads=create_heads("XLMRoberta"),
)
