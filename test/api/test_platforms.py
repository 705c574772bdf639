"""Where native code cannot run, the error says so. The other systems are imitated."""

import pickle
import platform
import subprocess
import sys
from pathlib import Path

import pytest
import torch

import torchloom

POOL = Path(__file__).parent / "inputs" / "inception_avg_pool.mlir"
AS_WINDOWS = """
import os, platform, sys
import concurrent.futures.thread, logging, random  # They ask in other ways whether there is fork.
for name in "sysconf", "sysconf_names", "register_at_fork", "sched_getaffinity":
    delattr(os, name)
platform.system, platform.machine = lambda: "Windows", lambda: "AMD64"
import torchloom
from torchloom.tools.cli import main
assert "linalg.generic" in torchloom.lower(sys.argv[1])
torchloom.compile(sys.argv[1], backend="interpreter")
assert main(["explain", sys.argv[1]]) == 1
torchloom.compile(sys.argv[1])
"""


def test_windows_is_told_what_to_do():
    done = subprocess.run([sys.executable, "-c", AS_WINDOWS, POOL], capture_output=True, text=True)
    assert "errors.CompileError: " in done.stderr.splitlines()[-1], done.stderr
    assert done.stderr.count("for Windows on AMD64; on Windows, run it in WSL") == 2, done.stderr


def test_another_architecture_is_named_on_every_road(monkeypatch, tmp_path):
    program = torchloom.compile(torch.relu, torch.ones(3))
    program.save(path := tmp_path / "relu.loom")
    monkeypatch.setattr(platform, "machine", lambda: "ppc64le")
    for road in (
        lambda: torchloom.compile(torch.relu, torch.ones(3)),
        lambda: torchloom.load(path),
        lambda: pickle.loads(pickle.dumps(program)),
    ):
        with pytest.raises(torchloom.TorchloomError, match=r"on x86-64 or Arm, but .* on ppc64le"):
            road()
