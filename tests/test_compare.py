"""`compare`, its command, and scoring a grid of results."""

import math
import shutil
import sqlite3
from types import SimpleNamespace

import pytest
import torch
from conftest import CHECKPOINT
from open_clip.transformer import VisionTransformer
from PIL import Image, ImageOps

from stylelab import compare, read_record, samples
from stylelab.analysis.scoring import Scorer
from stylelab.cli.commands import main
from stylelab.errors import ImageError, StylelabError
from stylelab.experiments import comparison
from stylelab.experiments.dataset import PairGrid
from stylelab.experiments.evaluation import score_grid, score_rows
from stylelab.experiments.row_names import check_unique_names
from stylelab.pipeline import presets
from stylelab.utils import image_io
from stylelab.utils.csv_io import read_table

COLOR_LABEL = "colour distance (RGB mean and spread)"


@pytest.fixture
def external_results(input_directories, tmp_path):
    """Another tool's results in StyleID's layout. It returns each style unchanged."""
    grid = PairGrid.from_sources(*input_directories)
    (tmp_path / "copies").mkdir()
    for content, style in grid.pairs:
        shutil.copy(grid.styles[style], tmp_path / "copies" / f"{content}_stylized_{style}.png")
    return tmp_path / "copies"


CUSTOM_METRIC_SOURCE = "def redness(result, content, style):\n    return result.resize((1, 1)).getpixel((0, 0))[0]\n"


def test_compare_command_writes_every_file_and_resumes(input_directories, external_results, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("stylelab.analysis.scoring.DEFAULT_RESOLUTION", 64)
    (tmp_path / "my_metrics.py").write_text(CUSTOM_METRIC_SOURCE)
    rows = ["diffusest", "diffusest --alpha 0.7", "adain", "[A|B] 100% <i>_"]
    arguments = ["compare", *map(str, input_directories), "-o", "output", "--model", str(CHECKPOINT)]
    arguments += ["--size", "64", "--steps", "3"]
    arguments += [*(f"--method={row}" for row in rows[:3]), "--results", f"{rows[3]}={external_results}", "--export"]
    arguments += ["--metrics", "resnet-losses,colour,histogram", "--measure", "my_metrics:redness"]
    assert main(arguments) == 0
    output_directory = tmp_path / "output"
    table = read_table(output_directory / "table.csv", ["method"], [COLOR_LABEL, "my_metrics:redness"])
    pairs = read_table(output_directory / "pairs.csv", ["method", "content", "style"], [COLOR_LABEL])
    assert (output_directory / "table.csv").read_text("utf-8-sig").startswith("method,")
    assert list(table["method"]) == rows
    assert list(table[COLOR_LABEL]) == pytest.approx(list(pairs.groupby("method", sort=False)[COLOR_LABEL].mean()))
    assert table[COLOR_LABEL][3] == 0 < table[COLOR_LABEL][0] != table[COLOR_LABEL][1]
    assert table["my_metrics:redness"].between(1, 254).all()
    assert r"\[A\|B\] 100% \<i\>\_" in (output_directory / "table.md").read_text("utf-8")
    assert r"100\%" in (output_directory / "table.tex").read_text("utf-8")
    assert min(Image.open(output_directory / name).width for name in ("sheet.jpg", "plot.png")) >= 800
    assert (
        read_record(output_directory / "flat" / "diffusest-alpha-0-7" / "cat_stylized_harvest.png")["settings"]["alpha"]
        == 0.7
    )

    modification_times = {
        path: path.stat().st_mtime_ns
        for path in [*output_directory.glob("results/*/*/*.png"), output_directory / "table.csv"]
    }
    (output_directory / "table.md").write_text("my notes")
    monkeypatch.setattr(Scorer, "compute_metrics", None)
    assert main(arguments) == 0
    assert {path: path.stat().st_mtime_ns for path in modification_times} == modification_times
    assert [path.read_text() for path in output_directory.glob(".replaced/*/*")] == ["my notes"]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("--method diffusest --results DiffuseST=x", "clash"),
        ("--results a=x --results a=y", "clash"),
        ("--method adain --method adain", "clash"),
        ("--results x", "NAME=DIRECTORY"),
        ("--results a=nowhere", "nowhere"),
        ("", "at least one method"),
        ("--method adain --steps 5", "steps applies to none"),
        ("--method adain --metrics clop", "'clop'"),
        ("--method adain --measure os:sep", "is not callable"),
        ("--method A=adain --method A=diffusest", "clash"),
        ("--method =adain", "a letter or a digit"),
        ("--sweep alpha", "SETTING=A,B"),
        ("--sweep alpha=0,much", "expected a number from 0 to 1, not 'much'"),
        ("--sweep alpha=0,2", "alpha must be a number from 0 to 1"),
        ("--sweep alpha=0,0.0", "repeats the value 0"),
        ("--sweep alpha=0 --sweep alpha=1", "given twice"),
        ('--sweep prompt="a', "cannot parse --sweep"),
        ("--sweep steps=3,4 --steps 5", "both a fixed value and a sweep"),
        ("--method adain --sweep guidance=1,2", "guidance applies to none"),
        ("--sweep alpha=0,1 --metrics colour --baseline diffusest", "'diffusest (alpha=0)', 'diffusest (alpha=1)'"),
        ("--method adain --metrics colour --baseline adain", "needs a second row"),
        ("--method adain --metrics colour --plot time colour_distance", "x axis must be one of 'colour_distance'"),
        ("--sweep alpha=0,1 --metrics colour --plot colour_distance alpha", "y axis must be one of"),
        ("--method adain --metrics colour --zoom 0,0,1", "zoom must be (left"),
        ("--method adain --metrics colour --zoom 0,0,0.9,0.1", "zoom must span at most"),
        ("--method adain --zoom centre", "expected four numbers"),
        ("--method adain --metrics colour --latex Ours x", "not 'Ours'"),
    ],
)
def test_compare_command_rejects_invalid_arguments_before_writing(
    input_directories, tmp_path, capsys, arguments, message
):
    assert main(["compare", *map(str, input_directories), "-o", str(tmp_path / "output"), *arguments.split()]) == 2
    assert message in capsys.readouterr().err
    assert not (tmp_path / "output").exists()


def test_compare_computes_artfid_from_lpips_and_fid_for_custom_method(
    tiny_model, input_directories, external_results, tmp_path, monkeypatch
):
    def return_content(job):
        return job.content

    monkeypatch.setattr("stylelab.analysis.metrics.registry.ART_FID_RESOLUTION", 96)
    scorer = Scorer("artfid", device="cpu", pretrained=False)
    inputs = sorted(input_directories[0].iterdir())[:1], sorted(input_directories[1].iterdir())[:2]
    table = compare(
        *inputs,
        tmp_path / "output",
        [return_content],
        {"copies": external_results},
        tiny_model,
        metrics=scorer,
        size=96,
    ).table
    (custom_lpips, custom_fid, custom_artfid), (lpips, fid, artfid) = table.to_numpy()
    assert table.index[0].endswith("return_content")
    assert all("random weights" in label for label in table)
    assert custom_lpips == 0 < lpips
    assert abs(fid) < 1e-4 * custom_fid
    assert (custom_artfid, artfid) == pytest.approx((1 + custom_fid, (1 + lpips) * (1 + fid)))


def test_score_grid_embeds_each_image_once_and_rescores_changed_result(input_directories, external_results, tmp_path):
    grid, scorer, embed_calls = PairGrid.from_sources(*input_directories), Scorer("colour", 64, "cpu"), []
    metric = scorer.metrics["colour_distance"]
    scorer.metrics["colour_distance"] = metric._replace(embed=lambda x: embed_calls.append(1) or metric.embed(x))
    assert (
        score_grid(grid, grid.find_results(external_results), scorer, tmp_path / ".scores").pairs[COLOR_LABEL].max()
        == 0
    )
    assert len(embed_calls) == 6 + 3
    shutil.copy(grid.contents["cat"], external_results / "cat_stylized_harvest.png")
    assert (
        score_grid(grid, grid.find_results(external_results), scorer, tmp_path / ".scores").pairs[COLOR_LABEL] > 0
    ).sum() == 1
    assert len(embed_calls) == 6 + 3 + 1
    (external_results / "cat_stylized_harvest.png").unlink()
    with pytest.raises(ImageError, match="cat/harvest"):
        grid.find_results(external_results)


def test_score_rows_embeds_each_input_once_for_all_rows(input_directories):
    paths = sorted(path for directory in input_directories for path in directory.iterdir())
    grid = PairGrid({path.stem: path for path in paths[:4]}, {"style": paths[4]})
    rows = [dict.fromkeys(grid.pairs, path) for path in paths[:3]]
    scorer, embed_calls = Scorer("colour", 64, "cpu"), []
    metric = scorer.metrics["colour_distance"]._replace(references=("content",))
    scorer.metrics["colour_distance"] = metric._replace(embed=lambda x: embed_calls.append(1) or metric.embed(x))
    row_scores = score_rows(grid, rows, scorer)
    assert len(embed_calls) == 3 * 4 + 4
    for result_paths, scores in zip(rows, row_scores, strict=True):
        assert scores.pairs.equals(score_grid(grid, result_paths, scorer).pairs)


@pytest.mark.parametrize("make_square", [Image.Image.resize, ImageOps.fit])
def test_score_grid_aligns_square_results_with_inverted_colors(tmp_path, make_square):
    def compute_top_rows_error(result, content, style):
        actual, expected = (image.convert("L").tobytes()[:2000] for image in (ImageOps.invert(result), content))
        return abs(sum(actual) - sum(expected))

    grid = PairGrid.from_sources([samples.get_path("coffee"), samples.get_path("chapel")], samples.get_path("harvest"))
    for name, path in grid.contents.items():
        ImageOps.invert(make_square(image_io.read_image(path), (128, 128))).save(tmp_path / f"{name}_harvest.png")
    scorer = Scorer("colour", 64, "cpu", custom_metrics={"error": compute_top_rows_error})
    assert score_grid(grid, grid.find_results(tmp_path), scorer).pairs["error"].max() < 1000


def test_score_grid_batched_clip_matches_single_pairs(input_directories, external_results, monkeypatch):
    torch.manual_seed(0)
    image_encoder = VisionTransformer(image_size=224, patch_size=32, width=16, layers=2, heads=2, mlp_ratio=4)
    monkeypatch.setattr("open_clip.create_model", lambda *_: SimpleNamespace(visual=image_encoder))
    grid, scorer = PairGrid.from_sources(*input_directories), Scorer("clip", device="cpu", pretrained=False)
    results = dict(zip(grid.pairs, reversed(grid.find_results(external_results).values()), strict=True))
    expected_scores = [
        scorer(results[content, style], grid.contents[content], grid.styles[style])["style_similarity"]
        for content, style in grid.pairs
    ]
    assert list(score_grid(grid, results, scorer).pairs.iloc[:, 2]) == pytest.approx(expected_scores, abs=1e-5)
    assert max(expected_scores) - min(expected_scores) > 1e-3


@pytest.mark.parametrize("truncated_size", [50, 4096, 5000, -4096, -4])
def test_score_grid_rebuilds_truncated_cache(input_directories, tmp_path, monkeypatch, truncated_size):
    grid, scorer = PairGrid.from_sources(*input_directories), Scorer("colour", 64, "cpu")
    cache_path = tmp_path / ".scores"
    results = {(content, style): grid.contents[content] for content, style in grid.pairs}
    expected = score_grid(grid, results, scorer, cache_path).pairs
    cache_path.write_bytes(cache_path.read_bytes()[:truncated_size])
    assert score_grid(grid, results, scorer, cache_path).pairs.equals(expected)
    monkeypatch.setattr(Scorer, "compute_metrics", None)
    assert score_grid(grid, results, scorer, cache_path).pairs.equals(expected)


def test_score_grid_reports_full_disk(input_directories, external_results, tmp_path, monkeypatch):
    connect = sqlite3.connect

    def connect_with_quota(*args, **kwargs):
        database = connect(*args, **kwargs)
        database.execute("pragma max_page_count = 1")
        return database

    monkeypatch.setattr(sqlite3, "connect", connect_with_quota)
    grid = PairGrid.from_sources(*input_directories)
    with pytest.raises(StylelabError, match=r"\.scores: database or disk is full"):
        score_grid(grid, grid.find_results(external_results), Scorer("colour", 64, "cpu"), tmp_path / ".scores")


def test_compare_mean_is_nan_if_any_pair_is_nan(input_directories, external_results, tmp_path, caplog):
    values = iter([math.nan, 1, 1, 1, 1, 1])
    custom_metrics = {"incomplete": lambda *images: next(values), "complete": lambda *images: 2}
    scorer = Scorer("colour", 64, "cpu", custom_metrics=custom_metrics)
    report = compare(*input_directories, tmp_path / "output", results={"copies": external_results}, metrics=scorer)
    assert math.isnan(report.table.loc["copies", "incomplete"])
    assert report.table.loc["copies", "complete"] == 2
    assert "incomplete is NaN for 1 of 6 pairs" in report.to_markdown()
    assert "incomplete is NaN for 1 of 6 pairs" in caplog.text


def test_comparison_plot_ignores_custom_metric_named_like_role(input_directories, external_results, tmp_path):
    scorer = Scorer("colour", 64, "cpu", custom_metrics={"content_loss": lambda *images: 2})
    report = compare(*input_directories, tmp_path / "output", results={"copies": external_results}, metrics=scorer)
    assert report.table.loc["copies"].to_dict() == {COLOR_LABEL: 0, "content_loss": 2}
    assert report.plot() is None


def test_compare_backs_up_existing_images(input_directories, external_results, tmp_path):
    output_directory, names = tmp_path / "output", ("sheet.jpg", "plot.png")
    output_directory.mkdir()
    for name in names:
        (output_directory / name).write_text(f"user's {name}")
    scorer = Scorer("colour", 64, "cpu")
    scorer.metrics["content_distance"] = scorer.metrics["colour_distance"]._replace(label="x", references=("content",))
    for _ in range(2):
        compare(*input_directories, output_directory, results={"copies": external_results}, metrics=scorer)
    backups = sorted(path.read_bytes() for path in output_directory.glob(".replaced/*/*"))
    assert backups == [b"user's plot.png", b"user's sheet.jpg"]
    assert [Image.open(output_directory / name).format for name in names] == ["JPEG", "PNG"]


def test_compare_export_moves_results_of_removed_images_to_backup(input_directories, external_results, tmp_path):
    output_directory = tmp_path / "output"
    export_directory = output_directory / "flat" / "copies"
    options = {"results": {"copies": external_results}, "metrics": Scorer("colour", 64, "cpu"), "export": True}
    compare(*input_directories, output_directory, **options)
    (export_directory / "notes.txt").write_text("notes")
    compare(input_directories[0] / "cat.png", input_directories[1] / "harvest.png", output_directory, **options)
    assert {path.name for path in export_directory.iterdir()} == {"cat_stylized_harvest.png", "notes.txt"}
    assert len(list(output_directory.glob(".replaced/*/flat/copies/*.png"))) == 5


def test_compare_export_shortens_overlong_name(input_directories, tmp_path):
    options = {"results": {"copies": tmp_path / "copies"}, "metrics": Scorer("colour", 64, "cpu"), "export": True}
    for name in ("x" * 250, "y" * 250):
        (tmp_path / "copies" / name).mkdir(parents=True)
        image_path = shutil.copy(input_directories[0] / "cat.png", tmp_path / "copies" / name / f"{name}.png")
        report = compare(image_path, image_path, tmp_path / "output", **options)
        exported_paths = list((tmp_path / "output" / "flat" / "copies").iterdir())
        assert exported_paths == list(report.grid.find_results(tmp_path / "output" / "flat" / "copies").values())


@pytest.mark.parametrize(
    "names",
    [
        ("diffusest --guidance 1.5", "diffusest --guidance 15"),
        ("custom:shift --offset -1", "custom:shift --offset 1"),
        ("diffusest --style-layers 4-8", "diffusest --style-layers 4,8"),
        ("diffusest --prompt 'a cat!'", "diffusest --prompt 'a cat'"),
        ("offset -1", "offset 1", "offset .1", "offset 1.5", "offset 15", "offset 1e-5", "offset 1e5"),
        ("x" * 80 + "a", "x" * 80 + "b"),
    ],
)
def test_check_unique_names_accepts_different_values(names):
    check_unique_names(names)


@pytest.mark.parametrize("names", [("StyTr2", "stytr-2"), ("adain --alpha 1", "AdaIN --alpha  1")])
def test_check_unique_names_rejects_spelling_variants(names):
    with pytest.raises(StylelabError, match="clash"):
        check_unique_names(names)


def shift_latent(job, offset: float = 0.0):
    return job.model.encode(job.content) + offset


def test_compare_separates_and_resumes_rows_with_equal_slugs(tiny_model, input_directories, tmp_path):
    images = input_directories[0] / "cat.png", input_directories[1] / "harvest.png"

    def get_result_files(*offsets):
        methods = {f"offset {offset}": {"method": shift_latent, "offset": offset} for offset in offsets}
        options = {"model": tiny_model, "metrics": Scorer("colour", 64, "cpu"), "size": 64, "export": True}
        results = compare(*images, tmp_path, methods, resume=True, **options).results
        paths = {offset: results[f"offset {offset}"]["cat", "harvest"] for offset in offsets}
        for offset, path in paths.items():
            (exported_path,) = (tmp_path / "flat" / path.parts[-3]).iterdir()
            assert read_record(path)["settings"]["offset"] == read_record(exported_path)["settings"]["offset"] == offset
        return {offset: (path, path.stat().st_mtime_ns) for offset, path in paths.items()}

    negative_files = get_result_files(-1)
    assert negative_files[-1][0] == tmp_path / "results" / "offset-1" / "cat" / "harvest.png"
    all_files = get_result_files(1, -1)
    assert all_files == negative_files | get_result_files(1)


@pytest.mark.parametrize(
    ("shared_options", "expected_presets"),
    [([], ["paper", "paper", "guided"]), (["--preset", "fast"], ["fast", "paper", "guided"])],
)
def test_compare_applies_shared_preset_where_possible(
    input_directories, tmp_path, monkeypatch, shared_options, expected_presets
):
    selected_presets = []

    def record_preset(grid, backup, model, preset, overrides, **options):
        selected_presets.append(presets.get_preset_name(presets.resolve_settings(model, preset, overrides)))
        return grid, dict.fromkeys(grid.pairs, input_directories[0] / "cat.png"), ""

    monkeypatch.setattr(comparison, "stylize_grid", record_preset)
    rows = [f"--method={row}" for row in ("diffusest", "adain", "diffusest --strength 0.9")]
    arguments = ["compare", *map(str, input_directories), "-o", str(tmp_path), "--model", str(CHECKPOINT)]
    assert main([*arguments, "--metrics", "colour", *rows, *shared_options]) == 0
    assert selected_presets == expected_presets


def test_compare_scores_every_row_without_image_that_one_row_skips(
    tiny_model, input_directories, tmp_path, monkeypatch
):
    monkeypatch.setattr("stylelab.pipeline.request.MAX_OUTPUT_PIXELS", 10_000)
    Image.new("RGB", (128, 64)).save(tmp_path / "wide.png")
    contents, style = [tmp_path / "wide.png", input_directories[0] / "cat.png"], input_directories[1] / "harvest.png"
    methods = {f"size {size}": {"method": "adain", "size": size} for size in (64, 96)}
    report = compare(
        contents, style, tmp_path / "output", methods, model=tiny_model, metrics=Scorer("colour", 64, "cpu")
    )
    assert [list(scores.pairs["content"]) for scores in report.scores.values()] == [["cat"], ["cat"]]
