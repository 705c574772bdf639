"""Calls generated machine code. ctypes releases the GIL for the call."""

import ctypes
import time
from collections import defaultdict
from collections.abc import Iterator, Sequence
from itertools import pairwise
from typing import Any

from torchloom.runtime import abi
from torchloom.runtime.arrays import NUMPY, NumpyArrays, Recyclers
from torchloom.runtime.cores import cores_before_binding, default_threads, quick_torch_threads
from torchloom.runtime.loading import LoadedCode
from torchloom.runtime.signature import Signature
from torchloom.runtime.threads import (
    openmp_parallel_for_address,
    parallel_for_address,
    start_workers_on,
)
from torchloom.runtime.workspace import BorrowingWorkspace, Inputs, Workspace, address_of

_Watch = ctypes.CFUNCTYPE(None, ctypes.c_int64)


class NativeExecutable:
    def __init__(
        self,
        objects: Sequence[bytes],
        layout: abi.FrameLayout,
        signature: Signature,
        threads: int | None,
    ) -> None:
        self.layout, self.signature, self._threads = layout, signature, threads
        self._code = LoadedCode(objects, layout)
        self._entry = self._code.entry
        self._recyclers = [Recyclers() for _ in signature.outputs]
        self._idle: list[Workspace] = []
        self._torch_threads = quick_torch_threads()
        self._kind_of_workspace, self._parallel_for = Workspace, 0

    def become_guest(self, start_team: int | None) -> None:
        """Prepares for calls between many of PyTorch's ops, as in a training step.

        It then keeps no memory between calls. Given the address of `GOMP_parallel`, it runs on
        PyTorch's threads, which would otherwise spin on the cores that ours need.
        """
        self._recyclers = [Recyclers(spare_tensors=0) for _ in self._recyclers]
        self._kind_of_workspace, self._idle = BorrowingWorkspace, []
        self._parallel_for = openmp_parallel_for_address(start_team) if start_team else 0

    @property
    def threads(self) -> int:
        """How many a call would use now."""
        return self._threads or default_threads()

    def _choose_threads(self, workspace: Workspace) -> None:
        self._torch_threads = quick_torch_threads()
        workspace.torch_threads, workspace.frame[abi.THREADS] = self._torch_threads(), self.threads
        start_workers_on(cores_before_binding())

    def _new_workspace(self) -> Workspace:
        words = self._code.words | {abi.PARALLEL_FOR: self._parallel_for or parallel_for_address()}
        return self._kind_of_workspace(self.layout, self.signature, self._recyclers, words)

    def run(self, inputs: Inputs, arrays: NumpyArrays) -> list[Any]:
        try:
            workspace = self._idle.pop()
        except IndexError:
            workspace = self._new_workspace()
        # The other limits are slow to ask for, and seldom change unless this one does.
        if self._torch_threads() != workspace.torch_threads:
            self._choose_threads(workspace)
        results = workspace.call(self._entry, inputs, arrays)
        workspace.remember(inputs)
        self._idle.append(workspace)
        return results

    def repeat(self, arguments: Sequence[Any]) -> list[Any] | None:
        """Runs on arguments that are just like an earlier call's. For any others, gives None."""
        try:
            workspace = self._idle.pop()
        except IndexError:
            return None
        if self._torch_threads() != workspace.torch_threads:
            self._choose_threads(workspace)
        results = workspace.repeat(self._entry, arguments)
        self._idle.append(workspace)
        return results

    def timed_runs(self, inputs: Inputs, calls: int) -> Iterator[list[float]]:
        """Runs on arrays again and again, and gives the seconds of each of `main`'s `calls`."""
        starts: defaultdict[int, float] = defaultdict(time.perf_counter)
        watch = _Watch(starts.__getitem__)  # No Python code, in which ctypes would swallow Ctrl-C.
        self._choose_threads(workspace := self._new_workspace())
        workspace.call(self._entry, inputs, NUMPY)  # The first run allocates.
        workspace.frame[abi.WATCH] = address_of(watch)
        while True:
            starts.clear()
            # The last watch ends the last call.
            workspace.call(lambda frame: (self._entry(frame), watch(-1)), inputs, NUMPY)
            seconds = [0.0] * calls
            for (event, start), (_, end) in pairwise(starts.items()):
                seconds[event % abi.MOST_CALLS] += end - start
            yield seconds
