"""Computes at compile time what depends on no input: tap tables, and what derives from weights."""

import math
from dataclasses import dataclass
from typing import Any

from xdsl.context import Context
from xdsl.dialects import arith
from xdsl.dialects.builtin import FloatAttr, IntegerAttr, ModuleOp
from xdsl.dialects.func import FuncOp
from xdsl.dialects.linalg.ops import GenericOp
from xdsl.ir import Operation, SSAValue
from xdsl.passes import ModulePass

from torchloom.base.errors import InputError
from torchloom.dialects.builtin_types import dense, dtype_of, sizes_of
from torchloom.dialects.dataflow import captured, is_tensor, producer
from torchloom.dialects.functions import functions
from torchloom.dialects.kernels import is_cheap, is_uniform
from torchloom.interpreter import Interpreter

# Elements. A larger result is stored only if padding alone could make it so large.
_LARGEST_TRIVIAL = 1 << 12
_LARGEST_COMPUTED = 1 << 20

_FOLDABLE = ("arith.", "math.", "linalg.", "tensor.")


@dataclass(frozen=True)
class FoldConstants(ModulePass):
    """Replaces linalg and scalar ops whose operands are all constants by their results."""

    name = "loom-fold-constants"

    def apply(self, ctx: Context, module: ModuleOp) -> None:
        for function in functions(module):
            _fold(function, Interpreter(module))


def _count(x: SSAValue) -> int:
    return math.prod(size or 0 for size in sizes_of(x.type))


def _is_worth_folding(op: Operation, sources: list[SSAValue]) -> bool:
    if any(None in sizes_of(result.type) for result in op.results):
        return False
    if is_uniform(op) or op.name == "arith.constant":
        return True
    stored = sum(_count(x) for x in sources if is_tensor(x) and not is_uniform(producer(x)))
    allowed = _LARGEST_TRIVIAL if isinstance(op, GenericOp) and is_cheap(op) else _LARGEST_COMPUTED
    return _count(op.results[0]) <= max(2 * stored, allowed)


def _fold(function: FuncOp, interpreter: Interpreter) -> None:
    known: dict[SSAValue, Any] = {}
    computed = []
    for op in function.body.ops:
        if not op.results or not op.name.startswith(_FOLDABLE):
            continue
        sources = captured(op)
        if all(x in known for x in sources) and _is_worth_folding(op, sources):
            try:
                values = interpreter.evaluate(op, {x: known[x] for x in sources})
            except InputError:
                continue  # The program reports it if it ever gets there.
            known.update(zip(op.results, values))
            if op.name != "arith.constant" and not is_uniform(op):
                computed.append(op)
    for op in reversed(computed):
        for result in op.results:
            if result.first_use is not None:
                constant = _constant(result, known[result])
                function.body.block.insert_op_before(constant, op)
                constant.location = op.location
                result.replace_all_uses_with(constant.result)
        function.body.block.erase_op(op)


def _constant(like: SSAValue, array: Any) -> arith.ConstantOp:
    if is_tensor(like):
        return arith.ConstantOp(dense(array, like.type))
    type_: Any = like.type
    number = array.item()
    is_float = dtype_of(type_).is_float
    return arith.ConstantOp(
        FloatAttr(float(number), type_) if is_float else IntegerAttr(int(number), type_)
    )
