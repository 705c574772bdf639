"""Between the torch dialect's types and the values that shape rules compute with."""

from typing import Any

from xdsl.ir import Attribute, Operation

from torchloom.dialects import torch_types as types
from torchloom.dialects.torch_types import ListType, TensorInfo, ValueTensorType
from torchloom.shape_lib.meta import TensorMeta, require, same_size
from torchloom.shape_lib.numbers import number
from torchloom.shape_lib.symbolic import Cond, Real, Sym, Symbol, equal, negate

UNKNOWN: Any = type("Unknown", (), {})()
"""A value that no rule can work with, such as a list of unknown length."""

_SCALAR_TYPES = {
    bool: types.BOOL,
    Cond: types.BOOL,
    int: types.INT,
    Sym: types.INT,
    Symbol: types.INT,
    float: types.FLOAT,
    Real: types.FLOAT,
    str: types.STR,
    type(None): types.NONE,
}


def any_value_of(type_: Attribute, name: str = "?") -> Any:
    """A value about which only `type_` is known."""
    if isinstance(type_, ValueTensorType):
        sizes, dtype = type_.data
        if sizes is None:
            return TensorMeta(None, dtype)
        names = ("?" if name == "?" else f"{name}.size({axis})" for axis in range(len(sizes)))
        return TensorMeta(tuple(Symbol(n) if s is None else s for s, n in zip(sizes, names)), dtype)
    symbol = Symbol(name, low=None)
    scalars: dict[Attribute, Any] = {
        types.INT: symbol,
        types.FLOAT: Real.make("symbol", symbol),
        types.BOOL: negate(equal(symbol, 0)),
        types.NONE: None,
    }
    return scalars.get(type_, UNKNOWN)


def type_of(value: Any) -> Attribute:
    if isinstance(value, TensorMeta):
        known = tuple(size if isinstance(size, int) else None for size in value.shape or ())
        return ValueTensorType(TensorInfo(None if value.shape is None else known, value.dtype))
    if isinstance(value, list | tuple):
        items = [types.ANY_TENSOR if isinstance(v, TensorMeta) else type_of(v) for v in value]
        if types.NONE in items:
            return ListType(types.OptionalType(types.ANY_TENSOR))
        return ListType(items[0] if items else types.INT)
    return _SCALAR_TYPES[type(value)]


def meet(inferred: Any, declared: Attribute) -> Any:
    """What is known of a result from its rule and from its type together."""
    known = any_value_of(declared)
    if inferred is UNKNOWN or (inferred is None and not isinstance(declared, types.OptionalType)):
        return known
    if isinstance(inferred, list):
        require(not isinstance(declared, ValueTensorType), f"gives a list, not {declared}")
        return inferred
    if declared == types.INT:  # torch-mlir reads a condition as an integer.
        inferred = number(inferred)
    conflict = f"the result is declared as {declared}, but is {type_of(inferred)}"
    require(declared == types.DEVICE or types.is_kind_of(type_of(inferred), declared), conflict)
    if not isinstance(known, TensorMeta):
        return inferred
    require(len({inferred.dtype, known.dtype} - {None}) <= 1, conflict)
    shape = known.shape if inferred.shape is None else inferred.shape
    if inferred.shape is not None and known.shape is not None:
        require(inferred.rank == known.rank, conflict)
        shape = tuple(
            same_size(size, given, conflict) if isinstance(given, int) else size
            for size, given in zip(inferred.shape, known.shape)
        )
    return TensorMeta(shape, inferred.dtype or known.dtype)


def results_of(op: Operation, inferred: Any) -> list[Any]:
    """A value for each result of `op`, from what its rule returned."""
    count = len(op.results)
    values = inferred if isinstance(inferred, tuple) else [inferred] * count
    require(len(values) == count, f"gives {len(values)} results, but is declared with {count}")
    return [meet(value, result.type) for value, result in zip(values, op.results)]
