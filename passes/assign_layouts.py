"""Decides how each kernel's results lie in memory, and makes every copy a kernel of its own.

A result gets the layout that its kernel writes most cheaply: that of its source, or channels last
after a convolution. A result of the function, or a piece of a concatenation, is computed in place.
"""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from xdsl.context import Context
from xdsl.dialects import arith, func, scf, tensor
from xdsl.dialects.builtin import DenseArrayBase, ModuleOp, UnitAttr, i64
from xdsl.ir import Block, Operation, Region, SSAValue
from xdsl.passes import ModulePass
from xdsl.rewriter import InsertPoint, Rewriter

from torchloom.base.errors import CompileError
from torchloom.dialects.control import ControlFlow, Slot
from torchloom.dialects.dataflow import definer, is_tensor, producer
from torchloom.dialects.functions import (
    Attributes,
    argument_attributes,
    mark_arguments,
    ops_outside_kernels,
    order_of,
    result_attributes,
    returned,
)
from torchloom.dialects.kernels import functions_on_tensors, is_uniform
from torchloom.dialects.locations import blaming
from torchloom.dialects.loom import ORDER, SCALAR, STRIDED, VIEW, PreparedOp, SeparableOp
from torchloom.dialects.loom_external import ExternalOp
from torchloom.lowering.backends import backend_of
from torchloom.lowering.loops.external import reads_in_place
from torchloom.lowering.loops.placement import Placement, axes_outside_rows
from torchloom.lowering.planning.costs import Costs
from torchloom.lowering.planning.layouts import (
    copies_for_anchor,
    copies_for_lookups,
    is_weights,
    natural_order,
)
from torchloom.shape_lib.indices import Order


@dataclass(frozen=True)
class AssignLayouts(ModulePass):
    """Gives each kernel the order of its results in memory, and adds the copies that are needed."""

    name = "loom-assign-layouts"

    def apply(self, ctx: Context, module: ModuleOp) -> None:
        backend = backend_of(module)
        for function in functions_on_tensors(module):
            with blaming(function):
                if not all(map(is_tensor, (*function.args, *returned(function)))):
                    raise CompileError("arguments and results must all be tensors")
                for op in ops_outside_kernels(function):
                    _enclose_if_bare(op)
                mark_arguments(function, STRIDED, _strided_arguments(function, backend.costs))
                _Assignment(function, backend.costs).run()


def _strided_arguments(function: func.FuncOp, costs: Costs) -> list[SSAValue]:
    """Those whose crops are read in place: if the example is one, or if that costs nothing."""
    placement = Placement(function)

    def is_filtered(x: SSAValue) -> bool:
        users = (use.operation for use in x.uses if use.operation.name != "tensor.dim")
        readers: list[Any] = list(map(function.body.block.find_ancestor_op_in_block, users))
        return all(any(isinstance(op, SeparableOp) for op in r.walk()) for r in readers)

    def suits(x: SSAValue, attributes: Attributes) -> bool:
        layout = placement.layouts[x]
        strides = [layout.strides[axis] for axis in axes_outside_rows(layout)]
        # A filter goes row by row anyway, and these strides are not constants anyway.
        is_free = not all(isinstance(stride, int) for stride in strides) and is_filtered(x)
        return costs.reads_strided and bool(strides) and (STRIDED in attributes or is_free)

    return [x for x, own in zip(function.args, argument_attributes(function)) if suits(x, own)]


def _enclose_if_bare(op: Operation) -> None:
    """Makes a kernel of an op that `loom-fuse` has not put into one."""
    has_none = isinstance(op, scf.ExecuteRegionOp | tensor.ConcatOp | ControlFlow | ExternalOp)
    is_given = isinstance(op, arith.ConstantOp | PreparedOp)
    if has_none or is_given or is_uniform(op) or not any(map(is_tensor, op.results)):
        return
    kernel = scf.ExecuteRegionOp(op.result_types, Region(block := Block()))
    kernel.location = op.location
    Rewriter.insert_op(kernel, InsertPoint.before(op))
    for old, new in zip(op.results, kernel.results):
        old.replace_all_uses_with(new)
    op.detach()
    block.add_ops([op, scf.YieldOp(*op.results)])


class _Assignment:
    def __init__(self, function: func.FuncOp, costs: Costs) -> None:
        self.function, self.costs, self.placement = function, costs, Placement(function)
        self.done = {function, *self.placement.ops_on_sizes()}  # The program has begun these.
        self.copies: dict[tuple[SSAValue, Order, Block | None], SSAValue] = {}

    def run(self) -> None:
        for op in ops_outside_kernels(self.function):
            if isinstance(op, scf.ExecuteRegionOp) and op.results:
                with blaming(op):
                    self._kernel(op)
            elif isinstance(op, ExternalOp):
                self._external(op)
            elif isinstance(op, tensor.ConcatOp):
                first = self.placement.layouts.get(op.operands[0])
                rank = len(self.placement.indexing.shape(op.result))
                order = self._place(op.result, first.order if first else tuple(range(rank)))
                self._fill_slots(op, dict.fromkeys(range(len(op.operands)), order))
            elif isinstance(op, func.ReturnOp):
                marks = result_attributes(self.function)
                # A number that no kernel computes is stored by the host, also for a GPU.
                tensors = (
                    n
                    for n, x in enumerate(op.operands)
                    if SCALAR not in marks[n] or not is_uniform(producer(x))
                )
                self._fill_slots(op, {n: self.placement.result_order(n) for n in tensors})
            elif isinstance(op, ControlFlow | scf.YieldOp):
                self._pass_on(op)
            self.done.add(op)

    def _pass_on(self, op: Operation) -> None:
        """What passes through a branch or a loop keeps the order that it first has there."""
        placement = self.placement
        for position, x in enumerate(op.operands):
            if passage := placement.passages.get(Slot(op, position)):
                own = placement.layouts.get(x)
                rank = len(placement.indexing.shape(x))
                order = placement.place(
                    passage.values[0], own.order if own else (*range(rank),)
                ).order
                self._fill_slots(op, {position: order})
                for value in passage.values:
                    placement.place(value, order)

    def _kernel(self, op: scf.ExecuteRegionOp) -> None:
        placement, kernel = self.placement, self.placement.unplaced(op)
        if VIEW in op.attributes or self._libraries_can_skip(op):
            op.attributes[VIEW] = UnitAttr()
            placement.place_view(op)
            return
        if ORDER in op.attributes:
            for x in op.results:
                self._place(x, order_of(op.attributes, len(kernel.shape)))
            return
        if kernel.anchor is None:
            self._copy_sources(op, copies_for_lookups(kernel, self.costs))
        natural = natural_order(placement.unplaced(op))
        if any(is_weights(x) or _libraries_reading(x) for x in op.results):
            natural = tuple(sorted(natural))
        orders = {self._place(x, natural) for x in op.results}
        _set_order(op, orders.pop() if len(orders) == 1 else natural)
        self._copy_sources(op, copies_for_anchor(placement.kernel(op), self.costs))

    def _libraries_can_skip(self, op: scf.ExecuteRegionOp) -> bool:
        readers = _libraries_reading(op.results[0])
        view = self.placement.view(op) if readers and ORDER not in op.attributes else None
        return view is not None and all(reads_in_place(reader, view[1]) for reader in readers)

    def _external(self, op: ExternalOp) -> None:
        layouts, shape = self.placement.layouts, self.placement.indexing.shape
        unfit = (x for x in op.inputs if x not in layouts or not reads_in_place(op, layouts[x]))
        self._copy_sources(op, {x: tuple(range(len(shape(x)))) for x in unfit})

    def _place(self, x: SSAValue, order: Order) -> Order:
        """Gives the order that `x` gets. A concatenation takes it once all its sizes are known."""
        slots, piece = self.placement.slots, x
        while piece not in self.placement.layouts and (slot := slots.get(piece)):
            if not isinstance(slot.op, tensor.ConcatOp):
                break
            sources = self.placement.indexing.sources_of(*self.placement.piece_sizes(slot.op))
            if not self.done.issuperset(map(definer, sources)):
                del slots[piece]
                break
            piece = slot.op.result
        return self.placement.place(x, order).order

    def _copy_sources(self, op: Operation, orders: Mapping[SSAValue, Order]) -> None:
        for x, order in orders.items():
            if (copy := self.copies.get((x, order, op.parent))) is None:
                copy = self.copies[x, order, op.parent] = _copy_before(op, x, order)
            x.replace_uses_with_if(copy, lambda use: op.is_ancestor(use.operation))
            self.placement.place(copy, order)

    def _fill_slots(self, op: Operation, orders: Mapping[int, Order]) -> None:
        """Copies the operands of `op` that are not computed in place."""
        for position, order in orders.items():
            if self.placement.slots.get(x := op.operands[position]) != Slot(op, position):
                op.operands[position] = _copy_before(op, x, order)


def _libraries_reading(x: SSAValue) -> list[ExternalOp]:
    return [use.operation for use in x.uses if isinstance(use.operation, ExternalOp)]


def _copy_before(op: Operation, x: SSAValue, order: Order) -> SSAValue:
    copy = scf.ExecuteRegionOp([x.type], Region(Block([scf.YieldOp(x)])))
    copy.location = op.location
    _set_order(copy, order)
    Rewriter.insert_op(copy, InsertPoint.before(op))
    return copy.results[0]


def _set_order(kernel: Operation, order: Order) -> None:
    kernel.attributes[ORDER] = DenseArrayBase.from_list(i64, order)
