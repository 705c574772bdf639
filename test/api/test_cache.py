import subprocess
import sys
from pathlib import Path

import pytest
import torch
from harness import assert_same, channels_last, randn

import torchloom
from torchloom.lowering import backends
from torchloom.lowering.llvm import objects

TINY = Path(__file__).parent / "inputs" / "nearest_tiny.mlir"


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.setenv("TORCHLOOM_CACHE_DIR", str(tmp_path / "my cache"))
    monkeypatch.delenv("TORCHLOOM_CACHE_BYTES")
    return tmp_path / "my cache"


@pytest.fixture
def compiles(monkeypatch):
    """Compiles and checks a program, and tells whether code had to be made for it."""
    made, make = [], backends.compile_object
    monkeypatch.setattr(backends, "compile_object", lambda *args: made.append(1) or make(*args))

    def run(weight=1.0, factor=2, x=None):
        weights, before = torch.full((300,), 1.0), len(made)
        weights[150], x = weight, randn(1, 2, 3, 300) if x is None else x
        program = torchloom.compile(lambda x: x * weights * factor, (x,))
        assert_same(program(x), x * weights * factor)
        return len(made) > before

    return run


def test_only_the_same_program_is_found(compiles):
    assert [compiles(), compiles()] == [True, False]
    assert compiles(weight=1.5)
    assert compiles(factor=3)
    assert compiles(x=channels_last(randn(1, 2, 3, 300)))
    assert not compiles()


def test_another_compiler_finds_nothing(compiles, monkeypatch):
    assert compiles()
    monkeypatch.setattr("torchloom.driver.cache._compiler_digest", lambda: "later")
    assert compiles()


def test_a_damaged_entry_is_replaced(compiles, folder):
    compiles()
    [entry] = folder.glob("*.loom")
    entry.write_bytes(entry.read_bytes().replace(b"ELF", b"FLE"))
    assert [compiles(), compiles()] == [True, False]


def test_a_folder_that_cannot_be_written_costs_a_compile(compiles, folder):
    folder.write_text("a file is in the way")
    assert [compiles(), compiles()] == [True, True]


def test_what_was_used_least_lately_goes_and_other_files_stay(compiles, folder, monkeypatch):
    compiles(factor=2)
    [entry] = folder.glob("*.loom")
    (folder / "mine.loom").write_bytes(bytes(100_000))
    monkeypatch.setenv("TORCHLOOM_CACHE_BYTES", str(entry.stat().st_size * 5 // 2))
    made = [compiles(factor=n) for n in (3, 2, 5, 2, 3)]
    assert made == [True, False, True, False, True]
    assert len(list(folder.glob("*.loom"))) == 3
    assert (folder / "mine.loom").exists()


def test_processes_share_it(folder):
    code = f"import torchloom\nfor _ in range(5): torchloom.compile({str(TINY)!r})"
    processes = [subprocess.Popen([sys.executable, "-c", code]) for _ in range(3)]
    assert [process.wait() for process in processes] == [0, 0, 0]
    assert sorted(path.suffix for path in folder.iterdir()) == ["", ".loom"]  # and the locks


@pytest.fixture
def kernels_made(monkeypatch):
    """Compiles and checks a program of three kernels, and counts the modules that LLVM got."""
    made, make = [], objects.compile_object
    monkeypatch.setattr(objects, "compile_object", lambda *args: made.append(1) or make(*args))

    def run(seed=0, activation=torch.relu):
        x, weights, before = randn(5, 8), randn(3, 8, 8, seed=seed), len(made)
        first, second, third = (w.clone() for w in weights)

        def layers(x):
            return activation((x @ first).abs() @ second).neg() @ third

        assert_same(torchloom.compile(layers, (x,))(x), layers(x))
        return len(made) - before

    return run


def test_kernels_are_found_though_the_weights_or_other_kernels_change(kernels_made):
    assert kernels_made() == 4  # with `main`
    assert kernels_made(seed=1) == 0
    assert kernels_made(activation=torch.tanh) == 2  # the kernel, and `main`, which names it


def test_a_damaged_kernel_is_replaced(kernels_made, folder):
    kernels_made()
    first, second, *_ = folder.glob("*.kernel")
    first.write_bytes(first.read_bytes()[:-1] + b"?")
    second.write_bytes(b"")
    assert [kernels_made(seed=1), kernels_made(seed=2)] == [2, 0]


def test_kernels_count_toward_the_limit(kernels_made, folder, monkeypatch):
    monkeypatch.setenv("TORCHLOOM_CACHE_BYTES", "3000")
    kernels_made()
    assert 0 < sum(path.stat().st_size for path in folder.iterdir()) <= 3000
