"""A `Tracer` for passes that also rewrite the ops within branches and loops."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager

from xdsl.ir import Block, Operation, SSAValue
from xdsl.rewriter import InsertPoint, Rewriter

from torchloom.dialects.functions import own_blocks
from torchloom.dialects.torch_builder import TorchBuilder
from torchloom.dialects.torch_ops import OperatorOp
from torchloom.dialects.torch_values import any_value_of
from torchloom.passes.decompose import Tracer


class NestedTracer(Tracer):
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
        self.builder = TorchBuilder(
            lambda op: Rewriter.insert_op(op, InsertPoint.before(self.current))
        )
        self.builder.sources.update(outer.sources)
        yield
        self.builder = outer

    def _record_declared(self, values: Sequence[SSAValue]) -> None:
        for x in values:
            self.record(x, any_value_of(x.type))
