"""Stable Diffusion XL: two text encoders, a pooled text embedding and size conditioning, at 1024 px."""

from typing import Any

import torch
from torch import Tensor

from stylelab.engine.conditions import HIDDEN_STATES
from stylelab.engine.probes import Probe, create_probe_input
from stylelab.engine.tiles import VAE_SCALE_FACTOR, Tiling
from stylelab.errors import SettingError
from stylelab.models.devices import freeze_on_device
from stylelab.models.loading.components import PipelineComponents
from stylelab.models.stable_diffusion import PROBE_PROMPT, StableDiffusion, project_token_embeddings, tokenize_text

POOLED_TEXT = "text_embeds"

# stylelab's own mapping, which no paper specifies and which has not been evaluated on real weights. Decoder layer n of
# SDXL has the stride and the width of Stable Diffusion's layer n + 3. Only its layers 0 to 5 have attention.
LAYER_DEFAULTS: dict[str, dict[str, tuple[int, ...]]] = {
    "diffusest": {
        "residual_layers": (0, 1, 2, 3, 4, 5),
        "content_layers": (1, 2, 3, 4, 5),
        "style_layers": (1, 2, 3, 4, 5),
    },
    "styleid": {"style_layers": (3, 4, 5)},
    "attention-distillation": {"layers": (3, 4, 5)},
    "z-star": {"style_layers": (3, 4, 5)},
    "cross-image-attention": {"style_layers": (3, 4, 5)},
    "instant-style": {"style_layers": (1,)},  # the exception: InstantStyle's authors chose this layer, on SDXL
}


class StableDiffusionXL(StableDiffusion):
    """The SDXL base model. A condition is a dictionary of the token embeddings and the pooled embedding."""

    default_size = 1024
    style_size_range = (0, 1024)
    tiling = Tiling(max_untiled_area=128 * 192, max_tile_size=128)  # 1024 x 1536 px, and tiles of 1024 px
    has_sd_latents = False
    shares_batch_prefix = False  # the pooled embedding enters every resnet
    uses_cuda_graphs = False  # their memory pool would add to the peak, and kernels this large hide the launch time

    def __init__(self, name: str, components: PipelineComponents, device: torch.device, dtype: torch.dtype) -> None:
        super().__init__(name, components, device, dtype)
        self.tokenizer_2 = components.tokenizer_2
        self.text_encoder_2 = freeze_on_device(components.text_encoder_2, device, dtype)
        self.force_zeros_for_empty_prompt = components.force_zeros_for_empty_prompt

    def get_default_overrides(self, method: str, preset: str) -> dict[str, Any]:
        """Return the layers of SDXL that correspond to the method's layers in Stable Diffusion."""
        return dict(LAYER_DEFAULTS.get(method, {}))

    def select_vae_dtype(self, vae: Any, dtype: torch.dtype) -> torch.dtype:
        """SDXL's VAE overflows in float16. A VAE that was retrained not to has `force_upcast` set to False."""
        return torch.float32 if dtype == torch.float16 and vae.config.force_upcast else dtype

    def encode_prompt(self, prompt: str) -> dict[str, Tensor]:
        """Return both encoders' penultimate hidden states, joined along the channels, and the second's pooled output.

        The empty prompt gives zeros if `force_zeros_for_empty_prompt` is set, like diffusers' default negative prompt.
        """
        first_ids, second_ids = self.tokenize(prompt), self._tokenize_second(prompt)

        def compute_hidden_states() -> Tensor:
            first_output = self.text_encoder(first_ids, output_hidden_states=True)
            second_output = self.text_encoder_2(second_ids, output_hidden_states=True)
            return torch.cat([first_output.hidden_states[-2], second_output.hidden_states[-2]], dim=2).to(self.dtype)

        def compute_pooled_embedding() -> Tensor:
            return self.text_encoder_2(second_ids).text_embeds.to(self.dtype)

        probes = [self.text_probe, self._second_text_probe]
        token_ids = tuple(torch.cat([first_ids[0], second_ids[0]]).cpu().tolist())
        with torch.no_grad(), self.memory.frozen():
            condition = {
                HIDDEN_STATES: self.memory.get_or_compute(probes, (HIDDEN_STATES, token_ids), compute_hidden_states),
                POOLED_TEXT: self.memory.get_or_compute(probes, (POOLED_TEXT, token_ids), compute_pooled_embedding),
            }
        if not prompt and self.force_zeros_for_empty_prompt:
            return {name: torch.zeros_like(tensor) for name, tensor in condition.items()}
        return condition

    def get_added_conditions(self, latents: Tensor, condition: dict[str, Tensor]) -> dict[str, Any]:
        """Add the pooled embedding, and the time ids of an uncropped image with the size of `latents`."""
        if POOLED_TEXT not in condition:
            raise SettingError(
                f"{self.name} is an SDXL model, and the condition has no {POOLED_TEXT}; "
                "create it with model.text_condition or model.style_condition"
            )
        size, crop_origin = [VAE_SCALE_FACTOR * length for length in latents.shape[2:]], [0, 0]
        time_ids = torch.tensor([size + crop_origin + size] * len(latents), device=latents.device, dtype=latents.dtype)
        sdxl_conditions = {POOLED_TEXT: condition[POOLED_TEXT], "time_ids": time_ids}
        return super().get_added_conditions(latents, condition) | sdxl_conditions

    @property
    def probes(self) -> list[Probe]:
        return [*super().probes, self._second_text_probe]

    def decode_preview(self, latent: Tensor) -> Tensor:
        """Decode with the VAE, uncached: the shipped preview decoder knows only Stable Diffusion's latents."""
        return self.autoencoder.decode(latent)

    @property
    def _second_text_probe(self) -> Probe:
        def run_probe() -> list[Tensor]:
            output = self.text_encoder_2(self._tokenize_second(PROBE_PROMPT))
            return [output.text_embeds, output.last_hidden_state, project_token_embeddings(self.text_encoder_2)]

        config = len(self.tokenizer_2), self.force_zeros_for_empty_prompt
        return Probe("text_encoder_2", self.text_encoder_2, run_probe, config)

    def _tokenize_second(self, text: str) -> Tensor:
        """The second tokenizer has another padding token."""
        return tokenize_text(self.tokenizer_2, text, self.text_encoder_2.config.max_position_embeddings).to(self.device)

    def _create_probe_condition(self) -> dict[str, Tensor]:
        pooled_embedding = create_probe_input((1, self.text_encoder_2.config.projection_dim), self.device, self.dtype)
        return super()._create_probe_condition() | {POOLED_TEXT: pooled_embedding}
