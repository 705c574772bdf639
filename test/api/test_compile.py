"""`compile` and `lower`: each level as input and as output, and what they refuse."""

from pathlib import Path

import llvmlite.binding as llvm
import pytest
import torch
import torch.nn.functional as F
from harness import ANY_SIZE, assert_same, channels_last, integers, randn

import torchloom
from torchloom import CompileError, InputError

INPUTS = Path(__file__).parent / "inputs"
IMAGE = channels_last(integers(1, 3, 9, 11))
WEIGHT = randn(3, 1, 1)
on_both = pytest.mark.parametrize("backend", ["native", "interpreter"])


def model(image):
    return F.interpolate(image, scale_factor=2), F.avg_pool2d(image * WEIGHT, 3, 1, 1)


@pytest.fixture
def saved(tmp_path):
    def save(text, name="model.mlir"):
        (tmp_path / name).write_bytes(text if isinstance(text, bytes) else text.encode())
        return tmp_path / name

    return save


@on_both
@pytest.mark.parametrize("level", ["torch", "linalg", "loops"])
def test_the_text_of_each_level_compiles(saved, level, backend):
    text = torchloom.lower(model, (IMAGE,), to=level, dynamic_shapes=(ANY_SIZE,))
    assert "func.func @main(" in text
    assert ("torch.aten" in text, "linalg.generic" in text, "memref<" in text) == tuple(
        level == other for other in ("torch", "linalg", "loops")
    )
    program = torchloom.compile(saved(text), backend=backend)
    for image in (IMAGE, channels_last(integers(1, 3, 20, 37))):
        assert_same(program(image), model(image))


def test_the_default_level_is_upstream_linalg():
    text = torchloom.lower(INPUTS / "inception_avg_pool.mlir")
    assert "linalg.generic" in text
    assert "loom.separable" not in text


def test_llvm_is_valid_and_has_vectors():
    text = torchloom.lower(INPUTS / "inception_avg_pool.mlir", to="llvm")
    llvm.parse_assembly(text).verify()
    assert " x float>" in text


def test_refinement_updates_the_type_of_the_entry_function():
    text = torchloom.lower(INPUTS / "nearest_tiny.mlir", to="torch")
    assert "@main(%x: !torch.vtensor<[1,64,4,4],f32>) -> !torch.vtensor<[1,64,8,8],f32>" in text


def function(*lines, name="main", argument="!torch.vtensor<[?,2],f32>", result=None):
    body = "\n".join([*lines, "return %y : RESULT"])
    text = f"func.func @{name}(%x: ARGUMENT) -> RESULT {{\n{body}\n}}\n"
    return text.replace("ARGUMENT", argument).replace("RESULT", result or argument)


RELU = "%y = torch.aten.relu %x : ARGUMENT -> RESULT"
NEGATE = "%y = torch.aten.neg %x : ARGUMENT -> RESULT"


def test_main_is_chosen_among_several_functions(saved):
    x = randn(3, 2)
    assert_same(torchloom.compile(saved(function(RELU, name="other") + function(NEGATE)))(x), -x)
    with pytest.raises(CompileError, match=r"model.mlir:1:1: error: .* found @one, @two"):
        torchloom.compile(saved(function(RELU, name="one") + function(NEGATE, name="two")))


def test_annotations_from_torch_mlir_are_accepted(saved):
    text = function(
        '%s = torch.symbolic_int "s0" {min_val = 2, max_val = 99} : !torch.int',
        "torch.bind_symbolic_shape %x, [%s], affine_map<()[s0] -> (s0, 2)> : ARGUMENT",
        "%none = torch.constant.none",
        "%f32 = torch.constant.int 6",
        "%f16 = torch.constant.int 5",
        "torch.aten._assert_tensor_metadata %x, %none, %none, %f32, %none, %none"
        " : ARGUMENT, !torch.none, !torch.none, !torch.int, !torch.none, !torch.none",
        "%y = torch.prims.convert_element_type %x, %f16 : ARGUMENT, !torch.int -> RESULT",
        result="!torch.vtensor<[?,2],f16>",
    )
    x = randn(5, 2)
    assert_same(torchloom.compile(saved(text))(x), x.half(), exact=True)


@on_both
@pytest.mark.parametrize(
    "op",
    [
        "%y = torch.tensor_static_info_cast %x : ARGUMENT to RESULT",
        "%y = torch.aten.detach %x : ARGUMENT -> RESULT",
        RELU,
    ],
)
def test_a_declared_size_is_checked_when_it_is_known(saved, op, backend):
    path = saved(function(op, result="!torch.vtensor<[3,2],f32>"))
    program, x = torchloom.compile(path, backend=backend), randn(3, 2).abs()
    assert_same(program(x), x)
    with pytest.raises(InputError, match=r"declared as .*\[3,2\].*float32\[4, 2\]"):
        program(randn(4, 2))


@on_both
def test_hexadecimal_floats_are_bits(saved, backend):
    text = function("%y = arith.constant dense<0xFF800000> : RESULT", argument="tensor<2xf32>")
    assert torchloom.compile(saved(text), backend=backend)(randn(2)).tolist() == [-torch.inf] * 2


def test_a_resource_belongs_to_its_file(saved):
    literal = "%y = torch.vtensor.literal(dense_resource<w> : tensor<1xf32>) : RESULT"
    text = function(literal, argument="!torch.vtensor<[1],f32>")
    resources = '{-# dialect_resources: { builtin: { w: "0x04000000BITS" } } #-}'
    programs = [
        torchloom.compile(saved(text + resources.replace("BITS", bits)))
        for bits in ("0000803F", "00000040")
    ]
    assert [program(randn(1)).item() for program in programs] == [1.0, 2.0]


def test_text_from_windows_compiles(saved):
    path, x = saved(function(NEGATE).replace("\n", "\r\n").encode("utf-8-sig")), randn(3, 2)
    assert_same(torchloom.compile(path)(x), -x)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (
            function(RELU.replace("relu", "unheard_of")),
            ":2:1: error: 'torch.aten.unheard_of' is not",
        ),
        (function(RELU.replace("%x", "%z")), ":2:22: error: use of undeclared value %z"),
        (function(RELU, result="!torch.vtensor<[2],f32>"), ":2:1: error: .* is declared as"),
        (function(RELU)[:-10], r":3:\d+: error: "),
        ("", ":1:1: error: expected @main"),
        ("module {" * 2000, "error: the text is nested too deeply"),
        (b"ML\xefR\x00", ":1:1: error: this is MLIR bytecode"),
        (b"\n\xff", ":2:1: error: the text is not UTF-8"),
    ],
    ids=["op", "value", "type", "cut off", "empty", "deep", "bytecode", "encoding"],
)
def test_faulty_text_is_reported_at_its_place(saved, text, message):
    with pytest.raises(CompileError, match=rf"model\.mlir.*{message}"):
        torchloom.compile(saved(text))


@pytest.mark.parametrize(
    ("arguments", "options", "message"),
    [
        ((lambda x: F.avg_pool2d(x, 3, padding=2), (randn(1, 8, 8),)), {}, "pad.* at most half"),
        ((torch.linalg.eigvalsh, (randn(2, 2),)), {}, "eig.* is not supported"),
        ((torch.relu,), {}, "example_inputs are needed"),
        ((42,), {}, "the model must be"),
        (("missing.mlir",), {}, "missing.mlir: error: cannot read it"),
        (("model.txt",), {}, "expected the path of"),
        ((model, (IMAGE,)), {"backend": "gpu"}, "backend must be one of 'native'"),
        ((model, (IMAGE,)), {"threads": 0}, "threads must be"),
    ],
)
def test_compile_says_why_it_refuses(arguments, options, message):
    with pytest.raises(CompileError, match=message):
        torchloom.compile(*arguments, **options)


def test_lower_goes_only_down(saved):
    with pytest.raises(CompileError, match="to must be one of"):
        torchloom.lower(model, (IMAGE,), to="assembly")
    with pytest.raises(CompileError, match="at the linalg level already"):
        torchloom.lower(saved(torchloom.lower(INPUTS / "nearest_tiny.mlir")), to="torch")


def test_errors_share_a_base():
    assert issubclass(CompileError, torchloom.TorchloomError)
    assert issubclass(InputError, torchloom.TorchloomError)


@pytest.mark.parametrize(
    "convert", [lambda m: torch.jit.script(m), lambda m: torch.jit.trace(m, torch.ones(1, 3, 5, 5))]
)
def test_torchscript_modules_with_weights(convert):
    model = torch.nn.Sequential(
        torch.nn.Conv2d(3, 4, 3), torch.nn.BatchNorm2d(4), torch.nn.ReLU()
    ).eval()
    x = torch.rand(1, 3, 5, 5)
    torch.testing.assert_close(torchloom.compile(convert(model), x)(x), model(x))


def test_a_dynamic_axis_must_exist():
    with pytest.raises(torchloom.CompileError, match=r"axes \[7\] of x, which has 2"):
        torchloom.compile(
            lambda x: x + 1, torch.ones(2, 3), dynamic_shapes=({7: torch.export.Dim.DYNAMIC},)
        )
