"""What each op does to complex tensors, in ops on their real and imaginary parts."""

import math
from functools import partial
from typing import Any

from torchloom.base.errors import CompileError
from torchloom.dialects.schemas import SCHEMAS
from torchloom.dialects.shorthands import Ops, converted, filled
from torchloom.frontend.pytorch.importer import fourier
from torchloom.frontend.pytorch.importer.complex_pairs import Complex, multiplied, replaced_where
from torchloom.shape_lib.dtypes import DType
from torchloom.shape_lib.meta import TensorMeta, checked_when_lowered
from torchloom.shape_lib.registry import Registry
from torchloom.shape_lib.rules.elementwise import predicate

# Ops that treat both parts alike: they move, add up or make elements.
_PARTWISE = {
    *("view", "reshape", "_unsafe_view", "flatten.using_ints", "unflatten.int", "unsqueeze"),
    *("squeeze", "squeeze.dim", "squeeze.dims", "permute", "transpose.int", "t", "expand"),
    *("broadcast_to", "_unsafe_index.Tensor", "prims.collapse", "prims.split_dim", "prims.squeeze"),
    *("movedim.int", "movedim.intlist", "slice.Tensor", "select.int", "narrow", "roll", "flip"),
    *("cat", "stack", "split.Tensor", "split_with_sizes", "chunk", "unbind.int", "repeat"),
    *("slice_scatter", "select_scatter", "index_select", "gather", "index.Tensor", "index_put"),
    *("clone", "contiguous", "alias", "detach", "lift_fresh_copy", "copy", "constant_pad_nd"),
    *("_to_copy", "to.dtype", "prims.convert_element_type", "where.self", "masked_fill.Scalar"),
    *("zeros", "zeros_like", "new_zeros", "full", "full_like", "fill.Scalar", "fill.Tensor"),
    *("neg", "sum", "sum.dim_IntList", "mean", "mean.dim", "cumsum"),
}

# Rules that take the op's arguments as they are.
_RULES = Registry(
    {
        "_fft_r2c": fourier.real_to_complex,
        "_fft_c2c": fourier.complex_to_complex,
        "_fft_c2r": fourier.complex_to_real,
        "view_as_complex": lambda ops, x: Complex(0, 1).map(partial(ops, "select.int", x, -1)),
        "angle": lambda ops, z: ops("atan2", z.imag, z.real),
    }
)

# Rules whose two operands, numbers too, are first made complex tensors of the result's precision.
_BINARY = Registry()

# The parameters of partwise ops that hold elements, and not positions or options.
_ELEMENTS = {"self", "other", "a", "tensors", "src", "values", "value", "fill_value"}


def on_parts(ops: Ops, target: str, arguments: list[Any], dtype: DType, is_complex: bool) -> Any:
    """Computes the op on real and imaginary parts of `dtype`. `is_complex` describes its result."""
    if target in _RULES:
        return _RULES[target](ops, *arguments)
    if target in _BINARY:
        operands = (_promoted(ops, x, dtype) for x in arguments[:2])
        return _BINARY[target](ops, *operands, *arguments[2:])
    if target == "einsum" and len(arguments[1]) == 2:
        a, b = (_promoted(ops, x, dtype) for x in arguments[1])
        return multiplied(ops, lambda *pair: ops(target, arguments[0], list(pair), None), a, b)
    if target not in _PARTWISE or not (is_complex or dtype.is_float):
        raise CompileError(f"{target} is not supported on complex numbers")
    pairs = [
        _parts(ops, x) if parameter.name in _ELEMENTS else Complex(x, x)
        for x, parameter in zip(arguments, SCHEMAS[target].parameters)
    ]
    real = ops(target, *(pair.real for pair in pairs))
    if not is_complex:  # A conversion, which drops the imaginary part.
        return real
    imag = ops(target, *(pair.imag for pair in pairs))
    return list(map(Complex, real, imag)) if isinstance(real, list) else Complex(real, imag)


def _parts(ops: Ops, x: Any) -> Complex:
    if isinstance(x, list):
        pairs = [_parts(ops, item) for item in x]
        return Complex([pair.real for pair in pairs], [pair.imag for pair in pairs])
    if isinstance(x, TensorMeta):
        return Complex(x, filled(ops, x.dims, 0, x.dtype))
    return Complex(x.real, x.imag) if isinstance(x, Complex | complex) else Complex(x, 0)


def _promoted(ops: Ops, z: Any, dtype: DType) -> Complex:
    return _parts(ops, z).map(
        lambda x: (
            converted(ops, x, dtype) if isinstance(x, TensorMeta) else filled(ops, [], x, dtype)
        )
    )


def _sum(target: str, ops: Ops, a: Complex, b: Complex, alpha: Any) -> Complex:
    if alpha != 1:
        b = _product("mul.Tensor", ops, b, _promoted(ops, alpha, b.real.dtype))
    return Complex(ops(target, a.real, b.real, 1), ops(target, a.imag, b.imag, 1))


def _product(target: str, ops: Ops, a: Complex, b: Complex) -> Complex:
    return multiplied(ops, partial(ops, target), a, b)


@_RULES("_conj", "_conj_physical", "conj_physical")
def _conjugate(ops: Ops, z: Complex) -> Complex:
    return Complex(z.real, ops("neg", z.imag))


@_RULES("abs")
def _magnitude(ops: Ops, z: Complex) -> Any:
    """Computed from the ratio of the parts, because their squares could overflow."""
    a, b = ops("abs", z.real), ops("abs", z.imag)
    larger = ops("maximum", a, b)
    ratio = ops("div.Tensor", ops("minimum", a, b), larger)
    ratio = replaced_where(ops, ratio, ops("eq.Tensor", a, b), 1)
    stretch = ops("sqrt", ops("add.Scalar", ops("mul.Tensor", ratio, ratio), 1, 1))
    length = ops("mul.Tensor", larger, stretch)
    return replaced_where(ops, length, ops("isinf", ops("fmax", a, b)), math.inf)


@_BINARY("div.Tensor", "div.Scalar")
def _quotient(ops: Ops, a: Complex, b: Complex) -> Complex:
    """Rotates `a` back by the phase of `b`, and divides by the magnitude of `b`."""
    length = _magnitude(ops, b)
    phase, is_zero = b.map(lambda x: ops("div.Tensor", x, length)), ops("eq.Scalar", length, 0)
    cosine = replaced_where(ops, phase.real, is_zero, 1)
    phase = Complex(cosine, replaced_where(ops, phase.imag, is_zero, 0))
    rotated = _product("mul.Tensor", ops, a, _conjugate(ops, phase))
    return rotated.map(lambda x: ops("div.Tensor", x, length))


@_RULES("sgn")
def _direction(ops: Ops, z: Complex) -> Complex:
    is_zero = ops("eq.Scalar", length := _magnitude(ops, z), 0)
    return z.map(lambda x: replaced_where(ops, ops("div.Tensor", x, length), is_zero, 0))


@_RULES("view_as_real")
def _side_by_side(ops: Ops, z: Complex) -> Any:
    return ops("cat", [ops("unsqueeze", x, -1) for x in (z.real, z.imag)], -1)


@_RULES("complex")
def _from_parts(ops: Ops, real: Any, imag: Any) -> Complex:
    with checked_when_lowered():  # By `expand`.
        shape = list(predicate(real, imag).dims)
    return Complex(real, imag).map(lambda x: ops("expand", x, shape, False))


@_RULES("polar")
def _polar(ops: Ops, length: Any, angle: Any) -> Complex:
    return Complex("cos", "sin").map(lambda wave: ops("mul.Tensor", length, ops(wave, angle)))


@_RULES("exp")
def _exponential(ops: Ops, z: Complex) -> Complex:
    return _polar(ops, ops("exp", z.real), z.imag)


for _kind in ("Tensor", "Scalar"):
    _BINARY[f"add.{_kind}"] = partial(_sum, "add.Tensor")
    _BINARY[f"sub.{_kind}"] = partial(_sum, "sub.Tensor")
    _BINARY[f"rsub.{_kind}"] = lambda ops, a, b, alpha: _sum("sub.Tensor", ops, b, a, alpha)
    _BINARY[f"mul.{_kind}"] = partial(_product, "mul.Tensor")
_BINARY.update({name: partial(_product, name) for name in ("matmul", "mm", "bmm")})

COMPLEX_OPS = {*_PARTWISE, *_RULES, *_BINARY, "einsum"}
