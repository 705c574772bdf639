"""Quantized layers compute in integers, and are within one step of their meaning in floats."""

import io

import numpy as np
import pytest
from integer_layers import Graph, Lowered, bytes_
from onnx_harness import assert_close, compiled, onnx, onnx_runtime, run
from xdsl.dialects.linalg.ops import GenericOp

import torchloom
from torchloom.dialects.indexing import reduced_loops
from torchloom.interpreter import Interpreter
from torchloom.runtime import saved
from torchloom.tools.cli import main

PADS = [1, 1, 1, 1]
FLOAT = np.float32


def image(g, channels=16, **parameters):
    return g.input(1, channels, 9, 11, **parameters)


def residual(g):
    x = image(g)
    first, second = (g.conv(x, 32, 16, n, n, pads=[n // 2] * 4) for n in (1, 3))
    return g("Relu", g("Add", g.rounded(first), g.rounded(second, 0.04)))


def branches(g):
    x = image(g)
    pooled = g("AveragePool", x, kernel_shape=[3, 3], pads=PADS)
    return g("Concat", g.rounded(g.conv(x, 16, 16, 1, 1)), g.rounded(pooled, 0.03), axis=1)


def classifier(g):
    x = g.floats(g.integers(g("Flatten", image(g, 3)), 0.02, 131))
    return g("Gemm", x, weight := g.weight(10, 297), g.bias(x, weight), transB=1)


def attention_scores(g):
    keys = g("Transpose", g.input(2, 3, 9, 18, zero=99), perm=[0, 1, 3, 2])
    return g("MatMul", g.input(2, 3, 7, 18, scale=0.005), keys)


def asymmetric_weights(g):
    weight = g.weight(20, 8, 3, 3, dtype=np.uint8, zeros=[120, 128, 140])
    return g("Conv", image(g), weight, pads=PADS, group=2)


def pooled(g):
    x = g.rounded(g.conv(image(g), 24, 16, 1, 1))
    return g("MaxPool", x, kernel_shape=[3, 3], strides=[2, 2], pads=PADS)


def resized(mode):
    return lambda g: g("Resize", image(g), "", FLOAT([1, 1, 2, 1.5]), mode=mode)


# Each with the number of its products, and of the roundings on the longest way to a result.
LAYERS = {
    "padded": (lambda g: g.conv(image(g), 40, 16, 3, 3, pads=PADS), 1, 1),
    "padded with 0": (lambda g: g.conv(image(g, zero=0), 64, 16, 3, 3, pads=PADS), 1, 1),
    "padded unevenly": (lambda g: g.conv(image(g), 8, 16, 2, 4, pads=[0, 1, 1, 2]), 1, 1),
    "stem": (lambda g: g.conv(image(g, 3), 32, 3, 5, 5, strides=[2, 2], pads=[2] * 4), 1, 1),
    "odd groups": (lambda g: g.conv(image(g, 15), 27, 5, 3, 1, group=3, dilations=[2, 1]), 1, 1),
    "depthwise": (lambda g: g.conv(image(g, 40), 40, 1, 3, 3, group=40, pads=PADS), 1, 1),
    "narrow depthwise": (lambda g: g.conv(image(g, 3), 6, 1, 3, 3, group=3, pads=PADS), 1, 1),
    "1-D": (lambda g: g.conv(g.input(2, 6, 30), 9, 6, 5, strides=[3]), 1, 1),
    "3-D": (lambda g: g.conv(g.input(1, 4, 5, 6, 7), 16, 4, 3, 1, 2, pads=[1] * 6), 1, 1),
    "relu6": (lambda g: g("Clip", g.conv(image(g), 16, 16, 1, 1), FLOAT(0), FLOAT(1.5)), 1, 1),
    "float bias": (
        lambda g: g("Conv", image(g), g.weight(8, 16, 1, 1), np.linspace(-1, 1, 8, dtype=FLOAT)),
        1,
        1,
    ),
    "asymmetric weights": (asymmetric_weights, 2, 1),
    "classifier": (classifier, 1, 1),
    "tokens": (lambda g: g("MatMul", g.input(2, 13, 50), g.weight(50, 33, axis=1)), 1, 1),
    "residual": (residual, 2, 2),
    "branches": (branches, 1, 2),
    "max pool": (pooled, 1, 1),
    "global pool": (lambda g: g("GlobalAveragePool", image(g, scale=0.3)), 0, 1),
    "nearest": (resized("nearest"), 0, 1),
    "bilinear": (resized("linear"), 0, 1),
    "sigmoid": (lambda g: g("Mul", x := image(g, 64), g("Sigmoid", x)), 0, 1),
}


def inputs_of(model, dtype, **sizes):
    shapes = (
        [d.dim_value or sizes[d.dim_param] for d in x.type.tensor_type.shape.dim]
        for x in model.graph.input
    )
    return [bytes_(*shape, dtype=dtype, seed=n) for n, shape in enumerate(shapes)]


def assert_within_steps(lowered, model, inputs, steps=1):
    [ours], [theirs] = run(lowered.program, inputs), onnx_runtime(model, inputs)
    assert (ours.dtype, ours.shape) == (theirs.dtype, theirs.shape)
    assert len(np.unique(theirs)) > 8  # The scales let the layer show something.
    errors = abs(ours.astype(int) - theirs)
    assert errors.max() <= steps
    assert errors.mean() < 0.1  # Only ties go the other way.


@pytest.mark.parametrize(
    ("dtype", "target"), [(np.uint8, None), (np.int8, None), (np.uint8, "aarch64-dotprod")]
)
@pytest.mark.parametrize("name", LAYERS)
def test_layers(name, dtype, target):
    (layer, products, roundings), g = LAYERS[name], Graph(dtype)
    lowered = Lowered(model := g.model(g.integers(layer(g))), target)
    assert_within_steps(lowered, model, inputs_of(model, dtype), roundings)
    assert lowered.products == [("i8", "i8", "i32")] * products
    assert set(lowered.stored) <= {"i8", "i32" if name == "asymmetric weights" else "i8"}


def test_a_product_of_two_activations():
    g = Graph()
    lowered = Lowered(model := g.model(g.integers(attention_scores(g))))
    assert_within_steps(lowered, model, inputs_of(model, np.uint8))
    assert lowered.products == [("i8", "i8", "i32")]


def test_dynamic_sizes():
    g = Graph(np.int8)
    x = g.rounded(g.conv(g.input("N", 3, "H", "W"), 32, 3, 3, 3, pads=PADS, strides=[2, 2]))
    lowered = Lowered(model := g.model(g.integers(g.conv(x, 32, 1, 3, 3, group=32, pads=PADS))))
    for sizes in (1, 1, 3), (2, 37, 5), (1, 20, 150):
        inputs = inputs_of(model, np.int8, **dict(zip("NHW", sizes)))
        assert_within_steps(lowered, model, inputs, 2)
    assert lowered.products == [("i8", "i8", "i32")] * 2


def large_bias(g):
    x, weight = g.input(1, 600), g.weight(600, 16, axis=1)
    bias = np.full(16, 2**31 - 1000, np.int32), FLOAT(g.scales[x]) * g.scales[weight]
    return g("Gemm", x, weight, g("DequantizeLinear", *bias, axis=0))


def long_sum(g):
    ones = g("DequantizeLinear", np.full((70_000, 2), -128, np.int8), FLOAT(0.5))
    return g("MatMul", g.input(1, 70_000, zero=0, scale=1), ones)


@pytest.mark.parametrize("layer", [large_bias, long_sum])
def test_what_would_overflow_is_added_in_floats(layer):
    g = Graph()
    model = g.model(layer(g))
    for x in (np.full_like(*inputs_of(model, np.uint8), number) for number in (0, 255)):
        [ours], [theirs] = run(Lowered(model).program, [x]), onnx_runtime(model, [x])
        np.testing.assert_allclose(ours, theirs, rtol=1e-3)


def test_a_scale_for_each_input_channel_stays_in_floats():
    g = Graph()
    lowered = Lowered(
        model := g.model(g.integers(g("Conv", image(g), g.weight(8, 16, 1, 1, axis=1))))
    )
    assert_within_steps(lowered, model, inputs_of(model, np.uint8))
    assert lowered.products == [("f32", "f32", "f32")]


def explained(model, folder, capsys):
    for n, node in enumerate(model.graph.node):
        node.name = f"{node.op_type.lower()}_{n}"
    onnx.save(model, path := folder / "model.onnx")
    assert main(["explain", str(path)]) == 0
    return capsys.readouterr().out.partition("In floats\n")[2].partition("\n\n")[0].splitlines()


def test_explain_names_the_nodes_that_stay_in_floats(tmp_path, capsys):
    g = Graph()
    x = g.rounded(residual(g))
    x = g.rounded(g("ConvTranspose", x, g.weight(32, 8, 2, 2, axis=1), strides=[2, 2]))
    x = g.rounded(g("Softmax", g.rounded(g("GlobalAveragePool", x)), axis=1))
    summary, *rows = explained(g.model(x), tmp_path, capsys)
    assert summary == "  No integer form was found for 2 ops."
    assert [row.split() for row in rows] == [
        ["onnx.ConvTranspose", "node", "'convtranspose_16'"],
        ["onnx.Softmax", "node", "'softmax_22'"],
    ]


def test_explain_says_if_none_does(tmp_path, capsys):
    g = Graph()
    lines = explained(g.model(g.rounded(branches(g))), tmp_path, capsys)
    assert lines == ["  Every op works on the quantized integers."]


@pytest.mark.parametrize("dtype", [np.uint8, np.int8])
def test_a_saved_program_holds_its_bytes_once(tmp_path, dtype):
    g = Graph(dtype)
    x = g.rounded(g.conv(image(g, 61), 100, 61, 3, 3, pads=PADS))
    onnx.save(model := g.model(g.integers(g.conv(x, 90, 100, 3, 3))), tmp_path / "m.onnx")
    (program := torchloom.compile(tmp_path / "m.onnx")).save(path := tmp_path / "m.loom")
    weights, code = sum(w.nbytes for w in g.weights.values()), sum(map(len, program._code.objects))
    assert path.stat().st_size <= 1.2 * weights + code
    inputs = inputs_of(model, dtype)
    assert_within_steps(Lowered(model), model, inputs, 2)
    np.testing.assert_array_equal(run(torchloom.load(path), inputs), run(program, inputs))


def wide_depthwise(g):
    return g.integers(g.conv(image(g, 4096), 4096, 1, 3, 3, group=4096))


def wide_depthwise_operator(g):
    scales, zeros = np.linspace(1, 2, 4096, dtype=FLOAT) / 200, np.zeros(4096, np.int8)
    x = g.parameter(1, 4096, 5, 5), FLOAT(0.02), np.uint8(131)
    weight = bytes_(4096, 1, 3, 3, dtype=np.int8), scales, zeros
    bias = np.arange(4096, dtype=np.int32)
    return g("QLinearConv", *x, *weight, FLOAT(0.05), np.uint8(120), bias, group=4096)


def many_small_layers(g):
    x = image(g, 24)
    return g("Concat", *(g.integers(g.conv(x, 24, 24, 3, 3)) for _ in range(10)), axis=1)


@pytest.mark.parametrize("layers", [wide_depthwise, wide_depthwise_operator, many_small_layers])
def test_what_each_filter_or_tensor_adds_to_a_file_is_little(tmp_path, layers):
    g = Graph()
    (program := compiled(model := g.model(layers(g)))).save(path := tmp_path / "m.loom")
    assert bytes_beside_code(path) <= 1.2 * sum(w.nbytes for w in g.weights.values())
    inputs = inputs_of(model, np.uint8)
    assert_within_steps(Lowered(model), model, inputs)
    np.testing.assert_array_equal(run(torchloom.load(path), inputs), run(program, inputs))


@pytest.mark.parametrize("dtype", [np.uint8, np.int8])
def test_the_sums_of_weights_are_folded_without_the_interpreter(monkeypatch, dtype):
    """It would take a step for each weight of a filter."""
    evaluate = Interpreter.evaluate

    def checked(self, op, *arguments):
        assert not (isinstance(op, GenericOp) and reduced_loops(op))
        return evaluate(self, op, *arguments)

    monkeypatch.setattr(Interpreter, "evaluate", checked)
    g = Graph()
    filters, columns = bytes_(8, 12, 3, 1, dtype=dtype), bytes_(50, 9, dtype=dtype)
    model = g.model(
        g("ConvInteger", g.parameter(1, 12, 5, 5), filters, np.uint8(99)),
        g("MatMulInteger", g.parameter(3, 50), columns, np.uint8(99)),
    )
    inputs = inputs_of(model, np.uint8)
    convolved, multiplied = run(Lowered(model).program, inputs)
    image, rows = (x.astype(int) - 99 for x in inputs)
    windows = np.lib.stride_tricks.sliding_window_view(image, (3, 1), (2, 3))
    np.testing.assert_array_equal(convolved, np.einsum("nchwij,fcij->nfhw", windows, filters))
    np.testing.assert_array_equal(multiplied, rows @ columns)


def bytes_beside_code(path):
    program = saved.read_saved(path)
    without_code = program._replace(code=program.code._replace(objects=(b"",), pool=None))
    saved.write(file := io.BytesIO(), without_code)
    return file.tell()


def matrix(dtype=np.int8):
    return bytes_(400, 400, dtype=np.int8).astype(dtype)


def small_and_transposed(g):
    x, weights = g.input(3, 80), matrix(FLOAT).reshape(-1, 50, 80)[:10]
    return g("Concat", *(g("MatMul", x, g("Transpose", w)) for w in weights), axis=1)


DERIVED_WEIGHTS = {
    "on the left": lambda g: g("MatMulInteger", matrix(), g.parameter(400, 3)),
    "small and transposed": small_and_transposed,
    "transposed": lambda g: g("MatMulInteger", g.parameter(3, 400), g("Transpose", matrix())),
    "cast and scaled": lambda g: g(
        "MatMul", g.input(3, 400), g("Mul", g("Cast", matrix(), to=1), FLOAT(0.01))
    ),
    "joined": lambda g: g(
        "MatMul", g.input(3, 400), g("Concat", matrix(FLOAT), matrix(FLOAT) / 2, axis=1)
    ),
}


@pytest.mark.parametrize("name", DERIVED_WEIGHTS)
def test_a_file_holds_nothing_large_that_is_made_of_weights(name, tmp_path):
    g = Graph(np.int8)
    program = compiled(model := g.model(DERIVED_WEIGHTS[name](g)))
    program.save(path := tmp_path / "m.loom")
    weights, code = sum(w.nbytes for w in g.weights.values()), sum(map(len, program._code.objects))
    assert path.stat().st_size <= 1.2 * weights + code
    inputs = inputs_of(model, np.int8)
    assert_close(run(torchloom.load(path), inputs), onnx_runtime(model, inputs))


def test_check_goes_on_after_a_tie_that_rounds_the_other_way(tmp_path, capsys):
    g = Graph()
    pooled = g("AveragePool", g.input(1, 16, 12, 12, scale=0.1), kernel_shape=[2, 2])
    onnx.save(g.model(g.integers(pooled, 0.1)), path := tmp_path / "m.onnx")
    assert main(["check", str(path)]) == 0
    report = capsys.readouterr().out
    assert "torch-keep-integers: differs from eager" in report
    assert "native code: equal to eager" in report.partition("the model in integers")[2]
