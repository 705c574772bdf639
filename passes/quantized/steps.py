"""What a `dequantize` with constant parameters says of its floats."""

import math
from dataclasses import dataclass
from typing import Any

import numpy as np

from torchloom.dialects.torch_builder import Traced
from torchloom.passes.quantized.rewriter import DEQUANTIZE, Rewrites
from torchloom.shape_lib.dtypes import FLOAT32
from torchloom.shape_lib.rules.quantization import BYTES


@dataclass(frozen=True)
class Steps:
    """The floats `(integers - zero) * scale`. The two arrays have the rank of the integers."""

    integers: Traced
    scale: Any
    zero: Any
    reach: float = math.inf
    """If the integers are sums: how far from 0 they may be."""

    @classmethod
    def of(cls, integers: Traced, scale: Any, zero: Any, reach: float = math.inf) -> "Steps":
        """From arrays that broadcast against the integers."""
        return cls(integers, _compact(scale, integers.rank), _compact(zero, integers.rank), reach)

    @property
    def are_bytes(self) -> bool:
        return self.integers.dtype in BYTES

    def vary_only_along(self, *axes: int) -> bool:
        """Whether the scale and the zero point are the same along all other axes."""
        sizes = enumerate(np.broadcast_shapes(self.scale.shape, self.zero.shape))
        return all(size == 1 or axis in axes for axis, size in sizes)

    def permuted(self, integers: Traced, axes: Any) -> "Steps":
        return Steps(integers, self.scale.transpose(axes), self.zero.transpose(axes))


def _compact(array: Any, rank: int) -> Any:
    """With ones before its sizes, up to `rank`. Just one element, if all are equal."""
    array = np.asarray(array)
    if (array == array.flat[0]).all():
        return array.flat[0].reshape([1] * rank)
    return array.reshape(*[1] * (rank - array.ndim), *array.shape)


class StepRewrites(Rewrites):
    def steps_of(self, x: Traced) -> Steps | None:
        target, arguments = self.source(x)
        if target != DEQUANTIZE or x.dtype is not FLOAT32:
            return None
        scale, zero = map(self.elements, arguments[1:])
        if scale is None or zero is None or not (scale.size and zero.size):
            return None
        is_valid = (np.isfinite(scale) & (scale > 0)).all()
        return Steps.of(arguments[0], scale, zero) if is_valid else None

    def floats(self, steps: Steps) -> Traced:
        parameters = map(self.parameter, (steps.scale, steps.zero))
        return self.first_result(DEQUANTIZE, steps.integers, *parameters)

    def parameter(self, array: Any) -> Traced:
        return self.literal(array.reshape(()) if array.size == 1 else array)
