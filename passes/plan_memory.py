"""Plans intermediate buffers by when they are alive, so that they reuse each other's memory."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple

from xdsl.context import Context
from xdsl.dialects import arith, memref
from xdsl.dialects.builtin import IndexType, IntegerAttr, ModuleOp
from xdsl.dialects.func import FuncOp
from xdsl.ir import Operation
from xdsl.passes import ModulePass
from xdsl.rewriter import InsertPoint, Rewriter

from torchloom.base.target import CUDA
from torchloom.dialects.builtin_types import dtype_of, memref_type
from torchloom.dialects.functions import functions, is_public, nested_ops, preparation
from torchloom.dialects.loom_external import ExternalCallOp
from torchloom.dialects.targets import target_of
from torchloom.runtime.abi import DEVICE_ALIGNMENT
from torchloom.runtime.memory import ALIGNMENT
from torchloom.shape_lib.dtypes import INT8

_CALLS = ("func.call", ExternalCallOp.name)


class _Lifetime(NamedTuple):
    alloc: memref.AllocOp
    first: int
    last: int
    size: int


@dataclass(frozen=True)
class PlanMemory(ModulePass):
    """Places static intermediates in one arena, and frees dynamic ones after their last use."""

    name = "loom-plan-memory"

    def apply(self, ctx: Context, module: ModuleOp) -> None:
        once = preparation(module)
        alignment = DEVICE_ALIGNMENT if target_of(module) == CUDA else ALIGNMENT
        for function in functions(module):
            if is_public(function) or function is once:
                _plan(function, alignment)


def _plan(function: FuncOp, alignment: int) -> None:
    ops = nested_ops(function)
    positions = {op: n for n, op in enumerate(ops)}
    static = []
    for alloc in filter(_is_intermediate, ops):
        # A use within a loop keeps the buffer alive for the whole loop.
        users = sorted(_users_in_own_block(alloc), key=positions.__getitem__)
        if not isinstance(alloc, memref.AllocOp) or alloc.operands:
            Rewriter.insert_op(memref.DeallocOp.get(alloc.results[0]), InsertPoint.after(users[-1]))
            continue
        last = positions[users[-1]] + len(nested_ops(users[-1]))
        size = alloc.memref.type.element_count() * dtype_of(alloc.memref.type).size
        padded = size + -size % alignment
        static.append(_Lifetime(alloc, positions[users[0]], last, padded))
    if static:
        _move_into_arena(function, _place(static))


def _is_intermediate(op: Operation) -> bool:
    """Whether `op` allocates a buffer that only calls and loads use.

    A buffer that is returned, yielded or viewed may be alive after its last use.
    """
    if not isinstance(op, memref.AllocOp | ExternalCallOp) or _is_in_parallel_loop(op):
        return False
    users = [use.operation.name for use in op.results[0].uses]
    return bool(users) and all(name in _CALLS or name.endswith(".load") for name in users)


def _is_in_parallel_loop(op: Operation) -> bool:
    """In a parallel loop, each thread needs a buffer of its own."""
    parent = op.parent_op()
    return parent is not None and (parent.name == "scf.parallel" or _is_in_parallel_loop(parent))


def _users_in_own_block(alloc: Operation) -> Iterator[Operation]:
    """For each use of the buffer, the op in the block of `alloc` that is or contains the user."""
    assert alloc.parent is not None
    for use in alloc.results[0].uses:
        user = alloc.parent.find_ancestor_op_in_block(use.operation)
        assert user is not None
        yield user


def _move_into_arena(function: FuncOp, offsets: dict[_Lifetime, int]) -> None:
    total = max(offset + lifetime.size for lifetime, offset in offsets.items())
    arena = memref.AllocOp([], [], memref_type([total], INT8))
    Rewriter.insert_op(arena, InsertPoint.at_start(function.body.block))
    for (alloc, *_), offset in offsets.items():
        shift = arith.ConstantOp(IntegerAttr(offset, IndexType()))
        view = memref.ViewOp(arena, shift, [], alloc.memref.type)
        Rewriter.insert_op([shift, view], InsertPoint.before(alloc))
        alloc.memref.replace_all_uses_with(view.results[0])
        Rewriter.erase_op(alloc)


def _place(lifetimes: list[_Lifetime]) -> dict[_Lifetime, int]:
    """Gives each buffer, largest first, the lowest offset that is free for its whole lifetime."""
    offsets: dict[_Lifetime, int] = {}
    for new in sorted(lifetimes, key=lambda lifetime: -lifetime.size):
        overlapping = (old for old in offsets if old.first <= new.last and new.first <= old.last)
        offset = 0
        for start, size in sorted((offsets[old], old.size) for old in overlapping):
            if offset + new.size <= start:
                break
            offset = max(offset, start + size)
        offsets[new] = offset
    return offsets
