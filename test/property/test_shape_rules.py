"""The shape rules of resizes and pools against eager, on valid and invalid arguments alike."""

import pytest
import torch
from eager_faults import CorrectedEager
from hypothesis import assume, given
from hypothesis import strategies as st
from torch.utils._pytree import tree_leaves
from trials import seeded

from torchloom.dialects.schemas import SCHEMAS
from torchloom.passes.inference import infer
from torchloom.shape_lib import dtypes
from torchloom.shape_lib.meta import ShapeError, TensorMeta, deferred_requirements
from torchloom.shape_lib.rules.resize import OVERLOADS
from torchloom.shape_lib.symbolic import Symbol, substitute

POOLS = [
    target
    for target, schema in SCHEMAS.items()
    if "_pool" in target and "aten::" in schema.text and not target.endswith("_backward")
]
TARGETS = [*OVERLOADS, *POOLS]


def mostly(usual, odd):
    return st.integers(0, 11).flatmap(lambda n: odd if n == 11 else usual)


def number(least, most):
    return mostly(st.integers(least, most), st.integers(least - 2, least))


def per_axis(rank, entry):
    too_many = rank + 1 if rank > 1 else 3  # Twice as many is how torch-mlir spells ONNX's pools.
    lengths = mostly(st.just(rank), st.sampled_from([0, 1, rank - 1, too_many]))
    return lengths.flatmap(lambda n: st.lists(entry, min_size=n, max_size=n))


@st.composite
def calls(draw):
    """An op's name, its input's shape and dtype, and its other arguments."""
    target = draw(st.sampled_from(TARGETS))
    rank = next(int(letter) for letter in target if letter.isdigit())
    scale = mostly(st.floats(0.2, 3), st.sampled_from([0.0, -1.0, 0.01]))
    by_name = {
        "output_size": per_axis(rank, number(1, 9)),
        "scale_factors": per_axis(rank, scale),
        "kernel_size": per_axis(rank, number(1, 4)),
        "stride": per_axis(rank, number(1, 4)),
        "padding": per_axis(rank, mostly(st.integers(0, 1), st.integers(-1, 3))),
        "dilation": per_axis(rank, number(1, 2)),
        "divisor_override": st.none() | st.integers(-2, 2),
    }
    if target.endswith(".vec"):
        unused = draw(st.sampled_from(["output_size", "scale_factors"]))
        for name in ("output_size", "scale_factors"):
            usual, odd = (st.none(), by_name[name])[:: 1 if name == unused else -1]
            by_name[name] = mostly(usual, odd)
    arguments = [
        draw(by_name.get(p.name, st.booleans() if p.type == "bool" else st.none() | scale))
        for p in SCHEMAS[target].parameters[1:]
    ]
    ranks = [rank + 2, rank + 1] if target in POOLS else [rank + 2]
    length = draw(mostly(st.sampled_from(ranks), st.integers(0, 6)))
    shape = tuple(draw(mostly(st.integers(1, 7), st.just(0))) for _ in range(length))
    dtype = draw(mostly(st.sampled_from(dtypes.FLOATS), st.sampled_from(dtypes.ALL)))
    return target, shape, dtype, arguments


def eager(target, shape, dtype, arguments):
    """The type of each result, or None if the call is refused."""
    name, _, overload = target.partition(".")
    op = getattr(getattr(torch.ops.aten, name), overload or "default")
    try:
        with CorrectedEager():  # As when it is traced, `max_pool1d` then takes integers too.
            results = op(torch.zeros(shape, dtype=getattr(torch, dtype.name)), *arguments)
    except (RuntimeError, IndexError, ValueError):
        return None
    return [
        TensorMeta(tuple(y.shape), dtypes.BY_NAME[str(y.dtype).removeprefix("torch.")])
        for y in tree_leaves(results)
    ]


def inferred(target, shape, dtype, arguments):
    try:
        return tree_leaves(infer(target, TensorMeta(shape, dtype), *arguments))
    except ShapeError:
        return None


def eager_skips_its_checks(call, result):
    """With nothing to compute, eager may return before it looks at the dtype or the sizes."""
    target, shape, dtype, _ = call
    if 0 in (*shape, *result.shape):
        return not dtype.is_float or "adaptive_avg" in target
    return result.shape == shape and not dtype.is_float and "_aa" in target


@seeded(400)
@given(calls())
def test_known_sizes_give_eagers_result_or_refusal(call):
    ours, theirs = inferred(*call), eager(*call)
    assume(ours or not theirs or not eager_skips_its_checks(call, theirs[0]))
    assert ours == theirs


@seeded(150)
@given(calls(), st.sets(st.integers(0, 4)))
def test_unknown_sizes_give_formulas_and_checks_that_agree(call, hidden):
    target, shape, dtype, arguments = call
    sizes = tuple(Symbol() if axis in hidden else size for axis, size in enumerate(shape))
    values = {symbol: size for symbol, size in zip(sizes, shape) if isinstance(symbol, Symbol)}
    with deferred_requirements() as checks:
        results = inferred(target, sizes, dtype, arguments)
    if results and all(substitute(check.condition, values) for check in checks):
        results = [
            TensorMeta(tuple(substitute(size, values) for size in y.shape), y.dtype)
            for y in results
        ]
    else:
        results = None
    assert results == inferred(*call)


@seeded(100)
@given(calls())
def test_unknown_rank_keeps_what_the_arguments_determine(call):
    target, _, dtype, arguments = call
    expected = inferred(*call)
    assume(expected)
    with deferred_requirements():
        results = inferred(target, None, dtype, arguments)
    assert [y.dtype for y in results] == [y.dtype for y in expected]
    if target in POOLS:  # The batch axis is optional, so the rank stays open.
        assert all(y.shape is None for y in results)
    else:
        known = [size if isinstance(size, int) else None for size in results[0].shape]
        assert known == [None, None, *(arguments[0] or [None] * OVERLOADS[target].rank)]


@pytest.mark.parametrize(
    ("target", "arguments", "message"),
    [
        ("upsample_nearest2d", ([0, 3], None, None), r"output_size .* \[0, 3\]"),
        ("upsample_nearest2d.vec", (None, [2.0]), r"scale_factors .* \[2.0\]"),
        ("upsample_nearest2d.vec", (None, [2.0, -1.0]), r"scale_factors .* \[2.0, -1.0\]"),
        ("avg_pool2d", ([2], [0], [0], False, True, None), r"stride .* \[0\]"),
        ("avg_pool2d", ([2], [], [0], False, True, 0), "divisor_override .* 0"),
        ("max_pool2d", ([3], [], [2], [2], False), r"padding .* \[2, 2\]"),
        ("max_pool2d", ([3, 3, 3], [], [0], [1], False), r"kernel_size .* \[3, 3, 3\]"),
        ("adaptive_max_pool2d", ([2, -1],), r"output_size .* \[2, -1\]"),
    ],
)
def test_a_bad_argument_is_named_whatever_the_input(target, arguments, message):
    with pytest.raises(ShapeError, match=message), deferred_requirements():
        infer(target, TensorMeta(None, None), *arguments)
