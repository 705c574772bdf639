"""Buffers, and the cheapest way to load or store a vector at any address."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import reduce
from typing import Any, Self

from xdsl.dialects import memref
from xdsl.dialects.builtin import IntegerAttr, i32

from torchloom.dialects.builtin_types import INDEX, memref_type
from torchloom.dialects.upstream import OPS
from torchloom.lowering.builder.control import Builder
from torchloom.lowering.builder.values import Value
from torchloom.lowering.loops.gathers import gather
from torchloom.shape_lib.dtypes import DType
from torchloom.shape_lib.indices import Order, Shape, replaced, strides_of
from torchloom.shape_lib.symbolic import (
    Dim,
    Sym,
    Symbol,
    Truth,
    all_of,
    equal,
    from_terms,
    product,
    rebuild,
    substitute,
    surely,
    symbols_of,
    terms,
    total,
)


@dataclass(frozen=True)
class Layout:
    """Where a tensor's elements are within flat memory."""

    shape: Shape
    strides: Shape
    order: Order
    offset: Dim

    @staticmethod
    def dense(shape: Shape, order: Order) -> "Layout":
        return Layout(shape, strides_of(shape, order), order, 0)

    def address(self, index: Sequence[Dim]) -> Dim:
        return self.offset + total(
            i * stride for i, stride in zip(index, self.strides, strict=True)
        )

    @property
    def ends(self) -> tuple[Dim, Dim]:
        """The addresses of the first element and of the last."""
        return self.offset, self.address([size - 1 for size in self.shape])

    def part(self, axis: int, start: Dim, size: Dim) -> Self:
        offset = self.offset + start * self.strides[axis]
        return replace(self, shape=replaced(self.shape, axis, size), offset=offset)


@dataclass(frozen=True)
class Buffer(Layout):
    storage: Value  # a memref of one dimension

    @staticmethod
    def within(storage: Value, layout: Layout) -> "Buffer":
        return Buffer(layout.shape, layout.strides, layout.order, layout.offset, storage)

    def load(self, b: Builder, index: Sequence[Dim]) -> Value:
        return load(b, self.storage, self.address(index))

    def reload(self, b: Builder, index: Sequence[Dim]) -> Value:
        return reload(b, self.storage, self.address(index))

    def store(self, b: Builder, index: Sequence[Dim], value: Value) -> None:
        store(b, self.storage, self.address(index), value)


def as_storage(b: Builder, ssa: Any, dtype: DType) -> Value:
    return Value(b, ssa, dtype, 1, b.depth)


def allocate(b: Builder, shape: Sequence[Dim], dtype: DType) -> Value:
    sizes = [b.value(size, INDEX).ssa for size in shape if not isinstance(size, int)]
    return as_storage(
        b, b.add(memref.AllocOp(sizes, [], memref_type(shape, dtype))).results[0], dtype
    )


def allocate_dense(b: Builder, shape: Shape, order: Order, dtype: DType) -> Buffer:
    return Buffer.within(allocate(b, [product(shape)], dtype), Layout.dense(shape, order))


def store(b: Builder, storage: Value, address: Dim, value: Value) -> None:
    lanes = b.lanes_in(address)
    start, value = _start_of_run(b, address, lanes), b.broadcast(value, lanes)
    addresses = _per_lane(b, address, lanes) if start is None else [start]
    for part in _parts(addresses, range(lanes), longest=1) if start is None else [range(lanes)]:
        piece = value if len(part) == lanes else b.part(value, part)
        op = OPS["vector.store" if piece.lanes > 1 else "memref.store"]
        b.add(op.create(operands=[piece.ssa, storage.ssa, b.value(addresses[part[0]], INDEX).ssa]))


def store_all(
    b: Builder, storage: Value, addresses: Sequence[Dim], values: Sequence[Value]
) -> None:
    """Vectors whose lanes alternate in memory, as a pixel's channels do, are interleaved first."""
    count, lanes = len(values), b.lanes_in(*addresses)
    start = _per_lane(b, addresses[0], lanes)[0]
    alternating = [start + n + count * b.lane(lanes) for n in range(count)]
    if min(count, lanes) > 1 and list(addresses) == alternating:
        vectors = [b.broadcast(value, lanes) for value in values]
        picks = [n % count * lanes + n // count for n in range(count * lanes)]
        parts = range(0, count * lanes, lanes)
        values = [b.picked(vectors, picks[first : first + lanes]) for first in parts]
        addresses = [start + first + b.lane(lanes) for first in parts]
    for address, value in zip(addresses, values):
        store(b, storage, address, value)


def prefetch(b: Builder, storage: Value, address: Dim) -> None:
    """Starts to fetch an element into the L2 cache. `address` may be outside the storage."""
    operands, to_l2 = [storage.ssa, b.value(address, INDEX).ssa], IntegerAttr(2, i32)
    b.add(OPS["memref.prefetch"].create(operands=operands, properties={"localityHint": to_l2}))


def load(b: Builder, storage: Value, address: Dim, tensor: Layout | None = None) -> Value:
    """Equal loads in one scope are shared, so the storage must not be written between them.

    If the address is within a `tensor`, other elements of that may be loaded with it.
    """
    lanes = b.lanes_in(address)
    start = _start_of_run(b, address, lanes)
    if start is not None and (lanes == 1 or b.mask is None):
        return _load_run(b, storage, start, lanes)
    if b.is_for_gpu:  # Each lane's load is an instruction anyway.
        return gather(b, storage, address)
    straight, holds = _straightened(b, address, lanes)
    if straight is None:
        return gather(b, storage, address, tensor.ends if tensor else None)
    # Longer shuffles are slow to compile, and come out worse.
    addresses, longest = _per_lane(b, straight, lanes), max(8, 16 // storage.dtype.size)
    parts = [_Runs(addresses[p.start : p.stop]) for p in _parts(addresses, range(lanes), longest)]
    if sum(len(part.starts) for part in parts) > max(lanes // 2, 2):
        return gather(b, storage, address)
    fast: Any = holds
    if b.mask is not None:
        fast = b.all_lanes(b.mask) if holds is True else b.all_lanes(b.mask) & holds
    return b.when(
        fast,
        lambda: b.concatenated([part.load(b, storage) for part in parts]),
        lambda: gather(b, storage, address),
    )


def reload(b: Builder, storage: Value, address: Dim) -> Value:
    """Loads adjacent elements that the loops around it write. Unlike a `load`, it stays in them."""
    lanes = b.lanes_in(address)
    name, start = "vector.load" if lanes > 1 else "memref.load", address - b.lane(lanes)
    return b.emit(name, [storage, b.value(start, INDEX)], storage.dtype, lanes, depth=b.depth)


def _start_of_run(b: Builder, address: Dim, lanes: int) -> Dim | None:
    """The first lane's address, in the usual case that the others plainly follow it."""
    start = address - b.lane(lanes)
    return start if b.lanes_in(start) == 1 else None


def _parts(addresses: Sequence[Dim], lanes: range, longest: int) -> list[range]:
    """Halves `lanes` until each part is adjacent in memory, or has at most `longest` lanes."""

    def is_adjacent(part: range) -> bool:
        return all(addresses[lane] == addresses[part[0]] + n for n, lane in enumerate(part))

    halves = lanes[: len(lanes) // 2], lanes[len(lanes) // 2 :]
    if is_adjacent(lanes) or (len(lanes) <= longest and not all(map(is_adjacent, halves))):
        return [lanes]
    return [part for half in halves for part in _parts(addresses, half, longest)]


def _load_run(b: Builder, storage: Value, address: Dim, lanes: int) -> Value:
    operands = [storage, b.value(address, INDEX)]
    depth = b.outermost([operand.depth for operand in operands], lanes, guarded=True)
    return b.emit(
        "vector.load" if lanes > 1 else "memref.load", operands, storage.dtype, lanes, depth=depth
    )


def _per_lane(b: Builder, x: Dim, lanes: int) -> list[Dim]:
    lane = b.lane(lanes)
    if not isinstance(lane, Symbol):
        return [x]
    varying = from_terms({m: c for m, c in terms(x).items() if lane in symbols_of(*m)})
    uniform = x - varying
    return [uniform + substitute(varying, {lane: n}) for n in range(lanes)]


class _Runs:
    """Covers the lanes' addresses with contiguous loads that reach past none of them."""

    def __init__(self, addresses: Sequence[Dim]) -> None:
        places = [
            (address - (offset := terms(address).get((), 0)), offset) for address in addresses
        ]
        groups: dict[Dim, list[int]] = defaultdict(list)
        for base, offset in places:
            groups[base].append(offset)
        reach = min(len(addresses), *(max(g) - min(g) + 1 for g in groups.values()))
        self.width = 1 << reach.bit_length() - 1
        self.starts: list[Dim] = []
        found: dict[tuple[Dim, int], int] = {}
        for base, offsets in groups.items():
            for offset in sorted(offsets):
                if (base, offset) not in found:
                    start = min(offset, max(offsets) - self.width + 1)
                    for n in range(self.width):
                        found.setdefault((base, start + n), len(self.starts) * self.width + n)
                    self.starts.append(base + start)
        self.picks = [found[place] for place in places]  # into all runs, laid end to end

    def load(self, b: Builder, storage: Value) -> Value:
        lanes = len(self.picks)
        runs = [_load_run(b, storage, start, self.width) for start in self.starts]
        if len(runs) == 1 and (self.width == 1 or self.picks == list(range(lanes))):
            return b.broadcast(runs[0], lanes)
        width = max(self.width, 2)
        runs = [b.broadcast(run, width) for run in runs]
        places = [divmod(pick, self.width) for pick in self.picks]

        def pair(n: int) -> Value:
            picks = [run % 2 * width + at if run // 2 == n else 0 for run, at in places]
            return b.shuffle(runs[2 * n], runs[min(2 * n + 1, len(runs) - 1)], picks)

        def blend(result: Value, n: int) -> Value:
            picks = [lane + lanes * (run // 2 == n) for lane, (run, _) in enumerate(places)]
            return b.shuffle(result, pair(n), picks)

        return reduce(blend, range(1, (len(runs) + 1) // 2), pair(0))


def _straightened(b: Builder, address: Dim, lanes: int) -> tuple[Dim | None, Truth]:
    """An address whose lanes lie in a fixed pattern, and when it is equal to `address`.

    Most vectors of a reshaped or padded row cross no border: all lanes have the same quotient in
    a division, and take the same side of a minimum. Most also start on a multiple of a divisor that
    is shorter than they are. None if the lanes depend on data.
    """
    lane = b.lane(lanes)
    if any(b.lanes_in(symbol) > 1 for symbol in symbols_of(address) - {lane}):
        return None, False
    conditions: list[Truth] = []

    def extremes(x: Dim) -> tuple[Dim, Dim] | None:
        first, *others = _per_lane(b, x, lanes)
        steps = [step for step in (other - first for other in others) if isinstance(step, int)]
        return (
            (first + min(0, *steps), first + max(0, *steps)) if len(steps) == len(others) else None
        )

    def pace(x: Dim) -> tuple[bool, bool]:
        first, *_, last = _per_lane(b, x, lanes)
        return first != last, surely(last > first)

    def straighten(x: Any) -> Any:
        if lane not in symbols_of(x) or symbols_of(x) == {lane}:
            return x
        if x.op == "sum":
            return rebuild(x, straighten)
        if x.op in ("floordiv", "min", "max"):
            left, right = map(straighten, x.args)
            if x.op == "floordiv" and b.lanes_in(right) == 1 and (ends := extremes(left)):
                if (ends[1] - ends[0] < right) is not False:
                    conditions.append(equal(ends[0] // right, ends[1] // right))
                    return ends[0] // right
                if isinstance(right, int):
                    start = (first := _per_lane(b, left, lanes)[0]) - terms(first).get((), 0)
                    conditions.append(equal(start % right, 0))
                    return start // right + (left - start) // right
            if x.op != "floordiv" and (ends := extremes(left - right)):
                # Expect the side that moves with the lanes, or rises: the other is the border.
                is_left = pace(left) >= pace(right)
                conditions.append(ends[1] <= 0 if is_left == (x.op == "min") else ends[0] >= 0)
                return left if is_left else right
        conditions.append(False)
        return 0

    straight = straighten(address) if isinstance(address, Sym) else address
    holds = all_of(*conditions)
    return (None if holds is False else straight), holds
