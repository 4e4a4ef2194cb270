"""Cached results equal uncached ones, however the model is edited."""

import copy
import random
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager, nullcontext

import pytest
import torch
from conftest import CHECKPOINT
from diffusers.models.attention_processor import AttnProcessor2_0, IPAdapterAttnProcessor2_0, SlicedAttnProcessor
from helpers import use_freeu
from peft import LoraConfig

from stylelab import Site, hooks, load_model, sites, stylize
from stylelab.engine import tensor_store
from stylelab.engine.hooks import has_hooks
from stylelab.engine.sites import get_site_module
from stylelab.methods import branch
from stylelab.pipeline.api import run_request
from stylelab.pipeline.request import Request

SMALL_RUN = {"steps": 3, "size": 64, "progress": False}
IMAGE_TOKEN_COUNT = 4


class ScalingProcessor(AttnProcessor2_0):
    """Acts only on 8 x 8 latents, so that no probe can observe `scale`."""

    def __init__(self, scale):
        super().__init__()
        self.scale = scale

    def __call__(self, attention, hidden_states, **options):
        scale = self.scale if hidden_states.shape[1] == 64 else 1
        return scale * super().__call__(attention, hidden_states)


def get_adapter_attention(model):
    return get_site_module(model.unet, Site("cross_output", 10))


@contextmanager
def use_processor(model, processor):
    attention = get_site_module(model.unet, Site("output", 9))
    previous_processor = attention.processor
    attention.set_processor(processor)
    yield
    attention.set_processor(previous_processor)


@contextmanager
def use_lora_scale(model):
    model.unet.set_adapters("default", 3.0)
    yield
    model.unet.set_adapters("default", 1.0)


@contextmanager
def disable_lora(model):
    model.unet.disable_lora()
    yield
    model.unet.enable_lora()


@contextmanager
def use_adapter_scale(model):
    get_adapter_attention(model).processor.scale = [20.0]
    yield
    get_adapter_attention(model).processor.scale = [1.0]


@contextmanager
def flip_weight(weight):
    """Keeps the tensor's version counter and each row's sum."""
    weight.data.copy_(weight.flip(-1))
    yield
    weight.data.copy_(weight.flip(-1))


def zero_attention_output(model):
    return hooks(model.unet, replace={Site("output", 9): torch.zeros_like})


def get_token_embedding(model, word):
    return model.text_encoder.get_input_embeddings().weight[model.tokenize(word)[0, 1]]


EDITS = {
    "custom processor": lambda model: use_processor(model, ScalingProcessor(-3)),
    "custom processor attribute": lambda model: use_processor(model, ScalingProcessor(4)),
    "FreeU": use_freeu,
    "LoRA scale": use_lora_scale,
    "LoRA disabled": disable_lora,
    "adapter scale": use_adapter_scale,
    "U-Net weight": lambda model: flip_weight(model.unet.conv_in.weight),
    "deepest weight": lambda model: flip_weight(model.unet.mid_block.resnets[0].conv2.bias),
    "upsampler weight": lambda model: flip_weight(model.unet.up_blocks[2].upsamplers[0].conv.weight),
    "VAE weight": lambda model: flip_weight(model.autoencoder.vae.decoder.conv_out.weight),
    "token embedding": lambda model: flip_weight(get_token_embedding(model, "dog")),
    "subject encoder weight": lambda model: flip_weight(model.subject_encoder.query_tokens),
    "hook": zero_attention_output,
    "torch hook": lambda model: model.autoencoder.vae.quant_conv.register_forward_hook(lambda *call: -call[2]),
}


@pytest.fixture(scope="module")
def adapted_model():
    """The tiny model with a LoRA, and with an IP-Adapter that reads the condition's last tokens."""
    model = load_model(CHECKPOINT, "cpu")
    torch.manual_seed(0)
    model.unet.add_adapter(LoraConfig(r=2, target_modules=["to_k", "to_v"], init_lora_weights=False))
    attention = get_adapter_attention(model)
    attention.set_processor(
        IPAdapterAttnProcessor2_0(attention.query_dim, attention.cross_attention_dim, IMAGE_TOKEN_COUNT)
    )
    return model.eval().requires_grad_(False)


def create_editing_method(edit, edited_stages):
    """Return a method that holds `edit` open during the named stages."""

    def inject_style(job):
        def apply_edit(stage):
            return edit(job.model) if stage in edited_stages else nullcontext()

        with apply_edit("style inversion"):
            style = job.invert(job.style, sites(["key", "value"], [9, 10]))
        with apply_edit("content inversion"):
            content = job.invert(job.content)

        def predict(z, timestep):
            with apply_edit(timestep.index):
                return job.noise(z, timestep, style.features(timestep))

        return job.sample(predict, content.noise)

    return inject_style


def overwrite_inputs(job):
    """Edit in place everything that the job returns."""
    style = job.invert(job.style, [Site("residual", 4), Site("key", 9)])
    for timestep in job.levels:
        for feature in style.features(timestep).values():
            feature.zero_()
    job.model.text_condition("").zero_()
    job.noise(style.noise, job.levels[-1]).zero_()
    latent = job.model.encode(job.content).mul_(2)
    job.content.paste(0, (0, 0, 9, 9))
    return latent


def draw_call(rng, image_pair):
    """Return the arguments of `run_call`."""
    edit_name = rng.choice(list(EDITS))
    stages = rng.sample(["style inversion", "content inversion", 0, 1, 2], 2)
    editing_method = {"method": create_editing_method(EDITS[edit_name], stages)}
    settings = rng.choice(
        [
            {"alpha": rng.choice([0.4, 1]), "guidance": rng.choice([1, 7.5]), "prompt": rng.choice(["", "dog"])},
            {"residual_layers": rng.choice([(), (4,)]), "order": rng.choice(["content-first", "style-first"])},
            {"method": rng.choice(["styleid", "style-aligned", overwrite_inputs])},
            {"solver": "angular", "palette": True},
            editing_method,
            editing_method,
            {},
        ]
    )
    events = [None, "edit before", "edit before", "edit in callback", "scale latent", "interrupt"]
    event = None if settings is editing_method else rng.choice(events)
    return (
        rng.choice([image_pair, image_pair, (image_pair[0], list(image_pair))]),
        settings,
        edit_name,
        event,
        rng.randint(1, 5),
    )


def run_call(model, cache, images, settings, edit_name, event, event_step):
    with ExitStack() as edits:
        steps = []

        def callback(step):
            steps.append(step)
            if len(steps) != event_step:
                return
            if event == "interrupt":
                raise KeyboardInterrupt
            if event == "scale latent":
                step.latent.mul_(0.5)
            else:
                edits.enter_context(EDITS[edit_name](model))

        if event == "edit before":
            edits.enter_context(EDITS[edit_name](model))
        options = {} if event in (None, "edit before") else {"callback": callback}
        try:
            return stylize(*images, model, cache=cache, **options, **SMALL_RUN, **settings).image
        except KeyboardInterrupt:
            return None


@pytest.mark.parametrize("seed", range(4))
def test_cache_equals_uncached_for_random_edit_sequences(adapted_model, image_pair, seed):
    rng = random.Random(seed)
    for _ in range(10):
        call = draw_call(rng, image_pair)
        assert run_call(adapted_model, True, *call) == run_call(adapted_model, False, *call), call[1:]


@pytest.mark.parametrize("edit_name", EDITS)
def test_cache_follows_edit_and_its_reversal(adapted_model, image_pair, edit_name):
    def run(cache=True):
        return stylize(*image_pair, adapted_model, prompt="dog", cache=cache, **SMALL_RUN)

    before = run()
    with EDITS[edit_name](adapted_model):
        edited = run()
        assert before.image != edited.image == run(cache=False).image
    assert edited.origin != before.origin
    assert run().image == before.image


@pytest.mark.parametrize(
    ("probe_name", "convolution_name"),
    [
        ("unet", "down_blocks.2.downsamplers.0.conv"),
        ("unet", "mid_block.resnets.1.conv2"),
        ("autoencoder", "vae.encoder.conv_out"),
        ("autoencoder", "vae.decoder.up_blocks.1.resnets.1.conv2"),
        ("autoencoder", "vae.decoder.up_blocks.2.upsamplers.0.conv"),
        ("autoencoder", "vae.decoder.conv_out"),
    ],
)
def test_fingerprint_depends_on_every_kernel_tap(tiny_model, probe_name, convolution_name):
    """These layers receive the probes' smallest or cropped feature maps."""
    probe = next(probe for probe in tiny_model.probes if probe.name == probe_name)
    kernel = probe.network.get_submodule(convolution_name).weight[0, 0]
    original_kernel, fingerprints = kernel.clone(), {tiny_model.memory.get_fingerprint(probe)}
    for offset in torch.eye(kernel.numel()) / 100:
        kernel.add_(offset.view(kernel.shape))
        fingerprints.add(tiny_model.memory.get_fingerprint(probe))
        kernel.copy_(original_kernel)
    assert len(fingerprints) == 1 + kernel.numel()


def test_cache_is_not_poisoned_by_edit_inside_custom_method(tiny_model, image_pair):
    def sample_with_freeu(job):
        with use_freeu(job.model):
            return job.sample(job.noise, job.invert(job.content).noise)

    expected_image = stylize(*image_pair, tiny_model, cache=False, **SMALL_RUN).image
    stylize(*image_pair, tiny_model, method=sample_with_freeu, **SMALL_RUN)
    assert stylize(*image_pair, tiny_model, **SMALL_RUN).image == expected_image


def test_cache_is_cleared_after_concurrent_edit(tiny_model, image_pair):
    expected_image = stylize(*image_pair, tiny_model, cache=False, **SMALL_RUN).image
    with ExitStack() as edits:

        def edit_during_run(step):
            if step.subject == "the content" and step.done == 1:
                edits.enter_context(use_freeu(tiny_model))

        request = Request.read(*image_pair, tiny_model, steps=3, size=64)
        with ThreadPoolExecutor(1) as pool:
            edited_image = pool.submit(run_request, request, tiny_model, edit_during_run).result().image
    assert edited_image != expected_image == stylize(*image_pair, tiny_model, **SMALL_RUN).image


def test_cache_follows_upsampler_weights_edited_before_first_call(image_pair):
    model = load_model(CHECKPOINT, "cpu")
    upsampler = model.unet.up_blocks[2].upsamplers[0]
    features = torch.randn(1, upsampler.conv.in_channels, 4, 4)
    upsampler.conv.weight.data.mul_(3)
    expected = upsampler.conv(torch.nn.functional.interpolate(features, scale_factor=2))
    torch.testing.assert_close(upsampler(features), expected, atol=1e-5, rtol=0)


def test_cache_stays_active_with_diffusers_processor(tiny_model, image_pair, unet_batch_sizes):
    with use_processor(tiny_model, SlicedAttnProcessor(1)):
        stylize(*image_pair, tiny_model, **SMALL_RUN)
        unet_batch_sizes.clear()
        assert stylize(*image_pair, tiny_model, **SMALL_RUN).origin.is_known
    assert unet_batch_sizes == []


def test_cache_reuses_inversions_and_early_steps(tiny_model, image_pair, unet_batch_sizes):
    def count_passes(**settings):
        """Return the number of inversion passes and of guided sampling passes."""
        unet_batch_sizes.clear()
        stylize(*[image.copy() for image in image_pair], tiny_model, **SMALL_RUN | {"steps": 10} | settings)
        return unet_batch_sizes.count(1), unet_batch_sizes.count(2)

    assert count_passes() == (10 + 2, 10)  # the style is inverted only as far as it is injected
    assert count_passes(guidance=5) == (0, 9)  # the first step starts from the same latent
    assert count_passes(alpha=0.1) == (0, 2)
    assert count_passes() == (0, 0)
    assert count_passes(cache=False) == (10 + 2, 10)


def test_custom_method_reuses_inversions_only(tiny_model, image_pair, unet_batch_sizes):
    method = create_editing_method(None, edited_stages=[])
    stylize(*image_pair, tiny_model, method=method, **SMALL_RUN)
    unet_batch_sizes.clear()
    stylize(*image_pair, tiny_model, method=method, **SMALL_RUN)
    assert len(unet_batch_sizes) == SMALL_RUN["steps"]


def test_cache_disabled_stores_nothing(tiny_model, image_pair):
    stylize(*image_pair, tiny_model, cache=False, **SMALL_RUN)
    assert tiny_model.memory.tensors.used_bytes == 0


def test_branch_features_ignore_later_edit(tiny_model, image_pair):
    recorded = []

    def read_features(job):
        style = job.invert(job.style, sites(["key"], [9]))
        recorded.append([dict(style.features(timestep)) for timestep in job.levels])
        with use_freeu(job.model):
            recorded.append([dict(style.features(timestep)) for timestep in job.levels])
        return job.content

    stylize(*image_pair, tiny_model, method=read_features, **SMALL_RUN)
    torch.testing.assert_close(*recorded, atol=0, rtol=0)


def test_cache_eviction_preserves_output(tiny_model, image_pair, monkeypatch):
    expected_image = stylize(*image_pair, tiny_model, **SMALL_RUN).image
    monkeypatch.setattr(tensor_store, "HOST_BYTES", 20_000)
    monkeypatch.setattr(tensor_store, "LATENT_BYTES", 5_000)
    monkeypatch.setattr(branch, "MAX_RECORDED_BYTES", 1)
    tiny_model.memory.clear()
    assert stylize(*image_pair, tiny_model, **SMALL_RUN).image == expected_image
    assert 0 < tiny_model.memory.tensors.used_bytes <= 25_000
    assert stylize(*image_pair, tiny_model, cache=False, **SMALL_RUN).image == expected_image


@pytest.mark.parametrize(("free_bytes", "expected_bytes"), [(8_000, 4_000), (100_000, 6_000), (1_000, 0)])
def test_tensor_store_sizes_gpu_budget_from_free_memory(monkeypatch, free_bytes, expected_bytes):
    store = tensor_store.TensorStore(torch.device("cuda"))  # created before the weights reduce the free memory
    monkeypatch.setattr(tensor_store, "GPU_BYTES", 6_000)
    monkeypatch.setattr(torch.cuda, "mem_get_info", lambda _: (free_bytes - 500, 10**9))
    monkeypatch.setattr(torch.cuda, "memory_reserved", lambda _: 2_500)
    monkeypatch.setattr(torch.cuda, "memory_allocated", lambda _: 2_000)
    for index in range(10):
        store.put(index, torch.zeros(1_000, dtype=torch.uint8), is_large=True)
    assert store.used_bytes == expected_bytes
    assert store.used_bytes + store._large_pool.overflow.currsize == 10_000


def test_cache_separates_threads(tiny_model, image_pair):
    def run(index):
        with zero_attention_output(tiny_model) if index % 3 == 0 else nullcontext():
            return stylize(*image_pair, tiny_model, alpha=index / 6, guidance=1 + index, **SMALL_RUN).image

    expected_images = [run(index) for index in range(6)]
    tiny_model.memory.clear()
    with ThreadPoolExecutor(4) as pool:
        assert list(pool.map(run, range(6))) == expected_images
    assert not has_hooks(tiny_model)


@pytest.mark.usefixtures("short_refinement")
def test_cache_follows_texture_encoder_edit(tiny_model, image_pair):
    model = copy.deepcopy(tiny_model)
    before = stylize(*image_pair, model, "guided", **SMALL_RUN)
    with flip_weight(model.texture_encoder.decoder.stem.weight):
        edited = stylize(*image_pair, model, "guided", **SMALL_RUN)
    assert edited.image != before.image
    assert edited.origin.weights != before.origin.weights == stylize(*image_pair, model, **SMALL_RUN).origin.weights


def test_cache_follows_dual_cldm_edit(small_style_dual_model, image_pair):
    dual_model = small_style_dual_model
    before = stylize(*image_pair, dual_model, **SMALL_RUN).image
    for weight in (dual_model.network.style_mlp.layers[0].weight, dual_model.statistics.backbone.network.conv1.weight):
        with flip_weight(weight):
            edited = stylize(*image_pair, dual_model, **SMALL_RUN).image
            assert before != edited == stylize(*image_pair, dual_model, cache=False, **SMALL_RUN).image
