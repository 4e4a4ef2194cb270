"""The explorer's output: a before/after slider, a mask brush, a download link and the history."""

import traitlets
from PIL import Image

from stylelab.analysis.plotting.image_grid import fit_to_cell
from stylelab.notebook.widgets.frontend import FrontendWidget, encode_data_url, read_script

MAX_DISPLAY_SIZE = 1024


class ResultViewer(FrontendWidget):
    """Displays a result over its content image. Images are data URLs, and "" stands for no image."""

    _esm = read_script("result_viewer")
    before = traitlets.Unicode().tag(sync=True)  # the content
    after = traitlets.Unicode().tag(sync=True)  # the result or a preview
    badge = traitlets.Unicode().tag(sync=True)
    caption = traitlets.Unicode().tag(sync=True)
    download_bytes = traitlets.Bytes().tag(sync=True)
    content_size = traitlets.List([1, 1]).tag(sync=True)  # width, height
    brush_url = traitlets.Unicode().tag(sync=True)
    # [thumbnail URL, caption] entries. The annotation is quoted because List is not subscriptable in traitlets 5.7.
    history: "traitlets.List[list[str]]" = traitlets.List().tag(sync=True)

    def show_result(self, image_url: str, badge: str = "", caption: str = "", download_bytes: bytes = b"") -> None:
        """Set all four in one message, so that the download always matches the displayed image."""
        with self.hold_sync():
            self.after, self.badge, self.caption, self.download_bytes = image_url, badge, caption, download_bytes


def encode_for_display(image: Image.Image) -> str:
    """Return `image` as a data URL, downscaled to at most MAX_DISPLAY_SIZE."""
    return encode_data_url(image if max(image.size) <= MAX_DISPLAY_SIZE else fit_to_cell(image, MAX_DISPLAY_SIZE))
