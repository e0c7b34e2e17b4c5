"""Reading a sentence-transformers model's files, and the embedding settings in them."""

import base64
import json
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path, PurePosixPath

import safetensors.torch
from torch import Tensor

from megatron_ext.checkpoint.formats.sentence_transformers.key_policies import (
    LEGACY_POOLING_KEYS,
    MODEL_KEY_POLICIES,
    MODULE_KEY_POLICIES,
    PROCESSOR_ARGUMENT_KEYS,
    fill_defaults,
    find_unsupported_keys,
)
from megatron_ext.checkpoint.formats.sentence_transformers.layout import (
    MODEL_CONFIG,
    MODULES_FILE,
    MODULES_WITH_WEIGHTS,
    PASSAGE_PROMPTS,
    QUERY_PROMPT,
    TRANSFORMER_CONFIG,
    TRANSFORMER_CONFIG_NAMES,
    TRUNCATION,
    WEIGHT_FILES,
    Json,
    encode_weights,
    get_config_path,
    get_encoder_subdirectory,
    get_module_name,
    get_weights_path,
    list_modules_with_directories,
)

_OUTPUT_MODULES = ("Dense", "LayerNorm", "Dropout", "Normalize")


@dataclass(frozen=True)
class OutputLayer:
    """An operation on the pooled vector.

    Attributes:
        name: "Dense", "LayerNorm", "Normalize", or `TRUNCATION`.
        config: The implemented keys of the module's config, with their defaults filled in.
        encoded_weights: A safetensors file in base64, or "" for a layer without weights.
        weights_path: The key of `encoded_weights` in the model's files.
    """

    name: str
    config: Json = field(default_factory=dict)
    encoded_weights: str = field(default="", repr=False)
    weights_path: str = ""

    def read_weights(self) -> dict[str, Tensor]:
        if not self.encoded_weights:
            return {}
        return safetensors.torch.load(base64.b64decode(self.encoded_weights))


@dataclass(frozen=True, kw_only=True)
class SentenceSettings:
    """The embedding settings of a sentence-transformers model.

    Attributes:
        pooling: Mode names of sentence-transformers. Their outputs are concatenated.
        include_prompt: Whether the prompt's tokens are pooled.
        output_layers: The operations after pooling, except for a final normalization.
        normalize: Whether the last operation scales the vector to unit L2 norm.
        max_length: Maximum tokens per text, including special tokens.
        lower_case: Whether texts are lowercased before tokenization.
        prompts: Text prefixes by name.
        default_prompt: The key in `prompts` of the default prompt, or None.
        similarity: The name of the function that compares vectors.
        other_modules: Names of the modules whose type or position is unsupported.
        unsupported_settings: A description of each rejected key and each missing file.
    """

    pooling: tuple[str, ...] = ("mean",)
    include_prompt: bool = True
    output_layers: tuple[OutputLayer, ...] = ()
    normalize: bool = False
    max_length: int | None = None
    lower_case: bool = False
    prompts: dict[str, str] = field(default_factory=dict)
    default_prompt: str | None = None
    similarity: str = "cosine"
    other_modules: tuple[str, ...] = ()
    unsupported_settings: tuple[str, ...] = ()

    def get_retrieval_prompts(self) -> tuple[str, str]:
        """Return the query and passage prompts, or the default prompt if neither is set."""
        query_prompt = self.prompts.get(QUERY_PROMPT) or ""
        passage_prompt = next(filter(None, map(self.prompts.get, PASSAGE_PROMPTS)), "")
        if query_prompt or passage_prompt:
            return query_prompt, passage_prompt
        default_prompt = self.prompts.get(self.default_prompt or "") or ""
        return default_prompt, default_prompt


def read_module_files(
    modules: list[Json],
    directory: Path,
    fetch_file: Callable[[str], Path],
    read_json: Callable[[Path], Json],
    read_tensors: Callable[[Path], dict[str, Tensor]],
) -> Json:
    """Return a model's sentence-transformers files, with the Transformer moved to the root.

    Args:
        modules: The content of modules.json.
        directory: The model's directory, which holds its JSON files.
        fetch_file: Downloads a model file if it exists, and returns its local path.
        read_json: Reads a JSON file.
        read_tensors: Reads a weights file.
    """
    subdirectory = get_encoder_subdirectory(modules)
    files: Json = {
        MODULES_FILE: [modules[0] | {"path": ""}, *modules[1:]] if subdirectory else modules,
    }
    if (directory / MODEL_CONFIG).exists():
        files[MODEL_CONFIG] = read_json(directory / MODEL_CONFIG)
    for name in TRANSFORMER_CONFIG_NAMES:
        if (path := directory / subdirectory / name).exists() and not files.get(TRANSFORMER_CONFIG):
            files[TRANSFORMER_CONFIG] = read_json(path)
    for module in list_modules_with_directories(modules):
        if (path := directory / get_config_path(module)).exists():
            files[get_config_path(module)] = read_json(path)
        for name in WEIGHT_FILES if get_module_name(module) in MODULES_WITH_WEIGHTS else ():
            relative_path = str(PurePosixPath(module["path"], name))
            if (path := fetch_file(relative_path)).exists():
                files[get_weights_path(module)] = encode_weights(read_tensors(path))
                break
    return files


def read_sentence_settings(files: Json) -> SentenceSettings | None:
    """Return the settings in a model's `files`, or None if it has no modules.json.

    Unsupported modules and keys are recorded, not raised: they matter only for embedding.
    """
    if MODULES_FILE not in files:
        return None
    model_config = fill_defaults(files.get(MODEL_CONFIG, {}), MODEL_KEY_POLICIES)
    if model_config["model_type"] != "SentenceTransformer":
        # The library ignores the modules of a cross-encoder or sparse encoder, and mean-pools.
        return SentenceSettings(max_length=_get_max_length(files, {}))
    problems = []
    other_modules = []
    configs: dict[str, Json] = {}
    layers = []
    for index, module in enumerate(files[MODULES_FILE]):
        name = get_module_name(module)
        if name not in (("Transformer",), ("Pooling",), _OUTPUT_MODULES)[min(index, 2)]:
            other_modules.append(name)
            continue
        path = TRANSFORMER_CONFIG if index == 0 else get_config_path(module)
        config = files.get(path, {}) if index == 0 or module["path"] else {}
        problems += [f"{problem} in {path}" for problem in find_unsupported_keys(name, config)]
        if name in ("Pooling", "Dense") and not config:
            problems.append(f"{path} is missing or empty")
        configs[name] = fill_defaults(config, MODULE_KEY_POLICIES[name])
        weights = files.get(get_weights_path(module), "") if name in MODULES_WITH_WEIGHTS else ""
        if name in MODULES_WITH_WEIGHTS and not weights:
            problems.append(f"the weights of the {name} module {module['path']} are missing")
        if name == "Dense":
            activation = str(configs[name]["activation_function"]).rpartition(".")[2]
            config = configs[name] | {"activation_function": activation}
            layers.append(OutputLayer(name, config, weights, get_weights_path(module)))
        elif name in ("LayerNorm", "Normalize"):
            layers.append(OutputLayer(name, {}, weights, get_weights_path(module)))
    if "Pooling" not in configs:
        problems.append(f"{MODULES_FILE} has no Pooling module after the Transformer")
    if (dimension := model_config[TRUNCATION]) is not None:
        layers.append(OutputLayer(TRUNCATION, {TRUNCATION: dimension}))
        if not isinstance(dimension, int) or dimension < 1:
            problems.append(f"{TRUNCATION}={json.dumps(dimension)} in {MODEL_CONFIG}")
    prompts = model_config["prompts"] or {}
    default_prompt = model_config["default_prompt_name"]
    # The library always defines the query and document prompts, which default to "".
    if default_prompt not in (None, QUERY_PROMPT, PASSAGE_PROMPTS[0], *prompts):
        problems.append(f"default_prompt_name={json.dumps(default_prompt)} is not in prompts")
    normalize = bool(layers) and layers[-1].name == "Normalize"
    pooling_config = configs.get("Pooling", {})
    transformer_config = configs.get("Transformer", {})
    legacy_modes = [mode for key, mode in LEGACY_POOLING_KEYS.items() if pooling_config.get(key)]
    modes = pooling_config.get("pooling_mode") or legacy_modes or "mean"
    return SentenceSettings(
        pooling=(modes,) if isinstance(modes, str) else tuple(modes),
        include_prompt=pooling_config.get("include_prompt", True),
        output_layers=tuple(layers[:-1] if normalize else layers),
        normalize=normalize,
        max_length=_get_max_length(files, transformer_config),
        lower_case=transformer_config.get("do_lower_case", False),
        prompts=prompts,
        default_prompt=default_prompt,
        similarity=model_config["similarity_fn_name"] or "cosine",
        other_modules=tuple(other_modules),
        unsupported_settings=tuple(problems),
    )


def _get_max_length(files: Json, transformer_config: Json) -> int | None:
    """Return the configured max length, or else the minimum of the tokenizer and model limits."""
    for key in PROCESSOR_ARGUMENT_KEYS:
        if max_length := (transformer_config.get(key) or {}).get("model_max_length"):
            return max_length
    if max_length := transformer_config.get("max_seq_length"):
        return max_length
    max_length = files.get("tokenizer_config.json", {}).get("model_max_length")
    max_positions = files.get("config.json", {}).get("max_position_embeddings")
    return min(max_length, max_positions) if max_length and max_positions else max_length
