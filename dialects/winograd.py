"""Winograd's convolution: a 3x3 filter on a tile of m x m outputs in (m + 2)**2 products.

The outputs are `A ((G g G') * (B d B')) A'` for filter g and inputs d. The matrices evaluate and
interpolate polynomials at a few points, and at infinity.
"""

from functools import cache
from typing import Any, NamedTuple

import numpy as np
from numpy.polynomial import polynomial
from numpy.typing import NDArray

# By m. Points near 1 and their opposites keep the coefficients, and so the rounding errors, small.
POINTS = {2: (0, 1, -1), 4: (0, 0.625, -0.625, 1.5, -1.5)}


class Transforms(NamedTuple):
    filter: NDArray[Any]  # G
    input: NDArray[Any]  # B
    output: NDArray[Any]  # A


@cache
def transforms(m: int) -> Transforms:
    points = np.array(POINTS[m], float)

    def evaluation(coefficients: int) -> NDArray[Any]:
        return np.vstack(
            [polynomial.polyvander(points, coefficients - 1), np.eye(coefficients)[-1]]
        )

    bases = [polynomial.polyfromroots(np.delete(points, n)) for n in range(len(points))]
    scales = [*(polynomial.polyval(point, base) for point, base in zip(points, bases)), 1]
    rows = [*(np.append(base, 0) for base in bases), polynomial.polyfromroots(points)]
    return Transforms(evaluation(3) / np.array(scales)[:, None], np.array(rows), evaluation(m).T)
