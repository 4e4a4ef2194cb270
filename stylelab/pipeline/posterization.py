"""Flat areas of color, for a style such as a poster. Texture statistics and a linear color map cannot produce them.

Images are 1 x 3 x height x width tensors from -1 to 1.
"""

import torch
import torch.nn.functional as F
from torch import Tensor

from stylelab.engine.color_transfer import compute_luma
from stylelab.pipeline.postprocessing import blur

MAX_COLOR_COUNT = 8
COLOR_TOLERANCE = 0.08  # per channel; it allows for JPEG noise
MIN_COLOR_SEPARATION = 0.3  # so that a chain of colors cannot cover a gradient
THUMBNAIL_SIZE = (128, 128)
FLAT_WINDOW = 3  # thumbnail pixels; a pen line or a brush stroke is narrower, and so gives no color
MIN_COLOR_FRACTION = 0.002  # of the style's pixels
MIN_PALETTE_COVERAGE = 0.9  # of the style's pixels

SHAPE_RESOLUTION = 320  # the shorter edge at which each pixel's color is chosen, at the default strength
CONTRAST_RESOLUTION, LOCAL_CONTRAST_GAIN = 24, 1.0  # keeps eyes and lettering apart from their surroundings
LUMA_WEIGHT = 3.0  # relative to chroma
SOFTMAX_TEMPERATURE = 0.03
EDGE_SHARPNESS = 3.0
STD_EPSILON = 1e-3


def find_flat_colors(style: Tensor) -> Tensor | None:
    """Return the colors of `style`, count x 3 x 1 x 1, if it consists of a few flat ones; otherwise None."""
    style = F.interpolate(style, THUMBNAIL_SIZE)
    # Unlike `max_pool2d`, this computes no indices.
    windows = F.unfold(style, FLAT_WINDOW).view(len(style[0]), FLAT_WINDOW**2, -1)
    local_min, local_max = windows.amin(1), windows.amax(1)
    is_flat = (local_max - local_min).amax(0) < COLOR_TOLERANCE
    flat_pixels, uncovered_pixels = ((local_max + local_min) / 2)[:, is_flat].T, style[0].flatten(1).T
    pixel_count = len(uncovered_pixels)
    colors: list[Tensor] = []
    while len(colors) < MAX_COLOR_COUNT and len(flat_pixels) >= MIN_COLOR_FRACTION * pixel_count:
        colors.append(_find_dominant_color(flat_pixels))
        flat_pixels = _remove_color(flat_pixels, colors[-1], MIN_COLOR_SEPARATION)
        uncovered_pixels = _remove_color(uncovered_pixels, colors[-1], COLOR_TOLERANCE)
    coverage = 1 - len(uncovered_pixels) / pixel_count
    if len(colors) < 2 or coverage < MIN_PALETTE_COVERAGE:
        return None
    return torch.stack(colors)[..., None, None]


def posterize(stylized: Tensor, content: Tensor, colors: Tensor, coarseness: float = 1.0) -> Tensor:
    """Give each pixel the color that is nearest to the chroma of `stylized` and the luma of `content`.

    Args:
        stylized: An image that already has the style's color statistics.
        content: The content image, of the same shape.
        colors: From `find_flat_colors`.
        coarseness: Scales the size of the smallest shapes.

    Returns:
        An image of the same shape, with antialiased edges.
    """
    size = stylized.shape[2:]
    scale = max(min(size) * coarseness / SHAPE_RESOLUTION, 1)
    working_size = [round(length / scale) for length in size]
    stylized, content = (F.interpolate(x, working_size, mode="bilinear", antialias=True) for x in (stylized, content))
    stylized_luma, luma = compute_luma(stylized), compute_luma(content)
    luma = (luma - luma.mean()) / (luma.std() + STD_EPSILON) * stylized_luma.std() + stylized_luma.mean()
    luma = luma + LOCAL_CONTRAST_GAIN * (luma - blur(luma, CONTRAST_RESOLUTION))

    color_luma = compute_luma(colors)
    chroma_distance = ((stylized - stylized_luma) - (colors - color_luma)).square().mean(1, keepdim=True)
    distance = chroma_distance + LUMA_WEIGHT * (luma - color_luma).square()
    memberships = (-distance / SOFTMAX_TEMPERATURE).softmax(0)
    # Averaging over 3 x 3 pixels removes speckles.
    memberships = F.interpolate(F.avg_pool2d(memberships, 3, 1, 1, count_include_pad=False), size, mode="bilinear")
    # In place, to limit the peak memory of a large image. Only an edge's pixels keep a second color.
    weights = memberships.sub_(memberships.amax(0)).mul_(EDGE_SHARPNESS * scale).add_(1).relu_()
    return torch.einsum("kbhw,kc->bchw", weights.div_(weights.sum(0)), colors.flatten(1))


def _find_dominant_color(pixels: Tensor) -> Tensor:
    """Return the mean of the fullest histogram bin of `pixels`, which is count x 3."""
    bin_count = round(2 / COLOR_TOLERANCE) + 1
    red, green, blue = ((pixels + 1) / COLOR_TOLERANCE).long().T
    bins = (red * bin_count + green) * bin_count + blue
    return pixels[bins == bins.bincount().argmax()].mean(0)


def _remove_color(pixels: Tensor, color: Tensor, tolerance: float) -> Tensor:
    return pixels[(pixels - color).abs().amax(1) > tolerance]
