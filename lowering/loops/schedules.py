"""Which schedule a kernel gets, and which layout suits it."""

from collections.abc import Mapping
from functools import partial

from xdsl.ir import SSAValue

from torchloom.dialects.loom import ConvolutionOp, ScatterOp, SeparableOp
from torchloom.lowering.loops import grid, pointwise, scatter
from torchloom.lowering.loops.convolution import (
    DenseConvolution,
    channels_last,
)
from torchloom.lowering.loops.depthwise import DepthwiseConvolution
from torchloom.lowering.loops.kernel import Kernel, Scheduling
from torchloom.lowering.loops.memory import Buffer
from torchloom.lowering.loops.reductions import fold_in_lanes
from torchloom.lowering.loops.separable import SeparableSchedule
from torchloom.lowering.loops.tiling import split_run
from torchloom.lowering.loops.winograd import WinogradConvolution
from torchloom.shape_lib.indices import Order
from torchloom.shape_lib.symbolic import product, surely

_FEWEST_CHANNELS = 16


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


def schedule(s: Scheduling) -> None:
    if s.target.is_gpu:
        return grid.schedule(s)
    s.elements.fold_shared = partial(fold_in_lanes, s.b, s.target.lanes(4))
    match s.kernel.anchor:
        case SeparableOp() as op:
            SeparableSchedule(s, op).run()
        case ConvolutionOp() as op if op.depthwise:
            DepthwiseConvolution(s, op).run()
        case ConvolutionOp() as op:
            (WinogradConvolution if op.winograd else DenseConvolution)(s, op).run()
        case ScatterOp() as op:
            scatter.schedule(s, op)
        case _:
            pointwise.schedule(s)
