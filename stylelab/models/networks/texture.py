"""Texture and structure losses on latents. Training and the guided preset's refinement minimize them."""

from collections.abc import Sequence
from functools import cached_property

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from stylelab.engine.statistics import VARIANCE_EPSILON, instance_norm
from stylelab.engine.tiles import split_quadrants
from stylelab.models.networks.backbones import Backbone
from stylelab.models.networks.preview import PreviewDecoder

STRUCTURE_STAGES = (1, 2)
PROJECTION_COUNT = 32
FEATURE_EPSILON = 1e-2  # bounds the gradient of a nearly constant channel
RELATIVE_ERROR_EPSILON = 1e-2


def compute_sliced_wasserstein(
    x: Tensor, style: Tensor, patch_size: int = 1, generator: torch.Generator | None = None
) -> Tensor:
    """Return each sample's mean squared difference between the sorted random projections of two sets of patches.

    Args:
        x: batch x channels x height x width.
        style: The target, with the same channels and any height and width.
        patch_size: The height and width of a patch.
        generator: A CPU generator for the projection directions.
    """
    directions = F.normalize(torch.randn(PROJECTION_COUNT, x.shape[1] * patch_size**2, generator=generator)).to(
        x.device
    )
    with torch.autocast(x.device.type, enabled=False):
        actual, target = ((directions @ F.unfold(maps.float(), patch_size)).sort().values for maps in (x, style))
    # The patch counts can differ, so each value is compared with the target's at the same quantile.
    target_indices = (torch.arange(actual.shape[2], device=x.device) * 2 + 1) * target.shape[2] // (2 * actual.shape[2])
    return (actual - target[..., target_indices]).square().mean((1, 2))


class TextureFeatures:
    """A batch of latents and the feature map of each backbone stage. Each loss has one value per sample."""

    def __init__(self, latent: Tensor, maps: Sequence[Tensor]) -> None:
        self.latent, self.maps = latent, maps

    @cached_property
    def _gaussians(self) -> list[tuple[Tensor, Tensor]]:
        return [_compute_mean_and_covariance(feature_map) for feature_map in self.maps]

    @cached_property
    def moments(self) -> list[Tensor]:
        """Each stage's per-channel std and mean, batch x 2 x channels."""
        return [
            torch.stack([(covariance.diagonal(0, 1, 2).relu() + VARIANCE_EPSILON).sqrt(), mean], 1)
            for mean, covariance in self._gaussians
        ]

    @property
    def covariances(self) -> list[Tensor]:
        """Each stage's covariance matrix, batch x channels x channels."""
        return [covariance for _, covariance in self._gaussians]

    @cached_property
    def structure_features(self) -> list[Tensor]:
        """The maps of `STRUCTURE_STAGES`, instance-normalized to discard color and contrast, as unit vectors."""
        return [F.normalize(instance_norm(self.maps[stage], FEATURE_EPSILON)) for stage in STRUCTURE_STAGES]

    def flatten_statistics(self) -> Tensor:
        """Return the mean and covariance of every stage, concatenated into one vector per sample."""
        return torch.cat([statistic.flatten(1) for gaussian in self._gaussians for statistic in gaussian], 1)

    def interpolate_statistics(self, target_statistics: Tensor, weight: float) -> "TextureFeatures":
        """Return a copy whose means and covariances are interpolated toward another texture's.

        Args:
            target_statistics: The other texture's `flatten_statistics()`.
            weight: From 0, which keeps these statistics, to 1, which gives the target's.
        """
        sizes = [statistic[0].numel() for gaussian in self._gaussians for statistic in gaussian]
        chunks = self.flatten_statistics().float().lerp(target_statistics.float(), weight).split(sizes, 1)
        interpolated = TextureFeatures(self.latent, self.maps)
        interpolated._gaussians = [
            (mean, covariance.unflatten(1, (mean.shape[1], -1)))
            for mean, covariance in zip(chunks[::2], chunks[1::2], strict=True)
        ]
        return interpolated

    def split_quadrants(self) -> list["TextureFeatures"]:
        """Return the features of each of the four spatial quadrants."""
        return [
            TextureFeatures(latent, maps)
            for latent, *maps in zip(*map(split_quadrants, [self.latent, *self.maps]), strict=True)
        ]

    def compute_structure_loss(self, target_features: Sequence[Tensor], pixel_weights: Tensor) -> Tensor:
        """Return the weighted squared error between `structure_features` and those of another image.

        Args:
            target_features: The other image's `structure_features`.
            pixel_weights: The weight of each latent pixel, batch x 1 x height x width.
        """
        pairs = zip(self.structure_features, target_features, strict=True)
        errors = [(actual - target).square().sum(1, keepdim=True) for actual, target in pairs]
        pooled_errors = [
            F.adaptive_avg_pool2d(error, (pixel_weights.shape[2], pixel_weights.shape[3])) for error in errors
        ]
        return (pixel_weights * torch.stack(pooled_errors).mean(0)).mean((1, 2, 3))

    def compute_patch_loss(self, style: "TextureFeatures", generator: torch.Generator | None = None) -> Tensor:
        """Return the sliced Wasserstein distance between the latents' 3 x 3 patches, at full and half resolution."""
        fine, coarse = (self.latent, style.latent), (F.avg_pool2d(self.latent, 2), F.avg_pool2d(style.latent, 2))
        return compute_sliced_wasserstein(*fine, 3, generator) + compute_sliced_wasserstein(*coarse, 3, generator) / 2

    def compute_moment_loss(self, style: "TextureFeatures") -> Tensor:
        """Return the squared error of `moments`, relative to the stds and summed over the stages."""
        pairs = zip(self.moments, style.moments, strict=True)
        return torch.stack(
            [_compute_relative_error(actual - target, actual[:, :1], target[:, :1]) for actual, target in pairs]
        ).sum(0)

    def compute_covariance_loss(self, style: "TextureFeatures") -> Tensor:
        """Return the relative squared error of `covariances`, summed over the stages."""
        pairs = zip(self.covariances, style.covariances, strict=True)
        return torch.stack([_compute_relative_error(actual - target, actual, target) for actual, target in pairs]).sum(
            0
        )


def _compute_mean_and_covariance(feature_map: Tensor) -> tuple[Tensor, Tensor]:
    """Uses E[x x^T] - E[x] E[x]^T, because centering the map first would cost as much as the backbone's pass."""
    pixels = feature_map.permute(0, 2, 3, 1).flatten(1, 2).float()
    pixel_count = pixels.shape[1]
    mean = pixels.sum(1) / pixel_count
    # The Gram matrix is symmetric, so differentiating one factor and transposing halves the backward pass's cost.
    half_detached_gram = pixels.detach().mT @ pixels / pixel_count
    gram = half_detached_gram + half_detached_gram.mT - half_detached_gram.detach()
    return mean, gram - mean[:, :, None] * mean[:, None]


def _compute_relative_error(difference: Tensor, actual: Tensor, target: Tensor) -> Tensor:
    """Dividing by both squared norms weights the stages equally, and bounds the error for a flat style."""
    return difference.square().sum((1, 2)) / (
        (actual.detach().square() + target.square()).sum((1, 2)) / 2 + RELATIVE_ERROR_EPSILON
    )


class TextureEncoder(nn.Module):
    """A fast, frozen feature extractor for latents: the preview decoder, then ResNet-18's first three stages."""

    def __init__(self) -> None:
        super().__init__()
        self.decoder = PreviewDecoder.load_shipped()
        self.backbone = Backbone("resnet18.a1_in1k", 3).fold_batch_norms()
        self.eval().requires_grad_(False)

    def forward(self, latent: Tensor) -> TextureFeatures:
        """Return the features of batch x 4 x height x width latents. Gradients flow back to `latent`."""
        return TextureFeatures(latent, self.backbone(self.decode_pixels(latent)))

    def decode_pixels(self, latent: Tensor) -> Tensor:
        """Return the preview decoder's output, batch x 3 x 8 height x 8 width."""
        return self.decoder(latent.to(self.decoder.stem.weight.dtype, memory_format=torch.channels_last))
