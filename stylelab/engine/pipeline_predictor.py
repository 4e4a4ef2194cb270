"""The noise prediction of a stock diffusers Stable Diffusion or SDXL pipeline, which is used through duck typing."""

import math
from collections.abc import Callable, Sequence
from numbers import Real
from typing import Any, NamedTuple

import torch
from torch import Tensor

from stylelab.engine.schedule import Schedule, Timestep
from stylelab.errors import ModelError, SettingError
from stylelab.utils.sampling_options import DDIM

# Maps (z_t, timestep) to the noise prediction. `Schedule.to_noise` converts the output of a v-prediction model.
NoisePredictor = Callable[[Tensor, Timestep], Tensor]
Prompt = str | Sequence[str]


class Conditioning(NamedTuple):
    """The arguments of `sample_latent` and `invert_latent` that only a pipeline uses."""

    prompt: Prompt = ""
    negative_prompt: Prompt | None = None
    guidance: float = 1.0
    ip_adapter_image: Any = None


class Denoiser(NamedTuple):
    """A noise predictor, its noise schedule, the solver that it uses by default, and the dtype of its results."""

    predict: NoisePredictor
    schedule: Schedule
    default_solver: Any
    dtype: torch.dtype


def resolve_denoiser(pipeline: Any, z: Tensor, schedule: Schedule | None, conditioning: Conditioning) -> Denoiser:
    """Return the `Denoiser` of a diffusers pipeline, or of a noise predictor with `schedule`, for latents like `z`.

    Raises:
        SettingError: If an argument is invalid, or does not apply to the kind of `pipeline`.
        ModelError: If the pipeline's architecture is not supported.
    """
    if not isinstance(z, Tensor):
        raise SettingError(f"the latent must be a tensor, not {type(z).__name__}")
    if hasattr(pipeline, "scheduler"):
        if schedule is not None:
            raise SettingError(f"schedule must be None with a pipeline, not {schedule!r}; pass steps by keyword")
        return _create_pipeline_denoiser(pipeline, z.shape, conditioning)
    if not callable(pipeline) or not isinstance(schedule, Schedule):
        raise SettingError(
            "pipeline must be a diffusers pipeline, or a noise predictor with a Schedule, "
            f"not {type(pipeline).__name__} with schedule={schedule!r}"
        )
    for name, default in Conditioning._field_defaults.items():
        if (value := getattr(conditioning, name)) != default:
            raise SettingError(f"{name}={value!r} has no effect on a noise predictor; it needs a pipeline")
    return Denoiser(pipeline, schedule, DDIM, z.dtype)


def _create_pipeline_denoiser(pipeline: Any, latent_shape: Sequence[int], conditioning: Conditioning) -> Denoiser:
    """Return a `Denoiser` that calls the pipeline's U-Net as the pipeline does, with classifier-free guidance."""
    _check_pipeline(pipeline)
    _check_inputs(pipeline.unet, latent_shape, conditioning)
    unet, device, schedule = pipeline.unet, pipeline._execution_device, Schedule.from_config(pipeline.scheduler.config)
    is_guided = conditioning.guidance > 1  # diffusers' rule
    hidden_states, added_conditions = _encode_conditions(pipeline, latent_shape, conditioning, is_guided)

    def predict_noise(z: Tensor, timestep: Timestep) -> Tensor:
        """Return the noise prediction for `z`, with its shape and device. Gradients flow only if `z` requires them."""
        latents = (torch.cat([z, z]) if is_guided else z).to(device, unet.dtype)
        with torch.set_grad_enabled(torch.is_grad_enabled() and z.requires_grad):
            prediction = unet(latents, timestep.t, hidden_states, added_cond_kwargs=added_conditions).sample.to(z)
        if is_guided:
            negative, positive = prediction.chunk(2)
            prediction = negative + conditioning.guidance * (positive - negative)
        return schedule.to_noise(prediction, z, timestep)

    return Denoiser(predict_noise, schedule, pipeline.scheduler, unet.dtype)


@torch.no_grad()
def _encode_conditions(
    pipeline: Any, latent_shape: Sequence[int], conditioning: Conditioning, is_guided: bool
) -> tuple[Tensor, dict[str, Any]]:
    """Return `encoder_hidden_states` and `added_cond_kwargs`. With guidance, the negative samples come first."""

    def concatenate_for_guidance(positive: Tensor, negative: Tensor) -> Tensor:
        return torch.cat([negative, positive]) if is_guided else positive

    batch_size, _, height, width = latent_shape
    negative_prompt = conditioning.negative_prompt
    positive, negative, *pooled = pipeline.encode_prompt(
        prompt=_expand_prompt("prompt", conditioning.prompt, batch_size),
        negative_prompt=(
            None if negative_prompt is None else _expand_prompt("negative_prompt", negative_prompt, batch_size)
        ),
        device=pipeline._execution_device,
        num_images_per_prompt=1,
        do_classifier_free_guidance=is_guided,
    )
    hidden_states = concatenate_for_guidance(positive, negative)
    added_conditions: dict[str, Any] = {}
    if pooled:  # SDXL
        size, crop_offset = [height * pipeline.vae_scale_factor, width * pipeline.vae_scale_factor], [0, 0]
        time_ids = hidden_states.new_tensor([*size, *crop_offset, *size]).repeat(len(hidden_states), 1)
        added_conditions = {"text_embeds": concatenate_for_guidance(*pooled), "time_ids": time_ids}
    if conditioning.ip_adapter_image is not None:
        added_conditions["image_embeds"] = pipeline.prepare_ip_adapter_image_embeds(
            conditioning.ip_adapter_image, None, pipeline._execution_device, batch_size, is_guided
        )
    return hidden_states, added_conditions


def _expand_prompt(name: str, prompt: Prompt, batch_size: int) -> list[str]:
    prompts = [prompt] * batch_size if isinstance(prompt, str) else prompt
    if not isinstance(prompts, Sequence) or len(prompts) != batch_size:
        raise SettingError(f"{name} must be a string, or a list of {batch_size} strings, not {prompt!r}")
    return list(prompts)


def _check_pipeline(pipeline: Any) -> None:
    if not hasattr(pipeline, "unet") or not hasattr(pipeline, "encode_prompt"):
        reason = "it has no unet or no encode_prompt"
    elif hasattr(pipeline, "controlnet") or hasattr(pipeline, "adapter"):
        reason = "its ControlNet or T2I-Adapter would be ignored"
    elif pipeline.unet.config.time_cond_proj_dim is not None:
        reason = "its U-Net embeds the guidance scale (time_cond_proj_dim)"
    elif pipeline.config.get("requires_aesthetics_score"):
        reason = "it is an SDXL refiner (requires_aesthetics_score)"
    else:
        return
    raise ModelError(
        f"pipeline must be a Stable Diffusion or SDXL text-to-image pipeline, not {type(pipeline).__name__}: "
        f"{reason}; pass a noise predictor and a schedule instead"
    )


def _check_inputs(unet: Any, latent_shape: Sequence[int], conditioning: Conditioning) -> None:
    channels, guidance = unet.config.in_channels, conditioning.guidance
    if len(latent_shape) != 4 or latent_shape[1] != channels:
        raise SettingError(f"the latent must be batch x {channels} x height x width, not {tuple(latent_shape)}")
    if not isinstance(guidance, Real) or not 0 <= guidance < math.inf:
        raise SettingError(f"guidance must be a finite number of at least 0, not {guidance!r}")
    if conditioning.negative_prompt and guidance <= 1:
        raise SettingError(f"negative_prompt={conditioning.negative_prompt!r} has no effect with guidance={guidance}")
    has_ip_adapter = unet.config.encoder_hid_dim_type == "ip_image_proj"
    if has_ip_adapter and conditioning.ip_adapter_image is None:
        raise SettingError("the pipeline has an IP-Adapter, so ip_adapter_image must be an image, not None")
    if not has_ip_adapter and conditioning.ip_adapter_image is not None:
        raise SettingError("ip_adapter_image has no effect: the pipeline has no IP-Adapter")
