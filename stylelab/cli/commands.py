"""Runs the subcommands. Each imports its dependencies itself, so that invalid arguments fail before torch loads."""

import atexit
import gc
import logging
import os
import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

from stylelab.cli.arguments import import_user_module, parse_method_spec, parse_sweep, split_named_path, split_row_name
from stylelab.cli.parser import parse_command_line
from stylelab.cli.reproduce import run_reproduction
from stylelab.errors import StylelabError
from stylelab.pipeline.presets import resolve_settings, select_method
from stylelab.pipeline.settings import MIN_SIZE
from stylelab.utils.files import PathLike
from stylelab.utils.lazy_imports import defer_unused_imports

EXIT_ERROR, EXIT_INTERRUPTED = 2, 130


@contextmanager
def _suspend_garbage_collection() -> Iterator[None]:
    """Exclude the block's objects from collection. Imported modules are permanent, and scanning them takes seconds."""
    gc.disable()
    try:
        yield
    finally:
        gc.freeze()
        gc.enable()
        atexit.register(gc.unfreeze)  # otherwise Triton, which torch imports, reports its frozen objects as leaks


def run_transfer(
    output: str, model: PathLike, cache: bool, device: str | None = None, dtype: str | None = None, **options: Any
) -> None:
    """Run `stylelab transfer`."""
    from stylelab.pipeline.request import Request, compute_output_size
    from stylelab.pipeline.result import check_output_path

    request = Request.read(model=model, **options)
    # The default size depends on the model, so the output path is checked both before and after loading it.
    check_output_path(output, request.sources, compute_output_size(request.content.size, options.get("size", MIN_SIZE)))
    with _suspend_garbage_collection():
        from stylelab.engine.progress import ProgressBar
        from stylelab.pipeline.api import get_model, run_request

        loaded_model = get_model(model, request.method, device, dtype)
    size = resolve_settings(loaded_model, request.preset, request.overrides).size
    check_output_path(output, request.sources, compute_output_size(request.content.size, size))
    print(f"Model: {loaded_model!r}", file=sys.stderr)
    with ProgressBar() as progress_bar:
        result = run_request(request, loaded_model, progress_bar, cache=cache)
    print(f"Wrote {result.save(output)} ({result.image.width} x {result.image.height}, preset {result.preset})")


def run_batch(metrics: str, **options: Any) -> None:
    """Run `stylelab batch`."""
    from stylelab.experiments.batch import stylize_folders

    print(f"Wrote {stylize_folders(metrics=None if metrics == 'none' else metrics, **options)}")


def run_comparison(
    method: Sequence[str] = (),
    results: Sequence[str] = (),
    measure: Sequence[str] = (),
    sweep: Sequence[str] = (),
    latex: Sequence[tuple[str, str]] = (),
    **options: Any,
) -> None:
    """Run `stylelab compare`. The named parameters hold the values of the repeatable options."""
    from stylelab.experiments.comparison import compare
    from stylelab.experiments.row_names import check_unique_names

    named_specs, named_paths = list(map(split_row_name, method)), list(map(split_named_path, results))
    if named_specs or named_paths:
        check_unique_names(name for name, _ in [*named_specs, *named_paths])  # a dict would drop a repeated name
    methods = {name: parse_method_spec(spec) for name, spec in named_specs}
    method_arguments = [arguments["method"] for arguments in methods.values()] or [None]
    report = compare(
        methods=methods,
        results=dict(named_paths),
        sweep=parse_sweep(sweep, [select_method(options["model"], name) for name in method_arguments]),
        measures={reference: _import_metric(reference) for reference in measure},
        latex_names=dict(latex),
        **options,
    )
    print(report.table.to_string(float_format="{:.3g}".format))
    if "baseline" in options:
        print(f"\n{report.difference_note}\n{report.formatted_differences.to_string()}")
    print(f"Wrote {report.output_directory}")


def _import_metric(reference: str) -> Callable[..., Any]:
    function = getattr(import_user_module(reference, "metric"), reference.partition(":")[2], None)
    if not callable(function):
        raise StylelabError(f"--measure must be MODULE:FUNCTION, and {reference!r} is not callable")
    return function


def run_training(photos: str | None = None, **options: Any) -> None:
    """Run `stylelab train`."""
    from stylelab.training import jobs

    print(f"Wrote {jobs.train(photos=photos, **options)}")


def run_notebook_copy(directory: str) -> None:
    """Run `stylelab notebooks`."""
    from stylelab.utils.notebook_files import copy_notebooks

    print(f"Wrote {len(copy_notebooks(directory))} notebooks to {directory}")


def run_figures(notebooks: Sequence[str], output: str) -> None:
    """Run `stylelab figures`."""
    from stylelab.notebook.gallery import regenerate_figures

    print(f"Wrote {regenerate_figures(notebooks, output)}")


def run_benchmark(suite: str, **options: Any) -> None:
    """Run `stylelab benchmark`."""
    from stylelab.cli.benchmark import generate_report

    for line in generate_report(suite, **options):
        print(line, flush=True)


def run_doctor(model: PathLike) -> None:
    """Run `stylelab doctor`."""
    from stylelab.cli.doctor import print_diagnostics

    print_diagnostics(model)


SUBCOMMANDS: dict[str, Callable[..., None]] = {
    "transfer": run_transfer,
    "batch": run_batch,
    "compare": run_comparison,
    "reproduce": run_reproduction,
    "train": run_training,
    "notebooks": run_notebook_copy,
    "figures": run_figures,
    "benchmark": run_benchmark,
    "doctor": run_doctor,
}


def main(arguments: Sequence[str] | None = None) -> int:
    """Run the command line `arguments`, by default `sys.argv[1:]`, and return the exit status."""
    os.environ.setdefault("HF_HUB_VERBOSITY", "error")
    logging.basicConfig(format="stylelab: %(message)s")
    try:
        subcommand, options = parse_command_line(sys.argv[1:] if arguments is None else arguments)
        with defer_unused_imports():
            SUBCOMMANDS[subcommand](**options)
    except StylelabError as error:
        print(f"stylelab: {' '.join(str(error).splitlines())}", file=sys.stderr)
        return EXIT_ERROR
    except KeyboardInterrupt:
        return EXIT_INTERRUPTED
    return 0
