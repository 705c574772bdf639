"""Keeps a size dynamic through Python's `float`, `int` and `len`.

A first trace notices which functions convert one. The next has those calls diverted.
"""

import inspect
import operator
import traceback
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import torch
from torch import fx

from torchloom.base.torch_internals import patched, schema_of
from torchloom.base.torch_number_hooks import noticing_plain_numbers
from torchloom.frontend.pytorch.capture.conversions import diverting, is_converting
from torchloom.frontend.pytorch.capture.traced_floats import Floats
from torchloom.frontend.pytorch.capture.tracing import asking_frame, is_models_own
from torchloom.frontend.pytorch.operators import is_importable, op_name_of
from torchloom.shape_lib.numbers import power
from torchloom.shape_lib.symbolic import NotConstantError, Symbol

_PLAIN: dict[type, type] = {torch.SymInt: int, torch.SymFloat: float}


def _frames() -> Iterator[Any]:
    return (frame for frame, _ in traceback.walk_stack(inspect.currentframe()))


def _attribute(plain: type, original: Any, number: Any, name: str) -> Any:
    """The model has converted its number, so its `isinstance(n, int)` must be true."""
    return plain if name == "__class__" and asking_frame(__file__) else original(number, name)


def _type(*args: Any, **kwargs: Any) -> Any:
    kind = type(*args, **kwargs)
    return _PLAIN.get(kind, kind)


def require_importable_sizes(graph: fx.Graph) -> None:
    """A trace follows more arithmetic than a program can. Plain numbers need none of it."""
    for node in graph.nodes:
        is_number = node.op == "call_function" and type(node.meta.get("val")) in _PLAIN
        if is_number and not schema_of(node.target) and not is_importable(node.target):
            raise NotConstantError(f"cannot compute {op_name_of(node.target)} of a size")
        if is_number and node.target is operator.pow:
            power(*(Symbol() if isinstance(x, fx.Node) else x for x in node.args))


@contextmanager
def following_conversions(floats: Floats) -> Iterator[None]:
    def notice(is_from_data: bool) -> None:
        innermost = next((x for x in _frames() if is_models_own(x.f_code.co_filename)), None)
        if innermost and is_converting(innermost):
            floats.notice_conversions()
            floats.lacking.converts_data |= is_from_data

    callees = {"float": floats.as_float, "int": floats.as_int, "len": floats.as_length}
    with diverting(floats.plan.functions, type=_type, **callees), ExitStack() as stack:
        if not floats.plan.fixes_sizes:
            stack.enter_context(noticing_plain_numbers(notice))
        if floats.plan.functions and not floats.plan.fixes_sizes:
            for traced, plain in _PLAIN.items():
                stack.enter_context(patched(traced, "__getattribute__", partial(_attribute, plain)))
        yield
