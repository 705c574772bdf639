"""How generated code is called: `void main(int64_t *frame)`.

The frame is an array of words. A header is followed by one slot for each buffer: its address, its
capacity in bytes, and its sizes in memory order. An input whose outer axes have free strides has a
gap for each of those next: how far its stride exceeds the extent of the axis within it. The caller
fills in the inputs and constants.

If the layout has `prepared` buffers, the caller provides those too. `void prepare(int64_t *frame)`
fills them once, on the calling thread, and then all frames share them. It sets the frame's
`PARALLEL_FOR` and `THREADS` for itself.

Before the code uses any other slot it requests `GROW` if the capacity is short. It also does if a
result has other sizes than its slot says, once it has written the right ones.

Code for a GPU is called as `on_device`, and has a longer header. It divides the arena among the
intermediates by their capacities, which it then fits to what the call has needed.
"""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

VERSION = 2  # Saved code of another version is compiled anew.
ENTRY = "main"
PREPARE = "prepare"
DEVICE_ENTRY = "on_device"

# The header
PARALLEL_FOR = 0  # void (*)(task, void *environment, int64_t count, int64_t threads)
THREADS = 1
CALL_BACK = 2  # bool (*)(int64_t *frame): does what `REQUEST` says, or gives false
STATUS = 3  # 0, REFUSED, or one more than the index of a message
WATCH = 4  # void (*)(int64_t event), or null: told of each call that `main` is about to make
REQUEST = 5  # Its kind, and then its arguments.
HEADER_WORDS = 10

# The rest of the header, for a GPU
STREAM = 10
CONTEXT = 11  # It is made current for the call.
KERNELS = 12  # CUfunction *, by the kernels' numbers
ARENA = 13
ARENA_BYTES = 14  # The code sets this, for the next call.
DRIVER = 15  # the address of each of `DRIVER_FUNCTIONS`
DRIVER_FUNCTIONS = (
    *("cuCtxGetCurrent", "cuCtxPushCurrent", "cuCtxPopCurrent"),
    *("cuLaunchKernel", "cuMemcpyDtoHAsync", "cuStreamSynchronize"),
)
DEVICE_HEADER_WORDS = DRIVER + len(DRIVER_FUNCTIONS)
DEVICE_ALIGNMENT = 256  # as cudaMalloc gives it. cuBLAS and cuDNN choose their kernels by it.

# The kinds of request
GROW = 0  # slot, bytes
FAIL = 1  # an index into `DRIVER_FUNCTIONS`, and the CUresult that it gave
CALL = 2  # the word for the address of the result, and a table and its bytes (`external.py`)
POLL = 3  # A loop goes on. The callback may end the call, as on Ctrl-C.

MOST_CALLS = 1 << 24  # An event is a call's number, plus a multiple of this that makes it unique.
REFUSED = -1  # The status once the callback has given false.

# A slot
ADDRESS, CAPACITY, SIZES = 0, 1, 2


def kernel_name(number: int) -> str:
    return f"kernel_{number}"


class Constant(NamedTuple):
    slot: int
    data: NDArray[np.uint8]


class Prepared(NamedTuple):
    slot: int
    size: int  # in bytes


@dataclass(frozen=True)
class FrameLayout:
    """Slots are given by the index of their first word."""

    words: int
    inputs: tuple[int, ...]
    outputs: tuple[int, ...]
    buffers: tuple[int, ...]  # of intermediates
    constants: tuple[Constant, ...]
    messages: tuple[str, ...]
    prepared: tuple[Prepared, ...] = ()
    read_once: tuple[int, ...] = ()  # Only loading reads these constants. They may be unaligned.
