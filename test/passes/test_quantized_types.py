"""The text of test/passes/quantized_types.mlir, run and then spoilt."""

from pathlib import Path

import pytest
import torch
from harness import integers

import torchloom

TEXT = Path(__file__).with_name("quantized_types.mlir").read_text(encoding="utf-8")


def compiled(text, folder):
    (path := folder / "model.mlir").write_text(text, encoding="utf-8")
    return torchloom.compile(path, backend="interpreter")


def test_result(tmp_path):
    x, y = integers(3, 4), integers(4, 2).char()
    expected = ((x.long() - 3) @ y.long() + 3).clamp(3, 2**15 - 1).short()
    assert torch.equal(compiled(TEXT, tmp_path)(x, y), expected)


def test_a_transposed_convolution(tmp_path):
    x, w = ("!torch.vtensor<[1,2,3],{}>", "!torch.vtensor<[2,2,2],{}>")
    make, y = "torch.aten._make_per_tensor_quantized_tensor", "!torch.vtensor<[1,2,4],si32>"
    qx, qw, ints = x.format("!torch.quint8"), w.format("!torch.qint8"), "!torch.list<int>"
    text = f"""func.func @f(%x: {x.format("ui8")}, %w: {w.format("si8")}) -> {y} {{
      %s = torch.constant.float 1.0
      %0 = torch.constant.int 0
      %1 = torch.constant.int 1
      %true = torch.constant.bool true
      %none = torch.constant.none
      %zeros = torch.prim.ListConstruct %0 : (!torch.int) -> {ints}
      %ones = torch.prim.ListConstruct %1 : (!torch.int) -> {ints}
      %qx = {make} %x, %s, %1 : {x.format("ui8")}, !torch.float, !torch.int -> {qx}
      %qw = {make} %w, %s, %1 : {w.format("si8")}, !torch.float, !torch.int -> {qw}
      %y = torch.aten.convolution %qx, %qw, %none, %ones, %zeros, %ones, %true, %zeros, %1 : {qx},
        {qw}, !torch.none, {ints}, {ints}, {ints}, !torch.bool, {ints}, !torch.int -> {y}
      return %y : {y}
    }}"""
    x, w = integers(1, 2, 3), integers(2, 2, 2).char()
    expected = torch.conv_transpose1d(x.double() - 1, w.double() - 1).int()
    assert torch.equal(compiled(text, tmp_path)(x, w), expected)


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("float 0.5", "float 0.0", "scale must be positive and finite, but is 0"),
        ("int 3", "int 300", "'torch.aten.mm': the zero point must be a value of uint8"),
        ("aten.relu", "aten.tanh", "'torch.aten.tanh': is not supported on quantized tensors"),
        ("aten.int_repr", "aten.mm", "expects 2 operands"),
        ("aten.int_repr", "aten.quantize_per_tensor", "wrong number or kinds of operands"),
        ("[4,2],si8", "[4,2],!torch.int", "'!torch.int' is not an element type"),
        ("[4,2],!torch.qint8", "[4,2],!torch.quint8", "declared as"),
    ],
)
def test_errors(old, new, message, tmp_path):
    with pytest.raises(torchloom.CompileError, match=rf"model.mlir:\d+:\d+: .*{message}"):
        compiled(TEXT.replace(old, new), tmp_path)
