"""`torchloom compile`: saved programs for other processors, and libraries for C."""

import ctypes
import runpy
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
import torch.nn.functional as F
import workloads
from harness import ANY_SIZE, assert_same, channels_last, memory_cap, randn

import torchloom
from torchloom.base.target import host
from torchloom.tools.cli import main

EXAMPLE = Path(__file__).parents[2] / "examples" / "c"
NEAREST = Path(__file__).parents[1] / "api" / "inputs" / "nearest_tiny.mlir"
ARM_CC = "aarch64-linux-gnu-gcc"
STRICT = ["-std=c99", "-pedantic", "-Wall", "-Wextra", "-Werror"]


def needs(*programs):
    return pytest.mark.skipif(not all(map(shutil.which, programs)), reason=f"needs {programs}")


def compile_(*arguments):
    return main(["compile", *map(str, arguments)])


class Halves(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("weight", randn(5, 3, 3, 3))

    def forward(self, image):
        return F.conv2d(image, self.weight), F.max_pool2d(image, 2, return_indices=True)[1]


@pytest.fixture(scope="module")
def halves(tmp_path_factory):
    path, x = tmp_path_factory.mktemp("with space") / "halves.pt2", channels_last(randn(1, 3, 8, 9))
    torch.export.save(torch.export.export(Halves(), (x,), dynamic_shapes=(ANY_SIZE,)), path)
    return path


@pytest.fixture(scope="module")
def patches(tmp_path_factory):
    path = tmp_path_factory.mktemp("c") / "vlm_patches.pt2"
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(sys, "argv", ["export.py", str(path)])
        runpy.run_path(str(EXAMPLE / "export.py"))
    return path


@pytest.mark.parametrize(
    ("target", "cc", "runner"),
    [
        pytest.param([], ["cc"], [], marks=needs("cc"), id="native"),
        pytest.param(
            ["--target", "aarch64"],
            [ARM_CC, "-static"],
            ["qemu-aarch64"],
            marks=needs(ARM_CC, "qemu-aarch64"),
            id="aarch64",
        ),
    ],
)
def test_the_c_example_equals_eager(patches, tmp_path, target, cc, runner):
    code, program = tmp_path / "vlm_patches.o", tmp_path / "patches"
    assert compile_(patches, "-o", code, *target) == 0
    sources = [EXAMPLE / "main.c", code, "-I", tmp_path]
    subprocess.run([*cc, *STRICT, *sources, "-pthread", "-lm", "-o", program], check=True)
    photo, half = workloads.photo(1080, 1920), torch.full((3,), 0.5)

    def run(*size):
        command = [*runner, program, *map(str, size)]
        return subprocess.run(command, input=photo.numpy().tobytes(), capture_output=True)

    expected = workloads.vlm_patches(photo, half, half)
    result = torch.frombuffer(bytearray(run(1080, 1920).stdout), dtype=torch.float32)
    assert_same(result.view(expected.shape), expected, layout=False)
    refused = run(1920, 1080)
    assert (refused.returncode, refused.stdout) == (1, b"")
    assert b"expected uint8[1080, 1920, 3]" in refused.stderr


@needs("cc", "qemu-x86_64")
@pytest.mark.skipif(not host().is_x86, reason="links x86-64 code")
@pytest.mark.parametrize(
    ("output", "level", "too_old", "new_enough"),
    [
        ("m.o", "x86-64", [], ["qemu64"]),
        ("m.o", "x86-64-v2", ["qemu64", "Penryn", "Nehalem,-popcnt"], ["Nehalem"]),
        (
            "m.o",
            "x86-64-v3",
            ["qemu64", "IvyBridge", "Haswell,-xsave", "Haswell,level=6"],
            ["Haswell"],
        ),
        ("m.so", "x86-64-v3", ["qemu64", "Haswell,-fma", "Haswell,-abm"], ["Haswell"]),
        ("m.o", "x86-64-v4", ["qemu64", "Haswell"], []),
    ],
)
def test_an_old_processor_gets_an_error(tmp_path, output, level, too_old, new_enough):
    code, source, program = tmp_path / output, tmp_path / "main.c", tmp_path / "main"
    assert compile_(NEAREST, "-o", code, "--cpu", level) == 0
    source.write_text(r"""#include <stdio.h>
        #include "m.h"
        int main(void) {
            static float pixels[64 * 4 * 4] = {7};
            m_tensor image = {pixels, {1, 64, 4, 4}}, result;
            m_session *session = m_create(2);
            int code = m_run(session, &image, &result);
            if (code == M_OK) printf("%g", ((float *)result.data)[1]);
            if (code == M_OLD_PROCESSOR) printf("%s", m_message(code));
            m_destroy(session);
            return 0;
        }""")
    subprocess.run(["cc", *STRICT, source, code, "-pthread", "-lm", "-o", program], check=True)
    message = f"the library needs a processor of level {level}, and this one is older"
    for cpu in too_old + new_enough:
        printed = subprocess.check_output(["qemu-x86_64", "-cpu", cpu, program], text=True)
        assert printed == (message if cpu in too_old else "7"), cpu


class Tensor(ctypes.Structure):
    _fields_ = (("data", ctypes.c_void_p), ("shape", ctypes.c_int64 * 4))

    def copied(self, type_):
        return torch.tensor(np.ctypeslib.as_array(ctypes.cast(self.data, type_), self.shape[:]))


@needs("cc", "nm")
def test_a_shared_library_serves_every_size_and_reports_bad_ones(halves, tmp_path):
    path = tmp_path / "libhalves.so"
    assert compile_(halves, "-o", path) == 0
    assert (tmp_path / "halves.h").exists()
    symbols = subprocess.check_output(["nm", "-D", "--defined-only", "-j", path], text=True)
    assert symbols.split() == [f"halves_{name}" for name in ("create", "destroy", "message", "run")]
    library, outputs = ctypes.CDLL(str(path)), (Tensor * 2)()
    library.halves_create.restype, library.halves_message.restype = ctypes.c_void_p, ctypes.c_char_p
    session = ctypes.c_void_p(library.halves_create(2))

    def run(data, shape):
        code = library.halves_run(session, ctypes.byref(Tensor(data, tuple(shape))), outputs)
        return code, library.halves_message(code).decode()

    x = randn(1, 3, 9, 9)
    assert run(x.data_ptr(), (1, 4, 9, 9)) == (3, "expected float32[1, 3, ?, ?] for image")
    assert run(x.data_ptr(), (1, 3, -9, 9))[0] == 3
    assert run(None, x.shape) == (1, "a pointer is null")
    with memory_cap():
        assert run(x.data_ptr(), (1, 3, 2**15, 2**15)) == (2, "out of memory")
    code, message = run(x.data_ptr(), (1, 3, 2, 9))
    assert code > 3
    assert "image" in message
    for x in (randn(1, 3, 9, 9), randn(1, 3, 300, 211), randn(1, 3, 4, 5)):
        assert run(x.data_ptr(), x.shape) == (0, "success")
        types = map(ctypes.POINTER, (ctypes.c_float, ctypes.c_int64))
        assert_same(tuple(map(Tensor.copied, outputs, types)), Halves()(x))
    assert library.halves_message(-1) == b"not a return code of this library"
    library.halves_destroy(session)
    library.halves_destroy(None)


@needs("cc")
def test_names_stay_text_in_the_header(tmp_path):
    name = 'é*/ #error "x" ??/\n/*\\'
    torchloom.compile(lambda batch: batch[name] + 1, ({name: randn(2)},)).save(tmp_path / "m.loom")
    assert compile_(tmp_path / "m.loom", "-o", tmp_path / "3 größen.o") == 0
    header = tmp_path / "3 größen.h"
    assert "int model_3_gr_en_run(" in header.read_text("ascii")
    subprocess.run(["cc", *STRICT, "-fsyntax-only", "-x", "c", header], check=True)


@pytest.mark.skipif(not host().is_x86, reason="runs x86-64 code")
def test_a_saved_program_for_another_processor(halves, tmp_path):
    path, x = tmp_path / "m.loom", randn(1, 3, 7, 20)
    assert compile_(halves, "-o", path, "--target", "x86_64", "--cpu", "x86-64-v2") == 0
    assert_same(torchloom.load(path)(x), Halves()(x), layout=False)
    assert compile_(halves, "-o", path, "--target", "aarch64-linux-gnu") == 0
    with pytest.warns(UserWarning, match="its code is for aarch64 linux, and this is x86_64 linux"):
        assert_same(torchloom.load(path)(x), Halves()(x), layout=False)
    assert compile_(path, "-o", tmp_path / "m.o") == 0
    assert "level aarch64" in (tmp_path / "m.h").read_text()


@pytest.mark.parametrize(
    ("output", "options", "message"),
    [
        ("m.txt", [], "must end in .loom, .o or .so"),
        ("m.o", ["--target", "riscv64"], "must be x86_64 or aarch64"),
        ("m.o", ["--target", "x86_64-pc-windows-msvc"], "on Linux"),
        ("m.o", ["--target", "aarch64", "--cpu", "x86-64-v3"], "must be one of generic, aarch64"),
        ("m.o", ["--name", "a b"], "C identifier"),
        ("libtimer.so", [], "the C library has functions named timer_"),
        ("mine.o", [], "torchloom did not write it"),
        ("m.so", [], "linking needs the C compiler no-such-cc"),
        ("nowhere/m.o", [], "cannot write it"),
    ],
)
def test_a_refusal_writes_nothing(tmp_path, capsys, monkeypatch, output, options, message):
    monkeypatch.setenv("CC", "no-such-cc")
    (tmp_path / "mine.h").write_text("int mine;")
    assert compile_(NEAREST, "-o", tmp_path / output, *options) == 1
    assert message in capsys.readouterr().err
    assert {path.name: path.read_text() for path in tmp_path.iterdir()} == {"mine.h": "int mine;"}
