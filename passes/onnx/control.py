"""Branches and loops. A subgraph is converted anew for each set of types that it is tried with."""

from collections.abc import Sequence
from functools import partial, reduce
from typing import Any

from xdsl.ir import Region

from torchloom.dialects.torch_values import any_value_of
from torchloom.passes.onnx import converts
from torchloom.passes.onnx.nesting import branched, repeated
from torchloom.passes.onnx.ops import Flag, Ints, OnnxOps, Tensor
from torchloom.passes.onnx.values import Value
from torchloom.passes.onnx.views import padded
from torchloom.shape_lib.dtypes import BOOL, INT64, DType
from torchloom.shape_lib.meta import TensorMeta, require, require_entries, same_size
from torchloom.shape_lib.symbolic import Dim, Truth, maximum, negate, within

_ENDLESS = 2**63 - 1


def _truth(ops: OnnxOps, condition: Value) -> Truth:
    require(isinstance(condition, TensorMeta), "the condition must be a tensor of one rank")
    assert isinstance(condition, TensorMeta)
    condition.require_dtype(BOOL, name="the condition")
    truth: Truth = ops.number(condition)
    return truth


@converts("If")
def branch(ops: OnnxOps, condition: Tensor, /, *, subgraphs: Sequence[Region]) -> tuple[Any, ...]:
    require(len(subgraphs) == 2, "needs else_branch and then_branch")
    is_true = _truth(ops, condition)
    # The second side is converted twice, so let that be the smaller one.
    otherwise, then = (partial(ops.subgraph, x, [], len(ops.wanted)) for x in subgraphs)
    sizes = [sum(1 for _ in x.walk()) for x in subgraphs]
    if sizes[0] > sizes[1]:
        return branched(ops, negate(is_true), otherwise, then)
    return branched(ops, is_true, then, otherwise)


def _body(subgraphs: Sequence[Region]) -> Region:
    require(len(subgraphs) == 1, "needs one body")
    return subgraphs[0]


def _as_input(ops: OnnxOps, body: Region, position: int, number: Any, dtype: DType) -> Tensor:
    """A body may declare its counter and its condition as vectors of one element."""
    declared = [any_value_of(x.type) for block in body.blocks for x in block.args[position:]]
    is_vector = (
        declared and isinstance(declared[0], TensorMeta) and len(declared[0].shape or ()) == 1
    )
    return ops.constant([number] if is_vector else number, dtype)


@converts("Loop")
def loop(
    ops: OnnxOps,
    count: Tensor | None = None,
    condition: Tensor | None = None,
    /,
    *initial: Value,
    subgraphs: Sequence[Region],
) -> tuple[Any, ...]:
    """As in ONNX Runtime, the body's condition counts even if the node is given none."""
    body, outputs = _body(subgraphs), len(ops.wanted)

    def step(i: Dim, values: Sequence[Value]) -> tuple[Truth, Sequence[Value]]:
        head = _as_input(ops, body, 0, i, INT64), _as_input(ops, body, 1, True, BOOL)
        goes_on, *results = ops.subgraph(body, [*head, *values], 1 + outputs)
        return _truth(ops, goes_on), results

    if count:
        count.require_dtype(INT64, name="the trip count")
    most = maximum(ops.number(count), 0) if count else _ENDLESS
    return repeated(
        ops, most, _truth(ops, condition) if condition else True, initial, step, outputs
    )


def _scanned(
    ops: OnnxOps, body: Region, states: Sequence[Tensor], inputs: Sequence[Tensor], outputs: int
) -> tuple[Tensor, ...]:
    """Scans forward along the first axis."""
    lengths = [x.shape[ops.axis(x, 0)] for x in inputs]
    misfit = f"the scanned inputs must be equally long, but have the lengths {lengths}"
    length = reduce(lambda a, b: same_size(a, b, misfit), lengths)

    def step(i: Dim, values: Sequence[Value]) -> tuple[Truth, Sequence[Value]]:
        # Without iterations the body still has to tell the types of its outputs.
        slices = [
            ops.full(x.shape[1:], 0, x.dtype) if length == 0 else ops("select.int", x, 0, i)
            for x in inputs
        ]
        return True, ops.subgraph(body, [*values, *slices], outputs)

    return repeated(ops, length, True, states, step, outputs)


def _directed(ops: OnnxOps, x: Tensor, is_reversed: int) -> Tensor:
    return ops("flip", x, [0]) if is_reversed else x


def _one_each(given: Ints, count: int, name: str) -> Ints:
    require_entries(given or [0] * count, count, name)
    return given or [0] * count


def _scanned_in_batches(
    ops: OnnxOps,
    body: Region,
    lengths: Tensor | None,
    states: Sequence[Tensor],
    inputs: Sequence[Tensor],
    directions: Ints,
) -> tuple[Tensor, ...]:
    """The Scan of opset 8. Axis 0 is a batch, whose members may have their own `lengths`."""
    require(all(x.rank >= 2 for x in inputs), "a scanned input needs a batch and a sequence axis")
    (batch, longest), outputs = inputs[0].shape[:2], len(ops.wanted)
    for x in (*states, *inputs, *filter(None, [lengths])):
        same_size(x.shape[ops.axis(x, 0)], batch, "all inputs must have the same batch size")
    for x in inputs:
        same_size(x.shape[1], longest, "the scanned inputs must be equally long")

    def step(n: Dim, _: Sequence[Value]) -> tuple[Truth, Sequence[Value]]:
        length = ops.number(ops("select.int", lengths, 0, n)) if lengths else longest
        ops.check(within(length, longest + 1), f"sequence_lens must be from 0 to {longest}")
        own = [ops("narrow", ops("select.int", x, 0, n), 0, 0, length) for x in inputs]
        own = list(map(partial(_directed, ops), own, directions))
        results = _scanned(ops, body, [ops("select.int", x, 0, n) for x in states], own, outputs)
        filled = [
            padded(ops, x, [(0, longest - x.shape[0]), *[(0, 0)] * (x.rank - 1)])
            for x in results[len(states) :]
        ]
        return True, [*results[: len(states)], *filled]

    return repeated(ops, batch, True, [], step, outputs)


@converts("Scan")
def scan(
    ops: OnnxOps,
    first: Tensor | None = None,
    /,
    *others: Tensor,
    subgraphs: Sequence[Region],
    num_scan_inputs: int,
    directions: Sequence[Flag] = (),
    scan_input_axes: Ints = (),
    scan_input_directions: Sequence[Flag] = (),
    scan_output_axes: Ints = (),
    scan_output_directions: Sequence[Flag] = (),
) -> tuple[Tensor, ...]:
    body, is_batched, outputs = _body(subgraphs), ops.opset < 9, len(ops.wanted)
    require(is_batched or first is not None, "lacks an input")
    given = list(others) if is_batched or first is None else [first, *others]
    require(0 < num_scan_inputs <= len(given), f"num_scan_inputs must be from 1 to {len(given)}")
    states, inputs = given[:-num_scan_inputs], given[-num_scan_inputs:]
    newer = (scan_input_axes, scan_input_directions, scan_output_axes, scan_output_directions)
    require(not any(newer if is_batched else [directions]), "has an attribute of another opset")
    backward = _one_each(directions or scan_input_directions, len(inputs), "the inputs' directions")
    if is_batched:
        return _scanned_in_batches(ops, body, first, states, inputs, backward)
    axes = _one_each(scan_input_axes, len(inputs), "scan_input_axes")
    moved = (ops("movedim.int", x, ops.axis(x, axis), 0) for x, axis in zip(inputs, axes))
    results = _scanned(ops, body, states, [*map(partial(_directed, ops), moved, backward)], outputs)
    stacks = results[len(states) :]
    backward = _one_each(scan_output_directions, len(stacks), "scan_output_directions")
    axes = _one_each(scan_output_axes, len(stacks), "scan_output_axes")
    return *results[: len(states)], *(
        ops("movedim.int", _directed(ops, x, is_reversed), 0, ops.axis(x, axis))
        for x, is_reversed, axis in zip(stacks, backward, axes)
    )
