"""Reads `.npy` and `.npz` files, and fits an array to a parameter."""

from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from torchloom.base.errors import InputError
from torchloom.runtime.signature import TensorSpec, describe
from torchloom.shape_lib.dtypes import BFLOAT16, is_bfloat16
from torchloom.tools.messages import note

Range = tuple[float, float]

SUFFIXES = (".npy", ".npz")
_MAGIC = (np.lib.format.MAGIC_PREFIX, b"PK")


def read_arrays(path: Path) -> NDArray[Any] | dict[str, NDArray[Any]]:
    with path.open("rb") as file:
        if not file.peek().startswith(_MAGIC):  # NumPy would suggest unpickling it.
            raise InputError("it is not a file from numpy.save or numpy.savez")
        try:
            found = np.load(file, allow_pickle=False)
            if isinstance(found, np.ndarray):
                return found
            return {name: np.asarray(found[name]) for name in found}
        except Exception as error:  # Each decoder raises its own types.
            reason = "it holds pickled objects" if "allow_pickle" in str(error) else error
            raise InputError(f"cannot read it: {reason}") from None


def scaled(pixels: NDArray[Any], white: int, range_: Range, spec: TensorSpec) -> NDArray[Any]:
    """Scales pixels to `range_` through a lookup table.

    In float64, a large photo takes gigabytes.
    """
    low, high = range_
    shades = np.arange(white + 1) / white * (high - low) + low
    return np.asarray(shades.astype(spec.dtype.numpy)[pixels])


def as_bytes(pixels: NDArray[Any], white: int) -> NDArray[Any]:
    shades = np.rint(np.linspace(0, 255, white + 1)).astype(np.uint8)
    return pixels if white == 255 else shades[pixels]


def converted(x: NDArray[Any], spec: TensorSpec) -> NDArray[Any]:
    """The same numbers in the dtype of `spec`. Floats may be rounded; any other change raises."""
    if x.dtype == spec.dtype.numpy:
        return x
    with np.errstate(all="ignore"):
        y = x.astype(spec.dtype.numpy)
        changed = (y != x) & (x == x)
        lost = changed & ~np.isfinite(y) if spec.dtype.is_float else y != x
    if lost.any():
        raise InputError(f"{spec.name} is {spec.dtype}, which cannot hold {x[lost].flat[0]}")
    if changed.any():
        note(f"{x.dtype.name} is rounded to {spec.dtype} for {spec.name}")
    return y


def fitted(x: NDArray[Any], spec: TensorSpec, range_: Range | None) -> NDArray[Any]:
    if x.dtype.str == "|V2":  # numpy.save records bfloat16 as two raw bytes.
        x = x.view(BFLOAT16.numpy)
    shape = x.shape if x.ndim == len(spec.sizes) else (1, *x.shape)
    if not spec.accepts(shape) or not (x.dtype.kind in "biuf" or is_bfloat16(x.dtype)):
        raise InputError(f"expected {spec} for {spec.name}, but got {describe(x.dtype, x.shape)}")
    if x.dtype != np.uint8 or not spec.dtype.is_float:
        return converted(x.reshape(shape), spec)
    if range_ is None:
        raise InputError(
            f"it is uint8, but {spec.name} is {spec.dtype}; "
            "scale it with --range 0 1, or keep its numbers with --range 0 255"
        )
    return scaled(x.reshape(shape), 255, range_, spec)
