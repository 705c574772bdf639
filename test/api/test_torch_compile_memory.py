"""Strides, aliases and writes under `torch.compile`."""

from functools import partial

import pytest
import torch
import torch.nn.functional as F
from harness import assert_same, channels_last, integers, randn
from torch.utils.data import DataLoader
from torchvision import io, tv_tensors
from torchvision.transforms import v2

pytestmark = pytest.mark.usefixtures("calls")
compiled = partial(torch.compile, backend="torchloom")


def decoded(height, width):
    return integers(height, width, 3).permute(2, 0, 1)


@pytest.mark.parametrize("kind", [torch.Tensor.detach, tv_tensors.Mask])
def test_images_of_many_sizes_as_they_are_decoded(calls, kind):
    resize = v2.Resize((16, 16))
    ours = compiled(resize)
    for size in (30, 40), (40, 30), (21, 55):
        actual, expected = ours(image := kind(decoded(*size))), resize(image)
        assert_same(actual, expected)
        assert type(actual) is type(expected)
    assert (len(calls), len(set(calls))) == (3, 3)  # torchvision asks which side is longer


def test_each_memory_order_gets_eagers_pixels_and_layout(calls):
    def function(x):
        return F.interpolate(x, (9, 13), mode="bilinear")

    ours = compiled(function, dynamic=True)
    for height, width in (20, 30), (25, 17):
        x = integers(2, 3, height + 4, width + 5)
        for image in x[..., 2:-2, 1:-4], channels_last(x)[..., 2:-2, 1:-4]:
            assert_same(ours(image), function(image))
    assert len(calls) == 4


@pytest.mark.parametrize("dynamic", [False, True])
def test_strides_are_those_of_the_callers_tensor(dynamic):
    def every_other_row(x):
        return x.as_strided((x.shape[0] // 2, 2), (2 * x.stride(0), x.stride(1))) + x.stride(0)

    ours, base = compiled(every_other_row, dynamic=dynamic), randn(12, 10)
    for x in base[:6], base[2:, 3:8], base[1:9, 2:], base.T, base[:1].expand(4, 10):
        assert_same(ours(x), every_other_row(x))


def test_an_offset_into_the_storage_is_left_to_eager():
    def function(x):
        return x.as_strided((2,), (1,), 4) * 2

    ours, base = compiled(function), randn(10)
    with pytest.warns(UserWarning, match="where a tensor lies in its storage"):
        for x in base[:6], base[3:9]:
            assert_same(ours(x), function(x))


def test_a_new_tensor_with_gaps_is_left_to_eager():
    def function(x):
        padded = torch.empty_strided((2, 2), (4, 1)).copy_(x)
        return padded, padded.as_strided((2,), (4,)) + 1

    with pytest.warns(UserWarning, match="empty_strided"):
        results = torch.compile(function, backend="torchloom")(x := randn(2, 2))
    assert results[0].stride() == (4, 1) and torch.equal(results[1], x[:, 0] + 1)


def test_strides_into_a_modified_input_with_gaps():
    function = torch.compile(
        lambda x, y: x.copy_(y).as_strided((2,), (3,)) + 1, backend="torchloom"
    )
    with pytest.warns(UserWarning, match="as_strided"):
        assert torch.equal(function(torch.zeros(4, 3)[:, :2], y := randn(4, 2)), y[:2, 0] + 1)


def test_a_layout_that_fake_tensors_get_wrong():
    def function(x):
        padded = F.pad(x, (1, 1, 1, 1), "reflect")
        return padded.contiguous(), F.group_norm(padded, 2).reshape(2, -1), padded * 2

    assert_same(compiled(function)(x := channels_last(randn(2, 4, 5, 6))), function(x))


def places(tensors):
    """For each tensor: the first one with its storage, its offset and its strides."""
    storages = [x.untyped_storage().data_ptr() for x in tensors]
    return [(storages.index(s), x.storage_offset(), x.stride()) for s, x in zip(storages, tensors)]


ALIASES = {
    "of an input": lambda x: (x[1:], x.T, x + 1),
    "of a result": lambda x: ((y := x * 2), y.view(-1), y[:, 1], y),
    "of an intermediate": lambda x: ((y := x * 2)[1:], y[:, ::2]),
    "with gaps": lambda x: ((x * 2)[1:, 1:3],),
    "expanded": lambda x: (x.sum(0).expand(5, -1),),
    "pieces": lambda x: (x + 1).split(2, 1),
    "detached": lambda x: ((y := x * 2), y.detach()),
    "none, of equal results": lambda x: (x + 1, x + 1, x.clone()),
}


@pytest.mark.parametrize("needs_gradients", [False, True])
@pytest.mark.parametrize("name", ALIASES)
def test_results_share_memory_as_in_eager(calls, name, needs_gradients):
    x = randn(3, 4).requires_grad_(needs_gradients)
    actual, expected = compiled(ALIASES[name])(x), ALIASES[name](x)
    assert_same(actual, expected)
    assert places([x, *actual]) == places([x, *expected])
    assert [y.requires_grad for y in actual] == [y.requires_grad for y in expected]
    assert len(calls) == 1


def test_a_view_across_a_graph_break():
    def function(x):
        view = (y := x * 2).view(-1)
        if x.sum() > 0:
            view += 1
        return y

    with pytest.warns(UserWarning, match="modifies inputs that share memory"):
        assert_same(compiled(function)(torch.ones(2, 3)), function(torch.ones(2, 3)))


def test_inputs_are_modified(calls):
    def function(x, total):
        x[:, 1] *= 2
        return total.add_(x.sum(0))

    actual, expected = ([randn(5, 6), randn(3)] for _ in range(2))
    assert compiled(function)(actual[0][1:, ::2], actual[1]) is actual[1]
    function(expected[0][1:, ::2], expected[1])
    assert_same(actual, expected)
    assert len(calls) == 1


@pytest.mark.parametrize("was_traced_apart", [False, True])
def test_modifying_one_of_two_inputs_that_overlap(was_traced_apart):
    def function(a, b):
        a += 1
        return b * 2

    def outcome(function, start):
        memory = torch.arange(8.0)
        return function(memory[:4], memory[start : start + 4]), memory

    ours = compiled(function)
    if was_traced_apart:
        assert_same(ours(torch.ones(4), torch.ones(4)), torch.ones(4) * 2)
    with pytest.warns(UserWarning, match="share"):
        for start in 1, 4, 2:
            assert_same(outcome(ours, start), outcome(function, start))


class Photos(torch.utils.data.Dataset):
    """Gives each result with the number of programs that the worker has, and of their calls."""

    def __init__(self, paths, transform, calls):
        self.paths, self.transform, self.calls = paths, transform, calls

    def __getitem__(self, n):
        return self.transform(io.decode_image(self.paths[n])), len(set(self.calls)), len(self.calls)

    def __len__(self):
        return len(self.paths)


def test_data_loader_workers_transform_jpegs_of_many_sizes(calls, tmp_path):
    sizes = integers(16, 2, low=260, high=520, dtype=torch.int64).tolist()
    paths = [tmp_path / f"{n}.jpg" for n in range(len(sizes))]
    for path, size in zip(paths, sizes):
        io.write_jpeg(integers(3, *size), str(path))
    transform = v2.Compose(
        [
            v2.Resize(256),
            v2.CenterCrop(224),
            v2.ToDtype(torch.float32, scale=True),
            v2.Normalize([0.485, 0.456, 0.406], [0.229, 0.224, 0.225]),
        ]
    )
    photos = Photos(paths, compiled(transform), calls)
    loader = DataLoader(photos, None, num_workers=2, multiprocessing_context="fork", timeout=300)
    for n, (result, programs, called) in enumerate(loader):
        assert_same(result, transform(io.decode_image(paths[n])))
        assert called == n // 2 + 1
        assert programs <= 3  # for the first size, for landscapes and for portraits
    assert n == len(paths) - 1
