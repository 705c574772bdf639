"""Runs two products, and the kernels between them, one tile of pixels at a time.

So what the first product gives stays in the cache, as attention's scores do. The chain's *axes*
are those of the first product's pixels. Each kernel must read the others at its own place on them.
"""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

from xdsl.dialects import scf
from xdsl.dialects.func import FuncOp
from xdsl.ir import Operation, SSAValue

from torchloom.base.errors import CompileError
from torchloom.dialects.builtin_types import dtype_of
from torchloom.dialects.functions import ops_outside_kernels
from torchloom.dialects.indexing import Read
from torchloom.dialects.locations import blaming
from torchloom.dialects.loom import AnchorOp, ConvolutionOp
from torchloom.dialects.plans import Direct, Plan, Pointwise, plans_of
from torchloom.lowering.loops.direct import DirectSchedule
from torchloom.lowering.loops.kernel import Kernel
from torchloom.lowering.loops.memory import Buffer, Layout
from torchloom.lowering.loops.schedule import KernelBody, Schedules, schedules_of
from torchloom.lowering.loops.tiling import Span, scratch, tiles
from torchloom.shape_lib.indices import replaced, strides_of
from torchloom.shape_lib.symbolic import Dim, all_of, index_below

_NO_END = "the plan starts a chain, which must end in one product"
_OTHER_PIXELS = "the plan starts a chain, in which a kernel reads other pixels than its own"

Axes = dict[int, int]
"""For each axis of the chain, named as in the first product, the axis of a kernel's results."""


class Link(NamedTuple):
    kernel: Kernel
    plans: tuple[Plan, ...]
    results: Sequence[SSAValue]  # as the later kernels read them


def _starts_chain(plan: Plan) -> bool:
    return isinstance(plan, Direct) and plan.starts_chain


def chains_of(function: FuncOp) -> dict[Operation, list[Operation]]:
    """For each kernel that the plans put into a chain, all kernels of that chain."""
    chains: dict[Operation, list[Operation]] = {}
    for op in ops_outside_kernels(function):
        with blaming(op):
            if any(map(_starts_chain, plans_of(op))):
                if not chains.keys().isdisjoint(chain := chain_from(op)):
                    raise CompileError("the plan starts a chain, whose kernels are in another one")
                chains |= dict.fromkeys(chain, chain)
    return chains


def chain_from(first: Operation) -> list[Operation]:
    """`first` and all that read it, or each other, up to those with a primitive. In order."""
    block: Any = first.parent
    found = [first]
    for op in found:
        if op is not first and any(isinstance(inner, AnchorOp) for inner in op.walk()):
            continue
        users = (use.operation for result in op.results for use in result.uses)
        readers = map(block.find_ancestor_op_in_block, users)
        for reader in (reader for reader in readers if reader.name != "tensor.dim"):
            if not isinstance(reader, scf.ExecuteRegionOp) or not reader.results:
                raise CompileError(_NO_END)
            found += [reader] * (reader not in found)
    found.sort(key=block.get_operation_index)
    anchors = [[type(x) for x in op.walk() if isinstance(x, AnchorOp)] for op in found]
    if anchors != [[ConvolutionOp], *[[]] * (len(found) - 2), [ConvolutionOp]]:
        raise CompileError(_NO_END)
    return found


def chain_axes(links: Sequence[Link]) -> list[Axes]:
    """Raises unless each link needs the earlier ones only within its own tile."""
    first, *others = links
    pixels = _pixel_axes(first.kernel)
    axes = [{dim: axis for dim, axis in pixels.items() if first.kernel.shape[axis] != 1}]
    known = dict.fromkeys(first.results, axes[0])
    for link in others:
        own = _own_axes(link.kernel, known)
        if own is None or len(set(own.values())) < len(axes[0]):
            raise CompileError(_OTHER_PIXELS)
        axes.append(own)
        known |= dict.fromkeys(link.results, own)
    return axes


def _pixel_axes(kernel: Kernel) -> Axes:
    """For each axis of the product's pixels, the axis of the results. With no product, all."""
    if not isinstance(op := kernel.anchor, ConvolutionOp):
        return {axis: axis for axis in range(len(kernel.shape))}
    followers = ((dim, cut.follower) for dim, cut in enumerate(kernel.crop))
    return {dim: axis for dim, axis in followers if axis is not None and dim != op.channel_dim}


def _own_axes(kernel: Kernel, known: Mapping[SSAValue, Axes]) -> Axes | None:
    """The axes along which the kernel reads the `known` tensors. None if it reads elsewhere."""
    if isinstance(kernel.anchor, ConvolutionOp) and kernel.anchor.weights in known:
        return None
    by_index = {kernel.index[axis]: axis for axis in _pixel_axes(kernel).values()}
    axes: Axes = {}
    for read in (read for read in _reads(kernel) if read.tensor in known):
        for dim, source in known[read.tensor].items():
            axis, size = (
                by_index.get(read.index[source]),
                kernel.indexing.shape(read.tensor)[source],
            )
            if axis is None or axes.setdefault(dim, axis) != axis or kernel.shape[axis] != size:
                return None
    return axes


def _reads(kernel: Kernel) -> Iterator[Read]:
    """What the results at `kernel.index` need, also through the kernel's product."""
    yield from kernel.stored_reads(kernel.index)
    if isinstance(op := kernel.anchor, ConvolutionOp):
        at = tuple(start + (0 if n is None else kernel.index[n]) for n, start, _ in kernel.crop)
        for axis in op.windows:
            at = replaced(at, axis.dim, axis.position(at[axis.dim], index_below(axis.taps)))
        channel = index_below(kernel.indexing.shape(op.input)[op.channel_dim])
        yield from kernel.sources(op.input, replaced(at, op.channel_dim, channel))


class ChainSchedule:
    """Making one raises a `CompileError` if the plans do not suit the kernels."""

    def __init__(self, links: Sequence[Link], known: Schedules) -> None:
        self.links, self.axes = links, chain_axes(links)
        for n, link in enumerate(links):
            kind = Direct if link.kernel.anchor else Pointwise
            if any(type(plan) is not kind for plan in link.plans) or not link.plans:
                raise CompileError(
                    "a chain needs direct plans at its ends, and pointwise ones between"
                )
            if kind is Direct and list(map(_starts_chain, link.plans)) != [n == 0]:
                raise CompileError(
                    "a chain's products need one plan each, and only the first starts it"
                )
        self.first: DirectSchedule[Direct] = known[Direct](links[0].kernel, links[0].plans[0])
        limits = {dim: Span.of(self.first.tilings[dim].size) for dim in self.axes[0]}
        self.layouts: dict[SSAValue, Layout] = {}
        """Of a tile of each result within the chain, but for the tile's offset."""
        self.schedules: list[Sequence[Any]] = []
        for link, axes in zip(links, self.axes):
            kernel = replace(link.kernel, layouts={**link.kernel.layouts, **self.layouts})
            self.schedules.append(schedules_of(kernel, link.plans, known))
            shape = tuple(span.limit for span in _box(kernel, axes, limits))
            for x, whole in zip(link.results, kernel.destinations):
                self.layouts[x] = replace(whole, strides=strides_of(shape, whole.order), offset=0)
        self.schedules[-1][0].require_part(_box(links[-1].kernel, self.axes[-1], limits))

    def emit(self, body: KernelBody) -> None:
        """`body` is the last kernel's."""
        b, first, buffers = body.b, self.first, dict(body.elements.buffers)
        dims = [dim for dim in first.order if dim in self.axes[0]]
        tilings = [first.tilings[dim] for dim in dims]
        for cut in tiles(b, tilings, range(len(dims)), first.tiles_per_task):
            spans = {
                dim: span._replace(start=span.start - tiling.whole.start)
                for dim, span, tiling in zip(dims, cut, tilings)
            }
            for link, axes, schedules in zip(self.links, self.axes, self.schedules):
                kernel, destinations = schedules[0].kernel, body.destinations
                box = _box(kernel, axes, spans)
                if link is not self.links[-1]:
                    destinations = [self._scratch(body, x, box) for x in link.results]
                elements = replace(body.elements, buffers=dict(buffers), inlined=kernel.ops)
                own = KernelBody(kernel, b, elements, destinations)
                has_results = all_of(*(size > 0 for size in kernel.shape))
                b.branch(has_results, partial(_emit_part, own, schedules, box))
                buffers.update(zip(link.results, destinations))

    def _scratch(self, body: KernelBody, x: SSAValue, box: Sequence[Span]) -> Buffer:
        layout = self.layouts[x]
        return replace(scratch(body.b, box, layout.order, dtype_of(x.type), 1), shape=layout.shape)


def _box(kernel: Kernel, axes: Axes, spans: Mapping[int, Span]) -> list[Span]:
    """The kernel's results in a tile that has `spans` along the chain's axes."""
    cut: dict[Dim, Span] = {axis: spans[dim] for dim, axis in axes.items()}
    return [cut.get(axis, Span.of(size)) for axis, size in enumerate(kernel.shape)]


def _emit_part(body: KernelBody, schedules: Sequence[Any], box: Sequence[Span]) -> None:
    first, *others = schedules
    body.b.branch(
        first.condition, lambda: first.emit_part(body, box), lambda: _emit_part(body, others, box)
    )
