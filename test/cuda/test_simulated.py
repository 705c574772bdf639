"""Runs the tests of tensors on "cuda" without a device, each file in a process of its own."""

import subprocess
import sys
from pathlib import Path

import devices
import pytest
import torch
from test_kernels import needs_cc

TESTS = Path(__file__).parents[1]


@needs_cc
@pytest.mark.parametrize("path", sorted(TESTS.glob("*/test_*on_gpu.py")), ids=lambda x: x.stem)
def test_simulated(path):
    if torch.cuda.is_available() or devices.chosen:
        pytest.skip("use --device cuda or --device simulated")
    pytest.importorskip("cuda.bindings")
    command = [sys.executable, "-m", "pytest", "-q", "--device", "simulated", path]
    run = subprocess.run(command, capture_output=True, text=True)
    assert run.returncode == 0, run.stdout + run.stderr
    assert "skipped" not in run.stdout.splitlines()[-1]
