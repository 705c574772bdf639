"""Gives each stored tensor the memory that its placement says, and calls the kernels in order.

Arguments and results become memrefs whose axes are in memory order. All other memory is flat.
A tensor passes through a branch or a loop as its memory and its dynamic sizes.
"""

from collections.abc import Iterator, Sequence
from functools import partial
from typing import Any

from xdsl.dialects import arith, func, memref, scf, tensor
from xdsl.dialects.builtin import IndexType, StringAttr, UnitAttr
from xdsl.ir import Attribute, Block, Operation, Region, SSAValue

from torchloom.base.errors import CompileError
from torchloom.dialects.builtin_types import (
    INDEX,
    dtype_of,
    free_strides,
    memref_type,
    sizes_of,
    strided_type,
    tensor_type,
)
from torchloom.dialects.control import ControlFlow, Slot
from torchloom.dialects.dataflow import is_tensor, producer
from torchloom.dialects.functions import (
    argument_attributes,
    nested_ops,
    replace_function,
    result_attributes,
    returned,
)
from torchloom.dialects.kernels import is_uniform
from torchloom.dialects.locations import blaming, op_diagnostic
from torchloom.dialects.plans import plans_of
from torchloom.lowering.builder.control import Builder
from torchloom.lowering.builder.values import Value
from torchloom.lowering.loops.chain import Link, chains_of
from torchloom.lowering.loops.elements import Elements
from torchloom.lowering.loops.growth import allocate_with_room, extends, grown
from torchloom.lowering.loops.memory import Buffer, Layout, allocate, as_storage, store
from torchloom.lowering.loops.outline import Outliner
from torchloom.lowering.loops.placement import Placement
from torchloom.shape_lib.symbolic import Dim, Symbol, all_of, maximum, product

_UNPLANNED = "has no layout or no plan; run convert-linalg-to-loops, which adds them"


def _passed_types(values: Sequence[SSAValue]) -> list[Attribute]:
    types: list[Attribute] = []
    for x in values:
        if is_tensor(x):
            sizes: Any = sizes_of(x.type)
            count = Symbol() if None in sizes else product(sizes)
            types += [memref_type([count], dtype_of(x.type)), *[IndexType()] * sizes.count(None)]
        else:
            types.append(x.type)
    return types


class Bufferizer:
    """Rewrites one function. Its constants are added to `constants`, as globals."""

    def __init__(
        self, function: func.FuncOp, outliner: Outliner, constants: list[Operation]
    ) -> None:
        self.function, self.outliner, self.constants = function, outliner, constants
        self.placement, self.block = Placement(function), Block()
        self.indexing, self.b = self.placement.indexing, Builder(self.block)
        self.chains, self.links = chains_of(function), dict[Operation, Link]()
        self.storages: dict[SSAValue, Value] = {}
        self.buffers: dict[SSAValue, Buffer] = {}
        self.elements = Elements(self.b, self.indexing, self.buffers, {})
        self.needs_copy: dict[SSAValue, Value] = {}  # for a piece that is mostly in place already
        self.results: dict[int, tuple[Value, Value]] = {}  # each as it is returned, and flat

    def run(self) -> None:
        function = self.function
        for argument in function.args:
            self._argument(argument)
        # Sizes are checked and results allocated first, so that a bad call is refused at once.
        early = dict.fromkeys(self.placement.ops_on_sizes())
        for op in early:
            self._convert(op)
        later = [op for op in function.body.ops if op not in early]
        is_checked = not any(x.name == "cf.assert" for op in later for x in (op, *nested_ops(op)))
        for position, x in enumerate(returned(function)):
            if is_checked and self.b.is_bound(*self.indexing.shape(x)):
                self._result(position)
        for op in later:
            self._convert(op)
        replace_function(
            function, self.block, argument_attributes(function), result_attributes(function)
        )

    def _argument(self, x: SSAValue) -> None:
        b, layout, dtype = self.b, self.placement.layouts[x], dtype_of(x.type)
        sizes = [layout.shape[axis] for axis in layout.order]
        strides = [layout.strides[axis] for axis in layout.order]
        is_dense = layout == Layout.dense(layout.shape, layout.order)
        type_ = memref_type(sizes, dtype) if is_dense else strided_type(sizes, strides, dtype)
        memory = as_storage(b, self.block.insert_arg(type_, len(self.block.args)), dtype)
        for position, size in enumerate(sizes):
            if not isinstance(size, int):
                b.bind(size, b.emit("memref.dim", [memory, b.constant(position, INDEX)], INDEX))
        count = product(sizes)
        if not is_dense:
            given = b.add(memref.ExtractStridedMetaDataOp(memory.ssa)).results[-len(sizes) :]
            for stride, value in zip(strides[: free_strides(type_)], given):
                b.bind(stride, b.wrap(value))
            count = maximum(layout.ends[1] + 1, 0)
        self.buffers[x] = Buffer.within(self._flattened(memory, count), layout)

    def _flattened(self, memory: Value, count: Dim) -> Value:
        size = count if isinstance(count, int) else self.b.value(count, INDEX).ssa
        flat = memref_type([count], memory.dtype)
        cast = self.b.add(memref.ReinterpretCastOp.from_dynamic(memory.ssa, [0], [size], [1], flat))
        return as_storage(self.b, cast.results[0], memory.dtype)

    def _convert(self, op: Operation) -> None:
        self.b.location = op.location
        if isinstance(op, func.ReturnOp):
            self._return(op)
        elif isinstance(op, ControlFlow):
            self._control_flow(op)
        elif isinstance(op, scf.YieldOp | scf.ConditionOp):
            self.b.add(type(op).create(operands=list(self._passed_on(op))))
        elif not any(map(is_tensor, op.results)):
            self._scalar(op)
        elif is_uniform(op):
            pass
        elif isinstance(op, arith.ConstantOp):
            self._constant(op)
        elif isinstance(op, tensor.ConcatOp) and all(self._is_in_place(op)):
            self.buffers[op.result] = self._buffer(op.result)
        elif isinstance(op, scf.ExecuteRegionOp):
            with blaming(op):
                self._kernel(op)
        else:
            raise CompileError(op_diagnostic(op, _UNPLANNED))

    def _is_in_place(self, op: Operation) -> list[bool]:
        return [self.placement.slots.get(x) == Slot(op, n) for n, x in enumerate(op.operands)]

    def _return(self, op: func.ReturnOp) -> None:
        for position, (x, is_in_place) in enumerate(zip(op.operands, self._is_in_place(op))):
            if is_in_place:
                continue
            if self.indexing.shape(x) or not is_uniform(producer(x)):
                raise CompileError(op_diagnostic(op, _UNPLANNED))
            store(self.b, self._result(position), 0, self.elements.at(x, ()))
        self.b.add(func.ReturnOp(*(self.results[n][0].ssa for n in range(len(op.operands)))))

    def _scalar(self, op: Operation) -> None:
        self.elements.run(op, self.elements.scalars)
        for result in op.results:
            self._keep_symbol(result)

    def _keep_symbol(self, x: SSAValue) -> None:
        """Sizes keep the symbols that shapes are stated in."""
        if (known := self.indexing.value(x)) is not None:
            if self.indexing.origins.get(known) is x:
                self.b.bind(known, self.b.value(self.elements.scalars[x], INDEX))
            self.elements.scalars[x] = known

    def _control_flow(self, op: ControlFlow) -> None:
        b, written = self.b, list(filter(self.placement.is_written_by_sides, op.results))
        for x in written:
            self._require_sizes(self.indexing.shape(x))
            self._storage(x)
        passing = [x for x in op.results if x not in written]
        operands, regions = list(self._passed_on(op)), [Region() for _ in op.regions]
        for old, new in zip(op.regions, regions):
            for block in old.blocks:
                new.add_block(Block(arg_types=_passed_types(block.args)))
                with b.region(new.block):
                    self._receive(block.args, new.block.args)
                    for inner in block.ops:
                        self._convert(inner)
        types = _passed_types(passing)
        made = b.add(type(op).create(operands=operands, result_types=types, regions=regions))
        self._receive(passing, made.results)
        self.buffers |= {x: self._buffer(x) for x in written}

    def _passed_on(self, op: Operation) -> Iterator[SSAValue]:
        for position, x in enumerate(op.operands):
            if not is_tensor(x):
                yield self.b.value(self.elements.scalars[x], dtype_of(x.type)).ssa
                continue
            passage = self.placement.passages.get(slot := Slot(op, position))
            if passage and self.placement.slots.get(x) != slot:
                raise CompileError(op_diagnostic(op, _UNPLANNED))
            if not (passage and self.placement.is_written_by_sides(passage.values[0])):
                yield self.buffers[x].storage.ssa
                yield from (self.b.value(size, INDEX).ssa for size in self._dynamic_sizes(x))

    def _receive(self, olds: Sequence[SSAValue], news: Sequence[SSAValue]) -> None:
        b, received = self.b, iter(news)
        for x in olds:
            if not is_tensor(x):
                self.elements.scalars[x] = b.wrap(next(received))
                self._keep_symbol(x)
                continue
            storage = as_storage(b, next(received), dtype_of(x.type))
            self.buffers[x] = Buffer.within(storage, self.placement.layouts[x])
            for size, given in zip(self._dynamic_sizes(x), received):
                if not b.is_bound(size):
                    b.bind(size, b.wrap(given))

    def _dynamic_sizes(self, x: SSAValue) -> list[Dim]:
        return [size for size, n in zip(self.indexing.shape(x), sizes_of(x.type)) if n is None]

    def _require_sizes(self, sizes: Sequence[Dim]) -> None:
        """For memory that is allocated before the ops that fill it have made their checks."""
        self.b.check(all_of(*(size >= 0 for size in sizes)), "an input is too small")

    def _constant(self, op: Any) -> None:
        layout, dtype = self.placement.layouts[op.result], dtype_of(op.result.type)
        count = product(layout.shape)
        name, type_ = f"constant_{len(self.constants)}", memref_type([count], dtype)
        flat = type(op.value)(tensor_type([count], dtype), op.value.data)
        self.constants.append(
            memref.GlobalOp.get(StringAttr(name), type_, flat, constant=UnitAttr())
        )
        storage = as_storage(self.b, self.b.add(memref.GetGlobalOp(name, type_)).results[0], dtype)
        self.buffers[op.result] = Buffer.within(storage, layout)

    def _kernel(self, op: scf.ExecuteRegionOp) -> None:
        kernel = self.placement.kernel(op)
        self.links[op] = Link(kernel, plans_of(op), op.results)
        if op is not (chain := self.chains.get(op, [op]))[-1]:
            return  # It runs with the chain's last kernel.
        destinations = list(map(self._buffer, op.results))
        if 0 not in kernel.shape:
            if not plans_of(op):
                raise CompileError(op_diagnostic(op, _UNPLANNED))
            links = [self.links[x] for x in chain]
            call = partial(self.outliner.call, links, self.elements, destinations)
            self.b.branch(self.needs_copy.get(op.results[0], True), call)
        self.buffers.update(zip(op.results, destinations))

    def _buffer(self, x: SSAValue) -> Buffer:
        return Buffer.within(self._storage(x), self.placement.layouts[x])

    def _storage(self, x: SSAValue) -> Value:
        if x not in self.storages:
            match self.placement.slots.get(x):
                case None:
                    count = product(self.indexing.shape(x))
                    self.storages[x] = allocate(self.b, [count], dtype_of(x.type))
                case Slot(op=tensor.ConcatOp() as concat):
                    self._require_sizes(self.placement.piece_sizes(concat))
                    self.storages[x] = self._storage(concat.result)
                case Slot() as slot if slot in self.placement.passages:
                    self.storages[x] = self._passing_storage(x, slot)
                case Slot(position=position):
                    self.storages[x] = self._result(position)
        return self.storages[x]

    def _passing_storage(self, x: SSAValue, slot: Slot) -> Value:
        b, passage, dtype = self.b, self.placement.passages[slot], dtype_of(x.type)
        if self.placement.is_written_by_sides(passage.values[0]):
            return self._storage(passage.values[0])
        count = product(self.indexing.shape(x))
        if not self._dynamic_sizes(x):
            return allocate(b, [count], dtype)
        size = b.value(count, INDEX)  # The memref's type must not tell it, even if it is known.
        if not self.placement.is_appended_to(passage):
            return allocate(b, [b.index(size)], dtype)
        old = self.buffers.get(passage.values[-1])
        if old is None or not extends(self.placement.layouts[x], old):
            return allocate_with_room(b, size, dtype)
        concat: Any = x.owner
        storage, self.needs_copy[concat.operands[0]] = grown(b, old, size)
        return storage

    def _result(self, position: int) -> Value:
        if position not in self.results:
            x = returned(self.function)[position]
            shape = self.indexing.shape(x)
            sizes = [shape[axis] for axis in self.placement.result_order(position)]
            memory = allocate(self.b, sizes, dtype_of(x.type))
            self.results[position] = memory, self._flattened(memory, product(shape))
        return self.results[position][1]
