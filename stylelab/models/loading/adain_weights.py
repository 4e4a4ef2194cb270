"""Reads the published weights of Huang and Belongie's network, which the user supplies."""

import os
from collections.abc import Callable
from pathlib import Path

import torch
from torch import nn

from stylelab.errors import ModelError
from stylelab.models.loading.hub import translate_load_errors
from stylelab.models.loading.legacy_pickle import read_weights
from stylelab.models.loading.names import hash_files
from stylelab.utils.files import PathLike

# An environment variable and not a setting, because records store every setting and must hold no paths.
DIRECTORY_VARIABLE = "STYLELAB_ADAIN_WEIGHTS"
ENCODER_FILENAME, DECODER_FILENAME = "vgg_normalised.pth", "decoder.pth"
RELEASE_URL = "https://github.com/naoto0804/pytorch-AdaIN/releases/tag/v0.0.0"


def find_weight_file(filename: str) -> Path:
    """Return the path of `filename` in the directory that `DIRECTORY_VARIABLE` names, or raise ModelError."""
    directory = os.environ.get(DIRECTORY_VARIABLE)
    if directory and os.path.isfile(path := Path(directory).expanduser() / filename):
        return path
    cause = f"={directory!r} is not a directory that contains {filename}" if directory else " is not set"
    raise ModelError(
        f"{DIRECTORY_VARIABLE}{cause}; the method adain-vgg needs it to name a directory with "
        f"{ENCODER_FILENAME} and {DECODER_FILENAME}, from {RELEASE_URL}"
    )


def hash_weight_files() -> str:
    """Return the hash of the current contents of both files, or raise ModelError if one cannot be read."""
    with translate_load_errors(f"the files in {DIRECTORY_VARIABLE}"):
        return hash_files(map(find_weight_file, (ENCODER_FILENAME, DECODER_FILENAME)))[:32]


def load_network(create_network: Callable[[], nn.Sequential], path: PathLike) -> nn.Sequential:
    """Return a frozen network on the CPU, with the weights in `path`. The file may also hold deeper layers.

    Raises:
        ModelError: If the file cannot be read, or lacks a tensor of the right shape for some layer.
    """
    with torch.device("meta"):  # skips the initialization, which would advance the caller's generator
        network = create_network()
    with translate_load_errors(path):
        state_dict = read_weights(path)
        for name, parameter in network.named_parameters():
            if name not in state_dict or state_dict[name].shape != parameter.shape:
                raise ModelError(f"cannot load {path}: it has no tensor {name} of the shape {tuple(parameter.shape)}")
        network.load_state_dict(state_dict, strict=False, assign=True)
    return network.float().eval().requires_grad_(False)
