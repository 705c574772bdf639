"""Valid linalg that IREE cannot compile, rewritten into equal linalg that it can."""

import math
import operator
from collections.abc import Callable, Container, Sequence
from dataclasses import dataclass
from functools import reduce

from xdsl.context import Context
from xdsl.dialects import arith, scf, tensor
from xdsl.dialects.builtin import IndexType, ModuleOp
from xdsl.dialects.func import FuncOp
from xdsl.dialects.linalg.ops import FillOp, GenericOp, IndexOp
from xdsl.ir import Block, Operation, SSAValue
from xdsl.ir.affine import AffineConstantExpr, AffineDimExpr, AffineMap
from xdsl.passes import ModulePass
from xdsl.rewriter import InsertPoint, Rewriter
from xdsl.traits import IsTerminator

from torchloom.dialects.builtin_types import INDEX, dtype_of, sizes_of
from torchloom.dialects.dataflow import producer
from torchloom.dialects.functions import functions, nested_ops
from torchloom.dialects.indexing import Indexing, enclosing_generic, reduced_loops
from torchloom.dialects.upstream import ROUNDINGS, integer_property
from torchloom.lowering.builder.tensors import Tensor, TensorBuilder
from torchloom.lowering.builder.values import Value
from torchloom.lowering.expand import Expansion, rebuild
from torchloom.shape_lib.indices import Shape
from torchloom.shape_lib.meta import Ranked
from torchloom.shape_lib.symbolic import Dim, Symbol, all_of, symbols_of, terms


@dataclass(frozen=True)
class MakePortable(ModulePass):
    """Rewrites the forms of upstream linalg that IREE refuses, or gets wrong."""

    name = "linalg-make-portable"

    def apply(self, ctx: Context, module: ModuleOp) -> None:
        for function in functions(module):
            _make_portable(function)


def _make_portable(function: FuncOp) -> None:
    for applies, build in ((_starts_from_a_tensor, _restarted), (_truncates, _in_a_kernel)):
        if ops := list(filter(applies, nested_ops(function))):
            rebuild(function, ops, build)
    for op in [op for op in function.walk() if op.name == "math.log10"]:  # IREE lacks it.
        _replace_by_formula(op, lambda x: x.math("log") / math.log(10))
    _inline_guarded_reads(function)
    _keep_products_rounded(function)
    _mark_gathers(function)


def _starts_from_a_tensor(op: Operation) -> bool:
    """Whether `op` is a reduction that starts from a computed tensor.

    IREE copies that tensor outside its workgroups, and then refuses the copy.
    """
    is_reduction = isinstance(op, GenericOp) and reduced_loops(op)
    starts = op.operands[len(op.operands) - len(op.results) :] if is_reduction else ()
    return not all(isinstance(producer(x), FillOp | tensor.EmptyOp) for x in starts)


def _restarted(context: Expansion, op: GenericOp) -> Sequence[Tensor]:
    """The reduction with its initial tensors as inputs, which its first step reads."""
    b, initial, body = context.b, [context.tensor(x) for x in op.outputs], op.body.clone()
    _carry_from_inputs(body.block, len(op.inputs), reduced_loops(op))
    maps = [*op.indexing_maps, *op.indexing_maps.data[len(op.inputs) :]]
    fills = [b.full(x, 0).ssa for x in initial]
    new = b.add(GenericOp(op.operands, fills, body, maps, op.iterator_types, op.result_types))
    results = [b.adopt(ssa, x.shape) for ssa, x in zip(new.results, initial)]
    extents = context.indexing.extents(op)
    if (has_steps := all_of(*(extents[n] > 0 for n in reduced_loops(op)))) is True:
        return results
    return [
        b.tabulate(x, lambda *i: b.select(has_steps, result[i], x[i]))
        for result, x in zip(results, initial)
    ]


def _carry_from_inputs(body: Block, inputs: int, loops: Sequence[int]) -> None:
    b = TensorBuilder(prologue := Block())
    is_first = reduce(operator.add, (b.wrap(b.add(IndexOp(n)).results[0]) for n in loops)).eq(0)
    for start in body.args[inputs:]:
        carried, uses = body.insert_arg(start.type, len(body.args)), list(start.uses)
        chosen = b.select(is_first, b.wrap(start), b.wrap(carried))
        for use in uses:
            use.operation.operands[use.index] = chosen.ssa
    Rewriter.inline_block(prologue, InsertPoint.at_start(body))


def _truncates(op: Operation) -> bool:
    """IREE's host code cannot turn a float64 into an integer, as `int(height * scale)` does."""
    return op.name == "arith.fptosi"


def _in_a_kernel(context: Expansion, op: Operation) -> Sequence[Value]:
    b, like = context.b, Ranked((), dtype_of(op.results[0].type))
    return [b.tabulate(like, lambda: b.wrap(op.operands[0]))[()]]


def _keep_products_rounded(function: FuncOp) -> None:
    """IREE fuses products into sums, which tips ties when the sum is rounded to a whole number.

    So each such product becomes an fma that adds zero, which IREE fuses no further.
    """
    for op in _before_roundings(function):
        users = {use.operation.name for result in op.results for use in result.uses}
        in_kernel = enclosing_generic(op) is not None
        if op.name == "arith.mulf" and in_kernel and users & {"arith.addf", "arith.subf"}:
            _replace_by_formula(op, lambda x, y: x.math("fma", y, 0))


def _replace_by_formula(op: Operation, formula: Callable[..., Value]) -> None:
    b = TensorBuilder(block := Block())
    result = formula(*map(b.wrap, op.operands))
    Rewriter.inline_block(block, InsertPoint.before(op))
    Rewriter.replace_op(op, [], [result.ssa])


def _before_roundings(function: FuncOp) -> list[Operation]:
    """The ops whose results go into a number that is then made whole."""
    needed: set[SSAValue] = set()
    found = []
    for op in reversed(list(function.body.walk())):
        # A terminator gives the results of the op around it.
        owner = op.parent_op() if op.has_trait(IsTerminator) else op
        if op.name in ROUNDINGS or (owner and not needed.isdisjoint(owner.results)):
            needed.update(op.operands)
            found.append(op)
        elif isinstance(op, GenericOp):
            needed.update(x for x, arg in zip(op.operands, op.body.block.args) if arg in needed)
    return found


def _mark_gathers(function: FuncOp) -> None:
    """MLIR's vectorizer takes any sum with a loop's index for consecutive, even `i - i // n * n`.

    It gathers if the sum is clamped, which changes nothing else.
    """
    indexing, to_clamp = Indexing(function), []
    for op in (op for op in nested_ops(function) if isinstance(op, GenericOp)):
        for read in (read for read in op.body.ops if isinstance(read, tensor.ExtractOp)):
            for axis, index in enumerate(read.indices):
                if _seems_consecutive(indexing, indexing.value(index), indexing.loop_index(op)):
                    to_clamp.append((op, read, axis))
    for op, read, axis in to_clamp:
        context = Expansion(indexing, op)
        last = context.b.value(indexing.shape(read.tensor)[axis] - 1, INDEX)
        Rewriter.inline_block(context.block, InsertPoint.before(op))
        clamped = arith.MinSIOp(read.indices[axis], last.ssa)
        Rewriter.insert_op(clamped, InsertPoint.before(read))
        read.operands[1 + axis] = clamped.result


def _seems_consecutive(indexing: Indexing, index: Dim, loops: Shape) -> bool:
    """Whether `index` is a loop's own plus something that may vary along that loop."""
    is_loaded = any(x not in loops and not indexing.is_size(x) for x in symbols_of(index))
    added = (i for i in loops if isinstance(i, Symbol) and terms(index).get((i,)) == 1)
    return any(is_loaded or i in symbols_of(index - i) for i in added)


def _inline_guarded_reads(function: FuncOp) -> None:
    """Replaces a read of a fill or of a widening op, in a branch or a loop, by that one element.

    IREE recomputes such an op in each reader. In a branch it puts the whole tensor on the stack.
    """
    widening: set[Operation | None] = set()
    for op in nested_ops(function):
        widening.update([op] if _is_widening(op, widening) else [])
    reads = [op for op in function.walk() if isinstance(op, tensor.ExtractOp)]
    reads = [op for op in reads if isinstance(op.parent_op(), scf.IfOp | scf.ForOp)]
    while reads:
        read = reads.pop()
        if isinstance(source := producer(read.tensor), FillOp):
            Rewriter.replace_op(read, [], [source.inputs[0]])
        elif isinstance(source, GenericOp) and source in widening:
            ops, element = _element(source, read.indices)
            Rewriter.replace_op(read, ops, [element])
            reads += [x for op in ops for x in op.walk() if isinstance(x, tensor.ExtractOp)]


def _is_widening(op: Operation, earlier: Container[Operation | None]) -> bool:
    """Whether an elementwise op, with those before it, reads fewer bits than it writes."""
    if not isinstance(op, GenericOp):
        return isinstance(op, FillOp)
    maps = [access.data for access in op.indexing_maps]
    is_plain = all(
        isinstance(r, AffineDimExpr | AffineConstantExpr) for m in maps for r in m.results
    )
    if len(op.results) != 1 or not is_plain or maps[-1] != AffineMap.identity(maps[-1].num_dims):
        return False
    if not op.inputs:
        return not any(isinstance(inner, tensor.ExtractOp) for inner in op.walk())
    bits, rank = dtype_of(op.results[0].type).bits, max(len(sizes_of(x.type)) for x in op.inputs)
    largest = (x for x in op.inputs if len(sizes_of(x.type)) == rank)
    return all(dtype_of(x.type).bits < bits or producer(x) in earlier for x in largest)


def _element(op: GenericOp, index: Sequence[SSAValue]) -> tuple[list[Operation], SSAValue]:
    """Ops that compute one element of an elementwise op's result."""
    ops: list[Operation] = []
    values: dict[SSAValue, SSAValue] = {}
    for x, access, argument in zip(op.operands, op.indexing_maps, op.body.block.args):
        if argument.first_use is None:
            continue
        at = []
        for result in access.data.results:
            if isinstance(result, AffineConstantExpr):
                ops.append(arith.ConstantOp.from_int_and_width(result.value, IndexType()))
            at.append(
                index[result.position] if isinstance(result, AffineDimExpr) else ops[-1].results[0]
            )
        ops.append(tensor.ExtractOp(x, at, argument.type))
        values[argument] = ops[-1].results[0]
    *body, end = op.body.block.ops
    for inner in body:
        if isinstance(inner, IndexOp):
            values[inner.result] = index[integer_property(inner, "dim")]
        else:
            ops.append(inner.clone(values))
    return ops, values.get(end.operands[0], end.operands[0])
