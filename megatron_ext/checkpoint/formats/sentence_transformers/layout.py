"""The names and paths of a sentence-transformers model's files, modules and prompts."""

import base64
import json
from pathlib import PurePosixPath
from typing import Any

import safetensors.torch
from torch import Tensor

Json = dict[str, Any]

MODULES_FILE = "modules.json"
TRANSFORMER_CONFIG = "sentence_bert_config.json"
MODEL_CONFIG = "config_sentence_transformers.json"
# sentence-transformers reads the first of these files that is not empty.
TRANSFORMER_CONFIG_NAMES = tuple(
    f"sentence_{family}_config.json"
    for family in ("bert", "roberta", "distilbert", "camembert", "albert", "xlm-roberta", "xlnet")
)
TRUNCATION = "truncate_dim"
QUERY_PROMPT = "query"
PASSAGE_PROMPTS = ("document", "passage", "corpus")  # in order of preference
_MODULE_CONFIG = "config.json"
WEIGHT_FILES = ("model.safetensors", "pytorch_model.bin")  # in order of preference
MODULES_WITH_WEIGHTS = ("Dense", "LayerNorm")


def get_module_name(module: Json) -> str:
    """Return the class of a modules.json entry.

    The library's classes are returned without their package, which differs between its releases.
    """
    name: str = module["type"]
    return name.rpartition(".")[2] if name.startswith("sentence_transformers.") else name


def get_config_path(module: Json) -> str:
    """Return the relative path of the config of a module other than the Transformer."""
    return str(PurePosixPath(module["path"], _MODULE_CONFIG))


def get_weights_path(module: Json) -> str:
    """Return the relative path of a module's weights."""
    return str(PurePosixPath(module["path"], WEIGHT_FILES[0]))


def get_encoder_subdirectory(modules: list[Json]) -> str:
    """Return the directory of the Transformer's files, or "" for the root.

    Raises:
        ValueError: An entry of modules.json is malformed, or its path leaves the model's directory.
    """
    for module in modules:
        if not all(isinstance(module.get(key), str) for key in ("path", "type")):
            raise ValueError(f"the entry {json.dumps(module)} requires a string path and type")
        path = PurePosixPath(module["path"])
        if path.is_absolute() or ".." in path.parts:
            raise ValueError(f"the module path {path} is outside the model's directory")
    if modules and get_module_name(modules[0]) == "Transformer":
        return "/".join(PurePosixPath(modules[0]["path"]).parts)
    return ""


def list_modules_with_directories(modules: list[Json]) -> list[Json]:
    """Return the non-Transformer modules whose `path` is a subdirectory of the model directory."""
    return [
        module
        for module in modules
        if get_module_name(module) != "Transformer"
        and (path := PurePosixPath(module["path"])).parts
        and not path.is_absolute()
        and ".." not in path.parts
    ]


def encode_weights(tensors: dict[str, Tensor]) -> str:
    """Return `tensors` as a safetensors file in base64."""
    return base64.b64encode(safetensors.torch.save(tensors)).decode()
