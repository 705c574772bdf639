"""Looks up a vector in a table of 256 bytes, by shuffles. A gather takes several times as long."""

from collections.abc import Callable, Sequence

from torchloom.base.target import Target
from torchloom.lowering.llvm.writer import FunctionWriter, Operand, Type, literal

TABLE_BYTES = 256

Lookup = Callable[[FunctionWriter, Operand, Operand], Operand]


def looked_up(
    w: FunctionWriter, target: Target, table: Operand, indices: Operand
) -> Operand | None:
    """None if the target has no instructions for that, or if the `indices` are too few."""
    ways: dict[str, tuple[Lookup, Type]] = {
        "avx512f": (_by_words, Type("i32", 16)),
        "avx2": (_by_sixteens, Type("i8", 32)),
        "aarch64": (_by_quarters, Type("i8", 16)),
    }
    for need, (lookup, type_) in ways.items():
        if need in (*target.features, target.architecture) and indices.type.lanes >= type_.lanes:
            if indices.type.element != type_.element:
                indices = w.cast("trunc", indices, type_.element)
            return w.joined([lookup(w, table, part) for part in w.split(indices, type_.lanes)])
    return None


def _pieces(w: FunctionWriter, table: Operand, type_: Type, size: int) -> list[Operand]:
    """The table as vectors of `size` bytes."""
    pointers = (w.offset(table, "i8", start) for start in range(0, TABLE_BYTES, size))
    return [w.let(type_, f"load {type_}, {pointer}, align 1") for pointer in pointers]


def _chosen(w: FunctionWriter, indices: Operand, candidates: Sequence[Operand]) -> Operand:
    """Each candidate is from one of equal parts of the table. The indices' top bits say which."""
    while len(candidates) > 1:
        is_odd = w.binary("icmp ne", w.binary("and", indices, TABLE_BYTES // len(candidates)), 0)
        candidates = [w.select(is_odd, b, a) for a, b in zip(candidates[::2], candidates[1::2])]
    return candidates[0]


def _by_words(w: FunctionWriter, table: Operand, indices: Operand) -> Operand:
    """Picks the word that holds each byte, out of two vectors at a time."""
    a, b, c, d = _pieces(w, table, indices.type, 64)
    name, places = "llvm.x86.avx512.vpermi2var.d.512", w.binary("lshr", indices, 2)
    halves = [w.external(indices.type, name, x, places, y) for x, y in ((a, b), (c, d))]
    words = _chosen(w, indices, halves)
    return w.cast("trunc", w.intrinsic("fshr", words, words, w.binary("shl", indices, 3)), "i8")


def _by_sixteens(w: FunctionWriter, table: Operand, indices: Operand) -> Operand:
    places, rows = w.binary("and", indices, 15), _pieces(w, table, Type("i8", 16), 16)
    name = "llvm.x86.avx2.pshuf.b"
    return _chosen(
        w, indices, [w.external(places.type, name, w.joined([x, x]), places) for x in rows]
    )


def _by_quarters(w: FunctionWriter, table: Operand, indices: Operand) -> Operand:
    """`tbx` leaves a lane as it is if its index is beyond the four vectors."""
    rows, found = _pieces(w, table, indices.type, 16), literal(indices.type, 0)
    for n in range(0, len(rows), 4):
        places = w.binary("sub", indices, 16 * n)
        found = w.external(
            found.type, "llvm.aarch64.neon.tbx4.v16i8", found, *rows[n : n + 4], places
        )
    return found
