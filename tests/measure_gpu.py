"""The steps of `make test-gpu` that are neither tests nor `stylelab benchmark`.

Usage: measure_gpu.py device | precision IMAGE_PATH | memory {transfer,sdxl,01_algorithm,07_comparison}
"""

import os
import sys
import tempfile
import traceback
from contextlib import chdir
from dataclasses import replace
from functools import cache
from pathlib import Path
from unittest.mock import patch

import nbformat
import numpy as np
import torch
from IPython.core.interactiveshell import InteractiveShell
from test_full_size_models import create_components
from tiny_pipelines import TOKENIZER_DIRECTORY
from traitlets.config import Config
from transformers import CLIPTokenizer

from stylelab import load_model, stylize
from stylelab.analysis.plotting import image_grid
from stylelab.cli.benchmark.full_size import create_random_blip_diffusion
from stylelab.cli.benchmark.inputs import read_square_sample
from stylelab.methods.registry import BUILT_IN_METHODS, DEFAULT_METHOD
from stylelab.models.devices import choose_device
from stylelab.models.loading import names
from stylelab.models.sdxl import StableDiffusionXL
from stylelab.notebook import profiles
from stylelab.pipeline.presets import PRESETS
from stylelab.utils.environment import describe_hardware, get_versions

NOTEBOOK_DIRECTORY = Path(__file__).resolve().parents[1] / "notebooks"
IMAGE_PAIR = "chapel", "harvest"

METHODS_WITHOUT_SHIPPED_WEIGHTS = ("instant-style", "adain-vgg")
# (model name, keyword arguments of `stylize`)
PRECISION_CASES = (
    *(("compact", {"method": DEFAULT_METHOD, "preset": preset}) for preset in PRESETS),
    *(
        ("compact", {"method": method})
        for method in BUILT_IN_METHODS
        if method not in (DEFAULT_METHOD, names.DUAL, *METHODS_WITHOUT_SHIPPED_WEIGHTS)
    ),
    *((f"{names.DUAL}-{variant}", {}) for variant in names.VARIANTS),
)
PRECISIONS = ("float32", "float16")
PANEL_ROW_COUNT, CELL_SIZE = 6, 320

TARGET_GIGABYTES = {"transfer": 6, "01_algorithm": 7.5, "07_comparison": 7.5, "sdxl": 14}
# The features of one pair already fill the cache's GPU budget, so a small grid stands for a large one.
COMPARISON_GRID_SHAPE = (2, 3)


def print_device():
    """Print the GPU's name and the library versions, or exit with an error if the default device is not CUDA."""
    device = choose_device()
    if device.type != "cuda":
        sys.exit(f"make test-gpu needs a CUDA GPU, but the default device is {device}")
    print(describe_hardware(device), *map(" ".join, get_versions().items()), sep="; ")


def compare_precisions(image_path, cases=PRECISION_CASES, size=512):
    """Print each case's pixel differences between `PRECISIONS`, and save all results as one image grid.

    Exits with an error afterwards if a case raised an exception or fell back to float32.
    """
    image_pair = [read_square_sample(name, size) for name in IMAGE_PAIR]
    get_model, rows, failed_labels = cache(load_model), {"content and style": image_pair}, []
    print("| Case | Size | Mean absolute difference | Maximum |\n|---|---|---|---|")
    for model_name, overrides in cases:
        label = ", ".join([model_name, *map(str, overrides.values())])
        try:
            images = []
            for precision in PRECISIONS:
                model = get_model(model_name, dtype=precision)
                options = {"size": min(size, model.default_size), "progress": False} | overrides
                result = stylize(*image_pair, model, **options)
                assert result.precision == precision, f"{label} ran in {result.precision}, not {precision}"
                images.append(result.image)
        except Exception:
            traceback.print_exc()
            failed_labels.append(label)
            get_model.cache_clear()  # an overflow converts the model to float32 in place
            continue
        errors = np.abs(np.asarray(images[0], float) - np.asarray(images[1]))
        print(f"| {label} | {images[0].width} px | {errors.mean():.2f} | {errors.max():.0f} |", flush=True)
        rows[f"{label}, {images[0].width} px"] = [*images, image_grid.render_difference(*images)]
    draw_precision_grid(rows, failed_labels).save(image_path, quality=92)
    if failed_labels:
        sys.exit(f"failed cases: {'; '.join(failed_labels)}")


def draw_precision_grid(rows, failed_labels):
    """Return the captioned grid of `rows`, which maps labels to images, split into side-by-side panels."""
    labels, column_labels = list(rows), [*PRECISIONS, f"difference x {image_grid.DIFFERENCE_GAIN}"]
    panel_labels = [labels[start : start + PANEL_ROW_COUNT] for start in range(0, len(labels), PANEL_ROW_COUNT)]
    panels = [
        image_grid.draw_grid([rows[label] for label in row_labels], column_labels, row_labels, CELL_SIZE)
        for row_labels in panel_labels
    ]
    title = f"The shipped models in {' and '.join(PRECISIONS)}, on {describe_hardware(choose_device())}"
    footer = (
        "Not the papers' weights. Default settings unless labeled otherwise. "
        f"Omitted for lack of weights: {', '.join(METHODS_WITHOUT_SHIPPED_WEIGHTS)}. "
        f"Failed: {'; '.join(failed_labels) or 'none'}."
    )
    return image_grid.add_caption(image_grid.concatenate_images(panels), title, footer)


def create_random_sdxl(device, dtype):
    """Return SDXL's architecture with random weights. In float32, they would nearly fill a 16 GB GPU."""
    torch.manual_seed(0)
    torch.set_default_dtype(dtype)
    try:
        with device:
            components = create_components(is_sdxl=True)
    finally:
        torch.set_default_dtype(torch.float32)
    tokenizer = CLIPTokenizer.from_pretrained(TOKENIZER_DIRECTORY)
    return StableDiffusionXL(
        "random SDXL", components._replace(tokenizer=tokenizer, tokenizer_2=tokenizer), device, dtype
    )


def run_notebook(path, model, **profile_fields):
    """Run a notebook in this process under the `paper` profile, on `model`. Its widgets render synchronously."""
    profile = replace(profiles.PROFILES["paper"], model=model, **profile_fields)
    code_cells = [cell for cell in nbformat.read(path, as_version=4).cells if cell.cell_type == "code"]
    shell = InteractiveShell.instance(config=Config(HistoryManager={"enabled": False}))
    with (
        tempfile.TemporaryDirectory() as directory,
        chdir(directory),
        patch.dict(profiles.PROFILES, paper=profile),
        patch.dict(os.environ, STYLELAB_PROFILE="paper", STYLELAB_MODEL="", STYLELAB_HOME=directory),
    ):
        for cell in code_cells:
            shell.run_cell(cell.source).raise_error()


def run_workload(workload, model):
    """Run one of `TARGET_GIGABYTES` at the model's default size and step count."""
    if workload == "01_algorithm":
        run_notebook(NOTEBOOK_DIRECTORY / f"{workload}.ipynb", model)
    elif workload == "07_comparison":
        # With `is_smoke_test`, the metric networks have their full size but random weights.
        path = NOTEBOOK_DIRECTORY / f"{workload}.ipynb"
        run_notebook(path, model, max_grid_shape=COMPARISON_GRID_SHAPE, is_smoke_test=True)
    else:
        image_pair = [read_square_sample(name, model.default_size) for name in IMAGE_PAIR]
        # On SDXL, only a prompt enables classifier-free guidance, which doubles the batch size.
        stylize(*image_pair, model, prompt="a painting", progress=False)


def measure_memory(workload):
    """Print the peak CUDA memory of `workload`, including the weights, beside its target."""
    device, target_gigabytes = choose_device(), TARGET_GIGABYTES[workload]
    model = (create_random_sdxl if workload == "sdxl" else create_random_blip_diffusion)(device, torch.float16)
    # Random initialization fragments the allocator's blocks. Copy the weights from the host, as `load_model` does.
    model.cpu()
    torch.cuda.empty_cache()
    torch.cuda.reset_peak_memory_stats()
    model.to(device)
    run_workload(workload, model)
    allocated, reserved = torch.cuda.max_memory_allocated() / 1e9, torch.cuda.max_memory_reserved() / 1e9
    print(
        f"Peak GPU memory of {workload}, {model!r}, {model.default_size} px: {allocated:.2f} GB allocated, "
        f"{reserved:.2f} GB reserved; {'within' if reserved <= target_gigabytes else 'ABOVE'} the target of "
        f"{target_gigabytes} GB."
    )


if __name__ == "__main__":
    {"device": print_device, "precision": compare_precisions, "memory": measure_memory}[sys.argv[1]](*sys.argv[2:])
