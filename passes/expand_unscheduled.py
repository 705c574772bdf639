"""A CPU has no libraries to call, and a GPU has no schedule for what its libraries do not take."""

from dataclasses import dataclass

from xdsl.context import Context
from xdsl.dialects.builtin import ModuleOp
from xdsl.passes import ModulePass

from torchloom.lowering.backends import backend_of
from torchloom.lowering.expand import expand_all


@dataclass(frozen=True)
class ExpandUnscheduled(ModulePass):
    """Gives loom.external on a CPU, and loom.convolution on a GPU, their plain meaning."""

    name = "loom-expand-unscheduled"

    def apply(self, ctx: Context, module: ModuleOp) -> None:
        expand_all(module, {backend_of(module).unscheduled.name})
