"""Faster substitutes for a model's own VAE, in the same latent space."""

from typing import Any

import torch
from torch import Tensor

from stylelab.engine import tiles
from stylelab.models.autoencoder import Autoencoder
from stylelab.models.devices import freeze_on_device
from stylelab.models.kernels.winograd import use_winograd
from stylelab.models.networks.distilled_vae import (
    DistilledStages,
    normalize_trunk_features,
    run_decoder_trunk,
    run_encoder_trunk,
)
from stylelab.models.networks.preview import PreviewDecoder


class DistilledAutoencoder(Autoencoder):
    """Runs `stages` in place of the high-resolution stages of `teacher`, whose other weights it shares."""

    def __init__(self, teacher: Autoencoder, stages: DistilledStages, tiling: tiles.Tiling | None = None) -> None:
        super().__init__(teacher.vae, tiling)
        self.stages = freeze_on_device(stages, teacher.vae.device, teacher.dtype)
        self.preview_decoder = freeze_on_device(PreviewDecoder.load_shipped(), teacher.vae.device, teacher.dtype)
        self.revisions |= teacher.revisions
        use_winograd(self.stages)

    def _replace_layers(self, vae: Any) -> None:
        """The teacher has replaced them."""

    def _run_encoder(self, vae: Any, pixels: Tensor) -> Tensor:
        features = self.stages.encoder_front(self._prepare_input(pixels).to(memory_format=torch.channels_last))
        return run_encoder_trunk(vae, features).float()

    def _run_decoder(self, vae: Any, latent: Tensor) -> Tensor:
        latent = self._prepare_input(latent)
        features, statistics = normalize_trunk_features(run_decoder_trunk(vae, latent))
        return self.stages.decoder_head(features, statistics, self.preview_decoder(latent)).float()


class TinyAutoencoder(Autoencoder):
    """Wraps a diffusers `AutoencoderTiny`, such as TAESD. Its encoder is deterministic."""

    def _replace_layers(self, vae: Any) -> None:
        """Its convolutions are too narrow for the Winograd kernel."""

    def _run_encoder(self, vae: Any, pixels: Tensor) -> Tensor:
        return vae.encode(self._prepare_input(pixels)).latents.float() * self.scaling_factor
