"""Conversion from ONNX: `torch.operator "onnx.Relu"` becomes `torch.aten.relu`, and so on."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any, TypeGuard

from xdsl.context import Context
from xdsl.dialects.builtin import DictionaryAttr, IntegerAttr, ModuleOp, StringAttr
from xdsl.dialects.func import FuncOp
from xdsl.ir import Operation, Region, SSAValue
from xdsl.passes import ModulePass
from xdsl.rewriter import Rewriter

from torchloom.base.errors import CompileError, Diagnostic
from torchloom.dialects.functions import (
    argument_attributes,
    argument_names,
    crosses_a_region,
    functions,
    nested_ops,
)
from torchloom.dialects.locations import blaming, diagnostic, once_each
from torchloom.dialects.torch_ops import OperatorOp, TorchOp
from torchloom.passes.dead_code import EliminateDeadCode
from torchloom.passes.onnx import OPSETS, converts
from torchloom.passes.onnx.attributes import call, misfits
from torchloom.passes.onnx.nesting import for_each_rank
from torchloom.passes.onnx.ops import OnnxOps
from torchloom.passes.onnx.values import Either, TensorSequence, require_one_rank
from torchloom.shape_lib.meta import TensorMeta, require

_OPSET = "torch.onnx_meta.opset_version"
_DOMAINS = "torch.onnx_meta.opset_versions"


@dataclass(frozen=True)
class ConvertOnnxToTorch(ModulePass):
    """Rewrites ONNX operators into aten ops, or reports all those that are not supported."""

    name = "convert-torch-onnx-to-torch"

    def apply(self, ctx: Context, module: ModuleOp) -> None:
        graphs = [graph for graph in functions(module) if any(map(_is_onnx, nested_ops(graph)))]
        errors = [error for graph in functions(module) for error in _unsupported_inputs(graph)]
        errors += [error for graph in graphs for error in _unsupported(graph)]
        if errors:
            raise CompileError(*errors)
        for graph in graphs:
            _Conversion(graph).run()
        if graphs:
            EliminateDeadCode().apply(ctx, module)


def _is_onnx(op: Operation) -> TypeGuard[OperatorOp]:
    return isinstance(op, OperatorOp) and op.spelling.startswith("onnx.")


def _operator(op: OperatorOp) -> str:
    """torch-mlir's importer drops a node's domain, and lists the model's domains instead."""
    name, function = op.spelling.removeprefix("onnx."), op.parent_op()
    while function and not isinstance(function, FuncOp):
        function = function.parent_op()
    domains = function.attributes.get(_DOMAINS) if function else None
    names = (
        [f"{domain}.{name}" for domain in domains.data]
        if isinstance(domains, DictionaryAttr)
        else []
    )
    return next((x for x in (name, *names) if x in converts), name)


def _opset(function: FuncOp) -> int | None:
    version = function.attributes.get(_OPSET)
    return version.value.data if isinstance(version, IntegerAttr) else None


def _unsupported_inputs(function: FuncOp) -> Iterator[Diagnostic]:
    for name, attributes in zip(argument_names(function), argument_attributes(function)):
        if isinstance(message := attributes.get("torch.onnx_meta.unsupported"), StringAttr):
            yield diagnostic(function, f"input '{name}' {message.data}")


def _unsupported(function: FuncOp) -> Iterator[Diagnostic]:
    if (opset := _opset(function)) not in OPSETS:
        message = f"{_OPSET} is missing" if opset is None else f"opset {opset} is not supported"
        yield diagnostic(function, f"{message}; opsets {OPSETS[0]} to {OPSETS[-1]} can be read")
    ops = filter(_is_onnx, function.walk())
    yield from once_each((op, message) for op in ops for message in _faults(op))


def _faults(op: OperatorOp) -> list[str]:
    converter = converts.get(_operator(op))
    return list(misfits(converter, op)) if converter else ["is not supported"]


class _Conversion:
    """Converts one function. It infers types, as exporters often declare an unknown rank as 0."""

    def __init__(self, function: FuncOp) -> None:
        self.function, self.ops = function, OnnxOps(function)
        self.ops.opset, self.ops.subgraph = _opset(function) or 0, self._subgraph
        self.converted: dict[SSAValue, Any] = {}

    def run(self) -> None:
        function, ops = self.function, self.ops
        converted = []
        for op in ops.walk(function.body.block):
            if _is_onnx(op):
                self._convert(op)
                converted.append(op)
            else:
                self._keep(op)
        for op in reversed(converted):
            Rewriter.erase_op(op)
        function.update_function_type()
        for name in [n for n in function.attributes if n.startswith("torch.onnx_meta.")]:
            del function.attributes[name]

    def _keep(self, op: Operation) -> None:
        for n, x in enumerate(op.operands):
            if x in self.converted:
                op.operands[n] = self._replacement(x, op)
        if isinstance(op, TorchOp):
            self.ops.keep(op)

    def _replacement(self, old: SSAValue, user: Operation) -> SSAValue:
        value = self.converted[old]
        with blaming(old.owner if isinstance(old.owner, Operation) else user):
            require(not isinstance(value, TensorSequence), "a sequence cannot be an output")
            require_one_rank(value, "an output")
        new = self.ops.builder.operand(self.ops.stored(value))
        return self.ops.builder.cast(new, old.type) if crosses_a_region(user) else new

    def _input(self, ssa: SSAValue) -> Any:
        x = self.converted.get(ssa, ssa)
        x = self.ops.known.get(x) if isinstance(x, SSAValue) else x
        is_typed = (
            x.is_complete if isinstance(x, TensorMeta) else isinstance(x, TensorSequence | Either)
        )
        require(x is None or is_typed, f"needs tensors of known rank and dtype, not {ssa.type}")
        return x

    def _convert(self, op: OperatorOp) -> None:
        ops = self.ops

        def convert(inputs: Sequence[Any]) -> Sequence[Any]:
            result = call(converts[_operator(op)], ops, inputs, op)
            return result if isinstance(result, tuple) else [result]

        ops.node = op
        with blaming(op), ops.checking(op.spelling):
            values = for_each_rank(ops, [*map(self._input, op.operands)], convert)
            for n, is_wanted in enumerate(ops.wanted):
                require(n < len(values) or not is_wanted, f"output {n} is not supported")
        self.converted.update(zip(op.results, values))

    def _subgraph(self, region: Region, inputs: Sequence[Any], outputs: int) -> list[Any]:
        """Leaves `region` as it is, so that it can be converted again."""
        ops, block = self.ops, region.first_block
        end = block.last_op if block and len(block.args) == len(inputs) else None
        fits = end is not None and len(end.operands) == outputs
        require(fits, f"a subgraph must have {len(inputs)} inputs and {outputs} outputs")
        assert block is not None and end is not None
        self.converted.update(zip(block.args, inputs))
        outer = ops.node, ops.builder.location
        for op in list(block.ops)[:-1]:
            ops.builder.location = op.location
            self._convert(op) if _is_onnx(op) else self._copy(op)
        ops.node, ops.builder.location = outer
        results = list(map(self._input, end.operands))
        require(None not in results, "a subgraph must not leave out an output")
        return results

    def _copy(self, op: Operation) -> None:
        with blaming(op):
            require(isinstance(op, TorchOp) and not op.regions, "cannot be in an ONNX subgraph")
        self.ops.builder.add(copy := op.clone())
        self._keep(copy)
        self.converted.update(zip(op.results, copy.results))
