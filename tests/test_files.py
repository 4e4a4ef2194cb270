"""Write errors, partial files and locks in an output directory."""

import errno
import os
import subprocess
import sys
from pathlib import Path

import pytest

from stylelab.errors import StylelabError
from stylelab.utils.files import Backup, check_writable, write_atomically
from stylelab.utils.locking import OUTPUT_LOCK, lock_cache_directory, lock_output_directory


@pytest.mark.parametrize("relative_path", ["{name}.png", "{name}.dir/a.png", "new/{name}.png"])
def test_check_writable_rejects_overlong_name(tmp_path, relative_path):
    with pytest.raises(StylelabError, match="a name of 260 bytes is too long"):
        check_writable(tmp_path / relative_path.format(name="x" * 256))


def test_check_writable_rejects_root_directory(tmp_path):
    with pytest.raises(StylelabError, match="it is a directory"):
        check_writable(tmp_path.anchor)


def test_write_atomically_accepts_name_of_255_bytes(tmp_path):
    path = tmp_path / f"{'x' * 251}.png"
    with write_atomically(path) as partial_path:
        partial_path.write_text("complete")
    assert path.read_text() == "complete"


@pytest.mark.parametrize("failing_method", ["mkdir", "write_bytes", "rename"])
def test_backup_write_reports_full_disk_and_keeps_file(tmp_path, monkeypatch, failing_method):
    def raise_no_space(*args, **kwargs):
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    path = tmp_path / "table.csv"
    path.write_text("previous")
    monkeypatch.setattr(Path, failing_method, raise_no_space)
    with pytest.raises(StylelabError, match=r"table\.csv: No space left"):
        Backup(tmp_path).write(path, b"new")
    assert {file.name: file.read_text() for file in tmp_path.iterdir() if file.is_file()} == {"table.csv": "previous"}


# Takes the lock through filelock, since stylelab.utils.locking would import torch.
BLOCKED_WRITER = """
import sys
from filelock import FileLock
from stylelab.utils.files import write_atomically

with FileLock(sys.argv[1]), write_atomically(sys.argv[2]) as partial_path:
    partial_path.write_text("incomplete")
    print("writing", flush=True)
    sys.stdin.read()
"""


def test_lock_output_directory_excludes_live_run_and_cleans_up_after_killed_run(tmp_path):
    preview_directory = tmp_path / "previews"
    preview_directory.mkdir()
    (preview_directory / ".notes.jpg").write_text("user's file")
    command = [sys.executable, "-c", BLOCKED_WRITER, tmp_path / OUTPUT_LOCK, preview_directory / "0000001.jpg"]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True) as process:
        assert process.stdout.readline() == "writing\n"
        with pytest.raises(StylelabError, match="locked by another run"), lock_output_directory(tmp_path):
            pass
        process.kill()
    assert len(list(preview_directory.iterdir())) == 2
    with lock_output_directory(tmp_path):
        assert [path.name for path in preview_directory.iterdir()] == [".notes.jpg"]


@pytest.mark.parametrize("lock_directory", [lock_output_directory, lock_cache_directory])
def test_lock_output_directory_keeps_partial_file_of_nested_run(tmp_path, lock_directory):
    path = tmp_path / "nested" / "file"
    with lock_directory(path.parent), write_atomically(path) as partial_path:
        partial_path.write_text("complete")
        with lock_output_directory(tmp_path):
            pass
    assert path.read_text() == "complete"


def test_lock_output_directory_releases_after_error(tmp_path):
    for _ in range(2):
        with pytest.raises(KeyboardInterrupt), lock_output_directory(tmp_path):
            raise KeyboardInterrupt
