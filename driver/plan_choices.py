"""The plans that are one step away from a given plan. Tuning walks along such steps."""

import random
from collections.abc import Callable, Hashable, Iterator
from dataclasses import dataclass, field, fields, replace
from typing import Any, Literal, get_args, get_origin, get_type_hints

from torchloom.base.errors import CompileError
from torchloom.dialects.plans import Bands, Even, Plan, Record, Size, Sliding, TileSize
from torchloom.lowering.backends import Backend
from torchloom.lowering.loops.kernel import Kernel
from torchloom.lowering.loops.schedule import schedules_of

# These say which case or which axis is meant, and not how it is computed.
_FIXED = ("when", "dim", "loops", "along", "unrolled", "multiple", "starts_chain")
_TASK_FACTOR = 4
_CACHE_FACTORS = (0.5, 2, 4)

Plans = tuple[Plan, ...]


@dataclass(frozen=True)
class Choices:
    """The valid plans that are near a kernel's best one. Each is given only once."""

    kernel: Kernel
    backend: Backend
    at_examples: Callable[[Any], Any]
    seen: set[Hashable] = field(default_factory=set)

    def near(self, plans: Plans) -> Iterator[Plans]:
        self._is_new(plans)
        # Only the alternative that the examples take is timed, so the others stay as they are.
        schedules = schedules_of(self.kernel, plans, self.backend.schedules)
        taken = next(
            n for n, s in enumerate(schedules) if self.at_examples(s.condition) is not False
        )
        steps = list(_variants(plans[taken]))
        random.Random(0).shuffle(steps)
        replanned = (own for own in self._for_other_caches() if own.when == plans[taken].when)
        for plan in (*replanned, *steps):
            if self._is_new(candidate := (*plans[:taken], plan, *plans[taken + 1 :])):
                yield candidate

    def _for_other_caches(self) -> Iterator[Plan]:
        """These change several sizes together."""
        target = self.backend.target
        for factor in _CACHE_FACTORS:
            l1, l2 = int(target.l1_bytes * factor), int(target.l2_bytes * factor)
            other = replace(self.backend, target=replace(target, l1_bytes=l1, l2_bytes=l2))
            yield from other.plan(self.kernel)

    def _is_new(self, plans: Plans) -> bool:
        """Plans that cut the same tiles count as one. An invalid plan is never new."""
        try:
            schedules: Any = schedules_of(self.kernel, plans, self.backend.schedules)
        except CompileError:
            return False
        key = tuple((replace(s.plan, tile=()), *s.tilings) for s in schedules)
        is_new = key not in self.seen
        self.seen.add(key)
        return is_new


def _variants(record: Any) -> Iterator[Any]:
    """Of a plan or a pass. Each differs from it in one choice, and not all are valid."""
    types = get_type_hints(type(record))
    for name in (own.name for own in fields(record) if own.name not in _FIXED):
        for value in _other_values(name, getattr(record, name), types[name]):
            yield replace(record, **{name: value})


def _other_values(name: str, value: Any, type_: Any) -> Iterator[Any]:
    if name == "tiles_per_task":
        yield from _scaled(value, _TASK_FACTOR)
    elif name in ("tile", "passes"):
        others = _other_tile_sizes if name == "tile" else _other_passes
        for n, entry in enumerate(value):
            yield from ((*value[:n], other, *value[n + 1 :]) for other in others(entry))
        yield from [value[::-1]] if name == "passes" else ()
    elif get_origin(type_) is Literal:
        yield from (choice for choice in get_args(type_) if choice != value)
    elif bool in (type_, *get_args(type_)):
        yield from (truth for truth in (False, True) if truth is not value)
    elif isinstance(value, int):
        yield from {value * 2, value // 2, value + 1, max(value - 1, 0)} - {value}


def _scaled(size: Size, factor: int) -> list[Size]:
    if isinstance(size, int):
        return [size * factor, -(-size // factor)]
    return [f"({size}) * {factor}", f"ceil_div({size}, {factor})"]


def _other_tile_sizes(size: TileSize) -> list[TileSize]:
    if isinstance(size, Even):
        return [replace(size, size=other) for other in _scaled(size.size, 2)]
    return [*_scaled(size, 2)]


def _other_passes(step: Record) -> Iterator[Record]:
    yield from _variants(step)
    if isinstance(step, Sliding):
        yield Bands(step.dim, 2)
    if isinstance(step, Bands):
        yield Sliding(step.dim)
