"""Imports an `ExportedProgram` as a function: its arguments, guards, weights and results."""

import itertools
from collections.abc import Sequence
from typing import Any

import torch
from torch import fx
from torch.export import ExportedProgram
from torch.export.graph_signature import ConstantArgument, InputKind, OutputKind, OutputSpec
from xdsl.dialects import func
from xdsl.dialects.builtin import ModuleOp, StringAttr
from xdsl.ir import Block, SSAValue

from torchloom.dialects.functions import (
    Attributes,
    create_function,
    name_arguments,
    order_attribute,
)
from torchloom.dialects.loom import TARGET
from torchloom.errors import CompileError, faults_at
from torchloom.frontend import guards
from torchloom.frontend.complex_pairs import Complex
from torchloom.frontend.layouts import memory_order
from torchloom.frontend.nodes import NodeImporter, has_complex, type_of_example
from torchloom.frontend.terms import source_line
from torchloom.frontend.tracing import TRAINING_ADVICE
from torchloom.runtime.nesting import Calling, Leaf, leaf_names
from torchloom.shape_lib.meta import TensorMeta
from torchloom.shape_lib.symbolic import Symbol
from torchloom.torch_internals import expression_of, pytree

_COMPLEX_ADVICE = "complex numbers can only be intermediates; use torch.view_as_real"


def import_exported(program: ExportedProgram) -> tuple[ModuleOp, Calling]:
    return _Importer(program).run()


def _line_of(x: Any) -> tuple[Any, ...]:
    return (source_line(x) if isinstance(x, fx.Node) else None) or ()


def _state_name(target: str | None) -> str:
    return (target or "").removeprefix("model.")


class _Importer(NodeImporter):
    def __init__(self, program: ExportedProgram) -> None:
        self.program, self.block = program, Block()
        super().__init__(self.block)
        self.argument_attributes: list[Attributes] = []

    def run(self) -> tuple[ModuleOp, Calling]:
        parameters = self._inputs()
        *body, output = (node for node in self.program.graph.nodes if node.op != "placeholder")
        for node in body:
            self.add(node)
        result, attributes = self._outputs(output.args[0])
        function = create_function("main", self.block, self.argument_attributes, attributes)
        name_arguments(function, leaf_names(parameters))
        marks = {TARGET: StringAttr("cuda")} if self.device and self.device.type == "cuda" else {}
        return ModuleOp([function], marks), Calling(parameters, result)

    def _inputs(self) -> dict[str, Any]:
        program, positions = self.program, itertools.count()
        nodes = program.graph.find_nodes(op="placeholder")
        specs = dict(zip(nodes, program.graph_signature.input_specs))
        given = {x: spec.arg for x, spec in specs.items() if spec.kind == InputKind.USER_INPUT}
        leaves = [
            arg.value if isinstance(arg, ConstantArgument) else Leaf(next(positions))
            for arg in given.values()
        ]
        args, kwargs = pytree.tree_unflatten(leaves, program.call_spec.in_spec)
        declared = program.module_call_graph[0].signature.forward_arg_names
        parameters: dict[str, Any] = (
            dict(zip(declared or [f"arg{n}" for n in range(len(args))], args)) | kwargs
        )
        names, dynamic = leaf_names(parameters), []
        for node, leaf in zip(given, leaves):
            self.values[node] = leaf
            if isinstance(leaf, Leaf):
                dynamic += self._argument(node, names[leaf.position])
        inputs = guards.guard_names(program, [self.values[node] for node in given])
        checks = {c: (m, at) for (c, m), at in guards.relation_guards(program, dynamic, inputs)}
        checks |= {c: (m, None) for c, m in guards.range_guards(program, dynamic)}
        for condition, (message, place) in reversed(checks.items()):
            if condition is not True:
                self.move_to(place)
                self.b.check(condition, message)
        self.move_to(None)
        state = {**program.state_dict, **program.constants}
        for node, spec in specs.items():
            if node not in self.values and node.users:
                with faults_at(*_line_of(next(iter(node.users)))):
                    name = f"'{_state_name(spec.target)}'"
                    self.values[node] = self.weight(state.get(spec.target or ""), name)
        return parameters

    def _argument(self, node: fx.Node, name: str) -> list[tuple[Symbol, Any]]:
        """Adds a function argument, and pairs its dynamic sizes with export's forms of them."""
        example = node.meta["val"]
        self._check_place(name, example)
        if has_complex(example):
            raise CompileError(f"{name} is {example.dtype}, but {_COMPLEX_ADVICE}")
        self.names[node.name] = name
        ssa = self.block.insert_arg(type_of_example(example, name), len(self.block.args))
        ssa.name_hint = f"arg{ssa.index}"
        self.argument_attributes.append(order_attribute(memory_order(example)))
        value = self.values[node] = self.known(ssa, name)
        pairs = (
            zip(value.dims, example.shape) if isinstance(value, TensorMeta) else [(value, example)]
        )
        return [(size, expression_of(like)) for size, like in pairs if isinstance(size, Symbol)]

    def _check_place(self, name: str, x: Any) -> None:
        """All that a program takes and gives is on the device of its first tensor."""
        if not isinstance(x, torch.Tensor):
            return
        self.device = self.device or (x.device if x.is_cuda else torch.device("cpu"))
        if x.device != self.device or x.layout != torch.strided:
            place = "the CPU" if self.device.type == "cpu" else self.device
            raise CompileError(
                f"{name} must be dense and on {place}, but is {x.layout} on {x.device}"
            )

    def _check_output(self, output: Any, spec: OutputSpec, value: Any) -> None:
        if spec.kind == OutputKind.USER_INPUT_MUTATION:
            changed = self.names[spec.target]
            raise CompileError(f"the model modifies its input '{changed}'; have it work on a copy")
        if spec.kind != OutputKind.USER_OUTPUT:
            changed = _state_name(spec.target)
            raise CompileError(f"the model modifies its state '{changed}', {TRAINING_ADVICE}")
        if isinstance(value, Complex):
            raise CompileError(f"a result is {output.meta['val'].dtype}, but {_COMPLEX_ADVICE}")
        if isinstance(output, fx.Node):
            self._check_place("a result", output.meta.get("val"))

    def _outputs(self, outputs: Sequence[Any]) -> tuple[Any, list[Attributes]]:
        leaves: list[Any] = []
        operands: list[SSAValue] = []
        attributes: list[Attributes] = []
        for output, spec in zip(outputs, self.program.graph_signature.output_specs):
            value = self.values[output] if isinstance(output, fx.Node) else output
            with faults_at(*_line_of(output)):
                self._check_output(output, spec, value)
            if value is None or isinstance(value, int | float | str):
                leaves.append(value)
                continue
            leaves.append(Leaf(len(operands)))
            operands.append(self.b.operand(value))
            attributes.append(order_attribute(memory_order(output.meta.get("val"))))
        self.b.add(func.ReturnOp(*operands))
        return pytree.tree_unflatten(leaves, self.program.call_spec.out_spec), attributes
