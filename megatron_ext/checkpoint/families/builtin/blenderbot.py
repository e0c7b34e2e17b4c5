"""Blenderbot: pre-norm, with learned positions. The default `GlmModel` exports to it."""

from torch import Tensor

from megatron_ext.base.model_config import ModelConfig
from megatron_ext.checkpoint.families.builtin.bart import STACK_NAMES
from megatron_ext.checkpoint.families.config_keys import (
    GENERATION_SETTING,
    Alias,
    Implemented,
    Rejected,
)
from megatron_ext.checkpoint.families.family import Family, Head, Json


def _write_keys(config: ModelConfig) -> Json:
    # Disable the generation defaults, which are meant for a chatbot.
    return {"encoder_no_repeat_ngram_size": 0, "forced_eos_token_id": None}


def _split_position_embeddings(weights: dict[str, Tensor]) -> None:
    """Give each stack its own position embedding, and add token type 0 to the encoder's.

    Blenderbot has no token types. The result is exact for inputs with a single segment.
    """
    positions = weights["embeddings.positions.weight"]
    weights["decoder.positions.weight"] = positions.clone()
    if (token_types := weights.pop("embeddings.types.weight", None)) is not None:
        weights["embeddings.positions.weight"] = positions + token_types[0]


BLENDERBOT = Family(
    model_type="blenderbot",
    base_model_prefix="model",
    # A native model has one position embedding and one size for both stacks.
    is_loadable=False,
    config_keys={
        "vocab_size": Implemented("vocab_size", 8008),
        "d_model": Implemented("hidden_size", 2560),
        "max_position_embeddings": Implemented("max_position_embeddings", 128),
        "encoder_layers": Implemented("num_layers", 2),
        "decoder_layers": Implemented("decoder_num_layers", 24),
        "encoder_attention_heads": Implemented("num_attention_heads", 32),
        "decoder_attention_heads": Implemented("num_attention_heads", 32),
        "encoder_ffn_dim": Implemented("ffn_hidden_size", 10240),
        "decoder_ffn_dim": Implemented("ffn_hidden_size", 10240),
        "activation_function": Implemented("activation", "gelu"),
        "dropout": Implemented("hidden_dropout", 0.1),
        "attention_dropout": Implemented("attention_dropout", 0.0),
        "init_std": Implemented("init_method_std", 0.02),
        "hidden_size": Alias("d_model"),
        "num_attention_heads": Alias("encoder_attention_heads"),
        "num_hidden_layers": Alias("encoder_layers"),
        "activation_dropout": Rejected(unless=(0.0,)),
        "encoder_layerdrop": Rejected(unless=(0.0,)),
        "decoder_layerdrop": Rejected(unless=(0.0,)),
        "scale_embedding": Rejected(unless=(False,)),
        "is_decoder": Rejected(unless=(False,)),
        "is_causal": Rejected(unless=()),
        "tie_word_embeddings": Rejected(unless=(True,)),
        "decoder_start_token_id": GENERATION_SETTING,
        "encoder_no_repeat_ngram_size": GENERATION_SETTING,
        "forced_eos_token_id": GENERATION_SETTING,
    },
    fixed_fields={"num_tokentypes": 0},
    write_keys=_write_keys,
    weight_names={
        **STACK_NAMES,
        "decoder.positions": "model.decoder.embed_positions",
        "encoder.final_norm": "model.encoder.layer_norm",
        "decoder.final_norm": "model.decoder.layer_norm",
    },
    heads=[Head(class_name="BlenderbotForConditionalGeneration", module="decoder", kind="glm")],
    prepare_export=_split_position_embeddings,
)
