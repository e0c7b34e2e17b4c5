"""Tiny `transformers` models of the families whose architectures differ from BERT's."""

import torch

from tests.checkpoint.families.outputs import END_ID
from tests.helpers.checkpoints import (
    DEBERTA_V2,
    DEBERTA_V3,
    create_huggingface_model,
    save_huggingface_model,
)

# The class prefix and the settings of each case.
CASES = {
    "distilbert": ("DistilBert", {"hidden_dim": 48}),
    "mpnet": ("MPNet", {}),
    "electra": ("Electra", {"embedding_size": 12}),
    "deberta-v2": ("DebertaV2", DEBERTA_V2 | {"share_att_key": False, "type_vocab_size": 2}),
    "deberta-v3": ("DebertaV2", DEBERTA_V3),
    "bart": (
        "Bart",
        {
            "num_hidden_layers": 1,
            "decoder_layers": 3,  # so that the decoder spans pipeline stages
            "decoder_attention_heads": 4,
            "encoder_ffn_dim": 48,
            "decoder_ffn_dim": 48,
            "scale_embedding": True,
            "pad_token_id": 0,
            "bos_token_id": 2,
            "eos_token_id": END_ID,
            "decoder_start_token_id": END_ID,
            "forced_eos_token_id": END_ID,
        },
    ),
}
ENCODER_CASES = [case for case in CASES if case != "bart"]


def save_case(case, class_suffix, directory, corpus, **settings):
    """Save the model of `case` with the class `class_suffix` in `directory`, and return it."""
    class_prefix, case_settings = CASES[case]
    model = create_huggingface_model(class_prefix + class_suffix, **case_settings | settings)
    if hasattr(model, "final_logits_bias"):
        torch.nn.init.normal_(model.final_logits_bias)
    save_huggingface_model(model, directory, corpus)
    return model


def encode_inputs(model, directory, *text_columns):
    """Return the padded inputs that `model` accepts, with the tokenizer in `directory`."""
    from transformers import PreTrainedTokenizerFast

    inputs = PreTrainedTokenizerFast.from_pretrained(directory)(
        *text_columns,
        padding=True,
        return_tensors="pt",
        return_token_type_ids=bool(getattr(model.config, "type_vocab_size", 0)),
    )
    return dict(inputs)
