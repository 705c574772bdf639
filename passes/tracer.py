"""For passes that replace a torch op with others, whose types the shape rules infer."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

from xdsl.dialects.func import FuncOp
from xdsl.ir import Block, Operation, SSAValue
from xdsl.rewriter import InsertPoint, Rewriter

from torchloom.dialects.functions import own_blocks
from torchloom.dialects.torch_builder import TorchBuilder
from torchloom.dialects.torch_ops import OperatorOp, TorchOp
from torchloom.dialects.torch_values import any_value_of, type_of
from torchloom.passes.decompositions import OPS
from torchloom.passes.inference import Inference, infer
from torchloom.shape_lib.meta import checked_when_lowered, deferred_requirements


class Tracer:
    """Applies ops to known values, and inserts what they decompose into before `current`."""

    def __init__(self, function: FuncOp) -> None:
        self.function, self.known = function, Inference(function)
        self.current: Operation = function
        self.builder = TorchBuilder(self._insert)
        for argument in function.body.block.args:
            self.record(argument, self.known[argument])

    def walk(self, block: Block) -> Iterator[Operation]:
        """Moves to each op in program order, and gives it.

        The caller may insert ops around the current one, but must not erase it yet.
        """
        op = block.first_op
        while op is not None:
            self.move_to(op)
            yield op
            # The regions of an ONNX operator are its attributes, which its converter reads.
            if op.regions and not isinstance(op, OperatorOp):
                for inner in own_blocks(op):
                    with self.scope():
                        self._record_declared(inner.args)
                        yield from self.walk(inner)
                self._record_declared(op.results)
            op = op.next_op

    @contextmanager
    def scope(self) -> Iterator[None]:
        """Surrounds a nested block, and then forgets its values: they are not visible after it."""
        outer = self.builder
        self.builder = TorchBuilder(self._insert)
        self.builder.sources.update(outer.sources)
        yield
        self.builder = outer

    def _record_declared(self, values: Sequence[SSAValue]) -> None:
        for x in values:
            self.record(x, any_value_of(x.type))

    def _insert(self, op: Operation) -> None:
        Rewriter.insert_op(op, InsertPoint.before(self.current))

    def move_to(self, op: Operation) -> None:
        self.current, self.builder.location = op, op.location

    def keep(self, op: TorchOp) -> None:
        """Learns the results of an op that stays as it is."""
        with checked_when_lowered():
            values = self.known.visit(op)
        for result, value in zip(op.results, values):
            self.record(result, value)

    def record(self, ssa: SSAValue, value: Any) -> Any:
        self.known[ssa] = self.builder.traced(value, ssa)
        return self.known[ssa]

    def apply(self, target: str, *arguments: Any) -> Any:
        if (decomposition := OPS[target].decomposition) is None:
            with checked_when_lowered():
                result = infer(target, *arguments)
            return self.emit(target, arguments, result)
        with self.checking(target):
            return decomposition(self.apply, *arguments)

    @contextmanager
    def checking(self, name: str) -> Iterator[None]:
        """Has the program check what `require` could not decide."""
        with deferred_requirements() as requirements:
            yield
        for condition, message in requirements:
            self.builder.check(condition, f"{name}: {message}")

    def emit(self, target: str, arguments: Sequence[Any], result: Any) -> Any:
        values = result if isinstance(result, tuple) else (result,)
        ssas = self.builder.call(target, *arguments, results=[type_of(value) for value in values])
        traced = tuple(map(self.record, ssas, values))
        return traced if isinstance(result, tuple) else traced[0]
