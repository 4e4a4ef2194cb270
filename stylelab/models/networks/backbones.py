"""Pretrained image classifiers, used as feature extractors."""

from collections.abc import Sequence
from itertools import pairwise
from typing import Any

import torch
import torch.nn.functional as F
from safetensors import safe_open
from torch import Tensor, nn

from stylelab.engine.statistics import compute_std_mean
from stylelab.errors import SettingError
from stylelab.models.kernels.winograd import use_winograd
from stylelab.models.loading.hub import fetch_file, translate_load_errors

# Each backbone's timm name, and the channel count of each of its stages.
BACKBONES = {
    "vgg": ("vgg16.tv_in1k", (64, 128, 256, 512, 512)),
    "resnet": ("resnet50.a1_in1k", (64, 256, 512, 1024, 2048)),
}
VGG16_DEPTHS = (2, 2, 3, 3, 3)  # convolutions per block
IMAGENET_MEAN, IMAGENET_STD = (0.485, 0.456, 0.406), (0.229, 0.224, 0.225)


def create_timm_model(name: str, pretrained: bool, **options: Any) -> Any:
    """Call `timm.create_model`, with weights fetched by `hub`. Raises ModelError if they cannot be loaded."""
    import timm  # slow to import, and DiffuseST does not need it

    if not pretrained:
        return timm.create_model(name, **options)
    # timm would first initialize every weight, including the 120 million of VGG's classifier.
    with torch.device("meta"):
        network = timm.create_model(name, **options)
    with (
        translate_load_errors(f"timm/{name}"),
        safe_open(fetch_file(f"timm/{name}", "model.safetensors"), "pt") as file,
    ):
        # `features_only` drops the unused layers, and renames features.0 to features_0.
        file_keys = {key.replace(".", "_"): key for key in file.keys()}
        state_dict = {key: file.get_tensor(file_keys[key.replace(".", "_")]).clone() for key in network.state_dict()}
        network.load_state_dict(state_dict, assign=True)
    return network


class Backbone(nn.Module):
    """The first stages of the timm model `name`, frozen."""

    def __init__(self, name: str, stage_count: int = 5) -> None:
        super().__init__()
        self.network = create_timm_model(name, pretrained=True, features_only=True, out_indices=range(stage_count))
        self.eval().requires_grad_(False)

    def forward(self, pixels: Tensor) -> list[Tensor]:
        """Return each stage's feature map for batch x 3 x height x width pixels from -1 to 1."""
        return self.network(normalize_for_imagenet(pixels))

    def fold_batch_norms(self) -> "Backbone":
        """Fuse each BatchNorm into the preceding convolution, in place, and return `self`.

        This is faster, and avoids BatchNorm's backward pass, which is incorrect on some Apple GPUs.
        """
        for parent in list(self.network.modules()):
            for (conv_name, convolution), (norm_name, norm) in pairwise(list(parent.named_children())):
                if isinstance(convolution, nn.Conv2d) and isinstance(norm, nn.BatchNorm2d):
                    setattr(parent, conv_name, nn.utils.fuse_conv_bn_eval(convolution, norm))
                    setattr(parent, norm_name, nn.Identity())
        return self


class VggLayers(nn.Module):
    """VGG-16's convolutions and ReLUs, with average pooling as Gatys et al. recommend."""

    def __init__(self) -> None:
        super().__init__()
        network: Any = Backbone(BACKBONES["vgg"][0]).network
        convolutions = (module for module in network.modules() if isinstance(module, nn.Conv2d))
        names = [f"conv{block}_{index + 1}" for block, depth in enumerate(VGG16_DEPTHS, 1) for index in range(depth)]
        self.layers = nn.ModuleDict(dict(zip(names, convolutions, strict=True)))
        use_winograd(self)

    def forward(self, pixels: Tensor, layer_names: Sequence[str]) -> dict[str, Tensor]:
        """Return the activations after the ReLUs of `layer_names`, such as conv4_2, for pixels from -1 to 1."""
        x, activations = normalize_for_imagenet(pixels), {}
        for name, convolution in self.layers.items():
            needs_pooling = name.endswith("_1") and name != "conv1_1"
            x = convolution(F.avg_pool2d(x, 2) if needs_pooling else x).relu_()
            if name in layer_names:
                activations[name] = x
            if len(activations) == len(set(layer_names)):
                break
        return activations


def normalize_for_imagenet(pixels: Tensor) -> Tensor:
    """Convert batch x 3 x height x width pixels from -1 to 1 to an ImageNet classifier's input, channels-last."""
    mean, std = pixels.new_tensor([IMAGENET_MEAN, IMAGENET_STD])[..., None, None]
    return (((pixels + 1) / 2 - mean) / std).contiguous(memory_format=torch.channels_last)


class FeatureStatistics(nn.Module):
    """Computes Dual-cLDM's style vector: the std and mean of each channel of each stage of a `BACKBONES` network."""

    def __init__(self, backbone: str = "resnet") -> None:
        super().__init__()
        if backbone not in BACKBONES:
            raise SettingError(f"backbone must be one of {', '.join(BACKBONES)}, not {backbone!r}")
        self.backbone = Backbone(BACKBONES[backbone][0])

    def forward(self, pixels: Tensor) -> Tensor:
        """Map pixels from -1 to 1 to batch x 2,944 for VGG-16, or batch x 7,808 for ResNet-50."""
        return torch.cat(
            [moment.flatten(1) for stage in self.backbone(pixels) for moment in compute_std_mean(stage)], 1
        )
