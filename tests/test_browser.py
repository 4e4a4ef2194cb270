"""Tests the widgets in headless Chromium. All tests share one JupyterLab server, one kernel and one page."""

import re
import shutil

import numpy as np
import pytest
from conftest import CHECKPOINT, compute_pixel_error
from jupyter_lab import (
    LAPTOP_VIEWPORT,
    TIMEOUT_SECONDS,
    execute_command,
    open_page,
    run_cell,
    save_theme_screenshots,
    serve_notebook,
    wait_until,
)
from PIL import Image

from stylelab import read_record, samples, stylize
from stylelab.experiments import user_study
from stylelab.utils import image_io

sync_api = pytest.importorskip("playwright.sync_api")
expect = sync_api.expect

CHROMIUM = shutil.which("chromium") or shutil.which("chromium-browser") or shutil.which("google-chrome")
INTERRUPT_COUNT = 6
MAX_MESSAGE_BYTES = 10 * 2**20  # of a Jupyter server's WebSocket
MAX_THREAD_COUNT_ERROR = 0.05  # mean, in pixel values; the kernel may use another thread count than the test

pytestmark = pytest.mark.skipif(not CHROMIUM, reason="needs Chromium on the PATH")


@pytest.fixture(scope="module")
def notebook_url(tmp_path_factory):
    with serve_notebook(tmp_path_factory.mktemp("jupyter")) as url:
        yield url


@pytest.fixture(scope="module")
def browser():
    expect.set_options(timeout=1000 * TIMEOUT_SECONDS)
    with sync_api.sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=CHROMIUM)


@pytest.fixture(scope="module")
def page(browser, notebook_url):
    return open_page(browser, notebook_url)


def drag_slider(page, name, fraction):
    track = page.locator(".widget-slider, .widget-hslider").filter(has_text=re.compile(f"^{name}")).locator(".slider")
    # A slider ignores clicks on its track for 0.3 s after the previous one, but not drags.
    track.locator(".noUi-handle, .ui-slider-handle").first.hover()
    box = track.bounding_box()
    page.mouse.down()
    page.mouse.move(box["x"] + fraction * box["width"], box["y"] + box["height"] / 2)
    page.mouse.up()


def upload_file(page, button_name, path):
    with page.expect_file_chooser() as chooser:
        page.get_by_role("button", name=button_name, exact=True).click()
    chooser.value.set_files(path)


def expect_status(page, text):
    expect(page.locator(".stylelab-status span")).to_have_text(text)


def download_result(page, expected_history_length):
    expect(page.locator(".history input")).to_have_count(expected_history_length)
    expect_status(page, "Done")
    with page.expect_download() as download:
        page.get_by_text("Download", exact=True).click()
    return download.value.path()


MODEL_CODE = f"""
import stylelab
from stylelab.notebook import Explorer
model = stylelab.load_model({str(CHECKPOINT)!r}, "cpu")
"""
ADAIN_EXPLORER_CODE = MODEL_CODE + "Explorer(model, 128, method='adain')"
# Each tile of the VAE's encoder logs its height, and then blocks while `gate_path` exists.
GATED_EXPLORER_CODE = """
import pathlib, time
def block_tile(encoder, inputs):
    with open({log_path!r}, "a") as log:
        print(inputs[0].shape[2], file=log)
    while pathlib.Path({gate_path!r}).exists():
        time.sleep(0.05)
model.autoencoder.vae.encoder.register_forward_pre_hook(block_tile)
Explorer(model, 64, {{"large": {content_path!r}}}, method="adain")
"""


@pytest.fixture
def gate_path(page, tmp_path):
    """Show an explorer whose content has several tiles at full size, and yield the path that blocks its runs."""
    Image.new("RGB", (800, 800), "red").save(tmp_path / "large.png")
    paths = {"gate_path": "gate", "log_path": "tiles.log", "content_path": "large.png"}
    run_cell(
        page, MODEL_CODE + GATED_EXPLORER_CODE.format(**{key: str(tmp_path / name) for key, name in paths.items()})
    )
    expect_status(page, "Done")
    (tmp_path / "gate").touch()
    yield tmp_path / "gate"
    (tmp_path / "gate").unlink(missing_ok=True)


def test_explorer_slider_upload_brush_and_reload(page, tmp_path):
    run_cell(page, ADAIN_EXPLORER_CODE)
    download_link, history = page.get_by_text("Download", exact=True), page.locator(".history input")
    initial_result, initial_link_box = image_io.read_image(download_result(page, 1)), download_link.bounding_box()

    page.locator(".split").fill("100")
    drag_slider(page, "alpha", 0.95)
    assert download_link.bounding_box() == initial_link_box
    expect(page.locator(".caption")).to_contain_text(re.compile(r"alpha 0\.95?[.,](?!\d)"))
    assert image_io.read_image(download_result(page, 2)) != initial_result
    expect(page.locator(".split")).to_have_value("0")

    large_pixels = np.asarray(image_io.read_image(samples.get_path("coffee")).resize((2400, 1600))) ^ np.uint8(3)
    large_image = Image.fromarray(large_pixels)
    large_image.save(tmp_path / "large.tif")
    assert (tmp_path / "large.tif").stat().st_size > MAX_MESSAGE_BYTES
    upload_file(page, "Upload content", tmp_path / "large.tif")
    unmasked_path = download_result(page, 3)
    assert read_record(unmasked_path)["inputs"]["content"] == image_io.hash_image(large_image)

    page.get_by_role("button", name="Brush", exact=True).click()
    box = page.locator(".frame canvas").bounding_box()
    page.mouse.move(box["x"] + 0.2 * box["width"], box["y"] + box["height"] / 2)
    page.mouse.down()
    page.mouse.move(box["x"] + 0.8 * box["width"], box["y"] + box["height"] / 2, steps=5)
    page.mouse.up()
    masked_result = image_io.read_image(download_result(page, 4))
    content = image_io.resize_image(large_image, (192, 128))
    stroke_box, corner_box = (60, 61, 130, 67), (0, 0, 60, 30)
    assert compute_pixel_error(masked_result.crop(stroke_box), content.crop(stroke_box)) == 0
    assert masked_result.crop(corner_box) == image_io.read_image(unmasked_path).crop(corner_box)

    history.last.click()
    expect(page.locator(".caption")).to_contain_text("Content: cat.")
    execute_command(page, "docmanager:save")
    page.reload()
    assert image_io.read_image(download_result(page, 4)) == initial_result
    assert "model not found" not in page.content()


def test_explorer_brush_click_draws_dot(page):
    run_cell(page, ADAIN_EXPLORER_CODE)
    page.get_by_role("button", name="Brush", exact=True).click()
    page.locator(".frame canvas").click()
    result = image_io.read_image(download_result(page, 2))
    content = image_io.resize_image(image_io.read_image(samples.get_path("cat")), result.size)
    x, y = result.width // 2, result.height // 2
    dot_box, corner_box = (x - 3, y - 3, x + 3, y + 3), (0, 0, 20, 20)
    assert result.crop(dot_box) == content.crop(dot_box)
    assert result.crop(corner_box) != content.crop(corner_box)


def test_explorer_loads_mix_and_rejects_invalid_inputs(page, tiny_model, tmp_path):
    styles = [samples.get_path("daedalus"), samples.get_path("harvest")]
    saved_result = stylize(samples.get_path("cat"), styles, tiny_model, weights=[0.2, 0.8], method="adain", size=64)
    run_cell(page, ADAIN_EXPLORER_CODE)
    upload_file(page, "Load settings", saved_result.save(tmp_path / "mix.png"))
    warning = page.locator(".stylelab-status [role=alert]")
    expect(warning).to_contain_text("has a different style.")
    expect(page.locator(".caption")).to_contain_text("starry-night (weight 0.2) + harvest (weight 0.8)")

    style_menu = page.locator(".stylelab-menu").nth(1)
    style_menu.locator("summary").click()
    expect(style_menu.locator(".options img[src]")).to_have_count(len(samples.STYLE_NAMES))
    save_theme_screenshots(page, "picker")
    style_menu.get_by_role("button", name="daedalus").click()
    result_path = download_result(page, 3)
    assert read_record(result_path)["inputs"] == saved_result.inputs
    assert compute_pixel_error(image_io.read_image(result_path), saved_result.image) < MAX_THREAD_COUNT_ERROR
    expect(warning).to_be_hidden()

    Image.new("L", (96, 64)).save(tmp_path / "black.png")
    mask_menu = page.locator(".stylelab-menu").last
    mask_menu.locator("summary").click()
    mask_menu.get_by_role("textbox").fill(str(tmp_path / "black.png"))
    page.keyboard.press("Enter")
    expect(warning).to_contain_text("black.png' selects no pixels")
    mask_menu.get_by_role("button", name="black.png").click()
    expect(mask_menu.locator(".name")).to_have_text("(none)")
    drag_slider(page, "style region x", 1.1)
    expect(warning).to_contain_text("style_region must be")
    expect(page.locator(".widget-readout").filter(has_text=re.compile(r"0\.00 . 1\.00"))).to_have_count(2)
    assert download_result(page, 3).read_bytes() == result_path.read_bytes()


def test_explorer_layout_fits_laptop_window(page):
    run_cell(page, MODEL_CODE + "Explorer(model, 64, steps=2)")
    page.get_by_text("More settings").click()
    page.locator(".widget-dropdown").filter(has_text="inversion").locator("select").hover()
    for selector in (".stylelab-result", ".stylelab-status button", ".stylelab-status span"):
        expect(page.locator(selector)).to_be_in_viewport(ratio=1)
    texts = page.locator(".stylelab-explorer :is(.widget-label, .widget-readout, .stylelab-button, .label)")
    find_clipped_texts = (
        "items => items.filter(item => item.scrollWidth > item.clientWidth).map(item => item.innerText)"
    )
    assert texts.evaluate_all(find_clipped_texts) == []
    button_names = page.locator(".stylelab-explorer .stylelab-button").all_inner_texts()
    assert len(button_names) == len(set(button_names))
    save_theme_screenshots(page, "explorer")


def test_explorer_finishes_only_latest_of_queued_drags(page, gate_path):
    for fraction in (0.1, 0.3, 0.5):
        drag_slider(page, "alpha", fraction)
    # The kernel handles messages in order, so this reply proves that it has received every drag.
    page.locator(".stylelab-menu summary").first.click()
    page.locator(".stylelab-menu .options img[src]").wait_for()
    gate_path.unlink()
    assert read_record(download_result(page, 2))["settings"]["alpha"] == 0.5


def test_explorer_stop_cancels_between_tiles(page, gate_path):
    log_path = gate_path.with_name("tiles.log")
    log_path.unlink()
    page.get_by_role("button", name="Run at full size").click()
    wait_until(log_path.exists)
    page.get_by_role("button", name="Stop", exact=True).click()
    expect_status(page, "Stopped")
    assert page.get_by_text("Download", exact=True).get_attribute("href") is None
    assert page.locator("img.stylelab-result").get_attribute("src") is None
    gate_path.unlink()
    page.locator(".history input").click()
    expect_status(page, "Done")  # tasks run in order, so the stopped one has ended
    large_tile_heights = [height for height in map(int, log_path.read_text().split()) if height > 64]
    assert len(large_tile_heights) == 1  # the content has 4 tiles


def test_explorer_stops_on_every_toolbar_interrupt(page, gate_path):
    for _ in range(INTERRUPT_COUNT):
        page.get_by_role("button", name="Rerun").click()
        page.get_by_role("button", name="Stop", exact=True).wait_for()
        page.locator(".jp-NotebookPanel-toolbar [data-command='notebook:interrupt-kernel']").click()
        expect_status(page, "Stopped")
    gate_path.unlink()
    page.get_by_role("button", name="Rerun").click()
    expect_status(page, "Done")


ATTENTION_VIEWER_CODE = """
from stylelab.analysis.attention_maps import AttentionMaps
from stylelab.notebook import AttentionViewer
pair = map(stylelab.samples.get_path, ("cat", "harvest"))
AttentionViewer(AttentionMaps(model, *pair, 64, preset="paper", steps=2), model.name)
"""


def test_attention_viewer_pins_query(page):
    run_cell(page, MODEL_CODE + ATTENTION_VIEWER_CODE)
    heatmap, content_image = page.locator("img.widget-image"), page.locator(".stylelab-pointer img")
    for perform_action, expected_position in (
        (lambda: content_image.hover(position={"x": 40, "y": 240}), (12.5, 75)),
        (lambda: content_image.click(position={"x": 248, "y": 80}), (77.5, 25)),
        (lambda: page.keyboard.press("ArrowLeft"), (65, 25)),
        (lambda: (content_image.hover(), drag_slider(page, "layer", 0.9)), (65, 25)),
    ):
        expect_status(page, "Done")
        previous_url = heatmap.get_attribute("src")
        perform_action()
        expect(heatmap).not_to_have_attribute("src", previous_url)
        assert read_marker_position(page) == pytest.approx(expected_position, abs=1)
    save_theme_screenshots(page, "viewer")
    page.locator(".stylelab-pointer").press("Escape")
    content_image.hover()
    assert read_marker_position(page) == pytest.approx((50, 50), abs=1)


def read_marker_position(page):
    """Return the query's x and y, in percent."""
    return page.locator(".stylelab-pointer div").evaluate("({style}) => [style.left, style.top].map(parseFloat)")


RANKING_CODE = """
from stylelab.experiments.dataset import PairGrid
from stylelab.notebook import Ranking
grid = PairGrid.from_sources({contents!r}, {styles!r})
Ranking(grid, {methods!r}, {path!r}, rounds=2)
"""
METHOD_NAMES = ("first", "second", "third")


@pytest.fixture
def ranking_code(input_directories, tmp_path):
    content_directory, style_directory = input_directories
    for method in METHOD_NAMES:
        (tmp_path / method).mkdir()
        for content_path in content_directory.iterdir():
            for style_path in style_directory.iterdir():
                shutil.copy(content_path, tmp_path / method / f"{content_path.stem}_{style_path.name}")
    return RANKING_CODE.format(
        contents=str(content_directory),
        styles=str(style_directory),
        methods={method: str(tmp_path / method) for method in METHOD_NAMES},
        path=str(tmp_path / "votes.csv"),
    )


def start_round(page, participant, expected_round_number):
    participant_input = page.get_by_placeholder("your name or code")
    participant_input.fill(participant)
    participant_input.press("Enter")
    expect(page.get_by_text(f"Round {expected_round_number} of 2.")).to_be_visible()


def select_ranks(page):
    for rank, figure in enumerate(page.locator(".results figure").all(), start=1):
        for menu in figure.locator("select").all():
            menu.select_option(str(rank))


def test_ranking_keeps_state_of_two_browsers_apart(page, browser, notebook_url, ranking_code, tmp_path):
    run_cell(page, ranking_code)
    start_round(page, "p1", 1)
    page.get_by_role("button", name="Submit").click()
    expect(page.get_by_text("Nothing is ranked yet")).to_be_visible()
    select_ranks(page)
    execute_command(page, "docmanager:save")

    # A separate workspace, so that this page does not overwrite the first one's layout.
    with open_page(browser, notebook_url.replace("/lab/", "/lab/workspaces/second/")) as second_page:
        second_page.set_viewport_size(LAPTOP_VIEWPORT | {"width": 900})
        start_round(second_page, "p2", 1)
        second_page.locator(".results").scroll_into_view_if_needed()  # waits until the page's layout is stable
        for figure in second_page.locator(".results figure").all():
            image_box = figure.locator("img").bounding_box()
            for menu in figure.locator("select").all():
                expect(menu).to_have_value("0")
                expect(menu).to_be_in_viewport(ratio=0.99)
                assert image_box["x"] <= menu.bounding_box()["x"] < image_box["x"] + image_box["width"]
        save_theme_screenshots(page, "study")

        expect(page.get_by_placeholder("your name or code")).to_have_value("p1")
        page.get_by_role("button", name="Submit").click()
        expect(page.get_by_text("Saved. Round 2 of 2.")).to_be_visible()
        assert set(user_study.read_votes(tmp_path / "votes.csv")["participant"]) == {"p1"}
        expect(second_page.get_by_text("Round 1 of 2.")).to_be_visible()
        select_ranks(second_page)
        second_page.get_by_role("button", name="Submit").click()
        expect(second_page.get_by_text("Saved. Round 2 of 2.")).to_be_visible()
    assert list(user_study.read_votes(tmp_path / "votes.csv").drop_duplicates("ballot")["participant"]) == ["p1", "p2"]


def test_ranking_resumes_from_file_of_another_process(page, ranking_code, tmp_path):
    ranks = {question: dict(zip(METHOD_NAMES, (1, 2, 3), strict=True)) for question in user_study.QUESTIONS}
    user_study.append_ballot(tmp_path / "votes.csv", "p1", "cat", "harvest", ranks)
    run_cell(page, ranking_code)
    start_round(page, "p2", 1)
    select_ranks(page)
    page.get_by_role("button", name="Submit").dblclick()
    expect(page.get_by_text("Saved. Round 2 of 2.")).to_be_visible()
    start_round(page, "p1", 2)
    select_ranks(page)
    page.get_by_role("button", name="Submit").click()
    expect(page.get_by_text("Saved. You have finished")).to_be_visible()
    ballots = user_study.read_votes(tmp_path / "votes.csv").drop_duplicates("ballot")
    assert list(ballots["participant"]) == ["p1", "p2", "p1"]
    assert not ballots.duplicated(["participant", "content", "style"]).any()
