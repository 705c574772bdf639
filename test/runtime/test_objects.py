"""Kernels are compiled apart, on several threads, and linked into one object file."""

import shutil
import subprocess
import threading

import pytest
import torch.nn.functional as F
from harness import randn

from torchloom.base.target import TARGETS, host
from torchloom.dialects.targets import set_target
from torchloom.driver import pipelines
from torchloom.driver.compilation import import_entry
from torchloom.lowering.backends import backend_of
from torchloom.lowering.llvm import objects
from torchloom.lowering.llvm.linker import link
from torchloom.runtime.interruptible import map_on_threads
from torchloom.runtime.jit import compile_object

WEIGHT = randn(16, 16, 3, 3)
# Each has constants of its own, which the linker must move apart.
CALLEE = """
@table = private constant [2 x i32] [i32 1000, i32 40]
define hidden i32 @kernel(i64 %n) {
  %place = getelementptr i32, ptr @table, i64 %n
  %x = load volatile i32, ptr %place
  ret i32 %x
}"""
CALLER = """
@table = private constant [2 x i32] [i32 7, i32 2]
declare i32 @callee(i64)
define i32 @main() {
  %x = call i32 @callee(i64 1)
  %y = load volatile i32, ptr getelementptr (i32, ptr @table, i64 1)
  %sum = add i32 %x, %y
  ret i32 %sum
}"""


def network(x):
    return F.max_pool2d(F.conv2d(x, WEIGHT, stride=2).sigmoid(), 2).softmax(1)


def test_the_code_is_the_same_on_any_number_of_threads(monkeypatch):
    module, _ = import_entry(network, (randn(1, 16, 20, 20),), None)
    set_target(module, "x86-64-v4")
    pipelines.run(module, pipelines.TO_LOOM, pipelines.TO_LOOPS)
    made = set()
    for threads in (1, 8, 8, 3):
        monkeypatch.setattr(objects, "default_threads", lambda: threads)
        made.add(backend_of(module).generate(module).object)
    assert len(made) == 1


@pytest.mark.parametrize("is_native", [True, False])
def test_the_systems_linker_takes_the_result(is_native, tmp_path):
    target = host() if is_native else TARGETS["aarch64"]
    compiler, *runner = ["cc"] if is_native else ["aarch64-linux-gnu-gcc", "qemu-aarch64"]
    if not all(map(shutil.which, (compiler, *runner))):
        pytest.skip(f"needs {compiler}")
    caller = compile_object(target, [CALLER], ["main"])
    callee = compile_object(target, [CALLEE], ["kernel"])
    linked = link([(caller, str), (callee, lambda name: name.replace("kernel", "callee"))])
    (tmp_path / "both.o").write_bytes(linked)
    subprocess.run([compiler, "-static", "both.o", "-o", "both"], cwd=tmp_path, check=True)
    assert subprocess.run([*runner, tmp_path / "both"]).returncode == 42


def test_threads_work_at_the_same_time():
    meeting = threading.Barrier(3, timeout=60)
    assert map_on_threads(lambda n: (meeting.wait(), n)[1], range(6), 3) == list(range(6))


def test_an_error_on_a_thread_reaches_the_caller():
    with pytest.raises(ZeroDivisionError):
        map_on_threads(lambda n: 1 / n, [2, 1, 0, 3], 2)
