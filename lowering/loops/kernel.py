"""One kernel on its way to loops: what a schedule is given."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property, partial

from xdsl.ir import Operation, SSAValue

from torchloom.base.target import Target
from torchloom.dialects.builtin_types import dtype_of
from torchloom.dialects.dataflow import captured, is_tensor, producer
from torchloom.dialects.indexing import Cut, Indexing, Read, as_crop
from torchloom.dialects.kernels import is_cheap, is_uniform
from torchloom.dialects.loom import AnchorOp
from torchloom.lowering.builder.control import Builder
from torchloom.lowering.loops.elements import Elements, Stage
from torchloom.lowering.loops.memory import Buffer
from torchloom.lowering.loops.tiling import Box, Span, sweep
from torchloom.shape_lib.dtypes import INT32, INT64
from torchloom.shape_lib.indices import Order, Shape
from torchloom.shape_lib.symbolic import Dim, index_below, split_multiple, symbols_of


@dataclass(frozen=True)
class Kernel:
    """`ops` give `results`, which have one shape. With no ops, the result is copied."""

    indexing: Indexing
    ops: Sequence[Operation]
    results: Sequence[SSAValue]

    @cached_property
    def shape(self) -> Shape:
        return self.indexing.shape(self.results[0])

    @cached_property
    def anchor(self) -> AnchorOp | None:
        return next((op for op in self.ops if isinstance(op, AnchorOp)), None)

    @cached_property
    def index(self) -> Shape:
        return tuple(map(index_below, self.shape))

    def sources(self, x: SSAValue, index: Shape) -> list[Read]:
        """What `x[index]` reads from memory, or from the anchor."""
        return self.indexing.sources(Read(x, index), self.ops)

    def stored_reads(self, index: Shape, buffers: Mapping[SSAValue, Buffer]) -> list[Read]:
        """What the results at `index` read from memory."""
        reads = (read for result in self.results for read in self.sources(result, index))
        return [read for read in reads if read.tensor in buffers]

    def lookups_of(self, position: Dim) -> set[int]:
        """The results' axes along which `position` changes by way of a number that is loaded."""
        if all(
            s not in self.indexing.origins or self.indexing.is_size(s) for s in symbols_of(position)
        ):
            return set()
        return self._table_axes

    @cached_property
    def _table_axes(self) -> set[int]:
        """The results' axes along which any integer tensor is read, as tables of positions are."""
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

    def source_order(self, x: SSAValue, buffers: Mapping[SSAValue, Buffer]) -> Order:
        """The order of the axes of `x` in which its main source lies in memory."""
        index = tuple(map(index_below, self.indexing.shape(x)))
        reads = [read for read in self.sources(x, index) if read.tensor in buffers]
        if not reads:
            return tuple(range(len(index)))
        main = max(reads, key=lambda read: sum(size != 1 for size in buffers[read.tensor].shape))
        order = buffers[main.tensor].order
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

    def view(self, x: SSAValue, buffers: Mapping[SSAValue, Buffer]) -> Buffer | None:
        """`x` where it lies in memory, if it is a stored tensor seen through even steps."""
        shape, source = self.indexing.shape(x), x
        while source not in buffers:
            op = producer(source)
            if op is None or op not in self.ops or not is_cheap(op):
                return None
            sources = (y for y in captured(op) if is_tensor(y) and not is_uniform(producer(y)))
            source = next(sources, source)
            if source.owner is op or dtype_of(source.type) is not dtype_of(x.type):
                return None
        index = tuple(map(index_below, shape))
        [read] = self.sources(x, index)
        offset, strides = buffers[source].address(read.index), []
        for own in index:
            stride, offset = split_multiple(offset, own) if own != 0 else (0, offset)
            strides.append(stride)
        if not all(map(self.indexing.is_size, symbols_of(offset, *strides))):
            return None
        order = self.source_order(x, buffers)
        return Buffer(buffers[source].storage, shape, tuple(strides), order, offset)

    def anchor_order(self, order: Order) -> Order:
        """An order of the results' axes as one of the anchor's axes."""
        places = [-1 if cut.follower is None else order.index(cut.follower) for cut in self.crop]
        return tuple(sorted(range(len(places)), key=places.__getitem__))

    def result_order(self, anchor_order: Order) -> Order:
        """An order of the anchor's axes as one of the results' axes."""
        followers = [axis for dim in anchor_order if (axis := self.crop[dim][0]) is not None]
        return (*(axis for axis in range(len(self.shape)) if axis not in followers), *followers)


@dataclass(frozen=True)
class Scheduling:
    """A kernel, with the function that is being built for it."""

    kernel: Kernel
    b: Builder
    elements: Elements
    destinations: Sequence[Buffer]
    target: Target

    def write(self, index: Shape) -> None:
        """Computes and stores the kernel's results at `index`."""
        values = [self.elements.at(result, index) for result in self.kernel.results]
        for destination, value in zip(self.destinations, values):
            destination.store(self.b, index, value)

    def anchor_box(self) -> list[Span]:
        kernel = self.kernel
        assert kernel.anchor is not None
        whole = kernel.indexing.shape(kernel.anchor.results[0])
        return [
            Span.of(kernel.shape[axis] if axis is not None else size if is_reduced else 1, start)
            for (axis, start, is_reduced), size in zip(kernel.crop, whole)
        ]

    def anchor_order(self) -> Order:
        """The anchor's axes as they lie in the destination."""
        return self.kernel.anchor_order(self.destinations[0].order)

    def write_from(self, stage: Stage, index: Shape) -> None:
        """Runs the rest of the kernel on the anchor's results at `index`, which `stage` gives."""
        assert self.kernel.anchor is not None
        self.elements.given = {self.kernel.anchor: stage}
        own = {cut.follower: at - cut.start for at, cut in zip(index, self.kernel.crop)}
        self.write(tuple(own.get(axis, 0) for axis in range(len(self.kernel.shape))))

    def finish(
        self, box: Box, stage: Stage, registers: int = 1, barred: Collection[int] = ()
    ) -> None:
        """As `write_from`, for a whole `box`."""
        box = [Span.of(1) if cut.is_reduced else span for span, cut in zip(box, self.kernel.crop)]
        write = partial(self.write_from, stage)
        sweep(self.b, box, self.anchor_order(), write, self.target.lanes(4), registers, barred)
