"""Crops and resizes style images."""

from collections.abc import Sequence

import numpy as np
from PIL import Image

from stylelab.engine.tiles import VAE_SCALE_FACTOR
from stylelab.pipeline.frames import crop_frame
from stylelab.pipeline.settings import FULL_REGION
from stylelab.utils import image_io

MIN_IMAGE_SIZE = 64
MAX_STYLE_SIZE = 768  # attention covers the whole style image, so it must not need tiling
MAX_STYLE_ASPECT_RATIO = 2
MAX_UPSCALE_FACTOR = 1.5  # more would blur the style's brush strokes, and therefore the result's
MAX_PADDED_SIZE = 256

# Margins are detected in a square thumbnail. A line is one of its rows or columns.
THUMBNAIL_SIZE = 256
MARGIN_COLOR_TOLERANCE = 20  # in 8-bit pixel values; a pixel further from the margin's color is foreground
MAX_MARGIN_FOREGROUND = 0.02  # the fraction of foreground pixels in a line of the margin
MIN_EDGE_FOREGROUND = 0.6  # the same, in the first and last lines inside the margin
MIN_CROP_FRACTION = 0.4  # of the width and of the height
EDGE_INSET = 2  # thumbnail pixels in which the margin and the foreground blend


def crop_style_region(style: Image.Image, region: Sequence[float] = FULL_REGION) -> Image.Image:
    """Crop `style` to `region` (left, top, right and bottom, from 0 to 1), then remove any margin and frame."""
    lengths = (style.width, style.height, style.width, style.height)
    left, top, right, bottom = (round(fraction * length) for fraction, length in zip(region, lengths, strict=True))
    left, top = min(left, style.width - 1), min(top, style.height - 1)
    style = style.crop((left, top, max(right, left + 1), max(bottom, top + 1)))
    return style if min(style.size) < MIN_IMAGE_SIZE else crop_frame(crop_margin(style))


def crop_margin(style: Image.Image) -> Image.Image:
    """Remove a margin of one color that lies along two opposite edges or all four, and has a straight inner edge.

    This keeps the paper around a drawing, a uniform sky, and a uniform shape on a uniform background.
    """
    thumbnail = np.asarray(style.resize((THUMBNAIL_SIZE, THUMBNAIL_SIZE), Image.Resampling.BOX), float)
    corner_colors = thumbnail[[0, 0, -1, -1], [0, -1, 0, -1]]
    channel_errors = np.abs(thumbnail - np.median(corner_colors, 0)).transpose(2, 0, 1).copy()  # faster to reduce
    is_foreground = channel_errors.max(0) > MARGIN_COLOR_TOLERANCE
    columns, rows = (_find_inner_lines(is_foreground.mean(axis) > MAX_MARGIN_FOREGROUND) for axis in (0, 1))
    if min(len(columns), len(rows)) < MIN_CROP_FRACTION * THUMBNAIL_SIZE:
        return style
    interior = np.ix_(rows, columns)
    interior_std = max(channel[interior].std() for channel in thumbnail.transpose(2, 0, 1))
    if interior_std < MARGIN_COLOR_TOLERANCE / 2:  # a uniform shape
        return style
    for indices, lines in ((rows, is_foreground[interior]), (columns, is_foreground[interior].T)):
        if len(indices) < THUMBNAIL_SIZE and lines[[0, -1]].mean(1).min() < MIN_EDGE_FOREGROUND:  # no straight edge
            return style
    left, right = (round(index * style.width / THUMBNAIL_SIZE) for index in (columns.start, columns.stop))
    top, bottom = (round(index * style.height / THUMBNAIL_SIZE) for index in (rows.start, rows.stop))
    return style.crop((left, top, right, bottom))


def _find_inner_lines(has_foreground: np.ndarray) -> range:
    """Return the indices between two margins, or all indices unless both ends have a margin."""
    indices = np.flatnonzero(has_foreground)
    if not len(indices) or has_foreground[0] or has_foreground[-1]:
        return range(len(has_foreground))
    return range(indices[0] + EDGE_INSET, indices[-1] + 1 - EDGE_INSET)


def resize_style_image(
    style: Image.Image, content_size: int, size_range: tuple[int, int], stroke_scale: float = 1.0
) -> Image.Image:
    """Resize a style image to the content's scale. One that this would blur is padded by mirroring instead.

    Args:
        style: The RGB style image.
        content_size: The content's shorter edge in pixels.
        size_range: The minimum and maximum shorter edge that the model supports for a style image.
        stroke_scale: An additional scale factor.

    Returns:
        An image whose width and height are multiples of 8, center-cropped if it would be too large or too elongated.
    """
    min_size, max_size = size_range
    length_limit = max(MAX_STYLE_SIZE, max_size)  # a model that takes larger styles also has larger tiles
    if min(content_size, max_size) <= MAX_UPSCALE_FACTOR * min(style.size):
        return _resize_and_crop(style, min(max(content_size, min_size), max_size) * stroke_scale, length_limit)
    scaled_size = image_io.scale_size(style.size, max(round(min(style.size) * stroke_scale), 1))
    padded_size = max(min(content_size, MAX_PADDED_SIZE), min_size, MIN_IMAGE_SIZE)
    padded = _pad_by_mirroring(image_io.resize_image(style, scaled_size), padded_size)
    return _resize_and_crop(padded, min(padded.size), length_limit)


def _resize_and_crop(image: Image.Image, shorter_edge: float, length_limit: int) -> Image.Image:
    scale = max(shorter_edge, MIN_IMAGE_SIZE) / min(image.size)
    max_length = min(length_limit, MAX_STYLE_ASPECT_RATIO * round(scale * min(image.size)))
    width, height = (
        min(int(scale * length + 0.5), max_length) // VAE_SCALE_FACTOR * VAE_SCALE_FACTOR for length in image.size
    )
    left, top = max(image.width - width / scale, 0) / 2, max(image.height - height / scale, 0) / 2
    return image.resize((width, height), Image.Resampling.LANCZOS, (left, top, image.width - left, image.height - top))


def _pad_by_mirroring(image: Image.Image, min_length: int) -> Image.Image:
    padding = [(0, max(min_length - length, 0)) for length in (image.height, image.width)]
    return Image.fromarray(np.pad(np.asarray(image), [*padding, (0, 0)], "symmetric"))
