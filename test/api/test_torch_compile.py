"""The `torch.compile` back end: options, weights, which ops reach us, and what runs in eager."""

import subprocess
import sys
from contextlib import nullcontext
from functools import partial

import pytest
import torch
import torch.nn.functional as F
from harness import assert_same, integers, randn
from torch import nn

import torchloom
from torchloom.dynamo import variants as dynamo_variants

pytestmark = pytest.mark.usefixtures("calls")
compiled = partial(torch.compile, backend="torchloom")


def network():
    return nn.Sequential(
        nn.Conv2d(3, 4, 3), nn.BatchNorm2d(4), nn.ReLU(inplace=True), nn.AvgPool2d(2)
    )


def test_the_back_end_is_found_without_an_import():
    code = "import torch; print(torch.compile(lambda x: x + 1, backend='torchloom')(torch.ones(1)))"
    output = subprocess.run(
        [sys.executable, "-c", code], capture_output=True, text=True, check=True
    )
    assert output.stdout == "tensor([2.])\n"


def test_threads_are_an_option(calls):
    assert_same(compiled(lambda x: x * 2, options={"threads": 3})(torch.ones(2)), torch.ones(2) * 2)
    assert calls[0]._options == ("native", 3)


@pytest.mark.parametrize(
    ("options", "message"),
    [({"thread": 1}, r"only option is 'threads'.*\['thread'\]"), ({"threads": 0}, "from 1 to")],
)
def test_a_bad_option_is_an_error(options, message):
    with pytest.raises(RuntimeError, match=message):
        compiled(lambda x: x * 2, options=options)(torch.ones(2))


def test_a_mode_changes_nothing(calls):
    assert_same(compiled(lambda x: x * 2, mode="max-autotune")(torch.ones(2)), torch.ones(2) * 2)
    assert len(calls) == 1


def test_a_graph_without_inputs(calls):
    def ramp():
        return torch.arange(6.0).view(2, 3) * torch.tensor([1.0, 2.0, 3.0])

    function = compiled(ramp)
    function().zero_()
    assert_same(function(), ramp())
    assert len(calls) == 2


def test_numbers_that_change(calls):
    def function(x, gain, size):
        return F.interpolate(x * gain, size).clamp(max=gain)

    ours, x = compiled(function), randn(1, 2, 5, 6)
    for numbers in (0.5, 3), (1.5, 4), (2.5, 7):
        assert_same(ours(x, *numbers), function(x, *numbers))
    assert len(calls) == 3


def resize(mode, **options):
    return partial(F.interpolate, scale_factor=1.7, mode=mode, **options)


WHOLE_OPS = {
    "upsample_nearest1d": (resize("nearest"), 1),
    "upsample_nearest2d": (resize("nearest"), 2),
    "_upsample_nearest_exact3d": (resize("nearest-exact"), 3),
    "upsample_linear1d": (resize("linear"), 1),
    "upsample_bilinear2d": (resize("bilinear", align_corners=True), 2),
    "upsample_trilinear3d": (resize("trilinear"), 3),
    "upsample_bicubic2d": (resize("bicubic"), 2),
    "_upsample_bicubic2d_aa": (resize("bicubic", antialias=True), 2),
    "_adaptive_avg_pool2d": (lambda x: F.adaptive_avg_pool2d(x, 3), 2),
    "adaptive_max_pool2d": (lambda x: F.adaptive_max_pool2d(x, 3), 2),
    "max_pool2d_with_indices": (lambda x: F.max_pool2d(x, 3, 2), 2),
    "avg_pool3d": (lambda x: F.avg_pool3d(x, 2), 3),
    "reflection_pad2d": (lambda x: F.pad(x, (1, 2, 2, 1), "reflect"), 2),
    "grid_sampler_2d": (lambda x: F.grid_sample(x, x.movedim(1, 3), align_corners=False), 2),
}


@pytest.mark.parametrize("dynamic", [False, True])
@pytest.mark.parametrize("training", [False, True])
def test_ops_reach_us_whole(monkeypatch, training, dynamic):
    def every_op(*tensors):
        return [op(tensors[rank - 1]) for op, rank in WHOLE_OPS.values()]

    def imported_only(graph, inputs, shapes, threads):
        texts.append(torchloom.lower(graph, inputs, to="torch", dynamic_shapes=shapes))
        return graph

    monkeypatch.setattr(dynamo_variants, "compile_quietly", imported_only)
    monkeypatch.setattr(dynamo_variants, "_make_guest", lambda program: None)
    texts, tensors = [], [randn(3, 2, *(7, 9, 5)[:n]).requires_grad_(training) for n in (1, 2, 3)]
    with torch.inference_mode(not training):
        assert_same(compiled(every_op, dynamic=dynamic)(*tensors), every_op(*tensors), exact=True)
    [text] = texts
    assert [name for name in WHOLE_OPS if f"torch.aten.{name}" not in text] == []


def test_tracing_leaves_pytorchs_decompositions_as_they_were():
    kernels = dict(torch.ops.aten.upsample_bilinear2d.vec.py_kernels)
    compiled(lambda x: resize("bilinear")(x))(randn(1, 1, 4, 4))
    assert torch.ops.aten.upsample_bilinear2d.vec.py_kernels == kernels


@pytest.mark.parametrize("dynamic", [False, True])
def test_what_decomposes_into_our_ops_is_compiled(calls, dynamic):
    def function(x):
        shared = x[:, :1]
        attended = F.scaled_dot_product_attention(x, shared, shared, None, 0, True, enable_gqa=True)
        return F.smooth_l1_loss(F.softshrink(attended), x, reduction="none")

    assert_same(compiled(function, dynamic=dynamic)(x := randn(1, 2, 6, 8)), function(x))
    assert len(calls) == 1


def test_complex_intermediates_are_compiled(calls):
    def function(x):
        return torch.fft.irfft(torch.fft.rfft(x) * 2)

    assert_same(compiled(function)(x := randn(2, 12)), function(x))
    assert len(calls) == 1


@pytest.mark.parametrize("dynamic", [False, True])
def test_torchvisions_region_ops_are_compiled(calls, dynamic):
    ops = pytest.importorskip("torchvision.ops")

    def function(x, boxes, weight):
        moved = ops.deform_conv2d(x, x[:, :2], weight)
        return ops.roi_align(moved, [boxes], 2), ops.roi_pool(x, [boxes], 3)

    inputs = randn(1, 3, 8, 9), torch.tensor([[0.5, 1, 6, 7], [2, 2, 4, 9]]), randn(5, 3, 1, 1)
    with torch.no_grad():
        assert_same(compiled(function, dynamic=dynamic)(*inputs), function(*inputs))
    assert len(calls) == 1


def test_sizes_that_depend_on_data(calls):
    def function(x):
        return x[x > 0] * 2

    ours = compiled(function, fullgraph=True)
    for x in randn(9), randn(9, seed=1), -torch.ones(9):
        assert_same(ours(x), function(x))
    assert (len(calls), len(set(calls))) == (3, 1)


@torch.no_grad()
def test_new_sizes_and_new_weights(calls):
    model = network().eval()
    ours = compiled(model)
    for size in (8, 10, 14, 22):  # PyTorch 2.11 traces a pool again for an odd size.
        model[0].weight.data.add_(1)
        assert_same(ours(randn(2, 3, size, 9)), model(randn(2, 3, size, 9)))
    assert (len(calls), len(set(calls))) == (4, 3)


@torch.no_grad()
def test_weights_are_compiled_in_until_one_changes_unannounced(calls):
    model, x = nn.Sequential(network(), nn.Linear(3, 2)).eval(), randn(1, 3, 8, 8)
    ours = compiled(model)
    assert_same(ours(x), model(x))
    assert repr(calls[-1]).count("float32") == 2  # the image and the result
    model[0][1].running_mean.data[0] = -5  # This does not count as a new version.
    assert_same(ours(x), model(x))
    assert calls[-1] is not calls[0]


@torch.no_grad()
def test_state_changes_once_for_each_call_and_stays_resizable():
    model, x = network(), randn(2, 3, 8, 8)
    ours = compiled(model)
    ours(x), ours(x)
    assert model[1].num_batches_tracked == 2
    assert_same(compiled(model.eval())(x), model(x))
    assert model[0].weight.untyped_storage().resizable()


def test_what_we_lack_runs_in_eager_with_one_warning(calls):
    def function(x):
        spectrum = torch.fft.rfft(F.avg_pool2d(x, 2)).abs()
        return F.interpolate(torch.special.bessel_j0(spectrum), scale_factor=2), x + 1

    ours, x = compiled(function), randn(1, 2, 8, 12)
    with pytest.warns(UserWarning, match="run in eager: .*fft.*bessel_j0") as caught:
        results = [ours(x), ours(x)]
    assert_same(results, [function(x)] * 2)
    assert (len(caught), caught[0].filename, len(calls)) == (1, __file__, 4)


def test_filters_of_a_dynamic_size_are_left_to_eager(calls):
    def function(x, filters):
        return F.conv2d(x, filters).relu()

    inputs = randn(2, 3, 8, 9), randn(4, 3, 5, 5)
    with pytest.warns(UserWarning, match="run in eager: convolution$"):
        assert_same(compiled(function, dynamic=True)(*inputs), function(*inputs))
    assert len(calls) == 1


RANDOM = {
    "dropout": lambda x: F.dropout(x * 2) + torch.randn_like(x),
    "unused draw": lambda x: (torch.rand(3), x + torch.rand(5))[1],
    "in place": lambda x: x * torch.empty_like(x).bernoulli_(0.5) + torch.empty_like(x).normal_(),
}


@pytest.mark.parametrize("needs_gradients", [False, True])
@pytest.mark.parametrize("name", RANDOM)
def test_random_numbers_are_eagers(name, needs_gradients):
    def drawn(function):
        torch.manual_seed(1)
        return function(x), function(x), torch.rand(1)

    x = randn(2, 4, 5, 3).permute(0, 3, 1, 2).requires_grad_(needs_gradients)
    is_silent = needs_gradients and name != "in place"
    with nullcontext() if is_silent else pytest.warns(UserWarning, match="in eager"):
        assert_same(drawn(compiled(RANDOM[name])), drawn(RANDOM[name]))


def test_a_bad_index_raises_eagers_error_and_compiles_nothing(calls, monkeypatch):
    lookup, table = compiled(lambda table, index: table[index] + 1), randn(4, 2)
    with pytest.raises(IndexError, match="index 4 is out of bounds"):
        lookup(table, torch.tensor([4]))
    monkeypatch.setattr(dynamo_variants.Variants, "_compile", pytest.fail)
    for index in range(5, 15):
        with pytest.raises(IndexError, match=f"index {index} is out of bounds"):
            lookup(table, torch.tensor([index]))
    assert_same(lookup(table, torch.tensor([3])), table[3:] + 1)
    assert len(calls) == 1


def test_a_decomposed_op_raises_its_own_error():
    loss, scores = compiled(lambda x, target: F.cross_entropy(x, target)), randn(1, 3)
    with pytest.raises(IndexError, match="Target 3 is out of bounds"):
        loss(scores, torch.tensor([3]))
    assert_same(loss(scores, target := torch.tensor([2])), F.cross_entropy(scores, target))


def test_an_index_that_only_a_decomposition_refuses():
    fill, x = compiled(lambda x, index: x.index_fill(0, index, 1.0)), randn(3)
    with pytest.warns(UserWarning, match="decomposition"):
        assert_same(fill(x, last := torch.tensor([-1])), x.index_fill(0, last, 1.0))


def test_running_out_of_variants_warns_once(calls, monkeypatch):
    monkeypatch.setattr(dynamo_variants, "_MOST_VARIANTS", 2)
    monkeypatch.setattr(dynamo_variants, "_dynamic_axes", lambda example: None)
    double = compiled(lambda x: x * 2, dynamic=True)
    with pytest.warns(UserWarning, match="none of its 2 programs") as caught:
        for size in 2, 3, 4, 5, 2:
            assert_same(double(integers(size)), integers(size) * 2)
    assert (len(caught), len(calls), len(set(calls))) == (1, 3, 2)


def test_pytorch_still_decomposes_resizes_afterwards():
    code = """
import torch
torch.compile(lambda x: torch.logaddexp(x, x), backend="torchloom")(torch.ones(2))
assert torch.ops.aten._upsample_nearest_exact1d.vec in torch.export.default_decompositions()
import torch._export.utils as utils
assert torch.ops.aten._upsample_nearest_exact1d.vec in utils._collect_all_valid_cia_ops()
"""
    subprocess.run([sys.executable, "-c", code], check=True)
