"""Wrappers for torchvision's conversions of a PIL image to a tensor.

Those go through NumPy, which would need the pixels at once and would copy them.
"""

from collections.abc import Callable
from functools import partial, update_wrapper
from pkgutil import resolve_name
from typing import Any

import torch
from PIL import Image

from torchloom.base import torch_tensors
from torchloom.deferred.layouts import dense
from torchloom.deferred.record import current


def _planes(image: object) -> torch.Tensor | None:
    """A placeholder for its bytes, with the channels first, but last in memory."""
    pictures = current.pictures
    if pictures is None or not isinstance(image, Image.Image) or torch_tensors.unusual_state():
        return None
    with torch_tensors.functions_unwatched():
        if (core := pictures.core_of(image)) is None:
            return None
        r, pixels = pictures.record, core.pixels()
        alias = r.alias(r.new(pixels, dense(pixels.shape, torch.uint8)))
        return r.view(alias, alias.view.permute((2, 0, 1)))  # type: ignore[no-any-return]


class _Converting:
    def __init__(self, finish: Callable[[torch.Tensor], Any], function: Callable[..., Any]) -> None:
        self._finish, self._function = finish, function
        update_wrapper(self, function)

    def __call__(self, pic: object) -> Any:
        return self._function(pic) if (planes := _planes(pic)) is None else self._finish(planes)

    def __reduce__(self) -> Any:
        """A transform that is made during a call may keep the wrapper."""
        return resolve_name, (f"{self._function.__module__}:{self._function.__name__}",)


pil_to_tensor = partial(_Converting, lambda planes: planes)
to_tensor = partial(_Converting, lambda planes: planes.contiguous().float().div(255))
