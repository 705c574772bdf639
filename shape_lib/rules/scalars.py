"""Ops on numbers and lists. They touch no tensor data, so their rule computes their value."""

import operator
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, TypeVar

from torchloom.shape_lib import numbers
from torchloom.shape_lib.meta import TensorMeta, axis_of, require, rule
from torchloom.shape_lib.operands import Scalar, known_dtype
from torchloom.shape_lib.ops import always
from torchloom.shape_lib.symbolic import (
    Dim,
    Float,
    Real,
    Symbol,
    Truth,
    all_of,
    any_of,
    constant,
    equal,
    negate,
    product,
    real,
)

T = TypeVar("T")


def _dividing(function: Callable[[Any, Any], Any]) -> Callable[[Any, Any], Any]:
    def divide(a: Any, b: Any) -> Any:
        require(numbers.truth(b), "the divisor must not be zero")
        return function(a, b)

    return divide


def _same_items(a: Sequence[Dim], b: Sequence[Dim]) -> Truth:
    return len(a) == len(b) and all_of(*map(equal, a, b))


def _of_items(function: Callable[..., Dim]) -> Callable[[Sequence[Dim]], Dim]:
    def choose(items: Sequence[Dim]) -> Dim:
        require(bool(items), "the list must not be empty")
        return function(*items)

    return choose


# For each op: what it computes, and the overloads that differ only in their types.
_ARITHMETIC: dict[str, tuple[Callable[..., Any], str]] = {
    "add": (numbers.add, "default int float float_int"),
    "sub": (numbers.sub, "default int float"),
    "mul": (numbers.mul, "default int float float_int int_float"),
    "div": (numbers.truediv, "default int float"),
    "neg": (numbers.neg, "int float"),
    "floordiv": (_dividing(numbers.floordiv), "int float"),
    "remainder": (_dividing(numbers.mod), "int float"),
    "prim.abs": (numbers.absolute, "Scalar"),
    "prim.min": (numbers.least, "int"),
    "prim.max": (numbers.greatest, "int"),
    "prim.min.float": (partial(real, "min"), "default"),
    "prim.max.float": (partial(real, "max"), "default"),
    "sqrt": (partial(real, "sqrt"), "int float"),
    "round": (partial(real, "roundeven"), "float"),
    "floor": (partial(numbers.rounded, "floor"), "float"),
    "ceil": (partial(numbers.rounded, "ceil"), "float Scalar"),
    "Int": (numbers.to_int, "float bool Scalar"),
    "Float": (numbers.to_float, "Scalar"),
    "Bool": (numbers.truth, "int float"),
    **{
        name: (compare, "int float float_int" + " bool" * (name in ("eq", "ne")))
        for name, compare in numbers.COMPARISONS.items()
    },
}
for _name, (_function, _overloads) in _ARITHMETIC.items():
    rule(*(_name if x == "default" else f"{_name}.{x}" for x in _overloads.split()))(_function)

_LOGIC_AND_LISTS: dict[str, Callable[..., Any]] = {
    "__not__": negate,
    "__and__.bool": all_of,
    "__or__.bool": any_of,
    "all.bool": lambda items: all_of(*items),
    "any.bool": lambda items: any_of(*items),
    "len.t": len,
    "list.t": list,
    "add.t": operator.add,
    "mul.left_t": lambda items, times: items * constant(times),
    "eq.int_list": _same_items,
    "ne.int_list": lambda a, b: negate(_same_items(a, b)),
    "__contains__.int_list": lambda items, x: any_of(*(equal(item, x) for item in items)),
    "prim.min.self_int": _of_items(numbers.least),
    "prim.max.self_int": _of_items(numbers.greatest),
    "prim.ListConstruct": lambda *items: list(items),
    "prim.ListUnpack": tuple,
    "runtime.assert": require,
}
rule.each(_LOGIC_AND_LISTS)


@rule("_assert_scalar")
def assertion(condition: Scalar, message: str) -> None:
    require(numbers.truth(condition), message)


@rule("sym_constrain_range", "sym_constrain_range_for_size")
def in_range(x: Dim, low: Dim | None, high: Dim | None) -> None:
    require(low is None or x >= low, f"the value must be at least {low}")
    require(high is None or x <= high, f"the value must be at most {high}")


@rule("constant.int", "constant.float", "constant.bool", "constant.str", "constant.device")
@rule("constant.none", "vtensor.literal", "derefine")
@rule("tensor_static_info_cast", is_identity=always)
def identity(value: object = None) -> object:
    return value


@rule("__getitem__.t")
def list_item(items: Sequence[T], index: Dim) -> T:
    position = constant(index)
    require(-len(items) <= position < len(items), f"no item {index} in a list of {len(items)}")
    return items[position]


@rule("slice.t")
def list_slice(items: list[T], start: Dim | None, end: Dim | None, step: Dim) -> list[T]:
    require(constant(step) != 0, "step must not be zero")
    return items[slice(*(x if x is None else constant(x) for x in (start, end, step)))]


@rule("size")
def sizes(x: TensorMeta) -> list[Dim]:
    return list(x.dims)


@rule("size.int", "len.Tensor")
def size(x: TensorMeta, dim: Dim = 0) -> Dim:
    require(x.rank > 0, "a tensor without dimensions has no sizes")
    return x.dims[axis_of(dim, x.rank)]


@rule("dim")
def rank(x: TensorMeta) -> Dim:
    return x.rank


@rule("prim.dtype")
def dtype_code(x: TensorMeta) -> Dim:
    return known_dtype(x).code


@rule("is_floating_point")
def is_floating_point(x: TensorMeta) -> Truth:
    return known_dtype(x).is_float


@rule("numel")
def element_count(x: TensorMeta) -> Dim:
    return product(x.dims)


@rule("item")
def item(x: TensorMeta) -> Dim | Float | Truth | None:
    require(equal(product(x.dims), 1), f"input must have one element, but has shape {list(x.dims)}")
    if x.dtype is None:
        return None
    value = Symbol("item()", low=None)
    if x.dtype.kind == "bool":
        return negate(equal(value, 0))
    return Real.make("symbol", value) if x.dtype.is_float else value
