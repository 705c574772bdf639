"""Makes the recording of torchvision's transforms cheaper. Their results do not depend on this."""

from collections.abc import Callable
from functools import lru_cache, partial, wraps
from typing import Any

import torch

from torchloom.deferred.conversions import pil_to_tensor, to_tensor
from torchloom.deferred.layouts import REMEMBERED
from torchloom.deferred.record import current
from torchloom.deferred.summaries import summarizing

_V2 = "torchvision.transforms.v2"
# Their results depend only on their arguments, and the same arguments tend to recur.
_PURE_FUNCTIONS = {
    f"{_V2}.functional._color": (
        *("_rgb_to_grayscale_image", "_rgb_to_hsv", "_hsv_to_rgb", "to_dtype_image"),
    ),
    "torchvision.transforms._functional_tensor": ("_rgb2hsv", "normalize", "rgb_to_grayscale"),
}
_PURE_KERNELS = ("normalize", "to_dtype", "autocontrast", "affine", "rotate", "horizontal_flip")
_FINDING_KERNELS = (
    f"{_V2}._transform",
    *(f"{_V2}.functional._{name}" for name in ("augment", "color", "geometry", "misc", "temporal")),
)
_CONVERTING = (
    "torchvision.transforms.functional",
    *(f"{_V2}.functional", f"{_V2}.functional._type_conversion"),
)
# These transforms also work on pixels outside of kernels.
_WITH_OWN_WORK = ("Lambda", "AugMix", "MixUp", "ToTensor")
_IMAGES = ("Tensor", "Image", "Video", "Mask")  # They have no attributes of their own.
_COORDINATES = ("BoundingBoxes", "KeyPoints")


def works_only_in_kernels(fn: Any) -> bool:
    """Whether `fn` is made of v2's own transforms. Then only its kernels need to be watched."""
    if not type(fn).__module__.startswith(_V2) or type(fn).__name__ in _WITH_OWN_WORK:
        return False
    state = vars(fn)
    if state.get("_forward_hooks") or state.get("_forward_pre_hooks") or "forward" in state:
        return False
    parts = state.get("transforms") or state.get("_modules", {}).get("transforms", ())
    return all(map(works_only_in_kernels, parts))


def _watched(kernel: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    if (recorder := current.idle_recorder) is None:
        return kernel(*args, **kwargs)
    current.idle_recorder = None
    try:
        with recorder:
            return kernel(*args, **kwargs)
    finally:
        current.idle_recorder = current.recorder


@lru_cache(REMEMBERED)
def _wrapped_kernel(kernel: Any, name: str, cls: type) -> Any:
    is_own = kernel.__module__.startswith(_V2) and cls.__module__.startswith("torch")
    if not issubclass(cls, torch.Tensor) or (is_own and cls.__name__ in _COORDINATES):
        return kernel
    watched = partial(_watched, kernel)
    is_pure = is_own and name in _PURE_KERNELS and cls.__name__ in _IMAGES
    return summarizing(watched) if is_pure else watched


def _finding_wrapped(find: Callable[..., Any]) -> Callable[..., Any]:
    @wraps(find)
    def wrapper(functional: Any, input_type: type, **options: Any) -> Any:
        kernel = find(functional, input_type, **options)
        if current.record is None or getattr(kernel, "__name__", "<lambda>") == "<lambda>":
            return kernel
        return _wrapped_kernel(kernel, functional.__name__, input_type)

    return wrapper


WRAPPED = [
    *((module, "_get_kernel", _finding_wrapped) for module in _FINDING_KERNELS),
    *((module, name, summarizing) for module, names in _PURE_FUNCTIONS.items() for name in names),
    *((module, "pil_to_tensor", pil_to_tensor) for module in _CONVERTING),
    (_CONVERTING[0], "to_tensor", to_tensor),
]
"""Each function's module and name, and what makes its wrapper."""
