"""What an ONNX file may hold besides its graph, and files that are refused."""

import os
import subprocess
import sys

import numpy as np
import pytest
from onnx_harness import check, compiled, helper, onnx, parsed, random

import torchloom

WEIGHT = random(2, 3)


def adding():
    return parsed("(float[2,3] x) => (y) { y = Add(x, w) }", w=WEIGHT)


def refusal(model):
    with pytest.raises(torchloom.CompileError) as caught:
        compiled(model)
    return [fault.message for fault in caught.value.diagnostics]


def with_external_weight(folder, **entries):
    model = adding()
    [weight] = model.graph.initializer
    weight.ClearField("raw_data")
    weight.data_location = weight.EXTERNAL
    for key, value in entries.items():
        weight.external_data.add(key=key, value=str(value))
    (path := folder / "model.onnx").write_bytes(model.SerializeToString())
    return path


def test_external_weights_are_read_from_the_models_folder(tmp_path):
    (tmp_path / "data").mkdir()
    (tmp_path / "data/w.bin").write_bytes(b"12345" + WEIGHT.tobytes())
    program = torchloom.compile(with_external_weight(tmp_path, location="data/w.bin", offset=5))
    np.testing.assert_array_equal(program(WEIGHT), 2 * WEIGHT)


@pytest.mark.parametrize("location", ["../w.bin", "{outside}/w.bin", "link.bin", "up/w.bin", ""])
def test_external_weights_elsewhere_are_refused(location, tmp_path):
    (tmp_path / "w.bin").write_bytes(WEIGHT.tobytes())
    (folder := tmp_path / "model").mkdir()
    (folder / "link.bin").symlink_to(tmp_path / "w.bin")
    (folder / "up").symlink_to(tmp_path)
    path = with_external_weight(folder, location=location.format(outside=tmp_path))
    with pytest.raises(torchloom.CompileError, match=r"'w': .* is not inside the model's folder"):
        torchloom.compile(path)


def cached(cache, weights):
    """A model in a Hugging Face cache, whose blob of weights is or leads to `weights`."""
    blobs, snapshot = cache / "models--a--b/blobs", cache / "models--a--b/snapshots/1/onnx"
    for folder in (blobs, snapshot, weights.parent):
        folder.mkdir(parents=True, exist_ok=True)
    weights.write_bytes(WEIGHT.tobytes())
    if weights != blobs / "22":
        (blobs / "22").symlink_to(os.path.relpath(weights, blobs))
    with_external_weight(blobs, location="model.onnx_data").rename(blobs / "11")
    (snapshot / "model.onnx").symlink_to("../../../blobs/11")
    (snapshot / "model.onnx_data").symlink_to("../../../blobs/22")
    return snapshot / "model.onnx"


@pytest.mark.parametrize("weights", ["models--a--b/blobs/22", "blobs/33/3344"])
def test_external_weights_are_read_from_the_hugging_face_cache(weights, tmp_path):
    program = torchloom.compile(cached(tmp_path, tmp_path / weights))
    np.testing.assert_array_equal(program(WEIGHT), 2 * WEIGHT)


@pytest.mark.parametrize("weights", ["token", "models--a--b/refs/main", "other/blobs/22"])
def test_a_link_out_of_the_caches_blobs_is_refused(weights, tmp_path):
    with pytest.raises(torchloom.CompileError, match="is not inside the model's folder"):
        torchloom.compile(cached(tmp_path, tmp_path / weights))


def test_a_link_to_a_model_does_not_open_up_the_folder_that_it_leads_to(tmp_path):
    (tmp_path / "w.bin").write_bytes(WEIGHT.tobytes())
    (folder := tmp_path / "links").mkdir()
    (folder / "w.bin").symlink_to(tmp_path / "w.bin")
    (folder / "model.onnx").symlink_to(with_external_weight(tmp_path, location="w.bin"))
    with pytest.raises(torchloom.CompileError, match="is not inside the model's folder"):
        torchloom.compile(folder / "model.onnx")


@pytest.mark.parametrize(
    "entries", [{"offset": 4}, {"offset": -4}, {"offset": "x"}, {"length": 8}, {"location": "no"}]
)
def test_external_weights_that_are_not_there(entries, tmp_path):
    (tmp_path / "w.bin").write_bytes(WEIGHT.tobytes())
    with pytest.raises(torchloom.CompileError, match="cannot read the tensor 'w'"):
        torchloom.compile(with_external_weight(tmp_path, **{"location": "w.bin", **entries}))


def test_an_initializer_among_the_inputs_is_no_parameter():
    model = adding()
    model.ir_version = 3
    model.graph.input.append(helper.make_tensor_value_info("w", onnx.TensorProto.FLOAT, [2, 3]))
    check(model, [random(2, 3, seed=1)])


def test_local_functions_are_inlined():
    text = """<ir_version: 10, opset_import: ["": 18, "own": 1]>
        main (float[2,3] x) => (float[2,3] y) { y = own.Leak<slope=0.25>(x) }
        <domain: "own", opset_import: ["": 18]>
        Leak <slope> (a) => (b) { b = LeakyRelu<alpha: float = @slope>(a) }"""
    check(onnx.parser.parse_model(text), [WEIGHT])


def test_one_error_lists_all_that_is_unsupported():
    body = """(float[2,2] x, uint32[2] n, seq(float[2]) s) => (y) {
        ["first"] a = Bernoulli(x)
        ["second"] b = Relu<leak=0.5>(a)
        ["third"] c = com.microsoft.Gelu(b)
        ["fourth"] d = Gelu<approximate="fast">(c)
        ["fifth"] e = Cast<to=12>(d)
        ["sixth"] y = Concat(e, w)
    }"""
    assert refusal(parsed(body, opset=99, w=np.uint32([1]))) == [
        "input 'n' has elements of type uint32, which are not supported",
        "input 's' must be a dense tensor, but is of sequence type",
        "opset 99 is not supported; opsets 7 to 29 can be read",
        "'onnx.Constant' (node 'w') is not supported with value = 'elements of type uint32'",
        "'onnx.Bernoulli' (node 'first') is not supported",
        "'onnx.Relu' (node 'second') is not supported with the attribute 'leak'",
        "'onnx.com.microsoft.Gelu' (node 'third') is not supported",
        "'onnx.Gelu' (node 'fourth') is not supported with approximate = 'fast'",
        "'onnx.Cast' (node 'fifth') is not supported with to = 12",
        "'onnx.Concat' (node 'sixth') lacks the attribute 'axis'",
    ]


@pytest.mark.parametrize(
    ("graph", "message"),
    [
        ("(float[2] x) => (y) { y = Add(x, z) }", "node 'y' reads 'z', which nothing before it"),
        ("(float[] x) => (y) { y = Neg(x) }", "input 'x' must be a tensor of known rank"),
        ("(string[2] x) => (y) { y = Neg(x) }", "input 'x' has elements of type string"),
        ("(uint32[2] x) => (x) {}", "input 'x' has elements of type uint32"),
        ("(float[2] x) => (y) { y = Elu<alpha=1.0, alpha=2.0>(x) }", "attribute 'alpha' 2 times"),
        ("(float[2] x) => (y) { y = Neg(x, x) }", "is not supported with more than 1 input"),
        ("(float[2] x) => (y) { a, y = Neg(x) }", "output 1 is not supported"),
        ("(float[2] x, float[3] z) => (y) { y = Add(x, z) }", "(node 'y'): shapes [2] and [3]"),
        ("(float[2] x, int64[2] z) => (y) { y = Add(x, z) }", "must be one of float32"),
        ("(float[2] x, int64[1] z) => (y) { y = Unsqueeze(x, z) }", "known only at run time"),
    ],
)
def test_a_faulty_graph(graph, message):
    [fault] = refusal(parsed(graph))
    assert message in fault


@pytest.mark.parametrize("backend", ["native", "interpreter"])
def test_a_failed_check_names_its_node(backend):
    graph = """(float[1,1,H] x, int64[1] i, int64[1] j, int64[1] k) => (y, q) {
        ["pool"] p = MaxPool<kernel_shape=[3]>(x)
        ["first"] a = Gather<axis=2>(p, i)
        ["second"] b = Gather<axis=2>(p, j)
        y = Add(a, b)
        q = Div(i, k)
    }"""
    program = compiled(parsed(graph), backend=backend)
    x, good, bad = random(1, 1, 5), np.int64([1]), np.int64([9])
    for node, inputs in {
        "pool": (x[..., :1], good, good, good),
        "first": (x, bad, good, good),
        "second": (x, good, bad, good),
        "q": (x, good, good, 0 * good),
    }.items():
        with pytest.raises(torchloom.InputError, match=f", at node '{node}' of model.onnx "):
            program(*inputs)


@pytest.mark.parametrize("data", [b"", b"not a model", adding().SerializeToString()[:40]])
def test_a_file_that_is_no_model(data, tmp_path):
    (path := tmp_path / "model.onnx").write_bytes(data)
    with pytest.raises(torchloom.CompileError, match="not a valid ONNX model"):
        torchloom.compile(path)


def test_a_missing_package_is_named(tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "onnx", None)
    monkeypatch.delitem(sys.modules, "torchloom.frontend.onnx.importer", raising=False)
    with pytest.raises(torchloom.CompileError, match=r"pip install 'torchloom\[onnx\]'"):
        torchloom.compile(tmp_path / "model.onnx")


def test_neither_torch_nor_onnx_runtime_is_imported(tmp_path):
    onnx.save(adding(), path := tmp_path / "model.onnx")
    script = f"""
import sys, numpy, torchloom
torchloom.compile({os.fspath(path)!r})(numpy.ones((2, 3), "float32"))
assert not {{"torch", "onnxruntime"}} & sys.modules.keys()"""
    subprocess.run([sys.executable, "-c", script], check=True)


def test_a_saved_program_keeps_the_graph(tmp_path):
    """Another back end compiles it again, from its text."""
    model = parsed(
        "(float[2,3] x) => (y) { c = Clip<max=0.1234567>(x) y = Mul(c, w) }", 9, w=WEIGHT
    )
    model.graph.node[0].attribute.append(helper.make_attribute("min", -np.inf))
    program = check(model, [WEIGHT])
    program.save(path := tmp_path / "model.loom")
    loaded = torchloom.load(path, backend="interpreter")
    np.testing.assert_array_equal(loaded(WEIGHT), program(WEIGHT))
