"""Builds a library for C, and calls it on tensors."""

import ctypes
import re
import shutil
from contextlib import contextmanager

import pytest
import torch

from torchloom.tools.cli import main


@contextmanager
def c_function(source):
    """From a model's file. It takes tensors, and gives copies of the flat list of results."""
    if not shutil.which("cc"):
        pytest.skip("needs cc")
    path = source.with_name("libm.so")
    assert main(["compile", str(source), "-o", str(path)]) == 0
    header, library = source.with_name("m.h").read_text(), ctypes.CDLL(str(path))
    declared = re.findall(r'outputs\[\d+\] .*": (\w+)\[(.*)\], as', header)
    longest = int(re.search(r"int64_t shape\[(\d+)\]", header)[1])

    class Tensor(ctypes.Structure):
        _fields_ = (("data", ctypes.c_void_p), ("shape", ctypes.c_int64 * longest))

    def copied(x, dtype, sizes):
        copy = torch.empty(x.shape[: len(sizes.split())], dtype=getattr(torch, dtype))
        ctypes.memmove(copy.data_ptr(), x.data, copy.nbytes)
        return copy

    def call(*tensors):
        assert all(x.is_contiguous() for x in tensors)
        inputs = (Tensor * len(tensors))(*((x.data_ptr(), tuple(x.shape)) for x in tensors))
        outputs = (Tensor * len(declared))()
        assert library.m_run(session, inputs, outputs) == 0
        return [copied(x, *kind) for x, kind in zip(outputs, declared)]

    library.m_create.restype = ctypes.c_void_p
    session = ctypes.c_void_p(library.m_create(2))
    try:
        yield call
    finally:
        library.m_destroy(session)
