"""Every target sums products of bytes exactly, with the instructions that it has for that."""

import re
import shutil
import subprocess

import llvmlite.binding as llvm
import numpy as np
import pytest
import torch
import torch.nn.functional as F
from integer_layers import Graph, Lowered, bytes_
from onnx_harness import compiled, onnx, onnx_runtime, run

from torchloom.base.target import BYTE_DOTS, TARGETS, host, host_features
from torchloom.lowering.llvm.cpu import emit_llvm
from torchloom.runtime.jit import optimize, target_machine
from torchloom.runtime.saved import read_saved
from torchloom.tools.cli import main

ONE = np.float32(1)
ARM_CC = "aarch64-linux-gnu-gcc"


def sums_of(weight, shape, dtype=np.uint8, zero=7):
    """A model whose floats are a convolution's sums, an input for it, and those sums."""
    g = Graph(dtype)
    y = g(
        "Conv",
        g.input(*shape, scale=1, zero=zero),
        g("DequantizeLinear", weight, ONE),
        pads=[1] * 4,
    )
    x = bytes_(*shape, dtype=dtype)
    centred = x.astype(np.int64) - (np.iinfo(dtype).min + zero)
    sums = F.conv2d(torch.from_numpy(centred), torch.from_numpy(weight).long(), padding=1)
    assert sums.abs().max() < 2**24
    return g.model(y), x, sums.numpy().astype(np.float32)


@pytest.mark.parametrize("most", [None, 64])
@pytest.mark.parametrize(("filters", "channels"), [(70, 21), (4, 8)])
@pytest.mark.parametrize("target", TARGETS)
def test_sums_are_exact(target, filters, channels, most):
    weight = bytes_(filters, channels, 3, 3, dtype=np.int8, most=most)
    model, x, expected = sums_of(weight, (1, channels, 5, 7))
    np.testing.assert_array_equal(*run(Lowered(model, target).program, [x]), expected)


@pytest.mark.parametrize(
    ("target", "dtype", "kernel", "backend"),
    [
        ("x86-64", np.uint8, (3, 3), None),
        ("x86-64-v3", np.uint8, (3, 3), None),
        ("x86-64-v3", np.uint8, (3, 3), "interpreter"),
        ("x86-64-v4", np.int8, (3, 1), None),
        ("x86-64-v4", np.int8, (2, 3), None),
        ("aarch64", np.int8, (3, 3), None),
    ],
)
def test_winograd_is_exact(target, dtype, kernel, backend):
    filters, channels, *sizes = (72, 90, 15, 17) if kernel == (3, 3) else (200, 330, 16, 20)
    weight = bytes_(filters, channels, *kernel, dtype=np.int8)
    model, x, expected = sums_of(weight, (1, channels, *sizes), dtype)
    lowered = Lowered(model, target, backend)
    assert "winograd<" in lowered.kernels
    np.testing.assert_array_equal(*run(lowered.program, [x]), expected)


@pytest.mark.parametrize(("channels", "is_used"), [(1826, True), (1830, False)])
def test_winograd_is_used_only_while_its_sums_fit(channels, is_used):
    g, weight = Graph(), np.full((64, channels, 3, 3), -128, np.int8)
    lowered = Lowered(g.model(g("ConvInteger", g.parameter(1, channels, 14, 14), weight)), "x86-64")
    assert ("winograd<" in lowered.kernels) == is_used
    if host().is_x86:
        [sums] = run(lowered.program, [np.full((1, channels, 14, 14), 255, np.uint8)])
        assert (sums == -128 * 255 * 9 * channels).all()


@pytest.mark.parametrize("target", ["x86-64", "x86-64-v3", "x86-64-v4-vnni"])
def test_the_interpreter_runs_the_dot_product(target):
    model, x, expected = sums_of(bytes_(20, 6, 3, 3, dtype=np.int8, most=64), (2, 6, 4, 3))
    lowered = Lowered(model, target, "interpreter")
    assert "loom.dot" in lowered.loops
    np.testing.assert_array_equal(*run(lowered.program, [x]), expected)


@pytest.mark.parametrize(
    ("pair", "fits"),
    [
        ((64, 64), True),
        ((127, 1), True),
        ((127, -128), True),
        ((-128, 0), True),
        ((65, 64), False),
        ((-128, -1), False),
    ],
)
def test_the_saturating_multiply_is_used_only_where_it_cannot_saturate(pair, fits):
    weight = np.ones((16, 8, 3, 3), np.int8)
    weight[11, 6:, 1, 2] = pair
    model, x, expected = sums_of(weight, (1, 8, 20, 20), zero=0)
    lowered = Lowered(model, "x86-64-v3")
    assert ("pairs_fit" in lowered.loops) == fits
    np.testing.assert_array_equal(*run(lowered.program, [x]), expected)


def as_activation(g, *shape):
    """A parameter that has been through a product, which leaves it as it is."""
    ones = np.ones((shape[1], 1, *[1] * (len(shape) - 2)), np.int8)
    return g("Cast", g("ConvInteger", g.parameter(*shape), ones, group=shape[1]), to=2)


def with_large_pairs(shape, share):
    """Small bytes, as after a ReLU. In a `share` of the channels, some pairs are not."""
    x, rng = bytes_(*shape) // 2, np.random.default_rng(0)
    pairs = [(255, 255), (255, 2), (2, 255), (128, 129), (128, 128), (255, 1), (200, 100)]
    for first in 2 * np.flatnonzero(rng.random(shape[1] // 2) < share):
        for pair in pairs:
            n, *pixel = rng.integers([shape[0], *shape[2:]])
            x[n, first : first + 2, *pixel] = pair
    return x


@pytest.mark.parametrize(
    ("target", "backend", "shape", "filters", "options"),
    [
        ("x86-64-v3", None, (2, 70, 9, 11), (40, 70, 1, 1), {}),
        ("x86-64-v3", "interpreter", (1, 20, 3, 4), (20, 20, 1, 2), {}),
        ("x86-64-v3", None, (1, 16, 1, 1), (3, 16, 1, 1), {}),
        ("x86-64-v3", None, (1, 1000, 5, 5), (16, 1000, 3, 3), {"stride": 2}),  # in slices
        ("x86-64-v2", None, (1, 36, 40, 30), (32, 18, 3, 2), {"groups": 2, "padding": 1}),
        ("x86-64-v4", None, (1, 200, 9, 8), (70, 200, 1, 3), {"dilation": 2, "padding": 2}),
    ],
)
def test_large_pairs_of_the_input_are_split_off(target, backend, shape, filters, options):
    g, weight = Graph(), bytes_(*filters, dtype=np.int8)
    x = as_activation(g, "N", shape[1], *(shape[2:] if shape[0] == 1 else "HW"))
    y = g(
        *("ConvInteger", x, weight),
        strides=[options.get("stride", 1)] * 2,
        dilations=[options.get("dilation", 1)] * 2,
        pads=[options.get("padding", 0)] * 4,
        group=options.get("groups", 1),
    )
    lowered = Lowered(g.model(y), target, backend)
    assert "splits_pairs = true" in lowered.kernels
    assert "pairs_fit" in lowered.loops
    for x in (*(with_large_pairs(shape, n) for n in (1, 0.1, 0)), np.full(shape, 255, np.uint8)):
        expected = F.conv2d(*(torch.from_numpy(a).double() for a in (x, weight)), **options)
        np.testing.assert_array_equal(*run(lowered.program, [x]), expected.numpy())


@pytest.mark.parametrize(
    ("source", "zero", "is_split"),
    [(as_activation, 9, True), (as_activation, 128, False), (Graph.parameter, 0, False)],
)
def test_pairs_are_split_only_if_most_are_likely_to_be_small(source, zero, is_split):
    g, weight = Graph(), bytes_(64, 24, dtype=np.int8)
    y = g("MatMulInteger", source(g, 1, 30, 64), weight, np.uint8(zero))
    lowered, x = Lowered(g.model(y), "x86-64-v3"), bytes_(1, 30, 64)
    assert ("splits_pairs = true" in lowered.kernels) == is_split
    np.testing.assert_array_equal(*run(lowered.program, [x]), (x.astype(int) - zero) @ weight)


def test_winograd_is_preferred_to_the_fast_multiply():
    model, x, expected = sums_of(bytes_(64, 64, 3, 3, dtype=np.int8, most=64), (1, 64, 16, 16))
    lowered = Lowered(model, "x86-64-v3")
    assert "winograd<" in lowered.kernels
    np.testing.assert_array_equal(*run(lowered.program, [x]), expected)


# For a target, the largest weight and the zero point: the multiply, and how many a loop has.
INSTRUCTIONS = {
    ("x86-64-v3", 127, 99): (r"vpmaddwd.*%ymm", 12),
    ("x86-64-v3", 127, 0): (r"vpmaddubsw.*%ymm", 12),
    ("x86-64-v3", 64, 0): (r"vpmaddubsw.*%ymm", 12),
    ("x86-64-v3-vnni", 127, 0): (r"\{vex\}\s*vpdpbusd.*%ymm", 12),
    ("x86-64-v4", 127, 99): (r"vpmaddwd.*%zmm", 24),
    ("x86-64-v4", 127, 0): (r"vpmaddubsw.*%zmm", 24),
    ("x86-64-v4", 64, 0): (r"vpmaddubsw.*%zmm", 24),
    ("x86-64-v4-vnni", 127, 0): (r"vpdpbusd.*%zmm", 24),
    ("aarch64-dotprod", 127, 0): (r"sdot\sv\d+\.4s", 24),
}


@pytest.mark.parametrize(("target", "most", "zero"), INSTRUCTIONS)
def test_the_sums_stay_in_registers(target, most, zero):
    g, weight = Graph(), bytes_(192, 256, 1, 1, dtype=np.int8, most=most)
    x = g.floats(as_activation(g, 1, 256, 12, 12), zero=zero)
    model = g.model(g("Conv", x, g("DequantizeLinear", weight, ONE)))
    text, _ = emit_llvm(Lowered(model, target, "interpreter").module)
    machine, code = target_machine(TARGETS[target]), llvm.parse_assembly(text)
    optimize(code, TARGETS[target], machine, ["main"], is_brief=True)
    multiply, count = INSTRUCTIONS[target, most, zero]
    loops = re.findall(r"^(\.LBB\w+):\n((?:\t.*\n)*?\t.*\1\n)", machine.emit_assembly(code), re.M)
    # A loop of at most four is for the excess of one pixel's large pairs.
    body = min((body for _, body in loops if len(re.findall(multiply, body)) > 4), key=len)
    assert len(re.findall(multiply, body)) == count, body
    assert len(re.findall(r"%rsp|\[sp", body)) <= 2 * ("ubsw" in multiply), body  # It needs ones.


def activation():
    """A model that is a table, an input with every byte, and its results."""
    g, x = Graph(), np.resize(np.arange(256, dtype=np.uint8)[::-1], (1, 21, 15, 17))
    model = g.model(g.floats(g.integers(g("Tanh", g.input(*x.shape)), 1 / 128, 128), 1, 0))
    return model, x, *onnx_runtime(model, [x])


@pytest.mark.parametrize("target", ["x86-64", "x86-64-v3", "x86-64-v4"])
def test_an_activation_is_a_table(target):
    model, x, expected = activation()
    lowered = Lowered(model, target)
    assert "tensor<256xi8>" in lowered.kernels
    np.testing.assert_array_equal(*run(lowered.program, [x]), expected)


def test_only_a_program_with_a_dot_product_needs_its_instructions(tmp_path):
    model, *_ = sums_of(bytes_(16, 8, 3, 3, dtype=np.int8), (1, 8, 4, 4))
    compiled(model).save(tmp_path / "product.loom")
    g = Graph()
    compiled(g.model(g.input(5))).save(tmp_path / "plain.loom")
    assert read_saved(tmp_path / "product.loom").code.features == host().features
    assert read_saved(tmp_path / "plain.loom").code.features == host().features - BYTE_DOTS


MAIN = r"""#include <stdio.h>
#include "m.h"
int main(void) {
    static unsigned char x[21 * 15 * 17];
    m_tensor image = {x, {1, 21, 15, 17}}, result;
    m_session *session = m_create(2);
    if (fread(x, sizeof x, 1, stdin) != 1) return 1;
    int code = m_run(session, &image, &result);
    if (code == M_OK) fwrite(result.data, sizeof(float), result.shape[1] * 15 * 17, stdout);
    return code == M_OLD_PROCESSOR ? 2 : code != M_OK;
}"""


def product():
    return sums_of(bytes_(70, 21, 3, 3, dtype=np.int8), (1, 21, 15, 17))


@pytest.mark.parametrize(
    ("layer", "target", "cc", "runs", "refuses"),
    [
        (activation, "aarch64-dotprod", ARM_CC, "qemu-aarch64 -cpu cortex-a53", ""),
        (product, "aarch64", ARM_CC, "qemu-aarch64 -cpu cortex-a53", ""),
        (
            product,
            "aarch64-dotprod",
            ARM_CC,
            "qemu-aarch64 -cpu neoverse-n1",
            "qemu-aarch64 -cpu cortex-a53",
        ),
        (product, "x86-64-v3-vnni", "cc", "", "qemu-x86_64 -cpu Haswell"),
        (product, "x86-64-v4-vnni", "cc", "", "qemu-x86_64 -cpu Haswell"),
    ],
)
def test_libraries_for_other_processors(tmp_path, layer, target, cc, runs, refuses):
    emulator = (runs or refuses).split()[0]
    if not (shutil.which(cc) and shutil.which(emulator) and host().is_x86):
        pytest.skip(f"needs {cc} and {emulator} on x86-64")
    model, x, expected = layer()
    file, code, source, program = (tmp_path / n for n in ("m.onnx", "m.o", "main.c", "main"))
    onnx.save(model, file)
    source.write_text(MAIN)
    assert main(["compile", str(file), "-o", str(code), "--cpu", target]) == 0
    subprocess.run([cc, "-static", source, code, "-pthread", "-lm", "-o", program], check=True)

    def under(command):
        return subprocess.run([*command.split(), program], input=x.tobytes(), capture_output=True)

    if refuses:
        assert under(refuses).returncode == 2
    if runs or TARGETS[target].features <= host_features():
        np.testing.assert_array_equal(np.frombuffer(under(runs).stdout, "f"), expected.ravel())
