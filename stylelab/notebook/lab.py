"""`Lab`, a notebook's session: a default model, input images, and captioned figures, tables and claims."""

import hashlib
import logging
import tempfile
import uuid
from collections.abc import Collection, Hashable, Iterable, Mapping, Sequence
from contextlib import ExitStack
from functools import cached_property
from itertools import batched, product
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
from numpy.typing import ArrayLike
from PIL import Image

from stylelab import samples
from stylelab.analysis.claims import catalog
from stylelab.analysis.claims.verdicts import Claim, SkippedClaim
from stylelab.analysis.plotting import image_grid
from stylelab.analysis.plotting.image_grid import Drawing, ImageGrid
from stylelab.analysis.scoring import Scorer
from stylelab.errors import SettingError
from stylelab.experiments.dataset import ImageCollection, Pair, PairGrid, index_images
from stylelab.experiments.reproduction.evaluator import ClaimEvaluator
from stylelab.experiments.reproduction.measurement_store import MeasurementStore
from stylelab.experiments.reproduction.pair_sets import create_pair_sets
from stylelab.models.base import Model
from stylelab.models.devices import choose_device
from stylelab.models.loading import names
from stylelab.notebook import lab_claims, profiles
from stylelab.notebook.figure_store import FigureStore, render_figure
from stylelab.notebook.widgets.controls import create_control, set_label
from stylelab.notebook.widgets.panel import Panel
from stylelab.notebook.widgets.worker import current_task
from stylelab.pipeline import presets
from stylelab.pipeline.api import get_model, get_origin, run_request
from stylelab.pipeline.preprocessing import crop_margin
from stylelab.pipeline.request import Request
from stylelab.pipeline.settings import Settings, get_parameters
from stylelab.utils import image_io, paths
from stylelab.utils.environment import create_progress_bar, describe_hardware, get_versions
from stylelab.utils.files import PathLike

log = logging.getLogger(__name__)

# Keyword arguments of `stylelab.stylize` that replace a lab's defaults.
Overrides = Mapping[str, Any]

NON_SETTING_ARGUMENTS = ("model", "preset", "weights", "mask", "protect")
DEFAULT_GRID_PAIR_COUNT = 3


class Lab:
    """A notebook's session: runs experiments on a set of images, and saves captioned figures, tables and claims.

    Runs use the "paper" preset at the profile's size and step count. Wherever a method takes `overrides`, they are
    keyword arguments of `stylelab.stylize` that replace those defaults, such as `alpha`, `method` or `model`.

    Args:
        profile: "paper", "compact", "ci" or "paper-ci". By default STYLELAB_PROFILE, or else the one for this device.
        model: A loaded model, or a name or path. By default STYLELAB_MODEL, or else the profile's.
        photos: The content images: files or directories. By default, the bundled samples.
        styles: The style images, in the same form.
        max_pairs: The maximum length of `pairs`; by default, the profile's. A warning counts the pairs that it omits.

    Attributes:
        profile: The selected `Profile`.
        content_paths: The path of each content image, by name.
        style_paths: The path of each style image, by name. A name that a content image also has gets " (style)".
        pairs: The (content name, style name) pairs that scores and claims use. It may be edited.
        claim_evaluator: Keeps the measurements of `reproduce_claim`, so that claims share them.

    Raises:
        StylelabError: If `profile` is unknown, `photos` or `styles` contains no images, or `max_pairs` is below 1.

    Example:
        >>> lab = Lab(photos="my_photos", styles="my_styles")
        >>> lab.compare_variants("alpha", "The effect of alpha", {"low": {"alpha": 0.2}, "high": {"alpha": 0.8}})
        >>> lab.save("alpha.pdf")
    """

    def __init__(
        self,
        profile: str | None = None,
        model: Model | PathLike | None = None,
        photos: ImageCollection | None = None,
        styles: ImageCollection | None = None,
        max_pairs: int | None = None,
    ) -> None:
        if max_pairs is not None and (not isinstance(max_pairs, int) or max_pairs < 1):
            raise SettingError(f"max_pairs must be a positive integer, not {max_pairs!r}")
        self.profile = profiles.get_profile(profile)
        self.content_paths = index_images(photos) if photos else samples.get_paths(samples.CONTENT_NAMES)
        style_paths = index_images(styles) if styles else samples.get_paths(samples.STYLE_NAMES)
        self.style_paths = {
            f"{name} (style)" if name in self.content_paths else name: path for name, path in style_paths.items()
        }
        grid = PairGrid(self.content_paths, self.style_paths)
        has_custom_images = bool(photos or styles)
        pairs = list(dict.fromkeys([*(grid.diagonal if has_custom_images else samples.PAIRS), *grid.pairs]))
        self.pairs = pairs[: max_pairs or self.profile.max_pairs]
        if has_custom_images and not max_pairs and len(self.pairs) < len(pairs):
            log.warning(
                "lab.pairs has %d of the %d pairs; pass max_pairs=%d to Lab to use every image, or %d for every pair",
                *map(len, (self.pairs, pairs, grid.diagonal, pairs)),
            )
        self.claim_evaluator = ClaimEvaluator(self, MeasurementStore())
        self._figure_store = FigureStore(self.profile.figure_directory)
        self._default_model = model or self.profile.model
        self._loaded_models: dict[PathLike, tuple[Hashable, Model]] = {}

    def __repr__(self) -> str:
        versions, model = ", ".join(map(" ".join, get_versions().items())), self._default_model
        model_name = model.name if isinstance(model, Model) else Path(model).name
        return f"Profile {self.profile.name}: {model_name} on {describe_hardware(choose_device())}\n{versions}"

    @property
    def model(self) -> Any:
        """The default model, loaded on first use."""
        return self.load_model(self._default_model)

    @cached_property
    def scorer(self) -> Scorer:
        """The `Scorer` of the profile's metrics."""
        return Scorer(self.profile.metrics, self.profile.size, pretrained=not self.profile.is_smoke_test)

    @property
    def claims_directory(self) -> Path:
        """The directory of saved claims, which the scorecard reads."""
        return self.profile.figure_directory / "claims"

    @cached_property
    def work_root(self) -> Path:
        """The parent of all work directories. Under a smoke-test profile, it is deleted with the lab."""
        if not self.profile.is_smoke_test:
            return paths.get_output_directory() / self.profile.name / "work"
        self._temporary_directory = tempfile.TemporaryDirectory()
        return Path(self._temporary_directory.name)

    def load_model(self, model: Model | PathLike) -> Model:
        """Return `model`, loading it if it is a name or path. The lab keeps each model until its files change."""
        if isinstance(model, Model):
            return model
        file_versions = names.get_file_versions(model)
        if model not in self._loaded_models or self._loaded_models[model][0] != file_versions:
            self._loaded_models[model] = file_versions, get_model(model)
        return self._loaded_models[model][1]

    def load_image(self, name: PathLike) -> Image.Image:
        """Return a center crop at the profile's size. `name` is one of the lab's images, a sample's name or a path."""
        sample_paths = samples.get_paths(samples.CONTENT_NAMES + samples.STYLE_NAMES)
        image = image_io.read_image((sample_paths | self.style_paths | self.content_paths).get(str(name), name))
        return image_io.crop_square(crop_margin(image) if name in self.style_paths else image, self.profile.size)

    def get_work_directory(self, name: str, **overrides: Any) -> Path:
        """Return a path for resumable results, which is specific to the settings, the weights and the source code.

        With a custom method or a hooked model, every call returns a new path.
        """
        return self.work_root / f"{name}-{hashlib.sha256(self.get_run_key(**overrides).encode()).hexdigest()[:8]}"

    def get_run_key(self, **overrides: Any) -> str:
        """Return a string that identifies the settings, the weights and the code, or a unique one if it cannot."""
        model, settings = self.get_arguments(**overrides)["model"], self.get_settings(**overrides)
        origin = get_origin(model, settings)
        return f"{model.name} {settings} {origin}" if origin.is_known else uuid.uuid4().hex

    def get_arguments(self, **overrides: Any) -> dict[str, Any]:
        """Return keyword arguments for `stylelab.stylize`: the lab's defaults and a loaded model, then `overrides`."""
        traits = presets.select_method(self._default_model, overrides.get("method")).traits
        needs_dual_model = traits.model == names.DUAL and presets.select_method(self._default_model).name != names.DUAL
        model = self.load_model(overrides.pop("model", names.DUAL if needs_dual_model else self._default_model))
        size = max(min(self.profile.size, model.default_size), self.profile.min_size)
        defaults = {"model": model, "preset": "paper", "size": size}
        if self.profile.steps and "steps" in get_parameters(presets.select_method(model, overrides.get("method"))):
            defaults["steps"] = self.profile.steps
        if self.profile.vae:
            defaults["vae"] = self.profile.vae
        return defaults | overrides

    def get_settings(self, **overrides: Any) -> Settings:
        """Return the complete `Settings` of a run with `overrides`."""
        arguments = self.get_arguments(**overrides)
        setting_values = {name: value for name, value in arguments.items() if name not in NON_SETTING_ARGUMENTS}
        return presets.resolve_settings(arguments["model"], arguments["preset"], setting_values)

    def describe_setup(self, **overrides: Any) -> str:
        """Return a figure footer that names the model, the method and the settings of one run."""
        return self.describe_variants([{}], **overrides)

    def describe_variants(self, variants: Collection[Overrides], **overrides: Any) -> str:
        """Return a footer that names each model and setting once, for a figure whose labels show `variants`."""
        runs = [{**overrides, **variant} for variant in variants]
        models = list(dict.fromkeys(self.get_arguments(**run)["model"] for run in runs))
        settings = [self.get_settings(**run) for run in runs]
        is_hooked = not all(model.is_cacheable() for model in models)
        if len(models) > 1 or len({item.method for item in settings}) > 1:
            sizes = dict.fromkeys(str(item.size) for item in settings)
            shared = self.get_arguments(**overrides) | {"size": " and ".join(sizes)}
            del shared["model"]
            model_names = image_grid.describe_models([model.name for model in models], is_hooked)
            return f"{model_names}. Base settings: {lab_claims.describe_overrides(shared)}; otherwise defaults."
        varied = {name: value for name, value in runs[0].items() if all(name in variant for variant in variants)}
        base_settings = self.get_settings(**overrides | varied)
        swept_names = [name for name in varied if name in get_parameters(base_settings.definition)]
        prefix = "Base settings" if any(variants) else "Settings"
        return image_grid.describe_setup(models[0].name, base_settings, prefix, is_hooked, swept_names)

    def stylize(self, content: PathLike, style: PathLike, **overrides: Any) -> Image.Image:
        """Return the result for two images, named as for `load_image`. Inside a `Panel`, the run can be stopped."""
        arguments, task = self.get_arguments(**overrides), current_task.get()
        request = Request.read(self.load_image(content), self.load_image(style), **arguments)
        return run_request(request, arguments["model"], task.report_step if task else None).image

    def stylize_pairs(self, pairs: Sequence[Pair], variants: Sequence[Overrides] = ({},)) -> list[list[Image.Image]]:
        """Return one list per pair, with a result per variant. Unlike a loop, it probes each network only once."""
        with ExitStack() as frozen_caches:
            if all(self.get_settings(**overrides).is_built_in for overrides in variants):  # user code may edit a model
                for overrides in variants:
                    frozen_caches.enter_context(self.get_arguments(**overrides)["model"].memory.frozen())
            runs = self.track_progress(list(product(pairs, variants)))
            results = [self.stylize(*pair, **overrides) for pair, overrides in runs]
        return list(map(list, batched(results, len(variants), strict=True)))

    def track_progress[Item](self, items: Sequence[Item], description: str = "stylizing") -> Iterable[Item]:
        """Iterate over `items` with a progress bar, except inside a `Panel`, which has its own."""
        # A text bar, because a widget bar leaves an error message in the page after a reload.
        is_disabled = current_task.get() is not None or len(items) < 2
        return create_progress_bar(items, description, leave=False, delay=1, disable=is_disabled)

    def compute_scores(self, **overrides: Any) -> pd.DataFrame:
        """Stylize and score all of `pairs`. Return one row per pair and one column per metric."""
        results = zip(
            self.track_progress(self.pairs, "scoring"), self.stylize_pairs(self.pairs, [overrides]), strict=True
        )
        scores = [self.scorer(result, *map(self.load_image, pair)) for pair, (result,) in results]
        return pd.DataFrame(scores, [" + ".join(map(str, pair)) for pair in self.pairs])

    def create_grid(
        self,
        variants: Mapping[str, Overrides],
        pairs: Sequence[Pair] | None = None,
        baseline: str | None = None,
        **overrides: Any,
    ) -> ImageGrid:
        """Return an image grid with one row per pair: the content, the style and each variant's result.

        Args:
            variants: The overrides of each column, by label.
            pairs: (content, style) names; by default, the first three of the lab's. A smoke test draws only the first.
            baseline: A label in `variants`. Each row is then followed by the absolute differences from that column.
            **overrides: Shared by all variants.

        Raises:
            SettingError: If `variants` is empty, `baseline` is not one of its labels, or a setting is invalid.
        """
        if not variants:
            raise SettingError("variants is empty; expected the overrides of each column, by label")
        if baseline and baseline not in variants:
            raise SettingError(f"baseline must be one of {list(variants)}, not {baseline!r}")
        pairs = (pairs or self.pairs[:DEFAULT_GRID_PAIR_COUNT])[: self.profile.max_figure_pairs]
        result_rows = self.stylize_pairs(pairs, [{**overrides, **variant} for variant in variants.values()])
        rows: list[image_grid.Row] = []
        for pair, results in zip(pairs, result_rows, strict=True):
            rows.append([*map(self.load_image, pair), *results])
            if baseline:
                reference = results[list(variants).index(baseline)]
                differences = [
                    None if image is reference else image_grid.render_difference(image, reference) for image in results
                ]
                rows.append([None, None, *differences])
        difference_label = f'difference from "{baseline}", amplified {image_grid.DIFFERENCE_GAIN}x'
        return ImageGrid(rows, ["content", "style", *variants], ["", difference_label] * len(pairs) if baseline else ())

    def add_figure(self, name: str, title: str, drawing: Drawing, footer: str | None = None) -> Image.Image:
        """Caption a figure, write it to the profile's figure directory, and return it for display.

        Args:
            name: The file name without its suffix; also identifies the figure for `save`.
            title: The heading.
            drawing: A PIL image, an `ImageGrid` or a matplotlib figure.
            footer: By default, `describe_setup()`.
        """
        return self._figure_store.add_figure(name, title, drawing, footer or self.describe_setup())

    def add_table(self, name: str, title: str, table: pd.DataFrame, footer: str | None = None) -> Any:
        """Like `add_figure`, for a table: write it as Markdown, and return a pandas `Styler` for display."""
        return self._figure_store.add_table(name, title, table, footer or self.describe_setup())

    def compare_variants(
        self,
        name: str,
        title: str,
        variants: Mapping[str, Overrides],
        pairs: Sequence[Pair] | None = None,
        baseline: str | None = None,
        **overrides: Any,
    ) -> Image.Image:
        """Call `create_grid`, and pass the grid to `add_figure` with the footer of `describe_variants`."""
        grid = self.create_grid(variants, pairs, baseline, **overrides)
        return self.add_figure(name, title, grid, self.describe_variants(variants.values(), **overrides))

    def save(self, path: PathLike, name: str | None = None) -> Path:
        """Export a figure with every image at full resolution. A matplotlib figure's PDF is vector graphics.

        Args:
            path: The output file, ending in .png or .pdf.
            name: The name that was passed to `add_figure`; by default, the latest figure.

        Returns:
            The output path.

        Raises:
            SettingError: If `path` has another suffix, or no figure has that name.
        """
        return self._figure_store.export_figure(path, name)

    def reproduce_claim(self, name: str, variants: Mapping[str, Overrides] | None = None) -> Claim | SkippedClaim:
        """Measure one of the papers' claims on `pairs`, and save it unless fuller evidence is already saved.

        Args:
            name: A claim of `stylelab.analysis.claims.catalog`, such as "alpha-style".
            variants: Overrides by label. Each replaces those of the claim's condition with that label.

        Returns:
            The claim with its verdict, or the reason why this model or profile cannot measure it.

        Raises:
            SettingError: If `name` is unknown.
        """
        definition, evaluator = catalog.get_definition(name), self.claim_evaluator
        conditions = tuple(
            condition._replace(overrides=(variants or {}).get(condition.label, condition.overrides))
            for condition in definition.conditions
        )
        pairs = create_pair_sets(self.pairs, samples.ANIMAL_NAMES, samples.PORTRAIT_NAMES)[definition.pair_set]
        with evaluator.frozen():
            try:
                plan = evaluator.plan_claim(definition._replace(conditions=conditions), pairs)
            except SettingError as error:
                return SkippedClaim(definition.source, definition.statement, str(error))
            measurements = evaluator.order_measurements(plan.higher + plan.lower)
            evaluator.run_measurements(self.track_progress(measurements, "measuring"))
            return lab_claims.save_claim(self, evaluator.create_claim(plan, lab_claims.is_quick_run(len(pairs))))

    def evaluate_claim(self, source: str, statement: str, metric: str, higher: Overrides, lower: Overrides) -> Claim:
        """Test over `pairs` that a metric is higher in one configuration than in another.

        The claim is saved unless fuller evidence for it is already saved.

        Args:
            source: The paper and its figure or table.
            statement: The claim, as one sentence.
            metric: A key of `scorer.labels`, such as "style_loss".
            higher: The overrides under which the metric is claimed to be higher.
            lower: The overrides under which it is claimed to be lower.

        Returns:
            The claim, with its verdict and confidence interval.

        Raises:
            SettingError: If the profile does not compute `metric`.
        """
        if metric not in self.scorer.labels:
            raise SettingError(f"metric must be one of {', '.join(self.scorer.labels)}, not {metric!r}")
        higher_label, lower_label = map(lab_claims.describe_overrides, (higher, lower))
        if higher_label == lower_label:  # distinct values can have one name, such as two lambdas
            higher_label, lower_label = f"{higher_label} (first)", f"{lower_label} (second)"
        groups = {
            higher_label: self.compute_scores(**higher)[metric],
            lower_label: self.compute_scores(**lower)[metric],
        }
        models = [self.get_arguments(**overrides)["model"] for overrides in (higher, lower)]
        return self.record_claim(source, statement, self.scorer.labels[metric], groups, models=models)

    def record_claim(
        self,
        source: str,
        statement: str,
        metric_label: str,
        groups: Mapping[str, ArrayLike],
        footer: str | None = None,
        models: Sequence[Model | PathLike] | None = None,
    ) -> Claim:
        """Like `evaluate_claim`, for values that are already computed.

        Args:
            source: The paper and its figure or table.
            statement: The claim, as one sentence.
            metric_label: The display name of the measured quantity.
            groups: Two labeled sequences of paired values; the first is claimed to be higher.
            footer: Display text; by default, `describe_setup()`.
            models: The models that produced the values; by default, the lab's.

        Raises:
            SettingError: If `groups` is not two non-empty sequences of equal length, or a value is not finite.
        """
        value_count = max(map(np.size, groups.values()), default=0)
        claim = Claim.from_groups(
            source,
            statement,
            metric_label,
            groups,
            footer or self.describe_setup(),
            [self.load_model(model).name for model in models or [self._default_model]],
            self.pairs if len(self.pairs) == value_count else (),
            is_quick_run=lab_claims.is_quick_run(value_count),
        )
        return lab_claims.save_claim(self, claim)

    def play(self, fixed: Overrides | None = None, **controls: Any) -> Panel:
        """Return an interactive panel that stylizes a pair of the lab's images whenever a control changes.

        Args:
            fixed: Overrides that have no control.
            **controls: A control per setting: a widget such as `slider(...)`, a list for a dropdown, a bool for a
                checkbox or a string for a text box. `method` may be a function instead, which is then fixed. By
                default, each of the method's settings gets a control.

        Example:
            >>> lab.play(alpha=slider(0.2, 0, 1, 0.1), order=["content-first", "style-first"])
        """
        fixed = dict(fixed or {})
        if callable(controls.get("method")):
            fixed["method"] = controls.pop("method")
        settings = self.get_settings(**fixed)
        parameters = get_parameters(settings.definition)
        controls = controls or {
            name: control
            for name, parameter in settings.definition.parameters.items()
            if (control := create_control(parameter, settings[name], getattr(self.model, "unet", None))) is not None
        }

        def draw_result(content: str, style: str, **control_values: Any) -> Image.Image:
            overrides = fixed | control_values
            grid = self.create_grid({"result": overrides}, [(content, style)])
            return render_figure(grid, "", self.describe_setup(**overrides))

        panel = Panel(draw_result, content=list(self.content_paths), style=list(self.style_paths), **controls)
        for name in controls.keys() & parameters.keys():
            set_label(panel.controls[name], name, parameters[name].help)
        return panel
