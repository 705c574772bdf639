"""`pytest --device` has the comparisons with eager run in another way.

`cuda` is a real GPU. Without one, `grid` interprets the GPU's loops with bounds checks, and
`emulated` runs its kernels and the launching code on the CPU (`cuda/emulator.py`).
`simulated` adds PyTorch's side to that: tensors on "cuda", in host memory (`cuda/simulation.py`).
`guarded` is native code with its buffers between guard pages (`guard_pages.py`).
`plain` only interprets linalg, for a test of capture. A case without linalg runs as usual.
"""

from unittest import mock

import torch
from guard_pages import compile_guarded
from torch.utils._pytree import tree_map_only

import torchloom
from torchloom import compiler
from torchloom.dialects.targets import set_target
from torchloom.driver.compilation import build_lowered, import_entry, lower_module

chosen = None


def compile_for(device, model, inputs=None):
    """A program that takes and gives CPU tensors, whatever runs it."""
    return _COMPILERS[device](model, inputs)


def _on_gpu(model, inputs):
    program = torchloom.compile(model, inputs, backend="cuda")

    def run(*args):
        results = program(*tree_map_only(torch.Tensor, torch.Tensor.cuda, args))
        return tree_map_only(torch.Tensor, torch.Tensor.cpu, results)

    return run


def _interpreted(model, inputs):
    module, calling = import_entry(model, inputs, None)
    set_target(module, "cuda")
    lower_module(module, "loops", lambda step: None)
    return compiler.build_program(module, calling, "interpreter")


def _emulated(model, inputs):
    from emulator import emulated

    with emulated():
        return torchloom.compile(model, inputs, backend="cuda")


def interpreting_linalg():
    """Schedules and LLVM are most of a compile's time, and capture is over before they begin."""

    def build(module, calling, *_):
        lower_module(module, "linalg", lambda step: None)
        return build_lowered(module, calling, "interpreter")

    return mock.patch.object(compiler, "compile_module", build)


def _plain(model, inputs):
    with interpreting_linalg():
        return torchloom.compile(model, inputs)


_COMPILERS = {
    "plain": _plain,
    "cuda": _on_gpu,
    "simulated": _on_gpu,
    "grid": _interpreted,
    "emulated": _emulated,
    "guarded": compile_guarded,
}
