"""The innermost loops of a convolution: a few rows times one block of filters, in registers."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from xdsl.dialects.builtin import UnitAttr
from xdsl.ir import SSAValue

from torchloom.base.target import CACHE_LINE_BYTES
from torchloom.dialects.builtin_types import dtype_of
from torchloom.dialects.loom import ConvolutionOp
from torchloom.dialects.loom_vectors import DotOp
from torchloom.dialects.plans import Direct
from torchloom.lowering.builder.control import Builder
from torchloom.lowering.builder.values import Value
from torchloom.lowering.loops.memory import allocate, load, prefetch, reload, store
from torchloom.lowering.loops.schedule import KernelBody
from torchloom.shape_lib.indices import Shape, unravel
from torchloom.shape_lib.symbolic import (
    Dim,
    ceil_div,
    choose,
    equal,
    maximum,
    minimum,
    product,
    surely,
    total,
)

Step = Callable[[Shape, Sequence[Value]], list[Value]]
Sums = Callable[[Dim, Dim, Value], None]
"""Takes the sums of a row, at a vector of columns."""


@dataclass(frozen=True)
class StoredSums:
    """A buffer that keeps the sums from one slice of channels to the next."""

    b: Builder
    storage: Value
    row_address: Callable[[Dim], Dim]

    def load(self, row: Dim, column: Dim) -> Value:
        return load(self.b, self.storage, self.row_address(row) + column)

    def __call__(self, row: Dim, column: Dim, value: Value) -> None:
        store(self.b, self.storage, self.row_address(row) + column, value)


@dataclass(frozen=True)
class Excess:
    """Further inputs, which are laid out as the others. Only `count` runs have any."""

    inputs: Value
    count: Dim
    run: Callable[[Dim], Dim]


@dataclass(frozen=True)
class Rows:
    """The rows of a matrix in memory: pixels, or Winograd's patches.

    There is room for `count` to be rounded up to the number that are taken `at_once`.
    """

    count: Dim
    limit: Dim  # the count in the largest tile
    at_once: int
    inputs: Value
    input_address: Callable[[Dim], Dim]
    sums: Sums
    tap_strides: Shape = ()
    excess: Excess | None = None


@dataclass(frozen=True)
class Panel:
    """One block of filters: the part of `weights` at `index`, as [*taps, channel, filter]."""

    weights: SSAValue
    index: Shape
    following: Shape  # the index of the panel that is needed next


def multiply(body: KernelBody, plan: Direct, rows: Rows, panel: Panel, width: int) -> None:
    """Hands on each row's sums for the first `width` filters of `panel`.

    All rows go through one slice of the channels before any goes through the next. So a slice's
    weights stay in the cache, and meanwhile those of the next slice are fetched.
    """
    b, op, stored = body.b, body.kernel.anchor, body.elements.buffers.get(panel.weights)
    assert isinstance(op, ConvolutionOp)
    # For `loom.dot`, each of the `channels` here stands for a `run` of them.
    dtype, run, in_run = dtype_of(op.result.type), op.depth, [0] * (op.depth > 1)
    shape = body.kernel.indexing.shape(panel.weights)
    *taps, channels, block = shape[len(panel.index) : len(shape) - len(in_run)]
    is_sliced = plan.channels and not surely(channels <= plan.channels)
    depth = plan.channels if is_sliced else channels
    slices = maximum(ceil_div(channels, depth), 1) if is_sliced else 1  # No channels give zeros.
    # Where the channels of neighbouring taps are adjacent, one loop runs through them all.
    joined = 0 if is_sliced else int(bool(taps) and rows.tap_strides[-1] == channels * run)
    taps, inner = taps[: len(taps) - joined], taps[len(taps) - joined :]
    columns, line = _vectors(b, width), CACHE_LINE_BYTES // dtype_of(panel.weights.type).size
    pace = ceil_div(block * run, ceil_div(rows.limit, rows.at_once))

    def weights_at(at: Shape, column: Dim) -> Value:
        if run == 1:
            return body.elements.at(panel.weights, (*at, column)).to(dtype)
        lanes = b.lanes_in(column)
        filter_, channel = unravel(b.lane(lanes * run), (lanes, run))
        index = (*at, column - b.lane(lanes) + filter_, channel)
        return b.broadcast(body.elements.at(panel.weights, index), lanes * run)

    def accumulated(weights: Value, x: Value, sums: Value) -> Value:
        if run == 1:
            return b.multiply_add(weights, x, sums)
        are_set = {"pairs_fit": op.pairs_fit or rows.excess, "unsigned": op.unsigned}
        marks: dict[str, Any] = {name: UnitAttr() for name in are_set if are_set[name] and run == 4}
        return b.emit(DotOp.name, [sums, x, weights], dtype, sums.lanes, **marks)

    def add_products(
        at: Shape, storage: Value, addresses: Sequence[Dim], sums: Sequence[Value]
    ) -> list[Value]:
        """For the tap and the channel `at`, whose inputs are at an address for each row."""
        weights = [weights_at((*panel.index, *at), column) for column in columns]
        inputs = (load(b, storage, address + b.lane(run)) for address in addresses)
        pairs = ((weight, x) for x in inputs for weight in weights)
        return [accumulated(*pair, old) for pair, old in zip(pairs, sums)]

    def shift_of(tap: Shape) -> Dim:
        return total(k * stride for k, stride in zip(tap, rows.tap_strides))

    def zeros(count: int) -> list[Value]:
        return [b.broadcast(b.constant(0, dtype), b.lanes_in(c)) for c in columns] * count

    def excess_sums(excess: Excess, own: Sequence[Dim]) -> list[Value]:
        """One row at a time. With a second loop over all rows' sums, LLVM would spill them."""
        storage = allocate(b, [len(own) * width], dtype)
        for k in b.each(len(own)):
            origin = rows.input_address(own[0] + k)

            def add_run(n: Dim, *initial: Value) -> list[Value]:
                channel = excess.run(n)

                def add_tap(tap: Shape, sums: Sequence[Value]) -> list[Value]:
                    address = origin + shift_of(tap) + channel * run
                    return add_products((*tap, channel), excess.inputs, [address], sums)

                return over_taps(b, (*taps, *inner), initial, add_tap)

            for column, value in zip(columns, b.fold(excess.count, zeros(1), add_run)):
                store(b, storage, k * width + column, value)
        addresses = (k * width + column for k in range(len(own)) for column in columns)
        return [reload(b, storage, address) for address in addresses]

    def first_sums(own: Sequence[Dim]) -> list[Value]:
        if (excess := rows.excess) is None:
            return zeros(len(own))
        return b.branch(excess.count > 0, lambda: excess_sums(excess, own), lambda: zeros(len(own)))

    def add_slice(n: Dim) -> list[Value]:
        first, is_last = n * depth, equal(n, slices - 1)
        is_full = not is_sliced or (channels % depth == 0 and surely(channels > 0))
        size = depth if is_full else minimum(depth, channels - first)
        length = size * product(inner)

        def fetch_ahead(tap: Shape, progress: Dim) -> None:
            if stored is None or not plan.prefetches:
                return
            tap = (*tap, *[0] * joined)
            within_panel = stored.address((*panel.index, *tap, first + depth, 0, *in_run))
            following = stored.address((*panel.following, *tap, 0, 0, *in_run))
            start = choose(is_last, following, within_panel)
            for k in range(plan.prefetches):
                prefetch(b, stored.storage, start + progress * pace + k * line)

        for step in b.each(ceil_div(rows.count, rows.at_once)):
            own = [step * rows.at_once + k for k in range(rows.at_once)]
            origins = [rows.input_address(row) + first * run for row in own]
            places = [(row, column) for row in own for column in columns]

            def add_tap(tap: Shape, initial: Sequence[Value]) -> list[Value]:
                def add_channel(c: Dim, *sums: Value) -> list[Value]:
                    fetch_ahead(tap, step * length + c)
                    at = (*tap, *unravel(first + c, (*inner, channels)))
                    addresses = [origin + shift_of(tap) + c * run for origin in origins]
                    return add_products(at, rows.inputs, addresses, sums)

                return b.fold(length, initial, add_channel)

            def resumed() -> list[Value]:
                assert isinstance(rows.sums, StoredSums)
                return [rows.sums.load(*at) for at in places]

            initial = b.branch(equal(n, 0), lambda: first_sums(own), resumed)
            for at, value in zip(places, over_taps(b, taps, initial, add_tap)):
                rows.sums(*at, value)
        return []

    b.fold(slices, [], add_slice)


def _vectors(b: Builder, width: int) -> list[Dim]:
    """The indices below `width`, in the fewest vectors of 2**n lanes."""
    sizes = [1 << n for n in reversed(range(width.bit_length())) if width >> n & 1]
    return [sum(sizes[:n]) + b.lane(size) for n, size in enumerate(sizes)]


def over_taps(
    b: Builder, counts: Sequence[Dim], initial: Sequence[Value], step: Step, taps: Shape = ()
) -> list[Value]:
    if not counts:
        return step(taps, initial)
    return b.fold(
        counts[0], initial, lambda k, *sums: over_taps(b, counts[1:], sums, step, (*taps, k))
    )
