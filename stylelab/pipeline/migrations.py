"""Converts the records of earlier releases to the current structure."""

from collections.abc import Mapping
from typing import Any

from stylelab.methods.registry import BUILT_IN_METHODS, resolve_method
from stylelab.models.loading import vae_names
from stylelab.pipeline.settings import COMMON_PARAMETERS, get_parameters
from stylelab.utils.sampling_options import DDIM

# Format 1 stored the settings of every method, and DiffuseST and StyleID accepted each other's. These are the
# settings that each no longer accepts, with the values at which they had no effect.
_NEUTRAL_VALUES: dict[str, dict[str, Any]] = {
    "diffusest": {"gamma": 0, "final_gamma": None, "temperature": 1},
    "styleid": {
        "alpha": 1,
        "prompt": "",
        "negative_prompt": "",
        "text_condition": False,
        "style_injection": True,
        "order": "content-first",
        "style_side": "decoder",
        "style_elements": ["key", "value"],
    },
}
# The settings that earlier records lack, with the values that reproduce those records.
_ADDED_SETTINGS = {"inversion": DDIM, "vae": vae_names.FULL}


def add_missing_settings(stored_settings: Mapping[str, Any], settings: Mapping[str, Any]) -> dict[str, Any]:
    """Return a record's `stored_settings`, with the implied value of each of `settings` that was added since."""
    return {name: value for name, value in _ADDED_SETTINGS.items() if name in settings} | dict(stored_settings)


def migrate_record(record: dict[str, Any]) -> dict[str, Any]:
    """Return `record` in the current structure, with every setting that all methods accept.

    Which other settings apply depends on the method, which is not imported here.

    Raises:
        ValueError: If the record has format 1 and its method is not built in.
    """
    if record["format"] == 1:
        record = _migrate_format_1_record(record)
    return record | {"settings": add_missing_settings(record["settings"], COMMON_PARAMETERS)}


def _migrate_format_1_record(record: dict[str, Any]) -> dict[str, Any]:
    """Return `record` with the settings that had no effect moved from `settings` to `unused_settings`.

    A removed setting that did have an effect stays, so that `stylize` rejects it instead of making another image.
    """
    settings = record["settings"]
    if settings["method"] not in BUILT_IN_METHODS:
        raise ValueError(f"method {settings['method']!r} is not valid in a record of format 1")
    method = resolve_method(settings["method"])
    used_names = {"method", *get_parameters(method)}
    if not settings["texture"] and "seed" not in method.parameters:
        used_names.remove("seed")
    used_names |= {name for name, value in _NEUTRAL_VALUES.get(method.name, {}).items() if settings[name] != value}
    used_settings = {name: value for name, value in settings.items() if name in used_names}
    unused_settings = {name: value for name, value in settings.items() if name not in used_names}
    return {**record, "settings": used_settings, "unused_settings": unused_settings, "origin": None}
