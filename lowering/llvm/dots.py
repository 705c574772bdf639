"""`loom.dot`, by the best instructions that the target has for it."""

from collections.abc import Callable
from functools import partial

from torchloom.base.target import CUDA
from torchloom.dialects.loom_vectors import DotOp
from torchloom.lowering.llvm.instructions import Writer, emits, splat
from torchloom.lowering.llvm.writer import I1, I32, Operand, Type, literal

_FEWEST_LANES = 4  # of the sums in an instruction
_X86_NAMES = {
    "pmaddwd": {4: "sse2.pmadd.wd", 8: "avx2.pmadd.wd", 16: "avx512.pmaddw.d.512"},
    "pmaddubsw": {4: "ssse3.pmadd.ub.sw.128", 8: "avx2.pmadd.ub.sw", 16: "avx512.pmaddubs.w.512"},
    "vpdpbusd": {lanes: f"avx512.vpdpbusd.{32 * lanes}" for lanes in (4, 8, 16)},
}

Dot = Callable[[Writer, Operand, Operand, Operand], Operand]
"""Takes a register of sums, the inputs repeated for each of them, and their weights."""


@emits(DotOp.name)
def dot(w: Writer, op: DotOp, sums: Operand, inputs: Operand, weights: Operand) -> Operand:
    if sums.type == I32:
        return _single(w, sums, inputs, weights)
    lanes, depth = min(sums.type.lanes, w.target.lanes(4)), op.depth
    repeated = splat(w, w.bitcast(inputs, I32), lanes)
    repeated = w.bitcast(repeated, Type(inputs.type.element, lanes * depth))
    method = _method(w, op, lanes)

    parts = zip(w.split(sums, lanes), w.split(weights, lanes * depth))
    return w.joined([method(w, own, repeated, its_weights) for own, its_weights in parts])


def _single(w: Writer, total: Operand, inputs: Operand, weights: Operand) -> Operand:
    if w.target != CUDA:
        products = w.binary("mul", w.cast("zext", inputs, "i32"), w.cast("sext", weights, "i32"))
        return w.binary("add", total, w.external(I32, "llvm.vector.reduce.add.v4i32", products))
    word, pairs = w.bitcast(inputs, I32), w.bitcast(weights, Type("i32", 2))
    for half in range(2):
        operands = w.extract(pairs, half), word, literal(I1, half), total
        total = w.external(I32, "llvm.nvvm.idp2a.s.u", *operands)
    return total


def _method(w: Writer, op: DotOp, lanes: int) -> Dot:
    target, plain = w.target, partial(_plain, "zext" if op.unsigned else "sext")
    if lanes < _FEWEST_LANES:
        return plain
    if op.depth == 2:
        return _pairs_of_halfwords if target.is_x86 else plain
    if target.has_byte_dot and bool(op.unsigned) == target.prefers_unsigned:
        return _vnni if target.is_x86 else _sdot
    is_safe = op.unsigned and op.pairs_fit and target.multiplies_byte_pairs
    return _pairs_of_bytes if is_safe else plain


def _x86(w: Writer, name: str, sums: Operand, result: Type, *operands: Operand) -> Operand:
    return w.external(result, f"llvm.x86.{_X86_NAMES[name][sums.type.lanes]}", *operands)


def _vnni(w: Writer, sums: Operand, inputs: Operand, weights: Operand) -> Operand:
    # Older releases of LLVM take the bytes as words, and newer ones upgrade that form.
    words = (w.bitcast(x, sums.type) for x in (inputs, weights))
    return _x86(w, "vpdpbusd", sums, sums.type, sums, *words)


def _sdot(w: Writer, sums: Operand, inputs: Operand, weights: Operand) -> Operand:
    return w.external(sums.type, "llvm.aarch64.neon.sdot.v4i32.v16i8", sums, weights, inputs)


def _pairs_of_halfwords(w: Writer, sums: Operand, inputs: Operand, weights: Operand) -> Operand:
    wide = weights if weights.type == inputs.type else w.cast("sext", weights, "i16")
    return w.binary("add", sums, _x86(w, "pmaddwd", sums, sums.type, inputs, wide))


def _pairs_of_bytes(w: Writer, sums: Operand, inputs: Operand, weights: Operand) -> Operand:
    """This instruction saturates, unless each pair of products fits 16 bits."""
    pairs = _x86(w, "pmaddubsw", sums, Type("i16", 2 * sums.type.lanes), inputs, weights)
    return _pairs_of_halfwords(w, sums, pairs, literal(pairs.type, 1))


def _plain(widening: str, w: Writer, sums: Operand, inputs: Operand, weights: Operand) -> Operand:
    products = w.binary("mul", w.cast(widening, inputs, "i32"), w.cast("sext", weights, "i32"))
    while (count := products.type.lanes) > sums.type.lanes:
        even, odd = (w.shuffle(products, products, [*range(n, count, 2)]) for n in (0, 1))
        products = w.binary("add", even, odd)
    return w.binary("add", sums, products)
