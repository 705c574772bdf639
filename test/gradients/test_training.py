"""A training step under `torch.compile`: what is saved, what runs where, and what it all gives."""

import itertools
from contextlib import contextmanager
from copy import deepcopy
from functools import partial
from unittest import mock

import pytest
import timm
import torch
import torch.nn.functional as F
import torchvision
from gradient_workloads import UNet, segmentation_loss
from harness import assert_same, randn
from timing import peak_torch_bytes
from torch import nn
from torch.utils.checkpoint import checkpoint

pytestmark = pytest.mark.usefixtures("calls")
compiled = partial(torch.compile, backend="torchloom")


def leaf(*shape):
    return randn(*shape).requires_grad_()


def block(channels=4, groups=1):
    convolution = nn.Conv2d(channels, channels, 3, padding=1, groups=groups, bias=False)
    return nn.Sequential(convolution, nn.BatchNorm2d(channels), nn.ReLU(inplace=True))


def step(model, *inputs, wrap=lambda model: model):
    """The result, the gradients, the state and the generator's, after a step of a copy."""
    torch.manual_seed(1)
    model = deepcopy(model) if isinstance(model, nn.Module) else model
    parameters = list(model.parameters()) if isinstance(model, nn.Module) else []
    y = wrap(model)(*inputs)
    wanted = [x for x in (*inputs, *parameters) if x.requires_grad]
    gradients = torch.autograd.grad(y, wanted, torch.rand_like(y))
    return y, gradients, list(model.buffers()) if parameters else [], torch.get_rng_state()


def assert_trains_as_eager(model, *inputs, **options):
    assert_same(step(model, *inputs, wrap=compiled), step(model, *inputs), **options)


def saved_by(function, *inputs):
    saved = []
    with torch.autograd.graph.saved_tensors_hooks(lambda x: saved.append(x) or x, lambda x: x):
        function(*inputs)
    return saved


GRADIENTS = {
    "dense": lambda: randn(2, 8, 40, 48),
    "channels last": lambda: randn(2, 40, 48, 8).permute(0, 3, 1, 2),
    "transposed": lambda: randn(2, 8, 48, 40).mT,
    "sliced": lambda: randn(2, 11, 40, 48)[:, 2:10],
    "of a sum": lambda: randn(1).expand(2, 8, 40, 48),
    "of a mean over pixels": lambda: randn(2, 8, 1, 1).expand(2, 8, 40, 48),
}


@pytest.mark.parametrize("name", GRADIENTS)
def test_an_incoming_gradient_is_read_in_place(calls, name):
    def pool(x):
        return F.interpolate(x, scale_factor=4.0).tanh()

    x, gradient, ours = leaf(2, 8, 10, 12), GRADIENTS[name](), compiled(pool)
    actual, expected = (torch.autograd.grad(f(x), x, gradient) for f in (ours, pool))
    assert_same(actual, expected, layout=False)
    scaled = compiled(lambda x: F.interpolate(x, scale_factor=4.0))
    torch.autograd.grad(scaled(x), x, gradient)
    y = scaled(x)
    assert peak_torch_bytes(lambda: torch.autograd.grad(y, x, gradient)) < y.nbytes / 2
    assert len(set(calls)) == 4


def test_small_gradients_of_any_strides_share_a_program(calls):
    x, ours = leaf(6, 6), compiled(lambda x: x.sin())
    for gradient in randn(1).expand(6, 6), randn(6, 6), randn(6, 6).mT, randn(6, 12)[:, ::2]:
        assert_same(torch.autograd.grad(ours(x), x, gradient)[0], (x.cos() * gradient).detach())
    assert len(set(calls)) == 2


def test_an_expanded_gradient_of_any_size(calls):
    ours = compiled(lambda x: F.avg_pool2d(x, 2).sin(), dynamic=True)
    for x in leaf(2, 3, 120, 130), leaf(3, 3, 140, 102):
        expected = torch.autograd.grad(F.avg_pool2d(x, 2).sin().sum(), x)
        assert_same(torch.autograd.grad(ours(x).sum(), x), expected)
    assert len(set(calls)) == 2


def test_an_op_of_pytorchs_gets_a_gradient_as_it_was_traced():
    def windows(x):
        return x.as_strided((3, 4), (2, 1)).sin().view(2, 6)

    x, ours = leaf(8), compiled(windows)
    with pytest.warns(UserWarning, match="lies in its storage"):
        for gradient in randn(6, 2).mT, randn(1).expand(2, 6):
            assert_same(*(torch.autograd.grad(f(x), x, gradient) for f in (ours, windows)))


def test_a_loss_saves_no_resized_scores():
    inputs = leaf(2, 19, 8, 8), torch.randint(19, (2, 32, 32))
    assert_trains_as_eager(segmentation_loss, *inputs)
    assert max(x.numel() for x in saved_by(compiled(segmentation_loss), *inputs)) < 2 * 2 * 32 * 32


def test_a_max_pool_saves_only_small_indices_and_a_mask():
    def pool(x):
        return F.max_pool2d(x.relu(), 3, 2, 1)

    x = randn(2, 3, 16, 16).round()  # with ties, and zeros
    x[0, 0, 3, 3], x[1, 1, :8] = torch.nan, -1
    assert_trains_as_eager(pool, x.requires_grad_())
    saved = {(x.dtype, x.shape[-1]) for x in saved_by(compiled(pool), x)}
    assert saved == {(torch.bool, 8), (torch.int16, 8)}


def test_a_layer_saves_one_image_and_equal_layers_share_programs(calls):
    model, x = nn.Sequential(*(block() for _ in range(5))), randn(2, 4, 9, 8)
    assert_trains_as_eager(model, x, tolerance=1e-4)
    assert (len(calls), len(set(calls))) == (10, 4)
    # The last ReLU's result is the caller's, and the input is the first convolution's.
    assert sum(y.shape == x.shape for y in saved_by(compiled(model), x)) == 5 + 1


@pytest.mark.parametrize("layout", [torch.contiguous_format, torch.channels_last])
@pytest.mark.parametrize("has_weights", [True, False])
@pytest.mark.parametrize("norm", [partial(nn.GroupNorm, 2, 8), partial(nn.LayerNorm, 12)])
def test_a_norm_with_an_activation_saves_only_its_input(norm, has_weights, layout):
    model = nn.Sequential(norm(1e-3, has_weights), nn.SiLU())
    for parameter in model.parameters():
        nn.init.normal_(parameter)
    x = randn(3, 8, 5, 12).to(memory_format=layout).requires_grad_()
    assert_trains_as_eager(model, x)
    assert sum(y.numel() == x.numel() for y in saved_by(compiled(model), x)) == 1


@pytest.mark.parametrize("function", [lambda x: (x * 2).exp() + 1, lambda x: (x + 1).sin() * 2])
def test_what_eager_does_not_save_may_be_modified(function):
    def gradient(function):
        y = function(inner := x * 3)
        inner.zero_(), y.mul_(2)
        return torch.autograd.grad(y.sum(), x)

    x = leaf(5)
    assert_same(gradient(compiled(function)), gradient(function))


def test_a_value_that_is_compared_with_its_maximum_is_saved():
    def peak(x):
        return F.interpolate(x, scale_factor=3, mode="bicubic").amax((2, 3))

    assert_trains_as_eager(peak, x := leaf(2, 3, 5, 6))
    assert (2, 3, 15, 18) in [y.shape for y in saved_by(compiled(peak), x)]


@pytest.mark.parametrize("layout", [torch.contiguous_format, torch.channels_last])
def test_dropout_draws_eagers_masks_and_ends_no_program(calls, layout):
    def function(x):
        return F.dropout(F.dropout(x.sin(), 0.3).tanh() + torch.rand(5), 0.6).exp()

    assert_trains_as_eager(function, randn(2, 3, 4, 5).to(memory_format=layout).requires_grad_())
    assert len(calls) == 2


def test_weight_gradients_do_not_cut_a_run_of_depthwise_layers(calls):
    first, second = (nn.Conv2d(4, 4, 3, groups=4) for _ in range(2))
    assert_trains_as_eager(nn.Sequential(first, nn.Tanh(), second), leaf(2, 4, 9, 8))
    assert len(calls) == 2


def test_images_around_convolutions_leave_in_eagers_layout():
    class Branches(nn.Module):
        def __init__(self):
            super().__init__()
            self.first, self.second = block(), nn.ConvTranspose2d(4, 4, 2, 2)

        def forward(self, x):
            y = self.second(features := self.first(x))
            return y + torch.rand_like(y) * F.interpolate(features, scale_factor=2).view(y.shape)

    assert_trains_as_eager(Branches(), leaf(2, 4, 9, 8), tolerance=1e-4)


def test_a_graph_can_be_retained():
    model, x = nn.Sequential(block(), nn.Dropout(), nn.MaxPool2d(2)), leaf(2, 4, 8, 8)
    loss = compiled(model)(x).square().sum()
    first = torch.autograd.grad(loss, x, retain_graph=True)
    assert_same(torch.autograd.grad(loss, x), first, exact=True)
    with pytest.raises(RuntimeError, match="a second time"):
        torch.autograd.grad(loss, x)


class Checkpointed(nn.Module):
    def __init__(self, *layers):
        super().__init__()
        self.layers = nn.Sequential(*layers)

    def forward(self, x):
        return checkpoint(self.layers, x, use_reentrant=False).sin()


def test_a_checkpoint_saves_nothing_within_it():
    model = Checkpointed(nn.Conv2d(4, 6, 3), nn.GELU(), nn.Dropout(), nn.Conv2d(6, 4, 3))
    assert_trains_as_eager(model, x := leaf(2, 4, 9, 8))
    assert (2, 6, 7, 6) not in [y.shape for y in saved_by(compiled(model), x)]


def test_a_checkpoint_with_batch_norm():
    model, x = Checkpointed(block(), block()), leaf(2, 4, 9, 8)
    ours, eagers = step(model, x, wrap=compiled), step(model, x)
    assert_same(ours[:2], eagers[:2], tolerance=1e-4)
    # Eager's second run of the layers updates their statistics again. A compiled one does not.
    assert_same(ours[2], step(model.layers, x)[2])


def test_a_network_of_any_size(calls):
    model = nn.Sequential(block(), nn.MaxPool2d(2), nn.Dropout(), nn.Conv2d(4, 3, 1))
    for x in leaf(2, 4, 12, 16), leaf(5, 4, 70, 50):
        ours = step(model, x, wrap=partial(compiled, dynamic=True))
        assert_same(ours, step(model, x), tolerance=1e-4)
    assert calls[: len(calls) // 2] == calls[len(calls) // 2 :]


NORMS = nn.BatchNorm2d(4), nn.GroupNorm(2, 4), nn.LayerNorm(6), nn.InstanceNorm2d(4)


@pytest.mark.parametrize("norm", NORMS, ids=lambda norm: type(norm).__name__)
def test_autocast_with_a_norm(norm):
    def under_autocast(model):
        return torch.autocast("cpu")(model.__call__)

    model, x = nn.Sequential(nn.Conv2d(3, 4, 3, bias=False), norm, nn.SiLU()), leaf(2, 3, 9, 8)
    ours = step(model, x, wrap=lambda model: under_autocast(compiled(model)))
    assert_same(ours, step(model, x, wrap=under_autocast), tolerance=2**-6)


@contextmanager
def deterministic_on(threads):
    before = torch.get_num_threads()
    torch.use_deterministic_algorithms(True), torch.set_num_threads(threads)
    try:  # A program would take no more threads than there are cores.
        with mock.patch("torchloom.runtime.native.default_threads", return_value=threads):
            yield
    finally:
        torch.use_deterministic_algorithms(False), torch.set_num_threads(before)


def test_the_same_bits_for_any_number_of_threads():
    inputs, outcomes = (leaf(2, 5, 40, 40), torch.randint(5, (2, 150, 150))), []
    for threads in 1, 2, 3:
        with deterministic_on(threads):
            outcomes.append(step(segmentation_loss, *inputs, wrap=compiled))
    assert_same(outcomes[0], step(segmentation_loss, *inputs))
    assert_same(outcomes[1:], outcomes[:1] * 2, exact=True)


class Residual(nn.Sequential):
    def forward(self, x):
        return (x + super().forward(x)).relu()


DEEP = {
    "residual": lambda: nn.Sequential(*(Residual(block(8), block(8)) for _ in range(6))),
    "depthwise": lambda: nn.Sequential(*(block(8, groups=8) for _ in range(8))),
    "linear": lambda: nn.Sequential(*(Residual(nn.Linear(64, 64), nn.GELU()) for _ in range(12))),
}


@pytest.mark.parametrize("name", DEEP)
def test_a_deep_network_needs_no_more_memory_than_in_eager(name):
    def peak(function):
        function(x).sum().backward()
        model.zero_grad()
        return peak_torch_bytes(lambda: function(x).sum().backward())

    model, x = DEEP[name](), randn(4, 8, 64, 64)
    assert peak(compiled(model)) < peak(model)


def test_a_classifiers_weights_are_not_copied():
    model, x = nn.Sequential(nn.Linear(576, 1024), nn.ReLU(), nn.Linear(1024, 1000)), leaf(4, 576)
    assert_trains_as_eager(model, x)
    ours = compiled(model)
    torch.autograd.grad(ours(x).sum(), x)
    peak = peak_torch_bytes(lambda: torch.autograd.grad(ours(x).sum(), x))
    assert peak < 1.1 * sum(weight.nbytes for weight in model.parameters())  # their gradients


def test_programs_keep_no_memory_between_steps(calls):
    compiled(segmentation_loss)(leaf(1, 19, 64, 64), torch.randint(19, (1, 256, 256))).backward()
    executables = [program._executable for program in calls]
    assert [x.memory for executable in executables for x in executable._idle] == [{}, {}]


OTHERS_MODELS = {
    "mobilenet": lambda: torchvision.models.mobilenet_v3_small().features[:3],
    "vit": lambda: timm.create_model(
        "vit_tiny_patch16_224", img_size=32, depth=2, drop_rate=0.1, drop_path_rate=0.5
    ),
}


@pytest.mark.parametrize("name", OTHERS_MODELS)
def test_a_library_model_trains_as_in_eager(name):
    def flat(y, gradients, *others):
        """A bias before a batch norm has only rounding errors for a gradient."""
        return y, torch.cat([x.flatten() for x in gradients]), others

    torch.manual_seed(0)
    model, x = OTHERS_MODELS[name](), randn(4, 3, 32, 32)
    for norm in (layer for layer in model.modules() if isinstance(layer, nn.BatchNorm2d)):
        nn.init.normal_(norm.bias)  # With zeros, the next layer's mean is only rounding errors.
    assert_same(flat(*step(model, x, wrap=compiled)), flat(*step(model, x)), tolerance=1e-4)


def test_a_unet_follows_eagers_loss_curve():
    def losses(model, function):
        optimizer = torch.optim.SGD(model.parameters(), 0.02, momentum=0.9)
        for images in itertools.islice(itertools.cycle(batches), 50):
            (loss := function(images, F.avg_pool2d(images, 3, 1, 1).argmax(1))).backward()
            optimizer.step(), optimizer.zero_grad()
            yield loss.item()

    batches = torch.randn(5, 4, 3, 16, 16).unbind()
    theirs = deepcopy(ours := UNet((8, 16, 32), classes=3))
    actual, expected = list(losses(ours, compiled(ours))), list(losses(theirs, theirs))
    # Rounding errors grow from step to step, as a ReLU or a pool decides otherwise.
    assert actual[:3] == pytest.approx(expected[:3], rel=1e-5)
    assert actual == pytest.approx(expected, rel=2e-2)
    assert actual[-1] < actual[0] / 2


def test_two_leaves_never_share_the_memory_of_their_gradients():
    def accumulated(wrap):
        flat, square = leaf(32), leaf(4, 8)
        function = wrap(lambda x, y: (x.view(4, 8) + y).tanh())
        for _ in range(3):
            function(flat, square).sum().backward()
        return flat.grad, square.grad

    assert_same(accumulated(compiled), accumulated(lambda function: function))


def test_an_unused_result_with_an_infinite_slope_gives_no_nan():
    x = torch.tensor([0.0, 1, 2], requires_grad=True)
    used, _ = compiled(lambda x: (x * 2, x.sqrt()))(x)
    used.sum().backward()
    assert_same(x.grad, torch.full((3,), 2.0))


def test_batch_norm_may_train_between_the_passes_of_an_evaluation():
    model, x = block().eval(), leaf(2, 4, 6, 6)
    expected = torch.autograd.grad(model(x).square().sum(), x)
    evaluated = (ours := compiled(model))(x)
    ours.train()(x)
    assert_same(torch.autograd.grad(evaluated.square().sum(), x), expected)


@pytest.mark.parametrize(
    "after", [torch.sgn, lambda y: F.embedding(torch.tensor([2, 0, 2]), y, sparse=True)]
)
def test_an_incoming_gradient_may_be_sparse_or_have_no_memory(after):
    x = leaf(4, 8)
    [ours] = torch.autograd.grad(after(compiled(lambda x: -x)(x)).sum(), x)
    [theirs] = torch.autograd.grad(after(-x).sum(), x)
    assert_same(ours, theirs.to_dense() + torch.zeros(4, 8))


@pytest.mark.filterwarnings("error:torchloom")
@pytest.mark.parametrize("layout", [torch.contiguous_format, torch.channels_last])
def test_a_write_through_a_view_is_compiled_in_both_passes(layout):
    def partly_squashed(x):
        y = x * 2
        y[:, :2] = y[:, :2].sigmoid()
        return y.tanh()

    x = randn(2, 4, 6, 8).contiguous(memory_format=layout).requires_grad_()
    assert_trains_as_eager(partly_squashed, x)


def test_a_first_backward_pass_under_autocast_leaves_no_trace():
    def layer(x, weight):
        return (x @ weight * 0.1).sin()

    inputs, ours = (leaf(8, 16), leaf(16, 16)), compiled(layer)
    loss = ours(*inputs).sum()
    with torch.autocast("cpu"):
        torch.autograd.grad(loss, inputs)
    assert_same(*(torch.autograd.grad(f(*inputs).sum(), inputs) for f in (ours, layer)))


@pytest.mark.filterwarnings("error:Dynamo detected")
def test_a_gradient_penalty_within_a_compiled_function_repeats_the_graph_in_eager(calls):
    def penalty(x):
        [slopes] = torch.autograd.grad(x.sin().square().sum(), x, create_graph=True)
        return slopes.square().sum()

    assert_trains_as_eager(penalty, leaf(4, 8))
    assert len(set(calls)) == 4  # the two passes of the code before the gradient, and after it


@pytest.mark.filterwarnings("error:torchloom")
@pytest.mark.parametrize("dim", [0, 1, 3, None])
def test_weight_norm_is_compiled(dim):
    model = nn.utils.parametrizations.weight_norm(nn.Conv2d(3, 4, 3), dim=dim)
    assert_trains_as_eager(model, leaf(2, 3, 6, 7))


@pytest.mark.filterwarnings("error:torchloom")
def test_the_range_of_labels_is_compiled():
    def scaled(x, labels):
        least, most = labels.aminmax()
        return x.sin() * (most - least)

    assert_trains_as_eager(scaled, leaf(4, 8), torch.arange(3, 9))


@pytest.mark.parametrize(
    ("layer", "shape"),
    [(nn.Conv2d(1, 2, 3), (6, 1, 40, 48)), (nn.Conv3d(4, 6, 3, (1, 2, 1), 1), (1, 4, 8, 12, 16))],
    ids=["few filters", "one volume"],
)
def test_a_convolution_that_pytorch_runs_wastefully_is_compiled(calls, layer, shape):
    assert_trains_as_eager(layer, leaf(*shape))
    assert len(calls) == 2


def test_the_gradient_of_a_maximum_is_not_stored():
    def brightest(x):
        return (x * torch.arange(16.0)[:, None, None]).max(0).values

    x, ours = leaf(128, 128), compiled(brightest)
    assert_trains_as_eager(brightest, x)
    y = ours(x)
    torch.autograd.grad(y, x, y, retain_graph=True)
    assert peak_torch_bytes(lambda: torch.autograd.grad(y, x, y)) < 8 * x.nbytes


def test_a_step_may_be_compiled_with_its_backward_pass_and_its_optimizer():
    def trained(wrap):
        def whole_step():
            optimizer.zero_grad()
            weight.sin().sum().backward()
            optimizer.step()

        optimizer = torch.optim.Adam([weight := nn.Parameter(torch.linspace(-1, 1, 8))], 0.1)
        for _ in range(2):
            wrap(whole_step)()
        return weight.detach()

    with pytest.warns(UserWarning, match="as an optimizer's step does"):
        assert_same(trained(compiled), trained(lambda function: function))
