"""Properties of every method and setting, of the package's layout, and of the code in the docs."""

import ast
import random
import re
import shutil
from graphlib import TopologicalSorter
from pathlib import Path

import pytest
import torch
from diffusers import StableDiffusionControlNetPipeline
from tiny_pipelines import add_ip_adapter, create_controlnet, create_sd_pipeline, seed_weights

from stylelab import Result, Settings, load_model, read_record, samples, stylize
from stylelab.errors import SettingError
from stylelab.methods.registry import BUILT_IN_METHODS, resolve_method
from stylelab.models.compact import CompactModel
from stylelab.models.networks.adain_network import create_decoder, create_encoder
from stylelab.pipeline.settings import COMMON_PARAMETERS, get_parameters

ROOT = Path(__file__).parent.parent
PACKAGE = ROOT / "stylelab"
MODEL_FIXTURES = {
    "dual-cldm": "small_style_dual_model",
    "instant-style": "adapter_model",
    "adain-vgg": "model_with_adain_weights",
}
# The common settings act outside the method, so they are tested once per kind of model and of method output.
METHODS_WITH_COMMON_SETTINGS = ("diffusest", "adain", "gatys", "dual-cldm")
# Edit-friendly inversion, the default of cross-image-attention, draws noise and supports only one solver.
REJECTED_SETTINGS = {"dual-cldm": [], "cross-image-attention": ["solver"]}

pytestmark = pytest.mark.usefixtures("short_refinement")


@pytest.fixture(scope="module")
def adapter_model(tmp_path_factory):
    """A small Stable Diffusion with an IP-Adapter and a ControlNet."""
    pipeline = create_sd_pipeline()
    controlnet = create_controlnet(pipeline)  # first, since it copies the U-Net's config
    add_ip_adapter(pipeline, tmp_path_factory.mktemp("adapter"))
    components = pipeline.components | {"controlnet": controlnet}
    return load_model(StableDiffusionControlNetPipeline(**components, requires_safety_checker=False))


@pytest.fixture
def model_with_adain_weights(tiny_model, tmp_path, monkeypatch):
    """`tiny_model`, with random weight files for adain-vgg."""
    with seed_weights():
        for filename, network in (("vgg_normalised.pth", create_encoder()), ("decoder.pth", create_decoder())):
            for weight in network.parameters():
                if weight.ndim > 1:
                    torch.nn.init.kaiming_normal_(weight)  # the default would attenuate the input to nothing
            torch.save(network.state_dict(), tmp_path / filename)
    monkeypatch.setenv("STYLELAB_ADAIN_WEIGHTS", str(tmp_path))
    return tiny_model


def sample_different_value(parameter, value, rng):
    """Return a valid value of `parameter` that differs from `value`."""
    if parameter.name == "style_region":
        return (0, 0, rng.uniform(0.4, 0.6), 1)
    if parameter.name == "structure_interval":  # any interval longer than the run has the same effect
        return 1
    if parameter.is_list:
        return value[: rng.randint(1, len(value) - 1)]
    if parameter.choices:
        return rng.choice([choice for choice in parameter.choices if choice != value])
    if parameter.kind is bool:
        return not value
    if parameter.kind is str:
        return "dog"
    if parameter.kind is int:
        return value + rng.randint(1, 3)
    # At size=64, every stroke_scale below 1 is clamped to the minimum style size.
    return rng.uniform(1.5, 2) if parameter.name == "stroke_scale" else (value or 1) * rng.uniform(0.2, 0.45)


def get_small_run_options(method):
    options = {"method": method, "size": 64} | ({"alpha": 0.6} if method == "diffusest" else {})
    options |= {"style_scale": 3} if method == "dual-cldm" else {}  # max_guided_sigma acts only on a scale above 1
    return options | ({"steps": 5} if "steps" in Settings(method) else {})


@pytest.mark.parametrize("method", BUILT_IN_METHODS)
def test_stylize_output_depends_on_every_accepted_setting(request, image_pair, method):
    model, rng = request.getfixturevalue(MODEL_FIXTURES.get(method, "tiny_model")), random.Random(0)
    options = get_small_run_options(method)
    baseline = stylize(*image_pair, model, **options)
    rejected_names = []
    for name, parameter in get_parameters(resolve_method(method)).items():
        if name in COMMON_PARAMETERS and method not in METHODS_WITH_COMMON_SETTINGS:
            continue
        if name == "vae":  # its other values load weight files, so test_vae_setting.py covers it
            continue
        overrides = {name: sample_different_value(parameter, baseline.settings[name], rng)}
        if name == "style_side":  # needs layers that have attention in both the encoder and the decoder
            variants = [options | {"style_layers": (3, 4), name: choice} for choice in parameter.choices]
            assert len({stylize(*image_pair, model, **variant).image.tobytes() for variant in variants}) == 2
            continue
        try:
            assert stylize(*image_pair, model, **options | overrides).image != baseline.image, overrides
        except SettingError:
            rejected_names.append(name)
    assert rejected_names == REJECTED_SETTINGS.get(method, ["seed"])


@pytest.mark.parametrize("seed", range(len(BUILT_IN_METHODS) + 5))
def test_record_reproduces_result_of_random_settings(request, image_pair, tmp_path, seed):
    rng, method = random.Random(seed), (*BUILT_IN_METHODS, *["diffusest"] * 5)[seed]
    model_fixture = "compact_model" if seed >= len(BUILT_IN_METHODS) else "tiny_model"
    model = request.getfixturevalue(MODEL_FIXTURES.get(method, model_fixture))
    options = get_small_run_options(method)
    settings, parameters = Settings(**options), get_parameters(resolve_method(method))
    names = sorted(parameters.keys() - {"prompt", "negative_prompt", "style_side", "seed", "strength", "vae"})
    overrides = {name: sample_different_value(parameters[name], settings[name], rng) for name in rng.sample(names, 2)}
    if overrides.get("inversion", settings.get("inversion")) == "edit-friendly":
        overrides.pop("solver", None)
    presets = ["paper", "guided", "fast"] if "solver" in settings else ["paper", "guided"]
    original = stylize(*image_pair, model, presets[seed % len(presets)], **options | overrides)
    record = read_record(original.save(tmp_path / "out.png"))
    model.memory.clear()
    reproduced = stylize(*image_pair, model, **record["settings"])
    assert (reproduced.image, reproduced.record) == (original.image, original.record)


# From the lowest to the highest. `cli` and `notebook` form the seventh layer, and `cli` may import `notebook`.
LAYERS = [
    {"utils", "samples", "errors", "__version__"},
    {"engine"},
    {"models"},
    {"methods"},
    {"pipeline"},
    {"experiments", "training", "analysis"},
    {"notebook"},
    {"cli", "__main__"},
]
LAYER_INDEX = {name: index for index, names in enumerate(LAYERS) for name in names}
MAX_TOP_LEVEL_MODULES = 6


def find_imported_names(path):
    """Yield the qualified name of everything that a file imports, also inside functions."""
    for node in ast.walk(ast.parse(path.read_bytes())):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            assert node.level == 0, f"{path} has a relative import"
            yield from (f"{node.module}.{alias.name}" for alias in node.names)


@pytest.fixture(scope="module")
def import_graph():
    """Maps each subpackage and top-level module to the others that it imports."""
    graph = {}
    for path in set(PACKAGE.rglob("*.py")) - {PACKAGE / "__init__.py"}:
        importer = path.relative_to(PACKAGE).parts[0].removesuffix(".py")
        imported = {name.split(".")[1] for name in find_imported_names(path) if name.startswith("stylelab.")}
        graph.setdefault(importer, set()).update(imported - {importer})
    return graph


def test_imports_never_point_to_higher_layer(import_graph):
    edges = [(importer, imported) for importer, names in import_graph.items() for imported in names]
    assert [(importer, imported) for importer, imported in edges if LAYER_INDEX[imported] > LAYER_INDEX[importer]] == []


def test_imports_between_subpackages_have_no_cycle(import_graph):
    TopologicalSorter(import_graph).prepare()  # raises CycleError


def test_engine_imports_only_lowest_layer(import_graph):
    assert import_graph["engine"] <= LAYERS[0]


def test_package_has_at_most_six_top_level_modules():
    assert len(list(PACKAGE.glob("*.py"))) <= MAX_TOP_LEVEL_MODULES


PAGES_WITH_PIPELINE_CODE = {"building-blocks.md"}  # tests/test_building_blocks.py runs it on tiny pipelines
CODE_BLOCKS = {
    path.relative_to(ROOT).as_posix(): blocks
    for path in [ROOT / "README.md", *sorted(ROOT.glob("docs/**/*.md"))]
    if path.name not in PAGES_WITH_PIPELINE_CODE
    and (blocks := re.findall(r"```python\n(.*?)```", path.read_text("utf-8"), re.DOTALL))
}
SIZE_PATTERN = re.compile(r'(?P<name>size=|"size": )\d+')  # replaced by a small size, which keeps the test fast
SAVED_IMAGE_PATTERN = re.compile(r'\.save\("([^"]+\.(?:png|jpe?g|webp|tiff?))"\)')


def test_saved_image_pattern_matches_quickstart():
    assert SAVED_IMAGE_PATTERN.search("".join(CODE_BLOCKS["docs/quickstart.md"]))


@pytest.mark.parametrize("page", CODE_BLOCKS)
def test_docs_code_saves_results_with_records(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(CompactModel, "default_steps", 4)
    for subdirectory, name, sample in (("contents", "content.jpg", "cat"), ("styles", "style.jpg", "harvest")):
        (tmp_path / subdirectory).mkdir()
        for directory in (tmp_path, tmp_path / subdirectory):
            shutil.copy(samples.get_path(sample), directory / name)
    saved_paths, save = [], Result.save

    def record_saved_path(result, path):
        saved_paths.append(path)
        return save(result, path)

    monkeypatch.setattr(Result, "save", record_saved_path)  # also sees the paths that `compare` and batches compute
    namespace = {"__name__": "docs_example"}
    for block in CODE_BLOCKS[page]:
        saved_paths[:] = SAVED_IMAGE_PATTERN.findall(block)
        exec(SIZE_PATTERN.sub(r"\g<name>64", block), namespace)
        for path in saved_paths:
            assert Path(path).is_file(), path
            assert read_record(path)["settings"]["method"], path
