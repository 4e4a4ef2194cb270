"""The benchmarks' input images."""

from pathlib import Path

from PIL import Image

from stylelab import samples
from stylelab.samples.evaluation_set import CONTENT_PATHS, STYLE_PATHS
from stylelab.utils import image_io


def read_square_sample(name: str, size: int) -> Image.Image:
    """Return the sample image `name`, cropped and resized to `size` x `size` pixels."""
    return image_io.crop_square(image_io.read_image(samples.get_path(name)), size)


def get_grid_paths(content_count: int, style_count: int) -> tuple[list[Path], list[Path]]:
    """Return the first `content_count` content images and `style_count` style images of the evaluation set."""
    return list(CONTENT_PATHS.values())[:content_count], list(STYLE_PATHS.values())[:style_count]
