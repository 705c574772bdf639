"""Conversion from ONNX: `torch.operator "onnx.Relu"` becomes `torch.aten.relu`, and so on."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, TypeGuard

from xdsl.context import Context
from xdsl.dialects.builtin import IntegerAttr, ModuleOp, StringAttr
from xdsl.dialects.func import FuncOp
from xdsl.ir import Operation, Region, SSAValue
from xdsl.passes import ModulePass
from xdsl.rewriter import InsertPoint, Rewriter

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
from torchloom.passes.onnx.ops import OnnxOps
from torchloom.shape_lib.meta import TensorMeta, require

_OPSET = "torch.onnx_meta.opset_version"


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
    return op.spelling.removeprefix("onnx.")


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
        self.ops.opset = _opset(function) or 0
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
        new: SSAValue = self.ops.stored(self.converted[old]).ssa
        return self.ops.builder.cast(new, old.type) if crosses_a_region(user) else new

    def _input(self, ssa: SSAValue) -> Any:
        x = self.converted[ssa] if ssa in self.converted else self.ops.known.get(ssa)
        is_typed = isinstance(x, TensorMeta) and x.is_complete
        require(x is None or is_typed, f"needs tensors of known rank and dtype, not {ssa.type}")
        return x

    def _convert(self, op: OperatorOp) -> None:
        ops = self.ops
        ops.wanted = [result.first_use is not None for result in op.results]
        with blaming(op):
            with ops.checking(op.spelling):
                result = call(converts[_operator(op)], ops, [*map(self._input, op.operands)], op)
            if isinstance(result, Region):
                return _inline(result, op)
            values = result if isinstance(result, tuple) else [result]
            for n, is_wanted in enumerate(ops.wanted):
                require(n < len(values) or not is_wanted, f"output {n} is not supported")
        self.converted.update(zip(op.results, values))


def _inline(subgraph: Region, op: Operation) -> None:
    """Puts the nodes of `subgraph` after `op`, so that they are converted next."""
    block = subgraph.first_block
    terminator = block.last_op if block and not block.args else None
    fits = terminator is not None and len(terminator.operands) == len(op.results)
    require(fits, f"a subgraph must have no inputs and {len(op.results)} outputs")
    assert terminator is not None
    for result, value in zip(op.results, terminator.operands):
        result.replace_all_uses_with(value)
    Rewriter.erase_op(terminator)
    Rewriter.inline_block(subgraph.block, InsertPoint.after(op))
