"""Atomic writes and backups: a crash leaves the old file or the new one, never a partial file."""

import errno
import logging
import os
import stat
import uuid
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from stylelab.errors import StylelabError

log = logging.getLogger(__name__)

PathLike = str | os.PathLike[str]

WRITE_PERMISSION_BITS = stat.S_IWUSR | stat.S_IWGRP | stat.S_IWOTH
PARTIAL_PREFIX = ".stylelab-partial-"


def check_writable(path: PathLike) -> Path:
    """Return `path` with `~` expanded, or raise StylelabError if a file cannot be written there."""
    path = Path(path).expanduser()
    if os.path.isdir(path):
        raise StylelabError(f"cannot write {path}: it is a directory")
    existing_parent = next(parent for parent in path.absolute().parents if os.path.exists(parent))
    for name in path.absolute().relative_to(existing_parent).parts:
        if _is_name_too_long(existing_parent / name):
            raise StylelabError(f"cannot write {path}: a name of {len(os.fsencode(name))} bytes is too long")
    # A rename needs only write permission on the directory, so the file's mode is checked explicitly.
    if os.path.exists(path) and not (os.access(path, os.W_OK) and path.stat().st_mode & WRITE_PERMISSION_BITS):
        raise StylelabError(f"cannot write {path}: it is read-only")
    if not existing_parent.is_dir() or not os.access(existing_parent, os.W_OK):
        raise StylelabError(f"cannot write {path}: {existing_parent} is not a writable directory")
    return path


def _is_name_too_long(path: Path) -> bool:
    """Ask the file system: the limit is 255 bytes on ext4, 255 characters on APFS, and lower on eCryptfs."""
    try:
        path.lstat()
    except OSError as error:
        return error.errno == errno.ENAMETOOLONG
    return False


@contextmanager
def translate_write_errors(path: Path) -> Iterator[None]:
    """Re-raise an OSError, such as a full disk, as a StylelabError that names `path`."""
    try:
        yield
    except OSError as error:
        raise StylelabError(f"cannot write {path}: {error.strerror or error}") from error


@contextmanager
def write_atomically(path: PathLike) -> Iterator[Path]:
    """Yield a temporary path in the same directory, and rename it to `path` if the block succeeds.

    Raises:
        StylelabError: If `path` is not writable, or the block raises an OSError.
    """
    path = check_writable(path)
    partial_path = path.with_name(f"{PARTIAL_PREFIX}{uuid.uuid4().hex}{path.suffix}")
    with translate_write_errors(path):
        try:
            path.parent.mkdir(parents=True, exist_ok=True)
            yield partial_path
            partial_path.replace(path)
        finally:
            partial_path.unlink(missing_ok=True)


class Backup:
    """Moves the files that a run replaces to `directory`/.replaced/RUN_ID, since a user may have edited them.

    As a context manager, it logs that location on exit if any file was moved.
    """

    def __init__(self, directory: Path) -> None:
        self.directory, self._backup_directory = directory, directory / ".replaced" / uuid.uuid4().hex[:8]

    def move(self, path: Path) -> None:
        """Move `path`, which is under `directory`, to the backup if it exists."""
        if os.path.exists(path):
            destination = self._backup_directory / check_writable(path).relative_to(self.directory)
            with translate_write_errors(destination):
                destination.parent.mkdir(parents=True, exist_ok=True)
                with suppress(FileNotFoundError):  # another process has already moved it
                    path.rename(destination)

    def write(self, path: Path, data: bytes) -> None:
        """Write `data` atomically and back up the previous file. An identical file is left untouched."""
        with translate_write_errors(path):
            if path.is_file() and path.read_bytes() == data:
                return
        with write_atomically(path) as partial_path:
            partial_path.write_bytes(data)
            self.move(path)

    def __enter__(self) -> "Backup":
        return self

    def __exit__(self, *_: object) -> None:
        if self._backup_directory.exists():
            log.warning("some files were replaced; their previous versions are in %s", self._backup_directory)
