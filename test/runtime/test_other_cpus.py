"""Code for other processors compiles, and the loops made for their vectors are right."""

import platform

import pytest
import torch
import torch.nn.functional as F
from harness import assert_same, channels_last, integers, randn

from torchloom import pipelines
from torchloom.compiler import build_program, import_entry
from torchloom.lowering.llvm.emitter import emit_llvm
from torchloom.lowering.loops.bufferize import convert_linalg_to_loops
from torchloom.lowering.target import Target
from torchloom.runtime.jit import compile_object
from torchloom.runtime.threads import pool_source

X86, ARM = "x86_64-unknown-linux-gnu", "aarch64-unknown-linux-gnu"
TARGETS = {
    "baseline": Target(X86, "x86-64", frozenset({"sse2"})),
    "avx512": Target(X86, "x86-64-v4", frozenset({"avx2", "avx512f", "avx512bw", "f16c", "fma"})),
    "aarch64": Target(ARM, "generic", frozenset({"neon"})),
}
ELF_MACHINES = {X86: 62, ARM: 183}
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


@pytest.mark.parametrize("name", TARGETS)
def test_target(name, monkeypatch):
    target = TARGETS[name]
    monkeypatch.setitem(
        pipelines.PASSES, "convert-linalg-to-loops", lambda m: convert_linalg_to_loops(m, target)
    )
    module, calling = import_entry(every_schedule, INPUTS, None)
    pipelines.run(module, pipelines.TO_LOOM, pipelines.TO_LOOPS)
    text, _ = emit_llvm(module, target)
    assert f"<{target.lanes(4)} x float>" in text
    for source in (text, pool_source(target.triple)):
        code = compile_object(source, target.triple, target.cpu, target.features)
        assert int.from_bytes(code[18:20], "little") == ELF_MACHINES[target.triple]
    runs_here = name == "baseline" and platform.machine() == "x86_64"
    program = build_program(
        module, calling, "native" if runs_here else "interpreter", target=target
    )
    with torch.no_grad():
        assert_same(program(*INPUTS), every_schedule(*INPUTS))
