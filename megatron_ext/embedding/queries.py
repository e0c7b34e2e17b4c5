"""Embedding queries in the vector space of an embedded corpus."""

import json
from dataclasses import replace
from pathlib import Path

from megatron_ext.base.data_config import TokenizerConfig
from megatron_ext.base.embedding_config import EmbedderConfig
from megatron_ext.base.model_config import ModelOverrides
from megatron_ext.base.parallel_config import ParallelConfig
from megatron_ext.base.retrieval_config import SearchConfig
from megatron_ext.checkpoint import SentenceSettings
from megatron_ext.embedding.embedder import BertEmbedder
from megatron_ext.embedding.reader import Embeddings
from megatron_ext.embedding.schema import SettingKey
from megatron_ext.utils.errors import UserError
from megatron_ext.utils.log import get_logger

logger = get_logger(__name__)

# The settings that define the vector space. A query's prompt and maximum length may differ.
_COMPARED_SETTINGS = (
    SettingKey.WEIGHTS,
    SettingKey.ARCHITECTURE,
    SettingKey.TOKENIZER,
    SettingKey.POOLING,
    SettingKey.OUTPUT_LAYERS,
)


def open_query_embedder(model: str | Path, embeddings: Embeddings) -> BertEmbedder:
    """Open `model` with the pooling and normalization that produced `embeddings`.

    Raises:
        UserError: `embeddings` is empty, or was computed with a different model.
    """
    embedder = BertEmbedder(_create_config(str(model), embeddings))
    _check_vector_space(embedder, embeddings)
    return embedder


def open_search_embedder(
    config: SearchConfig,
    embeddings: Embeddings,
    tokenizer: TokenizerConfig | None,
    overrides: ModelOverrides,
) -> BertEmbedder:
    """Open `config.load` with all settings that produced `embeddings`, and the query prompt.

    Args:
        config: The model, the device and the user's prompt.
        embeddings: The embedded corpus.
        tokenizer: The tokenizer for a checkpoint that stores none.
        overrides: Model settings that a Megatron-LM checkpoint does not store.
    """
    stored = embeddings.settings
    embedder_config = _create_config(str(config.load), embeddings)
    uses_int8 = config.int8 or (stored[SettingKey.PRECISION] == "int8" and config.device != "cuda")
    embedder_config = replace(
        embedder_config,
        seq_length=stored[SettingKey.SEQ_LENGTH],
        long_texts=stored[SettingKey.LONG_TEXTS],
        prompt=config.prompt,
        prompt_name=config.prompt_name,
        int8=uses_int8,
    )
    parallel = ParallelConfig(device=config.device or ("cpu" if uses_int8 else None))
    embedder = BertEmbedder(embedder_config, parallel, tokenizer, overrides, single_process=True)
    _check_vector_space(embedder, embeddings)
    prompt = embedder.vector_config.prompt
    if config.prompt is None and config.prompt_name is None:
        prompt = _select_query_prompt(embedder.encoder.sentence_settings, embeddings)
    if prompt:
        logger.info(f"Query prompt: {prompt!r}.")
    parsing_tokenizer = embedder.encoder.tokenizer.with_special_token_parsing(True)
    if stored[SettingKey.TOKENIZER] == parsing_tokenizer.encoding_fingerprint:
        embedder.encoder.tokenizer = parsing_tokenizer
    embedder.set_prompt(prompt)
    return embedder


def _select_query_prompt(settings: SentenceSettings | None, embeddings: Embeddings) -> str:
    """Return the model's query prompt if it differs from its passage prompt, else the corpus's."""
    settings = settings or SentenceSettings()
    query_prompt, passage_prompt = settings.get_retrieval_prompts()
    corpus_prompt: str = embeddings.settings[SettingKey.PROMPT]
    if query_prompt == passage_prompt:
        return corpus_prompt
    if passage_prompt and not corpus_prompt:
        name = next(name for name, prompt in settings.prompts.items() if prompt == passage_prompt)
        logger.warning(
            f"{embeddings.directory} was made without the model's passage prompt. For better "
            f"results, run dump-embeddings with --prompt-name {name} --rebuild."
        )
    return query_prompt


def _create_config(model: str, embeddings: Embeddings) -> EmbedderConfig:
    stored = embeddings.settings
    if not stored:
        raise UserError(f"{embeddings.directory} holds no vectors to compare a query with.")
    embedder_type = stored[SettingKey.EMBEDDER_TYPE]
    pooling = stored[SettingKey.POOLING]
    # `HuggingFaceEncoder` hashes the weights after casting them, so the dtype must match.
    dtype_name = stored[SettingKey.PRECISION] if embedder_type == "huggingface" else None
    return EmbedderConfig(
        load=model,
        bert_embedder_type=embedder_type,
        pooling=pooling[0] if len(pooling) == 1 else None,
        normalize=stored[SettingKey.NORMALIZE],
        no_normalize=not stored[SettingKey.NORMALIZE],
        bf16=dtype_name == "bfloat16",
        fp16=dtype_name == "float16",
    )


def _check_vector_space(embedder: BertEmbedder, embeddings: Embeddings) -> None:
    stored = embeddings.settings
    model = embedder.config.load
    actual = json.loads(json.dumps(embedder.identity))
    # The vocabulary must match, but --parse-special-tokens may differ between corpus and query.
    tokenizer = embedder.encoder.tokenizer
    parsing_fingerprint = tokenizer.with_special_token_parsing(True).encoding_fingerprint
    if stored[SettingKey.TOKENIZER] in (tokenizer.fingerprint, parsing_fingerprint):
        actual[SettingKey.TOKENIZER] = stored[SettingKey.TOKENIZER]
    if differing_keys := [key for key in _COMPARED_SETTINGS if actual.get(key) != stored.get(key)]:
        raise UserError(
            f"{model} is not the model that embedded {embeddings.directory}: they differ in "
            f"{', '.join(differing_keys)}. Pass the model that dump-embeddings was run with."
        )
