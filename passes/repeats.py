"""For fusion: whether a read takes an element twice, and what computing one again would cost."""

from collections.abc import Sequence

from xdsl.dialects.linalg.ops import GenericOp
from xdsl.ir import Operation

from torchloom.dialects.builtin_types import dtype_of
from torchloom.dialects.dataflow import captured, is_tensor, producer
from torchloom.dialects.indexing import Indexing, Read, reduced_loops
from torchloom.dialects.kernels import computes_data, is_cheap, is_uniform
from torchloom.dialects.unrolling import unrolled_loops
from torchloom.shape_lib.indices import Shape
from torchloom.shape_lib.symbolic import (
    Dim,
    Symbol,
    index_below,
    product,
    surely,
    symbols_of,
    terms,
)

_MOST_REPEATED_STEPS = 4


def own_index(indexing: Indexing, op: Operation) -> Shape:
    return tuple(map(index_below, indexing.shape(op.results[0])))


def spreads(
    indexing: Indexing, op: Operation | None, steps: int = _MOST_REPEATED_STEPS, ratio: int = 4
) -> bool:
    """Whether `op` is a few steps from tensors that are `ratio` times smaller, and so cheap."""
    if not isinstance(op, GenericOp) or not is_elementwise(indexing, op):
        return is_uniform(op)
    work = arithmetic_of(op)
    if (steps := steps - max(len(work), 1)) < 0 or any(map(is_function, work)):
        return False
    size = product(indexing.shape(op.results[0]))
    return all(
        surely(ratio * product(indexing.shape(read.tensor)) <= size)
        or spreads(indexing, producer(read.tensor), steps, ratio)
        for read in indexing.reads(op, own_index(indexing, op))
    )


def gathers(indexing: Indexing, read: Read) -> bool:
    used = symbols_of(*read.index) & indexing.origins.keys()
    return not all(map(indexing.is_size, used))


def is_elementwise(indexing: Indexing, op: Operation) -> bool:
    """Whether `op` reads in no loop and at no loaded index, where repeats cannot be counted."""
    if not isinstance(op, GenericOp) or reduced_loops(op):
        return False
    index = own_index(indexing, op)
    used = symbols_of(*(at for read in indexing.reads(op, index) for at in read.index))
    return all(map(indexing.is_size, used - symbols_of(*index)))


def only_moves(op: Operation) -> bool:
    size = dtype_of(op.results[0].type).size
    sources = filter(is_tensor, captured(op))
    return is_cheap(op) and all(dtype_of(x.type).size <= size for x in sources)


def reads_once(indexing: Indexing, op: Operation, read: Read) -> bool:
    if not isinstance(op, GenericOp):
        return True
    return _is_one_to_one(indexing, indexing.extents(op), indexing.shape(read.tensor), read)


def reads_once_at(indexing: Indexing, op: Operation, index: Shape, read: Read) -> bool:
    """As `reads_once`, but leaving out the loops and axes at which the index is a constant."""
    if not isinstance(op, GenericOp):
        return True
    unrolled = unrolled_loops(indexing, op)
    loops = enumerate(zip(indexing.extents(op), indexing.loops_at(op, index)))
    extents = [size for n, (size, at) in loops if n not in unrolled and not isinstance(at, int)]
    axes = zip(indexing.shape(read.tensor), read.index)
    return _is_one_to_one(indexing, extents, [n for n, at in axes if not isinstance(at, int)], read)


def _is_one_to_one(
    indexing: Indexing, extents: Sequence[Dim], sizes: Sequence[Dim], read: Read
) -> bool:
    if read.is_repeated:
        return False
    count, available = product(extents), product(sizes)
    if surely(count <= available):
        return True
    # Sizes do not tell, so ask whether every loop moves the read by whole steps.
    steps = [
        {f for term in terms(i) for f in term if isinstance(f, Symbol)} - indexing.origins.keys()
        for i in read.index
    ]
    if len(set().union(*steps)) < sum(extent != 1 for extent in extents):
        return False
    if not read.is_conditional:
        return not surely(count > available)
    # Padding has more results than reads. But two loops along one axis may overlap.
    return all(len(own) <= 1 for own in steps) or not surely(count >= 2 * available)


def arithmetic_of(op: Operation) -> list[str]:
    return [inner.name for inner in op.regions[0].walk() if computes_data(inner)]


def is_function(name: str) -> bool:
    return name.startswith("math.") and name != "math.fma"
