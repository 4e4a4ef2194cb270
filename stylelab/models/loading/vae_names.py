"""The values of the setting `vae`, and their local files. This module does not import torch."""

import os
from pathlib import Path
from typing import Any, Self

from stylelab.errors import SettingError
from stylelab.models.loading import names

FULL, DISTILLED = "full", "distilled"
DISTILLED_PATH = names.WEIGHTS_DIRECTORY / "distilled-vae.safetensors"
DIFFUSERS_FILES = ("config.json", "diffusion_pytorch_model.safetensors")
LOCAL_PREFIX = "local "


class LocalVae(str):
    """The name of a VAE on disk. A record stores only the name, so that it discloses no directory."""

    path: Path

    def __new__(cls, path: str | Path) -> Self:
        resolved_path = Path(path).expanduser().resolve()
        instance = super().__new__(cls, LOCAL_PREFIX + resolved_path.name)
        instance.path = resolved_path
        return instance

    def __getnewargs__(self) -> tuple[str]:
        return (str(self.path),)


def validate_vae(vae: Any) -> str:
    """Return the name of `vae`, which is a `LocalVae` for a path.

    Raises:
        SettingError: If `vae` is neither a built-in name, an existing path nor a Hub id.
    """
    if isinstance(vae, LocalVae) or (isinstance(vae, str) and vae in (FULL, DISTILLED)):
        return vae
    if isinstance(vae, str | os.PathLike) and os.fspath(vae) and os.path.exists(os.path.expanduser(vae)):
        return LocalVae(os.fspath(vae))
    if isinstance(vae, str) and names.is_hub_id(vae):
        return vae
    raise SettingError(f"vae must be {FULL}, {DISTILLED}, a Hub id or an existing path, not {vae!r}")


def find_distilled_checkpoint(vae: str) -> Path | None:
    """Return the stylelab checkpoint that the validated `vae` names, or None for a diffusers VAE."""
    if vae == DISTILLED:
        return DISTILLED_PATH
    return names.find_checkpoint(vae.path) if isinstance(vae, LocalVae) else None


def list_local_files(vae: str) -> list[Path]:
    """Return the files of the validated `vae`. The list is empty for a Hub id."""
    if checkpoint_path := find_distilled_checkpoint(vae):
        return [checkpoint_path]
    paths = [vae.path / filename for filename in DIFFUSERS_FILES] if isinstance(vae, LocalVae) else []
    return list(filter(Path.is_file, paths))
