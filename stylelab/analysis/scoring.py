"""Scores a result against its content image and its style image."""

import logging
from collections.abc import Callable, Container, Mapping, Sequence
from typing import Any

import torch
from cachetools import LRUCache
from PIL import Image
from torch import Tensor

from stylelab.analysis.metrics import alignment, suites
from stylelab.analysis.metrics.feature_extractors import FeatureExtractors
from stylelab.analysis.metrics.registry import METRIC_FACTORIES, Metric
from stylelab.engine.tensors import to_tensor
from stylelab.errors import ModelError, SettingError
from stylelab.models.devices import choose_device
from stylelab.utils import image_io
from stylelab.utils.files import PathLike
from stylelab.utils.image_io import ImageSource

log = logging.getLogger(__name__)

# Maps (result, content, style), as RGB squares of equal size, to a number.
CustomMetric = Callable[[Image.Image, Image.Image, Image.Image], float]
Embeddings = dict[str, Any]  # of one image, by role
Triple = tuple[Image.Image, Image.Image, Image.Image]  # result, content, style

DEFAULT_RESOLUTION, COMPACT_RESOLUTION = 512, 256
METRICS_WITHOUT_RANDOM_WEIGHTS = ("colour", "histogram", "dino", "resnet-losses")
# In images. A grid iterates over all styles for each content, and only content embeddings are large.
EMBEDDING_CACHE_SIZES = {"content": 2, "style": 1024}
KEY_COLUMNS = ("method", "content", "style")
ART_FID_LABEL = "ArtFID"
MARGIN_SUFFIX = " margin"


class Scorer:
    """Computes metrics on square center crops: `Scorer("paper")(result, content, style)`.

    Each value is keyed by its metric's role, such as "style_loss", and `labels` gives the column name, which includes
    the network. If two metrics have the same role, the later one is keyed by its label. A metric whose network cannot
    be loaded is skipped with a warning.

    Args:
        metrics: Comma-separated names of suites ("paper", "all", "compact", "artfid") and of single metrics.
        resolution: The crop size in pixels, unless a metric fixes it; by default 512, or 256 for "compact".
        device: By default, the best available one.
        vgg_normalised: The path of AdaIN's vgg_normalised.pth, which replaces torchvision's VGG-19 in the losses.
        pretrained: If False, the large networks keep random weights, for smoke tests. Their labels then say so.
        custom_metrics: Custom metrics by name. Each maps (result, content, style), as RGB PIL squares, to a number.

    Attributes:
        metrics: The loaded built-in metrics, by role.
        load_errors: The error message of each skipped metric, by name.
        is_cacheable: Whether the labels identify the networks' weights, so that values may be stored on disk.

    Raises:
        SettingError: If a name in `metrics` is unknown, or a custom metric has the name of a built-in column.
        ModelError: If no metric can be loaded.
    """

    def __init__(
        self,
        metrics: str = "paper",
        resolution: int | None = None,
        device: str | torch.device | None = None,
        vgg_normalised: PathLike | None = None,
        pretrained: bool = True,
        custom_metrics: Mapping[str, CustomMetric] | None = None,
    ) -> None:
        self.device = choose_device(device)
        self.resolution = resolution or (COMPACT_RESOLUTION if metrics == "compact" else DEFAULT_RESOLUTION)
        self.custom_metrics, self.metrics = dict(custom_metrics or {}), dict[str, Metric]()
        self.load_errors: dict[str, str] = {}
        self.is_cacheable = pretrained and not vgg_normalised
        self._label_suffix = "" if pretrained else " [random weights]"
        extractors = FeatureExtractors(self.device, pretrained, vgg_normalised)
        for name in suites.expand_metric_names(metrics):
            self._load_metric(name, extractors)
        if not self.metrics and not self.custom_metrics:
            raise ModelError(f"none of the metrics {metrics!r} can be loaded: {next(iter(self.load_errors.values()))}")
        self._check_custom_names()
        self._embedding_caches: dict[str, LRUCache[str, Embeddings]] = {
            reference: LRUCache(size) for reference, size in EMBEDDING_CACHE_SIZES.items()
        }

    @property
    def labels(self) -> dict[str, str]:
        """The column name of each built-in and custom metric, by role."""
        return {role: metric.label for role, metric in self.metrics.items()} | {
            name: name for name in self.custom_metrics
        }

    @property
    def art_fid_label(self) -> str | None:
        """The column name of ArtFID, or None unless both of its factors, LPIPS and FID, are loaded."""
        if not {"lpips_alex", "art_fid"} <= self.metrics.keys():
            return None
        return ART_FID_LABEL + self._label_suffix

    def __call__(
        self, result: ImageSource, content: ImageSource, style: ImageSource, *, roles: Container[str] | None = None
    ) -> dict[str, float]:
        """Score one result.

        Args:
            result: The stylized image: a path, an open file, a PIL image, or an array or tensor.
            content: The content image. It is stretched or cropped to match a result of another aspect ratio.
            style: The style image.
            roles: The built-in metrics to compute; by default, all.

        Returns:
            Each metric's value by role, except for set metrics such as FID, which need several results.

        Raises:
            ImageError: If an image cannot be read.
        """
        result, content, style = map(image_io.read_image, (result, content, style))
        is_stretched = alignment.compute_stretch_evidence(result, content) > 0
        triple = result, alignment.align_content(content, result, is_stretched), style
        pair_roles = [role for role, metric in self.metrics.items() if not metric.is_set_metric]
        (values,) = self.compute_metrics([triple], [role for role in pair_roles if roles is None or role in roles])
        return {role: float(value) for role, value in values.items()} | self.compute_custom_metrics(*triple)

    @torch.no_grad()
    def compute_metrics(self, triples: Sequence[Triple], roles: list[str]) -> list[dict[str, Tensor]]:
        """Compute built-in metrics for a batch of results.

        Args:
            triples: (result, content, style) images, with each content already aligned with its result.
            roles: The metrics to compute.

        Returns:
            For each triple, CPU tensors by role: one element, or 2 x features for a set metric.
        """
        batched = {role: self._embed_results(triples, role) for role in roles if self.metrics[role].supports_batches}
        scores = []
        for index, (result, content, style) in enumerate(triples):
            result_embeddings = self._embed_image(result, [role for role in roles if role not in batched])
            result_embeddings |= {role: embeddings[index : index + 1] for role, embeddings in batched.items()}
            reference_embeddings = {
                "content": self._embed_reference("content", content, roles),
                "style": self._embed_reference("style", style, roles),
            }
            scores.append({role: self._compare(role, result_embeddings, reference_embeddings) for role in roles})
        return scores

    def compute_custom_metrics(self, *triple: Image.Image) -> dict[str, float]:
        """Return each custom metric's value by name, for a result, its aligned content and its style."""
        return {
            name: float(metric(*(image_io.crop_square(image, self.resolution) for image in triple)))
            for name, metric in self.custom_metrics.items()
        }

    def _load_metric(self, name: str, extractors: FeatureExtractors) -> None:
        try:
            with torch.random.fork_rng([]):  # initializing a network must not advance the caller's generator
                metrics_by_role = METRIC_FACTORIES[name](extractors)
        except ModelError as error:
            self.load_errors[name] = str(error)
            log.warning("skipping metric %s: %s", name, error)
            return
        for role, metric in metrics_by_role.items():
            suffix = "" if name in METRICS_WITHOUT_RANDOM_WEIGHTS else self._label_suffix
            labeled_metric = metric._replace(label=metric.label + suffix, short_label=metric.short_label + suffix)
            self.metrics[labeled_metric.label if role in self.metrics else role] = labeled_metric

    def _check_custom_names(self) -> None:
        """Custom metrics share one namespace with the key columns and the built-in metrics' roles and columns."""
        labels = [metric.label for metric in self.metrics.values()]
        margin_columns = [label + MARGIN_SUFFIX for label in (*labels, *self.custom_metrics)]
        reserved_names = {*self.metrics, *labels, *margin_columns, self.art_fid_label}
        for name in self.custom_metrics:
            if name in reserved_names or name.lower() in KEY_COLUMNS:  # CSV key columns are case-insensitive
                raise SettingError(f"the custom metric name {name!r} is reserved for a built-in column; rename it")

    def _compare(self, role: str, result: Embeddings, references: Mapping[str, Embeddings]) -> Tensor:
        metric = self.metrics[role]
        return metric.compare(result[role], *(references[reference][role] for reference in metric.references)).cpu()

    def _embed_results(self, triples: Sequence[Triple], role: str) -> Tensor:
        metric = self.metrics[role]
        crops = [
            to_tensor(image_io.crop_square(result, metric.resolution or self.resolution)) for result, _, _ in triples
        ]
        return metric.embed(torch.cat(crops).to(self.device))

    def _embed_reference(self, reference: str, image: Image.Image, roles: list[str]) -> Embeddings:
        """Return the embeddings of a "content" or "style" image, computing only those that are not cached."""
        embeddings = self._embedding_caches[reference].setdefault(image_io.hash_image(image), {})
        embeddings |= self._embed_image(
            image, [role for role in roles if role not in embeddings and reference in self.metrics[role].references]
        )
        return embeddings

    def _embed_image(self, image: Image.Image, roles: list[str]) -> Embeddings:
        """Metrics with the same network and resolution share one forward pass."""
        resolutions = {role: self.metrics[role].resolution or self.resolution for role in roles}
        embeddings: Embeddings = {}
        for resolution in dict.fromkeys(resolutions.values()):
            pixels = to_tensor(image_io.crop_square(image, resolution)).to(self.device)
            embed_by_role = {role: self.metrics[role].embed for role in roles if resolutions[role] == resolution}
            outputs = {embed: embed(pixels) for embed in dict.fromkeys(embed_by_role.values())}
            embeddings |= {role: outputs[embed] for role, embed in embed_by_role.items()}
        return embeddings
