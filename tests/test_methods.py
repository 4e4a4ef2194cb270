"""Each built-in method, against a direct implementation of its paper's equations that does not use `Job`."""

from functools import partial
from unittest.mock import Mock

import pytest
import torch
import torch.nn.functional as F
from conftest import run_method

from stylelab import Site, hooks, stylize
from stylelab.engine.adain import adain
from stylelab.engine.inversion import invert_latent
from stylelab.engine.samplers import sample_latent
from stylelab.engine.sites import SIDES, get_layers
from stylelab.engine.tensors import create_generator, to_tensor
from stylelab.methods.styleid import styleid
from stylelab.models.networks.backbones import Backbone, normalize_for_imagenet

STEPS = 4
PAPER_LAYERS = range(6, 12)  # of StyleID and of Attention Distillation
# Indices into torchvision's VGG-16: conv1_1 to conv5_1, and conv4_2.
VGG_STYLE_INDICES, VGG_CONTENT_INDEX = (0, 5, 10, 17, 24), 19


def invert_images(model, images):
    def predict_noise(z, timestep):
        return model.predict_noise(z, timestep, model.text_condition(""))[0]

    return [invert_latent(predict_noise, model.encode(image), model.schedule, STEPS) for image in images]


def project_qkv(module, hidden_states):
    return module.to_q(hidden_states), module.to_k(hidden_states), module.to_v(hidden_states)


def compute_reference_attention(q, k, v, module):
    q, k, v = (projection.unflatten(2, (module.heads, -1)).transpose(1, 2) for projection in (q, k, v))
    return ((q @ k.mT * module.scale).softmax(-1) @ v).transpose(1, 2).flatten(2)


@pytest.mark.parametrize(
    ("overrides", "gamma_by_t"),
    [
        ({}, {750: 0.75, 500: 0.75, 250: 0.75, 0: 0.75}),
        ({"final_gamma": 0.375}, {750: 0.75, 500: 0.65625, 250: 0.46875, 0: 0.375}),
    ],
)
def test_styleid_matches_definition(tiny_model, image_pair, overrides, gamma_by_t):
    null_condition = tiny_model.text_condition("")
    content_latents, style_latents = invert_images(tiny_model, image_pair)

    def record_features(latents, timestep, parts):
        recorded_sites = [Site(part, layer) for part in parts for layer in PAPER_LAYERS]
        return tiny_model.predict_noise(latents[timestep.index], timestep, null_condition, recorded_sites)[1]

    def blend_queries(gamma, content_query, query):
        return 1.5 * (gamma * content_query + (1 - gamma) * query)

    def predict_noise(z, timestep):
        replacements = record_features(style_latents, timestep, ["key", "value"])
        for site, content_query in record_features(content_latents, timestep, ["query"]).items():
            replacements[site] = partial(blend_queries, gamma_by_t[timestep.t], content_query)
        return tiny_model.predict_noise(z, timestep, null_condition, replace=replacements)[0]

    expected = sample_latent(predict_noise, adain(content_latents[-1], style_latents[-1]), tiny_model.schedule, STEPS)
    actual = run_method(tiny_model, image_pair, method="styleid", steps=STEPS, **overrides)
    torch.testing.assert_close(actual, expected, atol=1e-4, rtol=0)


def test_style_aligned_matches_definition(tiny_model, image_pair, request):
    """The expected latent is sampled in a batch of two: the reference image, then the target."""
    conditions = tiny_model.text_condition("").expand(2, -1, -1)
    content_latents, style_latents = invert_images(tiny_model, image_pair)
    actual = run_method(tiny_model, image_pair, method="style-aligned", steps=STEPS)

    def normalize_to_reference(projection):
        std, mean = torch.std_mean(projection, 1, correction=0, keepdim=True)
        return (projection - mean) / std * std[:1] + mean[:1]

    def apply_shared_attention(module, inputs, output):
        q, k, v = project_qkv(module, inputs[0])
        q, k = normalize_to_reference(q), normalize_to_reference(k)
        shared_k, shared_v = k.reshape(1, -1, k.shape[2]), v.reshape(1, -1, v.shape[2])
        return torch.cat([output[:1], module.to_out[0](compute_reference_attention(q[1:], shared_k, shared_v, module))])

    for side in SIDES:
        for layer in get_layers(tiny_model.unet, side):
            for block in layer.blocks:
                request.addfinalizer(block.attn1.register_forward_hook(apply_shared_attention).remove)

    def predict_noise(z, timestep):
        return tiny_model.unet(torch.cat([style_latents[timestep.index], z]), timestep.t, conditions).sample[1:]

    expected = sample_latent(predict_noise, content_latents[-1], tiny_model.schedule, STEPS)
    torch.testing.assert_close(actual, expected, atol=2e-3, rtol=0)


def test_attention_distillation_matches_definition(tiny_model, image_pair):
    conditions = tiny_model.text_condition("").expand(3, -1, -1)
    z_content, z_style = map(tiny_model.encode, image_pair)
    expected = z_content.clone().requires_grad_()
    # The method multiplies its loss by the area, which is equivalent to dividing Adam's epsilon by it.
    optimizer = torch.optim.Adam([expected], lr=0.05, eps=1e-8 / expected[0, 0].numel())
    for t in (750, 500, 250, 0):
        with hooks(tiny_model.unet, record=[Site("input", layer) for layer in PAPER_LAYERS]) as attention_inputs:
            tiny_model.unet(torch.cat([expected, z_style, z_content]), t, conditions)
        loss = 0
        for site, hidden_states in attention_inputs.items():
            module = get_layers(tiny_model.unet, "decoder")[site.layer].blocks[0].attn1
            (q, _, q_c), (k, k_s, _), (v, v_s, _) = (batch.chunk(3) for batch in project_qkv(module, hidden_states))
            ideal_output = compute_reference_attention(q, k_s, v_s, module).detach()
            distillation_loss = (compute_reference_attention(q, k, v, module) - ideal_output).abs().mean()
            # In the first step, q differs from q_c only by rounding, which the sign in the L1 gradient would amplify.
            content_loss = (q - q_c.detach()).abs().mean() if t < 750 else 0
            loss += distillation_loss + 0.25 * content_loss
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
    actual = run_method(tiny_model, image_pair, method="attention-distillation", steps=STEPS)
    assert (actual - expected).abs().mean() < 0.01 * (expected - z_content).abs().mean()


def test_gatys_matches_definition(tiny_model, image_pair):
    vgg, small_images = Backbone("vgg16.tv_in1k").network, [image.resize((64, 64)) for image in image_pair]
    content, style = map(to_tensor, small_images)

    def extract_features(pixels):
        """Return each layer's activations, channels x positions."""
        hidden, features = normalize_for_imagenet(pixels), []
        for layer in vgg.children():
            hidden = F.avg_pool2d(hidden, 2) if isinstance(layer, torch.nn.MaxPool2d) else layer(hidden)
            features.append(hidden.relu()[0].flatten(1))
        return features

    def compute_gram_loss(features, style_features):
        return ((features @ features.T - style_features @ style_features.T) ** 2).sum() / (4 * features.numel() ** 2)

    with torch.no_grad():
        content_features, style_features = map(extract_features, (content, style))

    def compute_loss(pixels):
        features = extract_features(pixels)
        content_loss = ((features[VGG_CONTENT_INDEX] - content_features[VGG_CONTENT_INDEX]) ** 2).mean() / 2
        style_loss = sum(compute_gram_loss(features[index], style_features[index]) for index in VGG_STYLE_INDICES) / 5
        return content_loss + 30 * style_loss

    expected = content.clone().requires_grad_()
    optimizer = torch.optim.Adam([expected], lr=0.05, eps=1e-8 / 64**2)
    for _ in range(STEPS):
        optimizer.zero_grad()
        compute_loss(expected).backward(inputs=[expected])
        optimizer.step()
    actual = run_method(tiny_model, small_images, method="gatys", steps=STEPS)
    assert (actual - expected).abs().mean() < 0.01 * (expected - content).abs().mean()
    assert compute_loss(actual) < compute_loss(content)


def test_dual_cldm_matches_definition(dual_model, image_pair):
    content, style = image_pair
    network, schedule, generator = dual_model.network, dual_model.schedule, create_generator(5)
    z_content = network.add_content_noise(dual_model.encode(content), generator)
    c = dual_model.create_content_condition(z_content, style)
    c_without_style = dual_model.create_content_condition(z_content, None)
    s, null_style = network.style_mlp(dual_model.get_style_vector(style)), network.style_mlp.null[None]

    def predict_guided_noise(z, timestep):
        def predict_noise(c, s):
            return schedule.to_noise(network.denoise(z, torch.tensor([timestep.t]), c, s), z, timestep)

        s_cnt, s_sty = 0.5, 3 if timestep.noise <= 0.6 else 1
        joint = predict_noise(c, s)
        style_only, content_only = predict_noise(0 * c, s), predict_noise(c_without_style, null_style)
        return joint + (s_cnt - 1) * (joint - style_only) + (s_sty - 1) * (joint - content_only)

    expected = sample_latent(predict_guided_noise, torch.randn(z_content.shape, generator=generator), schedule, STEPS)
    settings, pre_hook = {"content_scale": 0.5, "style_scale": 3, "seed": 5}, Mock(return_value=None)
    with network.unet.register_forward_pre_hook(pre_hook):
        actual = run_method(dual_model, image_pair, method="dual-cldm", steps=STEPS, **settings)
    torch.testing.assert_close(actual, expected, atol=1e-4, rtol=0)
    assert pre_hook.call_count == 2 + 2 + 3  # e(c, 0) is skipped in the two steps where s_sty is 1


def test_built_in_method_is_equivalent_by_name_function_and_wrapper(tiny_model, image_pair):
    def call_styleid(job):
        return styleid(job)

    by_name, by_function, by_wrapper = (
        stylize(*image_pair, tiny_model, method=method, steps=3, size=64)
        for method in ("styleid", styleid, call_styleid)
    )
    assert by_name.record == by_function.record
    assert by_name.image == by_wrapper.image
