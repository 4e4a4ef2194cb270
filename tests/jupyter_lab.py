"""Runs a JupyterLab server with default settings, and drives a notebook in a Playwright page."""

import json
import os
import re
import secrets
import subprocess
import sys
import time
from contextlib import contextmanager
from pathlib import Path

import nbformat
from conftest import find_free_port

ROOT = Path(__file__).parent.parent
TIMEOUT_SECONDS = 180
POLL_INTERVAL_SECONDS = 0.1
LAPTOP_VIEWPORT = {"width": 1366, "height": 768}
# A page that opens or reloads would otherwise restore the widgets of every earlier test.
CLOSE_WIDGETS_CODE = "import ipywidgets; ipywidgets.Widget.close_all()\n"
USER_SETTINGS = {
    "apputils-extension/notification": {"fetchNews": "false"},  # its prompt would cover part of the widgets
    # Two pages that autosave one notebook get a modal "File Changed" dialog.
    "docmanager-extension/plugin": {"autosave": False},
}


def wait_until(condition):
    deadline = time.monotonic() + TIMEOUT_SECONDS
    while not condition():
        assert time.monotonic() < deadline, f"{condition} is still false after {TIMEOUT_SECONDS} s"
        time.sleep(POLL_INTERVAL_SECONDS)


@contextmanager
def serve_notebook(root_directory):
    """Serve `root_directory` as `make lab` serves a checkout. Yield the URL of a notebook with one empty code cell."""
    (root_directory / "notebooks").mkdir()
    cells = [nbformat.v4.new_code_cell(), nbformat.v4.new_markdown_cell("Text")]
    metadata = {"kernelspec": {"name": "python3", "display_name": "Python 3"}}
    nbformat.write(nbformat.v4.new_notebook(cells=cells, metadata=metadata), root_directory / "notebooks" / "a.ipynb")
    port, token = find_free_port(), secrets.token_hex()
    options = [f"--port={port}", "--ip=127.0.0.1", "--no-browser", f"--IdentityProvider.token={token}"]
    options += ["--LabApp.news_url=None", "--LabApp.extension_manager=readonly", "--expose-app-in-browser"]
    options += ["--LabApp.check_for_updates_class=jupyterlab.NeverCheckForUpdate"]
    if hasattr(os, "geteuid") and os.geteuid() == 0:
        options.append("--allow-root")
    options += re.search(r"jupyter lab (\S+) ", (ROOT / "Makefile").read_text()).groups()
    directories = {f"JUPYTER_{name}_DIR": str(root_directory / name) for name in ("CONFIG", "RUNTIME", "DATA")}
    for plugin, settings in USER_SETTINGS.items():
        path = root_directory / "CONFIG" / "lab" / "user-settings" / "@jupyterlab" / f"{plugin}.jupyterlab-settings"
        path.parent.mkdir(parents=True)
        path.write_text(json.dumps(settings))
    command = [sys.executable, "-m", "jupyterlab", *options]
    with subprocess.Popen(command, cwd=root_directory, env=os.environ | directories) as server:
        try:
            wait_until(lambda: server.poll() is not None or any((root_directory / "RUNTIME").glob("jpserver-*.json")))
            yield f"http://127.0.0.1:{port}/lab/tree/notebooks/a.ipynb?token={token}"
        finally:
            server.terminate()


def open_page(browser, url):
    """Open `url` in a new browser context, which shares no cookies or storage with the others."""
    page = browser.new_page(viewport=LAPTOP_VIEWPORT)
    page.set_default_timeout(1000 * TIMEOUT_SECONDS)
    page.goto(url)
    return page


def execute_command(page, command, **arguments):
    page.evaluate("async ([id, args]) => void await jupyterapp.commands.execute(id, args)", [command, arguments])


def run_cell(page, code):
    """Replace the notebook's code with `code`, run it, and scroll its output into view."""
    page.get_by_text("| Idle").wait_for()
    execute_command(page, "notebook:clear-all-cell-outputs")
    set_source = "code => jupyterapp.shell.currentWidget.model.cells.get(0).sharedModel.setSource(code)"
    page.evaluate(set_source, CLOSE_WIDGETS_CODE + code)
    execute_command(page, "notebook:run-all-cells")
    error_output = page.locator("[data-mime-type='application/vnd.jupyter.error']")
    page.locator(".jp-OutputArea :is(.stylelab-status, .stylelab-ranking)").or_(error_output).first.wait_for()
    assert error_output.all_inner_texts() == []
    page.locator(".jp-OutputArea-output").last.evaluate("output => output.scrollIntoView({block: 'center'})")


def save_theme_screenshots(page, name):
    """Write a screenshot in each theme to the directory STYLELAB_SCREENSHOTS, if it is set."""
    if not (output_directory := os.environ.get("STYLELAB_SCREENSHOTS")):
        return
    for theme in ("Dark", "Light"):
        execute_command(page, "apputils:change-theme", theme=f"JupyterLab {theme}")
        page.locator(f"body[data-jp-theme-name='JupyterLab {theme}']").wait_for(state="attached")
        page.locator("#jupyterlab-splash").wait_for(state="detached")
        page.screenshot(path=Path(output_directory, f"{name}-{theme}.png"))
