"""Identifies a model's weights for results on disk: by their files, and by the fingerprints of later edits."""

import hashlib
from collections.abc import Iterable

from stylelab.engine.cache import ModelCache
from stylelab.engine.probes import Probe


class WeightIdentity:
    """The fingerprint that each network had when it was loaded. In each method, `memory` is the model's cache.

    Attributes:
        source: Identifies the weight files. While it is empty, the networks are identified by fingerprints alone.
    """

    def __init__(self) -> None:
        self.source = ""
        self._unedited_fingerprints: dict[str, str | None] = {}

    def mark_unedited(self, memory: ModelCache, probes: Iterable[Probe]) -> None:
        """Declare that these networks are, at this moment, as they were loaded."""
        self._unedited_fingerprints |= {probe.name: memory.get_fingerprint(probe) for probe in probes}

    def find_edits(self, memory: ModelCache, probes: Iterable[Probe]) -> dict[str, str | None]:
        """Return the fingerprints of those networks that have changed since they were loaded, by probe name."""
        fingerprints = {probe.name: memory.get_fingerprint(probe) for probe in probes}
        return {name: value for name, value in fingerprints.items() if value != self._unedited_fingerprints.get(name)}

    def compute_hash(self, memory: ModelCache, probes: Iterable[Probe], vae_source: str) -> str:
        """Return the hash of `source`, of the selected VAE's `vae_source`, and of the edits to these networks."""
        return hashlib.sha256(f"{self.source}{vae_source} {self.find_edits(memory, probes)}".encode()).hexdigest()[:32]
