"""Gatys, Ecker and Bethge (2016): match the content's VGG features and the style's Gram matrices, in pixel space."""

from functools import cache, partial
from typing import Annotated

import torch
import torch.nn.functional as F
from torch import Tensor

from stylelab.engine.tiles import Tile
from stylelab.methods.job import Job
from stylelab.methods.registry import traits
from stylelab.models.devices import freeze_on_device
from stylelab.models.networks.backbones import VggLayers
from stylelab.utils.parameters import Range

CONTENT_LAYER = "conv4_2"
STYLE_LAYERS = ("conv1_1", "conv2_1", "conv3_1", "conv4_1", "conv5_1")
# For Adam. The paper's L-BFGS can diverge without a line search, which doubles its cost.
LEARNING_RATE = 0.05


def compute_gram_matrix(features: Tensor) -> Tensor:
    """Return Eq. 3 for 1 x channels x height x width `features`, divided by their area so that any sizes compare."""
    flattened = features[0].flatten(1)
    return flattened @ flattened.T / flattened.shape[1]


@cache
def _load_vgg(device: torch.device) -> VggLayers:
    return freeze_on_device(VggLayers(), device, torch.float32)


@traits(samples=False)
def gatys(
    job: Job,
    style_weight: Annotated[float, Range(0, 1e6, slider_high=200)] = 30.0,
    steps: Annotated[int, Range(1, 5000, slider_high=300)] = 60,
) -> Tensor:
    """Minimize Eq. 7 over the pixels, starting from the content. This uses VGG-16; the paper uses VGG-19.

    style_weight: beta / alpha, the weight of the mean style loss relative to the mean content loss
    steps: number of Adam steps
    """
    vgg = _load_vgg(job.model.device)
    content, style = job.pixels(job.content), job.pixels(job.style)
    style_grams = {layer: compute_gram_matrix(features) for layer, features in vgg(style, STYLE_LAYERS).items()}

    @cache
    def get_content_features(tile: Tile) -> Tensor:
        """`tile` is only the cache key: `job.crop` follows the current tile."""
        return vgg(job.crop(content), [CONTENT_LAYER])[CONTENT_LAYER]

    def compute_loss(x: Tensor, step: int) -> Tensor:
        features = vgg(x, [CONTENT_LAYER, *STYLE_LAYERS])
        content_loss = F.mse_loss(features[CONTENT_LAYER], get_content_features(job.window)) / 2  # Eq. 1
        layer_losses = [
            F.mse_loss(compute_gram_matrix(features[layer]), style_grams[layer]) / 4  # Eq. 4
            for layer in STYLE_LAYERS
        ]
        style_loss = torch.stack(layer_losses).mean()  # Eq. 5
        return content_loss + style_weight * style_loss  # Eq. 7

    return job.minimise(compute_loss, content, steps, partial(torch.optim.Adam, lr=LEARNING_RATE))
