"""The arguments of `stylize`, read and validated without loading a model or importing torch."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from numbers import Real
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import NDArray
from PIL import Image

from stylelab.errors import SettingError
from stylelab.methods.registry import Method
from stylelab.pipeline import presets
from stylelab.pipeline.settings import MIN_SIZE
from stylelab.utils import image_io
from stylelab.utils.files import PathLike
from stylelab.utils.image_io import ImageSource

if TYPE_CHECKING:
    from stylelab.models.base import Model

ImageSources = ImageSource | Sequence[ImageSource]

MAX_OUTPUT_PIXELS = 50_000_000
MAX_ASPECT_RATIO = 200
MIN_PROCESSED_SIZE = 64  # a smaller image is upscaled before it is stylized
MASK_ASPECT_TOLERANCE = 0.03  # of the log of the aspect ratio


@dataclass(frozen=True)
class Request:
    """The decoded images and validated options of one call of `stylize`.

    Attributes:
        content: The RGB content image, not premultiplied by `opacity`, and white where `opacity` is 0.
        styles: The RGB style images.
        weights: One mixing weight per style. They sum to 1.
        masks: One mask per style, or none.
        protect: The mask of the region that keeps the content's pixels.
        method: The method to run.
        preset: The preset's name, or None for the model's default.
        overrides: The settings that the caller passed, and `method`.
        sources: The input files, which the result must not overwrite.
        opacity: The content's alpha channel, which the result keeps.
    """

    content: Image.Image
    styles: list[Image.Image]
    weights: list[float]
    masks: list[Image.Image]
    protect: Image.Image | None
    method: Method
    preset: str | None
    overrides: dict[str, Any]
    sources: tuple[Path, ...]
    opacity: Image.Image | None = None

    @classmethod
    def read(
        cls,
        content: ImageSource,
        style: ImageSources,
        model: "Model | PathLike" = "auto",
        preset: str | None = None,
        weights: Sequence[float] | None = None,
        mask: ImageSources | None = None,
        protect: ImageSource | None = None,
        **overrides: Any,
    ) -> "Request":
        """Validate the arguments, which are those of `stylize`, and read the images.

        Raises:
            SettingError: If a setting, the weights, a mask's shape or the output size is invalid.
            ImageError: If an image cannot be read.
        """
        method = presets.validate_settings(model, preset, overrides)
        style_sources, mask_sources = _to_list(style), _to_list(mask)
        if not style_sources:
            raise SettingError(f"style must contain at least one style image, not {style!r}")
        if mask_sources and (weights is not None or len(mask_sources) != len(style_sources)):
            raise SettingError(
                f"mask needs one mask for each of the {len(style_sources)} styles and weights=None, "
                f"not {len(mask_sources)} masks and weights={weights!r}"
            )
        normalized_weights = _normalize_weights(weights, len(style_sources))
        # A PIL image releases its file when it is decoded, so get the paths first.
        paths = [image_io.get_source_path(source) for source in (content, *style_sources, *mask_sources, protect)]
        layers = image_io.read_layers(content)
        content_image = _erase_hidden_colors(layers)
        compute_output_size(content_image.size, overrides.get("size") or MIN_SIZE)  # raises if it exceeds a limit
        return cls(
            content=content_image,
            styles=[image_io.read_image(source) for source in style_sources],
            weights=normalized_weights,
            masks=[_read_mask(source, content_image) for source in mask_sources],
            protect=None if protect is None else _read_mask(protect, content_image),
            method=method,
            preset=preset,
            overrides=overrides | {"method": method},
            sources=tuple(path.expanduser().absolute() for path in paths if path),
            opacity=layers.opacity,
        )

    def resize_content(self, size: tuple[int, int]) -> Image.Image:
        """Resize the content to (width, height), weighted by opacity so that transparent pixels leave no fringe."""
        if self.opacity is None or size == self.content.size:
            return image_io.resize_image(self.content, size)
        alpha = np.asarray(self.opacity, np.float32)

        # In floating point: Pillow resizes RGBA with 8-bit premultiplication, which changes faint pixels' colors.
        def resize_channel(values: NDArray[Any]) -> NDArray[Any]:
            return np.asarray(image_io.resize_image(Image.fromarray(values), size))

        premultiplied = np.dstack([resize_channel(np.asarray(band) * alpha) for band in self.content.split()])
        resized_alpha = resize_channel(alpha)[..., None]
        is_visible = np.rint(resized_alpha) > 0
        colors = np.divide(premultiplied, resized_alpha, out=np.full_like(premultiplied, 255), where=is_visible)
        return Image.fromarray(np.rint(colors.clip(0, 255)).astype(np.uint8))

    @property
    def inputs(self) -> dict[str, Any]:
        """The record's `inputs` field: the hash of each image's pixels, and the style weights."""
        return {
            "content": image_io.hash_image(self.content),
            "styles": [image_io.hash_image(style) for style in self.styles],
            "weights": self.weights,
            "masks": [image_io.hash_image(mask) for mask in self.masks],
            "protect": self.protect and image_io.hash_image(self.protect),
        } | ({"opacity": image_io.hash_image(self.opacity)} if self.opacity else {})


def compute_output_size(content_size: tuple[int, int], size: int | str) -> tuple[int, int]:
    """Return the result's width and height in pixels.

    Args:
        content_size: The content image's width and height.
        size: The length of the shorter edge, or "original".

    Raises:
        SettingError: If the aspect ratio or the pixel count exceeds its limit.
    """
    width, height = content_size if isinstance(size, str) else image_io.scale_size(content_size, size)
    if max(content_size) > MAX_ASPECT_RATIO * min(content_size):
        raise SettingError(
            f"the content is {content_size[0]} x {content_size[1]} px; "
            f"the maximum aspect ratio is {MAX_ASPECT_RATIO} to 1"
        )
    if max(width, MIN_PROCESSED_SIZE) * max(height, MIN_PROCESSED_SIZE) > MAX_OUTPUT_PIXELS:
        raise SettingError(
            f"size {size} gives {width} x {height} px; the limit is {MAX_OUTPUT_PIXELS // 10**6} megapixels"
        )
    return width, height


def _erase_hidden_colors(layers: image_io.ImageLayers) -> Image.Image:
    """Make fully transparent pixels white. The others keep their color, since the result gets the same opacity."""
    if layers.opacity is None:
        return layers.colors
    is_visible = layers.opacity.point(lambda alpha: 255 if alpha else 0)
    return layers._replace(opacity=is_visible).composite_over("white")


def _to_list(sources: Any) -> list[ImageSource]:
    if isinstance(sources, list | tuple):
        return list(sources)
    return [] if sources is None else [sources]


def _normalize_weights(weights: Sequence[float] | None, style_count: int) -> list[float]:
    if isinstance(weights, Real):
        raise SettingError(f"weights must be a list with one number per style, not {weights!r}")
    values = [1.0] * style_count if weights is None else list(weights)
    are_valid = all(isinstance(value, Real) and 0 <= value < math.inf for value in values)
    if len(values) != style_count or not are_valid or not any(values):
        raise SettingError(f"weights must be {style_count} finite, non-negative numbers, not all zero; got {values}")
    return [float(value / sum(values)) for value in values]


def _read_mask(source: ImageSource, content: Image.Image) -> Image.Image:
    mask = image_io.read_mask(source)
    if abs(math.log(mask.width / mask.height * content.height / content.width)) > MASK_ASPECT_TOLERANCE:
        raise SettingError(
            f"mask {image_io.describe_source(source)} is {mask.width} x {mask.height} px, "
            f"which is not the aspect ratio of the content ({content.width} x {content.height} px)"
        )
    return mask
