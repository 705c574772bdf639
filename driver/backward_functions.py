"""Cuts the backward function of a program down to the gradients that one call needs."""

from collections.abc import Callable, Container, Iterable, Iterator, Sequence

from xdsl.dialects import func, scf, tensor
from xdsl.dialects.builtin import ModuleOp
from xdsl.dialects.func import FuncOp
from xdsl.ir import Block, BlockArgument, Operation, SSAValue
from xdsl.rewriter import Rewriter

from torchloom.dialects.functions import (
    Attributes,
    argument_attributes,
    entry_function,
    nested_ops,
    own_blocks,
    replace_function,
    result_attributes,
    returned,
)
from torchloom.dialects.loom import NAME
from torchloom.dialects.torch_builder import TorchBuilder
from torchloom.dialects.torch_control import IfOp
from torchloom.dialects.torch_types import ListType, ValueTensorType
from torchloom.dialects.torch_values import any_value_of, type_of
from torchloom.driver import pipelines
from torchloom.passes.decompositions import OPS
from torchloom.runtime.dependence import Dependence, Selection
from torchloom.shape_lib.meta import TensorMeta
from torchloom.shape_lib.ops import Reads

Reading = Callable[[Operation], Iterable[SSAValue]]


class _Origins(dict[SSAValue, frozenset[int]]):
    """For each value of a function, the arguments that it comes from by what ops are `reading`."""

    def __init__(self, function: FuncOp, reading: Reading) -> None:
        super().__init__({x: frozenset([n]) for n, x in enumerate(function.args)})
        self._reading = reading
        self._visit(function.body.block)

    def of(self, values: Iterable[SSAValue]) -> frozenset[int]:
        return frozenset().union(*(self.get(x, ()) for x in values))

    def _visit(self, block: Block) -> None:
        for op in block.ops:
            if isinstance(op, IfOp | scf.IfOp):
                sides = own_blocks(op)
                for side in sides:
                    self._visit(side)
                given = zip(*(side.last_op.operands for side in sides if side.last_op))
                self.update((y, self.of([*op.operands, *xs])) for y, xs in zip(op.results, given))
            else:
                read = self.of(x for inner in op.walk() for x in self._reading(inner))
                self.update((y, read) for inner in op.walk() for y in inner.results)


def arguments_read(module: ModuleOp) -> list[frozenset[int]]:
    """For each result of a torch program, the arguments whose elements it or a check needs.

    Raises `CompileError` if the program cannot be lowered.
    """

    pipelines.run(lowered := module.clone(), pipelines.TO_LOOM)
    function = entry_function(lowered)

    def reading(op: Operation) -> Sequence[SSAValue]:
        is_size = isinstance(op, tensor.DimOp) and op.source in function.args
        return () if is_size else op.operands

    origins = _Origins(function, reading)
    # A check, or a branch or a loop around one, stays whatever is returned.
    checking = (op for op in nested_ops(function) if any(x.name == "cf.assert" for x in op.walk()))
    checked = origins.of(x for op in checking for x in _deciding(op))
    return [origins[y] | checked for y in returned(function)]


def _deciding(op: Operation) -> Iterator[SSAValue]:
    yield from op.operands
    if not isinstance(op, scf.IfOp):
        yield from op.results


def cut_down(module: ModuleOp, dependence: Dependence, selection: Selection) -> None:
    """Has the function give only the selection's gradients.

    For a float tensor whose elements it does not need, it then takes one of the sizes `[0, ...]`.
    """
    function = entry_function(module)
    block, attributes = function.body.block, argument_attributes(function)
    count = len(block.args) - len(dependence.results)
    kept = [dependence.arguments.index(n) for n in selection.arguments]
    assert block.last_op is not None
    Rewriter.replace_op(block.last_op, func.ReturnOp(*(returned(function)[n] for n in kept)))
    given = {count + dependence.results.index(n) for n in selection.results}
    _skip_absent_gradients(function, given, set(range(count, len(block.args))) - given)
    read = dependence.read_for(selection.arguments) | given
    for n, x in enumerate(block.args):
        if n not in read and isinstance(x.type, ValueTensorType):
            attributes[n] = _take_only_sizes(x, attributes[n])
    results = [result_attributes(function)[n] for n in kept]
    replace_function(function, function.body.detach_block(block), attributes, results)
    pipelines.run(module, "dce")


def _elements_read(op: Operation) -> list[SSAValue]:
    record = OPS[getattr(op, "target", "")]
    has_tensors = any(isinstance(x, ValueTensorType | ListType) for x in op.result_types)
    if record.reads is not Reads.ELEMENTS or not has_tensors:
        return []
    return [x for n, x in enumerate(op.operands) if n not in record.reads_sizes_of]


def _skip_absent_gradients(function: FuncOp, given: Container[int], absent: set[int]) -> None:
    """Autograd skips what only an unused result leads to. Zero times infinity would be NaN."""
    origins = _Origins(function, _elements_read)

    def is_skipped(values: Iterable[SSAValue]) -> bool:
        sources = origins.of(values)
        return not absent.isdisjoint(sources) and not any(n in given for n in sources)

    for op in nested_ops(function):
        if op.next_op is not None and not any(n in given for n in origins.of(op.results)):
            continue
        for n, x in enumerate(op.operands):
            if isinstance(x.type, ValueTensorType) and is_skipped([x]):
                b = TorchBuilder.before(op)
                [op.operands[n]] = b.call("zeros_like", x, *[None] * 5, results=[x.type])


def _take_only_sizes(x: BlockArgument, attributes: Attributes) -> Attributes:
    """The sum over an empty axis has the argument's sizes, and is dropped as nothing reads it."""
    meta, block = any_value_of(x.type), x.block
    if not meta.dtype.is_float:
        return attributes
    assert block.first_op is not None
    hollow = block.insert_arg(type_of(TensorMeta((0, *meta.dims), meta.dtype)), x.index)
    b = TorchBuilder.before(block.first_op)
    [zeros] = b.call("sum.dim_IntList", hollow, [0], False, None, results=[x.type])
    x.replace_all_uses_with(zeros)
    block.erase_arg(x)
    return {NAME: attributes[NAME]}
