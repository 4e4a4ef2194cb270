"""The argument of every method: a model, two images, and inversion, sampling and optimization at any image size."""

import math
import operator
from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import cached_property, partial
from typing import Any

import torch
from PIL import Image, ImageOps
from torch import Tensor

from stylelab.engine import tiles
from stylelab.engine.conditions import (
    Condition,
    are_conditions_equal,
    concatenate_conditions,
    get_condition_tensors,
    hash_condition,
)
from stylelab.engine.hooks import Replacement
from stylelab.engine.inversion import Inverter
from stylelab.engine.optimization import CLEAN_TIMESTEP, OptimizerFactory, minimize_loss
from stylelab.engine.progress import Callback, Phase, Step, combine_callbacks
from stylelab.engine.samplers import LatentEdit, NoisePredictor, Sampler, Trajectory
from stylelab.engine.schedule import Timestep
from stylelab.engine.sites import Site
from stylelab.engine.tensors import create_generator, hash_tensor, to_tensor
from stylelab.errors import SettingError
from stylelab.methods.branch import Branch, BranchFeatures
from stylelab.models.base import Model
from stylelab.models.unet import UNetModel
from stylelab.utils.sampling_options import DDIM, validate_inversion

NO_INJECTION_KEY = "no injection"
# Added to the seed, so that this noise is independent of any that a method draws from the seed itself.
SAMPLING_SEED_OFFSET, INVERSION_SEED_OFFSET = 1, 2

# A noise predictor or a loss.
StepFunction = Callable[..., Tensor]
# Samples or optimizes: maps (step function, start, after_step) to the final tensor.
Loop = Callable[[StepFunction, Tensor, LatentEdit | None], Tensor]
# Calls a loop on its three arguments. With several styles, it first averages each argument over the styles.
LoopRunner = Callable[[Loop, StepFunction, Tensor, LatentEdit | None], Tensor]


class TileCursor:
    """The tile of the content that is being processed. The jobs of one image's styles share a cursor."""

    def __init__(self, content: Image.Image) -> None:
        width, height = (math.ceil(length / tiles.VAE_SCALE_FACTOR) for length in content.size)
        self.full_tile = self.current_tile = tiles.Tile(0, 0, height, width)

    @contextmanager
    def select_tile(self, tile: tiles.Tile) -> Iterator[None]:
        """Make `tile` the current tile inside the block."""
        previous_tile, self.current_tile = self.current_tile, tile
        try:
            yield
        finally:
            self.current_tile = previous_tile


class Job:
    """One content image and one style image, both already resized, and the model to process them with.

    A large image is processed in overlapping tiles. `sample` and `minimise` call the method's function once per tile,
    and the content's branch follows the current tile.

    Args:
        model: A loaded model.
        content: The RGB content image.
        style: The RGB style image.
        steps: The number of sampling steps; by default, the model's.
        solver: "ddim", "angular", "dpm++" or a diffusers scheduler.
        callback: Called after each step. It may edit the step's latent or the model, so it disables caching.
        progress_callback: Called after each step, and must edit nothing.
        cursor: Shared between the jobs of several styles.
        run_loop: Joins the loops of several styles' jobs.
        inversion: "ddim", "fixed-point", "edit-friendly" or a function, as for `invert_latent`.
        seed: Seeds the noise of stochastic sampling and of edit-friendly inversion.
    """

    def __init__(
        self,
        model: Model,
        content: Image.Image,
        style: Image.Image,
        steps: int | None = None,
        solver: Any = DDIM,
        callback: Callback | None = None,
        progress_callback: Callback | None = None,
        cursor: TileCursor | None = None,
        run_loop: LoopRunner = operator.call,
        inversion: Any = DDIM,
        seed: int = 0,
    ) -> None:
        self.model: Any = model  # each method declares the kind of model that it needs
        self.content, self.style = content, style
        self._sampler = Sampler(model.schedule, steps or model.default_steps, solver)
        # A scheduler that evaluates the U-Net between its steps has more timesteps than `steps`.
        self.steps, self.solver = len(self._sampler.timesteps), self._sampler.solver
        self.inversion, self.seed = validate_inversion(inversion), seed
        self._edit_friendly_trajectories: list[Trajectory] = []
        self._content_noise_maps: Sequence[Tensor] = ()
        self.callback, self.report = callback, combine_callbacks(progress_callback, callback)
        self._cursor, self._run_loop = cursor or TileCursor(content), run_loop

    @property
    def levels(self) -> list[Timestep]:
        """The timesteps of sampling, least noisy first."""
        return list(self._sampler.timesteps)

    @property
    def full_tile(self) -> tiles.Tile:
        """The tile that covers the whole content, in latent pixels."""
        return self._cursor.full_tile

    @property
    def window(self) -> tiles.Tile:
        """The current tile, in latent pixels."""
        return self._cursor.current_tile

    @cached_property
    def null_condition(self) -> Condition:
        """The condition of the empty prompt, computed once per job."""
        return self.model.text_condition("")

    def report_progress(self, done: int, total: int, latent: Tensor, timestep: Timestep | None = None) -> None:
        """Report a step of a method's own loop. If the run was cancelled, this raises an exception that ends it.

        Args:
            done: The number of completed steps, from 1 to `total`.
            total: The number of steps in the loop.
            latent: The current latent or pixels, which a widget previews and a callback receives.
            timestep: The timestep of a sampling step; None for an optimization step.
        """
        phase, latent = Phase.OPTIMIZING if timestep is None else Phase.SAMPLING, latent.detach()
        is_pixel_space = latent.shape[1] == tiles.IMAGE_CHANNELS
        self.report(Step(phase, done, total, timestep or CLEAN_TIMESTEP, latent, latent.clone(), "", is_pixel_space))

    def crop(self, x: Tensor) -> Tensor:
        """Return the current tile of `x`, whose last two dimensions are those of the content or of its latent."""
        is_latent_sized = x.shape[-2:] == self.full_tile[2:]
        return self.window.crop(x, 1 if is_latent_sized else tiles.VAE_SCALE_FACTOR)

    def pixels(self, picture: Image.Image) -> Tensor:
        """Return `picture` as 1 x 3 x height x width from -1 to 1 on the model's device, padded to multiples of 8."""
        return tiles.pad_to_latent_grid(to_tensor(picture)).to(self.model.device)

    def aligned(self, picture: Image.Image) -> Image.Image:
        """Return `picture` resized and center-cropped to the content's size, so that their tokens correspond."""
        return ImageOps.fit(picture, self.content.size, Image.Resampling.LANCZOS)

    def invert(
        self,
        picture: Image.Image,
        record: Iterable[Site] = (),
        last: int | None = None,
        condition: Condition | None = None,
    ) -> Branch:
        """Run the job's inversion, which by default is DDIM inversion (Eq. 1).

        Args:
            picture: The RGB image to invert.
            record: The sites whose features the branch provides.
            last: The index in `levels` at which to pause; the branch continues if a later timestep is read.
            condition: The condition of the inversion and of the branch's features; by default, the null condition.

        Raises:
            SettingError: If the model has no U-Net, a site does not exist, or `last` is out of range.
        """
        if not isinstance(self.model, UNetModel):
            raise SettingError(f"inversion needs a model with a diffusers U-Net, and {self.model.name} has none")
        if last is not None and last not in range(self.steps):
            raise SettingError(f"last must be an index from 0 to {self.steps - 1}, not {last!r}")
        subject = "the content" if picture is self.content else "the style" if picture is self.style else "an image"
        generator = create_generator(self.seed + INVERSION_SEED_OFFSET)
        inverter = Inverter(self.model.encode(picture), self._sampler, self.inversion, generator)
        branch = Branch(self, inverter, self.null_condition if condition is None else condition, record, subject)
        branch.invert_to(self.steps - 1 if last is None else last)
        if inverter.trajectory.noise_maps:
            self._edit_friendly_trajectories.append(inverter.trajectory)
            if picture is self.content:
                self._content_noise_maps = inverter.trajectory.noise_maps
        return branch

    def features(self, z: Tensor, level: Timestep, record: Iterable[Site]) -> dict[Site, Tensor]:
        """Return the features at the sites `record` in one unconditional pass. Gradients flow back to `z`."""
        return self.model.predict_noise(z, level, self.null_condition, list(record))[1]

    def noise(
        self,
        z: Tensor,
        level: Timestep,
        replace: Mapping[Site, Replacement] | None = None,
        condition: Condition | None = None,
        negative: Condition | None = None,
        guidance: float = 1.0,
        **unet_arguments: Any,
    ) -> Tensor:
        """Predict the noise with classifier-free guidance: e(negative) + guidance (e(condition) - e(negative)).

        Args:
            z: The noisy latent, 1 x 4 x height x width.
            level: The timestep of `z`.
            replace: The features to inject or edit in both predictions, as for `hooks`.
            condition: From `model.text_condition` or `model.style_condition`; by default, the null condition.
            negative: The same, for the prediction that guidance moves away from.
            guidance: The guidance scale.
            **unet_arguments: Passed to `model.call_unet`: `control_pixels`, for example, or a keyword of the U-Net.

        Returns:
            The noise prediction, with the shape of `z`.
        """
        condition = self.null_condition if condition is None else condition
        negative = self.null_condition if negative is None else negative
        if guidance == 1 or are_conditions_equal(condition, negative):
            return self._predict_batch(z, level, condition, replace, unet_arguments)
        negative_noise, positive_noise = self._predict_batch(
            z, level, concatenate_conditions([negative, condition]), replace, unet_arguments
        ).chunk(2)
        return negative_noise + guidance * (positive_noise - negative_noise)

    def sample(
        self,
        predict: NoisePredictor,
        start: Tensor,
        start_timestep: Timestep | None = None,
        eta: float = 0.0,
        after_step: LatentEdit | None = None,
    ) -> Tensor:
        """Denoise `start`, and return the clean latent.

        After an edit-friendly inversion, each step adds the noise map of the branch that `start` is a latent of. If
        it is of none, such as after AdaIN, the content's branch provides the noise maps.

        Args:
            predict: Maps (z, timestep) to the noise prediction; called once per step and tile.
            start: The latent at `start_timestep`, with the shape of the content's latent.
            start_timestep: One of `levels`; by default, the noisiest.
            eta: The noise that a DDIM step adds, from 0 (deterministic) to 1 (DDPM). It is drawn from `seed`.
            after_step: Maps (the uncropped latent after a step, its timestep) to the latent to continue from.

        Raises:
            SettingError: If `start` has another height or width, `start_timestep` is not one of `levels`, or `eta`
                is out of range or does not apply to the solver.
        """
        if start.shape[2:] != self.full_tile[2:]:
            raise SettingError(f"start must be a latent of the content's size, not of shape {tuple(start.shape)}")
        loop = partial(
            self._sample_tiled,
            start_timestep=start_timestep,
            eta=eta,
            generator=create_generator(self.seed + SAMPLING_SEED_OFFSET),
            noise_maps=self._find_noise_maps(start, self._sampler.get_start_index(start_timestep)),
        )
        return self._run_loop(loop, predict, start, after_step)

    def minimise(
        self, loss: Callable[[Tensor, int], Tensor], start: Tensor, steps: int, optimiser: OptimizerFactory
    ) -> Tensor:
        """Minimize a loss by gradient descent, and return the final value.

        Args:
            loss: Maps (the current tile of the variable, the step index) to a scalar.
            start: A latent of the content's size, or pixels from `pixels`.
            steps: The number of optimizer steps.
            optimiser: Builds a first-order optimizer from a list of parameters.
        """
        is_pixel_space = start.shape[2:] != self.full_tile[2:]

        def optimize_tiled(compute_loss: StepFunction, initial_value: Tensor, after_step: LatentEdit | None) -> Tensor:
            def compute_tile_loss(x: Tensor, tile: tiles.Tile, step: int) -> Tensor:
                with self._cursor.select_tile(tile):
                    return compute_loss(x, step)

            return minimize_loss(
                compute_tile_loss,
                initial_value,
                steps,
                optimiser,
                Phase.OPTIMIZING,
                self.report,
                is_pixel_space=is_pixel_space,
                tiling=self.model.tiling,
            )

        return self._run_loop(optimize_tiled, loss, start, None)

    def _find_noise_maps(self, start: Tensor, start_index: int) -> Sequence[Tensor]:
        # The latest inversion comes first, since one image under two conditions has equal latents.
        for trajectory in reversed(self._edit_friendly_trajectories):
            if torch.equal(trajectory[start_index], start):
                return trajectory.noise_maps
        return self._content_noise_maps

    def _predict_batch(
        self,
        z: Tensor,
        timestep: Timestep,
        conditions: Condition,
        replace: Mapping[Site, Replacement] | None,
        unet_arguments: dict[str, Any],
    ) -> Tensor:
        """Steps are cached one by one, so runs that differ only in their late steps share the early ones."""
        # An extra argument may run another network, such as a ControlNet.
        memory, probes = self.model.memory, self.model.probes if unet_arguments else [self.model.unet_probe]

        def run_unet() -> Tensor:
            return self.model.predict_noise(z, timestep, conditions, replace=replace, **unet_arguments)[0]

        needs_gradient = any(tensor.requires_grad for tensor in (z, *get_condition_tensors(conditions).values()))
        if needs_gradient or not memory.is_active(*probes):
            return run_unet()
        input_keys = _get_injection_key(replace), _get_argument_key(unet_arguments)
        if None in input_keys:
            return run_unet()
        key = "step", hash_tensor(z), timestep.t, timestep.signal, hash_condition(conditions), input_keys
        return memory.get_or_compute(probes, key, run_unet)

    def _sample_tiled(
        self, predict: NoisePredictor, start: Tensor, after_step: LatentEdit | None, **options: Any
    ) -> Tensor:
        """The solver steps on the blended prediction, so a multistep solver keeps one history for the whole latent."""

        def predict_tile(z: Tensor, timestep: Timestep, tile: tiles.Tile) -> Tensor:
            with self._cursor.select_tile(tile):
                return predict(tile.crop(z), timestep)

        def predict_blended(z: Tensor, timestep: Timestep) -> Tensor:
            return tiles.blend_tiles(
                partial(predict_tile, z, timestep), z.shape[2], z.shape[3], tiling=self.model.tiling
            )

        return self._sampler.sample(predict_blended, start, after_step=after_step, callback=self.report, **options)


def _get_injection_key(replace: Mapping[Site, Replacement] | None) -> Hashable | None:
    """Return the cache key of `replace`, or None if it is not cacheable."""
    if not replace:
        return NO_INJECTION_KEY
    return replace.cache_key if isinstance(replace, BranchFeatures) else None


def _get_argument_key(value: Any) -> Hashable | None:
    """Return the cache key of U-Net arguments, or None if they hold an unknown type or require a gradient."""
    if isinstance(value, Tensor):
        return None if value.requires_grad else hash_tensor(value)
    if isinstance(value, dict | list | tuple):
        item_keys = tuple(map(_get_argument_key, value.items() if isinstance(value, dict) else value))
        return None if None in item_keys else (type(value), item_keys)
    return repr(value) if value is None or isinstance(value, int | float | str) else None
