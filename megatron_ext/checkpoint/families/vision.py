"""Loader for Hugging Face ViT and DeiT. Only `infer` and `profile` accept these models."""

from dataclasses import dataclass
from typing import Any, NoReturn

import torch

from megatron_ext.checkpoint.architecture import Architecture
from megatron_ext.checkpoint.families.builtin.deit import DEIT
from megatron_ext.checkpoint.families.builtin.vit import VIT
from megatron_ext.checkpoint.families.family import Json
from megatron_ext.checkpoint.formats import huggingface
from megatron_ext.checkpoint.lazy_tensor import LazyTensor, report_read_errors
from megatron_ext.checkpoint.source import ModelSource
from megatron_ext.models.vision import VisionConfig
from megatron_ext.tokenization.hub import describe_download, find_unverified_files
from megatron_ext.utils.errors import UserError

PREPROCESSOR_FILE = "preprocessor_config.json"
FAMILIES = {family.model_type: family for family in (VIT, DEIT)}


@dataclass(frozen=True, kw_only=True)
class VisionSource(ModelSource):
    """An opened vision transformer.

    Attributes:
        vision: The image and patch sizes, and the heads.
        class_names: The classifier's labels, or None if the model has no classifier.
        preprocessor: The content of preprocessor_config.json, or None if the file is absent.
    """

    vision: VisionConfig
    class_names: tuple[str, ...] | None
    preprocessor: Json | None


def open_vision(name: str) -> VisionSource:
    """Open a directory or hub name whose `model_type` is in `FAMILIES`."""
    directory, declared = huggingface.read_model_files(name)
    family = FAMILIES[declared[huggingface.CONFIG_FILE]["model_type"]]
    config, weights = huggingface.open_family(
        name, directory, family, declared[huggingface.CONFIG_FILE], "vision"
    )
    values = family.fill_defaults(declared[huggingface.CONFIG_FILE])
    if not values["qkv_bias"]:  # a native block has biases in all linear layers or in none
        zeros = torch.zeros(3 * config.num_attention_heads * config.head_size)
        for layer in range(config.num_layers):
            weights[f"encoder.blocks.{layer}.qkv.bias"] = LazyTensor.from_tensor(zeros)
    heads = {
        head: weights[f"{head}.weight"].shape[0]
        for head in ("classifier", "distillation", "pooler")
        if f"{head}.weight" in weights
    }
    with report_read_errors(directory / huggingface.CONFIG_FILE):
        vision = VisionConfig(
            image=(values["num_channels"], *_parse_size(values["image_size"])),
            patch=_parse_size(values["patch_size"]),
            has_distillation_token=family is DEIT,
            heads=heads,
        )
        label_names = values["id2label"] or {}
        class_names = tuple(
            label_names.get(str(index), f"LABEL_{index}")
            for index in range(heads.get("classifier", 0))
        )

    def open_tokenizer() -> NoReturn:
        raise UserError(f"{name} is a vision model, so it has no tokenizer.")

    path = huggingface.fetch_model_files(name, [PREPROCESSOR_FILE]) / PREPROCESSOR_FILE
    if find_unverified_files(name, path.parent, [PREPROCESSOR_FILE]):
        raise UserError(
            f"The hub cache has no record of {PREPROCESSOR_FILE} for {name}, so its image "
            f"preprocessing is unknown. {describe_download(name)}"
        )
    return VisionSource(
        name=name,
        architecture=Architecture("vision", config, declared),
        weights=weights,
        open_tokenizer=open_tokenizer,
        vision=vision,
        class_names=class_names or None,
        preprocessor=huggingface.read_json(path) if path.exists() else None,
    )


def _parse_size(size: Any) -> tuple[int, int]:
    """Return (height, width) from `size`, which is an integer or a pair of integers."""
    height, width = (size, size) if isinstance(size, int) else size
    return height, width
