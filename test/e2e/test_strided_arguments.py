"""A crop is read where it lies. Any other view is copied, and gives the same answer."""

import pickle

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from harness import ANY_SIZE, assert_same, channels_last, integers, randn

import torchloom
from torchloom.runtime.arrays import kind_of

WEIGHT = randn(8, 3, 3, 3)
FUNCTIONS = {
    "antialiased": lambda x: F.interpolate(x, (17, 29), mode="bicubic", antialias=True),
    "enlarged": lambda x: F.interpolate(x, (70, 66), mode="bilinear"),
    "pool": lambda x: F.max_pool2d(x.float(), 3, 2, 1),
    "flip": lambda x: x.flip(-1) + 1,
    "sum": lambda x: x.float().sum((2, 3)),
    "convolution": lambda x: F.conv2d(x.float(), WEIGHT, padding=1),
    "copy": lambda x: x.clone(),
}
IMAGES = {
    "bytes": integers(2, 3, 90, 100),
    "interleaved_bytes": channels_last(integers(2, 3, 90, 100)),
    "floats": randn(2, 3, 90, 100),
}


def is_read_in_place(program, x):
    [spec] = program._signature.inputs
    address = x.ctypes.data if isinstance(x, np.ndarray) else x.data_ptr()
    return kind_of(x, spec).laid_out(x, spec)[1] == address


@pytest.mark.parametrize("backend", ["native", "interpreter"])
@pytest.mark.parametrize("kind", IMAGES)
@pytest.mark.parametrize("name", FUNCTIONS)
def test_an_example_that_is_a_crop(name, kind, backend):
    function, image = FUNCTIONS[name], IMAGES[kind]
    crop = image[..., 5:45, 7:57]
    program = torchloom.compile(function, (crop,), backend=backend)
    for x in (crop, image[..., 50:, 50:], image[..., 1:81:2, :50], crop.clone()):
        assert is_read_in_place(program, x)
        assert_same(program(x), function(x))
    for x in (image[..., :40, ::2], crop[:1].expand(2, -1, -1, -1), crop.mT.contiguous().mT):
        assert not is_read_in_place(program, x)
        assert_same(program(x).contiguous(), function(x.clone()).contiguous())


@pytest.mark.parametrize("kind", IMAGES)
def test_a_resize_of_any_size_reads_any_crop(kind):
    function, image = FUNCTIONS["antialiased"], IMAGES[kind]
    program = torchloom.compile(function, (image,), dynamic_shapes=(ANY_SIZE,))
    loaded = pickle.loads(pickle.dumps(program))
    for x in (image[..., 3:, 4:], image, image[..., 88:, 98:], image[..., ::3, 9:80]):
        assert is_read_in_place(program, x)
        assert is_read_in_place(loaded, x.numpy())
        assert_same(program(x), function(x))
        assert np.array_equal(loaded(x.numpy()), program(x).numpy())
    upside_down = image.numpy()[:, :, ::-1]
    assert np.array_equal(program(upside_down), program(image.flip(2)).numpy())


def test_an_empty_batch_of_crops():
    function, image = FUNCTIONS["pool"], IMAGES["floats"]
    any_batch = ({0: torch.export.Dim.DYNAMIC},)
    for backend in ("native", "interpreter"):
        crop = image[..., :9, :20]
        program = torchloom.compile(function, (crop,), dynamic_shapes=any_batch, backend=backend)
        for x in (crop[:0], crop[:1]):
            assert_same(program(x), function(x))


def test_static_strides_stay_constants():
    assert "strided" not in torchloom.lower(FUNCTIONS["pool"], (IMAGES["floats"],), to="loops")


def test_the_text_of_loops_parses_back(tmp_path):
    function, crop = FUNCTIONS["pool"], IMAGES["floats"][..., 5:45, 7:57]
    (path := tmp_path / "pool.mlir").write_text(torchloom.lower(function, (crop,), to="loops"))
    assert "strided<[?, ?, ?, 1]>" in path.read_text()
    assert_same(torchloom.compile(path)(crop), function(crop))
