"""Memory for results and workspaces."""

import os
from collections import deque
from functools import cache
from typing import Any

import numpy as np
from numpy.typing import NDArray

from torchloom.base.errors import InputError
from torchloom.runtime import cgroups

ALIGNMENT = 64
# Page faults on fresh memory cost more than most kernels. Below this size, malloc reuses memory
# well and quickly.
RECYCLED_BYTES = 1 << 22
_SURELY_ALLOWED_BYTES = 1 << 23  # Python itself takes more, and reading the limits is slow.


def too_large(size: int, reason: str = "") -> InputError:
    return InputError(f"the call needs a buffer of {size:,} bytes, which is not to be had{reason}")


@cache
def _limits() -> dict[str, int | None]:
    has_pages = "SC_PHYS_PAGES" in getattr(os, "sysconf_names", ())
    physical = os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES") if has_pages else None
    return {"the container's limit": cgroups.memory_limit(), "the machine's memory": physical}


def check_memory_limit(size: int) -> None:
    """Raises if `size` exceeds the memory limit.

    With overcommit, the process would be killed later.
    """
    for name, limit in _limits().items() if size > _SURELY_ALLOWED_BYTES else ():
        if limit and size > limit:
            raise too_large(size, f": {name} is {limit:,} bytes")


def aligned_bytes(size: int) -> NDArray[np.uint8]:
    check_memory_limit(size)
    try:
        block = np.empty(size + ALIGNMENT, np.uint8)
    except MemoryError:
        raise too_large(size) from None
    start = -block.ctypes.data % ALIGNMENT
    return block[start : start + size]


def aligned(data: NDArray[np.uint8]) -> NDArray[np.uint8]:
    """`data`, or a copy that starts a cache line. A vector that crosses one takes two loads."""
    if not data.ctypes.data % ALIGNMENT:
        return data
    copy = aligned_bytes(len(data))
    copy[:] = data
    return copy


class _Block:
    def __init__(self, size: int) -> None:
        self.size, self.memory = size, aligned_bytes(size)
        self.address: int = self.memory.ctypes.data


class _Lease:
    """The base object of an array. It returns the block once the array and its views are gone."""

    def __init__(self, block: _Block, size: int, spare: deque[_Block]) -> None:
        self._block, self._spare = block, spare
        self.__array_interface__: dict[str, Any] = {
            "version": 3,
            "shape": (size,),
            "typestr": "|u1",
            "data": (block.address, False),
        }

    def __del__(self) -> None:
        self._spare.append(self._block)


class Recycler:
    """Allocates the memory for one result of a program, and reuses that of dropped results."""

    def __init__(self) -> None:
        # In `y = program(x)` the old y is dropped after the new one is made, so two blocks
        # alternate.
        self._spare: deque[_Block] = deque(maxlen=2)

    def take(self, size: int) -> tuple[NDArray[np.uint8], int]:
        """`size` bytes, and their address."""
        try:
            while not size <= (block := self._spare.pop()).size <= 2 * size:
                pass
        except IndexError:
            block = _Block(size)
        return np.asarray(_Lease(block, size, self._spare)), block.address
