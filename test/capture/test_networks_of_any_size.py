"""Whole networks that branch on sizes take the sizes that eager takes."""

import copy

import pytest
import torch
from from_c import c_function
from harness import ANY_SIZE, KNOWN_SLICES, assert_same, randn
from yolo import Yolo

import torchloom
from torchloom.frontend.pytorch.capture import other_sides

NO_SIZE_IS_OUT = pytest.mark.filterwarnings("error:.*calls are refused", "error:.*can hardly vary")


def assert_takes(model, sizes, batch=1):
    torch.manual_seed(0)
    model = model().eval()
    program = torchloom.compile(model, (randn(batch, 3, *sizes[0]),), dynamic_shapes=(ANY_SIZE,))
    for size in sizes:
        # A layer of Swin changes itself for good when it sees a small image.
        expected = copy.deepcopy(model).requires_grad_(False)(x := randn(batch, 3, *size))
        assert_same(program(x), expected, tolerance=1e-4, layout=False)


@NO_SIZE_IS_OUT
def test_a_yolo_with_its_letterbox_and_suppression():
    model = Yolo().eval().requires_grad_(False)
    program = torchloom.compile(model, (randn(1, 3, 120, 200),), dynamic_shapes=(ANY_SIZE,))
    counts = set()
    for size in [(120, 200), (96, 96), (96, 50), (33, 41)]:
        for contrast in (0, 0.3, 1):
            expected = model(image := randn(1, 3, *size) * contrast + 114 / 255)
            assert_same(program(image), expected, tolerance=1e-4)
            counts.add(len(expected[0]))
    assert {0, 20} < counts


def test_a_yolo_runs_from_c(tmp_path):
    model, image = Yolo().eval().requires_grad_(False), randn(1, 3, 120, 200)
    (path := tmp_path / "model.mlir").write_text(torchloom.lower(model, (image,), to="torch"))
    with c_function(path) as from_c:
        for contrast, count in ((1, 20), (0, 0)):
            expected = model(x := image * contrast + 114 / 255)
            assert_same(from_c(x), expected, tolerance=1e-4, layout=False)
            assert len(expected[0]) == count


@NO_SIZE_IS_OUT
@pytest.mark.parametrize("first", [(56, 56), (70, 42)])
def test_dinov2_at_its_native_size_and_at_others(first):
    from transformers import Dinov2Config, Dinov2Model

    config = Dinov2Config(hidden_size=8, num_hidden_layers=1, num_attention_heads=2, image_size=56)
    assert_takes(lambda: Dinov2Model(config), [first, (56, 56), (57, 56), (28, 112), (84, 84)])


@KNOWN_SLICES
def test_swin_with_and_without_padding_in_one_trace(monkeypatch):
    from transformers import SwinConfig, SwinModel

    monkeypatch.setattr(other_sides, "_MOST_TRACES", 0)
    config = SwinConfig(embed_dim=4, depths=[1, 1], num_heads=[1, 1], window_size=3)
    with pytest.warns(UserWarning, match="refused unless min"):  # a map as small as a window
        assert_takes(lambda: SwinModel(config), [(48, 48), (45, 50), (28, 37), (36, 61)])


@KNOWN_SLICES
@NO_SIZE_IS_OUT
@pytest.mark.parametrize("version", ["", "V2"])
def test_torchvisions_swin_takes_every_size_in_one_trace(monkeypatch, version):
    from torchvision.models import swin_transformer as swin

    def model():
        block = getattr(swin, f"SwinTransformerBlock{version}")
        network = swin.SwinTransformer([2, 2], 4, [2], [2], [4, 3], num_classes=3, block=block)
        for x in network.parameters():
            torch.nn.init.normal_(x)  # Otherwise attention is nearly uniform.
        return network.features

    monkeypatch.setattr(other_sides, "_MOST_TRACES", 0)
    assert_takes(model, [(16, 12), (8, 6), (5, 23), (19, 4), (21, 27)], batch=2)
