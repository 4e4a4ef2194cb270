"""A stylized image, and the record in its file that makes it reproducible."""

import io
import json
import os
import struct
from collections.abc import Iterable
from dataclasses import dataclass, field
from pathlib import Path
from typing import IO, Any, NamedTuple

from PIL import ExifTags, Image, PngImagePlugin

from stylelab import __version__
from stylelab.errors import ImageError
from stylelab.pipeline import migrations, presets
from stylelab.pipeline.settings import Settings
from stylelab.utils import image_io
from stylelab.utils.files import PathLike, check_writable, write_atomically

RECORD_FORMAT = 2
ICC_DATE_BYTES = slice(24, 36)
# The formats that can store a record.
OUTPUT_FORMATS = {".png": "PNG", ".jpg": "JPEG", ".jpeg": "JPEG", ".webp": "WEBP", ".tif": "TIFF", ".tiff": "TIFF"}
MAX_DIMENSIONS = {"JPEG": 65_500, "WEBP": 16_383}


class Origin(NamedTuple):
    """Identifies what a result depends on, apart from its inputs and settings.

    Attributes:
        weights: The hash of the model's weights.
        code: The hash of stylelab's source, or None if a custom method or a callback ran.
        hooked: Whether the model had a hook, or a module or attention processor of a custom class.
    """

    weights: str
    code: str | None
    hooked: bool

    @property
    def is_known(self) -> bool:
        """Whether equal origins imply equal results."""
        return self.code is not None and not self.hooked


@dataclass(frozen=True)
class Result:
    """The return value of `stylize`: an image and the record of how it was made.

    A notebook displays it as its image. `save` stores the record in the file; `image.save` does not.

    Attributes:
        image: The stylized PIL image: RGBA if the content has transparency, otherwise RGB.
        settings: Every setting of the run, including defaults.
        model: The model's name.
        precision: The dtype that the model ran in, such as "float32".
        inputs: The hash of each input image's pixels, and the style weights.
        origin: The hashes of the model's weights and of the code, and whether the model had hooks.
        sources: The input files, which `save` does not overwrite.
        revisions: The commit of each Hugging Face Hub repository that the model was loaded from.
    """

    image: Image.Image
    settings: Settings
    model: str
    precision: str
    inputs: dict[str, Any] = field(repr=False)
    origin: Origin = field(repr=False)
    sources: tuple[Path, ...] = field(default=(), repr=False)
    revisions: dict[str, str] = field(default_factory=dict, repr=False)

    @property
    def preset(self) -> str:
        """The preset that `settings` corresponds to: "paper", "guided" or "fast"."""
        return presets.get_preset_name(self.settings)

    @property
    def record(self) -> dict[str, Any]:
        """The metadata that `save` stores and `read_record` returns. It contains no directory or input file name."""
        return {
            "format": RECORD_FORMAT,
            "stylelab": __version__,
            "model": self.model,
            "revisions": self.revisions,
            "precision": self.precision,
            "preset": self.preset,
            "inputs": self.inputs,
            "origin": self.origin._asdict(),
            "settings": dict(self.settings),
        }

    def save(self, path: PathLike) -> Path:
        """Write the image atomically, with its record and an sRGB profile.

        Args:
            path: A .png, .jpg, .jpeg, .webp, .tif or .tiff file. Missing directories are created, and an existing
                file is replaced. JPEG has no alpha channel, so transparent pixels are composited over white.

        Returns:
            The path of the written file.

        Raises:
            StylelabError: If `path` is not writable, is an input file, or has an unsupported suffix, or if the image
                is too large for the format.
        """
        output_path = check_output_path(path, self.sources, self.image.size)
        with write_atomically(output_path) as temporary_path, temporary_path.open("wb") as file:
            self._write_image(file, OUTPUT_FORMATS[output_path.suffix.lower()])
        return output_path

    def encode_png(self) -> bytes:
        """Return the bytes of a PNG file with the image and its record."""
        file = io.BytesIO()
        self._write_image(file, "PNG")
        return file.getvalue()

    _repr_png_ = encode_png

    def _write_image(self, file: IO[bytes], image_format: str) -> None:
        record_json = json.dumps(self.record)
        exif, png_info = Image.Exif(), PngImagePlugin.PngInfo()
        exif[ExifTags.Base.ImageDescription] = record_json
        png_info.add_text("stylelab", record_json)
        format_options: dict[str, dict[str, Any]] = {
            "PNG": {"pnginfo": png_info, "compress_level": 3},
            "JPEG": {"quality": 95},
            "WEBP": {"quality": 95},
            "TIFF": {},
        }
        image = image_io.read_image(self.image) if image_format == "JPEG" else self.image  # JPEG has no alpha channel
        image.save(file, image_format, exif=exif, icc_profile=_create_srgb_profile(), **format_options[image_format])


def _create_srgb_profile() -> bytes:
    """Return an ICC profile with a fixed creation date, so that equal images give equal files."""
    profile = bytearray(image_io.SRGB.tobytes())
    profile[ICC_DATE_BYTES] = struct.pack(">6H", 2000, 1, 1, 0, 0, 0)
    return bytes(profile)


def check_output_path(path: PathLike, sources: Iterable[PathLike], size: tuple[int, int]) -> Path:
    """Return `path` as a `Path`, or raise the errors of `Result.save` for an image of `size` made from `sources`."""
    output_path = check_writable(path)
    image_format = OUTPUT_FORMATS.get(output_path.suffix.lower())
    if image_format is None:
        raise ImageError(f"cannot write {output_path}: its name must end in {', '.join(OUTPUT_FORMATS)}")
    max_dimension = MAX_DIMENSIONS.get(image_format)
    if max_dimension and max(size) > max_dimension:
        raise ImageError(
            f"cannot write {output_path}: the image is {size[0]} x {size[1]} px, "
            f"and {image_format} allows at most {max_dimension} px per dimension; use .png"
        )
    input_paths = filter(os.path.exists, map(os.path.expanduser, sources))
    if os.path.exists(output_path) and any(map(output_path.samefile, input_paths)):
        raise ImageError(f"cannot write {output_path}: it is one of the inputs")
    return output_path


def read_record(path: PathLike | IO[bytes]) -> dict[str, Any]:
    """Read the record that `Result.save` stored in an image file.

    With the same images and model, `stylize(content, style, model, **record["settings"])` reproduces the result.

    Args:
        path: The file's path, or the file opened in binary mode.

    Returns:
        A dictionary with the keys `format` (the record's version), `stylelab` (the package's version), and `model`,
        `revisions`, `precision`, `preset`, `inputs`, `origin` and `settings`, as in `Result`. Older records may lack
        `revisions`. In a record of format 1, `origin` is None, and the settings that had no effect are under
        `unused_settings`. A record from before the setting `vae` existed gets the value "full".

    Raises:
        ImageError: If the file cannot be read or contains no record.
    """
    file = Path(path).expanduser() if isinstance(path, str | os.PathLike) else path
    try:
        with Image.open(file, formats=image_io.FORMATS) as image:
            record = json.loads(image.getexif()[ExifTags.Base.ImageDescription])
        return migrations.migrate_record(record)  # raises for JSON of another structure
    except (OSError, KeyError, ValueError, TypeError) as error:
        raise ImageError(f"{image_io.describe_source(path)} is not an image saved by stylelab") from error
