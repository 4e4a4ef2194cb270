"""Samplers (DDIM, an angular Euler solver and diffusers' schedulers) for a pipeline or any noise predictor.

Throughout, z_t = sqrt(alpha_bar_t) z_0 + sqrt(1 - alpha_bar_t) epsilon, and a `Timestep` holds those two coefficients
as `signal` and `noise`. A latent `z` and its noise prediction `epsilon` have the same shape, which is arbitrary.
"""

from collections.abc import Callable, Sequence
from functools import partial
from itertools import pairwise
from numbers import Real
from typing import Any

import torch
from diffusers.utils.torch_utils import randn_tensor
from torch import Tensor

from stylelab.engine.pipeline_predictor import Conditioning, NoisePredictor, Prompt, resolve_denoiser
from stylelab.engine.progress import Callback, Phase, Step
from stylelab.engine.schedule import Schedule, Timestep
from stylelab.engine.schedulers import SchedulerRun, create_scheduler, get_evaluation_timesteps
from stylelab.errors import SettingError
from stylelab.utils.sampling_options import (
    ANGULAR,
    DDIM,
    EDIT_FRIENDLY,
    check_solver_supports_inversion,
    validate_solver,
)

DEFAULT_STEPS = 50
DDPM_ETA = 1.0

# Maps (z_t, the noise prediction, timestep, next timestep) to the latent at the next timestep.
SolverStep = Callable[[Tensor, Tensor, Timestep, Timestep], Tensor]
# Maps (the latent after a step, its timestep) to the latent from which sampling continues.
LatentEdit = Callable[[Tensor, Timestep], Tensor]


def predict_x0(z: Tensor, epsilon: Tensor, timestep: Timestep) -> Tensor:
    """Return the clean latent that the noise prediction `epsilon` implies for `z`."""
    return (z - timestep.noise * epsilon) / timestep.signal


def compute_implied_noise(z: Tensor, x0: Tensor, timestep: Timestep) -> Tensor:
    """Return the noise that the clean latent `x0` implies for `z`: the inverse of `predict_x0`."""
    return (z - timestep.signal * x0) / timestep.noise


def ddim_step(z: Tensor, epsilon: Tensor, timestep: Timestep, next_timestep: Timestep) -> Tensor:
    """Return the latent at `next_timestep` by DDIM with eta = 0 (DiffuseST's Eq. 1). A noisier one gives inversion."""
    return next_timestep.signal * predict_x0(z, epsilon, timestep) + next_timestep.noise * epsilon


def angular_step(z: Tensor, epsilon: Tensor, timestep: Timestep, next_timestep: Timestep) -> Tensor:
    """Return the latent at `next_timestep` by an Euler step in `Timestep.angle`.

    With d the change of angle, this is z + d v, whereas DDIM is cos(d) z + sin(d) v. DDIM's factor cos(d) reduces the
    variance, which blurs the result when there are few steps.
    """
    velocity = timestep.signal * epsilon - timestep.noise * predict_x0(z, epsilon, timestep)
    return z + (next_timestep.angle - timestep.angle) * velocity


def compute_step_std(timestep: Timestep, next_timestep: Timestep, eta: float) -> float:
    """Return sigma_t, the standard deviation of the noise that a DDIM step adds (Song et al., 2021, Eq. 16)."""
    beta = max(1 - (timestep.signal / next_timestep.signal) ** 2, 0)
    return eta * next_timestep.noise / timestep.noise * beta**0.5


def compute_step_mean(z: Tensor, epsilon: Tensor, timestep: Timestep, next_timestep: Timestep, eta: float) -> Tensor:
    """Return mu_t, a DDIM step without its added noise (Song et al., 2021, Eq. 12). eta = 1 gives DDPM's mean."""
    direction_scale = max(next_timestep.noise**2 - compute_step_std(timestep, next_timestep, eta) ** 2, 0) ** 0.5
    return next_timestep.signal * predict_x0(z, epsilon, timestep) + direction_scale * epsilon


def stochastic_ddim_step(
    z: Tensor,
    epsilon: Tensor,
    timestep: Timestep,
    next_timestep: Timestep,
    eta: float,
    generator: torch.Generator | None,
) -> Tensor:
    """Return mu_t + sigma_t n, with standard normal noise n from `generator`."""
    noise = randn_tensor(z.shape, generator, z.device, z.dtype)
    mean = compute_step_mean(z, epsilon, timestep, next_timestep, eta)
    return mean + compute_step_std(timestep, next_timestep, eta) * noise


def noise_map_step(
    z: Tensor, epsilon: Tensor, timestep: Timestep, next_timestep: Timestep, noise_maps: Sequence[Tensor]
) -> Tensor:
    """Return a DDPM step that adds the noise map of an edit-friendly inversion instead of random noise."""
    return compute_step_mean(z, epsilon, timestep, next_timestep, DDPM_ETA) + noise_maps[timestep.index]


SOLVERS: dict[str, SolverStep] = {DDIM: ddim_step, ANGULAR: angular_step}


def run_solver(
    predict: NoisePredictor,
    z: Tensor,
    timesteps: Sequence[Timestep],
    phase: Phase = Phase.SAMPLING,
    callback: Callback | None = None,
    take_step: SolverStep = ddim_step,
    after_step: LatentEdit | None = None,
) -> list[Tensor]:
    """Step through `timesteps`, calling `predict` at each one except the last.

    Args:
        predict: Maps (z_t, timestep) to the noise prediction.
        z: The latent at `timesteps[0]`.
        timesteps: In descending order to sample, or in ascending order to invert.
        phase: Reported to `callback`.
        callback: Called after each step. An in-place edit of `Step.latent` affects the later steps.
        take_step: The solver's step.
        after_step: Edits the latent after each step, before `callback` receives it.

    Returns:
        The latent at each of `timesteps`, starting with `z`.
    """
    trajectory = [z]
    for step_number, (timestep, next_timestep) in enumerate(pairwise(timesteps), start=1):
        z = trajectory[-1]
        epsilon = predict(z, timestep)
        next_z = take_step(z, epsilon, timestep, next_timestep)
        if after_step:
            next_z = check_latent(after_step(next_z, next_timestep), z.shape, "after_step")
        trajectory.append(next_z)
        if callback:
            step_count, predicted_x0 = len(timesteps) - 1, predict_x0(z, epsilon, timestep)
            callback(Step(phase, step_number, step_count, timestep, next_z, predicted_x0))
    return trajectory


def check_latent(latent: Any, shape: Sequence[int], function_name: str) -> Tensor:
    """Return `latent`, which a user's function returned, or raise SettingError unless it is a tensor of `shape`."""
    if not isinstance(latent, Tensor) or latent.shape != shape:
        actual = f"the shape {tuple(latent.shape)}" if isinstance(latent, Tensor) else type(latent).__name__
        raise SettingError(f"{function_name} must return latents of the shape {tuple(shape)}, not {actual}")
    return latent


class Sampler:
    """A solver on a grid of timesteps. It keeps no state between calls of `sample`.

    Args:
        schedule: The model's noise schedule.
        steps: The number of sampling steps.
        solver: "ddim", "angular", "dpm++", or a diffusers scheduler, which is not modified.

    Attributes:
        solver: The solver's name.
        timesteps: The sampling grid, least noisy first. "dpm++" and a scheduler define their own.
        sampling_timesteps: The grid, noisiest first, followed by the timestep at which the last step ends.
        stateless_step: The step that inversions reverse: the solver's own, or DDIM's in place of a scheduler's.

    Raises:
        SettingError: If `steps` or `solver` is invalid.
    """

    def __init__(self, schedule: Schedule, steps: int, solver: Any = DDIM) -> None:
        self.schedule, self.steps, self.solver = schedule, steps, validate_solver(solver)
        self.timesteps, self.sampling_timesteps = schedule.get_timesteps(steps), schedule.get_sampling_timesteps(steps)
        self.stateless_step = SOLVERS.get(self.solver, ddim_step)
        self._scheduler = None
        if self.solver not in SOLVERS:
            self._scheduler = create_scheduler(self.solver, schedule, steps)
            self.timesteps = sorted(set(get_evaluation_timesteps(self._scheduler)), key=lambda step: step.index)
            self.sampling_timesteps = [*reversed(self.timesteps), schedule.final_timestep]

    def get_start_index(self, start_timestep: Timestep | float | None) -> int:
        """Return the grid index of a `Timestep` or of its `t`; for None, the noisiest index.

        Raises:
            SettingError: If `start_timestep` is not in the grid.
        """
        for timestep in reversed(self.timesteps):
            if start_timestep in (None, timestep, timestep.t):
                return timestep.index
        t_values = [timestep.t for timestep in self.timesteps]
        raise SettingError(f"start_timestep must be one of the timesteps {t_values}, not {start_timestep!r}")

    def sample(
        self,
        predict: NoisePredictor,
        z: Tensor,
        *,
        start_timestep: Timestep | float | None = None,
        eta: float = 0.0,
        generator: torch.Generator | None = None,
        noise_maps: Sequence[Tensor] = (),
        after_step: LatentEdit | None = None,
        callback: Callback | None = None,
    ) -> Tensor:
        """Denoise `z`, adding `noise_maps` if there are any. The other arguments are those of `sample_latent`."""
        if not isinstance(eta, Real) or not 0 <= eta <= DDPM_ETA:
            raise SettingError(f"eta must be a number from 0 to 1, not {eta!r}")
        start_index = self.get_start_index(start_timestep)
        if self._scheduler is None or noise_maps:
            step = self._select_step(eta, generator, noise_maps)
            timesteps = [timestep for timestep in self.sampling_timesteps if timestep.index <= start_index]
        else:
            run = SchedulerRun(self._scheduler, start_index, eta, generator)
            step, timesteps, z = run.step, [*run.timesteps, self.schedule.final_timestep], run.scale_start(z)
        return run_solver(predict, z, timesteps, Phase.SAMPLING, callback, step, after_step)[-1]

    def _select_step(self, eta: float, generator: torch.Generator | None, noise_maps: Sequence[Tensor]) -> SolverStep:
        if noise_maps:
            check_solver_supports_inversion(self.solver, EDIT_FRIENDLY)
            if eta not in (0, DDPM_ETA):
                raise SettingError(f"eta={eta} has no effect: inversion={EDIT_FRIENDLY!r} always samples with eta=1")
            return partial(noise_map_step, noise_maps=noise_maps)
        if not eta:
            return self.stateless_step
        if self.solver != DDIM:
            raise SettingError(f"eta={eta} has no effect on the solver {self.solver}; use solver={DDIM!r}")
        return partial(stochastic_ddim_step, eta=eta, generator=generator)


class Trajectory(list[Tensor]):
    """The result of an inversion: a list of z_t at each of `timesteps`, least noisy first, so the last is z_T.

    Attributes:
        sampler: The sampler that the inversion reverses.
        noise_maps: After an edit-friendly inversion, the noise that the step from each timestep adds; otherwise empty.
            Each is the paper's noise map multiplied by sigma_t, which stays defined where sigma_t is 0.
    """

    def __init__(self, sampler: Sampler) -> None:
        super().__init__()
        self.sampler = sampler
        self.noise_maps: list[Tensor] = []

    @property
    def timesteps(self) -> list[Timestep]:
        """The timestep of each latent."""
        return self.sampler.timesteps


def sample_latent(
    pipeline: Any,
    z: Tensor | Trajectory,
    schedule: Schedule | None = None,
    steps: int | None = None,
    callback: Callback | None = None,
    solver: Any = None,
    *,
    prompt: Prompt = "",
    negative_prompt: Prompt | None = None,
    guidance: float = 1.0,
    ip_adapter_image: Any = None,
    start_timestep: Timestep | float | None = None,
    eta: float = 0.0,
    generator: torch.Generator | None = None,
    after_step: LatentEdit | None = None,
) -> Tensor:
    """Denoise a latent, as `pipeline(latents=z, output_type="latent")` does.

    Args:
        pipeline: A diffusers Stable Diffusion or SDXL pipeline, which is not modified; or a function that maps
            (z_t, timestep) to the noise prediction.
        z: The latent at `start_timestep`, batch x channels x height x width; or the whole result of `invert_latent`,
            which also provides the noise maps of an edit-friendly inversion, and the defaults of `steps` and `solver`.
        schedule: The noise schedule of a function; None for a pipeline.
        steps: The number of sampling steps; by default, 50.
        callback: Receives a `Step` after each step.
        solver: "ddim", "angular", "dpm++" or a diffusers scheduler; by default, the pipeline's scheduler or "ddim".
        prompt: One prompt, or one per sample.
        negative_prompt: The same, for classifier-free guidance.
        guidance: The guidance scale. As in diffusers, a value of at most 1 disables guidance.
        ip_adapter_image: The image prompt, if the pipeline has an IP-Adapter.
        start_timestep: A `Timestep` of the sampling grid, or its `t`; by default, the noisiest.
        eta: The noise that a DDIM step adds, from 0 (deterministic) to 1 (DDPM).
        generator: Draws that noise, or that of a stochastic scheduler.
        after_step: Maps (the latent after a step, its timestep) to the latent from which sampling continues.

    Returns:
        The clean latent, with the shape and device of `z`, and the dtype of the pipeline's U-Net or else of `z`.

    Raises:
        StylelabError: If an argument is invalid or has no effect, or the pipeline is not supported.
    """
    trajectory = z if isinstance(z, Trajectory) else None
    start = z[-1] if isinstance(z, Trajectory) else z
    conditioning = Conditioning(prompt, negative_prompt, guidance, ip_adapter_image)
    denoiser = resolve_denoiser(pipeline, start, schedule, conditioning)
    default_steps = trajectory.sampler.steps if trajectory else DEFAULT_STEPS
    default_solver = trajectory.sampler.solver if trajectory else denoiser.default_solver
    sampler = Sampler(
        denoiser.schedule, default_steps if steps is None else steps, default_solver if solver is None else solver
    )
    if trajectory:
        if [timestep.t for timestep in sampler.timesteps] != [timestep.t for timestep in trajectory.timesteps]:
            raise SettingError(
                f"steps={sampler.steps} and solver={sampler.solver!r} give other timesteps than those of the "
                f"inversion, which has steps={default_steps} and solver={default_solver!r}"
            )
        start = trajectory[sampler.get_start_index(start_timestep)]
    return sampler.sample(
        denoiser.predict,
        promote_to_float32(start),
        start_timestep=start_timestep,
        eta=eta,
        generator=generator,
        noise_maps=trajectory.noise_maps if trajectory else (),
        after_step=after_step,
        callback=callback,
    ).to(denoiser.dtype)


def promote_to_float32(z: Tensor) -> Tensor:
    """Return `z` in at least float32, since rounding errors of half precision accumulate over the steps."""
    return z.to(torch.promote_types(z.dtype, torch.float32))
