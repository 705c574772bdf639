"""Memory for large torch results. It is torch's own, since no other can be resized."""

import ctypes
import mmap
import sys
import weakref
from collections import deque
from functools import cache
from typing import Any

from torchloom.runtime.memory import require_room, too_large

_HUGE_PAGES_FROM = 1 << 22  # as NumPy does for the other results


class _Block:
    def __init__(self, torch: Any, size: int) -> None:
        self.size, self.storage = size, new_storage(torch, size)
        self.address: int = self.storage.data_ptr()
        self._own_references = self._references()

    def _references(self) -> int:
        return sys.getrefcount(self.storage)

    def is_in_use(self) -> bool:
        return self._references() > self._own_references

    def is_as_new(self) -> bool:
        """Not after `resize_` or `share_memory_`; nor after `numpy()`, which fixes the size."""
        storage = self.storage
        is_same = storage.data_ptr() == self.address and storage.nbytes() == self.size
        return bool(is_same and storage.resizable())


class StorageRecycler:
    """Hands out the tensors for one result of a program, and keeps a little of what is dropped."""

    def __init__(self) -> None:
        # In `y = program(x)` the old y is dropped after the new one is made, so two take turns.
        self._spare: deque[_Block] = deque(maxlen=2)
        self._lent: dict[int, weakref.ref[Any]] = {}

    def fill(self, torch: Any, x: Any, size: int, shape: Any, strides: Any) -> int:
        """Gives the empty tensor `x` its memory, of `size` bytes, and tells the address."""
        block, key = self._take(size) or _Block(torch, size), id(x)
        x.set_(block.storage, 0, shape, strides)
        owner = weakref.ref(self)  # A cycle would keep the memory for long.

        def give_back(_: object) -> None:
            if recycler := owner():
                del recycler._lent[key]
                if block.is_as_new():
                    recycler._spare.append(block)

        if block.is_in_use():  # Unless a tensor shows in the count, we could not tell when it ends.
            self._lent[key] = weakref.ref(x, give_back)
        return block.address

    def _take(self, size: int) -> _Block | None:
        """Only one of the very size: `torch.save` writes all of a storage, stale bytes too."""
        for _ in range(len(self._spare)):
            try:
                block = self._spare.popleft()
            except IndexError:  # Another thread was quicker.
                break
            if block.size == size and block.is_as_new():
                if not block.is_in_use():
                    return block
                self._spare.append(block)  # An alias has outlived the result, as after `detach`.
        return None


def new_storage(torch: Any, size: int) -> Any:
    require_room(size)
    try:
        storage = torch.UntypedStorage(size, device="cpu")
    except RuntimeError:
        raise too_large(size) from None
    if size >= _HUGE_PAGES_FROM and hasattr(mmap, "MADV_HUGEPAGE"):
        skipped = -storage.data_ptr() % mmap.PAGESIZE
        _madvise()(storage.data_ptr() + skipped, size - skipped, mmap.MADV_HUGEPAGE)
    return storage


@cache
def _madvise() -> Any:
    prototype = ctypes.CFUNCTYPE(ctypes.c_int, ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int)
    return prototype(("madvise", ctypes.CDLL(None)))
