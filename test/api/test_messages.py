"""Errors for honest mistakes speak the user's terms."""

import io
import pickle
import re
import warnings
from functools import partial

import pytest
import torch
import torch.nn.functional as F
from harness import since
from torch.export import Dim

import torchloom
from torchloom.frontend.pytorch.capture.export import capture

NEWER_EXPORT = since("2.14", "export checks less of a convolution, and cannot check a float")
X = torch.rand(1, 3, 8, 8)
ANY_SIZE = {2: Dim.DYNAMIC, 3: Dim.DYNAMIC}
RELU = """// größe
func.func @main(%x: !torch.vtensor<[2],f32>) -> !torch.vtensor<[2],f32> {
  %0 = torch.aten.relu %x : !torch.vtensor<[2],f32> -> !torch.vtensor<[2],f32>
  return %0 : !torch.vtensor<[2],f32>
}
"""


def double(image):
    return image * 2


def compiled(*arguments, **options):
    return torchloom.compile(*arguments, backend="interpreter", **options)


@pytest.mark.parametrize(
    ("model", "inputs", "message"),
    [
        (torch.nn.ReLU, (X,), r"^the model is a class; pass an instance: ReLU\(...\)$"),
        (double, (X, X), ": example_inputs must hold .* takes 1 positional argument but 2"),
        (double, (object(),), ": an example is of type object, but must be a tensor"),
        (double, (X.to(torch.uint32),), ": image is torch.uint32, which is not supported"),
        (double, (torch.ones([1] * 40),), ": image may have 32 dimensions, not 40$"),
        (
            lambda x: object(),
            (X,),
            ": a result is of type object, but must be a tensor",
        ),
        (lambda a, b: b.add_(a), (X, X.clone()), "modifies its input 'b'"),
        (lambda a, b: b.add_(a), (X, X), "modifies an input that shares memory"),
        (lambda x: x.numpy(), (X,), r"messages.py:\d+: error: NumPy cannot be compiled"),
        (lambda x: x.sum().item() > 0 or x, (X,), r"messages.py:\d+: .*control flow.*_check$"),
        (lambda x: x.erfinv(), (X,), r"messages.py:\d+: error: '.*erfinv' is not supported"),
        (torch.nn.Sequential(torch.nn.Conv2d(4, 5, 3)), (X,), r"at Conv2d\(4, 5, .*got 3 channels"),
        (lambda x: x / float(x.max()), (X,), r"or an int\(\) or float\(\), .* .item\(\)"),
        (double, (1, 3, 8, 8), r"were given; for that shape, pass torch.rand\(1, 3, 8, 8\)$"),
        (lambda a, b: a, {"a": X, "c": X}, r"names \['c'\], but the parameters are \['a', 'b'\]$"),
        (lambda x: F.interpolate(x, (0, 3)), (X,), r"size must be positive .* is \(0, 3\)$"),
        (torch.nn.Upsample(scale_factor=-1), (X,), "scale_factor must be positive .* is -1.0$"),
        (lambda x: F.interpolate(x, None, 1e30), (X,), r"py:\d+: .* scale_factor .* is 1e\+30$"),
        (lambda x: F.interpolate(x, 4), (X.to_sparse(),), r"use \.to_dense\(\)$"),
        (RELU, None, "^expected the path of .* but got text; write it to a file$"),
        ("a\0.mlir", None, "is not a file's name$"),
        ("model.loom", None, "use torchloom.load"),
        ("weights.pth", None, "load this one with PyTorch"),
    ],
)
def test_a_model_is_refused_with_nothing_printed(model, inputs, message, capfd):
    with pytest.raises(torchloom.CompileError, match=message):
        compiled(model, inputs)
    assert capfd.readouterr() == ("", "")


@pytest.mark.parametrize(
    ("shapes", "message"),
    [
        (True, "^dynamic_shapes is True; give an entry for each argument"),
        (
            (None, None),
            "`example_inputs` has 1 elements, but `dynamic_shapes` has 2 elements; give",
        ),
        (({2: "height"},), r"^dynamic_shapes has 'height' for input.size\(2\), .* use torch"),
        (({0: -1},), r"^dynamic_shapes has -1 for input.size\(0\), which is 1; use torch"),
        ((Dim.DYNAMIC,), r"^Unexpected .* at `dynamic_shapes\[0\]` .*; give an entry for each"),
        (({2: Dim("h", min=16)},), "^an example has the size 8, but its Dim has min=16$"),
        pytest.param(
            ({1: Dim("c")},),
            "^dynamic_shapes has the Dim 'c', but .* only where that is 3$",
            marks=NEWER_EXPORT,
        ),
        pytest.param(
            ({2: Dim("h")},),
            r"^the model does not work for all .* h;.*\n  h = Dim\('h', min=5\)$",
            marks=NEWER_EXPORT,
        ),
    ],
)
def test_dynamic_shapes_are_refused(shapes, message):
    with pytest.raises(torchloom.CompileError, match=message):
        compiled(torch.nn.Conv2d(3, 1, 5), (X,), dynamic_shapes=shapes)


def test_a_model_is_not_a_saved_program(tmp_path):
    (path := tmp_path / "model.mlir").write_text(RELU, "utf-8")
    with pytest.raises(torchloom.LoadError, match=r"a model goes to torchloom\.compile$"):
        torchloom.load(path)


def test_a_recurrent_layer_is_captured_without_a_warning():
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always", UserWarning)
        capture(torch.nn.GRU(8, 2), (X[0, :1],), None)
    assert not [w for w in caught if w.category is UserWarning]


def test_a_program_is_not_a_model():
    with pytest.raises(torchloom.CompileError, match="compiled already"):
        torchloom.check(compiled(double, (X,)), (X,))


def head(x, n):
    rows = n.item()
    torch._check(rows % 2 == 0)
    torch._check(rows <= x.shape[2])
    return x[:, :, :rows]


def scaled(x, n):
    torch._check((factor := n.float().item()) > 3.5)
    return x * factor


def even(x, n):
    y = x + n
    assert x.shape[3] % 2 == 0
    return -y


def line_of(function, offset=0):
    return f"test_messages.py:{function.__code__.co_firstlineno + offset}"


@pytest.mark.parametrize(
    ("model", "n", "message"),
    [
        (head, 3, f"requires <item() at {line_of(head, 1)}> % 2 == 0"),
        (head, 10, f"requires <item() at {line_of(head, 1)}> <= x.size(2)"),
        pytest.param(
            scaled, 3, f"requires <item() at {line_of(scaled, 1)}> > 3.5", marks=NEWER_EXPORT
        ),
        (lambda x, n: x[x > 0] + x[x > n], 4, ">.size(0) == <index() #2 at test_messages.py:"),
        (even, 4, f"assuming that (x.size(3) % 2) == 0, at {line_of(even, 2)}"),
    ],
)
def test_what_export_assumed_is_in_the_users_terms(model, n, message):
    program = compiled(model, (X, torch.tensor(4)), dynamic_shapes=(ANY_SIZE, None))
    with pytest.raises(torchloom.InputError, match=re.escape(message)):
        program(X[..., :7], torch.tensor(n))


@pytest.mark.parametrize(
    ("inputs", "message"),
    [
        ((X.double(), torch.tensor(4)), "^expected float32.* for x, but got float64"),
        ((X, torch.tensor(3)), r"^the model requires <item\(\) at .*> % 2 == 0"),
    ],
)
def test_check_blames_no_pass_for_wrong_inputs(inputs, message):
    with pytest.raises(torchloom.InputError, match=message):
        torchloom.check(capture(head, (X, torch.tensor(4)), None), inputs)


def flattened(image):
    rows = image.flatten(1)
    return rows @ torch.ones(192, 2)


@pytest.mark.parametrize(
    ("model", "message"),
    [
        (lambda x: x + torch.ones(5, 5), "tensor a (8) must match the size of tensor b (5)"),
        (lambda x: F.max_pool2d(x, 20), "Given input size: (3x8x8)"),
        (lambda x: x.nonzero() @ torch.ones(3, 3).long(), "got [<nonzero() at test_messages.py:"),
        (flattened, f"{line_of(flattened, 2)}: error: dynamic_shapes makes image.size(2) dynamic"),
    ],
)
def test_a_failure_at_dynamic_sizes_has_no_symbols(model, message):
    with pytest.raises(torchloom.CompileError, match=re.escape(message)):
        compiled(model, (X,), dynamic_shapes=({2: Dim.DYNAMIC},))


def test_one_dim_for_unequal_examples_names_both():
    with pytest.raises(torchloom.CompileError, match=r"a.size\(2\) and b.size\(2\), .* 8 and 4$"):
        compiled(lambda a, b: (a, b), (X, X[:, :, :4]), dynamic_shapes=[{2: Dim("h")}] * 2)


class Spectrum(torch.nn.Module):
    def forward(self, image):
        image = image + 1
        return torch.fft.fft(image)


def brighten(image):
    half = image / 2
    image.add_(half)
    return half


@pytest.mark.parametrize(
    ("model", "example", "line"),
    [
        (double, X.to(torch.uint32), line_of(double)),
        (partial(torch.no_grad()(double)), X.cfloat(), line_of(double)),
        (double, torch.ones([1] * 40), line_of(double)),
        (Spectrum(), X.to("meta"), line_of(Spectrum.forward)),
        (Spectrum(), X, line_of(Spectrum.forward, 2)),
        (brighten, X.clone(), line_of(brighten, 2)),
    ],
)
def test_a_fault_in_the_signature_has_a_line(model, example, line):
    with pytest.raises(torchloom.CompileError, match=f"{line}: error: "):
        compiled(model, (example,))


@pytest.fixture(params=["torch", "linalg", "exported"])
def finished(request, tmp_path):
    """A model that has a signature of its own."""
    exported = capture(double, (X,), (ANY_SIZE,))
    if request.param == "exported":
        return exported
    (path := tmp_path / "model.mlir").write_text(torchloom.lower(exported, to=request.param))
    return path


def test_examples_must_fit_a_finished_model(finished):
    for examples in (X[..., :5], [X.numpy()], {"image": X}):
        assert "@main" in torchloom.lower(finished, examples)
    for examples, message in [
        ((X, X), "expected 1 argument (image), but got 2"),
        (X[0], "expected float32[1, 3, ?, ?] for image, but got float32[3, 8, 8]"),
        ((X.double().numpy(),), "but got float64[1, 3, 8, 8]"),
        ("cuda", "but got str"),
    ]:
        with pytest.raises(torchloom.CompileError, match=f"do not fit .*{re.escape(message)}"):
            compiled(finished, examples)


@pytest.mark.parametrize(
    ("path", "message"),
    [
        (None, "must be a str or a Path, but is NoneType$"),
        (io.BytesIO(), "but is BytesIO; .* use pickle$"),
        ("", "'' is not a file's name$"),
        ("a\0b", "is not a file's name$"),
    ],
)
def test_what_is_no_path_is_refused(path, message):
    with pytest.raises(torchloom.LoadError, match=message):
        torchloom.load(path)
    with pytest.raises(torchloom.TorchloomError, match=f"^cannot save .*{message}"):
        compiled(double, (X,)).save(path)


@pytest.mark.parametrize(
    "change",
    [
        lambda n: n.add_(1),
        lambda n: n.__iadd__(1),
        lambda n: n.data.mul_(3),
        lambda n: n[:1].sub_(2),
        lambda n: torch.add(n, 1, out=n),
    ],
)
def test_an_enclosed_tensor_is_never_changed(change):
    count = torch.ones(1)
    with pytest.raises(torchloom.CompileError, match="the model modifies a tensor"):
        compiled(lambda x: x + change(count), (X,))
    assert count == 1


def test_checks_name_the_parameter_in_a_program_and_in_its_text(tmp_path):
    def quarter(größe):
        return F.interpolate(größe, scale_factor=0.3)

    shapes, path = ({2: Dim.DYNAMIC},), tmp_path / "quarter.mlir"
    path.write_text(torchloom.lower(quarter, (X,), dynamic_shapes=shapes))
    for program in (compiled(quarter, (X,), dynamic_shapes=shapes), compiled(path)):
        with pytest.raises(
            torchloom.InputError, match=r"int\(größe.size\(2\) \* 0.3\).*with größe ="
        ):
            program(X[:, :, :2])


def test_an_onnx_model_keeps_its_names(tmp_path):
    onnx = pytest.importorskip("onnx")
    model = onnx.parser.parse_model("""<ir_version: 9, opset_import: ["" : 18]>
        g (float[1,3,H,8] pixels) => (float[1,3,a,b] pooled, float[1,3,H,8] "minus:0") {
            pooled = MaxPool<kernel_shape=[5,5]>(pixels)
            "minus:0" = Neg(pixels)
        }""")
    onnx.save(model, path := tmp_path / "model.onnx")
    program = pickle.loads(pickle.dumps(torchloom.compile(path)))
    with pytest.raises(torchloom.InputError, match=r"pixels.size\(2\)"):
        program(X[:, :, :2])
    result = pickle.loads(pickle.dumps(program(X)))
    assert torch.equal(result.pooled, F.max_pool2d(X, 5, 1))
    assert torch.equal(result._asdict()["minus:0"], -X)
    assert [x.name for x in program._signature.outputs] == ["result.pooled", "result.minus:0"]


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_text_from_windows_is_read(encoding, tmp_path):
    (path := tmp_path / "my model.mlir").write_text(RELU, encoding, newline="\r\n")
    assert compiled(path)(torch.tensor([-1.0, 2.0])).tolist() == [0, 2]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (RELU[:-2], ":5:1: error: expected an op or '}'"),
        (RELU.replace("  %0", "\xa0%0"), r":3:1: error: unexpected character '\\xa0'"),
        (
            RELU.replace("%x: ", '%n: !torch.int {torchloom.name = "arg1"}, %x: '),
            ":2:1: .* two arguments of one name",
        ),
    ],
)
def test_text_is_refused(text, message, tmp_path):
    (path := tmp_path / "model.mlir").write_text(text, "utf-8")
    with pytest.raises(torchloom.CompileError, match=message):
        compiled(path)


@pytest.mark.parametrize("backend", ["native", "interpreter"])
def test_a_check_in_a_program_names_its_own_line(backend):
    def model(x, first, second):
        a = x[first]
        return a, x[second]

    x, good, bad = torch.ones(4), torch.tensor([1]), torch.tensor([9])
    program = torchloom.compile(model, (x, good, good), backend=backend)
    for line, indices in enumerate([(bad, good), (good, bad)], model.__code__.co_firstlineno + 1):
        with pytest.raises(torchloom.InputError, match=f", at test_messages.py:{line} "):
            program(x, *indices)
