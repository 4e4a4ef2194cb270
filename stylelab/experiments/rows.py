"""Resolves the methods, shared settings and sweep of a comparison into validated table rows."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from itertools import product
from typing import Any

from stylelab.errors import SettingError
from stylelab.experiments.row_names import check_unique_names
from stylelab.experiments.sweeps import format_row_name
from stylelab.methods.registry import Method, MethodFunction, resolve_method
from stylelab.models.loading.spec import wrap_pipeline
from stylelab.pipeline import presets
from stylelab.pipeline.settings import get_parameters

Methods = Sequence[str | MethodFunction] | Mapping[str, Mapping[str, Any]]


@dataclass(frozen=True)
class Row:
    """One configuration to run on the grid.

    Attributes:
        name: The unique name: `method_name`, followed by the values that the sweep assigned.
        method_name: The name of its entry in `methods`. The rows of a sweep share it, and their model.
        model: A loaded model, or what `load_model` takes.
        preset: The preset's name, or None for the model's default.
        overrides: `method`, and the settings that override the preset.
        swept_settings: The names of the settings that the sweep assigned.
    """

    name: str
    method_name: str
    model: Any
    preset: str | None
    overrides: dict[str, Any]
    swept_settings: tuple[str, ...]


def resolve_rows(
    methods: Methods,
    external_names: Sequence[str],
    model: Any,
    preset: str | None,
    shared_settings: Mapping[str, Any],
    sweep: Mapping[str, list[Any]],
) -> list[Row]:
    """Return one row for each method and each combination of the swept settings that it accepts and does not set.

    `external_names` are the names of other tools' rows, and `sweep` is from `validate_sweep`. The other arguments
    are those of `compare`.

    Raises:
        SettingError: If row names clash, or a setting is invalid, applies to no method, or is both shared and swept.
    """
    if conflicting_names := shared_settings.keys() & sweep.keys():
        raise SettingError(f"{min(conflicting_names)} has both a fixed value and a sweep; remove one of them")
    named_methods = _name_methods(methods)
    if sweep and not named_methods:
        named_methods = [(presets.select_method(wrap_pipeline(model)).name, {})]
    check_unique_names([*(name for name, _ in named_methods), *external_names])
    rows, unused_names = [], {*shared_settings, *sweep}
    for method_name, arguments in named_methods:
        row_model = wrap_pipeline(arguments.get("model", model))
        method = presets.select_method(row_model, arguments.get("method"))
        parameters = get_parameters(method)
        row_settings = {name: value for name, value in arguments.items() if name not in ("model", "preset")}
        row_shared_settings = {name: value for name, value in shared_settings.items() if name in parameters}
        row_sweep = {name: values for name, values in sweep.items() if name in parameters and name not in arguments}
        unused_names -= {*row_shared_settings, *row_sweep}
        for combination in product(*row_sweep.values()):  # an empty sweep has one
            swept_values = dict(zip(row_sweep, combination, strict=True))
            overrides = row_shared_settings | row_settings | swept_values | {"method": method}
            row_preset = arguments.get(
                "preset", _select_preset(preset, method, row_settings | swept_values, row_shared_settings)
            )
            presets.validate_settings(row_model, row_preset, overrides)
            row_name = format_row_name(method_name, swept_values)
            rows.append(Row(row_name, method_name, row_model, row_preset, overrides, tuple(swept_values)))
    if unused_names:
        raise SettingError(f"{', '.join(sorted(unused_names))} applies to none of the selected methods")
    row_names = [*(row.name for row in rows), *external_names]
    if repeated_names := [name for name in row_names if row_names.count(name) > 1]:
        raise SettingError(f"the row name {repeated_names[0]!r} clashes with a row of the sweep; rename that row")
    return rows


def _name_methods(methods: Methods) -> list[tuple[str, Mapping[str, Any]]]:
    if isinstance(methods, Mapping):
        return list(methods.items())
    method_list = [methods] if isinstance(methods, str) else methods
    return [(resolve_method(method).name, {"method": method}) for method in method_list]


def _select_preset(
    shared_preset: str | None, method: Method, row_settings: Mapping[str, Any], shared_settings: Mapping[str, Any]
) -> str:
    """A row's `strength` overrides the shared preset, and `fast` does not apply to a method that does not sample."""
    if row_settings.get("strength") is not None:
        return "guided"
    if shared_preset is None:
        return "paper" if {**shared_settings, **row_settings}.get("strength") is None else "guided"
    return "paper" if shared_preset == "fast" and not method.traits.samples else shared_preset
