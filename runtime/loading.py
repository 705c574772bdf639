"""Brings a program's code into this process, and has it prepare its weights."""

from collections.abc import Sequence
from itertools import accumulate

import numpy as np
from numpy.typing import NDArray

from torchloom.base.errors import CompileError, InputError
from torchloom.runtime import abi
from torchloom.runtime.arrays import NUMPY
from torchloom.runtime.jit import Library
from torchloom.runtime.memory import ALIGNMENT, aligned_bytes
from torchloom.runtime.signature import Signature
from torchloom.runtime.workspace import Entry, Workspace


class LoadedCode:
    """Nothing writes to its memory afterwards, so forked processes share that."""

    def __init__(self, objects: Sequence[bytes], layout: abi.FrameLayout) -> None:
        self._layout = layout
        self._library = Library(objects, abi.ENTRY, *[abi.PREPARE] * bool(layout.prepared))
        self.entry = Entry(self._library.address)
        self.words = {slot: data.ctypes.data for slot, data in layout.constants}
        """What each frame holds for the constants and the prepared buffers."""
        if layout.prepared:
            try:
                self._prepare()
            except InputError as error:
                raise CompileError(f"cannot prepare the weights: {error}") from None

    def _prepare(self) -> None:
        buffers = prepared_buffers([size for _, size in self._layout.prepared])
        self._prepared = dict(zip((slot for slot, _ in self._layout.prepared), buffers))
        self.words |= {slot: data.ctypes.data for slot, data in self._prepared.items()}
        workspace = Workspace(self._layout, Signature((), ()), (), self.words)
        workspace.call(Entry(self._library.addresses[abi.PREPARE]), (), NUMPY)


def prepared_buffers(sizes: Sequence[int]) -> list[NDArray[np.uint8]]:
    """They are parts of one block, which can have huge pages."""
    *starts, end = accumulate((size + -size % ALIGNMENT for size in sizes), initial=0)
    block = aligned_bytes(end)
    return [block[start : start + size] for start, size in zip(starts, sizes)]
