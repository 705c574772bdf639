"""The ops on tensors."""

import itertools
import math
from typing import Any

import numpy as np
from xdsl.dialects.linalg.ops import GenericOp
from xdsl.ir import Operation
from xdsl.ir.affine import AffineExpr

from torchloom.dialects.builtin_types import dtype_of
from torchloom.dialects.indexing import apply_map, reduced_loops
from torchloom.dialects.loom import ConvolutionOp
from torchloom.dialects.upstream import integer_property
from torchloom.interpreter.core import Array, Frame, InterpreterError, Shaped, executes
from torchloom.interpreter.loops import load, shape_of

_ROWS = 1 << 14  # Iterations that run at once. This bounds the memory.


@executes("tensor.empty")
def empty(frame: Frame, op: Operation, *sizes: Array) -> Shaped:
    return Shaped(
        np.broadcast_to(np.zeros((), dtype_of(op.results[0].type).numpy), shape_of(op, *sizes))
    )


@executes("linalg.fill")
def fill(frame: Frame, op: Operation, value: Array, like: Shaped) -> Shaped:
    return Shaped(np.broadcast_to(value.reshape(()), like.data.shape))


@executes("loom.prepared")
def prepared(frame: Frame, op: Operation) -> Shaped:
    return Shaped(frame.interpreter.prepared[integer_property(op, "position")])


@executes("tensor.concat")
def concat(frame: Frame, op: Operation, *pieces: Shaped) -> Shaped:
    return Shaped(np.concatenate([piece.data for piece in pieces], integer_property(op, "dim")))


@executes("linalg.index")
def index(frame: Frame, op: Operation) -> Any:
    return frame["loop", integer_property(op, "dim")]


def _extents(op: GenericOp, operands: tuple[Any, ...]) -> list[int]:
    found: dict[AffineExpr, int] = {}
    for x, access in zip(operands, op.indexing_maps):
        for result, size in zip(access.data.results, x.data.shape if isinstance(x, Shaped) else ()):
            if result.used_dims() and found.setdefault(result, size) != size:
                raise InterpreterError(
                    op, f"has a loop {result} of both {found[result]} and {size}"
                )
    return [found[AffineExpr.dimension(n)] for n in range(len(op.iterator_types))]


@executes("linalg.generic")
def generic(frame: Frame, op: GenericOp, *operands: Any) -> list[Shaped]:
    """Runs many iterations of the parallel loops at once, and the reduced loops step by step."""
    extents, reduced, block = _extents(op, operands), reduced_loops(op), op.body.block
    parallel = [loop for loop in range(len(extents)) if loop not in reduced]
    inputs = operands[: len(op.inputs)]
    outputs = [Shaped(x.data.copy()) for x in operands[len(op.inputs) :]]
    maps = [access.data.results for access in op.indexing_maps]
    count = math.prod(extents[loop] for loop in parallel)

    def at(access: Any, loops: dict[int, Array]) -> list[Array]:
        position: Any = apply_map(access, loops)  # type: ignore[arg-type]
        return [np.reshape(i, (-1, 1)) for i in position]

    for start in range(0, count, _ROWS):
        numbers = np.arange(start, min(start + _ROWS, count))
        rows = frame.child(np.zeros(len(numbers), np.int64))
        position = np.unravel_index(numbers, [extents[loop] for loop in parallel] or [1])
        loops = {loop: i[:, None] for loop, i in zip(parallel, position)}
        targets = [at(access, loops) for access in maps[len(inputs) :]]
        state = [load(rows, op, x, *target) for x, target in zip(outputs, targets)]
        for iteration in itertools.product(*(range(extents[loop]) for loop in reduced)):
            loops |= {loop: np.full((1, 1), k) for loop, k in zip(reduced, iteration)}
            rows.values |= {("loop", loop): i for loop, i in loops.items()}
            elements = [
                load(rows, op, x, *at(access, loops))
                if isinstance(x, Shaped) and element.first_use
                else x
                for x, access, element in zip(inputs, maps, block.args)
            ]
            state = rows.run(block, elements + state)
        for x, target, value in zip(outputs, targets, state):
            x.data[tuple(target)] = value if target else value.item()
    return outputs


@executes("loom.convolution")
def convolution(
    frame: Frame, op: ConvolutionOp, x: Shaped, weights: Shaped, *others: Shaped
) -> Shaped:
    """One matrix product for each tap.

    Expanded to loops, a network would take minutes to interpret.
    """
    split, windows, sizes = op.channel_dim, op.windows, others[-1].data.shape
    margins = [(0, 0)] * (split + 1) + [(axis.padding, axis.padding) for axis in windows]
    total = np.zeros(sizes, others[-1].data.dtype)
    source = x.data.view(f"u{x.data.itemsize}") if op.unsigned else x.data
    padded: Any = np.pad(source.astype(total.dtype), margins)
    by_tap: Any = weights.data.astype(total.dtype)[..., *[None] * bool(op.unpacked)]
    if op.depth > 1:
        *outer, runs, block, depth = by_tap.shape
        by_tap = by_tap.swapaxes(-1, -2).reshape(*outer, runs * depth, block)
    for taps in itertools.product(*(range(axis.taps) for axis in windows)):
        starts = (k * axis.dilation for k, axis in zip(taps, windows))
        picks = (slice(s, s + sizes[a.dim] * a.stride, a.stride) for s, a in zip(starts, windows))
        pixels = padded[..., *picks]
        if op.depthwise:
            total += pixels * by_tap[taps].reshape(-1, *[1] * len(windows))
            continue
        packed = by_tap[..., *taps, :, :].swapaxes(-1, -2)
        *batch, groups, blocks, block, channels = packed.shape
        filters = packed.reshape(*batch, groups, blocks * block, channels)[
            ..., : sizes[split] // groups, :
        ]
        columns = pixels.reshape(*sizes[:split], groups, channels, math.prod(sizes[split + 1 :]))
        total += (filters @ columns).reshape(sizes)
    return Shaped(total)
