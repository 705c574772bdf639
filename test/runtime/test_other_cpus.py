"""Code for other processors compiles, and the loops made for their vectors are right."""

import pytest
import torch
import torch.nn.functional as F
from harness import assert_same, channels_last, integers, randn

from torchloom.base.target import TARGETS, obstacle_to_running
from torchloom.compiler import build_program
from torchloom.dialects.targets import set_target
from torchloom.driver import pipelines
from torchloom.driver.compilation import import_entry
from torchloom.lowering.llvm.cpu import emit_llvm
from torchloom.runtime.jit import compile_object

ELF_MACHINES = {"x86_64": 62, "aarch64": 183}
WEIGHT = randn(40, 24, 3, 3) / 10
INPUTS = (randn(1, 24, 22, 21), channels_last(integers(1, 3, 40, 70)), randn(1, 9, 20, 2))


def every_schedule(x, image, grid):
    features = F.conv2d(x, WEIGHT, padding=1)
    return (
        F.conv2d(features, WEIGHT[:, :1], groups=40).softmax(-1),
        F.max_pool2d(x, 3, 2, 1, return_indices=True),
        F.interpolate(x.bfloat16(), (9, 40), mode="bicubic"),
        F.interpolate(image, (11, 23), mode="bilinear", antialias=True),
        F.grid_sample(x, grid, align_corners=False),
    )


@pytest.mark.parametrize("name", ["x86-64", "x86-64-v4", "aarch64"])
def test_target(name):
    target = TARGETS[name]
    module, calling = import_entry(every_schedule, INPUTS, None)
    set_target(module, name)
    pipelines.run(module, pipelines.TO_LOOM, pipelines.TO_LOOPS)
    text, _ = emit_llvm(module)
    assert f"<{target.lanes(4)} x float>" in text
    runs_here = not obstacle_to_running(target.triple, target.features)
    if not runs_here:
        code = compile_object(target, [text], ["main"])
        assert int.from_bytes(code[18:20], "little") == ELF_MACHINES[target.architecture]
    program = build_program(module, calling, "native" if runs_here else "interpreter")
    with torch.no_grad():
        assert_same(program(*INPUTS), every_schedule(*INPUTS))
