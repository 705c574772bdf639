"""Exports networks to ONNX, and quantizes them."""

import warnings

import numpy as np
import pytest
import torch
from onnx_harness import onnx_runtime, run

import torchloom


def exported(network, inputs, folder, exporter, opset, axes=None):
    """`axes` names the dynamic axes of the first input, which is called x."""
    options = {"dynamo": exporter == "dynamo", "input_names": ["x"]}
    if exporter == "dynamo":
        pytest.importorskip("onnxscript")
        options["dynamic_shapes"] = axes and (axes,)
    else:
        options["dynamic_axes"] = axes and {"x": axes}
    path = folder / "float.onnx"
    with warnings.catch_warnings(action="ignore"):
        torch.onnx.export(
            network.eval(), tuple(inputs), path, opset_version=opset, verbose=False, **options
        )
    return path


def check_quantized(path, x, per_channel=True, activations="QInt8"):
    """We must be nearer to ONNX Runtime's int8 result than that is to its float result."""
    quantization = pytest.importorskip("onnxruntime.quantization")
    inputs, quantized = [x.numpy()], path.with_name("int8.onnx")

    class Samples(quantization.CalibrationDataReader):
        left = iter([{"x": inputs[0]}])

        def get_next(self):
            return next(self.left, None)

    quantization.quantize_static(
        path,
        quantized,
        Samples(),
        per_channel=per_channel,
        activation_type=quantization.QuantType[activations],
    )
    [exact], [theirs] = onnx_runtime(path, inputs), onnx_runtime(quantized, inputs)
    [ours] = run(torchloom.compile(quantized), inputs)
    error, noise = (np.linalg.norm(y - theirs) / np.linalg.norm(theirs) for y in (ours, exact))
    assert error < noise < 0.2, (error, noise)
    return error, noise
