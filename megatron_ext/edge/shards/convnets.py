"""Shards of ResNet and AlexNet, built from torchvision's modules.

Activations are [images, channels, height, width] within a shard, and channels-last between shards.
"""

from collections.abc import Mapping, Sequence
from pathlib import Path
from types import ModuleType
from typing import Any

import torch
from PIL import Image
from torch import Tensor, nn

from megatron_ext.checkpoint.formats import huggingface
from megatron_ext.checkpoint.lazy_tensor import LazyTensor, report_read_errors
from megatron_ext.checkpoint.source import get_shapes, load_tensors
from megatron_ext.edge.inputs.base import Tensors
from megatron_ext.edge.inputs.images import ImageReader
from megatron_ext.edge.inputs.preprocessing import Preprocessing, ShortestEdgeResize
from megatron_ext.edge.shards.base import Shard, ShardedModel
from megatron_ext.utils.errors import UserError

TORCHVISION_PREFIX = "torchvision/"
ARCHITECTURES = (
    "alexnet",
    *(f"resnet{depth}" for depth in (18, 34, 50, 101, 152)),
    *(f"resnext{size}" for size in ("50_32x4d", "101_32x8d", "101_64x4d")),
    *(f"wide_resnet{depth}_2" for depth in (50, 101)),
)
_UNUSED_BUFFER_NAME = "num_batches_tracked"


class ConvLayer(nn.Module):
    """One layer of a convolutional network.

    Its state is `[activations]`, or `[branch, shortcut]` inside a residual block.

    Args:
        modules: The modules that are applied in sequence to one tensor of the state.
        is_shortcut: Whether `modules` are applied to the shortcut instead of the first tensor.
        starts_block: Whether the input also becomes the shortcut.
        ends_block: Whether the output is the ReLU of the branch plus the shortcut.
    """

    def __init__(
        self,
        *modules: nn.Module,
        is_shortcut: bool = False,
        starts_block: bool = False,
        ends_block: bool = False,
    ) -> None:
        super().__init__()
        self.body = nn.Sequential(*modules)
        self.state_index = int(is_shortcut)
        self.starts_block = starts_block
        self.ends_block = ends_block

    def forward(self, state: list[Tensor]) -> list[Tensor]:
        state = state * 2 if self.starts_block else list(state)
        state[self.state_index] = self.body(state[self.state_index])
        return [(state[0] + state[1]).relu_()] if self.ends_block else state


class ConvShard(Shard):
    """A shard with the zero-based `layer_indices` of `model`, created on the meta device."""

    def __init__(
        self, model: ShardedConvNet, layer_indices: range, device: torch.device, dtype: torch.dtype
    ) -> None:
        super().__init__(device, dtype)
        all_layers = _split_into_layers(model.build_on_meta())
        self.layers = nn.Sequential(*all_layers[layer_indices.start : layer_indices.stop])
        self.preprocessing = model.preprocessing if layer_indices.start == 0 else None
        self.is_last = layer_indices.stop == model.layer_count

    def run_layers(self, *tensors: Tensor) -> Tensors:
        if self.preprocessing:
            pixels = self.preprocessing.normalize_pixels(tensors[0], self.dtype)
            state = [pixels.contiguous(memory_format=torch.channels_last)]
        else:
            state = [x.movedim(-1, 1) for x in tensors]
        state = self.layers(state)
        if self.is_last:
            return (state[0].float(),)
        return tuple(x.movedim(1, -1).contiguous() for x in state)


class ShardedConvNet(ShardedModel):
    """A ResNet or AlexNet classifier.

    Args:
        name: The model's name or path.
        architectures: Candidate torchvision architectures, matched against the `weights` shapes.
        weights: A state dict with torchvision's names.
        preprocessing: The conversion of images to the model's input.
        labels: The class names. Default: the ImageNet class names for 1,000 classes, and otherwise
            the class indices.
    """

    has_identical_blocks = False

    def __init__(
        self,
        name: str,
        architectures: Sequence[str],
        weights: Mapping[str, LazyTensor],
        preprocessing: Preprocessing,
        labels: Sequence[str] | None = None,
    ) -> None:
        self.name = name
        self.preprocessing = preprocessing
        self.weights = {key: value for key, value in weights.items() if _is_used(key)}
        shapes = {key: weight.shape for key, weight in self.weights.items()}
        if not (bias_shape := shapes.get("fc.bias") or shapes.get("classifier.6.bias")):
            raise UserError(
                f"{name} is not a ResNet or AlexNet with a classifier. Pass the state dict of a "
                "ResNet or AlexNet, or the directory of a transformer."
            )
        self.class_count = bias_shape[0]
        for architecture in architectures:
            self.architecture = architecture
            network = self.build_on_meta()
            tensors = _get_used_tensors(network)
            if get_shapes(tensors.items()) == shapes:
                break
        else:
            raise UserError(
                f"The weights of {name} do not match {' or '.join(architectures)}. Pass a complete "
                "state dict with torchvision's names."
            )
        names_by_id = {id(tensor): key for key, tensor in tensors.items()}
        self.layer_weight_names = [
            [names_by_id[id(tensor)] for tensor in _get_used_tensors(layer).values()]
            for layer in _split_into_layers(network)
        ]
        imagenet_labels = _import_torchvision_models().ResNet18_Weights.DEFAULT.meta["categories"]
        is_imagenet = self.class_count == len(imagenet_labels)
        default_labels = imagenet_labels if is_imagenet else map(str, range(self.class_count))
        self.labels = tuple(labels or default_labels)
        self.reader = ImageReader(preprocessing, self.labels)

    def build_on_meta(self) -> nn.Module:
        """Create the torchvision module, without allocating its weights."""
        models = _import_torchvision_models()
        with torch.device("meta"):
            return models.get_model(self.architecture, weights=None, num_classes=self.class_count)

    def _build_shard(
        self, layer_indices: range, device: torch.device, dtype: torch.dtype, int8: bool
    ) -> Shard:
        if device.type == "cuda":  # By default, cuDNN rounds float32 inputs to a 10-bit mantissa.
            torch.backends.cudnn.allow_tf32 = False
        shard: Any = ConvShard(self, layer_indices, device, dtype).requires_grad_(False)
        shard.to(dtype=dtype, memory_format=torch.channels_last).to_empty(device=device)
        names = [name for index in layer_indices for name in self.layer_weight_names[index]]
        load_tensors(self.weights, zip(names, _get_used_tensors(shard).values(), strict=True))
        return shard


def _split_into_layers(network: Any) -> list[ConvLayer]:
    """Split AlexNet into 5 layers, or a ResNet into one layer per convolution plus the head."""
    if hasattr(network, "features"):  # AlexNet, whose classifier has nearly all of its weights.
        convolutions = [network.features[:3], network.features[3:6], network.features[6:]]
        first_linear = ConvLayer(network.avgpool, nn.Flatten(), *network.classifier[:3])
        return [*map(ConvLayer, convolutions), first_linear, ConvLayer(*network.classifier[3:])]
    layers = [ConvLayer(network.conv1, network.bn1, network.relu, network.maxpool)]
    for block in (*network.layer1, *network.layer2, *network.layer3, *network.layer4):
        layers.append(ConvLayer(block.conv1, block.bn1, block.relu, starts_block=True))
        last_modules = [block.conv2, block.bn2]
        if hasattr(block, "conv3"):
            layers.append(ConvLayer(*last_modules, block.relu))
            last_modules = [block.conv3, block.bn3]
        layers.append(ConvLayer(*last_modules, ends_block=block.downsample is None))
        if block.downsample is not None:
            layers.append(ConvLayer(block.downsample, is_shortcut=True, ends_block=True))
    return [*layers, ConvLayer(network.avgpool, nn.Flatten(), network.fc)]


def _is_used(tensor_name: str) -> bool:
    return _UNUSED_BUFFER_NAME not in tensor_name


def _get_used_tensors(module: nn.Module) -> dict[str, Tensor]:
    return {key: value for key, value in module.state_dict(keep_vars=True).items() if _is_used(key)}


def _create_imagenet_preprocessing(shortest_edge: int) -> Preprocessing:
    return Preprocessing(
        shape=(3, 224, 224),
        resize=ShortestEdgeResize(shortest_edge),
        crop_size=(224, 224),
        rounds_crop_offset=True,
    )


def open_weights_file(path: Path, architectures: Sequence[str] = ARCHITECTURES) -> ShardedConvNet:
    """Open the state dict `path` of one of `architectures`, with standard ImageNet transforms."""
    if not path.is_file():
        raise UserError(f"The weights file {path} does not exist. Check the path.")
    weights = huggingface.open_weight_files([path])
    # A training checkpoint nests its weights, and DistributedDataParallel prefixes their names.
    for prefix in ("state_dict.", "model_state_dict.", "model.", "module."):
        nested_weights = {
            key.removeprefix(prefix): value
            for key, value in weights.items()
            if key.startswith(prefix)
        }
        weights = nested_weights or weights
    return ShardedConvNet(str(path), architectures, weights, _create_imagenet_preprocessing(256))


def open_torchvision(name: str, weights_file: Path | None) -> ShardedConvNet:
    """Open `torchvision/ARCHITECTURE` from `weights_file`, or with its default weights.

    The default weights are downloaded into torch's hub cache.
    """
    architecture = name.removeprefix(TORCHVISION_PREFIX)
    _check_architecture(name, architecture)
    if weights_file:
        return open_weights_file(weights_file, [architecture])
    default_weights = _import_torchvision_models().get_model_weights(architecture).DEFAULT
    url = default_weights.url
    path = Path(torch.hub.get_dir(), "checkpoints", url.rpartition("/")[2])
    if not path.exists():
        try:
            path.parent.mkdir(parents=True, exist_ok=True)
            checksum = path.stem.rpartition("-")[2]
            torch.hub.download_url_to_file(url, str(path), checksum, progress=False)
        except (OSError, RuntimeError) as error:
            raise UserError(
                f"Cannot download the weights of {name} from {url}: {error}. Copy that file to "
                f"{path}, or pass the path of a weights file instead of the name."
            ) from None
    preprocessing = _create_imagenet_preprocessing(default_weights.transforms().resize_size[0])
    return ShardedConvNet(
        name, [architecture], huggingface.open_weight_files([path]), preprocessing
    )


def open_timm(name: str, config: Mapping[str, Any]) -> ShardedConvNet:
    """Open an unmodified timm ResNet, which has torchvision's structure and weight names.

    Args:
        name: The hub name or directory.
        config: The content of the model's `config.json`.
    """
    with report_read_errors(Path(name) / huggingface.CONFIG_FILE):
        architecture = config["architecture"]
        _check_architecture(name, architecture)
        settings = config["pretrained_cfg"]
        channel_count, height, width = settings["input_size"]
        if config.get("model_args") or height != width or settings.get("crop_mode") == "squash":
            raise UserError(
                f"{name} is not supported: a timm ResNet must have no model_args, a square "
                "input_size, and a crop_mode other than squash."
            )
        preprocessing = Preprocessing(
            shape=(channel_count, height, width),
            resize=ShortestEdgeResize(int(height / settings.get("crop_pct", 0.875))),
            resample=Image.Resampling[settings["interpolation"].upper()],
            crop_size=(height, width),
            rounds_crop_offset=True,
            mean=settings["mean"],
            std=settings["std"],
        )
    weights = huggingface.open_weight_files(huggingface.fetch_weights(name))
    return ShardedConvNet(name, [architecture], weights, preprocessing, config.get("label_names"))


def _check_architecture(name: str, architecture: str) -> None:
    if architecture not in ARCHITECTURES:
        raise UserError(
            f"{name} cannot be sharded. Supported architectures: {', '.join(ARCHITECTURES)}."
        )


def _import_torchvision_models() -> ModuleType:
    try:
        from torchvision import models
    except ImportError:
        raise UserError("ResNet and AlexNet require torchvision: pip install '.[vision]'") from None
    return models
