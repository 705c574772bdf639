"""Reads the kernels, their buffers and the flow between them from a function of loops."""

import math
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

from xdsl.dialects import func, memref, scf
from xdsl.dialects.builtin import FusedLoc, MemRefType, ModuleOp, TensorType
from xdsl.ir import Attribute, Operation, SSAValue

from torchloom.dialects.builtin_types import dtype_of, sizes_of
from torchloom.dialects.control import ControlFlow
from torchloom.dialects.dataflow import captured
from torchloom.dialects.functions import entry_function, functions, nested_ops, own_blocks, returned
from torchloom.dialects.plans import plans_of
from torchloom.runtime.signature import describe

_ANCHORS = ("convolution", "separable", "scatter", "sort", "suppress")


@dataclass(eq=False)
class Node:
    """An argument, a result or a kernel. `sources` are the nodes that wrote what it reads."""

    name: str
    type: str
    sources: list["Node"] = field(default_factory=list, repr=False)


@dataclass(eq=False)
class Call(Node):
    number: int = 0
    origins: tuple[Attribute, ...] = ()
    plans: tuple[str, ...] = ()  # the alternatives, as text
    seconds: float | None = None
    is_table: bool = False  # It depends only on sizes and weights, not on an argument's elements.

    @property
    def kind(self) -> str:
        if self.is_table or not self.origins:
            return "table" if self.is_table else "copy"
        return next(filter(self.name.startswith, _ANCHORS), "pointwise")


@dataclass
class Buffer:
    """An intermediate, alive from kernel `first` to `last`. Only a static one is in the arena."""

    first: int
    last: int
    size: int | None
    offset: int | None


class CallGraph:
    def __init__(self, module: ModuleOp, inputs: list[Node], outputs: list[Node]) -> None:
        self.inputs, self.outputs = inputs, outputs
        self.calls: list[Call] = []
        self.constant_bytes = sum(
            _bytes(op.type) or 0 for op in module.ops if isinstance(op, memref.GlobalOp)
        )
        self._callees = {function.sym_name.data: function for function in functions(module)}
        self._users: dict[SSAValue, list[int]] = {}
        main = entry_function(module)
        self._writers: dict[SSAValue, list[Node]] = {x: [n] for x, n in zip(main.args, inputs)}
        for op in nested_ops(main):
            if isinstance(op, func.CallOp):
                self._add_call(op)
            elif isinstance(op, memref.StoreOp):  # a result that is a Python number
                self._writers[_underlying_buffer(op.memref)] = self._sources(op.value)
            elif isinstance(op, ControlFlow | scf.YieldOp | scf.ConditionOp):
                self._pass_on(op)
            elif not isinstance(op, memref.DimOp | memref.AllocOp | memref.ReinterpretCastOp):
                # A number that is loaded here and handed on is a dependence too.
                self._writers |= dict.fromkeys(op.results, self._sources(*captured(op)))
        for x, node in zip(returned(main), outputs):
            node.sources = self._sources(x)
        self.buffers = list(self._intermediates(set(returned(main))))
        self.arena_bytes = max(
            (b.offset + (b.size or 0) for b in self.buffers if b.offset is not None), default=0
        )

    def _sources(self, *values: SSAValue) -> list[Node]:
        return list(
            dict.fromkeys(n for x in values for n in self._writers.get(_underlying_buffer(x), ()))
        )

    def _pass_on(self, op: Operation) -> None:
        """What enters a loop or leaves a region is a source of the values that it becomes."""
        owner: Any = op if isinstance(op, ControlFlow) else op.parent_op()
        for values in (owner.results, *(block.args for block in own_blocks(owner))):
            for x, value in zip(reversed(op.operands), reversed(values)):
                self._writers[value] = self._sources(value, x)

    def _add_call(self, op: func.CallOp) -> None:
        name, location, number = op.callee.string_value(), op.location, len(self.calls) + 1
        origins: Any = location.locations if isinstance(location, FusedLoc) else [location]
        computed = _described(getattr(location, "metadata", None))
        plans = tuple(map(str, plans_of(self._callees[name])))
        call = Call(name, computed, number=number, origins=tuple(origins), plans=plans)
        for x, parameter in zip(op.operands, self._callees[name].args):
            self._users.setdefault(_underlying_buffer(x), []).append(number)
            is_stored = any(use.operation.name.endswith(".store") for use in parameter.uses)
            if is_stored and isinstance(x.type, MemRefType):
                # The pieces of a concatenation are written side by side.
                self._writers[_underlying_buffer(x)] = [*self._sources(x), call]
            else:
                call.sources += [node for node in self._sources(x) if node not in call.sources]
        call.is_table = all(isinstance(node, Call) and node.is_table for node in call.sources)
        self.calls.append(call)

    def _intermediates(self, results: set[SSAValue]) -> Iterator[Buffer]:
        for x, users in self._users.items():
            if isinstance(x.owner, memref.AllocOp | memref.ViewOp) and x not in results:
                shift: Any = isinstance(x.owner, memref.ViewOp) and x.owner.byte_shift.owner
                offset = shift.value.value.data if hasattr(shift, "value") else None
                yield Buffer(users[0], users[-1], _bytes(x.type), offset)


def _underlying_buffer(x: SSAValue) -> SSAValue:
    return x.owner.operands[0] if isinstance(x.owner, memref.ReinterpretCastOp) else x


def _bytes(type_: Attribute) -> int | None:
    sizes: Any = sizes_of(type_) if isinstance(type_, MemRefType) else [None]
    return None if None in sizes else math.prod(sizes) * dtype_of(type_).size


def _described(type_: Attribute | None) -> str:
    """The shape and the MLIR element type. At this level an integer type has no sign."""
    if not isinstance(type_, TensorType):
        return ""
    return describe(type_.element_type, ["?" if n is None else n for n in sizes_of(type_)])
