"""Drives the widgets' callbacks directly, because nbmake passes even when a callback raises."""

import base64
import io
import threading
import time

import numpy as np
import pytest
import torch
from conftest import CHECKPOINT
from PIL import Image, ImageOps
from tiny_pipelines import add_ip_adapter, create_sdxl_pipeline

from stylelab import load_model, samples, stylize
from stylelab.analysis import fourier
from stylelab.analysis.attention_maps import AttentionMaps
from stylelab.methods.registry import BUILT_IN_METHODS
from stylelab.models.loading import adain_weights
from stylelab.models.networks import adain_network
from stylelab.notebook import AttentionViewer, Explorer, ImageGrid, Lab, Panel, slider
from stylelab.notebook.widgets.availability import list_methods
from stylelab.notebook.widgets.frontend import decode_data_url, encode_data_url, encode_png
from stylelab.utils import image_io

CONTENT_PATH, STYLE_PATH = samples.get_path(samples.CONTENT_NAMES[0]), samples.get_path(samples.STYLE_NAMES[0])
INITIAL_SETTINGS = {"size": 64, "steps": 5, "alpha": 0.4}
LEFT_BOX, RIGHT_BOX = (0, 0, 47, 64), (49, 0, 96, 64)
UPLOAD_CHUNK_BYTES = 1000


@pytest.fixture
def explorer(tiny_model):
    return Explorer(tiny_model, **INITIAL_SETTINGS)


@pytest.fixture
def adain_explorer(tiny_model):
    """An explorer whose runs need no U-Net pass."""
    return Explorer(tiny_model, 64, method="adain")


def send_frontend_message(widget, message):
    widget._handle_custom_msg(message, [])


def upload_file(button, name, data):
    for offset in range(0, len(data), UPLOAD_CHUNK_BYTES):
        chunk = base64.b64encode(data[offset : offset + UPLOAD_CHUNK_BYTES]).decode()
        send_frontend_message(button, {"name": name, "size": len(data), "offset": offset, "chunk": chunk})


def create_left_half_mask():
    mask = Image.new("L", (96, 64))
    mask.paste(255, (0, 0, 48, 64))
    return mask


def create_left_half_brush_url():
    strokes = Image.new("RGB", (96, 64), "magenta")
    strokes.putalpha(create_left_half_mask())
    return encode_data_url(strokes)


def assert_control_redraws(panel, name, value):
    previous_image = bytes(panel.image.value)
    panel.controls[name].value = value
    assert panel.worker.text == "Done"
    assert bytes(panel.image.value) != previous_image


CONTROL_VALUES = {
    "alpha": 0.8,
    "content_layers": (6, 9),
    "style_layers": (6, 9),
    "order": "style-first",
    "prompt": "dog",
    "style_elements": ("key",),
    "residual_layers": (3, 4),
    "guidance": 2,
    "steps": 4,
    "stroke_scale": 2,
    "style_region": (0, 0, 0.5, 0.5),
    "keep_colours": True,
    "preset": "guided",
    "method": "styleid",
}


def test_explorer_controls_change_result_and_revert_from_cache(explorer, unet_batch_sizes):
    initial_image = explorer.result.image
    for name, value in CONTROL_VALUES.items():
        control = explorer.controls[name]
        initial_value, control.value = control.value, value
        assert explorer.worker.text == "Done", name
        assert explorer.result.image != initial_image, name
        unet_batch_sizes.clear()
        control.value = initial_value
        assert (explorer.result.image, unet_batch_sizes) == (initial_image, []), name


def test_explorer_slider_reuses_inversions_and_shows_previews(explorer, unet_batch_sizes, monkeypatch):
    monkeypatch.setattr("stylelab.notebook.widgets.previews.PREVIEW_INTERVAL", 0)
    monkeypatch.setattr("stylelab.notebook.widgets.previews.COLOR_PREVIEW_DELAY", threading.TIMEOUT_MAX)
    viewer, updates = explorer.viewer, []
    viewer.observe(lambda _: updates.append((viewer.download_bytes, threading.current_thread())), "after")
    explorer.controls["guidance"].value = 3
    assert unet_batch_sizes == [2] * 4  # the first of the five steps has an unchanged latent, so it is cached
    assert updates == [(b"", threading.current_thread())] * 6
    assert image_io.read_image(io.BytesIO(viewer.download_bytes)) == image_io.read_image(decode_data_url(viewer.after))


def test_explorer_color_preview_runs_no_network_and_respects_mask(tiny_model):
    explorer = Explorer(tiny_model, 64, steps=2)
    upload_file(explorer.pickers["style"].upload_button, "red.png", encode_png(Image.new("RGB", (64, 64), "red")))
    upload_file(explorer.pickers["mask"].upload_button, "mask.png", encode_png(create_left_half_mask()))
    send_frontend_message(explorer.worker, "poll")
    with tiny_model.memory.lock:  # blocks the worker thread before its first forward pass
        explorer.controls["steps"].value = 4
        deadline = time.monotonic() + 60
        while explorer.viewer.badge == "out of date" and time.monotonic() < deadline:
            send_frontend_message(explorer.worker, "poll")
        assert (explorer.viewer.badge, explorer.viewer.download_bytes) == ("preview: colors only", b"")
        preview = image_io.read_image(decode_data_url(explorer.viewer.after))
    content = image_io.resize_image(image_io.read_image(CONTENT_PATH), preview.size)
    protected_box = (0, 0, preview.width // 3, preview.height)
    assert preview.crop(protected_box) == content.crop(protected_box)
    assert preview.getpixel((preview.width - 1, 0)) == (255, 0, 0)
    explorer.worker.wait()
    assert (explorer.viewer.badge, explorer.result.settings.steps) == ("", 4)


def test_explorer_status_reports_phases_in_order(explorer):
    statuses = []
    explorer.worker.observe(lambda change: statuses.append(change["new"]), "text")
    explorer.pickers["content"].menu.value = "coffee"
    assert statuses.index("Inverting the content") < statuses.index("Sampling") < statuses.index("Finishing")


def test_image_picker_keeps_uploads_of_same_name_and_accepts_path(adain_explorer, tiny_model, image_pair):
    def stylize_content(content):
        return stylize(content, STYLE_PATH, tiny_model, method="adain", size=64).image

    explorer, picker = adain_explorer, adain_explorer.pickers["content"]
    for image in image_pair:
        upload_file(picker.upload_button, "image.png", encode_png(image))
        assert explorer.result.image == stylize_content(image)
    send_frontend_message(picker.menu, {"path": f'"{samples.get_path("coffee")}"'})
    assert explorer.result.image == stylize_content(samples.get_path("coffee"))
    picker.menu.value = "image.png"
    assert explorer.result.image == stylize_content(image_pair[0])


def test_explorer_displays_translucent_content_on_white(adain_explorer):
    explorer = adain_explorer
    content = Image.new("RGBA", (64, 64), (255, 0, 0, 128))
    upload_file(explorer.pickers["content"].upload_button, "translucent.png", encode_png(content))
    assert Image.open(decode_data_url(explorer.viewer.before)).getpixel((0, 0)) == (255, 127, 127)
    assert explorer.result.image.getchannel("A").getextrema() == (128, 128)


def test_settings_form_hides_text_condition_without_style_encoder(explorer, tiny_model, monkeypatch):
    assert "text_condition" in explorer.controls
    monkeypatch.setattr(tiny_model, "has_style_encoder", False)
    explorer.form.load_values({"method": "diffusest"})
    assert "text_condition" not in explorer.controls


def test_explorer_applies_second_style_and_mask_modes(adain_explorer):
    explorer = adain_explorer
    first_style_only = explorer.result.image
    content = image_io.resize_image(image_io.read_image(CONTENT_PATH), (96, 64))
    explorer.pickers["second_style"].menu.value = "harvest"
    explorer.controls["second_weight"].value = 0.8
    mixed = explorer.result.image
    assert mixed != first_style_only
    upload_file(explorer.pickers["mask"].upload_button, "mask.png", encode_png(create_left_half_mask()))
    for mask_mode, expected_left, expected_right in (("protect", content, mixed), ("stylize", mixed, content)):
        explorer.controls["mask_mode"].value = mask_mode
        assert explorer.result.image.crop(LEFT_BOX) == expected_left.crop(LEFT_BOX)
        assert explorer.result.image.crop(RIGHT_BOX) == expected_right.crop(RIGHT_BOX)
    explorer.controls["mask_mode"].value = "use the first style"
    assert explorer.result.image.crop(LEFT_BOX) == first_style_only.crop(LEFT_BOX)
    assert explorer.controls["second_weight"].disabled


def test_explorer_history_restores_content_mask_and_settings(adain_explorer):
    explorer = adain_explorer
    explorer.viewer.brush_url = create_left_half_brush_url()
    masked_result = explorer.result.image
    explorer.pickers["content"].menu.value = "astronaut"
    assert (explorer.viewer.brush_url, explorer.result.inputs["protect"]) == ("", None)
    explorer.controls["alpha"].value = 0.8
    send_frontend_message(explorer.viewer, {"restore": 2})
    assert (explorer.result.image, explorer.controls["alpha"].value) == (masked_result, 1)
    assert len(explorer.viewer.history) == 4


def test_explorer_loads_saved_settings_and_runs_at_full_size(adain_explorer, tiny_model, image_pair):
    explorer, content = adain_explorer, image_pair[0]
    saved_result = stylize(content, STYLE_PATH, tiny_model, method="styleid", gamma=0.3, steps=3, size=72)
    upload_file(explorer.pickers["content"].upload_button, "content.png", encode_png(content))
    upload_file(explorer.settings_upload, "saved.png", saved_result.encode_png())
    assert (explorer.result.image, explorer.controls["method"].value) == (saved_result.image, "styleid")
    send_frontend_message(explorer.viewer, {"full_size": True})
    assert Image.open(io.BytesIO(explorer.viewer.download_bytes)).size == content.size


def test_explorer_rerun_repeats_stopped_full_size_run(adain_explorer, tiny_model):
    explorer, content = adain_explorer, Image.new("RGB", (120, 80), "red")
    upload_file(explorer.pickers["content"].upload_button, "red.png", encode_png(content))
    send_frontend_message(explorer.worker, "poll")
    with tiny_model.memory.lock:
        send_frontend_message(explorer.viewer, {"full_size": True})
        send_frontend_message(explorer.worker, "stop")
    send_frontend_message(explorer.worker, "rerun")
    explorer.worker.wait()
    assert explorer.result.image.size == content.size
    explorer.controls["alpha"].value = 0.5
    explorer.worker.wait()
    assert explorer.result.image.size == (96, 64)


def test_explorer_run_error_clears_result_and_download(tiny_model):
    def divide_latent(job, divisor: int = 1):
        return job.model.encode(job.content) * (1 / divisor)

    explorer = Explorer(tiny_model, 64, method=divide_latent)
    explorer.controls["divisor"].value = 0
    assert (explorer.worker.is_error, explorer.worker.text) == (True, "ZeroDivisionError: division by zero")
    assert (explorer.result, explorer.viewer.after, explorer.viewer.download_bytes) == (None, "", b"")
    explorer.controls["divisor"].value = 2
    assert (explorer.worker.is_error, explorer.result.settings.divisor) == (False, 2)


def test_explorer_rejected_file_keeps_result_and_selection(adain_explorer):
    explorer = adain_explorer
    buttons = {name: picker.upload_button for name, picker in explorer.pickers.items()}
    upload_file(buttons["mask"], "left.png", encode_png(create_left_half_mask()))
    result, download_bytes = explorer.result, explorer.viewer.download_bytes
    for button, filename, data, expected_reason in (
        (buttons["style"], "<img src=x>.jpg", b"<html>", "it is not an image"),
        (buttons["mask"], "black.png", encode_png(Image.new("L", (96, 64))), "selects no pixels"),
        (buttons["mask"], "square.png", encode_png(Image.new("L", (64, 64), 255)), "not the aspect ratio"),
        (buttons["content"], "line.png", encode_png(Image.new("RGB", (900, 2))), "maximum aspect ratio"),
        (explorer.settings_upload, "plain.png", encode_png(result.image), "not an image saved by stylelab"),
    ):
        upload_file(button, filename, data)
        assert filename in explorer.worker.warning and expected_reason in explorer.worker.warning
        assert explorer.result is result and explorer.viewer.download_bytes == download_bytes
        selections = [picker.menu.value for picker in explorer.pickers.values()]
        assert selections == ["cat", "starry-night", "(none)", "left.png"]
    explorer.controls["alpha"].value = 0.6
    assert (explorer.worker.warning, explorer.result.settings.alpha) == ("", 0.6)


def test_region_control_follows_its_sliders_and_moves_them(adain_explorer):
    control = adain_explorer.controls["style_region"]
    control.children[1].value = (0.25, 0.75)
    assert control.value == adain_explorer.result.settings.style_region == (0, 0.25, 1, 0.75)
    control.value = (0.5, 0, 1, 0.5)
    assert [child.value for child in control.children] == [(0.5, 1), (0, 0.5)]
    assert adain_explorer.result.settings.style_region == (0.5, 0, 1, 0.5)


def test_explorer_rejected_region_is_reverted_and_method_menu_stays_accurate(explorer):
    result, horizontal_slider = explorer.result, explorer.controls["style_region"].children[0]
    horizontal_slider.value = (0.5, 0.5)
    assert "style_region must be" in explorer.worker.warning
    assert (horizontal_slider.value, explorer.result) == ((0, 1), result)
    explorer.controls["method"].value = "adain"
    assert explorer.controls["method"].value == explorer.result.settings.method == "adain"


def test_explorer_brush_strokes_are_visible_only_while_selected(adain_explorer):
    explorer, menu = adain_explorer, adain_explorer.pickers["mask"].menu
    assert menu.options == ["(none)"]  # an empty brush mask cannot be selected
    explorer.viewer.brush_url = brush_url = create_left_half_brush_url()
    masked_image = explorer.result.image
    menu.value = "(none)"
    assert (explorer.viewer.brush_url, explorer.result.inputs["protect"]) == ("", None)
    menu.value = "(brush)"
    assert (explorer.viewer.brush_url, explorer.result.image) == (brush_url, masked_image)
    explorer.viewer.brush_url = encode_data_url(Image.new("RGBA", (96, 64)))
    assert "mask '(brush)' selects no pixels" in explorer.worker.warning
    assert (explorer.viewer.brush_url, explorer.result.image) == (brush_url, masked_image)
    explorer.viewer.brush_url = ""
    assert (menu.options, menu.value, explorer.controls["mask_mode"].disabled) == (["(none)"], "(none)", True)


def test_explorer_caption_names_inputs_and_rounds_slider_values(adain_explorer):
    explorer = adain_explorer
    explorer.pickers["second_style"].menu.value = "harvest"
    explorer.controls["second_weight"].value = 0.8
    explorer.viewer.brush_url = create_left_half_brush_url()
    explorer.controls["alpha"].value = 0.9499999999999998
    assert explorer.result.settings.alpha == 0.95
    for expected_text in ("starry-night (weight 0.2) + harvest (weight 0.8)", "Mask: (brush)", "alpha 0.95"):
        assert expected_text in explorer.viewer.caption


def test_explorer_load_settings_restores_mix_and_names_differing_inputs(adain_explorer, tiny_model):
    explorer, styles = adain_explorer, [samples.get_path("daedalus"), samples.get_path("harvest")]
    protect = ImageOps.invert(create_left_half_mask())
    options = {"weights": [1, 3], "protect": protect, "method": "adain", "size": 64, "alpha": 0.5}
    saved_result = stylize(CONTENT_PATH, styles, tiny_model, **options)
    explorer.pickers["content"].menu.value = "coffee"
    upload_file(explorer.settings_upload, "mix.png", saved_result.encode_png())
    assert (explorer.pickers["second_style"].menu.value, explorer.result.inputs["weights"]) == ("harvest", [0.25, 0.75])
    assert explorer.worker.warning.endswith("has a different content, style, mask.")
    explorer.pickers["content"].menu.value, explorer.pickers["style"].menu.value = "cat", "daedalus"
    assert explorer.worker.warning.endswith("has a different mask.")
    upload_file(explorer.pickers["mask"].upload_button, "mask.png", encode_png(create_left_half_mask()))
    upload_file(explorer.settings_upload, "mix.png", saved_result.encode_png())
    assert (explorer.worker.warning, explorer.controls["mask_mode"].value) == ("", "stylize")
    assert explorer.result.image == saved_result.image


def assert_explorer_matches_stylize(explorer, model, **settings):
    assert (explorer.worker.text, explorer.worker.warning) == ("Done", "")
    assert explorer.result.image == stylize(CONTENT_PATH, STYLE_PATH, model, size=64, **settings).image


def test_explorer_adapts_solver_and_seed_to_inversion(tiny_model):
    explorer = Explorer(tiny_model, 64, method="z-star", steps=2)
    explorer.controls["solver"].value = "dpm++"
    explorer.controls["inversion"].value = "fixed-point"
    assert_explorer_matches_stylize(
        explorer, tiny_model, method="z-star", steps=2, solver="dpm++", inversion="fixed-point"
    )
    assert "seed" not in explorer.controls
    explorer.controls["inversion"].value = "edit-friendly"
    explorer.controls["seed"].value = 3
    assert_explorer_matches_stylize(explorer, tiny_model, method="z-star", steps=2, inversion="edit-friendly", seed=3)
    assert explorer.controls["solver"].disabled and "fast" not in explorer.controls["preset"].options
    explorer.controls["inversion"].value = "ddim"
    explorer.controls["solver"].value = "angular"
    assert_explorer_matches_stylize(explorer, tiny_model, method="z-star", steps=2, solver="angular")
    assert explorer.controls["preset"].value == explorer.result.preset == "fast"


def test_explorer_offers_adain_vgg_only_with_its_weights(tiny_model, tmp_path, monkeypatch):
    monkeypatch.setenv(adain_weights.DIRECTORY_VARIABLE, str(tmp_path))
    offered_methods = Explorer(tiny_model, 64, method="adain").controls["method"].options
    assert set(BUILT_IN_METHODS) - set(offered_methods) == {"instant-style", "adain-vgg"}
    torch.save(adain_network.create_encoder().state_dict(), tmp_path / adain_weights.ENCODER_FILENAME)
    torch.save(adain_network.create_decoder().state_dict(), tmp_path / adain_weights.DECODER_FILENAME)
    explorer = Explorer(tiny_model, 64, method="adain")
    explorer.controls["method"].value = "adain-vgg"
    assert_explorer_matches_stylize(explorer, tiny_model, method="adain-vgg")


def test_explorer_runs_cross_image_attention(tiny_model):
    explorer = Explorer(tiny_model, 64, method="cross-image-attention", steps=3)
    explorer.controls["contrast"].value = 2
    assert_explorer_matches_stylize(explorer, tiny_model, method="cross-image-attention", steps=3, contrast=2)
    assert explorer.controls["preset"].options == ("paper", "guided")


def test_explorer_offers_only_what_sdxl_with_ip_adapter_runs(tmp_path):
    model = load_model(add_ip_adapter(create_sdxl_pipeline(), tmp_path))
    explorer = Explorer(model, 64, method="instant-style", steps=2)
    explorer.controls["guidance"].value = 2
    assert_explorer_matches_stylize(explorer, model, method="instant-style", steps=2, guidance=2)
    assert "control_scale" not in explorer.controls  # the model has no ControlNet
    assert explorer.controls["preset"].options == ("paper", "fast")
    assert "instant-style" in list_methods(model)


def test_worker_runs_only_latest_request_and_stop_clears_result(explorer, tiny_model, unet_batch_sizes):
    worker, viewer = explorer.worker, explorer.viewer
    send_frontend_message(worker, "poll")  # with a front end attached, runs are asynchronous
    with tiny_model.memory.lock:
        for guidance in (2, 3, 4, 5, 6):
            explorer.controls["guidance"].value = guidance
        assert (worker.is_busy, viewer.download_bytes, viewer.badge) == (True, b"", "out of date")
    worker.wait()
    assert explorer.result.settings.guidance == 6
    assert len(unet_batch_sizes) <= 4 + 1  # one run, and at most one step of a cancelled run
    with tiny_model.memory.lock:
        explorer.pickers["content"].menu.value = "coffee"
        send_frontend_message(worker, "stop")
    assert (worker.text, viewer.after, viewer.download_bytes) == ("Stopped", "", b"")
    send_frontend_message(worker, "rerun")
    worker.wait()
    expected_result = stylize(samples.get_path("coffee"), STYLE_PATH, tiny_model, guidance=6, **INITIAL_SETTINGS)
    assert explorer.result.image == expected_result.image


@pytest.mark.parametrize(
    "overrides", [{"method": "styleid", "gamma": 0.3}, {"preset": "guided", "seed": 7}, {"residual_layers": (3, 7)}]
)
def test_explorer_keeps_initial_overrides(tiny_model, overrides):
    settings = {"size": 64, "steps": 2, **overrides}
    explorer = Explorer(tiny_model, **settings)
    assert explorer.result.image == stylize(CONTENT_PATH, STYLE_PATH, tiny_model, **settings).image
    explorer.controls["keep_colours"].value = True
    assert explorer.result.image == stylize(CONTENT_PATH, STYLE_PATH, tiny_model, keep_colours=True, **settings).image


def test_panel_raises_initial_error_and_displays_later_errors():
    def draw_image(divisor):
        return Image.new("RGB", (10 // divisor, 1))

    with pytest.raises(ZeroDivisionError):
        Panel(draw_image, divisor=slider(0, 0, 5))
    panel = Panel(draw_image, divisor=slider(1, 0, 5))
    panel.controls["divisor"].value = 0
    assert "ZeroDivisionError" in panel.worker.text
    assert panel.image.layout.visibility == "hidden"
    panel.controls["divisor"].value = 2
    assert (panel.image.layout.visibility, Image.open(io.BytesIO(panel.image.value)).width) == ("visible", 5)


def test_lab_play_redraws_for_each_control():
    panel = Lab("ci", CHECKPOINT).play(alpha=slider(0.2, 0, 1, 0.1), style_layers=slider((4, 11), 3, 11), prompt="")
    for name, value in (("alpha", 0.9), ("style_layers", (4, 5)), ("prompt", "dog"), ("content", "coffee")):
        assert_control_redraws(panel, name, value)


def test_attention_viewer_attends_to_similar_region(compact_model):
    content, style = Image.new("RGB", (128, 128), "black"), Image.new("RGB", (192, 128), "black")
    content.paste("white", (0, 0, 64, 128))  # the left half
    style.paste("white", (0, 0, 192, 64))  # the top half
    maps = AttentionMaps(compact_model, content, style, 128, preset="paper", steps=6)
    white_query_map, black_query_map = (maps.compute_weights([x, 0.5], 10, maps.timesteps[0]) for x in (0.2, 0.8))
    assert (white_query_map.shape, float(white_query_map.sum())) == ((16, 24), pytest.approx(1))
    assert white_query_map[:8].sum() > black_query_map[:8].sum()
    viewer = AttentionViewer(maps, "")
    for name, value in (("position", [0.1, 0.9]), ("layer", 10), ("t", maps.timesteps[0])):
        assert_control_redraws(viewer, name, value)


def test_lab_uses_custom_images_and_disambiguates_names(input_directories, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "contents").mkdir()
    Image.new("RGB", (80, 80), "red").save("contents/cat.png")
    style_paths = [input_directories[0] / "cat.png", samples.get_path("harvest")]
    lab = Lab("ci", CHECKPOINT, photos="contents", styles=style_paths)
    assert lab.pairs == [("cat", "cat (style)"), ("cat", "harvest")]
    assert lab.load_image("cat").getpixel((9, 9)) == (255, 0, 0) != lab.load_image("cat (style)").getpixel((9, 9))
    assert lab.play(alpha=slider(0.2, 0, 1, 0.1)).controls["content"].options == ("cat",)


def test_lab_save_exports_full_resolution(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    lab, large_image = Lab("ci", CHECKPOINT), image_io.crop_square(image_io.read_image(CONTENT_PATH), 600)
    assert lab.add_figure("grid", "Title", ImageGrid([[large_image, large_image]]), "Footer").width < 600
    saved_pixels = np.asarray(Image.open(lab.save("grid.png")))
    assert any((saved_pixels[top : top + 600, 4:604] == np.asarray(large_image)).all() for top in range(60))
    lab.add_figure("plot", r"$\bad{$", fourier.plot_spectra({"a": torch.randn(4, 8, 8)}))
    assert all(lab.save(f"{name}.pdf", name).read_bytes().startswith(b"%PDF") for name in ("grid", "plot"))
