"""Where a new op goes: equal ops are shared, and invariant ones leave the loops around them."""

from collections.abc import Callable, Hashable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any, TypeVar

from xdsl.dialects.builtin import LocationAttr, UnknownLoc
from xdsl.ir import Block, Operation

T = TypeVar("T")


@dataclass(eq=False)
class Scope:
    block: Block
    is_branch: bool = False
    is_task: bool = False  # the body of a threaded loop
    is_remote: bool = False  # It runs on a device, whose memory the code around it cannot read.


class Scopes:
    """The blocks being built, outermost first. An op with regions is added once they are done."""

    def __init__(self, block: Block) -> None:
        self.stack = [Scope(block)]
        self._regions: list[Block] = []  # those around the stack
        self.location: LocationAttr = UnknownLoc()
        self._known: dict[Hashable, tuple[int, Scope, Any]] = {}

    @property
    def depth(self) -> int:
        return len(self.stack) - 1

    @contextmanager
    def entered(self, scope: Scope) -> Iterator[None]:
        self.stack.append(scope)
        try:
            yield
        finally:
            self.stack.pop()

    @contextmanager
    def region(self, block: Block) -> Iterator[None]:
        """Makes `block` the outermost one. No op leaves it, but it shares those made before it."""
        [around], location = self.stack, self.location
        self._regions.append(around.block)
        self.stack = [Scope(block)]
        try:
            yield
        finally:
            self.stack, self.location = [around], location
            self._regions.pop()

    def add(self, op: Operation, depth: int = -1) -> Operation:
        op.location = self.location
        self.stack[depth].block.add_op(op)
        return op

    def outermost(self, needs: Sequence[int], lanes: int, guarded: bool = False) -> int:
        """The depth for an op with operands at depths `needs`: outside every loop it can leave.

        It stays in a branch unless that gets it out of a loop; a `guarded` op always stays.
        A vector stays in its task, where it is cheaper to make than to be handed.
        """
        barriers = [
            depth
            for depth, scope in enumerate(self.stack)
            if (guarded and (scope.is_branch or scope.is_remote)) or (lanes > 1 and scope.is_task)
        ]
        depth = max([0, *needs, *barriers])
        while depth < self.depth and self.stack[depth + 1].is_branch:
            depth += 1
        return depth

    def has_shared(self, key: Hashable) -> bool:
        if (entry := self._known.get(key)) is None:
            return False
        depth, scope, _ = entry
        return (depth <= self.depth and self.stack[depth] is scope) or scope.block in self._regions

    def shared(self, key: Hashable, make: Callable[[], T], depth_of: Callable[[T], int]) -> T:
        """What `make` gave for this key before, if that is still in scope; else a new one."""
        if self.has_shared(key):
            return self._known[key][2]  # type: ignore[no-any-return]
        made = make()
        self._known[key] = (depth_of(made), self.stack[depth_of(made)], made)
        return made
