"""The base class of models with a diffusers U-Net, which support inversion and hooks."""

from collections.abc import Mapping, Sequence
from contextlib import nullcontext
from typing import Any

import torch
from PIL import Image
from torch import Tensor

from stylelab.engine import sites
from stylelab.engine.conditions import HIDDEN_STATES, Condition, get_condition_tensors
from stylelab.engine.hooks import Replacement, hooks, share_batch_prefix
from stylelab.engine.probes import Probe, create_probe_input
from stylelab.engine.schedule import Schedule, Timestep
from stylelab.engine.sites import Site
from stylelab.engine.tiles import LATENT_CHANNELS
from stylelab.errors import SettingError
from stylelab.models.autoencoder import Autoencoder
from stylelab.models.base import Model
from stylelab.models.devices import freeze_on_device
from stylelab.models.kernels.feed_forward import chunk_feed_forwards
from stylelab.models.kernels.upsampling import fuse_upsamplers
from stylelab.models.kernels.winograd import use_winograd
from stylelab.models.loading import names

# The smallest with a 2 x 2 map at the deepest level, on which every tap of a 3 x 3 kernel reads a pixel.
PROBE_LATENT_SHAPE = (1, LATENT_CHANNELS, 9, 9)
PROBE_TOKEN_COUNT = 16
PROBE_TIMESTEP = 500


class UNetModel(Model):
    """A subclass defines the conditions. Methods only pass them on, and never inspect them."""

    kind = names.UNET
    has_text_encoder = True
    has_style_encoder = False
    shares_batch_prefix = False  # a subclass opts in if `share_batch_prefix` is exact for its conditions
    uses_cuda_graphs = True

    def __init__(self, name: str, autoencoder: Autoencoder, schedule: Schedule, dtype: torch.dtype, unet: Any) -> None:
        super().__init__(name, autoencoder, schedule, dtype)
        fuse_upsamplers(unet)
        use_winograd(unet)
        chunk_feed_forwards(unet)
        self.unet = freeze_on_device(unet, self.device, dtype)

    @property
    def unet_probe(self) -> Probe:
        """The probe of `unet` and `schedule`."""
        return Probe("unet", self.unet, self._run_unet_probe, self.schedule.cache_key)

    @property
    def probes(self) -> list[Probe]:
        return [*super().probes, self.unet_probe]

    def get_self_attention_layers(self) -> list[tuple[str, int]]:
        """Return the side and the layer index of each self-attention, in execution order."""
        return [(side, layer) for side in sites.SIDES for layer in sites.get_attention_layers(self.unet, side)]

    def get_head_count(self, site: Site) -> int:
        """Return the number of heads of the attention that `site` belongs to."""
        return sites.get_head_count(self.unet, site)

    def text_condition(self, prompt: str) -> Condition:
        """Return psi(prompt), with a batch size of 1. The empty prompt gives the null condition."""
        raise NotImplementedError

    def style_condition(self, style: Image.Image, prompt: str = "") -> Condition:
        """Return v^st of Eq. 2, with a batch size of 1. A model without a style encoder uses only `prompt`."""
        return self.text_condition(prompt)

    def null_image_condition(self, prompt: str = "") -> Condition:
        """Return the negative condition that diffusers pairs with an image prompt. See `StableDiffusion`."""
        return self.text_condition(prompt)

    def predict_noise(
        self,
        z: Tensor,
        timestep: Timestep,
        conditions: Condition,
        record: Sequence[Site] = (),
        replace: Mapping[Site, Replacement] | None = None,
        **unet_arguments: Any,
    ) -> tuple[Tensor, dict[Site, Tensor]]:
        """Run the U-Net once, on one latent under each of several conditions.

        Args:
            z: The noisy latent, 1 x 4 x height x width.
            timestep: The timestep of `z`.
            conditions: One condition per sample of the batch.
            record: The sites whose features are returned.
            replace: The features to inject or edit, as for `hooks`.
            **unet_arguments: Passed to `call_unet`.

        Returns:
            The noise prediction, batch x 4 x height x width in float32, and the recorded features.

        Raises:
            SettingError: If an argument needs an IP-Adapter or a ControlNet that the model does not have.
        """
        self._check_adapter_arguments(unet_arguments)
        tensors, replace = get_condition_tensors(conditions), dict(replace or {})
        latents = z.to(self.dtype).expand(len(tensors[HIDDEN_STATES]), -1, -1, -1).contiguous()
        t, record = torch.full((1,), timestep.t, device=z.device), sites.expand_sites(self.unet, record)

        # A CUDA graph takes a flat list of tensors.
        def run_unet(latents: Tensor, t: Tensor, *values: Any) -> list[Tensor]:
            remaining_values = iter(values)
            condition = {name: next(remaining_values) for name in tensors}
            replacements = {site: next(remaining_values) for site in replace}
            arguments = {name: next(remaining_values) for name in unet_arguments}
            # An extra argument may differ between the samples.
            shares_prefix = self.shares_batch_prefix and not arguments
            prefix_sharing = share_batch_prefix(self.unet, len(latents)) if shares_prefix else nullcontext()
            with prefix_sharing, hooks(self.unet, record, replacements) as features:
                return [self.call_unet(latents, t, condition, **arguments), *(features[site] for site in record)]

        graph_key = tuple(record), tuple(tensors), tuple(replace), tuple(unet_arguments)
        inputs: tuple[Any, ...] = latents, t, *tensors.values(), *replace.values(), *unet_arguments.values()
        if self.uses_cuda_graphs:
            output, *recorded = self.memory.run_graphed(self.unet_probe, graph_key, run_unet, *inputs)
        else:
            output, *recorded = run_unet(*inputs)
        return self.schedule.to_noise(output.float(), z, timestep), dict(zip(record, recorded, strict=True))

    def call_unet(self, latents: Tensor, t: Tensor, condition: dict[str, Tensor], **unet_arguments: Any) -> Tensor:
        """Return the U-Net's raw output for a batch. `unet_arguments` are keywords of its `forward`."""
        return self.unet(latents, t, condition[HIDDEN_STATES], **unet_arguments).sample

    def _check_adapter_arguments(self, unet_arguments: Mapping[str, Any]) -> None:
        for name, adapter, is_loaded in (
            ("control_pixels", "controlnet", self.has_controlnet),
            ("control_scale", "controlnet", self.has_controlnet),
            ("ip_adapter_layers", "ip_adapter", self.has_ip_adapter),
        ):
            if name in unet_arguments and not is_loaded:
                raise SettingError(f"{name} needs a model loaded with {adapter}=..., and {self.name} has none")

    def _create_probe_condition(self) -> dict[str, Tensor]:
        shape = 1, PROBE_TOKEN_COUNT, self.unet.config.cross_attention_dim
        return {HIDDEN_STATES: create_probe_input(shape, self.device, self.dtype)}

    def _run_unet_probe(self, **unet_arguments: Any) -> list[Tensor]:
        latent = create_probe_input(PROBE_LATENT_SHAPE, self.device, self.dtype)
        t = torch.full((1,), PROBE_TIMESTEP, device=self.device)
        return [self.call_unet(latent, t, self._create_probe_condition(), **unet_arguments)]
