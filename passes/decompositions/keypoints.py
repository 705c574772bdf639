"""The peaks of heat maps. Each box has a size of its own, so a loop takes one at a time."""

from typing import Any

from torchloom.dialects.shorthands import Ops, filled
from torchloom.passes.decompositions import decomposes
from torchloom.shape_lib.dtypes import INT64
from torchloom.shape_lib.meta import TensorMeta, require_at_least, require_shape
from torchloom.shape_lib.symbolic import Dim, maximum


@decomposes("torchloom.resized_peaks")
def resized_peaks(ops: Ops, maps: TensorMeta, sizes: TensorMeta) -> Any:
    """Each map's greatest value and its flat position, after a bicubic resize to its box's size."""
    count, channels, *_ = maps.with_rank(4, name="maps")
    sizes.require_dtype(INT64, name="sizes")
    require_shape(sizes.dims, (count, 2), "sizes")

    def step(n: Dim, *found: TensorMeta) -> list[Any]:
        planes, own = (ops("select.int", x, 0, n) for x in (maps, sizes))
        size = [ops("item", ops("select.int", own, 0, axis)) for axis in range(2)]
        require_at_least(size, 1, "a box's size")
        size = [maximum(side, 1) for side in size]  # This gives them a known range.
        resized = ops("upsample_bicubic2d", ops("unsqueeze", planes, 1), size, False, None, None)
        peaks = ops("max.dim", ops("flatten.using_ints", resized, 1, 3), 1, False)
        return [True, *(ops("select_scatter", x, peak, 0, n) for x, peak in zip(found, peaks))]

    initial = [filled(ops, [count, channels], 0, dtype) for dtype in (maps.dtype, INT64)]
    return tuple(ops("prim.Loop", count, True, initial, step))
