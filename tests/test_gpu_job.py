"""The parts of `make test-gpu` that need no GPU."""

import os
import shutil
import subprocess
from pathlib import Path

import measure_gpu
import pytest
import torch
from conftest import CHECKPOINT
from PIL import Image

REPOSITORY_DIRECTORY = Path(__file__).parents[1]
# Records its arguments, and fails if they contain $FAILING_STEP.
PYTHON_STUB = '#!/bin/sh\necho "$*" >> "$0.calls"\ncase "$*" in *"$FAILING_STEP"*) exit 1;; esac\n'


@pytest.mark.skipif(os.name == "nt" or not shutil.which("make"), reason="needs make and a POSIX shell")
def test_make_test_gpu_repeats_only_failed_steps(tmp_path):
    stub_path, calls_path = tmp_path / "python", tmp_path / "python.calls"
    stub_path.write_text(PYTHON_STUB)
    stub_path.chmod(0o755)
    (tmp_path / ".test").touch()

    def run_job(failing_step):
        calls_path.write_text("")
        command = ["make", "test-gpu", f"VENV={tmp_path}", f"BIN={tmp_path}", f"GPU_OUTPUT={tmp_path / 'output'}"]
        environment = {"PATH": os.environ["PATH"], "FAILING_STEP": failing_step}
        process = subprocess.run(command, cwd=REPOSITORY_DIRECTORY, env=environment, capture_output=True)
        return process.returncode == 0, calls_path.read_text().splitlines()

    assert run_job("measure_gpu.py device") == (False, ["tests/measure_gpu.py device"])
    has_succeeded, calls = run_job("memory sdxl")
    assert not has_succeeded
    assert {call.split()[-1] for call in calls if " memory " in call} == measure_gpu.TARGET_GIGABYTES.keys()
    assert sum("--nbmake" in call for call in calls) == len(list(measure_gpu.NOTEBOOK_DIRECTORY.glob("*.ipynb")))
    assert calls[-1] == "-m stylelab benchmark algorithm"
    assert run_job("no such step") == (True, ["tests/measure_gpu.py memory sdxl"])


def test_print_device_rejects_cpu(monkeypatch):
    monkeypatch.setattr(measure_gpu, "choose_device", lambda: torch.device("cpu"))
    with pytest.raises(SystemExit, match="needs a CUDA GPU, but the default device is cpu"):
        measure_gpu.print_device()


def test_compare_precisions_continues_after_failed_case(tmp_path, capsys):
    cases = [(str(CHECKPOINT), {"method": method}) for method in ("dual-cldm", "adain")]
    with pytest.raises(SystemExit, match=r"^failed cases: [^;]*, dual-cldm$"):
        measure_gpu.compare_precisions(tmp_path / "precision.jpg", cases, size=64)
    *_, label, _size, mean_error, _max_error, _ = capsys.readouterr().out.split("|")
    assert label.endswith("adain ") and 0 < float(mean_error) < 1
    with Image.open(tmp_path / "precision.jpg") as image:
        assert image.height > 2 * measure_gpu.CELL_SIZE  # the inputs' row and adain's
