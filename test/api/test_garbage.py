"""What a compile must not leave behind. `test/endurance/leaks.py` measures the memory itself."""

import gc
import inspect
import weakref

import pytest
import torch
import torch.nn.functional as F
from harness import ANY_SIZE, randn
from torch.fx.graph_module import _loader
from xdsl.dialects.builtin import ModuleOp

import torchloom
from torchloom.frontend.pytorch.capture.export import capture

X = randn(1, 3, 8, 9)


def halve(x):
    return F.avg_pool2d(x, 2)


@pytest.mark.parametrize("compiler", [torchloom.compile, torchloom.lower])
def test_ir_is_garbage_when_the_collector_resumes(compiler, monkeypatch):
    exported, survivors = capture(halve, (X,), None), []
    compiler(exported)

    def resume(enable=gc.enable):
        gc.collect(0)
        survivors.append([x for x in gc.get_objects(1) if type(x) is ModuleOp])
        enable()

    gc.collect(1)
    monkeypatch.setattr(gc, "enable", resume)
    compiler(exported)
    assert survivors == [[]]


def test_the_source_of_our_graphs_is_forgotten_and_not_that_of_others():
    theirs = torch.fx.symbolic_trace(halve)
    before = list(_loader.eval_cache)
    torchloom.lower(halve, (X,), to="torch")
    assert list(_loader.eval_cache) == before
    assert "avg_pool2d" in inspect.getsource(theirs.forward)


def test_a_dynamic_export_is_freed():
    [x] = capture(halve, (X,), (ANY_SIZE,)).graph.find_nodes(op="placeholder")
    shape_env = weakref.ref(x.meta["val"].fake_mode.shape_env)
    del x
    capture(torch.relu, (X,), None)
    gc.collect()
    gc.collect()  # The first freed the tensors, which held it from C++.
    assert shape_env() is None
