"""Dual-cLDM's denoiser: a content refiner, a style MLP and an adaLN-Zero U-Net.

Checkpoints and saved training runs depend on the class names, the attribute names and the parameter order.
"""

import math
from dataclasses import asdict, replace
from typing import Any

import torch
import torch.nn.functional as F
from diffusers.models.embeddings import get_timestep_embedding
from torch import Tensor, nn

from stylelab.engine import attention
from stylelab.engine.adain import adain
from stylelab.engine.statistics import compute_std_mean, instance_norm
from stylelab.engine.tiles import LATENT_CHANNELS
from stylelab.models.networks.backbones import BACKBONES
from stylelab.models.networks.dual_config import VARIANTS, DualConfig

DOWN_LAYERS_PER_LEVEL = 2
STAGE_VARIANCE = 200  # the total variance of each backbone stage after standardization
STD_EPSILON = 1e-3
STYLE_DROPOUT = 0.2
COMPONENT_NOISE_STD = 0.1


class Modulation(nn.Linear):
    """A zero-initialized projection of an embedding to `count` per-channel terms, such as a scale and a shift."""

    def __init__(self, embedding_width: int, channels: int, count: int) -> None:
        super().__init__(embedding_width, count * channels)
        self.count = count
        nn.init.zeros_(self.weight)
        nn.init.zeros_(self.bias)

    def compute_terms(self, embedding: Tensor) -> tuple[Tensor, ...]:
        """Map a batch x embedding_width embedding to `count` tensors of batch x channels x 1 x 1."""
        return self(F.silu(embedding))[..., None, None].chunk(self.count, 1)


class AdaLNZero(nn.Module):
    """x + gate * branch(norm(x) * (1 + scale) + shift), initialized to the identity."""

    def __init__(self, branch: nn.Module, channels: int, embedding_width: int) -> None:
        super().__init__()
        self.branch = branch
        self.modulation = Modulation(embedding_width, channels, 3)

    def forward(self, x: Tensor, embedding: Tensor) -> Tensor:
        scale, shift, gate = self.modulation.compute_terms(embedding)
        return torch.addcmul(x, gate, self.branch(torch.addcmul(shift, _apply_layer_norm(x), 1 + scale)))


def _apply_layer_norm(x: Tensor) -> Tensor:
    """Normalize batch x channels x height x width over its channels."""
    return F.layer_norm(x.permute(0, 2, 3, 1), x.shape[1:2]).to(x.dtype).permute(0, 3, 1, 2)


class SelfAttention(nn.Module):
    """Multi-head self-attention over the pixels of a batch x channels x height x width feature map."""

    def __init__(self, channels: int, head_width: int) -> None:
        super().__init__()
        self.heads = channels // head_width
        self.qkv = nn.Linear(channels, 3 * channels)
        self.out = nn.Linear(channels, channels)

    def forward(self, x: Tensor) -> Tensor:
        # Unfused and in float32: the logits grow large, and fused half-precision attention then gives NaN gradients.
        with torch.autocast("cuda", enabled=False):
            query, key, value = self.qkv(x.flatten(2).mT.to(self.qkv.weight.dtype)).float().chunk(3, 2)
            output = attention.apply_attention_weights(
                attention.compute_attention_weights(query, key, self.heads), value
            )
        return self.out(output.to(x.dtype)).mT.unflatten(2, x.shape[2:])


class Layer(nn.Module):
    """A convolutional block and, from `first_attention_level` on, an attention block. `level` indexes `widths`."""

    def __init__(self, in_channels: int, level: int, config: DualConfig) -> None:
        super().__init__()
        width = config.widths[level]
        self.join = nn.Conv2d(in_channels, width, 1) if in_channels != width else nn.Identity()
        branches: list[nn.Module] = [
            nn.Sequential(nn.SiLU(), _create_conv(width, width), nn.SiLU(), _create_conv(width, width))
        ]
        if level >= config.first_attention_level:
            branches.append(SelfAttention(width, config.head_width))
        self.blocks = nn.ModuleList(AdaLNZero(branch, width, config.embedding_width) for branch in branches)

    def forward(self, x: Tensor, embedding: Tensor) -> Tensor:
        x = self.join(x)
        for block in self.blocks:
            x = block(x, embedding)
        return x


def _create_conv(in_channels: int, out_channels: int, stride: int = 1) -> nn.Conv2d:
    return nn.Conv2d(in_channels, out_channels, 3, stride, padding=1)


class UNet(nn.Module):
    """A U-Net conditioned on one embedding. `entries` holds each level's input or downsampling convolution."""

    def __init__(self, in_channels: int, out_channels: int, config: DualConfig) -> None:
        super().__init__()
        widths, levels = config.widths, range(len(config.widths))
        self.entries = nn.ModuleList(
            _create_conv((in_channels, *widths)[level], widths[level], stride=2 if level else 1) for level in levels
        )
        self.down = nn.ModuleList(
            Layer(widths[level], level, config) for level in levels for _ in range(DOWN_LAYERS_PER_LEVEL)
        )
        self.middle = nn.ModuleList(Layer(widths[-1], levels[-1], config) for _ in range(2))
        self.up = nn.ModuleList()
        width = widths[-1]
        for level in reversed(levels):
            for _ in range(DOWN_LAYERS_PER_LEVEL + 1):  # one for each skip connection
                self.up.append(Layer(width + widths[level], level, config))
                width = widths[level]
        # Much of the target is the input times a timestep-dependent gain, which normalized branches learn slowly.
        self.gain = Modulation(config.embedding_width, width + in_channels, 2)
        self.conv_out = _create_conv(width + in_channels, out_channels)

    def forward(self, sample: Tensor, embedding: Tensor) -> Tensor:
        """Map batch x in_channels x height x width to batch x out_channels x height x width."""
        x, skips = sample, []
        for index, layer in enumerate(self.down):
            if index % DOWN_LAYERS_PER_LEVEL == 0:
                skips.append(x := self.entries[index // DOWN_LAYERS_PER_LEVEL](x))
            skips.append(x := layer(x, embedding))
        for layer in self.middle:
            x = layer(x, embedding)
        for layer in self.up:
            skip = skips.pop()
            x = x if x.shape[2:] == skip.shape[2:] else F.interpolate(x, skip.shape[2:]).to(skip.dtype)
            x = layer(torch.cat([x, skip], 1), embedding)
        scale, shift = self.gain.compute_terms(embedding)
        return self.conv_out(torch.cat([x, sample], 1) * (1 + scale) + shift)


class ContentRefiner(nn.Module):
    """Projects the content condition to `out_channels`. A bottleneck limits how much of the content's style passes."""

    def __init__(self, in_channels: int, out_channels: int, embedding_width: int) -> None:
        super().__init__()
        self.modulation = Modulation(embedding_width, in_channels, 2)
        self.narrow = nn.Conv2d(in_channels, out_channels, 1)
        self.refine = nn.Sequential(nn.SiLU(), nn.Conv2d(out_channels, out_channels, 1))
        nn.init.orthogonal_(self.narrow.weight)

    def forward(self, content: Tensor, time_embedding: Tensor) -> Tensor:
        scale, shift = self.modulation.compute_terms(time_embedding)
        projected = self.narrow(content * (1 + scale) + shift)
        return projected + self.refine(projected)


class StyleMLP(nn.Module):
    """Standardizes a style vector, so that the backbone's stages have equal variance, and embeds it.

    The vector has more dimensions than most datasets have images, so the network could memorize each image from it.
    It is therefore reduced to principal components or, if `config.style_components` is empty, regularized by dropout.

    Attributes:
        centre: The mean that standardization subtracts.
        gain: The factor that standardization then applies.
        components: The flattened and concatenated PCA matrices of all stages.
        null: The learned null style embedding.
    """

    centre: Tensor
    gain: Tensor
    components: Tensor

    def __init__(self, config: DualConfig) -> None:
        super().__init__()
        self.dual_config = config
        self.stage_sizes = [2 * channels for channels in BACKBONES[config.backbone][1]]
        vector_size = sum(self.stage_sizes)
        self.register_buffer("centre", torch.zeros(vector_size))
        self.register_buffer("gain", torch.ones(vector_size))
        if config.style_components:
            self.register_buffer("components", torch.zeros(sum(map(math.prod, self._projection_shapes))))
        self.layers = nn.Sequential(
            nn.Linear(sum(config.style_components) or vector_size, config.style_width),
            nn.Linear(config.style_width, 2 * config.embedding_width),
            nn.SiLU(),
            nn.Linear(2 * config.embedding_width, config.embedding_width),
        )
        self.null = nn.Parameter(torch.zeros(config.embedding_width))

    @property
    def _projection_shapes(self) -> list[tuple[int, int]]:
        return list(zip(self.stage_sizes, self.dual_config.style_components, strict=True))

    def _get_projections(self) -> list[Tensor]:
        """Return each stage's PCA matrix, as a view of `components`."""
        chunks = self.components.split([math.prod(shape) for shape in self._projection_shapes])
        return [chunk.view(shape) for chunk, shape in zip(chunks, self._projection_shapes, strict=True)]

    def _standardize_stages(self, style_vectors: Tensor) -> tuple[Tensor, ...]:
        # The square root compresses the long tails of ReLU statistics. Only the cache's probe has negative values.
        roots = style_vectors.clamp(min=0).sqrt()
        return ((roots - self.centre) * self.gain).to(self.null.dtype).split(self.stage_sizes, 1)

    def calibrate(self, style_vectors: Tensor) -> None:
        """Fit the standardization and the PCA to the training set's style vectors, samples x vector size."""
        std, mean = torch.std_mean(style_vectors.float().sqrt(), 0, correction=0)
        regularized_stds = [stage + stage.mean() / 4 + STD_EPSILON for stage in std.split(self.stage_sizes)]
        self.centre.copy_(mean)
        self.gain.copy_(torch.cat([(STAGE_VARIANCE / len(stage)) ** 0.5 / stage for stage in regularized_stds]))
        if not self.dual_config.style_components:
            return
        for stage, projection in zip(
            self._standardize_stages(style_vectors.float()), self._get_projections(), strict=True
        ):
            rank = min(projection.shape[1], len(stage))
            _, singular_values, directions = torch.pca_lowrank(stage, rank, center=False, niter=4)
            # Partial whitening: low-variance components, which are the least reliable, keep a lower variance.
            component_stds = singular_values / len(stage) ** 0.5 + STD_EPSILON
            projection[:, :rank] = directions / (component_stds * component_stds.mean()).sqrt()

    def forward(self, style_vectors: Tensor) -> Tensor:
        """Map batch x vector size, from `FeatureStatistics`, to batch x embedding_width."""
        stages = self._standardize_stages(style_vectors)
        if not self.dual_config.style_components:
            return self.layers(F.dropout(torch.cat(stages, 1), STYLE_DROPOUT, self.training))
        code = torch.cat([stage @ matrix for stage, matrix in zip(stages, self._get_projections(), strict=True)], 1)
        return self.layers(code + COMPONENT_NOISE_STD * torch.randn_like(code) if self.training else code)


def compute_content_condition(content: Tensor, style: Tensor, uses_adain: Tensor) -> Tensor:
    """Return the instance-normalized content latents, with the style's moments in the samples that use AdaIN.

    Args:
        content: batch x 4 x height x width.
        style: The style latents, of any height and width.
        uses_adain: One boolean per sample.
    """
    return torch.where(uses_adain.view(-1, 1, 1, 1), adain(content, style), instance_norm(content))


class Trunk(nn.Module):
    """The base class of the denoisers. A subclass passes its style MLPs as `style_modules`."""

    config: dict[str, Any]

    def __init__(self, config: DualConfig, **style_modules: nn.Module) -> None:
        super().__init__()
        self.dual_config = config
        channels, width = LATENT_CHANNELS * config.patch**2, config.embedding_width
        self.time = nn.Sequential(nn.Linear(width, width), nn.SiLU(), nn.Linear(width, width))
        # Registered at this position, because saved optimizer state is indexed by parameter order.
        for name, module in style_modules.items():
            self.add_module(name, module)
        self.refiner = ContentRefiner(channels, config.refined_channels, width)
        self.unet = UNet(channels + config.refined_channels, channels, config)

    def get_style_mlps(self) -> list[StyleMLP]:
        """Return the style MLP of each variant."""
        return [module for module in self.modules() if isinstance(module, StyleMLP)]

    def add_content_noise(self, content: Tensor, generator: torch.Generator | None = None) -> Tensor:
        """Return the latent `content` plus the config's `content_noise`, which masks its fine texture."""
        if not self.dual_config.content_noise:
            return content
        noise = torch.randn(content.shape, generator=generator).to(content.device)
        return content + self.dual_config.content_noise * compute_std_mean(content)[0] * noise

    def denoise(self, z: Tensor, t: Tensor, content: Tensor, style: Tensor) -> Tensor:
        """Return the schedule's prediction target (v or noise), with the shape of `z`.

        Args:
            z: The noisy latents, batch x 4 x height x width.
            t: One timestep per sample.
            content: The content conditions, with the shape of `z`; zeros are the null condition.
            style: A style MLP's output or its `null`, batch x embedding_width.
        """
        patch_size, (height, width) = self.dual_config.patch, z.shape[2:]

        def patchify(latent: Tensor) -> Tensor:
            return F.pixel_unshuffle(F.pad(latent, (0, -width % patch_size, 0, -height % patch_size)), patch_size)

        time_embedding = self.time(get_timestep_embedding(t, self.dual_config.embedding_width).to(z.dtype))
        sample = torch.cat([patchify(z), self.refiner(patchify(content), time_embedding)], 1)
        output = self.unet(sample.contiguous(memory_format=torch.channels_last), time_embedding + style)
        return F.pixel_shuffle(output, patch_size)[..., :height, :width]


class DualNetwork(Trunk):
    """The denoiser of one variant. `config` takes the fields of `DualConfig`."""

    kind = "dual-cldm"

    style_mlp: StyleMLP

    def __init__(self, **config: Any) -> None:
        dual_config = DualConfig(**config)
        super().__init__(dual_config, style_mlp=StyleMLP(dual_config))
        self.config = asdict(dual_config)


class DualFamily(Trunk):
    """All five variants: one shared trunk, and a style MLP for each. `config` takes the fields of `DualConfig`."""

    kind = "dual-cldm-family"

    variants: Any

    def __init__(self, **config: Any) -> None:
        dual_config = DualConfig(**config)
        mlps = {variant: StyleMLP(replace(dual_config, **overrides)) for variant, overrides in VARIANTS.items()}
        super().__init__(dual_config, variants=nn.ModuleDict(mlps))
        self.config = config

    def get_variant(self, variant: str) -> DualNetwork:
        """Return the network of a key of `VARIANTS`. It shares its modules with this one."""
        mlp = self.variants[variant]
        with torch.device("meta"):  # all of its modules are replaced
            network = DualNetwork(**asdict(mlp.dual_config))
        network.time, network.refiner, network.unet, network.style_mlp = self.time, self.refiner, self.unet, mlp
        return network
