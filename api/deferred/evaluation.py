"""Computes nodes: segment by segment, and straight into the memory where they are wanted."""

import os
import threading
from collections import defaultdict
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import lru_cache
from time import perf_counter
from typing import Any

import torch

from torchloom.base.errors import TorchloomError
from torchloom.deferred.buffers import Buffer
from torchloom.deferred.layouts import CPU, LARGE, Layout, dense
from torchloom.deferred.ledger import Ledger
from torchloom.deferred.nodes import INPUT, Node
from torchloom.deferred.replay import replay
from torchloom.deferred.rounding import blends, resizes_floats
from torchloom.deferred.segments import SMALL, Segment, Structure, is_batch, is_finished
from torchloom.deferred.steps import Permute, Reshape, slicing
from torchloom.runtime.cores import default_threads
from torchloom.runtime.filling import Filler

Job = tuple[Node, Buffer]  # a node, and the memory for its value

MOST_PROGRAMS = 64
"""For one callable. Segments of any further structure run in eager."""
_MOST_INSTRUCTIONS = 400
# A fork waits for another thread's compile, since the child would inherit its locks for good.
_COMPILING = threading.RLock()
if hasattr(os, "register_at_fork"):
    os.register_at_fork(
        before=_COMPILING.acquire,
        after_in_parent=_COMPILING.release,
        after_in_child=_COMPILING.release,
    )


class Programs:
    """The programs of one callable. In place of one that it cannot have, it keeps the reason."""

    def __init__(self, ledger: Ledger) -> None:
        self._ledger = ledger
        self._known: dict[Structure, Filler | str] = {}

    def find(self, structure: Structure) -> Filler | str:
        if (found := self._known.get(structure)) is None:
            if len(self._known) >= MOST_PROGRAMS:
                return f"there are {MOST_PROGRAMS} programs already"
            if structure.gpu != CPU and torch.cuda.is_current_stream_capturing():
                return "a CUDA graph is being captured, and no earlier call had this program"
            if len(structure.instructions) > _MOST_INSTRUCTIONS:
                return f"it has over {_MOST_INSTRUCTIONS} ops"
            found = self._known[structure] = self._compile(structure)
        return found

    def _compile(self, structure: Structure) -> Filler | str:
        start = perf_counter()
        try:
            with _COMPILING:
                # A callable that needs no program need not wait for the compiler's imports.
                from torchloom.deferred.programs import program_for

                return program_for(structure)
        except Exception as error:  # Even a fault of ours must not stop the user's call.
            return f"it does not compile: {next(iter(str(error).splitlines()), repr(error))}"
        finally:
            self._ledger.compiling += perf_counter() - start


@lru_cache(4)
def _pool(process: int, threads: int) -> ThreadPoolExecutor:
    """By process, since a fork leaves the threads behind."""
    return ThreadPoolExecutor(threads, "torchloom")


@lru_cache(4)
def _default_threads(torch_threads: int) -> int:
    """The other limits are slow to ask for, and seldom change unless this one does."""
    return default_threads()


class Evaluator:
    may_reorder = False
    """Whether resizes of floats are free to sum in any order."""

    def __init__(self, programs: Programs, ledger: Ledger, threads: int | None) -> None:
        self._programs, self._ledger = programs, ledger
        self._threads = threads or _default_threads(torch.get_num_threads())

    def store(self, node: Node) -> Buffer:
        """The node's value, which it then keeps."""
        if (value := node.value) is None:
            node.settle(value := self.copy(node, node.readers))
        return value

    def copy(self, node: Node, readers: int = 0) -> Buffer:
        """The node's value in new memory. It is row-major, which suits most kernels best."""
        memory = Buffer.new(dense(node.shape, node.op.dtype, None, node.gpu))
        self._run_all(self._parts(node, memory, readers))
        return memory

    def fill(self, jobs: Sequence[Job]) -> None:
        self._run_all([part for job in jobs for part in self._parts(*job, 0)])

    def _parts(self, node: Node, memory: Buffer, readers: int) -> list[Job]:
        """Splits a batch into its images, and moves reshapes from the node to the memory.

        So neither the number of images nor the final shape makes a new program. `readers` is how
        many of the node's readers need it no longer once `memory` is filled.
        """
        operands, step = node.operands, node.step
        if node.readers > readers and node.value is None and is_finished(node):
            self.store(node)
        if node.value is not None:
            return [(node, memory)]
        if type(step) in (Permute, Reshape) and (unviewed := step.inverse.of(memory)):
            return self._parts(operands[0], unviewed, 1)
        if not is_batch(node):
            return [(node, memory)]
        axis, start, parts = node.op.arguments[1], 0, []
        for piece in operands:
            place: Any = slicing(node.shape, node.dtype, axis, start, piece.shape[axis], 1).of(
                memory
            )
            parts += self._parts(piece, place, 1)
            start += piece.shape[axis]
        return parts

    def _run_all(self, jobs: list[Job]) -> None:
        """Gives each thread images of its own if there are enough, or else shares each image."""
        is_shared = 1 < self._threads <= len(jobs) and all(x.gpu == CPU for x, _ in jobs)
        if is_shared and len(images := _by_image(jobs)) >= self._threads:
            alone = Evaluator(self._programs, self._ledger, 1)
            alone.may_reorder = self.may_reorder
            start, before = perf_counter(), self._ledger.computing()
            pool, futures = _pool(os.getpid(), self._threads), []
            for image in images:
                try:
                    futures.append(pool.submit(alone._run_all, image))
                except RuntimeError:  # A pool takes no work once the main thread has ended.
                    alone._run_all(image)
            for future in futures:
                future.result()
            self._ledger.overlap += self._ledger.computing() - before - (perf_counter() - start)
            return
        for node, memory in jobs:
            self._run(node, memory)

    def _run(self, node: Node, memory: Buffer) -> None:
        layout = memory.layout
        if not layout.is_dense:
            _write(memory, self.copy(node, node.readers).tensor())
            return
        segment = Segment(node, self.store)
        program: Filler | str = ""
        if _needs_program(segment, layout):
            instructions = tuple(segment.instructions)
            may_reorder = self.may_reorder and any(resizes_floats(op) for op, _ in instructions)
            if node.gpu != CPU and not may_reorder and any(blends(op) for op, _ in instructions):
                program = "the last bits of a resize may matter, and a GPU has its own"
            else:
                structure = Structure(instructions, layout.order, may_reorder, node.gpu)
                program = self._programs.find(structure)
        start = perf_counter()
        if isinstance(program, Filler):
            try:
                program.fill(segment.arguments, memory, self._threads)
                self._ledger.ran_program(program, segment, layout, perf_counter() - start)
                return
            except TorchloomError as error:
                program = f"its program failed: {error}"
        with torch.autocast("cpu", enabled=False):
            _write(memory, replay(segment, node.gpu))
        self._ledger.replayed(segment, program, perf_counter() - start)


def _write(memory: Buffer, value: torch.Tensor) -> None:
    with torch.inference_mode():  # The memory may be a tensor that allows writes only so.
        memory.tensor().copy_(value)


def _by_image(jobs: list[Job]) -> list[list[Job]]:
    """Jobs that start from the same tensor go together, since they may share work."""
    images = defaultdict(list)
    for job in jobs:
        source = job[0]
        while operands := source.operands:
            source = operands[0]
        images[source].append(job)
    return list(images.values())


def _needs_program(segment: Segment, result: Layout) -> bool:
    """Eager is as quick for small tensors, for a plain copy, and for a fill."""
    (first, _), *others = segment.instructions
    if not others and first.target == INPUT:
        return result.numel >= LARGE and segment.arguments[0].layout.order != result.order
    return bool(others) and max(segment.largest, result.numel) >= SMALL
