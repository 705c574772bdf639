"""Capture among other threads, in workers, from files, and on other releases of PyTorch."""

import ast
import builtins
import gc
import random
import re
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import torch
from harness import ANY_SIZE, assert_same, integers, randn
from torch import nn
from torch.export import Dim
from torch.utils.data import DataLoader, Dataset
from torchvision import io
from torchvision.models import ResNet18_Weights
from torchvision.transforms import v2

import torchloom

ROOT = Path(__file__).parents[2]


def process_state():
    modules = nn.Module.__call__, nn.Module.__getattr__, torch.Tensor.as_subclass
    flags = torch.backends.mkldnn.enabled, torch.compiler.is_compiling(), torch.is_grad_enabled()
    return modules, flags, builtins.min, builtins.max, gc.isenabled(), sys.gettrace()


def test_threads_compile_at_once():
    models = [nn.Sequential(v2.Resize(5 + n), nn.Conv2d(3, 2, 3), nn.ReLU(True)) for n in range(3)]
    before, x = process_state(), randn(1, 3, 12, 9)
    with ThreadPoolExecutor(4) as pool, torch.no_grad():
        programs = pool.map(
            lambda m: torchloom.compile(m, (x,), dynamic_shapes=(ANY_SIZE,)), models * 2
        )
        for model, program in zip(models * 2, programs):
            assert_same(program(randn(1, 3, 8, 11)), model(randn(1, 3, 8, 11)))
    assert process_state() == before


@torch.no_grad()
def test_a_model_runs_in_one_thread_while_another_captures_it():
    model, x, results = nn.Sequential(nn.Linear(4, 2), nn.ReLU()), randn(3, 4), []
    expected, main = model(x), threading.current_thread()

    def run_beside(*_):
        if threading.current_thread() is main:
            (
                thread := threading.Thread(target=lambda: results.extend([model(x), max(x[0])]))
            ).start()
            thread.join()

    model[0].register_forward_hook(run_beside)
    program = torchloom.compile(model, (x,), backend="interpreter")
    assert_same([program(x), *results], [expected, expected, x[0].max()])


def test_what_other_threads_do_meanwhile_stays_done():
    class Server:
        def __init__(self):
            self.draws = []

        def step(self, x):
            (thread := threading.Thread(target=lambda: self.draws.append(random.random()))).start()
            thread.join()
            return x if random.random() < 0 else -x

    random.seed(5)
    torchloom.lower((server := Server()).step, (randn(2),), to="torch")
    random.seed(5)
    assert server.draws
    assert server.draws == [random.random() for _ in server.draws]


class Photos(Dataset):
    def __init__(self, paths, transform):
        self.paths, self.transform = paths, transform

    def __len__(self):
        return len(self.paths)

    def __getitem__(self, n):
        return self.transform(io.decode_image(str(self.paths[n])))


VALIDATION = {
    "v2": v2.Compose(
        [
            v2.ToImage(),
            v2.Resize(32),
            v2.CenterCrop(28),
            v2.ToDtype(torch.float32, True),
            v2.Normalize([0.5] * 3, [0.2] * 3),
        ]
    ),
    "weights": ResNet18_Weights.DEFAULT.transforms(resize_size=32, crop_size=28),
}


@pytest.mark.parametrize("name", VALIDATION)
def test_workers_validate_photos_of_many_sizes(name, tmp_path):
    sizes = [(48, 64), (64, 48), (32, 32), (32, 77), (20, 25), (150, 33), (97, 131), (3, 9)]
    for n, size in enumerate(sizes):
        io.write_jpeg(integers(3, *size), str(tmp_path / f"{n}.jpg"))
    paths, transform = sorted(tmp_path.iterdir()), VALIDATION[name]
    example, axes = io.decode_image(str(paths[0])), {1: Dim.DYNAMIC, 2: Dim.DYNAMIC}
    program = torchloom.compile(transform, (example,), dynamic_shapes=(axes,))
    ours, theirs = (
        list(DataLoader(Photos(paths, f), 2, num_workers=2)) for f in (program, transform)
    )
    assert_same(ours, theirs)


def python(code):
    done = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    return done


def test_a_file_names_the_op_or_class_that_it_needs(tmp_path):
    python(f"""
import dataclasses, torch
@torch.library.custom_op("mine::twice", mutates_args=())
def twice(x: torch.Tensor) -> torch.Tensor: return x * 2
twice.register_fake(torch.empty_like)
Box = dataclasses.make_dataclass("Box", ["x"], namespace={{"__module__": "__main__"}})
Box.__module__ = "__main__"
torch.export.register_dataclass(Box, serialized_type_name="mine.Box")
x = torch.ones(2)
for name, function, example in ("op", twice, x), ("out", Box, x), ("in", lambda b: -b.x, Box(x)):
    model = type("Model", (torch.nn.Module,), {{"forward": lambda self, a: function(a)}})()
    torch.export.save(torch.export.export(model, (example,)), f"{tmp_path}/{{name}}.pt2")
""")
    for name, needed in (
        ("op", "the op mine::twice"),
        ("out", "the class mine.Box"),
        ("in", r".*\.Box"),
    ):
        with pytest.raises(
            torchloom.CompileError, match=f"{name}.pt2: .*it needs {needed}; import"
        ):
            torchloom.compile(tmp_path / f"{name}.pt2")


def test_an_untested_pytorch_gives_one_warning():
    done = python("""
import torch, torch._dynamo, torchloom, warnings
warnings.simplefilter("always", UserWarning)
torch.__version__ = type(torch.__version__)("2.99.0")
for _ in range(2): torchloom.lower(torch.neg, torch.ones(1), to="torch")
""")
    assert done.stderr.count("but this is 2.99.0") == 1


def test_the_oldest_and_newest_pytorch_are_those_that_are_tested():
    from torchloom.base.torch_internals import NEWEST, OLDEST

    for name, version in ("oldest", OLDEST), ("newest", NEWEST):
        pin = (ROOT / ".ci" / f"requirements-{name}.txt").read_text()
        assert pin.startswith("torch=={}.{}.".format(*version))
    assert '"torch>={}.{}"'.format(*OLDEST) in (ROOT / "pyproject.toml").read_text()


def test_private_names_of_torch_are_in_one_file():
    private = re.compile(r"^torch\.(.*\.)?(_(?!_)|experimental)")
    for folder in (
        "api",
        "dialects",
        "frontend",
        "lowering",
        "passes",
        "runtime",
        "shape_lib",
        "tools",
    ):
        for path in (p for p in (ROOT / folder).rglob("*.py") if p.name != "torch_internals.py"):
            for node in ast.walk(ast.parse(path.read_text("utf-8"))):
                names = [ast.unparse(node)] if isinstance(node, ast.Attribute) else []
                if isinstance(node, ast.Import | ast.ImportFrom):
                    prefix = f"{node.module}." if isinstance(node, ast.ImportFrom) else ""
                    names = [prefix + alias.name for alias in node.names]
                used = [n for n in names if private.match(n) and not n.startswith("torch.ops.")]
                assert not used, f"{path} uses {used}"
