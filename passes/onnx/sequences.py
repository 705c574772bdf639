"""Sequences of tensors. One of static length costs nothing. Any other is packed."""

from itertools import accumulate

from torchloom.dialects.shorthands import flat
from torchloom.passes.onnx import converts
from torchloom.passes.onnx.ops import ElementType, Flag, OnnxOps, Tensor
from torchloom.passes.onnx.values import Form, Listed, Packed, TensorSequence, packed
from torchloom.passes.onnx.views import concat
from torchloom.shape_lib.dtypes import INT32, INT64
from torchloom.shape_lib.meta import axis_of, require
from torchloom.shape_lib.rules.views import wrapped
from torchloom.shape_lib.symbolic import (
    Dim,
    ceil_div,
    clamp,
    equal,
    maximum,
    product,
    total,
    within,
)

_LONGEST_LIST = 64  # A longer split is packed, so that it does not take an op for each piece.


def _length(sequence: TensorSequence) -> Dim:
    if isinstance(sequence, Listed):
        return len(sequence.items)
    assert isinstance(sequence, Packed)
    return sequence.shapes.shape[0]


def _place(ops: OnnxOps, sequence: TensorSequence, position: Tensor, spare: int = 0) -> Dim:
    """Where `position` points. It may be `spare` places past the last item."""
    position.require_dtype(INT32, INT64, name="position")
    length = _length(sequence)
    place = wrapped(ops.number(position), length)
    ops.check(within(place, length + spare), "the position is outside the sequence")
    return clamp(place, 0, length + spare - 1)


def _start(ops: OnnxOps, sequence: Packed, place: Dim) -> Dim:
    """How many elements come before the item at `place`."""
    sizes = sequence.item.sizes
    if place == _length(sequence):
        return sequence.elements.shape[0]
    if place == 0 or None not in sizes:
        return place * product(n for n in sizes if n is not None)
    counts = ops("prod.dim_int", _part(ops, sequence.shapes, 0, place), 1, False, None)
    return maximum(ops.number(ops("sum", counts, None)), 0)


def _part(ops: OnnxOps, x: Tensor, start: Dim, end: Dim | None) -> Tensor:
    return ops("slice.Tensor", x, 0, start, end, 1)


def _spliced(ops: OnnxOps, sequence: Packed, start: Dim, end: Dim, new: Packed) -> Packed:
    """With `new` in place of the items from `start` to `end`."""

    def splice(x: Tensor, first: Dim, last: Dim, middle: Tensor) -> Tensor:
        rest = [] if last == x.shape[0] else [_part(ops, x, last, None)]
        return ops("cat", [x if first == x.shape[0] else _part(ops, x, 0, first), middle, *rest], 0)

    item = sequence.item.joined(new.item)
    offsets = {place: _start(ops, sequence, place) for place in dict.fromkeys((start, end))}
    elements = splice(sequence.elements, offsets[start], offsets[end], new.elements)
    return Packed(elements, splice(sequence.shapes, start, end, new.shapes), item)


@converts("SequenceEmpty")
def empty(ops: OnnxOps, /, *, dtype: ElementType = 1) -> Listed:
    """The first tensor that is inserted gives the type, as it gives the rank."""
    return Listed(())


@converts("SequenceConstruct")
def construct(ops: OnnxOps, first: Tensor, /, *others: Tensor) -> Listed:
    for x in others:
        x.require_dtype(first.dtype, name="each input")
    return Listed((first, *others))


@converts("SequenceLength")
def length(ops: OnnxOps, sequence: TensorSequence, /) -> Tensor:
    return ops.constant(_length(sequence), INT64)


@converts("SequenceAt")
def item_at(ops: OnnxOps, sequence: TensorSequence, position: Tensor, /) -> Tensor:
    place = _place(ops, sequence, position)
    if isinstance(sequence, Listed) and isinstance(place, int):
        return sequence.items[place]
    whole = packed(ops, sequence)
    row = ops("select.int", whole.shapes, 0, place)
    shape = [
        maximum(ops.number(ops("select.int", row, 0, axis)), 0) if size is None else size
        for axis, size in enumerate(whole.item.sizes)
    ]
    start = _start(ops, whole, place)
    return ops("view", _part(ops, whole.elements, start, start + product(shape)), shape)


@converts("SequenceInsert")
def insert(
    ops: OnnxOps, sequence: TensorSequence, x: Tensor, position: Tensor | None = None, /
) -> TensorSequence:
    place = _place(ops, sequence, position, spare=1) if position else _length(sequence)
    if isinstance(sequence, Listed) and isinstance(place, int):
        return construct(ops, *sequence.items[:place], x, *sequence.items[place:])
    whole = packed(ops, sequence, Form.of(x))
    return _spliced(ops, whole, place, place, packed(ops, Listed((x,))))


@converts("SequenceErase")
def erase(
    ops: OnnxOps, sequence: TensorSequence, position: Tensor | None = None, /
) -> TensorSequence:
    place = _place(ops, sequence, position or ops.constant(-1, INT64))
    if isinstance(sequence, Listed) and isinstance(place, int):
        return Listed(sequence.items[:place] + sequence.items[place + 1 :])
    whole = packed(ops, sequence)
    return _spliced(ops, whole, place, place + 1, packed(ops, Listed(()), whole.item))


def _packed_rows(ops: OnnxOps, lengths: Tensor, outer: Dim, size: Dim) -> Tensor:
    """Where each row of a tensor lies when its pieces are packed.

    The pieces have `lengths` along an axis of `size`. Before that axis, each has `outer` places.
    """
    ends = ops("cumsum", lengths, 0, None)
    ones = ops.full(lengths.shape, 1, INT64)
    borders = ops("index_put", ops.full([size + 1], 0, INT64), [ends], ones, True)
    piece = ops("cumsum", _part(ops, borders, 0, size), 0, None)
    own, end = (ops("index_select", x, 0, piece) for x in (lengths, ends))
    first = ops("add.Tensor", ops.arange(0, size), ops("sub.Tensor", end, own, 1), outer - 1)
    steps = ops("mul.Tensor", ops("unsqueeze", ops.arange(0, outer), 1), own)
    return ops("view", ops("add.Tensor", steps, first, 1), [outer * size])


def _split_and_packed(ops: OnnxOps, x: Tensor, axis: int, lengths: Tensor) -> Packed:
    outer, size, inner = product(x.shape[:axis]), x.shape[axis], product(x.shape[axis + 1 :])
    rows = ops("view", x, [outer * size, inner])
    if outer != 1:
        rows = ops("index_put", rows, [_packed_rows(ops, lengths, outer, size)], rows, False)
    is_split = ops("eq.Scalar", ops.arange(0, x.rank), axis)
    shapes = ops("where.self", is_split, ops("unsqueeze", lengths, 1), ops.constant(x.shape, INT64))
    item = Form(x.dtype, (*x.shape[:axis], None, *x.shape[axis + 1 :]))
    return Packed(flat(ops, rows), shapes, item)


def _unbound(ops: OnnxOps, x: Tensor, axis: int, keeps_axis: bool) -> TensorSequence:
    """The slices of `x` that are one element thick."""
    count, shape = x.shape[axis], [*x.shape[:axis], *[1] * keeps_axis, *x.shape[axis + 1 :]]
    if isinstance(count, int) and 0 < count <= _LONGEST_LIST:
        return Listed(
            tuple(ops("view", ops("select.int", x, axis, n), shape) for n in range(count))
        )
    shapes = ops("expand", ops.constant(shape, INT64), [count, len(shape)], False)
    return Packed(flat(ops, ops("movedim.int", x, axis, 0)), shapes, Form(x.dtype, tuple(shape)))


@converts("SplitToSequence")
def split_to_sequence(
    ops: OnnxOps, x: Tensor, split: Tensor | None = None, /, *, axis: int = 0, keepdims: Flag = 1
) -> TensorSequence:
    """As in ONNX Runtime, `keepdims` applies to a scalar `split` too, as `unbind` needs."""
    axis = ops.axis(x, axis)
    size, split = x.shape[axis], split or ops.constant(1, INT64)
    split.with_rank(0, 1, name="split")
    split.require_dtype(INT32, INT64, name="split")
    if split.rank == 0:
        step = ops.number(split)
        ops.check(step > 0, f"split must be positive, but is {step}")
        ops.check(bool(keepdims) or equal(step, 1), f"with keepdims = 0, split cannot be {step}")
        if step == 1 or not keepdims:
            return _unbound(ops, x, axis, bool(keepdims))
        starts = ops("mul.Scalar", ops.arange(0, ceil_div(size, maximum(step, 1))), step)
        split = ops("clamp", ops("sub.Tensor", ops.constant(size, INT64), starts, 1), None, step)
    misfit = f"split must have no negative lengths, and add up to {size}"
    if isinstance(count := split.shape[0], int) and 0 < count <= _LONGEST_LIST:
        lengths = ops.sizes(split, "split")
        ops.check(equal(total(lengths), size), misfit)
        pieces = zip(accumulate(lengths, initial=0), lengths)
        return Listed(tuple(ops("narrow", x, axis, start, n) for start, n in pieces))
    split = ops.cast(split, INT64)
    for summed in (split, ops("abs", split)):
        ops.check(equal(ops.number(ops("sum", summed, None)), size), misfit)
    return _split_and_packed(ops, x, axis, split)


def _common_size(ops: OnnxOps, sequence: Packed, axis: int) -> Dim:
    if (size := sequence.item.sizes[axis]) is not None:
        return size
    sizes = ops("select.int", sequence.shapes, 1, axis)
    least, most = (ops.number(ops(f"torchloom.{x}", sizes, [0], True)) for x in ("amin", "amax"))
    ops.check(equal(least, most), f"the sequence's tensors differ in the size of axis {axis}")
    return maximum(most, 0)


@converts("ConcatFromSequence")
def concat_from_sequence(
    ops: OnnxOps, sequence: TensorSequence, /, *, axis: int, new_axis: Flag = 0
) -> Tensor:
    if isinstance(sequence, Listed) and sequence.items:
        items = [ops("unsqueeze", x, axis) if new_axis else x for x in sequence.items]
        return concat(ops, *items, axis=axis)
    whole, count = packed(ops, sequence), _length(sequence)
    ops.check(count > 0, "the sequence is empty")
    rank = len(whole.item.sizes)
    require(rank + new_axis > 0, "tensors without dimensions cannot be concatenated")
    axis = axis_of(axis, rank + new_axis, "axis")
    if new_axis or whole.item.sizes[axis] is not None:
        shape = [_common_size(ops, whole, n) for n in range(rank)]
        stacked = ops("movedim.int", ops("view", whole.elements, [count, *shape]), 0, axis)
        return stacked if new_axis else ops("flatten.using_ints", stacked, axis, axis + 1)
    lengths = ops("select.int", whole.shapes, 1, axis)
    size = maximum(ops.number(ops("sum", lengths, None)), 0)
    shape = [size if n == axis else _common_size(ops, whole, n) for n in range(rank)]
    rows = ops("view", whole.elements, [product(shape[: axis + 1]), product(shape[axis + 1 :])])
    if (outer := product(shape[:axis])) != 1:
        rows = ops("index_select", rows, 0, _packed_rows(ops, lengths, outer, size))
    return ops("view", rows, shape)
