"""Building the sentence-transformers files of an export or of a trained embedder."""

import base64
from collections.abc import Mapping, Sequence

from torch import Tensor

from megatron_ext.checkpoint.formats.sentence_transformers.key_policies import (
    LEGACY_POOLING_KEYS,
    MODULE_KEY_POLICIES,
    PROCESSOR_ARGUMENT_KEYS,
)
from megatron_ext.checkpoint.formats.sentence_transformers.layout import (
    MODEL_CONFIG,
    MODULES_FILE,
    MODULES_WITH_WEIGHTS,
    PASSAGE_PROMPTS,
    QUERY_PROMPT,
    TRANSFORMER_CONFIG,
    Json,
    encode_weights,
    get_config_path,
    get_module_name,
    get_weights_path,
    list_modules_with_directories,
)
from megatron_ext.checkpoint.formats.sentence_transformers.reading import (
    OutputLayer,
    read_sentence_settings,
)

OUTPUT_WEIGHT_PREFIX = "output_layers."  # of the parameter names of trained output layers
_NEW_MODULES = [
    {"idx": 0, "name": "0", "path": "", "type": "sentence_transformers.models.Transformer"},
    {"idx": 1, "name": "1", "path": "1_Pooling", "type": "sentence_transformers.models.Pooling"},
]


def build_export_files(files: Json) -> tuple[dict[str, Json | list[Json] | bytes], list[str]]:
    """Return the sentence-transformers files of an export, and the modules that it must omit."""
    exported = {name: files[name] for name in (TRANSFORMER_CONFIG, MODEL_CONFIG) if name in files}
    if MODULES_FILE not in files:
        return exported, []
    modules = []
    omitted_names = []
    for module in files[MODULES_FILE]:
        name = get_module_name(module)
        lacks_weights = name in MODULES_WITH_WEIGHTS and get_weights_path(module) not in files
        if name not in MODULE_KEY_POLICIES or lacks_weights:
            omitted_names.append(name)
        else:
            modules.append(module)
    for module in list_modules_with_directories(modules):
        if (path := get_config_path(module)) in files:
            exported[path] = files[path]
        if (path := get_weights_path(module)) in files:
            exported[path] = base64.b64decode(files[path])
    return exported | {MODULES_FILE: modules}, omitted_names


def build_embedder_files(
    files: Json,
    *,
    hidden_size: int,
    max_length: int,
    pooling: str | None,
    query_prompt: str | None,
    passage_prompt: str | None,
) -> Json:
    """Return a model's `files`, changed to describe an embedder trained with these settings.

    Args:
        files: The files of any model. One that is not an embedder gets mean pooling.
        hidden_size: The encoder's hidden size.
        max_length: Maximum tokens per text.
        pooling: Replaces the pooling mode, unless it is None.
        query_prompt: Replaces the prompt of queries, unless it is None.
        passage_prompt: Replaces the prompt of passages, unless it is None. If either prompt is
            replaced, the prompt of passages becomes the default.
    """
    model_type = files.get(MODEL_CONFIG, {}).get("model_type", "SentenceTransformer")
    if MODULES_FILE not in files or model_type != "SentenceTransformer":
        files = files | {MODULES_FILE: _NEW_MODULES, MODEL_CONFIG: {}, TRANSFORMER_CONFIG: {}}
        files.pop(get_config_path(_NEW_MODULES[1]), None)
        pooling = pooling or "mean"
    settings = read_sentence_settings(files)
    assert settings
    model_config = files.get(MODEL_CONFIG, {}) | {"similarity_fn_name": "cosine"}
    if (query_prompt, passage_prompt) != (None, None):
        stored_query_prompt, stored_passage_prompt = settings.get_retrieval_prompts()
        query_prompt = stored_query_prompt if query_prompt is None else query_prompt
        passage_prompt = stored_passage_prompt if passage_prompt is None else passage_prompt
        passage_names = [PASSAGE_PROMPTS[0], *settings.prompts.keys() & PASSAGE_PROMPTS]
        prompts = {QUERY_PROMPT: query_prompt} | dict.fromkeys(passage_names, passage_prompt)
        model_config["prompts"] = settings.prompts | prompts
        model_config["default_prompt_name"] = PASSAGE_PROMPTS[0]
    files = remove_max_length(files)
    transformer_config = files.get(TRANSFORMER_CONFIG, {}) | {"max_seq_length": max_length}
    files = files | {MODEL_CONFIG: model_config, TRANSFORMER_CONFIG: transformer_config}
    if pooling:  # in the older form, which every release of the library reads
        files[get_config_path(files[MODULES_FILE][1])] = {
            "word_embedding_dimension": hidden_size,
            **{key: mode == pooling for key, mode in LEGACY_POOLING_KEYS.items()},
            "include_prompt": settings.include_prompt,
        }
    return files


def remove_max_length(files: Json) -> Json:
    """Return a copy of `files` whose Transformer module, if any, sets no length limit."""
    if TRANSFORMER_CONFIG not in files:
        return dict(files)
    config = dict(files[TRANSFORMER_CONFIG])
    config.pop("max_seq_length", None)
    for key in PROCESSOR_ARGUMENT_KEYS:
        if config.get(key):
            config[key] = dict(config[key])
            config[key].pop("model_max_length", None)
    return files | {TRANSFORMER_CONFIG: config}


def list_output_weights(layers: Sequence[OutputLayer]) -> dict[str, Tensor]:
    """Return the weights of `layers`, under their parameter names in an embedder's checkpoint."""
    return {
        f"{OUTPUT_WEIGHT_PREFIX}{index}.{name}": weight
        for index, layer in enumerate(layers)
        for name, weight in layer.read_weights().items()
    }


def replace_output_weights(files: Json, weights: Mapping[str, Tensor]) -> Json:
    """Return `files` with the trained `weights`, which are named as by `list_output_weights`."""
    settings = read_sentence_settings(files)
    files = dict(files)
    for index, layer in enumerate(settings.output_layers if settings else ()):
        prefix = f"{OUTPUT_WEIGHT_PREFIX}{index}."
        if tensors := {name: weights[prefix + name] for name in layer.read_weights()}:
            files[layer.weights_path] = encode_weights(tensors)
    return files
