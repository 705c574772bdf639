"""Elementwise functions. A call is matched with an overload of the aten op of the same name."""

from collections.abc import Callable, Sequence
from functools import lru_cache, partial
from typing import Any, NamedTuple

import torch

from torchloom.deferred.layouts import (
    REMEMBERED,
    Eager,
    Layout,
    Outcome,
    Twin,
    ask_eager,
    broadcast,
)
from torchloom.deferred.nodes import Varying, call, converted
from torchloom.deferred.record import Record
from torchloom.deferred.rules.registry import (
    check_fits,
    either,
    functions,
    if_large,
    methods,
    never,
    number,
    records,
)
from torchloom.dialects.schemas import SCHEMAS, Schema

_NAMES = (
    *("add", "sub", "mul", "div", "remainder", "fmod", "floor_divide", "pow", "lerp", "addcmul"),
    *("neg", "abs", "sign", "floor", "ceil", "round", "trunc", "reciprocal", "square", "relu"),
    *("sqrt", "rsqrt", "exp", "log", "log1p", "sigmoid", "tanh", "isnan", "nan_to_num"),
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
_STAND_INS = {int: 1, float: 1.0, bool: True}
_MOST_TAPS = 64


class _Plan(NamedTuple):
    target: str
    slots: tuple[tuple[int | None, str], ...]  # each parameter's place in the call, and its name
    outcome: Outcome
    narrowest: tuple[torch.dtype, ...]  # the dtypes that a number must fit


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
def _plan(name: str, callee: Any, kinds: tuple[Any, ...], keywords: tuple[str, ...]) -> _Plan:
    """`kinds` has a twin for each tensor, and the class of each number."""
    values, count = [_STAND_INS.get(kind, kind) for kind in kinds], len(kinds) - len(keywords)
    args, kwargs = values[:count], dict(zip(keywords, values[count:]))
    outcome = ask_eager(callee, *args, **kwargs)
    if outcome.is_input:  # It works in place, perhaps in a wider dtype.
        outcome = ask_eager(getattr(torch.Tensor, name), *args, **kwargs)
    for schema in (x for x in SCHEMAS.values() if x.name.partition(".")[0] == name):
        if (places := _bind(schema, kinds, keywords)) is not None:
            names = [parameter.name for parameter in schema.parameters]
            if name in _DIVISIONS[1:] or (name == "div" and not outcome.dtype.is_floating_point):
                names[1] = "divisor"
            own = {x.dtype for x in kinds if isinstance(x, Twin)} | {outcome.dtype}
            is_float = outcome.dtype.is_floating_point
            narrowest = (outcome.dtype,) if is_float else tuple(own)
            return _Plan(schema.name, tuple(zip(places, names)), outcome, narrowest)
    raise Eager("its rule does not take these arguments")


def _scalar(plan: _Plan, name: str, x: Any) -> Any:
    for dtype in plan.narrowest:
        check_fits(x, dtype)
    if isinstance(x, bool) or (x in _FIXED.get(name, ()) and str(x) != "-0.0"):
        return x
    return Varying(x)


def _check_integers(name: str, plan: _Plan, arguments: Sequence[Any]) -> None:
    """With integers, eager raises for some elements. It could not do so later."""
    if name == "pow" or (name == "masked_fill" and not isinstance(arguments[2], int)):
        raise Eager("it may fail for integers")
    if name in _DIVISIONS and (isinstance(arguments[1], torch.Tensor) or arguments[1] <= 0):
        raise Eager("it may divide an integer by zero")


def _elementwise(
    name: str, in_place: bool, callee: Callable[..., Any], r: Record, *args: Any, **kwargs: Any
) -> torch.Tensor:
    values, kinds, layouts = [*args, *kwargs.values()], list[Any](), list[Layout]()
    for n, x in enumerate(values):
        if isinstance(x, torch.Tensor):
            layouts.append(layout := r.layout(x))
            kinds.append(layout.twin)
        elif x is None or isinstance(x, str):
            kinds.append(x)
        else:
            values[n] = x = number(x)
            kinds.append(type(x))
    plan, first = _plan(name, callee, tuple(kinds), tuple(kwargs)), layouts[0]
    shape = broadcast(*[x.shape for x in layouts]) if len(layouts) > 1 else first.shape
    dtype = plan.outcome.dtype
    if not dtype.is_floating_point:
        _check_integers(name, plan, [None if n is None else values[n] for n, _ in plan.slots])
    if in_place:
        if shape != first.shape:
            raise Eager("the shapes do not broadcast")
        r.check_write(*values)
    arguments: list[Any] = []
    for place, parameter in plan.slots:
        if place is None:
            arguments.append(1 if parameter in ("alpha", "value") else None)
        elif isinstance(x := values[place], torch.Tensor):
            arguments.append(r.read(x))
        else:
            arguments.append(_scalar(plan, parameter, x) if isinstance(x, int | float) else x)
    node = call(shape, dtype, plan.target, *arguments)
    if name == "remainder" and not dtype.is_floating_point:
        node.limit = values[plan.slots[1][0] or 0]
    if in_place:
        return r.write(args[0], converted(node, first.dtype))
    return r.new(node, plan.outcome.at(shape, first))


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
