"""For passes that replace a torch op with others, whose types the shape rules infer."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

from xdsl.dialects.func import FuncOp
from xdsl.ir import Block, Operation, SSAValue
from xdsl.rewriter import InsertPoint, Rewriter

from torchloom.dialects.functions import own_blocks
from torchloom.dialects.locations import blaming, spelling_of
from torchloom.dialects.torch_builder import Body, Side, TorchBuilder
from torchloom.dialects.torch_control import IfOp, LoopOp
from torchloom.dialects.torch_ops import OperatorOp, TorchOp
from torchloom.dialects.torch_values import any_value_of, results_of, type_of
from torchloom.passes.decompositions import OPS
from torchloom.passes.inference import Inference, infer
from torchloom.shape_lib.control import either
from torchloom.shape_lib.meta import checked_when_lowered, deferred_requirements
from torchloom.shape_lib.symbolic import Dim, Truth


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
                self._record_results(op)
            op = op.next_op

    @contextmanager
    def scope(self) -> Iterator[None]:
        """Surrounds a nested block, and then forgets its values: they are not visible after it."""
        with self.builder.scope(), self.own_values():
            yield

    def _record_results(self, op: Operation) -> None:
        if not isinstance(op, IfOp):
            return self._record_declared(op.results)
        self.move_to(op)
        with blaming(op), checked_when_lowered():
            values = results_of(op, tuple(map(either, *map(self.known.ending, own_blocks(op)))))
        for result, value in zip(op.results, values):
            self.record(result, value)

    def _record_declared(self, values: Sequence[SSAValue]) -> None:
        for x in values:
            self.record(x, any_value_of(x.type))

    def _insert(self, op: Operation) -> None:
        Rewriter.insert_op(op, InsertPoint.before(self.current))

    def move_to(self, op: Operation) -> None:
        self.current, self.builder.location = op, op.location

    def keep(self, op: TorchOp) -> None:
        """Learns the results of an op that stays as it is. `walk` does for a branch or a loop."""
        if isinstance(op, IfOp | LoopOp):
            return
        with checked_when_lowered():
            values = self.known.visit(op)
        for result, value in zip(op.results, values):
            self.record(result, value)

    def record(self, ssa: SSAValue, value: Any) -> Any:
        self.known[ssa] = self.builder.traced(value, ssa)
        return self.known[ssa]

    def branch(self, condition: Truth, then: Side, otherwise: Side) -> list[Any]:
        """See `TorchBuilder.branch`. A decomposition calls it as `ops("prim.If", ...)`."""
        if isinstance(condition, bool):
            return list(then() if condition else otherwise())
        return self.builder.branch(condition, self._as_region(then), self._as_region(otherwise))

    def loop(self, most: Dim, condition: Truth, initial: Sequence[Any], body: Body) -> list[Any]:
        """See `TorchBuilder.loop`. A decomposition calls it as `ops("prim.Loop", ...)`."""
        return self.builder.loop(most, condition, self.stored(initial), self._as_region(body))

    def _as_region(self, build: Body) -> Body:
        """What `build` requires is checked within the region, and so only if that runs."""

        def region(*values: Any) -> Any:
            with self.own_values(), self.checking(spelling_of(self.current)):
                return self.stored(build(*values))

        return region

    def stored(self, value: Any) -> Any:
        """`value` in a form that can be an operand."""
        return value

    @contextmanager
    def own_values(self) -> Iterator[None]:
        """Surrounds a nested block, for a subclass that must forget the values made there."""
        yield

    def apply(self, target: str, *arguments: Any) -> Any:
        if target in ("prim.If", "prim.Loop"):
            return (self.branch if target == "prim.If" else self.loop)(*arguments)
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
