import inspect

import pytest
import torch
import torch.nn.functional as F
from harness import randn
from xdsl.dialects import arith

import torchloom
from torchloom.driver import pipelines
from torchloom.lowering.linalg import OPS
from torchloom.lowering.llvm.instructions import emits

WEIGHT = randn(4, 3, 3, 3)


def model(x):
    y = F.conv2d(x, WEIGHT, padding=1).relu()
    z = F.avg_pool2d(y, 2)
    z = z - F.interpolate(y, scale_factor=0.5, mode="bilinear") * 3
    return {"difference": z.abs(), "none": None, "features": y}


def line_of(text):
    lines, first = inspect.getsourcelines(model)
    return first + next(n for n, line in enumerate(lines) if text in line)


def assert_blamed(stage, text):
    with pytest.raises(torchloom.TorchloomError) as caught:
        torchloom.check(model, (randn(1, 3, 8, 10),))
    assert str(caught.value).startswith(f"{__file__}:{line_of(text)}: error: ")
    assert f"after {stage}: " in str(caught.value)
    return str(caught.value)


def test_a_right_program_is_reported_stage_by_stage():
    report = torchloom.check(model, (randn(1, 3, 8, 10),)).splitlines()
    stages = [line.removesuffix(": equal to eager") for line in report]
    assert (stages[0], stages[-1]) == ("import and plain lowering", "native code")
    assert {"loom-fold-small-constants", "loom-fuse", "loom-emit-loops"} <= set(stages)


def test_a_wrong_pass_is_named_with_the_line_that_it_broke(monkeypatch):
    fuse = pipelines.PASSES["loom-fuse"].apply

    def add_instead_of_subtracting(self, context, module):
        for op in [op for op in module.walk() if op.name == "arith.subf"]:
            op.parent.insert_op_before(wrong := arith.AddfOp(*op.operands), op)
            op.result.replace_all_uses_with(wrong.result)
        fuse(self, context, module)

    monkeypatch.setattr(pipelines.PASSES["loom-fuse"], "apply", add_instead_of_subtracting)
    assert "'torch.aten.sub.Tensor' first differs" in assert_blamed("loom-fuse", "z - F")


def test_a_pass_that_drops_an_output_is_named(monkeypatch):
    def drop_last_result(self, context, module):
        [function] = module.ops
        function.body.block.last_op.operands = function.body.block.last_op.operands[:-1]
        function.update_function_type()

    monkeypatch.setattr(pipelines.PASSES["cse"], "apply", drop_last_result)
    assert "1 results instead of 2" in assert_blamed("cse", "conv2d")


def test_a_wrong_lowering_is_named(monkeypatch):
    monkeypatch.setattr(OPS["abs"], "lowering", lambda b, result, x: x)
    assert_blamed("import and plain lowering", "z.abs()")


def test_wrong_native_code_is_named(monkeypatch):
    monkeypatch.setitem(emits, "arith.maximumf", lambda w, op, a, b: a)
    assert_blamed("native code", "relu()")


def test_text_is_checked_against_the_ops_that_it_names(tmp_path):
    x = randn(1, 3, 8, 10)
    (path := tmp_path / "m.mlir").write_text(
        torchloom.lower(lambda x: model(x.to(torch.float32))["difference"].half(), x, to="torch")
    )
    assert torchloom.check(path, x).endswith("native code: equal to eager")
