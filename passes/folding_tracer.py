"""A tracer that computes what a decomposition does with constants, as far as that is exact.

So a scale that is a weight of the model is checked now, and later passes know its value.
"""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import numpy as np
from numpy.typing import ArrayLike
from xdsl.dialects.func import FuncOp
from xdsl.ir import SSAValue

from torchloom.dialects.builtin_types import array_of
from torchloom.dialects.dataflow import producer
from torchloom.dialects.torch_builder import Traced
from torchloom.dialects.torch_ops import LiteralOp, TorchOp
from torchloom.passes.constants import MOST_SMALL_ELEMENTS
from torchloom.passes.inference import is_known
from torchloom.passes.onnx.known import Known, fold, is_exact, known
from torchloom.passes.tracer import Tracer
from torchloom.shape_lib.meta import TensorMeta
from torchloom.shape_lib.symbolic import Node, product, surely

_DEEPEST = 20  # How many ops back a constant is looked for.


def _is_small(x: Any) -> bool:
    """A larger result stays an op, or a file would hold it beside what it is made from."""
    is_typed = isinstance(x, TensorMeta) and x.is_complete
    return is_typed and surely(product(x.dims) <= MOST_SMALL_ELEMENTS)


class FoldingTracer(Tracer):
    def __init__(self, function: FuncOp) -> None:
        super().__init__(function)
        self._folds = False
        self._emitted: dict[SSAValue, Sequence[Any]] = {}
        """The arguments of new ops. `known` lacks those that are numbers or lists."""

    @contextmanager
    def folding(self) -> Iterator[None]:
        self._folds = True
        try:
            yield
        finally:
            self._folds = False

    def folded(self, x: Any) -> Any:
        """`x` as a literal or a plain number, if it is a small constant."""
        if isinstance(x, Node):
            source = self.builder.sources.get(x)
            op = producer(source) if isinstance(source, SSAValue) else None
            is_item = isinstance(op, TorchOp) and op.target == "item"
            value = self.constant(self.known[op.operands[0]]) if op and is_item else None
            return x if value is None else value.array.item()
        if _is_small(x) and not isinstance(producer(x.ssa), LiteralOp):
            return self.literal(value.array) if (value := self.constant(x)) else x
        return x

    def emit(self, target: str, arguments: Sequence[Any], result: Any) -> Any:
        if self._folds and target == "item" and (value := self.constant(arguments[0])):
            return value.array.item()
        folds = self._folds and _is_small(result)
        if folds and (value := self._computed(target, arguments, result, _DEEPEST)):
            return self.literal(value.array)
        if isinstance(x := super().emit(target, arguments, result), Traced):
            self._emitted[x.ssa] = arguments
        return x

    def literal(self, elements: ArrayLike, dtype: Any = None) -> Traced:
        value = known(np.asarray(elements, dtype))
        result: Traced = self.record(self.builder.literal(value.array), value)
        return result

    def evaluates(self, target: str) -> bool:
        """Whether a constant is looked for behind such an op."""
        return is_exact(target)

    def constant(self, x: Any, depth: int = _DEEPEST) -> Known | None:
        op = producer(x.ssa) if isinstance(x, Traced) else None
        if isinstance(op, LiteralOp):
            return known(array_of(op.value), x.dtype)
        if not isinstance(op, TorchOp) or not depth:
            return None
        arguments = self._emitted.get(x.ssa) or self.known.arguments(op)
        return self._computed(op.target, arguments, x, depth - 1)

    def _computed(
        self, target: str, arguments: Sequence[Any], result: Any, depth: int
    ) -> Known | None:
        is_typed = isinstance(result, TensorMeta) and result.is_complete
        if not (self.evaluates(target) and is_typed and is_known(list(arguments))):
            return None
        return fold(target, [self.constant(x, depth) or x for x in arguments], result)
