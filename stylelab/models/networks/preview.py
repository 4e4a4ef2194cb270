"""The preview decoder, used for live previews and as the first stage of `TextureEncoder`."""

from collections.abc import Sequence
from itertools import pairwise

from torch import Tensor, nn

from stylelab.models.loading import checkpoint, names


class PreviewDecoder(nn.Module):
    """A fast approximation of the Stable Diffusion VAE's decoder. Each of `widths` is one 2x upsampling stage."""

    kind = "preview"

    def __init__(self, widths: Sequence[int] = (64, 48, 24)) -> None:
        super().__init__()
        self.config = {"widths": list(widths)}
        self.stem = nn.Conv2d(4, widths[0], 3, padding=1)
        self.blocks = nn.ModuleList(
            nn.Sequential(nn.Conv2d(width, width, 3, padding=1), nn.SiLU(), nn.Conv2d(width, width, 3, padding=1))
            for width in widths
        )
        self.enlarge = nn.ModuleList(
            nn.Sequential(nn.SiLU(), nn.Conv2d(width, 4 * next_width, 3, padding=1), nn.PixelShuffle(2))
            for width, next_width in pairwise([*widths, 3])
        )

    @classmethod
    def load_shipped(cls) -> "PreviewDecoder":
        """Return the decoder with the weights that ship with stylelab."""
        return checkpoint.read_checkpoint(names.WEIGHTS_DIRECTORY / "preview.safetensors").create_network(cls)

    def forward(self, latent: Tensor) -> Tensor:
        """Map a batch x 4 x height x width latent to batch x 3 x 8 height x 8 width pixels, from about -1 to 1."""
        x = self.stem(latent)
        for block, upsample in zip(self.blocks, self.enlarge, strict=True):
            x = upsample(x + block(x))
        return x
