"""`stylelab reproduce`: its arguments and its handler, which imports torch only after it has validated them."""

import argparse
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

from stylelab.analysis.metrics import suites
from stylelab.cli.arguments import split_named_path
from stylelab.errors import SettingError
from stylelab.experiments.dataset import Pair, PairGrid
from stylelab.experiments.external_results import find_external_results
from stylelab.experiments.reproduction import styleid_check
from stylelab.experiments.row_names import check_unique_names
from stylelab.models.loading import vae_names
from stylelab.pipeline.settings import COMMON_PARAMETERS, SAMPLING_PARAMETERS
from stylelab.samples import evaluation_set
from stylelab.utils.files import check_writable
from stylelab.utils.paths import get_output_directory

if TYPE_CHECKING:
    from stylelab.analysis.claims.catalog import ClaimDefinition
    from stylelab.notebook.lab import Lab

HELP = "Measure the papers' claims on the evaluation set, and write a report as HTML and Markdown."
STYLEID_HELP = (
    f"Compare StyleID's ArtFID on Stable Diffusion 1.4 with the published {styleid_check.PUBLISHED_ART_FID:.2f}."
)
STYLEID_DESCRIPTION = f"{STYLEID_HELP} Its images are at {styleid_check.IMAGES_URL}. This has not run on real weights."
MIN_PAIR_COUNT = 2
BAPPS_SPLITS = ("train", "val")


def add_reproduce_arguments(parser: argparse.ArgumentParser) -> None:
    """Add the arguments of `stylelab reproduce`."""
    parser.add_argument(
        "-o", "--output", help="the output directory; run again to resume (default: outputs/PROFILE/reproduction)"
    )
    parser.add_argument("--profile", help="paper or compact (default: STYLELAB_PROFILE, or the one for this device)")
    parser.add_argument("--model", help="the model for DiffuseST: a name, a Hub id or a path (default: the profile's)")
    parser.add_argument("--vae", help="the VAE of every model, such as the faster distilled (default: full)")
    parser.add_argument("--no-grid", action="store_true", help="measure Table 1 on the 40 pairs, instead of on 40 x 20")
    supplied = parser.add_argument_group("your data")
    supplied.add_argument(
        "--results",
        action="append",
        metavar="NAME=PATH",
        help="another tool's results on the evaluation set, as for compare, for DiffuseST's Table 1; repeatable",
    )
    supplied.add_argument("--votes", metavar="CSV", help="the votes of notebook 08, for DiffuseST's Table 2")
    supplied.add_argument("--bapps", metavar="DIRECTORY", help="the 2afc directory of BAPPS, for Dual-cLDM's Table 1")
    quick = parser.add_argument_group("quick runs", "With any of these, the report goes to the subdirectory quick.")
    quick.add_argument("--pairs", type=int, metavar="N", help=f"use the first N of {evaluation_set.PAIR_COUNT} pairs")
    quick.add_argument("--claims", metavar="A,B", help="measure only these claims, such as alpha-style")
    quick.add_argument("--size", type=int, metavar="N", help="the image size in pixels")
    quick.add_argument("--steps", type=int, metavar="N", help="the number of sampling steps")
    quick.add_argument("--metrics", help="comma-separated metrics and suites, instead of the profile's")
    checks = parser.add_subparsers(dest="check", title="other checks", metavar="[styleid]")
    _add_styleid_arguments(checks.add_parser("styleid", help=STYLEID_HELP, description=STYLEID_DESCRIPTION))


def _add_styleid_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("contents", help="StyleID's directory data/cnt")
    parser.add_argument("styles", help="StyleID's directory data/sty")
    # SUPPRESS keeps a value that was passed before the word styleid.
    parser.add_argument(
        "-o",
        "--output",
        default=argparse.SUPPRESS,
        help="the output directory; run again to resume (default: outputs/styleid)",
    )
    parser.add_argument(
        "--model",
        default=argparse.SUPPRESS,
        help=f"a copy of Stable Diffusion 1.4 (default: {styleid_check.PUBLISHED_MODEL})",
    )


def run_reproduction(check: str | None = None, **options: Any) -> None:
    """Run `stylelab reproduce` with the parsed `options`, and print the outcome. `check` is "styleid" or None.

    Raises:
        StylelabError: If an option is invalid, or the run fails.
    """
    if check == "styleid":
        _reproduce_styleid(**options)
    else:
        _reproduce_papers(**options)


def _reproduce_styleid(
    contents: str,
    styles: str,
    output: str | None = None,
    model: str = styleid_check.PUBLISHED_MODEL,
    **other_options: Any,
) -> None:
    for name, value in other_options.items():
        if value is not False:  # the default of a flag
            raise SettingError(f"--{name.replace('_', '-')} does not apply to styleid, whose settings are fixed")
    outcome = styleid_check.check_styleid(contents, styles, output or get_output_directory() / "styleid", model)

    from stylelab.models.devices import get_process_state

    get_process_state().print(outcome)


def _reproduce_papers(
    output: str | None = None,
    profile: str | None = None,
    model: str | None = None,
    no_grid: bool = False,
    results: Sequence[str] = (),
    votes: str | None = None,
    bapps: str | None = None,
    pairs: int = evaluation_set.PAIR_COUNT,
    claims: str | None = None,
    **profile_overrides: Any,
) -> None:
    from stylelab.experiments import user_study
    from stylelab.experiments.reproduction.pair_sets import create_evaluation_pair_sets

    _check_options(pairs, profile_overrides, votes, bapps)
    if output:
        check_writable(Path(output) / "report.html")
    pair_sets = create_evaluation_pair_sets(pairs, use_grid=not no_grid)
    definitions = _select_claims(claims) + _define_baseline_claims(results, pair_sets["grid"])
    vote_table = user_study.read_votes(votes) if votes else None

    from stylelab.experiments.reproduction.runner import reproduce_claims

    lab = _create_lab(profile, model, profile_overrides)
    is_reduced = pairs < evaluation_set.PAIR_COUNT or claims is not None or bool(profile_overrides.keys() - {"vae"})
    outcome = reproduce_claims(
        lab,
        definitions,
        pair_sets,
        Path(output).expanduser() if output else lab.profile.report_directory,
        is_quick_run=is_reduced or lab.profile.is_smoke_test,
        votes=vote_table,
        bapps_directory=Path(bapps).expanduser() if bapps else None,
    )
    if outcome:
        findings, report_path = outcome
        print(f"{'Quick run' if findings.is_quick_run else 'Full run'} on {findings.model_name}. {findings.summary}")
        print(f"Wrote {report_path}")


def _check_options(pairs: int, profile_overrides: dict[str, Any], votes: str | None, bapps: str | None) -> None:
    if not MIN_PAIR_COUNT <= pairs <= evaluation_set.PAIR_COUNT:
        raise SettingError(f"--pairs must be from {MIN_PAIR_COUNT} to {evaluation_set.PAIR_COUNT}, not {pairs}")
    for parameter in (COMMON_PARAMETERS["size"], SAMPLING_PARAMETERS["steps"]):
        if parameter.name in profile_overrides:
            parameter.validate(profile_overrides[parameter.name])
    if "vae" in profile_overrides:
        vae_names.validate_vae(profile_overrides["vae"])
    if "metrics" in profile_overrides:
        suites.expand_metric_names(profile_overrides["metrics"])
    if votes is not None and not Path(votes).expanduser().is_file():
        raise SettingError(f"--votes must be a CSV file, and {votes!r} is not a file")
    if bapps is not None and not all(any(Path(bapps).expanduser().glob(f"{split}/*/judge")) for split in BAPPS_SPLITS):
        raise SettingError(f"--bapps must contain train/SUBSET/judge and val/SUBSET/judge, and {bapps!r} does not")


def _select_claims(names: str | None) -> list["ClaimDefinition"]:
    from stylelab.analysis.claims import catalog

    if names is None:
        return [definition for definition in catalog.CATALOG if not definition.skip_reason]
    return [catalog.get_definition(name) for name in dict.fromkeys(map(str.strip, names.split(",")))]


def _define_baseline_claims(results: Sequence[str], pairs: Sequence[Pair]) -> list["ClaimDefinition"]:
    """Return Table 1's claims against each NAME=PATH of `results`, which must have a file for each pair."""
    from stylelab.analysis.claims import catalog

    named_paths = list(map(split_named_path, results))
    built_in_names = [condition.label for condition in (catalog.DEFAULT, catalog.STYLEID, catalog.LATENT_ADAIN)]
    check_unique_names([*built_in_names, *(name for name, _ in named_paths)])
    grid, definitions = PairGrid(evaluation_set.CONTENT_PATHS, evaluation_set.STYLE_PATHS), []
    for name, source in named_paths:
        paths = find_external_results(grid, source, pairs)
        definitions += catalog.define_table_1_claims(catalog.Condition(name, {}, result_paths=paths))
    return definitions


def _create_lab(profile: str | None, model: str | None, profile_overrides: dict[str, Any]) -> "Lab":
    """Return a lab on the evaluation set. It loads no network yet."""
    import torch

    from stylelab.notebook.lab import Lab

    torch.manual_seed(0)  # a smoke test's metrics have random weights, which must be equal in every process and run
    lab = Lab(profile, model)
    lab.profile = replace(lab.profile, **profile_overrides)
    lab.content_paths, lab.style_paths = dict(evaluation_set.CONTENT_PATHS), dict(evaluation_set.STYLE_PATHS)
    return lab
