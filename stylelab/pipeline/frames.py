"""Finds the frame around a painting that was photographed from the front."""

import itertools
from typing import NamedTuple

import numpy as np
from PIL import Image, ImageStat

# Frames are detected in a square thumbnail. A line is one of its rows or columns, counted from the nearest border.
THUMBNAIL_SIZE = 192
MIN_DEPTH, MAX_DEPTH = 6, 56  # in lines: the range of a frame's inner edge
BORDER_LINES = MAX_DEPTH + 2  # enough for the central difference at the line MAX_DEPTH
SIDE_COUNT = 4
CENTRAL_SPAN = slice(MAX_DEPTH, -MAX_DEPTH)  # the part of a line that cannot cross the two adjacent sides
MIN_EDGE_CONTRAST = 8  # in 8-bit pixel values
MIN_EDGE_ANISOTROPY = 2  # the gradient across an edge, relative to that along it
MIN_EDGE_COVERAGE = 0.55  # the fraction of a line that the edge must cover
MOLDING_LINES = 4  # outside the edge; their mean color must be the same on all four sides
MAX_COLOR_RANGE = 55  # in 8-bit pixel values, which allows for uneven light
MAX_MOLDING_VARIATION = 18  # along one side, in 8-bit pixel values
MAX_OVERSHOOT_COVERAGE = 0.5  # past the corners, where the lines of a grid continue and a frame's edges end
MIN_PAINTING_STD = 10  # in 8-bit pixel values
MAX_EDGES_PER_SIDE = 6  # the innermost ones, whose combinations are tried
EDGE_INSET = 3  # lines in which the frame and the painting blend


class _Edge(NamedTuple):
    depth: int
    molding_color: np.ndarray
    is_edge_pixel: np.ndarray


def crop_frame(style: Image.Image) -> Image.Image:
    """Crop `style` to the innermost rectangle whose four straight edges border a band of one color, if it has one."""
    thumbnail = np.asarray(style.resize((THUMBNAIL_SIZE, THUMBNAIL_SIZE), Image.Resampling.BOX), np.float32)
    edges_by_side = [_find_edges(np.rot90(thumbnail, side)) for side in range(SIDE_COUNT)]
    frames = [edges for edges in itertools.product(*edges_by_side) if _is_frame(edges)]
    if not frames:
        return style
    innermost_frame = max(frames, key=lambda edges: sum(edge.depth for edge in edges))
    insets = [(edge.depth + EDGE_INSET) / THUMBNAIL_SIZE for edge in innermost_frame]
    top, bottom = (round(inset * style.height) for inset in insets[0::2])
    right, left = (round(inset * style.width) for inset in insets[1::2])
    painting = style.crop((left, top, style.width - right, style.height - bottom))
    is_uniform_shape = max(ImageStat.Stat(painting).stddev) < MIN_PAINTING_STD
    return style if is_uniform_shape else painting


def _find_edges(thumbnail: np.ndarray) -> list[_Edge]:
    """Return the straight horizontal edges near the top that have a uniform band above them, innermost last."""
    # The channels come first, since NumPy is slow to reduce a short last axis.
    border = np.moveaxis(thumbnail[:BORDER_LINES], 2, 0).copy()
    across, along = (np.abs(gradient).max(0) for gradient in np.gradient(border, axis=(1, 2)))
    is_edge_pixel = across > np.maximum(MIN_EDGE_CONTRAST / 2, MIN_EDGE_ANISOTROPY * along)
    coverage = is_edge_pixel[:, CENTRAL_SPAN].mean(1)
    edges = []
    for depth in range(MIN_DEPTH, MAX_DEPTH):
        if coverage[depth] >= MIN_EDGE_COVERAGE > coverage[depth + 1]:
            molding = thumbnail[depth - MOLDING_LINES - 1 : depth - 1, CENTRAL_SPAN].mean(0)
            if molding.std(0).max() <= MAX_MOLDING_VARIATION:
                edges.append(_Edge(depth, molding.mean(0), is_edge_pixel[depth]))
    return edges[-MAX_EDGES_PER_SIDE:]


def _is_frame(edges: tuple[_Edge, ...]) -> bool:
    """`edges` holds one edge per side, clockwise."""
    if np.ptp([edge.molding_color for edge in edges], axis=0).max() > MAX_COLOR_RANGE:
        return False
    for side, edge in enumerate(edges):
        start, stop = edges[side - 1].depth, THUMBNAIL_SIZE - edges[(side + 1) % SIDE_COUNT].depth
        overshoot = np.concatenate([edge.is_edge_pixel[:start], edge.is_edge_pixel[stop:]])
        if edge.is_edge_pixel[start:stop].mean() < MIN_EDGE_COVERAGE or overshoot.mean() > MAX_OVERSHOOT_COVERAGE:
            return False
    return True
