"""What all schedules share. A schedule checks a plan against a kernel, and emits what it says."""

from abc import ABC, abstractmethod
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, Generic, NamedTuple, TypeVar

from xdsl.ir import SSAValue

from torchloom.base.errors import CompileError
from torchloom.dialects.formulas import evaluate, evaluate_condition, implies
from torchloom.dialects.plans import Plan, TiledPlan
from torchloom.lowering.builder.control import Builder
from torchloom.lowering.builder.values import Value
from torchloom.lowering.loops.elements import Elements, SharedFold, Stage
from torchloom.lowering.loops.kernel import Kernel
from torchloom.lowering.loops.memory import Buffer, prefetch, store_all
from torchloom.lowering.loops.sweeps import sweep
from torchloom.lowering.loops.tiling import Box, Span, Tiler, Tiling, tiles
from torchloom.shape_lib.dtypes import DType
from torchloom.shape_lib.indices import Shape
from torchloom.shape_lib.symbolic import Dim, Truth, maximum, surely, symbols_of

P = TypeVar("P", bound=Plan)
T = TypeVar("T", bound=TiledPlan)

_LANES, _REGISTERS = (4, 8, 16), (1, 2, 4, 8)


class Scratch(NamedTuple):
    """Memory that a schedule needs from one launch to the next. Its caller allocates it."""

    size: Dim
    dtype: DType


@dataclass(frozen=True)
class KernelBody:
    """The function that is being built for a kernel."""

    kernel: Kernel
    b: Builder
    elements: Elements
    destinations: Sequence[Buffer]
    scratch: Sequence[Value] = ()

    def write(
        self, *indices: Shape, anchor: Stage | None = None, fold: SharedFold | None = None
    ) -> None:
        """Computes and stores the results at `indices`. See `Elements` for `anchor` and `fold`."""
        inside = list(zip(indices[0], self.kernel.shape))
        elements = replace(self.elements, anchor=anchor, fold=fold, inside=inside)
        # A result may be read in a later one's loop, which must not compute it at every step.
        values = {x: [elements.at(x, at) for at in indices] for x in self.kernel.results_in_order}
        for x, to in zip(self.kernel.results, self.destinations):
            store_all(self.b, to.storage, list(map(to.address, indices)), values[x])

    def prefetch(self, x: SSAValue, index: Shape) -> None:
        """Starts to fetch what `x[index]` reads, where that is known without reading anything."""
        for read in self.kernel.sources(x, index):
            buffer = self.elements.buffers.get(read.tensor)
            address = buffer.address(read.index) if buffer else 0
            if buffer and self.b.is_bound(address) and symbols_of(address) & symbols_of(*index):
                prefetch(self.b, buffer.storage, address)

    def write_from(self, anchor: Stage, index: Shape) -> None:
        """Runs the rest of the kernel on the anchor's results, at an `index` of the anchor's."""
        self.write(self.kernel.result_index(index), anchor=anchor)

    def finish(
        self,
        box: Box,
        anchor: Stage,
        plan: TiledPlan,
        excluded: Collection[int] = (),
        merges: bool = False,
    ) -> None:
        """As `write_from`, for a whole `box`. No vector runs along an `excluded` axis."""
        box = [Span.of(1) if cut.is_reduced else span for span, cut in zip(box, self.kernel.crop)]
        write, order = partial(self.write_from, anchor), self.kernel.anchor_order
        sweep(self.b, box, order, write, plan.lanes, plan.registers, excluded, merges)


class Schedule(ABC, Generic[P]):
    """Making one raises a `CompileError` if the plan does not suit the kernel."""

    scratch: Sequence[Scratch] = ()

    def __init__(self, kernel: Kernel, plan: P, sizes: Mapping[str, Dim]) -> None:
        self.kernel, self.plan = kernel, plan
        self.condition = evaluate_condition(plan.when, sizes)

    def require(self, condition: Truth, need: str) -> None:
        """A `condition` on dynamic sizes must follow from the plan's own."""
        if not implies(self.condition, condition):
            advice = "" if condition is False else ", which its 'when' does not ensure"
            raise CompileError(f"the plan needs {need}{advice}")

    def require_among(self, name: str, value: int, choices: Sequence[int]) -> None:
        listed = f"one of {', '.join(map(str, choices))}"
        allowed = f"from {choices[0]} to {choices[-1]}" if isinstance(choices, range) else listed
        self.require(value in choices, f"{name} to be {allowed}, not {value}")

    @abstractmethod
    def emit(self, body: KernelBody) -> None: ...


class TiledSchedule(Schedule[T]):
    def __init__(self, kernel: Kernel, plan: T, tiler: Tiler) -> None:
        super().__init__(kernel, plan, tiler.sizes)
        self.require_among("lanes", plan.lanes, _LANES)
        self.require_among("registers", plan.registers, _REGISTERS)
        count = len(tiler.spans)
        self.require(len(plan.tile) == count, f"{count} tile sizes, not {len(plan.tile)}")
        self.tilings = tiler.follow(plan.tile)
        self.tiles_per_task = maximum(evaluate(plan.tiles_per_task, tiler.sizes), 1)

    def require_whole(self, axis: int, reason: str) -> None:
        self.require(self.tilings[axis].count == 1, f"a tile to take all of axis {axis}, {reason}")

    def require_single(self, axis: int, reason: str) -> None:
        self.require(
            surely(self.tilings[axis].size <= 1), f"a tile size of 1 for axis {axis}, {reason}"
        )

    def tiles(self, b: Builder, order: Sequence[int], *more: Tiling) -> Iterator[list[Span]]:
        return tiles(b, [*self.tilings, *more], order, self.tiles_per_task)


Schedules = Mapping[type[Plan], Any]
"""For each kind of plan, the class of its schedule."""


def schedules_of(kernel: Kernel, plans: Sequence[Plan], known: Schedules) -> list[Schedule[Any]]:
    if unknown := [type(plan).__name__.lower() for plan in plans if type(plan) not in known]:
        names = ", ".join(kind.__name__.lower() for kind in known)
        raise CompileError(f"this target has no {unknown[0]} plans, but only {names}")
    schedules: list[Schedule[Any]] = [known[type(plan)](kernel, plan) for plan in plans]
    if schedules[-1].condition is not True:
        raise CompileError("the plan needs a last alternative without a 'when'")
    return schedules


def emit_alternatives(body: KernelBody, schedules: Sequence[Schedule[Any]]) -> None:
    first, *others = schedules
    rest = replace(body, scratch=body.scratch[len(first.scratch) :])
    body.b.branch(
        first.condition, lambda: first.emit(body), lambda: emit_alternatives(rest, others)
    )


def anchor_of(kernel: Kernel, plan: Plan, kind: Any) -> Any:
    """The kernel's primitive, which must be of the class `kind`. With None it must have none."""
    if not (kernel.anchor is None if kind is None else isinstance(kernel.anchor, kind)):
        has = f"a {kernel.anchor.name}" if kernel.anchor else "no loom op"
        raise CompileError(
            f"a {type(plan).__name__.lower()} plan cannot be for a kernel with {has}"
        )
    return kernel.anchor
