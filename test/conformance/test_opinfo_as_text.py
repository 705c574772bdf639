"""PyTorch's own samples, through the text that torch-mlir prints for them."""

import re

import pytest
import torch
from eager_faults import run_corrected
from harness import assert_same, tensors_of
from neighbours.peers import PeerError, as_decomposed, torch_mlir_text
from samples import OPS
from test_opinfo import batches, call, tensors
from workloads import Lambda

import torchloom

pytest.importorskip("torch_mlir")

# Its passes assert false for an uneven adaptive max pool, and replace an empty stride with
# numbers that vary from run to run.
MISCOMPILED = re.compile(
    r"runtime.assert': unimplemented|avg_pool2d': (the result is declared|stride must be)"
)


def pytest_generate_tests(metafunc):
    every = metafunc.config.getoption("all")
    metafunc.parametrize("name", OPS if every else ["interpolate.bilinear"])


def agreeing(function, samples, output_type, path):
    """How many of the samples torch-mlir exports. Each of these must then give eager's result."""
    inputs = list(map(tensors, samples))
    model = Lambda(lambda inputs: [call(function, *pair) for pair in zip(samples, inputs)])
    exported = torch.export.export(model, (inputs,))
    try:
        path.write_text(torch_mlir_text(exported, output_type))
        program = torchloom.compile(path)
    except (PeerError, torchloom.CompileError) as error:
        if not isinstance(error, PeerError) and not MISCOMPILED.search(str(error)):
            raise
        halves = samples[: len(samples) // 2], samples[len(samples) // 2 :]
        return sum(agreeing(function, half, output_type, path) for half in halves if samples[1:])
    actual = tensors_of(program(*tensors_of(inputs)))
    expected = [run_corrected(call, function, *pair)[0] for pair in zip(samples, inputs)]
    try:
        assert_same(actual, tensors_of(expected), layout=False)
    except AssertionError:
        assert_same(actual, tensors_of(as_decomposed(exported)(inputs)), layout=False)
    return len(samples)


@pytest.mark.parametrize("output_type", ["raw", "torch"])
def test_samples_agree_as_text(name, output_type, pytestconfig, request, tmp_path):
    op, path = OPS[name], tmp_path / "samples.mlir"
    count = sum(
        agreeing(op.function, [group[0] for group in groups], output_type, path)
        for groups in batches(name, op.samples(torch.float32), pytestconfig)
    )
    assert count or pytestconfig.getoption("all")
    request.node.user_properties.append(("agreed", (name, f"as {output_type} text", count)))
