"""Integers and floats as dynamic arguments: a call gets eager's answer or is refused."""

import ctypes
import functools
import json
import math
import pickle
import shutil
import subprocess
import sys
import zipfile

import numpy as np
import pytest
import torch
import torch.nn.functional as F
import torchvision.transforms.functional as v1
from harness import assert_same, integers, randn, since, with_holes
from torch.export import Dim
from torchvision.transforms.v2 import functional as v2

import torchloom
from torchloom.tools.cli import main

X, BYTES = randn(1, 3, 6, 8), integers(3, 6, 8)
NOT_FINITE = (math.inf, -math.inf, math.nan)
BILINEAR = v2.InterpolationMode.BILINEAR
POWERS = since("2.14", "a power may pin its float")
pytestmark = pytest.mark.filterwarnings("error:.*can hardly vary")


def compiled(function, example=0.3, x=X, dim=Dim.DYNAMIC, axes=None, backend="interpreter"):
    return torchloom.compile(function, (x, example), dynamic_shapes=(axes, dim), backend=backend)


def assert_verdicts(program, function, accepted, refused=(), x=X, exact=False):
    for number in accepted:
        assert_same(program(x, number), function(x, number), exact=exact)
    for number in refused:
        with pytest.raises(torchloom.InputError):
            program(x, number)


def conditions(program):
    return [assumption.split(", at ")[0] for assumption in program.assumptions]


def test_an_integer_is_a_factor_and_a_size():
    def function(x, n):
        return x * n, x.new_ones(n)

    assert_verdicts(compiled(function, 3), function, (0, 1, 7), (-1, 2.0, True))


def operands(x, f):
    written = x.clone()
    written[0, 0] = f
    written *= f
    return (
        *(x * f, f + x, f - x, x / f, f / x, x > f, x.add(x, alpha=f), written),
        *(x.clamp(f, f + 1), x.lerp(x * x, f), torch.where(x > 0, x, f), torch.full((2,), f)),
        *(torch.tensor([f, 1.0]), torch.tensor(f, dtype=torch.float64)),
    )


@pytest.mark.parametrize("backend", ["native", "interpreter"])
def test_a_float_is_an_operand(backend):
    program = compiled(operands, backend=backend)
    assert_verdicts(program, operands, (0.3, 1.0, 0.0, -0.0, -2.7), (1e300, *NOT_FINITE))
    assert program(X, -0.0)[-1].signbit()


@POWERS
@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.bfloat16])
def test_powers_take_eagers_shortcuts(dtype):
    def function(x, f):
        return x**f, f**x

    x = with_holes(X).to(dtype)
    exponents = (0.3, 0.5, -0.5, 2.0, 3.0, -2.0, 0.0, 7.1)
    assert_verdicts(compiled(function, x=x, backend="native"), function, exponents, x=x)


@pytest.mark.parametrize("backend", ["native", "interpreter"])
def test_arithmetic_has_pythons_bits(backend):
    def function(x, f):
        clipped = max(0.0, min(f, 1.0))
        return f * 1.1 + 0.3, 1 / f, f // 0.1, f % -3, -f, math.sqrt(abs(f)), float(f), clipped

    program = compiled(function, backend=backend)
    for number in (0.3, 1.0, 6.0, -7.7, 1e-9, 123456.789):
        assert repr(program(X, number)) == repr(function(X, number))
    assert_verdicts(program, function, (), (0.0, -0.0))


def test_a_call_is_refused_where_python_raises():
    def function(x, f):
        return x * math.log(f) + math.cos(f) * math.exp(f) + (f - 0.2) ** 0.5

    assert_verdicts(compiled(function), function, (0.3, 4.0), (0.1, 0.0, -1.0, 1000.0))


def test_a_branch_is_an_assumption_in_the_users_names():
    def function(x, options):
        return x * options["gain"] if options["gain"] > 0.25 else x

    program = compiled(function, {"gain": 0.3}, dim={"gain": Dim.DYNAMIC})
    assert conditions(program) == ["isfinite(options['gain'])", "options['gain'] > 0.25"]
    assert "test_dynamic_numbers.py" in program.assumptions[1]
    refused = [{"gain": number} for number in (0.25, -1.0, *NOT_FINITE)]
    assert_verdicts(program, function, [{"gain": 9.0}], refused)


def test_nan_passes_neither_side_of_a_branch():
    def function(x, f):
        return x + 1 if f * f - f * f <= 0 else x

    assert_verdicts(compiled(function), function, (5.0,), (1e200,))


def test_a_dim_gives_limits():
    program = compiled(torch.mul, dim=Dim.DYNAMIC(min=0, max=2))
    assert_verdicts(program, torch.mul, (0.0, 2.0), (-0.1, 2.1))


def test_a_number_must_fit_the_dtype_that_it_becomes():
    program = compiled(torch.full_like, x=BYTES)
    assert_verdicts(program, torch.full_like, (0.0, 7.9, 255.0), (256.0, -300.0), x=BYTES)


@pytest.mark.parametrize("number", [2, True, np.float32(2), np.float64(2), torch.tensor(2.0)])
def test_only_a_python_float_is_taken_for_one(number, doubling):
    assert_same(doubling(BYTES, 2.0), BYTES * 2.0)
    with pytest.raises(torchloom.InputError, match="expected a Python float for gain"):
        doubling(BYTES, number)


@pytest.mark.parametrize(
    ("example", "dim", "message"),
    [
        (math.nan, Dim.DYNAMIC, "must be a finite Python float"),
        (np.float32(1), Dim.DYNAMIC, "must be a finite Python float"),
        (0.3, Dim("f"), "use torch.export.Dim.DYNAMIC"),
        (0.3, Dim.DYNAMIC(min=1), "its Dim has min=1"),
    ],
)
def test_a_bad_example_is_refused(example, dim, message):
    with pytest.raises(torchloom.CompileError, match=message):
        compiled(torch.mul, example, dim=dim)


@pytest.mark.parametrize("dim", [None, Dim.STATIC])
def test_an_unmarked_float_is_a_constant(dim):
    program = compiled(lambda x, f: x * f, dim=dim)
    assert program.assumptions == ("f == 0.3",)


def reciprocal_or_zero(x, f):
    try:
        return x * (1 / (f - 0.3))
    except ZeroDivisionError:
        return x * 0


PINNING = {
    "math": lambda x, f: x * math.atan(f),
    "numpy": lambda x, f: x * float(np.cos(f)),
    "numpy's dtype": lambda x, f: torch.tensor([f * np.float64(2)]),
    "op": lambda x, f: F.softplus(x, f),
    "text": lambda x, f: x * len(f"{f}"),
    "key": lambda x, f: x * {0.3: 2}.get(f, 1),
    "exception": reciprocal_or_zero,
    "last bit": lambda x, f: x * int(2**f),
    "loop": lambda x, f: sum(x * n for n in range(int(f * 10))),
}


@pytest.mark.parametrize("name", PINNING)
def test_a_pinned_float_warns_and_refuses_other_values(name):
    with pytest.warns(UserWarning, match=r"test_dynamic_numbers.py:\d+.*f.* can hardly vary"):
        program = compiled(PINNING[name])
    assert_verdicts(program, PINNING[name], (0.3,), (0.4, -0.3, *NOT_FINITE))


def test_a_pinned_zero_keeps_its_sign():
    def function(x, f):
        return x * math.copysign(1.0, f)

    with pytest.warns(UserWarning, match="can hardly vary"):
        program = compiled(function, 0.0)
    assert_verdicts(program, function, (0.0,), (-0.0, math.nan))


def test_only_the_float_that_is_read_gets_pinned():
    def function(x, pair):
        return x * pair[0] + math.atan(pair[1])

    with pytest.warns(UserWarning, match=r"pair\[1\] can hardly vary"):
        program = compiled(function, (0.3, 0.3), dim=(Dim.DYNAMIC, Dim.DYNAMIC))
    assert_verdicts(program, function, [(5.0, 0.3)], [(0.3, 5.0)])


def test_tracing_leaves_nothing_behind():
    doubled = functools.cache(lambda f: f * 2)

    def function(x, f):
        return x * float(doubled(f))

    code = function.__code__
    with pytest.warns(UserWarning, match="can hardly vary"):
        compiled(function)
    assert function.__code__ is code
    assert type(doubled(0.3)) is float


@pytest.mark.parametrize("library", [v1, v2], ids=["v1", "v2"])
@pytest.mark.parametrize(
    "name",
    [
        "brightness",
        "contrast",
        "saturation",
        "hue",
        "sharpness",
        pytest.param("gamma", marks=POWERS),
    ],
)
def test_torchvision_adjusts_colours(library, name):
    function = getattr(library, f"adjust_{name}")
    accepted = (0.1, 0.5, 0.0, -0.4) if name == "hue" else (0.1, 0.5, 0.0, 1.0, 1.7, 2.0)
    program = compiled(function, x=BYTES)
    assert_verdicts(program, function, accepted, (-0.6, math.nan), x=BYTES)


GEOMETRY = {
    "rotate": lambda x, f: v1.rotate(x, f, BILINEAR),
    "affine": lambda x, f: v2.affine(x, f * 20, [0, 0], f, [0.0], BILINEAR),
    "blur": lambda x, f: v2.gaussian_blur(x, [3, 3], f),
    "bilinear": lambda x, f: F.interpolate(x, scale_factor=f, mode="bilinear"),
    "nearest": lambda x, f: F.interpolate(x, scale_factor=f),
}


@pytest.mark.parametrize("name", GEOMETRY)
def test_angles_sigmas_and_scales(name):
    program = compiled(GEOMETRY[name], 1.5)
    assert_verdicts(program, GEOMETRY[name], (0.55, 1.0, 1.04, 2.0, 2.7), NOT_FINITE)


def test_a_size_comes_from_a_float_and_a_dynamic_size():
    def function(x, f):
        return x.new_ones(int(x.shape[2] * f), round(f), math.ceil(f))

    program = compiled(function, 2.5, axes={2: Dim.DYNAMIC})
    for x in (X, randn(1, 3, 11, 8)):
        assert_verdicts(program, function, (2.5, 3.5, 0.7, 0.0), (-1.0, 1e300), x=x)


@pytest.fixture(scope="module")
def doubling():
    return compiled(lambda x, gain: x * gain if gain > 0 else x, x=BYTES, backend="native")


def test_it_loads_without_torch(doubling, tmp_path):
    doubling.save(tmp_path / "gain.loom")
    script = """
import sys, numpy as np, torchloom
program, x = torchloom.load("gain.loom"), np.ones((3, 6, 8), np.uint8)
for gain in (2.5, -1.0, 2):
    try:
        print(program(x, gain).max())
    except torchloom.InputError:
        print("refused")
print("torch" in sys.modules)
"""
    printed = subprocess.check_output([sys.executable, "-c", script], cwd=tmp_path, text=True)
    assert printed.split() == ["2.5", "refused", "refused", "False"]


def test_it_pickles(doubling):
    program = pickle.loads(pickle.dumps(doubling))
    assert program.assumptions == doubling.assumptions
    assert_verdicts(program, torch.mul, (2.5,), (2, -1.0), x=BYTES)


def test_other_programs_are_saved_as_before(tmp_path):
    torchloom.compile(torch.mul, (X, 0.3)).save(path := tmp_path / "constant.loom")
    with zipfile.ZipFile(path) as archive:
        assert "floats" not in json.loads(archive.read("manifest.json"))


class Tensor(ctypes.Structure):
    _fields_ = (("data", ctypes.c_void_p), ("shape", ctypes.c_int64 * 3))


@pytest.mark.skipif(not shutil.which("cc"), reason="needs cc")
def test_c_passes_it_as_a_double(doubling, tmp_path):
    doubling.save(source := tmp_path / "gain.loom")
    path = tmp_path / "libgain.so"
    assert main(["compile", str(source), "-o", str(path)]) == 0
    library, gain, result = ctypes.CDLL(str(path)), ctypes.c_double(2.5), Tensor()
    library.gain_create.restype, library.gain_message.restype = ctypes.c_void_p, ctypes.c_char_p
    session = ctypes.c_void_p(library.gain_create(1))
    inputs = (Tensor * 2)((BYTES.data_ptr(), tuple(BYTES.shape)), (ctypes.addressof(gain),))
    assert library.gain_run(session, inputs, ctypes.byref(result)) == 0
    pixels = np.ctypeslib.as_array(ctypes.cast(result.data, ctypes.POINTER(ctypes.c_float)), (144,))
    assert_same(torch.tensor(pixels).view(3, 6, 8), BYTES * 2.5)
    gain.value = -1.0
    assert b"gain > 0" in library.gain_message(
        library.gain_run(session, inputs, ctypes.byref(result))
    )
    library.gain_destroy(session)
