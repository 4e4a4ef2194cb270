"""The training loop of every network, with accelerate, mixed precision, EMA weights and exact resumption."""

import ast
import copy
import math
from collections import defaultdict
from collections.abc import Callable, Mapping
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np
import torch
from accelerate import Accelerator
from matplotlib.figure import Figure
from PIL import Image
from torch import Tensor

from stylelab.errors import NotFiniteError, SettingError
from stylelab.models.devices import choose_device, has_fast_bfloat16
from stylelab.models.loading.checkpoint import Checkpoint, read_checkpoint, write_checkpoint
from stylelab.training.muon import Muon
from stylelab.training.objectives.base import Objective
from stylelab.utils.environment import create_progress_bar
from stylelab.utils.files import Backup, write_atomically
from stylelab.utils.parameters import SEED_RANGE

STATE_FILE, WEIGHTS_FILE = "state.safetensors", "model.safetensors"
LOSS_PLOT_FILE, PREVIEW_DIRECTORY = "loss.png", "previews"
MAX_WARMUP_STEPS, DECAY_FRACTION = 100, 0.4
REPLAY_REFRESH_INTERVAL = 50  # steps
# A run has diverged when its mean loss over the last steps exceeds this multiple of its first loss.
DIVERGENCE_FACTOR, DIVERGENCE_STEP_COUNT = 10, 20


@dataclass(frozen=True)
class TrainingConfig:
    """The hyperparameters of a run. The field names are keys of the stored training state.

    Attributes:
        steps: The total number of optimizer steps.
        batch: The batch size of each process.
        learning_rate: The peak learning rate.
        save_every: The number of steps between checkpoints.
        seed: The seed of the initial weights and of every batch.
    """

    steps: int = 6000
    batch: int = 64
    learning_rate: float = 3e-3
    save_every: int = 250
    seed: int = 0

    def __post_init__(self) -> None:
        for name in ("steps", "batch", "learning_rate", "save_every"):
            if not getattr(self, name) > 0:
                raise SettingError(f"{name} must be greater than 0, not {getattr(self, name)}")
        if not SEED_RANGE.low <= self.seed <= SEED_RANGE.high:
            raise SettingError(f"seed must be from {SEED_RANGE.low} to {SEED_RANGE.high}, not {self.seed}")

    @classmethod
    def for_dual_cldm(cls, **overrides: Any) -> "TrainingConfig":
        """Scale the default learning rate down for small batches, on which Dual-cLDM is otherwise unstable."""
        config = cls(**overrides)
        if "learning_rate" in overrides or config.batch >= cls.batch:
            return config
        return replace(config, learning_rate=cls.learning_rate * math.sqrt(config.batch / cls.batch))

    def get_learning_rate(self, step: int) -> float:
        """Return the learning rate at `step`: linear warmup, a constant phase, then linear decay to 0."""
        warmup_steps = min(MAX_WARMUP_STEPS, self.steps / 4)
        return self.learning_rate * min((step + 1) / warmup_steps, 1, (1 - step / self.steps) / DECAY_FRACTION)


def get_ema_decay(step: int) -> float:
    """Return the EMA decay at `step`. It starts low, so that the initial weights leave the average quickly."""
    return min((1 + step) / (20 + step), 0.9999)


def create_accelerator() -> Accelerator:
    """Return an accelerator with the mixed precision that suits the default device."""
    device = choose_device()
    if device.type == "cuda":
        # Not bfloat16: guidance amplifies its rounding error, and inference uses float16.
        return Accelerator(mixed_precision="fp16")
    return Accelerator(mixed_precision="bf16" if has_fast_bfloat16(device) else "no")


def read_training_state(output_directory: Path) -> Checkpoint | None:
    """Return the training state in `output_directory`, or None if there is none.

    Its config has the keys `network` (with `kind` and `config`), `recipe`, `inputs` and `scaler`.
    """
    path = output_directory / STATE_FILE
    return _migrate_state(read_checkpoint(path)) if path.exists() else None


def _migrate_state(state: Checkpoint) -> Checkpoint:
    """Release 0.1.0 stored `network` as the string "KIND {repr of the config}", and at first no `inputs`."""
    if not isinstance(state.config["network"], str):
        return state
    kind, config_repr = state.config["network"].split(" ", 1)
    network = {"kind": kind, "config": ast.literal_eval(config_repr)}
    return state._replace(config={"inputs": {}, **state.config, "network": network})


def check_resumable(output_directory: Path, config: TrainingConfig, inputs: Mapping[str, Any]) -> None:
    """Raise SettingError if `output_directory` holds a run with a different `config` or different `inputs`.

    `steps` and `save_every` may always change; `batch`, `learning_rate` and `crop` only while steps remain.
    """
    if (state := read_training_state(output_directory)) is None:
        return
    mutable_names = {"save_every", "steps"}
    if len(state.tensors["log/losses"]) < config.steps:
        mutable_names |= {"batch", "learning_rate", "crop"}
    stored, requested = state.config["recipe"] | state.config["inputs"], {**asdict(config), **inputs}
    if differences := [
        f"{name} ({value}, now {requested[name]})"
        for name, value in stored.items()
        if name not in mutable_names and value != requested[name]
    ]:
        raise SettingError(
            f"{output_directory} holds a run with different {' and '.join(differences)}; "
            "choose another output directory"
        )


def fit(
    accelerator: Accelerator,
    objective: Objective,
    config: TrainingConfig,
    output_directory: Path,
    render_preview: Callable[[Path], Image.Image] | None = None,
    inputs: Mapping[str, Any] | None = None,
) -> Path:
    """Train `objective.network`, resuming from the state in `output_directory` if there is one.

    Args:
        accelerator: From `create_accelerator`.
        objective: The loss, with its network and data.
        config: The hyperparameters.
        output_directory: Receives the state, the EMA weights, the loss plot and the previews.
        render_preview: Maps the path of the EMA weights to an image; called at each checkpoint.
        inputs: JSON values that identify the training data; stored for `check_resumable`.

    Returns:
        The path of the EMA weights.

    Raises:
        NotFiniteError: If training diverges. The last checkpoint is kept.
        SettingError: If `output_directory` holds weights without a training state.
    """
    state = _TrainingState(accelerator, objective.to(accelerator.device), config, output_directory, dict(inputs or {}))
    compute_loss, optimizer = accelerator.prepare(objective, state.optimizer)
    state.load_checkpoint()
    if not state.losses and accelerator.is_main_process:
        _back_up_existing_images(output_directory)
    weights, ema_weights = list(objective.network.parameters()), list(state.ema_network.parameters())
    remaining_steps = range(len(state.losses), config.steps)
    for step in create_progress_bar(
        remaining_steps,
        "training",
        config.steps,
        initial=remaining_steps.start,
        disable=not accelerator.is_main_process,
    ):
        # One seed per step, so that a resumed run draws the same batches as an uninterrupted one.
        seed_sequence = np.random.SeedSequence([config.seed, step, accelerator.process_index])
        torch.manual_seed(int(seed_sequence.generate_state(1)[0]))
        objective.step = step
        for group in optimizer.param_groups:
            group["lr"] = config.get_learning_rate(step)
        # The replay buffer is not stored, so exact resumption also needs a refresh after each checkpoint.
        if step % REPLAY_REFRESH_INTERVAL == 0 or step % config.save_every == 0 or step == remaining_steps.start:
            with torch.no_grad(), accelerator.autocast():
                objective.refresh_replay_buffer(config.batch)
        loss = compute_loss(config.batch)
        accelerator.backward(loss)
        accelerator.clip_grad_norm_(weights, max_norm=1.0)
        optimizer.step()
        optimizer.zero_grad()
        with torch.no_grad():
            torch._foreach_lerp_(ema_weights, weights, 1 - get_ema_decay(step))
        state.losses.append(loss.detach())
        if ((step + 1) % config.save_every == 0 or step + 1 == config.steps) and accelerator.is_main_process:
            state.save_checkpoint()
            if render_preview:
                with write_atomically(output_directory / PREVIEW_DIRECTORY / f"{step + 1:07}.jpg") as temporary_path:
                    render_preview(state.weights_path).save(temporary_path, quality=90)
    if not remaining_steps and accelerator.is_main_process:
        state.export_weights()  # the previous run may have been killed between writing its state and its weights
    accelerator.wait_for_everyone()
    return state.weights_path


def _back_up_existing_images(output_directory: Path) -> None:
    """Move aside files that a new run would overwrite but did not create."""
    previews = [path for path in (output_directory / PREVIEW_DIRECTORY).glob("*.jpg") if path.stem.isdigit()]
    with Backup(output_directory) as backup:
        for path in (output_directory / LOSS_PLOT_FILE, *previews):
            backup.move(path)


class _TrainingState:
    """The weights, EMA weights, optimizer and loss history of a run. Tensors are stored as "GROUP/NAME"."""

    def __init__(
        self,
        accelerator: Accelerator,
        objective: Objective,
        config: TrainingConfig,
        output_directory: Path,
        inputs: dict[str, Any],
    ) -> None:
        self.network, self.config, self.inputs = objective.network, config, inputs
        self.device, self.scaler = accelerator.device, accelerator.scaler
        self.ema_network = copy.deepcopy(self.network).requires_grad_(False)
        self.optimizer = Muon(self.network.parameters(), config.learning_rate)
        self.losses: list[Tensor] = []
        self.output_directory, self.weights_path = output_directory, output_directory / WEIGHTS_FILE

    def save_checkpoint(self) -> None:
        """Write the state and the EMA weights, unless the run has diverged."""
        losses = torch.stack(self.losses).cpu()
        # The weights are exported in float16, which overflows earlier.
        are_weights_finite = all(weight.half().isfinite().all() for weight in self.network.parameters())
        if not (are_weights_finite and losses[-DIVERGENCE_STEP_COUNT:].mean() < DIVERGENCE_FACTOR * losses[0]):
            raise NotFiniteError(
                f"training diverged by step {len(losses)} with learning_rate={self.config.learning_rate:g}; "
                "the last checkpoint is intact, so resume with a lower learning_rate"
            )
        groups = {
            "network": self.network.state_dict(),
            "average": self.ema_network.state_dict(),
            "log": {"losses": losses},
            **{str(index): buffers for index, buffers in self.optimizer.state_dict()["state"].items()},
        }
        tensors = {f"{prefix}/{name}": tensor for prefix, group in groups.items() for name, tensor in group.items()}
        metadata = {
            "network": {"kind": self.network.kind, "config": self.network.config},
            "recipe": asdict(self.config),
            "inputs": self.inputs,
            "scaler": self.scaler and self.scaler.state_dict(),
        }
        write_checkpoint(self.output_directory / STATE_FILE, Checkpoint("training-state", metadata, tensors))
        self.export_weights()

    def export_weights(self) -> None:
        """Write the EMA weights in float16, and the loss plot."""
        tensors = {name: tensor.half() for name, tensor in self.ema_network.state_dict().items()}
        write_checkpoint(self.weights_path, Checkpoint(self.network.kind, self.network.config, tensors))
        _plot_losses(torch.stack(self.losses).cpu(), self.network.kind, self.output_directory / LOSS_PLOT_FILE)

    def load_checkpoint(self) -> None:
        """Restore the stored state, if there is one."""
        if (stored := read_training_state(self.output_directory)) is None:
            if self.weights_path.exists():
                raise SettingError(
                    f"{self.weights_path} exists without a {STATE_FILE} to resume; choose another output directory"
                )
            return
        groups: dict[str, dict[str, Tensor]] = defaultdict(dict)
        for key, tensor in stored.tensors.items():
            prefix, name = key.split("/")
            groups[prefix][name] = tensor
        self.network.load_state_dict(groups.pop("network"))
        self.ema_network.load_state_dict(groups.pop("average"))
        self.losses = list(groups.pop("log")["losses"].to(self.device))
        optimizer_state = {int(index): buffers for index, buffers in groups.items()}
        self.optimizer.load_state_dict(self.optimizer.state_dict() | {"state": optimizer_state})
        if self.scaler and stored.config["scaler"]:
            self.scaler.load_state_dict(stored.config["scaler"])


def _plot_losses(losses: Tensor, title: str, path: Path) -> None:
    """Plot the mean loss over about 100 bins of consecutive steps."""
    bins = torch.arange(len(losses)).split(max(len(losses) // 100, 1))
    figure = Figure(figsize=(5, 3), layout="constrained")
    axes = figure.subplots()
    axes.plot([steps[-1] + 1 for steps in bins], [losses[steps].mean() for steps in bins], marker=".")
    axes.set(xlabel="step", ylabel="training loss", title=title)
    with write_atomically(path) as temporary_path:
        figure.savefig(temporary_path)
