"""Older opsets, shape arithmetic and symbolic sizes, against ONNX Runtime."""

import numpy as np
import pytest
from onnx_harness import check, compiled, onnx, parsed, random

import torchloom


def ints(*values):
    return np.array(values, np.int64)


def model(signature, body, opset=19, **weights):
    return parsed(f"({signature}) => (y) {{ {body} }}", opset, **weights)


IMAGE, ANY_IMAGE = "float[2,4,7,6] x", "float[N,4,H,W] x"
FILTERS = {"w": random(4, 2, 3, 2), "b": random(4)}
SCALED_SHAPE = """s = Shape(x) f = Cast<to=1>(s) m = Mul(f, k) r = {}(m) t = Cast<to=7>(r)
    z = ConstantOfShape(t) y = Shape(z)"""

STATIC = {
    "softmax_11": model(IMAGE, "y = Softmax(x)", 11),
    "log_softmax_11": model(IMAGE, "y = LogSoftmax<axis=-2>(x)", 11),
    "axes_11": model(
        IMAGE,
        "s = ReduceSum<axes=[1,-1]>(x) q = Squeeze<axes=[3]>(s) y = Unsqueeze<axes=[-1,0]>(q)",
        11,
    ),
    "split_11": model(IMAGE, "a, b = Split<axis=1, split=[1,3]>(x) y = Mul(a, b)", 11),
    "attributes_9": model(
        IMAGE,
        """c = Clip<min=-0.5>(x) p = Pad<pads=[0,0,1,0,0,0,0,2], value=1.5>(c)
        s = Slice<starts=[1], ends=[-1], axes=[2]>(p) y, i = TopK<k=3>(s)""",
        9,
    ),
    "group_norm_18": model(IMAGE, "y = GroupNormalization<num_groups=2>(x, s, s)", 18, s=random(2)),
    "norm_of_groups": model(
        IMAGE,
        "v = Reshape(x, groups) y = InstanceNormalization(v, s, b)",
        groups=ints(0, 2, -1),
        s=random(2),
        b=random(2, seed=1),
    ),
    "asymmetric_conv": model(
        IMAGE,
        "y = Conv<group=2, pads=[2,0,1,3], strides=[2,1], dilations=[1,2]>(x, w, b)",
        **FILTERS,
    ),
    "asymmetric_transposed": model(
        IMAGE,
        "y = ConvTranspose<group=2, pads=[2,0,1,1], strides=[2,3], output_padding=[1,0]>(x, w, b)",
        **FILTERS,
    ),
    "transposed_to_shape": model(
        IMAGE,
        "y = ConvTranspose<group=2, output_shape=[12,13], strides=[2,2]>(x, w, b)",
        **FILTERS,
    ),
    "reflect_channels": model(
        IMAGE, 'y = Pad<mode="reflect">(x, p)', p=ints(0, 2, 1, -1, 0, 1, 0, 3)
    ),
    "known_branch": model(
        IMAGE,
        """s = Shape<start=3>(x) c = Equal(s, k) y = If(c) <
            then_branch = yes () => (float[] a) { a = Add(x, x) },
            else_branch = no () => (float[] b) { b = Neg(x) }>""",
        k=ints(6),
    ),
}

SYMBOLIC = {
    "flatten_by_shape": model(
        ANY_IMAGE,
        """s = Shape(x) n = Gather(s, i) u = Unsqueeze(n, a) t = Concat<axis=0>(u, rest)
        y = Reshape(x, t)""",
        i=np.int64(0),
        a=ints(0),
        rest=ints(0, -1),
    ),
    "exact_scale": model(ANY_IMAGE, SCALED_SHAPE.format("Floor"), k=np.float32([1, 1, 2, 0.5])),
    "exact_ceiling": model(ANY_IMAGE, SCALED_SHAPE.format("Ceil"), k=np.float32([1, 1, 1.5, 0.25])),
    # 10 * 0.7 is 7 in float32, and less in float64.
    "rounded_scale": model(ANY_IMAGE, SCALED_SHAPE.format("Floor"), k=np.float32([1, 1, 0.7, 1.3])),
    "same_padding": model(
        ANY_IMAGE,
        """s = Shape(x) f = Cast<to=1>(s) q = Div(f, k) c = Ceil(q) m = Mul(c, k) d = Sub(m, f)
        e = Sub(d, half) t = Cast<to=7>(e) l = Clip(d, zero) u = Cast<to=7>(l)
        p = Concat<axis=0>(t, u) y = Pad(x, p)""",
        k=np.float32([1, 1, 4, 2]),
        half=np.float32(0.5),
        zero=np.float32(0),
    ),
    "size_arithmetic": model(
        ANY_IMAGE,
        "s = Shape(x) d = Sub(k, s) q = Div(d, k) m = Mod(d, k) y = Concat<axis=0>(q, m, d)",
        k=ints(2, 3, 2, 4),
    ),
    "coordinates": model(
        ANY_IMAGE,
        """s = Shape(x) w = Gather(s, last) r = Range(w, zero, last) f = Cast<to=1>(r)
        y = Expand(f, s)""",
        last=np.int64(-1),
        zero=np.int64(0),
    ),
    "backwards": model(
        ANY_IMAGE,
        "y = Slice(x, starts, ends, axes, steps)",
        starts=ints(-2, 100, -100),
        ends=ints(-(2**63), 1, -100),
        axes=ints(2, 3, 1),
        steps=ints(-2, -1, -1),
    ),
    "same_conv": model(
        ANY_IMAGE, 'y = Conv<group=2, auto_pad="SAME_LOWER", strides=[2,2]>(x, w, b)', **FILTERS
    ),
    "same_transposed": model(
        ANY_IMAGE,
        'y = ConvTranspose<group=2, auto_pad="SAME_UPPER", strides=[2,2]>(x, w, b)',
        **FILTERS,
    ),
    "uneven_split": model(ANY_IMAGE, "a, y = Split<axis=2, num_outputs=2>(x)"),
    "wrap": model(ANY_IMAGE, 'y = Pad<mode="wrap">(x, p)', p=ints(0, 0, 2, 1, 0, 0, 3, 0)),
    "negative_indices": model(ANY_IMAGE, "y = Gather<axis=3>(x, i)", i=ints(-1, 0, -3)),
}


def text_of(graph, folder):
    onnx.save(graph, path := folder / "model.onnx")
    return torchloom.lower(path, to="torch")


@pytest.mark.parametrize("name", STATIC)
def test_static(name):
    assert "?" not in repr(check(STATIC[name], [random(2, 4, 7, 6)]))


@pytest.mark.parametrize("name", SYMBOLIC)
def test_symbolic(name):
    check(SYMBOLIC[name], [random(2, 4, 7, 6)], [random(1, 4, 10, 9)])


@pytest.mark.parametrize(
    "name", ["flatten_by_shape", "exact_scale", "exact_ceiling", "same_padding", "coordinates"]
)
def test_sizes_do_not_pass_through_tensors(name, tmp_path):
    assert "aten.item" not in text_of(SYMBOLIC[name], tmp_path)


def test_a_shape_may_be_an_input():
    reshape = model(f"{IMAGE}, int64[3] s", "y = Reshape(x, s)")
    x = random(2, 4, 7, 6)
    program = check(reshape, [x, ints(0, -1, 3)], [x, ints(8, 7, 6)])
    for wrong in (ints(5, -1, 1), ints(-1, -1, 6), ints(-2, -4, 42)):
        with pytest.raises(torchloom.InputError):
            program(x, wrong)


def test_inputs_have_their_names_and_equal_names_are_equal_sizes():
    program = compiled(model("float[N,2] left, float[N] right", "y = Neg(left)"))
    assert program(right=random(3), left=random(3, 2)).shape == (3, 2)
    with pytest.raises(torchloom.InputError, match=r"size\(\d\) are both named 'N', and must"):
        program(random(3, 2), random(4))


def test_quantized_weights_stay_bytes(tmp_path):
    weights = {"q": np.arange(-64, 64, dtype=np.int8).reshape(4, 4, 2, 4), "s": abs(random(4))}
    graph = model(IMAGE, "w = DequantizeLinear<axis=0>(q, s) y = Conv(x, w)", **weights)
    check(graph, [random(2, 4, 7, 6)])
    assert "tensor<4x4x2x4xsi8>" in text_of(graph, tmp_path)
