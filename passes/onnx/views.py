"""Operators that rearrange, join, split and pad tensors."""

from collections import Counter
from collections.abc import Sequence
from itertools import accumulate
from typing import Literal

from torchloom.passes.onnx import converts
from torchloom.passes.onnx.ops import Ints, OnnxOps, Tensor, axes_of
from torchloom.passes.onnx.windows import windows_of
from torchloom.shape_lib.dtypes import INT64
from torchloom.shape_lib.meta import axis_of, require, require_entries
from torchloom.shape_lib.operands import require_same_dtype
from torchloom.shape_lib.rules.views import wrapped
from torchloom.shape_lib.symbolic import (
    Dim,
    any_of,
    ceil_div,
    choose,
    clamp,
    constant,
    equal,
    maximum,
    minimum,
    product,
    surely,
    terms,
    total,
)

_LONGER_THAN_ANY_AXIS = 2**40
_MOST_TERMS = 6


def _resolved(ops: OnnxOps, x: Tensor, shape: Tensor, allowzero: int) -> list[Dim]:
    """The sizes in `shape`, with each 0 and -1 replaced by the size that it stands for.

    Tensor ops do the replacing, so that each size is a plain symbol in index arithmetic.
    """
    count = constant(shape.with_rank(1, name="shape")[0])
    if not allowzero:
        own = ops.constant([*x.shape, *[0] * count][:count], INT64)
        shape = ops("where.self", ops("eq.Scalar", shape, 0), own, shape)
    is_open = ops("eq.Scalar", shape, -1)
    require(ops.number(ops("sum", is_open, None)) <= 1, "only one size may be -1")
    others = ops("clamp", ops("prod", ops("abs", shape), None), 1, None)
    inferred = ops("floor_divide", ops.constant(product(x.shape), INT64), others)
    resolved = ops("where.self", is_open, inferred, shape)
    return ops.ints(ops.items(resolved))


def _completed(x: Tensor, sizes: list[Dim]) -> list[Dim]:
    """Replaces -1 if the dynamic sizes cancel, so that [n, -1] has a meaning for n = 0 too."""
    left = Counter(x.shape) - Counter(sizes)
    taken = product((Counter(sizes) - Counter([*x.shape, -1])).elements())
    if sizes.count(-1) != 1 or not isinstance(taken, int) or taken <= 0:
        return sizes
    return [product(left.elements()) // taken if size == -1 else size for size in sizes]


@converts("Reshape")
def reshape(ops: OnnxOps, x: Tensor, shape: Tensor, /, *, allowzero: int = 0) -> Tensor:
    sizes = ops.ints(shape)
    # A size taken from a shape is used as it is, even if it is 0 at run time. The view checks the
    # number of elements.
    for axis, own in enumerate(() if allowzero else x.shape[: len(sizes)]):
        sizes[axis] = own if sizes[axis] == 0 else sizes[axis]
    if not all(isinstance(size, int) or surely(size >= 0) for size in sizes):
        read = _resolved(ops, x, shape, allowzero)
        sizes = [size if surely(size >= 0) else new for size, new in zip(sizes, read)]
    return ops("view", x, _completed(x, sizes))


@converts("Flatten")
def flatten(ops: OnnxOps, x: Tensor, /, *, axis: int = 1) -> Tensor:
    require(abs(axis) <= x.rank, f"axis must be in [{-x.rank}, {x.rank}], but is {axis}")
    return ops("view", x, [product(x.shape[:axis]), product(x.shape[axis:])])


@converts("Squeeze")
def squeeze(ops: OnnxOps, x: Tensor, /, axes: Tensor | Ints = ()) -> Tensor:
    if not (dropped := axes_of(ops.ints(axes), x.rank)):
        return ops("squeeze", x)
    for axis in dropped:
        require(equal(x.shape[axis], 1), f"axis {axis} has size {x.shape[axis]}, not 1")
    return ops("view", x, [size for axis, size in enumerate(x.shape) if axis not in dropped])


@converts("Unsqueeze")
def unsqueeze(ops: OnnxOps, x: Tensor, /, axes: Tensor | Ints) -> Tensor:
    added = ops.ints(axes)
    for axis in sorted(axes_of(added, x.rank + len(added))):
        x = ops("unsqueeze", x, axis)
    return x


@converts("Transpose")
def transpose(ops: OnnxOps, x: Tensor, /, *, perm: Ints = ()) -> Tensor:
    return ops("permute", x, list(perm or reversed(range(x.rank))))


@converts("Expand")
def expand(ops: OnnxOps, x: Tensor, shape: Tensor, /) -> Tensor:
    sizes = ops.ints(shape)
    own = [*[1] * (len(sizes) - x.rank), *x.shape]
    wanted = [*[1] * (x.rank - len(sizes)), *sizes]
    for have, want in zip(own, wanted):
        fits = have == 1 or any_of(equal(want, 1), equal(want, have))
        require(fits, f"shape {list(x.shape)} cannot expand to {sizes}")
    return ops("expand", x, [want if have == 1 else have for have, want in zip(own, wanted)], False)


@converts("Tile")
def tile(ops: OnnxOps, x: Tensor, repeats: Tensor, /) -> Tensor:
    counts = ops.ints(repeats)
    require_entries(counts, x.rank, "repeats")
    return ops("repeat", x, counts)


@converts("Concat")
def concat(ops: OnnxOps, first: Tensor, /, *others: Tensor, axis: int) -> Tensor:
    for x in others:
        require_same_dtype(first, x, "each input")
    if not others:
        return first
    joined = ops("cat", [first, *others], axis)
    # The total of many dynamic sizes gets a name, so that later nodes need not add them up again.
    long = [n for n, size in enumerate(joined.shape) if len(terms(size)) > _MOST_TERMS]
    return ops.forgetting(joined, [n for n in long if n == axis % joined.rank])


@converts("Split")
def split(
    ops: OnnxOps,
    x: Tensor,
    /,
    split: Tensor | Ints = (),
    *,
    axis: int = 0,
    num_outputs: int | None = None,
) -> tuple[Tensor, ...]:
    size, count = x.shape[axis_of(axis, x.rank, "axis")], len(ops.wanted)
    require(num_outputs in (None, count), f"num_outputs is {num_outputs}, but there are {count}")
    if not (lengths := ops.ints(split)):
        lengths = [ceil_div(size, count) if num_outputs else size // count] * count
        lengths[-1] = size - total(lengths[1:]) if num_outputs else lengths[-1]
    fits = len(lengths) == count and equal(total(lengths), size)
    require(fits, f"a size of {size} does not split into {count} pieces of {lengths}")
    starts = accumulate(lengths, initial=0)
    return tuple(ops("narrow", x, axis, start, n) for start, n in zip(starts, lengths))


def _sliced(ops: OnnxOps, x: Tensor, axis: int, start: Dim, end: Dim, step: Dim) -> Tensor:
    if step >= _LONGER_THAN_ANY_AXIS:  # An address would overflow with it.
        return _sliced(ops, _sliced(ops, x, axis, start, end, 1), axis, 0, 1, 1)
    if step >= 0:
        return ops("slice.Tensor", x, axis, start, end, step)
    size = x.shape[axis]
    # Both ends as positions in the flipped tensor.
    first, last = (
        size if surely(at <= -(2**62)) else size - 1 - clamp(wrapped(at, size), -1, size - 1)
        for at in (start, end)
    )
    flipped = ops("flip", x, [axis])
    return _sliced(ops, flipped, axis, minimum(first, size - 1), last, -step)


@converts("Slice")
def slice_(
    ops: OnnxOps,
    x: Tensor,
    /,
    starts: Tensor | Ints,
    ends: Tensor | Ints,
    axes: Tensor | Ints = (),
    steps: Tensor | None = None,
) -> Tensor:
    firsts = ops.ints(starts)
    columns: list[Sequence[Dim]] = [
        axes_of(ops.ints(axes) or range(len(firsts)), x.rank),
        firsts,
        ops.ints(ends),
        ops.ints(steps) if steps else [1] * len(firsts),
    ]
    require(len(set(map(len, columns))) == 1, "starts, ends, axes and steps differ in length")
    for axis, start, end, step in zip(*columns):
        x = _sliced(ops, x, constant(axis), start, end, step)
    return x


Margins = Sequence[tuple[Dim, Dim]]


def padded(ops: OnnxOps, x: Tensor, margins: Margins, value: object = 0) -> Tensor:
    """`margins` are the padding before and after each of the last axes. A negative one crops."""
    if all(margin == (0, 0) for margin in margins):
        return x
    return ops("constant_pad_nd", x, [n for margin in margins[::-1] for n in margin], value)


def _padded_by_index(
    ops: OnnxOps, x: Tensor, axis: int, margin: Sequence[Dim], mode: str
) -> Tensor:
    size, (before, after) = x.shape[axis], margin
    at = ops.arange(-before, size + after)
    if mode == "edge":
        at = ops("clamp", at, 0, size - 1)
    elif mode == "wrap":
        at = ops("remainder.Scalar", at, size)
    else:
        period = maximum(2 * size - 2, 1)
        at = ops("remainder.Scalar", at, period)
        at = ops("minimum", at, ops("rsub.Scalar", at, period, 1))
    return ops("index_select", x, axis, at)


@converts("Pad")
def pad(
    ops: OnnxOps,
    x: Tensor,
    /,
    pads: Tensor | Ints,
    value: Tensor | float = 0,
    axes: Tensor | None = None,
    *,
    mode: Literal["constant", "reflect", "edge", "wrap"] = "constant",
) -> Tensor:
    named, amounts = axes_of(ops.ints(axes), x.rank) if axes else range(x.rank), ops.ints(pads)
    count = len(named)
    require_entries(amounts, 2 * count, "pads")
    given = dict(zip(named, zip(amounts, amounts[count:])))
    margins = [given.get(axis, (0, 0)) for axis in range(x.rank)]
    crops = [(minimum(a, 0), minimum(b, 0)) for a, b in margins]
    margins = [(maximum(a, 0), maximum(b, 0)) for a, b in margins]
    if mode == "constant":  # A crop may reach into the padding on the other side.
        return padded(ops, padded(ops, x, margins, next(iter(ops.numbers(value)), 0)), crops)
    x = padded(ops, x, crops)
    # Aten's ops keep rows contiguous, but take only the spatial axes and narrow margins.
    is_narrow = surely(*(n < size for size, ns in zip(x.shape, margins) for n in ns if n != 0))
    if 3 <= x.rank <= 5 and margins[:2] == [(0, 0)] * 2 and (is_narrow or mode == "edge"):
        spelled = {"reflect": "reflect", "edge": "replicate", "wrap": "circular"}[mode]
        return ops("pad", x, [n for margin in margins[:1:-1] for n in margin], spelled, None)
    for axis, margin in enumerate(margins):
        x = x if margin == (0, 0) else _padded_by_index(ops, x, axis, margin, mode)
    return x


@converts("CenterCropPad")
def center_crop_pad(ops: OnnxOps, x: Tensor, shape: Tensor, /, *, axes: Ints = ()) -> Tensor:
    named, sizes = axes_of(axes or range(x.rank), x.rank), ops.ints(shape)
    require_entries(sizes, len(named), "shape")
    margins: list[tuple[Dim, Dim]] = [(0, 0)] * x.rank
    for axis, size in zip(named, sizes):
        growth = size - x.shape[axis]
        before = choose(growth < 0, -(-growth // 2), growth // 2)
        margins[axis] = (before, growth - before)
    return padded(ops, x, margins)


Interleaving = Literal["DCR", "CRD"]


def _swap_channels(ops: OnnxOps, x: Tensor, groups: Dim) -> Tensor:
    batch, channels, *sizes = x.shape
    grouped = ops("view", x, [batch, groups, channels // groups, *sizes])
    return ops("view", ops("transpose.int", grouped, 1, 2), list(x.shape))


@converts("DepthToSpace")
def depth_to_space(
    ops: OnnxOps, x: Tensor, /, *, blocksize: int, mode: Interleaving = "DCR"
) -> Tensor:
    x.with_rank(4)
    require(blocksize > 0, f"blocksize must be positive, but is {blocksize}")
    ordered = _swap_channels(ops, x, blocksize**2) if mode == "DCR" else x
    return ops("pixel_shuffle", ordered, blocksize)


@converts("SpaceToDepth")
def space_to_depth(
    ops: OnnxOps, x: Tensor, /, *, blocksize: int, mode: Interleaving = "DCR"
) -> Tensor:
    channels, deep = x.with_rank(4)[1], ops("pixel_unshuffle", x, blocksize)
    return _swap_channels(ops, deep, channels) if mode == "DCR" else deep


@converts("Col2Im")
def columns_to_image(
    ops: OnnxOps,
    x: Tensor,
    image_shape: Tensor,
    block_shape: Tensor,
    /,
    *,
    dilations: Ints = (1, 1),
    pads: Ints = (),
    strides: Ints = (1, 1),
) -> Tensor:
    sizes, kernel = ops.ints(image_shape), [*map(constant, ops.ints(block_shape))]
    require(len(sizes) == 2, f"only images of 2 dimensions are supported, not {len(sizes)}")
    windows = windows_of(sizes, kernel, strides, pads, dilations)
    grown = [size + w.before + w.after for size, w in zip(sizes, windows)]
    image = ops("col2im", x, grown, kernel, list(dilations), [0, 0], list(strides))
    return padded(ops, image, [(-w.before, -w.after) for w in windows])


@converts("Trilu")
def triangle(ops: OnnxOps, x: Tensor, k: Tensor | int = 0, /, *, upper: int = 1) -> Tensor:
    diagonal = clamp(ops.number(k), -_LONGER_THAN_ANY_AXIS, _LONGER_THAN_ANY_AXIS)
    return ops("triu" if upper else "tril", x, diagonal)
