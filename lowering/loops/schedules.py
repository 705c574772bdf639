"""Which schedule a kernel gets, and which layout suits it."""

from collections.abc import Mapping

from xdsl.ir import SSAValue

from torchloom.dialects.loom import ConvolutionOp, ScatterOp, SeparableOp
from torchloom.lowering.loops import pointwise, scatter
from torchloom.lowering.loops.convolution import (
    DenseConvolution,
    DepthwiseConvolution,
    channels_last,
)
from torchloom.lowering.loops.kernel import Kernel, Scheduling
from torchloom.lowering.loops.memory import Buffer
from torchloom.lowering.loops.separable import SeparableSchedule
from torchloom.lowering.loops.winograd import WinogradConvolution
from torchloom.shape_lib.indices import Order
from torchloom.shape_lib.symbolic import symbols_of


def natural_order(kernel: Kernel, buffers: Mapping[SSAValue, Buffer]) -> Order:
    """The layout that the kernel writes most cheaply."""
    match kernel.anchor:
        case SeparableOp(inputs=inputs):
            return kernel.result_order(kernel.source_order(inputs[0], buffers))
        case ConvolutionOp() as op:
            return kernel.result_order(channels_last(op))
    return kernel.source_order(kernel.results[0], buffers)


def schedule(s: Scheduling) -> None:
    match s.kernel.anchor:
        case SeparableOp() as op:
            SeparableSchedule(s, op).run()
        case ConvolutionOp() as op if op.depthwise:
            DepthwiseConvolution(s, op).run()
        case ConvolutionOp() as op:
            is_static = not symbols_of(*(span.size for span in s.anchor_box()[2:]))
            (WinogradConvolution if op.winograd and is_static else DenseConvolution)(s, op).run()
        case ScatterOp() as op:
            scatter.schedule(s, op)
        case _:
            pointwise.schedule(s)
