"""What torch-mlir prints compiles to eager's result, and torch-mlir reads what we print.

`pytest test/neighbours --all` runs every case of the tables in `test/e2e`, and every network.
"""

import re

import pytest
import torch
import torch.nn.functional as F
from harness import assert_same, integers, randn, tensors_of
from neighbours.networks import NETWORKS, network
from neighbours.peers import PeerError, as_decomposed, torch_mlir_opt, torch_mlir_text
from neighbours.tables import CASES, flat_examples, some
from torch import nn
from torch.export import Dim
from torch.utils._pytree import tree_map_only
from workloads import Lambda

import torchloom
from torchloom.frontend.pytorch.capture.export import capture

fx = pytest.importorskip("torch_mlir.fx")

OUTPUT_TYPES = ["raw", "torch"]
# Text for which torchloom has no meaning: complex tensors, a None among the results, and our own
# ops, which only our capture puts there.
OUT_OF_SCOPE = re.compile(r"complex<|^ *return .*!torch\.none|torch\.torchloom\.", re.MULTILINE)
WRONG_AS_TORCH = {
    "indexing.rearrangements.roll": "a shift beyond the size is dropped",
    "indexing.rearrangements.dynamic": "a shift beyond the size is dropped",
    "masks.masks.assignment": "a mask is reshaped as if it held positions",
    "masks.masks.beside_an_index": "a mask is reshaped as if it held positions",
    "masks.masks.index": "a mask is reshaped as if it held positions",
    "capture.python.number_with_a_scalar": "float32 - float16 is declared as float16",
    "quantization.aten_ops.fake": "it divides by the scale, which decides ties differently",
    "quantization.aten_ops.fake_half": "it divides by the scale, and in float16",
    "reductions.reductions.norms": "a sum of bools is declared as float32",
}
RESIZES_AND_POOLS = [name for name in CASES if name.startswith(("resize.", "pool."))]


def pytest_generate_tests(metafunc):
    config, every = metafunc.config, metafunc.config.getoption("all")
    for fixture, names in {
        "their_case": some(CASES if every else RESIZES_AND_POOLS, config, 2, "in"),
        "our_case": some(CASES, config, 2, "out", ["core_aten.replaced_ops.sym_is_contiguous"]),
        "network_name": some(NETWORKS, config, 0, "in", ["cnn", "vit"]),
    }.items():
        if fixture in metafunc.fixturenames:
            metafunc.parametrize(fixture, names)


@pytest.fixture
def compiled(tmp_path):
    def compile_text(text, **options):
        (path := tmp_path / "model.mlir").write_text(str(text))
        return torchloom.compile(path, **options)

    return compile_text


def as_text_has_them(inputs):
    return tree_map_only(torch.Tensor, torch.Tensor.contiguous, inputs)


def assert_gives(program, case, function=None):
    for inputs, expected in flat_examples(case, function):
        actual = tensors_of(program(*inputs))
        assert_same(actual, expected, case.exact, case.tolerance, layout=False)


@pytest.mark.parametrize("output_type", OUTPUT_TYPES)
def test_their_text_of_a_case(their_case, output_type, compiled):
    case = CASES[their_case]
    exported = capture(case.function, case.inputs, case.dynamic)
    try:
        text = torch_mlir_text(exported, output_type)
    except PeerError:
        pytest.skip("torch-mlir cannot export it")
    if OUT_OF_SCOPE.search(text):
        pytest.skip("out of scope")
    if output_type == "torch" and their_case in WRONG_AS_TORCH:
        pytest.xfail(f"in torch-mlir, {WRONG_AS_TORCH[their_case]}")
    program = compiled(text)
    try:
        assert_gives(program, case)
    except AssertionError:
        decomposed = as_decomposed(exported)
        assert_gives(program, case, lambda *inputs: decomposed(*as_text_has_them(inputs)))
    except torchloom.InputError:
        with pytest.raises((IndexError, RuntimeError), match="out of bounds"):
            as_decomposed(exported)(*case.inputs)


def test_our_text_of_a_case(our_case, compiled):
    case = CASES[our_case]
    text = torchloom.lower(case.function, case.inputs, dynamic_shapes=case.dynamic, to="torch")
    assert_gives(compiled(torch_mlir_opt(text)), case)


@pytest.mark.parametrize("output_type", OUTPUT_TYPES)
def test_networks(network_name, output_type, compiled):
    module, inputs = network(network_name)
    program = compiled(fx.export_and_import(module, *inputs, output_type=output_type))
    with torch.no_grad():
        assert_same(
            tensors_of(program(*inputs)), tensors_of(module(*inputs)), tolerance=1e-4, layout=False
        )


@pytest.mark.parametrize("output_type", OUTPUT_TYPES)
def test_symbolic_shapes_are_enforced(output_type, compiled):
    def model(x, y):
        return F.interpolate(x, y.shape[2:], mode="bilinear") + y, x.flatten(2)

    height = Dim("height", min=3, max=9)
    shapes = (({2: height, 3: Dim("width")}, {2: 2 * height + 1}),)
    exported = torch.export.export(
        Lambda(model), (randn(1, 2, 4, 5), randn(1, 2, 9, 6)), dynamic_shapes=shapes
    )
    program = compiled(torch_mlir_text(exported, output_type))
    x, y = randn(1, 2, 7, 3), randn(1, 2, 15, 6)
    assert_same(tuple(program(x, y)), model(x, y))
    for rows, others, message in [
        (2, 5, r"arg0.size\(2\) must be at least 3"),
        (10, 21, r"arg0.size\(2\) must be at most 9"),
        (4, 8, r"arg1.size\(2\) must equal 2\*arg0.size\(2\) \+ 1"),
    ]:
        with pytest.raises(torchloom.InputError, match=message):
            program(randn(1, 2, rows, 3), randn(1, 2, others, 6))


class Weights(nn.Module):
    """One element is written as `dense`, and several as `dense_resource`."""

    DTYPES = "bool uint8 int8 int16 int32 int64 float16 bfloat16 float32 float64"

    def __init__(self):
        super().__init__()
        for name in self.DTYPES.split():
            dtype = getattr(torch, name)
            for count in (2, 131) if dtype == torch.bfloat16 else (1, 2, 131):
                data = integers(count, low=-3, high=4, dtype=torch.int64) * 37
                data = (data / 7 if dtype.is_floating_point else data).to(dtype)
                if dtype.is_floating_point:
                    data[0] = float("-inf")
                self.register_buffer(f"{name}_{count}", data)

    def forward(self, keep):
        return [torch.where(keep, x, x.flip(0)) for x in self.buffers()]


@pytest.mark.parametrize("output_type", OUTPUT_TYPES)
def test_weights_of_every_dtype_both_ways(output_type, compiled, tmp_path):
    module, keep = Weights(), torch.tensor(True)
    text = fx.export_and_import(module, keep, output_type=output_type)
    assert_same(list(compiled(text, backend="interpreter")(keep)), module(keep), exact=True)
    again = torch_mlir_opt(torchloom.lower(tmp_path / "model.mlir", to="torch"))
    assert_same(list(compiled(again, backend="interpreter")(keep)), module(keep), exact=True)


def test_the_entry_may_have_any_name_and_the_generic_form(compiled):
    x = randn(1, 2, 6, 6)
    module = fx.export_and_import(nn.AvgPool2d(2), x, func_name="forward")
    text = module.operation.get_asm(print_generic_op_form=True, enable_debug_info=True)
    assert_same(compiled(text)(x), F.avg_pool2d(x, 2))


def test_an_error_names_the_line_of_python(compiled):
    class Model(nn.Module):
        def forward(self, x):
            return torch.erfinv(x)

    text = torch_mlir_text(torch.export.export(Model(), (randn(3),)), "raw")
    line = Model.forward.__code__.co_firstlineno + 1
    place = rf"model.mlir:\d+:\d+: error: 'torch.aten.erfinv' is not supported \(from .*:{line}\)"
    with pytest.raises(torchloom.CompileError, match=place):
        compiled(text)


def test_weights_that_were_left_out_are_reported(compiled):
    module = fx.export_and_import(nn.Linear(8, 8), randn(1, 8))
    with pytest.raises(torchloom.CompileError, match="was left out of the text"):
        compiled(module.operation.get_asm(large_resource_limit=4))


@pytest.mark.parametrize("name", ["model.mlir", "model.mlirbc"])
def test_bytecode_gets_a_command_that_prints_it(name, tmp_path):
    x, path = randn(4), tmp_path / name
    with path.open("wb") as file:
        fx.export_and_import(nn.ReLU(), x).operation.write_bytecode(file)
    with pytest.raises(torchloom.CompileError, match=r"bytecode.*torch-mlir-opt .* -o") as caught:
        torchloom.compile(path)
    assert str(path) in str(caught.value).partition("torch-mlir-opt")[2]
    torch_mlir_opt("", str(path), "-o", str(tmp_path / "text.mlir"))
    assert_same(torchloom.compile(tmp_path / "text.mlir")(x), x.relu())


def test_without_decompositions_a_resize_stays_whole(compiled):
    model, x = nn.Upsample((11, 23), mode="bilinear", align_corners=True), integers(1, 3, 9, 9)
    text = str(fx.export_and_import(model, x, decomposition_table={}))
    assert "upsample_bilinear2d" in text
    assert_same(compiled(text)(x), model(x), exact=True, layout=False)
