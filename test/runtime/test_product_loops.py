"""The instructions of a product's innermost loop, on processors that a test may not run on."""

import re

import llvmlite.binding as llvm
import pytest
import torch.nn.functional as F
from harness import channels_last, randn

from torchloom.base.target import TARGETS
from torchloom.dialects.targets import set_target
from torchloom.driver import pipelines
from torchloom.driver.compilation import import_entry
from torchloom.lowering.llvm.cpu import emit_llvm
from torchloom.runtime.jit import optimize, target_machine

MATRIX, FILTERS = randn(192, 384), randn(64, 64, 3, 3)
LAYERS = {
    "linear": (lambda x: F.gelu(F.linear(x, MATRIX)), randn(96, 384)),
    "in_registers": (lambda x: F.linear(x, MATRIX).relu(), randn(96, 384)),
    "winograd": (lambda x: F.conv2d(x, FILTERS, padding=1), channels_last(randn(1, 64, 24, 24))),
}
# The multiply-add, how many there are for one channel, and the most other instructions.
LOOPS = {
    "x86-64-v3": (r"vfmadd231ps.*%ymm", 12, 15),
    "x86-64-v4": (r"vfmadd231ps.*%zmm", 24, 17),
    "aarch64": (r"fmla\sv\d+\.4s", 24, 17),
}


def assembly(layer, name, is_brief):
    function, x = LAYERS[layer]
    module, _ = import_entry(function, (x,), None)
    set_target(module, name)
    pipelines.run(module, pipelines.TO_LOOM, pipelines.TO_LOOPS)
    machine, code = target_machine(TARGETS[name]), llvm.parse_assembly(emit_llvm(module)[0])
    optimize(code, TARGETS[name], machine, ["main"], is_brief)
    return machine.emit_assembly(code)


@pytest.mark.parametrize("is_brief", [False, True])
@pytest.mark.parametrize("name", LOOPS)
@pytest.mark.parametrize("layer", LAYERS)
def test_the_sums_fill_the_registers_and_never_leave_them(layer, name, is_brief):
    multiply_add, count, others = LOOPS[name]
    loops = re.findall(
        r"^(\.LBB\w+):\n((?:\t.*\n)*?\t.*\1\n)", assembly(layer, name, is_brief), re.M
    )
    bodies = [re.findall(r"^\t[^.].*", body, re.M) for _, body in loops]
    # Winograd's transforms are longer loops, which may have as many.
    full = [x for x in bodies if len(re.findall(multiply_add, "\n".join(x))) == count]
    body = min(full, key=len)
    assert len(body) <= count + others
    assert not any(re.search(r"%rsp|\[sp", line) for line in body)
    assert any(re.match(r"\t(prefetcht1|prfm)", line) for line in body)
