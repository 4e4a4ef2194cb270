"""Pixel-space corrections of a decoded image, at finer scales than a latent can represent.

Images are 1 x 3 x height x width tensors from -1 to 1. `stylized` and `content` have the same shape, which is also
that of the return value; `style` may have any height and width.
"""

from itertools import pairwise

import torch
import torch.nn.functional as F
from torch import Tensor

from stylelab.engine.color_transfer import compute_luma, match_color_statistics

# Arguments of `blur`: the scales of lettering, of brush strokes and of image regions.
DETAIL_RESOLUTION, STROKE_RESOLUTION, REGION_RESOLUTION = 48, 24, 6
# Thresholds of local RMS contrast. A clear sky is below FLAT_CONTRAST; lettering and eyes are above SOFT_CONTRAST.
FLAT_CONTRAST, SOFT_CONTRAST, SHARP_CONTRAST = 0.035, 0.1, 0.25
MIN_DETAIL_GAIN = 0.6  # the fraction of the content's sharp detail that the result must contain
MAX_FLAT_REGION_AMPLITUDE = 0.11  # a stronger brush stroke in a flat region looks like a crack or an object
MIN_STROKE_GAIN = 0.3  # on pure white or black
GRAIN_SCALES = (2, 4, 8)  # in pixels
GRAIN_EPSILON = 1e-5
LUMA_GRAIN_WEIGHT = 0.6
MIN_CONTRAST_FRACTION, MAX_CONTRAST_GAIN = 0.58, 1.25
CONTRAST_EPSILON = 1e-4


def restore_content_details(stylized: Tensor, content: Tensor) -> Tensor:
    """Add back the content's high-contrast fine detail, such as lettering, where stylization has attenuated it."""
    stylized_detail, content_detail = (
        luma - blur(luma, DETAIL_RESOLUTION) for luma in (compute_luma(stylized), compute_luma(content))
    )
    energy = blur(content_detail.square(), DETAIL_RESOLUTION)
    # The local regression coefficient of the stylized detail on the content's.
    detail_gain = blur(stylized_detail * content_detail, DETAIL_RESOLUTION) / energy.clamp(min=SOFT_CONTRAST**2)
    sharpness = ((energy.sqrt() - SOFT_CONTRAST) / (SHARP_CONTRAST - SOFT_CONTRAST)).clamp(0, 1)
    return stylized + sharpness * (MIN_DETAIL_GAIN - detail_gain).relu() * content_detail


def suppress_flat_region_artifacts(stylized: Tensor, content: Tensor) -> Tensor:
    """Limit the amplitude of the texture where the content is flat, as in a sky.

    Matching a style's statistics puts its objects in those regions, because they cost no structure loss there.
    """
    content_contrast = _compute_local_rms_difference(content, blur(content, STROKE_RESOLUTION), STROKE_RESOLUTION)
    flatness = 1 / (1 + (content_contrast / FLAT_CONTRAST) ** 4)
    background = match_color_statistics(content, stylized)
    # In place and by channel, to limit the peak memory of a large image.
    for stylized_channel, background_channel in zip(stylized.split(1, 1), background.split(1, 1), strict=True):
        background_channel += _compute_local_mean(stylized_channel - background_channel, flatness)
    amplitude = _compute_local_rms_difference(stylized, background, 2 * DETAIL_RESOLUTION)
    return stylized.lerp(
        background, flatness * (1 - MAX_FLAT_REGION_AMPLITUDE / amplitude.clamp(min=MAX_FLAT_REGION_AMPLITUDE))
    )


def match_grain(stylized: Tensor, style: Tensor) -> Tensor:
    """Match the color mean and covariance of each high-frequency band to those of the style's band."""
    *stylized_bands, low_frequencies = _split_frequency_bands(stylized)
    return low_frequencies + sum(
        match_color_statistics(band, style_band, GRAIN_EPSILON)
        for band, style_band in zip(stylized_bands, _split_frequency_bands(style)[:-1], strict=True)
    )


def match_luma_grain(stylized: Tensor, style: Tensor) -> Tensor:
    """Apply `match_grain` partially and to luma only. A full match would weaken an upscaled image's broad strokes."""
    luma = compute_luma(stylized)
    return stylized + LUMA_GRAIN_WEIGHT * (match_grain(luma, compute_luma(style)) - luma)


def limit_contrast_loss(stylized: Tensor, content: Tensor) -> Tensor:
    """Stretch the colors about their mean if the style has far less contrast than the content, which looks muddy."""
    stylized_contrast, content_contrast = (compute_luma(x).std(correction=0) for x in (stylized, content))
    gain = MIN_CONTRAST_FRACTION * content_contrast / (stylized_contrast + CONTRAST_EPSILON)
    return stylized.mean((2, 3), keepdim=True).lerp(stylized, gain.clamp(1, MAX_CONTRAST_GAIN))


def restore_content_colors(stylized: Tensor, content: Tensor) -> Tensor:
    """Return `content` with the high-frequency luma of `stylized`: its own colors with the result's brush strokes."""
    content_luma = compute_luma(content)
    luma_difference = match_color_statistics(compute_luma(stylized), content_luma) - content_luma
    strokes = luma_difference - blur(luma_difference, STROKE_RESOLUTION)
    # Near white or black, half of each stroke would be clipped, and the other half would look like noise.
    stroke_gain = torch.lerp(1 - blur(content_luma, STROKE_RESOLUTION).square(), torch.ones(()), MIN_STROKE_GAIN)
    return content + stroke_gain * strokes


def _compute_local_rms_difference(x: Tensor, y: Tensor, resolution: float) -> Tensor:
    return blur((x - y).square_().mean(1, keepdim=True), resolution).sqrt()


def _compute_local_mean(x: Tensor, weight: Tensor) -> Tensor:
    return blur(weight * x, REGION_RESOLUTION) / blur(weight, REGION_RESOLUTION).clamp(min=1e-3)


def _split_frequency_bands(x: Tensor) -> list[Tensor]:
    """Return bands that sum to `x`, from the highest frequency to the low-pass residual."""
    low_passes = [x, *(blur(x, min(x.shape[2:]) / scale) for scale in GRAIN_SCALES)]
    return [*(finer - coarser for finer, coarser in pairwise(low_passes)), low_passes[-1]]


def blur(x: Tensor, resolution: float) -> Tensor:
    """Downsample `x` until its shorter edge is at most `resolution` pixels, and upsample it again."""
    height, width = x.shape[2:]
    factor = max(min(height, width) / resolution, 1)
    downsampled = F.interpolate(x, (round(height / factor), round(width / factor)), mode="bilinear", antialias=True)
    return F.interpolate(downsampled, (height, width), mode="bilinear")
