"""Image decoding, resizing, cropping, normalisation and padding, in that order.

Shapes: B images, C channels, H height, W width.
"""

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import torch
import torch.nn.functional as F
from PIL import Image, ImageOps
from torch import Tensor

from megatron_ext.utils.errors import UserError

# Pillow's other formats are rare, and some of their decoders start external programs.
_FORMATS = ("JPEG", "PNG", "WEBP", "BMP", "GIF", "TIFF", "PPM", "AVIF")
_MAX_PIXELS = 89_000_000  # Just below the threshold of Pillow's decompression bomb warning.

type Size = tuple[int, int]  # Height and width.


@dataclass(frozen=True)
class ExactResize:
    """Resize to `height` and `width`, regardless of the aspect ratio."""

    height: int
    width: int

    def compute_size(self, height: int, width: int) -> Size:
        """Return the output size for an image of `height` and `width`."""
        return self.height, self.width


@dataclass(frozen=True)
class ShortestEdgeResize:
    """Scale the shorter edge to `shortest_edge`, limiting the longer edge to `longest_edge`."""

    shortest_edge: int
    longest_edge: int | None = None

    def compute_size(self, height: int, width: int) -> Size:
        """Return the output size for an image of `height` and `width`."""
        short_edge, long_edge = sorted((height, width))
        # The floating-point operations are ordered to round as `transformers` does.
        target: float = self.shortest_edge
        if self.longest_edge and long_edge / short_edge * target > self.longest_edge:
            target = self.longest_edge * short_edge / long_edge
        if round(target) == short_edge:
            return height, width
        new_long_edge = int(target * long_edge / short_edge)
        return (new_long_edge, round(target)) if width < height else (round(target), new_long_edge)


@dataclass(frozen=True)
class BoundingBoxResize:
    """Scale to the largest size within `max_height` and `max_width` with the same aspect ratio."""

    max_height: int
    max_width: int

    def compute_size(self, height: int, width: int) -> Size:
        """Return the output size for an image of `height` and `width`."""
        scale = min(self.max_height / height, self.max_width / width)
        return int(height * scale), int(width * scale)


type Resize = ExactResize | ShortestEdgeResize | BoundingBoxResize


@dataclass(frozen=True, kw_only=True)
class Preprocessing:
    """The conversion of an image file to a model's input.

    Attributes:
        shape: The model's input shape, as C, H, W.
        composites_alpha: Whether transparent pixels are composited onto white. Otherwise the alpha
            channel is discarded.
        resize: The rule that computes the output size of resizing, or None to skip resizing.
        resample: The Pillow filter for resizing.
        crop_size: The size of the centre crop, or None to skip cropping.
        rounds_crop_offset: Whether the crop's offset is rounded to the nearest pixel, as in
            torchvision. Otherwise it is rounded down, as in `transformers`.
        rescale_factor: The multiplier applied to the 8-bit pixel values before normalisation.
        mean: The per-channel mean for normalisation. Default: the ImageNet mean.
        std: The per-channel standard deviation for normalisation. Default: the ImageNet values.
        pads: Whether a smaller image is padded to `shape` at the bottom and the right, with zeros,
            after normalisation.
    """

    shape: tuple[int, int, int]
    composites_alpha: bool = False
    resize: Resize | None
    resample: int = Image.Resampling.BILINEAR
    crop_size: Size | None = None
    rounds_crop_offset: bool = False
    rescale_factor: float = 1 / 255
    mean: Sequence[float] = (0.485, 0.456, 0.406)
    std: Sequence[float] = (0.229, 0.224, 0.225)
    pads: bool = False

    def load_pixels(self, path: Path) -> Tensor:
        """Return the image file `path` as a tensor of `shape`.

        The result is uint8, a quarter of the transfer size of float32, and the first shard
        normalises it. If `pads` is set, the result is normalised float32, since padding follows
        normalisation.

        Raises:
            UserError: If the file is unreadable, or its preprocessed size does not fit the model.
        """
        try:
            with Image.open(path, formats=_FORMATS) as image:
                _check_pixel_count(image.size)
                resized_image = self._resize_and_crop(self._decode_image(image))
        except Exception as error:  # Each decoder raises its own exception types.
            is_unknown = isinstance(error, Image.UnidentifiedImageError)
            reason = f"its format is not one of {', '.join(_FORMATS)}" if is_unknown else str(error)
            raise UserError(
                f"Cannot read the image {path}: {reason.rstrip('.')}. Replace or remove it."
            ) from None
        pixels_CHW = torch.from_numpy(np.atleast_3d(np.array(resized_image))).permute(2, 0, 1)
        if not self.pads:
            return pixels_CHW
        _, height, width = self.shape
        padding = (0, width - resized_image.width, 0, height - resized_image.height)
        return F.pad(self.normalize_pixels(pixels_CHW, torch.float32), padding)

    def normalize_pixels(self, pixels_BCHW: Tensor, dtype: torch.dtype) -> Tensor:
        """Rescale and normalise uint8 pixels to `dtype`. Float pixels are returned unchanged."""
        if pixels_BCHW.is_floating_point():
            return pixels_BCHW
        mean = torch.tensor(self.mean, device=pixels_BCHW.device).view(-1, 1, 1)
        std = torch.tensor(self.std, device=pixels_BCHW.device).view(-1, 1, 1)
        return pixels_BCHW.float().mul_(self.rescale_factor).sub_(mean).div_(std).to(dtype)

    def fits_model(self, size: Size) -> bool:
        """Return whether an image of `size`, after any padding, has the model's input size."""
        _, height, width = self.shape
        return size[0] <= height and size[1] <= width if self.pads else size == (height, width)

    def _decode_image(self, image: Image.Image) -> Image.Image:
        """Return `image` with its EXIF orientation applied, and the model's number of channels."""
        image.load()
        with suppress(Exception):  # Ignore corrupt EXIF metadata, as image viewers do.
            ImageOps.exif_transpose(image, in_place=True)
        if image.mode.startswith("I"):  # 16-bit greyscale, which `convert` would clip to white.
            image = Image.fromarray((np.asarray(image) // 256).clip(0, 255).astype(np.uint8))
        elif image.mode == "F":
            raise ValueError("its pixels are floating-point values of unknown range")
        # `has_transparency_data` is not used, since `transformers` discards a palette's alpha.
        if self.composites_alpha and (image.mode.endswith("A") or "transparency" in image.info):
            background = Image.new("RGBA", image.size, "white")
            image = Image.alpha_composite(background, image.convert("RGBA"))
        return image.convert("L" if self.shape[0] == 1 else "RGB")

    def _resize_and_crop(self, image: Image.Image) -> Image.Image:
        if self.resize:
            height, width = self.resize.compute_size(image.height, image.width)
            _check_pixel_count((width, height))
            image = image.resize((width, height), self.resample)
        if self.crop_size:
            height, width = self.crop_size
            left, top = (
                round(excess / 2) if self.rounds_crop_offset else excess // 2
                for excess in (image.width - width, image.height - height)
            )
            image = image.crop((left, top, left + width, top + height))
        if not self.fits_model((image.height, image.width)):
            raise ValueError(
                f"it is {image.width} x {image.height} pixels after the model's preprocessing, but "
                f"the model's input is {self.shape[2]} x {self.shape[1]}"
            )
        return image


def _check_pixel_count(size: tuple[int, int]) -> None:
    if size[0] * size[1] > _MAX_PIXELS:
        raise ValueError(f"{size[0]} x {size[1]} pixels exceed the limit of {_MAX_PIXELS:,}")
