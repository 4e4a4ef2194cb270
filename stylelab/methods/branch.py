"""An image's inversion, and the U-Net's features along that trajectory."""

from collections.abc import Hashable, Iterable, Iterator, Mapping, Sequence
from functools import cached_property, partial
from typing import TYPE_CHECKING

import torch
from torch import Tensor

from stylelab.engine import tiles
from stylelab.engine.conditions import Condition, get_condition_tensors, hash_condition
from stylelab.engine.inversion import Inverter
from stylelab.engine.progress import Step
from stylelab.engine.schedule import Timestep
from stylelab.engine.sites import PROJECTIONS, Site, expand_sites, get_site_projection
from stylelab.engine.tensors import hash_tensor
from stylelab.models.unet import UNetModel
from stylelab.utils.sampling_options import UserCode

if TYPE_CHECKING:
    from stylelab.methods.job import Job

# Per branch, in host memory. Features beyond it are computed when they are read, by the model as it is then.
MAX_RECORDED_BYTES = 2_000_000_000

Features = dict[Site, Tensor]


class Branch:
    """The result of `Job.invert`: one image's latents and features at each timestep.

    A DDIM inversion step and the branch's own forward pass both evaluate the U-Net at (z_t, t, condition), so the
    features are taken during inversion; other inversions may need one more pass per timestep. While the cache is
    active, the model cannot change, and features are read from the cache or recomputed on demand. Otherwise the branch
    records them, so that a later edit does not affect them.
    """

    def __init__(
        self, job: "Job", inverter: Inverter, condition: Condition, sites: Iterable[Site], subject: str
    ) -> None:
        self._job, self._inverter, self._subject = job, inverter, subject
        # A copy, since the caller may edit `condition` in place before the inversion continues.
        self._condition = {name: tensor.detach().clone() for name, tensor in get_condition_tensors(condition).items()}
        self._condition_hash = hash_condition(condition)
        self._model: UNetModel = job.model
        self.sites = tuple(expand_sites(self._model.unet, sites))
        self._cached_sites = tuple(dict.fromkeys(map(_get_cached_site, self.sites)))
        self._is_recording = bool(self.sites) and not self._model.memory.is_active(self._model.unet_probe)
        self._recorded: dict[tuple[Timestep, tiles.Tile], Features] = {}
        self._recorded_bytes = 0

    def latent(self, level: Timestep) -> Tensor:
        """Return z_t at the timestep `level`, cropped to the job's current tile."""
        return self._resolve_tile(self._job.window).crop(self.invert_to(level.index))

    @property
    def noise(self) -> Tensor:
        """z_T, the uncropped latent at the noisiest timestep. Despite the name, it is not a noise prediction."""
        return self.invert_to(self._job.steps - 1).clone()

    def features(self, level: Timestep) -> "BranchFeatures":
        """Return the features of the recorded sites at the timestep `level`, for the job's current tile."""
        return BranchFeatures(self, level, self._resolve_tile(self._job.window))

    @torch.no_grad()
    def invert_to(self, index: int) -> Tensor:
        """Continue the inversion up to `job.levels[index]`, and return the uncropped latent there."""
        trajectory, memory = self._inverter.trajectory, self._model.memory
        done_count = len(trajectory)
        if index >= done_count:
            # A user's callback or inversion function runs between the passes, and may edit the model.
            runs_user_code = self._job.callback or isinstance(self._inverter.inversion, UserCode)
            with memory.disabled() if runs_user_code else memory.frozen():
                predict = partial(self._predict, is_on_trajectory=self._inverter.evaluates_only_trajectory)
                self._inverter.invert_to(index, predict, self._report)
                self._record_missing_features(done_count)
        return trajectory[index]

    def get_cache_key(self, timestep: Timestep, tile: tiles.Tile) -> Hashable:
        """Return a key that, for one U-Net, identifies the features at `timestep` and `tile`."""
        return hash_tensor(tile.crop(self.invert_to(timestep.index))), timestep.t, self._condition_hash, self.sites

    @torch.no_grad()
    def read_features(self, timestep: Timestep, tile: tiles.Tile) -> Features:
        """Return new tensors with the features at `timestep` and `tile`."""
        z = tile.crop(self.invert_to(timestep.index))
        if (timestep, tile) in self._recorded:
            return {site: feature.to(z.device, copy=True) for site, feature in self._recorded[timestep, tile].items()}
        return self._project(self._get_outputs(z, timestep, self._cached_sites, self._cached_sites)[1])

    def _report(self, step: Step) -> None:
        self._job.report(step._replace(subject=self._subject))

    def _resolve_tile(self, tile: tiles.Tile) -> tiles.Tile:
        """An image of the content's size follows the job's tiles. Any other, such as the style, is used uncropped."""
        size = self._inverter.clean_latent.shape[2:]
        return tile if size == self._job.full_tile[2:] else tiles.Tile(0, 0, *size)

    def _record_missing_features(self, first_index: int) -> None:
        """Evaluate the latents from `first_index` on that the inversion did not, such as the last of a DDIM one."""
        trajectory, recorded_timesteps = self._inverter.trajectory, {timestep for timestep, _ in self._recorded}
        for timestep in trajectory.timesteps[first_index : len(trajectory)]:
            if self._can_record and timestep not in recorded_timesteps:
                self._predict(trajectory[timestep.index], timestep, is_on_trajectory=True)

    @property
    def _can_record(self) -> bool:
        return self._is_recording and self._recorded_bytes < MAX_RECORDED_BYTES

    def _predict(self, z: Tensor, timestep: Timestep, is_on_trajectory: bool) -> Tensor:
        """Return the noise prediction, blended over the tiles. Only a latent of the trajectory provides features."""
        sites = self._cached_sites if is_on_trajectory else ()

        def predict_tile(tile: tiles.Tile) -> Tensor:
            should_record = is_on_trajectory and self._can_record
            noise, features = self._get_outputs(tile.crop(z), timestep, sites if should_record else (), sites)
            if should_record:
                recorded = {site: feature.cpu() for site, feature in self._project(features).items()}
                self._recorded.setdefault((timestep, tile), recorded)
                self._recorded_bytes += sum(feature.nbytes for feature in recorded.values())
            return noise

        return tiles.blend_tiles(predict_tile, z.shape[2], z.shape[3], tiling=self._model.tiling)

    def _get_outputs(
        self, z: Tensor, timestep: Timestep, required_sites: Iterable[Site], stored_sites: Sequence[Site]
    ) -> tuple[Tensor, Features]:
        """Return the noise prediction and the features at `required_sites`, from the cache if it has them all.

        Otherwise the U-Net runs, and the features at `stored_sites` enter the cache.
        """
        memory, probes = self._model.memory, [self._model.unet_probe]
        key = "inversion", hash_tensor(z), timestep.t, timestep.signal, self._condition_hash
        noise = memory.get(probes, key)
        cached = {site: memory.get(probes, (key, site)) for site in required_sites}
        features = {site: feature for site, feature in cached.items() if feature is not None}
        if noise is None or len(features) < len(cached):
            noise, features = self._model.predict_noise(z, timestep, self._condition, stored_sites)
            memory.put(probes, key, noise)
            for site, feature in features.items():
                memory.put(probes, (key, site), feature, is_large=True)
        return noise, features

    def _project(self, cached_features: Features) -> Features:
        """Return the features at `sites`, given those at their cached sites."""
        features = {}
        for site in self.sites:
            features[site] = cached_features[_get_cached_site(site)]
            if site.part in PROJECTIONS:
                # `forward` skips a user's hook on this projection, which acts when the feature is injected.
                features[site] = get_site_projection(self._model.unet, site).forward(features[site])
        return features


def _get_cached_site(site: Site) -> Site:
    """A self-attention's query, key and value are projections of its input, which takes a third of their memory."""
    return site.with_part("input") if site.part in PROJECTIONS else site


class BranchFeatures(Mapping[Site, Tensor]):
    """A branch's features at one timestep and tile. They are read on first use, so a cached step never loads them."""

    def __init__(self, branch: Branch, timestep: Timestep, tile: tiles.Tile) -> None:
        self.branch, self.timestep, self.tile = branch, timestep, tile

    @property
    def cache_key(self) -> Hashable | None:
        """Identifies the features, or is None once they have been read, since the reader may have edited them."""
        return None if "_tensors" in vars(self) else self.branch.get_cache_key(self.timestep, self.tile)

    @cached_property
    def _tensors(self) -> Features:
        return self.branch.read_features(self.timestep, self.tile)

    def __getitem__(self, site: Site) -> Tensor:
        return self._tensors[site]

    def __iter__(self) -> Iterator[Site]:
        return iter(self.branch.sites)

    def __len__(self) -> int:
        return len(self.branch.sites)
