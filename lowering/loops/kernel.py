"""A kernel and the memory around it: what plans are made for, and what schedules emit."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property

from xdsl.dialects.linalg.ops import GenericOp
from xdsl.ir import Operation, SSAValue

from torchloom.dialects.builtin_types import dtype_of
from torchloom.dialects.dataflow import captured, is_tensor, producer
from torchloom.dialects.indexing import Cut, Indexing, Read, as_crop, reduced_loops
from torchloom.dialects.kernels import is_cheap, is_uniform
from torchloom.dialects.loom import AnchorOp
from torchloom.dialects.plans import Loops
from torchloom.lowering.loops.memory import Layout
from torchloom.lowering.loops.reductions import contiguous_loops
from torchloom.lowering.loops.tiling import Span
from torchloom.shape_lib.dtypes import INT32, INT64
from torchloom.shape_lib.indices import Order, Shape, unravel
from torchloom.shape_lib.symbolic import (
    Dim,
    Symbol,
    index_below,
    product,
    split_multiple,
    substitute,
    symbols_of,
)


@dataclass(frozen=True)
class Kernel:
    """`ops` give `results`, which have one shape. With no ops, the result is a copy.

    The anchor is the kernel's primitive, if it has one. The other ops follow its schedule.
    """

    indexing: Indexing
    ops: Sequence[Operation]
    results: Sequence[SSAValue]
    layouts: Mapping[SSAValue, Layout]  # of the stored tensors that it reads
    destinations: Sequence[Layout] = ()

    @cached_property
    def shape(self) -> Shape:
        return self.indexing.shape(self.results[0])

    @cached_property
    def anchor(self) -> AnchorOp | None:
        return next((op for op in self.ops if isinstance(op, AnchorOp)), None)

    @cached_property
    def index(self) -> Shape:
        return tuple(map(index_below, self.shape))

    @cached_property
    def results_in_order(self) -> list[SSAValue]:
        """Each comes after those that it reads."""
        positions: dict[SSAValue, int] = {x: n for n, op in enumerate(self.ops) for x in op.results}
        return sorted(self.results, key=lambda x: positions.get(x, -1))

    def moved(self, place: Shape, index: Shape) -> Shape:
        """What the results at `index` have for a `place` of those at `self.index`."""
        own = {symbol: at for symbol, at in zip(self.index, index) if isinstance(symbol, Symbol)}
        return tuple(substitute(at, own) for at in place)

    def sources(self, x: SSAValue, index: Shape) -> list[Read]:
        """What `x[index]` reads from memory, or from the anchor."""
        return self.indexing.sources(Read(x, index), self.ops)

    @cached_property
    def all_reads(self) -> list[Read]:
        """Every element that the results at `index` need, computed or stored."""
        starts = (Read(result, self.index) for result in self.results)
        return [read for start in starts for read in self.indexing.walk(start, self.ops)]

    def stored_reads(self, index: Shape) -> list[Read]:
        """What the results at `index` read from memory."""
        reads = (read for result in self.results for read in self.sources(result, index))
        return [read for read in reads if read.tensor in self.layouts]

    def lookups_of(self, position: Dim) -> set[int]:
        """The axes of the results along which `position` depends on a table of indices."""
        return self._table_axes if self.depends_on_data(position) else set()

    def shares_loops(self, axes: Sequence[int]) -> bool:
        """Whether each result runs a loop of its own, which is the same all along `axes`."""
        has_loops = any(read.is_repeated for read in self.all_reads)
        return has_loops and self._table_axes.isdisjoint(axes)

    def depends_on_data(self, *index: Dim) -> bool:
        indexing = self.indexing
        return any(s in indexing.origins and not indexing.is_size(s) for s in symbols_of(*index))

    @cached_property
    def _table_axes(self) -> set[int]:
        """The axes of the results along which any tensor of integers is read."""
        reads = (read for result in self.results for read in self.sources(result, self.index))
        tables = (read for read in reads if dtype_of(read.tensor.type) in (INT32, INT64))
        used = symbols_of(*(position for read in tables for position in read.index))
        return {axis for axis, own in enumerate(self.index) if own in used}

    @cached_property
    def crop(self) -> list[Cut]:
        """Which box of the anchor's results is needed, and how the results' axes map to it."""
        reads = self.sources(self.results[0], self.index)
        read = next(read for read in reads if producer(read.tensor) is self.anchor)
        assert self.anchor is not None
        crop = as_crop(read, self.index, self.indexing.is_size, self.anchor.reducible)
        assert crop is not None
        return crop

    def source_order(self, x: SSAValue) -> Order:
        """The order of the axes of `x` in which its main source lies in memory."""
        index = tuple(map(index_below, self.indexing.shape(x)))
        reads = [read for read in self.sources(x, index) if read.tensor in self.layouts]
        if not reads:
            return tuple(range(len(index)))
        main = max(
            reads, key=lambda read: sum(size != 1 for size in self.layouts[read.tensor].shape)
        )
        order = self.layouts[main.tensor].order
        places = []
        for axis, own in enumerate(index):
            followed = [
                n for n, source in enumerate(order) if own in symbols_of(main.index[source])
            ]
            if not followed and own != 0 and len(order) != len(index):
                return tuple(range(len(index)))
            guess = order.index(axis) if len(order) == len(index) and own != 0 else -1
            places.append((max(followed, default=guess), min(followed, default=guess)))
        return tuple(sorted(range(len(index)), key=places.__getitem__))

    def view(self, x: SSAValue) -> tuple[SSAValue, Layout] | None:
        """If `x` is a strided view of a stored tensor: that tensor, and the view's layout."""
        shape, source = self.indexing.shape(x), x
        while source not in self.layouts:
            op = producer(source)
            if op is None or op not in self.ops or not is_cheap(op):
                return None
            sources = (y for y in captured(op) if is_tensor(y) and not is_uniform(producer(y)))
            source = next(sources, source)
            if source.owner is op or dtype_of(source.type) is not dtype_of(x.type):
                return None
        index = tuple(map(index_below, shape))
        [read] = self.sources(x, index)
        offset, strides = self.layouts[source].address(read.index), []
        for own in index:
            stride, offset = split_multiple(offset, own) if own != 0 else (0, offset)
            strides.append(stride)
        if not all(map(self.indexing.is_size, symbols_of(offset, *strides))):
            return None
        return source, Layout(shape, tuple(strides), self.source_order(x), offset)

    def result_index(self, anchor_index: Shape) -> Shape:
        own = {cut.follower: at - cut.start for at, cut in zip(anchor_index, self.crop)}
        return tuple(own.get(axis, 0) for axis in range(len(self.shape)))

    def result_order(self, anchor_order: Order) -> Order:
        """An order of the anchor's axes as one of the results' axes."""
        followers = [axis for dim in anchor_order if (axis := self.crop[dim][0]) is not None]
        return (*(axis for axis in range(len(self.shape)) if axis not in followers), *followers)

    @cached_property
    def anchor_order(self) -> Order:
        """The anchor's axes in the order in which they lie in the first result."""
        order = self.destinations[0].order
        places = [-1 if cut.follower is None else order.index(cut.follower) for cut in self.crop]
        return tuple(sorted(range(len(places)), key=places.__getitem__))

    @cached_property
    def anchor_box(self) -> list[Span]:
        """The part of the anchor's results that the kernel needs."""
        assert self.anchor is not None
        whole = self.indexing.shape(self.anchor.results[0])
        return [
            Span.of(self.shape[axis] if axis is not None else size if is_reduced else 1, start)
            for (axis, start, is_reduced), size in zip(self.crop, whole)
        ]

    @cached_property
    def reductions(self) -> list[GenericOp]:
        return [op for op in self.ops if isinstance(op, GenericOp) and reduced_loops(op)]

    @cached_property
    def term_counts(self) -> list[Dim]:
        return [self._iterations(op, reduced_loops(op)) for op in self.reductions]

    @cached_property
    def contiguous_runs(self) -> list[Dim]:
        """For each reduction that reads along memory, how many of its terms are adjacent."""
        return [
            self._iterations(op, loops)
            for op in self.reductions
            if (loops := contiguous_loops(op, self.indexing, self.ops, self.layouts))
        ]

    def _iterations(self, op: GenericOp, loops: Sequence[int]) -> Dim:
        return product(self.indexing.extents(op)[loop] for loop in loops)

    def loop_sizes(self, loops: Loops) -> list[Dim]:
        return [product(self.shape[axis] for axis in axes) for axes in loops]

    def index_from(self, loops: Loops, counters: Sequence[Dim]) -> Shape:
        """The index of the results at which the `loops` have these `counters`."""
        index: dict[int, Dim] = {}
        for axes, counter in zip(loops, counters):
            index.update(zip(axes, unravel(counter, [self.shape[axis] for axis in axes])))
        return tuple(index.get(axis, 0) for axis in range(len(self.shape)))
