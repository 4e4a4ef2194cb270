"""Identifies stylelab's own code, so that results on disk are reused only by the code that wrote them."""

import hashlib
from pathlib import Path

PACKAGE_DIRECTORY = Path(__file__).parent.parent
# These files only request or present results, so an edit to them changes no pixel and no score.
EXCLUDED_PATTERNS = (
    "cli/**",
    "notebook/**",
    "analysis/claims/**",
    "analysis/plotting/**",
    "experiments/latex.py",
    "experiments/report*.py",
    "experiments/reproduction/document.py",
    "experiments/reproduction/forest_plot.py",
    "experiments/reproduction/report.py",
)


def _hash_source_files() -> str:
    source = b"".join(
        path.read_bytes()
        for path in sorted(PACKAGE_DIRECTORY.rglob("*.py"))
        if not any(map(path.relative_to(PACKAGE_DIRECTORY).full_match, EXCLUDED_PATTERNS))
    )
    return hashlib.sha256(source.replace(b"\r", b"")).hexdigest()[:32]


_HASH_AT_IMPORT = _hash_source_files()


def get_source_hash() -> str | None:
    """Return the hash of the source files that results and scores depend on, or None if they changed after import.

    In that case, it is unknown whether the old or the new code is running.
    """
    return _HASH_AT_IMPORT if _hash_source_files() == _HASH_AT_IMPORT else None
