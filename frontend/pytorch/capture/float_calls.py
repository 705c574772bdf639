"""Passes traced floats to the functions of torch and Python that can keep them dynamic.

Any other function pins them. In the graph, `run_time_float(name).item()` stands for a formula.
"""

import builtins
import inspect
import math
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from functools import partial, reduce
from typing import Any

import torch
import torch.nn.functional as F
from torch.overrides import TorchFunctionMode

from torchloom.base.torch_internals import native_layers, patched, pytree, schema_of
from torchloom.frontend.pytorch.capture.float_formulas import Formula
from torchloom.frontend.pytorch.capture.symbolic_pools import TWINS, define_on_numbers
from torchloom.frontend.pytorch.capture.traced_floats import (
    ARITHMETIC,
    COMPARISONS,
    EXACT_INTEGERS,
    MATH,
    Floats,
    TracedFloat,
)
from torchloom.frontend.pytorch.operators import RUN_TIME_FLOAT, functions_where

define_on_numbers(RUN_TIME_FLOAT, "str name", torch.float64)


def _functions(names: str) -> set[Any]:
    forms = (form.format(n) for n in names.split() for form in ("{}", "{}_", "__{}__", "__r{}__"))
    found = (getattr(owner, form, None) for form in forms for owner in (torch, torch.Tensor))
    return set(filter(callable, found))


_OPERATORS = _functions(
    "add iadd sub isub subtract rsub mul imul multiply div idiv divide truediv itruediv "
    "true_divide floor_divide floordiv remainder mod fmod lt le gt ge eq ne"
)
# Eager raises an error if the number does not fit the dtype of their result.
_CONVERTING = _functions(
    "pow ipow clamp clip clamp_min clamp_max lerp addcmul addcdiv where masked_fill fill setitem "
    "full full_like new_full scalar_tensor tensor"
)
_RESIZES = [
    name
    for name in sorted(functions_where(lambda op: op.is_resize))
    if hasattr(native_layers, name)
]


def _define_twin(name: str) -> None:
    """The twin of a resize takes scales that are symbolic."""
    op = getattr(torch.ops.aten, name).default
    count = sum(not x.name.startswith("scales") for x in schema_of(op).arguments)
    TWINS.define(str(schema_of(op)).removeprefix("aten::").replace("float?", "Scalar?"))
    TWINS.impl(name, lambda *args: op(*args[:count]), "Meta")


for _name in _RESIZES:
    _define_twin(_name)


def _is_traced(x: Any) -> bool:
    return type(x) is TracedFloat


def _traced_in(nest: Any) -> list[TracedFloat]:
    return list(filter(_is_traced, pytree.tree_leaves(nest)))


def in_the_graph(nest: Any) -> Any:
    """With a `SymFloat` that export knows in place of each traced float."""

    def operand(x: TracedFloat) -> Any:
        x.floats.findings.operands[name := repr(x.formula)] = x.formula
        return getattr(torch.ops.torchloom, RUN_TIME_FLOAT)(name).item()

    return pytree.tree_map_only(_is_traced, operand, nest) if _traced_in(nest) else nest


class _TorchCalls(TorchFunctionMode):
    def __init__(self, floats: Floats) -> None:
        super().__init__()
        self._floats = floats

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if not (traced := _traced_in((args, kwargs))):
            return func(*args, **kwargs)
        if func in (torch.sym_float, torch.sym_int):
            return args[0] if func is torch.sym_float else math.trunc(args[0])
        with suppress(Exception):  # With plain floats, the call works or fails as in eager.
            if func is F.interpolate and (resized := self._resized(*args, **kwargs)) is not None:
                return resized
            if func in _OPERATORS or func in _CONVERTING:
                return self._call(func, args, kwargs, traced)
        args, kwargs = pytree.tree_map(self._floats.pinned, (args, kwargs))
        return func(*args, **kwargs)

    def _call(self, func: Any, args: Any, kwargs: Any, traced: list[TracedFloat]) -> Any:
        result = func(*in_the_graph(args), **in_the_graph(kwargs))
        dtype = (result if isinstance(result, torch.Tensor) else args[0]).dtype
        converted = traced if func in _CONVERTING else _traced_in(kwargs.get("alpha"))
        if dtype.is_complex or not all(self._fits(x, dtype) for x in converted):
            for x in traced:
                self._floats.pinned(x)
        return result

    def _fits(self, x: TracedFloat, dtype: torch.dtype) -> bool:
        """Whether it does for the example. Each call then checks it too."""
        if dtype in (torch.bool, torch.float64):
            return True
        if not dtype.is_floating_point:
            limits = torch.iinfo(dtype)
            return bool(max(limits.min, -EXACT_INTEGERS) <= x <= min(limits.max, EXACT_INTEGERS))
        if x.formula.bound() > (largest := torch.finfo(dtype).max):
            self._floats.assume("le", Formula("abs", (x.formula,)), Formula.constant(largest))
        return abs(x.example) <= largest

    def _resized(self, *args: Any, **kwargs: Any) -> torch.Tensor | None:
        """`interpolate` by dynamic scales, as a resize to the sizes that they give."""
        named = inspect.signature(F.interpolate).bind(*args, **kwargs).arguments
        x, scales = named["input"], named.pop("scale_factor", None)
        recomputes = named.pop("recompute_scale_factor", None) or named.get("mode") == "area"
        scales = scales if isinstance(scales, list | tuple) else [scales] * (x.dim() - 2)
        is_plain = (
            named.get("size") is None and len(scales) == x.dim() - 2 and not _traced_in(named)
        )
        if not is_plain or torch.is_autocast_enabled(x.device.type):
            return None
        if not all(isinstance(scale, int | float) and scale > 0 for scale in scales):
            return None
        named["size"] = [math.trunc(n * scale) for n, scale in zip(x.shape[2:], scales)]
        operands = in_the_graph([s if _is_traced(s) else float(s) for s in scales])
        twins = []

        def twin(name: str, original: Any, *args: Any) -> Any:
            twins.append(name)
            return getattr(torch.ops.torchloom, name)(*args[:-1], *operands)

        with ExitStack() as stack:
            for name in () if recomputes else _RESIZES:
                stack.enter_context(patched(native_layers, name, partial(twin, name)))
            result: torch.Tensor = F.interpolate(**named)
        return result if twins or recomputes else None


def _extreme(name: str, original: Any, *args: Any, **kwargs: Any) -> Any:
    """`min` or `max`. With an int among the floats it is a branch, as the result's type varies."""
    if len(args) == 1 and isinstance(args[0], Iterator):
        args = (list(args[0]),)
    numbers = args[0] if len(args) == 1 and type(args[0]) in (list, tuple) else args
    if "key" in kwargs or not (traced := list(filter(_is_traced, numbers))):
        return original(*args, **kwargs)
    if len(numbers) < 2 or kwargs or not all(isinstance(x, float) for x in numbers):
        return original(*args, key=lambda x: x, **kwargs)  # Export leaves such a call to Python.

    def better(a: Any, b: Any) -> Any:
        return traced[0].floats.apply(name, a, b) if _traced_in([a, b]) else original(a, b)

    return reduce(better, numbers)


def _classified(answer: bool, x: TracedFloat) -> bool:
    x.floats.assume("isfinite", x.formula)
    return answer


def _applied(name: str, x: TracedFloat) -> Any:
    return x.floats.apply(name, x)


_MATH: dict[str, Callable[[TracedFloat], Any]] = {
    **{name: partial(_applied, name) for name in MATH},
    **{name: partial(_classified, name == "isfinite") for name in ("isfinite", "isinf", "isnan")},
    "fabs": abs,
    "radians": lambda x: x * (math.pi / 180),
    "degrees": lambda x: x * (180 / math.pi),
}


def _math(function: Any, original: Any, *args: Any) -> Any:
    return function(*args) if len(args) == 1 and _is_traced(args[0]) else original(*args)


def _deferring(original: Any, size: Any, other: Any) -> Any:
    """Has Python ask the traced float for the result of `size * f`."""
    return NotImplemented if _is_traced(other) else original(size, other)


@contextmanager
def following(floats: Floats) -> Iterator[None]:
    with ExitStack() as stack:
        if floats.findings.arguments:
            for name, function in _MATH.items():
                stack.enter_context(patched(math, name, partial(_math, function)))
            for name in ("min", "max"):
                stack.enter_context(patched(builtins, name, partial(_extreme, name)))
            for cls in (torch.SymInt, torch.SymFloat):
                for name in (*ARITHMETIC, *COMPARISONS):
                    stack.enter_context(patched(cls, f"__{name}__", _deferring))
            stack.enter_context(_TorchCalls(floats))
        yield
