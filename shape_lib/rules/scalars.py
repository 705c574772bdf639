"""Ops on numbers and lists. They touch no tensor data, so their rule is their whole meaning."""

import operator
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, TypeVar

from torchloom.shape_lib import symbolic
from torchloom.shape_lib.meta import TensorMeta, axis_of, require, rule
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
    less,
    negate,
    product,
    real,
    trunc,
)

T = TypeVar("T")


def _nonzero(divisor: Dim) -> Dim:
    require(negate(equal(divisor, 0)), "the divisor must not be zero")
    return divisor


def _same_float(a: Float, b: Float) -> Truth:
    return all_of(negate(less(a, b)), negate(less(b, a)))


_ARITHMETIC: dict[str, Callable[..., Any]] = {
    "add.int": operator.add,
    "sub.int": operator.sub,
    "mul.int": operator.mul,
    "neg.int": operator.neg,
    "floordiv.int": lambda a, b: a // _nonzero(b),
    "remainder.int": lambda a, b: a % _nonzero(b),
    "prim.min.int": symbolic.minimum,
    "prim.max.int": symbolic.maximum,
    "eq.int": equal,
    "ne.int": lambda a, b: negate(equal(a, b)),
    "lt.int": operator.lt,
    "le.int": operator.le,
    "gt.int": operator.gt,
    "ge.int": operator.ge,
    "add.float": partial(real, "add"),
    "sub.float": partial(real, "sub"),
    "mul.float": partial(real, "mul"),
    "div.float": partial(real, "div"),
    "sqrt.float": partial(real, "sqrt"),
    "round.float": partial(real, "roundeven"),
    "floor.float": lambda x: trunc(real("floor", x)),
    "ceil.float": lambda x: trunc(real("ceil", x)),
    "lt.float": less,
    "eq.float": _same_float,
    "Int.float": trunc,
    "Int.bool": lambda condition: symbolic.choose(condition, 1, 0),
    "Float.Scalar": partial(real, "float"),
    "__not__": negate,
    "__and__.bool": all_of,
    "__or__.bool": any_of,
    "len.t": len,
    "prim.ListConstruct": lambda *items: list(items),
    "prim.ListUnpack": tuple,
    "runtime.assert": require,
}
rule.update(_ARITHMETIC)


@rule("constant.int", "constant.float", "constant.bool", "constant.str", "constant.device")
@rule("constant.none", "vtensor.literal", "tensor_static_info_cast", "derefine")
def identity(value: object = None) -> object:
    return value


@rule("__getitem__.t")
def list_item(items: Sequence[T], index: Dim) -> T:
    position = constant(index)
    require(-len(items) <= position < len(items), f"no item {index} in a list of {len(items)}")
    return items[position]


@rule("size")
def sizes(x: TensorMeta) -> list[Dim]:
    return list(x.dims)


@rule("size.int")
def size(x: TensorMeta, dim: Dim) -> Dim:
    require(x.rank > 0, "a tensor without dimensions has no sizes")
    return x.dims[axis_of(dim, x.rank)]


@rule("dim")
def rank(x: TensorMeta) -> Dim:
    return x.rank


@rule("numel")
def element_count(x: TensorMeta) -> Dim:
    return product(x.dims)


@rule("item")
def item(x: TensorMeta) -> Dim | Float | Truth | None:
    require(equal(product(x.dims), 1), f"input must have one element, but has shape {list(x.dims)}")
    if x.dtype is None:
        return None
    value = Symbol("item", low=None)
    if x.dtype.kind == "bool":
        return negate(equal(value, 0))
    return Real.make("symbol", value) if x.dtype.is_float else value
