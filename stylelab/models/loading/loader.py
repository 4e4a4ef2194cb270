"""Loads a model from a name, a Hub id, a path or a diffusers pipeline."""

import logging
import os
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

import torch

from stylelab.errors import ModelError, SettingError
from stylelab.models.autoencoder import Autoencoder
from stylelab.models.base import Model
from stylelab.models.compact import CompactModel
from stylelab.models.devices import (
    choose_device,
    choose_dtype,
    get_default_dtype,
    get_free_bytes,
    translate_out_of_memory,
)
from stylelab.models.dual import DualModel
from stylelab.models.loading import names
from stylelab.models.loading.checkpoint import read_checkpoint
from stylelab.models.loading.hub import translate_load_errors
from stylelab.models.loading.pipeline_files import check_pipeline_type, fetch_pipeline
from stylelab.models.loading.sources import SourceResolver
from stylelab.models.loading.spec import ModelSpec, check_is_pipeline
from stylelab.models.networks.compact_network import CompactNetwork
from stylelab.models.networks.distilled_vae import DistilledStages
from stylelab.models.networks.dual_network import DualFamily, DualNetwork
from stylelab.models.networks.preview import PreviewDecoder
from stylelab.utils.files import PathLike

if TYPE_CHECKING:
    from diffusers import DiffusionPipeline

    from stylelab.models.loading.components import PipelineComponents

log = logging.getLogger(__name__)

BLIP_DIFFUSION = "Salesforce/blipdiffusion"
NETWORKS: dict[str, Any] = {
    network.kind: network for network in (CompactNetwork, DualNetwork, DualFamily, PreviewDecoder, DistilledStages)
}
# The free memory that BLIP-Diffusion requires: in float16 on CUDA; in float32, plus headroom for the host, on MPS.
BLIP_REQUIRED_BYTES = {"cuda": 6e9, "mps": 16e9}


def select_auto_model(device: torch.device) -> str:
    """Return "blip-diffusion" on a GPU with enough free memory, and otherwise "compact"."""
    if device.type not in BLIP_REQUIRED_BYTES:
        return "compact"
    available_bytes, required_bytes = get_free_bytes(device), BLIP_REQUIRED_BYTES[device.type]
    if available_bytes >= required_bytes:
        return "blip-diffusion"
    log.warning(
        "using the compact model: blip-diffusion needs %.1f GB of free memory on %s, which has %.1f GB; "
        "if another process, such as another notebook's kernel, holds the memory, shut it down",
        required_bytes / 1e9,
        device,
        available_bytes / 1e9,
    )
    return "compact"


@torch.inference_mode(False)  # inference tensors cannot be used in a backward pass
def load_model(
    name_or_path: "PathLike | DiffusionPipeline" = "auto",
    device: str | torch.device | None = None,
    dtype: str | torch.dtype | None = None,
    *,
    ip_adapter: PathLike | None = None,
    lora: PathLike | Sequence[PathLike] | None = None,
    controlnet: PathLike | None = None,
) -> Model:
    """Load a model for inference, and download any weights that are not in the Hugging Face cache.

    Each call returns a new model with an empty cache. Pass it to `stylize` as `model` to reuse inversions.

    Args:
        name_or_path: One of the following.

            - `"auto"`: `blip-diffusion` on a CUDA GPU with 6 GB of free memory, or on MPS with 16 GB;
              otherwise `compact`.
            - `"blip-diffusion"`: the DiffuseST paper's model, `Salesforce/blipdiffusion`.
            - `"compact"`: the small U-Net that ships with stylelab. It has no text encoder.
            - `"dual-cldm"` or `"dual-cldm-VARIANT"`: the shipped Dual-cLDM. VARIANT is `vgg`, `resnet`,
              `vgg-adain`, `resnet-adain` (the default) or `resnet-mixstyle`.
            - The Hub id or directory of a diffusers pipeline: BLIP-Diffusion, or Stable Diffusion 1.x, 2.x or XL.
            - A single-file Stable Diffusion checkpoint: a path, or `"OWNER/REPOSITORY/FILE"` on the Hub.
            - A loaded Stable Diffusion or SDXL pipeline, with any IP-Adapter, LoRAs and ControlNet that it has.
              The model shares its modules, leaves them unchanged, and follows later edits to the pipeline.
            - A `.safetensors` checkpoint or an output directory of `stylelab train`. If it contains all
              Dual-cLDM variants, a suffix such as `:vgg` selects one.
        device: A torch device, such as `"cuda:1"`. By default, the first usable one of CUDA, MPS and the CPU.
        dtype: `"float32"`, `"float16"`, `"bfloat16"` or the corresponding `torch.dtype`. By default, float16 on
            CUDA and float32 elsewhere, except that the VAE of stylelab's own checkpoints uses bfloat16 on a CPU
            with AVX-512 bfloat16 instructions.
        ip_adapter: An IP-Adapter's file, which makes the style image part of the condition: a path or
            `"OWNER/REPOSITORY/FILE"`. A suffix such as `:0.6` sets its scale.
        lora: A LoRA to fuse into the weights, or a list of them: a file as for `ip_adapter`, or a directory or Hub id
            with `pytorch_lora_weights.safetensors` or only one `.safetensors` file. A suffix such as `:0.8` sets its
            scale.
        controlnet: A ControlNet's Hub id, directory or single file, for the methods that use one.

    Returns:
        The model on `device`, in eval mode and with frozen weights. A pipeline's modules stay as they are.

    Raises:
        SettingError: If `device` is unavailable, `dtype` is an unsupported string, an adapter does not apply to the
            model, or an argument would modify a pipeline.
        ModelError: If the name is unknown, the architecture is unsupported, the weights cannot be downloaded or do
            not match their configuration, or memory runs out.
    """
    if not isinstance(name_or_path, str | os.PathLike):
        adapters = {"ip_adapter": ip_adapter, "lora": lora, "controlnet": controlnet}
        return _share_pipeline(name_or_path, device, choose_dtype(dtype), adapters)
    spec = ModelSpec.create(name_or_path, ip_adapter, lora, controlnet)
    device, dtype = choose_device(device), choose_dtype(dtype)
    if spec.name == "auto":
        spec = ModelSpec(select_auto_model(device), spec.adapters)
    elif spec.name == names.DUAL:
        spec = ModelSpec(f"{names.DUAL}-{names.DEFAULT_VARIANT}", spec.adapters)
    name = spec.name
    with translate_out_of_memory(f"loading {name}"), translate_load_errors(name):
        if names.find_checkpoint(name) is None or names.is_single_file(name):
            model = _load_diffusers_model(spec, device, dtype or get_default_dtype(device))
        elif spec.adapters:
            raise SettingError(f"{spec.adapters[0].label} needs a Stable Diffusion or SDXL model, not {name}")
        else:
            network, autoencoder = read_network(name), Autoencoder.load_sd_vae(device, dtype)
            model = create_model(_get_display_name(name), network, autoencoder, dtype or get_default_dtype(device))
        model.record_source(spec.hash_files())
    return model


def _share_pipeline(
    pipeline: Any, device: str | torch.device | None, dtype: torch.dtype | None, adapters: dict[str, Any]
) -> Model:
    check_is_pipeline("name_or_path", pipeline)
    from stylelab.models.shared_pipeline import create_shared_model

    for kind, value in adapters.items():
        if value is not None:
            raise SettingError(f"{kind}={value!r} does not apply to a pipeline; add it to the pipeline with diffusers")
    model = create_shared_model(pipeline)
    if device is not None and choose_device(device) != model.device:
        raise SettingError(f"device={device!r} is not the pipeline's device, {model.device}; use pipeline.to(...)")
    if dtype not in (None, model.dtype):
        raise SettingError(f"dtype={dtype} is not the pipeline's dtype, {model.dtype}; use pipeline.to(...)")
    return model


def _get_display_name(name: str) -> str:
    """Return `name` without its parent directories, which saved images and figures must not disclose."""
    base_name, variant = names.split_variant(name)
    path = Path(base_name).expanduser()
    if name in names.SHIPPED_MODELS or not path.exists():
        return name
    return path.resolve().name + (f":{variant}" if variant else "")


def read_network(name: PathLike) -> Any:
    """Return the network in a stylelab checkpoint, or the Dual-cLDM variant that `name` selects, on the CPU.

    Raises:
        ModelError: If `name` is not a checkpoint of a network, or selects a variant from a single network.
    """
    path, (_, variant) = names.find_checkpoint(name), names.split_variant(name)
    if path is None:
        raise ModelError(f"{name} is neither a stylelab checkpoint nor one of {', '.join(names.SHIPPED_MODELS)}")
    checkpoint = read_checkpoint(path)
    if checkpoint.kind not in NETWORKS:
        raise ModelError(f"{path} is a checkpoint of kind {checkpoint.kind!r}, not a model")
    if variant and checkpoint.kind != DualFamily.kind:
        raise ModelError(f"cannot select the variant {variant!r}: {path} contains a single network")
    network = checkpoint.create_network(NETWORKS[checkpoint.kind])
    return network.get_variant(variant) if variant else network


def create_model(name: str, network: Any, autoencoder: Autoencoder, dtype: torch.dtype) -> Model:
    """Wrap a compact or Dual-cLDM network in a model on the VAE's device. Raises ModelError for other networks."""
    if isinstance(network, DualFamily):
        network = network.get_variant(names.DEFAULT_VARIANT)
    if isinstance(network, DualNetwork):
        return DualModel(name, autoencoder, dtype, network)
    if isinstance(network, CompactNetwork):
        return CompactModel(name, autoencoder, dtype, network)
    raise ModelError(f"{name} is a checkpoint of kind {network.kind!r}, not a model")


def _load_diffusers_model(spec: ModelSpec, device: torch.device, dtype: torch.dtype) -> Model:
    resolver = SourceResolver(dtype)
    components, directory = read_components(spec.name, resolver)

    # Importing transformers' models takes seconds, and the shipped models do not need them.
    from stylelab.models.blip import BlipDiffusion, read_subject_encoder
    from stylelab.models.loading.components import read_json
    from stylelab.models.sdxl import StableDiffusionXL
    from stylelab.models.stable_diffusion import StableDiffusion

    model_index = read_json(directory / "model_index.json") if directory else {}
    is_blip = "qformer" in model_index
    if is_blip and any(adapter.kind == "ip_adapter" for adapter in spec.adapters):
        raise SettingError(f"ip_adapter does not apply to {spec.name}, which has its own style encoder")
    if spec.adapters:
        from stylelab.models.loading.adapters import add_adapters

        components = add_adapters(components, spec.adapters, resolver)
    name = " + ".join([_get_display_name(spec.name), *(adapter.label for adapter in spec.adapters)])
    model: Model
    if directory and is_blip:
        model = BlipDiffusion(name, components, device, dtype, read_subject_encoder(directory / "qformer"), model_index)
    else:
        model = (StableDiffusionXL if components.is_sdxl else StableDiffusion)(name, components, device, dtype)
    model.revisions |= resolver.revisions
    return model


def read_components(name: str, resolver: SourceResolver) -> "tuple[PipelineComponents, Path | None]":
    """Return the stock components of the diffusers model `name` on the CPU, and its directory unless it is one file."""
    if names.is_single_file(name):
        from stylelab.models.loading.single_file import load_single_file_components

        return load_single_file_components(_get_display_name(name), name, resolver), None
    directory = Path(name).expanduser()
    if repository := _resolve_repository(name):
        directory = resolver.record_snapshot(repository, fetch_pipeline(repository, resolver.dtype))
    check_pipeline_type(_get_display_name(name), directory)
    from stylelab.models.loading.components import PipelineComponents

    return PipelineComponents.from_directory(directory, resolver.dtype), directory


def _resolve_repository(name: str) -> str | None:
    """Return the Hub id that `name` stands for, or None if it is a local diffusers directory."""
    if name == "blip-diffusion":
        return BLIP_DIFFUSION
    path = Path(name).expanduser()
    if (path / "model_index.json").is_file():
        return None
    if path.is_dir():
        raise ModelError(f"{name} contains neither model_index.json nor model.safetensors")
    if names.is_hub_id(name):
        return name
    raise ModelError(
        f"{name} is neither a path, a Hub id nor one of auto, blip-diffusion, {', '.join(names.SHIPPED_MODELS)}"
    )
