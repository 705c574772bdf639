"""Memory for a tensor that a loop appends to. It doubles, so appending takes linear time.

Its room is always the next power of two, so the loop need not carry that.
"""

from xdsl.dialects import scf
from xdsl.ir import Block, Region

from torchloom.dialects.builtin_types import INDEX
from torchloom.lowering.builder.control import Builder
from torchloom.lowering.builder.values import Value
from torchloom.lowering.loops.memory import Buffer, Layout, allocate, as_storage
from torchloom.shape_lib.dtypes import DType
from torchloom.shape_lib.symbolic import product


def _room(count: Value) -> Value:
    below = count - 1
    for shift in (1, 2, 4, 8, 16, 32):
        below |= below >> shift
    return below + 1


def allocate_with_room(b: Builder, count: Value, dtype: DType) -> Value:
    return allocate(b, [b.index(_room(count))], dtype)


def extends(new: Layout, old: Layout) -> bool:
    """Whether each element of `old` keeps its address in `new`."""
    strides = zip(old.shape, old.strides, new.strides)
    return all(size == 1 or before == after for size, before, after in strides)


def grown(b: Builder, old: Buffer, count: Value) -> tuple[Value, Value]:
    """Memory for `count` elements, and whether it is new and so lacks those of `old`."""
    is_full, dtype = count > _room(b.value(product(old.shape), INDEX)), old.storage.dtype
    with b.region(new := Block()):
        b.add(scf.YieldOp(allocate_with_room(b, count, dtype).ssa))
    kept = Block([scf.YieldOp(old.storage.ssa)])
    choice = b.add(scf.IfOp(is_full.ssa, [old.storage.ssa.type], Region(new), Region(kept)))
    return as_storage(b, choice.results[0], dtype), is_full
