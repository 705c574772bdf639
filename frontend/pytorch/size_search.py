"""Tries export's conditions on thousands of sizes at once, to find some that take another branch.

Nothing relies on what it finds or misses: a program checks the conditions of each trace itself.
"""

from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import reduce
from typing import Any

import numpy as np
import sympy
from numpy.typing import NDArray

from torchloom.frontend.pytorch.size_expressions import UnknownTermError

Limits = tuple[float, float]

_SWEEP = np.arange(2049)
_RANDOM_POINTS = 4096


def _folded(operation: Any) -> Callable[..., Any]:
    return lambda *operands: reduce(operation, operands)


def _piecewise(*pairs: Any) -> Any:
    result: Any = np.nan
    for value, condition in reversed(pairs):
        result = np.where(condition, value, result)
    return result


# By the name of SymPy's class. Integers are held as floats, so that nothing overflows or raises.
_OPERATIONS: dict[str, Callable[..., Any]] = {
    name: operation  # type: ignore[misc]
    for names, operation in {
        "Or": _folded(np.logical_or),
        "And": _folded(np.logical_and),
        "Not": np.logical_not,
        "Equality": np.equal,
        "Unequality": np.not_equal,
        "StrictLessThan": np.less,
        "LessThan": np.less_equal,
        "StrictGreaterThan": np.greater,
        "GreaterThan": np.greater_equal,
        "Add": _folded(np.add),
        "Mul": _folded(np.multiply),
        "Min": _folded(np.minimum),
        "Max": _folded(np.maximum),
        "IntTrueDiv FloatTrueDiv": np.divide,
        "FloorDiv CleanDiv": np.floor_divide,
        "Mod PythonMod": np.mod,
        "Pow PowByNatural FloatPow": np.power,
        "OpaqueUnaryFn_sqrt": np.sqrt,
        "Abs": np.abs,
        "TruncToInt": np.trunc,
        "FloorToInt floor": np.floor,
        "CeilToInt ceiling": np.ceil,
        "RoundToInt": np.rint,
        "ToFloat Identity": lambda x: x,
        "ExprCondPair": lambda *pair: pair,
        "Piecewise": _piecewise,
        "BooleanTrue": lambda: True,
        "BooleanFalse": lambda: False,
    }.items()
    for name in names.split()
}


class Space:
    """Values for the symbols of `start`, those nearest to it first.

    They vary alone, together and at random, and meet each number that the `conditions` mention.
    """

    def __init__(
        self, start: Mapping[Any, int], limits: Mapping[Any, Limits], conditions: Sequence[Any]
    ) -> None:
        self._symbols = sorted(start, key=str)
        origin = np.array([start[symbol] for symbol in self._symbols], float)
        names = [{str(symbol) for symbol in x.free_symbols} for x in conditions]
        groups = [[str(symbol) in group for symbol in self._symbols] for group in names]
        numbers = {abs(int(n)) for x in conditions for n in x.atoms(sympy.Integer)}
        points = _points(origin, np.array(groups, bool), sorted(numbers))
        low, high = np.array([limits[symbol] for symbol in self._symbols], float).T
        points = points[((low <= points) & (points <= high)).all(1)]
        distances = np.abs(np.log((points + 1) / (origin + 1))).sum(1)
        order = np.argsort(distances, kind="stable")
        self.points, self.distances = points[order], distances[order]
        self._columns = dict(zip(map(str, self._symbols), self.points.T))
        self._values: dict[Any, Any] = {}

    def point(self, row: int) -> dict[Any, int]:
        return dict(zip(self._symbols, map(int, self.points[row])))

    def value_at(self, tree: Any, row: int) -> Any:
        return np.broadcast_to(self.values(tree), len(self.points))[row]

    def can_compute(self, tree: Any) -> bool:
        try:
            self.values(tree)
        except UnknownTermError:
            return False
        return True

    def satisfying(self, conditions: Iterable[Any]) -> NDArray[np.bool_]:
        """For each point, whether all the conditions hold that we can compute."""
        holding = np.ones(len(self.points), bool)
        for condition in filter(self.can_compute, conditions):
            holding &= self.values(condition)
        return holding

    def values(self, tree: Any) -> Any:
        """A symbol goes by its name, whether or not it is taken to be positive."""
        if tree.is_Number:
            return np.float64(tree)
        if tree.is_Symbol and tree.name in self._columns:
            return self._columns[tree.name]
        if (operation := _OPERATIONS.get(type(tree).__name__)) is None:
            raise UnknownTermError(str(tree))
        if tree not in self._values:
            with np.errstate(all="ignore"):
                self._values[tree] = operation(*map(self.values, tree.args))
        return self._values[tree]


def _points(origin: NDArray[Any], groups: NDArray[Any], numbers: Sequence[int]) -> NDArray[Any]:
    """`groups` has a row for each set of symbols that should also take one value together."""
    near = np.add.outer([*numbers, *origin], [-1, 0, 1]).ravel()
    sweep, parts = np.union1d(_SWEEP, near)[:, None], [origin[None]]
    alone, alike = np.eye(len(origin), dtype=bool), np.equal.outer(origin, origin)
    for group in np.unique([*alone, *alike, *groups], axis=0):
        parts.append(np.where(group, sweep, origin))
    rng, shape = np.random.default_rng(0), (_RANDOM_POINTS, len(origin))
    for drawn in (rng.choice(near, shape), np.rint((origin + 2) * 4 ** rng.uniform(-1, 1, shape))):
        parts.append(np.where(rng.random(shape) < 0.75, drawn, origin))
    return np.concatenate(parts)
