"""Finds where along a row a kernel changes what it reads, as it does at the edge of a padding."""

from collections.abc import Iterator
from itertools import pairwise
from typing import Any

from torchloom.lowering.loops.kernel import Kernel
from torchloom.shape_lib.symbolic import Dim, Node, split_multiple, surely, symbols_of


def margins(kernel: Kernel, axis: int) -> tuple[int, ...]:
    """The numbers of results before and after the longest stretch without a change, if any."""
    size = kernel.shape[axis]
    changes = set(_changes(kernel, kernel.index[axis]))
    if isinstance(size, int):
        cuts = sorted({0, size, *(at for at in changes if isinstance(at, int) and 0 < at < size)})
        start, end = max(pairwise(cuts), key=lambda pair: pair[1] - pair[0], default=(0, 0))
        left, right = start, size - end
    else:
        left = max([0, *(at for at in changes if isinstance(at, int))])
        right = max([0, *(rest for at in changes if isinstance(rest := size - at, int))])
    return (left, right) if left + right and surely(size >= left + right) else ()


def _changes(kernel: Kernel, position: Any) -> Iterator[Dim]:
    """The positions at which a read enters or leaves its tensor, or its index turns."""
    for read in kernel.all_reads:
        for at, size in zip(read.index, kernel.indexing.shape(read.tensor)):
            for difference in (*[at, at - size] * read.is_conditional, *_turns(at)):
                slope, offset = split_multiple(difference, position)
                if slope in (1, -1) and position not in symbols_of(offset):
                    yield -offset * slope


def _turns(x: Any) -> Iterator[Dim]:
    """For each minimum or maximum within `x`, the difference of its sides."""
    if isinstance(x, tuple):
        yield from (turn for part in x for turn in _turns(part))
    elif isinstance(x, Node):
        if x.op in ("min", "max"):
            yield x.args[0] - x.args[1]
        yield from _turns(x.args)
