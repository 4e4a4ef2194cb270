"""Selects the VAE that a model runs: its own, or a substitute that is loaded on first use."""

from collections.abc import Hashable, Iterator
from contextlib import contextmanager

from stylelab.engine.cache import ModelCache
from stylelab.errors import SettingError
from stylelab.models.autoencoder import Autoencoder
from stylelab.models.identity import WeightIdentity
from stylelab.models.loading import names, vae_names
from stylelab.models.loading.vae_loader import load_vae
from stylelab.utils.files import PathLike


class VaeSelectionMixin:
    """The part of `Model` that implements the setting `vae`. `Model` sets the attributes that have no value here."""

    name: str
    memory: ModelCache
    full_autoencoder: Autoencoder
    _identity: WeightIdentity
    _substitute_vaes: dict[Hashable, Autoencoder]

    default_vae = vae_names.FULL
    has_sd_latents = True  # the guided preset's networks and the preview decoder know only Stable Diffusion's VAE
    _selected_vae: str | None = None

    @property
    def autoencoder(self) -> Autoencoder:
        """The VAE that `encode` and `decode` run: that of the enclosing `use_vae` block, or else `default_vae`."""
        with self.memory.lock:  # waits until another thread's block has ended
            name = self._selected_vae or self.default_vae
            return self.full_autoencoder if name == vae_names.FULL else self._get_substitute_vae(name)

    @contextmanager
    def use_vae(self, vae: PathLike) -> Iterator[None]:
        """Select a VAE in the block, as the setting `vae` of `stylize` does for one run.

        Raises:
            SettingError: If `vae` is invalid, or has another latent space than the model.
        """
        name = vae_names.validate_vae(vae)
        if vae_names.find_distilled_checkpoint(name) and not self.has_sd_latents:
            raise SettingError(f"vae={name!r} has the latent space of Stable Diffusion 1.x and 2.x, not of {self.name}")
        with self.memory.lock:
            previous_name, self._selected_vae = self._selected_vae, name
            try:
                yield
            finally:
                self._selected_vae = previous_name

    def _get_substitute_vae(self, name: str) -> Autoencoder:
        key = name, names.get_path_versions(vae_names.list_local_files(name))
        if key not in self._substitute_vaes:
            self._substitute_vaes[key] = load_vae(name, self.full_autoencoder)
            # The distilled VAE shares weights with the model's own, so it inherits their edits.
            if not self._identity.find_edits(self.memory, [self.full_autoencoder.probe]):
                self._identity.mark_unedited(self.memory, [self._substitute_vaes[key].probe])
        return self._substitute_vaes[key]
