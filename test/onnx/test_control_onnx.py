"""If, Loop, Scan and sequences, against ONNX Runtime."""

import numpy as np
import pytest
from onnx_harness import assert_close, check, compiled, parsed, random, run

import torchloom


def ints(*values):
    return np.array(values, np.int64)


YES, NO = np.array(True), np.array(False)
NUMBERS = {"zero": np.array(0), "one": np.array(1), "last": np.array(-1)}
VECTORS = {"v0": ints(0), "v1": ints(1), "v2": ints(2)}


def model(signature, body, outputs="y", opset=19, **weights):
    named = {n: x for n, x in (NUMBERS | VECTORS).items() if n in body}
    return parsed(f"({signature}) => ({outputs}) {{ {body} }}", opset, **named, **weights)


def branch(then, otherwise, condition="c", result="y"):
    """The sides compute `a` and `b`."""
    return f"""{result} = If({condition}) <
        then_branch = yes () => (a) {{ {then} }}, else_branch = no () => (b) {{ {otherwise} }}>"""


def loop(operands, carried, results, body, outputs="y"):
    """It goes on, unless `body` computes `d`."""
    body += "" if "d = " in body else " d = Identity(c)"
    return f"""{outputs} = Loop({operands}) <
        body = step (int64 i, bool c, {carried}) => (bool d, {results}) {{ {body} }}>"""


def counts(x, *numbers):
    return [[x, np.array(n)] for n in numbers]


def both(x):
    return [[x, YES], [x, NO]]


ROWS = [[random(n, 3)] for n in (4, 1, 0)]
SQUEEZED = "s = Shape<end=1>(x) c = Equal(s, v1) " + branch(
    "a = Squeeze(x, v0)", "b = Identity(x)", result="q"
)
GROWN = "e = SequenceEmpty() " + loop(
    "n, , e",
    "s",
    "t",
    "u = Unsqueeze(i, v0) k = Add(u, v1) p = Slice(x, v0, k, v1) t = SequenceInsert(s, p)",
    outputs="q",
)
SUMS = "body = step (float[3] s, float[3] e) => (t, o) { t = Add(s, e) o = Mul(t, e) }"

CASES = {
    "branch": (
        model("float[2,3] x, bool c", branch("a = Relu(x)", "n = Neg(x) b = Exp(n)")),
        *both(random(2, 3)),
    ),
    "branch_of_other_sizes": (
        model("float[N,3] x, bool c", branch("a = Concat<axis=1>(x, x)", "b = Slice(x, v0, v1)")),
        *both(random(2, 3)),
        [random(0, 3), NO],
    ),
    "branch_guards_an_empty_tensor": (
        model(
            "float[N,3] x",
            "n = Size(x) c = Equal(n, zero) "
            + branch("a = Constant<value_floats=[7.0]>()", "b = Gather(x, last)"),
        ),
        *ROWS,
    ),
    "branch_on_values": (
        model(
            "float[N] x",
            "s = ReduceSum(x) z = CastLike(zero, s) c = Less(s, z) "
            + branch("a = NonZero(x)", "r = Relu(x) b = NonZero(r)"),
        ),
        [np.float32([1, -3, 0])],
        [np.float32([4, -3, 0, 1])],
    ),
    "ranks_that_differ_for_a_while": (
        model("float[N,3] x", SQUEEZED + " e = Exp(q) m = Mul(e, q) y = Add(m, x)"),
        *ROWS,
    ),
    "counted": (
        model(
            "float[2,3] x, int64 n", loop("n, , x", "v", "w", "f = CastLike(i, v) w = Add(v, f)")
        ),
        *counts(random(2, 3), 3, 1, 0, -2),
    ),
    "while": (
        model(
            "float x, bool go",
            loop(", go, x", "v", "w, o", "w = Add(v, v) d = Less(w, top) o = Neg(w)", "y, z"),
            "y, z",
            top=np.float32(100),
        ),
        [np.array(3, np.float32), YES],
        [np.array(300, np.float32), YES],
    ),
    "stops_early": (
        model("float[2] x, int64 n", loop("n, , x", "v", "w", "w = Exp(v) d = Less(i, one)")),
        *counts(random(2), 5, 1),
    ),
    "grows": (
        model(
            "float[N,3] x, int64 n",
            loop("n, , x", "v", "w", "r = Gather(v, v0) e = Neg(r) w = Concat<axis=0>(e, v)"),
        ),
        *counts(random(2, 3), 3, 0),
    ),
    "grows_from_nothing": (
        model(
            "float[1,3] x, int64 n",
            loop(
                "n, , nothing",
                "v",
                "w",
                "k = Equal(i, zero) "
                + branch("a = Identity(x)", "g = Gather(v, v0) b = Sin(g)", "k", "r")
                + " w = Concat<axis=0>(r, v)",
            ),
            nothing=random(0, 3),
        ),
        *counts(random(1, 3), 3, 0),
    ),
    "first_iteration_broadcasts": (
        model(
            "float[3] x, int64 n", loop("n, , start", "v", "w", "w = Add(v, x)"), start=random(1)
        ),
        *counts(random(3), 3, 1, 0),
    ),
    "swaps": (
        model(
            "float[2] x, int64 n",
            "e = Concat<axis=0>(x, x) "
            + loop("n, , x, e", "p, q", "r, s", "r = Identity(q) s = Neg(p)", "y, z"),
            "y, z",
        ),
        *counts(random(2), 3, 2, 0),
    ),
    "stacks": (
        model(
            "float[2,3] x, int64 n",
            loop("n, , x", "float[2,3] v", "w, float[2,3] o", "w = Sin(v) o = Neg(w)", "y, z"),
            "y, z",
        ),
        *counts(random(2, 3), 3, 0),
    ),
    "nested": (
        model(
            "float[2] x, int64 n",
            loop(
                "n, , x",
                "v",
                "w",
                """w = Loop(i, , v) <body = inner (int64 j, bool k, p) => (bool l, q) {
                    l = Identity(k) f = CastLike(j, p) m = Mul(x, f) q = Add(p, m) }>""",
            ),
        ),
        *counts(random(2), 4, 0),
    ),
    "scan": (
        model(
            "float[3] x, float[N,3] xs", f"y, z = Scan(x, xs) <num_scan_inputs=1, {SUMS}>", "y, z"
        ),
        [random(3), random(5, 3)],
        [random(3), random(1, 3)],
    ),
    "scan_backward_along_columns": (
        model(
            "float[3] x, float[3,4] xs",
            f"""y, z = Scan(x, xs) <num_scan_inputs=1, scan_input_axes=[-1], scan_output_axes=[1],
                scan_input_directions=[1], scan_output_directions=[1], {SUMS}>""",
            "y, z",
        ),
        [random(3), random(3, 4)],
    ),
    "scan_of_opset_8": (
        model(
            "int64[2] lengths, float[2,3] x, float[2,4,3] xs",
            f"y, z = Scan(lengths, x, xs) <num_scan_inputs=1, directions=[1], {SUMS}>",
            "y, z",
            opset=8,
        ),
        [ints(4, 2), random(2, 3), random(2, 4, 3)],
    ),
    "static_sequence": (
        model(
            "float[2,3] x",
            """e = SequenceEmpty() f = SequenceInsert(e, x) n = Neg(x)
            g = SequenceInsert(f, n, zero)
            r = Relu(x) h = SequenceInsert(g, r, last) k = SequenceErase(h) z = SequenceLength(k)
            y = ConcatFromSequence<axis=-1, new_axis=1>(k) w = SequenceAt(h, last)""",
            "y, z, w",
        ),
        [random(2, 3)],
    ),
    "positions_from_data": (
        model(
            "float[2,3] x, int64 n",
            """t = Transpose(x) h = Slice(x, v0, v1) s = SequenceConstruct(x, t, h)
            y = SequenceAt(s, n) e = SequenceErase(s, n) z = SequenceAt(e, one) m = Neg(t)
            g = SequenceInsert(s, m, n) w = SequenceAt(g, one)""",
            "y, z, w",
        ),
        *counts(random(2, 3), 0, 1, 2, -1, -3),
    ),
    "sequence_grows_in_a_loop": (
        model(
            "float[2,5,2] x, int64 n",
            GROWN + " y = ConcatFromSequence<axis=1>(q) z = SequenceAt(q, last)"
            " w = SequenceLength(q)",
            "y, z, w",
        ),
        *counts(random(2, 5, 2), 4, 1),
    ),
    "sequence_of_equal_shapes": (
        model(
            "float[N,3] x, int64 n",
            "e = SequenceConstruct(x) "
            + loop(
                "n, , e", "s", "t", "p = SequenceAt(s, i) r = Cos(p) t = SequenceInsert(s, r)", "q"
            )
            + " y = ConcatFromSequence<axis=1>(q) z = ConcatFromSequence<axis=1, new_axis=1>(q)",
            "y, z",
        ),
        *counts(random(2, 3), 3, 0),
    ),
    "sequence_keeps_its_length": (
        model(
            "float[2] x, int64 n",
            "e = SequenceConstruct(x, x) "
            + loop(
                "n, , e",
                "s",
                "t",
                """p = SequenceAt(s, zero) r = Concat<axis=0>(p, x) u = SequenceErase(s, zero)
                t = SequenceInsert(u, r)""",
                "q",
            )
            + " y = ConcatFromSequence<axis=0>(q)",
        ),
        *counts(random(2), 3, 0),
    ),
    "sequence_from_a_branch": (
        model(
            "float[2,3] x, bool c",
            branch("a = SequenceConstruct(x, x)", "b = SequenceEmpty()", result="s")
            + " t = Transpose(x) u = SequenceInsert(s, t) y = SequenceAt(u, zero)",
        ),
        *both(random(2, 3)),
    ),
    "unbind": (
        model(
            "float[2,N,3] x",
            """s = SplitToSequence<axis=1, keepdims=0>(x, one) y = SequenceAt(s, last)
            z = ConcatFromSequence<axis=0>(s) k = SplitToSequence(x) w = SequenceAt(k, one)""",
            "y, z, w",
        ),
        [random(2, 4, 3)],
        [random(2, 1, 3)],
    ),
    "chunks": (
        model(
            "float[2,N,3] x, int64 n",
            "s = SplitToSequence<axis=1>(x, n) y = SequenceAt(s, last) z = SequenceLength(s)",
            "y, z",
        ),
        *counts(random(2, 7, 3), 3, 1, 7, 9),
    ),
    "lengths": (
        model(
            "float[2,7] x, int64[N] n",
            """s = SplitToSequence<axis=1>(x, n) y = SequenceAt(s, one) e = SequenceErase(s, zero)
            z = ConcatFromSequence<axis=1>(e) k = SplitToSequence<axis=1>(x, two)
            w = SequenceAt(k, last)""",
            "y, z, w",
            two=ints(3, 4),
        ),
        *counts(random(2, 7), [2, 5], [1, 3, 0, 3], [0, 0, 7, 0]),
    ),
}


@pytest.mark.parametrize("name", CASES)
def test_against_onnx_runtime(name):
    check(*CASES[name])


@pytest.mark.parametrize("name", ["branch", "counted", "scan_backward_along_columns"])
def test_static_sizes_stay_static(name):
    assert "?" not in repr(compiled(CASES[name][0], backend="interpreter"))


def test_a_scan_of_nothing_gives_its_initial_state():
    program, x = compiled(CASES["scan"][0]), random(3)
    assert_close(run(program, [x, random(0, 3)]), [x, random(0, 3)])


def test_a_rank_that_a_node_refuses_is_checked():
    graph = model("float[N,3] x", SQUEEZED + " y = Transpose<perm=[1,0]>(q)")
    program = check(graph, [random(4, 3)], backend="interpreter")
    with pytest.raises(torchloom.InputError, match=r"gives float32\[3\] or float32\[\?, 3\], but"):
        program(random(1, 3))


REFUSED = {
    "an output must have one rank": model("float[N,3] x", SQUEEZED + " y = Neg(q)"),
    "ranks and types must not vary": model(
        "float[2] x, bool c", branch("a = Neg(x)", "b = Shape(x)")
    ),
    "must not vary, but are": model(
        "float[2] x, int64 n", loop("n, , x", "v", "w", "w = Unsqueeze(v, v0)")
    ),
    "a sequence cannot be an output": model("float[2] x", "y = SplitToSequence(x)"),
    "must be a tensor, not a sequence": model("float[2] x", "s = SplitToSequence(x) y = Neg(s)"),
    "must be a sequence": model("float[2] x", "y = SequenceLength(x)"),
    "the position is outside": model("float[1] x", "s = SplitToSequence(x) y = SequenceAt(s, one)"),
    "must have 3 inputs": model("float[2] x, int64 n", loop("n, , x", "v, u", "w", "w = Neg(v)")),
}


@pytest.mark.parametrize("message", REFUSED)
def test_refused(message):
    with pytest.raises(torchloom.CompileError, match=message):
        compiled(REFUSED[message])


RAGGED = loop("n, , x", "v", "w, o", "w = Concat<axis=0>(v, v) o = Neg(v)", "y, z")
FAILING = {
    "the position is outside": (CASES["positions_from_data"][0], random(2, 3), np.array(3)),
    "the sequence is empty": (CASES["sequence_grows_in_a_loop"][0], random(2, 5, 2), np.array(0)),
    "add up to 7": (CASES["lengths"][0], random(2, 7), ints(9, -2)),
    "the same shape in every": (
        model("float[2] x, int64 n", RAGGED, "y, z"),
        random(2),
        np.array(2),
    ),
    "differ in the size of axis 1": (
        model("float[2,5] x, int64 n", GROWN + " y = ConcatFromSequence<axis=0>(q)"),
        random(2, 5),
        np.array(2),
    ),
}


@pytest.mark.parametrize("message", FAILING)
def test_failing_calls(message):
    graph, *inputs = FAILING[message]
    with pytest.raises(torchloom.InputError, match=message):
        compiled(graph, backend="interpreter")(*inputs)
