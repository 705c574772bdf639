"""Where a placeholder lies in its memory, exactly as in eager. Axes are counted from 0."""

from functools import lru_cache

from torchloom.deferred.layouts import (
    REMEMBERED,
    Eager,
    Layout,
    Sizes,
    layout,
    viewed_strides,
)
from torchloom.deferred.steps import (
    Reshape,
    Slice,
    Step,
    expanding,
    permuting,
    replaced,
    reshaping,
    slicing,
)
from torchloom.shape_lib.indices import Order

_MOST_STEPS = 24
# The same views recur in every call. A view never changes, and is small.
_remembered = lru_cache(REMEMBERED)


class View:
    def __init__(self, layout: Layout, offset: int = 0, steps: tuple[Step, ...] = ()) -> None:
        self.layout, self.offset, self.steps = layout, offset, steps
        self.shape, self.strides, self.dtype = layout.shape, layout.strides, layout.dtype
        self.facts = self.shape, self.strides, offset, self.dtype, layout.gpu

    def _then(self, step: Step, strides: Sizes, skipped: int = 0, moves: bool = False) -> "View":
        steps, new = self.steps, layout(step.after, strides, self.dtype, self.layout.gpu)
        if 0 in step.after or len(steps) > _MOST_STEPS:
            raise Eager("it gives an empty view, or a view of too many others")
        if type(step) is Reshape and steps and type(steps[-1]) is Reshape:
            step, steps = reshaping(steps[-1].before, self.dtype, step.after), steps[:-1]
        moves |= step.before != step.after
        return View(new, self.offset + skipped, (*steps, step) if moves else steps)

    @_remembered
    def permute(self, axes: Order) -> "View":
        step = permuting(self.shape, self.dtype, axes)
        return self._then(step, *step.place(self.layout), moves=list(axes) != sorted(axes))

    @_remembered
    def reshape(self, shape: Sizes, strides: Sizes | None = None) -> "View":
        """The caller gives `strides` where those of axes of size 1 are not what `view` gives."""
        if strides is None and (strides := viewed_strides(self.layout, shape)) is None:
            raise Eager("the strides allow no view")
        return self._then(reshaping(self.shape, self.dtype, shape), strides)

    @_remembered
    def unsqueeze(self, axis: int) -> "View":
        shape, strides = self.shape, self.strides
        stride = shape[axis] * strides[axis] if axis < len(shape) else 1
        return self.reshape(
            (*shape[:axis], 1, *shape[axis:]), (*strides[:axis], stride, *strides[axis:])
        )

    @_remembered
    def slice(self, axis: int, start: int, length: int, stride: int = 1) -> "View":
        step = slicing(self.shape, self.dtype, axis, start, length, stride)
        return self._then(step, *step.place(self.layout))

    @_remembered
    def select(self, axis: int, index: int) -> "View":
        return self.slice(axis, index, 1).reshape(
            replaced(self.shape, axis), replaced(self.strides, axis)
        )

    @_remembered
    def expand(self, shape: Sizes) -> "View":
        added, strides = len(shape) - len(self.shape), [0] * len(shape)
        view = self.reshape((1,) * added + self.shape, (0,) * added + self.strides)
        for axis in reversed(range(len(shape)) if self.shape else ()):
            if shape[axis] == view.shape[axis]:
                is_new = axis < added
                strides[axis] = (
                    shape[axis + 1] * strides[axis + 1] if is_new else view.strides[axis]
                )
        return view._then(expanding(view.shape, self.dtype, shape), tuple(strides))

    def is_apart_from(self, other: "View") -> bool:
        """Whether two views of one memory surely share no element."""
        for own, others in zip(self.steps, other.steps):
            if own is not others:
                return isinstance(own, Slice) and own.is_apart_from(others)
        return False


whole = _remembered(View)
"""The view of all of a tensor with the given layout."""
