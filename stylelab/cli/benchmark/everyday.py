"""The runtime of common tasks with the shipped models: the command, the library, widgets, batches and training."""

import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import Any

import torch
from PIL import Image

from stylelab import samples
from stylelab.analysis import fourier
from stylelab.analysis.plotting.image_grid import render_drawing
from stylelab.analysis.scoring import Scorer
from stylelab.cli.benchmark.inputs import get_grid_paths, read_square_sample
from stylelab.engine.sites import Site
from stylelab.experiments.batch import stylize_folders
from stylelab.experiments.dataset import PairGrid
from stylelab.experiments.evaluation import score_grid
from stylelab.models.loading.loader import load_model
from stylelab.models.networks.backbones import BACKBONES
from stylelab.models.networks.compact_network import CompactNetwork
from stylelab.models.networks.dual_config import SIZES
from stylelab.models.networks.dual_network import DualFamily
from stylelab.models.networks.texture import TextureEncoder
from stylelab.notebook import Explorer, Lab, dual_study
from stylelab.pipeline.api import stylize
from stylelab.samples import evaluation_set
from stylelab.training.objectives.compact import CompactObjective
from stylelab.training.objectives.dual import TEXTURE_KEY, CompactDualObjective
from stylelab.training.trainer import TrainingConfig, create_accelerator, fit
from stylelab.utils import image_io
from stylelab.utils.environment import measure_runtime

# Pairs of a task's description and its formatted runtime.
Measurements = Iterator[tuple[str, str]]

IMAGE_PAIR = "coffee", "great-wave"
# (method, preset, size)
STYLIZE_CASES = (
    ("diffusest", "guided", 256),
    *(("diffusest", preset, 512) for preset in ("guided", "paper", "fast")),
    *(
        (method, "paper", 256)
        for method in ("diffusest", "styleid", "adain", "gatys", "style-aligned", "attention-distillation")
    ),
)


def measure_tasks() -> Measurements:
    """Run the `everyday` suite."""
    model = load_model("compact")
    with tempfile.TemporaryDirectory() as directory:
        yield from _measure_commands(Path(directory))
        yield from _measure_library(model)
        yield from _measure_explorer(model)
        yield from _measure_batch(model, Path(directory))
        yield from _measure_training(model.device, Path(directory))


def measure_large_images() -> Measurements:
    """Run the `large` suite: the default preset at up to 12 megapixels."""
    model, sample = load_model("compact"), image_io.read_image(samples.get_path("red-panda"))
    for width in (1000, 2000, 4000):
        content = sample.resize((width, width * 3 // 4), Image.Resampling.LANCZOS)
        seconds = measure_runtime(
            partial(stylize, content, samples.get_path("harvest"), model, size="original", progress=False)
        )
        megapixels = content.width * content.height / 1e6
        yield (
            f"Default preset, {content.width} x {content.height} px",
            f"{seconds:.0f} s, {seconds / megapixels:.0f} s per megapixel",
        )


def _measure_task(description: str, task: Callable[[], object]) -> tuple[str, str]:
    return description, f"{measure_runtime(task):.2f} s"


def _measure_commands(directory: Path) -> Measurements:
    python_arguments = {
        "`import stylelab`": ["-c", "import stylelab"],
        "`stylelab --help`": ["-m", "stylelab", "--help"],
        "`stylelab transfer`, compact, default preset, 512 x 512 px, start-up included": [
            *("-m", "stylelab", "transfer", "sample:astronaut", "sample:harvest"),
            *("--model", "compact", "-o", str(directory / "out.png")),
        ],
    }
    for description, arguments in python_arguments.items():
        yield _measure_task(
            description, partial(subprocess.run, [sys.executable, *arguments], check=True, capture_output=True)
        )


def _measure_library(model: Any) -> Measurements:
    stylize(read_square_sample("cat", 64), read_square_sample("harvest", 64), model, size=64, progress=False)  # warm-up
    for method, preset, size in STYLIZE_CASES:
        model.memory.clear()
        content, style = (read_square_sample(name, size) for name in IMAGE_PAIR)
        yield _measure_task(
            f"`stylize`, compact, {method}, {preset}, new pair at {size} px",
            partial(stylize, content, style, model, preset, method=method, size=size, progress=False),
        )
    content, style = (read_square_sample(name, 256) for name in IMAGE_PAIR)
    dual_model: Any = load_model("dual-cldm")
    yield _measure_task(
        "Dual-cLDM, new pair at 256 px, style scale 3",
        partial(stylize, content, style, dual_model, style_scale=3, progress=False),
    )
    yield _measure_task(
        "Dual-cLDM, 5 x 5 grid of scales at 256 px",
        partial(dual_study.create_scale_grid, Lab("compact", dual_model), "cat", "harvest"),
    )

    def plot_spectrum() -> None:
        captured = fourier.capture(model, content, style, Site("output", 9), 420, preset="paper", size=256, steps=50)
        render_drawing(fourier.plot_spectra({"layer 9": captured.feature}))

    yield _measure_task("Capturing and plotting a spectrum, 50 steps at 256 px", plot_spectrum)


def _measure_explorer(model: Any) -> Measurements:
    explorer, display_times = Explorer(model, 256), list[float]()
    explorer.viewer.observe(
        lambda change: display_times.append(time.perf_counter()) if change["new"] else None, "after"
    )
    interactions = {
        "strength": (explorer.controls["strength"], 0.85),
        "back to a cached setting": (explorer.controls["strength"], explorer.controls["strength"].value),
        "alpha": (explorer.controls["alpha"], 0.9),
        "steps": (explorer.controls["steps"], explorer.controls["steps"].value + 2),
        "another content image": (explorer.pickers["content"].menu, "rocket"),
    }
    for description, (control, value) in interactions.items():
        display_times.clear()
        start_time = time.perf_counter()
        control.value = value  # outside a notebook, this renders synchronously
        yield (
            f"Explorer at 256 px: {description}",
            f"first preview {display_times[0] - start_time:.2f} s, result {display_times[-1] - start_time:.2f} s",
        )


def _measure_batch(model: Any, directory: Path) -> Measurements:
    """Score a grid of the paper's size, 40 x 20. Then stylize a part of it."""
    grid = PairGrid.from_sources(*get_grid_paths(evaluation_set.PAIR_COUNT, evaluation_set.GRID_STYLE_COUNT))
    results = {(content, style): grid.contents[content] for content, style in grid.pairs}
    yield _measure_task(
        f"CLIP and the color distance on {len(results)} results",
        partial(score_grid, grid, results, Scorer("clip,colour")),
    )
    yield _measure_task(
        "`stylize_folders`, 3 x 3 images at 256 px, default preset",
        partial(
            stylize_folders, *get_grid_paths(3, 3), directory / "grid", model, size=256, metrics=None, progress=False
        ),
    )


def _measure_training(device: torch.device, directory: Path) -> Measurements:
    batch_size, steps = (48, 50) if device.type == "cuda" else (4, 6)
    latents = torch.randn(64, 2, 4, 32, 32, device=device)
    dataset = latents, torch.ones(64, dtype=torch.bool), None
    style_vectors = {
        name: torch.rand(64, 2 * sum(channels), device=device) for name, (_, channels) in BACKBONES.items()
    } | {TEXTURE_KEY: TextureEncoder().to(device)(latents[:, 0]).flatten_statistics()}
    with torch.enable_grad():
        objectives = {
            "compact": CompactObjective(CompactNetwork(), *dataset, TextureEncoder()),
            "Dual-cLDM": CompactDualObjective(
                DualFamily(**SIZES["compact"]), *dataset, style_vectors, TextureEncoder()
            ),
        }
        for name, objective in objectives.items():
            seconds = measure_runtime(
                partial(fit, create_accelerator(), objective, TrainingConfig(steps, batch_size), directory / name)
            )
            yield f"Training {name} at 256 px, batch size {batch_size}", f"{seconds / steps:.2f} s per step"
