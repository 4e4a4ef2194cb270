"""Saves a notebook's figures and tables, each with a title and a footer that names its model and settings."""

import html
import textwrap
from pathlib import Path
from typing import Any

import pandas as pd
from matplotlib.figure import Figure
from PIL import Image, ImageOps

from stylelab.analysis.plotting.image_grid import Drawing, ImageGrid, add_caption, render_drawing
from stylelab.errors import SettingError
from stylelab.utils.files import PathLike, write_atomically

JPEG_QUALITY, EXPORT_DPI = 90, 300
FOOTER_PIXELS_PER_CHARACTER = 7  # in `add_caption`
MAX_PADDED_WIDTH = 1200  # px; a longer footer wraps instead
FOOTER_CHARACTERS_PER_INCH = 16
LONG_TEXT_LENGTH = 40  # a table column with a longer string is left-aligned and widened
LONG_TEXT_CSS = "text-align: left; min-width: 12em"


def render_figure(drawing: Drawing, title: str, footer: str) -> Image.Image:
    """Return `drawing` as a captioned image, with a right margin if that lets `footer` fit on one line."""
    image, footer_width = render_drawing(drawing), FOOTER_PIXELS_PER_CHARACTER * len(footer)
    margin = footer_width - image.width if image.width < footer_width <= MAX_PADDED_WIDTH else 0
    return add_caption(ImageOps.expand(image.convert("RGB"), (0, 0, margin, 0), "white"), title, footer)


class FigureStore:
    """Writes figures and tables to `directory`, and keeps each figure's source for export at full resolution."""

    def __init__(self, directory: Path) -> None:
        self.directory, self._figures = directory, dict[str, tuple[Drawing, str, str]]()

    def add_figure(self, name: str, title: str, drawing: Drawing, footer: str) -> Image.Image:
        """Render and caption `drawing`, write it to NAME.jpg, and return the image."""
        self._figures[name] = drawing, title, footer
        image = render_figure(drawing, title, footer)
        with write_atomically(self.directory / f"{name}.jpg") as temporary_path:
            image.save(temporary_path, quality=JPEG_QUALITY, comment=title)
        return image

    def add_table(self, name: str, title: str, table: pd.DataFrame, footer: str) -> Any:
        """Write `table` to NAME.md, and return a captioned pandas `Styler`."""
        with write_atomically(self.directory / f"{name}.md") as temporary_path:
            temporary_path.write_text(f"### {title}\n\n{table.to_markdown(floatfmt='.3g')}\n\n{footer}\n", "utf-8")
        styler = table.style.format(precision=3, escape="html")
        styler = styler.format_index(escape="html").format_index(escape="html", axis=1)
        column_styles = {
            column: [{"selector": "", "props": LONG_TEXT_CSS}]
            for column in table
            if any(isinstance(value, str) and len(value) > LONG_TEXT_LENGTH for value in table[column])
        }
        return styler.set_table_styles(column_styles).set_caption(html.escape(f"{title}. {footer}"))

    def export_figure(self, path: PathLike, name: str | None = None) -> Path:
        """Write the figure `name`, by default the latest, at full resolution. See `Lab.save`."""
        path, name = Path(path), name or next(reversed(self._figures), "")
        if path.suffix.lower() not in (".png", ".pdf"):
            raise SettingError(f"path must end in .png or .pdf, not {path.name!r}")
        if name not in self._figures:
            raise SettingError(f"no figure is named {name!r}; available: {', '.join(self._figures) or 'none'}")
        drawing, title, footer = self._figures[name]
        with write_atomically(path) as temporary_path:
            if isinstance(drawing, Figure):
                _save_plot(drawing, title, footer, temporary_path)
            else:
                image = drawing.draw_full_resolution() if isinstance(drawing, ImageGrid) else drawing
                render_figure(image, title, footer).save(
                    temporary_path, dpi=(EXPORT_DPI, EXPORT_DPI), quality=98, subsampling=0
                )
        return path


def _save_plot(figure: Figure, title: str, footer: str, path: Path) -> None:
    wrapped_footer = textwrap.fill(footer, int(FOOTER_CHARACTERS_PER_INCH * figure.get_figwidth()))
    captions = [
        figure.text(0, 1.01, title, weight="bold", va="bottom", parse_math=False),
        figure.text(0, -0.01, wrapped_footer, size=8, va="top", parse_math=False),
    ]
    figure.savefig(path, dpi=EXPORT_DPI, bbox_inches="tight")
    for caption in captions:
        caption.remove()
