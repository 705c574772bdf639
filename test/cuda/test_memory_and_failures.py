"""What a call on a GPU allocates, when it returns to Python, and what a failure leaves behind."""

import gc
import subprocess
import sys
import weakref
from pathlib import Path

import emulator
import pytest
import torch
import torch.nn.functional as F
from harness import ANY_SIZE, assert_same, channels_last, randn
from test_kernels import needs_cc

import torchloom
from torchloom.base import torch_calls
from torchloom.driver import compilation
from torchloom.lowering import backends
from torchloom.runtime import abi, cuda
from torchloom.runtime.arrays import torch_tensors
from torchloom.runtime.workspace import Workspace

pytestmark = needs_cc
X = randn(1, 2, 6, 5)


class Allocator:
    """Stands between a program and torch's allocator."""

    def __init__(self):
        self.made, self.is_short = [], lambda size: False

    def maker(self, shape, strides, dtype, device):
        def make():
            x = torch.empty_strided(shape, strides, dtype=dtype, device=device)
            if self.is_short(x.nbytes):
                del x
                raise torch.OutOfMemoryError("CUDA out of memory")
            self.made.append((x.nbytes, weakref.ref(x)))
            return x

        return make

    def sizes(self):
        return [size for size, _ in self.made]

    def held(self):
        return [size for size, x in self.made if x() is not None]


@pytest.fixture
def allocator(monkeypatch):
    torch_tensors()  # The CPU's must not get the stand-in.
    monkeypatch.setattr(torch_calls, "tensor_maker", (allocator := Allocator()).maker)
    return allocator


@pytest.fixture
def requests(monkeypatch):
    kinds, serve = [], Workspace.serve
    monkeypatch.setattr(Workspace, "serve", lambda *args: kinds.append(args[1]) or serve(*args))
    return kinds


@pytest.fixture(autouse=True)
def driver():
    gc.collect()
    with emulator.emulated() as driver:
        yield driver
    driver.failing.clear()


def pools(x):
    for _ in range(4):
        x = F.max_pool2d(x, 3, 1, 1) - 1
    return x


def compiled(model=pools, sizes=ANY_SIZE):
    return torchloom.compile(model, (X,), dynamic_shapes=(sizes,), backend="cuda")


@pytest.mark.parametrize("sizes", [None, ANY_SIZE], ids=["static", "dynamic"])
def test_a_call_is_one_native_call_with_one_arena(driver, allocator, requests, sizes):
    program = compiled(sizes=sizes)
    inputs = [X, randn(1, 2, 30, 9), randn(1, 2, 3, 3)] if sizes else [X]
    for x in inputs * 2:
        program(x)
    for x in inputs:
        requests.clear(), allocator.made.clear(), driver.calls.clear()
        assert_same(program(x + 1), pools(x + 1))
        assert driver.calls.count("cuLaunchKernel") == 4
        assert (requests, allocator.held()) == ([], [])
        arena, result = allocator.sizes()
        assert result == x.nbytes
        assert arena == 2 * (x.nbytes + -x.nbytes % abi.DEVICE_ALIGNMENT)


def test_a_smaller_call_calls_back_only_for_its_result_and_then_takes_less(allocator, requests):
    program = compiled()
    program(randn(1, 2, 40, 40))
    requests.clear()
    assert_same(program(X), pools(X))
    assert requests == [abi.GROW]
    allocator.made.clear()
    program(randn(1, 2, 5, 5))
    assert max(allocator.sizes()) == 2 * abi.DEVICE_ALIGNMENT


def test_an_arena_for_the_last_call_need_not_fit(allocator):
    program = compiled()
    program(randn(1, 2, 40, 40))
    allocator.is_short = lambda size: size > 1000
    assert_same(program(X), pools(X))


def test_sizes_from_data_may_outgrow_the_arena():
    def model(x):
        return x[x > 0].cumsum(0).flip(0).cumsum(0)

    program = compiled(model, None)
    for x in (X - 1, X - 1, X.abs(), -X.abs(), X, X.abs()):
        assert_same(program(x), model(x))


def test_calls_that_overlap_share_no_memory(driver, monkeypatch):
    program, launch, inner = compiled(), driver.cuLaunchKernel, []
    program(X)

    def interrupted(*arguments):
        launch(*arguments)
        monkeypatch.delattr(driver, "cuLaunchKernel")
        inner.append(program(-X))

    monkeypatch.setitem(vars(driver), "cuLaunchKernel", interrupted)
    assert_same([program(X), *inner], [pools(X), pools(-X)])


def test_each_call_asks_for_the_stream(monkeypatch):
    program = compiled()
    program(X), program(X)
    monkeypatch.setattr(emulator, "STREAM", 2**40 + 8)  # The driver accepts no other.
    assert_same(program(X), pools(X))


def test_constants_are_aligned_in_one_block(allocator, monkeypatch):
    monkeypatch.setattr(cuda, "_BYTES_PER_UPLOAD", 1024)
    weights = [randn(n, seed=n) for n in (70, 700, 71, 33, 90)]

    def model(x):
        return [x.flatten()[:1] * weight for weight in weights]

    program = compiled(model, None)
    assert allocator.sizes() == [512 + 2816 + 512 + 256 + 512]
    assert not program._executable.layout.constants
    assert_same(program(X), model(X))


def test_another_device_gets_the_constants_from_the_first():
    weight = randn(1, 2, 6, 5, seed=3)
    program = compiled(lambda x: x * weight + weight.flip(2), None)
    program._executable._loaded.clear()
    assert_same(program(X), X * weight + weight.flip(2))


def test_equal_kernels_share_their_code():
    assert compiled(sizes=None)._executable.ptx.count(".entry") < 4


def selected(x):
    return pools(x)[x > 0]


@pytest.mark.parametrize("name", [x for x in abi.DRIVER_FUNCTIONS if x != "cuCtxPopCurrent"])
def test_a_failure_within_a_call(driver, allocator, name):
    program = compiled(selected, None)
    for _ in range(2):  # without a precedent, and with one
        allocator.made.clear()
        driver.failing[name] = 719
        with pytest.raises(torchloom.TorchloomError, match=f"{name} .*LAUNCH_FAILED") as failure:
            program(X)
        assert failure.traceback
        assert (driver.contexts, allocator.held()) == ([], [])
        driver.failing.clear()
        assert_same(program(X), selected(X))


def test_the_first_of_two_failures_is_reported(driver):
    program = compiled()
    for failing, message in [
        ({"cuCtxPopCurrent": 201}, "cuCtxPopCurrent failed"),
        ({"cuLaunchKernel": 54321}, "cuLaunchKernel failed with CUDA's error 54321"),
    ]:
        driver.failing |= failing
        with pytest.raises(torchloom.TorchloomError, match=message):
            program(X)
        driver.contexts.pop()


@pytest.mark.parametrize(
    "name",
    [
        *("cuCtxPushCurrent", "cuCtxSynchronize", "cuModuleUnload"),
        *("cuModuleLoadData", "cuModuleGetFunction", "cuGetProcAddress"),
    ],
)
def test_a_failure_while_loading(driver, allocator, name):
    usable = compiled(torch.neg)
    compiled(torch.neg)
    gc.collect()
    allocator.made.clear()
    driver.failing[name] = 2
    with pytest.raises(torchloom.TorchloomError, match=f"{name} .*OUT_OF_MEMORY"):
        compiled(lambda x: x + X, None)
    assert (driver.contexts, allocator.made) == ([], [])
    driver.failing.clear()
    assert_same(usable(X), -X)


@pytest.mark.parametrize("is_repeated", [False, True])
def test_a_lack_of_memory_at_any_point(driver, allocator, is_repeated):
    program = compiled(lambda x: (x + 1, pools(x)))
    for allowed in range(3 if is_repeated else 4):
        if is_repeated:
            program(X)
        allocator.made.clear()
        allocator.is_short = lambda size, allowed=allowed: len(allocator.made) >= allowed
        with pytest.raises(
            torchloom.TorchloomError, match="empty_strided failed: CUDA out"
        ) as kept:
            program(X)
        assert kept.traceback
        assert (driver.contexts, allocator.held()) == ([], [])
        allocator.is_short = lambda size: False
    assert_same(program(X), (X + 1, pools(X)))


def test_a_lack_of_memory_for_constants_or_a_copy(allocator, monkeypatch):
    program, other = compiled(), channels_last(X)
    allocator.is_short = lambda size: True
    with pytest.raises(torchloom.TorchloomError, match="empty_strided failed: CUDA out of memory"):
        compiled(lambda x: x + X, None)
    monkeypatch.setattr(torch.Tensor, "contiguous", lambda x: allocator.maker((), (), None, None)())
    with pytest.raises(torch.OutOfMemoryError, match="contiguous failed: CUDA out of memory"):
        program(other)


def test_ctrl_c_ends_a_loop(driver, allocator, monkeypatch):
    def model(x):
        return torch.while_loop(lambda x: x.sum() > -50, lambda x: (x.abs().neg() * 2,), (x,))

    def serve(workspace, kind, *arguments, serve=Workspace.serve):
        if kind == abi.POLL:
            raise KeyboardInterrupt
        serve(workspace, kind, *arguments)

    program = compiled(model, None)
    allocator.made.clear()
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(Workspace, "serve", serve)
        program(X * 0)
    assert (driver.contexts, allocator.held()) == ([], [])
    assert_same(program(torch.ones_like(X) / 8)[0], -torch.ones_like(X))


def test_programs_are_cached(tmp_path, monkeypatch):
    monkeypatch.setenv("TORCHLOOM_CACHE_DIR", str(tmp_path))
    monkeypatch.delenv("TORCHLOOM_CACHE_BYTES")
    made = []
    for name in ("compile_object", "compile_ptx"):
        make = getattr(backends, name)
        monkeypatch.setattr(backends, name, lambda *x, n=name, f=make: made.append(n) or f(*x))

    def compiles(seed, backend="cuda"):
        made.clear()
        weight, x = randn(2000, seed=seed), randn(2000, seed=9)
        program = torchloom.compile(lambda x: x * weight, (x,), backend=backend)
        assert_same(program(x), x * weight)
        return made

    assert compiles(1) == ["compile_object", "compile_ptx"]
    assert compiles(1) == []
    assert compiles(2) == ["compile_object"]
    assert compiles(1, "native") == ["compile_object"]
    assert compiles(1) == []
    for module in (backends, compilation):
        monkeypatch.setattr(module, "math_library_digest", lambda: "another release")
    assert compiles(1) == ["compile_object", "compile_ptx"]


def test_the_benchmark_runs_without_a_device():
    script = Path(__file__).parents[2] / "benchmarks" / "launching.py"
    run = subprocess.run([sys.executable, script, "--rounds=1"], capture_output=True, text=True)
    assert "| each further kernel of chain, dynamic |" in run.stdout, run.stderr
