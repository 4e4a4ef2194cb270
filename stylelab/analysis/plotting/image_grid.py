"""Labeled image grids, captions, and the footer that describes a figure's model and settings."""

import io
import textwrap
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

import matplotlib
import numpy as np
from matplotlib.figure import Figure
from PIL import Image, ImageChops, ImageDraw, ImageFont

from stylelab.pipeline.settings import Settings
from stylelab.utils import image_io

FONT_DIRECTORY = Path(matplotlib.get_data_path()) / "fonts" / "ttf"
PADDING, CELL_SIZE, ROW_LABEL_WIDTH, MIN_CAPTION_WIDTH = 4, 224, 130, 480
CHARACTER_WIDTH, BOLD_CHARACTER_WIDTH = 0.57, 0.64  # averages, as fractions of the font size
DIFFERENCE_GAIN = 6
PAPER_MODEL = "blip-diffusion"

Row = Sequence[Image.Image | None]  # None is an empty cell


def describe_setup(
    model: str,
    settings: Settings,
    prefix: str = "Unless labeled otherwise",
    hooked: bool = False,
    swept_settings: Sequence[str] = (),
) -> str:
    """Return a figure footer: the model, the method, size, steps, float arguments and all non-default settings.

    Args:
        model: The model's name.
        settings: The resolved settings.
        prefix: The text before the list of settings.
        hooked: Whether the model had custom hooks.
        swept_settings: The settings whose values the figure itself shows. They are listed as swept.
    """
    float_arguments = [name for name, value in settings.method_arguments.items() if isinstance(value, float)]
    names = [
        name
        for name in dict.fromkeys(["size", "steps", *float_arguments, *settings.non_default_values])
        if name in settings and name not in swept_settings
    ]
    values = ", ".join([*(f"{name} {settings[name]}" for name in names), *(f"{name} swept" for name in swept_settings)])
    return f"{describe_models([model], hooked)}. Method: {settings.method}. {prefix}: {values}."


def describe_models(models: Sequence[str], hooked: bool) -> str:
    """Return a footer's list of model names, which says which of them do not have the paper's weights."""
    other_models = ", ".join(model for model in models if model != PAPER_MODEL)
    groups = [
        PAPER_MODEL if PAPER_MODEL in models else "",
        other_models and f"{other_models} (not the paper's weights)",
    ]
    return f"Model: {'; '.join(filter(None, groups))}{', under custom hooks' if hooked else ''}"


class ImageGrid(NamedTuple):
    """The arguments of `draw_grid`, kept so that the grid can be drawn both for display and at full resolution."""

    rows: Sequence[Row]
    column_labels: Sequence[str] = ()
    row_labels: Sequence[str] = ()
    cell_size: int = CELL_SIZE

    def draw(self) -> Image.Image:
        """Return the grid as an RGB image."""
        return draw_grid(*self)

    def draw_full_resolution(self) -> Image.Image:
        """Return the grid with cells as large as its largest image."""
        return self._replace(cell_size=max(max(image.size) for row in self.rows for image in row if image)).draw()


Drawing = Image.Image | ImageGrid | Figure


def render_drawing(drawing: Drawing) -> Image.Image:
    """Return a matplotlib figure, an image grid or an image as a PIL image."""
    if isinstance(drawing, Figure):
        buffer = io.BytesIO()
        drawing.savefig(buffer, format="png", dpi=100)
        return Image.open(buffer).convert("RGB")
    return drawing.draw() if isinstance(drawing, ImageGrid) else drawing


def encode_image(image: Image.Image, image_format: str, **save_options: Any) -> bytes:
    """Return the bytes that `image.save` would write."""
    buffer = io.BytesIO()
    image.save(buffer, image_format, **save_options)
    return buffer.getvalue()


def render_difference(first: Image.Image, second: Image.Image) -> Image.Image:
    """Return the absolute difference in grayscale, times `DIFFERENCE_GAIN`, labeled with the mean absolute error."""
    difference = ImageChops.difference(first, second)
    canvas = difference.convert("L").point(lambda value: DIFFERENCE_GAIN * value).convert("RGB")
    label = _TextBlock(
        f"MAE {np.asarray(difference).mean():.1f} / 255", canvas.width, max(canvas.width // 16, 8), bold=True
    )
    canvas.paste("black", (0, 0, canvas.width, label.height))
    label.draw(canvas, PADDING, 0, "yellow")
    return canvas


def fit_to_cell(image: Image.Image, cell_size: int = CELL_SIZE) -> Image.Image:
    """Return `image` in RGB, resized so that its longer edge is `cell_size` pixels."""
    scale = cell_size / max(image.size)
    size = max(round(scale * image.width), 1), max(round(scale * image.height), 1)
    return image_io.read_image(image_io.resize_image(image, size))


def concatenate_images(images: Sequence[Image.Image]) -> Image.Image:
    """Return `images` joined from left to right, top-aligned on a white background."""
    canvas = Image.new("RGB", (sum(image.width for image in images), max(image.height for image in images)), "white")
    for index, image in enumerate(images):
        canvas.paste(image, (sum(previous.width for previous in images[:index]), 0))
    return canvas


def draw_grid(
    rows: Sequence[Row], column_labels: Sequence[str] = (), row_labels: Sequence[str] = (), cell_size: int = CELL_SIZE
) -> Image.Image:
    """Draw images in a grid, each resized to fit its cell without cropping.

    Args:
        rows: The images of each row. None leaves a cell empty.
        column_labels: Literal text above each column.
        row_labels: Literal text to the left of each row.
        cell_size: The width and maximum height of an image, in pixels.
    """
    left_margin, column_stride = PADDING + (ROW_LABEL_WIDTH if row_labels else 0), cell_size + PADDING
    column_headers = [_TextBlock(label, cell_size, font_size=14) for label in column_labels]
    row_headers = [_TextBlock(label, ROW_LABEL_WIDTH, font_size=14) for label in row_labels]
    resized_rows = [[image and fit_to_cell(image, cell_size) for image in row] for row in rows]
    row_heights = [max((image.height for image in row if image), default=cell_size) + PADDING for row in resized_rows]
    for index, header in enumerate(row_headers[: len(rows)]):
        row_heights[index] = max(row_heights[index], header.height)  # a panorama can be shorter than its label
    y = max((header.height for header in column_headers), default=PADDING)
    canvas = Image.new("RGB", (left_margin + max(map(len, rows)) * column_stride, y + sum(row_heights)), "white")
    for column, header in enumerate(column_headers):
        header.draw(canvas, left_margin + column * column_stride, y - header.height)
    for index, (row, height) in enumerate(zip(resized_rows, row_heights, strict=True)):
        if row_headers:
            row_headers[index].draw(canvas, PADDING, y + (height - row_headers[index].height) // 2)
        for column, image in enumerate(row):
            if image:
                x = left_margin + column * column_stride + (cell_size - image.width) // 2
                canvas.paste(image, (x, y + (height - PADDING - image.height) // 2))
        y += height
    return canvas


def add_caption(image: Image.Image, title: str, footer: str) -> Image.Image:
    """Return a copy of `image` with `title` above it and `footer` below it. Either may be empty."""
    width = max(image.width, MIN_CAPTION_WIDTH)
    title_block = _TextBlock(title, width, font_size=17, bold=True)
    footer_block = _TextBlock(footer, width, font_size=12)
    canvas = Image.new("RGB", (width, title_block.height + image.height + footer_block.height), "white")
    title_block.draw(canvas, PADDING, 0)
    canvas.paste(image, (0, title_block.height))
    footer_block.draw(canvas, PADDING, title_block.height + image.height, "#555555")
    return canvas


class _TextBlock:
    """Text wrapped to `width` pixels. Its `height` is 0 if it is empty."""

    def __init__(self, text: str, width: int, font_size: int, bold: bool = False) -> None:
        self.font = ImageFont.truetype(
            FONT_DIRECTORY / ("DejaVuSans-Bold.ttf" if bold else "DejaVuSans.ttf"), font_size
        )
        line_length = max(int(width / (font_size * (BOLD_CHARACTER_WIDTH if bold else CHARACTER_WIDTH))), 4)
        self.lines = [line for paragraph in text.splitlines() for line in textwrap.wrap(paragraph, line_length)]
        self.line_height = font_size + 4
        self.height = len(self.lines) * self.line_height + (2 * PADDING if self.lines else 0)

    def draw(self, canvas: Image.Image, x: int, y: int, color: str = "black") -> None:
        for index, line in enumerate(self.lines):
            ImageDraw.Draw(canvas).text((x, y + PADDING + index * self.line_height), line, color, self.font)
