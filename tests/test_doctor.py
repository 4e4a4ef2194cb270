"""`stylelab doctor`. Its checks of SDXL and adapters are in test_pipeline_models.py."""

import open_clip
import pytest
from conftest import CHECKPOINT

from stylelab.cli import doctor, main
from stylelab.errors import StylelabError
from stylelab.models.loading.adain_weights import DIRECTORY_VARIABLE

SMALL_VIT_CONFIG = {"patch_size": 32, "width": 64, "layers": 1}
SMALL_TEXT_CONFIG = {"vocab_size": 8, "width": 16, "layers": 1}


@pytest.fixture(autouse=True)
def use_small_runs(monkeypatch):
    monkeypatch.setattr(doctor, "CPU_IMAGE_SIZE", 64)
    monkeypatch.setattr(doctor, "OTHER_METHOD_STEPS", 2)
    monkeypatch.delenv(DIRECTORY_VARIABLE, raising=False)


def get_labels(report, status):
    return [line.split(maxsplit=1)[1].partition(":")[0] for line in report.splitlines() if line.startswith(status)]


def test_doctor_reports_each_check(compact_model, capsys, monkeypatch):
    scorer_class, small_clip = doctor.Scorer, {"vision_cfg": SMALL_VIT_CONFIG, "text_cfg": SMALL_TEXT_CONFIG}
    monkeypatch.setattr(open_clip, "create_model", lambda *_: open_clip.CLIP(embed_dim=16, **small_clip))
    monkeypatch.setattr(doctor, "Scorer", lambda suite, size: scorer_class(suite, size, pretrained=False))
    monkeypatch.setattr(doctor, "load_model", lambda spec: compact_model)
    assert main(["doctor", "--model", "compact"]) == 0
    report = capsys.readouterr().out
    assert get_labels(report, "ok") == [
        "strict loading",
        "paper preset",
        "inversion reconstruction",
        *["styleid", "style-aligned", "attention-distillation", "z-star", "cross-image-attention"],
        "compact metrics",
        "paper metrics",
    ]
    assert get_labels(report, "skip") == [f"adain-vgg ({DIRECTORY_VARIABLE})"]


def test_doctor_skips_model_checks_if_loading_fails(capsys, monkeypatch):
    monkeypatch.setattr(doctor._Checks, "check_metrics", lambda *_: "not under test")
    assert main(["doctor", "--model", "compakt"]) == 2
    report = capsys.readouterr().out
    assert get_labels(report, "FAIL") == ["strict loading"]
    assert get_labels(report, "skip") == ["paper preset", "inversion reconstruction"]
    assert get_labels(report, "ok") == ["compact metrics", "paper metrics"]


def test_check_adain_weights_requires_reconstruction_and_style_colors(monkeypatch):
    checks, images_by_alpha = doctor._Checks(CHECKPOINT), {}
    monkeypatch.setattr(checks, "_stylize_sample", lambda method, alpha: images_by_alpha[alpha])
    images_by_alpha |= {0: checks.content, 1: checks.style}
    assert checks.check_adain_weights().startswith("PSNR")
    for image in (checks.content, checks.style):  # the output ignores one of the inputs
        images_by_alpha |= {0: image, 1: image}
        with pytest.raises(StylelabError, match="expected the content at alpha 0"):
            checks.check_adain_weights()
