"""Spells a reshape axis by axis, so that a program knows how the new sizes come from the old."""

from collections.abc import Iterator
from functools import lru_cache

from torchloom.deferred.layouts import REMEMBERED, Sizes
from torchloom.deferred.nodes import Node, Op, op
from torchloom.deferred.steps import Step


@lru_cache(REMEMBERED)
def axis_by_axis(step: Step) -> tuple[tuple[Op, Sizes], ...]:
    """Each op, and any factors into which it splits an axis. Its caller passes those."""
    ops = _ops(list(step.before), step.after)
    return tuple((op(name, (Node, *rest), step.dtype, rank), own) for name, rest, rank, own in ops)


def _ops(shape: list[int], goal: Sizes) -> Iterator[tuple[str, Sizes, int, Sizes]]:
    axis = 0
    while axis < max(len(shape), len(goal)):
        have, want = (sizes[axis] if axis < len(sizes) else None for sizes in (shape, goal))
        if have == want:
            axis += 1
        elif have == 1:
            del shape[axis]
            yield "select.int", (axis, 0), len(shape), ()
        elif want == 1:
            shape.insert(axis, 1)
            yield "unsqueeze", (axis,), len(shape), ()
        else:
            merged, split, old, new = shape[axis], goal[axis], axis + 1, axis + 1
            while merged != split:
                if merged < split:
                    merged, old = merged * shape[old], old + 1
                else:
                    split, new = split * goal[new], new + 1
            if old > axis + 1:
                shape[axis:old] = [merged]
                yield "flatten.using_ints", (axis, old - 1), len(shape), ()
            if new > axis + 1:
                shape[axis : axis + 1] = goal[axis:new]
                yield "unflatten.int", (axis,), len(shape), goal[axis:new]
            axis = new
