"""Builds the body of a loop, for any level, when only the body can tell which sizes it changes."""

from collections.abc import Callable, Iterable, Sequence
from typing import Any, TypeVar

from xdsl.ir import Attribute, Block

from torchloom.shape_lib.control import settle

T = TypeVar("T")


def settled_body(
    initial: Sequence[Any],
    argument_types: Callable[[list[Any]], Iterable[Attribute]],
    build: Callable[[Block, list[Any]], tuple[Sequence[Any], T]],
) -> tuple[list[Any], Block, T]:
    """As `settle`, but each attempt builds in a new block. Only the last one is kept, and given."""
    attempts: list[Block] = []

    def attempt(carried: list[Any]) -> tuple[Sequence[Any], T]:
        attempts.append(Block(arg_types=argument_types(carried)))
        return build(attempts[-1], carried)

    results, outcome = settle(initial, attempt)
    for discarded in attempts[:-1]:
        discarded.erase(safe_erase=False)
    return results, attempts[-1], outcome
