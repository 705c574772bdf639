"""What is known of the values that leave a branch, and of those that a loop carries."""

from collections.abc import Callable, Sequence
from typing import Any, TypeVar

from torchloom.shape_lib.meta import TensorMeta, require
from torchloom.shape_lib.symbolic import Cond, Dim, Real, Sym, Symbol, equal, negate

T = TypeVar("T")


def any_number_like(number: Any) -> Any:
    """An unknown of the same kind: an integer, a float or a truth value."""
    symbol = Symbol(low=None)
    if isinstance(number, bool | Cond):
        return negate(equal(symbol, 0))
    if isinstance(number, float | Real):
        return Real.make("symbol", symbol)
    require(isinstance(number, int | Sym), "only tensors and numbers can leave a region")
    return symbol


def either(a: Any, b: Any) -> Any:
    """What holds of a value that may be `a` or `b`."""
    if not isinstance(a, TensorMeta) or not isinstance(b, TensorMeta):
        is_same = a == b and repr(a) == repr(b)  # 0.0 is not -0.0.
        return a if is_same else any_number_like(a)
    _require_alike(a, b, "the sides of a branch give")
    dtype = a.dtype if a.dtype is b.dtype else None
    if a.shape is None or b.shape is None:
        return TensorMeta(None, dtype)
    return TensorMeta(tuple(m if m == n else Symbol() for m, n in zip(a.shape, b.shape)), dtype)


def _require_alike(a: TensorMeta, b: TensorMeta, who: str) -> None:
    require(len({a.dtype, b.dtype} - {None}) <= 1, f"{who} {a.dtype} and {b.dtype}")
    if a.shape is not None and b.shape is not None:
        shapes = f"{list(a.shape)} and {list(b.shape)}"
        require(a.rank == b.rank, f"{who} tensors of different ranks: {shapes}")


def settle(
    initial: Sequence[Any], iterate: Callable[[list[Any]], tuple[Sequence[Any], T]]
) -> tuple[list[Any], T]:
    """Finds what holds of a loop's values in every iteration, and so of its results.

    `iterate` gives the next iteration's values, and anything else. It first gets the sizes of
    `initial`. Those that it changes become unknown, and it is called again until no more do.
    This returns the results, and what else the last call gave.
    """
    changing: set[tuple[int, int]] = set()
    tensors = {n: x for n, x in enumerate(initial) if isinstance(x, TensorMeta)}

    def size(n: int, axis: int, first: Dim) -> Dim:
        return Symbol() if (n, axis) in changing else first

    def value(n: int, first: Any) -> Any:
        if n not in tensors:
            return any_number_like(first)
        shape, dtype = tensors[n].shape, tensors[n].dtype
        return TensorMeta(shape and tuple(size(n, *at) for at in enumerate(shape)), dtype)

    while True:
        before = set(changing), dict(tensors)
        following, outcome = iterate(carried := [value(*x) for x in enumerate(initial)])
        for n in tensors:
            old, new = carried[n], following[n]
            _require_alike(old, new, "the iterations of a loop give")
            sizes = enumerate(zip(old.shape or (), new.shape or ()))
            changing |= {(n, axis) for axis, (a, b) in sizes if a != b}
            tensors[n] = TensorMeta(
                None if new.shape is None else tensors[n].shape, new.dtype and old.dtype
            )
        if (changing, tensors) == before:
            return [value(*x) for x in enumerate(initial)], outcome
