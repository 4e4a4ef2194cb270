"""The full VAE's intermediate and final outputs, which the distilled VAE learns to reproduce."""

import math
from typing import Any, NamedTuple

import torch
from torch import Tensor

from stylelab.engine.tensors import from_uint8
from stylelab.engine.tiles import IMAGE_CHANNELS, LATENT_CHANNELS, VAE_SCALE_FACTOR
from stylelab.models.networks.distilled_vae import TRUNK_CHANNELS, run_decoder_trunk, run_encoder_trunk
from stylelab.models.networks.texture import TextureEncoder
from stylelab.pipeline.refinement import RefinementConfig, refine_texture, transfer_palette
from stylelab.training.data.views import CONTENT_INDEX, TARGET_INDEX

IMAGES_PER_VIEW = 2
MIN_STYLIZED_WIDTH = 6  # latent pixels, which the patch loss needs
REFINEMENT_STRENGTH_FACTOR = 1.3  # above the guided preset's default, so that higher strengths are covered too


class VaeTargets(NamedTuple):
    """The inputs and outputs of the full VAE's stages, each with the views as its first dimension.

    The encoder's three fields hold both images of a view, along their second dimension.
    """

    pixels: Tensor
    encoder_features: Tensor
    encoded_latent: Tensor
    decoder_latent: Tensor
    decoder_features: Tensor
    decoded_pixels: Tensor

    def flatten(self) -> Tensor:
        """Return views x values in float16, since the cache stores a single tensor."""
        return torch.cat([field.flatten(1).half() for field in self], 1)

    @classmethod
    def unflatten(cls, values: Tensor, view_size: int) -> "VaeTargets":
        """Invert `flatten` for views of `view_size` pixels."""
        latent_size = view_size // VAE_SCALE_FACTOR
        pixels, latent = (IMAGE_CHANNELS, view_size, view_size), (LATENT_CHANNELS, latent_size, latent_size)
        encoder_features = TRUNK_CHANNELS, latent_size, latent_size
        decoder_features = TRUNK_CHANNELS, 2 * latent_size, 2 * latent_size
        encoder_shapes = [(IMAGES_PER_VIEW, *shape) for shape in (pixels, encoder_features, latent)]
        shapes = [*encoder_shapes, latent, decoder_features, pixels]
        fields = values.split([math.prod(shape) for shape in shapes], 1)
        return cls(*(field.unflatten(1, shape) for field, shape in zip(fields, shapes, strict=True)))


def compute_vae_targets(vae: Any, texture_encoder: TextureEncoder, views: Tensor) -> Tensor:
    """Return the flattened `VaeTargets` of `views`.

    The right half of the decoded latent is stylized, since the guided preset's latents lie outside the encoder's
    distribution.
    """
    pixels = from_uint8(views.flatten(0, 1)).to(vae.dtype)
    features = _run_encoder_front(vae, pixels)
    latents = run_encoder_trunk(vae, features)
    pixels, features, latents = (x.unflatten(0, views.shape[:2]) for x in (pixels, features, latents))

    style, content = latents[:, TARGET_INDEX].float(), latents[:, CONTENT_INDEX].float()
    middle = min(style.shape[-1] // 2, style.shape[-1] - MIN_STYLIZED_WIDTH)
    stylized = _stylize_latent(texture_encoder, content[..., middle:], style)
    decoder_latent = torch.cat([style[..., :middle], stylized], -1).to(vae.dtype)
    decoder_features = run_decoder_trunk(vae, decoder_latent)
    decoded_pixels = _run_decoder_head(vae, decoder_features)
    return VaeTargets(pixels, features, latents, decoder_latent, decoder_features, decoded_pixels).flatten()


def _stylize_latent(texture_encoder: TextureEncoder, content: Tensor, style: Tensor) -> Tensor:
    config = RefinementConfig().scale_strength(REFINEMENT_STRENGTH_FACTOR)
    # The color loss is a mean over the batch, and the other losses are sums.
    config = config._replace(color_weight=config.color_weight * len(content))
    initial_latent = transfer_palette(content, content, [style], [1.0])
    return refine_texture(texture_encoder, initial_latent, content, [style], [1.0], config, seed=0)


def _run_encoder_front(vae: Any, pixels: Tensor) -> Tensor:
    features = vae.encoder.conv_in(pixels)
    for block in vae.encoder.down_blocks[:-1]:
        features = block(features)
    return features


def _run_decoder_head(vae: Any, features: Tensor) -> Tensor:
    decoder = vae.decoder
    features = decoder.up_blocks[1].upsamplers[0](features)
    for block in decoder.up_blocks[2:]:
        features = block(features)
    return decoder.conv_out(decoder.conv_act(decoder.conv_norm_out(features)))
