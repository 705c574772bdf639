"""Memory for large torch results. torch allocates it, since only then can a tensor be resized."""

import ctypes
import math
import mmap
import sys
import weakref
from collections import deque
from functools import cache
from typing import Any

from torchloom.runtime.memory import check_memory_limit, too_large

_HUGE_PAGES_FROM = 1 << 22  # NumPy's threshold


class _Block:
    def __init__(self, torch: Any, size: int) -> None:
        self.size, self.storage = size, new_storage(torch, size)
        self.address: int = self.storage.data_ptr()
        self._own_references = self._references()

    def _references(self) -> int:
        return sys.getrefcount(self.storage)

    def is_in_use(self) -> bool:
        return self._references() > self._own_references

    def is_reusable(self) -> bool:
        """False after `resize_` or `share_memory_`, and after `numpy()`, which forbids resizing."""
        storage = self.storage
        is_same = storage.data_ptr() == self.address and storage.nbytes() == self.size
        return bool(is_same and storage.resizable())


class StorageRecycler:
    """Allocates the storage for one result of a program, and reuses that of dropped results."""

    def __init__(self, spares: int = 2) -> None:
        # In `y = program(x)` the old y is dropped after the new one is made, so two blocks
        # alternate.
        self._spare: deque[_Block] = deque(maxlen=spares)
        self._lent: dict[int, weakref.ref[Any]] = {}

    def fill(self, torch: Any, x: Any, size: int, shape: Any, strides: Any) -> None:
        """Gives the empty tensor `x` a storage of `size` bytes."""
        block, key = self._take(size) or _Block(torch, size), id(x)
        x.set_(block.storage, 0, shape, strides)
        owner = weakref.ref(self)  # A reference cycle would delay freeing the memory.

        def give_back(_: object) -> None:
            if recycler := owner():
                del recycler._lent[key]
                if block.is_reusable():
                    recycler._spare.append(block)

        # Reuse is safe only if the storage's reference count shows the tensors that use it.
        if block.is_in_use():
            self._lent[key] = weakref.ref(x, give_back)

    def _take(self, size: int) -> _Block | None:
        """A spare block of exactly this size: `torch.save` would write any stale bytes too."""
        for _ in range(len(self._spare)):
            try:
                block = self._spare.popleft()
            except IndexError:  # Another thread was quicker.
                break
            if block.size == size and block.is_reusable():
                if not block.is_in_use():
                    return block
                self._spare.append(block)  # An alias has outlived the result, as after `detach`.
        return None


def new_tensor(torch: Any, shape: Any, strides: Any, dtype: Any) -> Any:
    """A dense tensor on the CPU."""
    if (size := math.prod(shape) * dtype.itemsize) < _HUGE_PAGES_FROM:
        return torch.empty_strided(shape, strides, dtype=dtype)
    return torch.empty(0, dtype=dtype).set_(new_storage(torch, size), 0, shape, strides)


def new_storage(torch: Any, size: int) -> Any:
    check_memory_limit(size)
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
