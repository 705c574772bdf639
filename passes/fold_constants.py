"""Constant folding, which computes tap tables and packed weights at compile time."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from numpy.lib.stride_tricks import as_strided
from xdsl.context import Context
from xdsl.dialects import arith, scf, tensor
from xdsl.dialects.builtin import FloatAttr, IntegerAttr, ModuleOp, VectorType
from xdsl.dialects.func import FuncOp
from xdsl.dialects.linalg.ops import GenericOp
from xdsl.ir import Operation, SSAValue
from xdsl.passes import ModulePass
from xdsl.rewriter import InsertPoint, Rewriter

from torchloom.base.errors import InputError
from torchloom.dialects.builtin_types import dense, dtype_of, sizes_of
from torchloom.dialects.dataflow import captured, is_tensor, producer, release_data, yielded
from torchloom.dialects.functions import functions, nested_ops
from torchloom.dialects.indexing import Indexing
from torchloom.dialects.kernels import is_cheap, is_uniform
from torchloom.interpreter import Interpreter, InterpreterError
from torchloom.shape_lib.symbolic import (
    constant,
    index_below,
    split_multiple,
    substitute,
    surely,
    symbols_of,
    total,
    within,
)

_FOLDABLE = ("arith.", "math.", "linalg.", "tensor.")


@dataclass(frozen=True)
class FoldConstants(ModulePass):
    """Replaces linalg and scalar ops whose operands are all constants by their results."""

    name = "loom-fold-constants"
    max_elements: int = field(
        default=1 << 20,
        metadata={"help": "the largest result to store, if it is over twice its operands' size"},
    )
    max_cheap_elements: int = field(
        default=1 << 12, metadata={"help": "the same limit for an op that is cheap to run"}
    )

    def apply(self, ctx: Context, module: ModuleOp) -> None:
        for function in functions(module):
            known = self._evaluate(function, Interpreter(module))
            for op in reversed(dict.fromkeys(x.op for x in known)):
                sources = captured(op)
                if op.name != "arith.constant" and not is_uniform(op):
                    _replace_by_constants(op, known)
                elif is_tensor(op.results[0]) and op.results[0].first_use is None:
                    Rewriter.erase_op(op)
                    release_data(op)
                # A weight is freed as soon as it is replaced, so that the next one gets its memory.
                unused = [x for x in sources if is_tensor(x) and x.first_use is None]
                for x in (*op.results, *unused):
                    known.pop(x, None)
                for source in map(producer, unused):
                    if isinstance(source, arith.ConstantOp):
                        release_data(source)

    def _evaluate(self, function: FuncOp, interpreter: Interpreter) -> dict[Any, Any]:
        """The array of each value that is worth computing now, in program order."""
        known: dict[SSAValue, Any] = {}
        indexing = Indexing(function)
        for op in filter(_is_foldable, nested_ops(function)):
            sources = captured(op)
            if not all(x in known for x in sources) or not self._is_worth_folding(op, sources):
                continue
            if (view := _as_view(op, indexing, known)) is not None:
                known[op.results[0]] = view
                continue
            try:
                values = interpreter.evaluate(op, {x: known[x] for x in sources})
            except InputError:
                continue  # The program reports it if it ever gets there.
            except InterpreterError:
                if op.parent_op() is function:
                    raise
                continue  # The branch or the loop around the op may be what guards it.
            known.update(zip(op.results, values))
        return known

    def _is_worth_folding(self, op: Operation, sources: list[SSAValue]) -> bool:
        if any(None in sizes_of(result.type) for result in op.results):
            return False
        if is_uniform(op) or op.name == "arith.constant":
            return True
        stored = sum(_count(x) for x in sources if is_tensor(x) and not is_uniform(producer(x)))
        is_cheap_op = isinstance(op, GenericOp) and is_cheap(op)
        limit = self.max_cheap_elements if is_cheap_op else self.max_elements
        # Padding alone may double the size of a weight.
        return _count(op.results[0]) <= max(2 * stored, limit)


def _is_foldable(op: Operation) -> bool:
    if not op.results or not op.name.startswith(_FOLDABLE):
        return False
    is_in_kernel = isinstance(op.parent_op(), scf.ExecuteRegionOp)  # Fusion has settled its ops.
    return not is_in_kernel and not isinstance(op.results[0].type, VectorType)


def _as_view(op: Operation, indexing: Indexing, known: Mapping[SSAValue, Any]) -> Any:
    """The result of an op that only slices, transposes or repeats, as a view of its source.

    Most weights go through such ops, which the interpreter would run element by element.
    """
    if not isinstance(op, GenericOp) or len(op.results) != 1 or not is_cheap(op):
        return None
    [element], shape = yielded(op), indexing.shape(op.results[0])
    is_input = element in op.body.block.args[: len(op.inputs)]
    if not (is_input or isinstance(element.owner, tensor.ExtractOp)):
        return None
    index = tuple(map(index_below, shape))
    reads = list(indexing.reads(op, index))
    if (
        len(reads) != 1
        or reads[0].tensor not in known
        or element.type != op.body.block.args[-1].type
    ):
        return None
    source, position = known[reads[0].tensor], reads[0].index
    if not all(surely(within(at, size)) for at, size in zip(position, source.shape)):
        return None
    offset, strides = total(at * stride for at, stride in zip(position, source.strides)), []
    for own in index:
        stride, offset = split_multiple(offset, own) if own != 0 else (0, offset)
        strides.append(stride)
    if not all(isinstance(x, int) for x in (offset, *strides)):
        return None
    corner = (slice(substitute(at, dict.fromkeys(symbols_of(at), 0)), None) for at in position)
    return as_strided(source[..., *corner], [*map(constant, shape)], [*map(constant, strides)])


def _count(x: SSAValue) -> int:
    return math.prod(size or 0 for size in sizes_of(x.type))


def _replace_by_constants(op: Operation, known: Mapping[SSAValue, Any]) -> None:
    for result in op.results:
        if result.first_use is not None:
            folded = _constant(result, known[result])
            folded.location = op.location
            Rewriter.insert_op(folded, InsertPoint.before(op))
            result.replace_all_uses_with(folded.result)
    Rewriter.erase_op(op)


def _constant(like: SSAValue, array: Any) -> arith.ConstantOp:
    if is_tensor(like):
        return arith.ConstantOp(dense(array, like.type))
    type_: Any = like.type
    number = array.item()
    is_float = dtype_of(type_).is_float
    return arith.ConstantOp(
        FloatAttr(float(number), type_) if is_float else IntegerAttr(int(number), type_)
    )
