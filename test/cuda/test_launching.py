"""Choosing the cuda back end, and how it deals with the driver and with its caller."""

import gc
import shutil
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from emulator import emulated
from harness import ANY_SIZE, assert_same, integers, randn
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.export import Dim

import torchloom
from torchloom.dynamo import graphs as dynamo_graphs
from torchloom.frontend.pytorch.capture.export import capture
from torchloom.runtime.cuda_driver import primary_context
from torchloom.tools.cli import main

without_gpu = pytest.mark.skipif(torch.cuda.is_available(), reason="there is a GPU")
with_gpu = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")

ONE_LAUNCH = ["cuCtxGetCurrent", "cuCtxPushCurrent", "cuLaunchKernel", "cuCtxPopCurrent"]


@pytest.fixture
def driver():
    if not shutil.which("cc"):
        pytest.skip("the emulator needs a C compiler")
    gc.collect()
    with emulated() as driver:
        yield driver
    driver.failing.clear()
    assert not driver.contexts


def halve(x):
    return F.interpolate(x, scale_factor=0.5, mode="bilinear") + torch.ones(1, device=x.device)


def exported_on_gpu(function, *shape):
    with FakeTensorMode():
        x = torch.empty(shape, device="cuda")
    return capture(function, (x,), None)


@without_gpu
def test_without_a_device_the_error_says_so():
    with pytest.raises(torchloom.CompileError, match="needs an NVIDIA GPU"):
        torchloom.compile(halve, (randn(1, 1, 4, 4),), backend="cuda")


def test_examples_on_a_gpu_choose_the_back_end(driver):
    program, x = torchloom.compile(exported_on_gpu(halve, 1, 2, 8, 8)), randn(1, 2, 8, 8)
    driver.calls.clear()
    assert_same(program(x), halve(x))
    assert driver.calls == ONE_LAUNCH
    with pytest.raises(torchloom.InputError, match="on a CUDA device, but got a NumPy array"):
        program(x.numpy())


def test_check_refuses_a_model_on_a_gpu():
    with pytest.raises(torchloom.CompileError, match="check runs only on the CPU"):
        torchloom.check(exported_on_gpu(halve, 1, 2, 8, 8), randn(1, 2, 8, 8))


@pytest.mark.parametrize(("mode", "dtype"), [("bilinear", "f32"), ("area", "f16")])
def test_autocast_on_a_gpu_widens_a_resize(mode, dtype, monkeypatch):
    monkeypatch.setattr(torch.cuda.amp.common, "amp_definitely_not_available", lambda: False)

    def model(x):
        with torch.autocast("cuda"):
            return F.interpolate(x.half(), (3, 3), mode=mode)

    text = torchloom.lower(exported_on_gpu(model, 1, 2, 8, 8), to="torch")
    assert f"-> !torch.vtensor<[1,2,3,3],{dtype}> {{" in text


def test_a_result_on_the_cpu_is_refused():
    with pytest.raises(torchloom.CompileError, match="a result must be dense and on cuda"):
        torchloom.lower(exported_on_gpu(lambda x: (x + 1).cpu(), 3), to="ptx")


def test_torch_compile_leaves_products_to_pytorch():
    graph = exported_on_gpu(lambda x: F.max_pool2d(x @ x, 2), 1, 2, 4, 4).graph
    calls = [node for node in graph.nodes if node.op == "call_function"]
    assert list(map(dynamo_graphs.is_ours, calls)) == [False, True]


def test_only_a_size_from_data_waits_for_the_device(driver):
    x, shapes = randn(9), (None, Dim.DYNAMIC)
    by_number = torchloom.compile(
        lambda x, n: (x.repeat(n), 2 * n), (x, 3), dynamic_shapes=shapes, backend="cuda"
    )
    by_data = torchloom.compile(torch.nonzero, (x,), backend="cuda")
    driver.calls.clear()
    assert_same(by_number(x, 5), (x.repeat(5), 10))
    assert driver.calls == ONE_LAUNCH
    assert_same(by_data(x.relu()), x.relu().nonzero(), layout=False)
    assert driver.calls.count("cuStreamSynchronize") == 1


def test_a_context_that_is_current_is_left_alone(driver):
    program, x = torchloom.compile(torch.neg, (randn(4),), backend="cuda"), randn(4)
    with primary_context(0):
        driver.calls.clear()
        assert_same(program(x), -x)
        assert driver.calls == ["cuCtxGetCurrent", "cuLaunchKernel"]


def test_coordinates_and_weights_take_no_launch_of_their_own(driver):
    def model(x, grid):
        return halve(x), F.grid_sample(x, grid, align_corners=False)

    inputs = randn(1, 3, 8, 10), randn(1, 4, 4, 2)
    program = torchloom.compile(model, inputs, dynamic_shapes=(ANY_SIZE, None), backend="cuda")
    driver.calls.clear()
    assert_same(program(*inputs), model(*inputs))
    assert driver.calls.count("cuLaunchKernel") == 2


@pytest.mark.parametrize(
    "step",
    [
        lambda x, grid: F.grid_sample(x, grid, align_corners=False),
        lambda x, grid: F.fold(F.unfold(x, 3, padding=1), 4, 3, padding=1),
    ],
)
def test_a_chain_of_lookups_is_not_recomputed(driver, step):
    def model(x, grid):
        return step(step(step(x, grid), grid), grid)

    inputs = randn(1, 2, 4, 4), randn(1, 4, 4, 2)
    program = torchloom.compile(model, inputs, backend="cuda")
    driver.calls.clear()
    assert_same(program(*inputs), model(*inputs))
    assert driver.calls.count("cuLaunchKernel") >= 3


def test_a_bad_index_is_an_assertion_on_the_device(driver):
    program = torchloom.compile(lambda x, i: x[i], (randn(4), torch.tensor([1])), backend="cuda")
    program(randn(4), torch.tensor([9]))
    assert b"index" in driver.assertion.value


@pytest.mark.parametrize("name", ["cuCtxPushCurrent", "cuModuleLoadData", "cuLaunchKernel"])
def test_a_failure_of_the_driver_is_raised(driver, name):
    driver.failing[name] = 2
    with pytest.raises(torchloom.TorchloomError, match=f"{name} .*OUT_OF_MEMORY: the stand-in"):
        torchloom.compile(torch.relu, (randn(4),), backend="cuda")(randn(4))


def test_a_dropped_program_is_unloaded_when_the_next_one_loads(driver):
    torchloom.compile(torch.relu, (randn(4),), backend="cuda")
    driver.calls.clear()
    gc.collect()
    assert not driver.calls
    before = len(driver.modules)
    torchloom.compile(torch.neg, (randn(4),), backend="cuda")
    assert len(driver.modules) == before
    assert driver.calls.index("cuCtxSynchronize") < driver.calls.index("cuModuleUnload")


def test_the_command_line_moves_its_arrays(driver, tmp_path):
    torchloom.compile(halve, (x := randn(1, 2, 8, 8),)).save(model := tmp_path / "m.loom")
    np.save(source := tmp_path / "x.npy", x.numpy())
    arguments = ["run", model, source, "-o", tmp_path / "y.npy", "--backend", "cuda"]
    assert main(list(map(str, arguments))) == 0
    assert_same(torch.from_numpy(np.load(tmp_path / "y.npy")), halve(x))


@with_gpu
def test_on_a_side_stream_and_in_a_graph():
    x = randn(2, 3, 240, 320).bfloat16()
    program, on_gpu = torchloom.compile(halve, (x.cuda(),)), x.cuda()
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        result = program(on_gpu)
    on_gpu.neg_()
    graph.replay()
    assert_same(result.cpu(), halve(-x), tolerance=2**-6)
    with pytest.raises(torchloom.InputError, match="CUDA device"):
        program(x)


@with_gpu
def test_intermediates_on_several_threads_and_streams_and_in_a_graph():
    def pools(x):
        for _ in range(4):
            x = F.max_pool2d(x, 3, 1, 1) - 1
        return x

    def work(height):
        with torch.cuda.stream(torch.cuda.Stream()):
            x = randn(2, 8, height, 200).cuda()
            results = [program(x + n) for n in range(20)]
            return all(torch.equal(y, pools(x + n)) for n, y in enumerate(results))

    x = randn(2, 8, 100, 200).cuda()
    program = torchloom.compile(pools, (x,), dynamic_shapes=(ANY_SIZE,))
    with ThreadPoolExecutor(4) as threads:
        assert all(threads.map(work, (150, 200, 250, 300)))
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        result = program(program(x))
    program(x.neg_())
    graph.replay()
    assert torch.equal(result, pools(pools(x)))


def test_stored_loops_with_teams_still_run(driver):
    x, positions = randn(3, 70), integers(3, 70, high=4, dtype=torch.int64)
    program = torchloom.compile(Path(__file__).with_name("inputs") / "loops_with_teams.mlir")
    expected = x.softmax(-1), torch.zeros(3, 4).scatter_add(1, positions, x)
    assert_same(program(x, positions), expected)
