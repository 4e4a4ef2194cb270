"""The output quality of the shipped compact model with the real VAE, and its pre- and postprocessing."""

import numpy as np
import pytest
import torch
from conftest import compute_pixel_error
from helpers import CAT, DRAWING, NIGHT
from PIL import Image, ImageDraw, ImageFont, ImageOps

from stylelab import samples, stylize
from stylelab.analysis.scoring import Scorer
from stylelab.engine import tiles
from stylelab.engine.sites import get_attention_layers
from stylelab.engine.tensors import to_tensor
from stylelab.errors import SettingError
from stylelab.models.loading.names import VARIANTS, WEIGHTS_DIRECTORY
from stylelab.pipeline.postprocessing import match_luma_grain, suppress_flat_region_artifacts
from stylelab.pipeline.preprocessing import crop_margin, resize_style_image
from stylelab.utils import image_io

XFAIL_SMALL_EFFECT = pytest.mark.xfail(strict=True, reason="in the shipped weights, layers 9-11 dominate the output")
ABLATIONS = [
    pytest.param({"residual_layers": ()}, marks=XFAIL_SMALL_EFFECT),
    {"content_layers": ()},
    {"residual_layers": range(3, 12)},
    {"content_layers": (4, 5)},
    {"content_elements": ("key", "value")},
    pytest.param({"style_layers": (9, 10, 11)}, marks=XFAIL_SMALL_EFFECT),
]


def stylize_small(model, style=NIGHT, content=CAT, size=128, **overrides):
    return stylize(content, style, model, size=size, progress=False, **overrides).image


def to_gray_array(image, box=None):
    return np.asarray(image.convert("L").crop(box), float)


@pytest.fixture(scope="module")
def scorer():
    return Scorer("compact", resolution=128, device="cpu")


def test_shipped_weights_fit_size_budget():
    assert (WEIGHTS_DIRECTORY / "compact.safetensors").stat().st_size <= 15e6
    assert (WEIGHTS_DIRECTORY / "dual-cldm.safetensors").stat().st_size <= 5e6 * len(VARIANTS)


def test_compact_has_sd15_attention_layers_and_rejects_prompt(compact_model):
    assert get_attention_layers(compact_model.unet, "decoder") == tuple(range(3, 12))
    with pytest.raises(SettingError, match="no text encoder"):
        stylize_small(compact_model, prompt="dog")


def test_alpha_trades_content_for_style(compact_model, scorer):
    low_alpha_scores, high_alpha_scores = (
        scorer(stylize_small(compact_model, preset="paper", alpha=alpha), CAT, NIGHT) for alpha in (0, 0.8)
    )
    assert high_alpha_scores["style_loss"] < low_alpha_scores["style_loss"] < scorer(CAT, CAT, NIGHT)["style_loss"]
    assert high_alpha_scores["content_distance"] > low_alpha_scores["content_distance"]


@pytest.mark.parametrize("ablation", ABLATIONS, ids=str)
def test_paper_ablation_changes_output(compact_model, ablation):
    ablated_image = stylize_small(compact_model, preset="paper", **ablation)
    assert compute_pixel_error(ablated_image, stylize_small(compact_model, preset="paper")) >= 4


def test_high_guidance_diverges_monotonically_without_collapse(compact_model):
    baseline, *images = (stylize_small(compact_model, preset="paper", guidance=scale) for scale in (7.5, 10, 15, 30))
    errors = [compute_pixel_error(image, baseline) for image in images]
    assert errors == sorted(errors)
    assert all(np.mean(image) > np.mean(baseline) / 2 and np.std(to_gray_array(image)) > 10 for image in images)


def test_default_guided_preset_is_closer_to_style_than_paper_preset(compact_model, scorer):
    default_result = stylize(CAT, NIGHT, compact_model, size=128)
    guided_scores = scorer(default_result.image, CAT, NIGHT)
    paper_scores = scorer(stylize_small(compact_model, preset="paper"), CAT, NIGHT)
    assert default_result.preset == "guided"
    assert guided_scores["style_loss"] < paper_scores["style_loss"]
    assert guided_scores["colour_distance"] < paper_scores["colour_distance"]


def test_strength_increases_content_error_monotonically_from_zero(compact_model):
    strengths = 0, 0.02, 0.15, 0.3, 0.6
    errors = [compute_pixel_error(stylize_small(compact_model, strength=strength), CAT) for strength in strengths]
    assert errors[0] == 0
    assert errors[1] < 5
    assert errors == sorted(errors)


def test_grayscale_style_gives_grayscale_output(compact_model):
    assert np.ptp(np.asarray(stylize_small(compact_model, DRAWING.convert("L"), size=64)), axis=2).max() <= 1


def test_keep_colours_preserves_chroma_and_changes_luma(compact_model):
    output, content = (
        np.asarray(image.convert("YCbCr"), float) for image in (stylize_small(compact_model, keep_colours=True), CAT)
    )
    assert compute_pixel_error(output[..., 1:], content[..., 1:]) < 1
    assert compute_pixel_error(output[..., 0], content[..., 0]) > 5


def test_stylize_accepts_solid_color_as_style_or_content(compact_model):
    solid_image = Image.new("RGB", (64, 64), (200, 60, 40))
    assert compute_pixel_error(stylize_small(compact_model, solid_image, size=64), solid_image) < 3
    mean_color = np.mean(stylize_small(compact_model, content=solid_image, size=64), (0, 1))
    assert compute_pixel_error(mean_color, np.mean(NIGHT, (0, 1))) < 15


def test_seed_determines_output_and_preserves_global_rng_state(compact_model):
    rng_state = torch.get_rng_state()
    expected_image = stylize_small(compact_model, size=64, seed=3)
    assert stylize_small(compact_model, size=64, seed=3, cache=False) == expected_image
    assert stylize_small(compact_model, size=64, seed=4) != expected_image
    assert torch.equal(torch.get_rng_state(), rng_state)


def test_decode_preview_approximates_decode(compact_model):
    latent = compact_model.encode(CAT)
    assert (compact_model.decode_preview(latent) - compact_model.decode(latent)).abs().mean() < 0.08


def test_crop_margin_keeps_style_border_out_of_output(compact_model):
    for color, border in (("white", 20), ("#222222", (0, 24)), ("ivory", (9, 30, 14, 12))):
        bordered_style = ImageOps.expand(NIGHT, border, color)
        assert all(124 <= length <= 128 for length in crop_margin(bordered_style).size)
    assert np.mean(to_gray_array(stylize_small(compact_model, bordered_style)) > 240) < 0.01


def test_crop_margin_keeps_background_of_drawings_and_shapes():
    drawing, square = Image.new("RGB", (200, 200), "white"), ImageOps.expand(Image.new("RGB", (140, 140)), 30, "white")
    ImageDraw.Draw(drawing).ellipse((30, 30, 170, 170), outline="black", width=3)
    sample_images = [image_io.read_image(samples.get_path(name)) for name in ("harvest", "great-wave", "rocket")]
    for style in (drawing, square, *sample_images):
        assert crop_margin(style).size == style.size


def test_resize_style_image_keeps_small_style_sharp():
    def compute_sharpness(image):
        return np.abs(np.diff(to_gray_array(image))).mean()

    small_style = NIGHT.resize((64, 64))
    resized_style, upscaled_style = resize_style_image(small_style, 512, (0, 512)), small_style.resize((512, 512))
    assert (
        compute_sharpness(resized_style) > 0.9 * compute_sharpness(small_style) > 3 * compute_sharpness(upscaled_style)
    )


def test_style_region_equals_cropped_style(compact_model):
    expected_image = stylize_small(compact_model, NIGHT.crop((64, 0, 128, 96)), size=64)
    assert stylize_small(compact_model, size=64, style_region=(0.5, 0, 1, 0.75)) == expected_image


def test_keep_colours_preserves_white_region(compact_model):
    content = CAT.copy()
    content.paste("white", (0, 0, 128, 64))
    output = stylize_small(compact_model, content=content, keep_colours=True)
    assert np.mean(to_gray_array(output, (0, 0, 128, 52)) < 225) < 0.03


def test_stylize_keeps_text_legible(compact_model):
    content, font = Image.new("RGB", (192, 128), "white"), ImageFont.load_default(26)
    content.paste("#2858c8", (0, 0, 192, 40))
    ImageDraw.Draw(content).text((8, 4), "Weekly plan", "white", font)
    output = stylize_small(compact_model, content=content)
    content_text, output_text = (to_gray_array(image, (0, 0, 192, 36)) for image in (content, output))
    assert np.corrcoef(content_text.ravel(), output_text.ravel())[0, 1] > 0.6


def test_suppress_flat_region_artifacts_removes_outliers_and_keeps_texture():
    content = to_tensor(CAT.resize((256, 256)))
    content[..., :128, :] = 0.5
    textured = content + 0.06 * torch.randn(content.shape, generator=torch.Generator().manual_seed(0))
    with_artifact = textured.clone()
    with_artifact[..., 40:44, 30:90] = -1
    output = suppress_flat_region_artifacts(with_artifact, content)
    assert output[..., 40:44, 30:90].mean() > 0.1
    torch.testing.assert_close(output[..., 70:, 140:], textured[..., 70:, 140:], atol=0.03, rtol=0)


def test_match_luma_grain_adds_detail_and_preserves_chroma():
    upscaled, style = to_tensor(CAT.resize((512, 512), Image.Resampling.BICUBIC)), to_tensor(NIGHT)
    output = match_luma_grain(upscaled, style)
    input_grain, output_grain, style_grain = (pixels.diff().std() for pixels in (upscaled, output, style))
    assert 2 * input_grain < output_grain < style_grain
    torch.testing.assert_close(output.diff(dim=1), upscaled.diff(dim=1))


def test_tiling_adds_no_artifacts_to_flat_region(compact_model, monkeypatch):
    content = CAT.resize((256, 256))
    content.paste("#78a0dc", (0, 0, 256, 128))

    def compute_flat_region_std():
        output = stylize(content, DRAWING, compact_model, size="original", progress=False).image
        return to_gray_array(output, (0, 0, 256, 96)).std()

    untiled_std = compute_flat_region_std()
    for name, value in {"MAX_UNTILED_AREA": 20 * 20, "MAX_TILE_SIZE": 20, "TILE_OVERLAP": 4}.items():
        monkeypatch.setattr(tiles, name, value)
    assert compute_flat_region_std() < 1.25 * untiled_std
