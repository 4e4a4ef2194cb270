"""The base class of all models: a VAE, a noise schedule and a cache."""

from functools import cached_property
from typing import Any, Self

import torch
from PIL import Image
from torch import Tensor, nn

from stylelab.engine import tiles
from stylelab.engine.cache import ModelCache
from stylelab.engine.probes import Probe, create_probe_input
from stylelab.engine.schedule import Schedule
from stylelab.engine.tensors import hash_tensor, to_tensor
from stylelab.errors import NotFiniteError
from stylelab.models.autoencoder import Autoencoder
from stylelab.models.devices import freeze_on_device
from stylelab.models.identity import WeightIdentity
from stylelab.models.loading import vae_names
from stylelab.models.networks.preview import PreviewDecoder
from stylelab.models.networks.texture import TextureEncoder
from stylelab.models.vae_selection import VaeSelectionMixin
from stylelab.utils import image_io

TEXTURE_PROBE_SHAPE = (1, tiles.LATENT_CHANNELS, 4, 4)


class Model(VaeSelectionMixin, nn.Module):
    """Frozen networks on one device. Create one with `stylelab.load_model`.

    Attributes:
        name: The name in records and figure captions.
        memory: The `ModelCache`; `model.memory.clear()` empties it.
        revisions: The commit of each Hub repository that the weights came from.
        full_autoencoder: The model's own VAE, which `vae="full"` selects.
    """

    kind: str
    default_preset = "paper"
    default_size = 512
    default_steps = 50
    style_size_range = (0, 512)  # px; within it, a style is scaled to the content's short side
    tiling: tiles.Tiling | None = None
    has_text_encoder = False
    has_ip_adapter = False
    has_controlnet = False

    def __init__(self, name: str, autoencoder: Autoencoder, schedule: Schedule, dtype: torch.dtype) -> None:
        super().__init__()
        self.full_autoencoder, self.schedule, self.dtype = autoencoder, schedule, dtype
        self.device: torch.device = autoencoder.vae.device
        self.memory = ModelCache(self.device)
        self._initialize_identity(name, autoencoder.revisions)

    def _initialize_identity(self, name: str, revisions: dict[str, str]) -> None:
        self.name, self.revisions = name, dict(revisions)
        self._identity, self._substitute_vaes = WeightIdentity(), {}

    def __repr__(self) -> str:
        return f"{self.name} on {self.device.type} in {self.precision}"

    @property
    def precision(self) -> str:
        """The dtype's name, with the VAE's if that differs."""
        dtype, vae_dtype = (str(dtype).removeprefix("torch.") for dtype in (self.dtype, self.full_autoencoder.dtype))
        return dtype if dtype == vae_dtype else f"{dtype} (autoencoder {vae_dtype})"

    @property
    def is_float32(self) -> bool:
        """Whether all networks run in float32."""
        return self.dtype == self.full_autoencoder.dtype == torch.float32

    def get_default_overrides(self, method: str, preset: str) -> dict[str, Any]:
        """Return the settings that suit this model better than a built-in method's published ones."""
        return {}

    def check_usable(self) -> None:
        """Raise ModelError if a model whose networks belong to the user can no longer run."""

    def use_full_precision(self) -> Self:
        """Convert all networks to float32 in place, and return the model to continue with."""
        edits = self._identity.find_edits(self.memory, self._get_own_probes())
        with torch.inference_mode(False):
            freeze_on_device(self, self.device, torch.float32)
        self.dtype = torch.float32
        self._unload_optional_networks()
        self.memory.clear()
        self._identity.mark_unedited(
            self.memory, (probe for probe in self._get_own_probes() if probe.name not in edits)
        )
        return self

    @property
    def probes(self) -> list[Probe]:
        """One probe for each network that a built-in method can run."""
        return [self.autoencoder.probe]

    def record_source(self, weight_files_hash: str) -> None:
        """Declare that the networks are, at this moment, exactly those in the files with this hash and `revisions`."""
        self._identity.source = f"{weight_files_hash} {sorted(self.revisions.items())} {self.precision}"
        with self.memory.frozen():
            self._identity.mark_unedited(self.memory, self._get_own_probes())
            # Loading the default VAE checks the model's own for edits, so that must be marked first.
            self._identity.mark_unedited(self.memory, [self.autoencoder.probe])

    def compute_weights_hash(self) -> str:
        """Return a hash of the weight files and of any later edits. For an unedited model, it is device-independent."""
        return self._identity.compute_hash(self.memory, self._get_loaded_probes(), self.autoencoder.source)

    def is_cacheable(self) -> bool:
        """Whether every network is free of hooks, autocast and third-party classes."""
        return all(map(self.memory.get_fingerprint, self._get_loaded_probes()))

    @cached_property
    def texture_encoder(self) -> TextureEncoder:
        """The guided preset's feature extractor, loaded on first use."""
        # Small gradients underflow in float16.
        dtype = torch.bfloat16 if self.full_autoencoder.dtype == torch.bfloat16 else torch.float32
        with torch.inference_mode(False):
            encoder = freeze_on_device(TextureEncoder(), self.device, dtype)
        self._identity.mark_unedited(self.memory, [self._create_texture_probe(encoder)])
        return encoder

    @property
    def texture_probe(self) -> Probe:
        """The probe of `texture_encoder`."""
        return self._create_texture_probe(self.texture_encoder)

    @cached_property
    def _preview_decoder(self) -> PreviewDecoder:
        with torch.inference_mode(False):
            return freeze_on_device(PreviewDecoder.load_shipped(), self.device, torch.float32)

    def encode(self, image: Image.Image) -> Tensor:
        """Return the scaled posterior mean of an RGB image: 1 x 4 x ceil(height / 8) x ceil(width / 8), in float32.

        Raises:
            NotFiniteError: If the VAE overflows.
        """

        def run_encoder() -> Tensor:
            return self.check_finite(self.autoencoder.encode(to_tensor(image)), "the encoded latent")

        return self.memory.get_or_compute([self.autoencoder.probe], ("encode", image_io.hash_image(image)), run_encoder)

    def decode(self, latent: Tensor) -> Tensor:
        """Return the pixels of a 1 x 4 x height x width latent: 1 x 3 x 8 height x 8 width, from about -1 to 1.

        Raises:
            NotFiniteError: If `latent` or the pixels contain NaN or Inf.
        """
        self.check_finite(latent, "the latent")

        def run_decoder() -> Tensor:
            return self.check_finite(self.autoencoder.decode(latent), "the decoded image")

        if len(tiles.compute_tiles(latent.shape[2], latent.shape[3], self.tiling)) > 1:
            return run_decoder()  # a cached copy would raise a large image's peak memory
        key = "decode", hash_tensor(latent)
        return self.memory.get_or_compute([self.autoencoder.probe], key, run_decoder, is_large=True)

    def decode_differentiable(self, latent: Tensor) -> Tensor:
        """As `decode`, but never cached, and gradients flow back to `latent`.

        A method runs under `torch.no_grad()`, so call it in `job.minimise`'s loss or under `torch.enable_grad()`.
        """
        return self.autoencoder.decode_differentiable(latent)

    def decode_preview(self, latent: Tensor) -> Tensor:
        """Return a fast, blurry approximation of `decode(latent)`."""
        return self._preview_decoder(latent.float())

    def check_finite(self, tensor: Tensor, name: str) -> Tensor:
        """Return `tensor`, or raise NotFiniteError if it contains NaN or Inf."""
        if not tensor.isfinite().all():
            raise NotFiniteError(
                f"{name} contains NaN or Inf with {self!r}; reduce guidance, and check that the weights are intact"
            )
        return tensor

    def _create_texture_probe(self, encoder: TextureEncoder) -> Probe:
        latent = create_probe_input(TEXTURE_PROBE_SHAPE, self.device, torch.float32)
        return Probe("texture_encoder", encoder, lambda: encoder(latent).maps)

    def _unload_optional_networks(self) -> None:
        """They are loaded again on their next use, with the model's current device and dtype."""
        self._substitute_vaes.clear()
        for name in ("texture_encoder", "_preview_decoder"):
            vars(self).pop(name, None)

    def _get_own_probes(self) -> list[Probe]:
        with self.use_vae(vae_names.FULL):
            return self.probes

    def _get_loaded_probes(self) -> list[Probe]:
        return [*self.probes, self.texture_probe] if "texture_encoder" in vars(self) else self.probes
