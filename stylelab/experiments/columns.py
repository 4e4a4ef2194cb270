"""Describes the numeric columns of a comparison table."""

from collections import Counter
from typing import Literal, NamedTuple

from stylelab.analysis.scoring import Scorer


class Column(NamedTuple):
    """One numeric column.

    Attributes:
        role: Its identifier in options, such as "style_loss".
        label: Its full name, which includes a metric's network.
        short_label: Its header in LaTeX.
        better: Which values are better, or None for a custom metric.
    """

    role: str
    label: str
    short_label: str
    better: Literal["higher", "lower"] | None = "lower"

    @property
    def arrow(self) -> str:
        """A suffix for the header, which points toward better values."""
        return {"higher": " ↑", "lower": " ↓", None: ""}[self.better]


TIME_COLUMN = Column("time", "time per image (s)", "Time (s)")
MEMORY_COLUMN = Column("memory", "peak memory (GB)", "Memory (GB)")


def list_columns(scorer: Scorer, has_timing: bool) -> list[Column]:
    """Return the columns of `scorer`'s metrics, and those of time and memory if `has_timing`."""
    columns = [
        Column(role, metric.label, metric.short_label, "higher" if metric.is_similarity else "lower")
        for role, metric in scorer.metrics.items()
    ]
    columns += [Column(name, name, name, better=None) for name in scorer.custom_metrics]
    if scorer.art_fid_label:
        columns.append(Column("artfid", scorer.art_fid_label, scorer.art_fid_label))
    if has_timing:
        columns += [TIME_COLUMN, MEMORY_COLUMN]
    # The same loss on two networks needs its full label.
    counts = Counter(column.short_label for column in columns)
    return [
        column if counts[column.short_label] == 1 else column._replace(short_label=column.label) for column in columns
    ]
