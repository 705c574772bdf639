"""A tracer that computes what a decomposition does with constants, as far as that is exact.

So a scale that is a weight of the model is checked now, and reaches later passes as a literal.
"""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

from xdsl.ir import SSAValue

from torchloom.dialects.builtin_types import array_of
from torchloom.dialects.dataflow import producer
from torchloom.dialects.torch_builder import Traced
from torchloom.dialects.torch_ops import LiteralOp, TorchOp
from torchloom.passes.inference import is_known
from torchloom.passes.onnx.known import Known, fold, is_exact, known
from torchloom.passes.tracer import Tracer
from torchloom.shape_lib.meta import TensorMeta
from torchloom.shape_lib.symbolic import Node

_DEEPEST = 20  # How many ops back a constant is looked for.


class FoldingTracer(Tracer):
    _folds = False

    @contextmanager
    def folding(self) -> Iterator[None]:
        self._folds = True
        try:
            yield
        finally:
            self._folds = False

    def folded(self, x: Any) -> Any:
        """`x` as a literal or a plain number, if it is a constant."""
        if isinstance(x, Node):
            source = self.builder.sources.get(x)
            op = producer(source) if isinstance(source, SSAValue) else None
            is_item = isinstance(op, TorchOp) and op.target == "item"
            value = self._constant(self.known[op.operands[0]]) if op and is_item else None
            return x if value is None else value.array.item()
        if isinstance(x, Traced) and not isinstance(producer(x.ssa), LiteralOp):
            return self._literal(value) if (value := self._constant(x)) else x
        return x

    def emit(self, target: str, arguments: Sequence[Any], result: Any) -> Any:
        if self._folds and target == "item" and (value := self._constant(arguments[0])):
            return value.array.item()
        if self._folds and (value := self._computed(target, arguments, result, _DEEPEST)):
            return self._literal(value)
        return super().emit(target, arguments, result)

    def _literal(self, value: Known) -> Any:
        return self.record(self.builder.literal(value.array), value)

    def _constant(self, x: Any, depth: int = _DEEPEST) -> Known | None:
        op = producer(x.ssa) if isinstance(x, Traced) else None
        if isinstance(op, LiteralOp):
            return known(array_of(op.value), x.dtype)
        if not isinstance(op, TorchOp) or not depth:
            return None
        return self._computed(op.target, self.known.arguments(op), x, depth - 1)

    def _computed(
        self, target: str, arguments: Sequence[Any], result: Any, depth: int
    ) -> Known | None:
        is_typed = isinstance(result, TensorMeta) and result.is_complete
        if not (is_exact(target) and is_typed and is_known(list(arguments))):
            return None
        return fold(target, [self._constant(x, depth) or x for x in arguments], result)
