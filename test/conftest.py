import gc
import os
import re

import pytest

pytest.register_assert_rewrite("harness")
os.environ["TORCHLOOM_CACHE_BYTES"] = "0"  # The compiler is under test, not the user's cache.
os.environ.setdefault("OMP_WAIT_POLICY", "PASSIVE")  # Eager would spin on the other worker's core.


def pytest_addoption(parser):
    parser.addoption(
        "--device", choices=("cuda", "grid", "emulated", "guarded"), help="see test/devices.py"
    )
    parser.addoption("--all", action="store_true", help="run all samples, not a seeded few")
    parser.addoption("--part", default="1/1", metavar="K/N", help="with --all, the Kth part of N")


def pytest_configure(config):
    import devices

    devices.chosen = config.getoption("device")


def pytest_collection_modifyitems(items):
    """Eager is the reference, and some releases of it lack these."""
    import torch

    lacking = {
        "lanczos": not hasattr(torch.ops.aten, "_upsample_lanczos2d_aa"),
        "torchscript|traced": not hasattr(torch.jit, "trace"),
    }
    for item in items:
        if any(lacks and re.search(words, item.nodeid) for words, lacks in lacking.items()):
            item.add_marker(pytest.mark.skip(reason=f"not in PyTorch {torch.__version__}"))


def pytest_collection_finish():
    gc.freeze()  # Otherwise every full collection walks all that the test modules imported.
