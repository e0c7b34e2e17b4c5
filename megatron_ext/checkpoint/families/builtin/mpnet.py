"""MPNet (Song et al. 2020): RoBERTa's embeddings and heads, plus T5's relative position bias."""

from megatron_ext.base.model_config import ModelConfig
from megatron_ext.checkpoint.families.builtin.bert import LAYER_KEYS
from megatron_ext.checkpoint.families.builtin.roberta import create_heads
from megatron_ext.checkpoint.families.config_keys import Computed, Implemented, Rejected
from megatron_ext.checkpoint.families.family import Family, Json
from megatron_ext.checkpoint.families.weight_names import Fused, WeightNames, expand_block_names

_POSITION_OFFSET = 2  # `transformers` fixes the padding id at 1, whatever `pad_token_id` is
_BLOCK_NAMES: WeightNames = {
    "qkv": Fused(tuple(f"attention.attn.{name}" for name in "qkv"), 3, by_head=True),
    "attention_output": "attention.attn.o",
    "attention_norm": "attention.LayerNorm",
    "mlp_up": "intermediate.dense",
    "mlp_down": "output.dense",
    "mlp_norm": "output.LayerNorm",
}


def _read_fields(values: Json) -> Json:
    return {"max_position_embeddings": values["max_position_embeddings"] - _POSITION_OFFSET}


def _write_keys(config: ModelConfig) -> Json:
    return {"max_position_embeddings": config.max_position_embeddings + _POSITION_OFFSET}


MPNET = Family(
    model_type="mpnet",
    base_model_prefix="mpnet",
    config_keys={
        **LAYER_KEYS,
        "vocab_size": Implemented("vocab_size", 30527),
        "max_position_embeddings": Computed(512),
        # `transformers` computes 32 buckets, whatever the size of their embedding is.
        "relative_attention_num_buckets": Rejected(unless=(32,)),
    },
    fixed_fields={
        "post_norm": True,
        "embedding_norm": True,
        "position_offset": _POSITION_OFFSET,
        "adds_relative_bias": True,
        "relative_attention_num_buckets": 32,
        "relative_attention_max_distance": 128,
        "num_tokentypes": 0,
        "classifier_head": "roberta",
    },
    read_fields=_read_fields,
    write_keys=_write_keys,
    weight_names={
        "words": "mpnet.embeddings.word_embeddings",
        "embeddings.positions": "mpnet.embeddings.position_embeddings",
        "embeddings.norm": "mpnet.embeddings.LayerNorm",
        "encoder.relative_positions": "mpnet.encoder.relative_attention_bias",
        **expand_block_names("encoder", "mpnet.encoder.layer", _BLOCK_NAMES),
        "pooler": "mpnet.pooler.dense",
    },
    heads=create_heads("MPNet"),
    tied_weights={
        "lm_head.decoder.weight": "mpnet.embeddings.word_embeddings.weight",
        "lm_head.decoder.bias": "lm_head.bias",
    },
)
