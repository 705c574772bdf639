"""Defers the methods of PIL images that we compile.

Pillow has no hook for this, so the methods are wrapped. Outside of an accelerated call, a wrapper
only calls the method. Within one, Pillow's own Python runs on a stand-in for its core in C.
"""

import weakref
from collections.abc import Callable
from functools import cache, wraps
from typing import Any

from PIL import Image

from torchloom.base import torch_tensors
from torchloom.deferred.layouts import LARGE, Eager
from torchloom.deferred.nodes import Node
from torchloom.deferred.pillow_core import CHANNELS, RELEASE, Core
from torchloom.deferred.record import Record, current

_METHODS = ("convert", "copy", "crop", "resize", "transpose")
_CORE = "_torchloom_core"
# What `_im` is in an image that is loaded, or will be. In others it is a stand-in, or an error.
_READABLE = (type(Image.new("L", (1, 1)).im), type(None))


class Pictures:
    """The PIL images of one call whose pixels are put off."""

    def __init__(self, record: Record) -> None:
        self.record = record
        self._images: list[weakref.ref[Image.Image]] = []
        _wrap_methods()

    def realize(self) -> None:
        for reference in self._images:
            if (image := reference()) is not None:
                getattr(image, "_im", None)
                vars(image).pop(_CORE, None)

    def live_nodes(self) -> list[Node]:
        self._images = [reference for reference in self._images if reference() is not None]
        cores = (getattr(reference(), _CORE, None) for reference in self._images)
        return [core.pixels() for core in cores if core]

    def core_of(self, image: Image.Image) -> Core | None:
        """None if the image stays with Pillow."""
        state = vars(image)
        if "_im" not in state:
            return state.get(_CORE)
        if image.width * image.height * CHANNELS.get(image.mode, 0) < LARGE:
            return None
        if type(state["_im"]) not in _READABLE or torch_tensors.unusual_state():
            return None
        if state["_im"] is None and not state.get("fp"):  # Its file was closed before it was read.
            return None
        image.load()
        core = image.im
        if image.palette or core.mode not in CHANNELS:
            return None
        if (core.mode, core.size) != (image.mode, image.size):  # A plugin may keep them otherwise.
            return None
        try:
            return Core.borrowing(self.record, core)
        except (ValueError, MemoryError):
            return None

    def defer(
        self, method: Callable[..., Any], image: Image.Image, *args: Any, **kwargs: Any
    ) -> Any:
        """Gives None if the method needs more than the stand-in has."""
        if (core := self.core_of(image)) is None:
            return None
        stand_in = image._new(core)  # type: ignore[arg-type]
        try:
            result = method(stand_in, *args, **kwargs)
        except (Eager, TypeError, ValueError, OverflowError):  # If they are wrong, Pillow says how.
            return None
        vars(result)[_CORE] = vars(result).pop("_im").owned()
        self._images.append(weakref.ref(result))
        return result


class _PutOffCore:
    """`Image._im`, for an image that does not have that attribute yet."""

    def __get__(self, image: Image.Image | None, cls: type) -> Any:
        if image is None or (core := vars(image).get(_CORE)) is None:
            raise AttributeError("_im")
        with torch_tensors.functions_unwatched(), torch_tensors.ops_unwatched():
            return vars(image).setdefault("_im", core.real())


def _deferring(method: Callable[..., Any]) -> Callable[..., Any]:
    @wraps(method)
    def wrapper(self: Image.Image, *args: Any, **kwargs: Any) -> Any:
        pictures: Pictures | None = current.pictures
        if pictures is None or (
            method.__name__ == "convert" and not _only_copies(self, *args, **kwargs)
        ):
            return method(self, *args, **kwargs)
        with torch_tensors.functions_unwatched():
            result = pictures.defer(method, self, *args, **kwargs)
        return method(self, *args, **kwargs) if result is None else result

    return wrapper


def _only_copies(image: Image.Image, mode: object = None, *options: Any, **named: Any) -> bool:
    return mode == image.mode and not options and not named


def _deferring_array(getter: Callable[[Image.Image], Any]) -> property:
    @wraps(getter)
    def wrapper(self: Image.Image) -> Any:
        pictures: Pictures | None = current.pictures
        if pictures is not None:
            with torch_tensors.functions_unwatched():
                if core := pictures.core_of(self):
                    return core.array_interface()
        return getter(self)

    return property(wrapper)


@cache
def _wrap_methods() -> None:
    cls: Any = Image.Image
    if RELEASE >= (11, 3):  # Earlier ones export no pixels, or leak them.
        cls._im = _PutOffCore()
        cls.__array_interface__ = _deferring_array(cls.__array_interface__.fget)
        for name in _METHODS:
            setattr(cls, name, _deferring(getattr(cls, name)))
