"""Metric plots and architecture diagrams."""

from collections.abc import Mapping, Sequence
from functools import partial
from itertools import pairwise
from typing import Any

import pandas as pd
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.text import Text
from torch import Tensor

from stylelab.analysis.plotting.curves import Point, plot_curves
from stylelab.engine import sites
from stylelab.models.networks.dual_network import DualNetwork
from stylelab.pipeline.settings import Settings

STYLE_COLOR, CONTENT_COLOR, NEUTRAL_COLOR = "#fde3c8", "#d3e6f5", "#e6e6e6"
LAYERS_PER_UP_BLOCK = 3


def plot_trade_off(curves: Mapping[str, Mapping[Any, pd.Series]], labels: Mapping[str, str]) -> Figure:
    """Plot style loss against content distance, with one curve per method.

    Args:
        curves: For each method and each value of its swept setting, the scores by role.
        labels: The axis labels by role, as in `Scorer.labels`.
    """
    points = {
        name: [
            Point(scores["content_distance"], scores["style_loss"], label=str(value)) for value, scores in curve.items()
        ]
        for name, curve in curves.items()
    }
    return plot_curves(points, labels["content_distance"], labels["style_loss"], y_min=0)


def draw_diffusest_diagram() -> Figure:
    """Draw DiffuseST's content, target and style branches, and the injections between them."""
    figure = Figure(figsize=(12, 4.4), layout="constrained")
    axes = figure.add_subplot(xlim=(-0.4, 4.5), ylim=(-0.4, 3.1))
    axes.axis("off")
    draw_box = partial(_draw_box, axes)
    content = [
        draw_box(0, 2.7, "content $I^c$", CONTENT_COLOR),
        draw_box(1, 2.7, "DDIM inversion\n$z^c_0 \\to z^c_T$", CONTENT_COLOR),
        draw_box(2.1, 2.7, "content branch\nU-Net on $z^c_t$", CONTENT_COLOR),
    ]
    target = [
        draw_box(1, 1.5, "initial latent\n$\\hat z_T = z^c_T$", NEUTRAL_COLOR),
        draw_box(
            2.1, 1.5, "target branch, $t > \\alpha T$\ninject $\\Delta\\phi^c$, $Q^c$, $K^c$ (Eq. 4)", NEUTRAL_COLOR
        ),
        draw_box(3.3, 1.5, "target branch, $t \\leq \\alpha T$\ninject $K^s$, $V^s$ (Eq. 5)", NEUTRAL_COLOR),
        draw_box(4.2, 1.5, "result\n$\\hat z_0$", NEUTRAL_COLOR),
    ]
    style = [
        draw_box(0, 0, "style $I^s$", STYLE_COLOR),
        draw_box(1, 0, "DDIM inversion\n$z^s_0 \\to z^s_{\\alpha T}$", STYLE_COLOR),
        draw_box(3.3, 0, "style branch\nU-Net on $z^s_t$", STYLE_COLOR),
    ]
    condition = draw_box(2.1, 0.6, "embedding $v^{st}$ (Eq. 2)", STYLE_COLOR)
    _draw_arrows(axes, content, target, style, [content[1], target[0]], [content[2], target[1]], [style[2], target[2]])
    _draw_arrows(axes, [style[0], condition, target[1]], [condition, target[2]])
    return figure


def draw_unet_layers(unet: Any, settings: Settings) -> Figure:
    """Draw the numbered layers of a diffusers U-Net, and the features that `settings` inject in each decoder layer."""
    figure = Figure(figsize=(12, 4.6), layout="constrained")
    axes = figure.add_subplot(ylim=(-3.6, 3.6), xticks=[])
    encoder, middle, decoder = (sites.get_layers(unet, side) for side in sites.SIDES)
    block_count = len(unet.up_blocks)
    # (layer, label, y), where y = 0 is the lowest resolution.
    nodes = [
        *((layer, str(i), block_count - 1 - i * block_count // len(encoder)) for i, layer in enumerate(encoder)),
        *((layer, "m", 0) for layer in middle),
        *((layer, str(i), i // LAYERS_PER_UP_BLOCK) for i, layer in enumerate(decoder)),
    ]
    boxes = [
        _draw_box(axes, x, y, label, NEUTRAL_COLOR if layer.transformer else "white")
        for x, (layer, label, y) in enumerate(nodes)
    ]
    _draw_arrows(axes, boxes)
    decoder_x = len(encoder) + len(middle)
    injections = {
        "content residual": (settings.residual_layers, CONTENT_COLOR),
        "content Q and K": (settings.content_layers, CONTENT_COLOR),
        "style K and V": (settings.style_layers, STYLE_COLOR),
    }
    for row, (layers, color) in enumerate(injections.values(), 1):
        axes.barh(
            -row,
            width=0.9,
            height=0.6,
            left=[decoder_x + layer - 0.45 for layer in layers],
            color=color,
            edgecolor="gray",
        )
    resolutions = [f"1/{2 ** (block_count - 1 - y)} latent resolution" for y in range(block_count - 1)]
    axes.set_yticks([*range(block_count), -1, -2, -3], [*resolutions, "latent resolution", *injections])
    axes.set(
        xlim=(-1, len(boxes)),
        xlabel="encoder (down blocks), mid block (m) and decoder (up blocks); "
        "gray layers have attention; skip connections are not drawn",
    )
    axes.spines[:].set_visible(False)
    return figure


def draw_dual_cldm_diagram(network: DualNetwork, stages: Sequence[Tensor]) -> Figure:
    """Draw Dual-cLDM's style and content paths.

    Args:
        network: Provides the widths and the variant.
        stages: The style backbone's five feature maps, each batch x channels x height x width.
    """
    figure = Figure(figsize=(12, 4.4), layout="constrained")
    axes = figure.add_subplot(xlim=(-0.5, 5.5), ylim=(-0.4, 3.4))
    axes.axis("off")
    draw_box, config = partial(_draw_box, axes), network.dual_config
    resnet_names = ["stem", *(f"stage {number}: F(x) = H(x) + x" for number in range(1, 5))]
    stage_names = resnet_names if config.backbone == "resnet" else ["block"] * len(resnet_names)
    stage_labels = [
        f"{name}\n{' x '.join(map(str, stage.shape[1:]))}" for name, stage in zip(stage_names, stages, strict=False)
    ]
    style_path = [draw_box(x, 3, label, STYLE_COLOR) for x, label in enumerate(["style image", *stage_labels])]
    statistics = draw_box(
        3, 1.9, f"per-channel std and mean: {sum(network.style_mlp.stage_sizes):,} values", STYLE_COLOR
    )
    mlp = draw_box(3, 1, f"style MLP: {config.embedding_width} values,\nadded to the timestep embedding", STYLE_COLOR)
    content_labels = [
        "content latent",
        "AdaIN" if config.adain else "instance norm",
        f"refiner\n{config.refined_channels} channels",
    ]
    content_path = [draw_box(x, 0, label, CONTENT_COLOR) for x, label in enumerate(content_labels)]
    unet = draw_box(3, 0, f"adaLN-Zero U-Net\nwidths {', '.join(map(str, config.widths))}", NEUTRAL_COLOR)
    noisy_latent = draw_box(1.5, 1, "noisy latent", NEUTRAL_COLOR)
    prediction = draw_box(4.2, 0, "noise prediction", NEUTRAL_COLOR)
    _draw_arrows(axes, style_path, [statistics, mlp, unet], [*content_path, unet, prediction], [noisy_latent, unet])
    _draw_arrows(axes, *([stage, statistics] for stage in style_path[1:]))
    return figure


def _draw_box(axes: Axes, x: float, y: float, label: str, color: str) -> Text:
    return axes.text(x, y, label, ha="center", va="center", bbox={"boxstyle": "round,pad=0.5", "fc": color})


def _draw_arrows(axes: Axes, *paths: Sequence[Text]) -> None:
    """Connect the consecutive boxes of each path."""
    for path in paths:
        for start, end in pairwise(path):
            axes.annotate(
                "",
                end.get_position(),
                start.get_position(),
                arrowprops={"arrowstyle": "->", "patchA": start.get_bbox_patch(), "patchB": end.get_bbox_patch()},
                zorder=5,
            )
