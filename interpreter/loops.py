"""Control flow and memory: the scf, func, cf and memref ops, and the vector ops on memory."""

import math
from typing import Any

import numpy as np
from xdsl.dialects.builtin import UnitAttr
from xdsl.ir import Operation

from torchloom.base.errors import InputError
from torchloom.dialects.builtin_types import array_of, dtype_of, lanes_of, sizes_of
from torchloom.dialects.locations import assertion_message
from torchloom.dialects.loom import BLOCK, THREAD
from torchloom.interpreter.core import (
    Array,
    Frame,
    InterpreterError,
    Shaped,
    check_bounds,
    executes,
)
from torchloom.runtime.memory import aligned_bytes

# How many rows run at once, which bounds the memory. An iteration that allocates is a whole tile,
# so fewer of those run.
_ROWS = 1 << 14
_ALLOCATING_ROWS = 32


def _merged(frame: Frame, old: Array, rows: Array, new: Array) -> Array:
    merged = np.broadcast_to(old, (frame.rows, max(old.shape[1], new.shape[1]))).copy()
    merged[rows] = new
    return merged


@executes("scf.if")
def branch(frame: Frame, op: Operation, condition: Array) -> list[Any]:
    if condition.all() or not condition.any():
        region = op.regions[0 if condition.all() else 1]
        return frame.run(region.block) if region.blocks else []
    sides = []
    for region, rows in zip(op.regions, (np.flatnonzero(condition), np.flatnonzero(~condition))):
        sides.append((rows, frame.child(rows).run(region.block) if region.blocks else []))
    results = [np.zeros((1, 1), value.dtype) for value in sides[0][1]]
    for rows, values in sides:
        results = [_merged(frame, old, rows, new) for old, new in zip(results, values)]
    return results


def _iteration_counts(op: Operation, low: Array, high: Array, step: Array) -> Array:
    if step.min() <= 0:
        raise InterpreterError(op, "has a step that is not positive")
    counts: Array = np.maximum(-((low - high) // step), 0)
    return counts


@executes("scf.for")
def sequential(
    frame: Frame, op: Operation, low: Array, high: Array, step: Array, *initial: Any
) -> list[Any]:
    body, carried, counts = (
        op.regions[0].block,
        list(initial),
        _iteration_counts(op, low, high, step),
    )
    for iteration in range(counts.min()):
        carried = frame.run(body, [low + iteration * step, *carried])
    for iteration in range(counts.min(), counts.max()):
        active = frame.child(rows := np.flatnonzero(counts > iteration))
        results = active.run(
            body, [active.select_rows(x) for x in (low + iteration * step, *carried)]
        )
        carried = [_merged(frame, old, rows, new) for old, new in zip(carried, results)]
    return carried


@executes("scf.while")
def repeat(frame: Frame, op: Operation, *initial: Any) -> list[Any]:
    before, after = (region.block for region in op.regions)
    goes_on, *results = frame.run(before, initial)
    while goes_on.all():
        goes_on, *results = frame.run(before, frame.run(after, results))
    while goes_on.any():
        active = frame.child(rows := np.flatnonzero(goes_on))
        following = active.run(before, active.run(after, list(map(active.select_rows, results))))
        pairs = zip((goes_on, *results), following)
        goes_on, *results = (_merged(frame, old, rows, new) for old, new in pairs)
    return results


@executes("scf.parallel")
def parallel(frame: Frame, op: Operation, *bounds: Array) -> list[Any]:
    if len(bounds) != 3:
        raise InterpreterError(op, "must have one variable and no reductions")
    low, _, step = bounds
    counts = np.broadcast_to(_iteration_counts(op, *bounds)[:, 0], frame.rows)
    ends = np.cumsum(counts)
    chunk = _ALLOCATING_ROWS if any(inner.name == "memref.alloc" for inner in op.walk()) else _ROWS
    for start in range(0, ends[-1], chunk):
        numbers = np.arange(start, min(start + chunk, ends[-1]))
        inner = frame.child(origin := np.searchsorted(ends, numbers, side="right"))
        iteration = (numbers - (ends - counts)[origin])[:, None]
        inner.run(
            op.regions[0].block, [inner.select_rows(low) + iteration * inner.select_rows(step)]
        )
    return []


@executes("scf.execute_region")
def region(frame: Frame, op: Operation) -> list[Any]:
    return frame.run(op.regions[0].block)


@executes("func.call")
def call(frame: Frame, op: Any, *arguments: Any) -> list[Any]:
    callee = frame.interpreter.symbols[op.callee.string_value()]
    return Frame(frame.interpreter, frame.rows).run(callee.body.block, arguments)


@executes("cf.assert")
def check(frame: Frame, op: Any, holds: Array) -> list[Any]:
    if not holds.all():
        raise InputError(assertion_message(op))
    return []


def shape_of(op: Operation, *dynamic: Array) -> list[int]:
    """The shape of an op's result, which all rows must agree on."""
    if any(size.min() != size.max() or size.min() < 0 for size in dynamic):
        raise InterpreterError(op, "has a size that is negative, or differs between iterations")
    sizes = (int(size.min()) for size in dynamic)
    return [next(sizes) if size is None else size for size in sizes_of(op.results[0].type)]


def uninitialized(op: Operation, shape: list[int]) -> Array:
    """Memory with all bits set, which is NaN as a float, so that a read before a write shows."""
    dtype = dtype_of(op.results[0].type)
    memory = aligned_bytes(math.prod(shape) * dtype.size)
    memory.fill(1 if dtype.kind == "bool" else 0xFF)
    return memory.view(dtype.numpy).reshape(shape)


@executes("memref.alloc")
def allocate(frame: Frame, op: Operation, *sizes: Array) -> Shaped:
    shape = shape_of(op, *sizes)
    if frame.rows == 1:
        return Shaped(uninitialized(op, shape))
    size = math.prod(shape)
    return Shaped(
        uninitialized(op, [frame.rows * size]), np.arange(frame.rows)[:, None] * size, size
    )


@executes("memref.dealloc")
def deallocate(frame: Frame, op: Operation, buffer: Shaped) -> list[Any]:
    buffer.data.reshape(-1).view(np.uint8).fill(0xFF)
    return []


@executes("memref.get_global")
def get_global(frame: Frame, op: Any) -> Shaped:
    name, prepared = op.name_.string_value(), frame.interpreter.prepared
    if not isinstance(value := frame.interpreter.symbols[name].initial_value, UnitAttr):
        return Shaped(array_of(value))
    if name not in prepared:
        prepared[name] = uninitialized(op, shape_of(op))
    return Shaped(prepared[name])


@executes("memref.reinterpret_cast")
def flatten(frame: Frame, op: Any, buffer: Shaped, *sizes: Array) -> Shaped:
    data = buffer.data
    extent = data.size and 1 + sum((n - 1) * step for n, step in zip(data.shape, _strides(data)))
    if shape_of(op, *sizes) != [extent]:
        raise InterpreterError(op, "may only flatten")
    return Shaped(np.lib.stride_tricks.as_strided(data, [extent], [data.itemsize]))


def _strides(data: Array) -> list[int]:
    """In elements. NumPy's are arbitrary along an axis of size 1, and in an empty array."""
    strides, extent = [], 1
    for size, step in zip(data.shape[::-1], data.strides[::-1]):
        strides.append(step // data.itemsize if size > 1 and data.size else extent)
        extent = strides[-1] * size
    return strides[::-1]


@executes("memref.extract_strided_metadata")
def strided_metadata(frame: Frame, op: Operation, buffer: Shaped) -> list[Any]:
    numbers = (0, *buffer.data.shape, *_strides(buffer.data))
    return [buffer, *(np.full((1, 1), number, np.int64) for number in numbers)]


@executes("memref.view")
def view(frame: Frame, op: Operation, buffer: Shaped, shift: Array, *sizes: Array) -> Shaped:
    dtype, shape = dtype_of(op.results[0].type), shape_of(op, *sizes)
    check_bounds(op, shift, buffer.data.size, size := math.prod(shape) * dtype.size)
    return Shaped(buffer.data[shift.item() :][:size].view(dtype.numpy).reshape(shape))


@executes("memref.dim", "tensor.dim")
def dimension(frame: Frame, op: Operation, x: Shaped, axis: Array) -> Array:
    check_bounds(op, axis, x.data.ndim)
    return np.array(x.data.shape, np.int64)[axis]


def _positions(op: Operation, buffer: Shaped, index: tuple[Array, ...], lanes: int = 1) -> Array:
    """Where in the flattened data each row's lanes are."""
    shape = buffer.data.shape if buffer.base is None else (buffer.size,)
    position = np.zeros((1, 1), np.int64)
    for axis, (i, size) in enumerate(zip(index, shape, strict=True)):
        check_bounds(op, i, size, lanes if axis == len(shape) - 1 else 1)
        position = position * size + i
    position = position if buffer.base is None else position + buffer.base
    return position + np.arange(lanes) if lanes > 1 else position


@executes("memref.load", "vector.load", "tensor.extract")
def load(frame: Frame, op: Operation, buffer: Shaped, *index: Array) -> Array:
    lanes = lanes_of(op.results[0].type) if op.name == "vector.load" else 1
    positions = _positions(op, buffer, index, lanes)
    # A broadcast tensor has no flat form, and taking from it would first copy all of it.
    data = buffer.data
    return data.take(positions) if data.flags.c_contiguous else data[tuple(index)]


@executes("memref.store", "vector.store")
def store(frame: Frame, op: Operation, x: Array, buffer: Shaped, *index: Array) -> list[Any]:
    if not buffer.data.flags.writeable:
        raise InterpreterError(op, "writes to an input or a constant")
    positions, x = np.broadcast_arrays(
        _positions(op, buffer, index, lanes_of(op.operands[0].type)), x
    )
    buffer.data.reshape(-1)[positions] = x
    return []


@executes("loom.atomic")
def atomic(frame: Frame, op: Any, x: Array, buffer: Shaped, index: Array) -> list[Any]:
    if not buffer.data.flags.writeable:
        raise InterpreterError(op, "writes to an input or a constant")
    combine = {"sum": np.add, "max": np.maximum, "min": np.minimum}[op.combiner.data]
    positions, x = (
        np.broadcast_to(y, (frame.rows, 1)) for y in (_positions(op, buffer, (index,)), x)
    )
    combine.at(buffer.data.reshape(-1), positions, x)
    return []


@executes("loom.exchange")
def exchange(frame: Frame, op: Any, x: Array) -> Array:
    """The rows are whole blocks of threads, unless some have gone another way."""
    loop, around = op.parent_op(), op.parent_op().parent_op()
    size = getattr(getattr(around.attributes.get(BLOCK), "value", None), "data", 0)
    if THREAD not in loop.attributes or size <= op.distance.value.data or frame.rows % size:
        raise InterpreterError(op, "must be run by all threads of a block")
    return x if len(x) == 1 else x[np.arange(len(x)) ^ op.distance.value.data]


@executes("memref.prefetch")
def prefetch(frame: Frame, op: Operation, buffer: Shaped, *index: Array) -> list[Any]:
    return []


@executes("vector.gather")
def gather(frame: Frame, op: Operation, buffer: Shaped, start: Array, *operands: Array) -> Array:
    offsets, mask, otherwise = operands
    if not mask.any():
        return otherwise
    return np.where(
        mask,
        buffer.data.take(_positions(op, buffer, (np.where(mask, start + offsets, 0),))),
        otherwise,
    )


@executes("loom.gather_runs")
def gather_runs(frame: Frame, op: Operation, buffer: Shaped, start: Array, offsets: Array) -> Array:
    run = np.arange(lanes_of(op.results[0].type) // (lanes := lanes_of(op.operands[2].type)))
    first = np.broadcast_to(start + offsets, (max(len(start), len(offsets)), lanes))
    index = (first[..., None] + run).reshape(len(first), -1)
    return buffer.data.take(_positions(op, buffer, (index,)))
