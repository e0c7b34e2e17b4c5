"""Parsing of the settings that `transformers`' ViT and DeiT image processors save.

The resulting pixels match the Pillow backend of `transformers`. Every key that those processors
read is in `IMPLEMENTED_KEYS`, `INERT_KEYS` or `REJECTED_KEYS`. As in `transformers`, a null value
overrides the default, and so disables the corresponding preprocessing step.
"""

import math
import re
from collections.abc import Mapping
from typing import Any

from PIL import Image

from megatron_ext.edge.inputs.preprocessing import (
    BoundingBoxResize,
    ExactResize,
    Preprocessing,
    Resize,
    ShortestEdgeResize,
    Size,
)
from megatron_ext.utils.errors import UserError
from megatron_ext.utils.log import get_logger

logger = get_logger(__name__)

_VIT_DEFAULTS: dict[str, Any] = {
    "do_convert_rgb": None,
    "do_resize": True,
    "size": {"height": 224, "width": 224},
    "default_to_square": True,
    "resample": Image.Resampling.BILINEAR,
    "do_center_crop": None,
    "crop_size": None,
    "do_rescale": True,
    "rescale_factor": 1 / 255,
    "do_normalize": True,
    "image_mean": 0.5,
    "image_std": 0.5,
    "do_pad": None,
    "pad_size": None,
}
_DEIT_DEFAULTS = _VIT_DEFAULTS | {
    "size": {"height": 256, "width": 256},
    "resample": Image.Resampling.BICUBIC,
    "do_center_crop": True,
    "crop_size": {"height": 224, "width": 224},
}
_DEFAULTS_BY_MODEL_TYPE = {"vit": _VIT_DEFAULTS, "deit": _DEIT_DEFAULTS}
_CLASS_NAME_PATTERN = re.compile(r"(ViT|DeiT)(ImageProcessor|FeatureExtractor)(Fast|Pil)?")
_CLASS_NAME_KEYS = ("image_processor_type", "feature_extractor_type")  # In order of precedence.

IMPLEMENTED_KEYS = frozenset({*_VIT_DEFAULTS, *_CLASS_NAME_KEYS})
INERT_KEYS = frozenset(
    {
        # These keys select the layout, device or container of arrays, and do not affect values.
        "data_format",
        "input_data_format",
        "device",
        "return_tensors",
        "disable_grouping",
        "model_input_names",
        # Only multimodal processors use these keys.
        "image_seq_length",
        "processor_class",
        # Internal attributes that some releases saved.
        "_processor_class",
        "_valid_processor_keys",
    }
)
REJECTED_KEYS = {"auto_map": "it selects custom preprocessing code, which is never run"}


def parse_image_processor(
    settings: Mapping[str, Any],
    model_config: Mapping[str, Any],
    shape: tuple[int, int, int],
    location: str,
) -> Preprocessing:
    """Return the preprocessing that an image processor's saved `settings` describe.

    Args:
        settings: The content of `preprocessor_config.json`.
        model_config: The content of `config.json`, which selects the processor class if `settings`
            names no class.
        shape: The model's input shape, as channels, height, width.
        location: The source file of `settings`, used as the prefix of errors and warnings.

    Raises:
        UserError: If a key is unsupported or invalid, or yields images that do not fit the model.
            The message names the key.
    """
    parser = _SettingsParser(settings, location)
    for key, reason in REJECTED_KEYS.items():
        if settings.get(key):
            raise parser.create_error(key, reason)
    if unknown_keys := settings.keys() - IMPLEMENTED_KEYS - INERT_KEYS - REJECTED_KEYS.keys():
        logger.warning(
            f"{location}: {', '.join(sorted(unknown_keys))} will have no effect. The ViT and DeiT "
            "image processors of transformers have no such setting."
        )
    parser.apply_defaults(model_config)
    return parser.create_preprocessing(shape)


class _SettingsParser:
    """Reads typed values from the settings, and reports an invalid value with its key."""

    def __init__(self, settings: Mapping[str, Any], location: str) -> None:
        self._settings = dict(settings)
        self._location = location

    def create_error(self, key: str, reason: str) -> UserError:
        return UserError(
            f"{self._location}: {key}={self._settings[key]!r} is not supported: {reason}."
        )

    def apply_defaults(self, model_config: Mapping[str, Any]) -> None:
        """Add the defaults of the processor class that `AutoImageProcessor` would select."""
        settings = self._settings
        if not any(map(settings.get, _CLASS_NAME_KEYS)):
            settings["image_processor_type"] = model_config.get("image_processor_type")
        model_type = model_config["model_type"]
        if key := next(filter(settings.get, _CLASS_NAME_KEYS), None):
            if not (match := _CLASS_NAME_PATTERN.fullmatch(str(settings[key]))):
                raise self.create_error(
                    key, "only the image processors of ViT and DeiT are implemented"
                )
            model_type = match[1].lower()
        self._settings = _DEFAULTS_BY_MODEL_TYPE[model_type] | settings

    def create_preprocessing(self, shape: tuple[int, int, int]) -> Preprocessing:
        settings = self._settings
        channel_count, height, width = shape
        if settings["do_convert_rgb"] and channel_count != 3:
            raise self.create_error(
                "do_convert_rgb", f"the model's input has {channel_count} channel(s)"
            )
        resize = self._parse_resize() if settings["do_resize"] else None
        crop_size = self._parse_size("crop_size") if settings["do_center_crop"] else None
        # Without `pad_size`, images are padded to the largest size in the batch. That is a no-op
        # for images of the model's input size, and `load_pixels` rejects all other sizes.
        pads = bool(settings["do_pad"]) and settings["pad_size"] is not None
        size_error = f"the model's input has height {height} and width {width}"
        if pads and self._parse_size("pad_size") != (height, width):
            raise self.create_error("pad_size", size_error)
        mean = [0.0]
        std = [1.0]
        if settings["do_normalize"]:
            mean = self._parse_channel_values("image_mean", channel_count)
            std = self._parse_channel_values("image_std", channel_count)
            if not all(std):
                raise self.create_error("image_std", "its values must not be 0")
        preprocessing = Preprocessing(
            shape=shape,
            composites_alpha=bool(settings["do_convert_rgb"]),
            resize=resize,
            resample=self._parse_resample() if resize else Image.Resampling.BILINEAR,
            crop_size=crop_size,
            rescale_factor=self._parse_rescale_factor() if settings["do_rescale"] else 1.0,
            mean=mean,
            std=std,
            pads=pads,
        )
        if crop_size and not preprocessing.fits_model(crop_size):
            raise self.create_error("crop_size", size_error)
        if (
            isinstance(resize, ExactResize)
            and not crop_size
            and not preprocessing.fits_model((resize.height, resize.width))
        ):
            raise self.create_error("size", size_error)
        return preprocessing

    def _parse_resize(self) -> Resize:
        value = self._settings["size"]
        if isinstance(value, int) and not self._settings["default_to_square"]:
            value = {"shortest_edge": value}
        if not isinstance(value, dict) or value.keys() == {"height", "width"}:
            return ExactResize(*self._parse_size("size"))
        if all(map(_is_positive_integer, value.values())):
            if value.keys() in ({"shortest_edge"}, {"shortest_edge", "longest_edge"}):
                return ShortestEdgeResize(value["shortest_edge"], value.get("longest_edge"))
            if value.keys() == {"max_height", "max_width"}:
                return BoundingBoxResize(value["max_height"], value["max_width"])
        raise self.create_error(
            "size",
            "it must have positive integers for height and width, for max_height and max_width, or "
            "for shortest_edge and optionally longest_edge",
        )

    def _parse_size(self, key: str) -> Size:
        value = self._settings[key]
        if isinstance(value, dict) and value.keys() == {"height", "width"}:
            value = [value["height"], value["width"]]
        elif isinstance(value, int):
            value = [value, value]
        if isinstance(value, list) and len(value) == 2 and all(map(_is_positive_integer, value)):
            return value[0], value[1]
        raise self.create_error(key, "it must be one positive integer, or a height and a width")

    def _parse_resample(self) -> int:
        value = self._settings["resample"]
        if not isinstance(value, int) or value not in Image.Resampling:
            raise self.create_error(
                "resample", "it must be the integer value of a Pillow resampling filter"
            )
        return value

    def _parse_rescale_factor(self) -> float:
        if not _is_finite_number(self._settings["rescale_factor"]):
            raise self.create_error("rescale_factor", "do_rescale requires a number")
        return self._settings["rescale_factor"]

    def _parse_channel_values(self, key: str, channel_count: int) -> list[float]:
        value = self._settings[key]
        values = value if isinstance(value, list) else [value]
        if len(values) not in (1, channel_count) or not all(map(_is_finite_number, values)):
            raise self.create_error(
                key, f"it must be one number, or one for each of the {channel_count} channel(s)"
            )
        return [float(number) for number in values]


def _is_positive_integer(value: Any) -> bool:
    return type(value) is int and value > 0


def _is_finite_number(value: Any) -> bool:
    return type(value) in (int, float) and math.isfinite(value)
