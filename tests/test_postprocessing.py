"""The guided preset's corrections of faces and of low contrast."""

import pytest
import torch
from PIL import Image

from stylelab import samples
from stylelab.engine.color_transfer import compute_luma
from stylelab.engine.tensors import to_tensor
from stylelab.pipeline import faces
from stylelab.pipeline.faces import Face, detect_faces, restore_faces
from stylelab.pipeline.postprocessing import MAX_CONTRAST_GAIN, MIN_CONTRAST_FRACTION, limit_contrast_loss
from stylelab.utils import image_io

ASTRONAUT, HARVEST = (
    image_io.crop_square(image_io.read_image(samples.get_path(name)), 256) for name in ("astronaut", "harvest")
)
FACE_REGION = ..., slice(42, 80), slice(96, 130)


def correlate_faces(pixels):
    lumas = [compute_luma(x)[FACE_REGION].flatten() for x in (pixels, to_tensor(ASTRONAUT))]
    return torch.corrcoef(torch.stack(lumas))[0, 1]


@pytest.mark.parametrize("scale", [1, 3])
def test_detect_faces_returns_image_coordinates(scale):
    detections = detect_faces(ASTRONAUT.resize((256 * scale, 256 * scale)))
    assert any(face == pytest.approx((112 * scale, 58 * scale, 48 * scale), abs=8 * scale) for face in detections)


@pytest.mark.parametrize("size", [(1, 1), (20, 300), (4000, 2)])
def test_detect_faces_accepts_image_smaller_than_window(size):
    assert detect_faces(Image.new("RGB", size)) == []


def test_restore_faces_changes_only_face():
    stylized = to_tensor(HARVEST)
    restored = restore_faces(stylized.clone(), ASTRONAUT)
    assert correlate_faces(stylized) < 0.4 < 0.6 < correlate_faces(restored)
    assert torch.equal(restored[..., :60], stylized[..., :60])


@pytest.mark.parametrize(
    ("content", "face"),
    [(Image.new("RGB", (256, 256), "gray"), Face(5.0, 250.0, 40.0)), (ASTRONAUT, Face(128, 128, 256))],
)
def test_restore_faces_skips_flat_region_and_large_face(content, face, monkeypatch):
    monkeypatch.setattr(faces, "detect_faces", lambda image: [face])
    torch.testing.assert_close(restore_faces(to_tensor(HARVEST), content), to_tensor(HARVEST))


@pytest.mark.parametrize(
    ("contrast", "expected_contrast"), [(0, 0), (0.1, 0.1 * MAX_CONTRAST_GAIN), (0.5, MIN_CONTRAST_FRACTION), (1, 1)]
)
def test_limit_contrast_loss_keeps_mean_color(contrast, expected_contrast):
    content = to_tensor(ASTRONAUT)
    mean = content.mean((2, 3), keepdim=True)
    actual = limit_contrast_loss(mean.lerp(content, contrast), content)
    torch.testing.assert_close(actual, mean.lerp(content, expected_contrast), atol=1e-3, rtol=0)
