"""The real torch-mlir and IREE, as functions. Each skips the test if its package is missing."""

import subprocess
from contextlib import suppress
from pathlib import Path

import numpy as np
import pytest
import torch

from torchloom.dialects.functions import entry_function, result_attributes
from torchloom.dialects.loom import SCALAR, UNSIGNED
from torchloom.frontend.mlir.parser import parse_text
from torchloom.runtime.arrays import torch_tensors

IREE_FLAGS = ["--iree-llvmcpu-target-cpu=host", "--iree-input-demote-f64-to-f32=false"]
# What `export_and_import` runs for the output type "torch".
TO_BACKEND = "--pass-pipeline=builtin.module(torchdynamo-export-to-torch-backend-pipeline)"


with suppress(ImportError):
    from torch_mlir.extras.fx_importer import RefTracker

    def _track_and_keep(tracker, tensor, track=RefTracker.track):
        """torch-mlir knows a weight by its `id`, and takes a new one for one that was freed."""
        vars(tracker).setdefault("kept", []).append(tensor)
        return track(tracker, tensor)

    RefTracker.track = _track_and_keep


class PeerError(Exception):
    """torch-mlir could not make text of a model, or refused some text."""


def torch_mlir_opt(text, *options):
    # The command of this name only starts the program, and would leave it behind at a timeout.
    program = Path(pytest.importorskip("torch_mlir._mlir_libs").__file__).with_name(
        "torch-mlir-opt"
    )
    try:
        done = subprocess.run(
            [program, *options], input=text, capture_output=True, text=True, timeout=120
        )
    except subprocess.TimeoutExpired as error:
        raise PeerError("torch-mlir-opt did not finish") from error
    if done.returncode:
        raise PeerError(done.stderr[:2000])
    return done.stdout


def torch_mlir_text(exported, output_type):
    """With locations and symbolic shapes. Its passes run in a process of their own: some abort."""
    fx = pytest.importorskip("torch_mlir.fx")
    try:
        module = fx.export_and_import(exported, import_symbolic_shape_expressions=True)
        module.operation.verify()
    except Exception as error:
        raise PeerError(str(error)[:2000]) from error
    text = module.operation.get_asm(enable_debug_info=True)
    return (
        text if output_type == "raw" else torch_mlir_opt(text, TO_BACKEND, "--mlir-print-debuginfo")
    )


def as_decomposed(exported):
    """The program that torch-mlir imports. PyTorch's decompositions differ from its kernels."""
    from torch_mlir.extras.fx_decomp_util import get_decomposition_table

    return exported.run_decompositions(get_decomposition_table()).module(check_guards=False)


def iree_function(text):
    """`@main` compiled by IREE. It takes tensors, and gives those results that are tensors."""
    compiler = pytest.importorskip("iree.compiler.tools")
    runtime = pytest.importorskip("iree.runtime")
    code = compiler.compile_str(text, target_backends=["llvm-cpu"], extra_args=IREE_FLAGS)
    main = runtime.load_vm_flatbuffer(code, driver="local-sync").main

    marks = result_attributes(entry_function(parse_text(text)))

    def call(*inputs):
        inputs = (x.view(torch.int16) if x.dtype == torch.uint16 else x for x in inputs)
        results = main(*(torch_tensors().to_numpy(x.contiguous()) for x in inputs))
        results = [results] if len(marks) == 1 else results or []
        tensors = (torch_tensors().from_numpy(np.array(x.to_host())) for x in results)
        return [
            x.view({torch.int8: torch.uint8, torch.int16: torch.uint16}[x.dtype])
            if UNSIGNED in mark
            else x
            for x, mark in zip(tensors, marks, strict=True)
            if SCALAR not in mark
        ]

    return call
