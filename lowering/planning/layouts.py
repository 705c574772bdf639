"""Which layout suits a kernel's results, and which of its sources had better be copied first."""

from xdsl.ir import SSAValue

from torchloom.dialects.builtin_types import dtype_of
from torchloom.dialects.loom import ConvolutionOp, SeparableOp
from torchloom.lowering.loops.convolution import channels_last
from torchloom.lowering.loops.kernel import Kernel
from torchloom.lowering.loops.sweeps import vector_axes
from torchloom.lowering.planning.costs import Costs
from torchloom.shape_lib.indices import Order
from torchloom.shape_lib.symbolic import index_below, product, surely, symbols_of


def natural_order(kernel: Kernel) -> Order:
    """The layout that the kernel writes most cheaply."""
    match kernel.anchor:
        case SeparableOp(inputs=inputs):
            return kernel.result_order(kernel.source_order(inputs[0]))
        case ConvolutionOp() as op:
            return kernel.result_order(channels_last(op))
    return kernel.source_order(kernel.results[0])


def is_weights(x: SSAValue) -> bool:
    """Whether a convolution reads `x` as its weights, which it does best in row-major order."""
    return any(isinstance(op := use.operation, ConvolutionOp) and op.weights is x for use in x.uses)


def copies_for_anchor(kernel: Kernel, costs: Costs) -> dict[SSAValue, Order]:
    """A primitive's input, if it is better transposed as a whole than gathered tile by tile."""
    if not isinstance(op := kernel.anchor, ConvolutionOp | SeparableOp):
        return {}
    if dtype_of(op.operands[0].type) is not dtype_of(op.results[0].type):
        return {}  # Each tile is copied anyway, to convert it.
    if isinstance(op, ConvolutionOp):
        return _copies_for_convolution(kernel, op, costs)
    if (source := kernel.layouts.get(op.operands[0])) is None:
        return {}
    wanted = kernel.anchor_order
    pays = costs.copy_pays_for_filter(product(source.shape), product(kernel.shape))
    have, want = (vector_axes(source.shape, order)[0] for order in (source.order, wanted))
    return {op.operands[0]: wanted} if pays and have != want else {}


def _copies_for_convolution(
    kernel: Kernel, op: ConvolutionOp, costs: Costs
) -> dict[SSAValue, Order]:
    """The stored tensors behind the input that have their channels elsewhere than innermost."""
    index, orders = tuple(map(index_below, kernel.indexing.shape(op.input))), {}
    for read in kernel.sources(op.input, index):
        source, channel = kernel.layouts.get(read.tensor), index[op.channel_dim]
        axes = [axis for axis, at in enumerate(read.index) if channel in symbols_of(at)]
        if source is None or len(axes) != 1 or not isinstance(read.index[axes[0]] - channel, int):
            continue
        wanted = (*(axis for axis in source.order if axis not in axes), *axes)
        have, want = (vector_axes(source.shape, order)[0] for order in (source.order, wanted))
        if have != want and costs.copy_pays_for_convolution(source.shape[axes[0]]):
            orders[read.tensor] = wanted
    return orders


def copies_for_lookups(kernel: Kernel, costs: Costs) -> dict[SSAValue, Order]:
    """Sources whose rows are read through a table of indices, as in `grid_sample`.

    A copy whose innermost axis is read in order, such as the channels, needs no gathers.
    """
    reads, orders = kernel.stored_reads(kernel.index), {}
    for x in dict.fromkeys(read.tensor for read in reads):
        own, source = [read.index for read in reads if read.tensor is x], kernel.layouts[x]
        axes = [axis for axis in source.order if source.shape[axis] != 1]
        lookup = next((index for index in own if axes and kernel.lookups_of(index[axes[-1]])), None)
        in_order = [
            axis
            for axis in axes
            if lookup is not None
            and lookup[axis] in kernel.index
            and not surely(source.shape[axis] < costs.shortest_copied_row)
        ]
        count = sum(costs.usual_steps if r.is_repeated else 1 for r in reads if r.tensor is x)
        pays = costs.copy_pays_for_lookups(count * product(kernel.shape), product(source.shape))
        if in_order and pays:
            orders[x] = (*(axis for axis in source.order if axis != in_order[-1]), in_order[-1])
    return orders
