"""NonMaxSuppression against ONNX Runtime."""

import numpy as np
import pytest
from onnx_harness import assert_close, check, compiled, onnx, onnx_runtime, parsed, random, run

import torchloom
from torchloom.compiler import build_program
from torchloom.frontend.mlir.parser import parse_text


def model(operands="limit, iou, least", attributes="", sizes=("B", "C", "N")):
    images, classes, count = sizes
    types = {"limit": "int64[1]", "iou": "float[1]", "least": "float[1]"}
    more = "".join(f", {type_} {name}" for name, type_ in types.items() if name in operands)
    return parsed(
        f"""(float[{images},{count},4] boxes, float[{images},{classes},{count}] scores{more}) => (y)
        {{ y = NonMaxSuppression{attributes}(boxes, scores{", " * bool(operands)}{operands}) }}"""
    )


def inputs(images, classes, count, limit=2**63 - 1, iou=0.25, least=-0.5, step=0):
    """Corners come in any order. With a `step`, scores tie and overlaps are simple fractions."""
    boxes, scores = 3 * random(images, count, 4), random(images, classes, count, seed=1)
    if step:
        boxes, scores = (np.round(x / step) * step for x in (boxes, scores))
    return [boxes, scores, np.array([limit]), *np.array([[iou], [least]], np.float32)]


def spoiled(arrays, has_nan_scores):
    boxes, scores, *_ = arrays
    for n, value in enumerate([np.nan, np.inf, -np.inf, 3e38]):
        boxes.reshape(-1)[n::31] = value
        scores.reshape(-1)[n::17] = value if n or has_nan_scores else 0
    return arrays


def crowded(arrays):
    """The first image's boxes are equal but for two, of which one has the worst score."""
    boxes, scores, *_ = arrays
    boxes[0] = [0, 0, 1, 1]
    boxes[0, scores[0, 0].argsort()[[0, 700]]] += [[5], [9]]
    return arrays


@pytest.mark.parametrize(("attributes", "given"), [("", 5), ("<center_point_box=1>", 4)])
def test_any_sizes_thresholds_and_limits(attributes, given):
    """Without a score threshold, ONNX Runtime has no order for a score that is NaN."""
    tried = [
        *(inputs(2, 3, 90, limit) for limit in (2**63 - 1, 17, 1, 0, -3)),
        *(inputs(1, 2, 300, iou=iou, least=0, step=1) for iou in (0, 0.2, 1 / 3, 0.5, 1)),
        *(inputs(*sizes) for sizes in [(0, 2, 5), (2, 0, 5), (2, 2, 0), (9, 30, 1)]),
        *(crowded(inputs(2, 2, 900, 3, least=least)) for least in (-9, -0.5)),
        inputs(2, 2, 40, least=9),
        inputs(1, 2, 300, 9, step=1),
        *(spoiled(inputs(2, 2, *sizes), given == 5) for sizes in [(90,), (900, 5)]),
    ]
    operands = ", ".join(["limit", "iou", "least"][: given - 2])
    check(model(operands, attributes), *(arrays[:given] for arrays in tried))


@pytest.mark.parametrize(
    ("operands", "given"), [("", 2), ("limit", 3), ("limit, iou", 4), ('limit, "", least', 4)]
)
def test_optional_inputs(operands, given):
    check(model(operands, sizes=(2, 2, 40)), inputs(2, 2, 40, 5)[:given])


def test_the_limit_that_exporters_write_for_none():
    graph = parsed(
        """(float[2,N,4] boxes, float[2,3,N] scores) => (y)
        { y = NonMaxSuppression(boxes, scores, limit, iou) }""",
        limit=np.array([2**63 - 1]),
        iou=np.float32([0.25]),
    )
    check(graph, *(inputs(2, 3, count, step=0.5)[:2] for count in (90, 0)))


def test_plain_linalg_keeps_to_the_limit(tmp_path):
    onnx.save(graph := model(sizes=(1, 2, 20)), path := tmp_path / "m.onnx")
    program = build_program(parse_text(torchloom.lower(path, to="linalg")), None, "interpreter")
    for limit in (0, 3, 99):
        arrays = inputs(1, 2, 20, limit)
        assert_close(run(program, arrays), onnx_runtime(graph, arrays))


def test_a_threshold_outside_its_range_is_an_input_error():
    program = compiled(model(sizes=(1, 1, 5)))
    for iou in (-0.1, 1.5, np.nan):
        with pytest.raises(torchloom.InputError, match="iou_threshold must be from 0 to 1"):
            program(*inputs(1, 1, 5, iou=iou))
