"""Transposes a matrix in memory, one square of registers at a time."""

from collections.abc import Sequence

from torchloom.lowering.builder.control import Builder
from torchloom.lowering.builder.values import Value
from torchloom.lowering.loops.memory import Buffer
from torchloom.shape_lib.symbolic import Dim, ceil_div

# Processors interleave cheaply within this many bytes of a register, and swap such parts whole.
_GROUP_BYTES = 16


def transpose(
    b: Builder, source: Buffer, destination: Buffer, rows: Dim, columns: Dim, lanes: int
) -> None:
    """Both matrices must have room for `rows` and `columns` rounded up to `lanes`.

    If the source's elements are narrower than the destination's, several of them count as one.
    """
    dtype = destination.storage.dtype
    packed = dtype.size // source.storage.dtype.size
    for i in b.each(ceil_div(rows, lanes)):
        for j in b.each(ceil_div(columns, lanes)):
            row, column = i * lanes, j * lanes
            run = column * packed + b.lane(lanes * packed)
            square = [b.reinterpreted(source.load(b, (row + n, run)), dtype) for n in range(lanes)]
            for n, vector in enumerate(transposed(b, square)):
                destination.store(b, (column + n, row + b.lane(lanes)), vector)


def transposed(b: Builder, square: Sequence[Value]) -> list[Value]:
    rows, size = list(square), len(square)
    group = min(_GROUP_BYTES // rows[0].dtype.size, size)

    def interleave(upper: int) -> list[int]:
        return [
            n // group * group + upper * group // 2 + n % group // 2 + n % 2 * size
            for n in range(size)
        ]

    for _ in range(group.bit_length() - 1):
        starts = (n // group * group + n % group // 2 for n in range(size))
        rows = [
            b.shuffle(rows[i], rows[i + group // 2], interleave(n % 2))
            for n, i in enumerate(starts)
        ]
    for span in (group << step for step in range((size // group).bit_length() - 1)):
        picks = [(n & ~span) + size * bool(n & span) for n in range(size)]
        rows = [
            b.shuffle(rows[n & ~span], rows[n | span], [p + (n & span) for p in picks])
            for n in range(size)
        ]
    return rows
