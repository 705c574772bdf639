"""Where each stored tensor of a function lies in memory.

A kernel writes a result of the function, or a piece of a concatenation, straight into its place.
So it does a result of a branch, unless only the branch finds its sizes.
Any other tensor gets memory of its own, in the order of axes that its kernel's attribute gives.
"""

from collections.abc import Iterator
from dataclasses import replace

from xdsl.dialects import arith, func, scf, tensor
from xdsl.ir import Operation, SSAValue

from torchloom.base.errors import CompileError
from torchloom.dialects.builtin_types import sizes_of
from torchloom.dialects.control import ControlFlow, Passage, Slot, passages
from torchloom.dialects.dataflow import captured, is_tensor, producer, yielded
from torchloom.dialects.functions import (
    argument_attributes,
    nested_ops,
    ops_outside_kernels,
    order_of,
    result_attributes,
    returned,
)
from torchloom.dialects.indexing import Indexing
from torchloom.dialects.kernels import is_uniform, moved_tensor
from torchloom.dialects.locations import op_diagnostic
from torchloom.dialects.loom import STRIDED, PreparedOp
from torchloom.dialects.loom_external import ExternalOp
from torchloom.dialects.upstream import integer_property
from torchloom.lowering.loops.kernel import Kernel
from torchloom.lowering.loops.memory import Layout
from torchloom.lowering.loops.sweeps import vector_axes
from torchloom.shape_lib.indices import Order
from torchloom.shape_lib.symbolic import Dim, Symbol, total


def unplanned(op: Operation) -> CompileError:
    message = "has no layout or no plan; run convert-linalg-to-loops, which adds them"
    return CompileError(op_diagnostic(op, message))


def _slots_of(op: Operation) -> list[Slot]:
    return [Slot(op, position) for position in range(len(op.operands))]


def axes_outside_rows(layout: Layout) -> Order:
    row, _ = vector_axes(layout.shape, layout.order)
    return () if row is None else layout.order[: layout.order.index(row)]


def _with_free_rows(layout: Layout) -> Layout:
    free = axes_outside_rows(layout)
    strides = (Symbol("stride") if n in free else own for n, own in enumerate(layout.strides))
    return replace(layout, strides=tuple(strides))


class Placement:
    def __init__(self, function: func.FuncOp) -> None:
        self.function, self.indexing = function, Indexing(function)
        self.layouts: dict[SSAValue, Layout] = {}
        self.slots: dict[SSAValue, Slot] = {}
        """The tensors that are computed in place, and where."""
        self._result_attributes = result_attributes(function)
        for argument, attributes in zip(function.args, argument_attributes(function)):
            shape = self.indexing.shape(argument)
            dense = Layout.dense(shape, order_of(attributes, len(shape)))
            self.layouts[argument] = _with_free_rows(dense) if STRIDED in attributes else dense
        *body, end = ops_outside_kernels(function)
        for op in body:
            if (
                isinstance(op, arith.ConstantOp | PreparedOp | ExternalOp)
                and is_tensor(op.result)
                and not is_uniform(op)
            ):
                shape = self.indexing.shape(op.result)
                self.layouts[op.result] = Layout.dense(shape, tuple(range(len(shape))))
        ways = (way for op in body if isinstance(op, ControlFlow) for way in passages(op))
        self.passages: dict[Slot, Passage] = {slot: way for way in ways for slot in way.slots}
        for slot in (*_slots_of(end), *self.passages):
            self._offer(slot, takes_branches=True)
        for op in body:
            for slot in _slots_of(op) if isinstance(op, tensor.ConcatOp) else ():
                self._offer(slot, takes_branches=False)

    def _offer(self, slot: Slot, takes_branches: bool) -> None:
        op = producer(x := slot.op.operands[slot.position])
        is_computed = isinstance(op, scf.ExecuteRegionOp | tensor.ConcatOp)
        can_move = is_computed or (takes_branches and self.is_written_by_sides(x))
        if op and can_move and op.parent is slot.op.parent:
            self.slots.setdefault(x, slot)

    def are_in_place(self, op: Operation) -> list[bool]:
        """For each operand, whether it is computed where `op` needs it."""
        return [self.slots.get(x) == slot for x, slot in zip(op.operands, _slots_of(op))]

    def is_written_by_sides(self, x: SSAValue) -> bool:
        """Whether `x` is a result of a branch that can have its memory before the branch runs."""
        is_chosen = is_tensor(x) and isinstance(producer(x), scf.IfOp)
        return is_chosen and x not in self.indexing.sources_of(*self.indexing.shape(x))

    def is_appended_to(self, passage: Passage) -> bool:
        """Whether each iteration of a loop puts a copy of the tensor first in a concatenation."""
        end, position = passage.slots[-1]
        if not isinstance(concat := producer(end.operands[position]), tensor.ConcatOp):
            return False
        first = producer(concat.operands[0])
        return isinstance(first, scf.ExecuteRegionOp) and yielded(first) == (passage.values[-1],)

    def place(self, x: SSAValue, order: Order) -> Layout:
        """The layout of `x`. It has that `order` unless its slot has another already."""
        if x not in self.layouts:
            shape, slot = self.indexing.shape(x), self.slots.get(x)
            if slot is None:
                self.layouts[x] = Layout.dense(shape, order)
            elif isinstance(slot.op, tensor.ConcatOp):
                axis = integer_property(slot.op, "dim")
                before = slot.op.operands[: slot.position]
                start = total(self.indexing.shape(piece)[axis] for piece in before)
                self.layouts[x] = self.place(slot.op.result, order).part(axis, start, shape[axis])
            elif slot in self.passages:
                result, *arguments = self.passages[slot].values
                order = self.place(result, order).order
                for value in (x, *arguments):
                    self.layouts[value] = Layout.dense(self.indexing.shape(value), order)
            else:
                self.layouts[x] = Layout.dense(shape, self.result_order(slot.position))
        return self.layouts[x]

    def result_order(self, position: int) -> Order:
        rank = len(self.indexing.shape(returned(self.function)[position]))
        return order_of(self._result_attributes[position], rank)

    def dynamic_sizes(self, x: SSAValue) -> list[Dim]:
        """Those that the type of `x` leaves open."""
        return [size for size, n in zip(self.indexing.shape(x), sizes_of(x.type)) if n is None]

    def piece_sizes(self, concat: Operation) -> list[Dim]:
        return [size for piece in concat.operands for size in self.indexing.shape(piece)]

    def unplaced(self, op: scf.ExecuteRegionOp) -> Kernel:
        """The kernel of `op`, which knows where its sources lie but not yet its results."""
        sources = {x: self.layouts[x] for x in captured(op) if x in self.layouts}
        return Kernel(self.indexing, list(op.region.ops)[:-1], yielded(op), sources)

    def kernel(self, op: scf.ExecuteRegionOp) -> Kernel:
        """Places the results of `op`. Every kernel before it must have been placed."""
        kernel = self.unplaced(op)
        order = order_of(op.attributes, len(kernel.shape))
        return replace(kernel, destinations=[self.place(x, order) for x in op.results])

    def view(self, op: scf.ExecuteRegionOp) -> tuple[SSAValue, Layout] | None:
        """If the result of `op` can be read where its source lies: that source, and how."""
        kernel = self.unplaced(op)
        only_moves = all(map(moved_tensor, kernel.ops)) and len(op.results) == 1
        is_free = only_moves and op.results[0] not in self.slots
        return kernel.view(kernel.results[0]) if is_free else None

    def place_view(self, op: scf.ExecuteRegionOp) -> SSAValue:
        """Places the result of a kernel that is marked as a view, and gives its source."""
        if (view := self.view(op)) is None:
            raise CompileError(op_diagnostic(op, "is marked as a view, but is none"))
        source, self.layouts[op.results[0]] = view
        return source

    def ops_on_sizes(self) -> Iterator[Operation]:
        """The scalar ops that need no kernel's result, and so can run before all kernels."""
        known: set[SSAValue] = set()
        for op in self.function.body.ops:
            if op.name == "tensor.dim":
                sources = self.indexing.sources_of(self.indexing.value(op.results[0]))
                is_ready = all(x in known or x in self.function.args for x in sources)
            elif op.name == "tensor.extract":
                is_ready = len(op.operands) == 1 and op.operands[0] in self.function.args
            else:
                made = (x for inner in (op, *nested_ops(op)) for x in inner.results)
                is_scalar = not (any(map(is_tensor, made)) or isinstance(op, func.ReturnOp))
                is_ready = is_scalar and known.issuperset(captured(op))
            if is_ready:
                known.update(op.results)
                yield op
