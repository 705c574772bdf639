"""Compiles and times a model, and collects what `torchloom explain` shows."""

import statistics
import time
from collections.abc import Sequence
from typing import Any

from xdsl.dialects.builtin import ModuleOp

from torchloom.base.collector import collector_paused
from torchloom.base.progress import progress
from torchloom.compiler import build_program
from torchloom.dialects.functions import entry_function
from torchloom.dialects.printer import to_text
from torchloom.dialects.targets import target_of
from torchloom.driver.compilation import level_of, lower_module
from torchloom.lowering.llvm.cpu import emit_llvm
from torchloom.passes.emit_loops import EmitLoops
from torchloom.passes.quantized.keep_integers import KeepIntegers
from torchloom.passes.quantized.rewriter import DEQUANTIZE, functions_with
from torchloom.runtime.arrays import NUMPY, scalar_array
from torchloom.runtime.calling import Calling
from torchloom.runtime.native import NativeExecutable
from torchloom.runtime.signature import TensorSpec
from torchloom.tools.data.results import result_names
from torchloom.tools.explanation.call_graph import Buffer, CallGraph, Node
from torchloom.tools.explanation.floats import ops_in_floats
from torchloom.tools.explanation.origins import Origins
from torchloom.tools.messages import counted

BUFFER_COLUMNS = ("kernels", "size", "offset")

_LEVEL_BEFORE = {"loom-fuse": "linalg", "loom-emit-loops": "kernels"}
_MIN_RUNS, _MAX_RUNS, _SECONDS = 3, 200, 0.5


class Explanation:
    def __init__(
        self, name: str, module: ModuleOp, calling: Calling, threads: int | None, keeps_ir: bool
    ) -> None:
        self.name, self.target = name, target_of(module).name
        self.assumptions = calling.assumptions
        self.levels: dict[str, str] = {}
        self.timing = "Not timed."
        self.in_floats: list[tuple[str, str]] | None = None
        """For a quantized model, each op that has no integer form, and its node or its line."""
        origins = Origins(entry_function(module))

        def keep(level: str | None) -> None:
            if level and keeps_ir:
                self.levels[level] = to_text(module, weights={})

        with collector_paused(), progress() as announce:

            def before(step: str) -> None:
                announce(step)
                keep(_LEVEL_BEFORE.get(step))
                if step == KeepIntegers.name and any(functions_with(module, DEQUANTIZE)):
                    self.in_floats = []
                if step == EmitLoops.name and self.in_floats is not None:
                    found = origins.at(ops_in_floats(module))
                    self.in_floats = [(x.name, x.node or x.place) for x in found]

            keep(level_of(module))
            lower_module(module, "loops", before)
            keep("loops")
            announce("generating code")
            self.levels |= {"LLVM": emit_llvm(module)[0]} if keeps_ir else {}
            self.program = build_program(module, calling, "native", threads)
        signature, names = self.program._signature, result_names(calling.result)
        self.graph = CallGraph(
            module,
            [Node(spec.name, _described(spec)) for spec in signature.inputs],
            [Node(names.get(n, ""), _described(s)) for n, s in enumerate(signature.outputs)],
        )
        self.origins = origins.by_call(self.graph.calls)

    def measure(self, arguments: Sequence[Any], description: str) -> None:
        executable = self.program._executable
        assert isinstance(executable, NativeExecutable)
        inputs = [
            NUMPY.laid_out(scalar_array(x, spec) if spec.is_scalar else x, spec)
            for x, spec in zip(arguments, executable.signature.inputs)
        ]
        runs, end = [], time.monotonic() + _SECONDS
        for times in executable.timed_runs(inputs, len(self.graph.calls)):
            runs.append(times)
            if len(runs) >= (_MIN_RUNS if time.monotonic() > end else _MAX_RUNS):
                break
        for call, samples in zip(self.graph.calls, zip(*runs)):
            call.seconds = statistics.median(samples)
        self.timing = (
            f"Times are medians of {len(runs)} runs on {counted(executable.threads, 'thread')} "
            f"({self.target}), with {description}."
        )

    @property
    def seconds(self) -> float:
        return sum(call.seconds or 0 for call in self.graph.calls)

    @property
    def legend(self) -> str:
        has_folded = any(o.is_folded for origins in self.origins.values() for o in origins)
        has_tables = any(call.is_table for call in self.graph.calls)
        folded = ["An op in parentheses needs no code of its own."] * has_folded
        return " ".join(folded + ["A table depends on sizes and weights alone."] * has_tables)

    @property
    def floats(self) -> str:
        if not self.in_floats:
            return "Every op works on the quantized integers."
        return f"No integer form was found for {counted(len(self.in_floats), 'op')}."

    @property
    def memory(self) -> str:
        graph = self.graph
        placed = [buffer.size or 0 for buffer in graph.buffers if buffer.offset is not None]
        parts = [f"Weights and tables take {in_bytes(graph.constant_bytes)}."]
        if placed:
            parts.append(
                f"An arena of {in_bytes(graph.arena_bytes)} holds "
                f"{counted(len(placed), 'intermediate')}, {in_bytes(sum(placed))} in all."
            )
        if others := len(graph.buffers) - len(placed):
            parts.append(
                f"Memory for {counted(others, 'dynamic intermediate')} is found in each call."
            )
        return " ".join(parts + ["No intermediate is stored."] * (not graph.buffers))


def _described(spec: TensorSpec) -> str:
    return str(spec) + f" with axes in order {list(spec.order)}" * (not spec.is_row_major)


def in_bytes(size: int | None) -> str:
    if size is None:
        return "dynamic"
    power = min(max(size.bit_length() - 1, 0) // 10, 3)
    return f"{size / 1024**power:.1f} {' KMG'[power]}iB" if power else f"{size} B"


def columns_of(buffer: Buffer) -> tuple[str, str, str]:
    offset = "" if buffer.offset is None else str(buffer.offset)
    return f"{buffer.first} to {buffer.last}", in_bytes(buffer.size), offset


def in_milliseconds(seconds: float | None) -> str:
    return "" if seconds is None else f"{seconds * 1e3:.3f} ms"
