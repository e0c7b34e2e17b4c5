"""Running a model's shards in sequence in one process, and synthetic images."""

from itertools import pairwise

import numpy as np
import torch
from PIL import Image


def run_shards(model, tensors, boundaries=(), **shard_options):
    """Return the model's output, with a new shard starting after each layer in `boundaries`."""
    for previous_layer, last_layer in pairwise([0, *boundaries, model.layer_count]):
        tensors = model.load_shard(previous_layer + 1, last_layer, **shard_options)(tensors)
    (output,) = tensors
    return output


def assert_close(actual, expected):
    torch.testing.assert_close(actual.cpu(), expected, atol=1e-4, rtol=0)


def assert_every_partition_matches(model, tensors, expected):
    """Check one shard, one shard per layer, and every partition into two shards."""
    assert expected.std(0).min() > 1e-4, "the expected outputs must depend on the inputs"
    assert_close(run_shards(model, tensors), expected)
    assert_close(run_shards(model, tensors, range(1, model.layer_count)), expected)
    for boundary in range(1, model.layer_count):
        assert_close(run_shards(model, tensors, [boundary]), expected)


def assert_shards_hold_only_their_weights(model):
    for layer, expected_bytes in enumerate(model.compute_weight_bytes(), 1):
        tensors = model.load_shard(layer, layer).state_dict().values()
        assert sum(4 * t.numel() for t in tensors if t.is_floating_point()) == expected_bytes


def create_image(width, height, seed=0):
    """Return a random RGB image that is smooth, like a photograph, and asymmetric."""
    coarse_pixels = np.random.default_rng(seed).integers(256, size=(7, 9, 3), dtype=np.uint8)
    return Image.fromarray(coarse_pixels).resize((width, height), Image.Resampling.BICUBIC)


def save_images(directory, sizes=((301, 224), (57, 90), (256, 259))):
    """Save one image of each (width, height) in the new `directory`, and return the images."""
    directory.mkdir(parents=True)
    for index, size in enumerate(sizes):
        create_image(*size, seed=index).save(directory / f"{index}.png")
    return [Image.open(path).convert("RGB") for path in sorted(directory.iterdir())]
