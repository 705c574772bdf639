"""Reads sizes and indices back out of linalg IR, as symbolic integers."""

import operator
from collections.abc import Callable, Collection, Container, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

from xdsl.dialects import func, scf, tensor
from xdsl.dialects.builtin import IndexType, IntegerAttr, i1
from xdsl.dialects.linalg.attrs import IteratorType
from xdsl.dialects.linalg.ops import GenericOp
from xdsl.ir import Operation, SSAValue
from xdsl.ir.affine import (
    AffineBinaryOpExpr,
    AffineConstantExpr,
    AffineDimExpr,
    AffineExpr,
    AffineSymExpr,
)

from torchloom.base.errors import CompileError
from torchloom.dialects.builtin_types import sizes_of
from torchloom.dialects.control import Loop, passages
from torchloom.dialects.dataflow import definer, is_tensor, producer, yielded
from torchloom.dialects.functions import nested_ops, ops_outside_kernels, own_blocks
from torchloom.dialects.locations import op_diagnostic
from torchloom.dialects.upstream import integer_property, predicate_of
from torchloom.shape_lib import symbolic
from torchloom.shape_lib.indices import Shape, replaced
from torchloom.shape_lib.symbolic import Cond, Dim, Sym, Symbol, index_below, substitute

_ON_INDICES: dict[str, Callable[..., Any]] = {
    "arith.addi": operator.add,
    "arith.subi": operator.sub,
    "arith.muli": operator.mul,
    "arith.divui": lambda a, b: a // b if b != 0 else 0,
    "arith.floordivsi": lambda a, b: a // b if b != 0 else 0,
    "arith.minsi": symbolic.minimum,
    "arith.maxsi": symbolic.maximum,
    "eq": symbolic.equal,
    "sge": operator.ge,
    "sgt": operator.gt,
    "sle": operator.le,
    "slt": operator.lt,
}
_ON_TRUTHS: dict[str, Callable[..., Any]] = {
    "arith.andi": symbolic.all_of,
    "arith.ori": symbolic.any_of,
}
_AFFINE: dict[str, Callable[[Dim, Dim], Dim]] = {
    "Add": operator.add,
    "Mul": operator.mul,
    "Mod": operator.mod,
    "FloorDiv": operator.floordiv,
    "CeilDiv": symbolic.ceil_div,
}


def evaluate_symbolically(op: Operation, operands: Sequence[Any]) -> Any:
    """The result of an op on indices and truth values; None if it has no symbolic form."""
    if not all(isinstance(operand, int | Sym | Cond) for operand in operands):
        return None
    if op.name == "arith.constant":
        value = op.properties["value"]
        if not isinstance(value, IntegerAttr) or value.type not in (IndexType(), i1):
            return None
        return bool(value.value.data) if value.type == i1 else value.value.data
    if not operands:
        return None
    if op.operands[-1].type == i1:
        if op.name == "arith.xori" and operands[1] is True:
            return symbolic.negate(operands[0])
        function = _ON_TRUTHS.get(op.name)
    elif op.name == "arith.select":
        function = symbolic.choose
    else:
        function = _ON_INDICES.get(predicate_of(op) if op.name == "arith.cmpi" else op.name)
    return function(*operands) if function else None


def apply_map(
    results: Sequence[AffineExpr], index: Sequence[Dim], symbols: Sequence[Dim] = ()
) -> Shape:
    def evaluate(expression: AffineExpr) -> Dim:
        if isinstance(expression, AffineDimExpr):
            return index[expression.position]
        if isinstance(expression, AffineSymExpr) and symbols:
            return symbols[expression.position]
        if isinstance(expression, AffineConstantExpr):
            return expression.value
        if not isinstance(expression, AffineBinaryOpExpr):
            raise CompileError("symbols in indexing maps are not supported")
        # A closure that called itself would be a cycle, and keep the interpreter's arrays alive.
        operands = apply_map((expression.lhs, expression.rhs), index, symbols)
        return _AFFINE[expression.kind.name](*operands)

    return tuple(map(evaluate, results))


def is_empty(value: SSAValue) -> bool:
    """Whether a tensor is there only for its shape."""
    return isinstance(producer(value), tensor.EmptyOp)


def enclosing_generic(op: Operation) -> GenericOp | None:
    parent = op.parent_op()
    return parent if parent is None or isinstance(parent, GenericOp) else enclosing_generic(parent)


def _is_in_loop(op: Operation) -> bool:
    parent = op.parent_op()
    return isinstance(parent, scf.ForOp) or (isinstance(parent, scf.IfOp) and _is_in_loop(parent))


def reduced_loops(op: Operation) -> list[int]:
    iterators = op.iterator_types if isinstance(op, GenericOp) else ()
    return [n for n, kind in enumerate(iterators) if kind.data == IteratorType.REDUCTION]


@dataclass(frozen=True)
class Read:
    tensor: SSAValue
    index: Shape
    is_conditional: bool = False
    is_repeated: bool = False  # in a loop within its generic's body


class Indexing:
    """The shapes of a function's tensors, and where its elementwise ops read.

    `origins` has, for each symbol, the value that it stands for, or a tensor and its axis. Such a
    tensor is an argument, or passes through a branch or a loop.
    """

    def __init__(self, function: func.FuncOp) -> None:
        self.origins: dict[Symbol, SSAValue | tuple[SSAValue, int]] = {}
        self._values: dict[SSAValue, Any] = {}
        self._shapes: dict[SSAValue, Shape] = {}
        self._loops: dict[Operation, Shape] = {}
        self._outside_generics = set(nested_ops(function))
        # In program order, so that a long chain of sizes does not recurse deeply.
        for op in ops_outside_kernels(function):
            blocks = own_blocks(op) if isinstance(op, Loop) else ()
            for x in (*(x for block in blocks for x in block.args), *op.results):
                (self.shape if is_tensor(x) else self.value)(x)

    def value(self, ssa: SSAValue) -> Any:
        """A `Dim` for an index, perhaps a truth value for an `i1`, and otherwise None."""
        if ssa not in self._values:
            value = self._evaluate(ssa) if ssa.type in (IndexType(), i1) else None
            if value is None and ssa.type == IndexType():
                self.origins[value := Symbol("opaque", low=None)] = ssa
            self._values[ssa] = value
        return self._values[ssa]

    def _evaluate(self, ssa: SSAValue) -> Any:
        if (op := producer(ssa)) is None or op.regions:
            return None
        if op.name == "linalg.index":
            owner = enclosing_generic(op)
            assert owner is not None
            return self.loop_index(owner)[integer_property(op, "dim")]
        if op.name == "tensor.dim":
            axis, shape = self.value(op.operands[1]), self.shape(op.operands[0])
            if axis not in range(len(shape)):
                raise CompileError(op_diagnostic(op, "needs a constant axis of its tensor"))
            return shape[axis]
        return evaluate_symbolically(op, [self.value(operand) for operand in op.operands])

    def shape(self, value: SSAValue) -> Shape:
        if value not in self._shapes:
            sizes = zip(sizes_of(value.type), self._derive_shape(value))
            self._shapes[value] = tuple(found if fixed is None else fixed for fixed, found in sizes)
        return self._shapes[value]

    def _derive_shape(self, value: SSAValue) -> Sequence[Dim]:
        sizes, op = sizes_of(value.type), producer(value)
        if None not in sizes:
            return [size or 0 for size in sizes]
        if op is None or isinstance(op, Loop):
            return [self._own_size(value, axis) for axis in range(len(sizes))]
        if isinstance(op, scf.IfOp):
            [passage] = (x for x in passages(op) if value in x.values)
            sides = zip(*(self.shape(end.operands[n]) for end, n in passage.slots))
            return [a if a == b else self._own_size(value, n) for n, (a, b) in enumerate(sides)]
        if isinstance(op, tensor.EmptyOp):
            dynamic = map(self.value, op.operands)
            return [next(dynamic) if size is None else size for size in sizes]
        if isinstance(op, tensor.ConcatOp):
            axis, shapes = integer_property(op, "dim"), [self.shape(x) for x in op.operands]
            return replaced(shapes[0], axis, symbolic.total(shape[axis] for shape in shapes))
        position = op.results.index(value)
        if isinstance(op, scf.ExecuteRegionOp):
            return self.shape(yielded(op)[position])
        if op.dialect_name() not in ("linalg", "loom"):
            raise CompileError(op_diagnostic(op, "is not supported"))
        return self.shape(op.operands[position - len(op.results)])  # Its outputs come last.

    def _own_size(self, value: SSAValue, axis: int) -> Dim:
        if (size := sizes_of(value.type)[axis]) is not None:
            return size
        self.origins[symbol := Symbol("size")] = value, axis
        return symbol

    def sources_of(self, *sizes: object) -> list[SSAValue]:
        """The values from which the program gets `sizes`: numbers, or tensors that have them."""
        origins = (self.origins[symbol] for symbol in symbolic.symbols_of(*sizes))
        return [origin[0] if isinstance(origin, tuple) else origin for origin in origins]

    def is_size(self, symbol: Symbol) -> bool:
        """Whether `symbol` is fixed while a kernel runs, unlike an index or a loaded number."""
        if (origin := self.origins.get(symbol)) is None:
            return False
        return isinstance(origin, tuple) or definer(origin) in self._outside_generics

    def extents(self, op: GenericOp) -> Shape:
        """How far each loop runs: as far as an axis that it indexes, of an output if possible."""
        found: dict[AffineExpr, Dim] = {}
        for operand, access in zip(op.operands, op.indexing_maps):
            found.update(zip(access.data.results, self.shape(operand)))
        try:
            return tuple(found[AffineExpr.dimension(n)] for n in range(len(op.iterator_types)))
        except KeyError:
            raise CompileError(op_diagnostic(op, "has a loop that no operand spans")) from None

    def loop_index(self, op: GenericOp) -> Shape:
        if op not in self._loops:
            self._loops[op] = tuple(map(index_below, self.extents(op)))
        return self._loops[op]

    def loops_at(self, op: GenericOp, index: Shape) -> Shape:
        """The loop index that computes the result at `index`; reduced loops keep their symbol."""
        results = op.indexing_maps.data[-1].data.results
        loops = [r.position for r in results if isinstance(r, AffineDimExpr)]
        everything = sorted(loops + reduced_loops(op)) == list(range(len(op.iterator_types)))
        if len(loops) != len(results) or not everything:
            raise CompileError(op_diagnostic(op, "must index its outputs by its parallel loops"))
        given = dict(zip(loops, index))
        return tuple(given.get(n, own) for n, own in enumerate(self.loop_index(op)))

    def reads(self, op: Operation, index: Shape) -> Iterator[Read]:
        """The elements that a generic or a concat needs for its result at `index`."""
        if isinstance(op, tensor.ConcatOp):
            axis = integer_property(op, "dim")
            for piece in op.operands:
                yield Read(piece, index, is_conditional=True)
                index = replaced(index, axis, index[axis] - self.shape(piece)[axis])
        if isinstance(op, GenericOp):
            yield from (read for read, _ in self.reads_in(op, self.loops_at(op, index)))

    def reads_in(self, op: GenericOp, loops: Shape) -> Iterator[tuple[Read, Operation | None]]:
        """The reads of one iteration, each with its `tensor.extract` unless it is an operand."""
        for operand, access, element in zip(op.operands, op.indexing_maps, op.body.block.args):
            if is_tensor(operand) and (element.first_use or not is_empty(operand)):
                yield Read(operand, apply_map(access.data.results, loops)), None
        given = {own: at for own, at in zip(self.loop_index(op), loops) if isinstance(own, Symbol)}
        for nested in op.body.walk():
            if nested.name == "tensor.extract":
                source, *position = nested.operands
                at = tuple(substitute(self.value(i), given) for i in position)
                is_conditional = nested.parent is not op.body.block
                yield Read(source, at, is_conditional, _is_in_loop(nested)), nested

    def sources(self, read: Read, through: Collection[Operation]) -> list[Read]:
        """The reads that remain once the generics and concats in `through` are inlined."""
        return [x for x in self.walk(read, through) if not _is_among(producer(x.tensor), through)]

    def walk(self, read: Read, through: Collection[Operation]) -> Iterator[Read]:
        """`read`, and all that it leads to through the generics and concats in `through`."""
        pending, seen = [read], {read}
        while pending:
            yield (read := pending.pop())
            if (op := producer(read.tensor)) is None or not _is_among(op, through):
                continue
            for inner in self.reads(op, read.index):
                inner = replace(
                    inner,
                    is_conditional=inner.is_conditional or read.is_conditional,
                    is_repeated=inner.is_repeated or read.is_repeated,
                )
                if inner not in seen:
                    seen.add(inner)
                    pending.append(inner)


def _is_among(op: Operation | None, ops: Collection[Operation]) -> bool:
    return op in ops and isinstance(op, GenericOp | tensor.ConcatOp)


class Cut(NamedTuple):
    """The part of one axis of a tensor that a reader takes."""

    follower: int | None  # the reader's axis that moves along it, if any
    start: Dim
    is_reduced: bool = False  # whether each element of the reader takes any part of it


def as_crop(
    read: Read, index: Shape, is_outer: Callable[[Symbol], bool], reducible: Container[int] = ()
) -> list[Cut] | None:
    """Describes a read that takes one box of its tensor, in any axis order.

    `index` is the reader's own. The box's start may depend only on symbols that are outer to it.
    """
    crop = []
    for dim, position in enumerate(read.index):
        axes = [n for n, own in enumerate(index) if own in symbolic.symbols_of(position)]
        start = position - index[axes[0]] if axes else position
        if all(map(is_outer, symbolic.symbols_of(start))):
            crop.append(Cut(axes[0] if axes else None, start))
        elif dim in reducible and not axes:
            crop.append(Cut(None, 0, is_reduced=True))
        else:
            return None
    followers = sorted(cut.follower for cut in crop if cut.follower is not None)
    moving = [n for n, own in enumerate(index) if own != 0]
    return crop if followers == moving and not read.is_conditional else None
