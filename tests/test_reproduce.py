"""`stylelab reproduce`: its measurements, resuming, processes and reports."""

import argparse
import math
import re
from collections import Counter
from types import SimpleNamespace

import pytest
import torch
from conftest import CHECKPOINT, compute_pixel_error, run_in_two_processes
from PIL import Image

from stylelab import load_model
from stylelab.analysis.claims import catalog
from stylelab.analysis.claims.verdicts import Claim, read_claims
from stylelab.cli import reproduce
from stylelab.engine.tensors import hash_tensor
from stylelab.errors import StylelabError
from stylelab.experiments.reproduction import claim_metrics, report, runner
from stylelab.experiments.reproduction.evaluator import ClaimEvaluator
from stylelab.experiments.reproduction.measurement_store import MeasurementStore
from stylelab.experiments.reproduction.pair_sets import create_evaluation_pair_sets
from stylelab.experiments.reproduction.runner import reproduce_claims
from stylelab.models.autoencoder import PROBE_IMAGE_SHAPE, Autoencoder
from stylelab.notebook import Lab, profiles, report_view
from stylelab.samples import evaluation_set

QUICK_ARGUMENTS = ["--profile=compact", f"--model={CHECKPOINT}", "--size=64", "--steps=2", "--metrics=colour"]
QUICK_ARGUMENTS += ["--pairs=2", "--claims=color-drift"]
PAIR_SETS, ONE_PAIR_SETS = create_evaluation_pair_sets(2), create_evaluation_pair_sets(1)


class PixelScorer:
    """A scorer with every role, which loads no network and counts its calls."""

    def __init__(self):
        self.labels = {role: f"pixel {role}" for role in ("content_distance", "style_loss", "style_similarity")}
        self.load_errors = {"vgg19-losses": "cannot download"}
        self.call_count, self.role_counts = 0, Counter()

    def __call__(self, result, content, style, roles):
        self.call_count += 1
        self.role_counts.update(roles)
        style_error = compute_pixel_error(result, style)
        values = compute_pixel_error(result, content), style_error, 1 / style_error
        return {role: value for role, value in zip(self.labels, values, strict=True) if role in roles}


@pytest.fixture
def lab(tiny_model):
    lab = reproduce._create_lab("ci", tiny_model, {"steps": 3})
    lab.scorer = PixelScorer()
    return lab


def run_command(*arguments):
    parser = argparse.ArgumentParser()
    reproduce.add_reproduce_arguments(parser)
    options = vars(parser.parse_args(list(map(str, arguments))))
    reproduce.run_reproduction(**{name: value for name, value in options.items() if value is not None})


def run_claims(lab, directory, *names, is_quick_run=True, pair_sets=ONE_PAIR_SETS):
    return reproduce_claims(lab, list(map(catalog.get_definition, names)), pair_sets, directory, is_quick_run)


def test_vae_option_applies_to_measurements_and_is_reported(tmp_path):
    run_command(*QUICK_ARGUMENTS, "--model=compact", "--vae=distilled", "-o", tmp_path)
    assert "vae distilled" in (tmp_path / "quick" / "report.md").read_text()
    with pytest.raises(StylelabError, match="vae must be"):
        run_command(*QUICK_ARGUMENTS, "--vae=fast", "-o", tmp_path)


def test_full_pair_sets_have_40_pairs_and_a_40_by_20_grid():
    pair_sets = create_evaluation_pair_sets()
    assert {name: len(set(pairs)) for name, pairs in pair_sets.items()} == {
        "pairs": 40,
        "grid": 800,
        "animals": 40,
        "portraits": 40,
        "translations": 30,
    }
    assert len({style for _, style in pair_sets["grid"]}) == 20
    assert create_evaluation_pair_sets(use_grid=False)["grid"] == evaluation_set.PAIRS


def test_each_configuration_and_inversion_is_computed_once(lab, tmp_path, monkeypatch):
    inversion_counts, predict_noise = Counter(), lab.model.predict_noise

    def count_inversion_passes(z, timestep, conditions, record=(), *arguments, **options):
        if record:
            inversion_counts[hash_tensor(z), timestep.t] += 1
        return predict_noise(z, timestep, conditions, record, *arguments, **options)

    monkeypatch.setattr(lab.model, "predict_noise", count_inversion_passes)
    # Six conditions, of which two are the default. It records more layers than those that are listed before it.
    run_claims(lab, tmp_path, "content-injection", "attention-injection", "attention-layers")
    assert lab.scorer.call_count == 5
    assert set(inversion_counts.values()) == {1}


def test_image_is_scored_once_for_only_the_metrics_that_claims_read(lab, tmp_path):
    run_claims(lab, tmp_path, "alpha-style", "alpha-content")
    assert (lab.scorer.call_count, lab.scorer.role_counts) == (2, {"style_loss": 2, "content_distance": 2})


def test_later_run_adds_missing_metric_to_stored_measurement(lab, tmp_path):
    for name in ("alpha-style", "alpha-content", "alpha-style"):
        run_claims(lab, tmp_path, name)
    assert lab.scorer.role_counts == {"style_loss": 2, "content_distance": 2}


def test_models_with_equal_vae_encode_each_image_once(lab, tmp_path, monkeypatch):
    models, encoded_images = [lab.model, load_model(CHECKPOINT, device="cpu")], []
    with torch.no_grad():
        models[1].unet.conv_out.bias += 1
    encode = Autoencoder.encode

    def record_encoding(autoencoder, pixels):
        if pixels.shape != PROBE_IMAGE_SHAPE:
            encoded_images.append(hash_tensor(pixels))
        return encode(autoencoder, pixels)

    monkeypatch.setattr(Autoencoder, "encode", record_encoding)
    conditions = tuple(catalog.Condition(str(index), {"model": model}) for index, model in enumerate(models))
    definition = catalog.get_definition("alpha-style")._replace(conditions=conditions)
    findings, _ = reproduce_claims(lab, [definition], ONE_PAIR_SETS, tmp_path, True)
    assert len(encoded_images) == len(set(encoded_images)) == 2
    assert findings.claims[0].higher != findings.claims[0].lower


def test_interrupted_run_resumes_and_matches_notebook(lab, tmp_path, monkeypatch):
    stylize = lab.stylize

    def stylize_until_interrupted(*pair, **overrides):
        if lab.scorer.call_count == 3:
            raise KeyboardInterrupt
        return stylize(*pair, **overrides)

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(lab, "stylize", stylize_until_interrupted)
        run_claims(lab, tmp_path, "alpha-style", pair_sets=PAIR_SETS)
    next((tmp_path / ".measurements").glob("*.json")).write_text("{")
    findings, _ = run_claims(lab, tmp_path, "alpha-style", pair_sets=PAIR_SETS)
    assert lab.scorer.call_count == 4 + 1  # the corrupt measurement is repeated
    monkeypatch.setenv(profiles.FIGURES_VARIABLE, str(tmp_path))
    lab.pairs = list(PAIR_SETS["pairs"])
    assert findings.claims == [lab.reproduce_claim("alpha-style")] == read_claims(tmp_path / "quick" / "claims")


def test_measurement_key_depends_on_settings_weights_images_and_metrics(lab, monkeypatch):
    def get_key(pair=PAIR_SETS["pairs"][0], **overrides):
        evaluator = ClaimEvaluator(lab, MeasurementStore())
        return evaluator.plan_condition(catalog.Condition("label", overrides), "style_loss", [pair])[0].key

    keys = [get_key(), get_key(alpha=0.5), get_key(PAIR_SETS["pairs"][1])]
    assert get_key(alpha=0.2) == keys[0]
    lab.scorer.labels["style_loss"] = "another network"
    keys.append(get_key())
    monkeypatch.setattr(lab.model, "compute_weights_hash", lambda: "other weights")
    assert len({*keys, get_key()}) == 5


def test_text_claims_compare_each_condition_with_its_text(lab, tmp_path, monkeypatch):
    class MeanColorScorer:
        def compute_similarity(self, image, text):
            return len(text) * (1 + compute_pixel_error(image, Image.new("RGB", image.size)))

    monkeypatch.setattr(claim_metrics, "ClipTextScorer", MeanColorScorer)
    findings, _ = run_claims(lab, tmp_path, "editing-expression", "editing-layout")
    expression_claim, layout_claim = findings.claims
    expected_gains = [high / low for high, low in zip(expression_claim.higher, expression_claim.lower, strict=True)]
    assert layout_claim.higher == pytest.approx(expected_gains)
    assert 1 not in expected_gains
    assert {content for content, _ in layout_claim.pair_names} <= set(evaluation_set.PORTRAIT_NAMES)


def test_quick_run_keeps_full_report(lab, tmp_path):
    _, full_path = run_claims(lab, tmp_path, "alpha-style", is_quick_run=False)
    full_page = full_path.read_text("utf-8")
    _, quick_path = run_claims(lab, tmp_path, "alpha-style")
    assert full_path.read_text("utf-8") == full_page
    assert "quick run" not in full_page.lower()
    assert "This is a quick run" in quick_path.read_text("utf-8")
    assert lab.scorer.call_count == 2


def test_baseline_results_are_scored_and_their_name_stays_text(lab, tmp_path):
    name = "<script>$x$ *a* | b"
    for content, style in PAIR_SETS["grid"]:
        lab.load_image(content).save(tmp_path / f"{content[-2:]}_stylized_{style[-2:]}.png")
    definitions = reproduce._define_baseline_claims([f"{name}={tmp_path}"], PAIR_SETS["grid"])
    pattern = tmp_path / "{content}_*_{style}.png"
    assert reproduce._define_baseline_claims([f"{name}={pattern}"], PAIR_SETS["grid"]) == definitions
    findings, html_path = reproduce_claims(lab, definitions, PAIR_SETS, tmp_path / "output", True)
    assert findings.claims[1].higher == [0, 0]  # each result is its content image
    page, markdown = html_path.read_text("utf-8"), html_path.with_suffix(".md").read_text("utf-8")
    assert "<script>" not in page + markdown
    assert "content than &lt;script&gt;$x$ *a* | b" in page
    assert r"content than \<script\>\$x\$ \*a\* \| b" in markdown
    assert "quoted from the paper" in page
    assert "measured on checkpoint: means of 2 pairs" in page
    assert "vgg19-losses could not be loaded" in page
    assert {source[:11] for source in re.findall(r'src="(.*?)"', page)} == {"data:image/"}
    image_paths = re.findall(r"\]\((figures/.*?)\)", markdown)
    assert len(image_paths) == page.count("<img") == 3
    assert all((html_path.parent / path).is_file() for path in image_paths)


def test_report_counts_verdicts_and_gives_sample_size_of_unclear_claim(tmp_path):
    def create_claim(statement, effect, std):
        higher = [math.exp(effect + std * (-1) ** index) for index in range(40)]
        return Claim.from_groups("Fig. 1", statement, "loss", {"a": higher, "b": [1] * 40}, "setup", ["compact"])

    claims = [create_claim(*fields) for fields in (("a", 1, 0.1), ("b", -1, 0.1), ("c", 0, 0.01), ("d", 0.1, 0.3))]
    page = report.write_report(report.Findings("compact", False, claims), tmp_path).read_text("utf-8")
    assert "Of 4 measured claims: holds 1, fails 1, no effect 1, unclear 1." in page
    assert re.findall(r"needs about (\d+) pairs, instead of 40", page) == ["168"]  # the normal approximation gives 162
    assert "no evidence about the paper" in page
    assert "<b>Caveat:</b> The paper&#x27;s table has no method named StyleID." in page
    report.write_report(report.Findings("compact", False, claims[:1]), tmp_path)
    assert read_claims(tmp_path / "claims") == claims[:1]
    assert len(list(tmp_path.glob(".replaced/*/claims/*.json"))) == 3


@pytest.mark.parametrize(
    ("argument", "message"),
    [
        ("--pairs=41", "--pairs must be from 2 to 40, not 41"),
        ("--claims=alpha", "unknown claim 'alpha'"),
        ("--size=5", "size must be"),
        ("--metrics=color", "metrics must be among"),
        ("--profile=large", "must be one of paper, compact"),
        ("--votes=missing.csv", "is not a file"),
        ("--bapps=.", "must contain train/SUBSET/judge"),
        ("--results=StyTr2", "must be NAME=DIRECTORY"),
        ("--results=styleid=.", "clash"),
        (f"--results=StyTr2={evaluation_set.STYLE_DIRECTORY}", "has no result for content 'content-01'"),
    ],
    ids=lambda value: value[:16],
)
def test_invalid_option_is_rejected_before_writing(tmp_path, argument, message):
    with pytest.raises(StylelabError, match=message):
        run_command("-o", tmp_path / "output", argument)
    assert not (tmp_path / "output").exists()


def test_process_measures_only_its_content_images(lab, monkeypatch):
    second_process = SimpleNamespace(process_index=1, num_processes=2, is_main_process=False)
    monkeypatch.setattr(runner, "get_process_state", lambda: second_process)
    evaluator = ClaimEvaluator(lab, MeasurementStore())
    measurements = evaluator.plan_condition(catalog.LATENT_ADAIN, "style_loss", evaluation_set.PAIRS[:3])
    runner._run_local_measurements(evaluator, measurements)
    assert list(map(evaluator.is_stored, measurements)) == [False, True, False]


def test_two_processes_match_one(tmp_path, capsys):
    run_command("-o", tmp_path / "one", *QUICK_ARGUMENTS)
    assert "Quick run on checkpoint. Of 1 measured claims" in capsys.readouterr().out
    run_in_two_processes("reproduce", "-o", tmp_path / "two", *QUICK_ARGUMENTS)
    (expected,), (claim,) = (read_claims(tmp_path / name / "quick" / "claims") for name in ("one", "two"))
    assert [*claim.higher, *claim.lower] == pytest.approx([*expected.higher, *expected.lower], rel=1e-3)


def test_notebook_prefers_custom_report_to_committed_one(tmp_path, monkeypatch):
    monkeypatch.setenv(profiles.FIGURES_VARIABLE, str(tmp_path))
    monkeypatch.setattr(report_view, "COMMITTED_REPORT_PATH", tmp_path / "committed.html")
    profile = Lab("ci").profile
    assert "has no full report" in report_view.find_report(profile)._repr_html_()
    (tmp_path / "committed.html").write_text("<p>committed</p>")
    assert "<p>committed</p>" in report_view.find_report(profile)._repr_html_()
    profile.report_directory.mkdir(parents=True)
    (profile.report_directory / "report.html").write_text("<p>custom</p>")
    assert "<p>custom</p>" in report_view.find_report(profile)._repr_html_()
