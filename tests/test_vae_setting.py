"""The setting `vae`: the distilled VAE, TAESD, and what records and caches do with them."""

import copy
import json
import pickle

import pytest
import torch
from conftest import CHECKPOINT, compute_pixel_error
from diffusers import AutoencoderTiny

from stylelab import Settings, load_model, read_record, samples, stylize
from stylelab.engine.tensors import to_image, to_tensor
from stylelab.errors import ModelError, SettingError
from stylelab.models.loading import vae_loader
from stylelab.models.loading.checkpoint import Checkpoint, write_checkpoint
from stylelab.models.networks.distilled_vae import DistilledStages
from stylelab.utils import image_io

OPTIONS = {"size": 64, "steps": 2, "progress": False}
MAX_ERROR_RATIO = 1.5  # of the distilled VAE's reconstruction error to the full VAE's


def save_tiny_vae(directory, seed=0, **config):
    torch.manual_seed(seed)
    widths, depths = (8, 8, 8, 8), (1, 1, 1, 1)
    vae = AutoencoderTiny(
        encoder_block_out_channels=widths,
        decoder_block_out_channels=widths,
        num_encoder_blocks=depths,
        num_decoder_blocks=depths,
        **config,
    )
    vae.save_pretrained(directory)
    return vae


def save_distilled_stages(path):
    torch.manual_seed(0)
    stages = DistilledStages((8, 8, 8), (1, 1, 1), (8, 8, 8), (1, 1, 1))
    write_checkpoint(path, Checkpoint(stages.kind, stages.config, stages.state_dict()))
    return path


def reconstruct_content(job):
    return job.model.encode(job.content)


def test_taesd_by_hub_id_matches_diffusers(tiny_model, image_pair, tmp_path, monkeypatch):
    snapshot = tmp_path / "commit"
    vae = save_tiny_vae(snapshot)
    monkeypatch.setattr(vae_loader, "fetch_files", lambda repository, filenames: snapshot)
    result = stylize(*image_pair, tiny_model, method=reconstruct_content, size="original", vae="owner/taesd")
    with torch.no_grad():
        expected = vae.decode(vae.encode(to_tensor(image_pair[0])).latents).sample
    assert compute_pixel_error(result.image, to_image(expected)) < 0.01
    assert result.record["settings"]["vae"] == "owner/taesd"
    assert result.record["revisions"] == {"owner/taesd": "commit"}


def test_switching_vae_never_reuses_other_results(tiny_model, image_pair, tmp_path):
    vaes = ["full", tmp_path / "first" / "taesd", tmp_path / "second" / "taesd"]
    for seed, directory in enumerate(vaes[1:]):
        save_tiny_vae(directory, seed)
    results = [stylize(*image_pair, tiny_model, vae=vae, **OPTIONS) for vae in vaes]
    assert len({result.image.tobytes() for result in results}) == len({result.origin for result in results}) == 3
    for vae, result in zip(vaes, results, strict=True):
        assert stylize(*image_pair, tiny_model, vae=vae, cache=False, **OPTIONS).image == result.image
    assert tiny_model.autoencoder is tiny_model.full_autoencoder


def test_overwritten_vae_is_loaded_again(tiny_model, image_pair, tmp_path):
    results = []
    for seed in range(2):
        save_tiny_vae(tmp_path, seed)
        results.append(stylize(*image_pair, tiny_model, method="adain", size=64, vae=tmp_path))
    assert results[0].image != results[1].image
    assert results[0].origin != results[1].origin


def test_record_of_local_vae_discloses_no_directory(tiny_model, image_pair, tmp_path):
    save_tiny_vae(tmp_path / "private" / "full")
    result = stylize(*image_pair, tiny_model, vae=tmp_path / "private" / "full", **OPTIONS)
    record = read_record(result.save(tmp_path / "result.png"))
    assert "private" not in json.dumps(record)
    with pytest.raises(SettingError, match="an existing path, not 'local full'"):
        stylize(*image_pair, tiny_model, **record["settings"])
    for settings in (result.settings, copy.deepcopy(result.settings), pickle.loads(pickle.dumps(result.settings))):
        assert stylize(*image_pair, tiny_model, **settings).image == result.image


@pytest.mark.parametrize("model_fixture", ["compact_model", "small_style_dual_model"])
def test_record_replays_with_distilled_vae(request, model_fixture, image_pair, tmp_path):
    model = request.getfixturevalue(model_fixture)
    full, distilled = (stylize(*image_pair, model, "paper", vae=vae, **OPTIONS) for vae in ("full", "distilled"))
    settings = read_record(distilled.save(tmp_path / "result.png"))["settings"]
    assert settings["vae"] == "distilled"
    assert stylize(*image_pair, model, cache=False, **settings).image == distilled.image != full.image


def test_distilled_vae_approximates_full_vae(compact_model):
    image = image_io.crop_square(image_io.read_image(samples.get_path("astronaut")), 192)
    with compact_model.use_vae("full"):
        latent = compact_model.encode(image)
        expected = to_image(compact_model.decode(latent))
    with compact_model.use_vae("distilled"):
        decoded, reconstruction = (to_image(compact_model.decode(z)) for z in (latent, compact_model.encode(image)))
    preview_error = compute_pixel_error(to_image(compact_model.decode_preview(latent)), expected)
    assert compute_pixel_error(decoded, expected) < preview_error
    assert compute_pixel_error(reconstruction, image) < MAX_ERROR_RATIO * compute_pixel_error(expected, image)


def test_distilled_vae_follows_edits_of_shared_weights(compact_model, image_pair, tmp_path):
    options = {"method": "adain", "size": 64, "vae": save_distilled_stages(tmp_path / "model.safetensors")}
    bias = compact_model.full_autoencoder.vae.quant_conv.bias
    bias.neg_()  # before the distilled VAE is loaded
    try:
        edited = stylize(*image_pair, compact_model, **options)
    finally:
        bias.neg_()
    unedited = stylize(*image_pair, compact_model, **options)
    assert edited.image != unedited.image
    assert edited.origin != unedited.origin


def test_distilled_vae_needs_stable_diffusion_latents(tiny_model, image_pair, tmp_path, monkeypatch):
    monkeypatch.setattr(tiny_model, "has_sd_latents", False)
    with pytest.raises(SettingError, match="latent space"):
        stylize(*image_pair, tiny_model, vae=save_distilled_stages(tmp_path / "model.safetensors"), **OPTIONS)


def test_unsupported_vae_is_rejected(tiny_model, image_pair, tmp_path):
    save_tiny_vae(tmp_path, latent_channels=16)
    messages = {
        tmp_path: "16 latent channels",
        CHECKPOINT / "vae": "is an AutoencoderKL",
        CHECKPOINT.parents[1] / "format_1" / "compact.safetensors": "not a distilled VAE",
    }
    for vae, message in messages.items():
        with pytest.raises(ModelError, match=message):
            stylize(*image_pair, tiny_model, vae=vae, **OPTIONS)


@pytest.mark.parametrize("vae", ["", "fast", 3, "no/such/directory"])
def test_invalid_vae_is_rejected(vae):
    with pytest.raises(SettingError, match="vae must be"):
        Settings(vae=vae)


def test_full_precision_converts_selected_vae(image_pair, tmp_path):
    save_tiny_vae(tmp_path)
    model = load_model(CHECKPOINT, "cpu", "bfloat16")
    with model.use_vae(tmp_path):
        assert model.autoencoder.dtype == torch.bfloat16
        assert model.use_full_precision().autoencoder.dtype == torch.float32
