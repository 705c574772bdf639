"""Training under `torch.compile`: first and second derivatives, state and autocast."""

import gc
import weakref
from copy import deepcopy
from functools import partial

import pytest
import torch
import torch.nn.functional as F
from harness import assert_same, randn
from torch import nn

pytestmark = pytest.mark.usefixtures("calls")
compiled = partial(torch.compile, backend="torchloom")


def network():
    return nn.Sequential(
        nn.Conv2d(3, 4, 3), nn.BatchNorm2d(4), nn.ReLU(inplace=True), nn.AvgPool2d(2)
    )


def gradients(function, model, x):
    return torch.autograd.grad(function(x).square().sum(), [x, *model.parameters()])


def test_gradients_are_not_lost(calls):
    model, x = network().eval(), randn(2, 3, 8, 9).requires_grad_()
    assert_same(gradients(compiled(model), model, x), gradients(model, model, x))
    assert len(calls) == 2


def test_training_updates_the_state(calls):
    theirs, x = deepcopy(ours := network()), randn(2, 3, 8, 9).requires_grad_()
    for model in ours, theirs:
        model[0].bias = None  # Batch norm leaves only rounding errors of its gradient.
    actual = gradients(compiled(ours), ours, x)
    assert_same((actual, ours.state_dict()), (gradients(theirs, theirs, x), theirs.state_dict()))
    assert len(calls) == 2


@pytest.mark.parametrize("mode", ["nearest", "bicubic"])
def test_gradients_of_a_resize_of_any_size_with_channels_last(calls, mode):
    def resize(tokens):
        image = tokens.transpose(1, 2).unflatten(2, (3, -1))
        return F.interpolate(image, (7, 6), mode=mode, antialias=mode == "bicubic")

    ours, nothing = compiled(resize, dynamic=True), nn.Identity()
    for count in 12, 15:
        x = randn(2, count, 5).requires_grad_()
        assert_same(gradients(ours, nothing, x), gradients(resize, nothing, x))
    assert (len(calls), len(set(calls))) == (4, 2)


def test_gradients_of_attention():
    def attend(x):
        return F.scaled_dot_product_attention(x, x * 2, x)

    x, nothing = randn(1, 2, 6, 8).requires_grad_(), nn.Identity()
    assert_same(gradients(compiled(attend), nothing, x), gradients(attend, nothing, x))


def test_a_detached_result_needs_no_gradient():
    weight = torch.ones(3, requires_grad=True)
    loss, shown = compiled(lambda x: ((x * weight).sum(), (x * weight).detach()))(torch.ones(3))
    assert (loss.requires_grad, shown.numpy().tolist()) == (True, [1, 1, 1])


def test_autocast(calls):
    model, x = network().eval(), randn(2, 3, 8, 9).requires_grad_()

    def outcome(function):
        with torch.autocast("cpu"):
            with torch.no_grad():
                inferred = function(x)
            y = function(x)
        return inferred, y, torch.autograd.grad(y.float().sum(), model[1].bias)[0].bfloat16()

    assert_same(outcome(compiled(model)), outcome(model))
    assert len(calls) == 5


class StraightThrough(torch.autograd.Function):
    @staticmethod
    def forward(context, x):
        return x.round()

    @staticmethod
    def backward(context, gradient):
        return gradient


def with_state(x, state):
    with torch.no_grad():
        state.mul_(0.5).add_(x.mean())
    return (x.sin() * state.clone(),)


CURVED = {
    "resize": lambda x, _: (F.interpolate(x.sin(), scale_factor=1.5, mode="bilinear") ** 2,),
    "views": lambda x, _: ((y := x.sin())[:, 1:], y.mT, x[0], y.detach()),
    "modified input": lambda x, _: (x.mul_(3).sin(),),
    "modified state": with_state,
    "dropout": lambda x, _: (F.dropout(x.sin()) ** 2,),
    "own backward": lambda x, _: (StraightThrough.apply(x * 3) ** 3,),
}


@pytest.mark.parametrize("name", CURVED)
def test_double_backward(calls, name):
    def outcome(function):
        torch.manual_seed(0)
        x, state = randn(1, 2, 4, 5).requires_grad_(), torch.ones(5)
        for _ in range(2):  # AOTAutograd prepares for what the first backward pass is like.
            sum(y.sum() for y in function(x.cos(), state)).backward()
        inner = x.cos()
        loss = sum(y.square().sum() for y in function(inner, state)) + inner.square().sum()
        [slope] = torch.autograd.grad(loss, x, create_graph=True)
        (slope.square().sum() + loss).backward()
        return slope, x.grad, state, torch.rand(1)

    ours = compiled(CURVED[name])
    assert_same(outcome(ours), outcome(CURVED[name]))
    assert len(calls) >= 3


def test_double_backward_refuses_an_input_that_has_changed():
    x = randn(3).requires_grad_()
    y = compiled(lambda x: x.exp())(inner := x * 2)
    inner += 1
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        torch.autograd.grad(y.sum(), x, create_graph=True)


def test_a_backward_pass_frees_the_inputs():
    inner = randn(3).requires_grad_() * 2
    function = compiled(lambda x: x.exp().sum())
    function(inner)
    loss, reference = function(inner := inner + 1), weakref.ref(inner)
    del inner
    loss.backward()
    gc.collect()
    assert reference() is None
