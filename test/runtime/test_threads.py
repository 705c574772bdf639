"""The thread pool: any number of threads, many callers, fork, and the GIL."""

import multiprocessing
import os
import pickle
import signal
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from harness import assert_same, randn
from torch.utils.data import DataLoader

import torchloom
from torchloom.runtime import cores
from torchloom.runtime.threads import _loading

X = randn(4, 16, 128, 128)


def blur(x):
    return F.avg_pool2d(F.max_pool2d(x, 3, 1, 1), 3, 1, 1)


@pytest.fixture(scope="module")
def exported():
    module = torch.nn.Sequential(torch.nn.MaxPool2d(3, 1, 1), torch.nn.AvgPool2d(3, 1, 1))
    return torch.export.export(module, (X,))


@pytest.fixture(scope="module")
def program(exported):
    return torchloom.compile(exported, threads=3)


def in_a_fork(function):
    """Whether `function` holds in a child, which starts with no thread but its own."""
    child = multiprocessing.get_context("fork").Process(target=lambda: os._exit(not function()))
    child.start()
    child.join(120)
    child.kill()
    return child.exitcode == 0


@pytest.mark.parametrize("threads", [None, 1, 7])
def test_the_result_does_not_depend_on_the_threads(exported, program, threads):
    result = torchloom.compile(exported, threads=threads)(X)
    assert_same(result, blur(X))
    assert torch.equal(result, program(X))


@pytest.mark.skipif(sys.platform != "linux", reason="counts threads in /proc")
def test_threads_start_only_when_asked_for_and_worth_it(exported, program):
    array = X.numpy()
    alone = torchloom.compile(exported, threads=1)
    small = torchloom.compile(blur, (X[:1, :1, :4, :4],), threads=3)

    def threads_after(program, x):
        program(x)
        return len(os.listdir("/proc/self/task"))

    assert in_a_fork(lambda: threads_after(alone, array) == 1)
    assert in_a_fork(lambda: threads_after(small, array[:1, :1, :4, :4]) == 1)
    assert in_a_fork(lambda: threads_after(program, array) == 3)


def threads_started_by(program):
    before = len(os.listdir("/proc/self/task"))
    program(X.numpy())
    return len(os.listdir("/proc/self/task")) - before


@pytest.fixture
def eight_cores(monkeypatch):
    monkeypatch.setattr(cores, "usable_cores", lambda: 8)
    monkeypatch.setattr(cores, "_cpu_limit", lambda: None)
    monkeypatch.delenv("OMP_NUM_THREADS", raising=False)


@pytest.fixture(scope="module")
def saved(exported, tmp_path_factory):
    torchloom.compile(exported).save(path := tmp_path_factory.mktemp("threads") / "blur.loom")
    return path


@pytest.mark.skipif(sys.platform != "linux", reason="counts threads in /proc")
@pytest.mark.parametrize("origin", ["compiled", "loaded", "unpickled"])
def test_the_default_follows_torch_from_call_to_call(exported, saved, eight_cores, origin):
    program = torchloom.compile(exported) if origin == "compiled" else torchloom.load(saved)
    if origin == "unpickled":
        program = pickle.loads(pickle.dumps(program))

    def started_under(count):
        torch.set_num_threads(count)
        return threads_started_by(program)

    assert in_a_fork(lambda: [started_under(count) for count in (1, 3, 20)] == [0, 2, 5])


@pytest.mark.skipif(sys.platform != "linux", reason="counts threads in /proc")
def test_a_data_loader_worker_uses_one_thread_unless_told(saved, program, eight_cores):
    (default := torchloom.load(saved))(X)
    options = {"num_workers": 1, "multiprocessing_context": "fork", "timeout": 120}
    loader = DataLoader([default, program], None, collate_fn=threads_started_by, **options)
    assert list(loader) == [0, 2]


@pytest.mark.parametrize(
    ("variable", "quota", "expected"),
    [("3", None, 3), (" 4,2", None, 4), ("5", 2, 2), ("99", 99, 8), ("0", 6, 6), ("x", None, 8)],
)
def test_the_default_is_the_least_limit(eight_cores, monkeypatch, variable, quota, expected):
    monkeypatch.setenv("OMP_NUM_THREADS", variable)
    monkeypatch.setattr(cores, "_cpu_limit", lambda: quota)
    monkeypatch.delitem(sys.modules, "torch")
    assert cores.default_threads() == expected
    assert "torch" not in sys.modules


BOUND = """
import os, sys, numpy as np, torchloom
os.sched_setaffinity(0, {before})
program = torchloom.load(sys.argv[1], threads={threads})
import torch
torch.set_num_threads(2)
assert len(os.sched_getaffinity(0)) == 1
if {after}:
    os.sched_setaffinity(0, {after})
others = os.listdir("/proc/self/task")
program(np.ones((4, 16, 128, 128), "f4"))
print([os.sched_getaffinity(int(n)) for n in os.listdir("/proc/self/task") if n not in others])
"""


@pytest.mark.skipif(sys.platform != "linux" or cores.default_threads() < 2, reason="needs 2 cores")
@pytest.mark.parametrize("pinned", ["by OpenMP", "by taskset", "later"])
def test_workers_escape_only_openmps_pinning(saved, pinned):
    first, second = sorted(os.sched_getaffinity(0))[:2]
    before, after, threads, workers = {
        "by OpenMP": ({first, second}, None, None, [{first, second}]),
        "by taskset": ({second}, None, None, []),
        "later": ({first, second}, {second}, 2, [{second}]),
    }[pinned]
    done = subprocess.run(
        [sys.executable, "-c", BOUND.format(before=before, after=after, threads=threads), saved],
        env=os.environ | {"OMP_PROC_BIND": "true", "OMP_PLACES": "threads"},
        capture_output=True,
        text=True,
    )
    assert done.stdout.strip() == str(workers), done.stderr


def test_a_fork_after_use_leaves_both_sides_working(program):
    array = X.numpy()
    expected = program(array)
    assert in_a_fork(lambda: np.array_equal(program(array), expected))
    assert np.array_equal(program(array), expected)


def test_a_fork_waits_for_another_thread_to_load_the_pool(exported):
    program, array = torchloom.compile(exported), X.numpy()
    _loading.acquire()
    threading.Timer(0.2, _loading.release).start()
    assert in_a_fork(lambda: program(array).shape == X.shape)


def test_a_signal_during_native_code_is_raised_though_the_code_calls_back():
    def sized_by_data(x, n):
        return torch.ones((x.sin().sum() * 0 + n).long().item())

    def interrupt(*_):
        raise TimeoutError

    x, sizes = randn(1 << 20), [torch.tensor(5.0), torch.tensor(7.0)]
    program = torchloom.compile(sized_by_data, (x, sizes[0]))
    usual = signal.signal(signal.SIGALRM, interrupt)
    for _ in range(5):
        with pytest.raises(TimeoutError):
            signal.setitimer(signal.ITIMER_REAL, 0.02)
            for n in sizes * 1000:
                assert len(program(x, n)) == n
    signal.signal(signal.SIGALRM, usual)


def test_callers_may_be_concurrent(program):
    inputs = [randn(*X.shape, seed=seed) for seed in range(4)]
    expected = list(map(program, inputs))
    with ThreadPoolExecutor(8) as callers:
        same = callers.map(
            lambda n: torch.equal(program(inputs[n % 4]), expected[n % 4]), range(64)
        )
        assert all(same)


def test_the_gil_is_released(tmp_path):
    """The program polls its input, which only Python code that runs meanwhile can change."""
    path = tmp_path / "poll.mlir"
    path.write_text("""func.func @main(%x: memref<1xi64>, %at: memref<1xi64>) -> memref<1xi64> {
        %zero = arith.constant 0 : index
        %one = arith.constant 1 : index
        %polls = arith.constant 20000000 : index
        %start = memref.load %x[%zero] : memref<1xi64>
        %nothing = arith.constant 0 : i64
        %change, %last = scf.for %n = %zero to %polls step %one
            iter_args(%sum = %nothing, %position = %zero) -> (i64, index) {
            %now = memref.load %x[%position] : memref<1xi64>
            %difference = arith.xori %now, %start : i64
            %more = arith.ori %sum, %difference : i64
            // Always 0, but LLVM cannot know, and so has to load again.
            %link = memref.load %at[%position] : memref<1xi64>
            %next = arith.index_cast %link : i64 to index
            scf.yield %more, %next : i64, index
        }
        %result = memref.alloc() : memref<1xi64>
        memref.store %change, %result[%zero] : memref<1xi64>
        return %result : memref<1xi64>
    }""")
    poll, counter, stop = torchloom.compile(path), np.zeros(1, np.int64), threading.Event()

    def count():
        while not stop.is_set():
            counter[0] += 1

    counting = threading.Thread(target=count)
    counting.start()
    try:
        assert any(poll(counter, np.zeros(1, np.int64))[0] for _ in range(100))
    finally:
        stop.set()
        counting.join()
