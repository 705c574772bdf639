"""Puts a convolution's filters into blocks that are a whole number of the target's vectors."""

from dataclasses import dataclass, field

from xdsl.context import Context
from xdsl.dialects import scf
from xdsl.dialects.builtin import ModuleOp
from xdsl.passes import ModulePass
from xdsl.rewriter import InsertPoint, Rewriter

from torchloom.dialects.builtin_types import dtype_of
from torchloom.dialects.functions import functions
from torchloom.dialects.indexing import Indexing
from torchloom.dialects.loom import ConvolutionOp
from torchloom.lowering.backends import backend_of
from torchloom.lowering.builder.tensors import Tensor
from torchloom.lowering.builder.values import Value
from torchloom.lowering.expand import Expansion
from torchloom.lowering.planning.costs import Costs
from torchloom.shape_lib.meta import Ranked
from torchloom.shape_lib.symbolic import Dim, ceil_div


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
            indexing = Indexing(function) if ops else None
            for op in ops:
                assert indexing is not None
                self._pack(op, Expansion(indexing, op), backend_of(module).costs)

    def _pack(self, op: ConvolutionOp, context: Expansion, costs: Costs) -> None:
        weights, axis, dtype = (
            context.tensor(op.weights),
            op.channel_dim + 1,
            dtype_of(op.result.type),
        )
        *leading, filters = weights.shape[: axis + 1]
        block = self.block or costs.filter_block(filters, dtype)
        like = Ranked(
            (*leading, ceil_div(filters, block), *weights.shape[axis + 1 :], block), dtype
        )
        packed = _packed(weights, axis, like)
        # Weights must be in memory, so they are made outside a kernel.
        kernel = op.parent_op()
        before = kernel if isinstance(kernel, scf.ExecuteRegionOp) else op
        Rewriter.inline_block(context.block, InsertPoint.before(before))
        op.operands[1] = packed.ssa
        del op.properties["unpacked"]


def _packed(weights: Tensor, axis: int, like: Ranked) -> Tensor:
    b, block = weights.builder, like.shape[-1]

    def element(*index: Dim) -> Value:
        filter_ = index[axis] * block + index[-1]
        return b.when(
            filter_ < weights.shape[axis],
            lambda: weights[*index[:axis], filter_, *index[axis + 1 : -1]].to(like.dtype),
            lambda: b.constant(0, like.dtype),
        )

    return b.tabulate(like, element)
