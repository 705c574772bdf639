"""The schedules for kernels without a primitive: elementwise ops, reductions and copies."""

from collections.abc import Sequence
from functools import partial

from torchloom.base.errors import CompileError
from torchloom.dialects.builtin_types import INDEX
from torchloom.dialects.formulas import round_up
from torchloom.dialects.plans import Loops, Pointwise, Transposed
from torchloom.dialects.unrolling import LONGEST_SHORT_AXIS, is_short, unrolled_indices
from torchloom.lowering.builder.arithmetic import LONGEST_FLOAT32_SUM
from torchloom.lowering.loops.elements import SharedFold
from torchloom.lowering.loops.kernel import Kernel
from torchloom.lowering.loops.memory import allocate_dense
from torchloom.lowering.loops.reductions import fold_few_terms, fold_in_lanes
from torchloom.lowering.loops.schedule import KernelBody, TiledSchedule, anchor_of
from torchloom.lowering.loops.sweeps import sweep, vector_axes
from torchloom.lowering.loops.tiling import Box, Span, Tiler
from torchloom.lowering.loops.transpose import transpose
from torchloom.shape_lib.indices import Shape, replaced
from torchloom.shape_lib.symbolic import all_of


def loop_tiler(
    kernel: Kernel,
    loops: Loops,
    has_vectors: bool = False,
    along: int | None = None,
    unrolled: Sequence[int] = (),
) -> Tiler:
    """For tiles of `loops`. Vectors may run along the last of those, and `along` another."""
    axes = [axis for axis, size in enumerate(kernel.shape) if size != 1 and axis not in unrolled]
    if sorted(axis for loop in loops for axis in loop) != axes or not all(loops):
        raise CompileError(f"the plan needs loops that have each of the axes {axes} once")
    sizes = kernel.loop_sizes(loops)
    named = {f"run{n}": count for n, count in enumerate(kernel.contiguous_runs)}
    named |= {f"terms{n}": count for n, count in enumerate(kernel.term_counts)}
    row = vector_axes(sizes, range(len(sizes)))[0] if has_vectors else None
    return Tiler(list(map(Span.of, sizes)), (row, along), **named)


class PointwiseSchedule(TiledSchedule[Pointwise]):
    """Vectors run along the rows of the result, or else along the terms of each reduction."""

    def __init__(self, kernel: Kernel, plan: Pointwise) -> None:
        anchor_of(kernel, plan, None)
        tiler = loop_tiler(kernel, plan.loops, plan.vectorize == "results", None, plan.unrolled)
        super().__init__(kernel, plan, tiler)
        short = [(axis,) for axis, size in enumerate(kernel.shape) if is_short(size)]
        need = f"'unrolled' to be one axis of 2 to {LONGEST_SHORT_AXIS} elements, or none"
        self.require(plan.unrolled in ((), *short), need)
        if plan.margins:
            self._check_margins()
        for count in kernel.contiguous_runs if plan.vectorize == "few_terms" else ():
            self.require(
                all_of(count >= plan.lanes, count <= LONGEST_FLOAT32_SUM),
                f"runs of {plan.lanes} to {LONGEST_FLOAT32_SUM} terms",
            )

    def _check_margins(self) -> None:
        margins, sizes = self.plan.margins, self.kernel.loop_sizes(self.plan.loops)
        self.require(len(margins) == 2 and bool(sizes), "a loop, and two margins or none")
        self.row = vector_axes(sizes, range(len(sizes)))[0] or 0
        self.require(sizes[self.row] >= sum(margins), "rows as long as their margins")
        self.require_whole(self.row, "which has margins")

    def _parts(self, box: Box) -> list[Box]:
        if not self.plan.margins:
            return [box]
        (left, right), size = self.plan.margins, box[self.row].size
        spans = Span.of(size - left - right, left), Span.of(left), Span.of(right, size - right)
        return [replaced(box, self.row, span) for span in spans]

    def emit(self, body: KernelBody) -> None:
        b, plan, order = body.b, self.plan, range(len(self.plan.loops))
        fold = self._fold(body)

        def write(counters: Shape) -> None:
            index, axis = (
                self.kernel.index_from(plan.loops, counters),
                min(plan.unrolled, default=None),
            )
            body.write(*unrolled_indices(self.kernel.shape, index, axis), fold=fold)

        excluded = () if plan.vectorize == "results" else order
        for box in self.tiles(b, order):
            for part in self._parts(box):
                sweep(b, part, order, write, plan.lanes, plan.registers, excluded)

    def emit_part(self, body: KernelBody, results: Box) -> None:
        """Computes a box of `results` on this thread, in the order of their memory."""
        plan, order = self.plan, body.destinations[0].order
        write = partial(body.write, fold=self._fold(body))
        excluded = () if plan.vectorize == "results" else order
        sweep(body.b, results, order, write, plan.lanes, plan.registers, excluded)

    def _fold(self, body: KernelBody) -> SharedFold:
        if self.plan.vectorize == "few_terms":
            return SharedFold(partial(fold_few_terms, body.b, self.plan.lanes))
        run = partial(fold_in_lanes, body.b, self.plan.lanes, self.plan.registers)
        return SharedFold(run, streams=True)


class TransposedSchedule(TiledSchedule[Transposed]):
    """Computes a tile along one loop, transposes it in the cache, and writes it along the last."""

    def __init__(self, kernel: Kernel, plan: Transposed) -> None:
        anchor_of(kernel, plan, None)
        super().__init__(kernel, plan, loop_tiler(kernel, plan.loops, True, plan.along))
        self.require(plan.along < len(plan.loops) - 1, "'along' to be a loop before the last")
        for loop in set(range(len(plan.loops) - 1)) - {plan.along}:
            self.require_single(loop, "as it is not transposed")

    def emit(self, body: KernelBody) -> None:
        b, plan, order = body.b, self.plan, range(len(self.plan.loops))
        lanes, along, last = plan.lanes, plan.along, order[-1]
        dtypes = [destination.storage.dtype for destination in body.destinations]
        for box in self.tiles(b, order):
            rows, columns = (round_up(box[loop].size, lanes) for loop in (last, along))
            computed = [allocate_dense(b, (rows, columns), (0, 1), dtype) for dtype in dtypes]
            transposed = [allocate_dense(b, (columns, rows), (0, 1), dtype) for dtype in dtypes]

            def within_tile(counters: Shape) -> Shape:
                return counters[last] - box[last].start, counters[along] - box[along].start

            def compute(counters: Shape) -> None:
                index = self.kernel.index_from(plan.loops, counters)
                for axis in plan.loops[last] if len(plan.loops[last]) > 1 else ():
                    # As plain symbols, quotients and remainders do not get mixed with the lanes.
                    at = b.index(b.value(index[axis], INDEX), 0, self.kernel.shape[axis] - 1)
                    index = replaced(index, axis, at)
                for x, result in zip(computed, self.kernel.results):
                    x.store(b, within_tile(counters), body.elements.at(result, index))

            def write(counters: Shape) -> None:
                index = self.kernel.index_from(plan.loops, counters)
                for x, destination in zip(transposed, body.destinations):
                    destination.store(b, index, x.load(b, within_tile(counters)[::-1]))

            reading_order = (*(loop for loop in order if loop != along), along)
            sweep(b, box, reading_order, compute, lanes, plan.registers, [last])
            for x, y in zip(computed, transposed):
                transpose(b, x, y, rows, columns, lanes)
            sweep(b, box, order, write, lanes, excluded=[along])
