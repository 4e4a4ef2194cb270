"""Captures a U-Net feature map during sampling, and plots its spectrum. Maps are channels x height x width."""

from collections.abc import Mapping
from contextlib import nullcontext, suppress
from typing import Any, NamedTuple

import torch
from matplotlib.figure import Figure
from PIL import Image
from torch import Tensor

from stylelab.engine import tiles
from stylelab.engine.fourier import (
    compute_high_frequency_fraction,
    compute_log_spectrum,
    compute_radial_profile,
    to_feature_map,
)
from stylelab.engine.hooks import Replacement, hooks
from stylelab.engine.samplers import NoisePredictor
from stylelab.engine.schedule import Timestep
from stylelab.engine.sites import Site, expand_sites
from stylelab.errors import SettingError
from stylelab.methods.branch import Branch, BranchFeatures
from stylelab.methods.job import Job
from stylelab.models.unet import UNetModel
from stylelab.pipeline import presets
from stylelab.pipeline.api import stylize
from stylelab.pipeline.settings import Settings
from stylelab.utils.image_io import ImageSource

CONDITION_PARTS = ("cross_key", "cross_value")  # one vector per token of the condition, not per latent pixel
PREPROCESSING_SETTINGS = ("size", "stroke_scale", "style_region", "vae")
PCA_RANGE_IN_STDS = 5
COLOR_SCALE_QUANTILES = (0.02, 0.998)


class Capture(NamedTuple):
    """A feature map, channels x height x width in float32 on the CPU, and the timestep at which it was recorded."""

    feature: Tensor
    t: float


def capture(
    model: UNetModel,
    content: ImageSource,
    style: ImageSource,
    site: Site,
    t: int,
    preset: str | None = None,
    **settings: Any,
) -> Capture:
    """Run a method up to one sampling step, and return the target branch's feature map there, after injection.

    With a built-in method, the inversions and the earlier steps are cached, so capturing another site runs one step.

    Args:
        model: A loaded model with a U-Net.
        content: The content image, as for `stylize`. After resizing, it must fit in one tile.
        style: One style image.
        site: The hook point, such as `Site("output", 9)`. If it selects several transformer blocks, their channels
            are concatenated.
        t: A training timestep, from 0 to 999. The nearest sampling step is used.
        preset: As for `stylize`.
        **settings: As for `stylize`, including `method`.

    Returns:
        `feature`, channels x height x width at the resolution of the site's layer, and `t`, the step's timestep.
        Under classifier-free guidance it is the conditional pass's. A key or value that is injected from the style
        has the style's aspect ratio.

    Raises:
        SettingError: If the model has no U-Net, the site does not exist or has no spatial map, the content is too
            large, there are several styles, or the method has no sampling step.
        NotFiniteError: If the feature contains NaN or Inf.
    """
    if not isinstance(model, UNetModel):
        raise SettingError(f"model must be a loaded model with a U-Net, not {model!r}")
    expand_sites(model.unet, [site])  # raises for an invalid site
    _check_spatial(site)
    if isinstance(style, list | tuple):
        raise SettingError(f"style must be a single image, not a sequence of {len(style)}: each has its own features")
    resolved_settings = presets.resolve_settings(model, preset, settings)
    method = resolved_settings.definition
    if not method.traits.samples:
        raise SettingError(f"the method {method.name} has no sampling step to capture")
    captures: list[Capture] = []

    def run_until_captured(job: Job) -> Image.Image:
        capturing_job = _CapturingJob(job, resolved_settings, site, t, captures)
        # `stylize` does not cache a custom method, which this wrapper is. A built-in one cannot edit the model.
        with model.memory.frozen() if resolved_settings.is_built_in else nullcontext():
            method.function(capturing_job, **resolved_settings.method_arguments)
        return job.content  # an image, so that no latent is decoded

    preprocessing = {name: resolved_settings[name] for name in PREPROCESSING_SETTINGS}
    stylize(content, style, model, "paper", method=run_until_captured, progress=False, **preprocessing)
    if not captures:
        raise SettingError(f"the method {method.name} did not run the U-Net in a step of job.sample")
    return captures[0]


class _StopSampling(Exception):
    """Ends the sampling loop after the captured step."""


class _CapturingJob(Job):
    """A job whose `sample` stops at the step nearest to `t`, and appends the feature at `site` to `captures`."""

    def __init__(self, job: Job, settings: Settings, site: Site, t: int, captures: list[Capture]) -> None:
        super().__init__(job.model, job.content, job.style, **settings.job_arguments)
        if len(tiles.compute_tiles(self.full_tile.height, self.full_tile.width, self.model.tiling)) > 1:
            raise SettingError(
                f"content of {job.content.width} x {job.content.height} px is processed in tiles; "
                "to capture a feature, reduce size to an area of at most 768 x 768 px (on SDXL, 1024 x 1536 px)"
            )
        self._site, self._t, self._captures = site, t, captures
        self._branches: list[Branch] = []
        self._last_replacements: Mapping[Site, Replacement] = {}

    def invert(self, picture: Image.Image, *args: Any, **kwargs: Any) -> Branch:
        self._branches.append(super().invert(picture, *args, **kwargs))
        return self._branches[-1]

    def noise(
        self, z: Tensor, level: Timestep, replace: Mapping[Site, Replacement] | None = None, *args: Any, **kwargs: Any
    ) -> Tensor:
        self._last_replacements = replace or {}
        return super().noise(z, level, replace, *args, **kwargs)

    def sample(
        self, predict: NoisePredictor, start: Tensor, start_timestep: Timestep | None = None, *args: Any, **kwargs: Any
    ) -> Tensor:
        sampled_timesteps = self.levels[: self._sampler.get_start_index(start_timestep) + 1]
        nearest_timestep = min(reversed(sampled_timesteps), key=lambda candidate: abs(candidate.t - self._t))

        def predict_until_captured(z: Tensor, timestep: Timestep) -> Tensor:
            if timestep.index != nearest_timestep.index:
                return predict(z, timestep)
            self._capture_step(predict, z, timestep)
            raise _StopSampling

        with suppress(_StopSampling):
            super().sample(predict_until_captured, start, start_timestep, *args, **kwargs)
        return start  # the method's result is discarded

    def _capture_step(self, predict: NoisePredictor, z: Tensor, timestep: Timestep) -> None:
        # A cache hit would skip the forward pass that the hook records.
        with self.model.memory.disabled(), hooks(self.model.unet, record=[self._site]) as recorded:
            predict(z, timestep)
        feature_maps = []
        for site, feature in recorded.items():
            height, width = self._get_source_latent(site, z, timestep).shape[2:]
            feature_maps.append(to_feature_map(self.model.check_finite(feature, "the feature"), height, width))
        if len({feature_map.shape[1:] for feature_map in feature_maps}) > 1:
            raise SettingError(f"the blocks of {self._site.location} have maps of different sizes; set site.block")
        if feature_maps:
            self._captures.append(Capture(torch.cat(feature_maps), timestep.t))

    def _get_source_latent(self, site: Site, z: Tensor, timestep: Timestep) -> Tensor:
        """Return the latent that the feature was computed from: a branch's if it was injected, otherwise `z`."""
        replacements = self._last_replacements
        branches = [replacements.branch] if isinstance(replacements, BranchFeatures) else self._branches
        sources = [branch for branch in branches if site in branch.sites]
        return sources[0].latent(timestep) if sources and isinstance(replacements.get(site), Tensor) else z


def compute_pca_colors(feature: Tensor) -> Tensor:
    """Return the three leading principal components of a feature map, as height x width x RGB from 0 to 1."""
    tokens = feature.flatten(1).T - feature.mean((1, 2))
    principal_axes = torch.linalg.svd(tokens, full_matrices=False).Vh[:3].T
    components = tokens @ (principal_axes * principal_axes.sum(0).sign())  # the SVD's signs are arbitrary
    colors = 0.5 + components / (PCA_RANGE_IN_STDS * components.std(0) + 1e-9)
    return colors.clamp(0, 1).unflatten(0, feature.shape[1:])


def plot_spectra(features: Mapping[Any, Tensor], height: int | None = None, width: int | None = None) -> Figure:
    """Plot each feature map's principal components, log amplitude spectrum and radial power profile.

    Args:
        features: The dictionary that `hooks` recorded, or maps of channels x height x width by label. Their spectra
            share one color scale.
        height: The height of the U-Net's input latent, which is needed for recorded tokens that form no square.
        width: The width of that latent.

    Raises:
        SettingError: If `features` is empty, or a recorded feature has no spatial map.
    """
    if not features:
        raise SettingError("features is empty; run the U-Net inside the `hooks` block first")
    features = dict(_convert_entry(key, feature, height, width) for key, feature in features.items())
    figure = Figure(figsize=(2.5 * len(features) + 4.5, 5.2), layout="constrained")
    grid = figure.add_gridspec(2, len(features) + 1, width_ratios=[*[1] * len(features), 1.7])
    profile_axes = figure.add_subplot(
        grid[:, -1], xlabel="frequency (cycles per token)", ylabel="mean power", yscale="log"
    )
    spectra = [compute_log_spectrum(feature) for feature in features.values()]
    vmin, vmax = (
        torch.cat([spectrum.flatten() for spectrum in spectra]).quantile(torch.tensor(COLOR_SCALE_QUANTILES)).tolist()
    )
    for column, ((label, feature), spectrum) in enumerate(zip(features.items(), spectra, strict=True)):
        pca_axes, spectrum_axes = (figure.add_subplot(grid[row, column], xticks=[], yticks=[]) for row in (0, 1))
        pca_axes.imshow(compute_pca_colors(feature).numpy())
        pca_axes.set_title(label, fontsize=10, parse_math=False)
        spectrum_axes.imshow(spectrum.numpy(), cmap="magma", vmin=vmin, vmax=vmax)
        spectrum_axes.set_xlabel(f"high frequencies: {compute_high_frequency_fraction(feature):.1%}")
        if column == 0:
            pca_axes.set_ylabel("principal components")
            spectrum_axes.set_ylabel("log amplitude")
        # Each line is thinner than the previous one, so that identical profiles stay visible.
        profile_axes.plot(*compute_radial_profile(feature), linewidth=1 + 1.5 * (len(features) - 1 - column))
    for text in profile_axes.legend(profile_axes.lines, list(features)).get_texts():
        text.set_parse_math(False)
    return figure


def _convert_entry(key: Any, feature: Tensor, height: int | None, width: int | None) -> tuple[str, Tensor]:
    """Return the label and the map of one entry of `plot_spectra`'s `features`."""
    if isinstance(key, Site):
        _check_spatial(key)
        return f"{key.part}\n{key.location}", to_feature_map(feature, height, width)
    batch = feature.unsqueeze(0) if feature.ndim == 3 else feature
    return str(key), to_feature_map(batch, height, width)


def _check_spatial(site: Site) -> None:
    if site.part in CONDITION_PARTS:
        raise SettingError(f"{site.part} has one vector per condition token, not a spatial map")
