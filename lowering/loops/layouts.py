"""Which layout suits a kernel's results, and which of its sources had better be copied first."""

from collections.abc import Mapping

from xdsl.ir import SSAValue

from torchloom.dialects.loom import ConvolutionOp, SeparableOp
from torchloom.lowering.loops.convolution import channels_last
from torchloom.lowering.loops.kernel import Kernel
from torchloom.lowering.loops.memory import Buffer
from torchloom.lowering.loops.tiling import split_run
from torchloom.shape_lib.indices import Order
from torchloom.shape_lib.symbolic import product, surely

_FEWEST_CHANNELS = 16
_GATHERS_WORTH_A_COPY = 2  # for each element of the copy


def natural_order(kernel: Kernel, buffers: Mapping[SSAValue, Buffer]) -> Order:
    """The layout that the kernel writes most cheaply."""
    match kernel.anchor:
        case SeparableOp(inputs=inputs):
            return kernel.result_order(kernel.source_order(inputs[0], buffers))
        case ConvolutionOp() as op:
            return kernel.result_order(channels_last(op))
    return kernel.source_order(kernel.results[0], buffers)


def layouts_to_suit(
    kernel: Kernel, buffers: Mapping[SSAValue, Buffer], destination: Buffer
) -> dict[SSAValue, Order]:
    """An anchor's source that had better be transposed as a whole than gathered tile by tile."""
    if (op := kernel.anchor) is None or (source := buffers.get(op.operands[0])) is None:
        return {}
    if isinstance(op, ConvolutionOp):
        wanted, pays = channels_last(op), surely(source.shape[op.channel_dim] >= _FEWEST_CHANNELS)
    elif isinstance(op, SeparableOp):
        wanted = kernel.anchor_order(destination.order)
        pays = not surely(2 * product(source.shape) > product(destination.shape))
    else:
        return {}
    have, want = (split_run(source.shape, order)[0] for order in (source.order, wanted))
    return {op.operands[0]: wanted} if pays and have != want else {}


def cheaper_layouts(kernel: Kernel, buffers: Mapping[SSAValue, Buffer]) -> dict[SSAValue, Order]:
    """Sources that are looked up in so often that a copy pays, with a plain axis innermost."""
    reads, orders = kernel.stored_reads(kernel.index, buffers), {}
    for x in dict.fromkeys(read.tensor for read in reads):
        own, source = [read.index for read in reads if read.tensor is x], buffers[x]
        moving = [axis for axis in source.order if source.shape[axis] != 1]
        plain = [a for a in moving if own[0][a] in kernel.index and not surely(source.shape[a] < 8)]
        is_rare = len(own) * product(kernel.shape) < _GATHERS_WORTH_A_COPY * product(source.shape)
        if plain and kernel.lookups_of(own[0][moving[-1]]) and not surely(is_rare):
            orders[x] = (*(axis for axis in source.order if axis != plain[-1]), plain[-1])
    return orders
