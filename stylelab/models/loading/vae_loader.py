"""Loads the VAE that the setting `vae` names."""

import torch
from diffusers import AutoencoderTiny

from stylelab.engine.tiles import LATENT_CHANNELS
from stylelab.errors import ModelError
from stylelab.models.autoencoder import SD_VAE, Autoencoder
from stylelab.models.devices import freeze_on_device
from stylelab.models.fast_autoencoders import DistilledAutoencoder, TinyAutoencoder
from stylelab.models.loading import names, vae_names
from stylelab.models.loading.checkpoint import read_checkpoint
from stylelab.models.loading.hub import fetch_files, translate_load_errors
from stylelab.models.networks.distilled_vae import DistilledStages


@torch.inference_mode(False)  # inference tensors cannot be used in a backward pass
def load_vae(name: str, full_autoencoder: Autoencoder) -> Autoencoder:
    """Load a substitute for `full_autoencoder`, with its device, dtype and tiling.

    Args:
        name: A validated value of the setting `vae`, other than "full".
        full_autoencoder: The model's own VAE.

    Raises:
        ModelError: If the weights cannot be downloaded or read, or are not those of a supported VAE.
    """
    load = _load_distilled_vae if vae_names.find_distilled_checkpoint(name) else _load_tiny_vae
    with translate_load_errors(name), torch.random.fork_rng([]):
        autoencoder = load(name, full_autoencoder)
    files_hash = names.hash_files(vae_names.list_local_files(name))
    autoencoder.source = f"vae {files_hash} {sorted(autoencoder.revisions.items())}"
    return autoencoder


def _load_distilled_vae(name: str, full_autoencoder: Autoencoder) -> Autoencoder:
    (path,) = vae_names.list_local_files(name)
    checkpoint = read_checkpoint(path)
    if checkpoint.kind != DistilledStages.kind:
        raise ModelError(f"vae: {path} is a checkpoint of kind {checkpoint.kind!r}, not a distilled VAE")
    stages = checkpoint.create_network(DistilledStages)
    teacher = full_autoencoder
    if SD_VAE not in teacher.revisions:  # the stages fit only the decoder that they were distilled from
        teacher = Autoencoder.load_sd_vae(teacher.vae.device, teacher.dtype)
    return DistilledAutoencoder(teacher, stages, full_autoencoder.tiling)


def _load_tiny_vae(name: str, full_autoencoder: Autoencoder) -> Autoencoder:
    directory = name.path if isinstance(name, vae_names.LocalVae) else fetch_files(name, vae_names.DIFFUSERS_FILES)
    config = AutoencoderTiny.load_config(directory)
    class_name, channel_count = config.get("_class_name"), config.get("latent_channels", LATENT_CHANNELS)
    if (class_name, channel_count) != (AutoencoderTiny.__name__, LATENT_CHANNELS):
        raise ModelError(
            f"vae: {name} is an {class_name} with {channel_count} latent channels; "
            f"expected an AutoencoderTiny with {LATENT_CHANNELS}, such as madebyollin/taesd"
        )
    autoencoder = TinyAutoencoder(AutoencoderTiny.from_pretrained(directory), full_autoencoder.tiling)
    if not isinstance(name, vae_names.LocalVae):
        autoencoder.revisions[name] = directory.name
    return freeze_on_device(autoencoder, full_autoencoder.vae.device, full_autoencoder.dtype)
