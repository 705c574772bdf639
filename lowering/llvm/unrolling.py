"""Which loops are unrolled."""

from typing import Any

from xdsl.dialects import scf
from xdsl.ir import Operation, SSAValue

from torchloom.dialects.builtin_types import lanes_of
from torchloom.dialects.dataflow import producer
from torchloom.dialects.loom import THREADED

# LLVM's own unrolling suits scalar loops; ours are vector loops, often of few iterations.
_LONGEST_UNROLLED = 8  # iterations
_LARGEST_UNROLLED = 192  # instructions


def constant_of(x: SSAValue) -> int | None:
    op: Any = producer(x)
    return op.value.value.data if op is not None and op.name == "arith.constant" else None


def unrolled_size(op: Operation) -> int | None:
    """Roughly the instructions of a loop once it is unrolled; None if it had better stay a loop."""
    count = constant_of(op.operands[1]) if isinstance(op, scf.ForOp | scf.ParallelOp) else None
    if count is None or count > _LONGEST_UNROLLED or THREADED in op.attributes:
        return None
    return size if (size := count * _body_size(op)) <= _LARGEST_UNROLLED else None


def _body_size(op: Operation) -> int:
    if not op.regions:
        return max((lanes_of(x.type) // 8 for x in op.results), default=0) or 1
    inner = (inner for region in op.regions if region.blocks for inner in region.ops)
    return sum(unrolled_size(x) or _body_size(x) for x in inner)
