"""Convolutions and matrix products of bytes, with exact sums in int32.

The bytes are multiplied as they are, and the zero points are made up for afterwards:

    sum((x - a) * (w - b)) = sum(x * w) - b * sum(x) - a * sum(w - b)

A step may wrap around, and the result is right all the same.
"""

from collections.abc import Sequence

from xdsl.dialects.builtin import UnitAttr

from torchloom.dialects.dataflow import captured, producer
from torchloom.dialects.loom import RECTIFIED, ConvolutionOp
from torchloom.lowering.builder.tensors import Tensor, TensorBuilder
from torchloom.lowering.builder.values import Value
from torchloom.lowering.linalg import lowers
from torchloom.lowering.linalg.contraction import convolution, matmul
from torchloom.lowering.linalg.padding import read_padded
from torchloom.shape_lib.dtypes import INT8, INT32
from torchloom.shape_lib.indices import Shape, replaced
from torchloom.shape_lib.meta import Ranked
from torchloom.shape_lib.rules.contraction import convolution_windows
from torchloom.shape_lib.symbolic import Dim, product

_LOW_ZERO = 32  # A SiLU's or a hard swish's zero point is lower.


def _offset(weights: Tensor) -> int:
    """What makes the weights signed, if it is taken off them and their zero points."""
    return 128 * weights.dtype.is_unsigned


def _signed(weights: Tensor) -> Tensor:
    return weights.map(lambda weight: weight ^ 128, INT8) if _offset(weights) else weights


def _totals(x: Tensor, axes: Sequence[int]) -> Tensor:
    """The sums along `axes`, which keep a size of 1."""
    b, shape = x.builder, tuple(1 if axis in axes else n for axis, n in enumerate(x.shape))

    def term(index: Shape, positions: Shape) -> Value:
        along = dict(zip(axes, positions))
        return x[[along.get(axis, at) for axis, at in enumerate(index)]].to(INT32)

    return b.sum(Ranked(shape, INT32), [x.shape[axis] for axis in axes], term)


def _follows_a_product(x: Tensor) -> bool:
    pending, seen = [x.ssa], {x.ssa}
    while pending:
        if isinstance(op := producer(pending.pop()), ConvolutionOp):
            return True
        pending += (new := [y for y in (captured(op) if op else ()) if y not in seen])
        seen.update(new)
    return False


def _mark_if_rectified(sums: Tensor, x: Tensor, x_zero: Tensor) -> None:
    """Marks the convolution that gives `sums`, if `x` is an activation that is hardly negative.

    The bytes of a model's own input, such as pixels, may be of any size.
    """
    is_low = x_zero.elements is not None and (x_zero.elements <= _LOW_ZERO).all()
    if x.dtype.is_unsigned and is_low and _follows_a_product(x) and (op := producer(sums.ssa)):
        for source in (op, *map(producer, captured(op))):  # A matrix product is a view of one.
            if isinstance(source, ConvolutionOp) and not source.depthwise:
                source.attributes[RECTIFIED] = UnitAttr()


def _input_zero_term(x_zero: Value, weight_total: Value, weight_zero: Value, terms: Dim) -> Value:
    return x_zero.to(INT32) * (weight_total - weight_zero.to(INT32) * terms)


@lowers("torchloom.integer_convolution")
def integer_convolution(
    b: TensorBuilder,
    result: Ranked,
    x: Tensor,
    weight: Tensor,
    x_zero: Tensor,
    weight_zero: Tensor,
    stride: Sequence[Dim],
    padding: Sequence[Dim],
    dilation: Sequence[Dim],
    groups: Dim,
) -> Tensor:
    margins = [0, 0, *(w.before for w in convolution_windows(weight, stride, padding, dilation))]
    has_input_zero, source = not x_zero.is_all(0), x
    if has_input_zero and any(margin != 0 for margin in margins):
        shape, padding = tuple(size + 2 * margin for size, margin in zip(x.shape, margins)), [0]
        x = b.tabulate(
            Ranked(shape, x.dtype),
            lambda *i: read_padded(source, [n - m for n, m in zip(i, margins)], x_zero[()]),
        )

    def convolved(filters: Tensor) -> Tensor:
        like = Ranked(replaced(result.shape, 1, filters.shape[0]), INT32)
        return convolution(b, like, x, filters, None, stride, padding, dilation, False, [0], groups)

    per_group = result.shape[1] // groups
    input_totals = corrections = None
    if not weight_zero.is_all(_offset(weight)):
        input_totals = convolved(b.full(Ranked((groups, *weight.shape[1:]), INT8), 1))
    if has_input_zero:
        totals, terms = _totals(weight, range(1, weight.rank)), product(weight.shape[1:])
        corrections = b.tabulate(
            Ranked(weight.shape[:1], INT32),
            lambda f: _input_zero_term(
                x_zero[()],
                totals[f, *[0] * (weight.rank - 1)],
                weight_zero.broadcast_at([f]),
                terms,
            ),
        )
    sums = convolved(_signed(weight))
    _mark_if_rectified(sums, x, x_zero)

    def element(n: Dim, f: Dim, *at: Dim) -> Value:
        value = sums[n, f, *at]
        if input_totals is not None:
            zero = weight_zero.broadcast_at([f]).to(INT32) - _offset(weight)
            value -= zero * input_totals[n, f // per_group, *at]
        return value if corrections is None else value - corrections[f]

    return sums if input_totals is None and corrections is None else b.tabulate(result, element)


@lowers("torchloom.integer_matmul")
def integer_matmul(
    b: TensorBuilder, result: Ranked, x: Tensor, y: Tensor, x_zero: Tensor, y_zero: Tensor
) -> Tensor:
    rows = None if y_zero.is_all(_offset(y)) else _totals(x, [x.rank - 1])
    columns = None if x_zero.is_all(0) else _totals(y, [max(y.rank - 2, 0)])
    sums = matmul(b, result, x, _signed(y))
    _mark_if_rectified(sums, x, x_zero)

    def element(*index: Dim) -> Value:
        value = sums[index]
        # A vector stands for a matrix of one column on the right, or of one row on the left.
        index = (*index, 0) if y.rank == 1 else index
        index = (*index[:-1], 0, index[-1]) if x.rank == 1 else index
        zero = y_zero.broadcast_at(index)
        if rows is not None:
            value -= (zero.to(INT32) - _offset(y)) * rows.broadcast_at(index)
        if columns is not None:
            totals = columns.broadcast_at(index)
            value -= _input_zero_term(x_zero.broadcast_at(index), totals, zero, x.shape[-1])
        return value

    return sums if rows is None and columns is None else b.tabulate(result, element)
