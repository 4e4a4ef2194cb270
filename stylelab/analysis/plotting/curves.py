"""Plots labeled points and curves with error bars. All text is literal, even if it contains dollar signs."""

import math
from collections.abc import Iterable, Mapping, Sequence
from itertools import cycle
from typing import Any, NamedTuple

from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.lines import Line2D
from matplotlib.text import Annotation
from matplotlib.transforms import Bbox

MARKERS = "sD^ovP*X"
FIGURE_INCHES = (8, 4.8)
LEGEND_COLUMN_CHARACTERS, LEGEND_ROW_INCHES = 80, 0.22
LEGEND_HANDLE_CHARACTERS = 8
POINTS_PER_INCH = 72
LABEL_SIZE, MARKER_SIZE = 8, 6  # in points
# The offsets of a label's center from its point, in points, in order of preference.
LABEL_OFFSETS = ((10, 8), (-10, -9), (0, 10), (0, -11), (15, 0), (-15, 0), (-10, 8), (10, -9), (0, 20), (0, -21))


class Point(NamedTuple):
    """One point of a curve.

    Attributes:
        x: A number, a category, or None for a horizontal line at `y`.
        y: A number.
        x_margin: The half-width of the horizontal error bar, or NaN for none.
        y_margin: The same, for the vertical one.
        label: The text beside the point.
    """

    x: float | str | None
    y: float
    x_margin: float = math.nan
    y_margin: float = math.nan
    label: str = ""


def plot_curves(
    curves: Mapping[str, Sequence[Point]], x_label: str, y_label: str, y_min: float | None = None
) -> Figure:
    """Return a figure that joins the points of each curve in their order, with a legend below it.

    Args:
        curves: The points of each curve, by its name in the legend.
        x_label: The label of the x axis.
        y_label: The label of the y axis.
        y_min: The lower limit of the y axis; by default, it fits the points.
    """
    legend_column_count = max(
        LEGEND_COLUMN_CHARACTERS // max(len(name) + LEGEND_HANDLE_CHARACTERS for name in curves), 1
    )
    legend_height = LEGEND_ROW_INCHES * math.ceil(len(curves) / legend_column_count)
    figure = Figure(figsize=(FIGURE_INCHES[0], FIGURE_INCHES[1] + legend_height), layout="constrained")
    axes = figure.add_subplot()
    axes.set_xlabel(x_label, parse_math=False)
    axes.set_ylabel(y_label, parse_math=False)
    axes.margins(0.1)  # for the labels of the outermost points
    axes.grid(alpha=0.2)
    positions = _assign_category_positions(axes, [point.x for points in curves.values() for point in points])
    handles = []
    for index, (points, marker) in enumerate(zip(curves.values(), cycle(MARKERS))):
        positioned_points = [point._replace(x=positions.get(point.x, point.x)) for point in points]
        handles.append(_draw_curve(axes, positioned_points, f"C{index}", marker))
    if y_min is not None:
        axes.update_datalim([(0, y_min)], updatex=False)  # so that the top margin is a fraction of the final range
        axes.autoscale()
        axes.set_ylim(bottom=y_min)
    names = [name if any(map(_is_drawable, points)) else f"{name} (no value)" for name, points in curves.items()]
    legend = figure.legend(handles, names, loc="outside lower center", ncols=legend_column_count, frameon=False)
    for text in legend.get_texts():
        text.set_parse_math(False)
    _separate_labels(figure, axes)
    return figure


def _is_drawable(point: Point) -> bool:
    return all(math.isfinite(value) for value in (point.x, point.y) if isinstance(value, float))


def _assign_category_positions(axes: Axes, x_values: Iterable[Any]) -> dict[Any, int]:
    """If any value is not a number, give each one a tick, and return their positions."""
    categories = list(dict.fromkeys(x for x in x_values if x is not None))
    if not any(isinstance(x, str | bool) for x in categories):
        return {}
    axes.set_xticks(range(len(categories)), list(map(str, categories)), parse_math=False)
    return {category: index for index, category in enumerate(categories)}


def _draw_curve(axes: Axes, points: Sequence[Point], color: str, marker: str) -> Line2D:
    """Return a line that represents the curve in the legend."""
    lines = [axes.axhline(point.y, color=color, linestyle="--") for point in points if point.x is None]
    located_points = [point for point in points if point.x is not None]
    if not located_points:
        return lines[0]
    x, y, x_margins, y_margins, labels = zip(*located_points, strict=True)
    axes.errorbar(x, y, y_margins, x_margins, fmt="none", color=color, elinewidth=0.7, alpha=0.4)
    (line,) = axes.plot(
        x, y, color=color, marker=marker, markersize=MARKER_SIZE, linestyle="-" if len(x) > 1 else "none", zorder=3
    )
    for label, position in zip(labels, zip(x, y, strict=True), strict=True):
        if label and _is_drawable(Point(*position)):
            text_options: dict[str, Any] = {"ha": "center", "va": "center", "size": LABEL_SIZE, "parse_math": False}
            axes.annotate(label, position, LABEL_OFFSETS[0], textcoords="offset points", color=color, **text_options)
    return line


def _separate_labels(figure: Figure, axes: Axes) -> None:
    """Give each label the offset at which it overlaps the fewest markers and labels, and is closest to its point."""
    labels = [text for text in axes.texts if isinstance(text, Annotation)]
    if not labels:
        return
    figure.draw_without_rendering()  # fixes the axis limits and the layout
    marker_radius = figure.dpi * MARKER_SIZE / 2 / POINTS_PER_INCH
    centers = axes.transData.transform([label.xy for label in labels])
    obstacles = [Bbox([center, center]).padded(marker_radius) for center in centers]
    for label, center in zip(labels, centers, strict=True):
        costs = []
        for offset in LABEL_OFFSETS:
            label.set_position(offset)
            box = label.get_window_extent().padded(1)
            label_center = box.get_points().mean(0)
            closer_point_count = sum(
                math.dist(label_center, other) < math.dist(label_center, center) for other in centers
            )
            costs.append((box.count_overlaps(obstacles), closer_point_count))
        label.set_position(LABEL_OFFSETS[costs.index(min(costs))])
        obstacles.append(label.get_window_extent())
