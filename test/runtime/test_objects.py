"""Kernels are compiled apart, on several threads."""

import threading

import pytest
import torch.nn.functional as F
from harness import assert_same, randn

import torchloom
from torchloom.dialects.targets import set_target
from torchloom.driver import pipelines
from torchloom.driver.compilation import import_entry
from torchloom.lowering.backends import backend_of
from torchloom.lowering.llvm import objects
from torchloom.runtime.interruptible import map_on_threads

WEIGHT = randn(16, 16, 3, 3)


def network(x):
    return F.max_pool2d(F.conv2d(x, WEIGHT, stride=2).sigmoid(), 2).softmax(1)


def test_the_code_is_the_same_on_any_number_of_threads(monkeypatch):
    module, _ = import_entry(network, (randn(1, 16, 20, 20),), None)
    set_target(module, "x86-64-v4")
    pipelines.run(module, pipelines.TO_LOOM, pipelines.TO_LOOPS)
    made = set()
    for threads in (1, 8, 8, 3):
        monkeypatch.setattr(objects, "default_threads", lambda: threads)
        made.add(backend_of(module).generate(module).objects)
    assert len(made) == 1


def test_a_saved_program_has_all_its_kernels(tmp_path):
    program = torchloom.compile(network, (x := randn(1, 16, 20, 20),))
    program.save(tmp_path / "network.loom")
    loaded = torchloom.load(tmp_path / "network.loom")
    assert loaded._code.objects == program._code.objects
    assert len(loaded._code.objects) > 2
    assert_same(loaded(x), network(x))


def test_threads_work_at_the_same_time():
    meeting = threading.Barrier(3, timeout=60)
    assert map_on_threads(lambda n: (meeting.wait(), n)[1], range(6), 3) == list(range(6))


def test_an_error_on_a_thread_reaches_the_caller():
    with pytest.raises(ZeroDivisionError):
        map_on_threads(lambda n: 1 / n, [2, 1, 0, 3], 2)
