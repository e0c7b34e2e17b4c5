"""Shards of ViT and DeiT.

Shapes: B images, N tokens per image, T = B * N tokens, D hidden size.
"""

from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np
import torch
from torch import Tensor

from megatron_ext.checkpoint.families.vision import PREPROCESSOR_FILE, VisionSource
from megatron_ext.checkpoint.formats.huggingface import CONFIG_FILE, fetch_model_files, read_json
from megatron_ext.checkpoint.source import get_shapes
from megatron_ext.edge.inputs.base import BatchLimits, InputItem, MicroBatch
from megatron_ext.edge.inputs.image_processor import parse_image_processor
from megatron_ext.edge.inputs.images import ImageReader
from megatron_ext.edge.inputs.preprocessing import Preprocessing
from megatron_ext.edge.shards.base import MULTI_LABEL, REGRESSION, SINGLE_LABEL, Shard, ShardedModel
from megatron_ext.edge.shards.blocks import BlockShard, group_weights_by_layer, load_weight_subset
from megatron_ext.models.vision import VisionModel
from megatron_ext.utils.errors import UserError

# The `image_processor` entry of this file takes precedence over `PREPROCESSOR_FILE`.
_PROCESSOR_CONFIG = "processor_config.json"


class ImageShard(BlockShard):
    """A range of a vision transformer's layers."""

    model: VisionModel
    preprocessing: Preprocessing
    packer = None  # Every image has the same token count, so few distinct row counts occur.

    def embed_inputs(self, *inputs: Tensor) -> tuple[Tensor, Tensor]:
        x_BND = self.model.embeddings(self.preprocessing.normalize_pixels(inputs[0], self.dtype))
        return x_BND.flatten(0, 1), torch.full((len(x_BND),), x_BND.shape[1], device=self.device)

    def apply_head(self, x_TD: Tensor, lengths: np.ndarray) -> Tensor:
        return self.model.apply_head(x_TD.unflatten(0, (len(lengths), -1)))


class ShardedVisionTransformer(ShardedModel):
    """A ViT or DeiT, with the preprocessing of its saved image processor."""

    def __init__(self, source: VisionSource) -> None:
        self.source = source
        self.name = source.name
        self.weights = source.weights
        self.labels = source.class_names
        shapes = get_shapes(self._build_on_meta().named_parameters())
        source.check_shapes(shapes)
        self.layer_weight_names = group_weights_by_layer(shapes, source.config)

        model_config = source.architecture.declared[CONFIG_FILE]
        self.problem_type = model_config.get("problem_type") or SINGLE_LABEL
        if self.problem_type not in (SINGLE_LABEL, MULTI_LABEL, REGRESSION):
            raise UserError(
                f"{CONFIG_FILE} of {self.name}: problem_type={self.problem_type!r} must be "
                f"{SINGLE_LABEL}, {MULTI_LABEL} or {REGRESSION}."
            )
        # A subdirectory names one class per image, so accuracy requires a single-label model.
        scored_labels = self.labels if self.problem_type == SINGLE_LABEL else None
        shape = source.vision.image
        file_name, settings = _read_processor_settings(source)
        if settings is None:
            self.preprocessing = Preprocessing(shape=shape, resize=None, mean=[0.5], std=[0.5])
            self.reader = _MissingProcessorReader(self.preprocessing, scored_labels)
        else:
            location = f"{file_name} of {self.name}"
            self.preprocessing = parse_image_processor(settings, model_config, shape, location)
            self.reader = ImageReader(self.preprocessing, scored_labels)

    def _build_on_meta(self) -> VisionModel:
        with torch.device("meta"):
            return VisionModel(self.source.config, self.source.vision)

    def _build_shard(
        self, layer_indices: range, device: torch.device, dtype: torch.dtype, int8: bool
    ) -> Shard:
        model = self._build_on_meta()
        names = self.list_weight_names(layer_indices)
        load_weight_subset(model, self.weights, names, device, dtype, prepacks=not int8)
        shard = ImageShard(model, layer_indices, model.head_token_count, device, dtype)
        shard.preprocessing = self.preprocessing
        return shard


class _MissingProcessorReader(ImageReader):
    """Rejects image files. The model can still be profiled, or run on normalised pixels."""

    def create_batches(
        self, items: Iterable[InputItem], limits: BatchLimits
    ) -> Iterator[MicroBatch]:
        raise UserError(
            f"The model has no {PREPROCESSOR_FILE}, so its image preprocessing is unknown. Save "
            "its image processor in the model directory."
        )


def _read_processor_settings(source: VisionSource) -> tuple[str, dict[str, Any] | None]:
    """Return the name and settings of the processor file that `transformers` would load."""
    path = fetch_model_files(source.name, [_PROCESSOR_CONFIG]) / _PROCESSOR_CONFIG
    if path.exists() and isinstance(settings := read_json(path).get("image_processor"), dict):
        return _PROCESSOR_CONFIG, settings
    return PREPROCESSOR_FILE, source.preprocessor
