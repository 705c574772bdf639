"""A view is a list of steps from the tensor that owns the memory.

Reading a view applies the steps to that tensor's node. Writing to it undoes them, and gives a new
node for the whole tensor.
"""

from typing import NamedTuple, TypeAlias

import torch

from torchloom.deferred.layouts import SMALL_AXIS, Eager, Layout, Sizes, layout, viewed_strides
from torchloom.deferred.nodes import Node, Size, call, size
from torchloom.shape_lib.indices import Order

RESHAPE = "reshape"
WRITE = "slice_scatter"
_MOST_STEPS = 24


def _with(sizes: Sizes, axis: int, *new: int) -> Sizes:
    return (*sizes[:axis], *new, *sizes[axis + 1 :])


def _viewing(step: "Step", x: Node, node: Node) -> Node:
    node.step, node.limit = step, x.limit
    return node


class Permute(NamedTuple):
    axes: Order

    def read(self, x: Node) -> Node:
        shape = tuple([x.shape[axis] for axis in self.axes])
        return _viewing(self, x, call(shape, x.dtype, "permute", x, self.axes))

    def of(self, x: torch.Tensor) -> torch.Tensor:
        return x.permute(self.axes)

    def inverse(self) -> "Permute":
        return Permute(tuple(map(self.axes.index, range(len(self.axes)))))


class Reshape(NamedTuple):
    before: Sizes
    after: Sizes

    def read(self, x: Node) -> Node:
        return _viewing(self, x, call(self.after, x.dtype, RESHAPE, x))

    def of(self, x: torch.Tensor) -> torch.Tensor:
        return x.reshape(self.after)

    def inverse(self) -> "Reshape":
        return Reshape(self.after, self.before)


class Slice(NamedTuple):
    axis: int
    start: int
    length: int
    stride: int
    is_fixed: bool  # whether the axis is small, so that a program fixes the positions

    @property
    def end(self) -> int:
        return self.start + (self.length - 1) * self.stride + 1

    def is_apart_from(self, other: "Step") -> bool:
        is_alike = isinstance(other, Slice) and other.axis == self.axis
        return is_alike and (self.end <= other.start or other.end <= self.start)  # type: ignore[union-attr]

    def read(self, x: Node) -> Node:
        while x.op.target == WRITE and (written := x.operands):
            if x.step == self:
                return written[1]
            if not self.is_apart_from(x.step):
                break
            x = written[0]
        shape, axis = _with(x.shape, self.axis, self.length), self.axis
        start, end = (self.start, self.end) if self.is_fixed else (Size(self.start), Size(self.end))
        if self.stride == 1:
            return _viewing(self, x, call(shape, x.dtype, "narrow", x, axis, start, size(self.length)))
        return _viewing(self, x, call(shape, x.dtype, "slice.Tensor", x, axis, start, end, self.stride))

    def of(self, x: torch.Tensor) -> torch.Tensor:
        return x[(*[slice(None)] * self.axis, slice(self.start, self.end, self.stride))]

    def write(self, whole: Node, part: Node) -> Node:
        if not self.is_fixed:
            raise Eager("it writes to a region, which is quicker in place")
        if whole.op.target == WRITE and whole.step == self:
            whole = (whole.operands or (whole,))[0]
        place = self.axis, self.start, self.end, self.stride
        node = call(whole.shape, whole.dtype, WRITE, whole, part, *place)
        node.step = self
        return node


class Expand(NamedTuple):
    shape: Sizes

    def read(self, x: Node) -> Node:
        sizes = tuple([-1 if old == new else size(new) for old, new in zip(x.shape, self.shape)])
        return _viewing(self, x, call(self.shape, x.dtype, "expand", x, sizes, False))

    def of(self, x: torch.Tensor) -> torch.Tensor:
        return x.expand(self.shape)


Step: TypeAlias = Permute | Reshape | Slice | Expand


def reshaped(x: Node, shape: Sizes) -> Node:
    return x if x.shape == shape else Reshape(x.shape, shape).read(x)


def expanded(x: Node, shape: Sizes) -> Node:
    x = reshaped(x, (1,) * (len(shape) - len(x.shape)) + x.shape)
    return x if x.shape == shape else Expand(shape).read(x)


def sliced(x: Node, axis: int, start: int, length: int) -> Node:
    whole = x.shape[axis]
    return x if length == whole else Slice(axis, start, length, 1, whole <= SMALL_AXIS).read(x)


def written(whole: Node, steps: tuple[Step, ...], part: Node) -> Node:
    """`whole`, with `part` in the place that the `steps` lead to."""
    wholes = [whole]
    last = max((n for n, step in enumerate(steps) if isinstance(step, Slice)), default=0)
    for step in steps[:last]:
        wholes.append(step.read(wholes[-1]))
    for n in reversed(range(len(steps))):
        if isinstance(step := steps[n], Expand):
            raise Eager("it writes to an expanded tensor")
        part = step.write(wholes[n], part) if isinstance(step, Slice) else step.inverse().read(part)
    return part


class View(NamedTuple):
    """Where a tensor lies in its memory, exactly as in eager. Axes are counted from 0."""

    layout: Layout
    offset: int = 0
    steps: tuple[Step, ...] = ()

    def _then(self, step: Step | None, shape: Sizes, strides: Sizes, skipped: int = 0) -> "View":
        steps = self.steps
        if type(step) is Reshape:
            if steps and type(last := steps[-1]) is Reshape:
                step, steps = Reshape(last.before, step.after), steps[:-1]
            step = step if step.before != step.after else None
        if 0 in shape or len(steps) > _MOST_STEPS:
            raise Eager("it gives an empty view, or one of too many others")
        new = layout(shape, strides, self.layout.dtype)
        return View(new, self.offset + skipped, (*steps, step) if step else steps)

    def permute(self, axes: Order) -> "View":
        shape, strides = (tuple([x[n] for n in axes]) for x in (self.layout.shape, self.layout.strides))
        return self._then(Permute(axes) if list(axes) != sorted(axes) else None, shape, strides)

    def reshape(self, shape: Sizes, strides: Sizes | None = None) -> "View":
        """The caller gives `strides` where those of axes of size 1 are not what `view` gives."""
        if (strides := viewed_strides(self.layout, shape) if strides is None else strides) is None:
            raise Eager("the strides allow no view")
        return self._then(Reshape(self.layout.shape, shape), shape, strides)

    def unsqueeze(self, axis: int) -> "View":
        shape, strides = self.layout.shape, self.layout.strides
        stride = shape[axis] * strides[axis] if axis < len(shape) else 1
        return self.reshape((*shape[:axis], 1, *shape[axis:]), (*strides[:axis], stride, *strides[axis:]))

    def slice(self, axis: int, start: int, length: int, stride: int = 1) -> "View":
        shape, strides = self.layout.shape, self.layout.strides
        step = Slice(axis, start, length, stride if length > 1 else 1, shape[axis] <= SMALL_AXIS)
        return self._then(
            step if length != shape[axis] else None,
            _with(shape, axis, length),
            _with(strides, axis, strides[axis] * stride),
            start * strides[axis],
        )

    def select(self, axis: int, index: int) -> "View":
        shape, strides = self.layout.shape, self.layout.strides
        return self.slice(axis, index, 1).reshape(_with(shape, axis), _with(strides, axis))

    def expand(self, shape: Sizes) -> "View":
        view = self
        for _ in range(len(shape) - len(self.layout.shape)):
            view = view.unsqueeze(0)
        strides = [0] * len(shape)
        for axis in reversed(range(len(shape))):
            if shape[axis] == view.layout.shape[axis]:
                is_new = self.layout.shape and axis < len(shape) - len(self.layout.shape)
                strides[axis] = (
                    shape[axis + 1] * strides[axis + 1] if is_new else view.layout.strides[axis]
                )
        step = Expand(shape) if shape != view.layout.shape else None
        return view._then(step, shape, tuple(strides if self.layout.shape else [0] * len(shape)))

    def is_apart_from(self, other: "View") -> bool:
        """Whether two views of one memory surely share no element."""
        for own, others in zip(self.steps, other.steps):
            if type(own) is not type(others) or own != others:
                return isinstance(own, Slice) and own.is_apart_from(others)
        return False
