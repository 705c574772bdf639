"""Gives each tensor that a kernel produces a buffer, and calls the kernels in order.

Arguments and results become memrefs whose axes are in memory order; all other memory is flat.
A piece of a concat, or a result, is computed straight into its place.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

from xdsl.context import Context
from xdsl.dialects import arith, func, memref, scf, tensor
from xdsl.dialects.builtin import ModuleOp, StringAttr, UnitAttr
from xdsl.ir import Block, Operation, SSAValue
from xdsl.passes import ModulePass

from torchloom.base.errors import CompileError
from torchloom.dialects.builtin_types import INDEX, dtype_of, memref_type, tensor_type
from torchloom.dialects.dataflow import captured, is_tensor, producer, yielded
from torchloom.dialects.functions import (
    argument_attributes,
    functions,
    order_of,
    replace_function,
    result_attributes,
    returned,
)
from torchloom.dialects.indexing import Indexing
from torchloom.dialects.kernels import is_uniform
from torchloom.dialects.locations import blaming, diagnostic, op_diagnostic
from torchloom.dialects.loom import SCALAR, ConvolutionOp
from torchloom.dialects.targets import target_of
from torchloom.dialects.upstream import integer_property
from torchloom.lowering.builder.control import Builder
from torchloom.lowering.builder.values import Value
from torchloom.lowering.loops.elements import Elements
from torchloom.lowering.loops.kernel import Kernel
from torchloom.lowering.loops.layouts import cheaper_layouts, layouts_to_suit, natural_order
from torchloom.lowering.loops.memory import Buffer, allocate, allocate_dense, as_storage
from torchloom.lowering.loops.outline import Outliner
from torchloom.shape_lib.indices import Order, Shape
from torchloom.shape_lib.symbolic import Dim, all_of, product


@dataclass(frozen=True)
class ConvertLinalgToLoops(ModulePass):
    """Bufferizes linalg on tensors, and schedules each kernel as vector loops over tiles."""

    name = "convert-linalg-to-loops"

    def apply(self, ctx: Context, module: ModuleOp) -> None:
        outliner = Outliner(target_of(module))
        constants: list[Operation] = []
        if outliner.target.is_gpu:
            _refuse_contractions(module)
        for function in functions(module):
            if any(is_tensor(x) for x in (*function.body.block.args, *returned(function))):
                with blaming(function):
                    _Bufferizer(function, outliner, constants).run()
            elif leftover := next(
                (op for op in function.walk() if op.dialect_name() == "linalg"), None
            ):
                raise CompileError(op_diagnostic(leftover, "must be on tensors, not on memrefs"))
        module.body.block.add_ops([*outliner.functions.values(), *constants])


def _refuse_contractions(module: ModuleOp) -> None:
    lack = "the cuda back end has no convolutions or matrix products"
    advice = 'torch.compile(backend="torchloom") leaves them to PyTorch'
    contractions = (op for op in module.walk() if isinstance(op, ConvolutionOp))
    if faults := dict.fromkeys(diagnostic(op, f"{lack}; {advice}") for op in contractions):
        raise CompileError(*faults)


class _Bufferizer:
    def __init__(
        self, function: func.FuncOp, outliner: Outliner, constants: list[Operation]
    ) -> None:
        self.function, self.outliner, self.constants = function, outliner, constants
        self.indexing, self.block = Indexing(function), Block()
        self.b = Builder(self.block)
        self.buffers: dict[SSAValue, Buffer] = {}
        self.elements = Elements(self.b, self.indexing, self.buffers, {})
        self.result_marks = result_attributes(function)
        self.homes: dict[SSAValue, Buffer] = {}
        self.results: dict[int, tuple[Value, Buffer]] = {}
        self.pieces: dict[SSAValue, tuple[tensor.ConcatOp, int]] = {}
        for op in function.body.ops:
            if isinstance(op, tensor.ConcatOp):
                self.pieces = {x: (op, n) for n, x in enumerate(op.operands)} | self.pieces

    def run(self) -> None:
        function = self.function
        if not all(map(is_tensor, (*function.body.block.args, *returned(function)))):
            raise CompileError("arguments and results must all be tensors")
        for argument, attributes in zip(function.body.block.args, argument_attributes(function)):
            self._argument(argument, order_of(attributes, len(self.indexing.shape(argument))))
        # Sizes are checked and results allocated first, so that a bad call is refused at once.
        later = [op for op in function.body.ops if not self._convert_if_on_sizes(op)]
        is_checked = not any(op.name == "cf.assert" for op in later)
        for n, x in enumerate(returned(function)):
            if is_checked and self.b.is_bound(*self.indexing.shape(x)):
                self._result(n)
        for op in later:
            self.b.location = op.location
            self._convert(op)
        replace_function(
            function, self.block, argument_attributes(function), result_attributes(function)
        )

    def _argument(self, x: SSAValue, order: Order) -> None:
        b, shape, dtype = self.b, self.indexing.shape(x), dtype_of(x.type)
        type_ = memref_type([shape[axis] for axis in order], dtype)
        memory = as_storage(b, self.block.insert_arg(type_, len(self.block.args)), dtype)
        for position, axis in enumerate(order):
            if not isinstance(shape[axis], int):
                b.bind(
                    shape[axis], b.emit("memref.dim", [memory, b.constant(position, INDEX)], INDEX)
                )
        self.buffers[x] = self._flattened(memory, shape, order)

    def _flattened(self, memory: Value, shape: Shape, order: Order) -> Buffer:
        count = product(shape)
        size = count if isinstance(count, int) else self.b.value(count, INDEX).ssa
        flat = memref_type([count], memory.dtype)
        cast = self.b.add(memref.ReinterpretCastOp.from_dynamic(memory.ssa, [0], [size], [1], flat))
        return Buffer.dense(as_storage(self.b, cast.results[0], memory.dtype), shape, order)

    def _convert_if_on_sizes(self, op: Operation) -> bool:
        if op.name == "tensor.dim":
            is_ready = self.b.is_bound(self.indexing.value(op.results[0]))
        else:
            is_scalar = not any(map(is_tensor, op.results)) and not isinstance(op, func.ReturnOp)
            reads_argument = op.name == "tensor.extract" and len(op.operands) == 1
            known = self.buffers if reads_argument else self.elements.scalars
            is_ready = is_scalar and all(x in known for x in captured(op))
        if is_ready:
            self.b.location = op.location
            self._scalar(op)
        return is_ready

    def _convert(self, op: Operation) -> None:
        if isinstance(op, func.ReturnOp):
            for n, x in enumerate(op.operands):
                if SCALAR in self.result_marks[n] and is_uniform(producer(x)):
                    self._result(n).store(self.b, (), self.elements.at(x, ()))  # on the host
                else:
                    self._copy(x, self._result(n))
            self.b.add(func.ReturnOp(*(self.results[n][0].ssa for n in range(len(op.operands)))))
        elif not any(map(is_tensor, op.results)):
            self._scalar(op)
        elif is_uniform(op):
            pass
        elif isinstance(op, arith.ConstantOp):
            self._constant(op)
        elif isinstance(op, tensor.ConcatOp):
            first = self.buffers.get(op.operands[0])
            order = first.order if first else tuple(range(len(self.indexing.shape(op.result))))
            self.buffers[op.result] = self._home(op.result, order)
            for n, piece in enumerate(op.operands):
                self._copy(piece, self._part(op, n, order))
        elif isinstance(op, scf.ExecuteRegionOp):
            self._kernel(op, Kernel(self.indexing, list(op.region.ops)[:-1], yielded(op)))
        else:
            self._kernel(op, Kernel(self.indexing, [op], op.results))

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
        shape, dtype = self.indexing.shape(op.result), dtype_of(op.result.type)
        name, type_ = f"constant_{len(self.constants)}", memref_type([product(shape)], dtype)
        flat = type(op.value)(tensor_type([product(shape)], dtype), op.value.data)
        self.constants.append(
            memref.GlobalOp.get(StringAttr(name), type_, flat, constant=UnitAttr())
        )
        storage = as_storage(self.b, self.b.add(memref.GetGlobalOp(name, type_)).results[0], dtype)
        self.buffers[op.result] = Buffer.dense(storage, shape, tuple(range(len(shape))))

    def _kernel(self, op: Operation, kernel: Kernel) -> None:
        if not op.results:
            return
        buffers = {x: self.buffers[x] for x in captured(op) if x in self.buffers}

        def lay_out(orders: Mapping[SSAValue, Order]) -> None:
            for x, order in () if self.outliner.target.is_gpu else orders.items():
                buffers[x] = allocate_dense(self.b, buffers[x].shape, order, dtype_of(x.type))
                self._copy(x, buffers[x])

        lay_out({} if kernel.anchor else cheaper_layouts(kernel, buffers))
        destinations = [self._home(result, natural_order(kernel, buffers)) for result in op.results]
        lay_out(layouts_to_suit(kernel, buffers, destinations[0]))
        self.outliner.call(kernel, replace(self.elements, buffers=buffers), destinations)
        self.buffers.update(zip(op.results, destinations))

    def _copy(self, x: SSAValue, destination: Buffer) -> None:
        if self.buffers.get(x) != destination:
            self.outliner.call(Kernel(self.indexing, [], [x]), self.elements, [destination])

    def _home(self, x: SSAValue, order: Order) -> Buffer:
        """Where `x` is computed: in a result, in a concat, or in new memory of that `order`."""
        if x not in self.homes:
            results: Sequence[SSAValue] = returned(self.function)
            concat, n = self.pieces.get(x, (None, 0))
            if x in results:
                self.homes[x] = self._result(results.index(x))
            elif concat and self.b.is_bound(*(sizes := self._piece_sizes(concat))):
                # The later pieces have not been checked yet, and must not make the whole too small.
                self.b.check(all_of(*(size >= 0 for size in sizes)), "an input is too small")
                self.homes[x] = self._part(concat, n, order)
            else:
                self.homes[x] = allocate_dense(
                    self.b, self.indexing.shape(x), order, dtype_of(x.type)
                )
        return self.homes[x]

    def _piece_sizes(self, concat: tensor.ConcatOp) -> list[Dim]:
        return [size for piece in concat.operands for size in self.indexing.shape(piece)]

    def _part(self, concat: tensor.ConcatOp, n: int, order: Order) -> Buffer:
        axis = integer_property(concat, "dim")
        sizes: list[Dim] = [self.indexing.shape(piece)[axis] for piece in concat.operands[: n + 1]]
        return self._home(concat.result, order).part(axis, sum(sizes[:n]), sizes[n])

    def _result(self, n: int) -> Buffer:
        if n not in self.results:
            x = returned(self.function)[n]
            shape = self.indexing.shape(x)
            order = order_of(self.result_marks[n], len(shape))
            memory = allocate(self.b, [shape[axis] for axis in order], dtype_of(x.type))
            self.results[n] = memory, self._flattened(memory, shape, order)
        return self.results[n][1]
