"""Two products whose middle overflows the cache run as one chain, wherever that is right."""

import re

import pytest
import torch.nn.functional as F
from harness import assert_same, case, checked, randn, with_holes
from torch.export import Dim

import torchloom

attention = F.scaled_dot_product_attention
Q, K, V = (randn(1, 4, 250, 16, seed=seed) for seed in range(3))
ROWS, WIDE, NARROW = randn(6200, 8), randn(128, 8), randn(8, 128) / 8
MASK, BIAS = randn(250, 250) > 0, randn(4, 1, 250)
MASK[7] = False


def layers(x):
    return F.linear(F.gelu(F.linear(x, WIDE)), NARROW) + x


def by_hand(q, k, v):
    return (q @ k.mT / 4 + BIAS).softmax(-1) @ v


def of_length(queries, keys):
    return randn(1, 4, queries, 16), randn(1, 4, keys, 16, seed=1), randn(1, 4, keys, 16, seed=2)


NATIVE = {"backends": ("native",)}
CHAINED = {
    "attention": case(attention, Q, K, V),
    "causal": case(lambda q, k, v: attention(q, k, v, is_causal=True), Q, K, V, **NATIVE),
    "masked": case(lambda q, k, v: attention(q, k, v, MASK), Q, K, V, **NATIVE),
    "bfloat16": case(attention, Q.bfloat16(), K.bfloat16(), V.bfloat16(), **NATIVE),
    "by_hand": case(by_hand, with_holes(Q), K, V, **NATIVE),
    "any_length": case(
        attention,
        *of_length(20, 30),
        dynamic=({2: Dim.DYNAMIC},) * 3,
        also=(of_length(2, 3), of_length(301, 1000), of_length(3, 0), of_length(0, 3)),
        **NATIVE,
    ),
    "layers": case(layers, ROWS, **NATIVE),
}
APART = {
    "softmax_over_queries": case(lambda q, k, v: (q @ k.mT).softmax(-2) @ v, Q, K, V, **NATIVE),
    "transposed_scores": case(lambda q, k, v: (q @ k.mT).relu().mT @ v, Q, K, V, **NATIVE),
    "scores_as_weights": case(lambda q, k, v: v.mT @ (q @ k.mT), Q, K, V, **NATIVE),
    "returned_scores": case(lambda q, k, v: ((s := q @ k.mT), s @ v), Q, K, V, **NATIVE),
    "shifted_rows": case(lambda q, k, v: (q @ k.mT).roll(1, 2) @ v, Q, K, V, **NATIVE),
    "two_readers": case(lambda q, k, v: (s := q @ k.mT) @ v + s @ k, Q, K, V, **NATIVE),
    "few_rows": case(layers, ROWS[:100], **NATIVE),
}
test_results = checked(CHAINED | APART)


def plans_for(example):
    return torchloom.lower(
        example.function, example.inputs, dynamic_shapes=example.dynamic, to="plans"
    )


@pytest.mark.parametrize("name", CHAINED | APART)
def test_which_are_chains(name):
    assert plans_for((CHAINED | APART)[name]).count("starts_chain") == (name in CHAINED)


def test_scores_are_never_stored_whole():
    loops = torchloom.lower(attention, (Q, K, V), to="loops")
    sizes = map(int, re.findall(r"memref<(\d+)xf32>", loops))
    assert max(sizes) < 250 * 250


@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("softmax_over_queries", "reads other pixels"),
        ("shifted_rows", "reads other pixels"),
        ("returned_scores", "must end in one product"),
        ("two_readers", "must end in one product"),
    ],
)
def test_a_chain_that_would_be_wrong_is_refused(name, message, tmp_path):
    edited = plans_for(APART[name]).replace("direct<", "direct<starts_chain = true, ", 1)
    (path := tmp_path / "edited.mlir").write_text(edited)
    with pytest.raises(torchloom.CompileError, match=message):
        torchloom.compile(path)


def test_tuning_keeps_a_chain():
    def function(q, k, v):
        return F.avg_pool2d(attention(q, k, v), 3, 1)

    assert_same(torchloom.compile(function, (Q, K, V), tune=0.5)(Q, K, V), function(Q, K, V))
