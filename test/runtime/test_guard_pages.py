"""A few programs between guard pages. `pytest --device guarded` runs every comparison so."""

import subprocess
import sys
from dataclasses import replace
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F
from harness import ANY_SIZE, assert_same, case, channels_last, integers, randn

import torchloom

WEIGHT = randn(35, 33, 3, 3) / 10


def network(x):
    y = F.conv2d(x, WEIGHT, padding=1).relu()
    return F.adaptive_avg_pool2d(F.conv2d(y, WEIGHT[:, :1], stride=2, groups=35), 1)


CASES = {
    "bytes": case(
        lambda x: F.interpolate(x, (11, 23), mode="bicubic", antialias=True),
        channels_last(integers(1, 3, 37, 71)),
    ),
    "pool": case(
        lambda x: F.max_pool2d(x, 3, 2, 1, return_indices=True),
        randn(1, 3, 9, 35).bfloat16(),
        dynamic=(ANY_SIZE,),
        also=[(randn(1, 3, 3, width).bfloat16(),) for width in (1, 7, 17, 67)],
    ),
    "network": case(network, randn(1, 33, 19, 21)),
}


@pytest.mark.parametrize("name", CASES)
def test_no_access_is_outside_a_buffer(name):
    replace(CASES[name], backends=["guarded"]).check()


@pytest.mark.parametrize("at_end", [False, True])
def test_the_pages_do_fault(at_end):
    source = (Path(__file__).parents[1] / "guard_pages.py").read_text()
    definitions = source[source.index("PAGE =") : source.index("def guarded_tensor")]
    read = f"x = guarded({at_end}, 5); ctypes.string_at(x.ctypes.data + {5 if at_end else -1}, 2)"
    code = f"import ctypes, mmap, numpy as np\n{definitions}\n{read}"
    assert subprocess.run([sys.executable, "-c", code]).returncode == -11


def test_an_input_that_is_not_aligned_to_its_elements():
    x = randn(1, 2, 9, 35)
    odd = torch.frombuffer(bytearray(b"\0" + x.numpy().tobytes()), dtype=x.dtype, offset=1)
    program = torchloom.compile(torch.nn.AvgPool2d(2), (x,))
    assert_same(program(odd.view(x.shape)), F.avg_pool2d(x, 2))
    assert_same(torch.from_numpy(program(odd.view(x.shape).numpy())), F.avg_pool2d(x, 2))
