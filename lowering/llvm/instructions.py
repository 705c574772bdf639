"""The ops without regions or allocation, each as a few LLVM instructions."""

from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
from xdsl.dialects.builtin import DenseIntOrFPElementsAttr
from xdsl.ir import Operation

from torchloom.base.errors import CompileError
from torchloom.base.target import Target
from torchloom.dialects.builtin_types import array_of, dtype_of, sizes_of
from torchloom.dialects.dataflow import producer
from torchloom.dialects.precision import MAY_UNFUSE
from torchloom.dialects.upstream import integer_property, predicate_of
from torchloom.lowering.llvm import floats
from torchloom.lowering.llvm.byte_tables import TABLE_BYTES, looked_up
from torchloom.lowering.llvm.writer import (
    VOID,
    FunctionWriter,
    Operand,
    Type,
    element_name,
    literal,
    literal_of,
    llvm_type,
)
from torchloom.shape_lib.dtypes import BOOL, FLOAT32, FLOAT64
from torchloom.shape_lib.registry import Registry

emits = Registry()
"""Each entry takes a `Writer`, the op and its operands, and gives its result if it has one."""


class Writer(FunctionWriter):
    """`math_prefix` goes before C's names for math functions, such as `expf`, on this target."""

    def __init__(self, declarations: dict[str, str], target: Target, math_prefix: str = "") -> None:
        super().__init__(declarations)
        self.target, self.math_prefix = target, math_prefix
        self.floored: dict[Operand, Operand] = {}
        """For each `max(x, 0)`, its `x`."""
        self.unrounded: dict[Operand, Operand] = {}
        """For each `roundeven(x)`, its `x`."""
        self.unclamped: dict[Operand, Operand] = {}
        """For each `min(max(x, 0), 255)`, its `x`."""


def _table(function: Callable[..., Operand], dialect: str, **names: str) -> None:
    emits.update({f"{dialect}.{name}": partial(function, how) for name, how in names.items()})


def _result(op: Operation) -> Type:
    return llvm_type(op.results[0].type)


def _flags(op: Operation) -> set[str]:
    return {flag.value for flag in getattr(op.properties.get("fastmath"), "data", ())}


@emits("arith.constant")
def constant(w: Writer, op: Any) -> Operand:
    if isinstance(op.value, DenseIntOrFPElementsAttr):
        return literal_of(_result(op), array_of(op.value))
    return literal_of(
        _result(op), np.array(op.value.value.data).astype(dtype_of(op.result.type).numpy)
    )


_table(
    lambda opcode, w, op, a, b: w.binary(opcode, a, b),
    "arith",
    **{f"{name}f": f"f{name}" for name in ("add", "sub", "mul", "div")},
    **{f"{name}i": name for name in ("add", "sub", "mul", "and", "or", "xor", "shl")},
    shrsi="ashr",
    shrui="lshr",
)
_table(
    lambda name, w, op, *operands: w.intrinsic(
        name, *operands, flags="nsz " * ("nsz" in _flags(op))
    ),
    "arith",
    minui="umin",
    maxui="umax",
    **{f"{name}f": name for name in ("minimum", "maximum", "minnum", "maxnum")},
)
_table(
    lambda name, w, op, *operands: w.intrinsic(name, *operands),
    "math",
    **{name: name for name in ("floor", "ceil", "round", "trunc", "sqrt", "copysign")},
    absf="fabs",
)


def _library_call(name: str, w: Writer, op: Operation, *operands: Operand) -> Operand:
    scalar = Type(operands[0].type.element)
    name = w.math_prefix + name + "f" * (scalar.element == "float")
    lanes = ([w.extract(x, lane) for x in operands] for lane in range(operands[0].type.lanes))
    return w.assemble([w.external(scalar, name, *arguments) for arguments in lanes])


_table(
    _library_call,
    "math",
    **{
        name: name
        for name in ("exp", "exp2", "expm1", "log", "log2", "log10", "log1p", "erf", "atan2")
    },
    **{
        f"{a}{name}{h}": f"{a}{name}{h}"
        for name in ("sin", "cos", "tan")
        for a in ("", "a")
        for h in ("", "h")
    },
    powf="pow",
)


_table(_library_call, "arith", remf="fmod")  # For a GPU, LLVM's `frem` is not exact.


@emits("arith.minsi", "arith.maxsi")
def signed_extreme(w: Writer, op: Operation, a: Operand, b: Operand) -> Operand:
    result = w.intrinsic(f"s{op.name[6:9]}", a, b)
    if op.name == "arith.maxsi" and b == literal(b.type, 0):
        w.floored[result] = a
    elif op.name == "arith.minsi" and b == literal(b.type, 255) and a in w.floored:
        w.unclamped[result] = w.floored[a]
    # Opaque to loop strength reduction, which would compute a tile's bounds again in every row.
    return w.let(result.type, f"freeze {result}") if result.type.lanes == 1 else result


@emits("math.fma")
def fma(w: Writer, op: Operation, *operands: Operand) -> Operand:
    return w.intrinsic("fmuladd" if MAY_UNFUSE in op.attributes else "fma", *operands)


@emits("math.absi")
def absolute(w: Writer, op: Operation, x: Operand) -> Operand:
    return w.intrinsic("smax", x, w.binary("sub", literal(x.type, 0), x))


@emits("math.rsqrt")
def reciprocal_root(w: Writer, op: Operation, x: Operand) -> Operand:
    return w.binary("fdiv", literal(x.type, 1), w.intrinsic("sqrt", x))


@emits("arith.negf")
def negate(w: Writer, op: Operation, x: Operand) -> Operand:
    return w.let(x.type, f"fneg {x}")


def _divide(opcode: str, w: Writer, op: Operation, a: Operand, b: Operand) -> Operand:
    """Never traps: a division may be hoisted out of the loop or branch that made it safe."""
    traps = w.binary("icmp eq", b, 0)
    if opcode.startswith("s"):
        is_least = w.binary("icmp eq", a, dtype_of(op.results[0].type).lowest)
        traps = w.binary("or", traps, w.binary("and", is_least, w.binary("icmp eq", b, -1)))
    return w.binary(opcode, a, w.select(traps, literal(b.type, 1), b))


_table(_divide, "arith", divsi="sdiv", divui="udiv", remsi="srem", remui="urem")


@emits("arith.floordivsi")
def floor_divide(w: Writer, op: Operation, a: Operand, b: Operand) -> Operand:
    rest = _divide("srem", w, op, a, b)
    rounded_up = w.binary(
        "and", w.binary("icmp ne", rest, 0), w.binary("icmp slt", w.binary("xor", rest, b), 0)
    )
    return w.binary("sub", _divide("sdiv", w, op, a, b), w.cast("zext", rounded_up, a.type.element))


@emits("arith.cmpi", "arith.cmpf")
def compare(w: Writer, op: Operation, a: Operand, b: Operand) -> Operand:
    return w.binary(f"{op.name[-1]}cmp {predicate_of(op)}", a, b)


@emits("arith.select")
def select(w: Writer, op: Operation, *operands: Operand) -> Operand:
    return w.select(*operands)


def _cast(opcode: str, w: Writer, op: Operation, x: Operand) -> Operand:
    result = w.cast(opcode, x, _result(op).element)
    # Out of range gives some number, as in C, and not poison.
    return w.let(result.type, f"freeze {result}") if opcode.startswith("fpto") else result


_table(_cast, "arith", extsi="sext", extui="zext")
_table(_cast, "arith", **{name: name for name in ("sitofp", "uitofp", "fptoui", "bitcast")})


@emits("math.roundeven")
def round_to_even(w: Writer, op: Operation, x: Operand) -> Operand:
    w.unrounded[result := w.intrinsic("roundeven", x)] = x
    return result


@emits("arith.fptosi")
def float_to_integer(w: Writer, op: Operation, x: Operand) -> Operand:
    """x86 rounds to even and converts in one instruction."""
    result = _result(op)
    fits = (x.type.element, result.element) == ("float", "i32") and result.lanes >= 4
    if not (w.target.is_x86 and fits and x in w.unrounded):
        return _cast("fptosi", w, op, x)
    return w.external(result, f"llvm.lrint.{result.mangled}.{x.type.mangled}", w.unrounded[x])


_PACKS = {8: "llvm.x86.avx2.{}", 16: "llvm.x86.avx512.{}.512"}  # by the lanes of a vector


@emits("arith.trunci")
def truncate(w: Writer, op: Operation, x: Operand) -> Operand:
    """Packs four vectors of words into bytes, with one permutation. LLVM's own way takes more."""
    lanes = w.target.vector_bytes // 4
    is_packed = (x.type, _result(op).element) == (Type("i32", 4 * lanes), "i8")
    is_widened = getattr(producer(op.operands[0]), "name", "") in ("arith.extui", "arith.extsi")
    if not is_packed or is_widened or (name := _PACKS.get(lanes)) is None:
        return _cast("trunc", w, op, x)
    # Packs saturate, so a clamp to a byte costs nothing.
    x = w.binary("and", x, 0xFF) if (unclamped := w.unclamped.get(x)) is None else unclamped
    quarters = w.split(x, lanes)
    halves = [
        w.external(Type("i16", 2 * lanes), name.format("packssdw"), *quarters[n : n + 2])
        for n in (0, 2)
    ]
    packed = w.external(_result(op), name.format("packuswb"), *halves)
    words = w.bitcast(packed, Type("i32", lanes))
    # A pack works within each 16 bytes.
    ordered = w.shuffle(
        words, words, [n % (lanes // 4) * 4 + n // (lanes // 4) for n in range(lanes)]
    )
    return w.bitcast(ordered, _result(op))


@emits("arith.index_cast")
def index_cast(w: Writer, op: Operation, x: Operand) -> Operand:
    if x.type == _result(op):
        return x
    return w.cast("trunc" if x.type.element == "i64" else "sext", x, _result(op).element)


@emits("arith.extf", "arith.truncf")
def convert_float(w: Writer, op: Operation, x: Operand) -> Operand:
    source, result = dtype_of(op.operands[0].type), dtype_of(op.results[0].type)
    if source is not FLOAT32:
        x = (
            w.cast("fptrunc", x, "float")
            if source is FLOAT64
            else floats.widen(w, x, source, w.target)
        )
    if result is not FLOAT32:
        x = (
            w.cast("fpext", x, "double")
            if result is FLOAT64
            else floats.narrow(w, x, result, w.target)
        )
    return x


# Vectors


@emits("vector.broadcast")
def broadcast(w: Writer, op: Operation, x: Operand) -> Operand:
    return splat(w, x, _result(op).lanes)


def splat(w: Writer, x: Operand, lanes: int) -> Operand:
    type_ = Type(x.type.element, lanes)
    if not x.text.startswith("%"):
        return Operand(type_, f"splat ({x})")
    first = w.let(type_, f"insertelement {type_} poison, {x}, i64 0")
    return w.shuffle(first, first, [0] * type_.lanes)


@emits("vector.shuffle")
def shuffle(w: Writer, op: Any, a: Operand, b: Operand) -> Operand:
    return w.shuffle(a, b, list(op.mask.get_values()))


# By the element, the lanes and the group: the feature or architecture, and its intrinsic.
_PERMUTES = {
    ("i8", 16, 16): {"ssse3": "x86.ssse3.pshuf.b.128", "aarch64": "aarch64.neon.tbl1.v16i8"},
    ("i8", 32, 16): {"avx2": "x86.avx2.pshuf.b"},
    ("i8", 64, 16): {"avx512bw": "x86.avx512.pshuf.b.512"},
    ("i16", 32, 32): {"avx512bw": "x86.avx512.permvar.hi.512"},
    ("float", 8, 8): {"avx2": "x86.avx2.permps"},
    ("float", 16, 16): {"avx512f": "x86.avx512.permvar.sf.512"},
}


@emits("loom.permute")
def permute(w: Writer, op: Operation, table: Operand, indices: Operand) -> Operand:
    (element, lanes), group = (table.type.element, table.type.lanes), integer_property(op, "group")
    for need, name in _PERMUTES.get((element, lanes, group), {}).items():
        if need in (*w.target.features, w.target.architecture):
            return w.external(table.type, f"llvm.{name}", table, indices)
    if lanes > group:
        halves = [*range(lanes // 2)], [*range(lanes // 2, lanes)]
        first, second = (
            permute(w, op, *(w.shuffle(x, x, half) for x in (table, indices))) for half in halves
        )
        return w.shuffle(first, second, [*range(lanes)])
    places = w.binary("and", indices, lanes - 1)
    extracts = (f"extractelement {table}, {w.extract(places, lane)}" for lane in range(lanes))
    picked = w.assemble([w.let(Type(element), extract) for extract in extracts])
    if element != "i8":
        return picked
    return w.select(w.binary("icmp slt", indices, 0), literal(table.type, 0), picked)


@emits("vector.bitcast")
def reinterpret_lanes(w: Writer, op: Operation, x: Operand) -> Operand:
    return w.bitcast(x, _result(op))


@emits("vector.extract")
def extract(w: Writer, op: Any, x: Operand) -> Operand:
    return w.extract(x, *op.static_position.get_values())


@emits("vector.reduction")
def reduction(w: Writer, op: Any, x: Operand) -> Operand:
    return w.external(_result(op), f"llvm.vector.reduce.{op.kind.data.value}.{x.type.mangled}", x)


# Memory. A bool takes a byte.


def element_address(
    w: Writer, op: Operation, position: int, base: Operand, *index: Operand
) -> tuple[Operand, Type, int]:
    """The pointer, the stored element type, and its alignment."""
    type_ = op.operands[position].type
    dtype, sizes = dtype_of(type_), sizes_of(type_)
    if None in sizes[1:]:
        raise CompileError(f"'{op.name}' needs all but the first size of {type_} to be static")
    element = "i8" if dtype is BOOL else element_name(dtype)
    for axis, i in enumerate(index):
        stride = int(np.prod(sizes[axis + 1 :]))  # type: ignore[arg-type]
        base = w.offset(base, element, i if stride == 1 else w.binary("mul", i, stride))
    return base, Type(element), dtype.size


def from_memory(w: Writer, op: Operation, x: Operand) -> Operand:
    return w.binary("icmp ne", x, 0) if _result(op).element == "i1" else x


@emits("memref.load", "vector.load")
def load(w: Writer, op: Operation, *place: Operand) -> Operand:
    pointer, element, align = element_address(w, op, 0, *place)
    type_ = _result(op).of(element.element)
    return from_memory(w, op, w.let(type_, f"load {type_}, {pointer}, align {align}"))


@emits("memref.store", "vector.store")
def store(w: Writer, op: Operation, x: Operand, *place: Operand) -> None:
    pointer, _, align = element_address(w, op, 1, *place)
    stored = w.cast("zext", x, "i8") if x.type.element == "i1" else x
    w.do(f"store {stored}, {pointer}, align {align}")


@emits("loom.atomic")
def atomic(w: Writer, op: Any, x: Operand, *place: Operand) -> None:
    address, kind = element_address(w, op, 1, *place)[0], op.combiner.data
    w.let(x.type, f"atomicrmw {'add' if kind == 'sum' else kind} {address}, {x} monotonic")


@emits("memref.prefetch")
def prefetch(w: Writer, op: Operation, *place: Operand) -> None:
    reads, is_data = 0, 1
    hints = (
        literal(Type("i32"), n) for n in (reads, integer_property(op, "localityHint"), is_data)
    )
    w.external(VOID, "llvm.prefetch.p0", element_address(w, op, 0, *place)[0], *hints)


@emits("vector.gather")
def gather(w: Writer, op: Operation, *operands: Operand) -> Operand:
    """One load for each lane, which is as fast as the gather instructions of most processors."""
    *place, offsets, mask, otherwise = operands
    base, element, align = element_address(w, op, 0, *place)
    is_table = (element, sizes_of(op.operands[0].type)) == (Type("i8"), (TABLE_BYTES,))
    is_whole = mask == literal(mask.type, 1) and place[1] == literal(place[1].type, 0)
    if is_table and is_whole and (found := looked_up(w, w.target, base, offsets)):
        return from_memory(w, op, found)

    def load_lane(lane: int) -> Operand:
        pointer = w.offset(base, element.element, w.extract(offsets, lane))
        if mask != literal(mask.type, 1):
            w.declarations["idle"] = "@idle = private constant i64 0"
            pointer = w.select(w.extract(mask, lane), pointer, Operand(pointer.type, "@idle"))
        return w.let(element, f"load {element}, {pointer}, align {align}")

    loaded = w.assemble([load_lane(lane) for lane in range(offsets.type.lanes)])
    return w.select(mask, from_memory(w, op, loaded), otherwise)


@emits("loom.gather_runs")
def gather_runs(
    w: Writer, op: Operation, memory: Operand, start: Operand, offsets: Operand
) -> Operand:
    base, element, size = element_address(w, op, 0, memory, start)
    result, lanes = _result(op), range(offsets.type.lanes)
    word = Type(f"i{result.lanes // len(lanes) * size * 8}")
    pointers = (w.offset(base, element.element, w.extract(offsets, lane)) for lane in lanes)
    words = w.assemble([w.let(word, f"load {word}, {at}, align {size}") for at in pointers])
    return w.bitcast(words, result)


@emits("memref.view")
def view(w: Writer, op: Operation, base: Operand, shift: Operand, *sizes: Operand) -> Operand:
    return w.offset(base, "i8", shift)


@emits("memref.reinterpret_cast")
def reinterpret(w: Writer, op: Any, base: Operand, *sizes: Operand) -> Operand:
    if op.static_offsets.get_values() != (0,) or op.static_strides.get_values() != (1,):
        raise CompileError("'memref.reinterpret_cast' may only flatten")
    return base
