"""Which schedule a kernel gets."""

from functools import partial

from torchloom.dialects.loom import ConvolutionOp, ScatterOp, SeparableOp
from torchloom.lowering.loops import grid, pointwise, scatter
from torchloom.lowering.loops.convolution import DenseConvolution
from torchloom.lowering.loops.depthwise import DepthwiseConvolution
from torchloom.lowering.loops.kernel import Scheduling
from torchloom.lowering.loops.reductions import fold_in_lanes
from torchloom.lowering.loops.separable import SeparableSchedule
from torchloom.lowering.loops.winograd import WinogradConvolution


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
