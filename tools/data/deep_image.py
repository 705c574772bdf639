"""Images whose numbers are not bytes, which Pillow's conversions would clip to 8 bits."""

from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from torchloom.base.errors import InputError
from torchloom.tools.data.layouts import MODES
from torchloom.tools.messages import note

Colour = tuple[int, ...]

_LUMA = (0.299, 0.587, 0.114)  # As Pillow weighs red, green and blue


def note_ignored_alpha(name: str) -> None:
    note(f"transparency is ignored for {name}; --background blends it with a colour")


class DeepImage(NamedTuple):
    """`pixels` are HWC, in one of `MODES`.

    `white` is their maximum, or None if they have no range.
    """

    pixels: NDArray[Any]
    white: int | None

    @property
    def size(self) -> tuple[int, int]:
        return self.pixels.shape[1], self.pixels.shape[0]

    def in_channels(
        self, channels: int | None, background: Colour | None, name: str
    ) -> NDArray[Any]:
        own = MODES[self.pixels.shape[2]]
        is_grey = "L" in own
        colour, alpha = np.split(self.pixels, [1 if is_grey else 3], axis=2)
        if "A" in own and background:
            colour, own = self._blended(colour, alpha, background), own.removesuffix("A")
        mode = MODES[channels] if channels else own
        if "L" in mode and colour.shape[2] == 3:
            if not is_grey and (colour != colour[..., :1]).any():
                note(f"colours are turned to grey for {name}")
            colour = self._rounded(colour @ _LUMA)[..., None]
        if "L" not in mode and colour.shape[2] == 1:
            colour = colour.repeat(3, axis=2)
        if "A" not in mode:
            if "A" in own and (alpha != self.white).any():
                note_ignored_alpha(name)
            return colour
        if "A" in own:
            return np.dstack([colour, alpha])
        if not self.white:
            raise InputError(f"its numbers have no range, so {name} can be given no alpha")
        return np.dstack([colour, np.full_like(colour[..., 0], self.white)])

    def _blended(self, colour: NDArray[Any], alpha: NDArray[Any], back: Colour) -> NDArray[Any]:
        if not self.white:
            raise InputError("its numbers have no range, so it cannot be blended with --background")
        opacity = alpha / self.white
        return self._rounded(colour * opacity + np.divide(back, 255) * self.white * (1 - opacity))

    def _rounded(self, x: NDArray[Any]) -> NDArray[Any]:
        dtype = self.pixels.dtype
        return np.asarray(x if dtype.kind == "f" else np.rint(x), dtype)
