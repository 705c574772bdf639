"""`compile(..., gradients=True)`, as a part of an eager model."""

import gc
import pickle
import subprocess
import sys
import warnings
import weakref
from concurrent.futures import ThreadPoolExecutor
from functools import cache
from unittest import mock

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from emulator import emulated
from harness import ANY_SIZE, assert_same, channels_last, integers, randn, tensors_of
from torch._dynamo import convert_frame
from torch.autograd import forward_ad
from torch.utils.checkpoint import checkpoint
from torchvision import tv_tensors
from torchvision.models import DenseNet

import torchloom

DYNAMIC = torch.export.Dim.DYNAMIC


def leaf(*shape, **options):
    return randn(*shape, **options).requires_grad_()


def differentiable(model, *examples, **options):
    return torchloom.compile(model, examples or None, gradients=True, **options)


def assert_like_eager(program, model, *inputs, used=None):
    """The same results, of which the same require gradients, and the same gradients."""
    outcomes, sources = [], [x for x in tensors_of(inputs) if x.requires_grad]
    for function in (program, model):
        results = tensors_of(function(*inputs))
        chosen = [y for n, y in enumerate(results) if y.requires_grad and n in (used or [n])]
        seeds = [randn(*y.shape, dtype=y.dtype, seed=7) for y in chosen]
        gradients = chosen and torch.autograd.grad(chosen, sources, seeds, allow_unused=True)
        plain = [y.detach().as_subclass(torch.Tensor) for y in results]
        outcomes.append((plain, [(type(y), y.requires_grad) for y in results], gradients))
    assert_same(*outcomes, layout=False)


def resize(x):
    return F.interpolate(x, scale_factor=1.5, mode="bicubic")


def loss(x, target):
    return (F.interpolate(x, target.shape[2:], mode="bilinear") - target).square().mean()


def several(x, y):
    return x * 2, x.sqrt(), y.sin(), x.argmax(), x.detach() + 1, x.round(), x


@cache
def resizer():
    return differentiable(resize, leaf(2, 3, 6, 8), dynamic_shapes=(ANY_SIZE,))


@cache
def loser():
    return differentiable(loss, leaf(1, 2, 4, 5), randn(1, 2, 7, 9))


def test_any_size():
    for x in (leaf(2, 3, 6, 8), leaf(2, 3, 11, 1), channels_last(leaf(2, 3, 5, 4))):
        assert_like_eager(resizer(), resize, x)


def test_a_linear_op_keeps_no_argument():
    x = leaf(2, 3, 6, 8)
    inner = x * 2
    result, expected, memory = resizer()(inner), resize(inner), weakref.ref(inner.untyped_storage())
    del inner, expected
    gc.collect()
    assert memory() is None
    assert_same(*(torch.autograd.grad(y.sum(), x) for y in (result, resize(x * 2))))


def test_only_the_needed_gradients_are_computed():
    program, x, target = loser(), leaf(1, 2, 4, 5), randn(1, 2, 7, 9)
    assert_like_eager(program, loss, x, target)
    assert {len(x._signature.outputs) for x in program._backward_programs.values()} == {1}
    assert_like_eager(program, loss, x.detach(), leaf(1, 2, 7, 9))


def test_unused_and_constant_results():
    x, y = torch.tensor([0.0, 1, 4], requires_grad=True), leaf(2)
    program = differentiable(several, x, y, backend="interpreter")
    assert_like_eager(program, several, x + 1, y)
    assert_like_eager(program, several, x, y, used=[0, 6])  # The slope of `sqrt` is infinite.
    assert_like_eager(program, several, x, y, used=[5])
    assert_like_eager(program, several, x.detach(), y)


class Stubborn(torch.autograd.Function):
    """Its gradient has a part that does not depend on the incoming ones."""

    @staticmethod
    def forward(ctx, x):
        return x * 2, x * 3

    @staticmethod
    def backward(ctx, first, second):
        return first + 1


class Deaf(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        ctx.save_for_backward(x)
        return x * 2

    @staticmethod
    def backward(ctx, gradient):
        return ctx.saved_tensors[0] + 5


def ignoring_gradients(x):
    if (hooked := x * 4).requires_grad:
        hooked.register_hook(torch.ones_like)
    shared = Deaf.apply(x)
    return x * 2, Deaf.apply(x), hooked, x.sqrt().round(), *Stubborn.apply(x), shared, shared * 3


@pytest.mark.parametrize("dynamic", [None, ({0: DYNAMIC},)], ids=["static", "any_size"])
def test_a_backward_that_ignores_its_gradient_is_skipped_with_its_result(dynamic):
    x = torch.tensor([0.0, 1, 4], requires_grad=True)
    program = differentiable(ignoring_gradients, x, dynamic_shapes=dynamic, backend="interpreter")
    for used in [0], [1], [2], [4], [5], [7], [0, 1, 6], [3]:
        assert_like_eager(program, ignoring_gradients, x, used=used)


def test_nests_keywords_and_numbers():
    def model(batch, *, gain, mode="mean"):
        logits, labels = batch["logits"][0], batch["labels"]
        return {"loss": F.cross_entropy(logits * gain, labels, reduction=mode), "n": len(labels)}

    def batch(n):
        return {"labels": integers(n, high=4, dtype=torch.int64), "logits": [leaf(n, 4)]}

    dims = {"batch": {"labels": {0: DYNAMIC}, "logits": [{0: DYNAMIC}]}, "gain": DYNAMIC}
    examples = {"batch": batch(3), "gain": 1.5}
    program = torchloom.compile(model, examples, dynamic_shapes=dims, gradients=True)
    assert program(batch(5), 2.0)["n"] == 5
    assert_like_eager(lambda x: program(x, gain=0.5), lambda x: model(x, gain=0.5), batch(6))


def test_classes_of_tensors():
    def model(image):
        return tv_tensors.wrap(image.flip(-1).sin(), like=image)

    image = tv_tensors.Image(randn(3, 4, 5), requires_grad=True)
    assert_like_eager(differentiable(model, image, backend="interpreter"), model, image)


def test_branches_on_sizes():
    def model(x):
        if x.shape[0] > 4:
            x = x[:4].exp()
        return x[x > 0].square(), None if x.shape[0] > 2 else x.sum()

    program = differentiable(model, leaf(6), dynamic_shapes=({0: DYNAMIC},), backend="interpreter")
    for size in (9, 3, 2):
        assert_like_eager(program, model, leaf(size))


def test_gradients_with_any_strides():
    x = leaf(2, 3, 6, 8)
    for use in (
        torch.sum,
        lambda y: (y.mT * randn(2, 3, 12, 9)).sum(),
        lambda y: y.mul_(y[0, 0, 0, 0].item()).sum(),
    ):
        assert_same(*(torch.autograd.grad(use(f(x)), x) for f in (resizer(), resize)), layout=False)


def test_a_modified_argument_is_noticed():
    x, target = leaf(1, 2, 4, 5), randn(1, 2, 7, 9)
    array = target.numpy().copy()
    result, from_array = loser()(x, target), loser()(x, array)
    expected = torch.autograd.grad(loss(x, target), x)
    target += 1
    array += 1
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        result.backward()
    assert_same(torch.autograd.grad(from_array, x), expected)


def test_callers_without_gradients():
    x = leaf(2, 3, 6, 8)
    with warnings.catch_warnings(action="error"):
        for context in (torch.no_grad, torch.inference_mode):
            with context():
                assert not resizer()(x).requires_grad
        assert not resizer()(x.detach()).requires_grad
        assert isinstance(resizer()(x.detach().numpy()), np.ndarray)


def test_several_threads():
    def check(n):
        assert_like_eager(resizer(), resize, leaf(2, 3, 4 + n % 5, 9, seed=n))

    resizer()
    with ThreadPoolExecutor(4) as pool:
        list(pool.map(check, range(40)))


def test_gradcheck():
    def model(x, y):
        return F.max_pool2d(resize(x), 2).tanh() * y, y.exp()

    inputs = leaf(1, 1, 3, 4, dtype=torch.float64), leaf(3, dtype=torch.float64)
    assert torch.autograd.gradcheck(differentiable(model, *inputs), inputs)


def test_bfloat16():
    x = leaf(1, 2, 6, 8, dtype=torch.bfloat16)
    # Eager would round each partial sum.
    assert_like_eager(differentiable(resize, x), lambda x: resize(x.float()).bfloat16(), x)


def test_the_cuda_back_end():
    x, target = leaf(1, 2, 4, 5), leaf(1, 2, 7, 9)
    with emulated():
        assert_like_eager(differentiable(loss, x, target, backend="cuda"), loss, x, target.detach())


def test_autocast():
    weight, x = randn(8, 8), leaf(4, 8)
    model = torch.autocast("cpu")(lambda x: F.linear(x, weight).tanh())
    with torch.autocast("cpu"):
        program = differentiable(lambda x: F.linear(x, weight).tanh(), x)
        assert_like_eager(resizer(), resize, leaf(2, 3, 6, 8))
    (ours,), (theirs,) = (torch.autograd.grad(f(x).sum(), x) for f in (program, model))
    assert program(x).dtype == torch.bfloat16
    assert_same(ours, theirs, tolerance=2**-6)


def test_a_nearest_resize_of_any_size_under_autocast():
    model = torch.autocast("cpu")(lambda x: F.interpolate(x, (5, 7)))
    program = differentiable(model, leaf(2, 3, 4, 8), dynamic_shapes=(ANY_SIZE,))
    assert_like_eager(program, model, leaf(2, 3, 9, 3))


def test_weight_norm():
    def model(v, first, last):
        return torch._weight_norm(v, first, 0), torch._weight_norm(v, last, 2)

    inputs = leaf(3, 4, 2, seed=5), leaf(3, 1, 1), leaf(1, 1, 2)
    assert_like_eager(differentiable(model, *inputs), model, *inputs)


def test_other_derivatives_are_errors():
    x, target = leaf(1, 2, 4, 5), randn(1, 2, 7, 9)
    [gradient] = torch.autograd.grad(loser()(x, target), x, create_graph=True)
    assert_same(gradient.detach(), torch.autograd.grad(loss(x, target), x)[0])
    with pytest.raises(torchloom.TorchloomError, match="no second derivatives"):
        torch.autograd.grad(gradient.square().sum() + x.sum(), x)
    with forward_ad.dual_level(), pytest.raises(torchloom.InputError, match="forward-mode"):
        loser()(forward_ad.make_dual(x.detach(), x.detach()), target)


def test_transforms_around_a_program_are_errors_that_name_them():
    x, program = leaf(2, 3, 6, 8), resizer()
    with pytest.raises(torchloom.InputError, match=r"holds no data, as within torch\.vmap"):
        torch.vmap(program)(randn(4, 2, 3, 6, 8))
    with pytest.raises(torchloom.InputError, match=r"no gradients within .* torch\.func"):
        torch.func.jacrev(program)(x)
    with pytest.raises(torchloom.InputError, match=r"one gradient at a time.*vectorize=True"):
        torch.autograd.functional.jacobian(program, x, vectorize=True)
    y = program(x)
    with pytest.raises(torchloom.InputError, match="one gradient at a time"):
        torch.vmap(lambda seed: torch.autograd.grad(y, x, seed))(randn(2, *y.shape))


def test_parameters_are_constants():
    model, x = torch.nn.Sequential(torch.nn.Conv2d(2, 3, 3), torch.nn.ReLU(True)), leaf(1, 2, 5, 5)
    for source in (model, lambda x: model(x)):
        with pytest.warns(UserWarning, match="parameters that require gradients"):
            differentiable(source, x, backend="interpreter")
    assert model[0].weight.grad is None
    with warnings.catch_warnings(action="error"):
        program = differentiable(model.requires_grad_(False), x)
    assert_like_eager(program, model, x)


def test_an_argument_without_a_derivative():
    def model(x, weight):
        return F.nll_loss(x, torch.tensor([1, 0]), weight)

    x, weight = leaf(2, 3), randn(3).abs()
    with pytest.raises(torchloom.CompileError, match=r"(?s)not differentiable.*set requires_grad"):
        differentiable(model, x.detach(), weight)
    program = differentiable(model, x, weight, backend="interpreter")
    assert_like_eager(program, model, x, weight)
    with pytest.raises(torchloom.InputError, match="weight requires a gradient, but the program"):
        program(x, weight.requires_grad_())


class Sharpen(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("gain", randn(3, 1, 1))

    def forward(self, x, *, shift):
        return {"sharp": resize(x * self.gain + shift).sin()}


def test_exported_programs(tmp_path):
    model, dims = Sharpen(), {"x": ANY_SIZE, "shift": None}
    exported = torch.export.export(
        model, (randn(1, 3, 6, 8),), {"shift": randn(1)}, dynamic_shapes=dims
    )
    torch.export.save(exported, path := tmp_path / "model.pt2")
    for source in (exported, path):
        program = differentiable(source, backend="interpreter")
        assert_like_eager(program, lambda x, y: model(x, shift=y), leaf(1, 3, 4, 10), leaf(1))


def test_torchscript():
    model, x = torch.nn.Sequential(torch.nn.Linear(4, 3), torch.nn.Tanh()), leaf(2, 4)
    for source in (torch.jit.trace(model.requires_grad_(False), x), torch.jit.script(model)):
        assert_like_eager(differentiable(source, x, backend="interpreter"), model, x)


def test_compiling_in_inference_mode():
    with torch.inference_mode():
        program = differentiable(torch.sin, randn(3), backend="interpreter")
    assert_like_eager(program, torch.sin, leaf(3))


def test_attention_within_a_layer():
    layer = torch.nn.MultiheadAttention(4, 2).eval().requires_grad_(False)

    def model(x):
        return layer(x, x, x, need_weights=False)[0]

    assert_like_eager(differentiable(model, leaf(3, 2, 4)), model, leaf(3, 2, 4))


def test_what_cannot_have_gradients(tmp_path):
    (path := tmp_path / "model.mlir").write_text(torchloom.lower(torch.sin, randn(2), to="torch"))
    with pytest.raises(torchloom.CompileError, match="gradients=True needs a module"):
        differentiable(path)
    with pytest.raises(torchloom.CompileError, match="among the model's results"):
        differentiable(torch.argmax, leaf(3))
    with pytest.raises(torchloom.CompileError, match="among the model's arguments"):
        differentiable(lambda x: x / 2, integers(3))
    with pytest.raises(torchloom.CompileError, match=r"gradient of torch\.cond is not supported"):
        differentiable(lambda x: torch.cond(x.sum() > 0, torch.sin, torch.cos, (x,)), leaf(3))


def test_saved_programs_keep_their_gradients(tmp_path):
    x, target = leaf(1, 2, 4, 5), leaf(1, 2, 7, 9)
    loser().save(path := tmp_path / "loss.loom")
    assert_like_eager(pickle.loads(pickle.dumps(loser())), loss, x, target.detach())
    assert_like_eager(torchloom.load(path, backend="interpreter"), loss, x, target)
    script = f"""
import sys, numpy, torchloom
program = torchloom.load({str(path)!r})
x, target = numpy.ones((1, 2, 4, 5), "f"), numpy.zeros((1, 2, 7, 9), "f")
assert abs(program(x, target) - 1) < 1e-6 and "torch" not in sys.modules
import torch
program(x := torch.tensor(x, requires_grad=True), target).backward()
assert abs(x.grad.sum() - 2) < 1e-5 and "xdsl" not in sys.modules
"""
    subprocess.run([sys.executable, "-c", script], check=True)


def test_a_file_holds_each_weight_once(tmp_path):
    model = torch.nn.Sequential(torch.nn.Linear(200, 200), torch.nn.Tanh()).requires_grad_(False)
    differentiable(model, x := leaf(4, 200)).save(path := tmp_path / "layer.loom")
    assert path.stat().st_size < 1.5 * model[0].weight.nbytes
    assert_like_eager(torchloom.load(path), model, x)


def test_a_plain_program_names_the_option():
    program = torchloom.compile(torch.sin, randn(2), backend="interpreter")
    with pytest.warns(UserWarning, match="compile with gradients=True"):
        program(leaf(2))


def is_tracking():
    return torch.is_grad_enabled()


@pytest.mark.parametrize(
    "model",
    [
        lambda x: x.sin() if x.requires_grad else x.round(),
        lambda x: x * (2 if is_tracking() else 3),
        lambda x: x.sin() if getattr(x, "requires_grad", False) else x.cos(),
    ],
)
def test_a_model_that_computes_otherwise_under_autograd_is_refused(model):
    with pytest.raises(torchloom.CompileError, match="depends on requires_grad"):
        differentiable(model, leaf(4, 8))


@pytest.mark.filterwarnings("ignore:The tensor attribute")
def test_a_model_may_fill_a_cache_and_name_requires_grad():
    class Shifted(torch.nn.Module):
        ramp = None

        def forward(self, x):
            if self.ramp is None:
                self.ramp = torch.linspace(0, 1, 8)
                self.ramp.requires_grad = False
            return (x + self.ramp).sin()

    assert_like_eager(differentiable(Shifted(), leaf(4, 8)), Shifted(), leaf(4, 8))


def test_a_model_may_take_an_idle_view_only_for_autograd():
    def model(x):
        return (x.expand(4, -1) if x.requires_grad else x).sin()

    assert_like_eager(differentiable(model, leaf(4, 8)), model, leaf(4, 8))
    with pytest.raises(torchloom.CompileError, match="depends on requires_grad"):
        differentiable(model, leaf(1, 8))


def test_dynamo_does_not_trace_a_backward_pass_that_a_compiled_step_runs():
    def step(x):
        program(x).backward(x.detach())

    x = leaf(4, 8)
    program = differentiable(torch.sin, x)
    with mock.patch("torch._dynamo.convert_frame._compile", wraps=convert_frame._compile) as traces:
        torch.compile(step, backend="eager")(x)
    assert {call.args[0].co_filename for call in traces.call_args_list} == {__file__}
    assert_same(x.grad, (x.cos() * x).detach())


def test_a_model_may_ask_whether_it_needs_a_hook_or_a_checkpoint():
    def wave(y):
        return y.sin()

    def model(x):
        y = F.avg_pool2d(x, 2)
        if y.requires_grad:
            y.register_hook(lambda gradient: gradient * 3)
        return checkpoint(wave, y, use_reentrant=False) if y.requires_grad else wave(y.detach())

    program = differentiable(model, leaf(1, 2, 6, 8), dynamic_shapes=(ANY_SIZE,))
    assert_like_eager(program, model, leaf(1, 2, 9, 14))


@pytest.mark.parametrize(
    "after", [torch.sgn, lambda y: F.embedding(torch.tensor([2, 0, 2]), y, sparse=True)]
)
def test_an_incoming_gradient_may_be_sparse_or_have_no_memory(after):
    program = differentiable(torch.neg, x := leaf(4, 8))
    [ours], [theirs] = (torch.autograd.grad(after(f(x)).sum(), x) for f in (program, torch.neg))
    assert_same(ours, theirs.to_dense() + torch.zeros(4, 8))


def test_a_module_with_checkpoints():
    model = DenseNet(2, (2,), 4, num_classes=3, memory_efficient=True).eval().requires_grad_(False)
    assert_like_eager(differentiable(model, leaf(1, 3, 16, 16)), model, leaf(1, 3, 16, 16))


def test_a_loss_on_spectra():
    def loss(x, target):
        return (torch.fft.rfft2(x) - torch.fft.rfft2(target)).abs().mean()

    x, target = leaf(2, 6, 8), randn(2, 6, 8, seed=1)
    target[1] = x[1].detach()  # A difference of zero has a gradient of zero.
    assert_like_eager(differentiable(loss, x, target), loss, x, target)


def test_a_straight_through_estimator_by_data():
    def rounded(x):
        return (x.round() - x).data + x

    assert_like_eager(differentiable(rounded, leaf(4, 8)), rounded, leaf(4, 8))


def test_a_float32_island_under_autocast_has_float32_gradients():
    def island(x, weight):
        with torch.autocast("cpu", enabled=False):
            return x @ weight

    inputs = leaf(8, 16), leaf(16, 16, seed=1)
    with torch.autocast("cpu"):
        program = differentiable(island, *inputs)
    assert_like_eager(program, island, *inputs)
