"""Puts a convolution's filters into blocks that are a whole number of the target's vectors.

Bytes stay bytes. Their channels go into runs, each of which one `loom.dot` takes.
"""

from dataclasses import dataclass, field
from typing import Any

import numpy as np
from xdsl.context import Context
from xdsl.dialects import scf
from xdsl.dialects.builtin import ModuleOp, UnitAttr
from xdsl.passes import ModulePass
from xdsl.rewriter import InsertPoint, Rewriter

from torchloom.dialects.builtin_types import dtype_of
from torchloom.dialects.formulas import round_up
from torchloom.dialects.functions import functions
from torchloom.dialects.loom import RECTIFIED, ConvolutionOp
from torchloom.lowering.backends import backend_of
from torchloom.lowering.builder.tensors import Tensor
from torchloom.lowering.builder.values import Value
from torchloom.lowering.expand import Expansion
from torchloom.lowering.planning.costs import Costs
from torchloom.passes.constants import Constants
from torchloom.passes.winograd import pays_in_halfwords
from torchloom.shape_lib.dtypes import INT8
from torchloom.shape_lib.indices import ravel, replaced, unravel
from torchloom.shape_lib.meta import Ranked
from torchloom.shape_lib.symbolic import Dim, all_of, ceil_div, constant, minimum


@dataclass(frozen=True)
class PackWeights(ModulePass):
    """Packs the weights of unpacked convolutions into blocks of filters."""

    name = "loom-pack-weights"

    block: int = field(default=0, metadata={"help": "filters in a block; 0 lets the target decide"})

    def __post_init__(self) -> None:
        if self.block not in (0, 4, 8, 16, 32, 48, 64):
            raise ValueError("block must be 4, 8, 16, 32, 48 or 64")

    def apply(self, ctx: Context, module: ModuleOp) -> None:
        for function in functions(module):
            ops = [op for op in function.walk() if isinstance(op, ConvolutionOp) and op.unpacked]
            constants = Constants(function) if ops else None
            for op in ops:
                assert constants is not None
                self._pack(op, constants, backend_of(module).costs)

    def _pack(self, op: ConvolutionOp, constants: Constants, costs: Costs) -> None:
        context = Expansion(indexing := constants.indexing, op)
        weights, axis = context.tensor(op.weights), op.channel_dim + 1
        leading, (filters, *taps, channels) = weights.shape[:axis], weights.shape[axis:]
        block = self.block or costs.filter_block(filters, dtype_of(op.result.type))
        outer = (*leading, ceil_div(filters, block), *taps)
        like = Ranked((*outer, channels, block), dtype_of(op.result.type))
        if op.multiplies_bytes:
            depth = _choose_depth(op, channels, constants, costs)
            like = Ranked((*outer, ceil_div(channels, depth), block, depth), INT8)
            _fill_up_channels(op, Expansion(indexing, op), leading[-1], channels, depth)
        packed = _packed(weights, axis, like)
        # Weights must be in memory, so they are made outside a kernel.
        kernel = op.parent_op()
        before = kernel if isinstance(kernel, scf.ExecuteRegionOp) else op
        Rewriter.inline_block(context.block, InsertPoint.before(before))
        op.operands[1] = packed.ssa
        del op.properties["unpacked"]


def _choose_depth(op: ConvolutionOp, channels: Dim, constants: Constants, costs: Costs) -> int:
    """Four channels, if the target can multiply the input's bytes exactly. Else two, widened."""
    target = costs.target
    if target.has_byte_dot and bool(op.unsigned) == target.prefers_unsigned:
        return 4
    if not (op.unsigned and target.multiplies_byte_pairs):
        return 2
    is_static = isinstance(channels, int)
    if is_static and op.weights in constants and pays_in_halfwords(op, constant(channels), costs):
        return 2
    if _pairs_fit(constants.array(op.weights)):
        op.pairs_fit = UnitAttr()
        return 4
    # The plan then splits the input's large pairs, which costs little only if they are few.
    splits = RECTIFIED in op.attributes and is_static and channels >= costs.fewest_split_channels
    return 4 if splits else 2


def _pairs_fit(weights: Any) -> bool:
    """Whether two neighbouring channels' products fit 16 bits, whatever the unsigned input is."""
    if weights is None:
        return False
    pairs = weights[..., : weights.shape[-1] - 1 : 2].astype(np.int16) + weights[..., 1::2]
    # With unlike signs each product alone is the worst case, and that fits.
    return bool((abs(pairs) <= 2**15 // 255).all())


def _fill_up_channels(
    op: ConvolutionOp, context: Expansion, groups: Dim, channels: Dim, depth: int
) -> None:
    """Repeats the last channel of each group until its run is full. The weights there are 0."""
    if (filled := round_up(channels, depth)) == channels:
        return
    x, split = context.tensor(op.input), op.channel_dim

    def element(*index: Dim) -> Value:
        group, channel = unravel(index[split], (groups, filled))
        return x[replaced(index, split, group * channels + minimum(channel, channels - 1))]

    like = Ranked(replaced(x.shape, split, groups * filled), x.dtype)
    op.operands[0] = context.b.tabulate(like, element).ssa
    Rewriter.inline_block(context.block, InsertPoint.before(op))


def _packed(weights: Tensor, axis: int, like: Ranked) -> Tensor:
    b, last = weights.builder, weights.rank - 1
    block, *run = like.shape[last + 1 :]

    def element(*index: Dim) -> Value:
        filter_ = index[axis] * block + index[last + 1]
        channel = ravel((index[last], *index[last + 2 :]), (like.shape[last], *run))
        at = (*index[:axis], filter_, *index[axis + 1 : last], channel)
        return b.when(
            all_of(filter_ < weights.shape[axis], not run or channel < weights.shape[last]),
            lambda: weights[at].to(like.dtype),
            lambda: b.constant(0, like.dtype),
        )

    return b.tabulate(like, element)
