"""One kernel on its way to loops: what a schedule is given."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property

from xdsl.ir import Operation, SSAValue

from torchloom.dialects.indexing import Crop, Indexing, Read, as_crop, producer
from torchloom.dialects.kernels import is_anchor
from torchloom.lowering.builder.control import Builder
from torchloom.lowering.builder.values import Value
from torchloom.lowering.loops.elements import Elements
from torchloom.lowering.loops.memory import Buffer
from torchloom.lowering.loops.tiling import Span
from torchloom.lowering.target import Target
from torchloom.shape_lib.indices import Order, Shape
from torchloom.shape_lib.symbolic import index_below, symbols_of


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
    def anchor(self) -> Operation | None:
        return next(filter(is_anchor, self.ops), None)

    @cached_property
    def index(self) -> Shape:
        return tuple(map(index_below, self.shape))

    def sources(self, x: SSAValue, index: Shape) -> list[Read]:
        """What `x[index]` reads from memory, or from the anchor."""
        return self.indexing.sources(Read(x, index), self.ops)

    @cached_property
    def crop(self) -> Crop:
        """Which box of the anchor's results is needed, and how the results' axes map to it."""
        reads = self.sources(self.results[0], self.index)
        read = next(read for read in reads if producer(read.tensor) is self.anchor)
        crop = as_crop(read, self.index, lambda symbol: symbol not in self.index)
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
            places.append(max(followed, default=guess))
        return tuple(sorted(range(len(index)), key=places.__getitem__))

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
        shape = self.kernel.shape
        return [
            Span.of(1 if axis is None else shape[axis], start) for axis, start in self.kernel.crop
        ]

    def anchor_order(self) -> Order:
        """The anchor's axes as they lie in the destination."""
        order, crop = self.destinations[0].order, self.kernel.crop
        places = [-1 if axis is None else order.index(axis) for axis, _ in crop]
        return tuple(sorted(range(len(crop)), key=places.__getitem__))

    def finish(self, index: Shape, values: Sequence[Value]) -> None:
        """Takes the anchor's results at its `index` through the rest of the kernel."""
        assert self.kernel.anchor is not None
        own = {axis: at - start for at, (axis, start) in zip(index, self.kernel.crop)}
        self.elements.given = dict(zip(self.kernel.anchor.results, values))
        self.write(tuple(own.get(axis, 0) for axis in range(len(self.kernel.shape))))
        self.elements.given = {}
