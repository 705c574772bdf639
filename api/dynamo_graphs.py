"""Compiles a graph from `torch.compile` as a whole, or else in parts around what we lack."""

import itertools
import warnings
from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import Any

import torch
from torch import fx
from torch.export import Dim
from torch.fx.passes.split_module import split_module
from torch.utils import _pytree as pytree

from torchloom.compiler import compile
from torchloom.dialects.schemas import SCHEMAS
from torchloom.errors import CompileError, InputError
from torchloom.frontend.capture import capture
from torchloom.frontend.operators import is_importable, op_name_of
from torchloom.shape_lib import dtypes

Graph = Callable[..., Any]

_NOT_ON_GPU = ("contraction", "einsum")
_MOST_VARIANTS = 8  # of one graph, for sizes that no earlier one takes


def dynamic_axes(example: Any) -> Any:
    if isinstance(example, torch.Tensor):
        return {
            n: Dim.AUTO for n, size in enumerate(example.shape) if isinstance(size, torch.SymInt)
        }
    return Dim.AUTO if isinstance(example, torch.SymInt) else None


class Compiled:
    """A graph, compiled when it is first called, and again for inputs that no program takes."""

    def __init__(self, graph: Graph, dynamic_shapes: Any = None, is_part: bool = False) -> None:
        self.graph, self.dynamic_shapes, self.is_part = graph, dynamic_shapes, is_part
        self.programs: list[Graph] = []
        self.mixed: Graph | None = None

    def __call__(self, *inputs: Any) -> Any:
        for program in self.programs:
            with suppress(InputError):
                return program(*inputs)
        if self.mixed is None and len(self.programs) < _MOST_VARIANTS and self._compile(inputs):
            with suppress(InputError):  # Eager raises the error that the caller knows.
                return self.programs[-1](*inputs)
        return (self.mixed or self.graph)(*inputs)

    def prepare(self, inputs: Sequence[Any]) -> bool:
        """Whether the whole graph compiles, which also means that it has no effects."""
        return bool(self.programs) or (self.mixed is None and self._compile(inputs))

    def _compile(self, inputs: Sequence[Any]) -> bool:
        try:
            self.programs.append(
                compile(self.graph, tuple(inputs), dynamic_shapes=self.dynamic_shapes)
            )
        except CompileError as error:
            self.mixed, lacking = (self.graph, []) if self.is_part else self._split(inputs)
            what = (
                f"these ops run in eager: {', '.join(lacking)}"
                if lacking
                else f"a graph runs in eager: {error}"
            )
            warnings.warn(f"torchloom: {what}", stacklevel=1)
        return self.mixed is None

    def _split(self, inputs: Sequence[Any]) -> tuple[Graph, list[str]]:
        """The graph with each run of ops that we have compiled, and the names of the others."""
        try:
            program = capture(self.graph, tuple(inputs), self.dynamic_shapes)
        except CompileError:
            return self.graph, []
        whole = program.module(check_guards=False)
        calls = [node for node in whole.graph.nodes if node.op == "call_function"]
        lacking = sorted({op_name_of(node.target) for node in calls if not _is_ours(node)})
        # Our results never alias, so a graph that writes in place cannot be cut into parts.
        if not lacking or any(
            getattr(getattr(n.target, "_schema", None), "is_mutable", False) for n in calls
        ):
            return self.graph, []
        on_gpu = any("cuda" in _devices(node) for node in calls)

        def is_compiled(node: fx.Node) -> bool:  # A program has one device.
            return _is_ours(node) and not (on_gpu and "cpu" in _devices(node))

        runs = [(is_ours, list(run)) for is_ours, run in itertools.groupby(calls, is_compiled)]
        part_of = {node: number for number, (_, run) in enumerate(runs) for node in run}
        whole.graph.set_codegen(fx.graph.CodeGen())
        split = split_module(
            whole, whole, lambda node: part_of.get(node, 0), keep_original_order=True
        )
        for number, (is_ours, _) in enumerate(runs):
            if is_ours:
                part = getattr(split, f"submod_{number}")
                delattr(split, f"submod_{number}")
                inputs = part.graph.find_nodes(op="placeholder")
                axes = tuple(dynamic_axes(node.meta.get("val")) for node in inputs) or None
                setattr(split, f"submod_{number}", Compiled(part, axes, is_part=True))
        return split, lacking


def _devices(node: fx.Node) -> set[str]:
    return {x.device.type for x in _tensors(node)}


def _tensors(node: fx.Node) -> list[torch.Tensor]:
    values = pytree.tree_leaves([x.meta.get("val") for x in (node, *node.all_input_nodes)])
    return [x for x in values if isinstance(x, torch.Tensor)]


def _is_ours(node: fx.Node) -> bool:
    if op_name_of(node.target) == "getitem":
        return _is_ours(node.all_input_nodes[0])
    devices, schema = _devices(node), SCHEMAS.get(op_name_of(node.target))
    if devices == {"cuda"} and schema and schema.family in _NOT_ON_GPU:
        return False
    known = all(str(x.dtype).removeprefix("torch.") in dtypes.BY_NAME for x in _tensors(node))
    return known and devices in (set(), {"cpu"}, {"cuda"}) and is_importable(node.target)
