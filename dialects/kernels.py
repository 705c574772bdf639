"""Kernels: groups of linalg ops that are computed together, with no memory between them.

A kernel is an `scf.execute_region`. It holds elementwise ops, reductions and concats, around at
most one anchor: a loom op, whose schedule the others follow. One with no ops is a copy.
"""

from xdsl.dialects.builtin import DenseIntOrFPElementsAttr, IndexType, ModuleOp, i1
from xdsl.dialects.func import FuncOp
from xdsl.dialects.linalg.ops import GenericOp
from xdsl.dialects.scf import ExecuteRegionOp
from xdsl.ir import Block, Operation, SSAValue

from torchloom.dialects.builtin_types import dtype_of
from torchloom.dialects.dataflow import captured, is_tensor, producer
from torchloom.dialects.functions import functions, nested_blocks, returned
from torchloom.dialects.indexing import reduced_loops
from torchloom.dialects.loom import AnchorOp
from torchloom.shape_lib.dtypes import INT8, INT16

_FREE = {
    *(f"arith.{cast}" for cast in ("extf", "truncf", "extsi", "extui", "trunci", "index_cast")),
    *(f"arith.{cast}" for cast in ("sitofp", "uitofp", "constant")),
    "linalg.yield",
    "tensor.extract",
}
_SHIFT_AND_SCALE = ["arith.subf", "arith.mulf"]

LONG_REDUCTION = 512
"""Beside this many terms, it costs nothing to store their result."""


def functions_on_tensors(module: ModuleOp) -> list[FuncOp]:
    """The functions that have kernels. Those on memrefs are loops already."""
    return [f for f in functions(module) if any(map(is_tensor, (*f.args, *returned(f))))]


def blocks_outside_kernels(function: FuncOp) -> list[Block]:
    """The function's own block, and those of its branches and loops."""
    return [x for x in nested_blocks(function) if not isinstance(x.parent_op(), ExecuteRegionOp)]


def is_anchor(op: Operation | None) -> bool:
    return isinstance(op, AnchorOp)


def is_uniform(op: Operation | None) -> bool:
    """Whether `op` gives a tensor whose elements are all alike, and so needs no memory."""
    if op is not None and op.name == "arith.constant":
        value = op.properties["value"]
        return isinstance(value, DenseIntOrFPElementsAttr) and len(value) == 1
    return op is not None and op.name in ("tensor.empty", "linalg.fill")


def is_cheap(op: Operation) -> bool:
    """Whether `op` only moves or casts elements of one tensor, and so is cheap to repeat."""
    if not isinstance(op, GenericOp) or reduced_loops(op):
        return False
    body = list(op.body.walk())
    sources = sum(map(is_tensor, op.inputs)) + sum(inner.name == "tensor.extract" for inner in body)
    is_table = not sources and len(op.iterator_types) == 1  # It is cheaper to look up.
    is_free = all(inner.name in _FREE or _is_on_indices(inner) for inner in body)
    return sources <= 1 and is_free and not is_table


def is_dequantizing(op: Operation | None) -> bool:
    """Whether `op` makes floats of one tensor of bytes or halfwords, by a scale and any shift."""
    if not isinstance(op, GenericOp) or reduced_loops(op) or len(op.results) != 1:
        return False
    sources = [x for x in captured(op) if is_tensor(x) and not is_uniform(producer(x))]
    arithmetic = [inner.name for inner in op.body.walk() if computes_data(inner)]
    dtypes = [dtype_of(x.type) for x in sources]
    return dtypes in ([INT8], [INT16]) and arithmetic in (_SHIFT_AND_SCALE, _SHIFT_AND_SCALE[1:])


def computes_data(op: Operation) -> bool:
    """Whether `op` is arithmetic on elements, and not on indices, nor a mere load or cast."""
    return bool(op.results) and not (op.regions or op.name in _FREE or _is_on_indices(op))


def moved_tensor(op: Operation | None) -> SSAValue | None:
    """The one tensor of which `op` copies elements, if it does nothing else."""
    if not isinstance(op, GenericOp) or reduced_loops(op) or len(op.results) != 1:
        return None
    moves = ("tensor.extract", "scf.if", "scf.yield", "linalg.yield")
    if not all(inner.name in moves or _is_on_indices(inner) for inner in op.body.walk()):
        return None
    sources = [x for x in captured(op) if x not in op.outputs and x.type not in (IndexType(), i1)]
    is_single = len(sources) == 1 and op.body.block.args[-1].first_use is None
    return sources[0] if is_single and is_tensor(sources[0]) else None


def _is_on_indices(op: Operation) -> bool:
    types = (*op.operand_types, *op.result_types)
    return bool(op.results) and not op.regions and all(t in (IndexType(), i1) for t in types)
