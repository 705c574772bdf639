"""Plans for a kernel with a `loom.convolution`: tiles of pixels, and how many stay in registers."""

import math
from collections.abc import Collection, Mapping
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
    round_up,
)
from torchloom.dialects.loom import ConvolutionOp
from torchloom.lowering.loops.convolution import channels_last, convolution_tiler
from torchloom.lowering.loops.direct import may_transpose_results
from torchloom.lowering.loops.sweeps import vector_axes
from torchloom.lowering.loops.kernel import Kernel
from torchloom.lowering.loops.tiling import Tiler
from torchloom.lowering.planning.costs import USUAL_SIZE, Costs
from torchloom.shape_lib.symbolic import ceil_div, constant, product, split_multiple, surely

_LARGEST_SHAPES = 64  # Smaller tiles of patches never win, and trying them all takes long.


def plan_convolution(kernel: Kernel, op: ConvolutionOp, costs: Costs) -> list[plans.Plan]:
    tiler = convolution_tiler(kernel, op)
    if op.depthwise:
        return [_plan_depthwise(op, tiler, costs)]
    weights, split = kernel.indexing.shape(op.weights), op.channel_dim
    block, channels = constant(weights[-1]), tiler.formula(weights[-2])
    dtype = dtype_of(op.result.type)
    most, units = costs.most_pixels(block, dtype), {}
    if op.winograd:
        sides = list(map(constant, kernel.indexing.shape(op.winograd)[1:3]))
        units = {axis.dim: side - axis.taps + 1 for side, axis in zip(sides, op.windows)}
        most_patches = costs.most_patches(math.prod(sides), constant(weights[-2]))
        tile = _choose_patches(tiler, units, most_patches, most, costs)
    else:
        changing = [dim for dim in range(split) if weights[dim] != 1]
        tile = _choose_pixels(op, tiler, channels, costs, changing)
    tile_count = multiplied(ceil_divided(tiler.size(dim), size) for dim, size in tile.items())
    taps = math.prod(axis.taps for axis in op.windows)
    pixels = greatest(multiplied(tile.values()), costs.fewest_pixels_of_work)
    shares = least(
        ceil_divided(costs.few_tiles, tiler.formula(weights[split]) * tile_count),
        ceil_divided(pixels * tiler.size(split) * channels * (taps * block), costs.task_work),
    )
    tiler.choose(split, ceil_divided(tiler.size(split), shares))
    rows = product(ceil_div(x.value, units.get(dim, 1)) for dim, x in tile.items())
    at_once = costs.pixels_at_once(rows, most)
    row_bytes = block * dtype.size
    fields: dict[str, Any] = {
        "tile": tiler.tile,
        "lanes": costs.lanes,
        "registers": costs.finishing_registers,
        "input_registers": costs.registers,
        "blocks": max(costs.filters_at_once // block, 1),
        "channels": costs.channels_at_once(weights[-2], row_bytes * (1 if units else taps)),
        "transposes": _what_to_transpose(kernel, op, costs),
        "prefetches": costs.prefetches(row_bytes, ceil_div(rows, at_once)),
    }
    if op.winograd:
        return [plans.Winograd(**fields, pixels=1, patches=at_once)]
    return [plans.Direct(**fields, pixels=at_once)]


def _what_to_transpose(kernel: Kernel, op: ConvolutionOp, costs: Costs) -> str:
    """The rest of the kernel runs on the side of the transpose where its operands lie in order."""
    sizes, split = [span.size for span in kernel.anchor_box], op.channel_dim
    row, interleaved = vector_axes(sizes, kernel.anchor_order)
    if row in (None, split) or interleaved or not costs.copy_pays_for_convolution(sizes[split]):
        return "nothing"
    along, across = (kernel.index[kernel.crop[dim].follower or 0] for dim in (row, split))
    addresses = (kernel.layouts[x.tensor].address(x.index) for x in kernel.stored_reads(kernel.index))
    strides = [[split_multiple(x, own)[0] for own in (along, across)] for x in addresses]
    has_channels_last = any(step not in (0, 1) and channel == 1 for step, channel in strides)
    return "results" if has_channels_last and may_transpose_results(kernel) else "sums"


def _choose_pixels(
    op: ConvolutionOp, tiler: Tiler, channels: Operand, costs: Costs, single: Collection[int] = ()
) -> dict[int, Formula]:
    """Tiles of whole rows where those fit, and of size 1 along the `single` axes."""
    inputs_per_pixel = Formula.of(channels) * math.prod(axis.stride for axis in op.windows)
    pixels = least(costs.input_elements // inputs_per_pixel, costs.most_tile_pixels)
    pixels, tile = greatest(pixels, costs.fewest_tile_pixels), {}
    rows = costs.fewest_tile_rows if sum(axis.taps > 1 for axis in op.windows) > 1 else 1
    for dim in reversed(channels_last(op)[:-1]):
        tile[dim] = tiler.choose(dim, 1 if dim in single else ceil_divided(pixels, rows))
        pixels, rows = ceil_divided(pixels, tile[dim]), 1
    return tile


def _choose_patches(
    tiler: Tiler, units: Mapping[int, int], most: int, most_at_once: int, costs: Costs
) -> dict[int, Formula]:
    """The tile, in whole patches, that costs least over the whole image."""
    sizes = (span.size if isinstance(span.size, int) else USUAL_SIZE for span in tiler.spans[2:])
    height, width = (math.ceil(size / unit) for size, unit in zip(sizes, units.values()))

    def cost(shape: tuple[int, int]) -> float:
        at_once = costs.pixels_at_once(math.prod(shape), most_at_once)
        heights, widths = (
            [min(size, whole - start) for start in range(0, whole, size)]
            for size, whole in zip(shape, (height, width))
        )
        return sum(costs.winograd_tile_cost(h, w, at_once) for h in heights for w in widths)

    shapes = [
        (h, w) for h in range(1, min(height, most) + 1) for w in range(1, min(width, most // h) + 1)
    ]
    best = min(sorted(shapes, key=math.prod)[-_LARGEST_SHAPES:], key=cost)
    tile = {0: 1, 2: best[0] * units[2], 3: best[1] * units[3]}
    return {dim: tiler.choose_exactly(dim, size) for dim, size in tile.items()}


def _plan_depthwise(op: ConvolutionOp, tiler: Tiler, costs: Costs) -> plans.Depthwise:
    channels = tiler.choose(op.channel_dim, costs.depthwise_channels, costs.lanes)
    tile = _choose_pixels(op, tiler, channels, costs)
    fills_lanes = bool(op.windows) and surely(channels.value >= costs.lanes)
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
    )
