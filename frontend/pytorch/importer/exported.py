"""Imports an `ExportedProgram` as a function: its arguments, guards, weights and results."""

import itertools
from collections.abc import Iterator, Mapping, Sequence
from enum import Enum
from typing import Any, NamedTuple

import torch
from torch import fx
from torch.export import ExportedProgram
from torch.export.graph_signature import ConstantArgument, InputKind, OutputKind, OutputSpec
from xdsl.dialects import func
from xdsl.dialects.builtin import ModuleOp, StringAttr, UnitAttr
from xdsl.ir import Block, SSAValue

from torchloom.base.errors import CompileError, errors_at
from torchloom.base.torch_internals import pytree
from torchloom.dialects.functions import (
    Attributes,
    create_function,
    name_arguments,
    order_attribute,
)
from torchloom.dialects.loom import STRIDED, TARGET
from torchloom.dialects.torch_ops import AssertOp
from torchloom.dialects.torch_values import any_value_of
from torchloom.frontend.pytorch.capture.exported_guards import argument_spellings
from torchloom.frontend.pytorch.capture.findings import Branch, Findings, user_inputs
from torchloom.frontend.pytorch.capture.recorded_sizes import RecordedSizes
from torchloom.frontend.pytorch.capture.tracing import TRAINING_ADVICE
from torchloom.frontend.pytorch.importer.assumptions import Assumptions, InputSize
from torchloom.frontend.pytorch.importer.choices import sides_of_nodes
from torchloom.frontend.pytorch.importer.complex_pairs import Complex
from torchloom.frontend.pytorch.importer.floats import FloatImporter
from torchloom.frontend.pytorch.importer.nodes import NodeImporter, has_complex, type_of_example
from torchloom.frontend.pytorch.layouts import has_gaps, hint, hinted, memory_order
from torchloom.frontend.pytorch.terms import Place, source_line
from torchloom.runtime.calling import Calling
from torchloom.runtime.nesting import Leaf, Maybe, Typed, fill, leaf_names, named_nodes
from torchloom.runtime.signature import Layout
from torchloom.shape_lib.meta import TensorMeta
from torchloom.shape_lib.symbolic import Symbol

_COMPLEX_ADVICE = "complex numbers can only be intermediates; use torch.view_as_real"


class Imported(NamedTuple):
    module: ModuleOp
    calling: Calling
    checks: dict[Branch, AssertOp]  # that a call takes the trace's side of each branch
    pins: Sequence[tuple[Place | None, AssertOp]] = ()  # that a number is as in the example


def import_trace(program: ExportedProgram, varying: Mapping[int, Any]) -> Imported:
    """The `varying` results are computed by the function, even if they are plain numbers.

    For one that is a tensor in some traces and None in others, it has an example of that tensor.
    """
    importer = _Importer(program, varying)
    module, calling = importer.run()
    checks = (importer.guard_checks, importer.answer_checks)
    if len(importer.answer_checks) != len(importer.findings.answers):
        raise CompileError("export dropped the check of a branch on a size that depends on data")
    branches = (x for x in importer.findings.branches if x.number in checks[x.is_on_data])
    guards = importer.findings.guards
    pins = [(guards[n].place, x) for n, x in importer.guard_checks.items() if guards[n].is_pin]
    return Imported(module, calling, {x: checks[x.is_on_data][x.number] for x in branches}, pins)


def _line_of(x: Any) -> tuple[Any, ...]:
    return (source_line(x) if isinstance(x, fx.Node) else None) or ()


def _state_name(target: str | None) -> str:
    return (target or "").removeprefix("model.")


def _names_of_all(templates: dict[str, Any], leaves: Sequence[Any], what: str) -> list[str]:
    """The leaves' names. Raises for a container that export can flatten but a program cannot."""
    if len(names := leaf_names(templates)) != len(leaf_names({"": list(leaves)})):
        raise CompileError(f"{what} has a container that is no tuple, list, mapping or dataclass")
    return names


class _Importer(NodeImporter):
    def __init__(self, program: ExportedProgram, varying: Mapping[int, Any]) -> None:
        self.program, self.varying, self.block = program, varying, Block()
        self.guard_checks: dict[int, AssertOp] = {}
        super().__init__(self.block)
        self.findings = Findings.of(program)
        self.ranges_from_ops = self.findings.ranges_from_ops
        self.argument_attributes: list[Attributes] = []
        self.laid_out: list[Layout] = []
        self.float_positions: tuple[int, ...] = ()
        self.other_result: Any = None
        self.advice: tuple[str, ...] = ()

    def run(self) -> tuple[ModuleOp, Calling]:
        parameters = self._inputs()
        *body, output = (node for node in self.program.graph.nodes if node.op != "placeholder")
        self.sides = sides_of_nodes(self.program.graph)
        for node in body:
            if node not in self.values and node not in self.sides:
                self.add(node)
        result, attributes = self._outputs(output.args[0])
        function = create_function("main", self.block, self.argument_attributes, attributes)
        name_arguments(function, leaf_names(parameters))
        marks = {TARGET: StringAttr("cuda")} if self.device and self.device.type == "cuda" else {}
        calling = Calling(
            parameters,
            result,
            tuple(self.findings.ordered),
            laid_out=tuple(self.laid_out),
            other_result=self.other_result,
            floats=self.float_positions,
            advice=(*self.advice, *self._pinned_by_metadata(parameters)),
        )
        return ModuleOp([function], marks), calling

    def _pinned_by_metadata(self, parameters: dict[str, Any]) -> Iterator[str]:
        """Warns of an attribute that fixes a dynamic size, like the canvas size of boxes."""
        tensors = (node.meta.get("val") for node in user_inputs(self.program))
        sizes = [n for x in tensors for n in getattr(x, "shape", ()) if not isinstance(n, int)]
        for name, node in named_nodes(parameters):
            for key, value in node.attributes.items() if isinstance(node, Typed) else ():
                if isinstance(value, tuple | list) and set(value) & set(map(hint, sizes)):
                    yield f"{name}.{key} must stay {value}, though such a size is dynamic"

    def _inputs(self) -> dict[str, Any]:
        program, positions = self.program, itertools.count()
        nodes = program.graph.find_nodes(op="placeholder")
        specs = dict(zip(nodes, program.graph_signature.input_specs))
        given = {x: spec.arg for x, spec in specs.items() if spec.kind == InputKind.USER_INPUT}
        floats, inputs = self.findings.floats, list(given)
        integers = dict(zip(reversed(floats.integers), reversed(inputs)))
        fixed = {x: x.meta["val"] for x in given if isinstance(x.meta.get("val"), Enum)}
        fixed |= {x: arg.value for x, arg in given.items() if isinstance(arg, ConstantArgument)}
        fixed = {x: fixed[x] for x in fixed.keys() - {inputs[n] for n in floats.arguments}}
        fixed |= dict.fromkeys(integers.values())
        leaves = [fixed[x] if x in fixed else Leaf(next(positions)) for x in given]
        parameters = self._parameters(leaves)
        names, dynamic = _names_of_all(parameters, leaves, "an argument"), []
        for n, (node, leaf) in enumerate(zip(given, leaves)):
            self.values[node] = leaf
            if isinstance(leaf, Leaf):
                dynamic += self._argument(node, names[leaf.position])
                if n in self.findings.laid_out:
                    example = hinted(node.meta["val"])
                    self.laid_out.append(Layout.of(names[leaf.position], leaf.position, *example))
        self.float_positions = tuple(leaves[n].position for n in floats.arguments)
        values = {n: self.values[inputs[n]] for n in floats.arguments}
        self.floats = FloatImporter(self.b, floats, values)
        for formula, size in self.floats.integers.items():
            self.values[node := integers[formula]] = size
            dynamic.append(InputSize(node.name, size, node.meta["val"]))
        self._assume(dynamic, argument_spellings(program, [self.values[node] for node in given]))
        state = {**program.state_dict, **program.constants}
        weights = {x: state.get(spec.target or "") for x, spec in specs.items() if x not in given}
        self.fold(program.graph, weights)
        for node, weight in weights.items():
            if node not in self.values and node.users:
                with errors_at(*_line_of(next(iter(node.users)))):
                    self.values[node] = self.weight(weight, f"'{_state_name(specs[node].target)}'")
        return parameters

    def _parameters(self, leaves: list[Any]) -> dict[str, Any]:
        """The nest of each parameter, by its name."""
        if self.findings.arguments is not None:
            return dict(fill(self.findings.arguments, leaves))
        args, kwargs = pytree.tree_unflatten(leaves, self.program.call_spec.in_spec)
        declared = self.program.module_call_graph[0].signature.forward_arg_names
        return dict(zip(declared or [f"arg{n}" for n in range(len(args))], args), **kwargs)

    def _assume(self, sizes: Sequence[InputSize], inputs: dict[str, Any]) -> None:
        assumptions = Assumptions(self.program, sizes)
        self.floats.symbols = assumptions.symbols
        for step, place in self.findings.floats.steps.items():
            self.move_to(place)
            self.floats.take(step)
        assumptions.add_guards(self.findings, inputs)
        for condition, message, place, guard in assumptions:
            self.move_to(place)
            check = self.b.check(condition, message)
            self.guard_checks |= {} if guard is None else {guard: check}
        self.move_to(None)
        self.recorded = RecordedSizes(assumptions.symbols, self.program.graph)
        self.waiver = assumptions.waiver
        self.advice = (*assumptions.pinned(), *self.floats.pinned())

    def _argument(self, node: fx.Node, name: str) -> list[InputSize]:
        """Adds a function argument, and gives its dynamic sizes."""
        example = node.meta["val"]
        self._check_place(name, example)
        if has_complex(example):
            raise CompileError(f"{name} is {example.dtype}, but {_COMPLEX_ADVICE}")
        self.names[node.name] = name
        ssa = self.block.insert_arg(type_of_example(example, name), len(self.block.args))
        ssa.name_hint = f"arg{ssa.index}"
        strided: Attributes = {STRIDED: UnitAttr()} if has_gaps(example) else {}
        self.argument_attributes.append({**order_attribute(memory_order(example)), **strided})
        value = self.values[node] = self.known(ssa, name)
        pairs = (
            zip(value.dims, example.shape) if isinstance(value, TensorMeta) else [(value, example)]
        )
        return [InputSize(name, size, like) for size, like in pairs if isinstance(size, Symbol)]

    def _check_place(self, name: str, x: Any) -> None:
        """Requires a dense tensor, on the same device as the program's first tensor."""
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

    def _empty_like(self, example: torch.Tensor) -> SSAValue:
        meta = any_value_of(type_of_example(example))
        return self.b.empty(meta.rank, meta.dtype)

    def _outputs(self, outputs: Sequence[Any]) -> tuple[Any, list[Attributes]]:
        leaves: list[Any] = []
        operands: list[SSAValue] = []
        attributes: list[Attributes] = []
        for n, (output, spec) in enumerate(zip(outputs, self.program.graph_signature.output_specs)):
            value = self.values[output] if isinstance(output, fx.Node) else output
            with errors_at(*_line_of(output)):
                self._check_output(output, spec, value)
            if (like := self.varying.get(n)) is not None:
                leaves.append(Maybe(Leaf(len(operands)), Leaf(len(operands) + 1)))
                given = (self._empty_like(like), False) if value is None else (value, True)
                operands += map(self.b.operand, given)
                attributes += [order_attribute(memory_order(like)), {}]
                continue
            is_fixed = isinstance(value, int | float) and n not in self.varying
            if is_fixed or isinstance(value, str | None):
                leaves.append(value)
                continue
            leaves.append(Leaf(len(operands)))
            operands.append(self.b.operand(value))
            example = output.meta.get("val") if isinstance(output, fx.Node) else output
            attributes.append(order_attribute(memory_order(example)))
        self.b.add(func.ReturnOp(*operands))
        if self.findings.arguments is None:
            result = pytree.tree_unflatten(leaves, self.program.call_spec.out_spec)
        else:
            result = fill(self.findings.result, leaves)
            self.other_result = fill(self.findings.other_result, leaves)
        _names_of_all({"result": result}, leaves, "a result")
        return result, attributes
