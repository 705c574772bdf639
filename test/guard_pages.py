"""Runs native code with every buffer against a page that faults, first its end and then its start.

A buffer that ends at a page starts wherever its size puts it, so most are misaligned too. Inputs
and constants are read-only. An access outside ends the process.
"""

import ctypes
import dataclasses
import mmap
from functools import partial

import numpy as np
import pytest
import torch
from torch.utils._pytree import tree_map_only

import torchloom
from torchloom.driver import pipelines
from torchloom.runtime import arrays, loading, memory, storages, workspace
from torchloom.runtime.builds import native_build

PAGE = mmap.PAGESIZE
mprotect = ctypes.CDLL(None).mprotect
mprotect.argtypes = ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int


def guarded(at_end, size, content=None):
    length = -(-size // PAGE) * PAGE
    pages = np.frombuffer(mmap.mmap(-1, length + 2 * PAGE), np.uint8)
    block = pages[PAGE + (length - size) * at_end :][:size]
    block[:] = 0xFF if content is None else content
    assert not mprotect(pages.ctypes.data, len(pages), 0)
    rights = mmap.PROT_READ | mmap.PROT_WRITE * (content is None)
    assert not mprotect(pages.ctypes.data + PAGE, length, rights)
    return block


def guarded_storage(at_end, _, size):
    return torch.from_numpy(guarded(at_end, size)).untyped_storage()


def guarded_tensor(at_end, x):
    if not x.numel():
        return x
    dense = torch.empty_like(x).copy_(x)
    data = dense.as_strided([x.numel()], [1]).view(torch.uint8).numpy()
    flat = torch.from_numpy(guarded(at_end, len(data), data)).view(x.dtype)
    return flat.as_strided(x.shape, dense.stride())


def compile_guarded(model, inputs):
    """Once with the arena, and once with each intermediate in a buffer of its own."""
    programs = [torchloom.compile(model, inputs)]
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(pipelines.PASSES["loom-plan-memory"], "apply", lambda *_: None)
        if programs[0]._code.layout.buffers[1:]:
            programs.append(torchloom.compile(model, inputs))

    def run(*args):
        for program in programs:
            for at_end in (False, True):
                results = _run(program, at_end, args)
        return results

    return run


def _run(program, at_end, args):
    layout = program._code.layout
    constants = [c._replace(data=guarded(at_end, len(c.data), c.data)) for c in layout.constants]
    code = program._code._replace(layout=dataclasses.replace(layout, constants=tuple(constants)))
    with pytest.MonkeyPatch.context() as patch:
        for module in (memory, workspace):
            patch.setattr(module, "aligned_bytes", partial(guarded, at_end))
        patch.setattr(
            loading, "prepared_buffers", lambda sizes: [guarded(at_end, n) for n in sizes]
        )
        patch.setattr(storages, "new_storage", partial(guarded_storage, at_end))
        patch.setattr(arrays, "RECYCLED_BYTES", 1)
        args = tree_map_only(torch.Tensor, partial(guarded_tensor, at_end), args)
        return torchloom.Program(*native_build(code, program._calling, None, None))(*args)
