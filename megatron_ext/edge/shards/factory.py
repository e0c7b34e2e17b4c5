"""Opening any supported model for sharded inference."""

from pathlib import Path

import torch

from megatron_ext.base.data_config import TokenizerConfig
from megatron_ext.base.model_config import NO_OVERRIDES, ModelOverrides
from megatron_ext.checkpoint import open_model
from megatron_ext.checkpoint.families import vision
from megatron_ext.checkpoint.formats.huggingface import CONFIG_FILE, read_model_files
from megatron_ext.checkpoint.loader import is_path
from megatron_ext.edge.shards import convnets
from megatron_ext.edge.shards.base import Shard, ShardedModel
from megatron_ext.edge.shards.text import ShardedEncoder, can_shard
from megatron_ext.edge.shards.unsharded import UnshardedModel
from megatron_ext.edge.shards.vision import ShardedVisionTransformer
from megatron_ext.ops.device import choose_device
from megatron_ext.utils.errors import UnknownFamilyError, UnreadableFileError, UserError

__all__ = ["Shard", "ShardedModel", "module_shard_factory", "open_sharded"]


def open_sharded(
    name: str | Path,
    weights_file: str | Path | None = None,
    tokenizer: TokenizerConfig | None = None,
    overrides: ModelOverrides = NO_OVERRIDES,
) -> ShardedModel:
    """Open a model for sharded inference, without reading its weight values.

    Args:
        name: A checkpoint directory, a Hugging Face name, `torchvision/ARCHITECTURE`, or a state
            dict file of a ResNet or AlexNet.
        weights_file: A local copy of `name`: a file for a torchvision model, and otherwise a
            directory.
        tokenizer: Tokenizer options for a checkpoint that does not include a tokenizer.
        overrides: Model settings that a Megatron-LM checkpoint does not store.
    """
    path = Path(name)
    is_local = is_path(name)
    if not is_local and str(name).startswith(convnets.TORCHVISION_PREFIX):
        return convnets.open_torchvision(str(name), Path(weights_file) if weights_file else None)
    if weights_file:
        if not Path(weights_file).is_dir():
            raise UserError(
                f"{weights_file} is not a directory, and only {convnets.TORCHVISION_PREFIX} models "
                f"accept a single weights file. Pass only {name}, or a directory with its "
                f"{CONFIG_FILE} "
                "and weights."
            )
        return open_sharded(Path(weights_file), None, tokenizer, overrides)
    if path.is_file():
        try:
            return convnets.open_weights_file(path)
        except UnreadableFileError as error:
            hint = "If it is not a weights file, pass the model's directory or hub name instead."
            raise UserError(f"{error} {hint}") from None
    if not is_local or (path / CONFIG_FILE).exists():
        config = read_model_files(str(name))[1][CONFIG_FILE]
        if config.get("model_type") in vision.FAMILIES:
            return ShardedVisionTransformer(vision.open_vision(str(name)))
        if "pretrained_cfg" in config:
            return convnets.open_timm(str(name), config)
    try:
        source = open_model(name, tokenizer, overrides)
    except UnknownFamilyError as error:
        image_families = f"{', '.join(vision.FAMILIES)}, and the ResNets of timm and torchvision"
        raise UserError(f"{error} Supported image models: {image_families}.") from None
    return ShardedEncoder(source) if can_shard(source) else UnshardedModel(source)


def module_shard_factory(
    model_name: str | Path,
    model_file: str | Path | None,
    layer_start: int,
    layer_end: int,
    stage: int = 0,
    device: torch.device | str | None = None,
    int8: bool = False,
) -> Shard:
    """Load a range of a model's layers. The signature matches PipeEdge's `module_shard_factory`.

    Args:
        model_name: The model's name or path, passed to `open_sharded` as `name`.
        model_file: A local copy of the model, passed to `open_sharded` as `weights_file`.
        layer_start: The first layer, counted from 1.
        layer_end: The last layer, inclusive.
        stage: Ignored, since a shard does not depend on its position in the pipeline.
        device: The device of the shard. Default: the GPU if available, otherwise the CPU.
        int8: Whether the transformer blocks multiply matrices in int8, on a CPU.
    """
    model = open_sharded(model_name, model_file)
    return model.load_shard(layer_start, layer_end, device or choose_device(None), int8=int8)
