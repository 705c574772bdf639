"""Builds torch-dialect ops from Python values: for importers, and for decompositions."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any, Self

from numpy.typing import NDArray
from xdsl.dialects.builtin import LocationAttr, StringAttr, TensorType, UnknownLoc
from xdsl.ir import Attribute, Block, Operation, Region, SSAValue
from xdsl.rewriter import InsertPoint, Rewriter

from torchloom.dialects import torch_types as types
from torchloom.dialects.builtin_types import dense, scalar_type
from torchloom.dialects.loop_bodies import settled_body
from torchloom.dialects.schemas import SCHEMAS
from torchloom.dialects.torch_control import IfOp, IfYieldOp, LoopConditionOp, LoopOp
from torchloom.dialects.torch_ops import (
    CONSTANT_OPS,
    AssertOp,
    CastOp,
    ListConstructOp,
    ListUnpackOp,
    LiteralOp,
    create_op,
)
from torchloom.dialects.torch_values import type_of
from torchloom.shape_lib import dtypes
from torchloom.shape_lib.control import either
from torchloom.shape_lib.meta import TensorMeta, require
from torchloom.shape_lib.symbolic import (
    Cond,
    Dim,
    Node,
    Real,
    Sym,
    Symbol,
    Truth,
    from_terms,
    negate,
)


@dataclass(frozen=True)
class Traced(TensorMeta):
    """A tensor in the IR, with what is known of it."""

    ssa: SSAValue


Side = Callable[[], Sequence[Any]]
Body = Callable[..., Sequence[Any]]

_REAL_TARGETS = {
    "float": "Float.Scalar",
    "roundeven": "round.float",
    "min": "prim.min.float",
    "max": "prim.max.float",
}
_INTEGER_TARGETS = {
    "floordiv": "floordiv.int",
    "min": "prim.min.int",
    "max": "prim.max.int",
    "trunc": "Int.float",
    "less": "lt.float",
    "at_most": "le.float",
    "not": "__not__",
    "and": "__and__.bool",
}


class TorchBuilder:
    """Symbolic numbers become the ops that compute them from what is in `sources`."""

    def __init__(self, insert: Callable[[Operation], None]) -> None:
        self._insert = insert
        self.location: LocationAttr = UnknownLoc()
        self.sources: dict[Node, SSAValue | tuple[SSAValue, int]] = {}
        self._constants: dict[str, SSAValue] = {}

    @classmethod
    def before(cls, op: Operation) -> Self:
        """A builder whose ops go before `op`, and share its location."""
        builder = cls(lambda new: Rewriter.insert_op(new, InsertPoint.before(op)))
        builder.location = op.location
        return builder

    def add(self, op: Operation) -> Sequence[SSAValue]:
        op.location = self.location
        self._insert(op)
        return op.results

    def traced(self, value: Any, ssa: SSAValue) -> Any:
        """`value`, which `ssa` holds, in a form that can be an operand."""
        self.offer(value, ssa)
        return Traced(value.shape, value.dtype, ssa) if isinstance(value, TensorMeta) else value

    def offer(self, value: Any, ssa: SSAValue) -> None:
        """Notes that `ssa` holds `value`, or its sizes."""
        if isinstance(value, Node):
            self.sources.setdefault(value, ssa)
        elif isinstance(value, TensorMeta):
            for axis, size in enumerate(value.shape or ()):
                if isinstance(size, Node):
                    self.sources.setdefault(size, (ssa, axis))

    def call(
        self, target: str, *arguments: Any, results: Sequence[Attribute] | None = None
    ) -> Sequence[SSAValue]:
        schema = SCHEMAS[target]
        operands = [
            self.operand(a, p.type) for a, p in zip(arguments, schema.parameters, strict=True)
        ]
        results = (
            [types.from_schema(type_) for type_ in schema.results] if results is None else results
        )
        return self.add(create_op(target, operands, results))

    def check(self, condition: Truth | SSAValue, message: str) -> AssertOp:
        properties = {"message": StringAttr(message)}
        self.add(op := AssertOp.create(operands=[self.operand(condition)], properties=properties))
        return op

    @contextmanager
    def scope(self, block: Block | None = None) -> Iterator[None]:
        """Forgets the values made meanwhile. If given a nested block, it builds at its end."""
        outer = self._insert, self.location, self.sources, self._constants
        self._insert = block.add_op if block else self._insert
        self.sources, self._constants = dict(self.sources), dict(self._constants)
        try:
            yield
        finally:
            self._insert, self.location, self.sources, self._constants = outer

    def branch(self, condition: Truth, then: Side, otherwise: Side) -> list[Any]:
        """A `prim.If`. Each side builds with this builder, and gives tensors and numbers."""
        if isinstance(condition, bool):
            return list(then() if condition else otherwise())
        test, blocks, sides = self.operand(condition), (Block(), Block()), []
        for block, side in zip(blocks, (then, otherwise)):
            with self.scope(block):
                values = list(side())
                sides.append((values, list(map(self.operand, values))))
        counts = [len(values) for values, _ in sides]
        require(counts[0] == counts[1], "the sides give {} and {} values".format(*counts))
        results = list(map(either, sides[0][0], sides[1][0]))
        for block, (_, operands) in zip(blocks, sides):
            with self.scope(block):
                self.add(IfYieldOp.create(operands=self._as_types_of(operands, results)))
        regions, kinds = list(map(Region, blocks)), list(map(type_of, results))
        op = IfOp.create(operands=[test], result_types=kinds, regions=regions)
        return list(map(self.traced, results, self.add(op)))

    def loop(self, most: Dim, condition: Truth, initial: Sequence[Any], body: Body) -> list[Any]:
        """A `prim.Loop`. `body(i, *values)` gives whether to go on, and then the next values.

        `body` is called again whenever it turns out to change a size. Only its last ops are kept.
        """

        def iterate(block: Block, carried: list[Any]) -> tuple[Sequence[Any], list[SSAValue]]:
            with self.scope(block):
                values = map(self.traced, [Symbol("i", 0, most - 1), *carried], block.args)
                goes_on, *following = body(*values)
                count = len(following)
                require(count == len(carried), f"a loop of {len(carried)} values gives {count}")
                return following, list(map(self.operand, (goes_on, *following)))

        operands = list(map(self.operand, (most, condition, *initial)))
        results, block, (goes_on, *following) = settled_body(
            initial, lambda carried: [types.INT, *map(type_of, carried)], iterate
        )
        with self.scope(block):
            following = self._as_types_of(following, results)
            self.add(LoopConditionOp.create(operands=[goes_on, *following]))
        operands[2:] = self._as_types_of(operands[2:], results)
        kinds = list(map(type_of, results))
        op = LoopOp.create(operands=operands, result_types=kinds, regions=[Region(block)])
        return list(map(self.traced, results, self.add(op)))

    def _as_types_of(self, operands: Sequence[SSAValue], values: Sequence[Any]) -> list[SSAValue]:
        return [self.cast(x, type_of(value)) for x, value in zip(operands, values)]

    def cast(self, x: SSAValue, type_: Attribute) -> SSAValue:
        """`x`, with a type that says more or less of its sizes."""
        if x.type == type_:
            return x
        require(types.is_kind_of(x.type, type_), f"expected {type_}, but got {x.type}")
        return self.add(CastOp.create(operands=[x], result_types=[type_]))[0]

    def unpack(self, listed: SSAValue, results: Sequence[Attribute]) -> Sequence[SSAValue]:
        return self.add(ListUnpackOp.create(operands=[listed], result_types=results))

    def empty(self, rank: int, dtype: dtypes.DType) -> SSAValue:
        """A tensor that only takes the place of another."""
        result = type_of(TensorMeta((0,) * rank, dtype))
        return self.call("zeros", [0] * rank, dtype, None, None, None, results=[result])[0]

    def literal(self, array: NDArray[Any]) -> SSAValue:
        dtype = dtypes.BY_NAME[array.dtype.name]
        value = dense(array, TensorType(scalar_type(dtype, signed=True), array.shape))
        result = type_of(TensorMeta(array.shape, dtype))
        return self.add(LiteralOp.create(result_types=[result], properties={"value": value}))[0]

    def operand(self, value: Any, schema_type: str = "t") -> SSAValue:
        """`value` in the IR, as a parameter of `schema_type` takes it."""
        schema_type = schema_type.removesuffix("?")
        if isinstance(value, list | tuple):
            return self._list(value, schema_type.removesuffix("[]"))
        if isinstance(value, Traced | Node):
            value = value.ssa if isinstance(value, Traced) else self._computed(value)
        if isinstance(value, SSAValue):
            needs_float = schema_type == "float" and value.type == types.INT
            return self.call("Float.Scalar", value)[0] if needs_float else value
        if isinstance(value, dtypes.DType):
            value = value.code
        convert = {"float": float, "bool": bool, "int": int}.get(schema_type)
        value = convert(value) if convert and value is not None else value
        return self._constant(value, "device" if schema_type == "Device" and value else None)

    def _constant(self, value: bool | float | str | None, kind: str | None) -> SSAValue:
        kind = kind or type(value).__name__
        if (key := f"{kind} {value!r}") not in self._constants:
            [ssa] = self.add(CONSTANT_OPS[kind].of(value))
            hints = {"int": f"int{value}", "bool": str(value).lower(), "NoneType": "none"}
            ssa.name_hint = hints.get(kind, kind)
            self._constants[key] = ssa
        return self._constants[key]

    def _list(self, values: Sequence[Any], item_type: str) -> SSAValue:
        items = [self.operand(value, item_type) for value in values]
        element = types.from_schema(item_type) if item_type != "t" else items[0].type
        list_type = types.ListType(element)
        return self.add(ListConstructOp.create(operands=items, result_types=[list_type]))[0]

    def _computed(self, node: Node) -> SSAValue:
        source = self.sources.get(node)
        if source is None and isinstance(node, Cond) and negate(node) in self.sources:
            source = self.sources[node] = self.call("__not__", negate(node))[0]
        if not isinstance(source, SSAValue):
            target, *arguments = ("size.int", *source) if source else _spell(node)
            source = self.sources[node] = self.call(target, *arguments)[0]
        return source


def _spell(node: Node) -> tuple[Any, ...]:
    """The target and the arguments of one op that computes `node` from simpler values."""
    if isinstance(node, Real):
        if node.op in ("floor", "ceil"):
            return "Float.Scalar", Sym.make("trunc", node)
        return _REAL_TARGETS.get(node.op, f"{node.op}.float"), *node.args
    match node.op, node.args:
        case "sum", [*others, last] if others:
            return "add.int", from_terms(dict([last])), from_terms(dict(others))
        case "sum", [((first, *factors), coefficient)]:
            return "mul.int", first, from_terms({tuple(factors): coefficient})
        case "trunc", [Real(op="floor" | "ceil") as rounded]:
            return f"{rounded.op}.float", *rounded.args
        case "choose", [condition, 1, 0]:
            return "Int.bool", condition
        case "choose", [condition, a, b]:
            return "add.int", b, (a - b) * Sym.make("choose", condition, 1, 0)
        case "ge" | "eq", [difference]:
            return f"{node.op}.int", difference, 0
    return _INTEGER_TARGETS[node.op], *node.args
