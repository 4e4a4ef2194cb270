"""Measures many claims in one resumable run, divided among the processes of `accelerate launch`."""

import logging
from collections.abc import Mapping, Sequence
from pathlib import Path

import pandas as pd
from PIL import Image

from stylelab.analysis.claims import catalog, paper_tables
from stylelab.analysis.claims.catalog import ClaimDefinition
from stylelab.analysis.claims.verdicts import Claim, SkippedClaim
from stylelab.analysis.plotting.image_grid import ImageGrid, add_caption
from stylelab.engine.tensor_store import TensorStore
from stylelab.errors import ModelError, SettingError
from stylelab.experiments import user_study
from stylelab.experiments.reproduction import supplied_data
from stylelab.experiments.reproduction.evaluator import TABLE_METRICS, ClaimEvaluator, ClaimPlan, Measurement, Session
from stylelab.experiments.reproduction.measurement_store import MeasurementStore
from stylelab.experiments.reproduction.pair_sets import PairSets
from stylelab.experiments.reproduction.report import Findings, write_report
from stylelab.models.devices import get_process_state
from stylelab.utils.environment import create_progress_bar
from stylelab.utils.locking import lock_output_directory

log = logging.getLogger(__name__)

MEASUREMENTS_DIRECTORY, QUICK_DIRECTORY = ".measurements", "quick"
EXAMPLE_PAIR_COUNT = 2


def reproduce_claims(
    session: Session,
    definitions: Sequence[ClaimDefinition],
    pair_sets: PairSets,
    output_directory: Path,
    is_quick_run: bool,
    votes: pd.DataFrame | None = None,
    bapps_directory: Path | None = None,
) -> tuple[Findings, Path] | None:
    """Measure claims and write their report. A claim that the model or the metrics cannot measure is skipped.

    Measurements are kept in `output_directory`/.measurements, and reused while the weights, the settings, the images,
    the metrics and the package's source are unchanged.

    Args:
        session: The model, the defaults, the images and the metrics.
        definitions: The claims to measure.
        pair_sets: The pairs of each claim.
        output_directory: It is locked against other runs, and must be shared by all processes.
        is_quick_run: If True, the report is labeled so, and goes to the subdirectory "quick".
        votes: The result of `user_study.read_votes`, for DiffuseST's Table 2.
        bapps_directory: The 2afc directory of BAPPS, for Dual-cLDM's Table 1.

    Returns:
        The findings and the path of the HTML report; None in all processes but the main one.

    Raises:
        StylelabError: If the model cannot be loaded or run, the supplied data is invalid, or the directory is unusable.
    """
    process_state = get_process_state()  # before loading networks, since it assigns each process its GPU
    vote_claims = [] if votes is None else supplied_data.create_vote_claims(votes)
    with lock_output_directory(output_directory, process_state.is_main_process):
        findings = Findings(session.get_arguments()["model"].name, is_quick_run, vote_claims)
        findings.load_errors = session.scorer.load_errors
        evaluator = ClaimEvaluator(session, MeasurementStore(output_directory / MEASUREMENTS_DIRECTORY))
        with evaluator.frozen():
            plans = _plan_claims(evaluator, definitions, pair_sets, findings)
            _share_cached_tensors(session, plans)
            _run_local_measurements(evaluator, [item for plan in plans for item in plan.higher + plan.lower])
            process_state.wait_for_everyone()
            if not process_state.is_main_process:
                return None
            _collect_claims(evaluator, plans, findings)
        if votes is not None:
            preferences = user_study.compute_preferences(votes, supplied_data.REFERENCE_METHOD)
            findings.tables[catalog.USER_STUDY_CLAIM.source] = preferences.rename_axis("measured")
        if bapps_directory:
            scores = supplied_data.evaluate_bapps(bapps_directory)
            findings.claims.append(supplied_data.create_bapps_claim(scores))
            findings.tables[catalog.BAPPS_CLAIM.source] = scores.rename_axis("measured")
        return findings, write_report(
            findings, output_directory / QUICK_DIRECTORY if is_quick_run else output_directory
        )


def _plan_claims(
    evaluator: ClaimEvaluator, definitions: Sequence[ClaimDefinition], pair_sets: PairSets, findings: Findings
) -> list[ClaimPlan]:
    """Return the plans of the measurable claims, and add the others to `findings`."""
    plans = []
    for definition in definitions:
        try:
            plans.append(evaluator.plan_claim(definition, pair_sets[definition.pair_set]))
        except (SettingError, ModelError) as error:
            if get_process_state().is_main_process:
                log.warning("skipping the claim %s: %s", definition.name, error)
            findings.skipped_claims.append(SkippedClaim(definition.source, definition.statement, str(error)))
    return plans


def _share_cached_tensors(session: Session, plans: Sequence[ClaimPlan]) -> None:
    """Give the models on a device one store, so that those with the same VAE encode an image once.

    A key includes the fingerprints of the networks that computed its value, so other entries cannot collide.
    """
    stores: dict[object, TensorStore] = {}
    for measurement in (item for plan in plans for item in (plan.higher[0], plan.lower[0])):
        model = session.get_arguments(**measurement.condition.overrides)["model"]
        model.memory.tensors = stores.setdefault(model.device, model.memory.tensors)


def _run_local_measurements(evaluator: ClaimEvaluator, measurements: Sequence[Measurement]) -> None:
    """Each content image belongs to one process, so that only that process inverts it."""
    process_state, ordered = get_process_state(), evaluator.order_measurements(measurements)
    contents = list(dict.fromkeys(measurement.pair[0] for measurement in ordered))
    local_contents = contents[process_state.process_index :: process_state.num_processes]
    local_measurements = [measurement for measurement in ordered if measurement.pair[0] in local_contents]
    pending = [measurement for measurement in local_measurements if not evaluator.is_stored(measurement)]
    progress_bar = create_progress_bar(
        pending,
        "measuring"
        if process_state.num_processes == 1
        else f"measuring (1 of {process_state.num_processes} processes)",
        total=len(local_measurements),
        initial=len(local_measurements) - len(pending),
        unit="image",
        smoothing=0,  # the images' costs differ, so the time left is estimated from the overall mean
        disable=not process_state.is_main_process,
    )
    evaluator.run_measurements(progress_bar)


def _collect_claims(evaluator: ClaimEvaluator, plans: Sequence[ClaimPlan], findings: Findings) -> None:
    """Add the claims, their figures and the measured tables to `findings`."""
    table_rows: dict[str, dict[str, Sequence[Measurement]]] = {}
    for plan in plans:
        definition = plan.definition
        evaluator.run_measurements(plan.higher + plan.lower)  # any that another process did not leave in the directory
        try:
            claim = evaluator.create_claim(plan, findings.is_quick_run)
        except SettingError as error:
            findings.skipped_claims.append(SkippedClaim(definition.source, definition.statement, str(error)))
            continue
        findings.claims.append(claim)
        findings.figures[claim.statement] = _draw_examples(evaluator, plan, claim)
        if definition.source in paper_tables.TABLES_BY_SOURCE:
            rows = {measurements[0].condition.label: measurements for measurements in (plan.higher, plan.lower)}
            table_rows.setdefault(definition.source, {}).update(rows)
    findings.tables |= {source: _compute_mean_table(evaluator, rows) for source, rows in table_rows.items()}


def _compute_mean_table(evaluator: ClaimEvaluator, rows: Mapping[str, Sequence[Measurement]]) -> pd.DataFrame:
    labels = evaluator.session.scorer.labels
    columns = {
        labels[metric]: [pd.Series(evaluator.get_values(row, metric)).mean(skipna=False) for row in rows.values()]
        for metric in TABLE_METRICS
        if metric in labels
    }
    model_name, pair_count = evaluator.session.get_arguments()["model"].name, len(next(iter(rows.values())))
    return pd.DataFrame(columns, list(rows)).rename_axis(f"measured on {model_name}: means of {pair_count} pairs")


def _draw_examples(evaluator: ClaimEvaluator, plan: ClaimPlan, claim: Claim) -> Image.Image:
    """Draw the first pairs that share no image. The choice does not depend on their values."""
    rows: list[list[Image.Image]] = []
    row_labels, used_names = [], set[str]()
    for index, (higher, lower) in enumerate(zip(plan.higher, plan.lower, strict=True)):
        if len(rows) < EXAMPLE_PAIR_COUNT and used_names.isdisjoint(higher.pair):
            used_names.update(higher.pair)
            thumbnails = [evaluator.store.get_thumbnail(measurement.key) for measurement in (higher, lower)]
            rows.append([*map(evaluator.session.load_image, higher.pair), *thumbnails])
            row_labels.append("\n".join([*higher.pair, f"{claim.higher[index]:.3g} against {claim.lower[index]:.3g}"]))
    footer = f"Values: {claim.measure}. {claim.setup}"
    if plan.definition.metric == catalog.HIGH_FREQUENCY_FRACTION:
        footer = f"The last two columns show the feature's first three principal components. {footer}"
    return add_caption(ImageGrid(rows, ["content", "style", *claim.sides], row_labels).draw(), "", footer)
