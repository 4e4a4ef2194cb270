"""Records and replaces the features of a diffusers U-Net inside a `with` block, using torch's forward hooks.

    with hooks(unet, record=sites(["key", "value"], range(6, 12))) as style_features:
        unet(style_latent, t, condition)
    with hooks(unet, replace=style_features):
        noise = unet(content_latent, t, condition).sample

Each `hooks` call opens a scope, and scopes nest. The result must not depend on torch's hook order, which is the order
of registration (outermost scope first), so:

- At each site, only the hook of the outermost scope that uses the site acts. It calls `_apply_scopes` for all of them.
- Only the innermost scope that replaces a key or value checks their token counts, since its check runs last.

A scope identifies a hook point by its normalized site, since `block=None` and `block=0` are equivalent in a layer with
one transformer block.
"""

import threading
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from stylelab.engine import attention
from stylelab.engine.sites import (
    CROSS_PREFIX,
    PROJECTIONS,
    Site,
    check_architecture,
    expand_sites,
    get_layers,
    get_site_layer,
    get_site_module,
    get_site_projection,
)
from stylelab.errors import ModelError, SettingError

FeatureTransform = Callable[[Tensor], Tensor]
# A tensor is injected instead of the feature, broadcast over the batch. A function maps the feature to a new one.
Replacement = Tensor | FeatureTransform


@contextmanager
def hooks(
    unet: Any, record: Iterable[Site] = (), replace: Mapping[Site, Replacement] | None = None
) -> Iterator[dict[Site, Tensor]]:
    """Record and replace features in every forward pass of `unet` that this thread runs inside the `with` block.

    Calls nest, and each removes only its own hooks on exit, also after an exception. At a site, the order is:

    1. The innermost replacement tensor, if there is one, is injected.
    2. Each replacement function is applied, innermost first.
    3. The result is recorded.

    Args:
        unet: A diffusers `UNet2DConditionModel`, or a pipeline or model that has one as `unet`.
        record: The sites to record. `Site` lists the shapes of their features.
        replace: For each site, a tensor whose batch size is 1 or that of the pass, or a function of the feature.

    Yields:
        A dictionary with the features of the latest forward pass. They are neither copied nor detached. For a layer
        with several transformer blocks, it has one site per block, with an explicit `block`.

    Raises:
        SettingError: On entry, if a site does not exist. In a forward pass, if the replacements leave an attention
            layer with different numbers of keys and values.
        ModelError: On entry, if the architecture is not supported. In a forward pass, if it does not reach a site.
    """
    unet = getattr(unet, "unet", unet)
    check_architecture(unet)
    replacements = _index_replacements(unet, replace or {})
    scope = _HookScope(unet, {site: [] for site in replacements}, replacements)
    for site in expand_sites(unet, record):
        scope.sites.setdefault(_normalize_site(unet, site), []).append(site)
    replaced_attentions = {
        site.with_part("key") for site in scope.replace if site.part.removeprefix(CROSS_PREFIX) in ("key", "value")
    }
    with ExitStack() as cleanup:
        if scope.sites:
            _register_forward_pass_checks(cleanup, scope)
        for site in scope.sites:
            _register_site_hooks(cleanup, scope, site)
        # Registered after the site hooks, so that the checks receive the replaced features.
        for key_site in replaced_attentions:
            _register_token_count_check(cleanup, scope, key_site)
        _open_scopes.stack.append(scope)
        cleanup.callback(_open_scopes.stack.remove, scope)
        yield scope.recorded


@contextmanager
def share_batch_prefix(unet: nn.Module, batch_size: int) -> Iterator[None]:
    """Run the layers before the first cross-attention on one sample, and broadcast their outputs to `batch_size`.

    This is exact only if all samples have the same latent and timestep, and the condition enters by cross-attention
    alone, as in classifier-free guidance on Stable Diffusion 1.x and 2.x. SDXL's pooled embedding violates that.
    """
    shared_modules = []
    for layer in get_layers(unet, "encoder"):
        shared_modules.append(layer.resnet)
        if layer.blocks:
            shared_modules.append(layer.blocks[0].attn1)
            break
    select_first_sample = _ThreadLocalHook(lambda inputs: tuple(batch[:1] for batch in inputs))
    with ExitStack() as cleanup:
        for module in shared_modules:
            cleanup.enter_context(module.register_forward_pre_hook(select_first_sample))
            transform_output(cleanup, module, lambda output: output.expand(batch_size, *output.shape[1:]))
        yield


def count_hooks(modules: Iterable[nn.Module]) -> int:
    """Return the number of forward hooks and pre-hooks that would act on `modules` in this thread.

    This includes torch's global hooks, and a `forward` that is overridden on the instance, as by accelerate.
    """
    torch_globals = nn.modules.module
    registered = [*torch_globals._global_forward_pre_hooks.values(), *torch_globals._global_forward_hooks.values()]
    for module in modules:
        if module._forward_pre_hooks or module._forward_hooks:
            registered += [*module._forward_pre_hooks.values(), *module._forward_hooks.values()]
        if "forward" in vars(module):
            registered.append(module.forward)
    return sum(not isinstance(hook, _ThreadLocalHook) or hook.is_active for hook in registered)


def has_hooks(network: nn.Module) -> bool:
    """Whether any hook would act on `network` or its submodules in this thread."""
    return count_hooks(network.modules()) > 0


@dataclass(eq=False)
class _HookScope:
    """The arguments and the state of one `hooks` call.

    Attributes:
        unet: The hooked U-Net.
        sites: For each normalized site that is recorded or replaced, the keys under which it is recorded.
        replace: The replacement at each normalized site.
        recorded: The features, as `hooks` yields them.
        reached_sites: The normalized sites that the current forward pass has reached.
    """

    unet: Any
    sites: dict[Site, list[Site]]
    replace: dict[Site, Replacement]
    recorded: dict[Site, Tensor] = field(default_factory=dict)
    reached_sites: set[Site] = field(default_factory=set)


class _OpenScopes(threading.local):
    """The current thread's open scopes, outermost first."""

    def __init__(self) -> None:
        self.stack: list[_HookScope] = []

    def find_using(self, unet: nn.Module, site: Site) -> list[_HookScope]:
        """Return the scopes that record or replace `site`, outermost first."""
        return [scope for scope in self.stack if scope.unet is unet and site in scope.sites]

    def find_replacing(self, unet: nn.Module, *sites: Site) -> list[_HookScope]:
        """Return the scopes that replace any of `sites`, outermost first."""
        return [scope for scope in self.stack if scope.unet is unet and any(site in scope.replace for site in sites)]


_open_scopes = _OpenScopes()


class _ThreadLocalHook:
    """A torch hook that acts only in the thread that created it. `function` does not receive the module."""

    def __init__(self, function: Callable[..., Any]) -> None:
        self.function, self.thread_id = function, threading.get_ident()

    def __call__(self, module: nn.Module, *arguments: Any) -> Any:
        return self.function(*arguments) if self.is_active else None

    @property
    def is_active(self) -> bool:
        return self.thread_id == threading.get_ident()


def _normalize_site(unet: nn.Module, site: Site) -> Site:
    """Return an expanded site with `block=None` if its layer has only one transformer block."""
    is_only_block = site.block == 0 and len(get_site_layer(unet, site).blocks) == 1
    return site._replace(block=None) if is_only_block else site


def _index_replacements(unet: nn.Module, replace: Mapping[Site, Replacement]) -> dict[Site, Replacement]:
    replacements: dict[Site, Replacement] = {}
    for requested_site, replacement in replace.items():
        if not (isinstance(replacement, Tensor) or callable(replacement)):
            raise SettingError(
                f"replace[{requested_site}] must be a tensor or a function, not {type(replacement).__name__}"
            )
        for site in expand_sites(unet, [requested_site]):
            if _normalize_site(unet, site) in replacements:
                raise SettingError(
                    f"replace has two entries for {site.part!r} in {site.location}; nest two `hooks` to apply both"
                )
            replacements[_normalize_site(unet, site)] = replacement
    return replacements


def _apply_scopes(scopes: list[_HookScope], site: Site, feature: Tensor) -> Tensor:
    """Inject, transform and record `feature` for `scopes` (outermost first), in the order that `hooks` documents."""
    innermost_first = [scope.replace[site] for scope in reversed(scopes) if site in scope.replace]
    tensors = [replacement for replacement in innermost_first if isinstance(replacement, Tensor)]
    if tensors:
        feature = tensors[0].expand(len(feature), *tensors[0].shape[1:])
    for replacement in innermost_first:
        if not isinstance(replacement, Tensor):
            feature = replacement(feature)
            # torch would take None to mean that the feature is unchanged.
            if not isinstance(feature, Tensor):
                raise SettingError(
                    f"the function that replaces {site.part!r} in {site.location} must return a tensor, "
                    f"not {type(feature).__name__}"
                )
    for scope in scopes:
        scope.reached_sites.add(site)
        for key in scope.sites[site]:
            scope.recorded[key] = feature
    return feature


def _register_forward_pass_checks(cleanup: ExitStack, scope: _HookScope) -> None:
    """Raise ModelError in a forward pass on which the scope's hooks would not take effect."""

    def start_pass(inputs: tuple[Any, ...]) -> None:
        scope.reached_sites.clear()
        if scope.replace and torch.is_grad_enabled() and scope.unet.is_gradient_checkpointing:
            raise ModelError(
                "replace cannot be combined with gradient checkpointing, which would recompute the features without "
                "the hooks; call unet.disable_gradient_checkpointing()"
            )

    def check_sites_reached(inputs: tuple[Any, ...], output: Any) -> None:
        for site in scope.sites:
            if site not in scope.reached_sites:
                raise ModelError(_describe_unreached_site(scope.unet, site))

    cleanup.enter_context(scope.unet.register_forward_pre_hook(_ThreadLocalHook(start_pass)))
    cleanup.enter_context(scope.unet.register_forward_hook(_ThreadLocalHook(check_sites_reached)))


def _describe_unreached_site(unet: nn.Module, site: Site) -> str:
    message = f"the forward pass did not reach {site.part!r} in {site.location}: the layer was skipped or compiled"
    processor = getattr(get_site_module(unet, site), "processor", None)
    if processor is None:
        return message
    return f"{message}, or its processor {type(processor).__name__} does not call to_q, to_k, to_v and to_out"


def _register_site_hooks(cleanup: ExitStack, scope: _HookScope, site: Site) -> None:
    module, part = get_site_module(scope.unet, site), site.part.removeprefix(CROSS_PREFIX)

    def apply_if_outermost(feature: Tensor) -> Tensor:
        scopes = _open_scopes.find_using(scope.unet, site)
        return _apply_scopes(scopes, site, feature) if scope is scopes[0] else feature

    # Where a tensor is injected, the layer's own output is discarded, so its input is cropped to save computation.
    is_discarded = isinstance(scope.replace.get(site), Tensor)
    if part == "residual":
        transform_output(cleanup, module.conv2, apply_if_outermost)
        if is_discarded:
            transform_input(cleanup, module.norm1, lambda feature_map: feature_map[..., :2, :2])
    elif part in PROJECTIONS:
        projection = get_site_projection(scope.unet, site)
        cleanup.enter_context(_unfuse_projections(module))
        transform_output(cleanup, projection, apply_if_outermost)
        if is_discarded:
            transform_input(cleanup, projection, lambda tokens: tokens[:, :1])
    elif part == "input":
        transform_input(cleanup, module, apply_if_outermost)
    elif part in ("output", "block_output"):
        transform_output(cleanup, module, apply_if_outermost)
    elif part == "skip":
        _transform_skip(cleanup, scope.unet, site, apply_if_outermost)
    elif part == "layer_output":
        _transform_layer_output(cleanup, module, apply_if_outermost)
    else:
        _register_probabilities_hook(cleanup, scope, site)


@contextmanager
def _unfuse_projections(module: Any) -> Iterator[None]:
    """Make an `Attention` call `to_q`, `to_k` and `to_v`, which `fuse_qkv_projections` keeps but bypasses."""
    from diffusers.models.attention_processor import AttnProcessor2_0, FusedAttnProcessor2_0

    fused_processor = module.processor
    if type(fused_processor) is not FusedAttnProcessor2_0:
        yield
        return
    unfused_processor = module.processor = AttnProcessor2_0()
    try:
        yield
    finally:
        if module.processor is unfused_processor:  # otherwise the caller has set another inside the block
            module.processor = fused_processor


def _register_probabilities_hook(cleanup: ExitStack, scope: _HookScope, site: Site) -> None:
    """Fused attention never materializes the probabilities, so they are recomputed from the query and the key."""
    module, projection_sites = get_site_module(scope.unet, site), [site.with_part(part) for part in PROJECTIONS]
    projections = cleanup.enter_context(hooks(scope.unet, record=projection_sites))

    def start_attention(inputs: tuple[Any, ...], keywords: dict[str, Any]) -> None:
        projections.clear()
        if keywords.get("attention_mask") is not None:
            raise ModelError(f"{site.part!r} in {site.location} cannot be computed with an attention_mask")

    def recompute_if_outermost(fused_output: Tensor) -> Tensor:
        scopes = _open_scopes.find_using(scope.unet, site)
        # Without all three projections the site is not reached, which is reported at the end of the pass.
        if scope is not scopes[0] or len(projections) < len(projection_sites):
            return fused_output
        query, key, value = (projections[projection_site] for projection_site in projection_sites)
        weights = _apply_scopes(scopes, site, attention.compute_attention_weights(query, key, module.heads))
        # Recording alone must not change the output, even by rounding.
        if not _open_scopes.find_replacing(scope.unet, site):
            return fused_output
        # An IP-Adapter's processor adds its image term before `to_out`. With the default processor, this is zero.
        added_terms = fused_output - attention.compute_attention(query, key, value, module.heads)
        return attention.apply_attention_weights(weights, value) + added_terms

    cleanup.enter_context(module.register_forward_pre_hook(_ThreadLocalHook(start_attention), with_kwargs=True))
    transform_input(cleanup, module.to_out[0], recompute_if_outermost)


def _register_token_count_check(cleanup: ExitStack, scope: _HookScope, key_site: Site) -> None:
    """Fused attention does not check that there is one value per key, and would read out of bounds."""
    value_site, token_counts = key_site.with_part("value"), dict[Site, int]()

    def check_token_count(site: Site, feature: Tensor) -> Tensor:
        token_counts[site] = feature.shape[1]
        is_innermost = scope is _open_scopes.find_replacing(scope.unet, key_site, value_site)[-1]
        if is_innermost and len(set(token_counts.values())) > 1:
            raise SettingError(
                f"{key_site.location} has {token_counts[key_site]} keys and {token_counts[value_site]} values; "
                "replace both, or record them from an image of the same size"
            )
        return feature

    reset_counts = _ThreadLocalHook(lambda inputs: token_counts.clear())
    cleanup.enter_context(get_site_module(scope.unet, key_site).register_forward_pre_hook(reset_counts))
    for site in (key_site, value_site):
        transform_output(cleanup, get_site_projection(scope.unet, site), partial(check_token_count, site))


def _transform_skip(cleanup: ExitStack, unet: nn.Module, site: Site, transform: FeatureTransform) -> None:
    """Apply `transform` to the skip connection's channels of a decoder resnet's input, until `cleanup` closes."""
    # The input is [previous layer's output; skip]. The middle keeps the channel count of the encoder's last layer.
    previous_layers = [get_layers(unet, "encoder")[-1], *get_layers(unet, "decoder")]
    backbone_channel_count = previous_layers[site.layer].resnet.out_channels

    def transform_skip_channels(resnet_input: Tensor) -> Tensor:
        backbone, skip = resnet_input[:, :backbone_channel_count], resnet_input[:, backbone_channel_count:]
        new_skip = transform(skip)
        return resnet_input if new_skip is skip else torch.cat([backbone, new_skip], dim=1)

    transform_input(cleanup, get_site_module(unet, site), transform_skip_channels)


def _transform_layer_output(cleanup: ExitStack, module: nn.Module, transform: FeatureTransform) -> None:
    """Apply `transform` to the output of a resnet (a tensor) or a transformer (a tuple), until `cleanup` closes."""

    def transform_and_copy(inputs: tuple[Any, ...], output: Tensor | tuple[Tensor]) -> Tensor | tuple[Tensor]:
        # The U-Net receives a copy, since FreeU and T2I-Adapter modify this feature in place.
        if isinstance(output, Tensor):
            return transform(output).clone()
        return (transform(output[0]).clone(),)

    # Prepended to run before `share_batch_prefix` broadcasts the output, of which the next layer reads one sample.
    cleanup.enter_context(module.register_forward_hook(_ThreadLocalHook(transform_and_copy), prepend=True))


def transform_input(cleanup: ExitStack, module: nn.Module, transform: FeatureTransform) -> None:
    """Apply `transform` to the first argument of `module`, until `cleanup` closes."""
    hook = _ThreadLocalHook(lambda inputs: (transform(inputs[0]), *inputs[1:]))
    cleanup.enter_context(module.register_forward_pre_hook(hook))


def transform_output(cleanup: ExitStack, module: nn.Module, transform: FeatureTransform) -> None:
    """Apply `transform` to the output of `module`, until `cleanup` closes."""
    cleanup.enter_context(module.register_forward_hook(_ThreadLocalHook(lambda inputs, output: transform(output))))
