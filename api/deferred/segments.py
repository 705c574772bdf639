"""Cuts the record into segments, each of which is one program.

Random choices would multiply the programs of an uncut record: four colour changes have 24 orders.
So it is cut wherever an image is finished, which a transform shows by making bytes or by clamping.
Such an image stays in the cache anyway.
"""

from collections.abc import Callable, Iterator
from functools import lru_cache
from typing import Any, NamedTuple

import torch

from torchloom.deferred.layouts import LARGE, REMEMBERED, SMALL_AXIS, Layout, Sizes, layout_of
from torchloom.deferred.layouts import viewed_strides
from torchloom.deferred.nodes import INPUT, Node, Op, Size
from torchloom.deferred.views import RESHAPE, WRITE, Permute, Reshape, Slice
from torchloom.shape_lib.indices import Order
from torchloom.shape_lib.rules.resize import OVERLOADS

PILLOW_RESIZE = "torchloom.pillow_resize"
RESIZES = {*OVERLOADS, PILLOW_RESIZE}
# An image that goes into one of these is not finished yet.
_FINISHING = ("round", "clamp", "_to_copy", "cat")
_MOST_FIXED_ELEMENTS = 64  # as in a filter's weights or a matrix
_LARGEST_FIXED_FACTOR = 32  # as in the size of a patch


class Input(NamedTuple):
    """All that a program fixes about a tensor that it takes."""

    sizes: tuple[int | None, ...]
    order: Order
    has_gaps: bool


Instruction = tuple[Op, tuple[int, ...]]  # with the positions of the operands' instructions


class Structure(NamedTuple):
    """All that a program fixes. The last instruction gives its result."""

    instructions: tuple[Instruction, ...]
    order: Order


def is_view(node: Node) -> bool:
    return node.step is not None and node.op.target != WRITE


def is_batch(node: Node) -> bool:
    """Whether it joins images, and not channels. Their number must not make a new program."""
    if node.op.target != "cat":
        return False
    pieces, axis = node.op.arguments
    return len(pieces) > SMALL_AXIS or (axis == 0 and len(node.shape) != 3)


def is_finished(node: Node, reader: str = "") -> bool:
    """Whether the record is cut between `node` and an op with the target `reader`."""
    if node.numel < LARGE // 4 and node.op.target not in RESIZES:
        return False
    if node.dtype == torch.uint8 or node.op.target == "cat":
        return (node.dtype == torch.uint8 and not is_view(node)) or is_batch(node)
    is_image = node.op.target in RESIZES or (node.op.target == "clamp" and len(node.shape) > 2)
    return is_image and (node.readers > 1 or reader not in _FINISHING)


def _cropped_resize(node: Node) -> list[Node]:
    """The nodes from a view down to a resize, if nothing else needs that resize's pixels."""
    chain = [node]
    while is_view(node) and (operands := node.operands) and operands[0].readers == 1:
        chain.append(node := operands[0])
    return chain if node.op.target in RESIZES and node.value is None else []


class Segment:
    """What `root` is computed from, back to the cuts. `store` gives the value of a node at a cut."""

    def __init__(self, root: Node, store: Callable[[Node], torch.Tensor]) -> None:
        self.instructions: list[Instruction] = []
        self.arguments: list[Any] = []  # tensors and numbers, in the order of the instructions
        self.nodes: dict[Node, tuple[Node, ...]] = {}  # what is computed, in order, and from what
        self.inputs: dict[Node, torch.Tensor] = {}
        self._store, self._positions = store, dict[Node, int]()
        self._uncut = _cropped_resize(root) or [root]
        self._reshaped: list[tuple[int, Sizes]] = []  # the position and shape of what each read
        self._visit(root, "")

    def _visit(self, node: Node, reader: str) -> int:
        if (position := self._positions.get(node)) is not None:
            return position
        operands = node.operands  # Another thread may settle the node.
        if (value := self._value_at_cut(node, reader)) is not None:
            self.inputs[node] = value
            self.arguments.append(value)
            self._add(_input(layout_of(value), node.is_fixed))
        else:
            reader = reader if is_view(node) else node.op.target
            positions = tuple([self._visit(x, reader) for x in operands])
            self.nodes[node] = operands
            if node.op.target == RESHAPE:
                self._reshape(positions[0], node.step, node.dtype)
            else:
                self.arguments += node.numbers
                self.instructions.append((node.op, positions))
        position = self._positions[node] = len(self.instructions) - 1
        return position

    def _add(self, op: Op, *operands: int) -> int:
        self.instructions.append((op, operands))
        return len(self.instructions) - 1

    def _value_at_cut(self, node: Node, reader: str) -> torch.Tensor | None:
        operands, step = node.operands, node.step
        if node.value is not None:
            return node.value
        if not is_view(node):
            is_cut = is_finished(node, reader) and node not in self._uncut
            return self._store(node) if is_cut else None
        if type(step) is Slice and node not in self._uncut and _cropped_resize(node):
            return self._store(node)
        # A view of a stored tensor is only an address and strides, so it makes no new program.
        if not _is_address(node) or (whole := self._value_at_cut(operands[0], reader)) is None:
            return None
        if type(step) is Reshape and viewed_strides(layout_of(whole), step.after) is None:
            return None
        return step.of(whole)  # type: ignore[no-any-return]

    def _reshape(self, position: int, step: Reshape, dtype: torch.dtype) -> None:
        """Spells a reshape axis by axis, so that the program knows how the new sizes come about."""
        source = position, step.before
        for target, arguments, rank in _reshaping(step):
            if target != "unflatten.int":
                position = self._add(Op(target, (Node, *arguments), dtype, rank), position)
                continue
            axis, factors = arguments
            sizes = self._sizes_merged_before(factors)
            if sizes:
                parts: tuple[Any, ...] = (Node,) * len(factors)
            else:
                parts = (-1, *(n if n <= _LARGEST_FIXED_FACTOR else Size for n in factors[1:]))
                self.arguments += [Size(n) for n in factors[1:] if n > _LARGEST_FIXED_FACTOR]
            position = self._add(Op(target, (Node, axis, parts), dtype, rank), position, *sizes)
        self._reshaped.append(source)

    def _sizes_merged_before(self, factors: Sizes) -> list[int]:
        """Instructions for the sizes of axes that a reshape took in, if they equal `factors`."""
        for position, shape in self._reshaped:
            for start in range(len(shape)):
                if shape[start : start + len(factors)] == factors:
                    ops = (Op("size.int", (Node, start + n), None, 0) for n in range(len(factors)))
                    return [self._add(op, position) for op in ops]
        return []


def _is_address(view: Node) -> bool:
    """Channels are picked within a program, which can then compute them together."""
    if type(step := view.step) is Slice:
        is_of_batch = step.axis == 0 and len(view.shape) > 3
        return step.stride == 1 and (is_of_batch or not step.is_fixed)
    return type(step) in (Permute, Reshape)


@lru_cache(REMEMBERED)
def _input(x: Layout, is_fixed: bool) -> Op:
    is_fixed |= x.numel <= _MOST_FIXED_ELEMENTS
    sizes = tuple(size if is_fixed or size <= SMALL_AXIS else None for size in x.shape)
    return Op(INPUT, Input(sizes, x.order, not x.is_dense), x.dtype, len(sizes))


@lru_cache(REMEMBERED)
def _reshaping(step: Reshape) -> tuple[tuple[str, tuple[Any, ...], int], ...]:
    """Each op's target, its arguments after the tensor, and its result's rank."""
    return tuple(_axis_by_axis(list(step.before), step.after))


def _axis_by_axis(shape: list[int], goal: Sizes) -> Iterator[tuple[str, tuple[Any, ...], int]]:
    axis = 0
    while axis < max(len(shape), len(goal)):
        have, want = (sizes[axis] if axis < len(sizes) else None for sizes in (shape, goal))
        if have == want:
            axis += 1
        elif have == 1:
            del shape[axis]
            yield "select.int", (axis, 0), len(shape)
        elif want == 1:
            shape.insert(axis, 1)
            yield "unsqueeze", (axis,), len(shape)
        else:
            merged, split, old, new = shape[axis], goal[axis], axis + 1, axis + 1
            while merged != split:
                if merged < split:
                    merged, old = merged * shape[old], old + 1
                else:
                    split, new = split * goal[new], new + 1
            if old > axis + 1:
                shape[axis:old] = [merged]
                yield "flatten.using_ints", (axis, old - 1), len(shape)
            if new > axis + 1:
                shape[axis : axis + 1] = goal[axis:new]
                yield "unflatten.int", (axis, goal[axis:new]), len(shape)
            axis = new
