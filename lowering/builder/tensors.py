"""Builds linalg on tensors: a tensor is defined by a Python function of its index."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

from xdsl.dialects import arith, tensor
from xdsl.dialects.builtin import AffineMapAttr, ArrayAttr, IntegerAttr, StringAttr, UnitAttr, i64
from xdsl.dialects.linalg.attrs import IteratorTypeAttr
from xdsl.dialects.linalg.ops import FillOp, GenericOp, YieldOp
from xdsl.ir import Block, Region, SSAValue
from xdsl.ir.affine import AffineExpr, AffineMap

from torchloom.dialects.builtin_types import INDEX, array_of, dtype_of, scalar_type, tensor_type
from torchloom.dialects.dataflow import producer
from torchloom.dialects.loom import ConvolutionOp, ScatterOp, SeparableOp, SortOp, SpreadOp
from torchloom.dialects.loom_axes import Axis, AxisAttr
from torchloom.lowering.builder.arithmetic import integer_type_for
from torchloom.lowering.builder.control import Builder
from torchloom.lowering.builder.scopes import Scope
from torchloom.lowering.builder.values import Number, Value
from torchloom.shape_lib.dtypes import BOOL, UINT8, UINT16, DType, holding_signed
from torchloom.shape_lib.indices import Shape, replaced
from torchloom.shape_lib.meta import Ranked
from torchloom.shape_lib.symbolic import Dim, Truth, choose, index_below, total


@dataclass(frozen=True)
class Tensor(Ranked):
    """A tensor in the IR. `x[i, j]` reads an element; the index must be inside."""

    builder: "TensorBuilder"
    ssa: SSAValue

    def __getitem__(self, index: Dim | Sequence[Dim]) -> Value:
        return self.builder.read(self, tuple(index) if isinstance(index, Sequence) else (index,))

    def broadcast_at(self, index: Sequence[Dim]) -> Value:
        """The element that broadcasting puts at `index` of a larger shape."""
        own = index[len(index) - self.rank :]
        return self[[0 if size == 1 else i for i, size in zip(own, self.shape)]]

    @property
    def elements(self) -> Any:
        """The array of a constant. Otherwise None."""
        op: Any = producer(self.ssa)
        is_constant = isinstance(op, arith.ConstantOp)
        return array_of(op.value).view(self.dtype.numpy) if is_constant else None

    def is_all(self, number: int) -> bool:
        """Whether it is a constant, and holds nothing else."""
        return (elements := self.elements) is not None and bool((elements == number).all())

    def map(self, function: Callable[[Value], Value], dtype: DType | None = None) -> "Tensor":
        like = Ranked(self.shape, dtype or self.dtype)
        return self.builder.tabulate(like, lambda *index: function(self[index]))

    def to(self, dtype: DType) -> "Tensor":
        return self if dtype is self.dtype else self.map(lambda value: value, dtype)


@dataclass(frozen=True)
class Taps:
    """One axis of a separable op: its output size, its description, and its tables if any."""

    size: Dim
    axis: Axis
    limit: Dim = 0
    tables: Sequence[Tensor] = ()


@dataclass
class _Generic:
    scope: Scope
    index: Shape
    extents: Shape
    inputs: dict[tuple[SSAValue, AffineMap], Value] = field(default_factory=dict)


class TensorBuilder(Builder):
    """Tensors are made at the top level only: the function that defines one makes no other."""

    has_teams = False
    """Whether the target's plans share out the terms of a long sum by themselves."""
    _generic: _Generic | None = None

    def _tensor(self, ssa: SSAValue, like: Ranked) -> Tensor:
        return Tensor(like.shape, like.dtype, self, ssa)

    def empty(self, like: Ranked) -> Tensor:
        def make() -> SSAValue:
            sizes = [
                self.value(size, INDEX).ssa for size in like.shape if not isinstance(size, int)
            ]
            return self.add(tensor.EmptyOp(sizes, tensor_type(like.shape, like.dtype))).results[0]

        assert self.depth == 0, "a tensor cannot be made inside another's definition"
        return self._tensor(self.shared(("empty", like.shape, like.dtype), make, lambda _: 0), like)

    def full(self, like: Ranked, number: Number) -> Tensor:
        inputs, empty = [self.value(number, like.dtype).ssa], self.empty(like).ssa
        return self._tensor(self.add(FillOp(inputs, [empty], [empty.type])).results[0], like)

    def literal(self, value: Any, dtype: DType) -> Tensor:
        """A constant tensor from a dense attribute."""
        like = Ranked(value.get_shape(), dtype)
        signless = type(value)(tensor_type(like.shape, dtype), value.data)
        return self._tensor(self.add(arith.ConstantOp(signless)).results[0], like)

    def tabulate(self, like: Ranked, element: Callable[..., Number]) -> Tensor:
        """The tensor whose element at `index` is `element(*index)`, converted to its dtype."""
        if 0 in like.shape:
            return self.empty(like)
        return self._add_generic([self.empty(like)], (), lambda index, _: [element(*index)])[0]

    def reduce(
        self,
        initial: Sequence[Tensor],
        extents: Sequence[Dim],
        step: Callable[..., Sequence[Number]],
    ) -> list[Tensor]:
        """Updates each element by `step(index, k, *elements)`, for each k in `extents` in turn.

        The `initial` tensors have one shape and are usually made by `full`.
        """
        if 0 in (*initial[0].shape, *extents):
            return list(initial)
        return self._add_generic(initial, tuple(extents), step)

    def sum(
        self, like: Ranked, extents: Sequence[Dim], term: Callable[[Shape, Shape], Value]
    ) -> Tensor:
        """The tensor whose element at `index` is the sum of `term(index, k)`."""
        return self.reduce([self.full(like, 0)], extents, lambda i, k, sum_: [sum_ + term(i, k)])[0]

    def _add_generic(
        self, outputs: Sequence[Tensor], reduced: Shape, body: Callable[..., Sequence[Number]]
    ) -> list[Tensor]:
        rank, extents = outputs[0].rank, (*outputs[0].shape, *reduced)
        block = Block(arg_types=[scalar_type(output.dtype) for output in outputs])
        generic = self._generic = _Generic(Scope(block), tuple(map(index_below, extents)), extents)
        with self.entered(generic.scope):
            for loop, symbol in enumerate(generic.index):
                emit = partial(
                    self.emit, "linalg.index", [], INDEX, depth=1, dim=IntegerAttr(loop, i64)
                )
                self.bind_lazily(symbol, emit, 1, 1)
            carried = [self.wrap(arg, x.dtype) for arg, x in zip(block.args, outputs) if reduced]
            results = body(generic.index[:rank], generic.index[rank:], *carried)
            self.add(YieldOp(*(self.value(r, x.dtype).ssa for r, x in zip(results, outputs))))
        self._generic = None

        def projection(loops: range) -> AffineMap:
            return AffineMap(len(extents), 0, tuple(map(AffineExpr.dimension, loops)))

        # Linalg takes each loop's extent from an operand, so one must span the reduced loops.
        spanned = {result for _, access in generic.inputs for result in access.results}
        inputs = list(generic.inputs)
        if not spanned.issuperset((window := projection(range(rank, len(extents)))).results):
            inputs.append((self.empty(Ranked(reduced, BOOL)).ssa, window))
            block.insert_arg(scalar_type(BOOL), len(generic.inputs))
        maps = [access for _, access in inputs] + [projection(range(rank))] * len(outputs)
        op = GenericOp(
            [ssa for ssa, _ in inputs],
            [output.ssa for output in outputs],
            Region(block),
            [AffineMapAttr(access) for access in maps],
            [IteratorTypeAttr.parallel()] * rank + [IteratorTypeAttr.reduction()] * len(reduced),
            [output.ssa.type for output in outputs],
        )
        return [self._tensor(ssa, like) for ssa, like in zip(self.add(op).results, outputs)]

    def read(self, x: Tensor, index: Shape) -> Value:
        assert len(index) == x.rank, f"{len(index)} indices for rank {x.rank}"
        generic = self._generic
        if generic and (access := _whole_axes(generic, x, index)) and 0 not in x.shape:
            if (x.ssa, access) not in generic.inputs:
                argument = generic.scope.block.insert_arg(scalar_type(x.dtype), len(generic.inputs))
                generic.inputs[x.ssa, access] = self.wrap(argument, x.dtype, depth=1)
            return replace(generic.inputs[x.ssa, access], dtype=x.dtype)
        return self.extract_at(x, index)

    def extract_at(self, x: Tensor, index: Shape) -> Value:
        """A read that stays within the branch around it. An operand of a generic would not."""
        operands = [Value(self, x.ssa, x.dtype, 1, 0), *(self.value(i, INDEX) for i in index)]
        return self.emit("tensor.extract", operands, x.dtype, depth=self.depth)

    def concat(self, pieces: Sequence[Tensor], axis: int) -> Tensor:
        first = pieces[0]
        shape = replaced(first.shape, axis, total(piece.shape[axis] for piece in pieces))
        op = tensor.ConcatOp([piece.ssa for piece in pieces], axis, tensor_type(shape, first.dtype))
        return self._tensor(self.add(op).results[0], Ranked(shape, first.dtype))

    def separable(
        self,
        combiner: str,
        inputs: Sequence[Tensor],
        axes: Sequence[Taps],
        accumulator: DType,
        forwards: Truth = False,
    ) -> list[Tensor]:
        """A `loom.separable`. Its first result has the dtype `accumulator`.

        Fixed-point axes are reduced last to first, unless they go `forwards`.
        """
        inputs = [_read_as(accumulator, inputs[0]), *inputs[1:]]
        shape = inputs[0].shape
        tables: list[SSAValue] = []
        for taps in axes:
            shape = replaced(shape, taps.axis.dim, taps.size)
            if "limit" in taps.axis.operands:
                tables.append(self.value(taps.limit, INDEX).ssa)
            tables += [table.ssa for table in taps.tables]
        if is_reversible := forwards is not False and len(axes) > 1:
            tables.append(self.value(choose(forwards, 1, 0), INDEX).ssa)
        dtypes = [accumulator, *(x.dtype for x in inputs[1:])]
        outputs = [self.empty(Ranked(shape, dtype)) for dtype in dtypes]
        op = SeparableOp(
            operands=[[x.ssa for x in inputs], tables, [x.ssa for x in outputs]],
            result_types=[[x.ssa.type for x in outputs]],
            properties={
                "combiner": StringAttr(combiner),
                "axes": ArrayAttr(AxisAttr(taps.axis) for taps in axes),
                **_marks(unsigned=inputs[0].dtype is UINT8, reversible=is_reversible),
            },
        )
        return [self._tensor(ssa, like) for ssa, like in zip(self.add(op).results, outputs)]

    def convolution(
        self, like: Ranked, x: Tensor, weights: Tensor, axes: Sequence[Axis], *, depthwise: bool
    ) -> Tensor:
        """A `loom.convolution` that sums in the dtype of `like`. The weights are not packed."""
        output = self.empty(like).ssa
        marks = _marks(depthwise=depthwise, unpacked=not depthwise, unsigned=x.dtype is UINT8)
        op = ConvolutionOp(
            operands=[_read_as(like.dtype, x).ssa, weights.ssa, None, output],
            result_types=[output.type],
            properties={"axes": ArrayAttr(map(AxisAttr, axes)), **marks},
        )
        return self._tensor(self.add(op).results[0], like)

    def scatter(
        self, combiner: str, destination: Tensor, updates: Tensor, positions: Tensor
    ) -> Tensor:
        """A `loom.scatter`. A position outside `destination` is an `InputError`."""
        if 0 in updates.shape:
            return destination
        size = destination.shape[1]

        def checked(position: Value) -> Value:
            self.check((position >= 0) & (position < size), f"an index is outside 0 to {size - 1}")
            return position

        # Signless integers compare as signed ones, so unsigned ones are widened for that.
        compares = combiner in ("max", "min")
        dtype = holding_signed(destination.dtype) if compares else destination.dtype
        if dtype is BOOL and combiner == "sum":
            return self.scatter("max", destination, updates, positions)
        output = destination.to(dtype).ssa
        op = ScatterOp(
            operands=[updates.to(dtype).ssa, positions.map(checked).ssa, output],
            result_types=[output.type],
            properties={"combiner": StringAttr(combiner)},
        )
        result = self._tensor(self.add(op).results[0], Ranked(destination.shape, dtype))
        return result.to(destination.dtype)

    def spread(self, like: Ranked, updates: Tensor, positions: Tensor, weights: Tensor) -> Tensor:
        """A `loom.spread`."""
        if 0 in (*like.shape, *updates.shape):
            return self.full(like, 0)
        operands = [x.ssa for x in (updates, positions, weights, self.empty(like))]
        op = SpreadOp.create(operands=operands, result_types=[operands[-1].type])
        return self._tensor(self.add(op).results[0], like)

    def sort(self, keys: Tensor, count: Dim) -> Tensor:
        """A `loom.sort`: the positions of the `count` least keys of each row."""
        rows, length = keys.shape
        output = self.empty(Ranked((rows, count), integer_type_for(length)))
        op = SortOp.create(operands=[keys.ssa, output.ssa], result_types=[output.ssa.type])
        return self._tensor(self.add(op).results[0], output)

    def bind_size(self, symbol: Dim, ssa: SSAValue, axis: int) -> None:
        """Makes `symbol` stand for a size of an existing tensor."""
        operands = [Value(self, ssa, INDEX, 1, 0), self.constant(axis, INDEX)]
        self.bind_lazily(symbol, partial(self.emit, "tensor.dim", operands, INDEX, depth=0), 1, 0)

    def adopt(self, ssa: SSAValue, shape: Shape) -> Tensor:
        """A tensor that this builder did not make."""
        return Tensor(shape, dtype_of(ssa.type), self, ssa)


def _read_as(accumulator: DType, x: Tensor) -> Tensor:
    """A primitive widens its input itself, but only bytes can be marked as unsigned."""
    return x.to(accumulator) if x.dtype is UINT16 else x


def _marks(**are_set: bool) -> dict[str, UnitAttr]:
    return {name: UnitAttr() for name, is_set in are_set.items() if is_set}


def _whole_axes(generic: _Generic, x: Tensor, index: Shape) -> AffineMap | None:
    """The indexing map of a read in which each axis is a whole loop, or one wide."""
    loops = {pair: loop for loop, pair in enumerate(zip(generic.index, generic.extents))}
    if any(pair not in loops and pair != (0, 1) for pair in zip(index, x.shape)):
        return None
    aligned = len(generic.index) - x.rank

    def result(axis: int, pair: tuple[Dim, Dim]) -> AffineExpr:
        if pair != (0, 1):
            return AffineExpr.dimension(loops[pair])
        is_loop = aligned == 0 and generic.extents[axis] == 1
        return AffineExpr.dimension(axis) if is_loop else AffineExpr.constant(0)

    return AffineMap(len(generic.index), 0, tuple(map(result, range(x.rank), zip(index, x.shape))))
