"""A kernel with a `loom.separable`, as planning and emission both see it."""

from collections.abc import Iterator
from functools import cached_property

from torchloom.dialects.formulas import Formula
from torchloom.dialects.loom import SeparableOp
from torchloom.dialects.loom_axes import AxisKind
from torchloom.lowering.builder.taps import filtered_axes, goes_forwards
from torchloom.lowering.loops.kernel import Kernel
from torchloom.lowering.loops.sweeps import vector_axes
from torchloom.lowering.loops.tiling import Tiler
from torchloom.shape_lib.indices import Order
from torchloom.shape_lib.symbolic import Dim, constant, product


class Filter:
    """Vectors run along the axis `row`, which is the input's last in memory that is not short.

    The short axes after it, such as a pixel's channels, are `interleaved` within each vector.
    """

    def __init__(self, kernel: Kernel, op: SeparableOp) -> None:
        self.kernel, self.op, self.box = kernel, op, kernel.anchor_box
        self.axes = {axis.dim: axis for axis in filtered_axes(op, kernel.indexing)}
        self.forwards = goes_forwards(op, kernel.indexing)
        self.sizes = [span.size for span in self.box]
        row, self.interleaved = vector_axes(self.sizes, self.order, long=self.axes)
        assert row is not None
        self.row = row
        self.depth = constant(product(self.sizes[dim] for dim in self.interleaved))
        self.outer = [dim for dim in self.order if dim != row and self.sizes[dim] != 1]
        self.reduced = [dim for dim, cut in enumerate(kernel.crop) if cut.is_reduced]
        """The axes that a later op of the kernel reduces, such as the channels of an argmax."""

    @cached_property
    def order(self) -> Order:
        """The input's axes in memory.

        An axis of size 1 has no real place there. If it is filtered it may grow, so it is put
        among the other filtered axes in the order of their numbers.
        """
        units = [dim for dim, axis in self.axes.items() if axis.before == 1]
        order = [dim for dim in self.kernel.source_order(self.op.inputs[0]) if dim not in units]
        for dim in units:
            earlier = [order.index(other) for other in self.axes if other < dim]
            later = [order.index(other) for other in self.axes if other > dim and other in order]
            order.insert(max(earlier) + 1 if earlier else min(later, default=len(order)), dim)
        return tuple(order)

    @property
    def writes_rows(self) -> bool:
        """Whether the kernel's result has the same rows in memory, with nothing interleaved."""
        return vector_axes(self.sizes, self.kernel.anchor_order, long=[self.row]) == (self.row, [])

    @property
    def may_store_planes(self) -> bool:
        """Whether a stored input can have its interleaved channels apart, as the result has."""
        return bool(self.interleaved) and self.writes_rows and not self.suits_pairs

    @cached_property
    def pairing(self) -> list[int]:
        """The axes outside the rows. A pass by pairs takes two rows along the last one together."""
        outer = [dim for dim in self.order if dim != self.row and dim not in self.interleaved]
        return sorted(outer, key=lambda dim: (dim in self.axes, self.sizes[dim] != 1))

    @property
    def suits_pairs(self) -> bool:
        are_bytes = all(x.axis.is_fixed_point for x in self.axes.values())
        return are_bytes and len(self.axes) <= 2 and bool(self.pairing)

    @property
    def may_pick_rows(self) -> bool:
        """Whether the pass along the rows comes first, and then one with a fixed number of taps."""
        across = self.axes.get(self.pairing[-1])
        if across is None or self.forwards is not False:
            return False
        return across.dim < self.row and across.axis.taps > 0

    def tiler(self) -> Tiler:
        named: dict[str, Dim] = {}
        for dim, axis in self.axes.items():
            named |= {f"in{dim}": axis.before, f"out{dim}": axis.after, f"taps{dim}": axis.limit}
        return Tiler(self.box, [self.row], **named)

    def needs_of_diagonals(self, rows: int, lanes: int) -> Iterator[tuple[Formula | bool, str]]:
        """What a pass by diagonals needs, if it takes that many `rows` at once."""
        along, tiler = self.axes.get(self.row), self.tiler()
        is_weighted = along is not None and along.axis.kind is AxisKind.WEIGHTED
        yield is_weighted and not self.op.is_ordered, "weighted rows, and an op that is not ordered"
        yield self.writes_rows and not self.interleaved, "planar rows in its input and its result"
        yield bool(self.outer) and not self.reduced, "several rows, and no reduction of the results"
        if along and self.outer:
            before, after = tiler.formula(along.before), tiler.formula(along.after)
            yield along.axis.dilation == 1, "taps without dilation"
            yield tiler.size(self.outer[-1]) >= rows, f"at least {rows} rows"
            yield tiler.size(self.row) >= lanes, f"rows of at least {lanes} results"
            # An axis that keeps its length has all of an output's taps on one pixel.
            changes = f"rows whose length changes (in{self.row} != out{self.row})"
            yield before.differs_from(after), changes
