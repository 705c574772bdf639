"""The back end for `torch.compile(model, backend="torchloom")`. What we lack runs in eager."""

import ctypes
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
from torchloom.frontend.operators import is_importable, target_of
from torchloom.shape_lib import dtypes

Graph = Callable[..., Any]

_NOT_ON_GPU = ("contraction", "einsum")
_MOST_VARIANTS = 8  # of one graph, for sizes that no earlier one takes


def backend(graph: fx.GraphModule, example_inputs: Sequence[Any], **options: Any) -> Graph:
    examples = [node.meta.get("example_value") for node in graph.graph.find_nodes(op="placeholder")]
    axes = tuple(map(_dynamic_axes, examples))
    compiled, frozen = _Compiled(graph, axes), _Frozen(graph, example_inputs, axes)

    def run(*inputs: Any) -> Any:
        needs_gradients = any(isinstance(x, torch.Tensor) and x.requires_grad for x in inputs)
        if not (needs_gradients and torch.is_grad_enabled()):
            return (frozen if frozen.fits(inputs) else compiled)(*inputs)
        if compiled.prepare(inputs):
            return _Recomputed.apply(compiled, *inputs)
        return graph(*inputs)

    return run


def _dynamic_axes(example: Any) -> Any:
    if isinstance(example, torch.Tensor):
        return {
            n: Dim.AUTO for n, size in enumerate(example.shape) if isinstance(size, torch.SymInt)
        }
    return Dim.AUTO if isinstance(example, torch.SymInt) else None


class _Recomputed(torch.autograd.Function):
    """The forward pass is ours. A backward pass first repeats it in eager, to get its graph."""

    @staticmethod
    def forward(context: Any, compiled: "_Compiled", *inputs: Any) -> Any:
        context.graph = compiled.graph
        context.numbers = [None if isinstance(x, torch.Tensor) else x for x in inputs]
        context.save_for_backward(*(x if isinstance(x, torch.Tensor) else None for x in inputs))
        device = "cuda" if any(getattr(x, "is_cuda", False) for x in inputs) else "cpu"
        context.autocast = {
            "device_type": device,
            "enabled": torch.is_autocast_enabled(device),
            "dtype": torch.get_autocast_dtype(device),
        }
        context.set_materialize_grads(False)
        return tuple(compiled(*inputs))

    @staticmethod
    def backward(context: Any, *gradients: Any) -> Any:
        is_higher_order = torch.is_grad_enabled()
        with torch.enable_grad(), torch.autocast(**context.autocast):
            # Views, so that one input that was computed from another is not differentiated twice.
            inputs = [
                n if x is None else x.view_as(x)
                for x, n in zip(context.saved_tensors, context.numbers)
            ]
            pairs = [
                (y, g)
                for y, g in zip(context.graph(*inputs), gradients)
                if g is not None and y.requires_grad
            ]
        wanted = list(itertools.compress(inputs, context.needs_input_grad[1:]))
        outputs, weights = [y for y, _ in pairs], [g for _, g in pairs]
        found = iter(
            torch.autograd.grad(
                outputs, wanted, weights, allow_unused=True, create_graph=is_higher_order
            )
            if pairs
            else ()
        )
        return None, *(
            next(found, None) if needed else None for needed in context.needs_input_grad[1:]
        )


class _Compiled:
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
        lacking = sorted({target_of(node.target) for node in calls if not _is_ours(node)})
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
                axes = tuple(_dynamic_axes(node.meta.get("val")) for node in inputs) or None
                setattr(split, f"submod_{number}", _Compiled(part, axes, is_part=True))
        return split, lacking


class _WithWeights(torch.nn.Module):
    """As buffers they are safe from export, which would really write to any other tensor."""

    def __init__(self, graph: Graph, inputs: Sequence[Any], is_weight: Sequence[bool]) -> None:
        super().__init__()
        self.run, self.is_weight = lambda *inputs: graph(*inputs), is_weight
        for n, weight in enumerate(itertools.compress(inputs, is_weight)):
            self.register_buffer(f"weight_{n}", weight.detach())

    def forward(self, *others: Any) -> Any:
        sources = {True: iter(self._buffers.values()), False: iter(others)}
        return self.run(*(next(sources[is_weight]) for is_weight in self.is_weight))


class _Frozen:
    """A graph with its weights compiled in, for as long as they stay as in the first call."""

    def __init__(self, graph: Graph, examples: Sequence[Any], axes: Sequence[Any]) -> None:
        self.graph, self.is_weight = graph, [_is_weight(x) for x in examples]
        self.axes = self._others(axes) or None
        self.copies: list[tuple[torch.Tensor, bytearray]] = []

    def _others(self, inputs: Sequence[Any]) -> tuple[Any, ...]:
        return tuple(x for x, is_weight in zip(inputs, self.is_weight) if not is_weight)

    def fits(self, inputs: Sequence[Any]) -> bool:
        if not (weights := list(itertools.compress(inputs, self.is_weight))):
            return False
        if not self.copies:
            self.compiled = _Compiled(_WithWeights(self.graph, inputs, self.is_weight), self.axes)
            self.copies = [(x.detach(), bytearray(_bytes(x))) for x in weights]
        is_eager = self.compiled.mixed is self.compiled.graph
        # The bytes are compared, because a write through `.data` leaves no other trace.
        return all(
            x.is_set_to(old) and (is_eager or copy == _bytes(x))
            for x, (old, copy) in zip(weights, self.copies)
        )

    def __call__(self, *inputs: Any) -> Any:
        return self.compiled(*self._others(inputs))


def _is_weight(x: Any) -> bool:
    is_state = isinstance(x, torch.nn.Parameter) or hasattr(x, "_dynamo_static_input_type")
    return is_state and x.is_cpu and x.layout is torch.strided and x.numel() > 0


def _bytes(x: torch.Tensor) -> Any:
    """The memory from its first element to its last."""
    span = 1 + sum((size - 1) * stride for size, stride in zip(x.shape, x.stride()))
    return (ctypes.c_char * (span * x.itemsize)).from_address(x.data_ptr())


def _devices(node: fx.Node) -> set[str]:
    return {x.device.type for x in _tensors(node)}


def _tensors(node: fx.Node) -> list[torch.Tensor]:
    values = pytree.tree_leaves([x.meta.get("val") for x in (node, *node.all_input_nodes)])
    return [x for x in values if isinstance(x, torch.Tensor)]


def _is_ours(node: fx.Node) -> bool:
    if target_of(node.target) == "getitem":
        return _is_ours(node.all_input_nodes[0])
    devices, schema = _devices(node), SCHEMAS.get(target_of(node.target))
    if devices == {"cuda"} and schema and schema.family in _NOT_ON_GPU:
        return False
    known = all(str(x.dtype).removeprefix("torch.") in dtypes.BY_NAME for x in _tensors(node))
    return known and devices in (set(), {"cpu"}, {"cuda"}) and is_importable(node.target)
