"""`accelerate` gives eager's gradients, wherever they enter a call."""

import pytest
import torch
import torch.nn.functional as F
from harness import assert_same, integers, randn, since, tensors_of
from torch.autograd import forward_ad
from torchvision import tv_tensors
from torchvision.transforms import v2

import torchloom

IMAGE = integers(3, 160, 200)
GAIN = torch.tensor(1.5, requires_grad=True)
FIELD = randn(3, 160, 200).requires_grad_()
LAYER = torch.nn.Conv2d(3, 2, 3)
SOURCES = GAIN, FIELD, LAYER.weight


def of(*steps):
    """Runs lines of Python on a placeholder `x`. The last one is the result."""

    def function(image):
        names = globals() | {"x": image / 255, "image": image, "F": F, "tv_tensors": tv_tensors}
        exec("\n".join(steps[:-1]), names)
        return eval(steps[-1], names)

    return function


class Scaling(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, gain):
        ctx.save_for_backward(x.clone())
        ctx.mark_dirty(x)
        return x.mul_(gain)

    @staticmethod
    def backward(ctx, gradient):
        return None, (gradient * ctx.saved_tensors[0]).sum()


class Passing(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, gain):
        return x

    @staticmethod
    def backward(ctx, gradient):
        return None, gradient.sum()


OPERANDS = [
    *("x * FIELD", "FIELD - x", "x.add(x, alpha=2) / GAIN", "x ** GAIN", "x.clamp(max=GAIN / 3)"),
    *("x.lerp(FIELD, 0.5)", "x.lerp(x.flip(1), GAIN)", "torch.where(x > 0.5, x, GAIN)"),
    *("x.masked_fill(x > 0.5, GAIN)", "torch.cat([x, FIELD])", "torch.stack([FIELD, x])"),
    *("x.maximum(FIELD)", "x @ FIELD[0].T", "LAYER(x)", "F.conv2d(x, LAYER.weight)"),
    *("F.grid_sample(x[None], FIELD[None, ..., :2])", "FIELD.flatten()[image.long()]"),
    *(
        "FIELD.to(x).type_as(x).expand_as(x)",
        "FIELD.double().flip(2).clone()",
        "FIELD.mean((1, 2))",
    ),
    *("F.pad(FIELD, (1, 2, 3, 4))", "F.interpolate(FIELD[None], (90, 90), mode='bicubic')"),
    *("x.new_zeros(3, 160, 200) + GAIN", "torch.as_tensor(FIELD, dtype=torch.float64) + x"),
    *(
        "v2.functional.normalize(FIELD, [0.5], [0.2])",
        "v2.functional.adjust_saturation(FIELD.sigmoid(), 2)",
    ),
    *("v2.functional.normalize(x, GAIN[None], GAIN[None])", "v2.functional.rotate(FIELD, 20)"),
    "v2.Resize(100)(tv_tensors.Image(x * GAIN))",
]
WRITES = [
    *("x.add_(FIELD)", "x.copy_(FIELD)", "x.fill_(GAIN)", "x[:, 2:9] = FIELD[:, :7]"),
    *("x[x > 0.5] = GAIN", "x.masked_fill_(x > 0.5, GAIN)", "x[1].mul_(GAIN)", "x.mT.sub_(GAIN)"),
    *(
        "x.detach().mul_(GAIN)",
        "x.data.mul_(GAIN)",
        "Scaling.apply(x, GAIN)",
        "x = Passing.apply(x, GAIN)",
    ),
    "with torch.no_grad(): x.mul_(GAIN)",
    "tv_tensors.wrap(x, like=tv_tensors.Image(image)).mul_(GAIN)",
]
CASES = {
    **{text: of(text) for text in OPERANDS},
    **{text: of(text, "x, x * 2") for text in WRITES},
    "a view": of("view = x[1]", "x.mul_(GAIN)", "view"),
    "views without their base": of("a, b = x[:2], x[1:]", "del x", "a.mul_(GAIN)", "a, b"),
    "a detached alias": of("alias = x.detach()", "x.mul_(GAIN)", "x, alias, alias * 2"),
    "a view of a detached alias": of("y = x.detach()", "z = y[0]", "y.mul_(GAIN)", "x, y, z"),
    "computed under no_grad": of(
        "view = x[1]", "with torch.no_grad(): x.numpy()", "x.mul_(GAIN)", "view"
    ),
    "computed in inference mode": of(
        "view = x[1]", "with torch.inference_mode(): x.numpy()", "view.mul_(GAIN)", "x"
    ),
    "a small tensor": of("small = GAIN * torch.ones(3)", "small += x.mean((1, 2))", "small"),
    "a write over a gradient": of("y = FIELD * 2", "y[0] = x[0]", "y"),
}


def outcome(results, sources):
    results = [y.as_subclass(torch.Tensor) for y in tensors_of(results)]
    total = sum((y * randn(*y.shape)).sum() for y in results if y.requires_grad)
    gradients = total and torch.autograd.grad(total, sources, allow_unused=True)
    return [(y.detach(), y.requires_grad) for y in results], gradients


@pytest.mark.parametrize("name", CASES)
def test_gradients(name):
    functions = torchloom.accelerate(CASES[name]), CASES[name]
    assert_same(*(outcome(f(IMAGE), SOURCES) for f in functions))


@since("2.14", "PyTorch refuses to mark a placeholder's view as dirty")
def test_a_function_that_writes_to_a_view():
    function = of("Scaling.apply(x[1], GAIN)", "x")
    assert_same(*(outcome(f(IMAGE), SOURCES) for f in (torchloom.accelerate(function), function)))


@pytest.mark.parametrize(
    "transform",
    [
        v2.Compose([v2.Resize(100), v2.RandomHorizontalFlip(1), v2.Normalize([0.5], [0.2])]),
        torch.nn.Sequential(LAYER, torch.nn.AvgPool2d(2)),
    ],
)
def test_arguments_and_parameters(transform):
    for x in (FIELD, FIELD.detach()):
        assert_same(*(outcome(f(x), SOURCES) for f in (torchloom.accelerate(transform), transform)))


@pytest.mark.parametrize(
    "making",
    [
        *("x.requires_grad_()", "x.requires_grad = True", "torch.Tensor.requires_grad_(x)"),
        *(
            "x = torch.nn.Parameter(x)",
            "x = x[1].requires_grad_()",
            "x = x.detach().requires_grad_()",
        ),
        "x = tv_tensors.Image(x, requires_grad=True)",
        "x = torch.zeros_like(x, requires_grad=True)",
    ],
)
def test_a_placeholder_becomes_a_leaf(making):
    function = of(making, "x, x.flip(-1).square() + x")
    outcomes = (f(IMAGE) for f in (torchloom.accelerate(function), function))
    assert_same(*((x.is_leaf, outcome(y, [x])) for x, y in outcomes))


def test_forward_mode():
    def doubled(x):
        return x.flip(2) * 2

    def within(image):
        x = image / 255
        with forward_ad.dual_level():
            return tuple(forward_ad.unpack_dual(doubled(forward_ad.make_dual(x, x + 1)) * x))

    assert_same(torchloom.accelerate(within)(IMAGE), within(IMAGE))
    x, fast = FIELD.detach(), torchloom.accelerate(doubled)
    with forward_ad.dual_level():
        tangent = forward_ad.unpack_dual(fast(forward_ad.make_dual(x, x))).tangent
    assert_same(tangent, doubled(x))
    assert_same(*(torch.func.jvp(f, (x,), (x,)) for f in (fast, doubled)))
    assert_same(*(torch.func.vjp(f, x)[1](x) for f in (fast, doubled)))
