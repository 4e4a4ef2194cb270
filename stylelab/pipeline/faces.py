"""Keeps small faces recognizable, whose eyes and mouth are no larger than a brush stroke."""

from typing import NamedTuple

import numpy as np
import torch
from cachetools import LRUCache, cached
from PIL import Image
from skimage import data, feature
from torch import Tensor

from stylelab.engine.color_transfer import compute_luma
from stylelab.engine.tensors import to_tensor
from stylelab.pipeline.postprocessing import blur
from stylelab.utils.image_io import hash_image

DETECTION_SIZE = 384  # the longer edge in pixels
DETECTOR_WINDOW = 24
DETECTOR_SCALE_STEP = 1.15
MIN_OVERLAPPING_DETECTIONS = 4
CACHED_IMAGE_COUNT = 64

# The weight of the content's detail falls from its maximum to 0 between these face widths in pixels.
SMALL_FACE_WIDTH, LARGE_FACE_WIDTH = 64, 256
MAX_DETAIL_WEIGHT = 0.65
MASK_RADIUS = 0.75  # in face widths
FEATURE_RESOLUTION = 6  # the argument of `blur` that removes the eyes, nose and mouth from a crop
MIN_FEATURE_CONTRAST = 0.06  # a false detection in a flat region has a lower RMS contrast


class Face(NamedTuple):
    """The center and width of a face, in pixels."""

    x: float
    y: float
    width: float


@cached(LRUCache(CACHED_IMAGE_COUNT), key=hash_image)
def detect_faces(image: Image.Image) -> list[Face]:
    """Return the upright, roughly frontal faces in `image`, by scikit-image's LBP cascade."""
    thumbnail = image.convert("L")
    thumbnail.thumbnail((DETECTION_SIZE, DETECTION_SIZE))
    if min(thumbnail.size) < DETECTOR_WINDOW:
        return []
    boxes = feature.Cascade(data.lbp_frontal_face_cascade_filename()).detect_multi_scale(
        np.asarray(thumbnail),
        scale_factor=DETECTOR_SCALE_STEP,
        step_ratio=1,
        min_size=(DETECTOR_WINDOW, DETECTOR_WINDOW),
        max_size=(thumbnail.height, thumbnail.width),
        min_neighbor_number=MIN_OVERLAPPING_DETECTIONS,
    )
    scale = image.width / thumbnail.width
    return [
        Face(scale * (box["c"] + box["width"] / 2), scale * (box["r"] + box["height"] / 2), scale * box["width"])
        for box in boxes
    ]


def restore_faces(stylized: Tensor, content: Image.Image) -> Tensor:
    """Interpolate the detail of each small face toward the content's luma, in place. The colors stay the style's.

    Args:
        stylized: 1 x 3 x height x width, from -1 to 1.
        content: The content image, of the same size.
    """
    for face in detect_faces(content):
        if face.width >= LARGE_FACE_WIDTH:
            continue
        radius = MASK_RADIUS * face.width
        left, right = max(round(face.x - radius), 0), min(round(face.x + radius), content.width)
        top, bottom = max(round(face.y - radius), 0), min(round(face.y + radius), content.height)
        stylized_crop = stylized[..., top:bottom, left:right]
        content_luma = compute_luma(to_tensor(content.crop((left, top, right, bottom))))
        stylized_detail, content_detail = (x - blur(x, FEATURE_RESOLUTION) for x in (stylized_crop, content_luma))

        distance = torch.hypot(torch.arange(left, right) - face.x, torch.arange(top, bottom)[:, None] - face.y)
        mask = (1 - (distance / radius) ** 4).relu()
        size_weight = min((LARGE_FACE_WIDTH - face.width) / (LARGE_FACE_WIDTH - SMALL_FACE_WIDTH), 1)
        contrast_weight = ((mask * content_detail).square().mean() / MIN_FEATURE_CONTRAST**2).clamp(max=1)
        weight = MAX_DETAIL_WEIGHT * size_weight * contrast_weight * mask
        stylized_crop += weight * (content_detail - stylized_detail)
    return stylized
