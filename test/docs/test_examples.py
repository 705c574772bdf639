"""Every block of Python in the manual runs."""

import re
import runpy
import textwrap
from importlib import import_module
from pathlib import Path

import harness
import pytest
import torch
from PIL import Image

from torchloom.lowering.linalg import OPS
from torchloom.passes.onnx import converts, elementwise

ROOT = Path(__file__).parents[2]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]

# These need something first, so each has a test of its own. See also `test_examples_on_gpu.py`.
APART = {"adding-an-op.md", "neighbours.md", "onnx.md", "gpu.md"}


def blocks_of(page):
    text = (ROOT / page).read_text("utf-8")
    return [textwrap.dedent(b) for b in re.findall(r"```py\w*\n(.*?) *```", text, re.DOTALL)]


def run(block, **names):
    exec(block, names)
    return names


@pytest.mark.parametrize(
    "page", [p for p in PAGES if blocks_of(p) and p.name not in APART], ids=lambda p: p.name
)
def test_the_python_in_the_manual_runs(page):
    for block in blocks_of(page):
        run(block)


def test_the_routes_to_torch_mlir_and_iree_run():
    for package in ("torch_mlir", "iree.compiler", "iree.runtime"):
        pytest.importorskip(package)
    from_torch_mlir, to_iree = blocks_of("docs/neighbours.md")
    run(from_torch_mlir)
    run(to_iree)


@pytest.mark.parametrize(
    "op, family, start", [("select.int", "views", 0), ("adaptive_avg_pool1d", "pool", 3)]
)
def test_an_added_op_works_in_place_of_the_real_one(monkeypatch, op, family, start):
    rule, lowering, test = blocks_of("docs/adding-an-op.md")[start : start + 3]
    monkeypatch.delitem(OPS, op)
    run(rule, **vars(import_module(f"torchloom.shape_lib.rules.{family}")))
    run(lowering, **vars(import_module(f"torchloom.lowering.linalg.{family}")))
    [case] = eval(f"{{{test}}}", vars(harness)).values()
    case.check()


def test_the_onnx_example_runs_on_the_added_operator(monkeypatch, tmp_path):
    parser = pytest.importorskip("onnx.parser")
    example, converter = blocks_of("docs/onnx.md")
    monkeypatch.delitem(converts, "Gelu")
    run(converter, **vars(elementwise))
    model = parser.parse_model("""<ir_version: 10, opset_import: ["": 20]>
        main (float[N,3,224,224] input) => (y) { y = Gelu<approximate="tanh">(input) }""")
    (tmp_path / "model.onnx").write_bytes(model.SerializeToString())
    monkeypatch.chdir(tmp_path)
    names = run(example)
    expected = torch.nn.functional.gelu(torch.from_numpy(names["images"]), approximate="tanh")
    torch.testing.assert_close(torch.from_numpy(names["scores"]), expected)


def test_the_demo_equals_eager_and_draws_a_picture(capsys, monkeypatch, tmp_path):
    monkeypatch.setattr("sys.argv", ["demo.py"])
    monkeypatch.setattr(torch, "set_num_threads", lambda threads: None)
    monkeypatch.chdir(tmp_path)
    runpy.run_path(str(ROOT / "examples/demo.py"))
    assert "equal to eager" in capsys.readouterr().out
    assert Image.open("demo.jpg").width > 1000


def test_the_detector_equals_transformers_and_draws_its_boxes(capsys, monkeypatch, tmp_path):
    for package in ("timm", "transformers"):
        pytest.importorskip(package)
    try:
        import_module("huggingface_hub").hf_hub_download("facebook/detr-resnet-50", "config.json")
    except OSError as error:
        pytest.skip(f"cannot download the model: {error}")
    photo = Image.fromarray(pytest.importorskip("skimage.data").coffee()[:330])  # Wide.
    monkeypatch.chdir(tmp_path)
    photo.save("coffee.png")
    monkeypatch.setattr("sys.argv", ["detect.py", "coffee.png", "-o", "boxes.png"])
    runpy.run_path(str(ROOT / "examples/detect.py"))
    assert re.search(r"as in transformers:.*%  cup at", capsys.readouterr().out, re.DOTALL)
    drawn = Image.open("boxes.png")
    assert drawn.size == photo.size and drawn.tobytes() != photo.tobytes()


def test_the_tour_of_the_levels_equals_eager(capsys):
    runpy.run_path(str(ROOT / "examples/levels.py"))
    assert "equal to eager" in capsys.readouterr().out
