"""A costly elementwise function of a byte has only 256 results, so it becomes a table."""

from dataclasses import dataclass
from typing import Any, NamedTuple

from xdsl.context import Context
from xdsl.dialects.builtin import ModuleOp, i8
from xdsl.dialects.func import FuncOp
from xdsl.dialects.linalg.ops import GenericOp
from xdsl.ir import Block, Operation, SSAValue
from xdsl.passes import ModulePass

from torchloom.dialects.builtin_types import dtype_of
from torchloom.dialects.dataflow import producer
from torchloom.dialects.functions import functions
from torchloom.dialects.indexing import Indexing, reduced_loops
from torchloom.dialects.kernels import blocks_outside_kernels, is_cheap, is_dequantizing
from torchloom.dialects.plans import PLAN
from torchloom.lowering.backends import backend_of
from torchloom.lowering.builder.tensors import Tensor
from torchloom.lowering.builder.values import Value
from torchloom.lowering.expand import Expansion, rebuild
from torchloom.lowering.planning.costs import Costs
from torchloom.shape_lib.dtypes import INT8, UINT8
from torchloom.shape_lib.meta import Ranked
from torchloom.shape_lib.symbolic import Dim, index_below, product


class _Function(NamedTuple):
    """Each element of a tensor depends only on the byte at the same index of `source`."""

    source: SSAValue
    steps: tuple[GenericOp, ...]  # in program order


@dataclass(frozen=True)
class TabulateBytes(ModulePass):
    """Replaces a costly elementwise function of one tensor of bytes by a lookup in a table."""

    name = "loom-tabulate-bytes"

    def apply(self, ctx: Context, module: ModuleOp) -> None:
        costs = backend_of(module).costs
        for function in functions(module):
            for block in blocks_outside_kernels(function):
                if any(_holds_bytes(x) for op in block.ops for x in op.operands):
                    _rewrite(function, block, costs)


def _holds_bytes(x: SSAValue) -> bool:
    return getattr(x.type, "element_type", None) == i8


def _widens_bytes(op: Operation) -> bool:
    is_wider = _holds_bytes(op.operands[0]) and not _holds_bytes(op.results[0])
    return is_dequantizing(op) or (is_wider and is_cheap(op))


def _rewrite(owner: FuncOp, block: Block, costs: Costs) -> None:
    indexing = Indexing(owner)
    found: dict[Any, _Function] = {}
    for op in block.ops:
        if isinstance(op, GenericOp) and (function := _as_function(op, indexing, found)):
            found[op] = function

    def ends_chain(op: Operation) -> bool:
        """A step that only widens bytes is left out. They are quicker to look up and to store."""
        readers = (use.operation for use in op.results[0].uses)
        return any(x not in found or (_widens_bytes(x) and ends_chain(x)) for x in readers)

    def pays(op: GenericOp) -> bool:
        names = [inner.name for step in found[op].steps for inner in step.body.ops]
        count = product(indexing.shape(op.results[0]))
        return ends_chain(op) and not _widens_bytes(op) and costs.table_pays(names, count)

    if ends := list(filter(pays, found)):
        rebuild(owner, ends, lambda context, op: [_lookup(op, found[op], context)])


def _as_function(
    op: GenericOp, indexing: Indexing, found: dict[Any, _Function]
) -> _Function | None:
    *body, _ = op.body.ops
    is_plain = all(inner.name.startswith(("arith.", "math.")) for inner in body)
    if not is_plain or reduced_loops(op) or len(op.results) != 1 or PLAN in op.attributes:
        return None
    if op.body.block.args[-1].first_use is not None or not all(map(_has_shape, op.inputs)):
        return None
    shape = indexing.shape(op.results[0])
    index, parts = tuple(map(index_below, shape)), []
    for read in indexing.reads(op, index):
        if product(own := indexing.shape(read.tensor)) == 1 or read.tensor in op.outputs:
            continue
        if (read.index, own) != (index, shape):
            return None
        parts.append(found.get(producer(read.tensor), _Function(read.tensor, ())))
    if len({part.source for part in parts}) != 1 or not _holds_bytes(parts[0].source):
        return None
    steps = dict.fromkeys(step for part in parts for step in part.steps)
    return _Function(parts[0].source, (*steps, op))


def _has_shape(x: SSAValue) -> bool:
    return hasattr(x.type, "element_type")


def _lookup(op: GenericOp, function: _Function, context: Expansion) -> Tensor:
    b, result = context.b, context.tensor(op.results[0])

    def entry(byte: Dim) -> Value:
        elements = {function.source: b.value(byte, INT8).ssa}

        def element(x: SSAValue) -> SSAValue:
            return elements.get(x) or context.read(x, (0,) * len(context.indexing.shape(x))).ssa

        for step in function.steps:
            scalars: dict[SSAValue, SSAValue] = dict(
                zip(step.body.block.args, map(element, step.inputs))
            )
            *body, end = step.body.ops
            for inner in body:
                b.add(inner.clone(scalars))
            elements[step.results[0]] = scalars.get(end.operands[0], end.operands[0])
        return b.wrap(elements[op.results[0]])

    table = b.tabulate(Ranked((256,), dtype_of(op.results[0].type)), entry)
    source = context.tensor(function.source)
    return b.tabulate(result, lambda *i: table[b.index(source[i].to(UINT8))])
