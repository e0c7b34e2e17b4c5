"""The keys of `preprocessor_config.json`, against the installed `transformers`."""

import inspect
import json
import random
import re
from collections import Counter

import numpy as np
import pytest
import torch
import transformers
from PIL import Image
from transformers.image_processing_base import ImageProcessingMixin
from transformers.image_processing_utils import VALID_SIZE_DICT_KEYS, get_size_dict
from transformers.image_transforms import get_size_with_aspect_ratio

from megatron_ext.checkpoint.families.vision import FAMILIES
from megatron_ext.edge.inputs.image_processor import (
    IMPLEMENTED_KEYS,
    INERT_KEYS,
    REJECTED_KEYS,
    parse_image_processor,
)
from megatron_ext.edge.inputs.preprocessing import ShortestEdgeResize
from megatron_ext.utils.errors import UserError
from tests.helpers.shards import create_image

CLASSIFIED_KEYS = IMPLEMENTED_KEYS | INERT_KEYS | REJECTED_KEYS.keys()
BACKENDS = ("pil", "torchvision")


def save_processor_files(directory, model_type, settings):
    (directory / "config.json").write_text(json.dumps({"model_type": model_type}))
    (directory / "preprocessor_config.json").write_text(json.dumps(settings))


def parse_settings(settings, model_type="vit", shape=(3, 224, 224)):
    return parse_image_processor(settings, {"model_type": model_type}, shape, "the file")


def compute_pixels(preprocessing, path):
    return preprocessing.normalize_pixels(preprocessing.load_pixels(path)[None], torch.float32)[0]


def list_parameter_names(function):
    parameters = inspect.signature(function).parameters.values()
    variadic_kinds = (inspect.Parameter.VAR_POSITIONAL, inspect.Parameter.VAR_KEYWORD)
    return {parameter.name for parameter in parameters if parameter.kind not in variadic_kinds}


@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize("model_type", FAMILIES)
def test_every_key_of_the_library_processor_is_classified(model_type, backend, tmp_path):
    save_processor_files(tmp_path, model_type, {})
    processor = transformers.AutoImageProcessor.from_pretrained(tmp_path, backend=backend)
    keys = set(processor.valid_kwargs.__annotations__) | set(processor.to_dict())
    for base in type(processor).__mro__:
        if issubclass(base, ImageProcessingMixin):
            # A saved key overrides the class attribute of the same name.
            keys |= {
                name
                for name, value in vars(base).items()
                if not (name.startswith("_") or callable(value) or hasattr(value, "__get__"))
            }
    for name in (
        "__init__",
        "_preprocess",
        "process_image",
        "_standardize_kwargs",
        "_validate_preprocess_kwargs",
    ):
        keys |= list_parameter_names(getattr(processor, name)) - {"image", "images"}
    assert {"size", "do_pad", "default_to_square", "model_input_names"} <= keys
    assert keys - CLASSIFIED_KEYS == set()


def test_every_key_that_selects_the_processor_class_is_classified():
    source = inspect.getsource(transformers.AutoImageProcessor.from_pretrained)
    keys = set(re.findall(r"""config_dict(?:\.get\(|\.pop\(|\[)["'](\w+)""", source))
    assert "image_processor_type" in keys
    assert keys - CLASSIFIED_KEYS == set()


def test_each_key_has_one_classification():
    assert len(CLASSIFIED_KEYS) == len(IMPLEMENTED_KEYS) + len(INERT_KEYS) + len(REJECTED_KEYS)


@pytest.mark.parametrize("size_keys", VALID_SIZE_DICT_KEYS, ids=lambda keys: " ".join(sorted(keys)))
def test_every_size_format_of_the_library_matches_or_is_rejected(size_keys, tmp_path):
    settings = {"size": dict.fromkeys(size_keys, 30), "do_center_crop": True, "crop_size": 24}
    image = create_image(50, 37)
    image.save(tmp_path / "image.png")
    try:
        expected = transformers.ViTImageProcessorPil(**settings)(image, return_tensors="pt")
    except ValueError:
        with pytest.raises(UserError, match="size="):
            parse_settings(settings, shape=(3, 24, 24))
    else:
        actual = compute_pixels(parse_settings(settings, shape=(3, 24, 24)), tmp_path / "image.png")
        torch.testing.assert_close(actual, expected.pixel_values[0], atol=1e-5, rtol=0)


@pytest.mark.parametrize("model_type", FAMILIES)
def test_empty_settings_use_the_library_defaults(model_type, tmp_path):
    save_processor_files(tmp_path, model_type, {})
    processor = transformers.AutoImageProcessor.from_pretrained(tmp_path, backend="pil")
    image = create_image(301, 200)
    image.save(tmp_path / "image.png")
    actual = compute_pixels(parse_settings({}, model_type), tmp_path / "image.png")
    expected = processor(image, return_tensors="pt").pixel_values[0]
    torch.testing.assert_close(actual, expected, atol=1e-5, rtol=0)


def test_shortest_and_longest_edge_round_like_the_library():
    rng = random.Random(0)
    for _ in range(20_000):
        height, width, shortest_edge, longest_edge = (rng.randint(1, 400) for _ in range(4))
        expected = get_size_with_aspect_ratio((height, width), shortest_edge, longest_edge)
        resize = ShortestEdgeResize(shortest_edge, longest_edge)
        assert resize.compute_size(height, width) == expected


def create_random_settings(rng):
    """Return settings in which each implemented or inert key is absent, null or random."""

    def draw_length():
        return rng.randint(12, 40)

    def draw_size():
        height = draw_length()
        width = draw_length()
        return rng.choice([height, [height, width], {"height": height, "width": width}])

    def draw_channel_values():
        return rng.choice([rng.uniform(0.2, 0.8), [rng.uniform(0.2, 0.8) for _ in range(3)]])

    size_keys = sorted(rng.choice(VALID_SIZE_DICT_KEYS))
    family = rng.choice(["ViT", "DeiT"])
    values = {
        "image_processor_type": f"{family}ImageProcessor{rng.choice(['', 'Fast'])}",
        "feature_extractor_type": f"{rng.choice(['ViT', 'DeiT'])}FeatureExtractor",
        "size": rng.choice([draw_size(), {key: draw_length() for key in size_keys}]),
        "crop_size": draw_size(),
        "pad_size": rng.choice([draw_size(), 48, {"height": 64, "width": 70}]),
        "resample": rng.choice(list(Image.Resampling)),
        "rescale_factor": rng.uniform(0.001, 0.01),
        "image_mean": draw_channel_values(),
        "image_std": draw_channel_values(),
        "data_format": rng.choice(["channels_first", "channels_last"]),
        "input_data_format": rng.choice(["channels_first", "channels_last"]),
        "device": "cpu",
        "return_tensors": rng.choice(["pt", "np"]),
        "image_seq_length": draw_length(),
        "model_input_names": ["pixel_values", "pixel_mask"],
        "processor_class": "VisionTextDualEncoderProcessor",
        "_processor_class": "VisionTextDualEncoderProcessor",
        "_valid_processor_keys": ["images", "size"],
    }
    switches = ["resize", "center_crop", "rescale", "normalize", "pad", "convert_rgb"]
    for key in [*(f"do_{name}" for name in switches), "default_to_square", "disable_grouping"]:
        values[key] = rng.random() < 0.6
    assert values.keys() == IMPLEMENTED_KEYS | INERT_KEYS
    return {
        key: None if rng.random() < 0.05 else value
        for key, value in values.items()
        if rng.random() < 0.8
    }


def create_random_image(rng, allows_other_modes):
    """Return a noisy RGB image; or, if allowed, one with transparency or fewer channels."""
    shape = (rng.randint(8, 60), rng.randint(8, 60), 4)
    pixels = np.random.default_rng(rng.getrandbits(32)).integers(256, size=shape, dtype=np.uint8)
    mode = rng.choice(["RGB", "RGBA", "LA", "L", "P"]) if allows_other_modes else "RGB"
    return Image.fromarray(pixels).convert(mode)


def test_random_settings_give_the_library_pixels_or_are_rejected_by_name(tmp_path):
    path = tmp_path / "image.png"
    outcomes = Counter()
    for seed in range(600):
        rng = random.Random(seed)
        model_type = rng.choice(sorted(FAMILIES))
        settings = create_random_settings(rng)
        save_processor_files(tmp_path, model_type, settings)
        create_random_image(rng, settings.get("do_convert_rgb")).save(path)
        try:
            processor = transformers.AutoImageProcessor.from_pretrained(tmp_path, backend="pil")
            expected = processor(Image.open(path), return_tensors="pt").pixel_values[0].float()
        except ValueError as error:
            pad_size = get_size_dict(settings.get("pad_size") or 1)
            shape = (3, pad_size["height"], pad_size["width"])
            with pytest.raises(UserError) as caught:
                compute_pixels(parse_settings(settings, model_type, shape), path)
            # Only an image that exceeds `pad_size` may be rejected for its size.
            if "Padding dimensions are negative" in str(error):
                assert "the model's input" in str(caught.value)
            else:
                assert re.match(r"the file: \w+=", str(caught.value))
                assert "the model's input" not in str(caught.value)
            outcomes["rejected"] += 1
            continue
        actual = compute_pixels(parse_settings(settings, model_type, tuple(expected.shape)), path)
        torch.testing.assert_close(actual, expected, atol=1e-4, rtol=1e-6, msg=f"seed {seed}")
        outcomes["matched"] += 1
    assert outcomes["matched"] > 300
    assert outcomes["rejected"] > 30


@pytest.mark.parametrize(
    ("settings", "key"),
    [
        ({"auto_map": {"AutoImageProcessor": "custom.Processor"}}, "auto_map"),
        ({"image_processor_type": "VitMatteImageProcessor"}, "image_processor_type"),
        ({"feature_extractor_type": "CLIPFeatureExtractor"}, "feature_extractor_type"),
        ({"size": 256}, "size"),
        ({"size": None}, "size"),
        ({"size": {"shortest_edge": "224"}}, "size"),
        ({"size": {"height": 224}}, "size"),
        ({"do_center_crop": True}, "crop_size"),
        ({"do_center_crop": True, "crop_size": 200}, "crop_size"),
        ({"do_center_crop": True, "crop_size": 230, "do_pad": True, "pad_size": 224}, "crop_size"),
        ({"do_pad": True, "pad_size": 256}, "pad_size"),
        ({"resample": "bicubic"}, "resample"),
        ({"resample": 99}, "resample"),
        ({"rescale_factor": None}, "rescale_factor"),
        ({"image_mean": [0.5, 0.5]}, "image_mean"),
        ({"image_std": [0.5, 0, 0.5]}, "image_std"),
    ],
)
def test_unsupported_value_is_rejected_by_key(settings, key):
    with pytest.raises(UserError, match=f"the file: {key}="):
        parse_settings(settings)


def test_rgb_conversion_is_rejected_for_a_greyscale_model():
    with pytest.raises(UserError, match="do_convert_rgb=True"):
        parse_settings({"do_convert_rgb": True}, shape=(1, 224, 224))


def test_model_config_selects_the_processor_class_if_the_settings_do_not():
    model_config = {"model_type": "vit", "image_processor_type": "DeiTImageProcessor"}
    preprocessing = parse_image_processor({}, model_config, (3, 224, 224), "the file")
    assert preprocessing == parse_settings({}, "deit") != parse_settings({}, "vit")


def test_key_that_the_library_does_not_read_logs_a_warning(capsys):
    assert parse_settings({"crop_pct": 0.9}) == parse_settings({})
    assert capsys.readouterr().out.count("warning: the file: crop_pct will have no effect") == 1
