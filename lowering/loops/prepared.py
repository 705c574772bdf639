"""As loops, what the function `PREPARE` computes lies in globals that have no initial value."""

from typing import Any

from xdsl.dialects import func, memref
from xdsl.dialects.builtin import StringAttr, UnitAttr
from xdsl.rewriter import Rewriter

from torchloom.dialects.functions import returned


def prepared_name(position: int) -> str:
    return f"prepared_{position}"


def store_results_in_globals(function: func.FuncOp) -> list[memref.GlobalOp]:
    """Rewrites a bufferized function, in which each result is allocated and then flattened."""
    results: list[Any] = list(returned(function))
    end: Any = function.body.block.last_op
    end.operands, function.res_attrs, made = [], None, []
    function.update_function_type()
    for position, x in enumerate(results):
        [cast] = (use.operation for use in x.uses)
        name, flat = prepared_name(position), cast.results[0].type
        made.append(memref.GlobalOp.get(StringAttr(name), flat, UnitAttr()))
        Rewriter.replace_op(cast, memref.GetGlobalOp(name, flat))
        Rewriter.erase_op(x.op)
    return made
