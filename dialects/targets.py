"""Which target a module is lowered for. It says so itself, or else is for this machine."""

from xdsl.dialects.builtin import ModuleOp, StringAttr

from torchloom.base.errors import CompileError
from torchloom.base.target import CUDA, TARGETS, Target, host
from torchloom.dialects.locations import diagnostic
from torchloom.dialects.loom import TARGET
from torchloom.dialects.loom_vectors import DotOp


def set_target(module: ModuleOp, name: str | None) -> None:
    module.attributes.pop(TARGET, None)
    module.attributes |= {TARGET: StringAttr(name)} if name else {}


def target_of(module: ModuleOp) -> Target:
    if (name := module.attributes.get(TARGET)) is None:
        return host()
    known = TARGETS | {CUDA.name: CUDA}
    if not isinstance(name, StringAttr) or name.data not in known:
        message = f"{TARGET} must be one of {', '.join(known)}, but is {name}"
        raise CompileError(diagnostic(module, message))
    return known[name.data]


def required_target(module: ModuleOp) -> Target:
    """What the module's loops need. Without a dot product, they run on more processors."""
    target = target_of(module)
    needs_dots = target.has_byte_dot and any(isinstance(op, DotOp) for op in module.walk())
    return target if needs_dots else target.without_byte_dot()
