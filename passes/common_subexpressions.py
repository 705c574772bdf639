"""Common subexpression elimination, which is xDSL's."""

from dataclasses import dataclass

from xdsl.context import Context
from xdsl.dialects.builtin import ModuleOp
from xdsl.passes import ModulePass
from xdsl.transforms.common_subexpression_elimination import cse


@dataclass(frozen=True)
class EliminateCommonSubexpressions(ModulePass):
    """Computes once what several ops without effects compute alike."""

    name = "cse"

    def apply(self, ctx: Context, module: ModuleOp) -> None:
        cse(module)
