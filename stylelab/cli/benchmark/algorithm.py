"""The runtime of stylelab against a reference implementation of Algorithm 1, on the full-size architecture."""

import tempfile
from collections.abc import Callable, Iterator
from functools import partial
from statistics import median
from typing import Any

import numpy as np
import torch
from PIL import Image
from torch import nn

from stylelab.cli.benchmark.full_size import create_random_blip_diffusion, create_random_components
from stylelab.cli.benchmark.inputs import get_grid_paths, read_square_sample
from stylelab.cli.benchmark.reference import ReferenceDiffuseST
from stylelab.engine.conditions import HIDDEN_STATES, get_condition_tensors
from stylelab.experiments.batch import stylize_folders
from stylelab.models.devices import get_default_dtype
from stylelab.pipeline.api import stylize
from stylelab.pipeline.settings import Settings
from stylelab.utils.environment import measure_runtime

SWEEP_ALPHAS = (0, 0.2, 0.4, 0.6, 0.8, 1)
GRID_CONTENT_COUNT, GRID_STYLE_COUNT = 5, 4


class AlgorithmBenchmark:
    """Runs stylelab and the reference implementation on the same weights and images."""

    def __init__(self, device: torch.device, steps: int, size: int) -> None:
        self.model = create_random_blip_diffusion(device, get_default_dtype(device))
        self.model.default_steps, self.model.default_size = steps, size
        self.settings = Settings(steps=steps, size=size)
        self.content, self.style = read_square_sample("cat", size), read_square_sample("harvest", size)
        # A GPU's first run includes warm-up, and its runs are short enough to repeat.
        self.repeat_count = 3 if device.type == "cuda" else 1

    def run_stylelab(self, preset: str = "paper", **overrides: Any) -> Image.Image:
        """Return stylelab's result for the image pair."""
        return stylize(self.content, self.style, self.model, preset, progress=False, **overrides).image

    def load_reference(self) -> None:
        """Create the reference implementation. Measure memory before this, since it holds a second U-Net."""
        components = create_random_components(self.model.device)
        unet, vae = (nn.Module.to(module, self.model.dtype).eval() for module in (components.unet, components.vae))
        self.reference = ReferenceDiffuseST(unet, vae, components.scheduler, self.settings.steps)

    def run_reference_inversion(self, alpha: float = 0.2) -> None:
        """Compute the conditions and invert both images, the style only as far as `alpha` needs."""
        null_condition, steps = get_condition_tensors(self.model.text_condition(""))[HIDDEN_STATES], self.settings.steps
        style_condition = get_condition_tensors(self.model.style_condition(self.style, ""))[HIDDEN_STATES]
        self.conditions = torch.cat([null_condition, null_condition, style_condition])
        self.inversions = (
            self.reference.invert(self.content, null_condition, steps),
            self.reference.invert(self.style, null_condition, round(alpha * steps)),
        )

    def run_reference_sampling(self) -> None:
        """Sample from the last inversions, and decode into `reference_image`."""
        self.reference_image = self.reference.decode(
            self.reference.sample(*self.inversions, self.conditions, self.settings)
        )

    def measure_runtimes(self, *tasks: Callable[[], object]) -> list[float]:
        """Return each task's median runtime in seconds. Each repetition clears the cache, then runs them in order."""
        repetitions = []
        for _ in range(self.repeat_count):
            self.model.memory.clear()
            repetitions.append([measure_runtime(task) for task in tasks])
        return [median(runtimes) for runtimes in zip(*repetitions, strict=True)]

    def measure_grid(self) -> str:
        """Stylize a grid from an empty cache, and describe the runtime per image and the peak CUDA memory."""
        contents, styles = get_grid_paths(GRID_CONTENT_COUNT, GRID_STYLE_COUNT)
        self.model.memory.clear()
        torch.cuda.empty_cache()
        torch.cuda.reset_peak_memory_stats()
        with tempfile.TemporaryDirectory() as directory:
            seconds = measure_runtime(
                partial(stylize_folders, contents, styles, directory, self.model, metrics=None, progress=False)
            )
        return (
            f"A {len(contents)} x {len(styles)} grid in {self.model.precision}, including file I/O: "
            f"{seconds / (len(contents) * len(styles)):.2f} s per image. Peak GPU memory: "
            f"{torch.cuda.max_memory_allocated() / 1e9:.2f} GB allocated, "
            f"{torch.cuda.max_memory_reserved() / 1e9:.2f} GB reserved.\n"
        )


def generate_table(device: torch.device, steps: int, size: int) -> Iterator[str]:
    """Yield the Markdown lines of the comparison."""
    benchmark = AlgorithmBenchmark(device, steps, size)
    measure_runtimes, run_stylelab = benchmark.measure_runtimes, benchmark.run_stylelab
    yield f"BLIP-Diffusion's architecture with random weights, {benchmark.model.precision}, {size} px, {steps} steps.\n"
    if device.type == "cuda":
        yield f"First image in a new process: {measure_runtime(run_stylelab):.2f} s."
        yield benchmark.measure_grid()
    benchmark.load_reference()
    reference_tasks = benchmark.run_reference_inversion, benchmark.run_reference_sampling
    if device.type == "cuda":
        yield f"Reference's first image, after stylelab's: {sum(map(measure_runtime, reference_tasks)):.2f} s.\n"
    yield "| Case | Reference Algorithm 1 | stylelab | Speed-up |\n|---|---|---|---|"

    inversion_time, sampling_time = measure_runtimes(*reference_tasks)
    # Another guidance scale reuses both inversions and no sampling step.
    uncached_time, cached_time = measure_runtimes(run_stylelab, partial(run_stylelab, guidance=7))
    pixel_error = np.abs(np.asarray(run_stylelab(), float) - np.asarray(benchmark.reference_image)).mean()
    yield _format_row("New pair", inversion_time + sampling_time, uncached_time)
    yield _format_row("Inversions reused by both implementations", sampling_time, cached_time)
    yield _format_row(
        "New pair, `fast` preset", inversion_time + sampling_time, *measure_runtimes(partial(run_stylelab, "fast"))
    )

    benchmark.repeat_count = 1
    # The reference's sampling costs the same at every alpha, so it is measured only once.
    (full_inversion_time,) = measure_runtimes(partial(benchmark.run_reference_inversion, max(SWEEP_ALPHAS)))
    yield _format_row(
        "Six values of alpha, one inversion per image",
        full_inversion_time + len(SWEEP_ALPHAS) * sampling_time,
        sum(measure_runtimes(*(partial(run_stylelab, alpha=alpha) for alpha in SWEEP_ALPHAS))),
    )
    yield f"\nMean absolute difference between the two results for the new pair: {pixel_error:.2f} of 255."


def _format_row(case: str, reference_time: float, stylelab_time: float) -> str:
    return f"| {case} | {reference_time:.2f} s | {stylelab_time:.2f} s | {reference_time / stylelab_time:.2f}x |"
