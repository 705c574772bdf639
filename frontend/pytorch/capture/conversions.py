"""Diverts a function's calls of `float`, `int` and `len`, which can only return plain numbers.

Replacing the built-in names would also change `type(x) is int` and `dtype=float`. So the function
gets a copy of its code for a while, in which only the direct calls go elsewhere.
"""

import dis
import gc
import inspect
import sys
from collections.abc import Callable, Container, Iterable, Iterator, Mapping
from contextlib import contextmanager
from itertools import islice, pairwise
from types import CodeType, FrameType, FunctionType
from typing import Any

_NAMES = ("float", "int", "len")
_MOST_CONSTANTS = 256  # that one instruction can tell apart
_IS_KNOWN_BYTECODE = sys.version_info < (3, 14)  # Otherwise `float(f)` pins `f`.


def _calls(code: CodeType, names: Container[str] = _NAMES) -> Iterator[tuple[dis.Instruction, int]]:
    """The instruction that loads the name in each direct call, and where it ends."""
    instructions = list(dis.get_instructions(code)) if _IS_KNOWN_BYTECODE else []
    calls = (x.positions for x in instructions if x.opname == "CALL" and x.positions)
    starts = {(at.lineno, at.col_offset) for at in calls}
    for x, following in pairwise(instructions):
        if x.opname != "LOAD_GLOBAL" or x.argval not in names or not (at := x.positions):
            continue
        is_callee = (x.arg or 0) & 1 and (x.arg or 0) < 256 and (at.lineno, at.col_offset) in starts
        is_alone = at.col_offset is not None and at.end_col_offset == at.col_offset + len(x.argval)
        if is_callee and is_alone and following.opname not in ("LOAD_ATTR", "LOAD_METHOD"):
            yield x, following.offset


def converts(code: CodeType) -> bool:
    """Whether it, or a function within it, calls `float`, `int` or `len`."""
    return any(_calls(code)) or any(converts(x) for x in code.co_consts if isinstance(x, CodeType))


def is_converting(frame: FrameType) -> bool:
    """Whether it is in the middle of such a call."""
    line, _, column, _ = next(islice(frame.f_code.co_positions(), frame.f_lasti // 2, None))
    names = (load.positions for load, _ in _calls(frame.f_code))
    return any(at and (at.lineno, at.col_offset) == (line, column) for at in names)


def functions_with(code: CodeType, variables: Mapping[str, Any]) -> list[FunctionType]:
    """`variables` are their globals. `gc` misses frozen functions, and a name misses closures."""
    first, *rest = code.co_qualname.split(".")
    named: Any = variables.get(first)
    for name in rest:
        named = inspect.getattr_static(named, name, None)
    found = [*gc.get_referrers(code), inspect.unwrap(named)]
    return [x for x in found if type(x) is FunctionType and x.__code__ is code]


def _diverted(code: CodeType, callees: Mapping[str, Any]) -> CodeType:
    constants = [_diverted(x, callees) if isinstance(x, CodeType) else x for x in code.co_consts]
    data = bytearray(code.co_code)
    for load, end in _calls(code, callees):
        name, start = load.argval, load.offset
        if len(constants) < _MOST_CONSTANTS:
            pair = [(dis.opmap["PUSH_NULL"], 0), (dis.opmap["LOAD_CONST"], len(constants))]
            first, second = pair if sys.version_info < (3, 13) else pair[::-1]
            padding = [dis.opmap["NOP"], 0] * ((end - start) // 2 - 2)
            data[start:end] = [*first, *second, *padding]
            constants.append(callees[name])
    return code.replace(co_code=bytes(data), co_consts=tuple(constants))


@contextmanager
def diverting(functions: Iterable[FunctionType], **callees: Callable[..., Any]) -> Iterator[None]:
    """Other threads may run these functions, so `callees` must treat plain numbers as usual."""
    saved = {function: function.__code__ for function in functions}
    try:
        for function, code in saved.items():
            built_in = {name: x for name, x in callees.items() if name not in function.__globals__}
            function.__code__ = _diverted(code, built_in)
        yield
    finally:
        for function, code in saved.items():
            function.__code__ = code
