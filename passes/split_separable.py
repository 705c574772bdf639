"""A GPU's thread visits every combination of its axes' taps, so wide windows go axis by axis."""

from dataclasses import dataclass

from xdsl.context import Context
from xdsl.dialects import arith, tensor
from xdsl.dialects.builtin import AffineMapAttr, ArrayAttr, IndexType, ModuleOp, UnitAttr, i8
from xdsl.dialects.linalg.attrs import IteratorTypeAttr
from xdsl.dialects.linalg.ops import GenericOp, YieldOp
from xdsl.ir import Block, Operation, Region, SSAValue
from xdsl.ir.affine import AffineMap
from xdsl.passes import ModulePass
from xdsl.rewriter import Rewriter

from torchloom.dialects.builtin_types import dtype_of, scalar_type, tensor_type
from torchloom.dialects.functions import functions
from torchloom.dialects.indexing import Indexing
from torchloom.dialects.kernels import blocks_outside_kernels
from torchloom.dialects.loom import SeparableOp
from torchloom.dialects.loom_axes import AxisAttr
from torchloom.dialects.plans import PLAN
from torchloom.lowering.backends import backend_of
from torchloom.lowering.builder.taps import filtered_axes
from torchloom.lowering.planning.costs import Costs
from torchloom.shape_lib.dtypes import INT8
from torchloom.shape_lib.indices import replaced
from torchloom.shape_lib.symbolic import maximum, product


@dataclass(frozen=True)
class SplitSeparable(ModulePass):
    """For a GPU, splits a resize or a pool in two where that saves more taps than it costs."""

    name = "loom-split-separable"

    def apply(self, ctx: Context, module: ModuleOp) -> None:
        costs = backend_of(module).costs
        for function in functions(module):
            blocks = blocks_outside_kernels(function)
            ops = [op for block in blocks for op in block.ops if isinstance(op, SeparableOp)]
            indexing = Indexing(function) if ops else None
            # From the last, because `indexing` does not know what replaces an op.
            for op in reversed(ops):
                first = len(op.axes) - 1 if op.is_ordered else 0  # The outermost reads whole rows.
                if indexing and _pays(op, first, indexing, costs):
                    _split(op, first, indexing)


def _pays(op: SeparableOp, first: int, indexing: Indexing, costs: Costs) -> bool:
    if len(op.axes) == 1 or len(op.inputs) > 1 or op.reversible or PLAN in op.attributes:
        return False
    axes = list(filtered_axes(op, indexing))
    taps = [axis.limit for axis in axes]
    stored = product(replaced(indexing.shape(op.inputs[0]), axes[first].dim, axes[first].after))
    others = product(indexing.shape(op.outputs[0])) * product(replaced(taps, first, 1))
    if axes[-1].weights and axes[-1].tables and not op.is_ordered:
        # As a row shrinks, a warp's taps along it lie in more cache lines.
        others *= maximum(axes[-1].before // axes[-1].after, 1)
    is_bounded = all(isinstance(count, int) for count in taps)
    return costs.splitting_pays(
        others * taps[first], stored * taps[first] + others, stored, is_bounded
    )


def _split(op: SeparableOp, first: int, indexing: Indexing) -> None:
    """Reduces the axis number `first` in an op of its own, and leaves `op` the others."""
    [x], [output], axes = op.inputs, op.outputs, list(op.axes)
    dim, added = axes[first].data.dim, list[Operation]()

    def size_of(like: SSAValue, axis: int) -> SSAValue:
        added.append(number := arith.ConstantOp.from_int_and_width(axis, IndexType()))
        added.append(size := tensor.DimOp(like, number))
        return size.result

    shape = replaced(indexing.shape(x), dim, indexing.shape(output)[dim])
    dynamic = [axis for axis, size in enumerate(shape) if not isinstance(size, int)]
    sizes = [size_of(output if axis == dim else x, axis) for axis in dynamic]
    added.append(empty := tensor.EmptyOp(sizes, tensor_type(shape, dtype_of(output.type))))
    start = sum(len(axis.data.operands) for axis in axes[:first])
    own = slice(start, start + len(axes[first].data.operands))
    tables, is_bytes = list(op.tables), axes[first].data.is_fixed_point

    def part(
        source: SSAValue, tables: list[SSAValue], to: SSAValue, axes: list[AxisAttr]
    ) -> SSAValue:
        properties = {
            "combiner": op.combiner,
            "ordered": op.ordered,
            "axes": ArrayAttr(axes),
            "unsigned": op.unsigned if source is x else UnitAttr() if is_bytes else None,
        }
        added.append(
            new := SeparableOp(
                operands=[[source], tables, [to]], result_types=[[to.type]], properties=properties
            )
        )
        return new.res[0]

    between = part(x, tables[own], empty.tensor, [axes.pop(first)])
    if is_bytes:  # The sums are clamped to bytes, which are a quarter as many to store and read.
        added.append(narrow := tensor.EmptyOp(sizes, tensor_type(shape, INT8)))
        added.append(truncation := _truncated(between, narrow.tensor, len(shape)))
        between = truncation.results[0]
    del tables[own]
    part(between, tables, output, axes)
    for new in added:
        new.location = op.location
    Rewriter.replace_op(op, added)


def _truncated(x: SSAValue, output: SSAValue, rank: int) -> GenericOp:
    block = Block(arg_types=[scalar_type(dtype_of(y.type)) for y in (x, output)])
    block.add_ops([byte := arith.TruncIOp(block.args[0], i8), YieldOp(byte)])
    maps, loops = (
        [AffineMapAttr(AffineMap.identity(rank))] * 2,
        [IteratorTypeAttr.parallel()] * rank,
    )
    return GenericOp([x], [output], Region(block), maps, loops, [output.type])
