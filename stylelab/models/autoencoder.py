"""The VAE, with tiled encoding and decoding for images of any size."""

import math
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from diffusers import AutoencoderKL
from diffusers.models.resnet import ResnetBlock2D
from torch import Tensor, nn

from stylelab.engine import tiles
from stylelab.engine.hooks import transform_input
from stylelab.engine.probes import Probe, create_probe_input
from stylelab.models.devices import copy_in_dtype, disable_weight_gradients, freeze_on_device, get_default_vae_dtype
from stylelab.models.kernels.resnet_block import StreamingResnetBlock
from stylelab.models.kernels.upsampling import FusedUpsample, fuse_upsamplers
from stylelab.models.kernels.winograd import use_winograd
from stylelab.models.loading.hub import fetch_files, translate_load_errors
from stylelab.models.loading.vae_names import DIFFUSERS_FILES

SD_VAE = "stabilityai/sd-vae-ft-mse"
PROBE_IMAGE_SHAPE = (1, tiles.IMAGE_CHANNELS, 16, 16)
PROBE_MAP_SIZE = 2  # the smallest on which every tap of a 3 x 3 kernel reads a pixel


class Autoencoder(nn.Module):
    """Wraps a diffusers `AutoencoderKL`, whose layers it replaces in place with those of `stylelab.models.kernels`.

    Attributes:
        revisions: The commit of the Hub repository that the weights came from, if they came from one.
        source: Identifies the weight files of a substitute VAE. It is empty for a model's own.
    """

    def __init__(self, vae: Any, tiling: tiles.Tiling | None = None) -> None:
        super().__init__()
        self.vae, self.tiling = vae, tiling
        self.revisions: dict[str, str] = {}
        self.source = ""
        self.scaling_factor = vae.config.scaling_factor
        self._replace_layers(vae)

    @property
    def dtype(self) -> torch.dtype:
        """The dtype in which the VAE runs."""
        return self.vae.dtype

    def _replace_layers(self, vae: Any) -> None:
        fuse_upsamplers(vae.decoder)
        use_winograd(vae)
        for module in vae.modules():
            if isinstance(module, nn.SiLU):
                module.inplace = True  # its input is a normalization output that has no other reader
            if type(module) is ResnetBlock2D and module.output_scale_factor == 1:
                module.__class__ = StreamingResnetBlock

    @classmethod
    def load_sd_vae(cls, device: torch.device, dtype: torch.dtype | None = None) -> "Autoencoder":
        """Load `SD_VAE`, which the compact model and Dual-cLDM use. Each call returns a new instance.

        Raises:
            ModelError: If the weights cannot be downloaded or read.
        """
        snapshot = fetch_files(SD_VAE, DIFFUSERS_FILES)
        with translate_load_errors(SD_VAE):
            # A memory-mapped file would stay resident in addition to the channels-last copy of its weights.
            autoencoder = cls(AutoencoderKL.from_pretrained(snapshot, disable_mmap=True))
        autoencoder.revisions[SD_VAE] = snapshot.name
        return freeze_on_device(autoencoder, device, dtype or get_default_vae_dtype(device))

    @property
    def probe(self) -> Probe:
        """The probe of the encoder and the decoder."""
        config = self.vae.use_tiling, self.vae.tile_sample_min_size
        return Probe(self.source or "autoencoder", self, self._run_probe, config)

    def _run_probe(self) -> list[Tensor]:
        outputs = [self.encode(create_probe_input(PROBE_IMAGE_SHAPE, self.vae.device, torch.float32))]

        # Larger feature maps would cost more and exercise no other weights.
        def record_and_crop(features: Tensor) -> Tensor:
            outputs.append(features)
            return features[..., :PROBE_MAP_SIZE, :PROBE_MAP_SIZE]

        with ExitStack() as cleanup:
            for module in self.vae.modules():
                if isinstance(module, FusedUpsample):
                    transform_input(cleanup, module, record_and_crop)
            outputs.append(self.decode(outputs[0]))
        return outputs

    @torch.no_grad()
    def encode(self, pixels: Tensor) -> Tensor:
        """Return the scaled posterior mean in float32.

        Args:
            pixels: batch x 3 x height x width, from -1 to 1. They are padded to multiples of 8.

        Returns:
            batch x 4 x ceil(height / 8) x ceil(width / 8).
        """

        def encode_tile(tile: tiles.Tile) -> Tensor:
            return self._run_encoder(vae, tiles.pad_to_latent_grid(tile.crop(pixels, tiles.VAE_SCALE_FACTOR)))

        height, width = (math.ceil(size / tiles.VAE_SCALE_FACTOR) for size in pixels.shape[2:])
        with self._use_vae() as vae:
            return tiles.blend_tiles(encode_tile, height, width, tiling=self.tiling)

    @torch.no_grad()
    def decode(self, latent: Tensor) -> Tensor:
        """Return the float32 pixels of a batch x 4 x height x width latent: batch x 3 x 8 height x 8 width."""
        return self.decode_differentiable(latent)

    def decode_differentiable(self, latent: Tensor) -> Tensor:
        """As `decode`, but gradients flow back to `latent` if they are enabled."""

        def decode_tile(tile: tiles.Tile) -> Tensor:
            return self._run_decoder(vae, tile.crop(latent))

        with self._use_vae() as vae:
            return tiles.blend_tiles(decode_tile, latent.shape[2], latent.shape[3], tiles.VAE_SCALE_FACTOR, self.tiling)

    def _run_encoder(self, vae: Any, pixels: Tensor) -> Tensor:
        return vae.encode(self._prepare_input(pixels)).latent_dist.mean.float() * self.scaling_factor

    def _run_decoder(self, vae: Any, latent: Tensor) -> Tensor:
        return vae.decode(self._prepare_input(latent / self.scaling_factor)).sample.float()

    @contextmanager
    def _use_vae(self) -> Iterator[Any]:
        yield self.vae

    def _prepare_input(self, tensor: Tensor) -> Tensor:
        return tensor.to(self.vae.device, self.dtype).contiguous()


class SharedAutoencoder(Autoencoder):
    """Wraps a user's `AutoencoderKL` without modifying it, and runs it in `dtype`."""

    def __init__(self, vae: Any, tiling: tiles.Tiling | None, dtype: torch.dtype) -> None:
        super().__init__(vae, tiling)
        self._compute_dtype = dtype

    @property
    def dtype(self) -> torch.dtype:
        return self._compute_dtype

    def _replace_layers(self, vae: Any) -> None:
        pass

    @contextmanager
    def _use_vae(self) -> Iterator[Any]:
        """An upcast copy lasts for one call, so it cannot miss an edit."""
        vae = self.vae if self.vae.dtype == self.dtype else copy_in_dtype(self.vae, self.dtype)
        with disable_weight_gradients(vae):
            yield vae
