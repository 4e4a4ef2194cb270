"""Keeps each measurement, so that claims share it and an interrupted run resumes."""

import base64
import io
import json
from pathlib import Path
from typing import Any

from PIL import Image

from stylelab.analysis.plotting.image_grid import encode_image, fit_to_cell
from stylelab.utils.files import write_atomically

THUMBNAIL_QUALITY = 90


class MeasurementStore:
    """Maps a key to metric values and a thumbnail of the measured image.

    Args:
        directory: Holds one JSON file per key, so several processes may write at once. If None, entries stay in memory.
    """

    def __init__(self, directory: Path | None = None) -> None:
        self.directory, self._entries = directory, dict[str, Any]()

    def put(self, key: str, values: dict[str, float], image: Image.Image) -> None:
        """Add `values` and a thumbnail of `image` to the entry. Raises StylelabError if the file cannot be written."""
        thumbnail = encode_image(fit_to_cell(image), "JPEG", quality=THUMBNAIL_QUALITY)
        self._entries[key] = {
            "values": self.get_values(key) | values,
            "thumbnail": base64.b64encode(thumbnail).decode(),
        }
        if self.directory:
            with write_atomically(self.directory / f"{key}.json") as temporary_path:
                temporary_path.write_text(json.dumps(self._entries[key]))

    def get_values(self, key: str) -> dict[str, float]:
        """Return the values by metric. A missing or corrupt entry has none."""
        try:
            return self._get_entry(key)["values"]
        except (OSError, ValueError, KeyError, TypeError):
            return {}

    def get_thumbnail(self, key: str) -> Image.Image:
        """Return the thumbnail of an entry that has values."""
        return Image.open(io.BytesIO(base64.b64decode(self._get_entry(key)["thumbnail"])))

    def _get_entry(self, key: str) -> Any:
        if key not in self._entries and self.directory:
            entry = json.loads((self.directory / f"{key}.json").read_bytes())
            self._entries[key] = {"values": entry["values"], "thumbnail": entry["thumbnail"]}
        return self._entries[key]
