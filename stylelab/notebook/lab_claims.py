"""Labels the claims that a notebook measures, and saves them for the scorecard."""

import logging
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

from stylelab.analysis.claims import catalog
from stylelab.analysis.claims.verdicts import Claim
from stylelab.samples import evaluation_set

if TYPE_CHECKING:
    from stylelab.experiments.report import Comparison
    from stylelab.notebook.lab import Lab

log = logging.getLogger(__name__)


def record_comparison_claims(lab: "Lab", comparison: "Comparison") -> list[Claim]:
    """Save and return Table 1's claims for the row "DiffuseST" of `comparison` against each of its other rows.

    A claim whose metric the comparison lacks is omitted, as the table's notes say.
    """
    labels, claims = comparison.scorer.labels, []
    other_methods = [method for method in comparison.results if method != catalog.DEFAULT.label]
    for other_method in other_methods:
        for definition in catalog.define_table_1_claims(catalog.Condition(other_method, {})):
            if definition.metric not in labels:
                continue
            methods, metric_label = [condition.label for condition in definition.conditions], labels[definition.metric]
            claim = Claim.from_groups(
                definition.source,
                definition.statement,
                metric_label,
                {method: comparison.get_score_matrix(method, metric_label) for method in methods},
                setup=" ".join(f"[{method}] {comparison.setups[method]}" for method in methods),
                model_names=[lab.model.name],
                pairs=comparison.grid.pairs,
                smallest_effect=definition.smallest_effect,
                is_quick_run=is_quick_run(len(comparison.grid.pairs)),
            )
            claims.append(save_claim(lab, claim))
    return claims


def is_quick_run(pair_count: int) -> bool:
    """Whether `pair_count` is below that of the evaluation set."""
    return pair_count < evaluation_set.PAIR_COUNT


def save_claim(lab: "Lab", claim: Claim) -> Claim:
    """Save `claim` for the scorecard, or warn that fuller evidence is kept instead. Return `claim`."""
    if not claim.save(lab.claims_directory):
        log.warning("not saved: %s has fuller evidence for this claim", claim.get_path(lab.claims_directory))
    return claim


def describe_overrides(overrides: Mapping[str, Any]) -> str:
    """Return a label for one side of a claim, such as "alpha 0.8, style_layers 4-8"."""

    def format_value(value: Any) -> str:
        return f"{value[0]}-{value[-1]}" if isinstance(value, range) else getattr(value, "__name__", str(value))

    return ", ".join(f"{name} {format_value(value)}" for name, value in overrides.items()) or "the default settings"
