"""The arith, math and vector ops that touch no memory."""

import math
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
from xdsl.dialects.builtin import DenseIntOrFPElementsAttr, VectorType
from xdsl.ir import Operation

from torchloom.dialects.builtin_types import array_of, dtype_of, lanes_of
from torchloom.dialects.upstream import predicate_of
from torchloom.interpreter.core import Array, Frame, InterpreterError, Shaped, executes


def _unsigned(x: Array) -> Array:
    return x.view(f"u{x.itemsize}")


def _as_unsigned(function: Callable[..., Array]) -> Callable[..., Array]:
    return lambda *operands: function(*map(_unsigned, operands)).view(operands[0].dtype)


def _divisor(x: Array) -> Array:
    """Replaces zero by one, because a division may be hoisted out of the check that guarded it."""
    return np.where(x == 0, x.dtype.type(1), x)


def _split(x: Array) -> tuple[Array, Array]:
    high = x * (2**27 + 1) - (x * (2**27 + 1) - x)
    return high, x - high


def _fma(a: Array, b: Array, c: Array) -> Any:
    """`a * b + c` with one rounding, which NumPy lacks.

    A float32 product is exact in float64. A float64 product is exact as the sum of two floats.
    """
    if a.dtype != np.float64:
        return (a.astype(np.float64) * b + c).astype(a.dtype)
    product, (a1, a2), (b1, b2) = a * b, _split(a), _split(b)
    total = product + c
    part = total - product
    error = ((a1 * b1 - product) + a1 * b2 + a2 * b1 + a2 * b2) + (
        (product - (total - part)) + (c - part)
    )
    return np.where(np.isfinite(error), total + error, total)


_SAME_NAME = "floor ceil trunc sqrt copysign exp exp2 expm1 log log2 log10 log1p"
_TRIGONOMETRIC = [
    f"{a}{name}{h}" for name in ("sin", "cos", "tan") for a in ("", "a") for h in ("", "h")
]
_LANEWISE: dict[str, Callable[..., Array]] = {
    **dict.fromkeys(("arith.addf", "arith.addi"), np.add),
    **dict.fromkeys(("arith.subf", "arith.subi"), np.subtract),
    **dict.fromkeys(("arith.mulf", "arith.muli"), np.multiply),
    **dict.fromkeys(("arith.minimumf", "arith.minsi"), np.minimum),
    **dict.fromkeys(("arith.maximumf", "arith.maxsi"), np.maximum),
    **dict.fromkeys(("math.absf", "math.absi"), np.abs),
    **{
        f"math.{name}": getattr(np, name)
        for name in (*_SAME_NAME.split(), *_TRIGONOMETRIC, "atan2")
    },
    "arith.divf": np.divide,
    "arith.remf": np.fmod,
    "arith.negf": np.negative,
    "arith.minnumf": np.fmin,
    "arith.maxnumf": np.fmax,
    "arith.minui": _as_unsigned(np.minimum),
    "arith.maxui": _as_unsigned(np.maximum),
    "arith.andi": np.bitwise_and,
    "arith.ori": np.bitwise_or,
    "arith.xori": np.bitwise_xor,
    "arith.shli": np.left_shift,
    "arith.shrsi": np.right_shift,
    "arith.shrui": _as_unsigned(np.right_shift),
    "arith.floordivsi": lambda a, b: a // _divisor(b),
    "arith.divsi": lambda a, b: (a - np.fmod(a, _divisor(b))) // _divisor(b),
    "arith.remsi": lambda a, b: np.fmod(a, _divisor(b)),
    "arith.divui": _as_unsigned(lambda a, b: a // _divisor(b)),
    "arith.remui": _as_unsigned(lambda a, b: a % _divisor(b)),
    "arith.select": np.where,
    "math.roundeven": np.rint,
    "math.round": lambda x: np.where(
        np.abs(x - np.trunc(x)) >= 0.5, np.trunc(x) + np.sign(x), np.trunc(x)
    ),
    "math.rsqrt": lambda x: 1 / np.sqrt(x),
    "math.powf": np.power,
    "math.erf": lambda x: np.vectorize(math.erf, [x.dtype])(x),
    "math.fma": _fma,
    "vector.broadcast": lambda x: x,
}


def _lanewise(
    function: Callable[..., Array], frame: Frame, op: Operation, *operands: Array
) -> Array:
    return function(*operands)


executes.update({name: partial(_lanewise, function) for name, function in _LANEWISE.items()})


@executes("arith.constant")
def constant(frame: Frame, op: Any) -> Array | Shaped:
    if not isinstance(op.value, DenseIntOrFPElementsAttr):
        return np.full((1, 1), op.value.value.data).astype(dtype_of(op.result.type).numpy)
    array = array_of(op.value)
    return array[None] if isinstance(op.result.type, VectorType) else Shaped(array)


_ORDERINGS = {
    "eq": np.equal,
    "ne": np.not_equal,
    "lt": np.less,
    "le": np.less_equal,
    "gt": np.greater,
    "ge": np.greater_equal,
}


@executes("arith.cmpi")
def compare_integers(frame: Frame, op: Operation, a: Array, b: Array) -> Any:
    predicate = predicate_of(op)
    return _ORDERINGS[predicate[-2:]](*(map(_unsigned, (a, b)) if predicate[0] == "u" else (a, b)))


@executes("arith.cmpf")
def compare_floats(frame: Frame, op: Operation, a: Array, b: Array) -> Any:
    predicate, unordered = predicate_of(op), np.isnan(a) | np.isnan(b)
    if ordering := _ORDERINGS.get(predicate[1:]):
        return np.where(unordered, predicate[0] == "u", ordering(a, b))
    return np.where(unordered, predicate in ("uno", "true"), predicate in ("ord", "true"))


@executes(*(f"arith.{name}" for name in ("extsi", "trunci", "index_cast", "sitofp", "fptosi")))
@executes(*(f"arith.{name}" for name in ("extui", "uitofp", "fptoui", "extf", "truncf")))
def cast(frame: Frame, op: Operation, x: Array) -> Array:
    dtype = dtype_of(op.results[0].type).numpy
    if op.name in ("arith.extui", "arith.uitofp"):
        x = _unsigned(x)
    elif op.name == "arith.fptoui":
        x = x.astype(np.uint64)
    elif x.dtype == np.bool_:
        x = -x.astype(np.int8)
    elif x.dtype == np.float64 and op.name == "arith.truncf":
        x = x.astype(np.float32)
    return (x & 1 if dtype == np.bool_ else x).astype(dtype)


@executes("arith.bitcast")
def bitcast(frame: Frame, op: Operation, x: Array) -> Array:
    return x.view(dtype_of(op.results[0].type).numpy)


def _all_lanes(x: Array, op: Operation, rows: int | None = None) -> Array:
    return np.broadcast_to(x, (rows or len(x), lanes_of(op.operands[0].type)))


@executes("vector.shuffle")
def shuffle(frame: Frame, op: Any, a: Array, b: Array) -> Any:
    rows = max(len(a), len(b))
    both = np.concatenate([_all_lanes(a, op, rows), _all_lanes(b, op, rows)], axis=1)
    return both.take(op.mask.get_values(), axis=1)


@executes("loom.permute")
def permute(frame: Frame, op: Any, table: Array, indices: Array) -> Array:
    table, indices = (_all_lanes(x, op, max(len(table), len(indices))) for x in (table, indices))
    group = op.group.value.data
    places = np.arange(table.shape[1]) // group * group + indices.astype(np.int64) % group
    picked = np.take_along_axis(table, places, axis=1)
    return np.where(indices < 0, np.int8(0), picked) if table.itemsize == 1 else picked


@executes("loom.dot")
def dot(frame: Frame, op: Any, sums: Array, inputs: Array, weights: Array) -> Any:
    inputs = (_unsigned(inputs) if op.unsigned else inputs).astype(np.int32)
    weights = np.broadcast_to(weights, (len(weights), lanes_of(op.weights.type)))
    products = inputs[:, None] * weights.reshape(len(weights), -1, op.depth)
    pairs = products[..., ::2] + products[..., 1::2]
    if op.pairs_fit and (pairs != pairs.astype(np.int16)).any():
        raise InterpreterError(op, "has a pair of products that overflows 16 bits")
    return sums + pairs.sum(2, dtype=np.int32)


@executes("vector.bitcast")
def reinterpret_lanes(frame: Frame, op: Operation, x: Array) -> Array:
    return bitcast(frame, op, np.ascontiguousarray(_all_lanes(x, op)))


@executes("vector.extract")
def extract(frame: Frame, op: Any, x: Array) -> Any:
    return _all_lanes(x, op).take(op.static_position.get_values(), axis=1)


@executes("vector.reduction")
def reduction(frame: Frame, op: Any, x: Array) -> Any:
    return {"and": np.bitwise_and, "or": np.bitwise_or}[op.kind.data.value].reduce(
        x, 1, keepdims=True
    )
