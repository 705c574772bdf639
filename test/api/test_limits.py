"""The limits in docs/limits.md: what is within them works, and what is not is refused at once."""

import gc
import os
import signal
import threading

import pytest
import torch
import torch.nn.functional as F
from harness import assert_same, memory_cap, randn
from torch.export import Dim

import torchloom
from torchloom.runtime import jit


def enlarged(x, size):
    return F.interpolate(x, (size, size), mode="bilinear")


@pytest.mark.parametrize("backend", ["native", "interpreter"])
def test_an_absurd_size_is_refused_before_any_table_is_made(backend):
    x, shapes = randn(1, 1, 4, 4), (None, Dim.DYNAMIC)
    program = torchloom.compile(enlarged, (x, 9), dynamic_shapes=shapes, backend=backend)
    for size in (10**8, 30_000):  # beyond any machine, and beyond the cap
        with memory_cap(), pytest.raises(torchloom.InputError, match=f"{4 * size**2:,} bytes"):
            program(x, size)
    assert_same(program(x, 11), enlarged(x, 11))


def test_an_absurd_static_size_costs_the_compiler_nothing():
    with memory_cap(), pytest.raises(torchloom.InputError, match="needs a buffer of"):
        torchloom.compile(enlarged, (x := randn(1, 1, 4, 4), 10**8))(x, 10**8)


def test_rank():
    x = randn(*[2] * 5, *[1] * 27)
    assert_same(torchloom.compile(lambda x: x.sum(1) * 2, (x,))(x), x.sum(1) * 2)
    with pytest.raises(torchloom.CompileError, match="may have 32 dimensions, not 33"):
        torchloom.compile(lambda x: x[None] * 2, (x,))


def test_nested_arguments():
    def nest(depth):
        value = randn(2)
        for _ in range(depth):
            value = [value]
        return value

    assert_same(torchloom.compile(lambda x: x, (nest(100),))(nest(100)), nest(100))
    with pytest.raises(torchloom.CompileError, match="nested too deeply"):
        torchloom.compile(lambda x: x, (nest(2000),))


def test_nested_text(tmp_path):
    def nest(depth):
        body = "scf.if %true {\n" * depth + "}\n" * depth
        text = f"func.func @main() {{\n%true = arith.constant true\n{body}return\n}}"
        (tmp_path / "m.mlir").write_text(text)
        return tmp_path / "m.mlir"

    assert torchloom.compile(nest(50))() is None
    with pytest.raises(torchloom.CompileError, match="nested too deeply"):
        torchloom.compile(nest(5000))


def test_text_that_is_too_large(tmp_path):
    (path := tmp_path / "m.mlir").touch()
    for size, reason in ((5 << 30, "more than the 4 GiB"), (3 << 30, "not enough memory")):
        os.truncate(path, size)
        with memory_cap(), pytest.raises(torchloom.CompileError, match=reason):
            torchloom.compile(path)


def test_ctrl_c_does_not_wait_for_llvm(monkeypatch):
    released = threading.Event()

    def busy(*_):
        signal.pthread_kill(threading.main_thread().ident, signal.SIGINT)
        released.wait(60)
        finished.append(True)

    finished = []
    signal.signal(signal.SIGINT, signal.default_int_handler)  # A background job ignores it.
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(jit, "target_machine", busy)
        torchloom.compile(torch.relu, (randn(3),))
    assert not finished
    released.set()
    assert gc.isenabled()
    assert_same(torchloom.compile(torch.relu, (randn(3),))(randn(3)), randn(3).relu())


def test_a_result_outlives_later_calls_and_its_program():
    x = randn(1, 1, 200, 200)
    program = torchloom.compile(torch.neg, (x,))
    tensor, array = program(x), program(x.numpy())
    for _ in range(5):
        program(x + 1)
    del program
    gc.collect()
    assert torch.equal(tensor, -x)
    assert torch.equal(torch.from_numpy(array), -x)
