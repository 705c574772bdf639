"""Groups linalg ops into kernels, so that fewer tensors ever reach memory.

Working back from the results, an op joins its reader's kernel if that computes no element twice.
Views and casts join every reader. So does a cheap function of broadcast tensors, and one that adds
nothing to what its few readers load. A resize or a pool joins the one kernel that reads a box of
it, and then computes just that box. On a GPU, arithmetic costs less than a launch and a trip
through memory, so an elementwise op joins its one kernel even if that computes elements again.
A reduction there also joins a kernel that spreads it over a row. And a value that must be stored
becomes a further result of the first kernel that reads it.

A CPU's kernel can compute a pixel's channels together. An op that they share then joins it too.
"""

from collections import Counter, defaultdict
from dataclasses import dataclass, field, replace
from functools import cache, partial
from itertools import combinations
from typing import Any, NamedTuple

from xdsl.context import Context
from xdsl.dialects import scf, tensor
from xdsl.dialects.builtin import ModuleOp
from xdsl.dialects.linalg.ops import GenericOp
from xdsl.ir import Block, Operation, Region, SSAValue
from xdsl.passes import ModulePass

from torchloom.dialects.builtin_types import dtype_of
from torchloom.dialects.dataflow import captured, is_tensor, producer
from torchloom.dialects.functions import functions
from torchloom.dialects.indexing import Indexing, Read, as_crop, reduced_loops
from torchloom.dialects.kernels import (
    LONG_REDUCTION,
    blocks_outside_kernels,
    is_anchor,
    is_cheap,
    is_dequantizing,
    is_uniform,
)
from torchloom.dialects.loom import AnchorOp, SeparableOp
from torchloom.dialects.unrolling import (
    LONGEST_SHORT_AXIS,
    short_axis,
    unrolled_indices,
    unrolled_reads,
)
from torchloom.dialects.upstream import integer_property
from torchloom.lowering.backends import backend_of
from torchloom.lowering.loops.grid_merges import merger_of
from torchloom.lowering.planning.costs import Costs, GpuCosts
from torchloom.passes.repeats import (
    arithmetic_of,
    gathers,
    is_elementwise,
    is_function,
    only_moves,
    own_index,
    reads_once,
    reads_once_at,
    spreads,
)
from torchloom.shape_lib.indices import Shape
from torchloom.shape_lib.symbolic import (
    index_below,
    product,
    surely,
    symbols_of,
)

# Generating a kernel recurses through its ops. A branch or a loop counts as two of those.
_DEEPEST_KERNEL = 64
# This many kernels may each take this many steps, and still be faster than storing the value.
_MOST_REPEATS, _STEPS_OF_A_STORE = 3, 8


@dataclass(eq=False)
class _Kernel:
    roots: list[Operation]
    index: Shape
    ops: list[Operation] = field(default_factory=list)  # last first
    has_anchor: bool = False
    is_unrolled: bool = False  # whether an op has joined only because the short axis is unrolled
    row: tuple[int, ...] | None = None  # on a GPU, the axes that its reductions are spread over
    unrolled_places: dict[Operation, "_Places"] = field(default_factory=dict)


_Places = dict[tuple[Shape, object], bool]
"""For each index and branch at which an op is needed: whether it reads no element twice."""


class _Demand(NamedTuple):
    """A kernel's read of an op's element. With `once`, it reads no element a second time."""

    kernel: _Kernel
    reader: Operation
    read: Read
    once: bool
    depth: int
    branch: object = None  # the innermost conditional read on the way; no two share their code

    @property
    def place(self) -> tuple[_Kernel, Shape, object]:
        return self.kernel, self.read.index, self.branch


@dataclass(frozen=True)
class Fuse(ModulePass):
    """Groups linalg ops into kernels (scf.execute_region) that keep nothing in memory."""

    name = "loom-fuse"

    def apply(self, ctx: Context, module: ModuleOp) -> None:
        costs = backend_of(module).costs
        for function in functions(module):
            indexing = cache(partial(Indexing, function))
            for block in blocks_outside_kernels(function):
                if any(is_tensor(result) for op in block.ops for result in op.results):
                    _Fusion(block, indexing(), costs).run()


class _Fusion:
    """Fuses within one block. What a branch or a loop reads from outside is stored."""

    def __init__(self, block: Block, indexing: Indexing, costs: Costs) -> None:
        self.indexing, self.costs = indexing, costs
        self.ops = list(block.ops)
        self.position = {op: n for n, op in enumerate(self.ops)}
        self.demands: dict[SSAValue, list[_Demand]] = defaultdict(list)
        self.stored: set[SSAValue] = set()
        self.kernels: list[_Kernel] = []
        self.after_anchor: set[Operation] = set()
        for op in self.ops:
            if isinstance(op, AnchorOp) and op.TAKES_READERS:
                self.after_anchor.add(op)
            if op in self.after_anchor and self._passes_on(op):
                self.after_anchor |= self._readers(op)

    def run(self) -> None:
        for op in reversed(self.ops):
            if not (is_anchor(op) or isinstance(op, GenericOp | tensor.ConcatOp)) or not op.results:
                self.stored.update(captured(op))
                continue
            demands = [demand for result in op.results for demand in self.demands[result]]
            if isinstance(op, AnchorOp):
                self._place_anchor(op, demands)
            elif self.stored.isdisjoint(op.results) and self._may_inline(op, demands):
                self._join_at_each_place(op, demands)
            elif isinstance(op, tensor.ConcatOp) and not self._joins_channels(op):
                self.stored.update(op.operands)  # Each piece is written straight into place.
            elif inside := self._as_further_result(op, demands):
                inside[0].kernel.roots.append(op)
                self._join_at_each_place(op, inside)
            else:
                self._join(op, self._new_kernel(op))
        self._rewrite()

    def _joins_channels(self, op: tensor.ConcatOp) -> bool:
        """Whether one kernel had better compute all pieces, as they lie along its short axis."""
        is_short = short_axis(self.indexing.shape(op.result)) == integer_property(op, "dim")
        pieces = [producer(x) for x in op.operands]
        are_new = all(isinstance(x, GenericOp) and x not in self.after_anchor for x in pieces)
        return self.costs.unrolls and is_short and are_new

    def _new_kernel(self, root: Operation) -> _Demand:
        self.kernels.append(kernel := _Kernel([root], own_index(self.indexing, root)))
        kernel.row = () if reduced_loops(root) else None
        return _Demand(kernel, root, Read(root.results[0], kernel.index), True, 0)

    def _as_further_result(self, op: Operation, demands: list[_Demand]) -> list[_Demand] | None:
        """All demands of the first kernel that reads `op`, if that can also store it."""
        if not (self.costs.saves_launches and demands and isinstance(op, GenericOp)):
            return None
        kernel = min((d.kernel for d in demands), key=lambda kernel: self.position[kernel.roots[0]])
        root, shape = kernel.roots[0], self.indexing.shape(op.results[0])
        if kernel.has_anchor or {op, root} & self.after_anchor or only_moves(op):
            return None
        own = _Demand(kernel, op, Read(op.results[0], kernel.index), True, 0)
        inside = [demand for demand in demands if demand.kernel is kernel]
        places = {demand.place for demand in inside}
        most = GpuCosts.most_recomputed if is_elementwise(self.indexing, op) else 1
        is_alike = shape == self.indexing.shape(root.results[0]) and own.place in places
        if not is_alike or len(places) > most or any(d.depth >= _DEEPEST_KERNEL for d in inside):
            return None
        others = self._users(op) - {demand.reader for demand in demands}
        if any(self.position[other] < self.position[root] for other in others):
            return None
        return None if self._joins_teams(op, [own]) is False else [*inside, own]

    def _passes_on(self, op: Operation) -> bool:
        """Whether every reader takes a box of what `op` gives, so that it need not be stored."""
        reducible, is_size = getattr(op, "reducible", ()), self.indexing.is_size
        starts = set()
        for reader in self._readers(op):
            if not isinstance(reader, GenericOp) or not reader.results:
                return False
            index = own_index(self.indexing, reader)
            reads = (r for r in self.indexing.reads(reader, index) if r.tensor.owner is op)
            for crop in (as_crop(read, index, is_size, reducible) for read in reads):
                if crop is None:
                    return False
                starts.add(tuple(cut.start for cut in crop))
        # Several boxes are stored after all. On a GPU, what follows each need not be stored again.
        return not self.costs.saves_launches or len(starts) <= 1

    def _readers(self, op: Operation) -> set[Operation]:
        return self._users(op, ignored="tensor.dim")

    def _users(self, op: Operation, ignored: str = "") -> set[Operation]:
        block: Any = op.parent
        uses = (use.operation for result in op.results for use in result.uses)
        return {block.find_ancestor_op_in_block(user) for user in uses if user.name != ignored}

    def _may_inline(self, op: Operation, demands: list[_Demand]) -> bool:
        if any(demand.depth >= _DEEPEST_KERNEL for demand in demands):
            return False
        # What follows an anchor is better done on its results, while they are in registers.
        leaves = any(
            d.kernel.has_anchor or d.kernel.roots[0] not in self.after_anchor for d in demands
        )
        if is_dequantizing(op):
            return True  # Its bytes are a quarter as many to store and to read.
        if op in self.after_anchor and leaves and not only_moves(op):
            return False
        if is_cheap(op):
            # On a GPU, the wider source would otherwise be stored for the readers.
            is_shared = len({demand.kernel for demand in demands}) > 1
            is_narrowed = op in self.after_anchor and not only_moves(op)
            return not (self.costs.saves_launches and is_shared and is_narrowed)
        if isinstance(op, tensor.ConcatOp):
            # Pieces that are stored anyway may as well be stored side by side.
            pieces = (
                p for p in map(producer, op.operands) if not isinstance(p, tensor.ConcatOp | None)
            )
            if all(piece in self.after_anchor for piece in pieces):
                return False
        if reduced_loops(op) and any(demand.kernel.has_anchor for demand in demands):
            return False
        if self.costs.fuses_rows and (joins := self._joins_teams(op, demands)) is not None:
            return joins
        if any(self._would_lose_threads(op, demand.kernel) for demand in demands):
            return False
        if _has_loop(op) and not all(map(self._takes_a_box, demands)):
            return False
        places = {demand.place for demand in demands}
        kernels = {demand.kernel for demand in demands}
        if self.costs.saves_launches and is_elementwise(self.indexing, op):
            return len(places) <= GpuCosts.most_recomputed and len(kernels) <= 1
        if len(places) <= 1 and all(demand.once for demand in demands):
            return True
        are_plain = all(d.once or not gathers(self.indexing, d.read) for d in demands)
        if are_plain and spreads(self.indexing, op):
            return True
        is_once_in_each = len(places) == len(kernels) and all(demand.once for demand in demands)
        if is_once_in_each and len(kernels) <= _MOST_REPEATS and self._adds_no_loads(op, kernels):
            return True
        if self._joins_unrolled(op, kernels):
            return True
        return self._are_few(op, demands) and spreads(self.indexing, op, ratio=2)

    def _are_few(self, op: Operation, demands: list[_Demand]) -> bool:
        """Whether one kernel reads at most twice as many elements as `op` has.

        So does a `fold`, whose reads are clamped, and so may each seem to repeat elements.
        """
        kernel, root = demands[0].kernel, demands[0].kernel.roots[0]
        if any(d.kernel is not kernel or gathers(self.indexing, d.read) for d in demands):
            return False
        if kernel.has_anchor or not isinstance(root, GenericOp):
            return False
        count = len({demand.place for demand in demands}) * product(self.indexing.extents(root))
        return surely(count <= 2 * product(self.indexing.shape(op.results[0])))

    def _adds_no_loads(self, op: Operation, kernels: set[_Kernel]) -> bool:
        """Whether `op` is a few steps from one large tensor, and from what all `kernels` read."""
        if not is_elementwise(self.indexing, op) or any(kernel.has_anchor for kernel in kernels):
            return False
        size, steps = product(self.indexing.shape(op.results[0])), 0
        pending, unread = [op], set[SSAValue]()
        while pending:
            work = arithmetic_of(inner := pending.pop())
            steps += len(work)
            if steps > _STEPS_OF_A_STORE or any(is_function(x) or _divides(x) for x in work):
                return False
            for x in {
                read.tensor for read in self.indexing.reads(inner, own_index(self.indexing, inner))
            }:
                source, count = producer(x), product(self.indexing.shape(x))
                if is_uniform(source) or surely(4 * count <= size):
                    continue
                if count != size:  # A slice or a padding is slower to read than a dense copy.
                    return False
                if (
                    source
                    and is_elementwise(self.indexing, source)
                    and self._readers(source) == {inner}
                ):
                    pending.append(source)
                elif not kernels <= {demand.kernel for demand in self.demands[x]}:
                    unread.add(x)
        return sum(dtype_of(x.type).size for x in unread) <= dtype_of(op.results[0].type).size

    def _joins_teams(self, op: Operation, demands: list[_Demand]) -> bool | None:
        """Whether the teams of a GPU's kernel can take a reduction. None if it needs no team."""
        if not isinstance(op, GenericOp) or not reduced_loops(op):
            return None
        if len({demand.place for demand in demands}) != 1 or not merger_of(op, self.indexing):
            return None
        kernel, read = demands[0].kernel, demands[0].read
        count = product(self.indexing.extents(op)[loop] for loop in reduced_loops(op))
        used, shape = symbols_of(*read.index), self.indexing.shape(kernel.roots[0].results[0])
        is_regular = all(map(self.indexing.is_size, used - symbols_of(*kernel.index)))
        if read.is_conditional or read.is_repeated or not is_regular:
            return None if surely(count < GpuCosts.fewest_shared_terms) else False
        row = tuple(n for n, own in enumerate(kernel.index) if own != 0 and own not in used)
        if kernel.row not in (None, row) or (row and _has_loop(op)):
            return False
        if row:
            rows = product(size for axis, size in enumerate(shape) if axis not in row)
            is_once = surely(rows <= product(self.indexing.shape(op.results[0])))
            if not is_once or product(shape[axis] for axis in row) != count:
                return False
        kernel.row = row
        return True if row else None

    def _would_lose_threads(self, op: Operation, kernel: _Kernel) -> bool:
        """Whether `op` is a long reduction, and `kernel` has fewer results to share out."""
        if not isinstance(op, GenericOp) or not reduced_loops(op):
            return False
        count = product(self.indexing.extents(op)[loop] for loop in reduced_loops(op))
        own, theirs = (product(self.indexing.shape(x.results[0])) for x in (op, kernel.roots[0]))
        return surely(count >= LONG_REDUCTION, theirs < own)

    def _takes_a_box(self, demand: _Demand) -> bool:
        """Whether the kernel's vectors can run along the axes of what it reads."""
        kernel, is_size = demand.kernel, self.indexing.is_size
        return not kernel.has_anchor and as_crop(demand.read, kernel.index, is_size) is not None

    def _joins_unrolled(self, op: Operation, kernels: set[_Kernel]) -> bool:
        """Whether no element of `op` is computed twice if its readers unroll their short axes."""
        if not self.costs.unrolls or any(
            k.has_anchor or k.roots[0] in self.after_anchor for k in kernels
        ):
            return False
        places = [(at, once) for k in kernels for (at, _), once in self._places(op, k).items()]
        if isinstance(op, tensor.ConcatOp):
            # Picking a piece at a constant index costs nothing, so it may be repeated.
            joins = all(isinstance(at[integer_property(op, "dim")], int) for at, _ in places)
        else:
            joins = (
                len(kernels) == 1
                and len(places) <= LONGEST_SHORT_AXIS
                and all(once for _, once in places)
                and all(_are_apart(x, y) for (x, _), (y, _) in combinations(places, 2))
            )
        for kernel in kernels if joins else ():
            kernel.is_unrolled = True
        return joins

    def _places(self, op: Operation, kernel: _Kernel) -> _Places:
        """Where an unrolled `kernel` needs `op`."""
        if op in kernel.roots:
            shape = self.indexing.shape(op.results[0])
            return {
                (at, None): True for at in unrolled_indices(shape, kernel.index, short_axis(shape))
            }
        if op not in kernel.unrolled_places:
            places = kernel.unrolled_places[op] = {}
            demands = (d for x in op.results for d in self.demands[x] if d.kernel is kernel)
            for reader in dict.fromkeys(demand.reader for demand in demands):
                for (index, branch), once in self._places(reader, kernel).items():
                    for read in unrolled_reads(self.indexing, reader, index):
                        if read.tensor.owner is op:
                            inner = (reader, index, read.tensor) if read.is_conditional else branch
                            is_once = once and reads_once_at(self.indexing, reader, index, read)
                            places[read.index, inner] = (
                                places.get((read.index, inner), True) and is_once
                            )
        return kernel.unrolled_places[op]

    def _join_at_each_place(self, op: Operation, demands: list[_Demand]) -> None:
        for demand in {d.place: d for d in demands}.values():
            self._join(op, demand)

    def _join(self, op: Operation, demand: _Demand) -> None:
        kernel = demand.kernel
        if op not in kernel.ops:
            kernel.ops.append(op)
        own_reads = self.indexing.reads(op, own_index(self.indexing, op))
        for read, own in zip(self.indexing.reads(op, demand.read.index), own_reads):
            branch = (op, read.tensor) if read.is_conditional else demand.branch
            read = replace(read, is_conditional=read.is_conditional or demand.read.is_conditional)
            once = demand.once and reads_once(self.indexing, op, own)
            depth = demand.depth + 1 + bool(own.is_conditional or reduced_loops(op))
            self.demands[read.tensor].append(_Demand(kernel, op, read, once, depth, branch))

    def _place_anchor(self, op: AnchorOp, demands: list[_Demand]) -> None:
        taken = self._take_readers(op, demands) if op.TAKES_READERS else None
        kernel = taken or self._new_kernel(op).kernel
        kernel.ops.append(op)
        kernel.has_anchor = True
        tables = op.tables if self.costs.saves_launches and isinstance(op, SeparableOp) else ()
        computed = [*op.streamed, *filter(is_tensor, tables)]
        self.stored.update(operand for operand in op.operands if operand not in computed)
        for operand in computed:
            read = Read(operand, tuple(map(index_below, self.indexing.shape(operand))))
            once = operand in op.streamed
            self.demands[operand].append(_Demand(kernel, op, read, once, _DEEPEST_KERNEL // 2))

    def _take_readers(self, anchor: AnchorOp, demands: list[_Demand]) -> _Kernel | None:
        """The kernels that read `anchor`, made into one, if all read the same box and no more."""
        readers = list(dict.fromkeys(demand.kernel for demand in demands))
        if not 0 < len(readers) <= len(anchor.results):
            return None
        if not self.stored.isdisjoint(anchor.results):
            return None
        if any(kernel.has_anchor or kernel.is_unrolled or kernel.row for kernel in readers):
            return None
        crops = [
            as_crop(d.read, d.kernel.index, self.indexing.is_size, anchor.reducible)
            for d in demands
        ]
        shapes = {self.indexing.shape(kernel.roots[0].results[0]) for kernel in readers}
        if crops[0] is None or crops.count(crops[0]) < len(crops) or len(shapes) > 1:
            return None
        last, *others = sorted(readers, key=lambda kernel: -self.position[kernel.roots[0]])
        # The merged kernel runs where the last one did; what came between must not need the others.
        for other in others:
            between = self.ops[self.position[other.roots[0]] : self.position[last.roots[0]] + 1]
            if any(x.owner is other.roots[0] for op in between for x in captured(op)):
                return None
        for other in others:
            self.kernels.remove(other)
            last.roots += other.roots
            last.ops += [op for op in other.ops if op not in last.ops]
            for pending in self.demands.values():
                pending[:] = [d._replace(kernel=last) if d.kernel is other else d for d in pending]
        return last

    def _rewrite(self) -> None:
        """Moves each kernel's ops into a region. An op that kernels share is copied to each."""
        sharers = Counter(op for kernel in self.kernels for op in kernel.ops)
        for kernel in self.kernels:
            results = [r for root in kernel.roots for r in root.results if r.first_use is not None]
            region = scf.ExecuteRegionOp([r.type for r in results], Region(block := Block()))
            region.location = kernel.roots[0].location
            assert kernel.roots[0].parent is not None
            kernel.roots[0].parent.insert_op_after(region, kernel.roots[0])
            copies: dict[SSAValue, SSAValue] = {}
            for op in sorted(kernel.ops, key=self.position.__getitem__):
                block.add_op(_moved(op, copies) if sharers[op] == 1 else op.clone(copies))
            block.add_op(scf.YieldOp(*results))
            for old, new in zip(results, region.results):
                old.replace_uses_with_if(new, lambda use: not region.is_ancestor(use.operation))
        for op in reversed(self.ops):
            is_fusible = isinstance(op, GenericOp | tensor.ConcatOp) and sharers[op] != 1
            if is_fusible and op.results and all(r.first_use is None for r in op.results):
                op.detach()
                op.erase()


def _divides(name: str) -> bool:
    return "div" in name or "rem" in name


def _has_loop(op: Operation) -> bool:
    """Its steps are shared by a vector's lanes only if those lie along the right axis."""
    return any(isinstance(inner, scf.ForOp) for inner in op.walk())


def _are_apart(index: Shape, other: Shape) -> bool:
    return any(isinstance(i, int) and isinstance(j, int) and i != j for i, j in zip(index, other))


def _moved(op: Operation, copies: dict[SSAValue, SSAValue]) -> Operation:
    op.detach()
    for nested in op.walk() if copies else ():
        nested.operands = [copies.get(operand, operand) for operand in nested.operands]
    return op
