"""What a program derives from its weights is computed once, as the program is loaded.

So a file holds each weight once, and not also scaled, transposed, packed and transformed. The ops
move into the function `PREPARE`, which is compiled like any other. Each of its kernels costs
compile time, so the smallest results are folded instead, as long as they add little to the file.
"""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from math import inf

from xdsl.context import Context
from xdsl.dialects import arith, func
from xdsl.dialects.builtin import ModuleOp
from xdsl.dialects.linalg.ops import GenericOp
from xdsl.ir import Block, Operation, SSAValue
from xdsl.passes import ModulePass
from xdsl.rewriter import Rewriter

from torchloom.dialects.builtin_types import dtype_of
from torchloom.dialects.dataflow import captured, is_tensor, producer, release_data
from torchloom.dialects.functions import create_function, preparation
from torchloom.dialects.kernels import functions_on_tensors
from torchloom.dialects.loom import PREPARE, ConvolutionOp, PreparedOp
from torchloom.lowering.backends import backend_of
from torchloom.passes.constants import (
    MOST_SMALL_ELEMENTS,
    Constants,
    constant_op,
    element_count,
    is_given,
)
from torchloom.passes.fold_constants import FoldConstants, replace
from torchloom.shape_lib.symbolic import surely, within

_FOLDED_SHARE = 0.1  # of the weights' bytes
_FOLDED_BYTES = 1 << 11  # One kernel's code takes about as much.


@dataclass(frozen=True)
class PrepareWeights(ModulePass):
    """Moves the ops on weights alone into a function that runs once, as the program is loaded."""

    name = "loom-prepare-weights"

    def apply(self, ctx: Context, module: ModuleOp) -> None:
        # Only a CPU's programs are saved, so for a GPU all is folded.
        prepares = backend_of(module).name == "native" and preparation(module) is None
        body, results = Block(), list[SSAValue]()
        for function in functions_on_tensors(module):
            constants = Constants(function)
            _take_out(constants, _room_for_folding(constants) if prepares else inf, body, results)
        if results:
            body.add_op(func.ReturnOp(*results))
            module.body.block.add_op(create_function(PREPARE, body, visibility="private"))


def _take_out(constants: Constants, room: float, body: Block, results: list[SSAValue]) -> None:
    """Folds what fits in `room` bytes. The rest is computed in `body`, and added to `results`."""
    needed = sorted(_needed_values(constants, _worthwhile_ops(constants)), key=_bytes)
    folded, prepared = dict[SSAValue, Operation](), list[SSAValue]()
    for x in needed:
        if (room := room - _bytes(x)) < 0 and is_tensor(x):
            prepared.append(x)
        elif (array := constants.array(x)) is not None:
            folded[x] = constant_op(x, array)
    copies = _copy_into(body, constants.computation(prepared, given=folded), folded)
    for x in prepared:
        replace(x, PreparedOp.of(len(results), x.type))
        results.append(copies[x])
    for x, constant in folded.items():
        replace(x, constant)
    for op in reversed(constants.computation(needed)):
        if all(x.first_use is None for x in op.results):
            Rewriter.erase_op(op)
            release_data(op)


def _bytes(x: SSAValue) -> int:
    return element_count(x) * dtype_of(x.type).size


def _room_for_folding(constants: Constants) -> float:
    weights = (op.result for op in constants.sources if isinstance(op, arith.ConstantOp))
    return max(_FOLDED_BYTES, _FOLDED_SHARE * sum(map(_bytes, weights)))


def _is_filter(x: SSAValue) -> bool:
    """A convolution needs these in memory, so it costs none to compute them beforehand."""
    readers = (use.operation for use in x.uses)
    return any(isinstance(op, ConvolutionOp) and x in (op.weights, op.winograd) for op in readers)


def _worthwhile_ops(constants: Constants) -> dict[Operation, None]:
    """The ops on constants that need not run in each call, in program order."""
    filters = (x for op in constants.sources for x in op.results if _is_filter(x))
    for_filters, ops = set(constants.computation(filters)), dict[Operation, None]()
    for op, sources in constants.sources.items():
        if (
            all(producer(x) in ops for x in sources)
            and (op in for_filters or FoldConstants().is_worth_folding(op, sources))
            and (_cannot_fail(op, constants) or constants.array(op.results[0]) is not None)
        ):
            ops[op] = None
    return ops


def _cannot_fail(op: Operation, constants: Constants) -> bool:
    """Whether `op` checks nothing, and needs no branch or loop to keep its reads inside."""
    if any(inner.name == "cf.assert" for inner in op.walk()):
        return False
    if op.parent_op() is constants.function or not isinstance(op, GenericOp):
        return op.name != "tensor.extract"
    indexing = constants.indexing
    return all(
        surely(within(at, size))
        for read, _ in indexing.reads_in(op, indexing.loop_index(op))
        for at, size in zip(read.index, indexing.shape(read.tensor))
    )


def _needed_values(constants: Constants, ops: dict[Operation, None]) -> Iterator[SSAValue]:
    """The results of `ops` that other ops use. Those that owe nothing to a large tensor stay."""
    large: set[SSAValue] = set()
    for op in ops:
        if not large.isdisjoint(constants.sources[op]) or (
            op.name not in ("tensor.empty", "linalg.fill")
            and element_count(op.results[0]) > MOST_SMALL_ELEMENTS
        ):
            large.update(op.results)
        for x in () if is_given(op) else op.results:
            is_used = not all(_is_within(use.operation, ops) for use in x.uses)
            if is_used and (x in large or _is_filter(x)):
                yield x


def _is_within(op: Operation | None, ops: dict[Operation, None]) -> bool:
    return op is not None and (op in ops or _is_within(op.parent_op(), ops))


def _copy_into(
    block: Block, ops: list[Operation], folded: Mapping[SSAValue, Operation]
) -> dict[SSAValue, SSAValue]:
    """Gives the copy of each value. The copies read those that are `folded` as constants."""
    copies: dict[SSAValue, SSAValue] = {}
    for op in ops:
        for x in (x for x in captured(op) if x not in copies):
            block.add_op(constant := folded[x].clone())
            copies[x] = constant.results[0]
        block.add_op(copy := op.clone(copies))
        for old, new in zip(op.walk(), copy.walk()):
            new.location = old.location
    return copies
