"""Branches and loops over ONNX's values. Those of the IR carry only tensors of fixed ranks."""

from collections.abc import Callable, Sequence
from typing import Any

from torchloom.passes.onnx.ops import OnnxOps, Tensor
from torchloom.passes.onnx.values import Carriage, Either, Value
from torchloom.shape_lib.meta import ShapeError, TensorMeta, require
from torchloom.shape_lib.symbolic import (
    Dim,
    Symbol,
    Truth,
    all_of,
    any_of,
    equal,
    negate,
)

Side = Callable[[], Sequence[Value]]
Step = Callable[[Dim, Sequence[Value]], tuple[Truth, Sequence[Value]]]
"""An iteration, given its number and the carried values. It says whether another may follow."""


def _tried(ops: OnnxOps, build: Side) -> list[Carriage]:
    """What `build` would give."""
    mark = Symbol()
    with ops.trial():
        return [Carriage.of(x).before(mark) for x in build()]


def branched(ops: OnnxOps, condition: Truth, then: Side, otherwise: Side) -> tuple[Any, ...]:
    """The values of the side that `condition` picks. `otherwise` is called twice."""
    if isinstance(condition, bool):
        return tuple(then() if condition else otherwise())
    mark, seconds = Symbol(), _tried(ops, otherwise)
    # Each result has one carriage, or one for each side if their ranks differ.
    results: list[tuple[Carriage, ...]] = []

    def first_side() -> list[Tensor]:
        values = then()
        for x, second in zip(values, seconds):
            first = Carriage.of(x).before(mark)
            results.append(
                (first, second) if first.differs_in_rank(second) else (first.joined(second),)
            )
        return given(0, values)

    def given(side: int, values: Sequence[Value]) -> list[Tensor]:
        return [
            tensor
            for x, carriages in zip(values, results)
            for n, own in enumerate(carriages)
            for tensor in (own.tensors(ops, x) if n == side % len(carriages) else own.zeros(ops))
        ]

    tensors = iter(ops.branch(condition, first_side, lambda: given(1, otherwise())))
    found = [[own.value(tensors) for own in carriages] for carriages in results]
    return tuple(Either(condition, *sides) if sides[1:] else sides[0] for sides in found)


def for_each_rank(
    ops: OnnxOps, inputs: Sequence[Any], convert: Callable[[Sequence[Any]], Sequence[Value]]
) -> Sequence[Any]:
    """Converts a node for each rank that its inputs may have. One that does not suit is checked."""
    split = next((x for x in inputs if isinstance(x, Either)), None)
    if split is None:
        return convert(inputs)

    def side(is_true: bool) -> Side:
        own = [x.on(split.condition, is_true) if isinstance(x, Either) else x for x in inputs]
        return lambda: for_each_rank(ops, own, convert)

    for is_true in (True, False):
        try:
            with ops.trial():
                side(is_true)()
        except ShapeError as error:
            taken = negate(split.condition) if is_true else split.condition
            ops.check(taken, f"a branch before it gives {split}, but {error}")
            return side(not is_true)()
    return branched(ops, split.condition, side(True), side(False))


def _stacked(ops: OnnxOps, stack: Tensor, x: Any) -> Tensor:
    count, *sizes = stack.shape
    require(len(sizes) == x.rank and stack.dtype is x.dtype, "a scan output's type must not vary")
    fits = any_of(equal(count, 0), all_of(*map(equal, sizes, x.shape)))
    ops.check(fits, "a scan output must have the same shape in every iteration")
    return ops("cat", [ops("view", stack, [count, *x.shape]), ops("unsqueeze", x, 0)], 0)


def repeated(
    ops: OnnxOps, most: Dim, condition: Truth, initial: Sequence[Value], step: Step, outputs: int
) -> tuple[Any, ...]:
    """A loop. Of the `outputs` that `step` gives, those after the carried values are stacked."""
    carried, starts = len(initial), all_of(condition, most > 0)
    require(outputs >= carried, f"carries {carried} values, but has only {outputs} outputs")
    if starts is False and outputs == carried:
        return tuple(initial)
    firsts = _tried(ops, lambda: step(0, initial)[1])
    require(all(x.kind is Tensor for x in firsts[carried:]), "a scan output must be a tensor")
    stacks = [x.forms[0].zeros(ops, 0) for x in firsts[carried:]]
    conditions = [condition]

    def stacking(i: Dim, values: Sequence[Any]) -> tuple[Truth, Sequence[Value]]:
        goes_on, results = step(i, values[:carried])
        conditions.append(goes_on)
        grown = (_stacked(ops, stack, x) for stack, x in zip(values[carried:], results[carried:]))
        return goes_on, [*results[:carried], *grown]

    def after_the_first() -> Sequence[Value]:
        goes_on, values = stacking(0, [*initial, *stacks])
        if most == 1:
            return values
        return _looped(ops, most - 1, goes_on, values, lambda i, x: stacking(i + 1, x))

    if starts is False or most == 1 or any(map(_outgrows, initial, firsts)):
        results = branched(ops, starts, after_the_first, lambda: [*initial, *stacks])
    else:
        loose = [_loosened(ops, x, first) for x, first in zip(initial, firsts)]
        results = _looped(ops, most, condition, [*loose, *stacks], stacking)
    if all_of(*conditions) is not True:
        return results
    return *results[:carried], *(ops("view", x, [most, *x.shape[1:]]) for x in results[carried:])


def _outgrows(x: Value, following: Carriage) -> bool:
    """Whether the first iteration may broadcast `x`. It must then be converted by itself."""
    if not isinstance(x, TensorMeta) or following.kind is not Tensor:
        return False
    sizes = following.forms[0].sizes
    return x.rank != len(sizes) or any(a == 1 and b != 1 for a, b in zip(x.dims, sizes))


def _loosened(ops: OnnxOps, x: Value, following: Carriage) -> Value:
    """Hides an empty axis that grows. Later iterations may do what an empty tensor refuses."""
    if not isinstance(x, TensorMeta) or following.kind is not Tensor:
        return x
    sizes = enumerate(zip(x.dims, following.forms[0].sizes))
    return ops.forgetting(x, [axis for axis, (a, b) in sizes if a == 0 and b != 0])


def _looped(
    ops: OnnxOps, most: Dim, condition: Truth, initial: Sequence[Value], step: Step
) -> tuple[Any, ...]:
    mark, carriages = Symbol(), list(map(Carriage.of, initial))

    def as_tensors(values: Sequence[Value]) -> list[Tensor]:
        return [x for own, value in zip(carriages, values) for x in own.tensors(ops, value)]

    def as_values(tensors: Sequence[Tensor]) -> tuple[Value, ...]:
        rest = iter(tensors)
        return tuple(own.value(rest) for own in carriages)

    def body(i: Dim, *tensors: Tensor) -> list[Any]:
        goes_on, following = step(i, as_values(tensors))
        needed[:] = [own.joined(Carriage.of(x).before(mark)) for own, x in zip(needed, following)]
        return [goes_on, *(as_tensors(following) if fits() else tensors)]

    def fits() -> bool:
        return all(map(Carriage.holds, carriages, needed))

    needed = list(carriages)
    # Only the body can tell whether a sequence keeps its length, and its items their sizes.
    while any(own.kind is not Tensor for own in carriages):
        with ops.trial():
            ops.loop(most, condition, as_tensors(initial), body)
        if fits():
            break
        carriages = list(needed)
    return as_values(ops.loop(most, condition, as_tensors(initial), body))
