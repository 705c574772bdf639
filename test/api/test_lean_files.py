"""A file holds each weight once. What is derived from the weights is computed as it is loaded."""

import ctypes
import pickle
import shutil
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
import torch.nn.functional as F
from harness import ANY_SIZE, assert_same, randn
from torch import nn

import torchloom
from torchloom.base.errors import InputError
from torchloom.base.target import host
from torchloom.compiler import build_program
from torchloom.driver import compilation
from torchloom.frontend.mlir.parser import parse_text
from torchloom.runtime import loading
from torchloom.tools.cli import main

ARM_TOOLS = "aarch64-linux-gnu-gcc", "qemu-aarch64"


def normalized(channels=64):
    """On most processors its convolution uses Winograd's method."""
    norm = nn.BatchNorm2d(channels)
    norm.running_var.uniform_(0.5, 2)
    norm.running_mean.normal_()
    return nn.Sequential(nn.Conv2d(channels, channels, 3, padding=1), norm, nn.ReLU())


class Tied(nn.Module):
    def __init__(self):
        super().__init__()
        self.embedding, self.head = nn.Embedding(500, 64), nn.Linear(64, 500, bias=False)
        self.head.weight = self.embedding.weight

    def forward(self, tokens):
        return self.head(self.embedding(tokens).tanh())


class Controlled(nn.Module):
    def __init__(self):
        super().__init__()
        self.layers = nn.ModuleList(nn.Linear(200, 200) for _ in range(3))

    def forward(self, x):
        first, second, third = self.layers
        x = torch.cond(x.sum() > 0, first, second, (x,))
        start = torch.zeros((), dtype=torch.int64)
        return torch.while_loop(lambda n, _: n < 3, lambda n, x: (n + 1, third(x)), (start, x))[1]


class Derived(nn.Module):
    """Its weights are made of bytes, or by arithmetic. One is not a filter, and one is returned."""

    def __init__(self):
        super().__init__()
        self.register_buffer("levels", torch.randint(-128, 128, (300, 200), dtype=torch.int8))
        self.register_buffer("order", torch.randperm(300))
        self.table = nn.Parameter(torch.randn(300, 50))

    def forward(self, x):
        table = (self.table / self.table.norm(dim=0))[self.order].T.exp()
        return F.linear(x, self.levels / 99) * table, torch.cat([table, x[:1, :1].expand(1, 300)])


class IntegerProduct(nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("levels", torch.randint(-128, 128, (320, 200), dtype=torch.int8))

    def forward(self, x):
        return torch._int_mm(x, self.levels.T)


def many_small():
    return nn.Sequential(*(nn.Linear(48, 48) for _ in range(40)))


def transformer():
    return nn.TransformerEncoderLayer(96, 2, 192, batch_first=True)


MODELS = {
    "batch norm": (normalized, randn(1, 64, 32, 32), None),
    "any size": (normalized, randn(1, 64, 20, 24), (ANY_SIZE,)),
    "transposed": (lambda: nn.ConvTranspose2d(64, 40, 4, 2), randn(1, 64, 5, 5), None),
    "one filter": (lambda: nn.Linear(20_000, 1), randn(2, 20_000), None),
    "bfloat16": (lambda: nn.Linear(300, 200).bfloat16(), randn(3, 300).bfloat16(), None),
    "tied": (Tied, torch.arange(7), None),
    "transformer": (transformer, randn(1, 9, 96), None),
    "control flow": (Controlled, randn(2, 200), None),
    "derived": (Derived, randn(50, 200), None),
    "many small": (many_small, randn(2, 48), None),
    "integer product": (IntegerProduct, (40 * randn(20, 200)).char(), None),
}


def made(name):
    make, x, dynamic_shapes = MODELS[name]
    torch.manual_seed(0)
    return make().eval().requires_grad_(False), x, dynamic_shapes


def weight_bytes(model):
    return sum({x.data_ptr(): x.nbytes for x in model.state_dict().values()}.values())


def code_bytes(program):
    return sum(map(len, program._code.objects))


@pytest.fixture(scope="module")
def network(tmp_path_factory):
    """A model, its input, and its file."""
    (model, x, _), path = made("batch norm"), tmp_path_factory.mktemp("lean") / "m.loom"
    torchloom.compile(model, (x,)).save(path)
    return model, x, path


@pytest.mark.parametrize("name", MODELS)
def test_a_file_is_little_larger_than_its_weights(tmp_path, name):
    model, x, dynamic_shapes = made(name)
    program = torchloom.compile(model, (x,), dynamic_shapes=dynamic_shapes)
    program.save(path := tmp_path / "m.loom")
    most = 1.2 * weight_bytes(model) + code_bytes(program)
    assert path.stat().st_size <= most
    pickled = pickle.dumps(program)
    assert len(pickled) <= most
    assert_same(expected := program(x), model(x))
    for loaded in (torchloom.load(path), pickle.loads(pickled)):
        assert_same(loaded(x), expected, exact=True)


def test_a_few_kilobytes_of_weights_are_stored_once(tmp_path):
    model, x = nn.Conv2d(3, 64, 3).requires_grad_(False), randn(1, 3, 9, 9)
    (program := torchloom.compile(model, (x,))).save(path := tmp_path / "m.loom")
    code = code_bytes(program) + len(program._code.pool.code)
    assert path.stat().st_size <= 1.2 * weight_bytes(model) + code
    assert_same(torchloom.load(path)(x), model(x))


def test_the_cache_holds_no_weights(tmp_path, monkeypatch):
    monkeypatch.setenv("TORCHLOOM_CACHE_DIR", str(tmp_path))
    monkeypatch.delenv("TORCHLOOM_CACHE_BYTES")
    model, x, _ = made("tied")
    first = torchloom.compile(model, (x,))
    [entry] = tmp_path.glob("*.loom")
    assert entry.stat().st_size <= 0.2 * weight_bytes(model) + code_bytes(first)
    monkeypatch.setattr(compilation, "lower_module", None)
    second = torchloom.compile(model, (x,))
    assert pickle.dumps(second) == pickle.dumps(first)
    assert_same(second(x), first(x), exact=True)


@pytest.mark.skipif(not host().is_x86, reason="runs code for another level of x86-64")
def test_a_file_is_compiled_anew_for_another_processor(network, tmp_path):
    model, x, path = network
    assert main(["compile", str(path), "-o", str(tmp_path / "old.loom"), "--target", "x86_64"]) == 0
    assert_same((program := torchloom.load(tmp_path / "old.loom"))(x), model(x))
    assert not program._code.features
    assert (tmp_path / "old.loom").stat().st_size <= 1.2 * weight_bytes(model) + code_bytes(program)


@pytest.mark.parametrize("level", ["plans", "loops"])
def test_the_preparation_prints_parses_and_runs(level):
    model, x, _ = made("tied")
    module, _ = compilation.import_entry(model, (x,), None)
    compilation.lower_module(module, level, lambda step: None)
    text = compilation.to_text(module)
    assert "func.func private @torchloom.prepare()" in text
    assert_same(build_program(parse_text(text), None, "interpreter")(x), model(x))


def test_a_program_outlives_its_file(network, tmp_path):
    _, x, original = network
    program = torchloom.load(path := shutil.copy(original, tmp_path / "m.loom"))
    expected = program(x)
    path.write_bytes(b"in place")
    path.unlink()
    assert_same(program(x), expected, exact=True)
    program.save(path)
    assert path.read_bytes() == original.read_bytes()


def test_a_damaged_weight_is_noticed(network, tmp_path):
    model, _, original = network
    weight = model[0].weight.numpy().tobytes()
    assert original.read_bytes().count(weight) == 1
    (path := tmp_path / "m.loom").write_bytes(original.read_bytes().replace(weight, weight[::-1]))
    with pytest.raises(torchloom.LoadError, match="damaged: the checksum"):
        torchloom.load(path)


def test_a_lack_of_memory_to_prepare_in_is_a_load_error(network, monkeypatch):
    def refuse(size):
        raise InputError("no memory")

    monkeypatch.setattr(loading, "aligned_bytes", refuse)
    with pytest.raises(torchloom.LoadError, match=r"m\.loom.*cannot prepare the weights"):
        torchloom.load(network[2])


class OutOfRange(nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("table", randn(600, 40))
        self.register_buffer("positions", torch.arange(1, 601))

    def forward(self, x):
        sides = (lambda: x + self.table[self.positions], lambda: x + self.table.flip(0))
        return torch.cond(x.sum() > 0, *sides)


def test_a_bad_index_among_the_weights_fails_only_the_calls_that_reach_it():
    program = torchloom.compile(model := OutOfRange(), (x := -torch.ones(600, 40),))
    assert_same(program(x), x + model.table.flip(0))
    with pytest.raises(torchloom.InputError, match="index"):
        program(-x)


FORKING = """
import os, re, sys
sys.modules.update(torch=None, xdsl=None)
import numpy as np, torchloom

def private_bytes():
    with open("/proc/self/smaps") as file:
        return 1024 * sum(map(int, re.findall(r"Private_Dirty: *(\\d+)", file.read())))

threads = len(os.listdir("/proc/self/task"))
program, x = torchloom.load(sys.argv[1], threads=1), np.ones((1, 4096), "f")
assert len(os.listdir("/proc/self/task")) == threads
if not os.fork():
    print(program(x).sum(), private_bytes())
    sys.exit()
os.wait()
"""


def test_forked_workers_share_the_weights(tmp_path):
    model, x = nn.Linear(4096, 4096).requires_grad_(False), torch.ones(1, 4096)
    (program := torchloom.compile(model, (x,))).save(tmp_path / "m.loom")
    printed = subprocess.check_output([sys.executable, "-c", FORKING, tmp_path / "m.loom"])
    total, private = printed.split()
    assert float(total) == pytest.approx(program(x).sum().item(), abs=1e-3)
    assert int(private) < weight_bytes(model) / 4


class Tensor(ctypes.Structure):
    _fields_ = (("data", ctypes.c_void_p), ("shape", ctypes.c_int64 * 4))


@pytest.mark.skipif(not shutil.which("cc"), reason="needs cc")
def test_a_library_is_as_lean_and_its_first_sessions_may_race(network, tmp_path):
    model, x, saved = network
    for name in ("m.o", "libm.so"):
        assert main(["compile", str(saved), "-o", str(tmp_path / name), "--name", "m"]) == 0
    program, library = torchloom.load(saved), ctypes.CDLL(str(tmp_path / "libm.so"))
    assert (tmp_path / "m.o").stat().st_size <= 1.2 * weight_bytes(model) + code_bytes(program)
    library.m_create.restype = ctypes.c_void_p

    def run(_):
        session, result = ctypes.c_void_p(library.m_create(1)), Tensor()
        image = Tensor(x.data_ptr(), tuple(x.shape))
        assert library.m_run(session, ctypes.byref(image), ctypes.byref(result)) == 0
        data = bytearray(ctypes.string_at(result.data, x.nbytes))
        library.m_destroy(session)
        return torch.frombuffer(data, dtype=torch.float32).view(x.shape)

    with ThreadPoolExecutor(4) as pool:
        for result in pool.map(run, range(8)):
            assert_same(result, program(x), exact=True)


@pytest.mark.skipif(not all(map(shutil.which, ARM_TOOLS)), reason=f"needs {ARM_TOOLS}")
def test_a_library_for_arm_prepares_its_weights(network, tmp_path):
    (model, x, saved), (cc, emulator) = network, ARM_TOOLS
    assert main(["compile", str(saved), "-o", str(tmp_path / "m.o"), "--target", "aarch64"]) == 0
    (tmp_path / "main.c").write_text("""#include <stdio.h>
        #include "m.h"
        int main(void) {
            static float pixels[64 * 32 * 32];
            m_tensor image = {pixels, {1, 64, 32, 32}}, result;
            return !fread(pixels, sizeof pixels, 1, stdin) || m_run(m_create(1), &image, &result)
                || !fwrite(result.data, sizeof pixels, 1, stdout);
        }""")
    subprocess.run([cc, "-static", "main.c", "m.o", "-pthread", "-lm"], cwd=tmp_path, check=True)
    data = subprocess.check_output([emulator, tmp_path / "a.out"], input=x.numpy().tobytes())
    assert_same(torch.frombuffer(bytearray(data), dtype=torch.float32).view(x.shape), model(x))
