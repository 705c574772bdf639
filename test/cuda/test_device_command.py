"""Rehearses `make device` on a simulated GPU, with a small row of each kind."""

import subprocess
import sys

import device
import pytest
import torch
from test_kernels import needs_cc

pytestmark = [needs_cc, pytest.mark.skipif(torch.cuda.is_available(), reason="run it for real")]
ROWS = [
    *("kernels/nearest_tiny", "kernels/bilinear_bf16", "detection/nms"),
    *("accelerate/crop_and_normalize_1", "training/nearest_add", "gradients/nearest_add"),
    "bfloat16/diffusion_up",
]


def rehearsal(*arguments):
    pytest.importorskip("cuda.bindings")
    command = [sys.executable, device.__file__, "--device", "simulated", "--processes", "2"]
    return subprocess.run([*command, *arguments], capture_output=True, text=True)


def test_a_rehearsal():
    run = rehearsal(*ROWS, "test/gradients/test_backward_ops.py")
    assert run.returncode == 0, run.stdout + run.stderr
    assert f"{len(ROWS)} rows were timed, and 1 files of tests passed." in run.stdout
    lines = {x.split()[1]: x.split(" | ") for x in run.stdout.splitlines() if x.startswith("| ")}
    assert all(lines["kernels/bilinear_bf16"][:-1]) and "%" in lines["kernels/bilinear_bf16"][-1]
    assert all(lines["bfloat16/diffusion_up"][:6]) and all(lines["training/nearest_add"][:5])


def test_running_out_of_time_is_reported():
    run = rehearsal("--seconds", "0", "kernels/nearest_tiny")
    assert run.returncode == 1
    assert "Out of time: kernels/nearest_tiny" in run.stdout


def test_a_failing_process_is_reported(capsys):
    session = device.Session("simulated")
    session.run(device.Job(["kernels/absent"]))
    assert not session.report(["kernels/absent"], [])
    assert "Failed: kernels/absent" in capsys.readouterr().out
