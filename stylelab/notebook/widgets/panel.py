"""Controls that redraw a figure. It uses only widgets that both ipywidgets 7.7 (Colab) and 8 provide."""

from collections.abc import Callable
from functools import partial
from typing import Any

import ipywidgets as widgets

from stylelab.analysis.plotting.image_grid import Drawing, render_drawing
from stylelab.notebook.widgets.controls import CONTROLS_CSS_CLASS, get_control_value, set_label, to_widget
from stylelab.notebook.widgets.frontend import encode_png
from stylelab.notebook.widgets.worker import Task, TaskFunction, Worker


class Panel(widgets.VBox):
    """Shows `draw(**control_values)`, and redraws it in a background thread whenever a control changes.

    An error in the first call propagates from the constructor; later ones appear in the status line.

    Args:
        draw: Returns a PIL image, an `ImageGrid` or a matplotlib figure.
        **controls: A control per argument of `draw`: a widget, a list for a dropdown, a bool for a checkbox or a
            string for a text box.
    """

    def __init__(self, draw: Callable[..., Drawing], **controls: Any) -> None:
        self.draw = draw
        self.controls = {name: set_label(to_widget(control), name) for name, control in controls.items()}
        self.image = widgets.Image(layout={"max_width": "100%", "align_self": "flex-start"})
        self.worker = Worker(self._submit_redraw, self._hide_image)
        super().__init__([*self.controls.values(), self.worker, self.image])
        self.add_class(CONTROLS_CSS_CLASS)
        self.worker.run_blocking(self._create_task_function())
        for control in self.controls.values():
            control.observe(self._submit_redraw, "value")

    def _create_task_function(self) -> TaskFunction:
        control_values = {name: get_control_value(control) for name, control in self.controls.items()}

        def run_task(_: Task) -> Callable[[], None]:
            return partial(self._show_image, encode_png(render_drawing(self.draw(**control_values))))

        return run_task

    def _show_image(self, png_bytes: bytes) -> None:
        self.image.value, self.image.layout.visibility = png_bytes, "visible"

    def _hide_image(self) -> None:
        self.image.layout.visibility = "hidden"  # unlike display: none, this does not shift the layout

    def _submit_redraw(self, _: object = None) -> None:
        self.worker.submit(self._create_task_function())
