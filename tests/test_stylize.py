"""`stylize`: its inputs, settings, style mixing, masks, saved files and errors."""

import numpy as np
import pytest
import torch
from conftest import CHECKPOINT, compute_pixel_error
from PIL import Image

import stylelab
from stylelab import Settings, read_record, samples, stylize
from stylelab.engine import color_transfer, tiles
from stylelab.errors import ImageError, ModelError, NotFiniteError, SettingError
from stylelab.utils import image_io

SMALL_RUN = {"steps": 3, "size": 64, "progress": False}

pytestmark = pytest.mark.usefixtures("short_refinement")


def to_array(result):
    """Return the pixel values of a Result or a PIL image as floats."""
    return np.asarray(getattr(result, "image", result), float)


def test_paper_preset_uses_published_settings(tiny_model, image_pair, monkeypatch):
    monkeypatch.setattr("stylelab.pipeline.stylizer.Stylizer.stylize", lambda _, content: content)  # skips 50 steps
    settings = stylize(*image_pair, tiny_model, size=64).settings
    assert (settings.steps, settings.guidance, settings.alpha) == (50, 7.5, 0.2)
    assert (settings.prompt, settings.negative_prompt) == ("", "")
    assert settings == Settings(size=64)


def test_stylize_gives_equal_pixels_for_paths_images_and_arrays(tiny_model, image_pair, tmp_path):
    image_pair[0].save(tmp_path / "content.png")
    expected_image = stylize(*image_pair, tiny_model, **SMALL_RUN).image
    for content in (tmp_path / "content.png", np.asarray(image_pair[0]), np.asarray(image_pair[0]) / 255):
        tiny_model.memory.clear()
        assert stylize(content, image_pair[1], tiny_model, **SMALL_RUN).image == expected_image


@pytest.mark.parametrize("preset", ["paper", "guided"])
@pytest.mark.parametrize(
    ("shape", "size", "expected_size"),
    [((131, 77), 70, (119, 70)), ((900, 60), 64, (960, 64)), ((16, 16), "original", (16, 16)), ((1, 1), 64, (64, 64))],
)
def test_stylize_preserves_aspect_ratio(tiny_model, image_pair, shape, size, expected_size, preset):
    content, style = image_pair[0].resize(shape), image_pair[1].resize(shape[::-1])
    assert stylize(content, style, tiny_model, preset, steps=3, size=size).image.size == expected_size


@pytest.mark.parametrize("preset", ["paper", "guided"])
def test_stylize_processes_large_image_in_tiles(tiny_model, image_pair, monkeypatch, request, preset):
    for name, value in {"MAX_UNTILED_AREA": 24 * 24, "MAX_TILE_SIZE": 24, "TILE_OVERLAP": 4}.items():
        monkeypatch.setattr(tiles, name, value)
    latent_areas = []
    for network in (tiny_model.unet, tiny_model.autoencoder.vae.decoder):
        hook = network.register_forward_pre_hook(lambda _, inputs: latent_areas.append(inputs[0][0, 0].numel()))
        request.addfinalizer(hook.remove)
    result = stylize(
        image_pair[0].resize((333, 150)), image_pair[1].resize((64, 64)), tiny_model, preset, steps=3, size="original"
    )
    assert result.image.size == (333, 150)
    assert 0 < max(latent_areas) <= 24 * 24


@pytest.mark.parametrize("suffix", [".png", ".JPG", ".webp", ".tif"])
def test_record_reproduces_result_in_every_format(tiny_model, image_pair, tmp_path, suffix):
    result = stylize(*image_pair, tiny_model, prompt='a "dög" <b>', alpha=np.float32(0.5), **SMALL_RUN)
    record = read_record(result.save(tmp_path / "new" / f"out{suffix}"))
    assert record["model"] == "checkpoint"
    assert stylize(*image_pair, tiny_model, record["preset"], **record["settings"]).image == result.image
    assert result._repr_png_().startswith(b"\x89PNG")


def test_save_rejects_read_only_file(tiny_model, image_pair, tmp_path):
    (tmp_path / "existing.png").touch(0o444)
    with pytest.raises(stylelab.StylelabError, match="is read-only"):
        stylize(*image_pair, tiny_model, **SMALL_RUN).save(tmp_path / "existing.png")


def test_save_rejects_input_file(tiny_model, image_pair, tmp_path, request):
    image_pair[0].save(tmp_path / "content.png")
    (tmp_path / "link.png").symlink_to(tmp_path / "content.png")
    files = [(tmp_path / "content.png").open("rb") for _ in range(2)]
    for file in files:
        request.addfinalizer(file.close)
    for content in (tmp_path / "content.png", Image.open(tmp_path / "content.png"), files[0], Image.open(files[1])):
        result = stylize(content, image_pair[1], tiny_model, **SMALL_RUN)
        for name in ("content.png", "link.png"):
            with pytest.raises(ImageError, match="one of the inputs"):
                result.save(tmp_path / name)


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ({"alpha": 1.2}, "alpha must be"),
        ({"alpha": float("nan")}, "alpha must be"),
        ({"steps": 2.5}, "steps must be an integer"),
        ({"size": "big"}, "size must be"),
        ({"size": 8000}, "50 megapixels"),
        ({"style_side": "encoder", "style_layers": [6]}, "layer 6 has no attention"),
        ({"style_layers": 4}, "must be a list"),
        ({"alhpa": 0.1}, "did you mean alpha"),
        ({"method": "adain", "steps": 7}, "steps does not apply"),
        ({"method": "adain", "seed": 7}, "seed does not apply"),
        ({"method": "styleid", "guidance": 2}, "guidance does not apply"),
        ({"method": "stylid"}, "method must be one of"),
        ({"preset": "best"}, "preset must be"),
        ({"weights": [1, 2]}, "weights must be 1"),
        ({"weights": 0.5}, "weights must be a list"),
        ({"weights": [0]}, "weights must be"),
        ({"mask": Image.new("L", (10, 30), 255)}, "not the aspect ratio"),
    ],
)
def test_stylize_rejects_invalid_settings_before_loading_model(image_pair, overrides, message):
    with pytest.raises(SettingError, match=message):
        stylize(*image_pair, model="no such model", **overrides)


@pytest.mark.parametrize(
    "overrides",
    [
        {"style_scale": 2},
        {"method": "dual-cldm"},
        {"method": "adain", "steps": 7},
        {"method": "adain", "preset": "fast"},
        {"method": "adain", "seed": 1},
        {"seed": 1},
    ],
)
def test_stylize_rejects_inapplicable_setting(tiny_model, image_pair, overrides):
    with pytest.raises(SettingError, match="does not"):
        stylize(*image_pair, tiny_model, **overrides)


def test_adain_at_alpha_zero_equals_vae_reconstruction(tiny_model, image_pair):
    reconstruction = tiny_model.decode(tiny_model.encode(image_pair[0]))[0].permute(1, 2, 0).clamp(-1, 1)
    actual = to_array(stylize(*image_pair, tiny_model, method="adain", alpha=0, size=128))
    assert np.abs(actual - (reconstruction.numpy() + 1) * 127.5).max() <= 0.51


def test_stylize_interpolates_between_styles_by_weight(tiny_model, image_pair):
    styles = [image_pair[1], samples.get_path("harvest")]

    def mix_styles(weights):
        return to_array(stylize(image_pair[0], styles, tiny_model, weights=weights, **SMALL_RUN))

    first, second = (to_array(stylize(image_pair[0], style, tiny_model, **SMALL_RUN)) for style in styles)
    assert np.array_equal(mix_styles([1, 0]), first)
    assert np.array_equal(mix_styles([0, 3]), second)
    # No weight is zero, so that every run mixes both styles.
    sweep = [mix_styles([1 - weight, weight]) for weight in (1e-4, 0.3, 0.7, 1 - 1e-4)]
    errors_to_first = [compute_pixel_error(image, first) for image in sweep]
    errors_to_second = [compute_pixel_error(image, second) for image in sweep]
    assert errors_to_first == sorted(set(errors_to_first))
    assert errors_to_second == sorted(set(errors_to_second), reverse=True)
    assert max(errors_to_first[0], errors_to_second[-1]) < 0.05
    equal_mix = mix_styles(None)
    for image in (first, second):
        assert 0 < compute_pixel_error(equal_mix, image) < compute_pixel_error(first, second)


def test_stylize_applies_each_style_only_inside_its_mask(tiny_model, image_pair):
    styles, bands = [image_pair[1], samples.get_path("harvest")], np.repeat(np.arange(4), 16)[None].repeat(64, 0)
    options = {"mask": [bands == 0, (bands == 1) | (bands == 2)], "protect": bands == 2}
    actual = to_array(stylize(image_pair[0], styles, tiny_model, **options, **SMALL_RUN))
    content = image_io.resize_image(image_pair[0], (64, 64))
    single_style_results = [stylize(image_pair[0], style, tiny_model, **SMALL_RUN) for style in styles]
    for band, expected_image in enumerate([*single_style_results, content, content]):
        assert np.array_equal(actual[bands == band], to_array(expected_image)[bands == band])


def create_translucent_content(hidden_color=(0, 0, 0), alpha=128):
    content = Image.new("RGBA", (64, 64), (*hidden_color, 0))
    content.paste((200, 0, 0, alpha), (8, 8, 56, 56))
    return content


TOP_HALF = np.indices((64, 64))[0] < 32


@pytest.mark.parametrize("options", [{"strength": 0}, {"protect": TOP_HALF}, {"mask": ~TOP_HALF}])
def test_stylize_keeps_translucent_pixels_outside_stylized_region(tiny_model, image_pair, options):
    content = create_translucent_content()
    result = stylize(content, image_pair[1], tiny_model, method="adain", size=64, **options).image
    assert result.getchannel("A") == content.getchannel("A")
    assert result.crop((8, 8, 56, 32)).getcolors() == [(48 * 24, (200, 0, 0, 128))]


def test_stylize_ignores_colors_of_transparent_pixels(tiny_model, image_pair):
    first, second = (
        stylize(
            create_translucent_content(hidden_color),
            image_pair[1],
            tiny_model,
            method="adain",
            size=64,
            protect=TOP_HALF,
        )
        for hidden_color in ((0, 0, 0), (0, 255, 0))
    )
    assert (first.image, first.inputs) == (second.image, second.inputs)
    assert first.image.getpixel((0, 0)) == (255, 255, 255, 0)


@pytest.mark.parametrize("size", [40, 100])
@pytest.mark.parametrize("alpha", [10, 128, 255])
def test_stylize_resizes_translucent_content_without_fringe(tiny_model, image_pair, size, alpha):
    result = np.asarray(
        stylize(create_translucent_content(alpha=alpha), image_pair[1], tiny_model, strength=0, size=size).image
    )
    is_visible = result[..., 3] > alpha / 10
    assert (result[is_visible, :3] == (200, 0, 0)).all()
    assert result[0, 0].tolist() == [255, 255, 255, 0]


@pytest.mark.parametrize("seed", range(10))
def test_match_color_statistics_matches_mean_and_covariance(seed):
    torch.manual_seed(seed)
    x, style = (
        torch.conv2d(torch.randn(1, 3, 20, 30), (torch.eye(3) + torch.rand(3, 3) / 3)[..., None, None], torch.randn(3))
        for _ in range(2)
    )
    actual, reference = color_transfer.match_color_statistics(x, style)[0].flatten(1), style[0].flatten(1)
    torch.testing.assert_close((actual.mean(1), actual.cov()), (reference.mean(1), reference.cov()), atol=2e-3, rtol=0)


def test_stylize_retries_in_float32_after_overflow(image_pair, caplog):
    model = stylelab.load_model(CHECKPOINT, "cpu", torch.float16)
    model.autoencoder.vae.decoder.conv_in.weight *= 1e5
    result = stylize(*image_pair, model, **SMALL_RUN)
    assert result.precision == "float32"
    assert "overflowed" in caplog.text
    assert to_array(result).std() > 5
    model.unet.conv_in.bias[0] = torch.nan
    with pytest.raises(NotFiniteError):
        stylize(*image_pair, model, alpha=0.9, guidance=2, **SMALL_RUN)


@pytest.mark.parametrize("allocate_too_much", [lambda: torch.empty(2**60, dtype=torch.uint8), lambda: bytearray(2**60)])
def test_out_of_memory_error_suggests_smaller_size(tiny_model, image_pair, allocate_too_much):
    with pytest.raises(ModelError, match="smaller size"):
        stylize(*image_pair, tiny_model, callback=lambda _: allocate_too_much(), **SMALL_RUN)
