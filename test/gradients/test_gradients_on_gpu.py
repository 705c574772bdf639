"""Gradients of tensors that are on a GPU, by both entries. The reference is eager on the CPU."""

from copy import deepcopy
from functools import partial

import devices
import pytest
import torch
import torch.nn.functional as F
from gradient_workloads import UNet, segmentation_loss, structural_similarity, warp
from harness import ANY_SIZE, assert_same, integers, randn, tensors_of
from sample_places import BOXES, MAP
from test_region_gradients import forward as region_pools
from torch.utils._pytree import tree_map_only
from torchvision.ops import roi_align

import torchloom

pytestmark = pytest.mark.usefixtures("cudnn")


def leaf(*shape, seed=0):
    return randn(*shape, seed=seed).requires_grad_()


def resize_and_pool(x):
    return F.max_pool2d(F.interpolate(x, scale_factor=2, mode="bilinear").relu(), 3, 2, 1)


def layer(x, weight, scale, mean, variance):
    return F.silu(F.batch_norm(F.conv2d(x, weight, padding=1), mean, variance, scale, scale))


def cell_inputs(gates):
    weights = (leaf(3 * gates, 3, seed=n) for n in (1, 2))
    return leaf(2, 3), *weights, *(leaf(3 * gates, seed=n) for n in (1, 2))


IMAGE, SCALE, FEATURES = leaf(2, 4, 9, 12), leaf(4), MAP.clone().requires_grad_()
FUNCTIONS = {
    "resize_and_pool": (resize_and_pool, IMAGE),
    "antialias": (partial(F.interpolate, size=(5, 7), mode="bicubic", antialias=True), IMAGE),
    "loss": (segmentation_loss, IMAGE, integers(2, 18, 24, high=4, dtype=torch.int64)),
    "similarity": (structural_similarity, IMAGE, randn(2, 4, 9, 12, seed=1)),
    "warp": (warp, IMAGE, leaf(2, 2, 3)),
    "regions": (region_pools, FEATURES, BOXES),
    # For each of the rest, a trace on a GPU has other ops or other results than on the CPU.
    "cudnn's warp": (partial(F.grid_sample, align_corners=True), IMAGE, leaf(2, 5, 6, 2)),
    "batch_norm": (lambda x, scale: F.batch_norm(x, None, None, scale, scale, True), IMAGE, SCALE),
    "frozen_layer": (layer, IMAGE, leaf(4, 4, 3, 3), SCALE, randn(4), randn(4).exp()),
    "no_affine": (F.batch_norm, IMAGE, randn(4), randn(4).exp()),
    "rms_norm": (lambda x, weight: F.rms_norm(x, [12], weight), IMAGE, leaf(12)),
    "log_sigmoid": (F.logsigmoid, IMAGE),
    "weight_norm": (torch._weight_norm, IMAGE, leaf(2, 1, 1, 1)),
    "lstm_cell": (lambda x, *rest: torch.lstm_cell(x, [x, -x], *rest), *cell_inputs(4)),
}


def moved(nest, device):
    return tree_map_only(
        torch.Tensor, lambda x: x.detach().to(device).requires_grad_(x.requires_grad), nest
    )


def step(function, *inputs):
    results = tensors_of(function(*inputs))
    seeds = [randn(*y.shape, seed=9).to(y) for y in results]
    wanted = [x for x in inputs if x.requires_grad]
    return moved((results, torch.autograd.grad(results, wanted, seeds)), "cpu")


ENTRIES = {
    "compile": partial(torchloom.compile, gradients=True),
    "torch.compile": lambda function, _: torch.compile(
        lambda *x: function(*x), backend="torchloom"
    ),
}


@pytest.mark.parametrize("entry", ENTRIES)
@pytest.mark.parametrize("name", FUNCTIONS)
def test_gradients(calls, name, entry):
    function, *inputs = FUNCTIONS[name]
    on_gpu = tuple(moved(inputs, "cuda"))
    compiled = ENTRIES[entry](function, on_gpu)
    result = step(compiled, *on_gpu)
    assert len(calls) >= 2
    assert_same(result, step(function, *inputs), layout=False)
    if name != "frozen_layer":  # cuDNN promises no order.
        assert_same(step(compiled, *on_gpu), result, exact=True)


@pytest.mark.parametrize("name", ["frozen_layer", "no_affine", "rms_norm", "log_sigmoid"])
def test_torch_compile_without_gradients(calls, name):
    function, *inputs = FUNCTIONS[name]
    with torch.no_grad():
        result = ENTRIES["torch.compile"](function, None)(*moved(inputs, "cuda"))
        assert_same(result.cpu(), function(*inputs), layout=False)
    assert calls


def test_roi_align_of_any_size():
    function = partial(roi_align, output_size=(3, 2), spatial_scale=0.7)
    sizes = ANY_SIZE, {0: torch.export.Dim.DYNAMIC}
    examples = moved((FEATURES, BOXES), "cuda")
    program = torchloom.compile(
        lambda x, boxes: function(x, boxes), examples, dynamic_shapes=sizes, gradients=True
    )
    for inputs in (FEATURES, BOXES), (leaf(2, 18, 21, 4), BOXES[:3]), (FEATURES, BOXES[:0]):
        assert_same(step(program, *moved(inputs, "cuda")), step(function, *inputs), layout=False)


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_autocast(calls, dtype):
    def function(x, weight):
        with torch.autocast("cuda", dtype):
            return F.avg_pool2d(F.conv2d(x, weight), 2).softmax(1)

    inputs = moved((IMAGE, leaf(4, 4, 3, 3)), "cuda")
    result = step(ENTRIES["torch.compile"](function, None), *inputs)
    assert_same(result, step(function, *inputs), tolerance=4 * torch.finfo(dtype).eps, layout=False)


def attention(x, weight):
    y = F.layer_norm(F.linear(x, weight), [12], weight[0], weight[1])
    return F.scaled_dot_product_attention(y, y, y)


def enlarged(x, weight):
    y = F.conv2d(x.half(), weight, padding="same")
    return F.interpolate(y, (11, 13)), torch.einsum("nchw->nc", y)


UNDER_AUTOCAST = {attention: leaf(12, 12), enlarged: leaf(4, 4, 3, 3)}


@pytest.mark.parametrize("function", UNDER_AUTOCAST)
def test_a_program_follows_the_autocast_of_a_gpu(function):
    inputs = moved((IMAGE, UNDER_AUTOCAST[function]), "cuda")
    function = torch.autocast("cuda")(function)
    result = step(ENTRIES["compile"](function, inputs), *inputs)
    assert_same(result, step(function, *inputs), tolerance=2**-7, layout=False)


def test_norms_of_halves_have_float32_statistics(calls):
    def function(x, scale):
        return F.batch_norm(F.layer_norm(x, [12]), None, None, scale, scale, True)

    halves = IMAGE.half(), SCALE.half()
    result = step(ENTRIES["torch.compile"](function, None), *moved(halves, "cuda"))
    exact = step(function, *(x.float() for x in halves))
    assert_same(result, tree_map_only(torch.Tensor, torch.Tensor.half, exact), tolerance=2**-7)


def test_gru_cell():
    def function(x, *rest):
        return torch.gru_cell(x, -x, *rest)

    inputs = moved(cell_inputs(3), "cuda")
    result = step(ENTRIES["compile"](function, inputs), *inputs)
    assert_same(result, step(function, *cell_inputs(3)), layout=False)


def test_torch_compile_makes_a_constant_without_a_warning(calls):
    def function(x):
        return (x @ torch.ones(12, 12, device=x.device).tril()).relu()

    result = step(ENTRIES["torch.compile"](function, None), moved(IMAGE, "cuda"))
    assert_same(result, step(function, IMAGE), layout=False)


def test_a_networks_step(calls):
    model, inputs = UNet((4, 8), 3), (randn(2, 3, 8, 8), integers(2, 8, 8, high=3).long())
    on_gpu = deepcopy(model).cuda()
    torch.compile(on_gpu, backend="torchloom")(*moved(inputs, "cuda")).backward()
    model(*inputs).backward()
    ours, theirs = ([*(x.grad for x in m.parameters()), *m.buffers()] for m in (on_gpu, model))
    assert_same(moved(ours, "cpu"), theirs, tolerance=1e-4, layout=False)


@pytest.mark.parametrize("entry", ENTRIES)
def test_a_step_in_a_cuda_graph(entry):
    with torch.cuda.stream(torch.cuda.Stream()):  # Autograd must not have seen the default stream.
        x = moved(IMAGE, "cuda")
        compiled = ENTRIES[entry](resize_and_pool, (x,))
        torch.autograd.grad(compiled(x).sum(), x)
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        [gradient] = torch.autograd.grad(compiled(x).sum(), x)
    if devices.chosen == "cuda":
        x.detach().neg_()
    graph.replay()
    own = moved(x, "cpu")
    assert_same(gradient.cpu(), torch.autograd.grad(resize_and_pool(own).sum(), own)[0])
