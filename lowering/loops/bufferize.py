"""Gives each stored tensor the memory that its placement says, and calls the kernels in order.

Arguments and results become memrefs whose axes are in memory order. All other memory is flat.
"""

from functools import partial
from typing import Any

from xdsl.dialects import arith, func, memref, scf, tensor
from xdsl.dialects.builtin import StringAttr, UnitAttr
from xdsl.ir import Block, Operation, SSAValue

from torchloom.dialects.builtin_types import (
    INDEX,
    dtype_of,
    free_strides,
    memref_type,
    strided_type,
    tensor_type,
)
from torchloom.dialects.control import ControlFlow
from torchloom.dialects.dataflow import is_tensor, producer
from torchloom.dialects.functions import (
    argument_attributes,
    nested_ops,
    replace_function,
    result_attributes,
    returned,
)
from torchloom.dialects.kernels import is_uniform
from torchloom.dialects.locations import blaming
from torchloom.dialects.loom import VIEW, PreparedOp
from torchloom.dialects.loom_external import ExternalOp
from torchloom.dialects.plans import plans_of
from torchloom.lowering.builder.control import Builder
from torchloom.lowering.loops.bufferize_control import ControlBufferizer
from torchloom.lowering.loops.chain import Link, chains_of
from torchloom.lowering.loops.elements import Elements
from torchloom.lowering.loops.external import call_library, reads_in_place
from torchloom.lowering.loops.memory import Buffer, Layout, as_storage, store
from torchloom.lowering.loops.outline import Outliner
from torchloom.lowering.loops.placement import Placement, unplanned
from torchloom.lowering.loops.prepared import prepared_name
from torchloom.lowering.loops.storages import Storages, flattened
from torchloom.shape_lib.symbolic import maximum, product


class Bufferizer:
    """Rewrites one function. Its constants are added to `constants`, as globals."""

    def __init__(
        self, function: func.FuncOp, outliner: Outliner, constants: list[Operation]
    ) -> None:
        self.function, self.outliner, self.constants = function, outliner, constants
        self.placement, self.block = Placement(function), Block()
        self.indexing, self.b = self.placement.indexing, Builder(self.block)
        self.chains, self.links = chains_of(function), dict[Operation, Link]()
        self.buffers: dict[SSAValue, Buffer] = {}
        self.elements = Elements(self.b, self.indexing, self.buffers, {})
        self.storages = Storages(self.b, self.placement, self.buffers)
        self.control = ControlBufferizer(self.storages, self.elements, self._convert)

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
                self.storages.result(position)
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
        self.buffers[x] = Buffer.within(flattened(b, memory, count), layout)

    def _convert(self, op: Operation) -> None:
        self.b.location = op.location
        if isinstance(op, func.ReturnOp):
            self._return(op)
        elif isinstance(op, ControlFlow):
            self.control.convert(op)
        elif isinstance(op, scf.YieldOp | scf.ConditionOp):
            self.control.end_region(op)
        elif not any(map(is_tensor, op.results)):
            self.elements.run(op, self.elements.scalars)
            self.elements.keep_symbols(op.results)
        elif is_uniform(op):
            pass
        elif isinstance(op, arith.ConstantOp):
            self._constant(op)
        elif isinstance(op, PreparedOp):
            self._read_global(prepared_name(op.position.value.data), op.result)
        elif isinstance(op, tensor.ConcatOp) and all(self.placement.are_in_place(op)):
            self.buffers[op.result] = self.storages.buffer(op.result)
        elif isinstance(op, ExternalOp):
            self._external(op)
        elif isinstance(op, scf.ExecuteRegionOp) and VIEW in op.attributes:
            storage, [x] = self.buffers[self.placement.place_view(op)].storage, op.results
            self.buffers[x] = Buffer.within(storage, self.placement.layouts[x])
        elif isinstance(op, scf.ExecuteRegionOp):
            with blaming(op):
                self._kernel(op)
        else:
            raise unplanned(op)

    def _return(self, op: func.ReturnOp) -> None:
        are_in_place = self.placement.are_in_place(op)
        for position, x in enumerate(op.operands):
            if are_in_place[position]:
                continue
            if self.indexing.shape(x) or not is_uniform(producer(x)):
                raise unplanned(op)
            store(self.b, self.storages.result(position).flat, 0, self.elements.at(x, ()))
        results = map(self.storages.result, range(len(op.operands)))
        self.b.add(func.ReturnOp(*(result.shaped.ssa for result in results)))

    def _constant(self, op: Any) -> None:
        layout, dtype = self.placement.layouts[op.result], dtype_of(op.result.type)
        count = product(layout.shape)
        name, type_ = f"constant_{len(self.constants)}", memref_type([count], dtype)
        flat = type(op.value)(tensor_type([count], dtype), op.value.data)
        self.constants.append(
            memref.GlobalOp.get(StringAttr(name), type_, flat, constant=UnitAttr())
        )
        self._read_global(name, op.result)

    def _read_global(self, name: str, x: SSAValue) -> None:
        layout, dtype = self.placement.layouts[x], dtype_of(x.type)
        memory = self.b.add(memref.GetGlobalOp(name, memref_type([product(layout.shape)], dtype)))
        self.buffers[x] = Buffer.within(as_storage(self.b, memory.results[0], dtype), layout)

    def _external(self, op: ExternalOp) -> None:
        if not all(x in self.buffers and reads_in_place(op, self.buffers[x]) for x in op.inputs):
            raise unplanned(op)
        inputs, layout = [self.buffers[x] for x in op.inputs], self.placement.layouts[op.result]
        self.buffers[op.result] = call_library(self.b, op, inputs, layout)

    def _kernel(self, op: scf.ExecuteRegionOp) -> None:
        kernel = self.placement.kernel(op)
        self.links[op] = Link(kernel, plans_of(op), op.results)
        if op is not (chain := self.chains.get(op, [op]))[-1]:
            return  # It runs with the chain's last kernel.
        destinations = list(map(self.storages.buffer, op.results))
        if 0 not in kernel.shape:
            if not plans_of(op):
                raise unplanned(op)
            links = [self.links[x] for x in chain]
            call = partial(self.outliner.call, links, self.elements, destinations)
            self.b.branch(self.storages.needs_copy.get(op.results[0], True), call)
        self.buffers.update(zip(op.results, destinations))
