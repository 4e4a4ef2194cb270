"""The settings that all methods share, and the immutable mapping of one run's settings."""

from collections.abc import Iterator, Mapping
from difflib import get_close_matches
from typing import Any

from stylelab.errors import SettingError
from stylelab.methods.registry import DEFAULT_METHOD, Method, MethodFunction, resolve_method
from stylelab.models.loading import names, vae_names
from stylelab.utils import sampling_options
from stylelab.utils.parameters import SEED_RANGE, Parameter, Range
from stylelab.utils.sampling_options import DDIM, EDIT_FRIENDLY, INVERSION_NAMES, SOLVER_NAMES, UserCode

MIN_SIZE, MAX_SIZE = 32, 8192
MIN_STEPS = 2
FULL_REGION = (0.0, 0.0, 1.0, 1.0)


def _index_by_name(*parameters: Parameter) -> dict[str, Parameter]:
    return {parameter.name: parameter for parameter in parameters}


# The preprocessing and postprocessing that apply to every method.
COMMON_PARAMETERS = _index_by_name(
    Parameter(
        "size",
        512,
        int,
        "the result's shorter edge in pixels, or original",
        string_values=("original",),
        range=Range(MIN_SIZE, MAX_SIZE),
    ),
    Parameter(
        "strength",
        None,
        float,
        "guided preset: stylization strength, from 0 (the content image) to 1",
        is_optional=True,
        range=Range(0, 1),
    ),
    Parameter("palette", False, bool, "guided preset: match the style's color statistics"),
    Parameter("texture", False, bool, "guided preset: refine the latent by gradient descent on a texture loss"),
    Parameter("keep_colours", False, bool, "keep the content image's colors"),
    Parameter("stroke_scale", 1.0, float, "scale factor of the style's brush strokes", range=Range(0.25, 4)),
    Parameter(
        "style_region",
        FULL_REGION,
        float,
        "crop of the style image: left, top, right and bottom, from 0 to 1",
        is_list=True,
        range=Range(0, 1),
    ),
    Parameter(
        "vae",
        vae_names.FULL,
        str,
        "the model's published VAE, or the faster distilled one; also TAESD's Hub id, or a path",
        choices=(vae_names.FULL, vae_names.DISTILLED),
    ),
)
# A method may also declare these as its own parameters.
SEED_PARAMETERS = _index_by_name(Parameter("seed", 0, int, "random seed", range=SEED_RANGE))
SAMPLING_PARAMETERS = _index_by_name(
    Parameter("steps", 50, int, "number of sampling steps", range=Range(MIN_STEPS, 500, slider_high=100)),
    Parameter("solver", DDIM, str, "sampler; angular stays sharp with few steps", choices=SOLVER_NAMES),
)
INVERSION_PARAMETERS = _index_by_name(
    Parameter(
        "inversion",
        DDIM,
        str,
        "inversion; fixed-point is more accurate, edit-friendly is exact",
        choices=INVERSION_NAMES,
    )
)
# A method's parameters are passed as keywords beside these arguments of `stylize`, `stylize_folders` and the command.
RESERVED = frozenset(
    {"method", "model", "preset", "content", "style", "weights", "mask", "protect", "progress", "callback"}
    | {"contents", "styles", "output", "metrics", "device", "dtype", "cache", "resume", "help"}
    | {"ip_adapter", "lora", "controlnet"}
    | COMMON_PARAMETERS.keys()
)


def get_parameters(method: Method) -> dict[str, Parameter]:
    """Return every setting that `method` accepts by name, starting with its function's parameters.

    Raises:
        SettingError: If the function has a parameter with a reserved name.
    """
    if reserved_names := method.parameters.keys() & RESERVED:
        raise SettingError(
            f"the name {min(reserved_names)!r} is reserved by stylelab; "
            f"rename that parameter of the method {method.name}"
        )
    shared = SAMPLING_PARAMETERS if method.traits.samples else {}
    if method.traits.samples and method.traits.model != names.DUAL:  # Dual-cLDM cannot invert
        shared = shared | INVERSION_PARAMETERS
    shared = shared | SEED_PARAMETERS | COMMON_PARAMETERS
    return method.parameters | {name: shared[name] for name in shared if name not in method.parameters}


class Settings(Mapping[str, Any]):
    """An immutable, hashable mapping of a method's name and a validated value for each of its settings.

    A setting is both an item and an attribute: `settings["alpha"]` or `settings.alpha`. The item "method" is the
    method's name. Defaults are those of the method's function, which for DiffuseST are the paper's; `stylize` also
    applies the defaults of its model and preset, and returns the outcome as `Result.settings`.

    Args:
        method: A built-in method's name, "MODULE:FUNCTION", or a function.
        **overrides: The settings that differ from the defaults.

    Attributes:
        definition: The resolved method, with its function, parameters and traits.

    Raises:
        SettingError: If the method is unknown, a setting does not apply to it, or a value is invalid.
    """

    definition: Method
    _values: dict[str, Any]

    def __init__(self, method: str | MethodFunction | Method = DEFAULT_METHOD, **overrides: Any) -> None:
        definition = resolve_method(method)
        parameters = get_parameters(definition)
        for name in overrides:
            if name not in parameters:
                raise SettingError(
                    f"{name} does not apply to the method {definition.name}; {_suggest_setting(name, parameters)}"
                )
        values = {
            name: _validate_value(definition, parameter, overrides.get(name, parameter.default))
            for name, parameter in parameters.items()
        }
        for parameter in parameters.values():
            parameter.validate_with(values)
        _check_region(values["style_region"])
        if definition.traits.samples:
            _check_solver(definition, values["solver"])
            sampling_options.check_solver_supports_inversion(values["solver"], values.get("inversion", DDIM))
        vars(self).update(definition=definition, _values={"method": definition.name, **values})  # skips __setattr__

    def with_overrides(self, **overrides: Any) -> "Settings":
        """Return a validated copy with `overrides`. If `method` changes, only the common settings are kept."""
        method = resolve_method(overrides.pop("method", self.definition))
        kept_names = self.keys() - {"method"} if method == self.definition else COMMON_PARAMETERS.keys()
        return Settings(method, **{name: self[name] for name in kept_names} | overrides)

    @property
    def method_arguments(self) -> dict[str, Any]:
        """The keyword arguments of the method's function."""
        return {name: self[name] for name in self.definition.parameters}

    @property
    def job_arguments(self) -> dict[str, Any]:
        """The keyword arguments of `Job` that select its sampler and inversion."""
        if not self.definition.traits.samples:
            return {}
        arguments = {"steps": self.steps, "solver": self.solver}
        # A method's own `inversion` parameter may have values that only the method interprets.
        if self.get("inversion") in INVERSION_NAMES or isinstance(self.get("inversion"), UserCode):
            arguments["inversion"] = self.inversion
        if self.seeds_sampling and isinstance(self.seed, int):
            arguments["seed"] = self.seed
        return arguments

    @property
    def seeds_sampling(self) -> bool:
        """Whether `seed` can affect the method's output. Any diffusers scheduler is assumed to be stochastic."""
        if "seed" in self.definition.parameters:
            return True
        is_sampling = self.definition.traits.samples
        return is_sampling and (self.solver not in SOLVER_NAMES or self.get("inversion") == EDIT_FRIENDLY)

    @property
    def is_built_in(self) -> bool:
        """Whether the run executes no user code: no custom method, inversion function or scheduler class."""
        return self.definition.is_built_in and not any(isinstance(value, UserCode) for value in self.values())

    @property
    def non_default_values(self) -> dict[str, Any]:
        """The settings that differ from the method's defaults."""
        defaults = Settings(self.definition)
        return {name: value for name, value in self.items() if value != defaults[name]}

    def __getitem__(self, name: str) -> Any:
        return self._values[name]

    def __iter__(self) -> Iterator[str]:
        return iter(self._values)

    def __len__(self) -> int:
        return len(self._values)

    def __hash__(self) -> int:
        return hash(tuple(self.items()))

    def __getattr__(self, name: str) -> Any:
        try:
            return vars(self)["_values"][name]  # `self._values` would recurse during unpickling
        except KeyError:
            raise AttributeError(f"Settings has no setting {name!r}") from None

    def __setattr__(self, name: str, value: Any) -> None:
        raise AttributeError(f"cannot set {name}: Settings is immutable; use with_overrides({name}={value!r})")

    def __repr__(self) -> str:
        return f"Settings({', '.join(f'{name}={value!r}' for name, value in self.items())})"


def _validate_value(method: Method, parameter: Parameter, value: Any) -> Any:
    """`vae` also accepts a path, and `solver` and `inversion` objects. A record stores their names."""
    if parameter.name == "vae":
        return vae_names.validate_vae(value)
    is_shared = parameter.name not in method.parameters
    if method.traits.samples and parameter.name == "solver":
        is_scheduler_name = isinstance(value, str) and sampling_options.SCHEDULER_NAME_PATTERN.fullmatch(value)
        if is_shared or is_scheduler_name or isinstance(value, UserCode) or sampling_options.is_scheduler(value):
            return sampling_options.validate_solver(value)
    is_inversion = method.traits.samples and parameter.name == "inversion"
    if is_inversion and (is_shared or callable(value) or isinstance(value, UserCode)):
        return sampling_options.validate_inversion(value)
    return parameter.validate(value)


def _check_region(region: tuple[float, ...]) -> None:
    if len(region) != len(FULL_REGION) or region[0] >= region[2] or region[1] >= region[3]:
        raise SettingError(
            f"style_region must be (left, top, right, bottom) with left < right and top < bottom, not {region}"
        )


def _check_solver(method: Method, solver: Any) -> None:
    """A method's own `solver` parameter also selects the solver of `job.invert` and `job.sample`."""
    try:
        sampling_options.validate_solver(solver)
    except SettingError as error:
        raise SettingError(f"{error}; rename that parameter of the method {method.name}") from None


def _suggest_setting(unknown_name: str, parameters: Mapping[str, Parameter]) -> str:
    matches = get_close_matches(unknown_name, parameters, n=1, cutoff=0.75)
    return f"did you mean {matches[0]}?" if matches else f"its settings are {', '.join(parameters)}"
