"""Mixes several styles with a method that is written for one."""

import contextvars
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from functools import partial
from typing import Any, NamedTuple

from greenlet import greenlet
from torch import Tensor, nn

from stylelab.engine.hooks import count_hooks
from stylelab.engine.samplers import LatentEdit, check_latent
from stylelab.engine.schedule import Timestep
from stylelab.engine.statistics import compute_weighted_mean
from stylelab.methods.job import Loop, LoopRunner, StepFunction


class _LoopRequest(NamedTuple):
    """The arguments of a run's call to `job.sample` or `job.minimise`."""

    loop: Loop
    step_function: StepFunction
    start: Tensor
    after_step: LatentEdit | None


def run_style_mixture(
    runs: Sequence[Callable[[LoopRunner], Any]], weights: Sequence[float], model: nn.Module
) -> list[Any]:
    """Run a method once per style, with the runs sharing their first sampling or optimization loop.

    Each run is a coroutine that pauses at its first loop. One loop then steps on the weighted mean of the runs' noise
    predictions or losses, since averaging finished images would blur their brush strokes.

    Args:
        runs: For each style, a function that calls the method on a job with the given loop runner.
        weights: One weight per style.
        model: The jobs' model.

    Returns:
        The return value of each run.
    """
    initial_hook_count = count_hooks(model.modules())
    requests: dict[int, _LoopRequest] = {}
    scheduler = greenlet.getcurrent()

    def pause_at_first_loop(
        index: int, loop: Loop, step_function: StepFunction, start: Tensor, after_step: LatentEdit | None
    ) -> Tensor:
        # Hooks that the method holds open are for its own style, and would also act on the other styles' passes.
        if index in requests or count_hooks(model.modules()) > initial_hook_count:
            return loop(step_function, start, after_step)
        requests[index] = _LoopRequest(loop, step_function, start, after_step)
        return scheduler.switch()

    coroutines, results = [greenlet(run) for run in runs], []
    with ExitStack() as cleanup:
        for index, coroutine in enumerate(coroutines):
            coroutine.gr_context = contextvars.copy_context()
            cleanup.callback(coroutine.throw)  # after an error, unwinds the `with` blocks of a paused run
            results.append(coroutine.switch(partial(pause_at_first_loop, index)))
        if requests:
            shared_result = _run_shared_loop(list(requests.values()), [weights[index] for index in requests])
            for index in reversed(requests):  # the runs' `with` blocks close in reverse order of opening
                results[index] = coroutines[index].switch(shared_result.clone())
    return results


def _run_shared_loop(requests: Sequence[_LoopRequest], weights: Sequence[float]) -> Tensor:
    def compute_mean_step(*arguments: Any) -> Tensor:
        return compute_weighted_mean([request.step_function(*arguments) for request in requests], weights)

    def compute_mean_edit(z: Tensor, timestep: Timestep) -> Tensor:
        # Each edit gets a copy, which it may modify in place.
        edited = [request.after_step(z.clone(), timestep) if request.after_step else z for request in requests]
        return compute_weighted_mean([check_latent(latent, z.shape, "after_step") for latent in edited], weights)

    mean_start = compute_weighted_mean([request.start for request in requests], weights)
    after_step = compute_mean_edit if any(request.after_step for request in requests) else None
    return requests[-1].loop(compute_mean_step, mean_start, after_step)
