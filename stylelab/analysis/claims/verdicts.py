"""A paper's claim as a paired comparison over several images, with a computed verdict."""

import datetime
import html
import json
import math
import re
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
from numpy.typing import ArrayLike

from stylelab.analysis.claims import significance
from stylelab.analysis.claims.catalog import (
    CATALOG,
    MEASURED_CLAIM_COUNT,
    MIN_RELATIVE_EFFECT,
    RELEASED_STATEMENTS,
    ClaimDefinition,
)
from stylelab.analysis.claims.significance import Decision, Estimate
from stylelab.analysis.plotting.image_grid import PAPER_MODEL
from stylelab.errors import SettingError, StylelabError
from stylelab.utils.environment import get_versions
from stylelab.utils.files import write_atomically

FORMAT_VERSION = 4
# Formats 1 and 2 named the model only in `setup`, as in "Model: compact (not the paper's weights). Method: ...".
LEGACY_MODEL_PATTERN = re.compile(r"Model: (.+?)(?: \(not the paper's weights\))?(?:, under custom hooks)?\.(?: |$)")
STANDING_DESCRIPTIONS = {
    "illustration": "an illustration on another model, not evidence about the paper's",
    "evidence": "on the paper's model",
}
SCORECARD_COLUMNS = ["source", "claim", "notebook", "verdict", "run", "standing", "evidence", "date", "setup"]
NOT_RUN = "not run"
MAX_STEM_LENGTH = 100


@dataclass(frozen=True)
class Claim:
    """The hypothesis that each value of `higher` exceeds the corresponding value of `lower`.

    The field names are the keys of a saved claim.

    Attributes:
        source: The paper, and its figure, table or section.
        statement: The claim as a sentence.
        measure: The metric's label.
        higher: One value per content-style pair, under the condition that is claimed to score higher.
        lower: The same, under the other condition.
        setup: The description of the model and settings.
        versions: Library versions, by package name.
        sides: The labels of the two conditions.
        pictures: The names of the images.
        date: In ISO format.
        grid_rows: The number of contents if the values are a flattened contents x styles grid; 1 for independent pairs.
        smallest_effect: The smallest relevant difference, as a fraction of the smaller value.
        among: The number of claims that the correction for multiple tests covers.
        models: The names of the models that produced the values; empty if unknown.
        pair_names: The (content, style) names of each value, which identify dependent values; empty if unknown.
        unit: What each value belongs to, in the plural.
        is_quick_run: Whether the run was smaller than a full evaluation.
    """

    source: str
    statement: str
    measure: str
    higher: Sequence[float]
    lower: Sequence[float]
    setup: str
    versions: dict[str, str]
    sides: Sequence[str] = ("the first condition", "the second condition")
    pictures: Sequence[str] = ()
    date: str = ""
    grid_rows: int = 1
    smallest_effect: float = MIN_RELATIVE_EFFECT
    among: int = 1
    models: Sequence[str] = ()
    pair_names: Sequence[Sequence[str]] = ()
    unit: str = "pairs"
    is_quick_run: bool = True

    @classmethod
    def from_groups(
        cls,
        source: str,
        statement: str,
        metric_label: str,
        groups: Mapping[str, ArrayLike],
        setup: str,
        model_names: Iterable[str] = (),
        pairs: Sequence[tuple[str, str]] = (),
        **fields: Any,
    ) -> "Claim":
        """Return a claim with today's date and library versions, which is one of the catalog's family of tests.

        Args:
            source: The paper, and its figure, table or section.
            statement: The claim as a sentence.
            metric_label: The display name of the measured quantity.
            groups: Two labeled sequences of paired values; the first is claimed to be higher.
            setup: The description of the model and settings.
            model_names: The models that produced the values.
            pairs: The (content, style) names of each value. Without them, the values count as independent.
            **fields: Other attributes.

        Raises:
            SettingError: If `groups` is not two non-empty sequences of equal length, or a value is not finite.
        """
        lengths = [np.size(values) for values in groups.values()]
        if len(groups) != 2 or lengths[0] != lengths[1] or lengths[0] == 0:
            raise SettingError(f"groups must be two non-empty sequences of equal length, not of lengths {lengths}")
        higher, lower = (np.ravel(values).astype(float).tolist() for values in groups.values())
        if not np.isfinite([higher, lower]).all():
            raise SettingError(f"{metric_label} is NaN or Inf for some pairs, so the claim cannot be tested")
        return cls(
            source,
            statement,
            metric_label,
            higher,
            lower,
            setup,
            get_versions(),
            sides=list(groups),
            pictures=list(dict.fromkeys(str(name) for pair in pairs for name in pair)),
            date=datetime.date.today().isoformat(),
            among=MEASURED_CLAIM_COUNT,
            models=sorted(set(model_names)),
            pair_names=[list(map(str, pair)) for pair in pairs],
            **fields,
        )

    @property
    def estimate(self) -> Estimate:
        """The mean log ratio of `higher` to `lower`, with a standard error that allows for shared images."""
        grid_indices = np.divmod(np.arange(len(self.higher)), len(self.higher) // self.grid_rows)
        factors = list(zip(*self.pair_names, strict=True)) or list(map(tuple, grid_indices))
        return significance.estimate_mean(significance.compute_log_ratios(self.higher, self.lower), factors)

    @property
    def confidence_interval(self) -> tuple[float, float]:
        """The uncorrected 95% interval of the mean log ratio."""
        return self.estimate.confidence_interval

    @property
    def min_log_ratio(self) -> float:
        """`smallest_effect` as a log ratio."""
        return math.log1p(self.smallest_effect)

    @property
    def agreeing_count(self) -> int:
        """The number of pairs for which `higher` exceeds `lower`."""
        return int(np.greater(self.higher, self.lower).sum())

    @property
    def verdict(self) -> str:
        """One of "holds", "fails", "no effect" and "unclear", at the strictest step of Holm's correction.

        A scorecard knows the other claims, so it may decide a claim that is "unclear" here.
        """
        return decide_claims([self], self.among)[0].verdict

    @property
    def standing(self) -> str:
        """Whether the verdict is "evidence", which requires the paper's weights, or only an "illustration"."""
        return "evidence" if set(self.models) == {PAPER_MODEL} else "illustration"

    @property
    def evidence(self) -> str:
        """The two means, the effect with its confidence interval, and the number of agreeing pairs, as text."""
        higher_label, lower_label = self.sides
        low, high = map(format_log_ratio, self.confidence_interval)
        interval = f"95% interval {low} to {high}" if len(self.higher) > 1 else "one pair gives no interval"
        return (
            f"{self.measure}: {np.mean(self.higher):.3g} for {higher_label}, "
            f"against {np.mean(self.lower):.3g} for {lower_label}. "
            f"Effect {format_log_ratio(self.estimate.mean)} ({interval}); "
            f"{self.agreeing_count} of {len(self.higher)} {self.unit} agree"
        )

    def _repr_html_(self) -> str:
        prefix = "Quick run: " if self.is_quick_run else "Verdict: "
        parts = (
            f"{prefix}{self.verdict} ({STANDING_DESCRIPTIONS[self.standing]})",
            f"{self.source}: {self.statement}",
            self.evidence,
            self.setup,
        )
        return "<p><b>{}.</b> {}<br>{}<br><small>{}</small></p>".format(*map(html.escape, parts))

    def get_path(self, directory: Path) -> Path:
        """Return the claim's file in `directory`, whose name derives from the source and the statement."""
        statement = RELEASED_STATEMENTS.get(self.statement, self.statement)  # so that a claim never has two files
        stem = re.sub(r"\W+", "-", f"{self.source} {statement}".lower())[:MAX_STEM_LENGTH].strip("-")
        return directory / f"{stem}.json"

    def to_json(self) -> str:
        """Return the text of the claim's file."""
        return json.dumps({"format": FORMAT_VERSION, **asdict(self)}) + "\n"

    def save(self, directory: Path) -> bool:
        """Write the claim to its file in `directory`, unless that file holds fuller evidence.

        Returns:
            False if the file was kept: it has more independent samples, or as many and more pairs.

        Raises:
            StylelabError: If the file cannot be written, or exists and is not a claim.
        """
        path = self.get_path(directory)
        if path.exists() and _get_evidence_size(_read_claim(path)) > _get_evidence_size(self):
            return False
        with write_atomically(path) as temporary_path:
            temporary_path.write_text(self.to_json())
        return True


class SkippedClaim(NamedTuple):
    """A claim that was not measured, and the reason."""

    source: str
    statement: str
    reason: str

    def _repr_html_(self) -> str:
        return "<p><b>Not run.</b> {}: {}<br>{}</p>".format(*map(html.escape, self))


class ScorecardRow(NamedTuple):
    """A measured claim with its decision, or a skipped one with None, and two fields of its catalog entry."""

    claim: Claim | SkippedClaim
    decision: Decision | None
    notebook: str = ""
    caveat: str = ""

    @property
    def verdict(self) -> str:
        """The decision's verdict, or "not run"."""
        return self.decision.verdict if self.decision else NOT_RUN


def decide_claims(claims: Sequence[Claim], family_size: int) -> list[Decision]:
    """Return each claim's verdict under Holm's correction over `family_size` claims, or over `claims` if more."""
    estimates, min_log_ratios = [claim.estimate for claim in claims], [claim.min_log_ratio for claim in claims]
    return significance.decide_verdicts(estimates, min_log_ratios, family_size)


def format_log_ratio(log_ratio: float) -> str:
    """Return a log ratio as a relative difference, such as "+12.5%", or an inequality beyond the clipping bound."""
    if abs(log_ratio) > significance.MAX_LOG_RATIO:
        bound = math.expm1(math.copysign(significance.MAX_LOG_RATIO, log_ratio))
        return f"{'above' if log_ratio > 0 else 'below'} {bound:+.0%}"
    return f"{math.expm1(log_ratio):+.1%}"


def read_claims(directory: Path) -> list[Claim]:
    """Return the claims saved in `directory`, or raise StylelabError if a JSON file there is not a claim."""
    return [_read_claim(path) for path in sorted(directory.glob("[!.]*.json"))]


def delete_claims(directory: Path, source: str) -> None:
    """Remove the claims of `source` from the scorecard, by moving their files to `directory`/.withdrawn."""
    for path in directory.glob("[!.]*.json"):
        if _read_claim(path).source == source:
            (directory / ".withdrawn").mkdir(exist_ok=True)
            path.replace(directory / ".withdrawn" / path.name)


def list_scorecard_rows(claims: Sequence[Claim], skipped_claims: Sequence[SkippedClaim] = ()) -> list[ScorecardRow]:
    """Decide `claims` together, and list them with the rest of the catalog, in its order.

    Claims on supplied data, such as one per baseline, replace the catalog's entry that asks for that data. Claims from
    other sources come last. `skipped_claims` give the reasons why entries were not run.
    """
    undecided_rows = {_get_identity(claim): ScorecardRow(claim, None) for claim in skipped_claims}
    decided_rows = {
        _get_identity(claim): ScorecardRow(claim, decision)
        for claim, decision in zip(claims, decide_claims(claims, MEASURED_CLAIM_COUNT), strict=True)
    }
    remaining_rows, rows = undecided_rows | decided_rows, []
    catalog_identities = set(map(_get_identity, CATALOG))
    for definition in CATALOG:
        identities = [_get_identity(definition)]
        if definition.skip_reason:
            identities += [
                key for key in remaining_rows if key[0] == definition.source and key not in catalog_identities
            ]
        matches = [remaining_rows.pop(identity) for identity in identities if identity in remaining_rows]
        placeholder = SkippedClaim(definition.source, definition.statement, definition.skip_reason)
        rows += [
            row._replace(notebook=definition.notebook, caveat=definition.caveat)
            for row in matches or [ScorecardRow(placeholder, None)]
        ]
    return [*rows, *remaining_rows.values()]


def build_scorecard(claims: Sequence[Claim]) -> tuple[pd.DataFrame, pd.DataFrame]:
    """Tabulate verdicts, with Holm's correction over all claims.

    Returns:
        The scorecard, with a row for each claim in the catalog or in `claims`, and the numbered setups that it cites.
    """
    setup_numbers: dict[tuple[str, str, str], int] = {}
    records = []
    for row in list_scorecard_rows(claims):
        claim = row.claim
        record: dict[str, object] = dict.fromkeys(SCORECARD_COLUMNS, "")
        record.update(source=claim.source, claim=claim.statement, notebook=row.notebook, verdict=row.verdict)
        if isinstance(claim, SkippedClaim):
            record.update(evidence=claim.reason)
        else:
            setup = claim.setup, ", ".join(claim.pictures), ", ".join(map(" ".join, claim.versions.items()))
            record.update(run="quick" if claim.is_quick_run else "full", standing=claim.standing, date=claim.date)
            record.update(evidence=claim.evidence, setup=setup_numbers.setdefault(setup, len(setup_numbers) + 1))
        records.append(record)
    setups = pd.DataFrame(list(setup_numbers), list(setup_numbers.values()), ["settings", "images", "versions"])
    return pd.DataFrame(records).set_index("source"), setups.rename_axis("setup")


def _read_claim(path: Path) -> Claim:
    try:
        fields = json.loads(path.read_bytes())
        if fields.pop("format") in (1, 2):
            fields["models"] = LEGACY_MODEL_PATTERN.findall(fields["setup"])  # empty after a custom footer
        current_statements = {released: current for current, released in RELEASED_STATEMENTS.items()}
        return Claim(**fields | {"statement": current_statements.get(fields["statement"], fields["statement"])})
    except (ValueError, TypeError, AttributeError, KeyError) as error:
        raise StylelabError(f"{path} is not a saved claim; delete it and run its notebook again") from error


def _get_identity(claim: Claim | SkippedClaim | ClaimDefinition) -> tuple[str, str]:
    return claim.source, claim.statement


def _get_evidence_size(claim: Claim) -> tuple[int, int]:
    return claim.estimate.sample_size, len(claim.higher)
