"""Confidence intervals, verdicts and the scorecard."""

import json
from dataclasses import asdict, replace
from pathlib import Path

import numpy as np
import pytest
from conftest import compute_pixel_error
from PIL import ImageOps

from stylelab.analysis.claims.catalog import CATALOG, GRID, RELEASED_STATEMENTS, Condition, define_table_1_claims
from stylelab.analysis.claims.intervals import compute_margin
from stylelab.analysis.claims.verdicts import Claim, build_scorecard, delete_claims, read_claims
from stylelab.errors import SettingError
from stylelab.notebook import Lab, profiles
from stylelab.notebook.dual_study import FAILURE_MODES

NOTEBOOK_DIRECTORY = Path(__file__).parent.parent / "notebooks"


@pytest.mark.parametrize("shape", [(2, 2), (5, 5), (3, 12), (1, 6), (40, 20)])
@pytest.mark.parametrize("stds", [(1, 1, 1), (1, 0, 0.2), (0, 1, 0.2), (1, 1, 0), (0, 0, 1)])
def test_margin_covers_true_mean(shape, stds):
    rng, (content_count, style_count), (content_std, style_std, pair_std) = np.random.default_rng(0), shape, stds
    covered_count, trial_count = 0, 400
    for _ in range(trial_count):
        # With one content, the interval is conditional on that content.
        content_effects = rng.normal(0, content_std, (content_count, 1)) if content_count > 1 else 0
        values = content_effects + rng.normal(0, style_std, style_count) + rng.normal(0, pair_std, shape)
        covered_count += abs(values.mean()) <= compute_margin(values)
    assert covered_count / trial_count > 0.95 - 2.5 * (0.95 * 0.05 / trial_count) ** 0.5


def test_margin_is_tight_when_only_contents_vary():
    effects = np.random.default_rng(0).normal(size=(30, 1))
    assert compute_margin(effects.repeat(20, 1)) == pytest.approx(1.96 * effects.std() / 30**0.5, rel=0.1)


def create_claim(differences, source="Fig. 1", statement="<b>claim</b>", **fields):
    lower = [2.32] * len(differences)
    higher = list(np.add(lower, differences))
    return Claim(source, statement, "loss", higher, lower, "a model", {"torch": "2"}, **fields)


@pytest.mark.parametrize(
    ("differences", "expected_verdict"),
    [
        ([1.0, 1.01, 0.99, 1], "holds"),
        ([-1.0, -1.01, -0.99, -1], "fails"),
        ([3, -1, 1], "unclear"),
        ([0.02, 0.021, 0.019, 0.02], "no effect"),
        ([0, 0, 0], "no effect"),
        ([5], "unclear"),
    ],
)
def test_scorecard_reports_verdict_of_saved_claim(tmp_path, differences, expected_verdict):
    claim = create_claim(differences, sides=["alpha 0", "alpha 1"], pictures=["cat + harvest"], date="2030-01-02")
    claim.save(tmp_path)
    scorecard, setups = build_scorecard(read_claims(tmp_path))
    row = scorecard.loc["Fig. 1"]
    assert (row["verdict"], row["date"], list(setups["images"])) == (expected_verdict, "2030-01-02", ["cat + harvest"])
    assert "for alpha 0, against 2.32 for alpha 1" in row["evidence"]
    assert "&lt;b&gt;claim" in claim._repr_html_()


def test_scorecard_applies_holm_correction():
    claim = create_claim([0.3, 1.0, 0.5, 1.4, 0.4, 0.9])
    assert (claim.verdict, build_scorecard([claim])[0].loc["Fig. 1", "verdict"]) == ("holds", "unclear")
    decisive_claims = [create_claim([1.0, 1.01, 0.99, 1], "Fig. 2", f"claim {index}") for index in range(40)]
    assert build_scorecard([claim, *decisive_claims])[0].loc["Fig. 1", "verdict"] == "holds"


def test_evidence_gives_effect_interval_and_agreeing_pairs():
    claim = Claim("Fig. 1", "claim", "loss", [2, 40, 1], [1, 10, 1], "a model", {})
    assert claim.evidence.endswith("Effect +100.0% (95% interval -64.3% to above +900%); 2 of 3 pairs agree")
    assert "one pair gives no interval" in create_claim([1]).evidence


def test_verdict_treats_grid_pairs_as_dependent():
    claim = create_claim(np.repeat([0.2, 2.0], 10))
    assert (claim.verdict, replace(claim, grid_rows=2).verdict) == ("holds", "unclear")
    assert (
        replace(claim, pair_names=[(f"content {index}", f"style {index // 10}") for index in range(20)]).verdict
        == "unclear"
    )


def test_scorecard_lists_whole_catalog_and_omits_deleted_claims(tmp_path):
    statement = "DiffuseST is more similar to the style than StyTr2"
    create_claim([1.0, 1.01, 0.99, 1], "DiffuseST Table 1", statement).save(tmp_path)
    scorecard = build_scorecard(read_claims(tmp_path))[0]
    assert scorecard["verdict"].value_counts().to_dict() == {"not run": len(CATALOG) - 1, "holds": 1}
    assert scorecard.set_index("claim").loc[statement, ["notebook", "run"]].tolist() == ["07", "quick"]
    delete_claims(tmp_path, "DiffuseST Table 1")
    assert set(build_scorecard(read_claims(tmp_path))[0]["verdict"]) == {"not run"}


def test_catalog_names_and_file_names_are_unique(tmp_path):
    paths = {create_claim([1], definition.source, definition.statement).get_path(tmp_path) for definition in CATALOG}
    assert len(paths) == len({definition.name for definition in CATALOG}) == len(CATALOG)


@pytest.mark.parametrize("definition", [item for item in CATALOG if item.metric], ids=lambda item: item.name)
def test_notebook_reproduces_its_claim(definition):
    (path,) = NOTEBOOK_DIRECTORY.glob(f"{definition.notebook}_*.ipynb")
    cells = json.loads(path.read_text("utf-8"))["cells"]
    code_cells = ["".join(cell["source"]) for cell in cells if cell["cell_type"] == "code"]
    if definition.pair_set == GRID:
        expected_fragments = ["record_comparison_claims("]
    else:
        reference = "FAILURE_MODES" if definition.name in FAILURE_MODES else f'"{definition.name}"'
        expected_fragments = ["lab.reproduce_claim(", reference]
    assert any(all(fragment in code for fragment in expected_fragments) for code in code_cells)


@pytest.mark.parametrize(("method", "quantifier"), [("StyTr2", "more"), ("StyleID", "more"), ("CAP-VSTNet", "less")])
def test_table_1_content_claim_follows_quoted_lpips(method, quantifier):
    _, definition = define_table_1_claims(Condition(method, {}))
    assert definition.statement == f"DiffuseST keeps {quantifier} content than {method}"
    assert definition.conditions[0].label == (method if quantifier == "more" else "DiffuseST")


@pytest.mark.parametrize(("model", "standing"), [("compact", "illustration"), ("blip-diffusion", "evidence")])
def test_standing_is_evidence_only_for_paper_model(model, standing):
    claim = Claim("Fig. 1", "claim", "loss", [1, 2], [0, 0], "a footer", {}, models=[model])
    assert build_scorecard([claim])[0].loc["Fig. 1", "standing"] == standing
    assert ("illustration" in claim._repr_html_()) == (standing == "illustration")


@pytest.mark.parametrize(
    ("setup", "models", "standing"),
    [
        (
            "Model: blip-diffusion, under custom hooks. Method: diffusest. Settings: size 512.",
            ["blip-diffusion"],
            "evidence",
        ),
        ("Model: blip-diffusion. Method: diffusest.", ["blip-diffusion"], "evidence"),
        ("Variants. Model: v1.5 (not the paper's weights). Method: diffusest.", ["v1.5"], "illustration"),
        ("a custom footer", [], "illustration"),
    ],
)
def test_read_claims_migrates_model_from_format_2(tmp_path, setup, models, standing):
    fields = asdict(create_claim([1, 1])) | {"format": 2, "setup": setup}
    del fields["models"]
    (tmp_path / "claim.json").write_text(json.dumps(fields))
    (claim,) = read_claims(tmp_path)
    assert (claim.models, claim.standing) == (models, standing)


@pytest.mark.parametrize(("statement", "released_statement"), RELEASED_STATEMENTS.items())
def test_released_statement_opens_as_current_claim(tmp_path, statement, released_statement):
    (definition,) = (definition for definition in CATALOG if definition.statement == statement)
    create_claim([1, 2, 3], definition.source, released_statement).save(tmp_path)
    scorecard = build_scorecard(read_claims(tmp_path))[0].set_index("claim")
    assert (len(scorecard), scorecard.loc[statement, "run"]) == (len(CATALOG), "quick")
    assert not create_claim([1, 2], definition.source, statement).save(tmp_path)
    assert create_claim([1, 2, 3, 4], definition.source, statement).save(tmp_path)
    assert [len(claim.higher) for claim in read_claims(tmp_path)] == [4]


@pytest.fixture
def lab(tiny_model, tmp_path, monkeypatch):
    monkeypatch.setenv(profiles.FIGURES_VARIABLE, str(tmp_path))
    return Lab("ci", tiny_model)


def test_record_claim_derives_standing_from_models_not_footer(lab, compact_model, monkeypatch):
    def get_saved_standing(**options):
        lab.record_claim("Fig. 1", "claim", "loss", {"a": [1, 2], "b": [0, 0]}, footer="x", **options)
        return read_claims(lab.claims_directory)[0].standing

    assert get_saved_standing() == "illustration"
    monkeypatch.setattr(lab.model, "name", "blip-diffusion")
    assert get_saved_standing() == "evidence"
    assert get_saved_standing(models=[lab.model, compact_model]) == "illustration"


@pytest.mark.parametrize("values_by_label", [{"a": [1]}, {"a": [1, 2], "b": [1]}, {"a": [], "b": []}])
def test_record_claim_rejects_unpaired_values(lab, values_by_label):
    with pytest.raises(SettingError, match="two non-empty sequences of equal length"):
        lab.record_claim("Fig. 1", "claim", "loss", values_by_label)


class PixelScorer:
    """A scorer that loads no network."""

    def __init__(self):
        self.labels = {"content_distance": "mean absolute pixel difference"}

    def __call__(self, result, content, style, roles=None):
        return {"content_distance": compute_pixel_error(result, content)}


def test_evaluate_claim_distinguishes_lambdas_and_stores_both_models(lab, compact_model):
    lab.scorer = PixelScorer()
    inverted = {"method": lambda job: ImageOps.invert(job.content)}
    unchanged = {"method": lambda job: job.content}
    claim = lab.evaluate_claim("Fig. 1", "claim", "content_distance", inverted, unchanged)
    assert claim.sides == ["method <lambda> (first)", "method <lambda> (second)"]
    assert min(claim.higher) > 10
    assert claim.lower == [0, 0]
    claim = lab.evaluate_claim("Fig. 1", "claim", "content_distance", inverted | {"model": compact_model}, unchanged)
    assert claim.models == ["checkpoint", "compact"]


def test_record_claim_rejects_nan(lab):
    with pytest.raises(SettingError, match="loss is NaN or Inf"):
        lab.record_claim("Fig. 1", "claim", "loss", {"a": [1, np.nan], "b": [1, 1]})


def test_quick_run_is_labeled_and_keeps_fuller_evidence(lab, caplog):
    def record_claim(pair_count):
        return lab.record_claim("Fig. 1", "claim", "loss", {"a": np.arange(pair_count) + 2, "b": np.ones(pair_count)})

    assert "Quick run" in record_claim(6)._repr_html_()
    assert "Quick run" not in record_claim(40)._repr_html_()
    assert len(record_claim(1).higher) == 1
    assert [len(claim.higher) for claim in read_claims(lab.claims_directory)] == [40]
    assert "has fuller evidence" in caplog.text


def test_lab_warns_about_omitted_pairs(input_directories, caplog):
    assert len(Lab("ci", None, *input_directories, max_pairs=6).pairs) == 6
    assert not caplog.text
    assert len(Lab("ci", None, *input_directories).pairs) == 2
    assert "2 of the 6 pairs; pass max_pairs=3 to Lab to use every image, or 6 for every pair" in caplog.text
    with pytest.raises(SettingError, match="max_pairs must be a positive integer"):
        Lab("ci", max_pairs=0)


def test_reproduce_claim_matches_evaluate_claim_and_shares_measurements(lab, monkeypatch):
    lab.scorer = PixelScorer()
    expected = lab.evaluate_claim("Fig. 1", "claim", "content_distance", {"alpha": 0.8}, {"alpha": 0})
    claim = lab.reproduce_claim("alpha-content")
    assert (claim.higher, claim.lower, claim.is_quick_run) == (expected.higher, expected.lower, True)
    assert claim.higher != claim.lower
    assert claim in read_claims(lab.claims_directory)
    monkeypatch.setattr(lab, "stylize", None)
    assert lab.reproduce_claim("alpha-content") == claim


def test_reproduce_claim_explains_skipped_claims(lab, compact_model, dual_model):
    lab.scorer = PixelScorer()
    assert lab.reproduce_claim("alpha-style").reason == "needs a metric with the role style_loss, and none is loaded"
    assert Lab("ci", compact_model).reproduce_claim("editing").reason == "needs a text encoder, which compact lacks"
    assert "diffusest does not run on dual-cldm" in Lab("ci", dual_model).reproduce_claim("editing").reason
    with pytest.raises(SettingError, match="unknown claim 'alpha'; expected one of editing"):
        lab.reproduce_claim("alpha")
