"""A 2-D filter that is the outer product of two vectors becomes two passes, one along each axis."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np
from xdsl.context import Context
from xdsl.dialects.builtin import ModuleOp, i8
from xdsl.dialects.linalg.ops import GenericOp
from xdsl.ir import Operation, SSAValue
from xdsl.passes import ModulePass

from torchloom.dialects.builtin_types import dense, dtype_of, tensor_type
from torchloom.dialects.dataflow import producer
from torchloom.dialects.functions import functions
from torchloom.dialects.indexing import Indexing, Read
from torchloom.dialects.kernels import blocks_outside_kernels, is_uniform, moved_tensor
from torchloom.dialects.loom import ConvolutionOp
from torchloom.dialects.loom_axes import AxisKind
from torchloom.dialects.plans import PLAN
from torchloom.lowering.backends import backend_of
from torchloom.lowering.builder.tensors import Taps, Tensor
from torchloom.lowering.builder.values import Value
from torchloom.lowering.expand import Expansion, rebuild
from torchloom.lowering.linalg.padding import read_padded
from torchloom.passes.constants import Constants
from torchloom.passes.keep_order import ops_before_rounding
from torchloom.shape_lib.dtypes import FLOAT32, UINT8
from torchloom.shape_lib.indices import Shape
from torchloom.shape_lib.meta import Ranked
from torchloom.shape_lib.symbolic import Dim, Symbol, index_below, substitute, symbols_of

_Factors = list[Tensor]  # one vector for each axis


@dataclass(frozen=True)
class SplitRankOne(ModulePass):
    """Turns a convolution that filters all channels alike, with rank one, into a separable op."""

    name = "loom-split-rank-one"

    def apply(self, ctx: Context, module: ModuleOp) -> None:
        costs = backend_of(module).costs
        for function in functions(module):
            ops = [op for block in blocks_outside_kernels(function) for op in block.ops]
            if not (filters := [op for op in ops if isinstance(op, ConvolutionOp) and _is_2d(op)]):
                continue
            indexing, rounded = Indexing(function), set(ops_before_rounding(module))
            paying = [
                op
                for op in filters
                if costs.two_passes_pay(_taps(op), indexing.shape(op.result)[op.channel_dim])
            ]
            constants = Constants(function)
            rebuild(function, paying, lambda c, op: _split(op, c, constants, op in rounded))


def _taps(op: ConvolutionOp) -> list[int]:
    return [axis.taps for axis in op.windows]


def _is_2d(op: ConvolutionOp) -> bool:
    """Whether `op` has two axes, and each channel of its result takes one of its input."""
    taps, weights = _taps(op), op.weights.type.get_shape()  # type: ignore[attr-defined]
    is_single = op.unpacked is not None and list(weights) == [1, 1, 1, *taps, 1]
    is_plain = PLAN not in op.attributes and dtype_of(op.result.type).is_float and not op.unsigned
    return len(taps) == 2 and is_plain and (is_single or op.depthwise is not None)


def _split(
    op: ConvolutionOp, context: Expansion, constants: Constants, is_rounded: bool
) -> list[Tensor] | None:
    if is_rounded and not (_holds_bytes(op.input) and _is_only_rounded(op.result)):
        return None  # Its last bits must be eager's.
    factors = _constant_factors(op, context, constants) or _multiplied_factors(op, context)
    if factors is None:
        return None
    b, x, result = context.b, context.tensor(op.input), context.tensor(op.result)
    x = x.to(UINT8) if is_rounded else x
    taps = [
        Taps(result.shape[axis.dim], axis._replace(kind=AxisKind.WEIGHTED_WINDOW), tables=[factor])
        for axis, factor in zip(op.windows, factors)
    ]
    margin = _error_bound(factors) if is_rounded else None
    [sums] = b.separable("sum", [x], taps, result.dtype)
    return [_exact_near_ties(op, context, x, sums, margin) if margin else sums]


def _weight_index(op: ConvolutionOp, row: Dim, column: Dim, channel: Dim) -> Shape:
    return (row, column, channel) if op.depthwise else (0, 0, 0, row, column, 0)


def _constant_factors(
    op: ConvolutionOp, context: Expansion, constants: Constants
) -> _Factors | None:
    if is_uniform(producer(op.weights)) or (array := constants.array(op.weights)) is None:
        return None
    dtype, taps = dtype_of(op.result.type), _taps(op)
    weights = array.astype(np.float64).reshape(*taps, -1)
    first = weights[..., 0]
    if not np.isfinite(weights).all() or not first.any():
        return None
    row, column = np.unravel_index(abs(first).argmax(), first.shape)
    factors = [x.astype(dtype.numpy) for x in (first[:, column], first[row] / first[row, column])]
    error = np.outer(*(x.astype(np.float64) for x in factors))[..., None] - weights
    if (abs(error) > 3 * np.finfo(dtype.numpy).eps * abs(weights)).any():
        return None
    return [context.b.literal(dense(x, tensor_type(x.shape, dtype)), dtype) for x in factors]


def _multiplied_factors(op: ConvolutionOp, context: Expansion) -> _Factors | None:
    """The two vectors, if the program makes the weights by multiplying them."""
    indexing, dtype = context.indexing, dtype_of(op.result.type)
    taps: list[Any] = [index_below(axis.taps) for axis in op.windows]
    channel = index_below(indexing.shape(op.result)[op.channel_dim])
    read = Read(op.weights, _weight_index(op, taps[0], taps[1], channel))
    while moved_tensor(source := producer(read.tensor)) and source is not None:
        read, *others = indexing.reads(source, read.index)
        if others or read.is_conditional:
            return None
    if (
        _only_op(source) != "arith.mulf"
        or source is None
        or dtype_of(read.tensor.type) is not dtype
    ):
        return None
    reads = {symbols_of(*own.index): own for own in indexing.reads(source, read.index)}
    if set(reads) != {symbols_of(tap) for tap in taps}:
        return None

    def factor(tap: Symbol, size: int) -> Tensor:
        own = reads[symbols_of(tap)]
        x = context.tensor(own.tensor)
        return context.b.tabulate(
            Ranked((size,), dtype), lambda k: x[[substitute(at, {tap: k}) for at in own.index]]
        )

    return [factor(tap, axis.taps) for tap, axis in zip(taps, op.windows)]


def _only_op(op: Operation | None) -> str | None:
    """The name of what a generic applies to its inputs, if that is all that it does."""
    if not isinstance(op, GenericOp) or len(body := list(op.body.ops)) != 2:
        return None
    takes_inputs = set(body[0].operands) == set(op.body.block.args[: len(op.inputs)])
    return body[0].name if takes_inputs and body[1].operands[0] in body[0].results else None


def _holds_bytes(x: SSAValue) -> bool:
    while source := moved_tensor(producer(x)):
        x = source
    cast: Any = producer(x)
    is_float32 = dtype_of(x.type) is FLOAT32
    return (
        is_float32 and _only_op(cast) == "arith.uitofp" and cast.inputs[0].type.element_type == i8
    )


def _is_only_rounded(x: SSAValue) -> bool:
    """Whether all that reads `x` rounds it to the nearest whole number first."""
    readers: list[Any] = [use.operation for use in x.uses if use.operation.name != "tensor.dim"]
    readers = [op.parent_op() if op.name == "tensor.extract" else op for op in readers]
    return all(
        _only_op(op) == "math.roundeven" or (moved_tensor(op) and _is_only_rounded(op.results[0]))
        for op in readers
    )


def _error_bound(factors: _Factors) -> Tensor:
    """How far two float32 sums of the same products of bytes may differ.

    Rounding errors add up as the square root of their number. This is 7 standard deviations.
    """
    b, number = factors[0].builder, Ranked((), FLOAT32)

    def sizes(factor: Tensor) -> Callable[[Shape, Shape], Value]:
        return lambda _, k: abs(factor[k])

    first, second = (b.sum(number, factor.shape, sizes(factor)) for factor in factors)
    count: Any = math.prod(factor.shape[0] for factor in factors)
    return b.tabulate(number, lambda: first[()] * second[()] * (255 * 2.0**-23 * (count**0.5 + 4)))


def _exact_near_ties(
    op: ConvolutionOp, context: Expansion, x: Tensor, sums: Tensor, margin: Tensor
) -> Tensor:
    """`sums`, but in eager's order wherever that might round to another whole number."""
    b, weights = context.b, context.tensor(op.weights)

    def step(index: Shape, taps: Shape, total: Value) -> list[Value]:
        at = [axis.position(index[axis.dim], k) for axis, k in zip(op.windows, taps)]
        weight = weights[_weight_index(op, taps[0], taps[1], index[op.channel_dim])]
        return [b.multiply_add(read_padded(x, [*index[:-2], *at]).to(FLOAT32), weight, total)]

    [exact] = b.reduce([b.full(sums, 0)], _taps(op), step)

    def element(*index: Dim) -> Value:
        near = sums[index]
        is_tie = abs(near - near.math("roundeven")) > 0.5 - margin[()]
        return b.when(is_tie, lambda: b.extract_at(exact, index), lambda: near)

    return b.tabulate(sums, element)
