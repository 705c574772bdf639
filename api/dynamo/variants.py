"""The programs for one part of a graph from `torch.compile`: one for each kind of input."""

import warnings
from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch.export import Dim

from torchloom.base.errors import CompileError, InputError
from torchloom.base.torch_dynamo import openmp_team_starter, python_kernels, without_dispatch_modes
from torchloom.compiler import compile_quietly
from torchloom.dynamo.strides import Expanded, is_worth_a_program, loose_layout
from torchloom.frontend.pytorch.layouts import dense_order, memory_order
from torchloom.frontend.pytorch.terms import Place
from torchloom.frontend.pytorch.whole_ops import kernels_for_recorded_ops
from torchloom.program import Program
from torchloom.runtime.native import NativeExecutable

Graph = Callable[..., Any]

_MOST_VARIANTS = 8  # for one layout


@dataclass
class Settings:
    """What all parts of a graph share. `place` is where the graph starts in the user's source."""

    threads: int | None
    place: Place | None
    warned: set[str] = field(default_factory=set)

    def warn(self, message: str) -> None:
        if message not in self.warned:
            file, line = self.place or (__file__, 0)
            warnings.warn_explicit(f"torchloom: {message}", UserWarning, file, line)
            self.warned.add(message)

    def warn_of_eager(self, reason: str) -> None:
        self.warn(f"a graph runs in eager: {reason}")


class Variants:
    """A pure graph, compiled when it is first called, and again for inputs that no program takes.

    `examples` are the fake inputs, which tell what may vary. If the graph does not compile,
    `instead` runs, or else the graph itself. The inputs at the positions `loose` may lie in memory
    in any way, which does not affect the results. A guest runs between many of PyTorch's ops.
    """

    def __init__(
        self,
        graph: Graph,
        examples: Sequence[Any],
        settings: Settings,
        instead: Graph | None,
        loose: Sequence[int] = (),
        is_guest: bool = False,
    ) -> None:
        self.graph, self.examples, self.settings, self.instead = graph, examples, settings, instead
        self.loose, self.is_guest = [n for n in loose if is_worth_a_program(examples[n])], is_guest
        self.dynamic_shapes = tuple(map(_dynamic_axes, examples)) or None
        self.free_layouts = [n for n, x in enumerate(examples) if _has_free_layout(x)]
        self.programs: defaultdict[Any, list[Graph]] = defaultdict(list)

    def __call__(self, *inputs: Any) -> Any:
        layouts = [_layout(inputs[n]) for n in self.free_layouts]
        programs = self.programs[(*layouts, *[loose_layout(inputs[n]) for n in self.loose])]
        for program in programs:
            try:
                return program(*inputs)
            except InputError:
                continue
        if programs:
            # If the cause is a bad index, eager raises its own error, and nothing is compiled.
            results = self.graph(*inputs)
            if len(programs) >= _MOST_VARIANTS:
                self._eager(f"none of its {len(programs)} programs takes these sizes")
                return results
        programs.append(program := self._compile(inputs))
        try:
            return program(*inputs)
        except InputError as error:
            reason = str(error).partition(" (called with")[0]
        results = self.graph(*inputs)
        self._eager(reason)
        return results

    def _compile(self, inputs: tuple[Any, ...]) -> Graph:
        kernels = kernels_for_recorded_ops() if self.is_guest else {}
        fakes = {(op, key): kernel for (op, key), kernel in kernels.items() if key == "Meta"}

        def compiled(graph: Graph, examples: tuple[Any, ...], dynamic_shapes: Any) -> Graph:
            with without_dispatch_modes(), python_kernels(fakes):
                program = compile_quietly(graph, examples, dynamic_shapes, self.settings.threads)
            if self.is_guest:
                _make_guest(program)
            return program

        try:
            if expanded := Expanded.among(inputs, self.loose, self.dynamic_shapes or ()):
                return expanded.compile(self.graph, inputs, compiled)
            return compiled(self.graph, inputs, self.dynamic_shapes)
        except CompileError as error:
            # Their locations are in generated code, so they are dropped.
            reason = "; ".join(diagnostic.message for diagnostic in error.diagnostics)
        return self.instead or self._eager(reason)

    def _eager(self, reason: str) -> Graph:
        self.settings.warn_of_eager(reason)
        return self.graph


def _make_guest(program: Program) -> None:
    if isinstance(executable := program._executable, NativeExecutable):
        executable.become_guest(openmp_team_starter())


def _dynamic_axes(example: Any) -> Any:
    if isinstance(example, torch.Tensor):
        return {n: Dim.AUTO for n, size in enumerate(example.shape) if not isinstance(size, int)}
    return Dim.AUTO if isinstance(example, torch.SymInt) else None


def _has_free_layout(example: Any) -> bool:
    """Whether Dynamo's guards may let in tensors that lie in memory in different ways."""
    is_fixed = not isinstance(example, torch.Tensor) or set(map(type, example.stride())) <= {int}
    return not is_fixed and not is_always_dense(example)


def is_always_dense(example: torch.Tensor) -> bool:
    try:
        dense_order(example)
    except CompileError:
        return False
    return True


def _layout(x: torch.Tensor) -> Any:
    """The key for choosing a program.

    Each assumes its example's layout, which can affect results.
    """
    order = memory_order(x)
    return order, x.permute(order).is_contiguous()
