"""Gives each stored tensor the memory that its placement says, and calls the kernels in order.

Arguments and results become memrefs whose axes are in memory order. All other memory is flat.
"""

from typing import Any

from xdsl.dialects import arith, func, memref, scf, tensor
from xdsl.dialects.builtin import StringAttr, UnitAttr
from xdsl.ir import Block, Operation, SSAValue

from torchloom.base.errors import CompileError
from torchloom.dialects.builtin_types import (
    INDEX,
    dtype_of,
    free_strides,
    memref_type,
    strided_type,
    tensor_type,
)
from torchloom.dialects.dataflow import is_tensor, producer
from torchloom.dialects.functions import (
    argument_attributes,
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
from torchloom.lowering.loops.memory import Buffer, Layout, allocate, as_storage, store
from torchloom.lowering.loops.outline import Outliner
from torchloom.lowering.loops.placement import Placement, Slot
from torchloom.shape_lib.symbolic import Dim, all_of, maximum, product

_UNPLANNED = "has no layout or no plan; run convert-linalg-to-loops, which adds them"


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
        is_checked = not any(op.name == "cf.assert" for op in later)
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
        scalars = self.elements.scalars
        self.elements.run(op, scalars)
        for result in op.results:
            # Sizes keep the symbols that shapes are stated in.
            if (known := self.indexing.value(result)) is not None:
                if self.indexing.origins.get(known) is result:
                    self.b.bind(known, self.b.value(scalars[result], INDEX))
                scalars[result] = known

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
            self.outliner.call([self.links[x] for x in chain], self.elements, destinations)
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
                    # The later pieces are not checked yet, and must not make the whole too small.
                    sizes = self.placement.piece_sizes(concat)
                    self.b.check(all_of(*(size >= 0 for size in sizes)), "an input is too small")
                    self.storages[x] = self._storage(concat.result)
                case Slot(position=position):
                    self.storages[x] = self._result(position)
        return self.storages[x]

    def _result(self, position: int) -> Value:
        if position not in self.results:
            x = returned(self.function)[position]
            shape = self.indexing.shape(x)
            sizes = [shape[axis] for axis in self.placement.result_order(position)]
            memory = allocate(self.b, sizes, dtype_of(x.type))
            self.results[position] = memory, self._flattened(memory, product(shape))
        return self.results[position][1]
