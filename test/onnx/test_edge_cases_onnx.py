"""Extreme values, empty axes and empty attributes, against ONNX Runtime."""

import numpy as np
import pytest
from onnx_harness import assert_close, compiled, onnx_runtime, parsed, random, run

INT64_MAX = 2**63 - 1
DTYPES = {
    "float16": "f2",
    "float": "f4",
    "double": "f8",
    "int32": "i4",
    "int64": "i8",
    "uint8": "u1",
}
SPECIAL = [np.nan, np.inf, -np.inf, 0, 0.5, -2.5, 65504, -65504]
REDUCTIONS = ["Sum", "Mean", "Prod", "Max", "Min", "SumSquare", "L1", "L2", "LogSum", "LogSumExp"]


def ints(*values):
    return np.array(values, np.int64)


def model(signature, body, opset=19, **weights):
    return parsed(f"({signature}) => (y) {{ {body} }}", opset, **weights)


def check_exactly(graph, *input_lists, backend="native"):
    program = compiled(graph, backend=backend)
    for inputs in input_lists:
        [actual], [expected] = run(program, inputs), onnx_runtime(graph, inputs)
        np.testing.assert_array_equal(actual, expected, strict=True)


@pytest.mark.parametrize("type_", ["float16", "float"])
@pytest.mark.parametrize(
    ("node", "opset"),
    [
        ("Clip<min=-3.4028234e38, max=3.4028234e38>(x)", 9),
        ("Clip<min=0.1, max=100000.0>(x)", 9),
        ("Clip<min=0.0>(x)", 9),
        ("Clip(x)", 11),
        ("Clip(x)", 13),
        ("ThresholdedRelu<alpha=0.4999>(x)", 10),
        ("ThresholdedRelu<alpha=100000.0>(x)", 10),
        ("Sign(x)", 13),
        ("Mean(x, x)", 13),
    ],
)
def test_special_values(node, opset, type_):
    graph = model(f"{type_}[8] x", f"y = {node}", opset)
    check_exactly(graph, [np.array(SPECIAL, DTYPES[type_])])


@pytest.mark.parametrize("base", ["int32", "int64"])
@pytest.mark.parametrize("exponent", ["float16", "float", "double"])
def test_an_integer_to_a_float_power(base, exponent):
    x = np.array([2**24 + 1, 46339, 7, -3, 49, 2, 0], DTYPES[base])
    power = np.array([1, 2, 9, 19, 0.5, -1, 0], DTYPES[exponent])
    check_exactly(model(f"{base}[7] x, {exponent}[7] e", "y = Pow(x, e)"), [x, power])


@pytest.mark.parametrize("exponent", [1, 2, 0.5])
def test_an_integer_to_a_constant_power(exponent):
    graph = model("int64[3] x", "y = Pow(x, e)", e=np.float32(exponent))
    check_exactly(graph, [ints(2**31 - 1, 4097**2, 3)])


def test_an_odd_exponent_stays_odd():
    graph = model("float16[2] x, int32[2] e", "y = Pow(x, e)")
    check_exactly(graph, [np.float16([-1, -1]), np.int32([2049, 2**24 + 1])])


@pytest.mark.parametrize("step", [INT64_MAX, 2**62, 2**31 - 1, -INT64_MAX, -INT64_MAX - 1])
def test_a_slice_with_a_huge_step(step):
    ends = ints(INT64_MAX if step > 0 else -INT64_MAX).repeat(2)
    weights = {"ends": ends, "axes": ints(0, 1), "steps": ints(step, step)}
    graph = model(
        "float[N,M] x, int64[2] starts", "y = Slice(x, starts, ends, axes, steps)", **weights
    )
    shapes, starts = [(5, 40), (1, 1), (0, 3)], [ints(0, 0), ints(2, -1)]
    check_exactly(graph, *([random(*shape), start] for shape in shapes for start in starts))


@pytest.mark.parametrize("k", [INT64_MAX, -INT64_MAX - 1])
@pytest.mark.parametrize("upper", [0, 1])
def test_a_diagonal_far_outside(upper, k):
    x, graph = random(3, 4), model("float[N,M] x", f"y = Trilu<upper={upper}>(x, k)", k=np.int64(k))
    np.testing.assert_array_equal(compiled(graph)(x), x * (upper == (k < 0)))


@pytest.mark.parametrize(
    "node",
    [
        'MaxPool<auto_pad="", kernel_shape=[2,2], pads=[1,0,1,0]>(x)',
        'AveragePool<auto_pad="", kernel_shape=[2,2]>(x)',
        'Conv<auto_pad="", pads=[1,0,1,0]>(x, w)',
        'ConvTranspose<auto_pad="">(x, w)',
        'ScatterND<reduction="">(x, i, x)',
    ],
)
def test_an_empty_attribute_is_the_default(node):
    weights = {"w": np.ones((1, 1, 2, 2), np.float32), "i": ints([0])}
    x = np.arange(12, dtype=np.float32).reshape(1, 1, 3, 4)
    check_exactly(model("float[1,1,3,4] x", f"y = {node}", **weights), [x])


@pytest.mark.parametrize("size", ["0", "N"])
@pytest.mark.parametrize("type_", ["float", "int32"])
@pytest.mark.parametrize("name", REDUCTIONS)
def test_a_reduction_of_nothing(name, type_, size):
    graph = model(f"{type_}[{size},4] x", f"y = Reduce{name}(x, axes)", axes=ints(0))
    one_row = [[np.ones((1, 4), DTYPES[type_])]] * (size == "N")
    check_exactly(graph, [np.ones((0, 4), DTYPES[type_])], *one_row)


@pytest.mark.parametrize("backend", ["native", "interpreter"])
@pytest.mark.parametrize(
    ("name", "type_"), [("Max", "float16"), ("Min", "uint8"), ("Mean", "double")]
)
def test_any_of_the_reduced_axes_may_be_empty(name, type_, backend):
    graph = model(f"{type_}[N,M] x", f"y = Reduce{name}<keepdims=0>(x)")
    inputs = ([np.full(shape, 3, DTYPES[type_])] for shape in [(0, 2), (2, 0), (0, 0), (2, 2)])
    check_exactly(graph, *inputs, backend=backend)


@pytest.mark.parametrize("name", ["Mean", "L2", "LogSum", "LogSumExp"])
def test_large_integers_are_reduced_without_overflow(name):
    graph = model("int32[3,2] x", f"y = Reduce{name}(x, axes)", axes=ints(1))
    check_exactly(graph, [np.int32([[2**24 + 1, 2], [46341, 46341], [2**30, 2**30 + 2]])])


def test_uint16_has_no_sign_in_resizes_and_pools():
    text = """(uint16[1,1,H,W] x) => (near, mixed, pooled, steps) {
        near = Resize<mode="nearest">(x, , scales)
        mixed = Resize<mode="linear">(x, , scales)
        pooled = MaxPool<kernel_shape=[1,2]>(x)
        steps = DequantizeLinear(x, step)
    }"""
    model = parsed(text, 21, scales=np.float32([1, 1, 1, 2]), step=np.float32(0.5))
    near, mixed, pooled, steps = run(compiled(model), [np.uint16([[[[65000, 1000]]]])])
    assert near.ravel().tolist() == [65000, 65000, 1000, 1000]
    assert mixed.ravel().tolist() == [65000, 49000, 17000, 1000]
    assert (pooled.item(), steps.ravel().tolist()) == (65000, [32500, 500])


def test_unique_and_compress_at_any_size():
    text = """(int64[N,2] x, bool[M] mask) => (rows, firsts, inverse, counts, kept) {
        kept = Compress<axis=0>(x, mask)
        rows, firsts, inverse, counts = Unique<axis=0, sorted=0>(kept)
    }"""
    program = compiled(model := parsed(text))
    x, mask = (random(30, 2) > 0).astype(np.int64), random(40) > -1
    for inputs in ([x, mask], [x, mask[:9]]):
        assert_close(run(program, inputs), onnx_runtime(model, inputs))
    shapes = [y.shape for y in run(program, [x, mask & False])]
    assert shapes == [(0, 2), (0,), (0,), (0,), (0, 2)]
