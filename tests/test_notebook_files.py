"""`stylelab notebooks` copies the notebooks, and never replaces a user's edits."""

import re
from pathlib import Path

from stylelab.cli import main

ROOT = Path(__file__).parents[1]
NOTEBOOKS = {path.name: path.read_bytes() for path in (ROOT / "notebooks").glob("*.ipynb")}


def read_files(directory):
    return {path.name: path.read_bytes() for path in directory.iterdir()}


def test_notebooks_command_copies_every_notebook_and_can_be_repeated(tmp_path):
    for _ in range(2):
        assert main(["notebooks", str(tmp_path / "lessons")]) == 0
        assert read_files(tmp_path / "lessons") == NOTEBOOKS


def test_copied_notebooks_link_only_to_each_other_and_the_web(tmp_path):
    assert main(["notebooks", str(tmp_path)]) == 0
    text = b"".join(read_files(tmp_path).values()).decode()
    link_targets = set(re.findall(r"\]\((?!https://)([^\s()]+\.\w+)(?:#[\w-]+)?\)", text))
    assert link_targets and link_targets <= NOTEBOOKS.keys()


def test_notebooks_cite_existing_manual_pages():
    cited_paths = set(re.findall(r"`([\w/-]+/[\w-]+\.md)`", b"".join(NOTEBOOKS.values()).decode()))
    assert cited_paths
    assert [path for path in cited_paths if not (ROOT / path).is_file()] == []


def test_notebooks_command_keeps_edited_notebook(tmp_path, capsys):
    (tmp_path / "05_fourier.ipynb").write_bytes(b"edited")
    assert main(["notebooks", str(tmp_path)]) != 0
    assert "05_fourier.ipynb exists and differs" in capsys.readouterr().err
    assert read_files(tmp_path) == {"05_fourier.ipynb": b"edited"}
