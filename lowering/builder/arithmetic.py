"""Emits arithmetic on values, and turns symbolic integers into the ops that compute them."""

from collections.abc import Callable, Mapping, Sequence
from functools import reduce
from itertools import accumulate
from operator import add, mul
from typing import Any

import numpy as np
from xdsl.dialects.arith import FastMathFlagsAttr
from xdsl.dialects.builtin import DenseArrayBase, FloatAttr, IntegerAttr, UnitAttr, i64
from xdsl.dialects.utils import FastMathFlag
from xdsl.dialects.vector import CombiningKindAttr, CombiningKindFlag
from xdsl.ir import Attribute, Block, Operation, SSAValue

from torchloom.dialects.builtin_types import (
    INDEX,
    dense,
    dtype_of,
    lanes_of,
    scalar_type,
    value_type,
)
from torchloom.dialects.loom_vectors import DotOp, ExchangeOp, GatherRunsOp, PermuteOp
from torchloom.dialects.precision import FLOAT32_TERMS, MAY_UNFUSE
from torchloom.dialects.upstream import OPS
from torchloom.lowering.builder.scopes import Scopes
from torchloom.lowering.builder.values import Number, Value
from torchloom.shape_lib.dtypes import BOOL, FLOAT32, FLOAT64, INT8, INT32, INT64, DType
from torchloom.shape_lib.symbolic import (
    Cond,
    Dim,
    Node,
    Real,
    Sym,
    Symbol,
    bounds,
    from_terms,
    substitute,
    symbols_of,
    terms,
)

# In terms. A longer float32 sum would have larger rounding errors than eager's pairwise sum.
LONGEST_FLOAT32_SUM = 2048

_OPS = OPS | {op.name: op for op in (DotOp, ExchangeOp, PermuteOp, GatherRunsOp)}
_NO_SIGNED_ZEROS = FastMathFlagsAttr([FastMathFlag.NO_SIGNED_ZEROS])


def _depth(value: Value) -> int:
    return value.depth


def add_float32_term(total: Value, term: Value) -> Value:
    """A step of a float64 sum, marked to say that parts of it may be summed in float32."""
    return total.builder.apply("arith.addf", total, term, attributes={FLOAT32_TERMS: UnitAttr()})


def adds_float32_term(op: Operation) -> bool:
    return op.name == "arith.addf" and FLOAT32_TERMS in op.attributes


def integer_type_for(*values: Dim) -> DType:
    """int32 if all of the values fit, because a vector holds twice as many; otherwise int64."""
    limits = [abs(limit) for value in values for limit in bounds(value)]
    return INT32 if max(limits) < 2**31 else INT64


class Arithmetic(Scopes):
    """Builds arithmetic on `Value`s and on symbolic integers.

    Each symbol is bound to a `Value`, or is the number of a vector's lane. An expression that
    contains a lane's number becomes vector code.
    """

    is_for_gpu = False
    """Scalar indices too are then computed in 32 bits where they fit."""

    def __init__(self, block: Block) -> None:
        super().__init__(block)
        self._bound: dict[Symbol, tuple[int, int, Callable[[], Value]]] = {}
        self._lanes: dict[int, Symbol] = {}

    def wrap(self, ssa: SSAValue, dtype: DType | None = None, depth: int | None = None) -> Value:
        depth = self.depth if depth is None else depth
        return Value(self, ssa, dtype or dtype_of(ssa.type), lanes_of(ssa.type), depth)

    def emit(
        self,
        name: str,
        operands: Sequence[Value],
        dtype: DType,
        lanes: int = 1,
        *,
        depth: int | None = None,
        attributes: Mapping[str, Attribute] | None = None,
        **properties: Any,
    ) -> Value:
        """Adds an op without effects at `depth`, or else hoisted as far as its operands allow."""
        inputs, attributes = [operand.ssa for operand in operands], attributes or {}

        def make() -> Value:
            at = self.outermost([x.depth for x in operands], lanes) if depth is None else depth
            op = _OPS[name].create(
                operands=inputs,
                result_types=[value_type(dtype, lanes)],
                properties=properties,
                attributes=attributes,
            )
            return Value(self, self.add(op, at).results[0], dtype, lanes, at)

        key = (name, dtype, lanes, *inputs, *properties.values(), *attributes.items())
        return self.shared(key, make, _depth)

    def apply(
        self,
        name: str,
        first: Value,
        *others: Number,
        result: DType | None = None,
        attributes: Mapping[str, Attribute] | None = None,
        **properties: Any,
    ) -> Value:
        """A lanewise op on operands of one dtype. 16-bit floats compute in float32."""
        dtype = first.dtype
        operands = [
            first,
            *(self.value(x, dtype) if not isinstance(x, Value) else x for x in others),
        ]
        if any(operand.dtype is not dtype for operand in operands):
            raise TypeError(f"{name} on {[operand.dtype for operand in operands]}")
        if name in ("arith.minimumf", "arith.maximumf"):
            properties.setdefault("fastmath", _NO_SIGNED_ZEROS)
        operands = self.aligned([operand.to(dtype.widened) for operand in operands])
        computed = self.emit(
            name,
            operands,
            result or dtype.widened,
            operands[0].lanes,
            attributes=attributes,
            **properties,
        )
        return computed.to(result or dtype)

    def multiply_add(self, a: Value, b: Number, c: Number) -> Value:
        """`a * b + c`, fused only if the target can. `Value.math("fma")` is always fused."""
        if not a.dtype.is_float:
            return a * b + c
        return self.apply("math.fma", a, b, c, attributes={MAY_UNFUSE: UnitAttr()})

    def select(self, condition: "Value | Cond | bool", a: Number, b: Number) -> Value:
        """`a` where `condition` holds, or else `b`. If neither is a `Value`, they are int64."""
        dtype = a.dtype if isinstance(a, Value) else b.dtype if isinstance(b, Value) else INT64
        if isinstance(condition, bool):
            return self.value(a if condition else b, dtype)
        operands = self.aligned(
            [self.value(condition, BOOL), self.value(a, dtype), self.value(b, dtype)]
        )
        return self.emit("arith.select", operands, dtype, operands[0].lanes)

    # Vectors

    def broadcast(self, value: Value, lanes: int) -> Value:
        if value.lanes == lanes:
            return value
        assert value.lanes == 1, f"{value.lanes} lanes meet {lanes}"
        return self.emit("vector.broadcast", [value], value.dtype, lanes)

    def aligned(self, values: Sequence[Value]) -> list[Value]:
        lanes = max(value.lanes for value in values)
        return [self.broadcast(value, lanes) for value in values]

    def shuffle(self, a: Value, b: Value, picks: Sequence[int]) -> Value:
        mask = DenseArrayBase.from_list(i64, picks)
        return self.emit("vector.shuffle", [a, b], a.dtype, len(picks), mask=mask)

    def permuted(self, table: Value, indices: Value, group: int) -> Value:
        size = IntegerAttr(group, i64)
        return self.emit(PermuteOp.name, [table, indices], table.dtype, table.lanes, group=size)

    def picked(self, vectors: Sequence[Value], picks: Sequence[int]) -> Value:
        """A shuffle of any number of equally long `vectors`, laid end to end."""
        size, result = vectors[0].lanes, vectors[0]
        own = [pick % size for pick in picks]
        for n, vector in enumerate(vectors[1:], 1):
            own = [size + pick % size if pick // size == n else at for pick, at in zip(picks, own)]
            result, own = self.shuffle(result, vector, own), list(range(len(picks)))
        return result if len(vectors) > 1 else self.shuffle(result, result, own)

    def deinterleaved(self, vectors: Sequence[Value]) -> list[Value]:
        """From pixels whose channels are neighbours, a vector for each channel."""
        depth, lanes = len(vectors), vectors[0].lanes
        return [self.picked(vectors, range(n, depth * lanes, depth)) for n in range(depth)]

    def extract(self, value: Value, lane: int) -> Value:
        if value.lanes == 1:
            return value
        position = DenseArrayBase.from_list(i64, [lane])
        return self.emit("vector.extract", [value], value.dtype, static_position=position)

    def reinterpreted(self, vector: Value, dtype: DType) -> Value:
        """The same bytes, as more or fewer lanes of another type."""
        lanes = vector.lanes * vector.dtype.size // dtype.size
        return (
            vector if vector.dtype is dtype else self.emit("vector.bitcast", [vector], dtype, lanes)
        )

    def part(self, value: Value, lanes: range) -> Value:
        return (
            self.shuffle(value, value, lanes) if len(lanes) > 1 else self.extract(value, lanes[0])
        )

    def concatenated(self, parts: Sequence[Value]) -> Value:
        """Joins `parts` into one vector. Some of them must fill its first half, and so on down."""
        if len(parts) == 1:
            return parts[0]
        ends = list(accumulate(part.lanes for part in parts))
        middle = ends.index(ends[-1] // 2) + 1
        halves = [self.concatenated(parts[:middle]), self.concatenated(parts[middle:])]
        if ends[-1] == 2:
            return self.shuffle(self.broadcast(halves[0], 2), self.broadcast(halves[1], 2), [0, 2])
        return self.shuffle(halves[0], halves[1], range(ends[-1]))

    def all_lanes(self, condition: Value) -> Value:
        return self._across_lanes(CombiningKindFlag.AND, condition)

    def any_lane(self, condition: Value) -> Value:
        return self._across_lanes(CombiningKindFlag.OR, condition)

    def _across_lanes(self, kind: CombiningKindFlag, condition: Value) -> Value:
        if condition.lanes == 1:
            return condition
        return self.emit("vector.reduction", [condition], BOOL, kind=CombiningKindAttr(kind))

    # Symbols

    def lane(self, lanes: int) -> Dim:
        """A symbol that is 0 in the first lane of a vector of `lanes`, 1 in the next, and so on."""
        if lanes > 1 and lanes not in self._lanes:
            symbol = self._lanes[lanes] = Symbol("lane", 0, lanes - 1)
            self.bind_lazily(symbol, lambda: self.constant(range(lanes), INT32), lanes, depth=0)
        return self._lanes.get(lanes, 0)

    def bind(self, symbol: Dim, value: Value) -> None:
        self.bind_lazily(symbol, lambda: value, value.lanes, value.depth)

    def bind_lazily(self, symbol: Dim, make: Callable[[], Value], lanes: int, depth: int) -> None:
        if isinstance(symbol, Symbol):
            self._bound[symbol] = (lanes, depth, make)

    def is_bound(self, *values: object) -> bool:
        return symbols_of(*values) <= self._bound.keys()

    def lanes_in(self, *values: object) -> int:
        return max((self._bound[symbol][0] for symbol in symbols_of(*values)), default=1)

    def index(self, value: Value, low: int | None = None, high: Dim | None = None) -> Dim:
        """An integer `value` as an index, which the caller knows to be within `low` and `high`."""

        def make() -> Symbol:
            narrow = value.dtype.bits < 64
            least = int(value.dtype.lowest) if low is None and narrow else low
            most = int(value.dtype.highest) if high is None and narrow else high
            self.bind(symbol := Symbol("loaded", least, most), value)
            return symbol

        return self.shared(("index", value.ssa, low, high), make, lambda _: value.depth)

    # Numbers

    def constant(self, number: float | Sequence[float], dtype: DType) -> Value:
        lanes = len(number) if isinstance(number, Sequence) else 1

        def make() -> Value:
            with np.errstate(over="ignore"):
                exact = np.asarray(number)
                if dtype.widened is not dtype:
                    exact = exact.astype(FLOAT32.numpy)
                array = exact.astype(dtype.numpy)
            attribute: Attribute
            if lanes > 1:
                attribute = dense(array, value_type(dtype, lanes))
            elif dtype.is_float:
                attribute = FloatAttr(float(array.item()), scalar_type(dtype))
            else:
                attribute = IntegerAttr(int(array.item()), scalar_type(dtype))
            return self.emit("arith.constant", [], dtype, lanes, depth=0, value=attribute)

        return self.shared(("constant", repr(number), dtype), make, _depth)

    def value(self, x: Number, dtype: DType) -> Value:
        """Any number, symbolic or not, as a `Value` of `dtype`."""
        if isinstance(x, Value):
            return x.to(dtype)
        if not isinstance(x, Node):
            return self.constant(x, dtype)
        if not isinstance(x, Sym):
            return self._computed(x, BOOL if isinstance(x, Cond) else FLOAT64).to(dtype)
        if self.is_for_gpu and isinstance(x, Symbol) and dtype is INDEX:
            return self._computed(x, INDEX)  # By way of 32 bits, LLVM would not see a loop's steps.
        if self.is_for_gpu and dtype is INDEX and (offset := terms(x).get(())):
            return self.value(x - offset, INDEX) + offset  # It can be part of a load or a store.
        return self._computed(x, self._type_for(x)).to(dtype)

    def _type_for(self, *values: Dim) -> DType:
        if self.lanes_in(*values) > 1:
            return integer_type_for(*values)
        return INT32 if self.is_for_gpu and integer_type_for(*values) is INT32 else INDEX

    def _computed(self, node: Node, dtype: DType) -> Value:
        def make() -> Value:
            if isinstance(node, Symbol):
                return self._bound[node][2]().to(dtype)
            if isinstance(node, Real):
                return self._real(node)
            if isinstance(node, Cond):
                return self._condition(node)
            assert isinstance(node, Sym)
            lanes = self.lanes_in(node)
            if (lane := self._lanes.get(lanes)) is not None and node.symbols == {lane}:
                numbers: list[Any] = [substitute(node, {lane: n}) for n in range(lanes)]
                return self.constant(numbers, dtype)
            return self._sum(node, dtype) if node.op == "sum" else self._integer(node).to(dtype)

        return self.shared((node, dtype), make, _depth)

    def _sum(self, x: Sym, dtype: DType) -> Value:
        """Adds the terms of outer loops first, so that partial sums can be hoisted."""

        def depth(factors: Sequence[Sym]) -> float:
            return max((self._bound[s][1] for s in symbols_of(*factors)), default=float("inf"))

        coefficients = terms(x)
        uniform = {m: c for m, c in coefficients.items() if self.lanes_in(*m) == 1}
        parts = []
        if 0 < len(uniform) < len(coefficients):
            parts.append(self.value(from_terms(uniform), dtype))
            coefficients = {m: c for m, c in coefficients.items() if m not in uniform}
        for monomial in sorted(coefficients, key=depth):
            factors = sorted(monomial, key=lambda factor: depth([factor]))
            scale = [coefficients[monomial]] * (coefficients[monomial] != 1 or not factors)
            operands: list[Dim] = [*scale, *factors]
            parts.append(reduce(mul, (self.value(operand, dtype) for operand in operands)))
        total: Value = reduce(add, parts)
        return total

    def _integers(self, *operands: Dim) -> list[Value]:
        return [self.value(operand, self._type_for(*operands)) for operand in operands]

    def _integer(self, x: Sym) -> Value:
        if x.op == "trunc":
            return self.value(x.args[0], INT64)
        if x.op == "choose":
            dtype = self._type_for(x)
            return self.select(x.args[0], *(self.value(arg, dtype) for arg in x.args[1:]))
        names = {"min": "arith.minsi", "max": "arith.maxsi", "floordiv": "arith.floordivsi"}
        is_natural = x.op == "floordiv" and all(bounds(arg)[0] >= 0 for arg in x.args)
        return self.apply("arith.divui" if is_natural else names[x.op], *self._integers(*x.args))

    def _condition(self, condition: Cond) -> Value:
        if condition.op in ("ge", "eq"):
            left, right = self._sides(condition.args[0])
            return left >= right if condition.op == "ge" else left.eq(right)
        if condition.op in ("less", "at_most"):
            left, right = (self.value(arg, FLOAT64) for arg in condition.args)
            return left < right if condition.op == "less" else left <= right
        a, *b = (self.value(arg, BOOL) for arg in condition.args)
        return ~a if condition.op == "not" else a & b[0]

    def _sides(self, difference: Dim) -> list[Value]:
        """Two integers that compare as `difference` does with zero.

        Dynamic sizes need 64 bits, in which a vector is slow to compare. If the lanes differ only
        a little, what they have in common is clamped to their range as a scalar.
        """
        varying = from_terms({m: c for m, c in terms(difference).items() if self.lanes_in(*m) > 1})
        (low, high), lanes = bounds(varying), self.lanes_in(varying)
        if lanes > 1 and self._type_for(difference) is not INT32 and -127 < low <= high < 127:
            dtype = INT8 if lanes >= 32 else INT32
            common = self.value(varying - difference, INDEX).clamp(int(low) - 1, int(high) + 1)
            return [self.value(varying, INT32).to(dtype), common.to(dtype)]
        offset = terms(difference).get((), 0)
        return self._integers(difference - offset, -offset)

    def _real(self, x: Real) -> Value:
        if x.op == "symbol":
            return self._bound[x.args[0]][2]().to(FLOAT64)
        first, *others = (self.value(arg, FLOAT64) for arg in x.args)
        if x.op in ("min", "max"):
            [second] = others
            return self.select(first < second if x.op == "min" else first > second, first, second)
        if others:
            return self.apply(f"arith.{x.op}f", first, *others)
        if x.op == "float32":
            return first.to(FLOAT32).to(FLOAT64)
        return first if x.op == "float" else first.math(x.op)
