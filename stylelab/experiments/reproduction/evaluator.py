"""Turns a claim's definition into measurements, computes each of them once, and turns them into a `Claim`."""

import hashlib
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from functools import cached_property
from typing import Any, NamedTuple, Protocol

from PIL import Image

from stylelab.analysis import fourier
from stylelab.analysis.claims import catalog, paper_tables
from stylelab.analysis.claims.catalog import ClaimDefinition, Condition
from stylelab.analysis.claims.verdicts import Claim
from stylelab.analysis.scoring import Scorer
from stylelab.engine.fourier import compute_high_frequency_fraction
from stylelab.engine.sites import get_attention_layers
from stylelab.engine.tensors import to_image
from stylelab.errors import SettingError
from stylelab.experiments.dataset import Pair
from stylelab.experiments.reproduction import claim_metrics
from stylelab.experiments.reproduction.measurement_store import MeasurementStore
from stylelab.methods.registry import DEFAULT_METHOD
from stylelab.models.loading.names import hash_files
from stylelab.pipeline.settings import Settings
from stylelab.utils import image_io
from stylelab.utils.files import PathLike
from stylelab.utils.source_hash import get_source_hash

SCORES = "scores"  # one measurement gives any of the scorer's metrics, and patchiness
TABLE_METRICS = ("content_distance", "style_similarity", "content_loss", "style_loss")  # as in DiffuseST's Table 1
TEXT_METRICS = (catalog.TEXT_SIMILARITY, catalog.TEXT_SIMILARITY_GAIN)
KEY_LENGTH = 32


class Session(Protocol):
    """The models, defaults, images and metrics of a run. `stylelab.notebook.Lab` implements and documents it."""

    @property
    def scorer(self) -> Scorer: ...
    @property
    def profile(self) -> Any: ...
    def load_image(self, name: PathLike) -> Image.Image: ...
    def get_arguments(self, **overrides: Any) -> dict[str, Any]: ...
    def get_settings(self, **overrides: Any) -> Settings: ...
    def get_run_key(self, **overrides: Any) -> str: ...
    def describe_setup(self, **overrides: Any) -> str: ...
    def stylize(self, content: PathLike, style: PathLike, **overrides: Any) -> Image.Image: ...


class Measurement(NamedTuple):
    """One pair under one condition.

    Attributes:
        key: A hash of everything that the values depend on.
        kind: SCORES, or the one metric that is computed.
        condition: Its overrides are resolved for the session's model.
        pair: The (content, style) names.
        metrics: The values that are needed. They are not part of `key`.
    """

    key: str
    kind: str
    condition: Condition
    pair: Pair
    metrics: frozenset[str]


class ClaimPlan(NamedTuple):
    """A claim's measurements under its higher and its lower condition, in the same order of pairs."""

    definition: ClaimDefinition
    higher: list[Measurement]
    lower: list[Measurement]


class ClaimEvaluator:
    """Measures claims with the models and images of `session`, and keeps the values in `store`."""

    def __init__(self, session: Session, store: MeasurementStore) -> None:
        self.session, self.store = session, store
        self._frozen_models: ExitStack | None = None
        self._image_hashes: dict[str, str] = {}

    @contextmanager
    def frozen(self) -> Iterator[None]:
        """Probe each model and hash each image only once. The block must edit neither."""
        if self._frozen_models is not None:
            yield
            return
        try:
            with ExitStack() as self._frozen_models:
                yield
        finally:
            self._frozen_models, self._image_hashes = None, {}

    def plan_claim(self, definition: ClaimDefinition, pairs: Sequence[Pair]) -> ClaimPlan:
        """List the measurements that `definition` needs on `pairs`, without computing them.

        Raises:
            SettingError: If the session's model or metrics cannot measure the claim; the message says why.
            ModelError: If a network that the claim needs cannot be loaded.
        """
        if definition.skip_reason:
            raise SettingError(definition.skip_reason)
        table_metrics = TABLE_METRICS if definition.source in paper_tables.TABLES_BY_SOURCE else ()
        higher, lower = (
            self.plan_condition(condition, definition.metric, pairs, table_metrics)
            for condition in definition.conditions
        )
        return ClaimPlan(definition, higher, lower)

    def plan_condition(
        self, condition: Condition, metric: str, pairs: Sequence[Pair], other_metrics: Collection[str] | None = None
    ) -> list[Measurement]:
        """Like `plan_claim`, for one condition. The scorer also computes `other_metrics`; by default, all it has."""
        if not pairs:
            raise SettingError("pairs is empty; a claim needs at least one (content, style) pair")
        kind = metric if metric in (*TEXT_METRICS, catalog.HIGH_FREQUENCY_FRACTION) else SCORES
        labels = self.session.scorer.labels if kind == SCORES else {}
        if kind == SCORES and metric not in (*labels, catalog.PATCHINESS):
            raise SettingError(f"needs a metric with the role {metric}, and none is loaded")
        metrics = frozenset([metric, *(role for role in labels if other_metrics is None or role in other_metrics)])
        condition = condition._replace(overrides=self._resolve_overrides(condition.overrides, kind))
        metric_key = f"{labels} {self.session.profile.size}" if kind == SCORES else condition.text
        run_key = get_source_hash() if condition.result_paths else self.session.get_run_key(**condition.overrides)
        if kind in TEXT_METRICS:
            _ = self._text_scorer  # a failed download must skip the claim, and not interrupt the measurements
        with self.frozen():
            image_hashes = {name: self._hash_image(name) for pair in pairs for name in pair}
        measurements = []
        for content, style in pairs:
            result_hash = hash_files([condition.result_paths[content, style]]) if condition.result_paths else ""
            identity = f"{kind} {metric_key} {run_key} {result_hash} {image_hashes[content]} {image_hashes[style]}"
            key = hashlib.sha256(identity.encode()).hexdigest()[:KEY_LENGTH]
            measurements.append(Measurement(key, kind, condition, (content, style), metrics))
        return measurements

    def order_measurements(self, measurements: Iterable[Measurement]) -> list[Measurement]:
        """Merge the measurements of each key, and order them so that the model's cache shares the most work.

        Those of one content image and one pair are adjacent. A run that injects more layers comes first, since its
        inversions then record the features that the others need.
        """
        merged: dict[str, Measurement] = {}
        for item in measurements:
            merged[item.key] = item._replace(metrics=item.metrics | merged.get(item.key, item).metrics)
        conditions = {id(measurement.condition): measurement.condition for measurement in merged.values()}
        layer_counts = {identity: self._count_injected_layers(condition) for identity, condition in conditions.items()}
        distinct = sorted(
            merged.values(), key=lambda measurement: layer_counts[id(measurement.condition)], reverse=True
        )
        pair_ranks = {pair: rank for rank, pair in enumerate(dict.fromkeys(item.pair for item in distinct))}
        return sorted(distinct, key=lambda measurement: (str(measurement.pair[0]), pair_ranks[measurement.pair]))

    def is_stored(self, measurement: Measurement) -> bool:
        """Whether the store has every value that `measurement` needs."""
        return measurement.metrics <= self.store.get_values(measurement.key).keys()

    def run_measurements(self, measurements: Iterable[Measurement]) -> None:
        """Compute and store those of `measurements` that are not stored yet."""
        with self.frozen():
            for measurement in measurements:
                if not self.is_stored(measurement):
                    self._get_model(measurement.condition.overrides)
                    self.store.put(measurement.key, *self._measure(measurement))

    def get_values(self, measurements: Sequence[Measurement], metric: str) -> list[float]:
        """Return the stored value of `metric` for each measurement."""
        return [self.store.get_values(measurement.key)[metric] for measurement in measurements]

    def get_metric_label(self, metric: str) -> str:
        """Return the display name of a claim's metric."""
        return claim_metrics.METRIC_LABELS.get(metric) or self.session.scorer.labels[metric]

    def create_claim(self, plan: ClaimPlan, is_quick_run: bool) -> Claim:
        """Return the claim of `plan`, whose measurements must have run. Raises SettingError if a value is NaN."""
        definition, conditions = plan.definition, (plan.higher[0].condition, plan.lower[0].condition)
        higher_label, lower_label = (
            f'{condition.label} (text "{condition.text}")' if condition.text else condition.label
            for condition in conditions
        )
        groups = {
            higher_label: self.get_values(plan.higher, definition.metric),
            lower_label: self.get_values(plan.lower, definition.metric),
        }
        built_in_conditions = [condition for condition in conditions if not condition.result_paths]
        return Claim.from_groups(
            definition.source,
            definition.statement,
            self.get_metric_label(definition.metric),
            groups,
            setup=" ".join(f"[{condition.label}] {self._describe_condition(condition)}" for condition in conditions),
            model_names=[self._get_model(item.overrides).name for item in built_in_conditions],
            pairs=[measurement.pair for measurement in plan.higher],
            smallest_effect=definition.smallest_effect,
            is_quick_run=is_quick_run,
        )

    @cached_property
    def _text_scorer(self) -> claim_metrics.ClipTextScorer:
        return claim_metrics.ClipTextScorer()

    def _get_model(self, overrides: Mapping[str, Any]) -> Any:
        """Return the model of `overrides`, and keep its cache frozen until the enclosing `frozen` block ends."""
        model = self.session.get_arguments(**overrides)["model"]
        if self._frozen_models is not None:
            self._frozen_models.enter_context(model.memory.frozen())
        return model

    def _hash_image(self, name: str) -> str:
        if name not in self._image_hashes:
            self._image_hashes[name] = image_io.hash_image(self.session.load_image(name))
        return self._image_hashes[name]

    def _resolve_overrides(self, overrides: Mapping[str, Any], kind: str) -> dict[str, Any]:
        """Add the settings that depend on the model or the profile. Raise SettingError for an unsuitable model."""
        # Without a method, a session on a Dual-cLDM model would run that method under DiffuseST's name.
        resolved = dict(overrides) if "model" in overrides else {"method": DEFAULT_METHOD, **overrides}
        self.session.get_settings(**{name: resolved[name] for name in ("model", "method") if name in resolved})
        model = self._get_model(resolved)
        if "prompt" in overrides and not model.has_text_encoder:
            raise SettingError(f"needs a text encoder, which {model.name} lacks")
        if overrides.get("style_side") == "encoder":
            resolved["style_layers"] = get_attention_layers(model.unet, "encoder")
        if kind == catalog.HIGH_FREQUENCY_FRACTION:
            resolved["steps"] = self.session.profile.steps or claim_metrics.FOURIER_STEP_COUNT
        return resolved

    def _count_injected_layers(self, condition: Condition) -> int:
        settings = self.session.get_settings(**condition.overrides)
        if not (settings.get("content_injection") and settings.get("style_injection")):
            return 0
        return sum(len(settings[name]) for name in ("residual_layers", "content_layers", "style_layers"))

    def _describe_condition(self, condition: Condition) -> str:
        return (
            "Another tool's results." if condition.result_paths else self.session.describe_setup(**condition.overrides)
        )

    def _measure(self, measurement: Measurement) -> tuple[dict[str, float], Image.Image]:
        """Return the values by metric, and the image that they describe."""
        _, kind, condition, pair, metrics = measurement
        content, style = map(self.session.load_image, pair)
        if kind == catalog.HIGH_FREQUENCY_FRACTION:
            site, t = claim_metrics.FOURIER_SITE, claim_metrics.FOURIER_TIMESTEP
            arguments = self.session.get_arguments(**condition.overrides)
            feature = fourier.capture(content=content, style=style, site=site, t=t, **arguments).feature
            pca_image = to_image(fourier.compute_pca_colors(feature).permute(2, 0, 1)[None] * 2 - 1)
            return {kind: compute_high_frequency_fraction(feature)}, pca_image.resize(
                content.size, Image.Resampling.NEAREST
            )
        if condition.result_paths:
            result = image_io.read_image(condition.result_paths[pair])
        else:
            result = self.session.stylize(*pair, **condition.overrides)
        if kind == SCORES:
            values = self.session.scorer(result, content, style, roles=metrics)
            if catalog.PATCHINESS in metrics:
                values[catalog.PATCHINESS] = claim_metrics.compute_patchiness(result, style)
            return values, result
        similarity = self._text_scorer.compute_similarity(result, condition.text)
        if kind == catalog.TEXT_SIMILARITY_GAIN:
            unprompted_result = self.session.stylize(*pair, **{**condition.overrides, "prompt": ""})
            similarity /= self._text_scorer.compute_similarity(unprompted_result, condition.text)
        return {kind: similarity}, result
