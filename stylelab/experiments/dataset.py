"""The grid of content and style images: names the images, and finds and draws the result of each pair."""

import hashlib
import logging
import os
import unicodedata
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import chain, count, cycle, islice
from pathlib import Path

from PIL import Image

from stylelab.errors import ImageError, SettingError
from stylelab.utils import image_io
from stylelab.utils.files import PathLike

log = logging.getLogger(__name__)

ImageCollection = PathLike | Sequence[PathLike]
Pair = tuple[str, str]  # (content name, style name)
FLAT_SEPARATOR = "_stylized_"  # StyleID's
# The paths of results, without the extension.
RESULT_LAYOUTS = (
    "{content}/{style}",
    "{content}_{style}",  # CAP-VSTNet
    "{content}" + FLAT_SEPARATOR + "{style}",  # StyleID, AdaIN, StyTr2, ArtFlow, AAMS
    "{style}_{content}_cs",  # AdaAttN
    "{content_file}+{style_file}",  # DiffuseST
)
MAX_FILE_NAME_BYTES = 255
MAX_STEM_BYTES = MAX_FILE_NAME_BYTES - len(".png")
HASH_LENGTH = 8
MAX_GRID_LENGTH = 40  # contents, and styles, in the drawn image grid
THUMBNAIL_SIZE = 224


def list_source_paths(source: ImageCollection) -> list[Path]:
    """Return the one or more files and directories of `source` as a list, with `~` expanded."""
    return [Path(path).expanduser() for path in ([source] if isinstance(source, str | os.PathLike) else source)]


def index_images(
    source: ImageCollection, validate_image: Callable[[Image.Image], object] = lambda image: None
) -> dict[str, Path]:
    """Name the images in `source`, skipping with a warning those that are unreadable or invalid.

    A name is the path relative to the directory, without its extension, so adding images renames no others.
    If that name is in use, the extension is kept, and then "+" is appended until it is unique.

    Args:
        source: A file or directory, or a list of them.
        validate_image: Raises SettingError for an image that must be skipped.

    Returns:
        The file of each image, by name.

    Raises:
        ImageError: If no image is usable.
    """
    files = [(root, path) for root in list_source_paths(source) for path in image_io.find_images(root)]
    paths_by_name: dict[str, Path] = {}
    used_names: set[str] = set()
    for root, path in files:
        full_name = "-".join(path.relative_to(root).parts) or path.name
        candidates = chain([full_name.removesuffix(path.suffix)], (full_name + "+" * length for length in count()))
        name = next(name for name in map(shorten_name, candidates) if normalize_name(name).casefold() not in used_names)
        try:
            _validate_file(path, validate_image)
        except ImageError as error:
            if len(files) == 1:
                raise
            log.warning("skipped: %s", error)
            continue
        paths_by_name[name] = path
        used_names.add(normalize_name(name).casefold())
    if not paths_by_name:
        raise ImageError(f"none of the {len(files)} images in {source} can be used")
    return paths_by_name


def shorten_name(name: str, max_bytes: int = MAX_STEM_BYTES) -> str:
    """Truncate a name that exceeds `max_bytes`, and append its hash so that it stays unique and stable."""
    encoded = os.fsencode(name)
    if len(encoded) <= max_bytes:
        return name
    suffix = "~" + hashlib.sha256(encoded).hexdigest()[:HASH_LENGTH]
    return encoded[: max_bytes - len(suffix)].decode(errors="ignore") + suffix


def get_flat_stem(content: str, style: str) -> str:
    """Return CONTENT_stylized_STYLE, shortened if necessary to fit in a file name with any image extension."""
    return shorten_name(f"{content}{FLAT_SEPARATOR}{style}", MAX_FILE_NAME_BYTES - len(".jpeg"))


def normalize_name(name: str) -> str:
    """Return `name` in Unicode's NFC, since macOS writes accents in NFD."""
    return unicodedata.normalize("NFC", name)


def select_unique_files(
    candidates: Mapping[Pair, Sequence[Path]], source: Path, describe_names: Callable[[Pair], str] = lambda pair: ""
) -> dict[Pair, Path]:
    """Return the only candidate of each pair.

    Args:
        candidates: The paths that `source` gives for each pair.
        source: Named in errors.
        describe_names: Returns the end of the error message for a pair without a candidate.

    Raises:
        ImageError: If a pair has no file or several, or two pairs have the same one.
    """
    pairs_by_path: dict[Path, Pair] = {}
    for pair, paths in candidates.items():
        description = f"content {pair[0]!r} and style {pair[1]!r}"
        if not paths:
            raise ImageError(f"{source} has no result for {description}{describe_names(pair)}")
        if len(paths) > 1:
            raise ImageError(f"{source} has {len(paths)} results for {description}: {', '.join(map(str, paths))}")
        (path,) = paths
        if not os.path.isfile(path):
            raise ImageError(f"{source} gives {path} for {description}, which is not a file")
        if path in pairs_by_path:
            raise ImageError(f"{source} gives {path} for both {'/'.join(pairs_by_path[path])} and {'/'.join(pair)}")
        pairs_by_path[path] = pair
    return {pair: path for path, pair in pairs_by_path.items()}


def _validate_file(path: Path, validate_image: Callable[[Image.Image], object]) -> None:
    try:
        validate_image(image_io.read_image(path))
    except SettingError as error:
        raise ImageError(f"cannot use {path}: {error}") from error


@dataclass(frozen=True)
class PairGrid:
    """The Cartesian product of content and style images. Both mappings go from name to file."""

    contents: Mapping[str, Path]
    styles: Mapping[str, Path]

    @classmethod
    def from_sources(cls, contents: ImageCollection, styles: ImageCollection) -> "PairGrid":
        """Index both collections with `index_images`."""
        return cls(index_images(contents), index_images(styles))

    @cached_property
    def pairs(self) -> list[Pair]:
        """Every pair, in content-major order."""
        return [(content, style) for content in self.contents for style in self.styles]

    @property
    def diagonal(self) -> list[Pair]:
        """The fewest pairs that include every content and every style."""
        pair_count = max(len(self.contents), len(self.styles))
        return list(islice(zip(cycle(self.contents), cycle(self.styles)), pair_count))

    def find_results(self, directory: PathLike, pairs: Sequence[Pair] | None = None) -> dict[Pair, Path]:
        """Return the file of each of `pairs`, by default all, in `directory`. Its name follows one of RESULT_LAYOUTS.

        Raises:
            ImageError: If a pair has no result or several, or one file matches several pairs.
        """
        root = Path(directory).expanduser()
        paths_by_stem: dict[str, list[Path]] = {}
        for path in image_io.find_images(root):
            stem = path.relative_to(root).with_suffix("").as_posix()
            paths_by_stem.setdefault(normalize_name(stem), []).append(path)

        def describe_names(pair: Pair) -> str:
            return f"; the accepted names, with any image extension, are: {', '.join(self._format_layouts(pair, pair))}"

        candidates = {pair: self._match_pair(pair, paths_by_stem) for pair in pairs or self.pairs}
        return select_unique_files(candidates, root, describe_names)

    def list_names(self, pair: Pair) -> list[Pair]:
        """Return `pair`, and then its files' stems: other tools name an image without its subdirectory."""
        return [pair, (self.contents[pair[0]].stem, self.styles[pair[1]].stem)]

    def _match_pair(self, pair: Pair, paths_by_stem: Mapping[str, list[Path]]) -> list[Path]:
        for names in self.list_names(pair):
            stems = {*self._format_layouts(pair, names), get_flat_stem(*names)}
            if matches := {path for stem in stems for path in paths_by_stem.get(normalize_name(stem), [])}:
                return sorted(matches)
        return []

    def _format_layouts(self, pair: Pair, names: Pair) -> list[str]:
        file_names = {"content_file": self.contents[pair[0]].name, "style_file": self.styles[pair[1]].name}
        return [layout.format(content=names[0], style=names[1], **file_names) for layout in RESULT_LAYOUTS]

    @property
    def image_grid_title(self) -> str:
        """The title of the drawn image grid, which is empty unless images are omitted."""
        is_complete = max(len(self.contents), len(self.styles)) <= MAX_GRID_LENGTH
        return "" if is_complete else f"At most the first {MAX_GRID_LENGTH} contents and styles"

    def draw_results(self, results: Mapping[Pair, image_io.ImageSource]) -> Image.Image:
        """Draw `results` as an image grid, with a row for each content and a column for each style."""
        from stylelab.analysis.plotting.image_grid import draw_grid, fit_to_cell

        contents, styles = (list(names)[:MAX_GRID_LENGTH] for names in (self.contents, self.styles))
        header = [image_io.crop_square(image_io.read_image(self.styles[style]), THUMBNAIL_SIZE) for style in styles]
        sources = ([self.contents[content], *(results[content, style] for style in styles)] for content in contents)
        rows = [[fit_to_cell(image_io.read_image(source), THUMBNAIL_SIZE) for source in row] for row in sources]
        return draw_grid([[None, *header], *rows], ["", *styles], ["", *contents], THUMBNAIL_SIZE)
