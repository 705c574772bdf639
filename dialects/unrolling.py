"""Short axes, such as a pixel's channels, and what an op reads once those are unrolled.

With a constant index along such an axis, a concatenation or a write to one channel is no branch.
What the channels have in common is computed once.
"""

import itertools
from collections.abc import Iterator

from xdsl.dialects import scf, tensor
from xdsl.dialects.linalg.ops import GenericOp
from xdsl.ir import Operation

from torchloom.dialects.indexing import Indexing, Read, reduced_loops
from torchloom.dialects.upstream import integer_property
from torchloom.shape_lib.indices import Shape, replaced
from torchloom.shape_lib.symbolic import (
    Dim,
    Symbol,
    Truth,
    all_of,
    constant,
    negate,
    product,
    substitute,
    within,
)

LONGEST_SHORT_AXIS = 4


def is_short(size: Dim) -> bool:
    return isinstance(size, int) and 1 < size <= LONGEST_SHORT_AXIS


def short_axis(shape: Shape) -> int | None:
    """The axis that a kernel of this shape may unroll."""
    return max((axis for axis, size in enumerate(shape) if is_short(size)), default=None)


def unrolled_indices(shape: Shape, index: Shape, axis: int | None) -> list[Shape]:
    if axis is None:
        return [index]
    return [replaced(index, axis, n) for n in range(constant(shape[axis]))]


def unrolled_loops(indexing: Indexing, op: GenericOp) -> list[int]:
    """The loops of a reduction that has few terms. They are always unrolled."""
    loops = reduced_loops(op)
    return loops if is_short(product(indexing.extents(op)[n] for n in loops)) else []


def selected_axis(indexing: Indexing, extract: Operation) -> int | None:
    """A short axis, if it is the only one along which data choose the element to read.

    All elements along it are read, and one is selected.
    """
    source, *index = extract.operands
    positions = enumerate(map(indexing.value, index))
    chosen = [n for n, at in positions if at in indexing.origins and not indexing.is_size(at)]
    return chosen[0] if len(chosen) == 1 and is_short(indexing.shape(source)[chosen[0]]) else None


def unrolled_reads(indexing: Indexing, op: Operation, index: Shape) -> Iterator[Read]:
    """As `Indexing.reads`, but without those that constants in `index` rule out."""
    if isinstance(op, tensor.ConcatOp):
        axis = integer_property(op, "dim")
        for read in indexing.reads(op, index):
            inside = within(read.index[axis], indexing.shape(read.tensor)[axis])
            if inside is not False:
                yield Read(read.tensor, read.index, inside is not True)
    if not isinstance(op, GenericOp):
        return
    loops, unrolled = indexing.loops_at(op, index), unrolled_loops(indexing, op)
    for terms in itertools.product(*(range(constant(indexing.extents(op)[n])) for n in unrolled)):
        here = tuple(dict(zip(unrolled, terms)).get(n, at) for n, at in enumerate(loops))
        given = {
            own: at for own, at in zip(indexing.loop_index(op), here) if isinstance(own, Symbol)
        }
        for read, extract in indexing.reads_in(op, here):
            if extract is None:
                yield read
            elif (is_run := substitute(_guard(indexing, extract), given)) is not False:
                shape, axis_ = indexing.shape(read.tensor), selected_axis(indexing, extract)
                for at in unrolled_indices(shape, read.index, axis_):
                    yield Read(read.tensor, at, is_run is not True, read.is_repeated)


def _guard(indexing: Indexing, op: Operation) -> Truth:
    """When an op in a generic's body runs. A condition on data is a new unknown."""
    if not isinstance(branch := op.parent_op(), scf.IfOp):
        return isinstance(branch, GenericOp) or Symbol("data") > 0
    condition = indexing.value(branch.cond)
    condition = Symbol("data") > 0 if condition is None else condition
    is_then = op.parent_region() is branch.true_region
    return all_of(condition if is_then else negate(condition), _guard(indexing, branch))
