"""Run profiles: the model, resolution and amount of work of a notebook run."""

import os
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from stylelab.errors import SettingError
from stylelab.models.devices import choose_device
from stylelab.models.loading.loader import select_auto_model
from stylelab.utils import paths

# `stylelab figures` passes its output directory and its minimum size to the notebooks in these.
FIGURES_VARIABLE, MIN_SIZE_VARIABLE = "STYLELAB_FIGURES", "STYLELAB_FIGURES_MIN_SIZE"
REPORT_DIRECTORY_NAME = "reproduction"


@dataclass(frozen=True)
class Profile:
    """The scale of a notebook run.

    Attributes:
        name: The value of STYLELAB_PROFILE that selects it.
        model: The default model's name or path.
        metrics: Comma-separated metric and suite names.
        size: The resolution of the square input images, in pixels.
        min_size: A lower bound on the size of results, which are otherwise at most the model's default size.
        quickstart_size: The resolution of the quickstart's first result.
        max_pairs: The maximum number of (content, style) pairs.
        max_figure_pairs: The maximum number of pairs in a grid of variants, or None.
        max_grid_shape: The maximum numbers of content and style images in a comparison.
        comparison_metrics: Replaces `metrics` in the comparison of notebook 07.
        steps: The number of sampling steps, or None for the model's default.
        vae: The setting `vae`, or None for the model's default.
        training_options: Keyword arguments of `train` for the trial run in notebook 10.
        is_smoke_test: Whether large metric networks keep random weights and intermediate results are discarded.
    """

    name: str
    model: str
    metrics: str
    size: int
    min_size: int = 0
    quickstart_size: int = 512
    max_pairs: int = 6
    max_figure_pairs: int | None = None
    max_grid_shape: tuple[int, int] = (4, 4)
    comparison_metrics: str = "all"
    steps: int | None = None
    vae: str | None = None
    training_options: dict[str, Any] = field(default_factory=dict)
    is_smoke_test: bool = False

    @property
    def figure_directory(self) -> Path:
        """The directory for this profile's figures, under STYLELAB_FIGURES or the output directory."""
        return Path(os.environ.get(FIGURES_VARIABLE, paths.get_output_directory())) / self.name

    @property
    def report_directory(self) -> Path:
        """The default output directory of `stylelab reproduce`."""
        return self.figure_directory / REPORT_DIRECTORY_NAME


_SMOKE_TEST_FIELDS: dict[str, Any] = {
    "size": 64,
    "quickstart_size": 64,
    "max_pairs": 2,
    "max_figure_pairs": 1,
    "max_grid_shape": (2, 2),
    "steps": 5,
    "training_options": {"views": 3, "side": 64, "steps": 2, "batch": 2, "learning_rate": 5e-4},
    "is_smoke_test": True,
}
# If VGG-19 cannot be downloaded, claims fall back to the same losses on VGG-16, whose labels name the network.
_METRICS = "paper,vgg16-losses"
_GPU_TRAINING = {"views": 240, "steps": 1000, "batch": 32, "learning_rate": 2e-3}
_CPU_TRAINING = {"views": 12, "side": 128, "steps": 100, "batch": 8, "learning_rate": 1e-3}
_PAPER = Profile("paper", "blip-diffusion", _METRICS, 512, max_grid_shape=(40, 20), training_options=_GPU_TRAINING)
_COMPACT = Profile("compact", "compact", _METRICS, 256, training_options=_CPU_TRAINING)
PROFILES = {
    profile.name: profile
    for profile in (
        _PAPER,
        _COMPACT,
        replace(_COMPACT, name="ci", metrics="compact", comparison_metrics="compact", **_SMOKE_TEST_FIELDS),
        replace(_PAPER, name="paper-ci", comparison_metrics="paper,fid", **_SMOKE_TEST_FIELDS),
    )
}


def get_profile(name: str | None = None) -> Profile:
    """Return the profile `name`, else STYLELAB_PROFILE, else the one for this device. STYLELAB_MODEL sets its model.

    Raises:
        SettingError: If no profile has that name.
    """
    name = (
        name
        or os.environ.get("STYLELAB_PROFILE")
        or ("compact" if select_auto_model(choose_device()) == "compact" else "paper")
    )
    if name not in PROFILES:
        raise SettingError(f"profile (or STYLELAB_PROFILE) must be one of {', '.join(PROFILES)}, not {name!r}")
    profile = PROFILES[name]
    model = os.environ.get("STYLELAB_MODEL") or profile.model
    min_size = 0 if profile.is_smoke_test else int(os.environ.get(MIN_SIZE_VARIABLE, 0))
    return replace(profile, model=model, size=max(profile.size, min_size), min_size=min_size)
