"""Context length and vocabulary extension of a pretrained model for further training."""

from dataclasses import replace

import torch
from torch import Tensor

from megatron_ext.base.flags import format_flag_name
from megatron_ext.base.model_config import ModelOverrides
from megatron_ext.checkpoint.architecture import resolve_config_values
from megatron_ext.checkpoint.formats.sentence_transformers import remove_max_length
from megatron_ext.checkpoint.lazy_tensor import LazyTensor
from megatron_ext.checkpoint.source import VOCABULARY_WEIGHTS, ModelSource
from megatron_ext.tokenization.tokenizer import Tokenizer
from megatron_ext.utils.log import get_logger

logger = get_logger(__name__)

_TOKENIZER_CONFIG = "tokenizer_config.json"


def extend_context(source: ModelSource, overrides: ModelOverrides) -> ModelSource:
    """Apply a larger `max_position_embeddings` and new rotary bases, and log each change.

    Learned position embeddings are tiled to the new length, so outputs for inputs within the old
    length are unchanged. Any other override is left for `ModelSource.apply_overrides` to check.
    """
    stored_values = resolve_config_values(source.config)
    # A base is None in `stored_values` if the model does not use it.
    changes = {
        name: overrides[name]
        for name in ("rotary_base", "window_rotary_base")
        if stored_values[name] and overrides.get(name) not in (None, stored_values[name])
    }
    old_length = source.config.max_position_embeddings
    if (length := overrides.get("max_position_embeddings", old_length)) > old_length:
        changes["max_position_embeddings"] = length
        source = _tile_position_embeddings(source, length)
        source = _remove_stale_max_length(source)
    if not changes:
        return source
    config = replace(source.config, **changes)
    for name, value in resolve_config_values(config).items():
        if value != stored_values[name]:
            logger.info(
                f"Changed {format_flag_name(name)} of {source.name} from {stored_values[name]} to "
                f"{value}."
            )
    return replace(source, architecture=replace(source.architecture, config=config))


def extend_vocabulary(source: ModelSource, tokenizer: Tokenizer) -> ModelSource:
    """Return `source` with `tokenizer`, whose vocabulary must start with the stored one.

    In the word embedding, the output layer and the LM head's bias, a new token's row is the mean
    of the rows of the pieces into which the stored tokenizer splits it. A token with no known
    piece gets the mean of all rows. Padding rows beyond the stored vocabulary are overwritten.
    """
    stored = source.tokenizer
    new_ids = range(stored.vocab_size, tokenizer.vocab_size)
    if not new_ids:  # It may still have new markers.
        return replace(source, open_tokenizer=lambda: tokenizer)
    piece_ids = [
        [piece_id for piece_id in ids if piece_id != stored.unk_id]
        for ids in stored.encode(_get_token_texts(tokenizer, new_ids))
    ]
    weights = dict(source.weights)
    for name in weights.keys() & VOCABULARY_WEIGHTS:
        # A custom head may be named `output` too.
        if weights[name].shape[0] == source.config.vocab_size:
            rows = _insert_mean_rows(weights[name].read(), new_ids.start, piece_ids)
            weights[name] = LazyTensor.from_tensor(rows)
    logger.info(
        f"Added {len(new_ids):,} token(s) to the {stored.vocab_size:,} of {source.name}. Each "
        "new embedding is the mean of the embeddings of the token's pieces."
    )
    config = replace(source.config, vocab_size=max(source.config.vocab_size, tokenizer.vocab_size))
    return replace(
        source,
        architecture=replace(source.architecture, config=config),
        weights=weights,
        open_tokenizer=lambda: tokenizer,
    )


def _tile_position_embeddings(source: ModelSource, length: int) -> ModelSource:
    """Repeat the rows of each learned position embedding, until it covers `length` positions."""
    config = source.config
    weights = dict(source.weights)
    offsets = {"embeddings.positions.weight": config.position_offset, "span_positions.weight": 0}
    for name, offset in offsets.items():
        if name in weights:
            table = weights[name].read()
            positions = table[offset:]
            tiled = positions[torch.arange(length) % len(positions)]
            weights[name] = LazyTensor.from_tensor(torch.cat([table[:offset], tiled]))
            logger.info(f"Initialized the new rows of {name} by repeating the stored positions.")
    return replace(source, weights=weights)


def _remove_stale_max_length(source: ModelSource) -> ModelSource:
    """Drop the original length limits, which would truncate the inputs of the trained model."""
    declared = remove_max_length(source.architecture.declared)
    if _TOKENIZER_CONFIG in declared:
        declared[_TOKENIZER_CONFIG] = dict(declared[_TOKENIZER_CONFIG])
        declared[_TOKENIZER_CONFIG].pop("model_max_length", None)
    return replace(source, architecture=replace(source.architecture, declared=declared))


def _get_token_texts(tokenizer: Tokenizer, token_ids: range) -> list[str]:
    """Return the text of each token, without the tokenizer's word-boundary markers."""
    added_tokens = tokenizer.backend.get_added_tokens_decoder()
    return [
        added_tokens[token_id].content
        if token_id in added_tokens
        else tokenizer.decode([token_id]).removeprefix("##")
        for token_id in token_ids
    ]


def _insert_mean_rows(table: Tensor, start: int, piece_ids: list[list[int]]) -> Tensor:
    """Return `table` with a row for each entry of `piece_ids`, beginning at row `start`."""
    default_row = table[:start].mean(0, dtype=torch.float32)
    new_rows = torch.stack(
        [table[ids].mean(0, dtype=torch.float32) if ids else default_row for ids in piece_ids]
    )
    return torch.cat([table[:start], new_rows.to(table.dtype), table[start + len(new_rows) :]])
