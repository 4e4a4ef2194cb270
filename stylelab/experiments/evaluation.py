"""Scores methods' results on a grid in batches, and caches the scores on disk."""

import hashlib
import logging
import sqlite3
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import closing, contextmanager
from functools import cache, partial
from itertools import batched, starmap
from pathlib import Path
from typing import NamedTuple

import pandas as pd
import safetensors.torch
from cachetools import LRUCache, cached
from PIL import Image
from torch import Tensor

from stylelab.analysis.metrics import alignment
from stylelab.analysis.metrics.distances import FrechetDistance
from stylelab.analysis.metrics.registry import ART_FID_RESOLUTION
from stylelab.analysis.scoring import Scorer, Triple
from stylelab.errors import StylelabError
from stylelab.experiments.dataset import Pair, PairGrid
from stylelab.utils import image_io
from stylelab.utils.environment import create_progress_bar
from stylelab.utils.files import translate_write_errors
from stylelab.utils.source_hash import get_source_hash

log = logging.getLogger(__name__)

BATCH_SIZE, ALIGNMENT_PAIR_COUNT = 8, 32
MAX_STYLE_CACHE_BYTES = 300_000_000
BYTES_PER_PIXEL = 4  # Pillow pads RGB to 32 bits


class Scores(NamedTuple):
    """One method's scores on a grid.

    Attributes:
        pairs: One row per pair, with the columns `content`, `style` and each metric's label.
        set_metrics: By label, the metrics that have one value for the whole grid, such as FID.
    """

    pairs: pd.DataFrame
    set_metrics: dict[str, float]


def score_grid(
    grid: PairGrid,
    result_paths: Mapping[Pair, Path],
    scorer: Scorer,
    cache_path: Path | None = None,
    progress: bool = False,
) -> Scores:
    """Score the result of every pair.

    Args:
        grid: The content and style images.
        result_paths: Each pair's result.
        scorer: The metrics. Custom metrics are never cached.
        cache_path: An SQLite file that caches values by the package's source hash, the resolution and the image files.
        progress: Whether to show a progress bar.

    Raises:
        StylelabError: If an image cannot be read, or the cache cannot be written.
    """
    (scores,) = score_rows(grid, [result_paths], scorer, cache_path, progress)
    return scores


def score_rows(
    grid: PairGrid,
    rows: Sequence[Mapping[Pair, Path]],
    scorer: Scorer,
    cache_path: Path | None = None,
    progress: bool = False,
) -> list[Scores]:
    """Score several methods' results, embedding each input image once for all of them.

    `rows` holds each method's result for each pair. The other arguments and the errors are those of `score_grid`.

    Returns:
        The scores of each item of `rows`.
    """
    loader = _TripleLoader(grid, scorer.resolution)
    row_tasks = [loader.create_tasks(result_paths) for result_paths in rows]
    # Content-major across rows, since the scorer keeps the embeddings of only the latest content images.
    tasks = [row[content, style] for content in grid.contents for row in row_tasks for style in grid.styles]
    with _open_score_cache(cache_path if scorer.is_cacheable and get_source_hash() else None) as database:
        for batch in batched(_show_progress(tasks, progress), BATCH_SIZE, strict=False):
            _compute_missing_values(batch, loader, scorer, database)
        return [_collect_scores(list(row.values()), loader, scorer, database, progress) for row in row_tasks]


class _Task(NamedTuple):
    """One result to score. `cache_key` identifies the source code, the resolution and the three images."""

    pair: Pair
    result_path: Path
    is_stretched: bool
    cache_key: str


class _TripleLoader:
    """Reads the images of tasks, with caches of the content and style images that all methods share."""

    def __init__(self, grid: PairGrid, resolution: int) -> None:
        self._grid, self._key_prefix = grid, f"{get_source_hash()} {resolution}"
        self._hash_input = cache(_hash_file)
        self._read_content = cached(LRUCache(1))(image_io.read_image)  # pairs are in content-major order
        style_cache: LRUCache[object, Image.Image] = LRUCache(
            MAX_STYLE_CACHE_BYTES, lambda image: BYTES_PER_PIXEL * image.width * image.height
        )
        self._read_style = cached(style_cache)(partial(_read_downscaled, max(resolution, ART_FID_RESOLUTION)))

    def create_tasks(self, result_paths: Mapping[Pair, Path]) -> dict[Pair, _Task]:
        """Return one method's task for each pair of the grid."""
        grid, tasks = self._grid, {}
        # A tool either stretches or crops all its inputs. One pair is weak evidence, so a sample decides.
        sample = grid.pairs[:: max(len(grid.pairs) // ALIGNMENT_PAIR_COUNT, 1)]
        images = (self._read_result_and_content(pair, result_paths[pair]) for pair in sample)
        is_stretched = sum(starmap(alignment.compute_stretch_evidence, images)) > 0
        for pair in grid.pairs:
            input_hashes = " ".join(map(self._hash_input, (grid.contents[pair[0]], grid.styles[pair[1]])))
            cache_key = f"{self._key_prefix} {_hash_file(result_paths[pair])} {input_hashes} {is_stretched}"
            tasks[pair] = _Task(pair, result_paths[pair], is_stretched, cache_key)
        return tasks

    def load_triple(self, task: _Task) -> Triple:
        """Return the result, the content aligned with it, and the style."""
        result, content = self._read_result_and_content(task.pair, task.result_path)
        aligned_content = alignment.align_content(content, result, task.is_stretched)
        return result, aligned_content, self._read_style(self._grid.styles[task.pair[1]])

    def _read_result_and_content(self, pair: Pair, result_path: Path) -> tuple[Image.Image, Image.Image]:
        return image_io.read_image(result_path), self._read_content(self._grid.contents[pair[0]])


@contextmanager
def _open_score_cache(path: Path | None) -> Iterator[sqlite3.Connection]:
    """Without a path, it is a temporary file. A corrupt cache is rebuilt. Other errors become a StylelabError."""
    try:
        if path and path.is_file() and _is_database_corrupt(path):
            log.warning("the score cache %s is corrupt; recomputing its scores", path)
            with translate_write_errors(path):
                path.unlink()
        with closing(sqlite3.connect(path or "", isolation_level=None)) as database:
            database.execute("pragma synchronous = off")
            database.execute("create table if not exists scores (key text primary key, value blob)")
            yield database
    except sqlite3.Error as error:
        raise StylelabError(f"cannot write the score cache {path or 'in the temporary directory'}: {error}") from error


def _is_database_corrupt(path: Path) -> bool:
    try:
        with closing(sqlite3.connect(path)) as database:
            (status,) = database.execute("pragma quick_check").fetchone()
            (page_size,) = database.execute("pragma page_size").fetchone()
    except sqlite3.DatabaseError as error:
        if error.sqlite_errorcode in (sqlite3.SQLITE_CORRUPT, sqlite3.SQLITE_NOTADB):
            return True
        raise
    # SQLite pads a truncated last page with zeros, which passes quick_check and changes the stored values.
    return status != "ok" or path.stat().st_size % page_size != 0


def _read_values(database: sqlite3.Connection, task: _Task) -> dict[str, Tensor]:
    row = database.execute("select value from scores where key = ?", [task.cache_key]).fetchone()
    return safetensors.torch.load(row[0]) if row else {}


def _compute_missing_values(
    tasks: Sequence[_Task], loader: _TripleLoader, scorer: Scorer, database: sqlite3.Connection
) -> None:
    """Compute, as one batch, the values of `tasks` that `database` lacks, and store them there by label."""
    labels, distinct_tasks = scorer.labels, {task.cache_key: task for task in tasks}.values()
    values = {task: _read_values(database, task) for task in distinct_tasks}
    missing_roles = [role for role in scorer.metrics if any(labels[role] not in values[task] for task in values)]
    pending_tasks = [task for task in values if any(labels[role] not in values[task] for role in missing_roles)]
    if not pending_tasks:
        return
    computed_values = scorer.compute_metrics(list(map(loader.load_triple, pending_tasks)), missing_roles)
    for task, values_by_role in zip(pending_tasks, computed_values, strict=True):
        data = safetensors.torch.save(values[task] | {labels[role]: value for role, value in values_by_role.items()})
        database.execute("replace into scores values (?, ?)", [task.cache_key, data])


def _collect_scores(
    tasks: Sequence[_Task], loader: _TripleLoader, scorer: Scorer, database: sqlite3.Connection, progress: bool
) -> Scores:
    """Read one method's built-in values from `database`, and compute its set metrics and custom metrics."""
    pair_labels = [metric.label for metric in scorer.metrics.values() if not metric.is_set_metric]
    frechet_distances = {metric.label: FrechetDistance() for metric in scorer.metrics.values() if metric.is_set_metric}
    records = []
    for task in _show_progress(tasks, progress):
        (content, style), values = task.pair, _read_values(database, task)
        for label, frechet in frechet_distances.items():
            result_features, style_features = values[label]
            frechet.add(result_features, style_features, style)
        record = {"content": content, "style": style} | {label: float(values[label]) for label in pair_labels}
        if scorer.custom_metrics:
            record |= scorer.compute_custom_metrics(*loader.load_triple(task))
        records.append(record)
    return Scores(pd.DataFrame(records), {label: fid.compute_distance() for label, fid in frechet_distances.items()})


def _show_progress[Item](items: Sequence[Item], is_enabled: bool) -> Iterable[Item]:
    return create_progress_bar(items, "scoring", leave=False, delay=1, disable=not is_enabled)


def _read_downscaled(max_size: int, path: Path) -> Image.Image:
    image = image_io.read_image(path)
    return image if min(image.size) <= max_size else image_io.crop_square(image, max_size)


def _hash_file(path: Path) -> str:
    return hashlib.sha256(path.read_bytes()).hexdigest()[:32]
