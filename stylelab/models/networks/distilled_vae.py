"""Small replacements for the Stable Diffusion VAE's high-resolution stages, which hold most of its arithmetic.

The VAE's own low-resolution stages, called trunks here, stay frozen between these networks and the latent.
"""

from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from stylelab.engine.tiles import IMAGE_CHANNELS, LATENT_CHANNELS

TRUNK_CHANNELS = 512
TRUNK_NORM_GROUPS, BLOCK_NORM_GROUPS = 32, 8
SUBPIXEL_COUNT = 4  # of each pixel, after upsampling by 2
PIXELS_PER_FEATURE = 4  # along each edge of the decoder trunk's output
MIN_STATISTICS_STD = 0.05
CORRECTION_SCALE = 0.1  # keeps an optimizer step from shifting the colors of the whole image


class ResidualBlock(nn.Module):
    """Two 3 x 3 convolutions, initialized near the identity.

    With `is_normalized`, the output depends on the whole image's contrast, as that of the VAE's own blocks does.
    """

    def __init__(self, width: int, is_normalized: bool) -> None:
        super().__init__()
        self.norm = nn.GroupNorm(BLOCK_NORM_GROUPS, width) if is_normalized else nn.Identity()
        self.conv1 = nn.Conv2d(width, width, 3, padding=1)
        self.conv2 = nn.Conv2d(width, width, 3, padding=1)
        nn.init.zeros_(self.conv2.weight)

    def forward(self, features: Tensor) -> Tensor:
        return features + self.conv2(F.silu(self.conv1(F.silu(self.norm(features)))))


def create_stage(resampling: Sequence[nn.Module], width: int, depth: int, is_normalized: bool = False) -> nn.Sequential:
    """Return the `resampling` layers followed by `depth` residual blocks of `width` channels."""
    return nn.Sequential(*resampling, *(ResidualBlock(width, is_normalized) for _ in range(depth)))


class EncoderFront(nn.Module):
    """Maps pixels to the input of the VAE encoder's last down block."""

    feature_mean: Tensor
    feature_std: Tensor

    def __init__(self, widths: Sequence[int], depths: Sequence[int]) -> None:
        super().__init__()
        self.stages = nn.Sequential()
        channels = IMAGE_CHANNELS
        for width, depth in zip(widths, depths, strict=True):
            downsampling = nn.Conv2d(channels, width, 4, stride=2, padding=1)
            self.stages.append(create_stage([downsampling], width, depth, is_normalized=True))
            channels = width
        self.projection = nn.Conv2d(channels, TRUNK_CHANNELS, 1)
        self.register_buffer("feature_mean", torch.zeros(1, TRUNK_CHANNELS, 1, 1))
        self.register_buffer("feature_std", torch.ones(1, TRUNK_CHANNELS, 1, 1))

    def calibrate(self, features: Tensor) -> None:
        """Set the output's channel statistics to those of the VAE's `features`, so that the layers work near 1."""
        self.feature_std, self.feature_mean = torch.std_mean(features.float(), (0, 2, 3), keepdim=True)

    def forward(self, pixels: Tensor) -> Tensor:
        return self.feature_mean + self.feature_std * self.projection(self.stages(pixels))


def create_upsampling(in_channels: int, out_channels: int) -> list[nn.Module]:
    """Return a sub-pixel convolution that starts as nearest-neighbor upsampling (ICNR), without a checkerboard."""
    convolution = nn.Conv2d(in_channels, SUBPIXEL_COUNT * out_channels, 3, padding=1)
    for parameter in convolution.parameters():
        parameter.data = parameter.data[:out_channels].repeat_interleave(SUBPIXEL_COUNT, 0)
    return [convolution, nn.PixelShuffle(2)]


def normalize_trunk_features(features: Tensor) -> tuple[Tensor, Tensor]:
    """Return the group-normalized `features`, and the groups' means and log standard deviations, batch x values."""
    std, mean = torch.std_mean(features.float().unflatten(1, (TRUNK_NORM_GROUPS, -1)), (2, 3, 4))
    return F.group_norm(features, TRUNK_NORM_GROUPS), torch.cat([mean, std.log()], 1).to(features.dtype)


class DecoderHead(nn.Module):
    """Corrects the preview decoder's blurry pixels with the decoder trunk's features.

    Image-wide information enters only through `statistics`, so the head can be trained on crops.
    """

    statistics_mean: Tensor
    statistics_std: Tensor

    def __init__(self, widths: Sequence[int], depths: Sequence[int]) -> None:
        super().__init__()
        self.feature_projection = nn.Conv2d(TRUNK_CHANNELS, widths[0], 1)
        self.preview_projection = nn.Conv2d(IMAGE_CHANNELS, widths[0], PIXELS_PER_FEATURE, PIXELS_PER_FEATURE)
        self.stages = nn.Sequential(create_stage([], widths[0], depths[0]))
        for channels, width, depth in zip(widths[:-1], widths[1:], depths[1:], strict=True):
            self.stages.append(create_stage(create_upsampling(channels, width), width, depth))
        self.output = nn.Conv2d(widths[-1], IMAGE_CHANNELS, 3, padding=1)
        # The VAE's normalization layers give each image its own contrast and brightness.
        self.color_modulation = nn.Linear(2 * TRUNK_NORM_GROUPS, 2 * IMAGE_CHANNELS)
        self.register_buffer("statistics_mean", torch.zeros(2 * TRUNK_NORM_GROUPS))
        self.register_buffer("statistics_std", torch.ones(2 * TRUNK_NORM_GROUPS))
        for parameter in (*self.output.parameters(), *self.color_modulation.parameters()):
            nn.init.zeros_(parameter)

    def calibrate(self, features: Tensor) -> None:
        """Standardize the input `statistics` over the trunk's `features` of several images."""
        statistics = torch.cat([normalize_trunk_features(sample.float())[1] for sample in features.split(1)])
        std, self.statistics_mean = torch.std_mean(statistics, 0, correction=0)
        self.statistics_std = std.clamp(min=MIN_STATISTICS_STD)

    def forward(self, features: Tensor, statistics: Tensor, preview: Tensor) -> Tensor:
        """Return pixels, given the outputs of `normalize_trunk_features` and of the preview decoder."""
        hidden = self.stages(self.feature_projection(features) + self.preview_projection(preview))
        pixels = preview + CORRECTION_SCALE * self.output(hidden)
        modulation = self.color_modulation((statistics - self.statistics_mean) / self.statistics_std)
        gain, offset = (CORRECTION_SCALE * modulation[..., None, None]).chunk(2, 1)
        return (1 + gain) * pixels + offset


class DistilledStages(nn.Module):
    """The trainable part of the distilled VAE. Widths and depths are listed in execution order."""

    kind = "vae"

    def __init__(
        self,
        encoder_widths: Sequence[int] = (48, 96, 192),
        encoder_depths: Sequence[int] = (1, 2, 2),
        decoder_widths: Sequence[int] = (128, 64, 16),
        decoder_depths: Sequence[int] = (1, 2, 0),
    ) -> None:
        super().__init__()
        self.config = {
            "encoder_widths": list(encoder_widths),
            "encoder_depths": list(encoder_depths),
            "decoder_widths": list(decoder_widths),
            "decoder_depths": list(decoder_depths),
        }
        self.encoder_front = EncoderFront(encoder_widths, encoder_depths)
        self.decoder_head = DecoderHead(decoder_widths, decoder_depths)


def run_encoder_trunk(vae: Any, features: Tensor) -> Tensor:
    """Return the scaled posterior mean, given the input of the encoder's last down block."""
    encoder = vae.encoder
    hidden = encoder.mid_block(encoder.down_blocks[-1](features))
    posterior_parameters = vae.quant_conv(encoder.conv_out(encoder.conv_act(encoder.conv_norm_out(hidden))))
    return posterior_parameters[:, :LATENT_CHANNELS] * vae.config.scaling_factor


def run_decoder_trunk(vae: Any, latent: Tensor) -> Tensor:
    """Return the decoder's features at 1/4 of the image's resolution, given a scaled latent."""
    decoder = vae.decoder
    features = decoder.mid_block(decoder.conv_in(vae.post_quant_conv(latent / vae.config.scaling_factor)))
    features = decoder.up_blocks[0](features)
    for resnet in decoder.up_blocks[1].resnets:
        features = resnet(features, None)
    return features
