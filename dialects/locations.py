"""From an op to the place in the user's source that it came from."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import PurePath
from typing import Any

from xdsl.dialects.builtin import CallSiteLoc, FileLineColLoc, IntAttr, NameLoc, StringAttr
from xdsl.ir import Attribute, Operation

from torchloom.base.errors import CompileError, Diagnostic
from torchloom.shape_lib.meta import ShapeError
from torchloom.shape_lib.symbolic import NotConstantError

_LISTED_PLACES = 3  # besides the first


def file_location(file: str, line: int, column: int = 0) -> FileLineColLoc:
    return FileLineColLoc(StringAttr(file), IntAttr(line), IntAttr(column))


def diagnostic(op: Operation, message: str) -> Diagnostic:
    location: Attribute = op.location
    while isinstance(location, NameLoc | CallSiteLoc):
        origin = location.caller if isinstance(location, CallSiteLoc) else None
        if isinstance(origin, FileLineColLoc):
            message += f" (from {origin.filename.data}:{origin.line.data})"
        location = location.location if isinstance(location, NameLoc) else location.callee
    if isinstance(location, FileLineColLoc):
        return Diagnostic(message, location.filename.data, location.line.data, location.column.data)
    parent = op.parent_op()
    return diagnostic(parent, message) if parent else Diagnostic(message)


def node_of(op: Operation) -> str:
    """The ONNX node that `op` came from, if any. In such a file, names stand in for lines."""
    location: Attribute = op.location
    while isinstance(location, NameLoc):
        name, location = location.desc.data, location.location
        if isinstance(location, FileLineColLoc) and not location.line.data:
            return f"node '{name}'"
    return ""


def short_place(op: Operation) -> str:
    """The file's name and the line. It has no folders, because shipped programs hold it."""
    _, file, line, _ = diagnostic(op, "")
    name = PurePath(file or "").name
    if node := node_of(op):
        return f"{node} of {name}"
    return f"{name}:{line}" if line else ""


def assertion_message(op: Any) -> str:
    return f"{op.msg.data}, at {place}" if (place := short_place(op)) else str(op.msg.data)


def spelling_of(op: Operation) -> str:
    """An op's name for the user: a `torch.operator` goes by that of the op that it stands for."""
    return getattr(op, "spelling", op.name)


def title_of(op: Operation) -> str:
    return f"'{spelling_of(op)}'" + (f" ({node})" if (node := node_of(op)) else "")


def op_diagnostic(op: Operation, message: str) -> Diagnostic:
    return diagnostic(op, f"{title_of(op)} {message}")


def once_each(faults: Iterable[tuple[Operation, str]]) -> list[Diagnostic]:
    """One diagnostic for all ops of a name that have the same fault, placed at the first."""
    groups: dict[tuple[str, str], list[Operation]] = {}
    for op, message in faults:
        groups.setdefault((spelling_of(op), message), []).append(op)
    return [op_diagnostic(ops[0], message + _uses(ops)) for (_, message), ops in groups.items()]


def _uses(ops: list[Operation]) -> str:
    if len(ops) == 1:
        return ""
    _, *others = dict.fromkeys(node_of(op) or short_place(op) for op in ops)
    listed = ", ".join(others[:_LISTED_PLACES]) + " and more" * (len(others) > _LISTED_PLACES)
    return f" ({len(ops)} uses{f', also at {listed}' * bool(listed)})"


@contextmanager
def blaming(op: Operation) -> Iterator[None]:
    """Gives the location of `op` to errors that have none."""
    try:
        yield
    except (ShapeError, NotConstantError) as error:
        culprit = "" if op.name == "func.func" else f"{title_of(op)}: "
        raise CompileError(diagnostic(op, f"{culprit}{error}")) from None
    except CompileError as error:
        placed = (d if d.file else diagnostic(op, d.message) for d in error.diagnostics)
        raise CompileError(*placed) from None
