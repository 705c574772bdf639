"""Memory for the values that only we see."""

import ctypes
from collections import defaultdict

import torch

from torchloom.deferred.layouts import CPU, Layout, dense, layout_of
from torchloom.runtime.memory import Recycler

# Between these sizes in bytes, memory is kept for the next call, since faulting in fresh pages
# costs more than most kernels. There are two blocks for each power of two.
_RECYCLED = range(1 << 20, 1 << 26)
_recyclers: defaultdict[int, Recycler] = defaultdict(Recycler)
_compare = ctypes.CFUNCTYPE(ctypes.c_int, ctypes.c_void_p, ctypes.c_void_p, ctypes.c_size_t)(
    ("memcmp", ctypes.CDLL(None))
)


class Buffer:
    """Elements in memory. A view of them is found without PyTorch, which is quicker."""

    __slots__ = ("address", "layout", "owner")

    def __init__(self, owner: torch.Tensor, address: int, layout: Layout) -> None:
        self.owner, self.address, self.layout = owner, address, layout

    @classmethod
    def of(cls, x: torch.Tensor, layout: Layout | None = None) -> "Buffer":
        return cls(x, x.data_ptr(), layout or layout_of(x))

    @classmethod
    def new(cls, layout: Layout) -> "Buffer":
        """For a dense layout."""
        if layout.nbytes not in _RECYCLED or layout.gpu != CPU:
            x = layout.empty()
            return cls(x, x.data_ptr(), layout)
        bits = layout.nbytes.bit_length()
        memory, address = _recyclers[bits].take(1 << bits)
        return cls(torch.frombuffer(memory, dtype=layout.dtype), address, layout)

    @classmethod
    def copy_of(cls, x: torch.Tensor, layout: Layout) -> "Buffer":
        """With the axes in the same order, and no gaps."""
        if layout.nbytes not in _RECYCLED or layout.gpu != CPU:
            return cls.of(x.clone(), layout if layout.is_dense else None)
        copy = cls.new(dense(layout.shape, layout.dtype, layout.order))
        copy.tensor().copy_(x)
        return copy

    def tensor(self) -> torch.Tensor:
        owner, layout = self.owner, self.layout
        skipped = (self.address - owner.data_ptr()) // owner.itemsize
        return owner.as_strided(layout.shape, layout.strides, owner.storage_offset() + skipped)

    def has_bytes_of(self, x: torch.Tensor, layout: Layout) -> bool:
        own = self.layout
        is_alike = layout.is_dense and (layout.numel, layout.dtype) == (own.numel, own.dtype)
        return (
            is_alike and layout.gpu == CPU and not _compare(self.address, x.data_ptr(), own.nbytes)
        )
