"""Cuts the record into segments, each of which is one program.

Random choices would multiply the programs of an uncut record: four colour changes have 24 orders.
So it is cut wherever an image is finished, which a transform shows by making bytes or by clamping.
Such an image stays in the cache anyway.
"""

from collections.abc import Callable
from functools import lru_cache
from typing import Any, NamedTuple

import torch

from torchloom.deferred.buffers import Buffer
from torchloom.deferred.layouts import LARGE, REMEMBERED, SMALL_AXIS, Layout, Sizes
from torchloom.deferred.nodes import (
    INPUT,
    PICK,
    RESHAPE,
    RESIZES,
    Instruction,
    Node,
    Op,
    Size,
    op,
)
from torchloom.deferred.reshapes import axis_by_axis
from torchloom.deferred.steps import Slice, Step
from torchloom.shape_lib.indices import Order

SMALL = LARGE // 4
"""A segment whose tensors all have fewer elements needs no program."""
# An image that goes into one of these is not finished yet.
_FINISHING = ("round", "clamp", "_to_copy", "cat")
_MAY_FINISH = {*RESIZES, "clamp", "cat"}
_DEEPEST_RECURSION = 24  # Each cut behind another takes eight frames of Python's stack.
_MOST_FIXED_ELEMENTS = 64  # as in a filter's weights or a matrix
_LARGEST_FIXED_FACTOR = 32  # as in the size of a patch


class Input(NamedTuple):
    """All that a program fixes about a tensor that it takes."""

    sizes: tuple[int | None, ...]
    order: Order
    has_gaps: bool


class Structure(NamedTuple):
    """All that a program fixes."""

    instructions: tuple[Instruction, ...]
    order: Order  # in memory, of the last one's result
    may_reorder: bool  # its sums of floats
    gpu: int


def is_batch(node: Node) -> bool:
    """Whether it joins images, and not channels. Their number must not make a new program."""
    if node.op.target != "cat":
        return False
    pieces, axis = node.op.arguments
    return len(pieces) > SMALL_AXIS or (axis == 0 and len(node.shape) != 3)


def is_finished(node: Node, reader: str = "") -> bool:
    """Whether the record is cut between `node` and an op with the target `reader`."""
    own = node.op
    if own.is_view or node.numel < SMALL:
        return False
    if own.dtype is torch.uint8 or is_batch(node):
        return True
    is_image = own.last in RESIZES or (own.target == "clamp" and own.rank > 2)
    return is_image and (node.readers > 1 or reader not in _FINISHING)


def _cropped_resize(node: Node) -> list[Node]:
    """The nodes from a view down to a resize, if nothing else needs that resize's pixels."""
    chain = [node]
    while node.op.is_view and (operands := node.operands) and operands[0].readers == 1:
        chain.append(node := operands[0])
    return chain if node.op.target in RESIZES and node.value is None else []


def _earlier_cuts(node: Node) -> list[Node]:
    """Finished images on the longest path to `node`, from the first."""
    cuts, reader = [], ""
    while operands := node.operands:
        is_viewed = node.op.is_view
        reader = reader if is_viewed else node.op.target
        node = max(operands, key=lambda x: x.depth)
        if is_finished(node, reader) and not (is_viewed and node.op.target in RESIZES):
            cuts.append(node)
    return cuts[::-1]


def _selection(pick: Op) -> Op:
    return op("select.int", pick.arguments, pick.dtype, pick.rank - 1)


class Segment:
    """What `root` is computed from. `store` gives the value at a cut. None makes no cuts."""

    def __init__(self, root: Node, store: Callable[[Node], Buffer] | None) -> None:
        self.instructions: list[Instruction] = []
        self.arguments: list[Any] = []  # buffers and numbers, in the order of the instructions
        self.inputs: list[Node] = []
        self.largest = 0  # of its inputs, in elements
        self.work = 0  # eager's, in passes over one element
        self._store: Any = store
        self._positions: dict[Node, int] = {}
        self._uncut = (root.op.is_view and _cropped_resize(root)) or [root]
        self._reshaped: list[tuple[int, Sizes]] = []  # the position and shape of what each read
        self._visit(root, "")

    def _visit(self, node: Node, reader: str) -> int:
        own, operands = node.op, node.operands  # Another thread may settle the node.
        value, instructions = node.value, self.instructions
        may_be_cut = own.is_view or own.dtype is torch.uint8 or own.last in _MAY_FINISH
        if value is None and may_be_cut and self._store:
            value = self._value_at_cut(node, reader)
        if value is not None:
            self.inputs.append(node)
            self.arguments.append(value)
            self.largest = max(self.largest, value.layout.numel)
            instructions.append(_input(value.layout, node.is_fixed))
        else:
            reader, known, positions = reader if own.is_view else own.target, self._positions, []
            for x in operands:
                positions.append(known[x] if x in known else self._visit(x, reader))
            if own.target is RESHAPE:
                self._reshape(positions[0], node.step)
            elif own.target is PICK:
                self.arguments += node.numbers
                selected = self._add(_selection(own), *positions)
                self._add(op("unsqueeze", own.arguments[:2], own.dtype, own.rank), selected)
            else:
                self.arguments += node.numbers
                if own.passes:
                    self.work += own.passes * max(node.numel, operands[0].numel if operands else 0)
                instructions.append((own, tuple(positions)))
        position = self._positions[node] = len(instructions) - 1
        return position

    def _value_at_cut(self, node: Node, reader: str) -> Buffer | None:
        operands, step = node.operands, node.step
        if node.value is not None:
            return node.value
        if not node.op.is_view:
            if node in self._uncut or not is_finished(node, reader):
                return None
            for earlier in _earlier_cuts(node) if node.depth > _DEEPEST_RECURSION else ():
                self._store(earlier)
            return self._store(node)  # type: ignore[no-any-return]
        if not step.is_address:
            return None
        if type(step) is Slice and node not in self._uncut and _cropped_resize(node):
            return self._store(node)  # type: ignore[no-any-return]
        # A view of a stored tensor is only an address and strides, so it makes no new program.
        whole = self._value_at_cut(operands[0], reader)
        return whole and step.of(whole)

    def _add(self, own: Op, *operands: int) -> int:
        self.instructions.append((own, operands))
        return len(self.instructions) - 1

    def _reshape(self, position: int, step: Step) -> None:
        source = position, step.before
        for own, factors in axis_by_axis(step):
            position = self._split(position, own, factors) if factors else self._add(own, position)
        self._reshaped.append(source)

    def _split(self, position: int, own: Op, factors: Sizes) -> int:
        parts: tuple[Any, ...] = (Node,) * len(factors)
        if not (sizes := self._sizes_merged_before(factors)):
            parts = (-1, *(n if n <= _LARGEST_FIXED_FACTOR else Size for n in factors[1:]))
            self.arguments += [Size(n) for n in factors[1:] if n > _LARGEST_FIXED_FACTOR]
        return self._add(
            op(own.target, (*own.arguments, parts), own.dtype, own.rank), position, *sizes
        )

    def _sizes_merged_before(self, factors: Sizes) -> list[int]:
        """Instructions for the sizes of axes that a reshape took in, if they equal `factors`."""
        for position, shape in self._reshaped:
            for start in range(len(shape)):
                if shape[start : start + len(factors)] == factors:
                    ops = (op("size.int", (Node, start + n), None, 0) for n in range(len(factors)))
                    return [self._add(own, position) for own in ops]
        return []


@lru_cache(REMEMBERED)
def _input(x: Layout, is_fixed: bool) -> Instruction:
    is_fixed |= x.numel <= _MOST_FIXED_ELEMENTS
    sizes = tuple([size if is_fixed or size <= SMALL_AXIS else None for size in x.shape])
    return op(INPUT, Input(sizes, x.order, not x.is_dense), x.dtype, len(sizes)), ()
