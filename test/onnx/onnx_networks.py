"""Exports networks to ONNX."""

import warnings

import pytest
import torch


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
