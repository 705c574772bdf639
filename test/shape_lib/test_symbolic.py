"""Symbolic integers against Python's: simplifying may change a form, but never a value."""

import operator

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from torchloom.shape_lib import symbolic
from torchloom.shape_lib.meta import deferred_requirements, require
from torchloom.shape_lib.symbolic import Node, Symbol, bounds, substitute

seeded = settings(max_examples=400, derandomize=True, database=None, deadline=None)

SIZE, STEP, OFFSET = Symbol("size", 1), Symbol("step", 1, 6), Symbol("offset", None)
INDEX, LANE = Symbol("index", 0, SIZE - 1), Symbol("lane", 0, 7)

# Each op on symbolic integers, and on Python's.
ARITHMETIC = [(op, op) for op in (operator.add, operator.sub, operator.mul)]
ARITHMETIC += [(symbolic.minimum, min), (symbolic.maximum, max)]
ARITHMETIC += [(lambda a, b: symbolic.choose(a < b, a + 1, b), lambda a, b: a + 1 if a < b else b)]
DIVISIONS = [(op, op) for op in (operator.floordiv, operator.mod)]
COMPARISONS = [(op, op) for op in (operator.lt, operator.le, operator.gt, operator.ge)]
COMPARISONS += [(symbolic.equal, operator.eq), (symbolic.within, lambda a, b: 0 <= a < b)]
COMPARISONS += [
    (lambda a, b: symbolic.any_of(a < 0, symbolic.negate(a < b)), lambda a, b: not 0 <= a < b)
]


@st.composite
def assignments(draw):
    size = draw(st.integers(1, 40))
    ranges = {STEP: (1, 6), OFFSET: (-50, 50), INDEX: (0, size - 1), LANE: (0, 7)}
    return {SIZE: size} | {symbol: draw(st.integers(*ends)) for symbol, ends in ranges.items()}


def build(tree, values=None):
    """A tree's symbolic form, or with `values` its value by Python's own arithmetic."""
    if isinstance(tree, tuple):
        (ours, pythons), *operands = tree
        return (pythons if values else ours)(*(build(operand, values) for operand in operands))
    return values.get(tree, tree) if values else tree


def grown(trees):
    divisors = st.sampled_from([1, 2, 3, 4, 8, 12, -1, -3, SIZE, STEP, 2 * SIZE, SIZE + 1, -STEP])
    return st.tuples(st.sampled_from(ARITHMETIC), trees, trees) | st.tuples(
        st.sampled_from(DIVISIONS), trees, divisors
    )


leaves = st.sampled_from([SIZE, STEP, OFFSET, INDEX, LANE]) | st.integers(-9, 9)
trees = st.recursive(leaves, grown, max_leaves=7)


def with_divisors(values):
    size, step = values[SIZE], values[STEP]
    return values | {2 * SIZE: 2 * size, SIZE + 1: size + 1, -STEP: -step}


@seeded
@given(trees, assignments())
def test_values_and_bounds(tree, values):
    expression, expected = build(tree), build(tree, with_divisors(values))
    assert substitute(expression, values) == expected
    low, high = bounds(expression)
    assert low <= expected <= high


@seeded
@given(st.tuples(st.sampled_from(COMPARISONS), trees, trees), assignments())
def test_conditions_whether_decided_early_or_late(tree, values):
    assert substitute(build(tree), values) is build(tree, with_divisors(values))


@seeded
@given(trees, trees, assignments())
def test_substituting_an_expression(tree, replacement, values):
    offset = build(replacement, with_divisors(values))
    expression = substitute(build(tree), {OFFSET: build(replacement)})
    assert substitute(expression, values) == build(tree, with_divisors(values | {OFFSET: offset}))


@seeded
@given(st.sampled_from([0.5, 2.0, 0.3, 1 / 3, 1.75, 0.7]), assignments())
def test_a_scaled_size_rounds_as_a_float_does(scale, values):
    scaled = symbolic.trunc(symbolic.real("mul", SIZE, scale))
    assert substitute(scaled, values) == int(values[SIZE] * scale)


def test_views_cancel_and_indices_are_known_to_be_inside():
    flat = INDEX * 8 + LANE
    assert (flat // 8, flat % 8, flat // 3 * 3 + flat % 3) == (INDEX, LANE, flat)
    assert symbolic.within(flat, SIZE * 8) is True
    assert isinstance(symbolic.within(flat + 1, SIZE * 8), Node)


def test_a_requirement_is_never_dropped():
    with deferred_requirements() as collected:
        require(Symbol() >= 1, "must not be empty")
    assert [message for _, message in collected] == ["must not be empty"]
    with pytest.raises(RuntimeError, match="must not be empty"):
        require(Symbol() >= 1, "must not be empty")


def test_a_question_about_many_joined_lengths_takes_few_steps():
    length = symbolic.total(symbolic.minimum(symbolic.Symbol(), 300) for _ in range(80))
    before = symbolic._never_negative.cache_info().misses
    assert (symbolic.index_below(length) < length) is True
    assert not isinstance(length >= 16, bool)
    assert symbolic._never_negative.cache_info().misses - before < 1000
