"""Fourier transforms as matrix products. With static sizes their tables fold into constants."""

import math
from collections.abc import Sequence
from functools import partial
from typing import Any

from torchloom.dialects.shorthands import Ops, converted
from torchloom.frontend.pytorch.importer.complex_pairs import Complex, multiplied, replaced_where
from torchloom.shape_lib.dtypes import FLOAT64, INT64, DType
from torchloom.shape_lib.symbolic import Dim, product, real

# A longer axis is split into two factors, if its length is static and not prime.
_LONGEST_DIRECT = 128


def _numbers(ops: Ops, count: Dim) -> Any:
    return ops("arange.start_step", 0, count, 1, INT64, None, None, None)


def _roots(ops: Ops, rows: Dim, columns: Dim, period: Dim, sign: int, dtype: DType) -> Complex:
    """The table of `exp(sign * 2 pi i * row * column / period)`."""
    steps = ops("mul.Tensor", ops("unsqueeze", _numbers(ops, rows), 1), _numbers(ops, columns))
    steps = converted(ops, ops("remainder.Scalar", steps, period), FLOAT64)
    angles = ops("mul.Scalar", steps, real("div", sign * math.tau, period))
    # The sine of pi must be zero, or a real bin would get a phase.
    is_real = ops("eq.Scalar", ops("mul.Scalar", steps, 2), period)
    sines = replaced_where(ops, ops("sin", angles), is_real, 0)
    return Complex(ops("cos", angles), sines).map(lambda x: converted(ops, x, dtype))


def _swapped(ops: Ops, z: Complex, axis: int = -2) -> Complex:
    order = list(range(len(z.dims)))
    order[axis], order[-1] = order[-1], order[axis]
    return z.map(lambda x: x and ops("permute", x, order))


def _factor(period: Dim) -> int:
    if not isinstance(period, int) or period <= _LONGEST_DIRECT:
        return 1
    return next(n for n in range(math.isqrt(period), 0, -1) if period % n == 0)


def _along_last(ops: Ops, z: Complex, period: Dim, count: Dim, sign: int) -> Complex:
    """The first `count` bins of `z` followed by zeros up to `period`. `z.imag` may be None."""
    *batch, given = z.dims
    roots = partial(_roots, ops, period=period, sign=sign, dtype=z.real.dtype)
    if (rows := _factor(period)) == 1:
        # A GPU may round the factors of a plain product to TF32, but never those of an FFT.
        table, times = roots(given, count), partial(ops, "torchloom.precise_matmul")
        return multiplied(ops, times, z, table) if z.imag else table.map(partial(times, z.real))
    # Cooley-Tukey: view the axis as a matrix, transform its columns, multiply by the twiddle
    # factors, and transform its rows.
    columns = period // rows
    z = z.map(lambda x: x and ops("constant_pad_nd", x, [0, period - given], 0))
    z = z.map(lambda x: x and ops("view", x, [*batch, rows, columns]))
    z = _along_last(ops, _swapped(ops, z), rows, rows, sign)
    z = multiplied(ops, partial(ops, "mul.Tensor"), z, roots(columns, rows))
    z = _swapped(ops, _along_last(ops, _swapped(ops, z), columns, columns, sign))
    return z.map(lambda x: ops("slice.Tensor", ops("view", x, [*batch, period]), -1, 0, count, 1))


def _along(ops: Ops, z: Complex, axis: int, period: Dim, count: Dim, sign: int) -> Complex:
    return _swapped(ops, _along_last(ops, _swapped(ops, z, axis), period, count, sign), axis)


def _normalized(ops: Ops, x: Any, normalization: int, periods: Sequence[Dim]) -> Any:
    divisor = real("sqrt" if normalization == 1 else "float", product(periods))
    return ops("div.Scalar", x, divisor) if normalization else x


def complex_to_complex(
    ops: Ops, z: Complex, axes: Sequence[int], normalization: int, is_forward: bool
) -> Complex:
    for axis in axes:
        z = _along(ops, z, axis, z.dims[axis], z.dims[axis], -1 if is_forward else 1)
    return z.map(lambda x: _normalized(ops, x, normalization, [z.dims[axis] for axis in axes]))


def real_to_complex(
    ops: Ops, x: Any, axes: Sequence[int], normalization: int, is_one_sided: bool
) -> Complex:
    periods = [x.dims[axis] for axis in axes]
    count = periods[-1] // 2 + 1 if is_one_sided else periods[-1]
    z = _along(ops, Complex(x, None), axes[-1], periods[-1], count, -1)
    z = complex_to_complex(ops, z, axes[:-1], 0, True)
    return z.map(lambda part: _normalized(ops, part, normalization, periods))


def complex_to_real(
    ops: Ops, z: Complex, axes: Sequence[int], normalization: int, period: Dim
) -> Any:
    *others, last = axes
    periods, count = [*(z.dims[axis] for axis in others), period], period // 2 + 1
    z = z.map(lambda x: ops("slice.Tensor", x, last, 0, count, 1))
    z = _swapped(ops, complex_to_complex(ops, z, others, 0, False), last)
    # Each bin counts twice, for its mirror image, except those that are their own mirror image.
    has_mirror = ops("remainder.Scalar", ops("mul.Scalar", _numbers(ops, count), 2), period)
    weights = ops("add.Scalar", ops("sign", has_mirror), 1, 1)
    z = _along_last(ops, z.map(lambda x: ops("mul.Tensor", x, weights)), period, period, 1)
    return _normalized(ops, _swapped(ops, z, last).real, normalization, periods)
