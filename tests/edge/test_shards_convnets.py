"""Shards of ResNet and AlexNet, against torchvision."""

import pytest
import torch
import torchvision
from safetensors.torch import save_file

from megatron_ext.edge import module_shard_factory, open_sharded
from megatron_ext.edge.shards.registry import MODELS
from megatron_ext.utils.errors import UserError
from tests.helpers.shards import (
    assert_close,
    assert_shards_hold_only_their_weights,
    run_shards,
    save_images,
)


@torch.no_grad()
def create_random_network(architecture, class_count=7):
    torch.manual_seed(0)
    network = torchvision.models.get_model(architecture, num_classes=class_count)
    for norm in (m for m in network.modules() if isinstance(m, torch.nn.BatchNorm2d)):
        norm.bias.normal_(std=0.1)
        norm.running_mean.normal_(std=0.1)
        norm.weight.uniform_(0.5, 1)
        norm.running_var.uniform_(1, 2)
    return network.eval().requires_grad_(False)


@pytest.mark.parametrize(
    ("architecture", "layer_count"), [("resnet18", 21), ("alexnet", 5), ("resnext50_32x4d", 54)]
)
def test_every_partition_matches_torchvision(architecture, layer_count, tmp_path):
    network = create_random_network(architecture)
    torch.save(network.state_dict(), tmp_path / "weights.pt")
    name = f"torchvision/{architecture}"
    model = open_sharded(name, tmp_path / "weights.pt")
    assert model.layer_count == layer_count
    assert len(model.labels) == 7
    assert name not in MODELS or MODELS[name].layer_count == layer_count
    pixels = torch.randn(2, 3, 70, 64) * 3
    expected = network(pixels)
    assert (expected[0] - expected[1]).abs().max() > 5e-4
    assert_close(run_shards(model, [pixels], range(1, layer_count)), expected)
    for boundary in range(1, layer_count) if layer_count < 30 else [2, 4]:
        assert_close(run_shards(model, [pixels], [boundary]), expected)
    if layer_count < 30:
        assert_shards_hold_only_their_weights(model)


@pytest.mark.parametrize("file_format", ["safetensors", "checkpoint", "legacy"])
def test_architecture_is_inferred_from_a_weights_file(file_format, tmp_path):
    network = create_random_network("resnet34")
    path = tmp_path / f"weights.{file_format}"
    weights = network.state_dict()
    if file_format == "safetensors":
        save_file(weights, path)
    elif file_format == "legacy":
        torch.save(weights, path, _use_new_zipfile_serialization=False)
    else:
        torch.save({"epoch": 3, "state_dict": {f"module.{k}": v for k, v in weights.items()}}, path)
    transform = torchvision.models.ResNet34_Weights.IMAGENET1K_V1.transforms()
    pixels = torch.stack([transform(image) for image in save_images(tmp_path / "images")])
    model = open_sharded(str(path))
    (batch,) = model.read_batches(tmp_path / "images")
    assert_close(model.preprocessing.normalize_pixels(batch.tensors[0], torch.float32), pixels)
    assert_close(run_shards(model, batch.tensors, [11]), network(pixels))


def test_default_weights_are_read_from_torch_hub_cache(tmp_path, monkeypatch):
    def fail_download(*arguments, **options):
        raise OSError("no network")

    monkeypatch.setenv("TORCH_HOME", str(tmp_path))
    monkeypatch.setattr(torch.hub, "download_url_to_file", fail_download)
    with pytest.raises(UserError, match=r"Cannot download.*resnet18-f37072fd\.pth"):
        open_sharded("torchvision/resnet18")
    network = create_random_network("resnet18", 1000)
    torch.save(network.state_dict(), tmp_path / "hub/checkpoints/resnet18-f37072fd.pth")
    pixels = torch.randn(1, 3, 64, 64)
    shard = module_shard_factory("torchvision/resnet18", None, 1, 21, 0)
    assert_close(shard([pixels])[0], network(pixels))


def test_missing_or_invalid_weights_are_rejected(tmp_path):
    network = create_random_network("resnet18")
    path = tmp_path / "weights.pt"
    with pytest.raises(UserError, match="does not exist"):
        open_sharded("torchvision/resnet18", path)
    with pytest.raises(UserError, match="cannot be sharded"):
        open_sharded("torchvision/vgg16", path)
    for content in (network, {k: v for k, v in network.state_dict().items() if k != "bn1.bias"}):
        torch.save(content, path)
        with pytest.raises(UserError, match=r"weights\.pt"):
            open_sharded("torchvision/resnet18", path)
    path.write_text("not weights")
    with pytest.raises(UserError, match=r"Cannot read.*weights\.pt"):
        open_sharded(path)
