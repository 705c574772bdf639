"""How a vector's load or store is aligned, if its buffer is. A GPU's wide accesses need that."""

import math

from xdsl.ir import Operation, SSAValue

from torchloom.dialects.builtin_types import dtype_of, lanes_of, sizes_of
from torchloom.dialects.dataflow import producer
from torchloom.lowering.llvm.unrolling import constant_of

WIDEST_ACCESS = 16  # bytes

_KEEPING = ("arith.addi", "arith.subi", "arith.index_cast", "arith.extsi", "arith.trunci")


def _factor(x: SSAValue) -> int:
    """The greatest power of two, up to `WIDEST_ACCESS`, that surely divides an integer."""
    if (op := producer(x)) is None:
        return 1
    if (number := constant_of(x)) is not None:
        return math.gcd(number, WIDEST_ACCESS)
    if op.name == "arith.muli":
        return min(math.prod(map(_factor, op.operands)), WIDEST_ACCESS)
    return min(map(_factor, op.operands)) if op.name in _KEEPING else 1


def _buffer(access: Operation) -> SSAValue:
    return access.operands[access.name == "vector.store"]


def alignment_of(access: Operation) -> int:
    """In bytes, for a `vector.load` or a `vector.store`."""
    vector, buffer = (access.results or access.operands)[0], _buffer(access)
    factor = _factor(access.operands[-1]) if len(sizes_of(buffer.type)) == 1 else 1
    return min(math.gcd(factor, lanes_of(vector.type)) * dtype_of(buffer.type).size, WIDEST_ACCESS)


def vector_buffers(op: Operation) -> list[SSAValue]:
    """Those that `op` could load or store with wider instructions, if they were aligned."""
    accesses = (x for x in op.walk() if x.name in ("vector.load", "vector.store"))
    wide = (x for x in accesses if alignment_of(x) > dtype_of(_buffer(x).type).size)
    return list(dict.fromkeys(map(_buffer, wide)))
