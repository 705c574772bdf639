"""The pixels of a convolution's tile, numbered so that they are the rows of a matrix."""

from collections.abc import Callable, Sequence

from torchloom.dialects.formulas import round_up
from torchloom.lowering.builder.control import Builder
from torchloom.lowering.loops.memory import allocate, load, store
from torchloom.lowering.loops.tiling import Box
from torchloom.shape_lib.dtypes import INT64
from torchloom.shape_lib.indices import Shape, ravel, replaced
from torchloom.shape_lib.symbolic import Dim, product


def pixel_table(
    b: Builder, box: Box, dims: Sequence[int], multiple: int, entries: Callable[[Shape], Shape]
) -> Callable[[Dim], Shape]:
    """Looks up `entries(index)` by the number of a pixel, which would otherwise take divisions.

    Entries are affine in the index. Pixels run along `dims`. Spare ones, up to a `multiple`,
    repeat the last one.
    """
    sizes, corner = [box[dim].size for dim in dims], tuple(span.start for span in box)
    count, capacity = product(sizes), round_up(product(box[dim].limit for dim in dims), multiple)
    first = entries(corner)
    last = entries(tuple(span.last if n in dims else span.start for n, span in enumerate(box)))
    ends = [entries(replaced(corner, dim, box[dim].last)) for dim in dims]
    changing = (n for n, entry in enumerate(first) if any(end[n] != entry for end in ends))
    tables = {n: allocate(b, [capacity], INT64) for n in changing}

    def write(pixel: Dim, row: Shape) -> None:
        for n, table in tables.items():
            store(b, table, pixel, b.value(row[n], INT64))

    def fill(index: Shape, offsets: Shape) -> None:
        if len(offsets) == len(dims):
            return write(ravel(offsets, sizes), entries(index))
        dim = dims[len(offsets)]
        for offset in b.each(box[dim].size):
            fill(replaced(index, dim, box[dim].start + offset), (*offsets, offset))

    fill(corner, ())
    for spare in b.each(round_up(count, multiple) - count):
        write(count + spare, last)
    return lambda pixel: tuple(
        b.index(load(b, tables[n], pixel)) if n in tables else x for n, x in enumerate(first)
    )
