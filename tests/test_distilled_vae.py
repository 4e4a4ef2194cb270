"""The distilled VAE's split of the full VAE, and its loss."""

import pytest
import torch

from stylelab.engine.tensors import from_uint8
from stylelab.models.networks import distilled_vae
from stylelab.models.networks.distilled_vae import DistilledStages
from stylelab.training.data import vae_targets
from stylelab.training.data.vae_targets import VaeTargets, compute_vae_targets
from stylelab.training.objectives import vae
from stylelab.training.objectives.vae import VaeObjective, compute_local_spectra

MAX_FILE_BYTES = 10_000_000
VIEW_SIZE = 96
VIEWS = torch.randint(256, (2, 2, VIEW_SIZE, VIEW_SIZE, 3), dtype=torch.uint8, generator=torch.manual_seed(0))


@pytest.fixture
def targets(tiny_model, monkeypatch):
    teacher = tiny_model.autoencoder.vae
    for module in (distilled_vae, vae_targets):
        monkeypatch.setattr(module, "TRUNK_CHANNELS", teacher.config.block_out_channels[-1])
    monkeypatch.setattr(distilled_vae, "TRUNK_NORM_GROUPS", 1)
    with torch.no_grad():
        return VaeTargets.unflatten(compute_vae_targets(teacher, tiny_model.texture_encoder, VIEWS), VIEW_SIZE)


def test_vae_targets_are_full_vae_outputs(targets, tiny_model):
    autoencoder, float16_tolerance = tiny_model.autoencoder, {"atol": 1e-2, "rtol": 0}
    expected_latents = autoencoder.encode(from_uint8(VIEWS.flatten(0, 1)))
    torch.testing.assert_close(targets.encoded_latent.flatten(0, 1).float(), expected_latents, **float16_tolerance)
    expected_pixels = autoencoder.decode(targets.decoder_latent.float())
    torch.testing.assert_close(targets.decoded_pixels.float(), expected_pixels, **float16_tolerance)


def test_vae_targets_stylize_right_half_of_decoded_latent(targets):
    real_half, stylized_half = targets.decoder_latent.chunk(2, -1)
    left_halves, right_halves = targets.encoded_latent.chunk(2, -1)
    assert torch.equal(real_half, left_halves[:, 0])
    assert not any(torch.allclose(stylized_half, half, atol=1e-2) for half in right_halves.unbind(1))


@pytest.mark.parametrize("step", [0, vae.POINTWISE_STEP_COUNT])
def test_vae_objective_decreases_under_training(step, targets, tiny_model, monkeypatch):
    monkeypatch.setattr(vae, "LATENT_LOSS_PROBABILITY", 1)
    torch.manual_seed(0)
    network = DistilledStages((8, 8, 8), (1, 1, 1), (8, 8, 8), (1, 1, 0))
    network.encoder_front.calibrate(targets.encoder_features[:, 0])
    network.decoder_head.calibrate(targets.decoder_features)
    is_content = torch.zeros(len(VIEWS), dtype=torch.bool)
    objective = VaeObjective(network, targets, is_content, tiny_model.autoencoder.vae, tiny_model.texture_encoder)
    objective.step = step
    optimizer, losses = torch.optim.Adam(network.parameters(), 1e-2), []
    for _ in range(12):
        torch.manual_seed(0)  # the same batch, so that the losses are comparable
        loss = objective(2)
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        losses.append(loss.item())
    assert losses[-1] < 0.9 * losses[0]


def test_untrained_decoder_head_returns_preview():
    features, preview = torch.randn(2, distilled_vae.TRUNK_CHANNELS, 4, 6), torch.randn(2, 3, 16, 24)
    head = DistilledStages().decoder_head
    head.calibrate(features[:1])
    assert torch.equal(head(*distilled_vae.normalize_trunk_features(features), preview), preview)


def test_upsampling_starts_as_nearest_neighbor():
    upsampled = torch.nn.Sequential(*distilled_vae.create_upsampling(8, 4))(torch.randn(1, 8, 5, 5))
    torch.testing.assert_close(upsampled, upsampled[..., ::2, ::2].repeat_interleave(2, 2).repeat_interleave(2, 3))


def test_local_spectra_ignore_phase_but_not_amplitude():
    columns = torch.arange(32.0).expand(1, 1, 32, 32)
    stripes, shifted_stripes = (compute_local_spectra(torch.sin((columns + shift) * torch.pi / 2)) for shift in (0, 1))
    torch.testing.assert_close(stripes, shifted_stripes, atol=1e-3, rtol=0)
    assert stripes.max() > 10 * compute_local_spectra(0 * columns).max()


def test_distilled_stages_fit_size_limit_in_float16():
    with torch.device("meta"):
        assert sum(2 * tensor.numel() for tensor in DistilledStages().state_dict().values()) < MAX_FILE_BYTES
