"""Stores the pretraining template in the tokenizer, so that later commands and exports use it."""

import tokenizers
from tokenizers.processors import TemplateProcessing

from megatron_ext.base.model_config import ModelConfig
from megatron_ext.data.pretraining.objectives import get_decoder_boundary_ids
from megatron_ext.tokenization.tokenizer import Tokenizer


def apply_pretraining_template(tokenizer: Tokenizer, model: ModelConfig) -> Tokenizer:
    """Return `tokenizer` with the special tokens and token types of `model`'s pretraining samples.

    A sample is `[CLS] A [SEP]`, or `[CLS] A [SEP] B [SEP]` with B of type 1. An encoder-decoder
    without [CLS] reads `A </s>`. The tokenizer keeps its pair template if its single-text
    template already matches and the model is not trained on pairs.
    """
    end_id = (
        get_decoder_boundary_ids(tokenizer)[1] if model.decoder_num_layers else tokenizer.sep_id
    )
    start_id = None if tokenizer.sep_id is None else tokenizer.cls_id
    if end_id is None or (start_id is None and not model.decoder_num_layers):
        return tokenizer  # Without these special tokens, a custom task builds the samples.
    trains_pairs = not model.decoder_num_layers and not model.bert_no_binary_head
    template = _build_template(tokenizer, start_id, end_id)
    backend = tokenizer.backend
    first, second = (backend.encode(text, add_special_tokens=False) for text in "ab")
    expected = template.process(first, second if trains_pairs else None)
    actual = backend.encode("a", "b" if trains_pairs else None)
    settings = tokenizer.settings
    if (actual.ids, actual.type_ids) != (expected.ids, expected.type_ids):
        backend = tokenizers.Tokenizer.from_str(backend.to_str())
        backend.post_processor = template
        has_token_types = model.token_types > 1
    elif trains_pairs:
        has_token_types = model.token_types > 1
    else:
        has_token_types = tokenizer.has_token_types and model.token_types != 1
    types = ["token_type_ids"] if has_token_types else []
    settings["model_input_names"] = ["input_ids", *types, "attention_mask"]
    return Tokenizer(backend, settings, tokenizer.parses_special_tokens)


def _build_template(tokenizer: Tokenizer, start_id: int | None, end_id: int) -> TemplateProcessing:
    # Fixed identifiers, since "$" and ":" in a token would be parsed as template syntax.
    ids = {"[SEP]": end_id} | ({} if start_id is None else {"[CLS]": start_id})
    single = "$A [SEP]" if start_id is None else "[CLS] $A [SEP]"
    special_tokens = [
        {"id": name, "ids": [token_id], "tokens": [tokenizer.backend.id_to_token(token_id)]}
        for name, token_id in ids.items()
    ]
    return TemplateProcessing(single, f"{single} $B:1 [SEP]:1", special_tokens)
