"""Computes nodes: segment by segment, and straight into the memory where they are wanted."""

import os
import threading
from collections import defaultdict
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import lru_cache
from time import perf_counter

import torch

from torchloom.base.errors import TorchloomError
from torchloom.deferred.layouts import LARGE, dense, layout_of, viewed_strides
from torchloom.deferred.ledger import Ledger
from torchloom.deferred.nodes import Node
from torchloom.deferred.replay import replay
from torchloom.deferred.segments import Segment, Structure, is_batch, is_finished
from torchloom.deferred.views import Permute, Reshape
from torchloom.runtime.cores import default_threads
from torchloom.runtime.filling import Filler
from torchloom.runtime.storages import new_tensor

Job = tuple[Node, torch.Tensor]  # a node, and the memory for its value

MOST_PROGRAMS = 64
"""For one callable. Segments of any further structure run in eager."""
_MOST_INSTRUCTIONS = 400


class Programs:
    """The programs of one callable. In place of one that it cannot have, it keeps the reason."""

    def __init__(self, ledger: Ledger) -> None:
        self._ledger = ledger
        self._known: dict[Structure, Filler | str] = {}

    def find(self, structure: Structure) -> Filler | str:
        if (found := self._known.get(structure)) is None:
            if len(self._known) >= MOST_PROGRAMS:
                return f"there are {MOST_PROGRAMS} programs already"
            if len(structure.instructions) > _MOST_INSTRUCTIONS:
                return f"it has over {_MOST_INSTRUCTIONS} ops"
            found = self._known[structure] = self._compile(structure)
        return found

    def _compile(self, structure: Structure) -> Filler | str:
        start = perf_counter()
        # A callable that needs no program need not wait for the compiler's imports.
        from torchloom.deferred.programs import program_for

        try:
            with _compile_lock(os.getpid()):
                return program_for(structure)
        except TorchloomError as error:
            return f"it does not compile: {str(error).splitlines()[0]}"
        finally:
            self._ledger.compiling += perf_counter() - start


# By process, since a fork copies a lock that is held, and leaves the threads behind.
@lru_cache(1)
def _compile_lock(process: int) -> threading.Lock:
    return threading.Lock()


@lru_cache(4)
def _pool(process: int, threads: int) -> ThreadPoolExecutor:
    return ThreadPoolExecutor(threads, "torchloom")


@lru_cache(4)
def _default_threads(torch_threads: int) -> int:
    """The other limits are slow to ask for, and seldom change unless this one does."""
    return default_threads()


class Evaluator:
    def __init__(self, programs: Programs, ledger: Ledger, threads: int | None) -> None:
        self._programs, self._ledger = programs, ledger
        self._threads = threads or _default_threads(torch.get_num_threads())

    def store(self, node: Node) -> torch.Tensor:
        """The node's value, which it then keeps."""
        if (value := node.value) is None:
            node.settle(value := self.copy(node, is_only_use=True))
        return value

    def copy(self, node: Node, is_only_use: bool = False) -> torch.Tensor:
        """The node's value in new memory. It is row-major, which suits most kernels best."""
        value = new_tensor(torch, node.shape, dense(node.shape, node.dtype).strides, node.dtype)
        self._run_all(list(self._parts(node, value, node.readers if is_only_use else 0)))
        return value

    def fill(self, jobs: Sequence[Job]) -> None:
        self._run_all([part for job in jobs for part in self._parts(*job, 0)])

    def _parts(self, node: Node, memory: torch.Tensor, readers: int) -> Iterator[Job]:
        """Splits a batch into its images, and moves reshapes from the node to the memory.

        So neither the number of images nor the final shape makes a new program. `readers` is how
        many of the node's readers need it no longer once `memory` is filled.
        """
        operands, step = node.operands, node.step
        if node.value is None and node.readers > readers and is_finished(node):
            self.store(node)
        if node.value is not None:
            yield node, memory
        elif type(step) is Permute or (
            type(step) is Reshape and viewed_strides(layout_of(memory), step.before) is not None
        ):
            yield from self._parts(operands[0], step.inverse().of(memory), 1)
        elif is_batch(node):
            axis = node.op.arguments[1]
            for piece, own in zip(operands, memory.split([x.shape[axis] for x in operands], axis)):
                yield from self._parts(piece, own, 1)
        else:
            yield node, memory

    def _run_all(self, jobs: list[Job]) -> None:
        """Gives each thread images of its own if there are enough, or else shares each image."""
        images = defaultdict(list)
        for job in jobs if 1 < self._threads <= len(jobs) else ():
            images[job[0].origin].append(job)
        if len(images) < 2 * self._threads:
            for node, memory in jobs:
                self._run(node, memory)
            return
        alone = Evaluator(self._programs, self._ledger, 1)
        start, before = perf_counter(), self._ledger.computing()
        list(_pool(os.getpid(), self._threads).map(alone._run_on_thread, images.values()))
        self._ledger.overlap += self._ledger.computing() - before - (perf_counter() - start)

    def _run_on_thread(self, jobs: list[Job]) -> None:
        with torch.inference_mode():  # The caller's memory may allow writes only in this mode.
            self._run_all(jobs)

    def _run(self, node: Node, memory: torch.Tensor) -> None:
        if not (layout := layout_of(memory)).is_dense:
            memory.copy_(self.copy(node))
            return
        segment = Segment(node, self.store)
        program: Filler | str = ""
        if _needs_program(segment, layout.order):
            program = self._programs.find(Structure(tuple(segment.instructions), layout.order))
        start = perf_counter()
        if isinstance(program, Filler):
            try:
                program.fill(segment.arguments, memory, self._threads)
                self._ledger.ran_program(program, segment, node, perf_counter() - start)
                return
            except TorchloomError as error:
                program = f"its program refused the sizes: {error}"
        with torch.autocast("cpu", enabled=False):
            memory.copy_(replay(segment, node))
        self._ledger.replayed(segment, program, perf_counter() - start)


def _needs_program(segment: Segment, order: tuple[int, ...]) -> bool:
    """Eager is as quick for small tensors, for a plain copy, and for a fill."""
    if not segment.nodes:
        [x] = segment.inputs.values()
        return x.numel() >= LARGE and layout_of(x).order != order
    if [node.op.target for node in segment.nodes] == ["full"]:
        return False
    return any(node.numel >= LARGE // 4 for node in (*segment.inputs, *segment.nodes))
