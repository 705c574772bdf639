"""`cat([a, b, c])` after `cat([a, b])` becomes `cat([cat([a, b]), c])`.

Pieces are computed in place, so the features of a dense block then grow in one buffer. Otherwise
each layer would copy all that came before it.
"""

from dataclasses import dataclass
from typing import Any

from xdsl.context import Context
from xdsl.dialects import tensor
from xdsl.dialects.builtin import ModuleOp
from xdsl.passes import ModulePass

from torchloom.dialects.functions import functions
from torchloom.dialects.kernels import blocks_outside_kernels


@dataclass(frozen=True)
class NestConcats(ModulePass):
    """Lets a concatenation that extends an earlier one take that as its first piece."""

    name = "loom-nest-concats"

    def apply(self, ctx: Context, module: ModuleOp) -> None:
        for block in (x for f in functions(module) for x in blocks_outside_kernels(f)):
            earlier: dict[Any, tensor.ConcatOp] = {}
            for op in block.ops:
                if not isinstance(op, tensor.ConcatOp):
                    continue
                pieces = tuple(op.operands)
                for count in range(len(pieces) - 1, 1, -1):
                    if prefix := earlier.get((op.dim, pieces[:count])):
                        op.operands = [prefix.result, *pieces[count:]]
                        break
                earlier[op.dim, pieces] = op
