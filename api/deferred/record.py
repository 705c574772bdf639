"""The record of one call. Rules read tensors through it, and make or change placeholders."""

import threading
import weakref
from collections.abc import Callable
from functools import wraps
from time import perf_counter
from typing import Any

import torch

from torchloom.base import torch_tensors
from torchloom.deferred.buffers import Buffer
from torchloom.deferred.evaluation import Evaluator
from torchloom.deferred.layouts import CPU, LARGE, Eager, Layout, layout_of
from torchloom.deferred.ledger import Ledger
from torchloom.deferred.nodes import MIXED_DEVICES, Node, given
from torchloom.deferred.placeholders import ALIAS, Alias, Owner, Storage
from torchloom.deferred.rounding import allows_any_order
from torchloom.deferred.segments import is_finished
from torchloom.deferred.steps import expanded, written
from torchloom.deferred.streams import Home, wrap_ordering_methods
from torchloom.deferred.views import View, whole

COMPUTED_DTYPES = {
    *(torch.bool, torch.uint8, torch.int8, torch.int16, torch.int32, torch.int64),
    *(torch.float32, torch.float64),
}
# A loop must not grow the record without end. It is computed so far at the next finished image
# beyond the first depth, or anywhere beyond the second.
_DEPTHS = 96, 192
_MOST_COPIED_BYTES = 1 << 28


class _Current(threading.local):
    record: "Record | None" = None
    recorder: Any = None
    idle_recorder: Any = None
    """The recorder, while it is off because nothing needs watching."""
    pictures: Any = None
    """The call's `Pictures`."""


current = _Current()
"""What this thread is recording."""


def flushing(function: Callable[..., Any]) -> Callable[..., Any]:
    """The function then begins by queueing all work that is put off on the GPU."""

    @wraps(function)
    def wrapper(*args: Any, **kwargs: Any) -> Any:
        if (
            not torch_tensors.is_tracing()
            and current.record
            and (owner := current.record.owner).home
        ):
            with torch_tensors.functions_unwatched(), torch_tensors.ops_unwatched(), owner.lock:
                owner.realize([x for x in owner.live_storages() if x.node.gpu != CPU])
        return function(*args, **kwargs)

    return wrapper


class Record:
    exported: Buffer | None = None
    """The last image that NumPy has copied. A tensor of the same bytes needs no copy of its own."""
    lent: tuple["weakref.ref[Any]", "weakref.ref[Node]", Buffer] | None = None
    """An array, and the node whose memory it shares, and that memory."""

    has_float_resize = False

    def __init__(self, evaluator: Evaluator, ledger: Ledger) -> None:
        self.evaluator, self.ledger = evaluator, ledger
        self.owner = Owner(evaluator.fill)
        self._copied_bytes = 0
        self._once_lent: set[int] = set()  # addresses

    def finish(self) -> None:
        """Computes what is still alive. That is a result, or has been put somewhere."""
        with self.owner.lock:
            storages = self.owner.live_storages()
            if self.has_float_resize:
                self.evaluator.may_reorder = allows_any_order(x.node for x in storages)
            self.owner.realize(storages)

    def alias(self, x: torch.Tensor) -> Alias:
        if (alias := getattr(x, ALIAS, None)) is None:
            raise Eager("its input is in memory already")
        return alias  # type: ignore[no-any-return]

    def layout(self, x: torch.Tensor) -> Layout:
        """Raises `Eager` for a tensor that we must not read."""
        if (alias := getattr(x, ALIAS, None)) is not None:
            return alias.view.layout  # type: ignore[no-any-return]
        if reason := torch_tensors.oddity(x):
            raise Eager(reason)
        if not (layout := layout_of(x)).numel:
            raise Eager("a tensor is empty")
        if layout.gpu != CPU:
            self.claim(layout.gpu)
        return layout

    def claim(self, gpu: int) -> None:
        """Raises `Eager` unless the call records for this GPU."""
        if (owner := self.owner).home is None:
            wrap_ordering_methods(flushing)
            owner.home = Home()
            self.ledger.uses_gpu = True
        owner.home.check(gpu)

    def obstacle(self) -> str:
        """Why no op can be recorded just now, or else nothing."""
        if (home := self.owner.home) and not home.is_current():
            return "another stream or GPU has become current"
        return torch_tensors.unusual_state()

    def read(self, x: torch.Tensor) -> Node:
        """What `x` holds now. An ordinary tensor is copied, since it may change meanwhile."""
        alias = getattr(x, ALIAS, None)
        layout = alias.view.layout if alias else self.layout(x)
        if layout.dtype not in COMPUTED_DTYPES:
            raise Eager(f"it computes in {layout.dtype}")
        if alias is not None:
            return alias.node()  # type: ignore[no-any-return]
        if 0 in layout.strides:
            once = [size if stride else 1 for size, stride in zip(layout.shape, layout.strides)]
            return expanded(
                self.keep(Buffer.of(x.as_strided(once, layout.strides).clone())), layout.shape
            )
        if layout.numel < LARGE:
            return given(Buffer.copy_of(x, layout))
        start = perf_counter()
        if (last := self.exported) and last.has_bytes_of(x, layout):
            copy = Buffer(last.owner, last.address, layout)
        else:
            copy = Buffer.copy_of(x, layout)
        self.ledger.copied(layout.nbytes, perf_counter() - start, layout.gpu)
        return self.keep(copy)

    def borrow(self, x: torch.Tensor) -> Node:
        """As `read`, without a copy. The caller must compute what reads it at once."""
        layout = self.layout(x)
        is_readable = layout.dtype in COMPUTED_DTYPES and 0 not in layout.strides and not x.is_neg()
        return given(Buffer.of(x, layout)) if is_readable else self.read(x)

    def lend(self, node: Node) -> Any:
        """The node's elements as a flat array. `np.array` copies that, and drops it at once."""
        self.take_back()
        if (value := self.store(node)).address in self._once_lent:  # Other nodes may share it.
            node = given(value := Buffer.copy_of(value.tensor(), value.layout))
        self._once_lent.add(value.address)
        array = value.tensor().numpy().reshape(-1)
        self.lent = weakref.ref(array), weakref.ref(node), value
        return array

    def take_back(self) -> None:
        """PyTorch may write to an array that `np.asarray` has kept. So the node gets a copy."""
        if lent := self.lent:
            (array, lender, value), self.lent = lent, None
            if array() is None:
                self.exported = value
            elif node := lender():
                with torch_tensors.functions_unwatched():
                    node.value = Buffer.copy_of(value.tensor(), value.layout)

    def keep(self, value: Buffer) -> Node:
        """A node for memory that is ours alone."""
        self._copied_bytes += value.layout.nbytes
        if self._copied_bytes > _MOST_COPIED_BYTES:
            self._copied_bytes = 0
            for storage in self.owner.live_storages():
                self.store(storage.node)
            for node in current.pictures.live_nodes() if current.pictures else ():
                self.store(node)
        return given(value)

    def store(self, node: Node) -> Buffer:
        with self.owner.lock, self.owner.at_home():
            return self.evaluator.store(node)

    def bounded(self, node: Node) -> Node:
        if node.depth > _DEPTHS[0] and (node.depth > _DEPTHS[1] or is_finished(node)):
            self.store(node)
        return node

    def new(
        self, node: Node, layout: Layout, cls: type[torch.Tensor] = torch.Tensor
    ) -> torch.Tensor:
        """A placeholder with memory of its own."""
        if node.gpu != layout.gpu:
            raise Eager(MIXED_DEVICES)
        return self.owner.placeholder(
            Storage(self.owner, self.bounded(node), layout), whole(layout), cls
        )

    def view(self, alias: Alias, view: View) -> torch.Tensor:
        return alias.viewed(view)

    def check_write(self, x: torch.Tensor, *operands: object) -> None:
        """Raises `Eager` unless a write to `x` may be recorded as if it followed all its reads."""
        if (alias := getattr(x, ALIAS, None)) is None:
            if self.layout(x).numel >= LARGE:
                raise Eager("it changes a tensor that is in memory already")
            return
        if alias.storage.is_inference and not torch.is_inference_mode_enabled():
            raise Eager("it changes an inference tensor")
        for operand in operands:
            other = getattr(operand, ALIAS, alias)
            is_shared = other is not alias and other.storage is alias.storage
            if is_shared and not alias.view.is_apart_from(other.view):
                raise Eager("it reads memory that it writes")

    def write(self, x: torch.Tensor, node: Node) -> torch.Tensor:
        if (alias := getattr(x, ALIAS, None)) is None:
            return x.copy_(self.store(node).tensor())
        storage, steps = alias.storage, alias.view.steps
        if node.gpu != storage.node.gpu:
            raise Eager(MIXED_DEVICES)
        storage.node = self.bounded(written(storage.node, steps, node) if steps else node)
        return x
