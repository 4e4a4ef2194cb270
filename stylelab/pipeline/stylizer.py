"""The stages from a resized content image to a stylized one: the method, the guided preset and postprocessing."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

from PIL import Image
from torch import Tensor

from stylelab.engine import color_transfer, tiles
from stylelab.engine.progress import Callback, combine_callbacks
from stylelab.engine.statistics import compute_weighted_mean
from stylelab.engine.tensors import hash_tensor, to_image, to_tensor
from stylelab.engine.tiles import VAE_SCALE_FACTOR
from stylelab.errors import SettingError
from stylelab.models.base import Model
from stylelab.pipeline import postprocessing
from stylelab.pipeline.faces import restore_faces
from stylelab.pipeline.method_runner import Latent, Pixels, run_method
from stylelab.pipeline.posterization import find_flat_colors, posterize
from stylelab.pipeline.preprocessing import MIN_IMAGE_SIZE, resize_style_image
from stylelab.pipeline.presets import GUIDED_SETTINGS
from stylelab.pipeline.refinement import (
    HIGH_RESOLUTION_REFINEMENT,
    RefinementConfig,
    refine_texture,
    transfer_palette,
)
from stylelab.pipeline.settings import Settings
from stylelab.utils import image_io

# Below this strength, the result is interpolated toward the content's pixels, which no latent reproduces exactly.
FADE_STRENGTH = 0.3
PALETTE_SIZE = (256, 256)
RESTORED_DETAIL_FRACTION = 0.7  # of the detail that a large content image loses when it is downscaled


@dataclass(frozen=True)
class Stylizer:
    """Stylizes content images with one weighted set of styles. `Job` describes the two callbacks."""

    model: Model
    styles: Sequence[Image.Image]
    weights: Sequence[float]
    settings: Settings
    callback: Callback | None = None
    progress_callback: Callback | None = None

    def __post_init__(self) -> None:
        if (self.settings.palette or self.settings.texture) and not self.model.has_sd_latents:
            raise SettingError(
                f"the preset guided (strength, palette and texture) does not apply to {self.model.name}: it works "
                "only in the latent space of Stable Diffusion 1.x and 2.x; use the preset paper or fast"
            )

    def stylize(self, content: Image.Image) -> Image.Image:
        """Return the stylized RGB image, with the size of `content`."""
        if self.settings.strength == 0:
            return content
        if min(content.size) < MIN_IMAGE_SIZE:
            upscaled = image_io.resize_image(content, image_io.scale_size(content.size, MIN_IMAGE_SIZE))
            return image_io.resize_image(self.stylize(upscaled), content.size)
        latent_area = content.width * content.height / VAE_SCALE_FACTOR**2
        if self.settings.texture and latent_area > tiles.MAX_UNTILED_AREA:
            pixels = self._stylize_coarse_to_fine(content, latent_area**0.5 / tiles.MAX_TILE_SIZE)
        else:
            pixels = self._stylize_single_scale(content)
        return self._blend_with_content(pixels, content)

    def preview_colors(self, content: Image.Image) -> Image.Image:
        """Return `content` in the styles' colors, without running a network."""
        return self._blend_with_content(self._match_palette(to_tensor(content), content), content)

    @property
    def _strength_factor(self) -> float:
        """The strength relative to its default."""
        default_strength = GUIDED_SETTINGS["strength"]
        return max(self.settings.strength or default_strength, FADE_STRENGTH) / default_strength

    def _stylize_single_scale(self, content: Image.Image) -> Tensor:
        styles = self._resize_styles(content)
        output = run_method(
            self.model, self.settings, content, styles, self.weights, self.callback, self.progress_callback
        )
        if self.settings.palette or self.settings.texture:
            output = Latent(self._apply_guided_preset(output, content, styles))
        pixels = self.model.decode(output.tensor) if isinstance(output, Latent) else output.tensor
        return self._postprocess(pixels, content, styles, postprocessing.match_grain)

    def _stylize_coarse_to_fine(self, content: Image.Image, downscale_factor: float) -> Tensor:
        """A tile lacks global context, so colors and broad strokes are computed at the area of one tile."""
        latent = self.model.encode(self._stylize_downscaled(content, downscale_factor))
        styles = self._resize_styles(content)
        latent = self._refine_texture(latent, latent, styles, HIGH_RESOLUTION_REFINEMENT)
        return self._postprocess(self.model.decode(latent), content, styles, postprocessing.match_luma_grain)

    def _stylize_downscaled(self, content: Image.Image, factor: float) -> Image.Image:
        """Stylize `content` at 1 / `factor` of its size, then upscale it and restore the content's fine detail."""
        width, height = (int(length / factor) // VAE_SCALE_FACTOR * VAE_SCALE_FACTOR for length in content.size)
        downscaled = image_io.resize_image(content, (max(width, MIN_IMAGE_SIZE), max(height, MIN_IMAGE_SIZE)))
        stylized = image_io.resize_image(to_image(self._stylize_single_scale(downscaled)), content.size)
        detail = color_transfer.compute_luma(
            to_tensor(content) - to_tensor(image_io.resize_image(downscaled, content.size))
        )
        return to_image(to_tensor(stylized) + RESTORED_DETAIL_FRACTION * detail)

    def _apply_guided_preset(self, output: Latent | Pixels, content: Image.Image, styles: list[Image.Image]) -> Tensor:
        latent = output.tensor if isinstance(output, Latent) else self.model.encode(to_image(output.tensor))
        content_latent = self.model.encode(content)
        if self.settings.palette:
            latent = transfer_palette(latent, content_latent, list(map(self.model.encode, styles)), self.weights)
        if self.settings.texture:
            latent = self._refine_texture(latent, content_latent, styles, RefinementConfig())
        return latent

    def _refine_texture(
        self, start: Tensor, content_latent: Tensor, styles: Sequence[Image.Image], config: RefinementConfig
    ) -> Tensor:
        model, seed, config = self.model, self.settings.seed, config.scale_strength(self._strength_factor)
        style_latents = list(map(model.encode, styles))

        def refine() -> Tensor:
            encoder, report = model.texture_encoder, combine_callbacks(self.progress_callback, self.callback)
            return refine_texture(encoder, start, content_latent, style_latents, self.weights, config, seed, report)

        if self.callback:
            return refine()  # a user's callback receives every step, and may edit it
        key = "refine", config, seed, *self.weights, *map(hash_tensor, [start, content_latent, *style_latents])
        return model.memory.get_or_compute([model.texture_probe], key, refine, is_large=True)

    def _postprocess(
        self,
        pixels: Tensor,
        content: Image.Image,
        styles: Sequence[Image.Image],
        match_grain: Callable[[Tensor, Tensor], Tensor],
    ) -> Tensor:
        pixels = pixels[..., : content.height, : content.width].cpu()
        if self.settings.texture:
            pixels = postprocessing.suppress_flat_region_artifacts(pixels.clamp_(-1, 1), to_tensor(content))
            pixels = postprocessing.restore_content_details(pixels, to_tensor(content))
        if self.settings.texture and self.settings.palette:
            matched = [match_grain(pixels, to_tensor(style)) for style in styles]
            pixels = compute_weighted_mean(matched, self.weights)
        if self.settings.texture:
            pixels = restore_faces(pixels, content)
        return self._match_palette(pixels, content) if self.settings.palette else pixels

    def _match_palette(self, pixels: Tensor, content: Image.Image) -> Tensor:
        def match_style(style: Image.Image) -> Tensor:
            # Taken from the unresized style, so that `stroke_scale` does not change the colors.
            palette = to_tensor(style.resize(PALETTE_SIZE, Image.Resampling.NEAREST))
            matched = color_transfer.match_color_statistics(pixels.clamp_(-1, 1), palette)
            flat_colors = find_flat_colors(palette)
            if flat_colors is None:
                return postprocessing.limit_contrast_loss(matched, to_tensor(content))
            return posterize(matched, to_tensor(content), flat_colors, self._strength_factor)

        return compute_weighted_mean(list(map(match_style, self.styles)), self.weights)

    def _blend_with_content(self, pixels: Tensor, content: Image.Image) -> Image.Image:
        strength = self.settings.strength
        if self.settings.keep_colours:
            pixels = postprocessing.restore_content_colors(pixels, to_tensor(content))
        if strength is not None and strength < FADE_STRENGTH:
            pixels = to_tensor(content).lerp(pixels, strength / FADE_STRENGTH)
        return to_image(pixels)

    def _resize_styles(self, content: Image.Image) -> list[Image.Image]:
        size_range, stroke_scale = self.model.style_size_range, self.settings.stroke_scale
        return [resize_style_image(style, min(content.size), size_range, stroke_scale) for style in self.styles]
