"""Creates an input widget for a setting from its `Parameter`."""

import math
from functools import partial
from typing import Any

import ipywidgets as widgets
import traitlets

from stylelab.engine.sites import get_valid_layers
from stylelab.pipeline.settings import COMMON_PARAMETERS
from stylelab.utils.parameters import Parameter

LABEL_STYLE: dict[str, Any] = {"style": {"description_width": "125px"}}
CONTROLS_CSS_CLASS = "stylelab-controls"  # for a box of controls; see widgets.css
SIGNIFICANT_DIGITS = 12
MIN_SLIDER_STEPS = 20
UNBOUNDED_SLIDER_FACTOR = 4  # the slider of a parameter without a range ends at this multiple of its default


def slider(value: Any, low: float, high: float, step: float | None = None) -> Any:
    """Return a slider that updates on release.

    Args:
        value: The initial value, or a (start, end) tuple for a range slider.
        low: The minimum.
        high: The maximum.
        step: The increment of a float slider; None for an integer slider.
    """
    if isinstance(value, tuple):
        slider_class = widgets.FloatRangeSlider if step else widgets.IntRangeSlider
    else:
        slider_class = widgets.FloatSlider if step else widgets.IntSlider
    return slider_class(value=value, min=low, max=high, step=step or 1, continuous_update=False, **LABEL_STYLE)


def to_widget(control: Any) -> Any:
    """Return a dropdown for a list, a checkbox for a bool, a text box for a string, and a widget unchanged."""
    if isinstance(control, list):
        return widgets.Dropdown(options=control, **LABEL_STYLE)
    if isinstance(control, bool):
        return widgets.Checkbox(control, **LABEL_STYLE)
    return widgets.Text(control, continuous_update=False, **LABEL_STYLE) if isinstance(control, str) else control


def set_label(control: Any, name: str, tooltip: str = "") -> Any:
    """Set the description and tooltip of `control`, and return it."""
    control.description = name.replace("_", " ")
    if tooltip:
        # Colab has ipywidgets 7, where the trait is named description_tooltip.
        setattr(control, "tooltip" if control.has_trait("tooltip") else "description_tooltip", tooltip)
    return control


def get_control_value(control: Any) -> Any:
    """Return the value of `control`; for an integer range slider, a `range` that includes both ends."""
    if isinstance(control, widgets.IntRangeSlider):
        first, last = control.value
        return range(first, last + 1)
    if isinstance(control, widgets.FloatRangeSlider):
        return tuple(map(round_float, control.value))
    return round_float(control.value) if isinstance(control, widgets.FloatSlider) else control.value


def round_float(value: float) -> float:
    """Remove the error of floating-point arithmetic, as in a slider's 0.9499999999999998."""
    return float(f"{value:.{SIGNIFICANT_DIGITS}g}")


def try_set_control_value(control: Any, value: Any) -> bool:
    """Set `control` to a setting's `value`, and return whether the control can represent it."""
    is_layer_range = isinstance(control, widgets.IntRangeSlider)
    if value is None or (is_layer_range and not value):
        return False
    try:
        control.value = (value[0], value[-1]) if is_layer_range else value
    except traitlets.TraitError:
        return False
    # A slider clamps a value that is outside its bounds.
    return bool(value == (tuple(get_control_value(control)) if is_layer_range else control.value))


def create_group(title: str, children: list[Any]) -> widgets.VBox:
    """Return a box of `children` under a heading."""
    return widgets.VBox([widgets.Label(title).add_class("stylelab-heading"), *children])


class RegionControl(widgets.VBox):
    """Two range sliders whose `value` is a (left, top, right, bottom) box, from 0 to 1."""

    value = traitlets.Tuple()

    def __init__(self, name: str, tooltip: str, value: tuple[float, ...]) -> None:
        sliders = [set_label(slider((0, 1), 0, 1, 0.05), f"{name} {axis}", tooltip) for axis in "xy"]
        super().__init__(sliders, value=value)
        for axis, control in enumerate(sliders):
            control.observe(partial(self._on_slider_change, axis), "value")

    def _on_slider_change(self, axis: int, change: Any) -> None:
        box = list(self.value)
        box[axis::2] = get_control_value(change["owner"])
        self.value = tuple(box)

    @traitlets.observe("value")
    def _move_sliders(self, _: object) -> None:
        for axis, control in enumerate(self.children):
            control.value = tuple(sorted(self.value[axis::2]))  # a range slider raises for reversed bounds


def create_control(parameter: Parameter, value: Any, unet: Any = None) -> Any:
    """Return a labeled widget for `parameter`, or None if none can represent `value`. `unet` bounds layer sliders."""
    if parameter is COMMON_PARAMETERS["style_region"]:
        return RegionControl("style region", "The crop of the style image that is used", value)
    control = (
        _create_list_control(parameter, value, unet) if parameter.is_list else _create_scalar_control(parameter, value)
    )
    return None if control is None else set_label(control, parameter.name, parameter.help)


def _create_scalar_control(parameter: Parameter, value: Any) -> Any:
    if value is None:
        return None
    if parameter.choices:
        options = dict.fromkeys([*parameter.choices, value])  # a scheduler or a function is not among the choices
        return widgets.Dropdown(options=list(options), value=value, **LABEL_STYLE) if len(options) > 1 else None
    if parameter.kind in (bool, str):
        return to_widget(value)
    low, high = _get_slider_bounds(parameter, value)
    return slider(value, low, high, None if parameter.kind is int else _compute_slider_step(high - low))


def _create_list_control(parameter: Parameter, value: tuple[Any, ...] | None, unet: Any) -> Any:
    if value is not None and parameter.choices:
        return widgets.SelectMultiple(
            options=parameter.choices, value=value, rows=len(parameter.choices), **LABEL_STYLE
        )
    # A range slider can represent only consecutive integers.
    if not value or parameter.kind is not int or value != tuple(range(value[0], value[-1] + 1)):
        return None
    low, high = _get_slider_bounds(parameter, value[-1])
    if parameter.indexes_layers and unet is not None:
        layers = get_valid_layers(unet, parameter)
        low, high = min(layers[0], value[0]), max(layers[-1], value[-1])
    return slider((value[0], value[-1]), low, high)


def _get_slider_bounds(parameter: Parameter, value: float) -> tuple[float, float]:
    if parameter.range:
        return parameter.range.low, max(parameter.range.slider_high or parameter.range.high, value)
    magnitude = max(abs(parameter.default or 0), abs(value))
    high = 1 if magnitude <= 1 and parameter.kind is float else UNBOUNDED_SLIDER_FACTOR * max(magnitude, 1)
    return -high if value < 0 else 0, high


def _compute_slider_step(span: float) -> float:
    """Return the largest step of the form 1eN or 5eN that divides `span` into at least MIN_SLIDER_STEPS."""
    power_of_ten = 10.0 ** math.floor(math.log10(span / MIN_SLIDER_STEPS))
    return 5 * power_of_ten if 5 * power_of_ten <= span / MIN_SLIDER_STEPS else power_of_ten
