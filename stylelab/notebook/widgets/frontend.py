"""The base class and image encodings of the widgets that have a JavaScript front end."""

import base64
import io
from pathlib import Path

import anywidget
from PIL import Image

from stylelab.analysis.plotting.image_grid import encode_image

STATIC_DIRECTORY = Path(__file__).with_name("static")


def read_script(name: str) -> str:
    """Return the source of static/NAME.js."""
    return (STATIC_DIRECTORY / f"{name}.js").read_text("utf-8")


class FrontendWidget(anywidget.AnyWidget):
    """An anywidget with stylelab's stylesheet. A subclass sets `_esm`."""

    _css = (STATIC_DIRECTORY / "widgets.css").read_text("utf-8")


def encode_png(image: Image.Image) -> bytes:
    """Return `image` as PNG, at the fastest compression level."""
    return encode_image(image, "PNG", compress_level=1)


def encode_data_url(image: Image.Image) -> str:
    """Return `image` as a PNG data URL."""
    return f"data:image/png;base64,{base64.b64encode(encode_png(image)).decode()}"


def decode_data_url(url: str) -> io.BytesIO:
    """Return the payload of a base64 data URL as a file."""
    return io.BytesIO(base64.b64decode(url.partition(",")[2]))
