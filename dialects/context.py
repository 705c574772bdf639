"""The xDSL context that knows every level."""

from collections.abc import Sequence

from xdsl.context import Context
from xdsl.ir import Operation

from torchloom.dialects.loom import LOOM
from torchloom.dialects.torch_control import CONTROL_OPS
from torchloom.dialects.torch_ops import TORCH, op_class
from torchloom.dialects.upstream import UPSTREAM


class LoomContext(Context):
    def __init__(self) -> None:
        super().__init__()
        for dialect in (*UPSTREAM, TORCH, LOOM):
            self.load_dialect(dialect)
        for op in CONTROL_OPS.values():
            self.load_op(op)

    def get_optional_op(
        self, name: str, *, dialect_stack: Sequence[str] = ()
    ) -> type[Operation] | None:
        known = super().get_optional_op(name, dialect_stack=dialect_stack)
        return known or (op_class(name) if name.startswith("torch.") else None)
