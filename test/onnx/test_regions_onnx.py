import numpy as np
import pytest
from onnx_harness import (
    assert_close,
    check,
    check_node_case,
    compiled,
    node_cases,
    onnx_runtime,
    operator_of,
    parsed,
    random,
    run,
)

ReferenceEvaluator = pytest.importorskip("onnx.reference").ReferenceEvaluator

MAP = random(2, 18, 9, 12)
BOXES = np.array(
    [[1.3, 2.1, 7.9, 6.6], [0, 0, 12, 9], [-6.5, -4, 5, 3], [20, 20, 30, 26], [3, 3, 3, 3]],
    np.float32,
)
IMAGES = np.array([0, 1, 1, 0, 1])


@pytest.mark.parametrize(
    ("opset", "attributes"),
    [
        (10, "sampling_ratio = 2"),
        (16, "spatial_scale = 0.75"),
        (16, 'mode = "max", sampling_ratio = 3'),
        (16, 'mode = "max", coordinate_transformation_mode = "output_half_pixel"'),
    ],
)
def test_roi_align(opset, attributes):
    text = f"""(float[N,18,H,W] x, float[K,4] boxes, int64[K] images) => (y) {{
        y = RoiAlign<output_height = 3, output_width = 2, {attributes}>(x, boxes, images) }}"""
    check(parsed(text, opset), [MAP, BOXES, IMAGES], [MAP, BOXES[:0], IMAGES[:0]])


def test_max_roi_pool():
    text = """(float[2,18,9,12] x, float[K,5] rois) => (y) {
        y = MaxRoiPool<pooled_shape = [3, 2], spatial_scale = 0.5>(x, rois) }"""
    rois = np.column_stack([IMAGES.astype(np.float32), BOXES * 2])
    check(parsed(text), [MAP, rois], tolerance=0)


def test_onnxs_own_cases_of_roi_align():
    cases = [case for case in node_cases().values() if operator_of(case) == "RoiAlign"]
    assert len(cases) >= 3
    for case in cases:
        check_node_case(case, tolerance=1e-4)  # The results are written with four decimals.


def test_deform_conv_with_uneven_pads():
    text = """(float[N,4,5,6] x, float[N,24,3,6] offset, float[N,12,3,6] mask) => (y) {
        y = DeformConv<group = 2, offset_group = 2, pads = [0, 2, 2, 0], strides = [2, 1],
                       dilations = [1, 2]>(x, w, offset, b, mask) }"""
    model = parsed(text, w=random(6, 2, 3, 2), b=random(6))
    inputs = {"x": random(2, 4, 5, 6), "offset": random(2, 24, 3, 6), "mask": random(2, 12, 3, 6)}
    expected = ReferenceEvaluator(model).run(None, inputs)
    assert_close(run(compiled(model), inputs.values()), expected)


@pytest.mark.parametrize("rank", [1, 3])
def test_deform_conv_of_another_rank(rank):
    """Half a pixel along the last axis gives the mean of two plain convolutions."""
    x, weight = random(1, 2, *[4] * rank), random(3, 2, *[2] * rank)
    offset = np.zeros((1, 2**rank * rank, *[3] * rank), np.float32)
    offset[:, rank - 1 :: rank] = 0.5
    shifted = np.concatenate([x[..., 1:], np.zeros_like(x[..., :1])], -1)
    signature = f"(float{list(x.shape)} x) => (y)"
    plain = parsed(f"{signature} {{ y = Conv(x, w) }}", w=weight)
    model = parsed(f"{signature} {{ y = DeformConv(x, w, offset) }}", w=weight, offset=offset)
    assert_close(run(compiled(model), [x]), onnx_runtime(plain, [(x + shifted) / 2]))
