"""stylelab's checkpoint: one safetensors file whose header holds its kind, configuration and format."""

import json
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import torch
from safetensors import SafetensorError, safe_open
from safetensors.torch import save
from torch import Tensor, nn

from stylelab.errors import ModelError, get_first_line
from stylelab.utils.files import PathLike, write_atomically

FORMAT = 1


class Checkpoint(NamedTuple):
    """For a network: its class's `kind`, its constructor's arguments, and its state dict."""

    kind: str
    config: dict[str, Any]
    tensors: Mapping[str, Tensor]

    def create_network[NetworkT: nn.Module](self, network_class: Callable[..., NetworkT]) -> NetworkT:
        """Return `network_class(**config)` with `tensors` as its float32 weights. It skips random initialization."""
        with torch.device("meta"):
            network = network_class(**self.config)
        network.load_state_dict(self.tensors, assign=True)
        return network.float()


def write_checkpoint(path: PathLike, checkpoint: Checkpoint) -> None:
    """Write `checkpoint` to `path` atomically."""
    header = {"format": FORMAT, "kind": checkpoint.kind, "config": checkpoint.config}
    tensors = {name: tensor.detach().cpu().contiguous() for name, tensor in checkpoint.tensors.items()}
    with write_atomically(path) as temporary_path:
        temporary_path.write_bytes(save(tensors, {"stylelab": json.dumps(header)}))


def read_checkpoint(path: PathLike) -> Checkpoint:
    """Read a checkpoint into host memory.

    Raises:
        ModelError: If the file is unreadable, was not written by stylelab, or has a newer format.
    """
    try:
        with safe_open(str(path), "pt") as file:
            header = json.loads((file.metadata() or {})["stylelab"])
            # Cloned, because Windows cannot replace a memory-mapped file.
            tensors = {name: file.get_tensor(name).clone() for name in file.keys()}
    except (OSError, SafetensorError) as error:
        raise ModelError(f"cannot read {path} as safetensors: {get_first_line(error)}") from error
    except KeyError as error:
        raise ModelError(
            f"{path} is not a stylelab checkpoint; for other models, pass a diffusers pipeline directory"
        ) from error
    if header["format"] > FORMAT:
        raise ModelError(f"{path} has format {header['format']}, which needs a newer stylelab")
    return Checkpoint(header["kind"], header["config"], tensors)
