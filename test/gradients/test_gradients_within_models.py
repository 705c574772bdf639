"""Models that take gradients themselves, in the ways that people write Grad-CAM and saliency."""

import pytest
import torch
import torch.nn.functional as F
from harness import ANY_SIZE, assert_same, case, checked, randn
from torch import nn
from torch.utils.checkpoint import checkpoint

import torchloom
from torchloom.frontend.pytorch.capture.export import capture
from torchloom.frontend.pytorch.terms import source_line

IMAGE = randn(2, 3, 10, 12)


def network():
    with torch.random.fork_rng([]):
        torch.manual_seed(0)
        features = nn.Sequential(
            nn.Conv2d(3, 4, 3), nn.BatchNorm2d(4), nn.ReLU(), nn.Conv2d(4, 4, 1)
        )
        head = nn.ReLU(), nn.MaxPool2d(2), nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(4, 5)
        return nn.Sequential(features, *head).eval()


NET = network()


def best(scores):
    return scores.gather(1, scores.argmax(1, keepdim=True)).sum()


def heat_map(activations, gradients, x):
    cam = (gradients.mean((2, 3), keepdim=True) * activations).sum(1, keepdim=True)
    return F.interpolate(cam, x.shape[2:], mode="bilinear")


class Hooked(nn.Module):
    """`watch` puts hooks on the layer, which fill `seen` with its result and its gradient."""

    def __init__(self, watch):
        super().__init__()
        self.net, self.seen = network(), {}
        watch(self.net[0], self.seen)

    @torch.enable_grad()
    def forward(self, x):
        self.net.zero_grad()
        best(self.net(x)).backward()
        result = self.seen["result"]
        return heat_map(
            result, self.seen.get("gradient", result.grad if result.retains_grad else None), x
        ).detach()


def by_retaining(layer, seen):
    def keep(module, inputs, result):
        result.retain_grad()
        seen["result"] = result

    layer.register_forward_hook(keep)


def by_tensor_hook(layer, seen):
    def keep(module, inputs, result):
        seen["result"] = result
        result.register_hook(lambda gradient: seen.update(gradient=gradient))

    layer.register_forward_hook(keep)


def by_module_hook(layer, seen):
    layer.register_forward_hook(lambda module, inputs, result: seen.update(result=result))
    layer.register_full_backward_hook(lambda module, _, given: seen.update(gradient=given[0]))


@torch.enable_grad()
def by_grad(x):
    activations = NET[0](x)
    [gradients] = torch.autograd.grad(best(NET[1:](activations)), activations)
    return heat_map(activations, gradients, x).detach()


@torch.enable_grad()
def guided(x):
    x = x.detach().requires_grad_()
    inner = NET[0](x)
    inner.register_hook(lambda gradient: gradient.clamp(min=0))
    NET[1:](inner)[:, 1].sum().backward()
    return x.grad


@torch.enable_grad()
def accumulated(x):
    x = x.clone()
    x.requires_grad = True
    y = x.sin() * x
    y.sum().backward(retain_graph=True)
    y.backward(x.detach())
    return x.grad.data


@torch.enable_grad()
def penalty(x):
    x = x.detach().requires_grad_()
    energy = F.interpolate(F.max_pool2d(x, 2), scale_factor=2, mode="bilinear").tanh().sum()
    [slope] = torch.autograd.grad(energy, x, create_graph=True)
    return torch.autograd.grad(slope.square().sum(), x)


@torch.enable_grad()
def partly_without_gradients(x):
    x = x.detach().requires_grad_()
    with torch.no_grad():
        scale = x.exp()
    return torch.autograd.grad(checkpoint(torch.sin, x * scale, use_reentrant=False).sum(), x)


@torch.enable_grad()
def attention(x):
    x = x.detach().requires_grad_()
    y = F.scaled_dot_product_attention(*[F.layer_norm(x, x.shape[-1:])] * 3)
    return torch.autograd.grad(F.gelu(y).square().sum(), x)


@torch.enable_grad()
def weights_gradient(x):
    NET.zero_grad()
    best(NET(x)).backward()
    return NET[-1].weight.grad


def energy(x):
    return (F.avg_pool2d(x, 2, ceil_mode=True).sin() * 2).sum()


def by_vjp(x):
    y, pull = torch.func.vjp(lambda x: F.max_pool2d(x, 2).exp(), x)
    return pull(y)


def once(function, **options):
    return case(function, IMAGE, backends=("native",), layout=False, **options)


ANY = {"dynamic": (ANY_SIZE,), "also": [(randn(2, 3, 15, 7),)]}
CASES = {
    "grad": once(by_grad, **ANY),
    "retain_grad": once(Hooked(by_retaining)),
    "tensor hook": once(Hooked(by_tensor_hook)),
    "module hook": once(Hooked(by_module_hook)),
    "a hook that changes the gradient": once(guided),
    "accumulated": once(accumulated, **ANY),
    "create_graph": once(penalty, **ANY),
    "no_grad and checkpoint": once(partly_without_gradients),
    "attention": once(attention),
    "a parameter's gradient": once(weights_gradient),
    "func.grad": once(torch.func.grad(energy), **ANY),
    "func.vjp": once(by_vjp),
    "func.vmap": once(torch.vmap(torch.vmap(lambda x: x.sin().cumsum(0)), 1, 2)),
    "func.vmap of grad": once(torch.func.vmap(torch.func.grad(energy))),
    "func.jvp": once(lambda x: torch.func.jvp(energy, (x,), (x.cos(),))),
}

test_models = checked(CASES)


def test_an_argument_requires_a_gradient_as_its_example_did():
    def saliency(x):
        return torch.autograd.grad(x.sin().sum(), x)[0]

    program = torchloom.compile(saliency, IMAGE.clone().requires_grad_(), backend="interpreter")
    assert_same(program(IMAGE), IMAGE.cos())
    with pytest.raises(torchloom.CompileError, match="does not require grad"):
        torchloom.compile(saliency, IMAGE)


@pytest.mark.parametrize("is_module", [False, True])
def test_compiling_leaves_the_gradients_as_they_were(is_module):
    model = Hooked(by_retaining)
    weight, bias = model.net[-1].parameters()
    weight.grad = earlier = torch.ones_like(weight)
    torchloom.lower(model if is_module else lambda x: model(x), IMAGE, to="torch")
    assert (weight.grad is earlier, bias.grad, model.seen) == (True, None, {})
    assert_same(earlier, torch.ones_like(weight))


def test_a_backward_op_has_the_line_of_its_forward_op():
    def model(x):
        y = x.requires_grad_().tanh()
        return torch.autograd.grad((y * 2).sum(), x)

    graph = capture(model, IMAGE, None).graph
    [node] = graph.find_nodes(op="call_function", target=torch.ops.aten.tanh_backward.default)
    assert source_line(node) == (__file__, model.__code__.co_firstlineno + 1)


def test_a_hook_cannot_write_to_other_tensors():
    count = torch.zeros(())

    def model(x):
        (y := x.requires_grad_().sin()).register_hook(lambda gradient: gradient * count.add_(1))
        return torch.autograd.grad(y.sum(), x)

    with pytest.raises(torchloom.CompileError, match="modifies a tensor that it refers to"):
        torchloom.compile(model, IMAGE)
    assert count == 0


def test_a_training_step_is_refused():
    def step(x):
        (loss := best(NET(x))).backward()
        return loss

    with pytest.raises(torchloom.CompileError, match=r"leaves no \.grad behind"):
        torchloom.compile(step, IMAGE)


@pytest.mark.parametrize(
    "name, function",
    {
        "torch.cond": lambda x: torch.cond(x.sum() > 0, torch.sin, torch.cos, (x,)),
        "torch.while_loop": lambda x: torch.while_loop(
            lambda y: y.sum() < 9, lambda y: (y + x,), (x.detach(),)
        )[0],
    }.items(),
)
def test_a_missing_gradient_is_refused(name, function):
    def model(x):
        return torch.autograd.grad((function(x.requires_grad_()) + x).sum(), x)

    with pytest.raises(torchloom.CompileError, match=f"the gradient of {name} is not supported"):
        torchloom.compile(model, IMAGE)
