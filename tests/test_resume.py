"""Results and scores on disk are reused only if the code, the weights and the inputs are unchanged."""

import shutil
from pathlib import Path

import pytest
import torch
from conftest import CHECKPOINT, compute_pixel_error
from diffusers import AutoencoderKL
from diffusers.models.attention_processor import AttnProcessor2_0

from stylelab import Site, compare, hooks, load_model, read_record, stylize, stylize_folders
from stylelab.analysis.scoring import Scorer
from stylelab.engine.sites import get_site_module
from stylelab.experiments import batch
from stylelab.models.autoencoder import Autoencoder
from stylelab.models.loading import checkpoint
from stylelab.notebook import Explorer, Lab
from stylelab.pipeline import api
from stylelab.utils import source_hash
from stylelab.utils.image_io import read_image

SMALL_RUN = {"steps": 4, "size": 64, "progress": False}
SMALL_CHECKPOINT = Path(__file__).parent / "format_1" / "compact.safetensors"
RESULT_PATH = Path("cat", "harvest.png")


class NegatingProcessor(AttnProcessor2_0):
    def __call__(self, attention, hidden_states, **options):
        return -super().__call__(attention, hidden_states)


def zero_attention_output(model):
    return hooks(model.unet, replace={Site("output", 9): torch.zeros_like})


@pytest.fixture
def input_paths(input_directories):
    return input_directories[0] / "cat.png", input_directories[1] / "harvest.png"


@pytest.fixture
def stylize_pair(input_paths, tmp_path):
    """Runs `stylize_folders` on one pair, always into the same directory, and returns the result image."""

    def run(model, **options):
        options = {"metrics": None, **SMALL_RUN, **options}
        return read_image(stylize_folders(*input_paths, tmp_path / "output", model, "paper", **options) / RESULT_PATH)

    return run


@pytest.fixture(params=["stylize_folders", "compare"])
def count_computations(request, tiny_model, input_paths, tmp_path, monkeypatch):
    """Runs an entry point on one pair, and returns how many (results, scores) it computed."""
    calls = []

    def record_calls(owner, name, label):
        function = getattr(owner, name)
        monkeypatch.setattr(owner, name, lambda *args, **kwargs: calls.append(label) or function(*args, **kwargs))

    record_calls(api, "run_request", "result")
    record_calls(Scorer, "compute_metrics", "score")

    def run(method="diffusest", **options):
        calls.clear()
        options |= {"model": tiny_model, "metrics": "colour", **SMALL_RUN}
        if request.param == "compare":
            compare(*input_paths, tmp_path, [method], **options)
        else:
            stylize_folders(*input_paths, tmp_path, method=method, **options)
        return calls.count("result"), calls.count("score")

    return run


def reconstruct_content(job):
    return job.sample(job.noise, job.invert(job.content).noise)


def test_custom_method_is_reused_only_with_resume(count_computations):
    assert count_computations(reconstruct_content) == (1, 1)
    assert count_computations(reconstruct_content) == (1, 0)  # the new file is identical, so its score is reused
    assert count_computations(reconstruct_content, resume=True) == (0, 0)
    assert count_computations(reconstruct_content, resume=True, cache=False) == (1, 1)


def test_resume_recomputes_custom_method_under_hooks(tiny_model, stylize_pair):
    images = [stylize_pair(tiny_model, method=reconstruct_content, resume=True)]
    for scale in (0, -1):
        with hooks(tiny_model.unet, replace={Site("output", 9): lambda x, scale=scale: scale * x}):
            images.append(stylize_pair(tiny_model, method=reconstruct_content, resume=True))
    assert images[0] != images[1] != images[2]


def test_changed_source_hash_recomputes_results_and_scores(count_computations, tmp_path, monkeypatch):
    assert count_computations() == (1, 1)
    assert count_computations() == (0, 0)
    (result_path,) = tmp_path.rglob("harvest.png")
    previous_data = result_path.read_bytes()

    monkeypatch.setattr(source_hash, "_hash_source_files", lambda: "edited")
    for _ in range(2):  # edited after import, so it is unknown which code runs
        assert count_computations() == (1, 1)
    monkeypatch.setattr(source_hash, "_HASH_AT_IMPORT", "edited")
    assert count_computations() == (1, 1)
    assert count_computations() == (0, 0)
    assert result_path.read_bytes() != previous_data


@pytest.mark.parametrize(
    ("edited_path", "is_hashed"),
    [
        ("engine/samplers.py", True),
        ("analysis/metrics/distances.py", True),
        ("experiments/reproduction/claim_metrics.py", True),
        ("cli/parser.py", False),
        ("notebook/widgets/panel.py", False),
        ("experiments/reproduction/report.py", False),
    ],
)
def test_source_hash_ignores_only_presentation_code(tmp_path, monkeypatch, edited_path, is_hashed):
    assert (source_hash.PACKAGE_DIRECTORY / edited_path).is_file()
    monkeypatch.setattr(source_hash, "PACKAGE_DIRECTORY", tmp_path)
    previous_hash = source_hash._hash_source_files()
    (tmp_path / edited_path).parent.mkdir(parents=True)
    (tmp_path / edited_path).write_text("edited = True")
    assert (source_hash._hash_source_files() != previous_hash) == is_hashed


def test_changed_source_hash_rescores_unchanged_external_result(input_paths, tmp_path, monkeypatch):
    (tmp_path / "external").mkdir()
    shutil.copy(input_paths[0], tmp_path / "external" / "cat_harvest.png")

    def compute_score(offset):
        scorer = Scorer("colour", 64, "cpu")
        metric = scorer.metrics["colour_distance"]
        scorer.metrics["colour_distance"] = metric._replace(compare=lambda *args: metric.compare(*args) + offset)
        comparison = compare(*input_paths, tmp_path / "output", results={"row": tmp_path / "external"}, metrics=scorer)
        return comparison.table.iloc[0, 0]

    score = compute_score(0)
    assert compute_score(1) == score
    monkeypatch.setattr(source_hash, "_hash_source_files", lambda: "edited")
    monkeypatch.setattr(source_hash, "_HASH_AT_IMPORT", "edited")
    assert compute_score(1) == pytest.approx(score + 1)


def test_cache_disabled_recomputes_everything(count_computations, unet_batch_sizes, tmp_path):
    cache_path = tmp_path / batch.SCORE_CACHE_NAME
    assert count_computations(cache=False) == (1, 1)
    assert not cache_path.exists()
    expected_batch_sizes = unet_batch_sizes.copy()

    count_computations()
    cached_scores = cache_path.read_bytes()
    unet_batch_sizes.clear()
    assert count_computations(cache=False) == (1, 1)
    assert unet_batch_sizes == expected_batch_sizes != []
    assert cache_path.read_bytes() == cached_scores


def test_compare_isolates_built_in_row_from_temporary_processor(tiny_model, input_paths, tmp_path):
    def reconstruct_with_processor(job):
        attention = get_site_module(job.model.unet, Site("output", 9))
        previous_processor = attention.processor
        attention.set_processor(NegatingProcessor())
        job.invert(job.style)
        latent = reconstruct_content(job)
        attention.set_processor(previous_processor)
        return latent

    expected_image = stylize(*input_paths, tiny_model, "paper", cache=False, **SMALL_RUN).image
    methods = {
        "edited": {"method": reconstruct_with_processor},
        "built-in": {"method": "diffusest"},
        "unedited": {"method": reconstruct_content},
    }
    for _ in range(2):  # the second run reuses the built-in row from disk
        results = compare(*input_paths, tmp_path, methods, model=tiny_model, metrics="colour", **SMALL_RUN).results
        images = {name: read_image(paths["cat", "harvest"]) for name, paths in results.items()}
        assert images["built-in"].tobytes() == expected_image.tobytes()
        assert images["edited"] != images["unedited"]


def test_stylize_folders_follows_hooks_and_backs_up_replaced_results(tiny_model, stylize_pair, tmp_path):
    reference_image = stylize_pair(tiny_model)
    with zero_attention_output(tiny_model):
        assert stylize_pair(tiny_model) != reference_image
    assert stylize_pair(tiny_model) == reference_image
    assert stylize_pair(tiny_model) == reference_image
    assert len(list((tmp_path / "output").glob(".replaced/*/cat/harvest.png"))) == 2


@pytest.fixture
def tiny_vae(monkeypatch):
    """Gives compact checkpoints the reference checkpoint's small VAE."""

    def load_vae(*_):
        return Autoencoder(AutoencoderKL.from_pretrained(CHECKPOINT / "vae", use_safetensors=False))

    monkeypatch.setattr(Autoencoder, "load_sd_vae", load_vae)


def write_checkpoint_pair(directory, tensor_name, edit_tensor):
    """Return the paths of a checkpoint and of an edited copy, which have the same file name."""
    original_path, edited_path = directory / "a" / "model.safetensors", directory / "b" / "model.safetensors"
    kind, config, tensors = checkpoint.read_checkpoint(SMALL_CHECKPOINT)
    edited_tensors = {**tensors, tensor_name: edit_tensor(tensors[tensor_name])}
    checkpoint.write_checkpoint(original_path, checkpoint.Checkpoint(kind, config, tensors))
    checkpoint.write_checkpoint(edited_path, checkpoint.Checkpoint(kind, config, edited_tensors))
    return original_path, edited_path


@pytest.mark.usefixtures("tiny_vae")
def test_stylize_folders_and_lab_follow_retrained_checkpoint(stylize_pair, tmp_path):
    original_path, retrained_path = write_checkpoint_pair(tmp_path, "unet.conv_out.bias", lambda bias: bias + 0.3)
    lab = Lab("ci", original_path)
    original_image, lab_image = stylize_pair(original_path), lab.stylize("cat", "harvest")
    retrained_image = stylize_pair(retrained_path)
    assert compute_pixel_error(original_image, retrained_image) > 1
    assert stylize_pair(original_path) == original_image
    shutil.copy(retrained_path, original_path)
    assert stylize_pair(original_path) == retrained_image
    assert lab.stylize("cat", "harvest") != lab_image


@pytest.mark.usefixtures("tiny_vae")
def test_stylize_folders_distinguishes_permuted_weights(stylize_pair, input_paths, tmp_path):
    # Flipping the kernels preserves the sum of each output channel's weights.
    paths = write_checkpoint_pair(tmp_path, "unet.conv_in.weight", lambda weight: weight.flip(-1))
    images, weight_hashes = [], set()
    for path in paths:
        images.append(stylize_pair(path))
        weight_hashes.add(read_record(tmp_path / "output" / RESULT_PATH)["origin"]["weights"])
        assert images[-1].tobytes() == stylize(*input_paths, path, "paper", cache=False, **SMALL_RUN).image.tobytes()
    assert images[0] != images[1]
    assert len(weight_hashes) == 2


def test_lab_and_explorer_follow_hooks(tiny_model, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    lab, explorer = Lab("ci", tiny_model, max_pairs=1), Explorer(tiny_model, 64, steps=4)
    lab.scorer = Scorer("colour", 64, "cpu")

    def collect_outputs():
        explorer.controls["alpha"].value = 0.6
        explorer.controls["alpha"].value = 0.5
        scores = list(lab.compute_scores()["colour_distance"])
        return (
            lab.stylize("cat", "harvest"),
            scores,
            lab.get_work_directory("work"),
            lab.describe_setup(),
            explorer.result.image,
        )

    reference_outputs = collect_outputs()
    with zero_attention_output(tiny_model):
        hooked_outputs = collect_outputs()
    assert all(reference != hooked for reference, hooked in zip(reference_outputs, hooked_outputs, strict=True))
    assert collect_outputs() == reference_outputs


def test_stylize_is_unaffected_by_inference_mode(compact_model, image_pair, tmp_path):
    with torch.inference_mode():
        result = stylize(*image_pair, load_model("compact", "cpu"), size=64)
    assert result.image == stylize(*image_pair, compact_model, size=64).image
    assert read_record(result.save(tmp_path / "output.png"))["preset"] == "guided"
