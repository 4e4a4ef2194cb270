"""Exclusive access to a directory. The operating system releases a killed process's locks, so none goes stale."""

from collections.abc import Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager
from pathlib import Path

from accelerate.utils import broadcast_object_list
from filelock import FileLock, Timeout

from stylelab.errors import StylelabError
from stylelab.utils.files import PARTIAL_PREFIX, translate_write_errors

# Separate lock files, since a training run's cache directory may also be its output directory.
OUTPUT_LOCK, CACHE_LOCK = ".stylelab-output.lock", ".stylelab-cache.lock"


@contextmanager
def lock_output_directory(directory: Path, is_main_process: bool = True) -> Iterator[None]:
    """Reserve `directory` for this run, or raise StylelabError if another run holds it.

    Under `accelerate launch` every process must enter. The main process holds the lock, and all raise if it cannot.
    """
    with ExitStack() as stack:
        error_message = None
        if is_main_process:
            try:
                stack.enter_context(_lock_directory(directory, OUTPUT_LOCK, blocking=False))
            except StylelabError as error:
                error_message = str(error)
        (error_message,) = broadcast_object_list([error_message])
        if error_message:
            raise StylelabError(error_message)
        yield


def lock_cache_directory(directory: Path) -> AbstractContextManager[None]:
    """Wait for other writers. Concurrent runs may share a cache, so hold this only while writing one file."""
    return _lock_directory(directory, CACHE_LOCK, blocking=True)


@contextmanager
def _lock_directory(directory: Path, lock_name: str, blocking: bool) -> Iterator[None]:
    with translate_write_errors(directory):
        directory.mkdir(parents=True, exist_ok=True)
        try:
            acquired_lock = FileLock(directory / lock_name).acquire(blocking=blocking)
        except Timeout as error:
            raise StylelabError(
                f"the output directory {directory} is locked by another run; wait for it, or choose another directory"
            ) from error
    with acquired_lock:
        with translate_write_errors(directory):
            _remove_partial_files(directory)
        yield


def _remove_partial_files(locked_directory: Path) -> None:
    """Delete what killed runs left. A subdirectory with its own lock file may have an active writer, and is skipped."""
    for directory, subdirectory_names, file_names in locked_directory.walk():
        if directory != locked_directory and (OUTPUT_LOCK in file_names or CACHE_LOCK in file_names):
            subdirectory_names.clear()
            continue
        for name in file_names:
            if name.startswith(PARTIAL_PREFIX):
                (directory / name).unlink(missing_ok=True)
