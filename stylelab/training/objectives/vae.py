"""The distilled VAE's loss: reproduce the full VAE's latents and pixels, on real and on stylized inputs."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from stylelab.models.networks.distilled_vae import (
    PIXELS_PER_FEATURE,
    DistilledStages,
    normalize_trunk_features,
    run_encoder_trunk,
)
from stylelab.models.networks.texture import TextureEncoder, TextureFeatures, compute_sliced_wasserstein
from stylelab.training.data.vae_targets import IMAGES_PER_VIEW, VaeTargets
from stylelab.training.objectives.base import Objective, sample_tile

LATENT_LOSS_PROBABILITY = 0.4  # the pass through the frozen trunk costs as much as the rest of a step
LATENT_WEIGHT = 1.5
# Pointwise losses learn the shapes cheaply, but average fine texture away. The texture losses start after them.
POINTWISE_STEP_COUNT = 1600
POINTWISE_SPECTRUM_WEIGHT = 0.5
SPECTRUM_WEIGHT, FEATURE_WEIGHT, COVARIANCE_WEIGHT, PATCH_WEIGHT = 4.0, 0.6, 0.5, 2.0
SPECTRUM_WINDOW = 16  # px
POWER_EPSILON = 1e-5
# Crops of several views per step give a less noisy gradient than one whole view, at a lower cost.
POINTWISE_CROPS_PER_SAMPLE, CROPS_PER_SAMPLE = 6, 12
CROP_SIZE = 20  # in the trunk's features


class VaeObjective(Objective):
    """Trains the encoder front on whole views, which its normalization layers need, and the decoder head on crops.

    Args:
        network: The stages to train.
        targets: The full VAE's outputs for all views.
        is_content: A boolean mask of the views of content images.
        vae: The frozen full VAE, through whose encoder trunk the latent loss is computed.
        encoder: Provides the features of the texture losses, and the preview decoder whose output the head corrects.
    """

    def __init__(
        self, network: DistilledStages, targets: VaeTargets, is_content: Tensor, vae: Any, encoder: TextureEncoder
    ) -> None:
        super().__init__(network, targets.encoded_latent, is_content)
        self.targets, self.vae, self.encoder = targets, vae, encoder
        self.previews = torch.cat([encoder.decoder(z.float()).half() for z in targets.decoder_latent.split(1)])

    def forward(self, batch_size: int) -> Tensor:
        return self._compute_encoder_loss(batch_size) + self._compute_decoder_loss(batch_size)

    @property
    def _is_pointwise(self) -> bool:
        return self.step < POINTWISE_STEP_COUNT

    def _compute_encoder_loss(self, batch_size: int) -> Tensor:
        targets, front = self.targets, self.network.encoder_front
        index = self.sample_indices(len(self.latents), batch_size), self.sample_indices(IMAGES_PER_VIEW, batch_size)
        features, expected_features = front(targets.pixels[index].float()), targets.encoder_features[index].float()
        feature_loss = F.smooth_l1_loss(features / front.feature_std, expected_features / front.feature_std)
        if not self.sample_bernoulli(LATENT_LOSS_PROBABILITY, 1):
            return feature_loss
        with torch.autocast(self.device.type, enabled=False):
            latent = run_encoder_trunk(self.vae, features.to(self.vae.dtype)).float()
            return feature_loss + self._compute_latent_loss(latent, targets.encoded_latent[index].float())

    def _compute_latent_loss(self, actual: Tensor, expected: Tensor) -> Tensor:
        pointwise_loss = LATENT_WEIGHT * F.l1_loss(actual, expected)
        if self._is_pointwise:
            return pointwise_loss
        # The guided preset reads a style through these two: its latent's patches, and their preview.
        patch_loss = compute_sliced_wasserstein(actual, expected, patch_size=3).mean()
        preview_loss = self._compute_pixel_loss(*map(self.encoder.decode_pixels, (actual, expected)))
        return pointwise_loss + PATCH_WEIGHT * patch_loss + preview_loss

    def _compute_decoder_loss(self, batch_size: int) -> Tensor:
        crop_count = batch_size * (POINTWISE_CROPS_PER_SAMPLE if self._is_pointwise else CROPS_PER_SAMPLE)
        index = self.sample_indices(len(self.latents), crop_count)
        features, statistics = normalize_trunk_features(self.targets.decoder_features[index].float())
        tile = sample_tile(features.shape[-1], min(CROP_SIZE, features.shape[-1]))
        preview, expected = (
            tile.crop(pixels, PIXELS_PER_FEATURE)[index].float()
            for pixels in (self.previews, self.targets.decoded_pixels)
        )
        actual = self.network.decoder_head(tile.crop(features), statistics, preview).float()
        with torch.autocast(self.device.type, enabled=False):
            return self._compute_pixel_loss(actual, expected)

    def _compute_pixel_loss(self, actual: Tensor, expected: Tensor) -> Tensor:
        pointwise_loss = F.l1_loss(actual, expected)
        spectrum_loss = F.l1_loss(compute_local_spectra(actual), compute_local_spectra(expected))
        if self._is_pointwise:
            return pointwise_loss + POINTWISE_SPECTRUM_WEIGHT * spectrum_loss
        features, expected_features = (TextureFeatures(x, self.encoder.backbone(x)) for x in (actual, expected))
        relative_errors = [
            F.l1_loss(feature_map, expected_map) / expected_map.abs().mean()
            for feature_map, expected_map in zip(features.maps, expected_features.maps, strict=True)
        ]
        return (
            pointwise_loss
            + SPECTRUM_WEIGHT * spectrum_loss
            + FEATURE_WEIGHT * torch.stack(relative_errors).mean()
            + features.compute_moment_loss(expected_features).mean()
            + COVARIANCE_WEIGHT * features.compute_covariance_loss(expected_features).mean()
        )


def compute_local_spectra(pixels: Tensor) -> Tensor:
    """Return the square root of the Fourier magnitude in overlapping windows.

    Magnitudes ignore phase, so a loss on them keeps fine texture whose exact position cannot be predicted.
    """
    hann = torch.hann_window(SPECTRUM_WINDOW, device=pixels.device)
    stride = SPECTRUM_WINDOW // 2
    patches = pixels.unfold(2, SPECTRUM_WINDOW, stride).unfold(3, SPECTRUM_WINDOW, stride)
    spectra = torch.view_as_real(torch.fft.rfft2(patches * hann[:, None] * hann, norm="ortho"))
    return (spectra.square().sum(-1) + POWER_EPSILON) ** 0.25
