"""What the gradients of a program's arguments depend on. Arguments and results are positions."""

from collections.abc import Iterable
from typing import NamedTuple

Positions = tuple[int, ...]


class Selection(NamedTuple):
    """The task of one backward program."""

    arguments: Positions  # whose gradients it gives
    results: Positions  # whose gradients it gets


class Dependence(NamedTuple):
    """The whole backward function takes all arguments, and then a gradient for each of `results`.

    It gives a gradient for each of `arguments`. `reaches` and `reads` have an entry for each.
    """

    arguments: Positions
    results: Positions
    reaches: tuple[Positions, ...]  # the results that autograd links to the argument
    reads: tuple[Positions, ...]  # the arguments whose elements its gradient needs
    obstacle: str = ""  # why some float arguments have no gradient

    def selection(self, wanted: Iterable[int], given: Iterable[int]) -> Selection:
        """Those of the `wanted` arguments and the `given` results that are linked."""
        reaches, given = dict(zip(self.arguments, self.reaches)), set(given)
        linked = {n: own for n in wanted if (own := given.intersection(reaches[n]))}
        return Selection(tuple(linked), tuple(sorted(set().union(*linked.values()))))

    def read_for(self, wanted: Iterable[int]) -> set[int]:
        return {x for n in wanted for x in self.reads[self.arguments.index(n)]}
