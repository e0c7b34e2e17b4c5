"""Loader for Hugging Face models that does not import `transformers`."""

import json
import re
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
from safetensors import safe_open

from megatron_ext.base.data_config import TokenizerConfig
from megatron_ext.base.model_config import ModelConfig
from megatron_ext.checkpoint.architecture import KINDS_BY_PROBLEM_TYPE, Architecture
from megatron_ext.checkpoint.families.classifiers import read_labels
from megatron_ext.checkpoint.families.config_keys import UnsupportedConfigError
from megatron_ext.checkpoint.families.family import Family, Json
from megatron_ext.checkpoint.families.registry import get_families, infer_model_type
from megatron_ext.checkpoint.families.weight_names import to_native_weights
from megatron_ext.checkpoint.formats import generation_config, sentence_transformers
from megatron_ext.checkpoint.formats.pickles import create_torch_file_loader
from megatron_ext.checkpoint.lazy_tensor import LazyTensor, MappedFiles, report_read_errors
from megatron_ext.checkpoint.source import ModelSource
from megatron_ext.tokenization.hub import (
    describe_download,
    download_snapshot,
    find_unverified_files,
)
from megatron_ext.tokenization.loading import load_tokenizer
from megatron_ext.tokenization.tokenizer import Tokenizer
from megatron_ext.tokenization.tokenizer_files import VOCABULARY_PATTERNS
from megatron_ext.utils.errors import UnknownFamilyError, UserError
from megatron_ext.utils.log import get_logger

logger = get_logger(__name__)

CONFIG_FILE = "config.json"
_WEIGHT_FILES = ("model.safetensors", "pytorch_model.bin")  # in order of preference
_ENCODER_FILES = (CONFIG_FILE, "tokenizer_config.json", generation_config.FILE_NAME)
_SENTENCE_TRANSFORMERS_FILES = (
    sentence_transformers.MODULES_FILE,
    sentence_transformers.MODEL_CONFIG,
    *sentence_transformers.TRANSFORMER_CONFIG_NAMES,
    f"*/{CONFIG_FILE}",
)
_BUFFER_SUFFIXES = (".position_ids", ".token_type_ids")  # older releases saved these buffers
_COMPARED_ROW_COUNT = 64  # rows compared to verify that two tensors are tied


def is_huggingface_directory(directory: Path) -> bool:
    """Return whether `directory` has modules.json, or both weights and config.json.

    config.json alone is not enough, since other tools use that name too.
    """
    names = (name + suffix for name in _WEIGHT_FILES for suffix in ("", ".index.json"))
    if (directory / sentence_transformers.MODULES_FILE).exists():
        return True
    return (directory / CONFIG_FILE).exists() and any((directory / name).exists() for name in names)


def open_huggingface(name: str, tokenizer: TokenizerConfig) -> ModelSource:
    """Open a text model of a registered family.

    Args:
        name: A directory or a hub name.
        tokenizer: The tokenizer flags, which are used if a directory has no tokenizer files.

    Raises:
        UnknownFamilyError: No family that can be loaded has the model's `model_type`.
        UserError: A file is missing or corrupt, or config.json has an unsupported value.
    """
    directory, declared = read_model_files(name)
    location = get_encoder_location(name, directory, declared)
    is_local = Path(location).is_dir()
    with report_read_errors(directory / CONFIG_FILE):
        family = _get_text_family(name, declared[CONFIG_FILE].get("model_type"))
        labels, problem_type = read_labels(declared[CONFIG_FILE], family.default_label_count)
    kind = KINDS_BY_PROBLEM_TYPE[problem_type]
    if not (labels and family.get_heads(kind)):
        labels = ()
        problem_type = "single_label"
        kind = family.default_kind
    config, weights = open_family(location, directory, family, declared[CONFIG_FILE], kind)
    config = replace(
        config,
        bert_no_binary_head="sentence_head.weight" not in weights,
        no_lm_head=config.no_lm_head or bool(labels),
        has_output_bias="output_bias.bias" in weights,
        labels=labels,
        problem_type=problem_type,
    )

    if config.heads_read_decoder and not labels and sentence_transformers.MODULES_FILE in declared:
        raise UserError(
            f"sentence-transformers pools the decoder's output of {name}, which is not supported. "
            f"Remove its {sentence_transformers.MODULES_FILE} to pool the encoder's output instead."
        )

    generation_cache_problem = None
    if not config.decoder_num_layers:
        declared.pop(generation_config.FILE_NAME, None)
    elif find_unverified_files(name, directory, [generation_config.FILE_NAME]):
        generation_cache_problem = (
            f"The hub cache has no record of {generation_config.FILE_NAME} for {name}, so its "
            f"generation settings are unknown. {describe_download(name)}"
        )

    def open_tokenizer() -> Tokenizer:
        if not is_local or any(any(directory.glob(pattern)) for pattern in VOCABULARY_PATTERNS):
            return Tokenizer.open(location)
        if (explicit_tokenizer := load_tokenizer(tokenizer)) is None:
            raise UserError(f"{name} has no tokenizer. Pass --tokenizer-model or --vocab-file.")
        return explicit_tokenizer

    return ModelSource(
        name=name,
        architecture=Architecture(kind, config, declared),
        weights=weights,
        open_tokenizer=open_tokenizer,
        cache_problem=None if labels else find_cache_problem(name, directory, declared),
        generation_cache_problem=generation_cache_problem,
    )


def open_family(
    name: str, directory: Path, family: Family, huggingface_config: Json, kind: str
) -> tuple[ModelConfig, dict[str, LazyTensor]]:
    """Return a model's native config, and its weights under native names.

    Args:
        name: A directory or a hub name.
        directory: The model directory that `read_model_files` returned.
        family: The model's family.
        huggingface_config: The content of config.json.
        kind: The `Architecture.kind`, which selects the heads.
    """
    with report_read_errors(directory / CONFIG_FILE):
        try:
            config = family.read_config(huggingface_config)
        except UnsupportedConfigError as error:
            raise UserError(f"Cannot load {name}: in its {CONFIG_FILE}, {error}") from None
    weights = _open_weights(name, family, kind)
    family.prepare_import(weights, family.fill_defaults(huggingface_config))
    names = family.get_weight_names(config, kind)
    untied_name = (
        f"{names['output']}.weight" if config.untie_embeddings_and_output_weights else None
    )
    _resolve_tied_weights(name, weights, family, untied_name)
    return config, to_native_weights(names, weights, config)


def read_model_files(name: str) -> tuple[Path, Json]:
    """Return a model's directory, and the content of its JSON files by relative path.

    The model may be of any family. A missing `model_type` is inferred where that is possible.
    For a sentence-transformers model, the directory is that of its Transformer module.
    """
    directory = fetch_model_files(name, [*_ENCODER_FILES, *_SENTENCE_TRANSFORMERS_FILES])
    declared: Json = {}
    if (directory / sentence_transformers.MODULES_FILE).exists():
        directory, declared = _read_sentence_transformers_files(name, directory)
    declared |= _read_encoder_files(directory)
    with report_read_errors(directory / CONFIG_FILE):
        if "model_type" not in declared[CONFIG_FILE] and (
            found := infer_model_type(declared[CONFIG_FILE])
        ):
            declared[CONFIG_FILE]["model_type"] = found
    return directory, declared


def get_encoder_location(name: str, directory: Path, declared: Json) -> str:
    """Return the hub name or path of the weights and tokenizer, given `read_model_files(name)`."""
    modules = sentence_transformers.MODULES_FILE
    is_subdirectory = modules in declared and not (directory / modules).exists()
    return str(directory) if is_subdirectory else name


def open_safetensors(path: Path) -> Callable[[str], torch.Tensor]:
    """Memory-map the file at `path`, and return a function that loads a tensor by name."""
    return safe_open(path, "pt").get_tensor


def read_json(path: Path) -> Any:
    """Read a JSON object, or a list for modules.json. Other JSON types raise `UserError`."""
    expected_type = list if path.name == sentence_transformers.MODULES_FILE else dict
    with report_read_errors(path):
        content = json.loads(path.read_bytes())
        if not isinstance(content, expected_type):
            raise ValueError(f"expected a {expected_type.__name__}, not a {type(content).__name__}")
        return content


def fetch_model_files(name: str, patterns: list[str], shows_progress: bool = False) -> Path:
    """Return a model's directory. For a hub name, download the files that match `patterns`."""
    return Path(name) if Path(name).is_dir() else download_snapshot(name, patterns, shows_progress)


def find_cache_problem(name: str, directory: Path, declared: Json) -> str | None:
    """Return a message if the hub cache may lack a file that sentence-transformers would read.

    Args:
        name: The model's hub name or directory.
        directory: The model directory that `read_model_files` returned.
        declared: The JSON file contents that `read_model_files` returned.
    """
    required_files = [sentence_transformers.MODULES_FILE]
    if sentence_transformers.MODULES_FILE in declared:
        required_files.append(sentence_transformers.TRANSFORMER_CONFIG)
        for module in declared[sentence_transformers.MODULES_FILE]:
            if sentence_transformers.get_module_name(module) not in ("Transformer", "Normalize"):
                required_files.append(f"{module['path']}/{CONFIG_FILE}")
    if not (missing_files := find_unverified_files(name, directory, required_files)):
        optional_file = sentence_transformers.MODEL_CONFIG  # older models lack it
        if len(required_files) > 1 and find_unverified_files(name, directory, [optional_file]):
            logger.warning(
                f"The hub cache has no record of {optional_file} for {name}, so any prompts or "
                f"truncate_dim that it defines are not applied. {describe_download(name)}"
            )
        return None
    return (
        f"The hub cache has no record of {', '.join(missing_files)} for {name}, so its pooling "
        f"settings are unknown. {describe_download(name)}"
    )


def fetch_weights(name: str) -> list[Path]:
    """Return the paths of a model's weight files, downloading them for a hub name."""
    for file_name in _WEIGHT_FILES:
        stem, extension = file_name.split(".")
        index_name = f"{file_name}.index.json"
        patterns = [file_name, index_name, f"{stem}-*-of-*.{extension}"]
        directory = fetch_model_files(name, patterns, shows_progress=True)
        if (directory / file_name).exists():
            return [directory / file_name]
        if (directory / index_name).exists():
            shard_names = set(read_json(directory / index_name)["weight_map"].values())
            return [directory / shard_name for shard_name in sorted(shard_names)]
    raise UserError(f"{name} has no {' or '.join(_WEIGHT_FILES)}. Pass a model with weights.")


def open_weight_files(paths: list[Path]) -> dict[str, LazyTensor]:
    """Return the tensors of safetensors files or of `torch.save` files, without reading them."""
    is_safetensors = paths[0].suffix.lower() == ".safetensors"
    load_torch_file = create_torch_file_loader()

    def open_file(path: Path) -> Callable[[str], torch.Tensor]:
        if not is_safetensors:
            return load_torch_file(path).__getitem__
        # Getting a tensor can page in megabytes, so each tensor gets its own short-lived mapping.
        return lambda key: open_safetensors(path)(key)

    files = MappedFiles(open_file)
    weights: dict[str, LazyTensor] = {}
    for path in paths:
        with report_read_errors(path):
            keys = (safe_open(path, "pt") if is_safetensors else load_torch_file(path)).keys()
            weights |= {key: files.open_tensor(path, key) for key in keys}
    return weights


def _get_text_family(name: str, model_type: str | None) -> Family:
    families = {
        family.model_type: family
        for family in get_families().values()
        if family.is_loadable and family.default_kind != "vision"
    }
    if model_type is None:
        raise UnknownFamilyError(
            f"The {CONFIG_FILE} of {name} has no model_type. Set it to one of: "
            f"{', '.join(families)}."
        )
    if model_type not in families:
        raise UnknownFamilyError(
            f"{name} has the model_type {model_type}, which is not supported. The supported text "
            f"models are: {', '.join(families)}."
        )
    return families[model_type]


def _read_encoder_files(directory: Path) -> Json:
    names = [name for name in _ENCODER_FILES if name == CONFIG_FILE or (directory / name).exists()]
    declared = {name: read_json(directory / name) for name in names}
    # Keep only the length limit: `Tokenizer.save` writes the other tokenizer settings.
    max_length = declared.pop("tokenizer_config.json", {}).get("model_max_length")
    if max_length and max_length < 2**31:  # `transformers` stores a huge value for "no limit"
        declared["tokenizer_config.json"] = {"model_max_length": int(max_length)}
    return declared


def _read_sentence_transformers_files(name: str, root: Path) -> tuple[Path, Json]:
    """Return the directory of the Transformer module, and the files of all modules."""
    modules = read_json(root / sentence_transformers.MODULES_FILE)
    with report_read_errors(root / sentence_transformers.MODULES_FILE):
        subdirectory = sentence_transformers.get_encoder_subdirectory(modules)
        module_names = [sentence_transformers.get_module_name(module) for module in modules]
    if subdirectory:
        fetch_model_files(name, [f"{subdirectory}/*"], shows_progress=True)
    elif not (root / CONFIG_FILE).exists() and module_names[:1] != ["Transformer"]:
        raise UserError(
            f"{name} consists of the sentence-transformers module(s) {', '.join(module_names)}. "
            "Only models whose first module is a Transformer are supported."
        )
    files = sentence_transformers.read_module_files(
        modules,
        root,
        lambda path: fetch_model_files(name, [path]) / path,
        read_json,
        lambda path: {key: weight.read() for key, weight in open_weight_files([path]).items()},
    )
    return root / subdirectory, files


def _open_weights(name: str, family: Family, kind: str) -> dict[str, LazyTensor]:
    """Return the weights that are not ignored, with current names and `base_model_prefix`."""
    ignored_suffixes = _BUFFER_SUFFIXES + family.ignored_weights
    for head in family.get_heads(kind):
        ignored_suffixes += head.ignored_weights
    weights = {
        re.sub(r"\.gamma$", ".weight", re.sub(r"\.beta$", ".bias", key)): weight
        for key, weight in open_weight_files(fetch_weights(name)).items()
        if not key.endswith(ignored_suffixes)
    }
    prefix = f"{family.base_model_prefix}."
    if any(key.startswith(prefix) for key in weights):
        return weights
    return {prefix + key: weight for key, weight in weights.items()}


def _resolve_tied_weights(
    name: str, weights: dict[str, LazyTensor], family: Family, untied_name: str | None
) -> None:
    """Remove the copies of tied weights in place. `untied_name` is a copy that stays separate."""
    for copy_name, original_name in family.tied_weights.items():
        if copy_name == untied_name and original_name in weights:
            weights.setdefault(copy_name, weights[original_name])  # a file may omit an equal tensor
        elif copy_name in weights:
            copy = weights.pop(copy_name)
            original = weights.setdefault(original_name, copy)
            if not torch.equal(_read_first_rows(copy), _read_first_rows(original)):
                raise UserError(
                    f"In {name}, {copy_name} differs from {original_name}, although "
                    "tie_word_embeddings ties them. Untied weights are unsupported in this family."
                )


def _read_first_rows(weight: LazyTensor) -> torch.Tensor:
    return weight.slice_rows(0, min(weight.shape[0], _COMPARED_ROW_COUNT)).read()
