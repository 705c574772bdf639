"""Winograd's convolution: along an axis, a window of r taps on m outputs in m + r - 1 products.

The outputs are `A ((G g G') * (B d B')) A'` for filter g and inputs d. The matrices evaluate and
interpolate polynomials at a few points, and at infinity.
"""

from functools import cache
from typing import Any, NamedTuple

import numpy as np
from numpy.polynomial import polynomial
from numpy.typing import NDArray

# By the side of a patch, m + r - 1. Points near 1 and their opposites keep the coefficients, and so
# the rounding errors, small.
POINTS = {1: (), 4: (0, 1, -1), 6: (0, 0.625, -0.625, 1.5, -1.5), 8: (0, 1, -1, 0.5, -0.5, 2, -2)}
EXACT_SIDE = 4
"""With this side, B, A and 2 G are integers. So bytes can be convolved exactly, in 16 bits."""


class Transforms(NamedTuple):
    filter: NDArray[Any]  # G
    input: NDArray[Any]  # B
    output: NDArray[Any]  # A


@cache
def transforms(side: int, taps: int) -> Transforms:
    points = np.array(POINTS[side], float)

    def evaluation(coefficients: int) -> NDArray[Any]:
        return np.vstack(
            [polynomial.polyvander(points, coefficients - 1), np.eye(coefficients)[-1]]
        )

    bases = [polynomial.polyfromroots(np.delete(points, n)) for n in range(len(points))]
    scales = [*(polynomial.polyval(point, base) for point, base in zip(points, bases)), 1]
    rows = [*(np.append(base, 0) for base in bases), polynomial.polyfromroots(points)]
    return Transforms(
        evaluation(taps) / np.array(scales)[:, None], np.array(rows), evaluation(side - taps + 1).T
    )
