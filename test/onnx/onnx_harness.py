"""Runs ONNX models through torchloom, and compares with ONNX's own cases or ONNX Runtime."""

import functools
import tempfile
import warnings
from pathlib import Path

import numpy as np
import pytest

import torchloom
from torchloom.runtime.arrays import torch_tensors

helper = pytest.importorskip("onnx.helper")  # Plain `onnx` would find this folder.

import onnx  # noqa: E402


def compiled(model, **options):
    with tempfile.TemporaryDirectory() as folder:
        onnx.save(model, path := Path(folder, "model.onnx"))
        return torchloom.compile(path, **options)


def run(program, inputs):
    results = program(*inputs)
    results = results if isinstance(results, tuple) else [results]
    # A program without inputs gives torch's tensors.
    return [x if isinstance(x, np.ndarray) else torch_tensors().to_numpy(x) for x in results]


def assert_close(actual, expected, tolerance=1e-5):
    """Integers are equal, and floats within `tolerance` of the largest value."""
    assert len(actual) == len(expected)
    for a, e in zip(actual, expected):
        assert (a.dtype, a.shape) == (e.dtype, e.shape)
        if e.dtype.kind in "iub":
            np.testing.assert_array_equal(a, e)
            continue
        share = {"float16": 2 * 2.0**-10, "bfloat16": 2 * 2.0**-7}.get(e.dtype.name, tolerance)
        a, e = a.astype(np.float64), e.astype(np.float64)
        largest = np.abs(e[np.isfinite(e)]).max(initial=0)
        np.testing.assert_allclose(a, e, rtol=0, atol=share * largest)


def onnx_runtime(model, inputs):
    """The results without graph optimizations, so that each node computes what it says."""
    ort = pytest.importorskip("onnxruntime")
    options = ort.SessionOptions()
    options.graph_optimization_level = ort.GraphOptimizationLevel.ORT_DISABLE_ALL
    options.log_severity_level = 3
    source = str(model) if isinstance(model, Path) else model.SerializeToString()
    session = ort.InferenceSession(source, options)
    return session.run(None, {x.name: value for x, value in zip(session.get_inputs(), inputs)})


def parsed(text, opset=19, **weights):
    """A model from ONNX's text syntax: `(float[N,3] x) => (y) { y = Relu(x) }`."""
    model = onnx.parser.parse_model(f'<ir_version: 10, opset_import: ["": {opset}]> main {text}')
    model.graph.initializer.extend(onnx.numpy_helper.from_array(x, n) for n, x in weights.items())
    return model


def random(*shape, dtype=np.float32, seed=0):
    return np.asarray(np.random.default_rng([seed, *shape]).standard_normal(shape), dtype)


def check(model, *input_lists, tolerance=1e-5, backend="native"):
    """One compiled program gives ONNX Runtime's results for each list of inputs."""
    program = compiled(model, backend=backend)
    for inputs in input_lists:
        assert_close(run(program, inputs), onnx_runtime(model, inputs), tolerance)
    return program


@functools.cache
def all_node_cases():
    """ONNX's tests of its operators. Making them takes some seconds."""
    from onnx.backend.test.case.node import collect_testcases

    with warnings.catch_warnings(action="ignore"), np.errstate(all="ignore"):
        return collect_testcases()


@functools.cache
def node_cases():
    """The tests of a single node, by name."""
    cases = all_node_cases()
    return {c.name: c for c in cases if len(c.model.graph.node) == 1 and "_expanded" not in c.name}


def operator_of(case):
    return case.model.graph.node[0].op_type


def _array(x):
    return onnx.numpy_helper.to_array(x) if isinstance(x, onnx.TensorProto) else np.asarray(x)


def check_node_case(case, constants=(), tolerance=1e-5, backend="native"):
    """The inputs at the positions in `constants` become initializers."""
    for inputs, expected in case.data_sets:
        model, inputs = onnx.ModelProto(), list(map(_array, inputs))
        model.CopyFrom(case.model)
        model.opset_import[0].version = max(model.opset_import[0].version, 7)
        for n, (declared, x) in enumerate(zip(model.graph.input, inputs)):
            if n in constants:
                model.graph.initializer.append(onnx.numpy_helper.from_array(x, declared.name))
        given = [x for n, x in enumerate(inputs) if n not in constants]
        actual = run(compiled(model, backend=backend), given)
        assert_close(actual, list(map(_array, expected)), tolerance)
