"""Elementwise functions. A call is matched with an overload of the aten op of the same name."""

import math
from collections.abc import Callable, Sequence
from functools import lru_cache, partial
from itertools import count
from typing import Any, NamedTuple

import torch

from torchloom.deferred.gpu import Sampled, agrees_with_the_cpu, reciprocal_for
from torchloom.deferred.layouts import (
    CPU,
    REMEMBERED,
    Eager,
    Layout,
    Outcome,
    Twin,
    ask_eager,
    broadcast,
)
from torchloom.deferred.nodes import Node, Op, converted, full, op
from torchloom.deferred.placeholders import alias_of
from torchloom.deferred.record import COMPUTED_DTYPES, Record
from torchloom.deferred.rules.registry import (
    either,
    element,
    functions,
    if_large,
    methods,
    never,
    number,
    range_of,
    records,
)
from torchloom.dialects.schemas import SCHEMAS, Schema

_NAMES = (
    *("add", "sub", "mul", "div", "remainder", "fmod", "floor_divide", "pow", "lerp", "addcmul"),
    *("neg", "abs", "sign", "floor", "ceil", "round", "trunc", "reciprocal", "square", "relu"),
    *("sqrt", "rsqrt", "exp", "log", "log1p", "sigmoid", "tanh", "nan_to_num"),
    *("isnan", "isinf", "isfinite"),
    *("clamp", "clamp_min", "clamp_max", "minimum", "maximum", "masked_fill"),
    *("eq", "ne", "lt", "le", "gt", "ge"),
    *(f"{kind}_{op}" for kind in ("logical", "bitwise") for op in ("and", "or", "xor", "not")),
)
_SYNONYMS = {
    "clamp": ["clip"],
    "div": ["true_divide"],
    "eq": ["__eq__"],
    "pow": ["__pow__"],
    "floor_divide": ["__floordiv__"],
    "bitwise_not": ["__invert__"],
    **{f"bitwise_{op}": [f"__{op}__"] for op in ("and", "or", "xor")},
}
_DIVISIONS = ("div", "remainder", "fmod", "floor_divide")
# These numbers are fixed in a program: eager has special cases for them, or they make it faster.
_FIXED = {
    "alpha": (1,),
    "exponent": (-2, -1, -0.5, 0, 0.5, 1, 2, 3),
    "min": (0,),
    "max": (1, 255),
    "divisor": (1, 2, 6, 360),
}
_NOTABLE = {x for numbers in _FIXED.values() for x in numbers}
_MOST_TAPS = 64
# The last bits of these depend on the math library, on any device.
_APPROXIMATE = ("sqrt", "rsqrt", "exp", "log", "log1p", "sigmoid", "tanh", "pow")


class _Number:
    """A number's class, and its value if some op fixes that."""

    def __init__(self, kind: type, value: float | None) -> None:
        self.kind = kind
        self.value: Any = None if value is None else kind(value)


_NUMBERS = {(k, x): _Number(k, x) for k in (int, float, bool) for x in (None, *_NOTABLE)}


class _Overload(NamedTuple):
    """How a call with one kind of arguments is recorded."""

    op: Op
    outcome: Outcome
    tensors: tuple[int, ...]  # the places in the call of the op's operands
    numbers: tuple[int, ...]  # and of the numbers that it does not fix
    least: float  # that these may be
    most: float
    limit: int | None  # the place of a divisor that limits the result


def _bind(schema: Schema, kinds: Sequence[Any], keywords: Sequence[str]) -> list[int | None] | None:
    """The place of each parameter among the call's arguments, or None if they do not fit."""
    names = [parameter.name for parameter in schema.parameters]
    given = [*names[: len(kinds) - len(keywords)], *keywords]
    if len(set(given) & set(names)) != len(kinds) or schema.results != ("Tensor",):
        return None
    places = [given.index(name) if name in given else None for name in names]
    for place, parameter in zip(places, schema.parameters):
        kind = None if place is None else kinds[place]
        if kind is None:
            fits = parameter.type.endswith("?") or parameter.name in ("alpha", "value")
        else:
            fits = isinstance(kind, Twin) == parameter.type.startswith("Tensor")
        if not fits:
            return None
    return places


@lru_cache(REMEMBERED)
def _overload(name: str, callee: Any, keywords: tuple[str, ...], *kinds: Any) -> _Overload:
    """`kinds` has a twin for each tensor, and a `_Number` for each number."""
    if "out" in keywords:
        raise Eager("it writes to `out`")
    if "decimals" in keywords:
        raise Eager("a program needs the number of decimals as a constant")
    values = [x.kind(1) if isinstance(x, _Number) else x for x in kinds]
    first = len(kinds) - len(keywords)
    args, kwargs = values[:first], dict(zip(keywords, values[first:]))
    outcome = ask_eager(callee, *args, **kwargs)
    if outcome.is_input:  # It works in place, perhaps in a wider dtype.
        outcome = ask_eager(getattr(torch.Tensor, name), *args, **kwargs)
    for schema in (x for x in SCHEMAS.values() if x.name.partition(".")[0] == name):
        if (places := _bind(schema, kinds, keywords)) is not None:
            overload = _describe(name, schema, outcome, places, kinds)
            if outcome.gpu != CPU and name not in _APPROXIMATE:
                _check_on_gpu(name, callee, keywords, kinds, overload)
            return overload
    raise Eager("its rule does not take these arguments")


def _check_on_gpu(name: str, callee: Any, keywords: Any, kinds: Any, overload: _Overload) -> None:
    def sampled(place: int, x: Any) -> Any:
        if isinstance(x, Twin):
            return Sampled(x.dtype, not x.shape, x.gpu)
        return (x.kind if place in overload.numbers else x.value) if isinstance(x, _Number) else x

    is_on_gpu = [isinstance(x, Twin) and x.gpu != CPU for x in kinds]
    is_rounded = name == "floor_divide" or (name == "div" and any(type(x) is str for x in kinds))
    # A product with the reciprocal rounds to another whole number too seldom for samples to show.
    is_doubtful = is_rounded and overload.op.dtype.is_floating_point and sum(is_on_gpu) < 2
    if is_doubtful or not agrees_with_the_cpu(callee, keywords, *map(sampled, count(), kinds)):
        raise Eager("its kernel on a GPU rounds in its own way")


def _describe(name: str, schema: Schema, outcome: Outcome, places: Any, kinds: Any) -> _Overload:
    is_exact = not outcome.dtype.is_floating_point
    divides = name in _DIVISIONS[1:] or (name == "div" and is_exact)
    dtypes = {outcome.dtype, *(x.dtype for x in kinds if is_exact and isinstance(x, Twin))}
    if dtypes - COMPUTED_DTYPES:
        raise Eager("it computes in 16 bits, or in a dtype that we lack")
    # Only the low bits of a mask such as -32 count, as in eager.
    lows, highs = zip(*map(range_of, [torch.int64] if name.startswith("bitwise") else dtypes))
    least, most = 1 if is_exact and divides else max(lows), min(highs)
    # Ops are looked up by equality. 1, 1.0 and True are equal, but promote differently.
    fixed_kind = bool if outcome.dtype is torch.bool else int if is_exact else float
    arguments, tensors, numbers = list[Any](), [], []
    for n, (place, parameter) in enumerate(zip(places, schema.parameters)):
        x = (1 if parameter.name in ("alpha", "value") else None) if place is None else kinds[place]
        if isinstance(x, Twin):
            tensors.append(place)
            x = Node
        elif isinstance(x, _Number):
            fixed = _FIXED.get("divisor" if divides and n == 1 else parameter.name, ())
            if x.kind is bool or x.value in fixed:
                if not least <= x.value <= most:
                    raise Eager("a number is out of range")
                x = 1 if parameter.name == "alpha" and x.value == 1 else fixed_kind(x.value)
            else:
                numbers.append(place)
                x = x.kind
        arguments.append(x)
    # With integers, eager raises for some elements and numbers. It could not do so later.
    is_rounded = name == "masked_fill" and arguments[2] is float
    if name == "masked_fill" and arguments[2] is Node and kinds[places[2]].dtype != outcome.dtype:
        raise Eager("its value may be out of range")
    if is_exact and (name == "pow" or is_rounded or (divides and arguments[1] is Node)):
        raise Eager("it may fail for integers")
    return _Overload(
        op(schema.name, tuple(arguments), outcome.dtype, len(outcome.order)),
        outcome,
        tuple(tensors),
        tuple(numbers),
        least,
        most,
        places[1] if name == "remainder" and is_exact else None,
    )


@lru_cache(REMEMBERED)
def _plan(name: str, callee: Any, keywords: Any, *kinds: Any) -> tuple[_Overload, Layout, Layout]:
    """With a layout for each tensor. It also gives the first one's, and the result's."""
    layouts = [x for x in kinds if isinstance(x, Layout)]
    twins = [x.twin if isinstance(x, Layout) else x for x in kinds]
    overload = _overload(name, callee, keywords, *twins)
    shape = broadcast(*[x.shape for x in layouts])
    return overload, layouts[0], overload.outcome.at(shape, layouts[0])


def _elementwise(
    name: str, in_place: bool, callee: Callable[..., Any], r: Record, *args: Any, **kwargs: Any
) -> torch.Tensor:
    values, kinds = [*args, *kwargs.values()], list[Any]()
    for n, x in enumerate(values):
        if isinstance(x, torch.Tensor):
            kinds.append(r.layout(x))
        elif x is None or type(x) is str:
            kinds.append(x)
        else:
            values[n] = x = number(x)
            is_notable = x in _NOTABLE and (x != 0 or math.copysign(1, x) > 0)
            kinds.append(_NUMBERS[type(x), x if is_notable else None])
    if name == "div" and (factor := _factor_on_gpu(values, kinds)):
        product: Any = torch.Tensor.mul_ if in_place else torch.mul
        return _elementwise("mul", in_place, product, r, values[0], factor)
    overload, first, result = _plan(name, callee, tuple(kwargs), *kinds)
    numbers = [values[n] for n in overload.numbers]
    for x in numbers:
        if not overload.least <= x <= overload.most:
            raise Eager("a number is out of range")
    if in_place:
        if result.shape != first.shape:
            raise Eager("the shapes do not broadcast")
        r.check_write(*values)
    read = r.read if result.gpu == CPU else partial(_read_on_gpu, r, result.gpu)
    node = Node(overload.op, [read(values[n]) for n in overload.tensors], numbers, result.shape)
    if overload.limit:
        node.limit = values[overload.limit]
    return r.write(args[0], converted(node, first.dtype)) if in_place else r.new(node, result)


def _factor_on_gpu(values: list[Any], kinds: list[Any]) -> float | None:
    """What eager multiplies by, if this divides a tensor on a GPU by a number."""
    x = kinds[0]
    if not (isinstance(x, Layout) and x.gpu != CPU and len(kinds) == 2):
        return None
    if not isinstance(kinds[1], _Number):
        return None
    if not 1e-30 < abs(values[1]) < 1e30:
        raise Eager("a number is out of range")
    reciprocal = reciprocal_for(x.dtype if x.dtype is torch.float64 else torch.float32, x.gpu)
    return reciprocal(values[1]) if reciprocal else None


def _read_on_gpu(r: Record, gpu: int, x: torch.Tensor) -> Node:
    """Eager takes a CPU's tensor without dimensions as a number."""
    layout = r.layout(x)
    if layout.gpu != CPU or alias_of(x) or layout.dtype not in COMPUTED_DTYPES:
        return r.read(x)
    return full((), layout.dtype, gpu, element(x.item(), layout.dtype))


@records(*methods("__rdiv__", "__rtruediv__"), starts=if_large)
def divide_number(r: Record, x: torch.Tensor, dividend: Any, /) -> torch.Tensor:
    """Eager multiplies by the reciprocal too."""
    dividend = number(dividend)
    reciprocal = _elementwise("reciprocal", False, torch.reciprocal, r, x)
    return _elementwise("mul", False, torch.mul, r, reciprocal, dividend)


def is_outer_product(x: Any, y: Any) -> bool:
    """Whether a column meets a row. If that makes a filter's weights, it can run as two passes."""
    if not (type(x) is type(y) is torch.Tensor and x.ndim == 2 and x.is_floating_point()):
        return False
    return x.shape[1] == 1 < x.shape[0] <= _MOST_TAPS and 1 < y.numel() == y.shape[-1] <= _MOST_TAPS


def _starts_product(is_large: bool, args: Sequence[Any], kwargs: Any) -> bool:
    return is_large or (len(args) == 2 and is_outer_product(*args))


def _register(name: str, callees: Sequence[Any], in_place: bool = False) -> None:
    starts = never if in_place else _starts_product if name == "mul" else if_large
    records(*callees, starts=starts, takes_callee=True)(partial(_elementwise, name, in_place))


for _name in _NAMES:
    _all = [_name, *_SYNONYMS.get(_name, ())]
    _register(_name, either(*_all))
    _writing = [f"__i{x[2:]}" if x.startswith("__") else f"{x}_" for x in _all]
    _register(_name, methods(*_writing), in_place=True)
_register("rsub", methods("__rsub__"))
_register("where", functions("where"))
