"""Stylizes every content image with every style image, reusing the results of earlier runs."""

import functools
import json
import logging
import os
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

from PIL import Image

from stylelab.analysis.metrics import suites
from stylelab.errors import ImageError, SettingError
from stylelab.experiments.dataset import ImageCollection, Pair, PairGrid, index_images, list_source_paths
from stylelab.models.loading.spec import wrap_pipeline
from stylelab.pipeline import migrations, presets
from stylelab.pipeline.request import Request, compute_output_size
from stylelab.pipeline.result import read_record
from stylelab.pipeline.settings import MIN_SIZE, Settings
from stylelab.utils import image_io
from stylelab.utils.files import Backup, PathLike, check_writable

if TYPE_CHECKING:
    from diffusers import DiffusionPipeline

    from stylelab.analysis.scoring import Scorer
    from stylelab.models.base import Model

log = logging.getLogger(__name__)

SCORE_TABLE_NAME, SCORE_CACHE_NAME = "scores.csv", ".scores"
PLACEHOLDER_STYLE = Image.new("RGB", (1, 1))  # lets a content image be read once for all styles


def stylize_folders(
    contents: ImageCollection,
    styles: ImageCollection,
    output: PathLike,
    model: "Model | DiffusionPipeline | PathLike" = "auto",
    preset: str | None = None,
    *,
    metrics: "Scorer | str | None" = "paper",
    progress: bool = True,
    device: str | None = None,
    dtype: str | None = None,
    cache: bool = True,
    resume: bool = False,
    **settings: Any,
) -> Path:
    """Stylize every content image with every style image, and score the results.

    Writes CONTENT/STYLE.png for each pair, the image grid sheet.jpg, and scores.csv. Unreadable images are skipped
    with a warning. Under `accelerate launch`, the content images are divided among the processes.

    A second run reuses a built-in method's result if the package's source hash, the weights hash and the inputs
    match. A custom method's results are recomputed unless `resume` is True. A model with hooks or third-party modules
    reuses no results. Replaced files are moved to `output`/.replaced.

    Args:
        contents: An image file or a directory, or a list of them.
        styles: The same, for the style images.
        output: The output directory, which holds the results of one model and one set of settings. It is locked
            against other runs until this one ends.
        model: A loaded model, or a name, path or diffusers pipeline for `load_model`.
        preset: As for `stylize`.
        metrics: Comma-separated names of suites or metrics, a `Scorer`, or None to skip scoring.
        progress: Whether to show progress bars.
        device: As for `load_model`. Also used for the metrics.
        dtype: As for `load_model`.
        cache: If False, recompute every result and score, using neither the model's cache nor `output`/.scores.
            Overrides `resume`.
        resume: If True, also reuse a custom method's results when the weights hash and the inputs match. Changes to
            code are not detected, so pass it only if the method and everything that it calls are unchanged.
        **settings: `method` and its settings, as for `stylize`.

    Returns:
        The output directory.

    Raises:
        StylelabError: If a setting is invalid, no image is usable, or `output` overlaps an input, is locked, or
            holds results of another model or other settings.
    """
    model = wrap_pipeline(model)
    method = presets.validate_settings(model, preset, settings)
    grid, output_directory = validate_grid_arguments(
        contents, styles, Path(output) / SCORE_TABLE_NAME, metrics, settings.get("size")
    )
    _check_score_table(output_directory / SCORE_TABLE_NAME)

    # Imported after validation, so that invalid input fails before torch loads.
    from stylelab.analysis.plotting.image_grid import add_caption, encode_image
    from stylelab.analysis.scoring import Scorer
    from stylelab.experiments.evaluation import score_grid
    from stylelab.models.devices import get_process_state
    from stylelab.pipeline.api import get_model
    from stylelab.utils.csv_io import encode_table
    from stylelab.utils.locking import lock_output_directory

    process_state = get_process_state()  # before loading the model, since it assigns each process its GPU
    loaded_model = get_model(model, method, device, dtype)
    with lock_output_directory(output_directory, process_state.is_main_process), Backup(output_directory) as backup:
        grid, result_paths, setup_description = stylize_grid(
            grid,
            backup,
            loaded_model,
            preset,
            settings | {"method": method},
            progress=progress,
            cache=cache,
            resume=resume,
        )
        if not process_state.is_main_process:
            return output_directory
        image_grid = add_caption(grid.draw_results(result_paths), grid.image_grid_title, setup_description)
        backup.write(output_directory / "sheet.jpg", encode_image(image_grid, "JPEG", quality=88))
        if metrics:
            scorer = Scorer(metrics, device=device) if isinstance(metrics, str) else metrics
            cache_path = output_directory / SCORE_CACHE_NAME if cache else None
            scores = score_grid(grid, result_paths, scorer, cache_path, progress)
            backup.write(output_directory / SCORE_TABLE_NAME, encode_table(scores.pairs))
    return output_directory


def validate_grid_arguments(
    contents: ImageCollection,
    styles: ImageCollection,
    table_path: Path,
    metrics: "Scorer | str | None",
    size: int | str | None,
) -> tuple[PairGrid, Path]:
    """Validate the arguments that `stylize_folders` and `compare` have in common, without importing torch.

    `table_path` is the table that the run writes in its output directory, and `size` is the setting, if it is given.

    Returns:
        The grid of usable images, and the output directory.

    Raises:
        StylelabError: If a metric is unknown, no image is usable, or the directory is read-only or overlaps an input.
    """
    if isinstance(metrics, str):
        suites.expand_metric_names(metrics)
    content_paths = index_images(contents, lambda content: compute_output_size(content.size, size or MIN_SIZE))
    grid = PairGrid(content_paths, index_images(styles))
    output_directory = check_writable(table_path).parent
    check_no_overlap(output_directory, contents, styles)
    return grid, output_directory


def check_no_overlap(output_directory: Path, *inputs: ImageCollection) -> None:
    """Raise SettingError if `output_directory` contains an input, or is inside one."""
    resolved_output = output_directory.resolve()
    for input_path in (path for source in inputs for path in list_source_paths(source)):
        if resolved_output.is_relative_to(input_path.resolve()) or input_path.resolve().is_relative_to(resolved_output):
            raise SettingError(
                f"the output directory {output_directory} and the input {input_path} overlap; choose another directory"
            )


def stylize_grid(
    grid: PairGrid,
    backup: Backup,
    model: "Model",
    preset: str | None,
    overrides: Mapping[str, Any],
    *,
    progress: bool,
    cache: bool,
    resume: bool,
    swept_settings: Sequence[str] = (),
) -> tuple[PairGrid, dict[Pair, Path], str]:
    """Write the result of each pair under `backup.directory`, unless a reusable one exists.

    Content images whose output would exceed the pixel limit are skipped here, since `size` may come from the model.
    `overrides` are settings that override the preset, and the description omits the values of `swept_settings`.
    The other arguments are those of `stylize_folders`.

    Returns:
        The grid without the skipped content images, each pair's file, and a description of the model and settings.
    """
    from accelerate.utils import gather_object

    from stylelab.analysis.plotting.image_grid import describe_setup
    from stylelab.models.devices import get_process_state
    from stylelab.pipeline.api import get_origin, run_request
    from stylelab.utils.environment import create_progress_bar

    process_state, settings = get_process_state(), presets.resolve_settings(model, preset, overrides)
    result_paths = get_result_paths(grid, backup.directory)
    stored_provenance = _read_provenance(result_paths, model.name, settings)
    process_state.wait_for_everyone()

    @functools.cache  # caches hashes, since the decoded style images may not all fit in memory
    def hash_style(style_path: Path) -> str:
        return image_io.hash_image(image_io.read_image(style_path))

    origin = get_origin(model, settings)
    # Only the user can know that a custom method is unchanged.
    can_reuse = cache and (origin.is_known or (resume and not origin.hooked))
    local_contents = list(grid.contents)[process_state.process_index :: process_state.num_processes]
    skipped_contents = []
    with create_progress_bar(
        desc=repr(model),
        total=len(local_contents) * len(grid.styles),
        unit="image",
        disable=not (progress and process_state.is_main_process),
    ) as progress_bar:
        for content in local_contents:
            try:
                request = Request.read(grid.contents[content], PLACEHOLDER_STYLE, model, preset, **overrides)
                compute_output_size(request.content.size, settings.size)
            except SettingError as error:
                log.warning("skipped: cannot use %s: %s", grid.contents[content], error)
                skipped_contents.append(content)
                progress_bar.update(len(grid.styles))
                continue
            input_hashes = request.inputs
            for style, style_path in grid.styles.items():
                expected_provenance = input_hashes | {"styles": [hash_style(style_path)]}, origin._asdict()
                if not can_reuse or stored_provenance.get((content, style)) != expected_provenance:
                    result = run_request(replace(request, styles=[image_io.read_image(style_path)]), model, cache=cache)
                    backup.move(backup.directory / SCORE_TABLE_NAME)  # it describes the previous results
                    backup.move(result_paths[content, style])
                    result.save(result_paths[content, style])
                progress_bar.update()
    skipped_contents = gather_object(skipped_contents)  # also waits for the other processes
    grid = replace(grid, contents={name: path for name, path in grid.contents.items() if name not in skipped_contents})
    if not grid.contents:
        raise ImageError("every content image exceeds the output size limit; choose a smaller size")
    return (
        grid,
        get_result_paths(grid, backup.directory),
        describe_setup(model.name, settings, "Settings", origin.hooked, swept_settings),
    )


def get_result_paths(grid: PairGrid, directory: Path) -> dict[Pair, Path]:
    """Return `directory`/CONTENT/STYLE.png for each pair."""
    return {(content, style): directory / content / f"{style}.png" for content, style in grid.pairs}


def matches_record(record: Mapping[str, Any], model_name: str, settings: Settings) -> bool:
    """Whether `record` has this model name, and no setting that differs from `settings`."""
    expected_settings = json.loads(json.dumps(dict(settings)))  # JSON turns tuples into lists
    stored_settings = migrations.add_missing_settings(record["settings"], settings)
    return record["model"] == model_name and stored_settings.items() <= expected_settings.items()


def _check_score_table(path: Path) -> None:
    """Reject an unrelated file at `path`. A score table that a spreadsheet has saved again is accepted."""
    if not path.exists():
        return
    from stylelab.utils.csv_io import has_columns  # imports pandas

    if not has_columns(path, ["content", "style"]):
        raise SettingError(f"{path} is not a stylelab score table; move it, or choose another output directory")


def _read_provenance(
    result_paths: Mapping[Pair, Path], model_name: str, settings: Settings
) -> dict[Pair, tuple[Any, Any]]:
    """Return the recorded (inputs, origin) of each existing result, which must have this model name and settings."""
    provenance = {}
    for pair, path in result_paths.items():
        if not os.path.exists(path):  # Path.exists raises for an overlong name on Python 3.13
            continue
        record = read_record(path)
        if not matches_record(record, model_name, settings):
            raise SettingError(f"{path} was made with another model or other settings; choose another output directory")
        provenance[pair] = record["inputs"], record["origin"]
    return provenance
