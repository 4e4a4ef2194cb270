"""Displays the scorecard in a notebook: a report of `stylelab reproduce`, and the notebooks' quick runs."""

import html
from pathlib import Path
from typing import Any, NamedTuple

from stylelab.analysis.claims.verdicts import NOT_RUN, build_scorecard, read_claims
from stylelab.experiments.reproduction.forest_plot import VERDICT_COLORS
from stylelab.experiments.reproduction.report import HTML_NAME
from stylelab.notebook.lab import Lab
from stylelab.notebook.profiles import REPORT_DIRECTORY_NAME, Profile
from stylelab.utils.source_hash import PACKAGE_DIRECTORY

COMMITTED_REPORT_PATH = PACKAGE_DIRECTORY.parent / "figures" / "compact" / REPORT_DIRECTORY_NAME / HTML_NAME
QUICK_RUN_COLUMNS = ["claim", "verdict", "standing", "evidence", "setup"]


class ReportView(NamedTuple):
    """A sentence that says which report this is, and the report's file, if any. A notebook displays both."""

    description: str
    path: Path | None = None

    def _repr_html_(self) -> str:
        return f"<p><b>{html.escape(self.description)}</b></p>{self.path.read_text('utf-8') if self.path else ''}"


def find_report(profile: Profile) -> ReportView:
    """Return the reader's full report for `profile`, or else the repository's, or else a view without a report."""
    custom_path = profile.report_directory / HTML_NAME
    if custom_path.is_file():
        return ReportView(f"Your report: {custom_path}", custom_path)
    instruction = (
        f"To make your own, run: stylelab reproduce --profile {profile.name} -o {profile.report_directory.absolute()}"
    )
    if COMMITTED_REPORT_PATH.is_file():
        return ReportView(f"The repository's report, on the compact model. {instruction}", COMMITTED_REPORT_PATH)
    return ReportView(f"This installation has no full report. {instruction}")


def tabulate_quick_runs(lab: Lab) -> list[Any]:
    """Return objects to display: how many claims the notebooks have saved, and if any, their verdicts and setups."""
    scorecard, setups = build_scorecard(read_claims(lab.claims_directory))
    verdicts = scorecard.loc[scorecard["verdict"] != NOT_RUN, QUICK_RUN_COLUMNS].reset_index()
    count = f"{len(verdicts)} of {len(scorecard)} claims are saved under the profile {lab.profile.name}."
    summary = ReportView(f"{count} Notebooks 02 to 07 and 11 measure and save them.")
    if verdicts.empty:
        return [summary]
    verdicts.index += 1
    table = lab.add_table("scorecard-1", "The notebooks' claims", verdicts, "Each applies to the model in its setup.")
    table.map(lambda verdict: f"background: {VERDICT_COLORS[verdict]}; color: white", subset="verdict")
    return [summary, table, lab.add_table("scorecard-2", "Setups", setups, "Each names both compared configurations.")]
