"""`Explorer`, an interactive front end for `stylize`."""

import io
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import ipywidgets as widgets
from PIL import Image

from stylelab import samples
from stylelab.analysis.plotting.image_grid import describe_setup, fit_to_cell
from stylelab.models.base import Model
from stylelab.notebook.widgets.controls import CONTROLS_CSS_CLASS
from stylelab.notebook.widgets.frontend import encode_data_url
from stylelab.notebook.widgets.inputs_form import Inputs, InputsForm
from stylelab.notebook.widgets.previews import PreviewRenderer
from stylelab.notebook.widgets.record_comparison import describe_differences
from stylelab.notebook.widgets.result_viewer import ResultViewer, encode_for_display
from stylelab.notebook.widgets.settings_form import SettingsForm
from stylelab.notebook.widgets.upload_button import UploadButton
from stylelab.notebook.widgets.worker import Task, TaskFunction, Worker
from stylelab.pipeline import presets
from stylelab.pipeline.api import run_request
from stylelab.pipeline.preprocessing import crop_style_region
from stylelab.pipeline.request import Request
from stylelab.pipeline.result import Result, read_record
from stylelab.pipeline.settings import Settings
from stylelab.utils import image_io

MAX_HISTORY_LENGTH, HISTORY_THUMBNAIL_SIZE = 10, 104


class ExplorerState(NamedTuple):
    """Everything that determines a result. A history entry and a rejected edit are restored from it."""

    settings: Settings
    inputs: Inputs


class Explorer(widgets.HBox):
    """An interactive front end for `stylelab.stylize`, for JupyterLab and Colab.

    It has image uploads, a control for each setting, a second style, a mask brush, live previews and a history of
    results. The first result is computed in the constructor. After that, every change starts a run in a background
    thread and cancels the previous one; errors appear in the status line. An invalid input or setting is
    reverted with a warning, and the result stays. The menus offer only what the model can run.

    Args:
        model: A loaded model. Selecting a method that needs another kind of model loads one.
        size: The initial short side of the result, in pixels.
        photos: The content images in the picker, as paths by name; by default, the bundled samples.
        styles: The style images, in the same form.
        **overrides: The initial `preset`, `method` (a name or a function) and settings, as for `stylize`.

    Attributes:
        result: The `Result` for the current controls, or None during a run and after an error or a stop.
        pickers: The image pickers, by name: "content", "style", "second_style" and "mask".
        worker: The status line. After setting a control from code, `worker.wait()` blocks until the run ends.

    Raises:
        StylelabError: If a setting is invalid, or the first run fails.

    Example:
        >>> explorer = Explorer(stylelab.load_model("compact"), size=256, method="styleid")
        >>> explorer.controls["gamma"].value = 0.3
        >>> explorer.worker.wait()
        >>> explorer.result.save("result.png")
    """

    def __init__(
        self,
        model: Model,
        size: int = 256,
        photos: Mapping[str, Path] | None = None,
        styles: Mapping[str, Path] | None = None,
        **overrides: Any,
    ) -> None:
        self.result: Result | None = None
        self.viewer, self._history = ResultViewer(), list[ExplorerState]()
        self._loaded_record: dict[str, Any] = {}  # from "Load settings"
        self._loaded_settings: Settings | None = None  # the record is compared with the inputs while these are shown
        self._is_full_size = False
        self.worker = worker = Worker(self._rerun, self._clear_result)
        initial_settings = presets.resolve_settings(model, overrides.pop("preset", None), {**overrides, "size": size})
        self.form = SettingsForm(model, initial_settings, worker, self._transaction)
        content_paths = photos or samples.get_paths(samples.CONTENT_NAMES)
        style_paths = styles or samples.get_paths(samples.STYLE_NAMES)
        self._inputs_form = InputsForm(content_paths, style_paths, self.viewer, worker, self._transaction)
        self.pickers = self._inputs_form.pickers
        self.settings_upload = UploadButton(
            "Load settings", "Read the settings from an image that stylelab saved", worker, self._load_settings
        )
        sidebar = widgets.VBox([self.settings_upload, self._inputs_form, self.form])
        output = widgets.VBox([worker, self.viewer]).add_class("stylelab-output")
        super().__init__([sidebar.add_class(CONTROLS_CSS_CLASS).add_class("stylelab-sidebar"), output])
        self.add_class("stylelab-explorer")

        worker.run_blocking(self._create_task_function(Request.read(**self.get_arguments())))
        self.viewer.on_msg(self._on_viewer_message)

    @property
    def controls(self) -> dict[str, Any]:
        """The widget of each visible setting, and "mask_mode" and "second_weight". Setting a `value` starts a run."""
        return self.form.controls | self._inputs_form.controls

    def get_arguments(self) -> dict[str, Any]:
        """Return the keyword arguments with which `stylelab.stylize` reproduces the current result."""
        arguments = {**self.form.settings, "method": self.form.settings.definition, "model": self._select_model()}
        arguments |= self._inputs_form.get_arguments()
        return arguments | {"size": "original"} if self._is_full_size else arguments

    def _select_model(self) -> Model:
        return self.form.select_model(self.form.settings.definition)

    def _show_state(self, state: ExplorerState) -> None:
        self.form.show_settings(state.settings)
        self._inputs_form.show_inputs(state.inputs)

    @contextmanager
    def _transaction(self, filename: str = "", is_full_size: bool = False) -> Iterator[None]:
        """Start a run with the block's edits of the forms, or revert them and keep the result if they are invalid.

        Args:
            filename: The file that the block selects, which a warning must name.
            is_full_size: Whether this run has the content's size instead of the form's.
        """
        previous_state, was_full_size = ExplorerState(self.form.settings, self._inputs_form.inputs), self._is_full_size
        with self.worker.display_rejection(filename):
            try:
                self._is_full_size = is_full_size
                yield
                request = Request.read(**self.get_arguments())
            except BaseException:  # includes an interrupt while a model loads
                self._is_full_size = was_full_size
                self._show_state(previous_state)
                raise
            self._submit_run(request, is_new_content=self._inputs_form.inputs.content != previous_state.inputs.content)

    def _submit_run(self, request: Request, is_new_content: bool) -> None:
        self.result = None
        if is_new_content:
            self.viewer.before = self.viewer.after = ""
        self.viewer.show_result(self.viewer.after, "out of date" if self.viewer.after else "")  # disables Download
        self.worker.submit(self._create_task_function(request))
        if self._loaded_settings == self.form.settings:
            self.worker.warning = describe_differences(self._loaded_record, request.inputs, self._select_model().name)
        else:
            self._loaded_settings = None

    def _rerun(self) -> None:
        with self._transaction(is_full_size=self._is_full_size):
            pass

    def _on_viewer_message(self, _widget: Any, message: Mapping[str, Any], _buffers: Any) -> None:
        with self._transaction(is_full_size="full_size" in message):
            if "restore" in message:
                self._show_state(self._history[message["restore"]])

    def _clear_result(self) -> None:
        self.result = None
        self.viewer.show_result("", "no result")

    def _load_settings(self, file: io.BytesIO) -> None:
        with self._transaction(file.name):
            record = read_record(file)
            self.form.load_values(record["settings"])
            self._inputs_form.load_record_inputs(record.get("inputs", {}))
            self._loaded_record, self._loaded_settings = record, self.form.settings

    def _create_task_function(self, request: Request) -> TaskFunction:
        """Read the forms now, because the returned function runs in the worker thread."""
        model, inputs, mask = self._select_model(), self._inputs_form.inputs, self._inputs_form.read_mask()

        def run_task(task: Task) -> Callable[[], None]:
            content = image_io.ImageLayers(request.content, request.opacity).composite_over("white")
            styles = [crop_style_region(style, request.overrides["style_region"]) for style in request.styles]
            task.post(partial(self._show_inputs, content, encode_for_display(content), styles, mask))
            with PreviewRenderer(task, self.viewer, request, model) as previews:
                result = run_request(request, model, previews.on_step)
            task.report_progress("Saving", 1)
            return partial(self._show_result, result, inputs, encode_for_display(result.image), result.encode_png())

        return run_task

    def _show_inputs(
        self, content: Image.Image, content_url: str, styles: list[Image.Image], mask: Image.Image | None
    ) -> None:
        self.viewer.before, self.viewer.content_size = content_url, list(content.size)
        second_style = styles[1] if len(styles) > 1 else None
        for picker, image in zip(self.pickers.values(), (content, styles[0], second_style, mask), strict=True):
            picker.set_thumbnail(image)

    def _show_result(self, result: Result, inputs: Inputs, result_url: str, png_bytes: bytes) -> None:
        self.result = result
        setup = describe_setup(result.model, result.settings, "Settings", result.origin.hooked)
        caption = f"{result.image.width} x {result.image.height} px. {inputs.describe()} {setup}"
        self.viewer.show_result(result_url, "", caption, png_bytes)
        state = ExplorerState(result.settings, inputs)
        if state not in self._history:
            entry = [encode_data_url(fit_to_cell(result.image, HISTORY_THUMBNAIL_SIZE)), caption]
            self._history = [state, *self._history][:MAX_HISTORY_LENGTH]
            self.viewer.history = [entry, *self.viewer.history][:MAX_HISTORY_LENGTH]
