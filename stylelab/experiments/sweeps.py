"""Validates a sweep over settings, and formats its values."""

from collections.abc import Iterable, Mapping
from numbers import Real
from typing import Any

from stylelab.errors import SettingError

Sweep = Mapping[str, Iterable[Any]]

SIGNIFICANT_DIGITS = 12  # hides the rounding error of values from numpy.linspace


def validate_sweep(sweep: Sweep) -> dict[str, list[Any]]:
    """Return the values of each swept setting as a list. A value that is itself a list becomes a tuple.

    Raises:
        SettingError: If a setting has no values or a repeated one, or if a value is not a number, a string, None or a
            list of them.
    """
    if not isinstance(sweep, Mapping):
        raise SettingError(f"sweep must map settings to values, such as {{'alpha': [0, 0.5]}}, not {sweep!r}")
    validated_sweep = {}
    for name, values in sweep.items():
        if isinstance(values, str) or not isinstance(values, Iterable):
            raise SettingError(f"the sweep of {name} must be a list of values, not {values!r}")
        validated_values = [_validate_value(name, value) for value in values]
        texts = list(map(format_value, validated_values))
        if not texts:
            raise SettingError(f"the sweep of {name} has no values")
        if repeated_texts := [text for text in texts if texts.count(text) > 1]:
            raise SettingError(f"the sweep of {name} repeats the value {repeated_texts[0]}")
        validated_sweep[name] = validated_values
    return validated_sweep


def format_value(value: Any) -> str:
    """Return a setting's value as the command line takes it. Equal numbers, such as 0 and 0.0, give equal text."""
    if isinstance(value, tuple):
        return ",".join(map(format_value, value))
    return f"{value:.{SIGNIFICANT_DIGITS}g}" if isinstance(value, float) else str(value)


def format_row_name(method: str, values: Mapping[str, Any]) -> str:
    """Return "METHOD (alpha=0.2, guidance=1.5)", or `method` if there are no `values`."""
    assignments = ", ".join(f"{name}={format_value(value)}" for name, value in values.items())
    return f"{method} ({assignments})" if values else method


def _validate_value(name: str, value: Any) -> Any:
    if isinstance(value, float):
        return float(format_value(value))  # so that the row's name states the value exactly
    if value is None or isinstance(value, str | Real):
        return value
    if isinstance(value, Iterable) and not isinstance(value, Mapping):
        return tuple(_validate_value(name, item) for item in value)
    raise SettingError(
        f"the sweep of {name} takes numbers, strings and lists, not {type(value).__name__}; "
        "give each such value its own row in methods"
    )
