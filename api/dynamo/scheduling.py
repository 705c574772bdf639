"""Orders a graph's nodes so that ours form few runs. PyTorch's ops keep their order."""

import statistics
from collections.abc import Collection, Sequence

from torch import fx

from torchloom.dynamo.nodes import bytes_of, origin_of

_TYPICAL_LAYERS = 4


def scheduled(
    nodes: Sequence[fx.Node],
    ours: Collection[fx.Node],
    repeated: Collection[fx.Node],
    layers: Collection[fx.Node],
) -> list[list[fx.Node]]:
    """Lists of PyTorch's nodes and runs of ours, in turns. `repeated` nodes are in none.

    A run has only a few large `layers`. A program frees none of its inputs until it ends, and only
    short runs are equal, so that they can share a program.
    """
    budget = max(map(bytes_of, nodes))
    if layers:  # One huge layer, such as a classifier, must not put all the others into one run.
        budget = min(budget, _TYPICAL_LAYERS * statistics.median_high(map(_size_of_layer, layers)))
    schedule = _Schedule(ours, repeated, layers, budget)
    for node in nodes:
        schedule.add(node)
    return schedule.turns


class _Schedule:
    """An op of PyTorch's goes before the current run if it can, or else waits until the run ends.

    Either keeps memory in use for longer. So a run ends once that exceeds `budget` bytes.
    What we compute from the graph's inputs alone fits any run. It floats until something reads it.
    """

    def __init__(
        self,
        ours: Collection[fx.Node],
        repeated: Collection[fx.Node],
        layers: Collection[fx.Node],
        budget: int,
    ) -> None:
        self.ours, self.repeated, self.layers, self.budget = ours, repeated, layers, budget
        self.turns: list[list[fx.Node]] = [[], [], []]  # ends: before the run, the run, after it
        self.turn_of: dict[fx.Node, int] = {}  # in which its value comes to exist
        self.floating: set[fx.Node] = set()
        self.given: set[fx.Node] = set()  # the graph's inputs, and views of them
        self.held, self.in_layers, self.is_closed = 0, 0, False

    @property
    def run(self) -> int:
        return len(self.turns) - 2

    def add(self, node: fx.Node) -> None:
        sources = set(node.all_input_nodes)
        if node.op == "placeholder" or (node in self.repeated and sources <= self.given):
            self.given.add(node)
        elif self._may_float(node) and sources - self.given <= self.floating:
            self.floating.add(node)
            return
        is_barrier = node not in self.ours and node not in self.given and _has_effect(node)
        needed = set(self.floating) if is_barrier else self._floating_around(node)
        if node in self.ours and node not in self.repeated and origin_of(node) is node:
            self._make_room_for(node)
        self.floating -= needed
        for x in [*sorted(needed), node]:
            self._place(x)

    def _may_float(self, node: fx.Node) -> bool:
        return node in self.ours and node not in self.layers and not _has_effect(node)

    def _floating_around(self, node: fx.Node) -> set[fx.Node]:
        """The floating nodes that it needs, and those that would keep their results in memory."""
        found = self.floating.intersection(node.all_input_nodes)
        waiting = list(found)
        while waiting:
            x = waiting.pop()
            waiting += (new := self.floating.intersection([*x.all_input_nodes, *x.users]) - found)
            found |= new
        return found

    def _ready(self, node: fx.Node) -> int:
        return max((self.turn_of.get(x, 0) for x in node.all_input_nodes), default=0)

    def _make_room_for(self, node: fx.Node) -> None:
        is_full = self.held > self.budget or (node in self.layers and self.in_layers > self.budget)
        if self._ready(node) > self.run or is_full or self.is_closed:
            self.turns += [[], []]
            self.held, self.in_layers, self.is_closed = 0, 0, False
        if node in self.layers:
            self.in_layers += _size_of_layer(node)

    def _place(self, node: fx.Node) -> None:
        turn = self._ready(node)
        if node not in self.repeated:
            turn = turn if origin_of(node) is not node else self._turn_for(node)
            self.turns[turn].append(node)
        self.turn_of[node] = turn

    def _turn_for(self, node: fx.Node) -> int:
        if node in self.ours:
            return self.run
        is_movable = not self.turns[self.run] or not _has_effect(node)
        if self._ready(node) < self.run and not self.turns[-1] and is_movable:
            self.held += bytes_of(node) if self.turns[self.run] else 0
            return self.run - 1
        self.held += max(map(bytes_of, node.all_input_nodes), default=0)
        self.is_closed = self.is_closed or _has_effect(node)
        return self.run + 1


def _size_of_layer(node: fx.Node) -> int:
    return max(map(bytes_of, [node, *node.all_input_nodes]))


def _has_effect(node: fx.Node) -> bool:
    """Such as a write to an input, or a check. A draw does not count: our ops cannot notice it."""
    return node.is_impure(impure_random=False)
