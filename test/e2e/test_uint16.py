"""uint16. Where eager lacks an op for it, the reference is eager in int64, wrapped around."""

import pytest
import torch
import torch.nn.functional as F
from from_c import c_function
from harness import ANY_SIZE, assert_same, case, checked, integers, randn
from torch.utils._pytree import tree_map

import torchloom

U16 = torch.uint16


def deep(*shape, seed=0):
    return integers(*shape, high=65536, dtype=U16, seed=seed)


def in_int64(function, *inputs, **options):
    def reference(*inputs):
        return tree_map(lambda y: y.to(U16), function(*(x.long() for x in inputs)))

    return case(function, *inputs, reference=reference, **options)


def scattered(x, y):
    places = torch.arange(y.shape[1]).expand(y.shape) % 3
    return [x.scatter_reduce(1, places, y, how) for how in ("amax", "amin", "sum")]


X, Y, WEIGHT = deep(3, 37), deep(3, 37, seed=1), deep(37)
OTHERS = [torch.bool, torch.uint8, torch.int16, torch.int64, torch.float16, torch.float64]

test_uint16 = checked(
    {
        "to floats": case(
            lambda x: x.float() / 65535, deep(1, 1, 8, 9), dynamic=(ANY_SIZE,), exact=True
        ),
        "casts": case(lambda x: [*map(x.to, OTHERS), x.view(torch.int16)], X, exact=True),
        "from others": case(
            lambda x: [(x.abs() * 16000).to(U16), (x * 99).to(torch.int8).to(U16), (x > 0).to(U16)],
            randn(3, 37).clamp(-4, 4),
        ),
        "weights and numbers": case(
            lambda x: [x * WEIGHT, x == 65535, x / 40000, x * 0.5, torch.full_like(x, 50000)], X
        ),
        "moves": case(
            lambda x, y: [torch.cat([x.T[1:], y.T]), F.pad(x, (1, 2), value=60000), x.sum(1)], X, Y
        ),
        "sort": case(lambda x: tuple(x.sort(stable=True)), X),
        "arithmetic": in_int64(
            lambda x, y: [x + y, x - y, x // 7, x % 40000, x >> 3, x ^ y, x.clamp(9, 50000)], X, Y
        ),
        "comparisons": in_int64(
            lambda x, y: [torch.where(x > y, x, y), x.minimum(y), x.amax(1), x.amin(0)], X, Y
        ),
        "pool": in_int64(lambda x: F.max_pool2d(x, 3, 2, 1), deep(1, 2, 9, 40)),
        "scatters": in_int64(scattered, X, Y),
    }
)


def test_torchvision_resizes_and_converts():
    T = pytest.importorskip("torchvision.transforms.v2.functional")

    def transform(image):
        small = T.resize(image, [9, 11], T.InterpolationMode.BILINEAR)
        return small, T.to_dtype(small, torch.float32, scale=True)

    image = deep(3, 20, 30)
    assert_same(torchloom.compile(transform, (image,))(image), transform(image), exact=True)


def test_a_saved_program_and_a_library_keep_the_sign(tmp_path):
    program, expected = torchloom.compile(lambda x: x * WEIGHT, (X,)), X * WEIGHT
    program.save(tmp_path / "deep.loom")
    loaded = torchloom.load(tmp_path / "deep.loom")
    assert_same(loaded(X), expected)
    assert_same(torch.from_numpy(loaded(X.numpy())), expected)
    with pytest.raises(torchloom.InputError, match=r"expected uint16.*got int16"):
        loaded(X.view(torch.int16))

    with c_function(tmp_path / "deep.loom") as from_c:
        assert_same(from_c(X), [expected])
    assert "uint16_t" in (tmp_path / "m.h").read_text()
