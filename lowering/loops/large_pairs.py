"""Makes an input safe for the fast multiply of bytes, whatever the weights are.

That multiply adds two neighbouring products in 16 bits, which suffice if the two inputs add up to
at most 256. After a ReLU nearly all do. What the others have beyond that is split off, and is
multiplied in extra steps.
"""

from collections.abc import Callable, Iterator, Sequence
from functools import partial

from torchloom.lowering.builder.control import Builder
from torchloom.lowering.builder.values import Value
from torchloom.lowering.loops.memory import Buffer, allocate, load, reload, store
from torchloom.lowering.loops.products import Excess, over_taps
from torchloom.lowering.loops.tiling import Box, scratch
from torchloom.shape_lib.dtypes import INT8, INT16, INT32, UINT16
from torchloom.shape_lib.indices import Order, Shape
from torchloom.shape_lib.symbolic import Dim, ceil_div, constant, minimum

_LARGEST_PAIR = 2**15 // 128
_RUN = 4


def split_large_pairs(
    b: Builder, x: Buffer, box: Box, order: Order, most_lanes: int
) -> tuple[Buffer, Excess]:
    """Two parts that add up to the `box` of `x`. The last axis in `order` has the channels."""
    *dims, split = order
    channels = constant(box[split].size)
    lanes = min(most_lanes, 1 << channels.bit_length() - 1)
    kept, excess = (scratch(b, box, order, INT8, lanes) for _ in range(2))
    seen = allocate(b, [channels // 2], INT16)  # For each pair, 0 unless any pixel has an excess.

    def vectors() -> Iterator[Dim]:
        return (minimum(n * lanes, channels - lanes) for n in b.each(ceil_div(channels, lanes)))

    def for_each_pixel(visit: Callable[[Callable[[Dim], Shape]], None]) -> None:
        """`visit` gets the pixel's index as a function of the channel."""

        def step(offsets: Shape, _: Sequence[Value]) -> list[Value]:
            def index(channel: Dim) -> Shape:
                along = dict(zip(order, (*offsets, channel)))
                return tuple(span.start + along[dim] for dim, span in enumerate(box))

            visit(index)
            return []

        over_taps(b, [box[dim].size for dim in dims], [], step)

    def keep(index: Callable[[Dim], Shape]) -> None:
        for first in vectors():
            own, place = index(first + b.lane(lanes)), first // 2 + b.lane(lanes // 2)
            pairs = b.reinterpreted(x.load(b, own), INT16).to(UINT16)
            beyond = ((pairs & 255) + (pairs >> 8)).maximum(_LARGEST_PAIR) - _LARGEST_PAIR
            # Each of the two bytes is larger than that, so nothing is borrowed.
            kept.store(b, own, b.reinterpreted(pairs - beyond, INT8))
            store(b, seen, place, reload(b, seen, place) | beyond.to(INT16))

    def subtract(run: Dim, index: Callable[[Dim], Shape]) -> None:
        own = index(run * _RUN + b.lane(_RUN))
        excess.store(b, own, x.load(b, own).to(INT8) - kept.load(b, own))

    for first in vectors():
        store(b, seen, first // 2 + b.lane(lanes // 2), b.constant(0, INT16))
    for_each_pixel(keep)
    count, run = _marked_runs(b, seen, channels // _RUN)
    for n in b.each(count):
        for_each_pixel(partial(subtract, run(n)))
    return kept, Excess(excess.storage, count, run)


def _marked_runs(b: Builder, seen: Value, count: int) -> tuple[Dim, Callable[[Dim], Dim]]:
    """How many of the `count` runs have a pair that is not 0 in `seen`, and which those are."""
    runs = allocate(b, [count], INT32)

    def append(run: Dim, length: Value) -> list[Value]:
        store(b, runs, b.index(length, 0, count - 1), b.value(run, INT32))
        return [length + (load(b, seen, 2 * run) | load(b, seen, 2 * run + 1)).ne(0).to(INT32)]

    [length] = b.fold(count, [b.constant(0, INT32)], append)
    return b.index(length, 0, count), lambda n: b.index(load(b, runs, n), 0, count - 1)
