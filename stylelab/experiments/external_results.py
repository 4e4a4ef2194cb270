"""Finds another tool's result for each pair: in a directory, by a name pattern, or through a CSV file."""

import glob
import os
import re
import unicodedata
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from stylelab.errors import ImageError
from stylelab.experiments.dataset import Pair, PairGrid, normalize_name, select_unique_files
from stylelab.utils.files import PathLike

PLACEHOLDER = re.compile(r"\{(content|style)\}")
PATTERN_TOKEN = re.compile(r"(\{content\}|\{style\}|\*)")
MAPPING_COLUMNS = ("content", "style", "result")


def find_external_results(grid: PairGrid, source: PathLike, pairs: Sequence[Pair] | None = None) -> dict[Pair, Path]:
    """Return the result file of each pair of `grid`.

    Args:
        grid: The content and style images.
        source: A directory, as for `PairGrid.find_results`; a path with {content}, {style} and any * wildcards; or a
            .csv file with the columns `content`, `style` and `result`, whose paths are relative to that file.
        pairs: The pairs to find; by default, all.

    Raises:
        StylelabError: If the CSV file is invalid, a pair has no result or several, or two pairs have the same file.
    """
    path, pairs = Path(source).expanduser(), pairs or grid.pairs
    if os.path.isdir(path):
        return grid.find_results(path, pairs)
    if path.suffix.lower() == ".csv":
        return select_unique_files(_read_mapping(grid, pairs, path), path)
    if PLACEHOLDER.search(str(path)):
        return select_unique_files({pair: _match_pattern(grid, pair, str(path)) for pair in pairs}, path)
    raise ImageError(
        f"cannot read results from {path}: expected a directory, a .csv file or a path with {{content}} and {{style}}"
    )


def _match_pattern(grid: PairGrid, pair: Pair, pattern: str) -> list[Path]:
    for content, style in grid.list_names(pair):
        substitutions = {"{content}": glob.escape(content), "{style}": glob.escape(style), "*": "*"}
        glob_pattern = "".join(substitutions.get(part, glob.escape(part)) for part in PATTERN_TOKEN.split(pattern))
        # macOS writes accents in NFD, and other systems in NFC.
        for spelling in (glob_pattern, *(unicodedata.normalize(form, glob_pattern) for form in ("NFC", "NFD"))):
            if matches := glob.glob(spelling):
                return sorted(map(Path, matches))
    return []


def _read_mapping(grid: PairGrid, pairs: Sequence[Pair], csv_path: Path) -> dict[Pair, list[Path]]:
    """Lines for other pairs are ignored, so that one file serves any subset."""
    from stylelab.utils.csv_io import read_table  # imports pandas

    content_names, style_names = _index_aliases(grid.contents), _index_aliases(grid.styles)
    candidates: dict[Any, list[Path]] = {pair: [] for pair in pairs}
    for content, style, result in read_table(csv_path, MAPPING_COLUMNS).itertuples(index=False):
        pair = content_names.get(normalize_name(content)), style_names.get(normalize_name(style))
        if pair in candidates:
            candidates[pair].append(csv_path.parent / os.path.expanduser(result))
    return candidates


def _index_aliases(paths: Mapping[str, Path]) -> dict[str, str]:
    """Map each image's name and file name, in NFC, to its name. A name takes precedence over a file name."""
    aliases = {path.name: name for name, path in paths.items()} | {name: name for name in paths}
    return {normalize_name(alias): name for alias, name in aliases.items()}
