"""`train`: validates its arguments, builds the network and its objective, and runs the trainer."""

from dataclasses import asdict
from functools import partial
from pathlib import Path
from typing import Any

import torch
from PIL import Image
from torch import Tensor

from stylelab import samples
from stylelab.analysis.plotting.image_grid import concatenate_images
from stylelab.engine.tensors import from_uint8
from stylelab.engine.tiles import VAE_SCALE_FACTOR
from stylelab.errors import SettingError
from stylelab.models.autoencoder import Autoencoder
from stylelab.models.devices import freeze_on_device, get_default_dtype, get_process_state
from stylelab.models.loading.loader import NETWORKS, create_model, read_network
from stylelab.models.networks.backbones import FeatureStatistics
from stylelab.models.networks.compact_network import CompactNetwork
from stylelab.models.networks.distilled_vae import DistilledStages
from stylelab.models.networks.dual_config import SIZES, VARIANTS, DualConfig
from stylelab.models.networks.dual_network import DualFamily, DualNetwork, Trunk
from stylelab.models.networks.preview import PreviewDecoder
from stylelab.models.networks.texture import TextureEncoder, TextureFeatures
from stylelab.pipeline.api import stylize
from stylelab.training.checksum import compute_network_checksum
from stylelab.training.data.cache import EncodingCache
from stylelab.training.data.vae_targets import VaeTargets, compute_vae_targets
from stylelab.training.data.views import MIN_RESOLUTION, TARGET_INDEX, ViewDataset
from stylelab.training.objectives.base import Objective
from stylelab.training.objectives.compact import CompactObjective
from stylelab.training.objectives.dual import TEXTURE_KEY, CompactDualObjective, DualObjective
from stylelab.training.objectives.preview import PreviewObjective
from stylelab.training.objectives.vae import VaeObjective
from stylelab.training.trainer import (
    WEIGHTS_FILE,
    TrainingConfig,
    check_resumable,
    create_accelerator,
    fit,
    read_training_state,
)
from stylelab.utils import image_io
from stylelab.utils.files import PathLike, check_writable
from stylelab.utils.locking import lock_output_directory

AUTOENCODERS = ("preview", "vae")
TRAINABLE_MODELS = ("compact", "dual-cldm", *(f"dual-cldm-{variant}" for variant in VARIANTS), *AUTOENCODERS)
VAE_CALIBRATION_VIEWS = 128
MAX_CALIBRATION_VIEWS = 20_000
COMPACT_SAMPLING_DEFAULTS: dict[str, Any] = {"guidance": 7.5, "alpha": 0.2}


def train(
    model: str,
    paintings: PathLike,
    photos: PathLike | None,
    output: PathLike,
    *,
    size: str = "compact",
    views: int | None = None,
    side: int = 256,
    crop: int | None = None,
    start_from: PathLike | None = None,
    cache: PathLike | None = None,
    **recipe: Any,
) -> Path:
    """Train a model on directories of images, or resume the run in `output`.

    A resumed run may change `steps` and `save_every`, and while steps remain also `batch`, `learning_rate` and `crop`.
    Under `accelerate launch`, training is data parallel.

    Args:
        model: "compact", "dual-cldm" (all five variants on one trunk), "dual-cldm-VARIANT" (such as "dual-cldm-vgg"),
            "preview" (the preview decoder) or "vae" (the distilled VAE stages).
        paintings: The directory of style images.
        photos: The directory of content images. With None, smoothed style images serve as content.
        output: The output directory. It receives `model.safetensors` (EMA weights), `state.safetensors`, `loss.png`
            and `previews/`, and is locked during the run.
        size: The Dual-cLDM architecture, "compact" or "paper"; not a resolution.
        views: The number of augmented crops in the dataset; by default 1.5 per style image, and at least 2400.
        side: The resolution of the views in pixels; a multiple of 8, and at least 64.
        crop: The size in pixels of the random crop of each view that a step trains on, from 64 to `side`;
            by default `side`. It does not apply to "preview" and "vae".
        start_from: The name or path of a model of the same architecture to fine-tune.
        cache: The directory of the encoded views, which runs may share; by default `output`/cache.
        **recipe: The hyperparameters `steps` (6000), `batch` (64 per process), `learning_rate` (0.003; for Dual-cLDM,
            lower with a smaller batch), `save_every` (250 steps) and `seed` (0).

    Returns:
        The output directory, which `load_model` accepts unless `model` is "preview" or "vae".

    Raises:
        SettingError: If an argument is invalid, or `output` is inside an input directory or holds a different run.
        ImageError: If no training image can be read.
        ModelError: If `start_from` cannot be loaded.
        NotFiniteError: If training diverges. The last checkpoint is kept.
    """
    _validate_model_options(model, size, side, crop)
    config = TrainingConfig.for_dual_cldm(**recipe) if model.startswith("dual") else TrainingConfig(**recipe)
    output_directory = _validate_output_directory(output, paintings, photos)
    dataset = ViewDataset(paintings, photos, views, side)
    # The lock covers the checks too, so that the stored state cannot change between them and the last checkpoint.
    with lock_output_directory(output_directory, get_process_state().is_main_process):
        torch.manual_seed(config.seed)
        network, is_untrained = _load_or_create_network(model, size, output_directory, start_from)
        inputs = {
            "pictures": dataset.compute_fingerprint(range(len(dataset))),
            "start_from": start_from and compute_network_checksum(read_network(start_from)),
            "crop": crop,
        }
        check_resumable(output_directory, config, inputs)

        accelerator = create_accelerator()
        autoencoder = Autoencoder.load_sd_vae(accelerator.device)
        encodings = EncodingCache(dataset, Path(cache or output_directory / "cache").expanduser(), accelerator.device)
        objective = _create_objective(network, size, crop, autoencoder, encodings, is_untrained, config.seed)
        render_preview = None if model in AUTOENCODERS else partial(_render_preview, autoencoder, side)
        return fit(accelerator, objective, config, output_directory, render_preview, inputs).parent


def _validate_model_options(model: str, size: str, resolution: int, crop: int | None) -> None:
    if model not in TRAINABLE_MODELS:
        raise SettingError(f"model must be one of {', '.join(TRAINABLE_MODELS)}, not {model!r}")
    if size != "compact" and not model.startswith("dual"):
        raise SettingError(f"size={size!r} applies only to Dual-cLDM, not to model={model!r}")
    if size not in SIZES:
        raise SettingError(f"size must be one of {', '.join(SIZES)}, not {size!r}")
    if crop is not None and model in AUTOENCODERS:
        raise SettingError(f"crop={crop} does not apply to model={model!r}")
    if crop is not None and not MIN_RESOLUTION <= crop <= resolution:
        raise SettingError(f"crop must be from {MIN_RESOLUTION} to side={resolution}, not {crop}")


def _validate_output_directory(output: PathLike, *input_directories: PathLike | None) -> Path:
    output_directory = check_writable(Path(output) / WEIGHTS_FILE).parent
    for input_directory in filter(None, input_directories):
        if output_directory.resolve().is_relative_to(Path(input_directory).expanduser().resolve()):
            raise SettingError(
                f"the output directory {output_directory} is inside the input directory {input_directory}, "
                "so its previews would become training images"
            )
    return output_directory


def _load_or_create_network(
    model: str, size: str, output_directory: Path, start_from: PathLike | None
) -> tuple[Any, bool]:
    """Return the network and whether it is untrained. For a resumed run, `fit` loads the weights."""
    with torch.device("meta"):
        expected_architecture = _get_architecture(_create_network(model, size))
    if state := read_training_state(output_directory):
        network = NETWORKS[state.config["network"]["kind"]](**state.config["network"]["config"])
        if _get_architecture(network) != expected_architecture:
            raise SettingError(
                f"{output_directory} holds a run of another model than model={model!r} with size={size!r}; "
                "choose another output directory"
            )
        return network, False
    if start_from is None:
        return _create_network(model, size), True
    network = read_network(start_from)
    if isinstance(network, DualFamily) and model.startswith("dual-cldm-"):
        network = network.get_variant(model.removeprefix("dual-cldm-"))
    if _get_architecture(network) != expected_architecture:
        raise SettingError(f"start_from={start_from} has another architecture than model={model!r} with size={size!r}")
    return network, False


def _get_architecture(network: Any) -> tuple[Any, ...]:
    """Return the properties that must agree with `model` and `size`. Layer widths may differ."""
    if not isinstance(network, Trunk):
        return (network.kind,)
    config = network.dual_config
    return network.kind, config.backbone, config.adain, config.mixstyle, config.schedule


def _create_network(model: str, size: str) -> Any:
    if model == "vae":
        return DistilledStages()
    if model == "dual-cldm":
        return DualFamily(**SIZES[size])
    if model.startswith("dual-cldm-"):
        return DualNetwork(**asdict(DualConfig.from_variant(model.removeprefix("dual-cldm-"), size)))
    return CompactNetwork(**COMPACT_SAMPLING_DEFAULTS) if model == "compact" else PreviewDecoder()


def _create_objective(
    network: Any,
    size: str,
    crop: int | None,
    autoencoder: Autoencoder,
    encodings: EncodingCache,
    is_untrained: bool,
    seed: int,
) -> Objective:
    """Encode the data that the loss of `network` needs, and return that loss."""
    if isinstance(network, DistilledStages):
        return _create_vae_objective(network, autoencoder, encodings, is_untrained)
    device, latent_crop_size = encodings.device, crop and crop // VAE_SCALE_FACTOR
    latents, is_content = encodings.get_or_encode("latents", partial(_encode_latents, autoencoder))
    network.to(device)
    if isinstance(network, CompactNetwork):
        return CompactObjective(network, latents, is_content, latent_crop_size, _load_texture_encoder(device))
    if isinstance(network, PreviewDecoder):
        images, _ = encodings.get_or_encode("pixels", lambda views: views[:, TARGET_INDEX])
        return PreviewObjective(network, latents, is_content, images, _load_texture_encoder(device).backbone)

    style_vectors = _load_style_vectors(network, encodings)
    if is_untrained:
        torch.manual_seed(seed)  # calibration uses randomized PCA
        for mlp in network.get_style_mlps():
            mlp.calibrate(style_vectors[mlp.dual_config.backbone][:MAX_CALIBRATION_VIEWS])
    if size == "paper":
        return DualObjective(network, latents, is_content, latent_crop_size, style_vectors)
    encoder = _load_texture_encoder(device)
    style_vectors[TEXTURE_KEY], _ = encodings.get_or_encode(TEXTURE_KEY, partial(_encode_texture_statistics, encoder))
    return CompactDualObjective(network, latents, is_content, latent_crop_size, style_vectors, encoder)


def _create_vae_objective(
    network: DistilledStages, autoencoder: Autoencoder, encodings: EncodingCache, is_untrained: bool
) -> VaeObjective:
    texture_encoder = _load_texture_encoder(encodings.device)
    encode = partial(compute_vae_targets, autoencoder.vae, texture_encoder)
    values, is_content = encodings.get_or_encode("vae-targets", encode)
    targets = VaeTargets.unflatten(values, encodings.dataset.resolution)
    if is_untrained:
        network.encoder_front.calibrate(targets.encoder_features[:VAE_CALIBRATION_VIEWS, TARGET_INDEX])
        network.decoder_head.calibrate(targets.decoder_features[:VAE_CALIBRATION_VIEWS])
    return VaeObjective(network.to(encodings.device), targets, is_content, autoencoder.vae, texture_encoder)


def _load_style_vectors(network: Trunk, encodings: EncodingCache) -> dict[str, Tensor]:
    """Return the feature statistics (views x features) of each backbone that `network` uses."""
    style_vectors = {}
    for backbone in sorted({mlp.dual_config.backbone for mlp in network.get_style_mlps()}):
        extractor = freeze_on_device(FeatureStatistics(backbone), encodings.device, torch.float32)
        style_vectors[backbone], _ = encodings.get_or_encode(backbone, partial(_encode_style_vectors, extractor))
    return style_vectors


def _load_texture_encoder(device: torch.device) -> TextureEncoder:
    return freeze_on_device(TextureEncoder(), device, torch.float32)


def _encode_latents(autoencoder: Autoencoder, views: Tensor) -> Tensor:
    return autoencoder.encode(from_uint8(views.flatten(0, 1))).unflatten(0, views.shape[:2]).half()


def _encode_style_vectors(extractor: FeatureStatistics, views: Tensor) -> Tensor:
    return extractor(from_uint8(views[:, TARGET_INDEX])).half()


def _encode_texture_statistics(encoder: TextureEncoder, views: Tensor) -> Tensor:
    pixels = from_uint8(views[:, TARGET_INDEX])
    return TextureFeatures(pixels, encoder.backbone(pixels)).flatten_statistics().half()


def _render_preview(autoencoder: Autoencoder, resolution: int, weights_path: Path) -> Image.Image:
    """Return a content image, a style image and their stylization by the weights at `weights_path`, side by side."""
    dtype = get_default_dtype(autoencoder.vae.device)
    model = create_model("in training", read_network(weights_path), autoencoder, dtype)
    content, style = (
        image_io.crop_square(image_io.read_image(samples.get_path(name)), resolution)
        for name in ("cat", "starry-night")
    )
    result = stylize(content, style, model, "paper", size=resolution, progress=False)
    return concatenate_images([content, style, result.image])
