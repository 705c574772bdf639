"""Which target a module is lowered for. It says so itself, or else is for this machine."""

from xdsl.dialects.builtin import ModuleOp, StringAttr

from torchloom.dialects.locations import diagnostic
from torchloom.errors import CompileError
from torchloom.runtime.target import TARGETS, Target, host

_TARGET = "torchloom.target"


def set_target(module: ModuleOp, name: str | None) -> None:
    module.attributes.pop(_TARGET, None)
    module.attributes |= {_TARGET: StringAttr(name)} if name else {}


def target_of(module: ModuleOp) -> Target:
    if (name := module.attributes.get(_TARGET)) is None:
        return host()
    if not isinstance(name, StringAttr) or name.data not in TARGETS:
        message = f"{_TARGET} must be one of {', '.join(TARGETS)}, but is {name}"
        raise CompileError(diagnostic(module, message))
    return TARGETS[name.data]
