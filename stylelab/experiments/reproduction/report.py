"""Composes the reproduction report, and writes its files."""

import hashlib
from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path

import pandas as pd
from PIL import Image

from stylelab.analysis.claims import paper_tables, significance
from stylelab.analysis.claims.catalog import MEASURED_CLAIM_COUNT
from stylelab.analysis.claims.verdicts import (
    NOT_RUN,
    STANDING_DESCRIPTIONS,
    Claim,
    ScorecardRow,
    SkippedClaim,
    format_log_ratio,
    list_scorecard_rows,
)
from stylelab.analysis.plotting.image_grid import PAPER_MODEL, add_caption, encode_image, render_drawing
from stylelab.experiments.reproduction import document
from stylelab.experiments.reproduction.document import (
    Block,
    create_heading,
    create_image,
    create_link,
    create_paragraph,
    create_table,
)
from stylelab.experiments.reproduction.forest_plot import VERDICT_COLORS, plot_forest
from stylelab.utils.environment import get_versions
from stylelab.utils.files import Backup

HTML_NAME, MARKDOWN_NAME = "report.html", "report.md"
CLAIMS_DIRECTORY, FIGURES_DIRECTORY = "claims", "figures"
JPEG_QUALITY = 80
ANCHOR_HASH_LENGTH = 8
MIN_REPORTED_P_VALUE = 0.001


@dataclass
class Findings:
    """Everything that a run measured.

    Attributes:
        model_name: The model on which DiffuseST ran.
        is_quick_run: Whether the run was smaller than a full evaluation.
        claims: The measured claims.
        skipped_claims: The claims that could not be measured.
        figures: The captioned example images of a claim, by statement.
        tables: The measured counterpart of a paper's table, by source.
        load_errors: The error message of each metric that could not be loaded, by name.
    """

    model_name: str
    is_quick_run: bool
    claims: list[Claim] = field(default_factory=list)
    skipped_claims: list[SkippedClaim] = field(default_factory=list)
    figures: dict[str, Image.Image] = field(default_factory=dict)
    tables: dict[str, pd.DataFrame] = field(default_factory=dict)
    load_errors: Mapping[str, str] = field(default_factory=dict)

    @property
    def rows(self) -> list[ScorecardRow]:
        """Every claim of the catalog with its decision."""
        return list_scorecard_rows(self.claims, self.skipped_claims)

    @property
    def summary(self) -> str:
        """The number of claims with each verdict, as a sentence."""
        counts = Counter(row.verdict for row in self.rows)
        verdict_counts = ", ".join(f"{verdict} {counts[verdict]}" for verdict in VERDICT_COLORS)
        return f"Of {len(self.claims)} measured claims: {verdict_counts}. Not run: {counts[NOT_RUN]}."


def write_report(findings: Findings, directory: Path) -> Path:
    """Write report.html, report.md with its figures, and each claim's JSON file. Return the HTML file's path.

    An earlier report's files are moved to `directory`/.replaced.

    Raises:
        StylelabError: If a file cannot be written.
    """
    title = f"{'Quick run: d' if findings.is_quick_run else 'D'}o the papers reproduce on {findings.model_name}?"
    blocks = [*_compose_overview(findings), *_compose_sections(findings)]
    files = {directory / path: data for block in blocks for path, data in block.files.items()}
    files |= {claim.get_path(directory / CLAIMS_DIRECTORY): claim.to_json().encode() for claim in findings.claims}
    earlier_paths = {*directory.glob(f"{CLAIMS_DIRECTORY}/*.json"), *directory.glob(f"{FIGURES_DIRECTORY}/claim-*")}
    files[directory / MARKDOWN_NAME] = document.render_markdown(title, blocks).encode(errors="backslashreplace")
    files[directory / HTML_NAME] = document.render_html(title, blocks).encode(errors="backslashreplace")
    with Backup(directory) as backup:
        for path in earlier_paths - files.keys():
            backup.move(path)
        for path, data in files.items():
            backup.write(path, data)
    return directory / HTML_NAME


def _compose_overview(findings: Findings) -> list[Block]:
    blocks = [create_paragraph(findings.summary)]
    if findings.is_quick_run:
        caveat = "It has fewer pairs or claims than the full evaluation, or other settings. Do not cite its verdicts."
        blocks.append(create_paragraph(caveat, "This is a quick run."))
    if findings.model_name != PAPER_MODEL:
        caveat = f"DiffuseST ran on {findings.model_name}, and not on the paper's BLIP-Diffusion."
        blocks.append(create_paragraph(caveat, "These verdicts are no evidence about the paper's model."))
    blocks.append(
        create_paragraph("Dual-cLDM's authors published no weights, so its claims use stylelab's small models.")
    )
    if findings.load_errors:
        metric_names = ", ".join(findings.load_errors)
        blocks.append(
            create_paragraph(f"{metric_names} could not be loaded. Each claim names the network that it used.")
        )
    if findings.claims:
        blocks.append(_draw_forest_plot(findings))
    table_rows = [_summarize_row(row) for row in findings.rows]
    blocks.append(create_table(["source", "claim", "verdict", "effect", "95% interval", "agree"], table_rows))
    return [*blocks, create_heading(2, "Method"), *_describe_method(findings)]


def _draw_forest_plot(findings: Findings) -> Block:
    measured_rows = [(row.claim, row.verdict) for row in findings.rows if isinstance(row.claim, Claim)]
    figure = plot_forest([claim for claim, _ in measured_rows], [verdict for _, verdict in measured_rows])
    model_names = sorted({name for claim in findings.claims for name in claim.models})
    models = ", ".join(name if name == PAPER_MODEL else f"{name} (not the paper's weights)" for name in model_names)
    footer = (
        f"Models: {models or 'not recorded'}. Settings: the paper preset; each claim's section lists them. "
        "Lines: uncorrected 95% intervals. Gray: effects too small to count. Parentheses: the pairs that agree."
    )
    title = "The effect of each claim" + (" (quick run)" if findings.is_quick_run else "")
    image = add_caption(render_drawing(figure), title, footer)
    return create_image(f"{FIGURES_DIRECTORY}/forest-plot.png", encode_image(image, "PNG"), title)


def _summarize_row(row: ScorecardRow) -> list[str | Block]:
    claim = row.claim
    cells: list[str | Block] = [claim.source, create_link(claim.statement, _get_anchor(claim)), row.verdict]
    if isinstance(claim, SkippedClaim):
        return [*cells, "", "", ""]
    interval = " to ".join(map(format_log_ratio, claim.confidence_interval))
    return [*cells, format_log_ratio(claim.estimate.mean), interval, f"{claim.agreeing_count}/{len(claim.higher)}"]


def _describe_method(findings: Findings) -> list[Block]:
    method = (
        "A claim says that a metric is higher in one configuration than in another. Its effect is the mean log ratio "
        "over the pairs, shown as a percentage. Paired t tests, which allow for pairs that share an image, decide its "
        f"sign and whether it is too small to count. With Holm's correction over {_get_family_size(findings)} claims, "
        f"a corrected p-value must be at most {significance.FAMILY_ERROR_RATE}, which keeps the probability of any "
        f"false verdict at or below {significance.FALSE_VERDICT_RATE:.0%}, unless the log ratios are strongly skewed. "
        "The intervals are not corrected."
    )
    images = (
        "stylelab's evaluation set, which no included model was trained on: stylelab/samples/evaluation/credits.csv."
    )
    versions = ", ".join(map(" ".join, get_versions().items()))
    return [
        create_paragraph(method),
        create_paragraph(images, "Images and credits:"),
        create_paragraph(f"{versions}.", "Versions:"),
    ]


def _compose_sections(findings: Findings) -> list[Block]:
    rows_by_source: dict[str, list[ScorecardRow]] = {}
    for row in findings.rows:
        rows_by_source.setdefault(row.claim.source, []).append(row)
    blocks: list[Block] = []
    for source, rows in rows_by_source.items():
        blocks += [create_heading(2, source), *_compose_tables(source, findings.tables)]
        for row in rows:
            blocks += _compose_claim(row, findings)
    return blocks


def _compose_tables(source: str, measured_tables: Mapping[str, pd.DataFrame]) -> list[Block]:
    if source not in paper_tables.TABLES_BY_SOURCE:
        return [create_paragraph("The paper supports this with images, and gives no numbers to quote.")]
    blocks = [_convert_table(paper_tables.TABLES_BY_SOURCE[source], "{:g}")]
    if source in measured_tables:
        blocks.append(_convert_table(measured_tables[source], "{:.3g}"))
        blocks.append(
            create_paragraph("The two tables have different data and networks: compare orderings, not values.")
        )
    return blocks


def _convert_table(table: pd.DataFrame, number_format: str) -> Block:
    rows = [[str(name), *map(number_format.format, values)] for name, values in table.iterrows()]
    return create_table([str(table.index.name), *table.columns], rows)


def _compose_claim(row: ScorecardRow, findings: Findings) -> list[Block]:
    claim = row.claim
    blocks = [create_heading(3, claim.statement, _get_anchor(claim))]
    if row.caveat:
        blocks.append(create_paragraph(row.caveat, "Caveat:"))
    if isinstance(claim, SkippedClaim):
        return [*blocks, create_paragraph(claim.reason or "not selected", "Not run:")]
    assert row.decision is not None  # every measured claim has one
    p_value = row.decision.p_value
    p_text = f"< {MIN_REPORTED_P_VALUE}" if p_value < MIN_REPORTED_P_VALUE else f"= {p_value:.2g}"
    evidence = (
        f"{claim.evidence}. Corrected p {p_text}; the smallest effect that counts is {claim.smallest_effect:.0%}."
    )
    if row.verdict == significance.UNCLEAR:
        evidence += f" {_describe_required_sample_size(claim, _get_family_size(findings))}"
    blocks.append(create_paragraph(evidence, f"{row.verdict.capitalize()}."))
    if figure := findings.figures.get(claim.statement):
        data = encode_image(figure, "JPEG", quality=JPEG_QUALITY)
        blocks.append(create_image(f"{FIGURES_DIRECTORY}/{_get_anchor(claim)}.jpg", data, claim.statement))
    standing = f" This is {STANDING_DESCRIPTIONS[claim.standing]}." if claim.models else ""
    return [*blocks, create_paragraph(claim.setup + standing, "Settings:")]


def _describe_required_sample_size(claim: Claim, family_size: int) -> str:
    estimate = claim.estimate
    unit = claim.unit if estimate.sample_size == len(claim.higher) else "contents or styles, whichever are fewer"
    required_size = significance.compute_required_sample_size(estimate, claim.min_log_ratio, family_size)
    if required_size is None:
        return "The sample size that a verdict needs cannot be estimated from these values."
    return (
        f"At this effect and variance, a verdict needs about {required_size} {unit}, instead of {estimate.sample_size}."
    )


def _get_family_size(findings: Findings) -> int:
    return max(MEASURED_CLAIM_COUNT, len(findings.claims))


def _get_anchor(claim: Claim | SkippedClaim) -> str:
    """A statement may contain a user's text, which is not safe in a file name or a URL."""
    return f"claim-{hashlib.sha256(ascii(claim.statement).encode()).hexdigest()[:ANCHOR_HASH_LENGTH]}"
