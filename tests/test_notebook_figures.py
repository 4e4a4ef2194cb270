"""A notebook's grids, footers and scorecard, and the gallery that `stylelab figures` writes."""

import numpy as np
import pytest
from PIL import Image

from stylelab import StylelabError
from stylelab.notebook import Lab, gallery, profiles, report_view
from stylelab.notebook.figure_store import FigureStore, render_figure

ALPHA_VARIANTS = {"low": {"alpha": 0.2}, "high": {"alpha": 0.8}}


@pytest.fixture
def lab(tiny_model, tmp_path, monkeypatch):
    monkeypatch.setenv(profiles.FIGURES_VARIABLE, str(tmp_path))
    return Lab("ci", tiny_model)


def test_create_grid_equals_single_runs_and_labels_differences(lab):
    grid = lab.create_grid(ALPHA_VARIANTS, baseline="low", method="adain")
    results, differences = grid.rows
    assert results[2:] == [lab.stylize(*lab.pairs[0], method="adain", **item) for item in ALPHA_VARIANTS.values()]
    assert [image is None for image in differences] == [True, True, True, False]
    assert grid.row_labels[1].startswith('difference from "low"')


@pytest.mark.parametrize(("variants", "message"), [({}, "variants is empty"), (ALPHA_VARIANTS, "baseline must be")])
def test_create_grid_rejects_invalid_columns_before_running(lab, unet_batch_sizes, variants, message):
    with pytest.raises(StylelabError, match=message):
        lab.create_grid(variants, baseline="medium")
    assert unet_batch_sizes == []


def test_stylize_pairs_sees_edit_by_custom_method(lab):
    bias = lab.model.autoencoder.vae.encoder.conv_out.bias
    original_bias = bias.clone()

    def edit_encoder(job):
        bias.data += 1
        return job.model.encode(job.content)

    try:
        variants = [{"method": "adain"}, {"method": edit_encoder}, {"method": "adain"}]
        ((before, _, after),) = lab.stylize_pairs(lab.pairs[:1], variants)
    finally:
        bias.data.copy_(original_bias)
    assert before != after


def test_footer_names_each_model_and_setting_once(lab):
    model = "Model: checkpoint (not the paper's weights)"
    assert lab.describe_variants(ALPHA_VARIANTS.values()) == (
        f"{model}. Method: diffusest. Base settings: size 64, steps 5, guidance 7.5, alpha swept."
    )
    assert lab.describe_variants([{}, {"method": "styleid"}]) == (
        f"{model}. Base settings: preset paper, size 64, steps 5; otherwise defaults."
    )


def test_footer_of_narrow_figure_takes_one_line(lab):
    image = Image.new("RGB", (200, 200))
    assert render_figure(image, "", lab.describe_setup()).height == render_figure(image, "", "Short.").height


def test_min_size_of_figures_exceeds_model_default_except_in_smoke_test(tiny_model, monkeypatch):
    monkeypatch.setattr(tiny_model, "default_size", 256)
    monkeypatch.setenv(profiles.MIN_SIZE_VARIABLE, str(gallery.MIN_RESULT_SIZE))
    lab = Lab("compact", tiny_model)
    assert lab.get_settings().size == lab.load_image("cat").width == 384
    assert Lab("ci", tiny_model).get_settings().size == 64


def write_noise_figure(directory):
    pixels = np.random.default_rng(0).integers(0, 256, (200, 600, 3), np.uint8)
    FigureStore(directory).add_figure(
        "noise", "Fig. 1: \N{GREEK SMALL LETTER ALPHA}", Image.fromarray(pixels), "Footer"
    )


def test_gallery_lowers_quality_to_fit_size_limit(tmp_path, caplog):
    write_noise_figure(tmp_path)
    gallery.compress_figures(tmp_path)
    max_bytes = gallery.GALLERY_PAGE_BYTES + (tmp_path / "noise.webp").stat().st_size
    (tmp_path / "table.md").write_text("x" * 10_000)
    write_noise_figure(tmp_path)
    gallery.compress_figures(tmp_path, max_bytes)
    assert sorted(path.name for path in tmp_path.iterdir()) == ["noise.webp", "table.md"]
    assert sum(path.stat().st_size for path in tmp_path.iterdir()) <= max_bytes - gallery.GALLERY_PAGE_BYTES
    page = gallery.write_gallery_page(tmp_path).read_text("utf-8")
    assert "### Fig. 1: \N{GREEK SMALL LETTER ALPHA}\n\n![noise](noise.webp)" in page
    assert caplog.text == ""
    gallery.compress_figures(tmp_path, 1)
    assert "above the limit" in caplog.text


def test_scorecard_lists_only_saved_claims_in_color(lab):
    (summary,) = report_view.tabulate_quick_runs(lab)
    assert summary.description.startswith("0 of ")
    lab.record_claim("Fig. 1", "claim", "loss", {"a": np.linspace(2, 2.1, 9), "b": np.ones(9)}, footer="The setup.")
    _, verdicts, setups = report_view.tabulate_quick_runs(lab)
    assert list(verdicts.data["verdict"]) == ["holds"]
    assert f"background: {report_view.VERDICT_COLORS['holds']}" in verdicts.to_html()
    assert "The setup." in setups.to_html()
