"""The plain meaning of the loom ops, in upstream linalg: what other compilers can take."""

from collections.abc import Callable, Container, Sequence
from dataclasses import dataclass, replace
from typing import Any

from xdsl.context import Context
from xdsl.dialects.builtin import ModuleOp
from xdsl.dialects.func import FuncOp
from xdsl.ir import Block, Operation, SSAValue
from xdsl.passes import ModulePass
from xdsl.rewriter import InsertPoint, Rewriter

from torchloom.dialects.builtin_types import dtype_of
from torchloom.dialects.functions import functions, ops_outside_kernels
from torchloom.dialects.indexing import Indexing
from torchloom.dialects.loom import (
    ConvolutionOp,
    ScatterOp,
    SeparableOp,
    SortOp,
    SpreadOp,
    SuppressOp,
)
from torchloom.dialects.loom_external import ExternalOp
from torchloom.lowering.builder.arithmetic import integer_type_for
from torchloom.lowering.builder.merges import merged_order
from torchloom.lowering.builder.overlaps import Rectangle
from torchloom.lowering.builder.regions import repeated
from torchloom.lowering.builder.taps import COMBINERS, AxisReduction, axis_reductions, goes_forwards
from torchloom.lowering.builder.tensors import Tensor, TensorBuilder
from torchloom.lowering.builder.values import Value
from torchloom.lowering.expand_external import MEANINGS
from torchloom.lowering.linalg.external import permuted
from torchloom.lowering.linalg.reductions import SUM, running
from torchloom.shape_lib.dtypes import BOOL, FLOAT64, INT64, UINT8
from torchloom.shape_lib.indices import Shape, inverse, ravel, replaced
from torchloom.shape_lib.meta import Ranked
from torchloom.shape_lib.registry import Registry
from torchloom.shape_lib.symbolic import Dim, all_of, within

_Build = Callable[["Expansion", Any], Sequence[Any] | None]

expands = Registry()


@dataclass(frozen=True)
class ExpandLoomOps(ModulePass):
    """Rewrites loom ops into linalg.generic, so that only upstream dialects are left."""

    name = "loom-expand"
    keep: tuple[str, ...] = ()
    """The names of ops to leave as they are."""

    def apply(self, ctx: Context, module: ModuleOp) -> None:
        expand_all(module, expands.keys() - self.keep)


def expand_all(module: ModuleOp, names: Container[str]) -> None:
    for function in functions(module):
        while ops := [op for op in function.walk() if op.name in names]:  # A sort gives scatters.
            rebuild(function, ops, lambda context, op: expands[op.name](context, op))


def rebuild_where(module: ModuleOp, is_chosen: Callable[[Operation], bool], build: _Build) -> None:
    for function in functions(module):
        if ops := list(filter(is_chosen, ops_outside_kernels(function))):
            rebuild(function, ops, build)


def rebuild(function: FuncOp, ops: Sequence[Operation], build: _Build) -> None:
    """Replaces each of `ops` by the tensors or values that `build` makes for it, if any."""
    indexing = Indexing(function)
    # Shapes are looked up by the old values, so these stay until all is built.
    contexts = [Expansion(indexing, op) for op in ops]
    for op, context, results in [(op, c, build(c, op)) for op, c in zip(ops, contexts)]:
        if results is not None:
            Rewriter.inline_block(context.block, InsertPoint.before(op))
            Rewriter.replace_op(op, [], [x.ssa for x in results])


class Expansion:
    """A builder that can use the values of an existing function."""

    def __init__(self, indexing: Indexing, op: Operation) -> None:
        self.block, self.indexing = Block(), indexing
        self.b = TensorBuilder(self.block)
        self.b.location = op.location
        for symbol, origin in indexing.origins.items():
            if isinstance(origin, tuple):
                self.b.bind_size(symbol, *origin)
            else:
                self.b.bind(symbol, self.b.wrap(origin))

    def tensor(self, ssa: SSAValue) -> Tensor:
        return self.b.adopt(ssa, self.indexing.shape(ssa))

    def read(self, ssa: SSAValue, index: Shape) -> Value:
        return self.tensor(ssa)[index]


def _converted_inputs(context: Expansion, op: SeparableOp | ConvolutionOp) -> list[Tensor]:
    first, *others = map(context.tensor, op.streamed)
    inputs = replace(first, dtype=UINT8) if op.unsigned else first, *others
    return [x.to(dtype_of(result.type)) for x, result in zip(inputs, op.results)]


@expands("loom.separable")
def separable(context: Expansion, op: SeparableOp) -> Sequence[Tensor]:
    b, inputs = context.b, _converted_inputs(context, op)
    reductions = axis_reductions(b, op, context.indexing, context.read)
    if isinstance(forwards := goes_forwards(op, context.indexing), bool):
        return _reduced(b, inputs, reductions if forwards else reductions[::-1])
    # Tensors cannot be made in a branch, so both orders are computed.
    [ahead], [back] = (_reduced(b, inputs, order) for order in (reductions, reductions[::-1]))
    return [b.tabulate(back, lambda *index: b.select(forwards, ahead[index], back[index]))]


def _reduced(
    b: TensorBuilder, state: Sequence[Tensor], reductions: Sequence[AxisReduction]
) -> Sequence[Tensor]:
    for reduction in reductions:
        inputs, dim, tables = state, reduction.dim, reduction.tables
        shape = replaced(inputs[0].shape, dim, reduction.after)

        def step(index: Shape, tap: Shape, *carried: Value) -> list[Value]:
            output, (k,) = index[dim], tap
            source = replaced(index, dim, reduction.position(output, k))
            return b.branch(
                reduction.exists(output, k),
                lambda: reduction.combine(output, k, carried, [x[source] for x in inputs]),
                lambda: list(carried),
            )

        identity = reduction.identity()
        initial = [b.full(Ranked(shape, value.dtype), value) for value in identity]
        state = b.reduce(initial, [reduction.limit], step)
        if tables and tables.shift:
            state = [state[0].map(lambda value: reduction.finish([value])[0])]
    return state


@expands("loom.convolution")
def convolution(context: Expansion, op: ConvolutionOp) -> Sequence[Tensor]:
    b, split = context.b, op.channel_dim
    [x], like = _converted_inputs(context, op), context.tensor(op.output)
    weights = context.tensor(op.weights).to(like.dtype)
    channels = 1 if op.depthwise else weights.shape[x.rank + 1] * op.depth

    def step(index: Shape, reduced: Shape, total: Value) -> list[Value]:
        batch, filter_, (*taps, channel) = index[:split], index[split], reduced
        if op.depthwise:
            source, weight = filter_, weights[*taps, filter_]
        else:
            filters = like.shape[split] // weights.shape[split]
            group, own = filter_ // filters, filter_ % filters
            source = group * channels + channel
            shared = [0 if size == 1 else i for i, size in zip(batch, weights.shape)]
            if op.unpacked:
                weight = weights[*shared, group, own, *taps, channel]
            else:
                block, depth = weights.shape[x.rank + 2], op.depth
                run = (*shared, group, own // block, *taps, channel // depth, own % block)
                weight = weights[*run, *[channel % depth] * (depth > 1)]
        at = [a.position(index[a.dim], k) for a, k in zip(op.windows, taps)]
        inside = all_of(*map(within, at, x.shape[split + 1 :]))
        pixel = b.when(inside, lambda: x[*batch, source, *at], lambda: b.constant(0, x.dtype))
        return [b.multiply_add(pixel, weight, total)]

    return b.reduce([b.full(like, 0)], [*(axis.taps for axis in op.windows), channels], step)


@expands("loom.external")
def external(context: Expansion, op: ExternalOp) -> Sequence[Tensor]:
    *inputs, like = map(permuted, map(context.tensor, op.operands), op.axes)
    result = MEANINGS[op.function.data](context.b, like, *inputs, **op.keywords)
    return [permuted(result, inverse(op.axes[-1]))]


@expands("loom.scatter")
def scatter(context: Expansion, op: ScatterOp) -> Sequence[Tensor]:
    """Linalg writes only where its loops are, so each element looks through all the updates."""
    b, combine = context.b, COMBINERS[op.combiner.data]
    updates, positions, output = map(context.tensor, op.operands)

    def step(index: Shape, n: Shape, old: Value) -> list[Value]:
        lands = positions[index[0], *n].eq(index[1])
        return [b.select(lands, combine(old, updates[index[0], *n]), old)]

    return b.reduce([output], updates.shape[1:], step)


@expands("loom.spread")
def spread(context: Expansion, op: SpreadOp) -> Sequence[Tensor]:
    """As for a scatter, each element looks through all the taps."""
    b, (updates, positions, weights, like) = context.b, map(context.tensor, op.operands)

    def step(index: Shape, reduced: Shape, old: Value) -> list[Value]:
        (n, channel, *place), (*point, tap) = index, reduced
        lands = positions[n, tap, *point].to(INT64).eq(ravel(place, like.shape[2:]))
        new = b.multiply_add(updates[n, channel, *point], weights[n, tap, *point], old)
        return [b.select(lands, new, old)]

    return b.reduce([b.full(like, 0)], [*updates.shape[2:], weights.shape[1]], step)


def _partition(is_set: Tensor) -> Tensor:
    """Running counts give each key of one bit its place."""
    b, length = is_set.builder, is_set.shape[1]
    counts = running(SUM, is_set.to(integer_type_for(length)), 1)

    def place(row: Dim, n: Dim) -> Value:
        own, total = counts[row, n], counts[row, length - 1]
        return b.select(is_set[row, n], own - 1, total - own + n)

    positions = b.tabulate(counts, lambda _, n: n)
    return b.scatter("replace", positions, positions, b.tabulate(counts, place).to(INT64))


@expands("loom.sort")
def sort(context: Expansion, op: SortOp) -> Sequence[Tensor]:
    keys = context.tensor(op.keys)
    order = _partition(keys) if keys.dtype is BOOL else merged_order(keys)
    return [context.b.tabulate(context.tensor(op.output), lambda *index: order[index])]


@expands("loom.suppress")
def suppress(context: Expansion, op: SuppressOp) -> Sequence[Tensor]:
    """A loop over the boxes. Each box has the room that its group has left, or 0 once dropped."""
    b, (boxes, groups) = context.b, map(context.tensor, op.streamed)
    like, threshold = Ranked(context.tensor(op.output).shape, INT64), b.wrap(op.threshold)

    def take(own: Dim, room: Tensor) -> list[Tensor]:
        def room_after(n: Dim) -> Value:
            first, second = (Rectangle.of([boxes[at, k] for k in range(4)]) for at in (own, n))
            left = b.select(first.overlap(second).to(FLOAT64) > threshold, 0, room[n] - 1)
            follows = (room[own] > 0) & groups[own].eq(groups[n]) & b.value(own < n, BOOL)
            return b.select(follows, left, room[n])

        return [b.tabulate(like, room_after)]

    [room] = repeated(b, like.shape[0], [b.full(like, b.wrap(op.limit))], take)
    return [room.map(lambda left: left > 0, BOOL)]
