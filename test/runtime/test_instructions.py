"""The instructions that the fastest loops count on, also for processors that are not at hand."""

import re

import llvmlite.binding as llvm
import pytest
import torch.nn.functional as F
from harness import channels_last, integers

from torchloom.base.target import TARGETS
from torchloom.dialects.targets import set_target
from torchloom.driver import pipelines
from torchloom.driver.compilation import import_entry
from torchloom.lowering.llvm.cpu import emit_llvm
from torchloom.runtime.jit import optimize, target_machine

WANTED = {
    "x86-64-v3": [r"vpshufb\s.*ymm", r"vpmaddwd\s.*ymm", r"vpackuswb\s.*ymm", "prefetcht1"],
    "x86-64-v4": [r"vpermw\s.*zmm", r"vpmaddwd\s.*zmm", r"vpackuswb\s.*zmm", "prefetcht1"],
    "aarch64": [r"tbl\s", r"s(mull|mlal)2?\s", r"prfm\s"],
}


def assembly(function, x, name):
    module, _ = import_entry(function, (x,), None)
    set_target(module, name)
    pipelines.run(module, pipelines.TO_LOOM, pipelines.TO_LOOPS)
    machine = target_machine(TARGETS[name])
    optimize(code := llvm.parse_assembly(emit_llvm(module)[0]), TARGETS[name], machine, ["main"])
    return machine.emit_assembly(code)


@pytest.mark.parametrize("name", WANTED)
def test_a_resize_of_bytes(name):
    x = channels_last(integers(1, 3, 100, 150))
    text = assembly(lambda x: F.interpolate(x, (64, 128), mode="bilinear", antialias=True), x, name)
    assert [pattern for pattern in WANTED[name] if not re.search(pattern, text)] == []
