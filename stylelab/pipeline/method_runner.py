"""Calls a method on a content image and its styles, and validates what it returns."""

from collections.abc import Sequence
from functools import partial
from typing import Any, NamedTuple

from PIL import Image
from torch import Tensor

from stylelab.engine import tiles
from stylelab.engine.progress import Callback
from stylelab.engine.statistics import compute_weighted_mean
from stylelab.engine.tensors import to_tensor
from stylelab.errors import SettingError
from stylelab.methods.job import Job, LoopRunner, TileCursor
from stylelab.models.base import Model
from stylelab.pipeline.multi_style import run_style_mixture
from stylelab.pipeline.settings import Settings
from stylelab.utils import image_io


class Latent(NamedTuple):
    """A method's output in latent space: 1 x 4 x ceil(height / 8) x ceil(width / 8)."""

    tensor: Tensor


class Pixels(NamedTuple):
    """A method's output in pixel space: 1 x 3 x height x width from -1 to 1, possibly padded to multiples of 8."""

    tensor: Tensor


def run_method(
    model: Model,
    settings: Settings,
    content: Image.Image,
    styles: Sequence[Image.Image],
    weights: Sequence[float],
    callback: Callback | None = None,
    progress_callback: Callback | None = None,
) -> Latent | Pixels:
    """Return the output of the method of `settings` for resized images, with the styles mixed by `weights`.

    `Job` describes the two callbacks.

    Raises:
        SettingError: If the method returns neither a latent nor an image of the content's size.
        NotFiniteError: If its output contains NaN or Inf.
    """
    function, cursor = settings.definition.function, TileCursor(content)
    latent_shape = 1, tiles.LATENT_CHANNELS, cursor.full_tile.height, cursor.full_tile.width

    def run_style(style: Image.Image, run_loop: LoopRunner) -> Tensor:
        job = Job(
            model,
            content.copy(),  # a method may draw on its images
            style.copy(),
            **settings.job_arguments,
            callback=callback,
            progress_callback=progress_callback,
            cursor=cursor,
            run_loop=run_loop,
        )
        output = _validate_output(function(job, **settings.method_arguments), settings.method, content, latent_shape)
        return model.check_finite(output.detach().to(model.device).float(), "the method's output")

    def mix_styles() -> Tensor:
        outputs = run_style_mixture([partial(run_style, style) for style in styles], weights, model)
        return compute_weighted_mean(outputs, weights)

    # User code is never cached, since it may edit the model or read files at any line.
    # The weight files of a method's own network have no probe.
    is_cacheable = settings.is_built_in and settings.definition.traits.hash_weights is None
    if is_cacheable and model.memory.is_active(*model.probes):
        code = getattr(function, "func", function).__code__  # IPython's autoreload replaces it
        arguments = settings.method_arguments | settings.job_arguments
        key = "method", code, *arguments.items(), *map(image_io.hash_image, [content, *styles]), *weights
        output = model.memory.get_or_compute(model.probes, key, mix_styles, is_large=True)
    else:
        output = mix_styles()
    return Latent(output) if output.shape == latent_shape else Pixels(output)


def _validate_output(output: Any, method_name: str, content: Image.Image, latent_shape: tuple[int, ...]) -> Tensor:
    if isinstance(output, Image.Image):
        output = to_tensor(image_io.read_image(output))
    padded_size = (tiles.VAE_SCALE_FACTOR * length for length in latent_shape[2:])
    pixel_shapes = (1, tiles.IMAGE_CHANNELS, content.height, content.width), (1, tiles.IMAGE_CHANNELS, *padded_size)
    if not isinstance(output, Tensor) or output.shape not in (latent_shape, *pixel_shapes):
        actual = f"the shape {tuple(output.shape)}" if isinstance(output, Tensor) else type(output).__name__
        raise SettingError(
            f"the method {method_name} must return a latent of the shape {latent_shape}, "
            f"or an image of {content.width} x {content.height} px, not {actual}"
        )
    return output
