"""Turns a kernel into a function over flat buffers. Equal kernels share one function."""

from collections.abc import Hashable, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

from xdsl.dialects import func
from xdsl.dialects.builtin import ArrayAttr, FusedLoc, IndexType
from xdsl.ir import Block, Operation, SSAValue

from torchloom.dialects.builtin_types import INDEX, memref_type, tensor_type
from torchloom.dialects.dataflow import captured, is_tensor, producer
from torchloom.dialects.functions import create_function
from torchloom.dialects.kernels import is_uniform
from torchloom.dialects.plans import PLAN, PlanAttr
from torchloom.lowering.builder.control import Builder
from torchloom.lowering.builder.values import Value
from torchloom.lowering.loops.chain import ChainSchedule, Link
from torchloom.lowering.loops.elements import Elements
from torchloom.lowering.loops.memory import Buffer, allocate, as_storage
from torchloom.lowering.loops.schedule import (
    KernelBody,
    Schedules,
    Scratch,
    emit_alternatives,
    schedules_of,
)
from torchloom.shape_lib.symbolic import Symbol, all_of, symbols_of


class _Interface:
    """All that a kernel, or a chain of them, takes from outside."""

    def __init__(
        self, links: Sequence[Link], caller: Elements, destinations: Sequence[Buffer]
    ) -> None:
        kernel, self.ops = links[-1].kernel, [op for link in links for op in link.kernel.ops]
        own: list[SSAValue] = [x for op in self.ops for x in op.results]
        own += [x for link in links[:-1] for x in link.results]
        used = [x for op in self.ops for x in captured(op)]
        used += [x for link in links for x in link.kernel.results]
        outside = [x for x in dict.fromkeys(used) if x not in own]
        self.buffers = {x: caller.buffers[x] for x in outside if x in caller.buffers}
        self.uniform = [
            op for x in outside if x not in self.buffers and (op := producer(x)) and is_uniform(op)
        ]
        outside += [op.operands[0] for op in self.uniform if op.name == "linalg.fill"]
        self.scalars = {x: caller.scalars[x] for x in outside if not is_tensor(x)}
        self.tensors = [x for x in outside + own if is_tensor(x)]
        buffers = [*self.buffers.values(), *destinations]
        passed = [v for v in self.scalars.values() if isinstance(v, Value) and not _is_constant(v)]
        self.values = list(dict.fromkeys([*(buffer.storage for buffer in buffers), *passed]))
        sizes = [size for x in self.tensors for size in kernel.indexing.shape(x)]
        sizes += [size for buffer in buffers for size in (*buffer.strides, buffer.offset)]
        self.symbols = sorted(symbols_of(*sizes, *self.scalars.values()), key=lambda s: s.serial)
        self.key = self._fingerprint(links, destinations)

    def _fingerprint(self, links: Sequence[Link], destinations: Sequence[Buffer]) -> Hashable:
        def layout(buffer: Buffer) -> Hashable:
            storage = buffer.storage
            return self.values.index(storage), storage.ssa.type, buffer.strides, buffer.offset

        def scalar(value: Any) -> Hashable:
            if not isinstance(value, Value):
                return ("size", value)
            return _describe(value.ssa.owner) if _is_constant(value) else self.values.index(value)

        names: dict[SSAValue, Hashable] = {
            x: ("scalar", scalar(v)) for x, v in self.scalars.items()
        }
        names |= {x: layout(buffer) for x, buffer in self.buffers.items()}
        for op in self.uniform:
            names[op.results[0]] = _describe(op), op.name == "linalg.fill" and names[op.operands[0]]
        steps: list[Hashable] = []
        for kernel, plans, results in links:
            for op in (nested for outer in kernel.ops for nested in outer.walk()):
                steps.append((_describe(op), *(names[x] for x in op.operands)))
                arguments = (x for r in op.regions for block in r.blocks for x in block.args)
                for x in (*op.results, *arguments):
                    names[x] = len(names)
            orders = (x.order for x in kernel.destinations) if len(links) > 1 else ()
            steps.append((plans, *map(names.get, kernel.results), *orders))
            names |= {x: len(names) + n for n, x in enumerate(results)}
        shapes = tuple(map(kernel.indexing.shape, self.tensors))
        return tuple(steps), shapes, *map(layout, destinations)


def _is_constant(value: Value) -> bool:
    return getattr(value.ssa.owner, "name", None) == "arith.constant"


def _describe(op: Any) -> Hashable:
    place = op.location if op.name == "cf.assert" else None  # Its message names that.
    return op.name, tuple((op.properties | op.attributes).items()), tuple(op.result_types), place


class Outliner:
    def __init__(self, schedules: Schedules) -> None:
        self.schedules = schedules
        self.functions: dict[Hashable, Operation] = {}
        self._scratch: dict[Operation, list[Scratch]] = {}

    def call(self, links: Sequence[Link], caller: Elements, destinations: Sequence[Buffer]) -> None:
        """`links` is one kernel, or a chain. `destinations` are for the last one's results."""
        kernel, interface = links[-1].kernel, _Interface(links, caller, destinations)
        if (key := interface.key) not in self.functions:
            self.functions[key] = self._build(links, interface, destinations, caller.b)
        sizes = [caller.b.value(symbol, INDEX) for symbol in interface.symbols]
        name: Any = self.functions[key].properties["sym_name"]
        scratch = [
            allocate(caller.b, [n], dtype) for n, dtype in self._scratch[self.functions[key]]
        ]
        call = func.CallOp(
            name.data, [value.ssa for value in interface.values + sizes + scratch], []
        )
        # The call says where each of the kernel's ops came from, and what they compute.
        origins = ArrayAttr(dict.fromkeys(op.location for op in interface.ops))
        computed = tensor_type(kernel.shape, destinations[0].storage.dtype)
        caller.b.add(call).location = FusedLoc(origins, computed)

    def _build(
        self,
        links: Sequence[Link],
        interface: _Interface,
        destinations: Sequence[Buffer],
        caller: Builder,
    ) -> Operation:
        kernel, plans = links[-1].kernel, tuple(plan for link in links for plan in link.plans)
        types = [value.ssa.type for value in interface.values] + [IndexType()] * len(
            interface.symbols
        )
        schedules = schedules_of(kernel, plans, self.schedules) if len(links) == 1 else []
        scratch = [x for schedule in schedules for x in schedule.scratch]
        b = Builder(block := Block(arg_types=types))
        b.location = caller.location
        inside = {v: as_storage(b, x, v.dtype) for v, x in zip(interface.values, block.args)}
        symbol: Symbol
        for symbol, x in zip(interface.symbols, block.args[len(interface.values) :]):
            b.bind(symbol, b.wrap(x))

        def moved(buffer: Buffer) -> Buffer:
            return replace(buffer, storage=inside[buffer.storage])

        def scalar(value: Any) -> Any:
            if isinstance(value, Value) and _is_constant(value):
                return b.emit("arith.constant", [], value.dtype, **value.ssa.owner.properties)  # type: ignore[union-attr]
            return inside.get(value, value)

        buffers = {x: moved(buffer) for x, buffer in interface.buffers.items()}
        scalars = {x: scalar(value) for x, value in interface.scalars.items()}
        elements = Elements(b, kernel.indexing, buffers, scalars, kernel.ops)
        memory = [
            as_storage(b, block.insert_arg(memref_type([size], dtype), len(block.args)), dtype)
            for size, dtype in scratch
        ]
        body = KernelBody(kernel, b, elements, list(map(moved, destinations)), memory)
        if len(links) > 1:
            emit = partial(ChainSchedule(links, self.schedules).emit, body)
        else:
            emit = partial(emit_alternatives, body, schedules)
        b.branch(all_of(*(size > 0 for size in kernel.shape)), emit)
        b.add(func.ReturnOp())
        kind = kernel.anchor.name.removeprefix("loom.") if kernel.anchor else "pointwise"
        function = create_function(f"{kind}_{len(self.functions)}", block, visibility="private")
        function.attributes[PLAN] = PlanAttr(plans)
        self._scratch[function] = scratch
        return function
