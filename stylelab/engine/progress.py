"""The progress reports of inversion, sampling and optimization."""

from collections.abc import Callable
from enum import StrEnum
from typing import NamedTuple, Self

from torch import Tensor

from stylelab.engine.schedule import Timestep
from stylelab.utils.environment import create_progress_bar


class Phase(StrEnum):
    """The kind of loop that a step belongs to."""

    INVERTING = "inverting"
    SAMPLING = "sampling"
    OPTIMIZING = "optimising"
    REFINING = "refining"


class Step(NamedTuple):
    """The argument of a callback, after each step.

    Attributes:
        phase: The kind of loop.
        done: The number of completed steps in this loop, from 1 to `total`.
        total: The number of steps in this loop.
        level: The timestep at which the noise was predicted; t = 0 during optimization.
        latent: The latent after the step, 1 x 4 x height x width. An in-place edit affects the later steps.
        clean: The predicted x0, or a copy of the variable during optimization.
        subject: What is being inverted, such as "the content"; otherwise empty.
        is_pixel_space: Whether `latent` and `clean` hold pixels, 1 x 3 x height x width, as in `gatys`.
    """

    phase: Phase
    done: int
    total: int
    level: Timestep
    latent: Tensor
    clean: Tensor
    subject: str = ""
    is_pixel_space: bool = False

    @property
    def description(self) -> str:
        """The text for a progress display, such as "inverting the content"."""
        return f"{self.phase} {self.subject}".rstrip()


Callback = Callable[[Step], None]


def combine_callbacks(*callbacks: Callback | None) -> Callback:
    """Return a callback that passes each step to `callbacks` in order, skipping any that is None."""

    def report_step(step: Step) -> None:
        for callback in filter(None, callbacks):
            callback(step)

    return report_step


class ProgressBar:
    """A callback that shows each loop in turn on one bar. Use it in a `with` block."""

    def __init__(self, is_visible: bool = True) -> None:
        self._bar = create_progress_bar(leave=False, unit="step", delay=0.5, disable=not is_visible)

    def __call__(self, step: Step) -> None:
        self._bar.set_description(step.description, refresh=False)
        self._bar.n, self._bar.total = step.done - 1, step.total
        self._bar.update()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._bar.close()
