"""The steps that lead from a tensor to a view of it.

Reading a view applies them to that tensor's node. Writing to it undoes them, and gives a new node
for the whole tensor. Steps are remembered, since the same ones recur in every call.
"""

from collections.abc import Sequence
from functools import cached_property, lru_cache
from typing import Any

import torch

from torchloom.deferred.buffers import Buffer
from torchloom.deferred.layouts import (
    REMEMBERED,
    SMALL_AXIS,
    Eager,
    Layout,
    Sizes,
    layout,
    viewed_strides,
)
from torchloom.deferred.nodes import PICK, RESHAPE, Node, Size, abstract, call, op, size
from torchloom.shape_lib.indices import Order

_WRITE = "slice_scatter"


def replaced(sizes: Sizes, axis: int, *new: int) -> Sizes:
    return (*sizes[:axis], *new, *sizes[axis + 1 :])


class Step:
    is_address = False
    """Whether a program takes such a view of a stored tensor, and not the tensor itself."""

    def __init__(self, before: Sizes, after: Sizes, dtype: torch.dtype, *call: Any) -> None:
        self.before, self.after, self.dtype = before, after, dtype
        self._numbers: list[float] = []
        self._op = op(call[0], (Node, *abstract(call[1:], [], self._numbers)), dtype, len(after))

    def read(self, x: Node) -> Node:
        node = Node(self._op, (x,), self._numbers, self.after)
        node.step, node.limit = self, x.limit
        return node

    def place(self, x: Layout) -> tuple[Sizes | None, int]:
        """The view's strides, if it can be one, and how many elements it skips."""
        raise NotImplementedError

    def of(self, x: Buffer) -> Buffer | None:
        view, skipped = _placed(self, x.layout)
        return Buffer(x.owner, x.address + skipped, view) if view else None

    @cached_property
    def inverse(self) -> "Step":
        raise Eager("it writes to an expanded tensor")


@lru_cache(REMEMBERED)
def _placed(step: Step, x: Layout) -> tuple[Layout | None, int]:
    strides, skipped = step.place(x)
    view = None if strides is None else layout(step.after, strides, x.dtype, x.gpu)
    return view, skipped * x.dtype.itemsize


class Permute(Step):
    is_address = True

    def __init__(self, shape: Sizes, dtype: torch.dtype, axes: Order) -> None:
        super().__init__(shape, tuple([shape[axis] for axis in axes]), dtype, "permute", axes)
        self.axes = axes

    def place(self, x: Layout) -> tuple[Sizes, int]:
        return tuple([x.strides[axis] for axis in self.axes]), 0

    @cached_property
    def inverse(self) -> Step:
        return Permute(self.after, self.dtype, tuple(map(self.axes.index, range(len(self.axes)))))


class Reshape(Step):
    is_address = True

    def __init__(self, shape: Sizes, dtype: torch.dtype, after: Sizes) -> None:
        super().__init__(shape, after, dtype, RESHAPE)

    def place(self, x: Layout) -> tuple[Sizes | None, int]:
        return viewed_strides(x, self.after), 0

    @cached_property
    def inverse(self) -> Step:
        return Reshape(self.after, self.dtype, self.before)


class Expand(Step):
    def __init__(self, shape: Sizes, dtype: torch.dtype, after: Sizes) -> None:
        sizes = tuple([-1 if old == new else size(new) for old, new in zip(shape, after)])
        super().__init__(shape, after, dtype, "expand", sizes, False)


class Slice(Step):
    def __init__(
        self, shape: Sizes, dtype: torch.dtype, axis: int, start: int, length: int, stride: int
    ) -> None:
        self.axis, self.start, self.stride = axis, start, stride
        self.end = start + (length - 1) * stride + 1
        self.is_fixed = shape[axis] <= SMALL_AXIS
        # Channels are picked within a program, which can then compute them together.
        self.is_address = stride == 1 and (not self.is_fixed or (axis == 0 and len(shape) > 3))
        first, end = (start, self.end) if self.is_fixed else (Size(start), Size(self.end))
        after = replaced(shape, axis, length)
        if length == 1 and not self.is_fixed:
            # A program broadcasts only an axis that it knows to have size 1.
            super().__init__(shape, after, dtype, PICK, axis, first)
        elif stride == 1:
            super().__init__(shape, after, dtype, "narrow", axis, first, size(length))
        else:
            super().__init__(shape, after, dtype, "slice.Tensor", axis, first, end, stride)

    def place(self, x: Layout) -> tuple[Sizes, int]:
        stride = x.strides[self.axis]
        return replaced(x.strides, self.axis, stride * self.stride), stride * self.start

    def is_apart_from(self, other: Step) -> bool:
        if not isinstance(other, Slice) or other.axis != self.axis:
            return False
        return self.end <= other.start or other.end <= self.start

    def read(self, x: Node) -> Node:
        while x.op.target == _WRITE and (written := x.operands):
            if x.step is self:
                return written[1]  # type: ignore[no-any-return]
            if not self.is_apart_from(x.step):
                break
            x = written[0]
        return super().read(x)

    def write(self, whole: Node, part: Node) -> Node:
        if not self.is_fixed:
            raise Eager("it writes to a region, which is quicker in place")
        if whole.op.target == _WRITE and whole.step is self:
            whole = (whole.operands or (whole,))[0]
        place = self.axis, self.start, self.end, self.stride
        node = call(whole.shape, self.dtype, _WRITE, whole, part, *place)
        node.step = self
        return node


permuting, reshaping = lru_cache(REMEMBERED)(Permute), lru_cache(REMEMBERED)(Reshape)
expanding, slicing = lru_cache(REMEMBERED)(Expand), lru_cache(REMEMBERED)(Slice)


def permuted(x: Node, axes: Order) -> Node:
    return permuting(x.shape, x.dtype, axes).read(x)


def reshaped(x: Node, shape: Sizes) -> Node:
    return x if x.shape == shape else reshaping(x.shape, x.dtype, shape).read(x)


def expanded(x: Node, shape: Sizes) -> Node:
    x = reshaped(x, (1,) * (len(shape) - len(x.shape)) + x.shape)
    return x if x.shape == shape else expanding(x.shape, x.dtype, shape).read(x)


def sliced(x: Node, axis: int, start: int, length: int) -> Node:
    is_whole = length == x.shape[axis]
    return x if is_whole else slicing(x.shape, x.dtype, axis, start, length, 1).read(x)


def written(whole: Node, steps: Sequence[Step], part: Node) -> Node:
    """`whole`, with `part` in the place that the `steps` lead to."""
    wholes = [whole]
    last = max([n for n, step in enumerate(steps) if type(step) is Slice], default=0)
    for step in steps[:last]:
        wholes.append(step.read(wholes[-1]))
    for n in reversed(range(len(steps))):
        step = steps[n]
        part = step.write(wholes[n], part) if type(step) is Slice else step.inverse.read(part)
    return part
