"""What shape rules work with: partial knowledge of a tensor, and checks of arguments.

A rule is a plain function of an op's arguments, in schema order, where a tensor is a `TensorMeta`
and an integer a `Dim`. Given numbers it infers a type and rejects what PyTorch rejects. Given
symbols it yields the size arithmetic and the checks that the compiled program runs.
"""

from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from contextvars import ContextVar
from dataclasses import dataclass
from typing import Any, NamedTuple

from torchloom.shape_lib import dtypes
from torchloom.shape_lib.dtypes import DType
from torchloom.shape_lib.indices import Shape
from torchloom.shape_lib.ops import Registrar
from torchloom.shape_lib.registry import Function
from torchloom.shape_lib.symbolic import Dim, Symbol, Truth, all_of, constant, equal

rule = Registrar("rule")


class ShapeError(Exception):
    """An op's arguments are invalid."""


class UnknownRankError(Exception):
    """A rule can tell nothing without a rank, or a dtype, that is not known."""


@dataclass(frozen=True)
class TensorMeta:
    """A tensor's shape and element type; None where the rank or the type is unknown."""

    shape: Shape | None
    dtype: DType | None

    @property
    def dims(self) -> Shape:
        if self.shape is None:
            raise UnknownRankError
        return self.shape

    @property
    def rank(self) -> int:
        return len(self.dims)

    @property
    def is_complete(self) -> bool:
        return self.shape is not None and self.dtype is not None

    def with_rank(self, *ranks: int, name: str = "input") -> Shape:
        """The shape, which must have one of `ranks`. If only one is allowed, it is assumed."""
        if self.shape is None and len(ranks) == 1:
            return tuple(Symbol() for _ in range(ranks[0]))
        expected = " or ".join(map(str, ranks))
        require(
            self.rank in ranks,
            f"{name} must have {expected} dimensions, but has shape {list(self.dims)}",
        )
        return self.dims

    def require_dtype(self, *allowed: DType, name: str = "input") -> None:
        require(
            self.dtype is None or self.dtype in allowed,
            f"{name} must be one of {', '.join(map(str, allowed))}, but is {self.dtype}",
        )


@dataclass(frozen=True)
class Ranked(TensorMeta):
    """A tensor whose rank and element type are known, as all are by the time of lowering."""

    shape: Shape
    dtype: DType


def shape_rule(*names: str, **facts: Any) -> Callable[[Function], Function]:
    """Registers a rule from shape to shape, for ops that keep their first argument's dtype."""

    def register(function: Function) -> Function:
        @rule(*names, **facts)
        def keep_dtype(x: TensorMeta, *arguments: Any) -> TensorMeta:
            return TensorMeta(None if x.shape is None else function(x.shape, *arguments), x.dtype)

        return function

    return register


class Requirement(NamedTuple):
    condition: Truth
    message: str


_deferred: ContextVar[list[Requirement]] = ContextVar("deferred")


def require(condition: Truth, message: str) -> None:
    """Raises now if `condition` is false. If it is undecided, it is checked at run time."""
    if condition is False:
        raise ShapeError(message)
    if condition is not True:
        if (collector := _deferred.get(None)) is None:
            raise RuntimeError(f"no `deferred_requirements` block would check this: {message}")
        collector.append(Requirement(condition, message))


@contextmanager
def deferred_requirements() -> Iterator[list[Requirement]]:
    """Collects what `require` could not decide."""
    token = _deferred.set([])
    try:
        yield _deferred.get()
    finally:
        _deferred.reset(token)


def checked_when_lowered() -> AbstractContextManager[object]:
    """Discards undecided requirements, for an op that stays in the program and checks them."""
    return deferred_requirements()


def same_size(a: Dim, b: Dim, message: str) -> Dim:
    """Requires two sizes to be equal, and returns the static one if there is one."""
    require(equal(a, b), message)
    return b if isinstance(b, int) else a


def axis_of(dim: Dim, rank: int, name: str = "dim") -> int:
    """The axis that `dim` names, counting from the end if it is negative."""
    axes = max(rank, 1)  # PyTorch lets a scalar pass for one axis.
    require(-axes <= constant(dim) < axes, f"{name} must be in [{-axes}, {axes - 1}], but is {dim}")
    return constant(dim) % axes


def per_axis(values: Sequence[Dim], rank: int, name: str) -> Shape:
    """A list argument with one entry for each of `rank` axes, or one for all of them."""
    expected = "1 entry" if rank == 1 else f"1 or {rank} entries"
    require(len(values) in (1, rank), f"{name} must have {expected}, but is {list(values)}")
    return tuple(values) * (rank // len(values))


def require_at_least(values: Sequence[Dim], least: int, name: str) -> None:
    for value in values:
        require(value >= least, f"{name} must be at least {least}, but is {list(values)}")


def require_entries(values: Sequence[object], count: int, name: str) -> None:
    require(len(values) == count, f"{name} must have {count} entries, but is {list(values)}")


def require_shape(own: Sequence[Dim], wanted: Sequence[Dim], name: str) -> None:
    fits = len(own) == len(wanted) and all_of(*map(equal, own, wanted))
    require(fits, f"{name} must have shape {list(wanted)}, but has {list(own)}")


def require_filled(sizes: Sequence[Dim], shape: Shape) -> None:
    """`sizes` are those of the input's `shape` that must not be zero."""
    for size in sizes:
        require(size >= 1, f"only the batch may be empty, but input has shape {list(shape)}")


def dtype_argument(code: Dim | None, default: DType | None) -> DType | None:
    """The element type that a `ScalarType?` argument names."""
    if code is None:
        return default
    supported = ", ".join(dtypes.BY_NAME)
    require(code in dtypes.BY_CODE, f"dtype {code} is not supported; these are: {supported}")
    return dtypes.BY_CODE[constant(code)]
