"""The options that several subcommands share: the model, the device, the method and its settings."""

import argparse
import csv
import os
import re
import shlex
import sys
from collections.abc import Iterable, Sequence
from functools import partial
from importlib import import_module
from types import ModuleType
from typing import Any, NoReturn

from stylelab.errors import StylelabError
from stylelab.methods.registry import BUILT_IN_METHODS, Method
from stylelab.models.loading.names import DTYPES
from stylelab.models.loading.spec import ADAPTER_KINDS, ModelSpec
from stylelab.pipeline.presets import PRESETS, select_method
from stylelab.pipeline.settings import get_parameters
from stylelab.utils.parameters import Parameter

MAX_RANGE_LENGTH = 1000
FIRST_OPTION = re.compile(r"""\s["']?--\w""")
# The built-in methods that read each kind of adapter. A LoRA acts on all of them.
ADAPTER_METHODS = {"ip_adapter": ("diffusest", "instant-style"), "controlnet": ("instant-style",)}


class RaisingArgumentParser(argparse.ArgumentParser):
    """Raises StylelabError instead of printing the usage and exiting."""

    def error(self, message: str) -> NoReturn:
        raise StylelabError(message)


def import_user_module(reference: str, description: str) -> ModuleType:
    """Import the module of `reference`, which is "MODULE:FUNCTION". It may be in the working directory.

    Raises:
        StylelabError: If the import fails. The message calls the function `description`, such as "method".
    """
    sys.path.append(os.getcwd())
    try:
        return import_module(reference.partition(":")[0])
    except (ImportError, ValueError, TypeError) as error:
        raise StylelabError(f"cannot import the {description} {reference}: {error}") from error


def add_model_option(parser: argparse.ArgumentParser) -> None:
    """Add --model."""
    parser.add_argument("--model", default="auto", help="auto, blip-diffusion, compact, dual-cldm, a Hub id or a path")


def add_adapter_options(parser: argparse.ArgumentParser) -> None:
    """Add --ip-adapter, --lora and --controlnet. `merge_adapter_options` moves their values into the model's."""
    parser.add_argument(
        "--ip-adapter", metavar="FILE[:SCALE]", help="an IP-Adapter for the model: a path or OWNER/REPOSITORY/FILE"
    )
    parser.add_argument(
        "--lora", action="append", metavar="FILE[:SCALE]", help="a LoRA: the same, a directory or a Hub id; repeatable"
    )
    parser.add_argument("--controlnet", metavar="NAME", help="a ControlNet: a Hub id, a directory or a file")


def check_adapters_apply(options: dict[str, Any], method: Method) -> None:
    """Raise StylelabError if `options` has an adapter that the built-in `method` would ignore."""
    for kind, method_names in ADAPTER_METHODS.items():
        if kind in options and method.is_built_in and method.name not in method_names:
            raise StylelabError(
                f"--{kind.replace('_', '-')} has no effect on the method {method.name}; "
                f"it is used by {', '.join(method_names)} and custom methods"
            )


def merge_adapter_options(options: dict[str, Any]) -> dict[str, Any]:
    """Return `options` with any adapters moved into "model", as a `ModelSpec`."""
    adapters = {kind: options[kind] for kind in ADAPTER_KINDS if kind in options}
    if not adapters:
        return options
    if "model" not in options:
        raise StylelabError(f"--{next(iter(adapters)).replace('_', '-')} inside --method needs a --model there too")
    other_options = {name: value for name, value in options.items() if name not in adapters}
    return other_options | {"model": ModelSpec.create(options["model"], **adapters)}


def add_device_options(parser: argparse.ArgumentParser) -> None:
    """Add --device and --dtype."""
    parser.add_argument("--device", help="cpu, cuda, cuda:1 or mps (default: a GPU if one is available)")
    parser.add_argument("--dtype", choices=DTYPES, help="the model's precision (default: depends on the device)")


def add_cache_options(parser: argparse.ArgumentParser, can_resume: bool = False) -> None:
    """Add --no-cache, and --resume for a command that finds earlier results on disk."""
    parser.add_argument("--no-cache", dest="cache", action="store_false", help="recompute everything")
    if can_resume:
        parser.add_argument("--resume", action="store_true", help="also reuse a custom method's earlier results")


def add_method_options(parser: argparse.ArgumentParser, method: Method) -> None:
    """Add --model and its adapters, --method, --preset, and an option for each setting of `method`."""
    _add_model_and_method_options(parser)
    add_adapter_options(parser)
    parser.add_argument("--preset", choices=PRESETS, help="default: guided for DiffuseST on compact, otherwise paper")
    add_parameter_options(parser, f"settings of {method.name}", get_parameters(method).values())


def add_parameter_options(parser: argparse.ArgumentParser, title: str, parameters: Iterable[Parameter]) -> None:
    """Add a group with one option per parameter. An option that is not passed is absent from the parsed namespace."""
    group = parser.add_argument_group(title)
    for parameter in parameters:
        options: dict[str, Any] = {
            "dest": parameter.name,
            "default": argparse.SUPPRESS,
            "help": parameter.help.replace("%", "%%"),
        }
        if parameter.kind is bool and not parameter.is_list:
            options["action"] = argparse.BooleanOptionalAction
        else:
            options |= {"type": partial(_parse_value, parameter), "metavar": _get_metavar(parameter)}
        group.add_argument(f"--{parameter.name.replace('_', '-')}", **options)


def parse_method(arguments: Sequence[str]) -> Method:
    """Return the method that --method and --model select. It determines which other options exist."""
    parser = RaisingArgumentParser(add_help=False, allow_abbrev=False)
    _add_model_and_method_options(parser)
    options, _ = parser.parse_known_args(arguments)
    if options.method and ":" in options.method:
        import_user_module(options.method, "method")
    return select_method(options.model, options.method)


def split_row_name(text: str) -> tuple[str, str]:
    """Split "NAME=METHOD OPTIONS" into the name and the rest. Without "NAME=", the name is all of `text`."""
    before_options = FIRST_OPTION.split(text, maxsplit=1)[0]
    name, separator, _ = before_options.rpartition("=")
    return (name.strip(), text.removeprefix(name + separator).strip()) if separator else (text, text)


def split_named_path(text: str) -> tuple[str, str]:
    """Split the "NAME=PATH" of --results, or raise StylelabError."""
    name, _, path = text.partition("=")
    if not path:
        raise StylelabError(f"--results must be NAME=DIRECTORY, NAME=PATTERN or NAME=FILE.csv, not {text!r}")
    return name, path


def parse_sweep(assignments: Sequence[str], methods: Sequence[Method]) -> dict[str, list[Any]]:
    """Convert each "SETTING=A,B" to the setting's values, in the type that the first of `methods` to accept it has.

    As in CSV, a value that contains a comma is in double quotes.

    Raises:
        StylelabError: If an assignment is malformed or repeated, or no method has its setting.
    """
    sweep = {}
    for assignment in assignments:
        option, _, values_text = assignment.partition("=")
        name = option.strip().replace("-", "_")
        if not name or not values_text:
            raise StylelabError(f"--sweep must be SETTING=A,B,..., not {assignment!r}")
        if name in sweep:
            raise StylelabError(f"--sweep {option} is given twice; list all its values in one option")
        parameters = [get_parameters(method)[name] for method in methods if name in get_parameters(method)]
        if not parameters:
            raise StylelabError(f"--sweep {option} applies to none of the selected methods")
        try:
            (value_texts,) = csv.reader([values_text], skipinitialspace=True, strict=True)
            sweep[name] = [_parse_value(parameters[0], text) for text in value_texts]
        except (argparse.ArgumentTypeError, csv.Error) as error:
            raise StylelabError(f"cannot parse --sweep {assignment}: {error}") from error
    return sweep


def parse_method_spec(spec: str) -> dict[str, Any]:
    """Convert a method with its options, such as "diffusest --alpha 0.5", to keyword arguments of `stylize`."""
    try:
        arguments = ["--method", *shlex.split(spec)]
    except ValueError as error:
        raise StylelabError(f"cannot parse --method {spec!r}: {error}") from error
    parser = RaisingArgumentParser(add_help=False)
    add_method_options(parser, parse_method(arguments))
    parser.set_defaults(model=None)  # so that the command's own --model applies
    options = vars(parser.parse_args(arguments))
    return merge_adapter_options({name: value for name, value in options.items() if value is not None})


def _add_model_and_method_options(parser: argparse.ArgumentParser) -> None:
    add_model_option(parser)
    parser.add_argument("--method", help=f"{', '.join(BUILT_IN_METHODS)}, or a custom method as MODULE:FUNCTION")


def _get_metavar(parameter: Parameter) -> str:
    if parameter.is_list:
        return {int: "4-8,11", float: "X,X,..."}.get(parameter.kind, "A,B")
    return "|".join(map(str, parameter.choices)) or {int: "N", float: "X"}.get(parameter.kind, "TEXT")


def _parse_value(parameter: Parameter, text: str) -> Any:
    """Convert only the type. `Settings` validates the value, for the command and the library alike."""
    try:
        if not parameter.is_list:
            return _parse_scalar(parameter, text)
        items = filter(None, text.split(","))
        if parameter.kind is int:
            return [number for item in items for number in _parse_range(item)]
        return [_parse_scalar(parameter, item) for item in items]
    except (ValueError, KeyError) as error:
        raise argparse.ArgumentTypeError(f"expected {parameter.expected}, not {text!r}") from error


def _parse_scalar(parameter: Parameter, text: str) -> Any:
    if text in parameter.string_values:
        return text
    return {"true": True, "false": False}[text.lower()] if parameter.kind is bool else parameter.kind(text)


def _parse_range(text: str) -> range:
    """Parse an inclusive range such as "4-8", or one integer, which may be negative."""
    first, _, last = text.rpartition("-")
    numbers = range(int(first), int(last) + 1) if first else range(int(text), int(text) + 1)
    if not 0 < numbers.stop - numbers.start <= MAX_RANGE_LENGTH:
        raise ValueError(f"range {text!r} must contain 1 to {MAX_RANGE_LENGTH} integers")
    return numbers
