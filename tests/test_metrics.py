"""Each metric matches its definition. VGG-19, AlexNet and the art Inception have random weights here."""

import argparse
import io
import os
import zipfile
from collections import Counter
from pathlib import Path
from types import SimpleNamespace

import lpips
import numpy as np
import open_clip
import pytest
import scipy.linalg
import torch
import torch.nn.functional as F
import torchvision
from PIL import Image, ImageFilter, ImageOps
from torch import nn

from stylelab import samples
from stylelab.analysis.metrics import bapps, csd, distances, feature_extractors, suites
from stylelab.analysis.metrics.feature_extractors import RESCALED_VGG19_FIRST_RELUS, FeatureExtractors
from stylelab.analysis.metrics.lpips import Lpips
from stylelab.analysis.metrics.registry import METRIC_FACTORIES, create_loss_metrics
from stylelab.analysis.scoring import Scorer
from stylelab.engine.tensors import to_tensor
from stylelab.errors import ModelError, SettingError
from stylelab.utils import image_io

CPU = torch.device("cpu")
CONTENT, STYLE = (
    image_io.crop_square(image_io.read_image(samples.get_path(name)), 128) for name in ("cat", "starry-night")
)
VGG19_BLOCKS = ([64] * 2, [128] * 2, [256] * 4, [512] * 4, [512] * 4)


def test_registry_has_factory_for_each_metric_name():
    assert set(suites.METRIC_NAMES) == set(METRIC_FACTORIES)


def load_reference_lpips(network):
    """The heads are loaded here because the package's own `torch.load` call fails in torch 2.16."""
    reference = lpips.LPIPS(net=network, pretrained=False, pnet_rand=True, verbose=False)
    heads = torch.load(Path(lpips.__file__).parent / "weights" / "v0.1" / f"{network}.pth", "cpu", weights_only=False)
    assert not reference.load_state_dict(heads, strict=False).unexpected_keys
    return reference


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize("network", ["vgg", "alex"])
def test_lpips_matches_reference_package(network, monkeypatch):
    vgg = torchvision.models.vgg  # the reference would initialize the unused classifier, which takes seconds
    monkeypatch.setattr(
        torchvision.models, "vgg16", lambda **_: SimpleNamespace(features=vgg.make_layers(vgg.cfgs["D"]))
    )
    extractors = FeatureExtractors(CPU, pretrained=network == "vgg")
    metric, reference = Lpips.from_name(network, extractors), load_reference_lpips(network)
    state_dict = (extractors.vgg16 if network == "vgg" else extractors.alexnet).layers.state_dict()
    reference.net.load_state_dict({key: state_dict[key.split(".", 1)[1]] for key in reference.net.state_dict()})
    original, *others = (to_tensor(image) for image in (CONTENT, CONTENT.filter(ImageFilter.GaussianBlur(1)), STYLE))
    blurred_distance, unrelated_distance = (
        float(metric.compute_distance(metric.embed(original), metric.embed(other))) for other in others
    )
    with torch.no_grad():
        expected_distances = [float(reference(original, other)) for other in others]
    assert [blurred_distance, unrelated_distance] == pytest.approx(expected_distances, abs=1e-4)
    assert 0 < blurred_distance < unrelated_distance < 1


def test_content_and_style_losses_match_definitions():
    metrics, x = create_loss_metrics("identity", lambda pixels: [pixels, pixels]), torch.randn(1, 3, 16, 16)
    content_loss, style_loss = (
        float(metric.compare(metric.embed(x), metric.embed(2 * x + 1))) for metric in metrics.values()
    )
    std, mean = torch.std_mean(x, (2, 3))
    assert content_loss == pytest.approx(0, abs=1e-8)
    assert style_loss == pytest.approx(2 * (std**2 + (mean + 1) ** 2).mean().item(), rel=1e-3)


@pytest.mark.parametrize("scale", [1, 1e-3])  # the smaller scale makes the variance comparable to the epsilon
def test_losses_use_unbiased_variance_plus_epsilon(scale):
    features = scale * np.random.default_rng(0).normal(size=(2, 1, 4, 2, 2))
    means = features.mean((3, 4), keepdims=True)
    stds = np.sqrt(features.var((3, 4), ddof=1, keepdims=True) + 1e-5)
    normalized_error, mean_error, std_error = (
        np.mean((first - second) ** 2) for first, second in ((features - means) / stds, means, stds)
    )
    metrics = create_loss_metrics("identity", lambda pixels: [pixels])
    losses = [float(metric.compare(*map(metric.embed, torch.tensor(features)))) for metric in metrics.values()]
    assert losses == pytest.approx([normalized_error, mean_error + std_error], rel=1e-9)


def test_scores_have_fixed_endpoints_and_texture_score_ignores_color(monkeypatch):
    monkeypatch.setattr("stylelab.analysis.metrics.registry.SCORE_RESOLUTION", CONTENT.width)
    scorer, gray_content = Scorer("scores", device="cpu"), CONTENT.convert("L")
    assert list(scorer(CONTENT, CONTENT, STYLE).values()) == [0, 1, 1]
    assert list(scorer(STYLE, CONTENT, STYLE).values())[1:] == [0, 0]
    recolored = ImageOps.colorize(gray_content, "black", "#6688ff")
    assert scorer(recolored, gray_content, STYLE)["texture_score"] == pytest.approx(1, abs=0.05)


@pytest.mark.parametrize("is_zip", [False, True])
def test_vgg_normalised_rejects_pickle_that_executes_code(tmp_path, is_zip):
    weights_path, marker_directory = tmp_path / "vgg.pth", tmp_path / "marker"

    class DirectoryCreator:
        def __reduce__(self):
            return os.mkdir, (str(marker_directory),)

    torch.save({"0.weight": DirectoryCreator()}, weights_path, _use_new_zipfile_serialization=is_zip)
    with pytest.raises(ModelError, match="cannot load"):
        FeatureExtractors(CPU, vgg_normalised=weights_path).rescaled_vgg19(
            RESCALED_VGG19_FIRST_RELUS, to_tensor(CONTENT)
        )
    assert not marker_directory.exists()


@pytest.mark.parametrize("is_zip", [False, True])
def test_vgg_normalised_matches_adain_architecture(tmp_path, is_zip):
    layers, in_channels = [nn.Conv2d(3, 3, 1)], 3
    for block in VGG19_BLOCKS:
        for out_channels in block:
            layers += [nn.ReflectionPad2d(1), nn.Conv2d(in_channels, out_channels, 3), nn.ReLU()]
            in_channels = out_channels
        layers.append(nn.MaxPool2d(2, ceil_mode=True))
    reference, pixels = nn.Sequential(*layers), torch.rand(1, 3, 35, 35)
    torch.save(reference.state_dict(), tmp_path / "vgg.pth", _use_new_zipfile_serialization=is_zip)
    network = FeatureExtractors(CPU, vgg_normalised=tmp_path / "vgg.pth").rescaled_vgg19
    expected_features = [reference[:end](pixels) for end in (4, 11, 18, 31, 44)]
    torch.testing.assert_close(network(RESCALED_VGG19_FIRST_RELUS, pixels * 2 - 1), expected_features)


def test_art_inception_matches_torchvision_and_ignores_heads(tmp_path, monkeypatch):
    reference = torchvision.models.inception_v3(init_weights=False, aux_logits=False).eval()
    reference.fc = nn.Identity()
    for module in reference.modules():
        if isinstance(module, nn.Conv2d):
            nn.init.kaiming_normal_(module.weight)
    heads = dict.fromkeys(["fc1.bias", "fc2.bias", "AuxLogits1.fc.bias"], torch.zeros(3))
    torch.save(reference.state_dict() | heads, tmp_path / "art.pth")
    monkeypatch.setattr(feature_extractors, "fetch_file", lambda *_: tmp_path / "art.pth")
    pixels = to_tensor(CONTENT)
    features = FeatureExtractors(CPU).art_inception(pixels)
    torch.testing.assert_close(features, reference((pixels + 1) / 2), rtol=1e-3, atol=1e-3)


TINY_VIT_CONFIG = csd.VIT_L_14_CONFIG | {"width": 16, "layers": 2, "heads": 2, "output_dim": 8}


@pytest.fixture
def csd_tensors(monkeypatch):
    """The tensors of a small CSD model with random weights, under the keys of the authors' `CSD_CLIP`."""
    monkeypatch.setattr(csd, "VIT_L_14_CONFIG", TINY_VIT_CONFIG)
    generator = torch.Generator().manual_seed(0)
    shapes = {f"backbone.{key}": tensor.shape for key, tensor in csd.create_csd_encoder(False).state_dict().items()}
    shapes["last_layer_style"] = shapes["last_layer_content"] = shapes.pop("backbone.proj")
    return {key: 0.3 * torch.randn(shape, generator=generator) for key, shape in shapes.items()}


def install_csd_checkpoint(tensors, path, monkeypatch):
    """Serve `tensors` in the published format: a training checkpoint of a `DistributedDataParallel` model."""
    state_dict = {f"module.{key}": tensor for key, tensor in tensors.items()}
    buffer = io.BytesIO()
    torch.save({"model_state_dict": state_dict, "args": argparse.Namespace(lr=np.float64(0.1))}, buffer)
    with zipfile.ZipFile(buffer) as source, zipfile.ZipFile(path, "w") as destination:
        for name in source.namelist():  # NumPy 1 wrote the published file
            destination.writestr(name, source.read(name).replace(b"numpy._core", b"numpy.core"))
    monkeypatch.setattr(csd, "fetch_file", lambda *_: path)


def compute_reference_csd_descriptor(tensors, image):
    """CLIP's vision transformer without its projection, then the style projection and L2 normalization."""

    def get_affine(name):
        return tensors[f"backbone.{name}weight"], tensors[f"backbone.{name}bias"]

    def normalize_tokens(tokens, name):
        return F.layer_norm(tokens, tokens.shape[-1:], *get_affine(name))

    normalize = torchvision.transforms.Normalize(
        (0.48145466, 0.4578275, 0.40821073), (0.26862954, 0.26130258, 0.27577711)
    )
    pixels = normalize(torchvision.transforms.ToTensor()(image))
    patches = F.conv2d(pixels, tensors["backbone.conv1.weight"], stride=14).flatten(1).T
    tokens = torch.cat([tensors["backbone.class_embedding"][None], patches]) + tensors["backbone.positional_embedding"]
    tokens = normalize_tokens(tokens, "ln_pre.")
    for index in range(TINY_VIT_CONFIG["layers"]):
        block = f"transformer.resblocks.{index}."
        projections = F.linear(normalize_tokens(tokens, f"{block}ln_1."), *get_affine(f"{block}attn.in_proj_"))
        query, key, value = projections.unflatten(1, (3, TINY_VIT_CONFIG["heads"], -1)).permute(1, 2, 0, 3)
        attended = F.scaled_dot_product_attention(query, key, value).transpose(0, 1).flatten(1)
        tokens = tokens + F.linear(attended, *get_affine(f"{block}attn.out_proj."))
        hidden = F.linear(normalize_tokens(tokens, f"{block}ln_2."), *get_affine(f"{block}mlp.c_fc."))
        tokens = tokens + F.linear(hidden * torch.sigmoid(1.702 * hidden), *get_affine(f"{block}mlp.c_proj."))
    return F.normalize(normalize_tokens(tokens[0], "ln_post.") @ tensors["last_layer_style"], dim=0)


def test_csd_matches_definition(csd_tensors, tmp_path, monkeypatch):
    install_csd_checkpoint(csd_tensors, tmp_path / "csd.bin", monkeypatch)
    result, style = (image_io.crop_square(image, 224) for image in (CONTENT, STYLE))
    descriptors = [compute_reference_csd_descriptor(csd_tensors, image) for image in (result, style)]
    scorer = Scorer("csd", device="cpu")
    embedding = scorer.metrics["csd_similarity"].embed(to_tensor(result))
    torch.testing.assert_close(F.normalize(embedding)[0], descriptors[0], rtol=0, atol=1e-6)
    assert scorer(result, result, style) == pytest.approx({"csd_similarity": float(torch.dot(*descriptors))}, abs=1e-6)
    assert torch.dot(*descriptors) < 0.9999


@pytest.mark.parametrize("missing_key", ["last_layer_style", "backbone.ln_post.bias"])
def test_csd_rejects_incomplete_checkpoint(csd_tensors, tmp_path, monkeypatch, missing_key):
    del csd_tensors[missing_key]
    install_csd_checkpoint(csd_tensors, tmp_path / "csd.bin", monkeypatch)
    with pytest.raises(ModelError, match="cannot load tomg-group-umd/CSD-ViT-L"):
        Scorer("csd", device="cpu")


def test_csd_architecture_matches_openai_vit_l_14():
    with torch.device("meta"):
        encoders = (
            csd.create_csd_encoder(False),
            open_clip.CLIP(**open_clip.get_model_config("ViT-L-14-quickgelu")).visual,
        )
    actual_shapes, expected_shapes = ({key: x.shape for key, x in encoder.state_dict().items()} for encoder in encoders)
    assert actual_shapes == expected_shapes
    assert len({encoder.transformer.resblocks[0].attn.num_heads for encoder in encoders}) == 1


def test_scorer_runs_each_convolution_once_per_image():
    scorer, call_counts = Scorer("lpips-vgg,vgg16-losses,vgg19-losses,cfsd", 32, "cpu", pretrained=False), Counter()

    def count_call(module, inputs):
        if isinstance(module, nn.Conv2d):
            call_counts[module] += 1

    with nn.modules.module.register_module_forward_pre_hook(count_call):
        for result in (ImageOps.mirror(CONTENT), ImageOps.mirror(STYLE)):
            scorer(result, CONTENT, STYLE)
    # Two results, the content and the style. No metric needs VGG-16's last two convolutions of the style.
    assert Counter(call_counts.values()) == {4: 11 + 13, 3: 2}


@pytest.mark.parametrize("chunk_size", [1, 7, 30])
def test_cfsd_matches_definition(monkeypatch, chunk_size):
    monkeypatch.setattr(distances, "CHUNK_SIZE", chunk_size)
    result, content = 20 * torch.rand(2, 1, 8, 5, 6, generator=torch.Generator().manual_seed(0))
    q, p = ((x[0].flatten(1).T @ x[0].flatten(1) / 8**2).softmax(1) for x in (result, content))
    torch.testing.assert_close(distances.compute_cfsd(result, content), (p * (p / q).log()).sum())


@pytest.mark.parametrize("seed", range(4))
def test_fid_matches_definition(seed):
    rng, frechet = np.random.default_rng(seed), distances.FrechetDistance()
    results, styles, style_indices = rng.normal(1, 2, (60, 6)), rng.normal(size=(9, 6)), rng.integers(9, size=60)
    for result, index in zip(results, style_indices, strict=True):
        frechet.add(torch.tensor(result), torch.tensor(styles[index]), index)
    result_covariance, style_covariance = np.cov(results.T), np.cov(styles[style_indices].T)
    cross_term = scipy.linalg.sqrtm(result_covariance @ style_covariance).real
    covariance_term = np.trace(result_covariance + style_covariance - 2 * cross_term)
    mean_term = np.sum((results.mean(0) - styles[style_indices].mean(0)) ** 2)
    assert frechet.compute_distance() == pytest.approx(mean_term + covariance_term, rel=1e-5)


def test_histogram_distance_ignores_pixel_positions():
    scorer = Scorer("histogram", 64, "cpu")
    red, blue = (Image.new("RGB", (64, 64), color) for color in ("red", "blue"))
    assert scorer(ImageOps.mirror(STYLE), CONTENT, STYLE)["histogram_distance"] < 0.01
    assert scorer(red, CONTENT, blue)["histogram_distance"] == pytest.approx(1)


def test_scorer_computes_only_requested_roles():
    scorer = Scorer("colour,histogram", 64, "cpu")
    expected_distance = scorer(CONTENT, CONTENT, STYLE)["colour_distance"]
    assert scorer(CONTENT, CONTENT, STYLE, roles=["colour_distance"]) == {"colour_distance": expected_distance}


def test_scorer_skips_only_metrics_whose_network_fails_to_load(monkeypatch, caplog):
    def raise_load_error(_):
        raise ModelError("cannot load timm/vgg19.tv_in1k")

    monkeypatch.setattr(FeatureExtractors, "vgg19", property(raise_load_error))
    scorer = Scorer("vgg19-losses,cfsd,colour", 64, "cpu")
    assert list(scorer(CONTENT, CONTENT, STYLE)) == ["colour_distance"]
    assert list(scorer.load_errors) == ["vgg19-losses", "cfsd"]
    assert "skipping metric cfsd: cannot load timm/vgg19" in caplog.text
    with pytest.raises(ModelError, match="none of the metrics"):
        Scorer("cfsd")


@pytest.mark.parametrize("name", ["coffee", "rocket", "chapel"])
def test_scorer_aligns_content_with_stretched_or_cropped_result(name):
    scorer, content = Scorer("lpips-vgg", 96, "cpu", pretrained=False), image_io.read_image(samples.get_path(name))
    unrelated_distance = scorer(STYLE, content, STYLE)["content_distance"]
    for result in (content.resize((256, 256)), ImageOps.fit(content, (256, 256))):
        assert scorer(result, content, STYLE)["content_distance"] < unrelated_distance / 50


@pytest.mark.parametrize(
    "name",
    [
        "style",
        "Content",
        "method",
        "colour_distance",
        "colour histogram distance",
        "colour histogram distance margin",
        "brightness margin",
    ],
)
def test_scorer_rejects_reserved_custom_metric_name(name):
    custom_metrics = dict.fromkeys(["brightness", name], lambda result, content, style: 1.0)
    with pytest.raises(SettingError, match=f"'{name}' is reserved"):
        Scorer("colour,histogram", 64, "cpu", custom_metrics=custom_metrics)


def test_bapps_read_patch_downscales_bilinearly(tmp_path):
    image = CONTENT.resize((256, 256))
    image.save(tmp_path / "patch.png")
    assert bapps.read_patch(tmp_path / "patch.png") == torchvision.transforms.Resize(64)(image)


def test_bapps_agreement_matches_definition():
    choices, judgments = torch.tensor([1, 0, 0.5]), torch.tensor([0.8, 0.4, 1])
    assert bapps.compute_agreement(choices, judgments) == pytest.approx(100 * (0.8 + 0.6 + 0.5) / 3)


def test_bapps_fitted_heads_predict_toy_judgments(tmp_path):
    root = bapps.write_toy_dataset(tmp_path, 12)
    fitted = bapps.fit_heads(Lpips.from_name("resnet"), root / "train")
    scores = bapps.evaluate_2afc(root / "val", {"fitted": fitted, "negated": fitted._replace(weights=-fitted.weights)})
    assert fitted.weights.min() >= 0
    assert fitted.weights.std() > 0
    assert (scores.loc["fitted"] > 80).all()
    assert list(scores.loc["fitted"] + scores.loc["negated"]) == pytest.approx([100, 100])
