"""A GPU has no schedule for `loom.sort`. Its plain meaning suits one: each key has a thread."""

from dataclasses import dataclass

from xdsl.context import Context
from xdsl.dialects.builtin import ModuleOp
from xdsl.passes import ModulePass

from torchloom.dialects.loom import SortOp
from torchloom.dialects.plans import Sort
from torchloom.lowering import expand
from torchloom.lowering.backends import backend_of


@dataclass(frozen=True)
class MergeSorts(ModulePass):
    """For a GPU, rewrites each loom.sort into rounds of merging."""

    name = "loom-merge-sorts"

    def apply(self, ctx: Context, module: ModuleOp) -> None:
        if Sort not in backend_of(module).schedules:
            expand.rebuild_where(module, lambda op: isinstance(op, SortOp), expand.sort)
