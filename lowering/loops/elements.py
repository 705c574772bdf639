"""Computes single elements of tensors, or vectors of them, by running their defining bodies."""

import math
from collections import ChainMap
from collections.abc import Callable, Mapping, MutableMapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

from xdsl.dialects import scf, tensor
from xdsl.dialects.builtin import FloatAttr, StringAttr
from xdsl.dialects.linalg.ops import GenericOp
from xdsl.ir import Block, Operation, SSAValue

from torchloom.base.errors import CompileError
from torchloom.dialects.builtin_types import INDEX, array_of, dtype_of
from torchloom.dialects.dataflow import is_tensor, producer
from torchloom.dialects.indexing import Indexing, apply_map, evaluate_symbolically, reduced_loops
from torchloom.dialects.kernels import LONG_REDUCTION, is_anchor
from torchloom.dialects.locations import op_diagnostic
from torchloom.dialects.unrolling import selected_axis, unrolled_indices, unrolled_loops
from torchloom.dialects.upstream import integer_property
from torchloom.lowering.builder.arithmetic import integer_type_for
from torchloom.lowering.builder.control import Builder
from torchloom.lowering.builder.values import Value
from torchloom.lowering.loops.memory import Buffer, load
from torchloom.lowering.loops.power import power, remainder_of_power_of_two
from torchloom.lowering.loops.reductions import Step, contiguous_loops
from torchloom.lowering.loops.vector_math import approximation_of
from torchloom.shape_lib.dtypes import FLOAT32, INT64
from torchloom.shape_lib.indices import Shape, replaced, unravel
from torchloom.shape_lib.symbolic import (
    Dim,
    Symbol,
    ceil_div,
    constant,
    equal,
    product,
    split_multiple,
    surely,
    total,
    within,
)

Scalars = MutableMapping[Any, Any]
"""What each scalar of the linalg IR is now: a `Dim` for an index, else a `Value` or a truth."""

Stage = Callable[[Shape], list[Value]]
"""The elements of one or more tensors at an index."""


class SharedFold(NamedTuple):
    """Runs a reduction whose terms are shared out among a vector's lanes."""

    run: Callable[[GenericOp, Dim, Sequence[Value], Step], list[Value]]
    streams: bool = False  # whether it reads long runs one after the other, and not all at once


_LOOPS = "loops"  # the key, among the scalars, of the enclosing generic's index
_DIVISIONS = ("arith.divui", "arith.floordivsi")
_CLAMPS: dict[str, Any] = {"arith.minsi": min, "arith.maxsi": max}


@dataclass(frozen=True)
class Elements:
    """A tensor with a buffer is loaded, and any other is computed.

    `anchor` gives the results of the kernel's primitive. `fold`, if given, runs the reductions
    that read along memory. `inside` has positions that are within an axis, each with its size.
    `given` has elements that the schedule has at hand.
    """

    b: Builder
    indexing: Indexing
    buffers: dict[SSAValue, Buffer]
    scalars: Scalars
    inlined: Sequence[Operation] = ()
    anchor: Stage | None = None
    fold: SharedFold | None = None
    inside: Sequence[tuple[Dim, Dim]] = ()
    given: Mapping[tuple[SSAValue, Shape], Value] = field(default_factory=dict)

    def at(self, x: SSAValue, index: Shape) -> Value:
        b, op = self.b, producer(x)
        if 0 in self.indexing.shape(x) or isinstance(op, tensor.EmptyOp):
            return b.constant(0, dtype_of(x.type))
        if self.given and (x, index) in self.given:
            return self.given[x, index]
        if x in self.buffers:
            buffer = self.buffers[x]
            key = (buffer.storage.ssa, buffer.address(index))
            return b.shared(
                key, lambda: load(b, buffer.storage, key[1], buffer), lambda value: value.depth
            )
        assert op is not None
        computed = b.shared((op, index), lambda: self._compute(op, index), lambda _: b.depth)
        return computed[op.results.index(x)]

    def _compute(self, op: Any, index: Shape) -> list[Value]:
        if self.anchor and is_anchor(op):
            return self.anchor(index)
        if op.name == "linalg.fill":
            return [self._value(op.operands[0], self.scalars)]
        if op.name == "arith.constant":
            return [self.b.constant(array_of(op.value).item(), dtype_of(op.result.type))]
        if isinstance(op, tensor.ConcatOp):
            return [self._piece(list(op.operands), integer_property(op, "dim"), index)]
        if not isinstance(op, GenericOp):
            raise CompileError(op_diagnostic(op, "is not supported"))
        return self._generic(op, index)

    def _piece(self, pieces: Sequence[SSAValue], axis: int, index: Shape) -> Value:
        if len(pieces) == 1:
            return self.at(pieces[0], index)
        front, back = pieces[: len(pieces) // 2], pieces[len(pieces) // 2 :]
        border = total(self.indexing.shape(piece)[axis] for piece in front)
        return self.b.when(
            index[axis] < border,
            lambda: self._piece(front, axis, index),
            lambda: self._piece(back, axis, replaced(index, axis, index[axis] - border)),
        )

    def _generic(self, op: GenericOp, index: Shape) -> list[Value]:
        b, extents = self.b, self.indexing.extents(op)
        loops, reduced = self.indexing.loops_at(op, index), reduced_loops(op)
        outputs = op.body.block.args[len(op.inputs) :]
        needs_initial = reduced or any(argument.first_use for argument in outputs)
        initial = [self.at(x, index) for x in op.outputs if needs_initial]
        lanes = b.lanes_in(*index)
        may_share = self.fold and lanes == 1 and b.mask is None
        along = contiguous_loops(op, self.indexing, self.inlined, self.buffers) if may_share else []
        if not along or self.fold is None:
            return self._iterate(op, loops, reduced, [b.broadcast(x, lanes) for x in initial])
        sizes, others = [extents[n] for n in along], [n for n in reduced if n not in along]
        # Each lane or thread is at another term, so they cannot share a reduction within a term.
        alone = replace(self, fold=None)
        fold, is_short = self.fold, surely(product(sizes) < LONG_REDUCTION)
        outer, inner = (others, []) if fold.streams and not is_short else ([], others)

        def run(loops: Shape, outer: Sequence[int], initial: Sequence[Value]) -> list[Value]:
            def step(position: Dim, state: Sequence[Value]) -> list[Value]:
                at = dict(zip(along, unravel(position, sizes)))
                here = tuple(at.get(n, own) for n, own in enumerate(loops))
                return alone._iterate(op, here, inner, state)

            if not outer:
                return fold.run(op, product(sizes), initial, step)
            loop, *rest = outer
            return b.fold(
                extents[loop], initial, lambda k, *state: run(replaced(loops, loop, k), rest, state)
            )

        return run(loops, outer, initial)

    def _iterate(
        self, op: GenericOp, loops: Shape, reduced: Sequence[int], state: Sequence[Value]
    ) -> list[Value]:
        """Runs the body of `op` for all values of the `reduced` loops, with the others fixed."""
        if reduced and reduced[0] in unrolled_loops(self.indexing, op):
            for k in range(constant(self.indexing.extents(op)[reduced[0]])):
                state = self._iterate(op, replaced(loops, reduced[0], k), reduced[1:], state)
            return list(state)
        if reduced:
            loop, *inner = reduced
            return self.b.fold(
                self.indexing.extents(op)[loop],
                state,
                lambda k, *carried: self._iterate(op, replaced(loops, loop, k), inner, carried),
            )
        return self.step(op, loops, state)

    def step(self, op: GenericOp, loops: Shape, state: Sequence[Value]) -> list[Value]:
        """Runs the body of `op` once."""
        block = op.body.block
        outputs = dict(zip(block.args[len(op.inputs) :], state))
        scalars = ChainMap({_LOOPS: loops, **outputs}, self.scalars)
        for x, access, argument in zip(op.inputs, op.indexing_maps, block.args):
            if argument.first_use is not None:
                at = apply_map(access.data.results, loops)
                scalars[argument] = self.at(x, at) if is_tensor(x) else self.scalars[x]
        return self._run_block(block, scalars)

    def _value(self, x: SSAValue, scalars: Scalars) -> Value:
        dtype = dtype_of(x.type)
        is_vector_index = dtype is INDEX and self.b.lanes_in(scalars[x]) > 1
        return self.b.value(scalars[x], INT64 if is_vector_index else dtype)

    def _run_block(self, block: Block, scalars: Scalars) -> list[Value]:
        *body, terminator = block.ops
        for op in body:
            self.run(op, scalars)
        return [self._value(x, scalars) for x in terminator.operands]

    def run(self, op: Operation, scalars: Scalars) -> None:
        """Emits one scalar op for the index at hand, as vector code if that has a lane."""
        for result, value in zip(op.results, self._results(op, scalars)):
            if isinstance(value, Value) and dtype_of(result.type) is INDEX:
                low, high = (None if math.isinf(end) else end for end in _clamped_range(result))
                value = self.b.index(value, low, high)
            scalars[result] = value

    def keep_symbols(self, numbers: Sequence[SSAValue]) -> None:
        """Sizes among a function's own `numbers` keep the symbols that shapes are stated in."""
        for x in numbers:
            if (known := self.indexing.value(x)) is not None:
                if self.indexing.origins.get(known) is x:
                    self.b.bind(known, self.b.value(self.scalars[x], INDEX))
                self.scalars[x] = known

    def _results(self, op: Any, scalars: Scalars) -> Sequence[Value | Dim]:
        b = self.b
        if op.name == "linalg.index":
            return [scalars[_LOOPS][integer_property(op, "dim")]]
        if op.name == "tensor.dim":
            return [self.indexing.value(op.results[0])]
        if op.name == "tensor.extract":
            return [self._extracted(op, tuple(scalars[i] for i in op.operands[1:]))]
        operands = [scalars[x] for x in op.operands]
        if op.name in _DIVISIONS and (row := self._row_number(*operands)) is not None:
            return [row]
        if (symbolic := evaluate_symbolically(op, operands)) is not None:
            return [symbolic]
        if isinstance(op, scf.IfOp):
            then, otherwise = (
                (lambda r=region: self._run_block(r.block, scalars) if r.blocks else [])
                for region in op.regions
            )
            return (b.lazily if self._is_harmless(op) else b.branch)(operands[0], then, otherwise)
        if isinstance(op, scf.ForOp):
            return self._loop(op, scalars)
        if op.name == "cf.assert":
            message = op.properties["msg"]
            around, b.location = b.location, op.location
            b.check(operands[0], message.data if isinstance(message, StringAttr) else "")
            b.location = around
            return []
        if not op.name.startswith(("arith.", "math.")) or len(op.results) != 1:
            raise CompileError(op_diagnostic(op, "is not supported here"))
        dtype = dtype_of(op.results[0].type)
        if op.name == "arith.index_cast":
            return [operands[0] if dtype is INDEX else b.value(operands[0], dtype)]
        if op.name == "arith.constant":
            return [b.emit(op.name, [], dtype, depth=0, **op.properties)]
        return [self._lanewise(op, [self._value(x, scalars) for x in op.operands])]

    def _loop(self, op: scf.ForOp, scalars: Scalars) -> list[Value]:
        """A loop within an element's definition. Each lane may have a count of its own."""
        b, block = self.b, op.body.block
        low, high, stride = (scalars[x] for x in (op.lb, op.ub, op.step))
        if any(dtype_of(x.type) is INDEX for x in op.iter_args) or isinstance(low, Value):
            raise CompileError(op_diagnostic(op, "must count in indices, and carry none"))
        count, lanes = ceil_div(high - low, stride), b.lanes_in(*scalars.get(_LOOPS, ()))
        initial = [b.broadcast(self._value(x, scalars), lanes) for x in op.iter_args]

        def step(n: Dim, *state: Value) -> list[Value]:
            own = dict(zip(block.args, (low + n * stride, *state)))
            return self._run_block(block, ChainMap(own, scalars))

        if b.lanes_in(count) == 1:
            return b.fold(count, initial, step)
        most = b.value(count, integer_type_for(count))
        most = most if b.mask is None else b.select(b.mask, most, 0)
        while half := most.lanes // 2:
            most = b.part(most, range(half)).maximum(b.part(most, range(half, 2 * half)))
        return b.fold(
            b.index(most),
            initial,
            lambda n, *state: b.branch(n < count, lambda: step(n, *state), lambda: list(state)),
        )

    def _row_number(self, position: Dim | Value, length: Dim | Value) -> Dim | None:
        """`(row * length + column) // length`, as when one reshape undoes another.

        The algebra cannot see that a column within a dynamic tile is below the row's length.
        """
        if isinstance(position, Value) or not isinstance(length, Symbol):
            return None
        splits = (split_multiple(position - at, length) for at, n in self.inside if n is length)
        return next((row for row, rest in splits if rest == 0), None)

    def _extracted(self, op: Operation, index: Shape) -> Value:
        x, axis = op.operands[0], selected_axis(self.indexing, op)
        value, *others = (
            self.at(x, at) for at in unrolled_indices(self.indexing.shape(x), index, axis)
        )
        for n, other in enumerate(others, 1):
            assert axis is not None
            value = self.b.select(equal(index[axis], n), other, value)
        return value

    def _is_harmless(self, branch: scf.IfOp) -> bool:
        """Whether a branch on data only saves time: it checks nothing, and guards no read."""
        if self.indexing.value(branch.cond) is not None:
            return False
        reads = [op.operands for op in branch.walk() if op.name == "tensor.extract"]
        return not any(op.name == "cf.assert" for op in branch.walk()) and all(
            surely(*map(within, map(self.indexing.value, index), self.indexing.shape(x)))
            for x, *index in reads
        )

    def _lanewise(self, op: Any, values: list[Value]) -> Value:
        b, dtype = self.b, dtype_of(op.results[0].type)
        if any(value.lanes > 1 for value in values):
            values = b.aligned([v.to(INT64) if v.dtype is INDEX else v for v in values])
            dtype = INT64 if dtype is INDEX else dtype
        if not op.name.endswith(("extf", "bitcast", "select")):
            values = [value.to(value.dtype.widened) for value in values]
        if (approximation := approximation_of(op)) and values[0].dtype is FLOAT32:
            return approximation(*values).to(dtype)
        if op.name == "math.powf" and values[0].dtype is FLOAT32:
            return power(*values).to(dtype)
        if op.name == "arith.remf" and (divisor := _power_of_two(values[1])):
            return remainder_of_power_of_two(values[0], divisor).to(dtype)
        is_widened = (
            values[0].dtype is not dtype_of(op.operands[0].type) and values[0].dtype.is_float
        )
        computed = dtype.widened if is_widened else dtype
        kept = {"attributes": op.attributes, **op.properties}
        return b.emit(op.name, values, computed, values[0].lanes, **kept).to(dtype)


def _clamped_range(x: SSAValue) -> tuple[Any, Any]:
    """The least and the greatest value of an integer, where clamps to constants show them."""
    op: Any = producer(x)
    if op is not None and op.name == "arith.constant":
        return op.value.value.data, op.value.value.data
    if op is not None and op.name in _CLAMPS:
        lows, highs = zip(*map(_clamped_range, op.operands))
        return _CLAMPS[op.name](lows), _CLAMPS[op.name](highs)
    widens = op is not None and (
        op.name == "arith.extsi" or (op.name == "arith.index_cast" and dtype_of(x.type) is INDEX)
    )
    return _clamped_range(op.operands[0]) if widens else (-math.inf, math.inf)


def _power_of_two(x: Value) -> float | None:
    """The number that `x` is in all lanes, if it is a constant power of two and at least 1."""
    op: Any = producer(x.ssa)
    op = producer(op.operands[0]) if op is not None and op.name == "vector.broadcast" else op
    if op is None or op.name != "arith.constant" or not isinstance(op.value, FloatAttr):
        return None
    number: float = op.value.value.data
    return number if number >= 1 and math.frexp(number)[0] == 0.5 else None
