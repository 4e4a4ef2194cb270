"""The Dual-cLDM report's experiments: the grid of guidance scales, and a metric for each failure mode."""

from collections.abc import Mapping
from itertools import batched
from typing import Any

import pandas as pd

from stylelab.analysis.claims import catalog
from stylelab.analysis.plotting.image_grid import ImageGrid
from stylelab.models.base import Model
from stylelab.notebook.lab import Lab
from stylelab.utils.files import PathLike

STYLE_SCALES: tuple[float, ...] = (0.15, 0.5, 1, 3, 5)
CONTENT_SCALES: tuple[float, ...] = (0.25, 0.5, 1, 2, 4)
SCALE_GRID = [
    [{"content_scale": content, "style_scale": style} for style in STYLE_SCALES] for content in CONTENT_SCALES
]
GRID_CELL_SIZE = 176

# Section 5.6's failure modes, which are also the names of their claims.
FAILURE_MODES = ("over-stylization", "content-distortion", "under-stylization", "inconsistent-style")


def create_scale_grid(lab: Lab, content: str, style: str, model: Model | PathLike | None = None) -> ImageGrid:
    """Return a grid with one column per style scale and one row per content scale, all from the same noise.

    A smoke test draws two scales of each kind: one below 1, and one above.
    """
    stride = slice(1, None, 2) if lab.profile.is_smoke_test else slice(None)
    inputs = map(lab.load_image, (content, style))
    variants = [{"model": model or lab.model, **scales} for row in SCALE_GRID[stride] for scales in row[stride]]
    (results,) = lab.stylize_pairs([(content, style)], variants)
    rows = [[next(inputs, None), *row] for row in batched(results, len(STYLE_SCALES[stride]), strict=True)]
    column_labels = ["content and style", *(f"style scale {scale}" for scale in STYLE_SCALES[stride])]
    return ImageGrid(
        rows, column_labels, [f"content scale {scale}" for scale in CONTENT_SCALES[stride]], GRID_CELL_SIZE
    )


def score_failure_modes(lab: Lab, variants: Mapping[str, Mapping[str, Any]]) -> pd.DataFrame:
    """Return one row per (variant, pair) and one column per failure mode; higher is worse.

    `variants` maps each variant's name to its `stylize` overrides.
    """
    evaluator, tables = lab.claim_evaluator, {}
    metrics = {failure_mode: catalog.get_definition(failure_mode).metric for failure_mode in FAILURE_MODES}
    for variant, overrides in lab.track_progress(list(variants.items()), "scoring"):
        with evaluator.frozen():
            # These measurements hold every metric, and the claims reuse them.
            condition = catalog.Condition(variant, overrides)
            measurements = evaluator.plan_condition(condition, catalog.PATCHINESS, lab.pairs)
            evaluator.run_measurements(measurements)
        columns = {
            f"{failure_mode}: {evaluator.get_metric_label(metric)}": evaluator.get_values(measurements, metric)
            for failure_mode, metric in metrics.items()
        }
        tables[variant] = pd.DataFrame(columns, [" + ".join(map(str, pair)) for pair in lab.pairs])
    return pd.concat(tables, names=["variant", "pair"])
