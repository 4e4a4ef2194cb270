"""Reproduce, understand and use diffusion style transfer."""

import os
from pkgutil import resolve_name
from typing import TYPE_CHECKING, Any

__version__ = "0.2.0"

# On Linux, allocate large tensors in transparent huge pages; otherwise page faults take a quarter of the VAE's time.
os.environ.setdefault("THP_MEM_ALLOC_ENABLE", "1")

if TYPE_CHECKING:
    from stylelab import samples
    from stylelab.analysis.fourier import plot_spectra
    from stylelab.engine import fourier
    from stylelab.engine.adain import adain
    from stylelab.engine.hooks import hooks
    from stylelab.engine.inversion import invert_latent
    from stylelab.engine.mixstyle import MixStyle
    from stylelab.engine.samplers import sample_latent
    from stylelab.engine.sites import Site, sites
    from stylelab.errors import StylelabError
    from stylelab.experiments.batch import stylize_folders
    from stylelab.experiments.comparison import compare
    from stylelab.methods.job import Job
    from stylelab.methods.registry import traits
    from stylelab.models.loading.loader import load_model
    from stylelab.pipeline.api import stylize
    from stylelab.pipeline.result import Result, read_record
    from stylelab.pipeline.settings import Settings
    from stylelab.utils.parameters import Range
    from stylelab.utils.paths import keep_files_in

__all__ = [
    "Job",
    "MixStyle",
    "Range",
    "Result",
    "Settings",
    "Site",
    "StylelabError",
    "adain",
    "compare",
    "fourier",
    "hooks",
    "invert_latent",
    "keep_files_in",
    "load_model",
    "plot_spectra",
    "read_record",
    "sample_latent",
    "samples",
    "sites",
    "stylize",
    "stylize_folders",
    "traits",
]
_EXPORT_PATHS = {
    "Job": "methods.job:Job",
    "MixStyle": "engine.mixstyle:MixStyle",
    "Range": "utils.parameters:Range",
    "Result": "pipeline.result:Result",
    "Settings": "pipeline.settings:Settings",
    "Site": "engine.sites:Site",
    "StylelabError": "errors:StylelabError",
    "adain": "engine.adain:adain",
    "compare": "experiments.comparison:compare",
    "fourier": "engine.fourier:",
    "hooks": "engine.hooks:hooks",
    "invert_latent": "engine.inversion:invert_latent",
    "keep_files_in": "utils.paths:keep_files_in",
    "load_model": "models.loading.loader:load_model",
    "plot_spectra": "analysis.fourier:plot_spectra",
    "read_record": "pipeline.result:read_record",
    "sample_latent": "engine.samplers:sample_latent",
    "samples": "samples:",
    "sites": "engine.sites:sites",
    "stylize": "pipeline.api:stylize",
    "stylize_folders": "experiments.batch:stylize_folders",
    "traits": "methods.registry:traits",
}


def __getattr__(name: str) -> Any:
    """Import an export on first use, so that `--help` and input validation do not wait for torch to load."""
    if name in _EXPORT_PATHS:
        return resolve_name(f"stylelab.{_EXPORT_PATHS[name]}")
    raise AttributeError(f"module 'stylelab' has no attribute {name!r}")


def __dir__() -> list[str]:
    return [*__all__, "__version__"]
