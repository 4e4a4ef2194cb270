"""The models, images and process launcher that the test modules share."""

import os
import socket
import subprocess
import sys
from functools import partial
from pathlib import Path

import numpy as np
import psutil
import pytest
import torch
from PIL import Image
from safetensors.torch import load_file

from stylelab import Job, Settings, load_model, samples
from stylelab.engine.conditions import HIDDEN_STATES, get_condition_tensors
from stylelab.pipeline.refinement import RefinementConfig
from stylelab.utils import image_io

REFERENCE = Path(__file__).parent / "reference"
CHECKPOINT = REFERENCE / "checkpoint"
LOOPBACK_ADDRESS = "127.0.0.1"
LOOPBACK_INTERFACE = next(
    name
    for name, addresses in psutil.net_if_addrs().items()
    if any(entry.address == LOOPBACK_ADDRESS for entry in addresses)
)
PROCESS_TIMEOUT_SECONDS = 300


def run_method(model, image_pair, **overrides):
    """Return the method's own output, without decoding or postprocessing."""
    settings = Settings(**{"steps": 10} | overrides)
    sampling_options = {name: settings[name] for name in ("steps", "solver") if settings.definition.traits.samples}
    with model.memory.frozen(), torch.no_grad():
        return settings.definition.function(Job(model, *image_pair, **sampling_options), **settings.method_arguments)


def compute_pixel_error(first, second):
    """Return the mean absolute difference of two images, in 8-bit pixel values."""
    return np.abs(np.asarray(first, float) - np.asarray(second)).mean()


@pytest.fixture(scope="session")
def expected():
    """The stored reference tensors for `image_pair` on `tiny_model`, by name."""
    return load_file(REFERENCE / "square" / "expected.safetensors")


@pytest.fixture(scope="session")
def image_pair():
    """A content image and a style image."""
    return tuple(image_io.read_image(REFERENCE / "square" / f"{name}.png") for name in ("content", "style"))


@pytest.fixture(scope="session")
def _tiny_model():
    return load_model(CHECKPOINT, device="cpu")


@pytest.fixture
def tiny_model(_tiny_model):
    """A small BLIP-Diffusion with random weights and an empty cache."""
    _tiny_model.memory.clear()
    return _tiny_model


@pytest.fixture(scope="session")
def compact_model():
    return load_model("compact", device="cpu")


@pytest.fixture(scope="session")
def dual_model():
    return load_model("dual-cldm", device="cpu")


@pytest.fixture
def small_style_dual_model(dual_model, monkeypatch):
    """`dual_model` without its minimum style size, at which encoding the style takes most of a small run's time."""
    monkeypatch.setattr(dual_model, "style_size_range", (0, dual_model.style_size_range[1]))
    return dual_model


@pytest.fixture
def short_refinement(monkeypatch):
    """Reduce the guided preset's refinement to two steps, for tests that do not assess its quality."""
    monkeypatch.setattr("stylelab.pipeline.stylizer.RefinementConfig", partial(RefinementConfig, steps=2))


@pytest.fixture
def unet_batch_sizes(tiny_model, monkeypatch):
    """A list that receives the batch size of each U-Net pass of `tiny_model`."""
    batch_sizes, predict_noise = [], tiny_model.predict_noise

    def record_batch_size(z, timestep, conditions, *arguments, **options):
        batch_sizes.append(len(get_condition_tensors(conditions)[HIDDEN_STATES]))
        return predict_noise(z, timestep, conditions, *arguments, **options)

    monkeypatch.setattr(tiny_model, "predict_noise", record_batch_size)
    return batch_sizes


@pytest.fixture(scope="session")
def input_directories(tmp_path_factory):
    """A directory of two content images and a directory of three style images, all 96 x 96 px."""
    root = tmp_path_factory.mktemp("images")
    sample_names = {root / "contents": samples.CONTENT_NAMES[:2], root / "styles": samples.STYLE_NAMES[:3]}
    for directory, names in sample_names.items():
        directory.mkdir()
        for name in names:
            image_io.crop_square(Image.open(samples.get_path(name)), 96).save(directory / f"{name}.png")
    return tuple(sample_names)


def find_free_port():
    with socket.socket() as listener:
        listener.bind((LOOPBACK_ADDRESS, 0))
        return listener.getsockname()[1]


def run_in_two_processes(*arguments, cwd=None):
    """Run the command under `accelerate launch`, as two machines with one CPU process each."""
    port = find_free_port()
    launcher = [sys.executable, "-m", "accelerate.commands.launch", "--cpu", "--num_machines=2", "--num_processes=2"]
    launcher += [f"--main_process_ip={LOOPBACK_ADDRESS}", f"--main_process_port={port}"]
    environment = os.environ | {
        "MASTER_ADDR": LOOPBACK_ADDRESS,
        "MASTER_PORT": str(port),
        "WORLD_SIZE": "2",
        "LOCAL_RANK": "0",
        "OMP_NUM_THREADS": "1",
        "GLOO_SOCKET_IFNAME": LOOPBACK_INTERFACE,
    }
    command = [*launcher, "-m", "stylelab", *map(str, arguments)]
    processes = [subprocess.Popen(command, cwd=cwd, env=environment | {"RANK": str(rank)}) for rank in range(2)]
    try:
        assert [process.wait(PROCESS_TIMEOUT_SECONDS) for process in processes] == [0, 0]
    finally:
        for process in processes:
            process.kill()
