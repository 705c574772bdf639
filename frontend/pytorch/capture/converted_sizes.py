"""Keeps a size dynamic through Python's `float`, `int` and `len`.

A first trace notices which functions convert one. The next has those calls diverted.
"""

import inspect
import traceback
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import torch

from torchloom.base import torch_internals
from torchloom.base.torch_internals import noticing_plain_numbers, patched
from torchloom.frontend.pytorch.capture.conversions import diverting, is_converting
from torchloom.frontend.pytorch.capture.traced_floats import Floats
from torchloom.frontend.pytorch.capture.tracing import is_models_own

_BETWEEN = (__file__, torch_internals.__file__, "<frozen abc>")


def _frames() -> Iterator[Any]:
    return (frame for frame, _ in traceback.walk_stack(inspect.currentframe()))


def _attribute(plain: type, original: Any, number: Any, name: str) -> Any:
    """The model has converted its number, so its `isinstance(n, int)` must be true."""
    if name == "__class__":
        files = (frame.f_code.co_filename for frame in _frames())
        if is_models_own(next(file for file in files if file not in _BETWEEN)):
            return plain
    return original(number, name)


@contextmanager
def following_conversions(floats: Floats) -> Iterator[None]:
    def notice(is_from_data: bool) -> None:
        innermost = next((x for x in _frames() if is_models_own(x.f_code.co_filename)), None)
        if innermost and is_converting(innermost):
            floats.notice_conversions()
            floats.lacking.converts_data |= is_from_data

    callees = {"float": floats.as_float, "int": floats.as_int, "len": floats.as_length}
    with diverting(floats.plan.functions, **callees), ExitStack() as stack:
        if not floats.plan.fixes_sizes:
            stack.enter_context(noticing_plain_numbers(notice))
        if floats.plan.functions and not floats.plan.fixes_sizes:
            for traced, plain in ((torch.SymInt, int), (torch.SymFloat, float)):
                stack.enter_context(patched(traced, "__getattribute__", partial(_attribute, plain)))
        yield
