"""DiffuseST, against a reference implementation of Algorithm 1 on unmodified diffusers modules."""

import itertools

import pytest
import torch
import torch.nn.functional as F
from conftest import CHECKPOINT, run_method
from PIL import Image, ImageOps

from stylelab import Settings
from stylelab.cli.benchmark.reference import ReferenceDiffuseST
from stylelab.models.loading.components import PipelineComponents

STEPS = 5
ATTENTION_CALLS_PER_PASS = 32  # 16 layers, each with a self-attention and a cross-attention
ABLATIONS = [
    {},
    {"alpha": 0.5, "order": "style-first"},
    {"content_elements": ("key", "value")},
    {"residual_layers": (), "guidance": 1},
    {"content_layers": (3, 9), "residual_layers": (0, 11), "prompt": "dog", "negative_prompt": "cat"},
    {"content_injection": False},
    {"style_injection": False, "text_condition": False},
    {"style_side": "encoder", "style_layers": range(6), "alpha": 0.6},
]


@torch.no_grad()
def run_reference(model, content, style, **overrides):
    """Return the reference's latent. It batches the branches, so it inverts `style` at the size of `content`."""
    settings = Settings(steps=STEPS).with_overrides(**overrides)
    components = PipelineComponents.from_directory(CHECKPOINT, torch.float32)
    reference = ReferenceDiffuseST(components.unet, components.vae, components.scheduler, STEPS)
    null_condition = model.text_condition("")
    condition = model.style_condition(style, settings.prompt) if settings.text_condition else null_condition
    conditions = torch.cat([null_condition, model.text_condition(settings.negative_prompt), condition])
    cropped_style = ImageOps.fit(style, content.size, Image.Resampling.LANCZOS)
    trajectories = [reference.invert(image, null_condition, STEPS) for image in (content, cropped_style)]
    return reference.sample(*trajectories, conditions, settings)


@pytest.mark.parametrize("overrides", ABLATIONS, ids=str)
def test_diffusest_matches_reference(tiny_model, image_pair, overrides):
    actual = run_method(tiny_model, image_pair, steps=STEPS, **overrides)
    torch.testing.assert_close(actual, run_reference(tiny_model, *image_pair, **overrides), atol=1e-3, rtol=0)


@pytest.mark.parametrize("style_elements", [["key"], ["value"], ["query"], ["query", "key", "value"]], ids=str)
def test_diffusest_matches_reference_for_style_of_other_aspect_ratio(tiny_model, image_pair, style_elements):
    images, overrides = (
        (image_pair[0].resize((96, 64)), image_pair[1]),
        {"alpha": 0.6, "style_elements": style_elements},
    )
    actual = run_method(tiny_model, images, steps=STEPS, **overrides)
    torch.testing.assert_close(actual, run_reference(tiny_model, *images, **overrides), atol=1e-3, rtol=0)
    without_injection = run_method(tiny_model, images, steps=STEPS, style_injection=False, **overrides)
    assert (actual - without_injection).abs().max() > 1e-2  # the tolerance above would detect a missing injection
    tiny_model.memory.clear()
    assert torch.equal(run_method(tiny_model, images, steps=STEPS, **overrides), actual)


@pytest.fixture(scope="module")
def small_images(image_pair):
    return [image.resize((64, 64)) for image in image_pair]


@pytest.fixture(scope="module")
def small_latent(_tiny_model, small_images):
    return run_method(_tiny_model, small_images)


def test_diffusest_output_depends_on_single_content_pixel(tiny_model, small_images):
    content, style = small_images
    edited_content = content.copy()
    edited_content.putpixel((5, 5), (1, 2, 3))
    original, edited = (run_method(tiny_model, (image, style), steps=2) for image in (content, edited_content))
    assert not torch.equal(original, edited)


@pytest.mark.parametrize("interrupted_pass", [1, 4, 12, 17])
def test_diffusest_output_is_unchanged_after_interrupt(
    tiny_model, small_images, small_latent, monkeypatch, interrupted_pass
):
    original_attention, call_numbers = F.scaled_dot_product_attention, itertools.count(1)
    interrupted_call = ATTENTION_CALLS_PER_PASS * interrupted_pass + 20  # in the decoder

    def interrupt_once(*args, **kwargs):
        if next(call_numbers) == interrupted_call:
            raise KeyboardInterrupt
        return original_attention(*args, **kwargs)

    monkeypatch.setattr(F, "scaled_dot_product_attention", interrupt_once)
    with pytest.raises(KeyboardInterrupt):
        run_method(tiny_model, small_images)
    assert torch.equal(run_method(tiny_model, small_images), small_latent)
