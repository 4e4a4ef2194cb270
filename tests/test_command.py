"""The `stylelab` command, and `stylize_folders`, which `stylelab batch` runs."""

import csv
import os
import shutil
import subprocess
import sys
from pathlib import Path

import pandas as pd
import pytest
import torch
from conftest import CHECKPOINT, run_in_two_processes
from helpers import create_png_with_declared_size
from PIL import Image, ImageOps

from stylelab import read_record, samples, stylize_folders
from stylelab.analysis.plotting.image_grid import draw_grid
from stylelab.cli.commands import SUBCOMMANDS, main
from stylelab.cli.parser import SUBCOMMAND_HELP
from stylelab.engine.conditions import HIDDEN_STATES, get_condition_tensors
from stylelab.errors import ImageError, SettingError
from stylelab.experiments.dataset import PairGrid
from stylelab.models.dual import DualModel
from stylelab.models.unet import UNetModel
from stylelab.utils.csv_io import read_table
from stylelab.utils.files import PARTIAL_PREFIX
from stylelab.utils.image_io import read_image
from stylelab.utils.locking import OUTPUT_LOCK, lock_output_directory

TINY_MODEL_OPTIONS = ["--model", str(CHECKPOINT), "--steps", "3", "--size", "64"]
COMMAND = [sys.executable, "-m", "stylelab"]


@pytest.fixture
def working_directory(tmp_path, monkeypatch):
    """The current directory, with one valid image and several that are corrupt or exceed a limit."""
    monkeypatch.chdir(tmp_path)
    shutil.copy(samples.get_path("cat"), "cat.jpg")
    (tmp_path / "truncated.jpg").write_bytes(samples.get_path("cat").read_bytes()[:4000])
    (tmp_path / "html.jpg").write_text("<!doctype html>")
    (tmp_path / "over-limit.png").write_bytes(create_png_with_declared_size(60_000, 60_000))
    (tmp_path / "over-memory.png").write_bytes(create_png_with_declared_size(15_000, 15_000))
    Image.new("RGB", (4000, 40)).save("wide.png")
    Image.new("RGB", (4020, 20)).save("elongated.png")
    return tmp_path


@pytest.mark.parametrize("subcommand", sorted(SUBCOMMANDS.keys() | SUBCOMMAND_HELP.keys()))
def test_subcommand_has_help_and_handler(capsys, subcommand):
    with pytest.raises(SystemExit, match="0"):
        main([subcommand, "--help"])
    assert capsys.readouterr().out.startswith(f"usage: stylelab {subcommand} ")
    assert subcommand in SUBCOMMANDS


def test_transfer_prints_automatically_selected_model(working_directory, capsys):
    options = "--size 64 --alpha 0.5 --device cpu"
    assert main(f"transfer cat.jpg sample:harvest -o out.png {options}".split()) == 0
    record = read_record("out.png")
    assert f"Model: {record['model']}" in capsys.readouterr().err
    assert (Image.open("out.png").size, record["settings"]["alpha"]) == ((96, 64), 0.5)


def test_transfer_runs_dual_cldm_with_weighted_styles(working_directory, monkeypatch):
    monkeypatch.setattr(DualModel, "style_size_range", (64, 64))
    options = "--method dual-cldm --style-scale 2 --content-scale 1.5 --weights 3 1 --size 64 --steps 3"
    assert main(f"transfer cat.jpg sample:harvest sample:daedalus -o out.jpg {options}".split()) == 0
    record = read_record("out.jpg")
    assert (record["model"], record["inputs"]["weights"]) == ("dual-cldm-resnet-adain", [0.75, 0.25])


@pytest.mark.parametrize(
    ("arguments", "expected_message"),
    [
        ("truncated.jpg cat.jpg -o out.png", "truncated.jpg"),
        ("cat.jpg html.jpg -o out.png", "html.jpg"),
        ("missing.jpg cat.jpg -o out.png", "missing.jpg"),
        ("over-limit.png cat.jpg -o out.png", "over-limit.png: 60000 x 60000"),
        ("over-memory.png cat.jpg -o out.png", "over-memory.png: there is not enough memory"),
        ("wide.png cat.jpg -o out.webp --size 200", "16383 px per dimension"),
        ("wide.png cat.jpg -o out.jpg --size 700", "65500 px per dimension"),
        ("elongated.png cat.jpg -o out.png", "200 to 1"),
        ("https://example.invalid/a.jpg cat.jpg -o out.png", "it is a URL"),
        ("cat.jpg cat.jpg -o out.png --style-region 0.5,0,0.5,1", "style_region"),
        ("cat.jpg sample:nothing -o out.png", "nothing"),
        ("cat.jpg cat.jpg -o out.png --alpha 1.5", "alpha"),
        ("cat.jpg cat.jpg -o out.png --alpha much", "--alpha"),
        ("cat.jpg cat.jpg -o out.png --style-side encoder --style-layers 4-7", "layer 6 has no attention"),
        ("cat.jpg cat.jpg -o out.png --controlnet someone/tile", "--controlnet has no effect on the method diffusest"),
        ("cat.jpg cat.jpg -o out.png --gamma 0.5", "--gamma does not apply"),
        ("cat.jpg cat.jpg -o out.png --method missing_module:method", "missing_module:method"),
        ("cat.jpg cat.jpg -o out.png --mask html.jpg", "html.jpg"),
        ("cat.jpg cat.jpg -o cat.jpg/out.png", "cat.jpg/out.png"),
        ("cat.jpg cat.jpg -o out.doc", "out.doc"),
        ("cat.jpg sample:harvest -o ./cat.jpg", "one of the inputs"),
    ],
)
def test_transfer_rejects_invalid_input_without_torch_under_memory_limit(
    working_directory, arguments, expected_message
):
    resource = pytest.importorskip("resource")
    original_files = {path: path.read_bytes() for path in working_directory.iterdir()}
    script = "import sys, stylelab.cli as cli; code = cli.main(); assert 'torch' not in sys.modules; sys.exit(code)"
    process = subprocess.run(
        [sys.executable, "-c", script, "transfer", *arguments.split()],
        capture_output=True,
        text=True,
        env={**os.environ, "OPENBLAS_NUM_THREADS": "1"},
        preexec_fn=lambda: resource.setrlimit(resource.RLIMIT_DATA, (2**29, 2**29)),
    )
    assert (process.returncode, len(process.stderr.splitlines())) == (2, 1), process.stderr
    assert expected_message in process.stderr
    assert {path: path.read_bytes() for path in working_directory.iterdir()} == original_files


@pytest.mark.parametrize("model", ["compakt", "html.jpg", "."])
def test_transfer_error_names_unloadable_model(working_directory, capsys, model):
    assert main(["transfer", "cat.jpg", "cat.jpg", "-o", "out.png", "--model", model]) == 2
    assert model in capsys.readouterr().err.splitlines()[-1]


def test_transfer_runs_offline_only_after_download(working_directory, compact_model):
    def run_offline(**variables):
        arguments = ["transfer", "cat.jpg", "cat.jpg", "-o", "out.png", "--model", "compact", "--size", "64"]
        environment = {**os.environ, "HF_HUB_OFFLINE": "1", **variables}
        return subprocess.run([*COMMAND, *arguments], capture_output=True, text=True, env=environment)

    process = run_offline(HF_HUB_CACHE=str(working_directory / "empty"))
    assert (process.returncode, len(process.stderr.splitlines())) == (2, 1)
    assert "sd-vae-ft-mse" in process.stderr
    assert "connection" in process.stderr
    assert run_offline().returncode == 0


def read_results(directory):
    """Map the relative path of each result in a batch's output directory to its bytes."""
    return {path.relative_to(directory).as_posix(): path.read_bytes() for path in directory.glob("*/[!.]*.png")}


def test_batch_inverts_each_image_once_and_writes_scores(tiny_model, input_directories, tmp_path, unet_batch_sizes):
    stylize_folders(*input_directories, tmp_path, tiny_model, metrics="colour,histogram", steps=5, size=64)
    assert unet_batch_sizes.count(1) == 2 * 5 + 3  # five passes per content image, and one per style image
    assert pd.read_csv(tmp_path / "scores.csv").shape == (6, 4)
    assert len(read_results(tmp_path)) == 6
    assert Image.open(tmp_path / "sheet.jpg").width > 4 * 224


def test_batch_recomputes_changed_inputs_and_rejects_conflicting_runs(tiny_model, input_directories, tmp_path):
    content_directory, output_directory = shutil.copytree(input_directories[0], tmp_path / "contents"), tmp_path / "out"
    options = {"metrics": None, "steps": 3, "size": 64}
    before = read_results(
        stylize_folders(content_directory, input_directories[1], output_directory, tiny_model, **options)
    )
    shutil.copy(samples.get_path("coffee"), content_directory / "cat.png")
    after = read_results(
        stylize_folders(content_directory, input_directories[1], output_directory, tiny_model, **options)
    )
    assert {name.split("/")[0] for name in before if before[name] != after[name]} == {"cat"}
    with pytest.raises(SettingError, match="other settings"):
        stylize_folders(content_directory, input_directories[1], output_directory, tiny_model, alpha=0.7, **options)
    for overlapping_directory in (content_directory, content_directory / "out", tmp_path):
        with pytest.raises(SettingError, match="overlap"):
            stylize_folders(content_directory, input_directories[1], overlapping_directory, tiny_model, **options)
    assert read_results(output_directory) == after


# Runs the command, and kills its own process once the third result is written but not yet renamed.
SELF_KILLING_SOURCE = """
import itertools, psutil, sys
from stylelab.cli import main

result_counter = itertools.count(1)

def kill_at_third_result(event, arguments):
    is_result = event == "os.rename" and str(arguments[1]).endswith(".png")
    if is_result and next(result_counter) == 3:
        psutil.Process().kill()

sys.addaudithook(kill_at_third_result)
main()
"""


@pytest.fixture
def single_thread():
    """Matches the thread count of the subprocesses, since rounding depends on it."""
    thread_count = torch.get_num_threads()
    torch.set_num_threads(1)
    yield
    torch.set_num_threads(thread_count)


# Custom methods that append one character per call to a file named after the process's rank.
COUNTING_METHOD_SOURCE = """
import os
from pathlib import Path
from stylelab.methods.diffusest import diffusest

def count_calls(job, scale: float = 0.5):
    with Path(f"calls-{os.environ.get('RANK')}").open("a") as file:
        file.write("x")
    return job.model.encode(job.content) * scale

def count_diffusest_calls(job):
    count_calls(job)
    return diffusest(job)
"""


@pytest.mark.usefixtures("single_thread")
def test_batch_resumed_after_kill_equals_run_split_between_processes(input_directories, tmp_path):
    arguments = ["batch", *map(str, input_directories), *TINY_MODEL_OPTIONS, "--metrics", "none", "--device=cpu", "-o"]
    resumed_directory, environment = tmp_path / "resumed", {**os.environ, "OMP_NUM_THREADS": "1"}
    subprocess.run([sys.executable, "-c", SELF_KILLING_SOURCE, *arguments, resumed_directory], env=environment)
    modification_times = {path: path.stat().st_mtime_ns for path in resumed_directory.glob("*/[!.]*.png")}
    (partial_path,) = resumed_directory.glob(f"*/{PARTIAL_PREFIX}*")
    assert len(modification_times) == 2
    assert main([*arguments, str(resumed_directory)]) == 0
    assert all(path.stat().st_mtime_ns == time_ns for path, time_ns in modification_times.items())
    assert not partial_path.exists()

    (tmp_path / "counting_method.py").write_text(COUNTING_METHOD_SOURCE)
    run_in_two_processes(*arguments, "distributed", "--method=counting_method:count_diffusest_calls", cwd=tmp_path)
    assert [(tmp_path / f"calls-{rank}").read_text() for rank in range(2)] == ["xxx", "xxx"]
    distributed_pixels, resumed_pixels = (
        {name: read_image(directory / name).tobytes() for name in read_results(directory)}
        for directory in (tmp_path / "distributed", resumed_directory)
    )
    assert len(distributed_pixels) == 6
    assert distributed_pixels == resumed_pixels


def test_batch_reuses_custom_method_results_only_with_resume(input_directories, working_directory, monkeypatch):
    (working_directory / "counting_method.py").write_text(COUNTING_METHOD_SOURCE)
    monkeypatch.syspath_prepend(working_directory)
    monkeypatch.delenv("RANK", raising=False)
    arguments = ["batch", *map(str, input_directories), *TINY_MODEL_OPTIONS, "--method", "counting_method:count_calls"]

    def count_method_calls(*options):
        (working_directory / "calls-None").write_text("")
        assert main([*arguments, "--metrics", "none", "-o", "out", *options]) == 0
        return len((working_directory / "calls-None").read_text())

    assert count_method_calls("--resume") == 6
    assert count_method_calls("--resume") == 0
    assert count_method_calls() == 6
    assert count_method_calls("--resume", "--no-cache") == 6


@pytest.mark.parametrize(
    "arguments",
    [
        "transfer cat.jpg sample:harvest -o out.png",
        "batch cat.jpg style.jpg -o out --metrics none",
        "compare cat.jpg style.jpg -o out --method diffusest --metrics colour",
    ],
    ids=lambda arguments: arguments.split()[0],
)
def test_no_cache_option_recomputes_result(working_directory, monkeypatch, arguments):
    shutil.copy(samples.get_path("harvest"), "style.jpg")
    batch_sizes, predict_noise = [], UNetModel.predict_noise

    def record_batch_size(model, z, timestep, conditions, *args, **kwargs):
        batch_sizes.append(len(get_condition_tensors(conditions)[HIDDEN_STATES]))
        return predict_noise(model, z, timestep, conditions, *args, **kwargs)

    def count_guided_passes(*options):
        batch_sizes.clear()
        assert main([*arguments.split(), *TINY_MODEL_OPTIONS, *options]) == 0
        return batch_sizes.count(2)  # classifier-free guidance runs one batch of two per sampling step

    monkeypatch.setattr(UNetModel, "predict_noise", record_batch_size)
    count_guided_passes()
    assert count_guided_passes() == 0
    assert count_guided_passes("--no-cache") == 3


def test_transfer_adds_options_of_custom_method(working_directory):
    (working_directory / "counting_method.py").write_text(COUNTING_METHOD_SOURCE)

    arguments = ["transfer", "cat.jpg", "cat.jpg", "-o", "out.png", *TINY_MODEL_OPTIONS]
    arguments += ["--method", "counting_method:count_calls"]

    def run_transfer(*options):
        command = [Path(sys.executable).with_name("stylelab"), *arguments, *options]
        return subprocess.run(command, capture_output=True, text=True)

    assert main([*arguments, "--scale", "0.3"]) == 0
    assert read_record("out.png")["settings"].items() >= {"method": "counting_method:count_calls", "scale": 0.3}.items()
    assert "--scale X" in run_transfer("--help").stdout
    assert "--alpha does not apply to the method counting_method:count_calls" in run_transfer("--alpha", "0.3").stderr


def test_batch_backs_up_scores_and_removes_stale_ones(tiny_model, input_directories, tmp_path):
    content_directory, output_directory = shutil.copytree(input_directories[0], tmp_path / "contents"), tmp_path / "out"
    scores_path, options = (
        output_directory / "scores.csv",
        {"steps": 3, "size": 64, "progress": False, "metrics": "colour"},
    )
    output_directory.mkdir()
    scores_path.write_text("pupil,mark\n")
    with pytest.raises(SettingError, match="not a stylelab score table"):
        stylize_folders(content_directory, input_directories[1], output_directory, tiny_model, **options)
    stylize_folders(
        content_directory, input_directories[1], tmp_path / "first", tiny_model, **options | {"metrics": None}
    )
    shutil.copytree(tmp_path / "first", output_directory, dirs_exist_ok=True)
    scores_path.write_text("content,style,my notes\n")
    stylize_folders(content_directory, input_directories[1], output_directory, tiny_model, **options)
    assert [path.read_text() for path in output_directory.glob(".replaced/*/scores.csv")] == [
        "content,style,my notes\n"
    ]
    shutil.copy(samples.get_path("coffee"), content_directory / "cat.png")
    stylize_folders(
        content_directory, input_directories[1], output_directory, tiny_model, **options | {"metrics": None}
    )
    assert not scores_path.exists()


def test_batch_keeps_result_names_and_skips_invalid_content(tiny_model, input_directories, tmp_path, caplog):
    content_directory, options = tmp_path / "contents", {"metrics": None, "method": "adain", "size": 64}

    def add_content_and_run(name, source):
        (content_directory / name).parent.mkdir(parents=True, exist_ok=True)
        Image.open(source).save(content_directory / name)
        return read_results(
            stylize_folders(content_directory, samples.get_path("harvest"), tmp_path / "out", tiny_model, **options)
        )

    before = add_content_and_run("2024/jan/img.png", samples.get_path("cat"))
    Image.new("RGB", (4020, 20)).save(content_directory / "elongated.png")
    after = add_content_and_run("2023/jan/img.png", samples.get_path("coffee"))
    assert (len(after), after.items() >= before.items()) == (2, True)
    assert "elongated.png: the content is 4020 x 20" in caplog.text


def test_image_grid_of_thousands_of_contents_fits_in_jpeg(input_directories, tmp_path):
    path = input_directories[0] / "cat.png"
    grid = PairGrid(dict.fromkeys(map(str, range(3300)), path), {"style": path})
    grid.draw_results(dict.fromkeys(grid.pairs, path)).save(tmp_path / "sheet.jpg")
    assert Image.open(tmp_path / "sheet.jpg").height < 12_000
    assert "first 40" in grid.image_grid_title


FAST_BATCH_OPTIONS = {"metrics": None, "method": "adain", "size": 64, "progress": False}


def test_batch_backs_up_existing_image_grid(tiny_model, input_directories, tmp_path):
    (tmp_path / "sheet.jpg").write_text("user's file")
    for _ in range(2):
        stylize_folders(*input_directories, tmp_path, tiny_model, **FAST_BATCH_OPTIONS)
    assert [path.read_bytes() for path in tmp_path.glob(".replaced/*/*")] == [b"user's file"]
    assert Image.open(tmp_path / "sheet.jpg").format == "JPEG"


@pytest.mark.parametrize(
    "arguments",
    [
        ["batch", *TINY_MODEL_OPTIONS],
        ["compare", *TINY_MODEL_OPTIONS, "--method", "diffusest", "--metrics", "colour"],
        ["train", "preview"],
    ],
    ids=lambda arguments: arguments[0],
)
def test_command_rejects_locked_output_directory(input_directories, tmp_path, capsys, arguments):
    with lock_output_directory(tmp_path):
        assert main([*arguments, *map(str, input_directories), "-o", str(tmp_path)]) == 2
    assert "is locked by another run" in capsys.readouterr().err
    assert [path.name for path in tmp_path.iterdir()] == [OUTPUT_LOCK]


def test_batch_skips_panorama_that_exceeds_limit_at_default_size(
    tiny_model, input_directories, tmp_path, caplog, monkeypatch
):
    panorama_path, style_path = tmp_path / "panorama.png", input_directories[1] / "harvest.png"
    Image.new("RGB", (3900, 20)).save(panorama_path)
    contents = [panorama_path, input_directories[0] / "cat.png"]
    options = {"method": return_content, "metrics": "colour", "progress": False}
    monkeypatch.setattr(tiny_model, "default_size", 512)
    output_directory = stylize_folders(contents, style_path, tmp_path / "out", tiny_model, **options)
    with pytest.raises(ImageError, match="every content image exceeds"):
        stylize_folders(panorama_path, style_path, tmp_path / "out", tiny_model, **options)
    assert list(read_table(output_directory / "scores.csv", ["content", "style"])["content"]) == ["cat"]
    assert "panorama.png: size 512 gives 99840 x 512 px" in caplog.text


def return_content(job):
    return job.content


def test_batch_resumes_after_spreadsheet_saves_scores(tiny_model, input_directories, tmp_path):
    images = input_directories[0] / "cat.png", input_directories[1] / "harvest.png"
    scores_path = tmp_path / "scores.csv"
    options = FAST_BATCH_OPTIONS | {"metrics": "colour"}
    stylize_folders(*images, tmp_path, tiny_model, **options)
    expected_bytes = scores_path.read_bytes()
    scores = pd.read_csv(scores_path, dtype=str)
    scores[scores.columns[::-1]].to_csv(scores_path, sep=";", quoting=csv.QUOTE_ALL, index=False)
    stylize_folders(*images, tmp_path, tiny_model, **options)
    assert scores_path.read_bytes() == expected_bytes


def test_image_grid_row_fits_label_of_panorama():
    rows = [[Image.new("RGB", (3900, 20), "white")]]
    image_grid = draw_grid(rows, row_labels=["Wg"])
    _, top, _, bottom = ImageOps.invert(image_grid).getbbox()
    assert 0 < top < bottom < image_grid.height
