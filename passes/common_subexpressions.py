"""Common subexpression elimination, which is xDSL's."""

from xdsl.dialects.builtin import ModuleOp
from xdsl.transforms.common_subexpression_elimination import cse


def eliminate_common_subexpressions(module: ModuleOp) -> None:
    """Computes once what several ops without effects compute alike."""
    cse(module)
