"""Calls a program of one result, which it computes into memory that the caller has."""

import ctypes
from collections.abc import Callable, Sequence
from typing import Any, Protocol

from torchloom.base.errors import InputError
from torchloom.runtime import abi
from torchloom.runtime.arrays import Recyclers
from torchloom.runtime.cores import cores_before_binding
from torchloom.runtime.loading import LoadedCode
from torchloom.runtime.saved import MachineCode
from torchloom.runtime.signature import TensorSpec
from torchloom.runtime.threads import parallel_for_address, start_workers_on
from torchloom.runtime.workspace import UNLIMITED, Workspace


class Buffer(Protocol):
    address: int
    layout: Any  # with `shape` and `strides`, which never change

    def tensor(self) -> Any: ...


class Filler:
    """It trusts the caller with each tensor's dtype, rank and fixed sizes, and so is quick."""

    def __init__(self, entry: Any, new_workspace: Callable[[], Workspace]) -> None:
        self._entry, self._new_workspace = entry, new_workspace
        self._idle: list[_Frame] = []

    @classmethod
    def on_cpu(cls, code: MachineCode) -> "Filler":
        loaded = LoadedCode(code.objects, code.layout)

        def new_workspace() -> Workspace:
            start_workers_on(cores_before_binding())
            words = loaded.words | {abi.PARALLEL_FOR: parallel_for_address()}
            return Workspace(code.layout, code.signature, [Recyclers()], words)

        return cls(loaded.entry, new_workspace)

    def fill(self, arguments: Sequence[Any], result: Buffer, threads: int) -> None:
        """Takes `Buffer`s and numbers. An integer may stand for an unread vector that long.

        `result` is dense, and in the order that the program gives.
        """
        try:
            frame = self._idle.pop()
        except IndexError:
            frame = _Frame(self._new_workspace())
        frame.fill(self._entry, arguments, result, threads)
        self._idle.append(frame)


class _Frame:
    def __init__(self, workspace: Workspace) -> None:
        layout, signature = workspace.layout, workspace.signature
        self._workspace, self.frame = workspace, workspace.frame
        self._result = layout.outputs[0], signature.outputs[0]
        workspace.expected.clear()
        self.frame[layout.outputs[0] + abi.CAPACITY] = UNLIMITED
        self._layouts: dict[int, Any] = {}  # that the slots describe
        self._parameters = []
        for slot, spec in zip(layout.inputs, signature.inputs):
            cell = ctypes.c_double() if spec.dtype.is_float else ctypes.c_int64()
            self.frame[slot] = ctypes.addressof(cell)
            self._parameters.append((slot, spec, cell))

    def fill(self, entry: Any, arguments: Sequence[Any], result: Any, threads: int) -> None:
        frame, layouts, copies = self.frame, self._layouts, []
        for x, (slot, spec, cell) in zip(arguments, self._parameters):
            if spec.is_scalar:
                cell.value = x
            elif isinstance(x, int):
                frame[slot + abi.SIZES] = x
            elif layouts.get(slot) is x.layout or self._describe(slot, spec, x.layout):
                frame[slot] = x.address
            else:
                copies.append(copy := self._dense_copy(slot, spec, x.tensor()))
                frame[slot] = copy.data_ptr()
        slot, spec = self._result
        if layouts.get(slot) is not result.layout:
            if not spec.accepts(result.layout.shape):
                raise InputError(f"the result is {spec}")
            self._describe(slot, spec, result.layout)
        frame[slot], frame[abi.THREADS] = result.address, threads
        self._workspace.run(entry)

    def _describe(self, slot: int, spec: TensorSpec, layout: Any) -> bool:
        """False if such a tensor cannot be read in place."""
        if (gaps := spec.gaps(layout.shape, layout.strides)) is None:
            return False
        self._layouts[slot] = layout
        self._set_words(slot, [layout.shape[axis] for axis in spec.order] + gaps)
        return True

    def _dense_copy(self, slot: int, spec: TensorSpec, x: Any) -> Any:
        self._layouts[slot] = None
        self._set_words(slot, [x.shape[axis] for axis in spec.order] + [0] * spec.free_strides)
        return x.new_empty_strided(x.shape, spec.strides(x.shape)).copy_(x)

    def _set_words(self, slot: int, words: list[Any]) -> None:
        self.frame[slot + abi.SIZES : slot + abi.SIZES + len(words)] = words
