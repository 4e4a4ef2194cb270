"""The interface between a loss and the trainer, and the random sampling that all losses use."""

from typing import Any

import torch
from torch import Tensor, nn

from stylelab.engine.tiles import Tile
from stylelab.training.data.views import CONTENT_INDEX

# Rollouts draw their step count from this half-open range, so that the network does not overfit to one schedule.
ROLLOUT_STEP_RANGE = (10, 26)
# Early in training, the predicted x0 can diverge under guidance. Real latents stay well inside this bound.
MAX_PREDICTED_X0 = 6.0
TRAIN_TIMESTEP_COUNT = 1000
TIMESTEP_SKEW = 1.15


class Objective(nn.Module):
    """A loss with its data: `forward(batch_size)` samples a batch and returns the scalar loss of `network`.

    Args:
        network: The network to train.
        latents: The encoded views, views x 2 (target, content) x 4 x height x width.
        is_content: A boolean mask of the views of content images.
        crop_size: The size of the training crops in latent pixels; by default, that of the views.
    """

    step = 0  # the index of the current optimizer step, which the trainer sets

    def __init__(self, network: Any, latents: Tensor, is_content: Tensor, crop_size: int | None = None) -> None:
        super().__init__()
        self.network, self.latents, self.device = network, latents, latents.device
        self.crop_size = crop_size or latents.shape[-1]
        # Without content images, the smoothed style images serve as content.
        self.content_indices = (is_content if is_content.any() else ~is_content).nonzero().flatten().to(self.device)

    def refresh_replay_buffer(self, batch_size: int) -> None:
        """Generate new rollouts, if the loss trains on them. The trainer calls it periodically, without gradients."""

    def sample_indices(self, stop: int, count: int) -> Tensor:
        """Return `count` uniform integers from 0 to `stop` - 1."""
        return torch.randint(stop, (count,), device=self.device)

    def sample_bernoulli(self, probability: float, count: int) -> Tensor:
        """Return `count` booleans, each true with `probability`."""
        return torch.rand(count, device=self.device) < probability

    def sample_uniform(self, low: float, high: float, count: int) -> Tensor:
        """Return `count` uniform values from `low` to `high`."""
        return torch.empty(count, device=self.device).uniform_(low, high)

    def sample_timesteps(self, count: int) -> Tensor:
        """Return `count` timesteps, skewed toward low noise, where texture is generated."""
        fractions = self.sample_uniform(0, 1, count) ** TIMESTEP_SKEW
        return (fractions * TRAIN_TIMESTEP_COUNT).long().clamp(max=TRAIN_TIMESTEP_COUNT - 1)

    def sample_content_latents(self, count: int) -> Tensor:
        """Return the latents of random content images, count x 4 x height x width."""
        indices = self.content_indices[self.sample_indices(len(self.content_indices), count)]
        return self.latents[indices, CONTENT_INDEX].float()


def sample_tile(map_size: int, tile_size: int) -> Tile:
    """Return a square tile at a random position in a square map."""
    top, left = torch.randint(map_size - tile_size + 1, (2,)).tolist()
    return Tile(top, left, tile_size, tile_size)


def crop_randomly(latents: Tensor, size: int) -> Tensor:
    """Return a random `size` x `size` crop of square `latents`, at the same position for the whole batch."""
    return sample_tile(latents.shape[-1], size).crop(latents)


def unsqueeze_to_4d(values: Tensor) -> Tensor:
    """Reshape one value per sample to batch x 1 x 1 x 1, which broadcasts against latents."""
    return values.view(-1, 1, 1, 1)


def select_samples[Batch: tuple](batch: Batch, index: Tensor | slice) -> Batch:
    """Index the first dimension of every tensor in the named tuple `batch`."""
    return type(batch)(*(field[index] for field in batch))


def concatenate_batches[Batch: tuple](*batches: Batch) -> Batch:
    """Concatenate named tuples of tensors, field by field, along the first dimension."""
    return type(batches[0])(*map(torch.cat, zip(*batches, strict=True)))
