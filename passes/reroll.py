"""Rolls up a Python loop that tracing unrolled, such as a detector's loop over its classes.

Kernels whose sizes come from data share no code. So 90 copies would take minutes to compile.
"""

from collections.abc import Hashable, Iterator, Sequence
from dataclasses import dataclass
from itertools import groupby, pairwise
from typing import Any, NamedTuple

import numpy as np
from xdsl.context import Context
from xdsl.dialects.builtin import ModuleOp
from xdsl.ir import Block, Operation, Region, SSAValue
from xdsl.passes import ModulePass
from xdsl.rewriter import Rewriter

from torchloom.dialects import torch_types as types
from torchloom.dialects.builtin_types import array_of
from torchloom.dialects.dataflow import producer
from torchloom.dialects.functions import functions, nested_blocks
from torchloom.dialects.schemas import SCHEMAS
from torchloom.dialects.torch_builder import TorchBuilder
from torchloom.dialects.torch_control import LoopConditionOp, LoopOp
from torchloom.dialects.torch_ops import AssertOp, ConstantOp, ListConstructOp, LiteralOp, TorchOp
from torchloom.dialects.torch_values import any_value_of, type_of
from torchloom.shape_lib import dtypes
from torchloom.shape_lib.meta import TensorMeta

_FEWEST = 6  # Fewer copies compile about as fast as a loop.

Copies = Sequence[Sequence[Operation]]


@dataclass(frozen=True)
class Reroll(ModulePass):
    """Makes a loop of repeated ops that give a concatenation pieces whose sizes come from data."""

    name = "torch-reroll-loops"

    def apply(self, ctx: Context, module: ModuleOp) -> None:
        for function in functions(module):
            for block in list(nested_blocks(function)):
                for listed in [op for op in block.ops if _concatenation(op)]:
                    if listed.parent is block and len(listed.operands) > _FEWEST:
                        _reroll(block, listed)


class _Pieces(NamedTuple):
    """What the copies give to one concatenation. The loop appends it to the piece before."""

    listed: Operation
    span: slice

    @property
    def seed(self) -> SSAValue:
        start: int = self.span.start
        return self.listed.operands[start - 1]


def _is(op: Operation | None, target: str) -> bool:
    return isinstance(op, TorchOp) and op.target == target


def _concatenation(listed: Operation) -> Operation | None:
    """The `cat` that alone reads this list."""
    users = (
        [x.operation for x in listed.results[0].uses] if isinstance(listed, ListConstructOp) else []
    )
    return users[0] if len(users) == 1 and _is(users[0], "cat") else None


def _number(x: SSAValue) -> Any:
    """The value of a constant number or of a constant tensor of one element. Otherwise None."""
    op = producer(x)
    if isinstance(op, LiteralOp):
        return array_of(op.value) if op.value.type.element_count() == 1 else None
    is_number = x.type in (types.INT, types.FLOAT)
    return op.attribute_arguments()[0] if is_number and isinstance(op, ConstantOp) else None


def _reroll(block: Block, listed: Operation) -> None:
    ops = [op for op in block.ops if not isinstance(op, ConstantOp | LiteralOp)]
    places = {x: n for n, op in enumerate(ops) for x in op.results}
    for copies in _candidates(ops, [places.get(x, -1) for x in listed.operands]):
        if _are_alike(copies) and (pieces := _pieces(copies)):
            start = ops.index(copies[0][0])
            if all(places.get(x.seed, -1) < start for x in pieces):
                return _replace(copies, pieces)


def _candidates(ops: Sequence[Operation], places: Sequence[int]) -> Iterator[Copies]:
    """Each way to cut `ops` into runs of one length, which have one of the `places` each."""
    for period, run in groupby(pairwise(places), lambda pair: pair[1] - pair[0]):
        ends = [place + 1 for _, place in run]
        if len(ends) >= _FEWEST and any(_is(op, "item") for op in ops[ends[0] : ends[1]]):
            for shift in range(period):
                yield [ops[end + shift - period : end + shift] for end in ends]


def _may_vary(op: Operation, position: int) -> bool:
    """Whether an operand is an element's value or an index, which no op needs to be constant."""
    assert isinstance(op, TorchOp)
    if op.target not in SCHEMAS:
        return False
    parameter = SCHEMAS[op.target].parameters[position]
    is_index = op.target in ("select.int", "slice.Tensor") and parameter.name not in ("dim", "step")
    return is_index or parameter.name in ("other", "fill_value")


def _outline(copy: Sequence[Operation]) -> Iterator[Hashable]:
    """All about the ops of `copy`, except for the numbers that may vary."""
    own: dict[SSAValue, int] = {}
    for op in copy:
        if op.regions or not isinstance(op, TorchOp):
            yield op
            continue
        # A check's message may number the copy. The loop reports that of the first.
        details = {} if isinstance(op, AssertOp) else op.properties | op.attributes
        yield op.name, *details.items(), *op.result_types, len(op.operands)
        for n, x in enumerate(op.operands):
            yield x.type if _number(x) is not None and _may_vary(op, n) else own.get(x, x)
        own |= {x: len(own) + n for n, x in enumerate(op.results)}


def _are_alike(copies: Copies) -> bool:
    first, *others = copies
    return all(
        len(copy) == len(first) and all(a == b for a, b in zip(_outline(first), _outline(copy)))
        for copy in others
    )


def _pieces(copies: Copies) -> list[_Pieces] | None:
    """None if anything but a concatenation of them all reads a result of the copies."""
    inside, found = list(map(set, copies)), []
    for ops in zip(*copies):
        for values in zip(*(op.results for op in ops)):
            outer = [
                [(use.operation, use.index - n) for use in x.uses if use.operation not in inside[n]]
                for n, x in enumerate(values)
            ]
            if any(set(uses) != set(outer[0]) for uses in outer):
                return None
            found += [_Pieces(op, slice(start, start + len(copies))) for op, start in outer[0]]
    if len({x.listed for x in found}) < len(found) or not all(map(_can_grow, found)):
        return None
    return found


def _can_grow(pieces: _Pieces) -> bool:
    if not (cat := _concatenation(pieces.listed)) or not pieces.span.start:
        return False
    first, axis = pieces.listed.operands[pieces.span.start], _number(cat.operands[1])
    is_alike = pieces.seed.type == first.type == cat.results[0].type
    return (
        is_alike and axis is not None and not isinstance(any_value_of(first.type).shape[axis], int)
    )


def _looked_up(b: TorchBuilder, i: SSAValue, values: Sequence[SSAValue]) -> SSAValue:
    """The `i`th of some constants."""
    table = np.array(list(map(_number, values)))
    row = type_of(TensorMeta(table.shape[1:], dtypes.BY_NAME[table.dtype.name]))
    [x] = b.call("select.int", b.literal(table), 0, i, results=[row])
    return x if values[0].type == row else b.call("item", x, results=[values[0].type])[0]


def _replace(copies: Copies, pieces: Sequence[_Pieces]) -> None:
    seeds = [x.seed for x in pieces]
    kinds = [x.type for x in seeds]
    body = Block(arg_types=[types.INT, *kinds])
    (i, *grown), b = body.args, TorchBuilder(body.add_op)
    moved: dict[SSAValue, SSAValue] = {}
    for ops in zip(*copies):
        b.location, op = ops[0].location, ops[0].clone(moved)
        for n, values in enumerate(zip(*(x.operands for x in ops))):
            if len(set(values)) > 1 and _number(values[0]) is not None:
                op.operands[n] = _looked_up(b, i, values)
        b.add(op)
    following: list[SSAValue] = []
    for x, (listed, span) in zip(grown, pieces):
        cat = _concatenation(listed)
        assert cat is not None
        piece, axis = moved[listed.operands[span.start]], _number(cat.operands[1])
        following += b.call("cat", [x, piece], axis, results=[x.type])
    b.add(LoopConditionOp.create(operands=[b.operand(True), *following]))

    b = TorchBuilder.before(copies[-1][-1])
    operands = [b.operand(len(copies)), b.operand(True), *seeds]
    loop = LoopOp.create(operands=operands, result_types=kinds, regions=[Region(body)])
    for whole, (listed, span) in zip(b.add(loop), pieces):
        listed.operands = [*listed.operands[: span.start - 1], whole, *listed.operands[span.stop :]]
    for op in reversed([op for copy in copies for op in copy]):
        Rewriter.erase_op(op)
