"""What a program takes and gives, as a flat list of tensors."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property, lru_cache, partial
from operator import itemgetter
from typing import Any, NamedTuple

from torchloom.base.errors import InputError
from torchloom.shape_lib.dtypes import DType
from torchloom.shape_lib.indices import Order, strides_of

Sizes = tuple[int, ...]
_REMEMBERED_LAYOUTS = 16  # Checking one takes as long as a small kernel does.


@dataclass(frozen=True)
class TensorSpec:
    """A tensor with its axes in `order`. None is a dynamic size."""

    name: str
    dtype: DType
    sizes: tuple[int | None, ...]
    order: Order
    is_scalar: bool = False  # a Python number to the caller
    free_strides: int = 0  # how many of the outermost axes may have gaps. The others are dense.

    @cached_property
    def is_static(self) -> bool:
        return None not in self.sizes

    @cached_property
    def is_row_major(self) -> bool:
        return list(self.order) == sorted(self.order)

    @cached_property
    def axes(self) -> Order:
        """The transposition from memory order back to the tensor's own."""
        return tuple(self.order.index(axis) for axis in range(len(self.order)))

    @cached_property
    def _static_part(self) -> Callable[[Sequence[Any]], Any]:
        static = [axis for axis, size in enumerate(self.sizes) if size is not None]
        return itemgetter(*static) if static else len

    def accepts(self, shape: tuple[int, ...]) -> bool:
        sizes = self.sizes
        return shape == sizes or bool(
            len(shape) == len(sizes) and self._static_part(shape) == self._static_part(sizes)
        )

    def strides(self, shape: Sequence[Any]) -> tuple[int, ...]:
        strides, step = [1] * len(shape), 1
        for axis in reversed(self.order):
            strides[axis] = step
            step *= shape[axis] or 1
        return tuple(strides)

    @cached_property
    def gaps(self) -> Callable[[Sizes, Sizes], list[int] | None]:
        """For a shape and strides, as a frame holds them (`abi.py`).

        None if such a tensor cannot be read in place.
        """
        return lru_cache(_REMEMBERED_LAYOUTS)(partial(_gaps, self.order, self.free_strides))

    def __str__(self) -> str:
        if self.is_scalar:
            return f"a Python {self.dtype.kind}"
        return describe(self.dtype, ["?" if size is None else size for size in self.sizes])


def _gaps(order: Order, count: int, shape: Sizes, strides: Sizes) -> list[int] | None:
    gaps: list[int] = []
    extent = 1
    for axis in reversed(order):
        gaps.insert(0, strides[axis] - extent if shape[axis] > 1 and 0 not in shape else 0)
        extent = (extent + gaps[0]) * shape[axis]
    return None if any(gaps[count:]) or any(gap < 0 for gap in gaps) else gaps[:count]


def describe(dtype: object, shape: Sequence[object]) -> str:
    return f"{str(dtype).removeprefix('torch.')}[{', '.join(map(str, shape))}]"


@dataclass(frozen=True)
class Signature:
    inputs: tuple[TensorSpec, ...]
    outputs: tuple[TensorSpec, ...]


class Layout(NamedTuple):
    """How an argument must lie in memory, where that decides whether a `reshape` is a view.

    Axes of size 1 count too: their strides decide whether eager keeps a tensor channels_last.
    """

    name: str
    position: int
    order: Order  # outermost first
    strides: tuple[int, ...]  # if the example has gaps; otherwise none, and it must be dense

    @classmethod
    def of(cls, name: str, position: int, sizes: Sequence[int], strides: Sequence[int]) -> "Layout":
        order = tuple(sorted(range(len(sizes)), key=lambda n: (-strides[n], sizes[n] <= 1)))
        return cls(
            name, position, order, () if _is_dense(sizes, strides, order) else tuple(strides)
        )

    def check(self, x: Any) -> None:
        strides = element_strides(x)
        is_dense = _is_dense(x.shape, strides, self.order)
        if not (strides == self.strides if self.strides else is_dense):
            raise InputError(
                f"expected {self.name} to lie in memory as its example did, because the model "
                "writes through a reshape or a contiguous() that may or may not copy"
            )


def element_strides(x: Any) -> tuple[int, ...]:
    """Of a tensor or an array."""
    return x.stride() if hasattr(x, "stride") else tuple(n // x.itemsize for n in x.strides)


def _is_dense(sizes: Sequence[int], strides: Sequence[int], order: Order) -> bool:
    return tuple(strides) == strides_of([size or 1 for size in sizes], order)
