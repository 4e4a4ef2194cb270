"""Dual-cLDM: its AdaIN and MixStyle layers, its networks and the shipped variants."""

from dataclasses import asdict

import pytest
import torch
from conftest import compute_pixel_error, run_method
from helpers import CAT, DRAWING, NIGHT

import stylelab
from stylelab.engine.adain import AdaIN
from stylelab.engine.mixstyle import RegionMixStyle
from stylelab.engine.samplers import sample_latent
from stylelab.engine.statistics import compute_std_mean, compute_weighted_mean
from stylelab.engine.tensors import create_generator
from stylelab.models.loading import names
from stylelab.models.loading.loader import create_model, read_network
from stylelab.models.networks.backbones import FeatureStatistics
from stylelab.models.networks.dual_config import VARIANTS, DualConfig
from stylelab.models.networks.dual_network import DualNetwork, StyleMLP

SMALL_CAT = CAT.reduce(2)


def compute_mean_color_error(first, second):
    return compute_pixel_error(first.resize((1, 1)), second.resize((1, 1)))


@pytest.mark.parametrize("seed", range(10))
def test_adain_output_has_style_moments(seed):
    torch.manual_seed(seed)
    content, style = (
        torch.randn(2, 5, height, 9) * (torch.rand(2, 5, 1, 1) + 0.1) + torch.randn(2, 5, 1, 1) for height in (6, 11)
    )
    torch.testing.assert_close(compute_std_mean(AdaIN()(content, style)), compute_std_mean(style), atol=1e-3, rtol=0)


@pytest.mark.parametrize("dtype", [torch.float16, torch.float32])
def test_adain_is_finite_for_constant_input(dtype):
    constant = torch.full((1, 3, 4, 4), 7, dtype=dtype, requires_grad=True)
    result = AdaIN()(constant, constant)
    result.sum().backward()
    assert result.eq(7).all()
    assert constant.grad.isfinite().all()


@pytest.mark.parametrize("seed", range(5))
def test_mixstyle_returns_each_style_at_extreme_weights(seed):
    torch.manual_seed(seed)
    maps, vectors = torch.randn(2, 3, 4, 8, 8), torch.randn(2, 3, 10)
    for first, second in (maps, vectors):
        assert torch.equal(compute_weighted_mean([first, second], [1, 0]), first)
        assert torch.equal(RegionMixStyle()(first, second, RegionMixStyle(probability=1).sample_mask(maps[0])), first)
        assert torch.equal(RegionMixStyle()(first, second, RegionMixStyle(probability=0).sample_mask(maps[0])), second)
    mask = RegionMixStyle(regions=4).sample_mask(maps[0])
    torch.testing.assert_close(RegionMixStyle()(torch.ones(3, 1), torch.zeros(3, 1), mask), mask.mean((2, 3)))


@pytest.mark.parametrize(("backbone", "expected_size"), [("vgg", 2944), ("resnet", 7808)])
def test_feature_statistics_has_expected_size(backbone, expected_size):
    vector = FeatureStatistics(backbone)(torch.zeros(2, 3, 32, 32))
    assert vector.shape == (2, expected_size)
    assert vector.isfinite().all()


@pytest.mark.parametrize("variant", VARIANTS)
@pytest.mark.parametrize(("size", "min_parameters", "max_parameters"), [("compact", 7e6, 8e6), ("paper", 170e6, 215e6)])
def test_dual_network_has_expected_parameter_count_and_output_shape(variant, size, min_parameters, max_parameters):
    with torch.device("meta"):
        network = DualNetwork(**asdict(DualConfig.from_variant(variant, size)))
        z, style = torch.empty(2, 4, 33, 21), torch.empty(2, len(network.style_mlp.gain))
    assert min_parameters < sum(parameter.numel() for parameter in network.parameters()) < max_parameters
    assert network.denoise(z, torch.zeros(2, device="meta"), z, network.style_mlp(style)).shape == z.shape


def test_style_mlp_calibration_finds_principal_component():
    torch.manual_seed(0)
    mlp, latent_factor = StyleMLP(DualConfig.from_variant("vgg")), torch.rand(200, 1)
    styles = (1 + latent_factor * torch.rand(2944) + 0.01 * torch.rand(200, 2944)) ** 2
    mlp.calibrate(styles)
    codes = []
    with mlp.layers.register_forward_pre_hook(lambda _, inputs: codes.append(inputs[0])):
        mlp.eval()(styles)
    assert torch.corrcoef(torch.stack([codes[0][:, 0], latent_factor[:, 0]]))[0, 1].abs() > 0.99


def test_shipped_variants_share_trunk():
    assert tuple(VARIANTS) == names.VARIANTS
    vgg, resnet = (read_network(f"dual-cldm-{variant}") for variant in ("vgg", "resnet-adain"))
    assert (vgg.dual_config.backbone, vgg.dual_config.adain) == ("vgg", False)
    assert (resnet.dual_config.backbone, resnet.dual_config.adain) == ("resnet", True)
    torch.testing.assert_close(vgg.unet.state_dict(), resnet.unet.state_dict())


@pytest.mark.parametrize("name", ["dual-cldm", "dual-cldm-vgg"])
def test_loading_preserves_global_rng_state(dual_model, name):
    rng_state = torch.get_rng_state()
    create_model(name, read_network(name), dual_model.full_autoencoder, torch.float32)
    assert torch.equal(torch.get_rng_state(), rng_state)


def test_shipped_model_is_cacheable(dual_model):
    assert dual_model.is_cacheable()


def test_dual_cldm_responds_to_scales_and_seed(dual_model):
    def stylize_cat(**overrides):
        return stylelab.stylize(CAT, NIGHT, dual_model, size=128, progress=False, **overrides).image

    default_image = stylize_cat()
    default_error = compute_pixel_error(default_image, CAT)
    assert compute_pixel_error(stylize_cat(style_scale=0.15), CAT) < default_error
    assert compute_pixel_error(stylize_cat(content_scale=0.25), CAT) > default_error
    assert compute_pixel_error(stylize_cat(seed=1), default_image) > 4


@pytest.mark.parametrize("variant", VARIANTS)
def test_shipped_variant_transfers_style_color(dual_model, variant):
    model = stylelab.load_model(f"dual-cldm-{variant}", "cpu")
    model.memory = dual_model.memory  # the variants have the same VAE, so each image is encoded once
    night_result, drawing_result, mixed_result = (
        stylelab.stylize(SMALL_CAT, style, model, size=64).image for style in (NIGHT, DRAWING, [NIGHT, DRAWING])
    )
    assert compute_mean_color_error(night_result, NIGHT) < compute_mean_color_error(night_result, DRAWING)
    assert compute_mean_color_error(drawing_result, DRAWING) < compute_mean_color_error(drawing_result, NIGHT)
    assert max(
        compute_pixel_error(mixed_result, night_result), compute_pixel_error(mixed_result, drawing_result)
    ) < compute_pixel_error(night_result, drawing_result)


def test_guidance_cap_defaults_to_compact_size_only(dual_model, monkeypatch):
    content, style = CAT.reduce(4), NIGHT.reduce(4)
    latent, s = dual_model.encode(content), dual_model.embed_style(style)
    c, c_without_style = (dual_model.create_content_condition(latent, image) for image in (style, None))

    def predict_with_report_formula(z, timestep):
        joint = dual_model.predict_noise(z, timestep, c, s)
        return joint + 2 * (joint - dual_model.predict_noise(z, timestep, c_without_style, None))

    def sample(**overrides):
        return run_method(dual_model, (content, style), method="dual-cldm", steps=4, style_scale=3, **overrides)

    noise = torch.randn(latent.shape, generator=create_generator(0))
    with dual_model.memory.frozen():
        expected_uncapped = sample_latent(predict_with_report_formula, noise, dual_model.schedule, 4)
    assert torch.equal(sample(), sample(max_guided_sigma=0.6))
    assert not torch.allclose(sample(), expected_uncapped, atol=0.01)
    torch.testing.assert_close(sample(max_guided_sigma=1), expected_uncapped)

    assert [DualConfig.from_variant("vgg", size).is_paper_size for size in ("compact", "paper")] == [False, True]
    monkeypatch.setattr(DualConfig, "is_paper_size", True)
    torch.testing.assert_close(sample(), expected_uncapped)


def test_dual_cldm_accepts_max_seed(dual_model):
    first, second = (
        stylelab.stylize(SMALL_CAT, NIGHT, dual_model, size=64, steps=2, seed=seed).image
        for seed in (2**63 - 1, 2**63 - 2)
    )
    assert first != second
