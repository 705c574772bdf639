"""Imports an ONNX model as `torch.operator "onnx.X"` ops, in torch-mlir's form."""

from collections import ChainMap
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import onnx
from xdsl.dialects import func
from xdsl.dialects.builtin import (
    ArrayAttr,
    FloatAttr,
    IntegerAttr,
    ModuleOp,
    NameLoc,
    StringAttr,
    TensorType,
    f32,
)
from xdsl.ir import Attribute, Block, SSAValue

from torchloom.dialects import torch_types as types
from torchloom.dialects.builtin_types import dense, scalar_type
from torchloom.dialects.functions import create_function
from torchloom.dialects.locations import file_location
from torchloom.dialects.torch_builder import TorchBuilder
from torchloom.dialects.torch_ops import create_operator
from torchloom.errors import CompileError, Diagnostic
from torchloom.frontend.onnx_files import read_model, read_tensor
from torchloom.runtime.nesting import Calling
from torchloom.shape_lib import dtypes

_STANDARD_DOMAINS = ("", "ai.onnx")


def import_onnx(path: Path) -> tuple[ModuleOp, Calling]:
    return _Importer(path).run()


def _integer(value: int) -> Attribute:
    return IntegerAttr(value, scalar_type(dtypes.INT64, signed=True))


def _type_name(code: int) -> str:
    names = onnx.TensorProto.DataType
    return names.Name(code).lower() if code in names.values() else str(code)


def _tensor_type(type_: onnx.TypeProto) -> types.ValueTensorType:
    tensor = type_.tensor_type
    sizes = tuple(
        d.dim_value if d.HasField("dim_value") and d.dim_value >= 0 else None
        for d in tensor.shape.dim
    )
    dtype = dtypes.BY_ONNX.get(tensor.elem_type)
    return types.ValueTensorType(
        types.TensorInfo(sizes if tensor.HasField("shape") else None, dtype)
    )


class _Importer:
    def __init__(self, path: Path) -> None:
        self.path, self.model = path, read_model(path)
        self.file = file_location(str(path), 0)
        self.block = Block()
        self.b = TorchBuilder(lambda op: self.block.add_op(op))
        self.values: ChainMap[str, SSAValue] = ChainMap()
        self.faults: list[str] = []

    def run(self) -> tuple[ModuleOp, Calling]:
        graph, self.b.location = self.model.graph, self.file
        # Before IR version 4 every initializer had to be listed among the inputs.
        initialized = {tensor.name for tensor in graph.initializer}
        inputs = [x for x in graph.input if x.name not in initialized]
        self._arguments(inputs)
        self.values[""] = self.b.operand(None)
        self.b.add(func.ReturnOp(*self._graph(graph)))
        if self.faults:
            raise CompileError(*(Diagnostic(fault, str(self.path)) for fault in self.faults))
        function = create_function("main", self.block)
        function.location = self.file
        function.attributes |= self._metadata()
        return ModuleOp([function]), Calling.flat([x.name for x in inputs], len(graph.output))

    def _metadata(self) -> dict[str, Attribute]:
        model = self.model
        entries = {
            "ir_version": _integer(model.ir_version),
            "producer_name": StringAttr(model.producer_name),
            "producer_version": StringAttr(model.producer_version),
        }
        for opset in model.opset_import:
            if opset.domain in _STANDARD_DOMAINS:
                entries["opset_version"] = _integer(opset.version)
        return {f"torch.onnx_meta.{name}": value for name, value in entries.items()}

    def _arguments(self, inputs: Iterable[onnx.ValueInfoProto]) -> None:
        named: dict[str, tuple[SSAValue, int]] = {}
        for x in inputs:
            type_, tensor = _tensor_type(x.type), x.type.tensor_type
            if type_.data.sizes is None:
                self.faults.append(f"input '{x.name}' must be a tensor of known rank")
            else:
                self._check_dtype(tensor.elem_type, f"input '{x.name}'")
            ssa = self.values[x.name] = self.block.insert_arg(type_, len(self.block.args))
            ssa.name_hint = f"arg{ssa.index}"
            for axis, dim in enumerate(tensor.shape.dim):
                name = dim.dim_param
                if name not in ("", "?") and named.setdefault(name, (ssa, axis)) != (ssa, axis):
                    sizes = [self.b.call("size.int", *at)[0] for at in (named[name], (ssa, axis))]
                    message = f"all sizes named '{name}' must be equal"
                    self.b.check(self.b.call("eq.int", *sizes)[0], message)

    def _check_dtype(self, code: int, what: str) -> bool:
        if code not in dtypes.BY_ONNX:
            self.faults.append(f"{what} has the element type {_type_name(code)}: not supported")
        return code in dtypes.BY_ONNX

    def _graph(self, graph: onnx.GraphProto) -> list[SSAValue]:
        declared = {x.name: _tensor_type(x.type) for x in (*graph.value_info, *graph.output)}
        for sparse in graph.sparse_initializer:
            self.faults.append(f"the sparse initializer '{sparse.values.name}' is not supported")
        for tensor in graph.initializer:
            type_ = types.TensorInfo(tuple(tensor.dims), dtypes.BY_ONNX.get(tensor.data_type))
            op = create_operator("onnx.Constant", [], [types.ValueTensorType(type_)])
            op.attributes["torch.onnx.value"] = self._tensor(tensor, f"'{tensor.name}'")
            self.b.location = NameLoc(StringAttr(tensor.name), self.file)
            [self.values[tensor.name]] = self.b.add(op)
        for node in graph.node:
            self._node(node, [declared.get(name, types.ANY_TENSOR) for name in node.output])
        return [self._value(x.name, "the graph") for x in graph.output]

    def _value(self, name: str, reader: str) -> SSAValue:
        if name not in self.values:
            self.faults.append(f"{reader} reads '{name}', which nothing before it gives")
        return self.values.get(name, self.values[""])

    def _node(self, node: onnx.NodeProto, results: list[types.ValueTensorType]) -> None:
        name = node.name or next(iter(node.output), node.op_type)
        domain = "" if node.domain in _STANDARD_DOMAINS else f"{node.domain}."
        operands = [self._value(x, f"node '{name}'") for x in node.input]
        op = create_operator(f"onnx.{domain}{node.op_type}", operands, results)
        for attribute in node.attribute:
            value = onnx.helper.get_attribute_value(attribute)
            op.attributes[f"torch.onnx.{attribute.name}"] = self._attribute(value, f"node '{name}'")
        self.b.location = NameLoc(StringAttr(name), self.file)
        self.values.update((x, ssa) for x, ssa in zip(node.output, self.b.add(op)) if x)

    def _attribute(self, value: Any, owner: str) -> Attribute:
        match value:
            case int():
                return _integer(value)
            case float():
                return FloatAttr(value, f32)
            case bytes():
                return StringAttr(value.decode(errors="replace"))
            case list():
                return ArrayAttr(self._attribute(item, owner) for item in value)
            case onnx.TensorProto():
                return self._tensor(value, owner)
        return StringAttr(type(value).__name__)  # No converter takes it.

    def _tensor(self, tensor: onnx.TensorProto, owner: str) -> Attribute:
        if not self._check_dtype(tensor.data_type, owner):
            return ArrayAttr([])
        array = read_tensor(tensor, self.path)
        element = scalar_type(dtypes.BY_ONNX[tensor.data_type], signed=True)
        return dense(array, TensorType(element, array.shape))
