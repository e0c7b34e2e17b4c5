"""`open_model`: detects a model's format and opens it."""

from dataclasses import replace
from pathlib import Path

from megatron_ext.base.data_config import TokenizerConfig
from megatron_ext.base.model_config import NO_OVERRIDES, ModelOverrides
from megatron_ext.checkpoint import directories, split_run
from megatron_ext.checkpoint.architecture import ENCODER_MODULES
from megatron_ext.checkpoint.extension import extend_context, extend_vocabulary
from megatron_ext.checkpoint.families.registry import get_families
from megatron_ext.checkpoint.formats.huggingface import CONFIG_FILE, open_huggingface
from megatron_ext.checkpoint.formats.megatron import open_megatron
from megatron_ext.checkpoint.formats.megatron_files import is_megatron_checkpoint
from megatron_ext.checkpoint.formats.native import open_native
from megatron_ext.checkpoint.formats.sentence_transformers import (
    MODULES_FILE,
    OUTPUT_WEIGHT_PREFIX,
    replace_output_weights,
)
from megatron_ext.checkpoint.source import ModelSource
from megatron_ext.tokenization.loading import load_tokenizer, read_token_list
from megatron_ext.tokenization.tokenizer import Tokenizer
from megatron_ext.utils.errors import UserError
from megatron_ext.utils.log import get_logger

logger = get_logger(__name__)


def open_model(
    name: str | Path,
    tokenizer: TokenizerConfig | None = None,
    overrides: ModelOverrides = NO_OVERRIDES,
    allows_extension: bool = False,
) -> ModelSource:
    """Open a native, Hugging Face or Megatron-LM model, without reading its weights.

    Args:
        name: A checkpoint, a run's directory, a Hugging Face directory, or a hub name with an
            optional `@REVISION`. A run's directory selects its best checkpoint if it has one, and
            otherwise its newest. A `Path` is never a hub name.
        tokenizer: The tokenizer for a model that stores none. It must match a stored one.
        overrides: The model fields that a Megatron-LM checkpoint does not store.
        allows_extension: Whether the model is the starting point of a new training run. If so,
            `overrides` may lengthen its context or change its rotary bases, and `tokenizer` may
            append tokens to its vocabulary. The affected embeddings are read immediately.
    """
    config = tokenizer or TokenizerConfig()
    new_tokens = read_token_list(config.add_tokens) if config.add_tokens else []
    config = replace(config, add_tokens=None)
    source, requested = _open_source(name, config, overrides)
    source = replace(source, parses_special_tokens=config.parse_special_tokens)
    if not allows_extension:
        if new_tokens and source.tokenizer.with_added_tokens(new_tokens) is not source.tokenizer:
            raise UserError(
                f"--add-tokens lists tokens that {source.name} lacks. Tokens can be added only "
                "when a pretraining or fine-tuning run starts from --pretrained-checkpoint."
            )
        if requested:
            _check_tokenizer(source, requested.with_added_tokens(new_tokens), config)
        return source

    if requested and _is_vocabulary_extension(requested, source.tokenizer):
        source = extend_vocabulary(source, requested)
    elif requested:
        _check_tokenizer(source, requested, config)
    if new_tokens:
        source = extend_vocabulary(source, source.tokenizer.with_added_tokens(new_tokens))
    return extend_context(source, overrides)


def is_path(name: str | Path) -> bool:
    """Return whether `name` is a local path rather than a hub name."""
    return isinstance(name, Path) or Path(name).exists() or name.startswith((".", "/", "~"))


def _open_source(
    name: str | Path, config: TokenizerConfig, overrides: ModelOverrides
) -> tuple[ModelSource, Tokenizer | None]:
    """Return the model, and the tokenizer of `config` if it must be compared with a stored one."""
    path = Path(name)
    is_local = is_path(name)
    if is_local and (checkpoint := _select_checkpoint(path)):
        if is_megatron_checkpoint(checkpoint):
            return open_megatron(checkpoint, config, overrides), None
        source = _move_output_weights(open_native(checkpoint))
        if source.architecture.half:
            source = split_run.open_split_checkpoint(checkpoint)
    elif not is_local or (path / CONFIG_FILE).exists() or (path / MODULES_FILE).exists():
        source = open_huggingface(str(name), config)
        source = replace(source, foreign_heads=_find_huggingface_heads(source))
    else:
        raise UserError(
            f"{name} holds no model. Pass a directory with {directories.LATEST_TRACKER} or "
            f"{CONFIG_FILE}, an iter_* directory, or a Hugging Face hub name."
        )
    return source, load_tokenizer(config)


def _move_output_weights(source: ModelSource) -> ModelSource:
    """Move an embedder's trained output layers from its weights to its declared files."""
    weights = dict(source.weights)
    names = [name for name in weights if name.startswith(OUTPUT_WEIGHT_PREFIX)]
    if not names or MODULES_FILE not in source.architecture.declared:
        return source
    trained = {name: weights.pop(name).read() for name in names}
    files = replace_output_weights(source.architecture.declared, trained)
    architecture = replace(source.architecture, declared=files)
    return replace(source, architecture=architecture, weights=weights)


def _find_huggingface_heads(source: ModelSource) -> set[str]:
    """Return the top-level modules outside the encoder, under its native or its original name."""
    family = get_families()[source.architecture.declared[CONFIG_FILE]["model_type"]]
    modules = {name.partition(".")[0] for name in source.weights}
    return modules - {family.base_model_prefix, *ENCODER_MODULES}


def _is_vocabulary_extension(requested: Tokenizer, stored: Tokenizer) -> bool:
    """Return whether `requested` appends tokens to `stored` and pre-tokenizes identically."""
    return (
        requested.vocab_size > stored.vocab_size
        and requested.vocabulary[: stored.vocab_size] == stored.vocabulary
        and requested.split_probe_text() == stored.split_probe_text()
    )


def _check_tokenizer(source: ModelSource, requested: Tokenizer, config: TokenizerConfig) -> None:
    """Raise a `UserError` if `requested`, which `config` names, differs from the stored one."""
    stored = source.tokenizer
    if unknown := set(requested.markers).difference(stored.vocabulary):
        raise UserError(
            f"--tokenizer-model adds the token {min(unknown)}, for which {source.name} has no "
            "embedding. Remove the flag, or save the model with that tokenizer and resized "
            "embeddings."
        )
    if requested.accepts_fingerprint(stored.fingerprint):
        return
    appended_ids = range(requested.vocab_size, stored.vocab_size)  # E.g. an objective's tokens.
    is_prefix = requested.vocabulary == stored.vocabulary[: requested.vocab_size]
    has_same_tokens = is_prefix and stored.special_ids.issuperset(appended_ids)
    if stored.accepts_fingerprint(requested.fingerprint):
        return
    if has_same_tokens and config.infers_casing:
        return
    flag = "--vocab-file" if config.vocab_file else "--tokenizer-model"
    splits_differently = requested.split_probe_text() != stored.split_probe_text()
    is_extension = requested.vocabulary[: stored.vocab_size] == stored.vocabulary
    difference = "other tokens"
    if has_same_tokens or (is_extension and splits_differently):
        difference = "other casing or splitting rules"
    raise UserError(
        f"The tokenizer of {flag} ({requested.vocab_size} tokens) has {difference} than that of "
        f"{source.name} ({stored.vocab_size} tokens). Remove the flag to use the stored tokenizer."
    )


def _select_checkpoint(path: Path) -> Path | None:
    """Return the best or newest checkpoint in `path`, `path` itself if it is one, or None."""
    best = directories.find_best_checkpoint(path)
    selected = best or directories.find_newest_checkpoint(path)
    if not selected and split_run.is_split_run(path):
        selected = split_run.choose_split_checkpoint(path)
        tracked = directories.read_tracker(path / split_run.EDGE, directories.BEST_TRACKER)
        best = tracked if tracked == selected else None
    if selected and selected != path:
        logger.info(f"Opening {selected}, the run's {'best' if best else 'newest'} checkpoint.")
    return selected
