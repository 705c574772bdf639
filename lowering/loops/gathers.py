"""Loads a vector whose lanes lie anywhere in a buffer."""

from collections.abc import Hashable

from torchloom.dialects.builtin_types import INDEX, sizes_of
from torchloom.dialects.loom_vectors import GatherRunsOp
from torchloom.lowering.builder.arithmetic import integer_type_for
from torchloom.lowering.builder.control import Builder
from torchloom.lowering.builder.values import Value
from torchloom.shape_lib.dtypes import BOOL, INT32
from torchloom.shape_lib.symbolic import (
    Dim,
    from_terms,
    surely,
    terms,
)

Ends = tuple[Dim, Dim]

_RUNS = {1: (4, 2), 2: (2,), 4: (2,)}  # The lengths to try, by the size of an element.


def gather(b: Builder, storage: Value, address: Dim, ends: Ends | None = None) -> Value:
    """It may also read other elements between the `ends`."""
    may_read_runs = b.mask is None and storage.dtype is not BOOL
    if ends and may_read_runs and (value := _from_runs(b, storage, address, ends)) is not None:
        return value
    lanes = b.lanes_in(address)
    operands = [
        storage,
        *_start_and_offsets(b, storage, address),
        b.constant([True] * lanes, BOOL) if b.mask is None else b.mask,
        b.constant([0] * lanes, storage.dtype),
    ]
    return b.emit("vector.gather", operands, storage.dtype, lanes, depth=b.depth)


def _from_runs(b: Builder, storage: Value, address: Dim, ends: Ends) -> Value | None:
    """Gathers a run of neighbours in each lane. That costs no more, and later reads may need them.

    A warp's taps and a pixel's channels are such neighbours.
    """
    lanes, (first, last) = b.lanes_in(address), ends
    places = [(run, at) for run in _RUNS.get(storage.dtype.size, ()) for at in range(run)]

    def key(run: int, at: int) -> Hashable:
        return "run", storage.ssa, address - at, run

    def is_inside(run: int, at: int) -> bool:
        return surely(address - at >= first, address - at + run - 1 <= last)

    known = (place for place in places if b.has_shared(key(*place)))
    if (place := next(known, None) or next((p for p in places if is_inside(*p)), None)) is None:
        return None
    (run, at), order = place, list(range(lanes))
    if storage.dtype.size == 4 and lanes >= 8:
        # In this order, picking every other element crosses no 128-bit half of a vector.
        order = [n & ~6 | (n & 2) << 1 | (n & 4) >> 1 for n in order]

    def gather_runs() -> Value:
        start, offsets = _start_and_offsets(b, storage, address - at)
        operands = [storage, start, b.shuffle(offsets, offsets, order)]
        return b.emit(GatherRunsOp.name, operands, storage.dtype, lanes * run, depth=b.depth)

    words = b.shared(key(run, at), gather_runs, lambda value: value.depth)
    if run == 4:  # Bytes are mostly widened next, and LLVM folds that into the shift.
        return (b.reinterpreted(words, INT32) >> 8 * at).to(storage.dtype)
    return b.shuffle(words, words, [n * run + at for n in order])


def _start_and_offsets(b: Builder, storage: Value, address: Dim) -> list[Value]:
    varying = from_terms({m: c for m, c in terms(address).items() if b.lanes_in(*m) > 1})
    # Within a small buffer an offset is small, whatever else is known of it.
    [size] = sizes_of(storage.ssa.type)
    offsets = (size, address - varying) if size is not None and size < 2**30 else (varying,)
    offset_type = integer_type_for(*(2 * offset for offset in offsets))
    return [b.value(address - varying, INDEX), b.value(varying, offset_type)]
