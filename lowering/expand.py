"""The plain meaning of the loom ops, in upstream linalg: what other compilers can take."""

from collections.abc import Sequence

from xdsl.dialects.builtin import ModuleOp
from xdsl.ir import Block, Operation, SSAValue

from torchloom.dialects.functions import functions
from torchloom.dialects.indexing import Indexing
from torchloom.dialects.kernels import is_anchor
from torchloom.dialects.loom import SeparableOp
from torchloom.lowering.builder.taps import AxisReduction
from torchloom.lowering.builder.tensors import Tensor, TensorBuilder
from torchloom.lowering.builder.values import Value
from torchloom.shape_lib.indices import Shape, replaced
from torchloom.shape_lib.meta import Ranked
from torchloom.shape_lib.registry import Registry

expands = Registry()


def expand_loom_ops(module: ModuleOp) -> None:
    """Rewrites loom ops into linalg.generic, so that only upstream dialects are left."""
    for function in functions(module):
        if anchors := [op for op in function.walk() if is_anchor(op)]:
            indexing = Indexing(function)
            # Shapes are looked up by the old values, so these stay until all is built.
            expansions = [Expansion(indexing).of(op) for op in anchors]
            for op, (block, results) in zip(anchors, expansions):
                _replace(op, block, results)


def _replace(op: Operation, block: Block, results: Sequence[Tensor]) -> None:
    assert op.parent is not None
    op.parent.insert_ops_before([block.detach_op(new) for new in list(block.ops)], op)
    for old, new in zip(op.results, results):
        old.replace_all_uses_with(new.ssa)
    op.parent.erase_op(op)


class Expansion:
    """A builder that can use the values of an existing function."""

    def __init__(self, indexing: Indexing) -> None:
        self.block, self.indexing = Block(), indexing
        self.b = TensorBuilder(self.block)
        for symbol, origin in indexing.origins.items():
            if isinstance(origin, tuple):
                self.b.bind_size(symbol, *origin)
            else:
                self.b.bind(symbol, self.b.wrap(origin))

    def of(self, op: Operation) -> tuple[Block, Sequence[Tensor]]:
        self.b.location = op.location
        return self.block, expands[op.name](self, op)

    def tensor(self, ssa: SSAValue) -> Tensor:
        return self.b.adopt(ssa, self.indexing.shape(ssa))


@expands("loom.separable")
def separable(context: Expansion, op: SeparableOp) -> Sequence[Tensor]:
    b, state = context.b, [context.tensor(x) for x in op.inputs]
    for axis, tables in reversed(op.axes_with_tables()):
        inputs, dim = state, axis.dim
        shape = replaced(inputs[0].shape, dim, context.tensor(op.outputs[0]).shape[dim])
        reduction = AxisReduction(
            b,
            op.combiner.data,
            axis,
            tables,
            inputs[0].shape[dim],
            shape[dim],
            lambda table, index: context.tensor(table)[index],
        )

        def step(index: Shape, tap: Shape, *carried: Value) -> list[Value]:
            output, (k,) = index[dim], tap
            count, position = reduction.taps(output)
            source = replaced(index, dim, position(k))
            return b.branch(
                k < count,
                lambda: reduction.combine(output, k, carried, [x[source] for x in inputs]),
                lambda: list(carried),
            )

        identity = reduction.identity([x.dtype for x in inputs])
        initial = [b.full(Ranked(shape, value.dtype), value) for value in identity]
        state = b.reduce(
            initial, [context.indexing.value(tables.limit) if tables else axis.taps], step
        )
        if tables and tables.shift:
            state = [state[0].map(lambda value: reduction.finish([value])[0])]
    return state
