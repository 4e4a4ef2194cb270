"""The explorer's settings form: method, preset and size dropdowns, and a control for each applicable setting."""

from collections.abc import Callable, Mapping
from contextlib import AbstractContextManager
from functools import partial
from typing import Any

import ipywidgets as widgets

from stylelab.errors import SettingError
from stylelab.methods.registry import Method, resolve_method
from stylelab.models.base import Model
from stylelab.models.loading import names
from stylelab.notebook.widgets import availability
from stylelab.notebook.widgets.controls import (
    LABEL_STYLE,
    create_control,
    create_group,
    get_control_value,
    set_label,
    try_set_control_value,
)
from stylelab.notebook.widgets.worker import Worker
from stylelab.pipeline import presets
from stylelab.pipeline.api import get_model
from stylelab.pipeline.presets import GUIDED_SETTINGS
from stylelab.pipeline.settings import Settings, get_parameters
from stylelab.utils.sampling_options import DDIM, EDIT_FRIENDLY

PRIMARY_METHOD_SETTING_COUNT = 2  # a method's further settings go under "More settings"
SIZE_OPTIONS = (256, 384, 512, 768)
METHOD_INDEPENDENT_SETTINGS = ("size", "stroke_scale", "keep_colours", "style_region")
LOOK_SETTINGS = ("size", "strength", "stroke_scale", "style_region", "keep_colours")
DROPDOWN_SETTINGS = ("size", "palette", "texture")  # the preset dropdown sets palette and texture
DROPDOWN_TOOLTIPS = {
    "method": "The style transfer algorithm",
    "preset": "paper: the method alone. guided: adds color transfer and texture optimization. fast: fewer steps",
    "size": "The result's short side, in pixels",
}


class SettingsForm(widgets.VBox):
    """Edits a `Settings`. Each user edit runs inside `transaction()`.

    Attributes:
        settings: The settings that the controls show, which are always valid.
    """

    def __init__(
        self,
        model: Model,
        initial_settings: Settings,
        worker: Worker,
        transaction: Callable[[], AbstractContextManager[None]],
    ) -> None:
        self._initial_model, self._initial_settings, self.settings = model, initial_settings, initial_settings
        self._worker, self._transaction, self._ignores_events = worker, transaction, False
        self._methods: dict[str, str | Method] = {name: name for name in availability.list_methods(model)}
        self._setting_controls: dict[str, Any] = {}
        self._dropdowns = {
            name: set_label(widgets.Dropdown(**LABEL_STYLE), name, tooltip)
            for name, tooltip in DROPDOWN_TOOLTIPS.items()
        }
        self._method_box, self._look_box, self._secondary_box = widgets.VBox(), widgets.VBox(), widgets.VBox()
        accordion = widgets.Accordion([self._secondary_box], selected_index=None)
        accordion.set_title(0, "More settings")
        groups = [create_group("Method", [self._method_box]), create_group("Look", [self._look_box])]
        super().__init__([*groups, accordion])
        self.show_settings(initial_settings)
        for name, dropdown in self._dropdowns.items():
            dropdown.observe(partial(self._on_control_change, name), "value")

    @property
    def controls(self) -> dict[str, Any]:
        """All widgets, by setting name."""
        return self._dropdowns | self._setting_controls

    def select_model(self, method: Method) -> Model:
        """Return the initial model, or load a default one if `method` needs another kind."""
        has_dual_model, needs_dual_model = self._initial_model.kind == names.DUAL, method.traits.model == names.DUAL
        if needs_dual_model and not has_dual_model:
            return get_model(names.DUAL)
        if has_dual_model and not needs_dual_model and method != self._initial_settings.definition:
            return get_model("auto")
        return self._initial_model

    def load_values(self, values: Mapping[str, Any], preset: str | None = None) -> None:
        """Show the settings that result from `values`, which must name a method, without starting a transaction.

        Raises:
            StylelabError: If a value is invalid, or the model cannot run the method or the preset.
        """
        method = resolve_method(self._methods.get(values["method"], values["method"]))
        model = self.select_model(method)
        availability.check_method_requirements(model, method)
        settings = presets.resolve_settings(model, preset, {**values, "method": method})
        if (preset_name := presets.get_preset_name(settings)) not in availability.list_presets(model, settings):
            raise SettingError(f"the preset {preset_name} does not apply to the method {method.name} on {model.name}")
        self.show_settings(settings)

    def show_settings(self, settings: Settings) -> None:
        """Set `settings` and every control, without starting a transaction."""
        method, model = settings.definition, self.select_model(settings.definition)
        if method != self.settings.definition:
            self._setting_controls = {}  # a setting of the same name may have another range
        self.settings, self._methods[method.name] = settings, method
        self._ignores_events = True
        try:
            self._set_dropdown("method", list(self._methods), method.name)
            self._set_dropdown("preset", availability.list_presets(model, settings), presets.get_preset_name(settings))
            self._set_dropdown("size", [self._initial_settings.size, *SIZE_OPTIONS], settings.size)
            self._update_setting_controls(model)
        finally:
            self._ignores_events = False
        self._arrange_controls()

    def _update_setting_controls(self, model: Model) -> None:
        """A control that can represent its new value is reused, so that it keeps the keyboard focus."""
        settings, controls = self.settings, {}
        hidden_names = {*DROPDOWN_SETTINGS, *availability.find_unused_settings(model, settings)}
        unet = model.unet if model.kind == names.UNET else None
        for name, parameter in get_parameters(settings.definition).items():
            if name in hidden_names:
                continue
            if name in self._setting_controls and try_set_control_value(self._setting_controls[name], settings[name]):
                controls[name] = self._setting_controls[name]
            elif (control := create_control(parameter, settings[name], unet)) is not None:
                control.observe(partial(self._on_control_change, name), "value")
                controls[name] = control
        if "solver" in controls:
            controls["solver"].disabled = availability.has_fixed_solver(settings)
        self._setting_controls = controls

    def _arrange_controls(self) -> None:
        controls = self.controls
        method_names = [name for name in self.settings.definition.parameters if name in controls]
        primary_names = ["method", "preset", *method_names[:PRIMARY_METHOD_SETTING_COUNT]]
        self._method_box.children = [controls.pop(name) for name in primary_names]
        self._look_box.children = [controls.pop(name) for name in LOOK_SETTINGS if name in controls]
        self._secondary_box.children = list(controls.values())

    def _set_dropdown(self, name: str, options: list[Any], value: Any) -> None:
        dropdown, unique_options = self._dropdowns[name], list(dict.fromkeys([*options, value]))
        if list(dropdown.options) != unique_options:
            dropdown.options = unique_options
        dropdown.value = value

    def _on_control_change(self, name: str, change: Any) -> None:
        if self._ignores_events:
            return
        with self._transaction():
            if name == "method":
                self._switch_method(change["new"])
            elif name == "preset":
                self._switch_preset(change["new"])
            else:
                self._change_setting(name, get_control_value(change["owner"]))

    def _change_setting(self, name: str, value: Any) -> None:
        """Also reset the settings that the new value leaves without a choice or an effect."""
        values = {**self.settings, name: value}
        if (name, value) == ("inversion", EDIT_FRIENDLY) and self.settings.definition.traits.samples:
            values["solver"] = DDIM
        settings = Settings(**values | {"method": self.settings.definition})
        if "seed" in availability.find_unused_settings(self.select_model(settings.definition), settings):
            del values["seed"]
        self.load_values(values)

    def _switch_method(self, method_name: str) -> None:
        """Load the method's defaults, or the initial settings for the initial method."""
        defaults = self._initial_settings if method_name == self._initial_settings.method else {"method": method_name}
        with self._worker.display_status(f"Loading {method_name}"):
            self.load_values({**defaults, **{name: self.settings[name] for name in METHOD_INDEPENDENT_SETTINGS}})

    def _switch_preset(self, preset: str) -> None:
        """Reset the settings that depend on the preset, and keep all others."""
        values, method, initial_settings = dict(self.settings), self.settings.definition, self._initial_settings
        reset_names = self._find_preset_dependent_settings(method)
        if preset == presets.get_preset_name(initial_settings) and method == initial_settings.definition:
            values |= {name: initial_settings[name] for name in reset_names}
        else:
            values |= dict.fromkeys(reset_names)  # None selects the preset's default
            # These must be omitted: when all are present, as in a record, strength=None disables refinement.
            values = {name: value for name, value in values.items() if name not in GUIDED_SETTINGS}
        self.load_values(values, preset)

    def _find_preset_dependent_settings(self, method: Method) -> set[str]:
        # The inversion is passed because it determines whether a preset may select the solver.
        overrides = {"method": method} | {name: self.settings[name] for name in self.settings.keys() & {"inversion"}}
        first, *others = (
            presets.resolve_settings(self.select_model(method), preset, overrides)
            for preset in self._dropdowns["preset"].options
        )
        differing_names = {name for name in first if any(other[name] != first[name] for other in others)}
        # Unless the method has its own seed, only the guided preset accepts one.
        return differing_names if "seed" in method.parameters else differing_names | {"seed"}
