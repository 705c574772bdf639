"""Plans for a kernel with a `loom.convolution`: tiles of pixels, and how many stay in registers."""

import itertools
import math
from collections.abc import Collection, Iterable
from typing import Any

from torchloom.dialects import plans
from torchloom.dialects.builtin_types import dtype_of
from torchloom.dialects.formulas import (
    Formula,
    Operand,
    ceil_divided,
    greatest,
    least,
    multiplied,
)
from torchloom.dialects.kernels import computes_data
from torchloom.dialects.loom import ConvolutionOp
from torchloom.lowering.loops.convolution import channels_last, convolution_tiler, packed_shape
from torchloom.lowering.loops.direct import (
    may_finish_in_registers,
    may_split_pairs,
    may_transpose_results,
)
from torchloom.lowering.loops.kernel import Kernel
from torchloom.lowering.loops.sweeps import vector_axes
from torchloom.lowering.loops.tiling import Tiler
from torchloom.lowering.planning.costs import USUAL_SIZE, Costs
from torchloom.shape_lib.symbolic import Dim, ceil_div, constant, product, split_multiple, surely

_MOST_SHAPES = 48  # of a tile of patches, from the largest. Smaller ones never win.

Tile = dict[int, int]
"""A size for each axis but the channels."""


def plan_convolution(kernel: Kernel, op: ConvolutionOp, costs: Costs) -> list[plans.Plan]:
    if op.depthwise:
        return [_plan_depthwise(kernel, op, convolution_tiler(kernel, op), costs)]
    return [ProductPlanner(kernel, costs).plan()]


class ProductPlanner:
    """For the direct schedule and Winograd's. A row of the product is a pixel, or a patch."""

    def __init__(self, kernel: Kernel, costs: Costs) -> None:
        op = kernel.anchor
        assert isinstance(op, ConvolutionOp)
        self.kernel, self.op, self.costs = kernel, op, costs
        self.tiler = convolution_tiler(kernel, op)
        self.weights, self.split = packed_shape(kernel, op), op.channel_dim
        self.block, self.dtype = constant(self.weights[-1]), dtype_of(op.result.type)
        self.filters = kernel.indexing.shape(op.output)[self.split] // self.weights[self.split]
        self.most_rows = costs.most_pixels(self.block, self.dtype)
        self.taps = self.products = math.prod(axis.taps for axis in op.windows)
        self.changing = [dim for dim in range(self.split) if self.weights[dim] != 1]
        self.units: Tile = {}
        if op.winograd:
            sides = list(map(constant, kernel.indexing.shape(op.winograd)[1:3]))
            self.units = {axis.dim: side - axis.taps + 1 for side, axis in zip(sides, op.windows)}
            self.products = math.prod(sides)

    def plan(self) -> plans.Direct:
        tile = self._choose_tile().items()
        return self.plan_for(product(ceil_div(x.value, self.units.get(dim, 1)) for dim, x in tile))

    def plan_for(self, rows: Dim) -> plans.Direct:
        """With the tile that has been chosen, which has so many `rows`."""
        costs, tiler, channels = self.costs, self.tiler, self.weights[-2]
        at_once, row_bytes = (
            costs.pixels_at_once(rows, self.most_rows),
            self.block * self.dtype.size,
        )
        weight_bytes = self.weights[self.split + 1] * channels * self.products * row_bytes
        fields: dict[str, Any] = {
            "tile": tiler.tile,
            "lanes": costs.lanes,
            "registers": costs.finishing_registers,
            "input_registers": costs.registers,
            "blocks": max(costs.filters_at_once // self.block, 1),
            "channels": costs.channels_at_once(
                channels, row_bytes * (1 if self.units else self.taps)
            ),
            "prefetches": costs.prefetches(weight_bytes, row_bytes, ceil_div(rows, at_once)),
            "transposes": _what_to_transpose(self.kernel, self.op, costs),
        }
        if self.op.winograd:  # Its direct loops are seldom run, so they are kept short.
            return plans.Winograd(**fields, pixels=1, patches=at_once)
        in_registers = (
            not fields["channels"]
            and _finishes_in_registers(self.kernel, self.op, costs)
            and may_finish_in_registers(self.kernel, self.op, costs.lanes)
        )
        might_saturate = costs.target.multiplies_byte_pairs and not costs.target.has_byte_dot
        if might_saturate and not self.op.pairs_fit and may_split_pairs(self.kernel, self.op):
            fields["splits_pairs"] = True
        return plans.Direct(**fields, pixels=at_once, stores_sums=not in_registers)

    def _choose_tile(self) -> dict[int, Formula]:
        tiler, most = self.tiler, self.most_tile_pixels
        is_static = all(isinstance(x, int) for x in (*tiler.sizes.values(), self.filters))
        if not is_static and not self.op.winograd:
            return self._share_filters(self.tile_of(most))
        if 0 in tiler.sizes.values():
            tiles = [dict.fromkeys(channels_last(self.op)[:-1], 1)]
        else:
            tiles = self._patch_tiles() if self.op.winograd else self._pixel_tiles(most.value)
        blocks = max(constant(tiler.size(self.split).value), 1)
        shares = sorted({-(-blocks // n) for n in range(1, blocks + 1)}, reverse=True)
        best, share = min(itertools.product(tiles, shares), key=lambda pair: self._time(*pair))
        tile = {dim: tiler.choose_exactly(dim, size) for dim, size in best.items()}
        if not is_static:
            return self._share_filters(tile)
        tiler.choose_exactly(self.split, share)
        return tile

    @property
    def most_tile_pixels(self) -> Formula:
        return _most_pixels(self.op, self.tiler.formula(self.weights[-2]), self.costs)

    def tile_of(self, pixels: Operand, single: Collection[int] = ()) -> dict[int, Formula]:
        """Chooses a tile of about so many `pixels`, with a size of 1 along the `single` axes."""
        return _choose_pixels(self.op, self.tiler, pixels, self.costs, [*self.changing, *single])

    def _pixel_tiles(self, most: int) -> list[Tile]:
        tiles = (self.tile_of(most * sixteenths // 16) for sixteenths in range(16, 3, -1))
        distinct = dict.fromkeys(tuple((d, x.value) for d, x in tile.items()) for tile in tiles)
        return list(map(dict, distinct))

    def _patch_tiles(self) -> list[Tile]:
        height, width = (-(-self._size(dim) // unit) for dim, unit in self.units.items())
        most = self.costs.most_patches(self.products, constant(self.weights[-2]))
        shapes = itertools.product(range(1, min(height, most) + 1), range(1, min(width, most) + 1))
        fitting = sorted((x for x in shapes if math.prod(x) <= most), key=math.prod, reverse=True)
        return [
            {0: 1, 2: h * self.units[2], 3: w * self.units[3]} for h, w in fitting[:_MOST_SHAPES]
        ]

    def _size(self, dim: int) -> int:
        size = self.tiler.spans[dim].size
        return size if isinstance(size, int) else USUAL_SIZE if dim > self.split else 1

    def _time(self, tile: Tile, blocks: int) -> float:
        """Of all tiles, if each has that many `blocks` of filters."""
        units = [self.units.get(dim, 1) for dim in tile]
        halos = {axis.dim: (axis.stride, axis.extent - axis.stride) for axis in self.op.windows}
        at_once = self.costs.pixels_at_once(_rows(tile.values(), units), self.most_rows)
        filters = min(constant(self.filters), self._size(self.split) * self.block)
        cuts = [_pieces(self._size(dim), size) for dim, size in tile.items()]
        channels, tasks = constant(self.weights[-2]), []
        for (own, count), *pieces in itertools.product(
            _pieces(filters, blocks * self.block), *cuts
        ):
            sizes, counts = [size for size, _ in pieces], [count for _, count in pieces]
            reaches = ((size, *halos.get(dim, (1, 0))) for dim, size in zip(tile, sizes))
            inputs = math.prod(size * stride + halo for size, stride, halo in reaches)
            rows = _rows(sizes, units)
            transformed = rows * self.products * bool(self.units)
            time = self.costs.input_time(inputs, transformed)
            time += self.products * self.costs.product_time(
                rows, at_once, own, self.block, self.dtype
            )
            tasks.append(
                (time * channels, count * math.prod(counts) * constant(self.weights[self.split]))
            )
        return self.costs.time_on_threads(tasks)

    def _share_filters(self, tile: dict[int, Formula]) -> dict[int, Formula]:
        """With dynamic sizes, a formula cuts the filters where there would be few tiles."""
        tiler, costs, blocks = self.tiler, self.costs, self.tiler.size(self.split)
        tile_count = multiplied(ceil_divided(tiler.size(dim), size) for dim, size in tile.items())
        pixels = greatest(multiplied(tile.values()), costs.fewest_pixels_of_work)
        work = pixels * blocks * tiler.formula(self.weights[-2]) * (self.taps * self.block)
        shares = least(
            ceil_divided(costs.few_tiles, tiler.formula(self.weights[self.split]) * tile_count),
            ceil_divided(work, costs.task_work),
        )
        tiler.choose(self.split, ceil_divided(blocks, shares))
        return tile


def _rows(sizes: Iterable[int], units: Iterable[int]) -> int:
    return math.prod(-(-size // unit) for size, unit in zip(sizes, units))


def _pieces(whole: int, size: int) -> list[tuple[int, int]]:
    """The sizes of the tiles along an axis, and how many have each."""
    return [piece for piece in ((size, whole // size), (whole % size, 1)) if all(piece)]


def _finishes_in_registers(kernel: Kernel, op: ConvolutionOp, costs: Costs) -> bool:
    """Whether the rest of the kernel is short, and writes vectors of channels."""
    later = (inner for outer in kernel.ops[kernel.ops.index(op) + 1 :] for inner in outer.walk())
    computing = [inner.name for inner in later if computes_data(inner)]
    is_in_order = kernel.anchor_order[-1] == op.channel_dim
    return is_in_order and costs.finishing_in_registers_pays(computing)


def _what_to_transpose(kernel: Kernel, op: ConvolutionOp, costs: Costs) -> str:
    """The rest of the kernel runs on the side of the transpose where its operands lie in order."""
    sizes, split = [span.size for span in kernel.anchor_box], op.channel_dim
    row, interleaved = vector_axes(sizes, kernel.anchor_order)
    if row in (None, split) or interleaved or not costs.copy_pays_for_convolution(sizes[split]):
        return "nothing"
    along, across = (kernel.index[kernel.crop[dim].follower or 0] for dim in (row, split))
    addresses = (
        kernel.layouts[x.tensor].address(x.index) for x in kernel.stored_reads(kernel.index)
    )
    strides = [[split_multiple(x, own)[0] for own in (along, across)] for x in addresses]
    has_channels_last = any(step not in (0, 1) and channel == 1 for step, channel in strides)
    return "results" if has_channels_last and may_transpose_results(kernel) else "sums"


def _most_pixels(op: ConvolutionOp, channels: Operand, costs: Costs) -> Formula:
    inputs_per_pixel = Formula.of(channels) * math.prod(axis.stride for axis in op.windows)
    pixels = least(costs.input_elements // inputs_per_pixel, costs.most_tile_pixels)
    return greatest(pixels, costs.fewest_tile_pixels)


def _choose_pixels(
    op: ConvolutionOp, tiler: Tiler, pixels: Operand, costs: Costs, single: Collection[int] = ()
) -> dict[int, Formula]:
    """Tiles of whole rows where those fit, and of size 1 along the `single` axes."""
    tile = {}
    rows = costs.fewest_tile_rows if sum(axis.taps > 1 for axis in op.windows) > 1 else 1
    for dim in reversed(channels_last(op)[:-1]):
        tile[dim] = tiler.choose(dim, 1 if dim in single else ceil_divided(pixels, rows))
        pixels, rows = ceil_divided(pixels, tile[dim]), 1
    return tile


def _plan_depthwise(
    kernel: Kernel, op: ConvolutionOp, tiler: Tiler, costs: Costs
) -> plans.Depthwise:
    split, view = op.channel_dim, kernel.view(op.input)
    fills_lanes = bool(op.windows) and surely(tiler.size(split).value >= costs.lanes)
    in_place = fills_lanes and view is not None and view[1].strides[split] == 1
    channels = tiler.choose(split, costs.depthwise_channels, costs.lanes)
    tile = _choose_pixels(op, tiler, _most_pixels(op, channels, costs), costs)
    return plans.Depthwise(
        tile=tiler.tile,
        lanes=costs.lanes,
        registers=costs.registers,
        pixels=costs.pixels_at_once(tile[op.windows[-1].dim].value, costs.depthwise_pixels)
        if fills_lanes
        else 1,
        input_registers=costs.registers,
        vectorize="channels" if fills_lanes else "pixels",
        unrolls_row=all(axis.taps <= costs.longest_unrolled_row for axis in op.windows[-1:]),
        stores_input=not in_place,
        stores_sums=not (fills_lanes and _finishes_in_registers(kernel, op, costs)),
    )
