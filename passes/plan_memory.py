"""Plans intermediate buffers by when they are alive, so that they reuse each other's memory."""

from dataclasses import dataclass
from typing import NamedTuple

from xdsl.context import Context
from xdsl.dialects import arith, memref
from xdsl.dialects.builtin import IndexType, IntegerAttr, ModuleOp
from xdsl.dialects.func import FuncOp
from xdsl.ir import Operation
from xdsl.passes import ModulePass

from torchloom.dialects.builtin_types import dtype_of, memref_type
from torchloom.dialects.functions import functions, is_public
from torchloom.shape_lib.dtypes import INT8

_ALIGNMENT = 64


class _Lifetime(NamedTuple):
    alloc: Operation
    first: int
    last: int
    size: int


@dataclass(frozen=True)
class PlanMemory(ModulePass):
    """Places static intermediates in one arena, and frees dynamic ones after their last use."""

    name = "loom-plan-memory"

    def apply(self, ctx: Context, module: ModuleOp) -> None:
        for function in filter(is_public, functions(module)):
            _plan(function)


def _plan(function: FuncOp) -> None:
    block, ops = function.body.block, list(function.body.ops)
    position = {nested: n for n, op in enumerate(ops) for nested in op.walk()}
    static = []
    for op in ops:
        users = [use.operation for result in op.results for use in result.uses]
        # A result, or a buffer that has another name, may be alive after its last use here.
        escapes = any(u.name != "func.call" and not u.name.endswith(".load") for u in users)
        if not isinstance(op, memref.AllocOp) or escapes or not users:
            continue
        uses = [position[user] for user in users]
        if op.operands:
            block.insert_op_after(memref.DeallocOp.get(op.memref), ops[max(uses)])
        else:
            size = -(-op.memref.type.element_count() * dtype_of(op.memref.type).size // _ALIGNMENT)
            static.append(_Lifetime(op, min(uses), max(uses), size * _ALIGNMENT))
    offsets = _place(static)
    if not offsets:
        return
    total = max(offset + lifetime.size for lifetime, offset in offsets.items())
    block.insert_op_before(arena := memref.AllocOp([], [], memref_type([total], INT8)), ops[0])
    for (alloc, *_), offset in offsets.items():
        shift = arith.ConstantOp(IntegerAttr(offset, IndexType()))
        view = memref.ViewOp(arena, shift, [], alloc.results[0].type)  # type: ignore[arg-type]
        block.insert_ops_before([shift, view], alloc)
        alloc.results[0].replace_all_uses_with(view.results[0])
        block.erase_op(alloc)


def _place(lifetimes: list[_Lifetime]) -> dict[_Lifetime, int]:
    """Largest first, each at the lowest offset that is free for as long as it lives."""
    offsets: dict[_Lifetime, int] = {}
    for new in sorted(lifetimes, key=lambda lifetime: -lifetime.size):
        rivals = (old for old in offsets if old.first <= new.last and new.first <= old.last)
        offset = 0
        for start, size in sorted((offsets[old], old.size) for old in rivals):
            if offset + new.size <= start:
                break
            offset = max(offset, start + size)
        offsets[new] = offset
    return offsets
