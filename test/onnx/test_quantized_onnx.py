"""Quantized operators one by one, against ONNX Runtime, and their errors."""

import numpy as np
import pytest
from onnx_harness import compiled, helper, onnx, onnx_runtime, parsed, random, run

import torchloom
from torchloom.dialects.locations import node_of
from torchloom.driver import pipelines
from torchloom.driver.compilation import import_entry

u8, s8, f32 = np.uint8, np.int8, np.float32
TYPES = {u8: "uint8", s8: "int8", np.uint16: "uint16", np.int16: "int16", f32: "float"}


def steps(dtype, *shape, seed=0):
    limits, generator = np.iinfo(dtype), np.random.default_rng([seed, *shape])
    return generator.integers(limits.min, limits.max, shape, dtype, endpoint=True)


def model(inputs, nodes, outputs="y", **weights):
    """`inputs` has an example of each input. The first node is named `layer`."""
    declared = (f"{TYPES[x.dtype.type]}{list(x.shape) or ''} {name}" for name, x in inputs.items())
    nodes = nodes.replace("ms.", "com.microsoft.")
    graph = parsed(f"({', '.join(declared)}) => ({outputs}) {{ {nodes} }}", 21, **weights)
    graph.opset_import.append(helper.make_opsetid("com.microsoft", 1))
    graph.graph.node[0].name = "layer"
    return graph


def check(inputs, nodes, outputs="y", slack=0, **weights):
    """With `slack`, a few results may be that many steps from ONNX Runtime's."""
    graph, given = model(inputs, nodes, outputs, **weights), list(inputs.values())
    for ours, theirs in zip(run(compiled(graph), given), onnx_runtime(graph, given), strict=True):
        assert (ours.dtype, ours.shape) == (theirs.dtype, theirs.shape)
        assert theirs.size == 1 or len(np.unique(theirs)) > min(theirs.size // 4, 8)
        errors = abs(ours.astype(np.float64) - theirs)
        assert errors.max() <= slack and (errors != 0).mean() < 0.03


def affine(dtype, **scales):
    """A scale and a zero point for each name."""
    zeros = (dtype(np.iinfo(dtype).min + n) for n in (117, 130, 122))
    pairs = ({f"{name}s": f32(s), f"{name}z": z} for (name, s), z in zip(scales.items(), zeros))
    return {name: value for pair in pairs for name, value in pair.items()}


def narrow(dtype, *shape):
    """Weights of 7 bits, with which ONNX Runtime's sums saturate on no processor."""
    return steps(dtype, *shape, seed=1) // 2


GEOMETRIES = ["pads=[1,0,2,1], strides=[2,1]", 'auto_pad="SAME_LOWER", strides=[2,2]']


@pytest.mark.parametrize("geometry", [*GEOMETRIES, "pads=[2,2,2,2], dilations=[2,1]"])
def test_padding_counts_as_the_zero_point(geometry):
    inputs = {"x": steps(u8, 2, 4, 8, 7), "w": narrow(u8, 6, 2, 3, 2), "zero": np.array(131, u8)}
    check(inputs, f"y = ConvInteger<group=2, {geometry}>(x, w, zero, wz)", wz=u8(40))


@pytest.mark.parametrize(
    ("dtype", "geometry", "shape"),
    [
        (u8, GEOMETRIES[0], (6, 4, 3, 2)),
        (s8, GEOMETRIES[1] + ", group=4", (4, 1, 3, 3)),
        (u8, "pads=[2,1]", (6, 4, 3)),
    ],
)
def test_convolution(dtype, geometry, shape):
    filters = shape[0]
    weights = {"w": narrow(s8, *shape), "b": steps(np.int16, filters).astype(np.int32) // 8}
    weights |= {"ws": f32(np.linspace(0.01, 0.02, filters)), "wz": np.zeros(filters, s8)}
    nodes = f"y = QLinearConv<{geometry}>(x, xs, xz, w, ws, wz, ys, yz, b)"
    x = steps(dtype, 2, 4, *(8, 7)[: len(shape) - 2])
    check({"x": x}, nodes, slack=1, **weights, **affine(dtype, x=0.02, y=0.11))


def test_convolution_with_channels_last():
    nodes = "y = ms.QLinearConv<channels_last=1, pads=[1,0,0,1]>(x, xs, xz, w, ws, wz, ys, yz)"
    weights = affine(u8, x=0.02, w=0.01, y=0.21) | {"w": narrow(u8, 6, 4, 3, 2)}
    check({"x": steps(u8, 2, 8, 7, 4)}, nodes, slack=1, **weights)


def test_products_with_a_zero_point_for_each_row_and_column():
    a, b, rows, columns = steps(s8, 5, 40), steps(u8, 40, 6), steps(s8, 5), steps(u8, 6)
    graph = model({"a": a, "b": b}, "y = MatMulInteger(a, b, r, c)", r=rows, c=columns)
    [y] = run(compiled(graph), [a, b])
    np.testing.assert_array_equal(y, (np.int32(a) - rows[:, None]) @ (np.int32(b) - columns))


@pytest.mark.parametrize("shape", [(2, 5, 12), (12,)])
def test_matrix_product_with_a_scale_for_each_column(shape):
    weights = {"w": narrow(s8, 12, 40), "ws": f32(np.linspace(0.01, 0.02, 40))}
    weights |= {"wz": steps(s8, 40) // 8, **affine(u8, x=0.02, y=0.11)}
    nodes = "y = QLinearMatMul(x, xs, xz, w, ws, wz, ys, yz)"
    check({"x": steps(u8, *shape)}, nodes, slack=1, **weights)


@pytest.mark.parametrize("options", ["transB=1", "transA=1, alpha=0.5"])
def test_general_product(options):
    weights = {"w": narrow(s8, 9, 9), "ws": f32(2.0 ** -np.arange(5, 14)), "wz": np.zeros(9, s8)}
    weights |= {"b": np.int32(steps(np.int16, 9)), **affine(u8, x=1 / 64, y=0.11)}
    nodes = f"""y = ms.QGemm<{options}>(x, xs, xz, w, ws, wz, b, ys, yz)
                floats = ms.QGemm<{options}>(x, xs, xz, w, ws, wz)"""
    check({"x": steps(u8, 9, 9)}, nodes, "y, floats", slack=1, **weights)


UNARY = "(x, xs, xz, ys, yz)"
ON_BYTES = {
    "add": "ms.QLinearAdd(x, xs, xz, other, os, oz, ys, yz)",
    "mul": "ms.QLinearMul(x, xs, xz, other, os, oz, ys, yz)",
    "sigmoid": "ms.QLinearSigmoid(x, xs, xz, fine, yz)",
    "leaky": f"ms.QLinearLeakyRelu<alpha=0.2>{UNARY}",
    "softmax": "ms.QLinearSoftmax<opset=13, axis=1>(x, xs, xz, fine, lowest)",
    "old softmax": "ms.QLinearSoftmax<opset=11, axis=2>(x, xs, xz, fine, lowest)",
    "old softmax without an axis": "ms.QLinearSoftmax<opset=11>(x, xs, xz, fine, lowest)",
    "pool": f"ms.QLinearAveragePool<kernel_shape=[3,2], {GEOMETRIES[0]}>{UNARY}",
    "pool of counted padding": "ms.QLinearAveragePool<kernel_shape=[3,3], pads=[1,1,1,1], "
    f"strides=[2,2], ceil_mode=1, count_include_pad=1, channels_last=1>{UNARY}",
    "global pool": "ms.QLinearGlobalAveragePool(x, xs, xz, fine, yz)",
    "global pool of pixels": "ms.QLinearGlobalAveragePool<channels_last=1>(x, xs, xz, fine, yz)",
    "concat": "ms.QLinearConcat<axis=-3>(ys, yz, x, xs, xz, x, ys, yz, x, os, oz)",
    "where": "ms.QLinearWhere(mask, x, xs, xz, other, os, oz, ys, yz)",
    "max pool": "MaxPool<kernel_shape=[3,3], pads=[1,0,2,1], strides=[2,2]>(x)",
    "pad": "Pad(x, pads, xz)",
    "resize": 'Resize<mode="nearest">(x, , scales)',
    "argmax": "ArgMax<axis=1>(x)",
}


@pytest.mark.parametrize("dtype", [u8, s8])
@pytest.mark.parametrize("name", ON_BYTES)
def test_on_bytes(name, dtype):
    weights = affine(dtype, x=0.0213, o=0.0171, y=0.0307) | {"other": steps(dtype, 10, 1, 7)}
    weights |= {"fine": f32(1 / 256), "lowest": dtype(np.iinfo(dtype).min), "mask": random(7) > 0}
    weights |= {"pads": np.int64([0, 0, 1, 2, 0, 0, 2, 0]), "scales": f32([1, 1, 2, 1.5])}
    check({"x": steps(dtype, 2, 10, 6, 7)}, f"y = {ON_BYTES[name]}", slack=1, **weights)


def test_an_omitted_zero_point_is_zero():
    """ONNX Runtime allows that in its schemas, but cannot load such a node."""
    x = steps(s8, 40)
    [y] = run(compiled(model({"x": x}, "y = ms.QLinearAdd(x, s, , x, s, , s)", s=f32(0.5))), [x])
    np.testing.assert_array_equal(y, np.clip(2 * np.int32(x), -128, 127))


@pytest.mark.parametrize("domain", ["", "ms."])
@pytest.mark.parametrize("dtype", [np.uint16, np.int16])
def test_16_bits(dtype, domain):
    nodes = f"q = {domain}QuantizeLinear(x, s, z) y = {domain}DequantizeLinear(q, s, z)"
    check({"x": random(2, 3, 40)}, nodes, "q, y", s=f32([1e-3, 1e-4, 1e-5]), z=steps(dtype, 3))


def test_ties_and_values_beyond_the_range():
    x = f32([-np.inf, -1e30, -2.5, -1.5, -0.5, 0.5, 1.5, 2.5, 1e30, np.inf, np.nan])
    [y] = run(compiled(model({"x": x}, "y = QuantizeLinear(x, s, z)", s=f32(1), z=s8(1))), [x])
    assert y.tolist() == [-128, -128, -1, -1, 1, 1, 3, 3, 127, 127, -128]


def test_dynamic_quantization_at_any_size():
    graph = parsed(
        "(float[N,5] x) => (y, scale, zero) { y, scale, zero = DynamicQuantizeLinear(x) }"
    )
    program, x = compiled(graph), random(9, 5)
    for given in x, abs(x), -abs(x), x * 0, x[:1]:
        for ours, theirs in zip(run(program, [given]), onnx_runtime(graph, [given])):
            np.testing.assert_array_equal(ours, theirs, strict=True)
    assert [y.tolist() for y in run(program, [x[:0]])] == [[], 1, 0]


CONVOLUTION = "y = QLinearConv(q, s, z, w, ws, wz, ys, z, b)"
SOUND = {"s": f32(0.5), "z": u8(3), "ws": f32([1, 2]), "wz": s8([0, 0]), "ys": f32(2)}
SOUND |= {"w": steps(s8, 2, 3, 1, 1), "b": np.int32([1, 2]), "m": steps(s8, 4, 2)}
INPUTS = {"x": random(1, 3, 4, 4), "q": steps(u8, 1, 3, 4, 4)}


@pytest.mark.parametrize("bad", [0, -0.5, np.inf, np.nan])
@pytest.mark.parametrize(
    ("nodes", "name"),
    [
        ("y = QuantizeLinear(x, s, z)", "s"),
        ("y = DequantizeLinear(q, s, z)", "s"),
        *((CONVOLUTION, name) for name in ("s", "ws", "ys")),
        ("y = QLinearMatMul(q, s, z, m, ws, wz, ys, z)", "ws"),
        ("y = ms.QLinearAdd(q, s, z, q, ys, z, s, z)", "ys"),
    ],
)
def test_a_bad_scale_names_its_node(nodes, name, bad):
    scale = np.array(SOUND[name])
    scale.flat[-1] = bad
    message = rf"\(node 'layer'\): the scale of .* must be positive and finite, but is {bad}"
    with pytest.raises(torchloom.CompileError, match=message):
        compiled(model(INPUTS, nodes, **SOUND | {name: scale}))


@pytest.mark.parametrize(
    ("nodes", "changes", "message"),
    [
        ("y = DequantizeLinear(q, s, z)", {"z": s8(3)}, "zero point of the input must be .*uint8"),
        ("y = QuantizeLinear<output_dtype=3>(x, s, z)", {}, "zero point of the output must be"),
        ("y = QuantizeLinear(x, s, z)", {"z": u8([1, 2, 3])}, r"zero point .* shape \[\], but"),
        ("y = QuantizeLinear(x, s, z)", {"s": f32([1, 2, 3])}, r"zero point .* shape \[3\], but"),
        ("y = QuantizeLinear(x, ws, wz)", {}, r"scale for axis 1 must have shape \[3\]"),
        ("y = QuantizeLinear<block_size=2>(x, ws, wz)", {}, "scale for blocks of 2 must have"),
        (CONVOLUTION, {"wz": u8([0, 0])}, "zero point of the weight must be .*int8"),
        (CONVOLUTION, {"wz": s8([0, 0, 0])}, r"zero point of the weight must have shape \[2\]"),
        (CONVOLUTION, {"ws": f32([1, 2, 3])}, r"weight's scale must have shape \[2\]"),
        (CONVOLUTION, {"b": f32([1, 2])}, "bias must be .*int32"),
        (CONVOLUTION, {"s": f32([1, 2, 3]), "z": u8([1, 2, 3])}, "input must have one scale"),
        ("y = ConvInteger(q, w, z)", {"z": s8(3)}, "zero point of the input must be .*uint8"),
        ("y = ConvInteger(q, w, z)", {"z": u8([1, 2, 3])}, "zero point of the input must have 0"),
        ("y = MatMulInteger(q, m, z, wz)", {"wz": s8([0, 0, 0])}, "zero point of shape"),
        ("y = MatMulInteger(q, m, z, wz)", {"wz": steps(s8, 4, 1)}, "along the summed dimension"),
        ("y = ms.QLinearSigmoid(q, s, z, ys, wz)", {"wz": s8(0)}, "zero point of the output"),
    ],
)
def test_what_does_not_match_names_its_node(nodes, changes, message):
    with pytest.raises(torchloom.CompileError, match=rf"\(node 'layer'\): .*{message}"):
        compiled(model(INPUTS, nodes, **SOUND | changes))


@pytest.mark.parametrize("nodes", ["y = QuantizeLinear(x, ys, z)", CONVOLUTION])
def test_a_scale_that_is_an_input_is_checked_in_each_call(nodes):
    inputs = INPUTS | {"ys": np.array(2, f32)}
    program = compiled(model(inputs, nodes, **{k: x for k, x in SOUND.items() if k != "ys"}))
    program(**inputs)
    for bad in 0, -1, np.inf, np.nan:
        with pytest.raises(torchloom.InputError, match=r"positive and finite.*node 'layer'"):
            program(**INPUTS, ys=np.array(bad, f32))


def test_ops_keep_the_name_of_their_node(tmp_path):
    onnx.save(model(INPUTS, CONVOLUTION, **SOUND), path := tmp_path / "model.onnx")
    module, _ = import_entry(path, None, None)
    pipelines.run(module, pipelines.TO_CONTRACT)
    own = [op for op in module.walk() if getattr(op, "target", "").startswith("torchloom.")]
    assert list(map(node_of, own)) == ["node 'layer'"] * 3
