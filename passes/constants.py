"""The values of a function that need none of its arguments, and their elements."""

import math
from collections import Counter
from collections.abc import Container, Iterable
from functools import cached_property
from typing import Any

import numpy as np
from numpy.lib.stride_tricks import as_strided
from xdsl.dialects import arith, scf, tensor
from xdsl.dialects.builtin import FloatAttr, IntegerAttr, ModuleOp, VectorType
from xdsl.dialects.func import FuncOp
from xdsl.dialects.linalg.ops import GenericOp
from xdsl.ir import Operation, SSAValue

from torchloom.base.errors import InputError
from torchloom.dialects.builtin_types import dense, dtype_of, sizes_of
from torchloom.dialects.dataflow import captured, is_tensor, producer, yielded
from torchloom.dialects.functions import nested_ops
from torchloom.dialects.indexing import Indexing, apply_map, reduced_loops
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

MOST_SMALL_ELEMENTS = 256  # A second copy of so few takes less room than the code to make it.
_WIDENING_SUMS = ["arith.extsi", "arith.addi"], ["arith.extui", "arith.addi"]
_FOLDABLE = ("arith.", "math.", "linalg.", "tensor.")


class Constants:
    """`x in constants` says whether `x` is one. Nothing is computed until `array` asks for it."""

    def __init__(self, function: FuncOp) -> None:
        self.function, self._interpreter = function, Interpreter(ModuleOp([]))
        self.sources: dict[Operation, list[SSAValue]] = {}
        """What each op on constants uses. The ops are in program order."""
        self.known: dict[SSAValue, Any] = {}
        for op in filter(_is_foldable, nested_ops(function)):
            if all(x in self for x in op.operands) and all(x in self for x in captured(op)):
                self.sources[op] = captured(op)
        self._positions = {op: n for n, op in enumerate(self.sources)}

    def __contains__(self, x: SSAValue) -> bool:
        return producer(x) in self.sources

    @cached_property
    def indexing(self) -> Indexing:
        return Indexing(self.function)

    def computation(
        self, values: Iterable[SSAValue], given: Container[SSAValue] = ()
    ) -> list[Operation]:
        """The ops that lead to `values` from constants and from the `given`, in program order."""
        pending: list[Any] = list(values)
        ops: set[Operation] = set()
        while pending:
            if (x := pending.pop()) not in given and (op := x.op) not in ops:
                ops.add(op)
                pending += self.sources[op]
        return sorted(ops, key=self._positions.__getitem__)

    def array(self, x: SSAValue) -> Any:
        """None if `x` is no constant, or if computing it fails."""
        if x in self and x not in self.known:
            for op in self.computation([x], given=self.known):
                self.evaluate(op)
        return self.known.get(x)

    def evaluate(self, op: Operation) -> None:
        """Adds the results of `op` to `known`, if all that it uses is there."""
        known, sources = self.known, self.sources[op]
        if op.results[0] in known or not all(x in known for x in sources):
            return
        if isinstance(op, GenericOp) and len(op.results) == 1:
            shortcut = self._as_sum if reduced_loops(op) else self._as_view
            if (array := shortcut(op)) is not None:
                known[op.results[0]] = array
                return
        try:
            values = self._interpreter.evaluate(op, {x: known[x] for x in sources})
        except InputError:
            return  # The program reports it if it ever gets there.
        except InterpreterError:
            if op.parent_op() is self.function:
                raise
            return  # The branch or the loop around the op may be what guards it.
        known.update(zip(op.results, values))

    def _as_view(self, op: GenericOp) -> Any:
        """The result of an op that only slices, transposes or repeats, as a view of its source.

        Most weights go through such ops, which the interpreter would run element by element.
        """
        if not is_cheap(op):
            return None
        [element], shape = yielded(op), self.indexing.shape(op.results[0])
        is_input = element in op.body.block.args[: len(op.inputs)]
        if not (is_input or isinstance(element.owner, tensor.ExtractOp)):
            return None
        index = tuple(map(index_below, shape))
        reads = list(self.indexing.reads(op, index))
        if len(reads) != 1 or element.type != op.body.block.args[-1].type:
            return None
        source, position = self.known[reads[0].tensor], reads[0].index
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

    def _as_sum(self, op: GenericOp) -> Any:
        """The result of an op that only widens integers and adds them up along some axes.

        The interpreter would take a step for each of a filter's weights.
        """
        ops = list(op.body.block.ops)
        if not op.inputs or [inner.name for inner in ops[:-1]] not in _WIDENING_SUMS:
            return None
        (widened, added, _), (element, *_, carried) = ops, op.body.block.args
        operands = [set(inner.operands) for inner in ops]
        if operands != [{element}, {carried, *widened.results}, {*added.results}]:
            return None
        loops, initial = self.indexing.loop_index(op), self.known[op.outputs[0]]
        own, *_, kept = (apply_map(x.data.results, loops) for x in op.indexing_maps)
        terms = self.known[op.inputs[0]]
        moving = [at for at, size in zip(own, terms.shape) if size != 1]
        are_whole_axes = Counter(moving) == Counter(at for at in loops if at != 0)
        is_in_order = [at for at in moving if at in kept] == [at for at in kept if at != 0]
        if not (are_whole_axes and is_in_order):
            return None
        terms = terms.view(f"u{terms.itemsize}") if widened.name == "arith.extui" else terms
        axes = tuple(axis for axis, at in enumerate(moving) if at not in kept)
        return np.asarray(initial + terms.squeeze().sum(axes, initial.dtype).reshape(initial.shape))


def _is_foldable(op: Operation) -> bool:
    if not op.results or not op.name.startswith(_FOLDABLE):
        return False
    if isinstance(op.parent_op(), scf.ExecuteRegionOp):  # Fusion has settled its ops.
        return False
    return not any(isinstance(x, VectorType) or None in sizes_of(x) for x in op.result_types)


def is_given(op: Operation) -> bool:
    """Whether `op` has nothing to compute."""
    return op.name == "arith.constant" or is_uniform(op)


def element_count(x: SSAValue) -> int:
    return math.prod(size or 0 for size in sizes_of(x.type))


def constant_op(like: SSAValue, array: Any) -> arith.ConstantOp:
    if is_tensor(like):
        return arith.ConstantOp(dense(array, like.type))
    type_: Any = like.type
    number = array.item()
    is_float = dtype_of(type_).is_float
    return arith.ConstantOp(
        FloatAttr(float(number), type_) if is_float else IntegerAttr(int(number), type_)
    )
