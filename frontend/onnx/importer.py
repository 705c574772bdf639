"""Imports an ONNX model as `torch.operator "onnx.X"` ops, in torch-mlir's form."""

from collections import ChainMap, Counter
from collections.abc import Iterable, Sequence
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
from xdsl.ir import Attribute, Block, BlockArgument, Operation, Region, SSAValue

from torchloom.base.errors import CompileError, Diagnostic
from torchloom.dialects import torch_types as types
from torchloom.dialects.builtin_types import dense, scalar_type
from torchloom.dialects.functions import Attributes, create_function, name_arguments
from torchloom.dialects.locations import file_location
from torchloom.dialects.torch_builder import TorchBuilder
from torchloom.dialects.torch_ops import TerminatorOp, create_operator
from torchloom.frontend.onnx.files import read_model, read_tensor
from torchloom.runtime.calling import Calling
from torchloom.runtime.templates import named_values
from torchloom.shape_lib import dtypes

_STANDARD_DOMAINS = ("", "ai.onnx")


def import_onnx(path: Path) -> tuple[ModuleOp, Calling]:
    return _Importer(path).run()


def _integer(value: int) -> Attribute:
    return IntegerAttr(value, scalar_type(dtypes.INT64, signed=True))


def _elements(code: int) -> str:
    names = onnx.TensorProto.DataType
    return f"elements of type {names.Name(code).lower() if code in names.values() else code}"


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


def _input_attributes(type_: onnx.TypeProto) -> Attributes:
    """Describes an unsupported input type, for the conversion to report with its own errors."""
    kind, tensor = type_.WhichOneof("value") or "tensor_type", type_.tensor_type
    if kind != "tensor_type":
        reason = f"must be a dense tensor, but is of {kind.replace('_', ' ')}"
    elif tensor.elem_type not in dtypes.BY_ONNX:
        reason = f"has {_elements(tensor.elem_type)}, which are not supported"
    elif not tensor.HasField("shape"):
        reason = "must be a tensor of known rank"
    else:
        return {}
    return {"torch.onnx_meta.unsupported": StringAttr(reason)}


class _Importer:
    def __init__(self, path: Path) -> None:
        self.path, self.model = path, read_model(path)
        self.file = file_location(str(path), 0)
        self.block = Block()
        self.b = TorchBuilder(lambda op: self.block.add_op(op))  # A subgraph changes the block.
        self.values: ChainMap[str, SSAValue] = ChainMap()
        self.errors: list[str] = []

    def run(self) -> tuple[ModuleOp, Calling]:
        graph, self.b.location = self.model.graph, self.file
        # Before IR version 4 every initializer had to be listed among the inputs.
        initialized = {tensor.name for tensor in graph.initializer}
        inputs = [x for x in graph.input if x.name not in initialized]
        self._inputs(inputs)
        self.values[""] = self.b.operand(None)
        self.b.add(func.ReturnOp(*self._graph(graph)))
        if self.errors:
            raise CompileError(*(Diagnostic(error, str(self.path)) for error in self.errors))
        function = create_function("main", self.block, [_input_attributes(x.type) for x in inputs])
        name_arguments(function, names := [x.name for x in inputs])
        function.location = self.file
        function.attributes |= self._metadata()
        calling = Calling.flat(names, len(graph.output))
        if len(graph.output) > 1:
            outputs = named_values("Outputs", tuple(x.name for x in graph.output), calling.result)
            calling = Calling(calling.parameters, outputs)
        return ModuleOp([function]), calling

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

    def _argument(self, x: onnx.ValueInfoProto) -> BlockArgument:
        argument = self.block.insert_arg(_tensor_type(x.type), len(self.block.args))
        self.values[x.name] = argument
        return argument

    def _inputs(self, inputs: Sequence[onnx.ValueInfoProto]) -> None:
        self._require_distinct((x.name for x in inputs), "the graph has the input")
        named: dict[str, tuple[BlockArgument, int]] = {}
        for x in inputs:
            ssa, tensor = self._argument(x), x.type.tensor_type
            ssa.name_hint = f"arg{len(self.block.args) - 1}"
            for axis, dim in enumerate(tensor.shape.dim):
                name = dim.dim_param
                if name not in ("", "?") and named.setdefault(name, (ssa, axis)) != (ssa, axis):
                    places = named[name], (ssa, axis)
                    sizes = [self.b.call("size.int", *at)[0] for at in places]
                    both = " and ".join(f"{inputs[y.index].name}.size({n})" for y, n in places)
                    message = f"{both} are both named '{name}', and must be equal"
                    self.b.check(self.b.call("eq.int", *sizes)[0], message)

    def _require_distinct(self, names: Iterable[str], owner: str) -> None:
        self.errors += [
            f"{owner} '{name}' {n} times" for name, n in Counter(names).items() if n > 1
        ]

    def _graph(self, graph: onnx.GraphProto) -> list[SSAValue]:
        declared = {x.name: _tensor_type(x.type) for x in (*graph.value_info, *graph.output)}
        for tensor in graph.initializer:
            type_ = types.TensorInfo(tuple(tensor.dims), dtypes.BY_ONNX.get(tensor.data_type))
            self._initializer(tensor.name, "value", tensor, types.ValueTensorType(type_))
        for sparse in graph.sparse_initializer:
            self._initializer(sparse.values.name, "sparse_value", sparse, types.ANY_TENSOR)
        for node in graph.node:
            self._node(node, [declared.get(name, types.ANY_TENSOR) for name in node.output])
        return [self._value(x.name, "the graph") for x in graph.output]

    def _subgraph(self, graph: onnx.GraphProto) -> Region:
        outer = self.block, self.values
        self.block, self.values = Block(), self.values.new_child()
        for x in graph.input:
            self._argument(x)
        self.b.add(TerminatorOp.create(operands=self._graph(graph)))
        region = Region(self.block)
        self.block, self.values = outer
        return region

    def _value(self, name: str, reader: str) -> SSAValue:
        if name not in self.values:
            self.errors.append(f"{reader} reads '{name}', which nothing before it gives")
        return self.values.get(name, self.values[""])

    def _add(self, op: Operation, name: str, outputs: Iterable[str]) -> None:
        self.b.location = NameLoc(StringAttr(name), self.file)
        self.values.update((x, ssa) for x, ssa in zip(outputs, self.b.add(op)) if x)

    def _initializer(self, name: str, attribute: str, value: Any, type_: Attribute) -> None:
        op = create_operator("onnx.Constant", [], [type_])
        op.attributes[f"torch.onnx.{attribute}"] = self._attribute(value)
        self._add(op, name, [name])

    def _node(self, node: onnx.NodeProto, results: Sequence[Attribute]) -> None:
        name = node.name or next(iter(node.output), node.op_type)
        domain = "" if node.domain in _STANDARD_DOMAINS else f"{node.domain}."
        operands = [self._value(x, f"node '{name}'") for x in node.input]
        op = create_operator(f"onnx.{domain}{node.op_type}", operands, results)
        self._require_distinct((x.name for x in node.attribute), f"node '{name}' has the attribute")
        for attribute in sorted(node.attribute, key=lambda x: x.name):
            if attribute.type == attribute.GRAPH:
                op.add_region(self._subgraph(attribute.g))
            elif attribute.ref_attr_name or attribute.type == attribute.UNDEFINED:
                self.errors.append(f"node '{name}' gives no value for '{attribute.name}'")
            else:
                value = onnx.helper.get_attribute_value(attribute)
                op.attributes[f"torch.onnx.{attribute.name}"] = self._attribute(value)
        self._add(op, name, node.output)

    def _attribute(self, value: Any) -> Attribute:
        """Converts a value.

        An unsupported one becomes a description, which the conversion reports.
        """
        match value:
            case int():
                return _integer(value)
            case float():
                return FloatAttr(value, f32)
            case bytes():
                return StringAttr(value.decode(errors="replace"))
            case list():
                return ArrayAttr(map(self._attribute, value))
            case onnx.TensorProto(data_type=code) if code in dtypes.BY_ONNX:
                array = read_tensor(value, self.path)
                element = scalar_type(dtypes.BY_ONNX[code], signed=True)
                return dense(array, TensorType(element, array.shape))
            case onnx.TensorProto(data_type=code):
                return StringAttr(_elements(code))
        return StringAttr(type(value).__name__)
