"""Color transfer by the Monge-Kantorovich linear map: the optimal transport between two Gaussians."""

import torch
from torch import Tensor

from stylelab.engine.filters import apply_low_pass

LUMA_WEIGHTS = (0.299, 0.587, 0.114)  # ITU-R BT.601
MAX_COVARIANCE_SAMPLES = 300_000  # larger images are subsampled
PIXEL_EPSILON, LATENT_EPSILON = 1e-4, 1e-2


def match_color_statistics(source: Tensor, style: Tensor, epsilon: float = PIXEL_EPSILON) -> Tensor:
    """Give `source` the channel means and covariance of `style`, with the least mean squared change.

    Only the covariance of `source` is inverted, so a grayscale style gives an exactly gray result.

    Args:
        source: Pixels or latents, batch x channels x height x width.
        style: The same channels, with any height and width. A batch of one is broadcast.
        epsilon: Added to the variances of `source`, so that noise in a nearly constant channel is not amplified.

    Returns:
        A tensor with the shape and dtype of `source`. It is not clamped.
    """
    source_mean, source_covariance = _fit_gaussian(source)
    style_mean, style_covariance = _fit_gaussian(style)
    root = _compute_matrix_sqrt(source_covariance + epsilon * torch.eye(source.shape[1]))
    transport = root.inverse() @ _compute_matrix_sqrt(root @ style_covariance @ root) @ root.inverse()
    bias = style_mean - transport @ source_mean
    return torch.baddbmm(bias.to(source), transport.to(source), source.flatten(2)).view(source.shape)


def match_low_frequency_colors(latent: Tensor, style: Tensor) -> Tensor:
    """Return the low-pass filtered `latent`, with the color statistics of the low-pass filtered latent `style`."""
    return match_color_statistics(apply_low_pass(latent), apply_low_pass(style), LATENT_EPSILON)


def compute_luma(pixels: Tensor) -> Tensor:
    """Return the luma of RGB `pixels` (batch x 3 x height x width), as batch x 1 x height x width."""
    # A 1 x 1 convolution on a CPU would pad the channels to 16, which takes 1.5 GB at 12 megapixels.
    return (pixels * pixels.new_tensor(LUMA_WEIGHTS).view(1, 3, 1, 1)).sum(1, keepdim=True)


def _fit_gaussian(images: Tensor) -> tuple[Tensor, Tensor]:
    """Return the mean (batch x channels x 1) and covariance (batch x channels x channels), in float64 on the CPU."""
    stride = images[0, 0].numel() // MAX_COVARIANCE_SAMPLES + 1
    samples = images.flatten(2)[..., ::stride].cpu().double()
    mean = samples.mean(2, keepdim=True)
    centered = samples - mean
    return mean, centered @ centered.mT / samples.shape[2]


def _compute_matrix_sqrt(matrices: Tensor) -> Tensor:
    """Return the square roots of a batch of positive semidefinite matrices."""
    eigenvalues, eigenvectors = torch.linalg.eigh(matrices)
    return eigenvectors * eigenvalues.clamp(min=0)[:, None] ** 0.5 @ eigenvectors.mT
