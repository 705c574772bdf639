"""Gives the text of a dynamic size its digits, where a trace would give its symbol's name.

That fixes the size, unless the text is only a message. Libraries format many that nobody reads.
"""

import ast
import linecache
import re
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from functools import lru_cache, partial
from itertools import islice
from types import FrameType
from typing import Any

import torch

from torchloom.base.torch_internals import patched
from torchloom.base.torch_numbers import depends_on_data, example_of
from torchloom.frontend.pytorch.capture.tracing import asking_frame

_PLAIN = {torch.SymInt: int, torch.SymFloat: float, torch.SymBool: bool}
# One of these words is in the name of a function that only reports its text.
_REPORTING = re.compile(
    r"(^|_)(assert|check|p?print|warn|warning|log|debug|info|error)(_|$)", re.IGNORECASE
)


@contextmanager
def sizes_in_digits() -> Iterator[None]:
    with ExitStack() as stack:
        for traced, plain in _PLAIN.items():
            for name in ("__repr__", "__format__"):
                stack.enter_context(patched(traced, name, partial(_text, plain)))
        yield


def _text(plain: type, original: Any, number: Any, spec: str | None = None) -> Any:
    if (frame := asking_frame(__file__)) is None:
        return original(number) if spec is None else original(number, spec)
    if not _is_writing_a_message(frame):
        return format(plain(number), spec or "")
    return "?" if depends_on_data(number) else format(plain(example_of(number)), spec or "")


def _is_writing_a_message(frame: FrameType) -> bool:
    line, _, column, _ = next(islice(frame.f_code.co_positions(), frame.f_lasti // 2, None))
    source = "".join(linecache.getlines(frame.f_code.co_filename, frame.f_globals))
    return any(start <= (line or 0, column or 0) < end for start, end in _message_spans(source))


@lru_cache(maxsize=16)
def _message_spans(source: str) -> list[tuple[Any, Any]]:
    try:
        tree = ast.parse(source)
    except (SyntaxError, ValueError):
        return []
    functions = (x for x in ast.walk(tree) if isinstance(x, ast.FunctionDef))
    messages = (message for function in functions for message in _messages(function))
    return [((x.lineno, x.col_offset), (x.end_lineno, x.end_col_offset)) for x in messages]


def _messages(function: ast.FunctionDef) -> Iterator[ast.expr]:
    """What it reports, and the values of the variables that it only reports."""
    nodes = list(ast.walk(function))
    reported = [message for node in nodes for message in _reported_by(node)]
    yield from reported
    parts = {x for message in reported for x in ast.walk(message)}
    names = [x for x in nodes if isinstance(x, ast.Name) and isinstance(x.ctx, ast.Load)]
    only_reported = {x.id for x in names} - {x.id for x in names if x not in parts}
    for node in nodes:
        match node:
            case ast.Assign([ast.Name(name)], value) | ast.AugAssign(ast.Name(name), _, value):
                yield from [value] if name in only_reported else []


def _reported_by(node: ast.AST) -> list[ast.expr]:
    match node:
        case ast.Raise(ast.expr() as message) | ast.Assert(_, ast.expr() as message):
            return [message]
        case ast.Expr(ast.Call(ast.Name(name) | ast.Attribute(_, name), given, keywords)):
            return [*given, *(x.value for x in keywords)] if _REPORTING.search(name) else []
    return []
