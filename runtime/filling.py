"""Calls a program of one result, which it computes into memory that the caller has."""

import ctypes
from collections.abc import Sequence
from typing import Any

from torchloom.base.errors import InputError
from torchloom.runtime import abi
from torchloom.runtime.arrays import Recyclers
from torchloom.runtime.cores import cores_before_binding
from torchloom.runtime.jit import Library
from torchloom.runtime.saved import MachineCode
from torchloom.runtime.threads import parallel_for_address, start_workers_on
from torchloom.runtime.workspace import UNLIMITED, Entry, Workspace


class Filler:
    """It trusts the caller with each tensor's dtype, rank and fixed sizes, and so is quick."""

    def __init__(self, code: MachineCode) -> None:
        self._code, self._library = code, Library(code.objects, abi.ENTRY)
        self._entry = Entry(self._library.address)
        self._idle: list[_Frame] = []

    def fill(self, arguments: Sequence[Any], result: Any, threads: int) -> None:
        """Takes torch tensors and numbers. An integer may stand for an unread vector that long.

        `result` is a dense tensor, in the order that the program gives.
        """
        try:
            frame = self._idle.pop()
        except IndexError:
            frame = _Frame(self._code)
        frame.fill(self._entry, arguments, result, threads)
        self._idle.append(frame)


class _Frame(Workspace):
    def __init__(self, code: MachineCode) -> None:
        layout, signature = code.layout, code.signature
        words = {slot: data.ctypes.data for slot, data in layout.constants}
        words[abi.PARALLEL_FOR] = parallel_for_address()
        super().__init__(layout, signature, [Recyclers()], words)
        self.expected.clear()
        self.frame[layout.outputs[0] + abi.CAPACITY] = UNLIMITED
        self._parameters = []
        for slot, spec in zip(layout.inputs, signature.inputs):
            cell = ctypes.c_double() if spec.dtype.is_float else ctypes.c_int64()
            self.frame[slot] = ctypes.addressof(cell)
            self._parameters.append((slot, spec, cell))
        start_workers_on(cores_before_binding())

    def fill(self, entry: Any, arguments: Sequence[Any], result: Any, threads: int) -> None:
        frame, copies = self.frame, []
        for x, (slot, spec, cell) in zip(arguments, self._parameters, strict=True):
            if spec.is_scalar:
                cell.value = x
                continue
            if isinstance(x, int):
                frame[slot + abi.SIZES] = x
                continue
            if (gaps := spec.gaps(shape := x.shape, x.stride())) is None:
                copies.append(x := x.new_empty_strided(shape, spec.strides(shape)).copy_(x))
                gaps = [0] * spec.free_strides
            sizes = [shape[axis] for axis in spec.order] + gaps
            frame[slot] = x.data_ptr()
            frame[slot + abi.SIZES : slot + abi.SIZES + len(sizes)] = sizes
        [slot], [spec] = self.layout.outputs, self.signature.outputs
        if not spec.accepts(shape := result.shape):
            raise InputError(f"the result is {spec}")
        self._set_sizes(slot, spec, shape)
        frame[slot], frame[abi.THREADS] = result.data_ptr(), threads
        self.run(entry)

    def serve(self, kind: int, slot: int, size: int, *others: int) -> None:
        if slot in self.layout.outputs:
            raise InputError("the result has other sizes")
        super().serve(kind, slot, size)
