"""The gradients of activations, norms, losses and lookups, against eager's."""

import math
from functools import partial

import pytest
import torch
import torch.nn.functional as F
from eager_faults import converted
from gradient_cases import gradient_case, vector_jacobian_product
from harness import ANY_SIZE, assert_same, case, channels_last, checked, integers, randn

import torchloom
from torchloom.frontend.pytorch.capture.export import capture

ANY = {0: torch.export.Dim.DYNAMIC, **ANY_SIZE}
KINKS = [0.0, -0.0, 0.5, -0.5, 1, -1, 3, -3, 6, 20, 21, -30, 100, -100]
# Eager's scalar code treats a NaN differently, so these fill whole vectors.
EDGES = torch.tensor([*KINKS, math.inf, -math.inf, math.nan] * 4)[:64]

ACTIVATIONS = {
    "piecewise": [F.relu, F.relu6, F.hardtanh, F.leaky_relu, F.hardswish, F.hardsigmoid],
    "shrinks": [
        lambda x: F.hardshrink(x[:16]),  # A trace follows the scalar code for a NaN.
        F.softshrink,
        partial(F.threshold, threshold=1, value=2),
    ],
    "smooth": [torch.sigmoid, torch.tanh, F.silu, F.mish, F.logsigmoid, F.softplus],
    "exponential": [F.elu, F.selu, partial(F.celu, alpha=2), lambda x: F.elu_(x * 1, 2)],
    "gelu": [F.gelu, partial(F.gelu, approximate="tanh")],
    "logit": [torch.logit, partial(torch.logit, eps=0.5), partial(torch.logit, eps=0.1)],
}


def each(functions, *inputs, **options):
    """Each function gets inputs of its own, so that its gradients are compared alone."""
    return gradient_case(
        lambda copies: [function(*own) for function, own in zip(functions, copies)],
        [[x.clone() for x in inputs] for _ in functions],
        **options,
    )


test_activations = checked(
    {
        **{name: each(functions, EDGES) for name, functions in ACTIVATIONS.items()},
        "bfloat16": each([F.gelu, F.silu, torch.tanh, F.elu], randn(64, dtype=torch.bfloat16)),
        "prelu": gradient_case(F.prelu, randn(2, 3, 9).round(), randn(3)),
        "glu": gradient_case(partial(F.glu, dim=1), randn(2, 6, 9)),
        "rrelu": case(
            lambda *tensors: [
                torch.ops.aten.rrelu_with_noise_backward(*tensors, 0.1, 0.4, is_training, False)
                for is_training in (True, False)
            ],
            *(randn(64, seed=n) for n in range(3)),
        ),
        "dropout": case(
            lambda g, mask: torch.ops.aten.native_dropout_backward(g, mask, 1.25),
            EDGES,
            randn(64) > 0,
        ),
    }
)


def batch_norm(x, weight=None, bias=None):
    return F.batch_norm(x, None, None, weight, bias, training=True)


def group_norm(x, weight=None, bias=None):
    return F.group_norm(x, 2, weight, bias)


def layer_norm(x, weight=None, bias=None):
    return F.layer_norm(x.movedim(1, -1), [6], weight, bias)


NORMS = [batch_norm, group_norm, layer_norm]
IMAGE, AFFINE = randn(2, 6, 4, 9), (randn(6), randn(6, seed=1))

test_norms = checked(
    {
        **{
            norm.__name__: gradient_case(
                norm, IMAGE, *AFFINE, dynamic=(ANY, None, None), also=[(randn(3, 6, 5, 4), *AFFINE)]
            )
            for norm in NORMS
        },
        "without_weights": each(NORMS, channels_last(IMAGE)),
        "mixed": each([batch_norm, group_norm], IMAGE.bfloat16(), *AFFINE, tolerance=2**-6),
        "empty": each([group_norm, layer_norm], IMAGE[:0], *AFFINE),
        "rows": each(NORMS, randn(7, 6), *AFFINE),
    }
)


def labels(*shape):
    return integers(*shape, high=6, dtype=torch.int64)


def with_its_value(loss):
    """The loss's value becomes part of its gradient."""
    return lambda *inputs: loss(*inputs).square()


def reductions(loss, **options):
    kinds = (partial(loss, reduction=kind, **options) for kind in ("none", "mean", "sum"))
    return list(map(with_its_value, kinds))


def dice(x, target):
    p = x.softmax(1)
    return (1 - (2 * (p * target).sum((2, 3)) + 1) / ((p + target).sum((2, 3)) + 1)).mean()


def focal(x, target):
    entropy = F.binary_cross_entropy_with_logits(x, target, reduction="none")
    return ((1 - (-entropy).exp()) ** 2 * entropy).mean()


HALVES = (randn(64) * 2).round() / 2, (randn(64, seed=1) * 2).round() / 2  # Many are at a kink.
SHARES = randn(64).clamp(0, 1), randn(64, seed=1).sigmoid()
WEIGHTS = randn(6).abs()

test_losses = checked(
    {
        "mse": each(reductions(F.mse_loss), *HALVES),
        "kinks": each(list(map(with_its_value, [F.l1_loss, F.smooth_l1_loss])), *HALVES),
        "huber": each(reductions(F.huber_loss, delta=0.5), *HALVES),
        "soft_margin": each(reductions(F.soft_margin_loss, target=HALVES[1]), HALVES[0]),
        "binary": gradient_case(
            with_its_value(lambda *x: F.binary_cross_entropy(*x, HALVES[0])), *SHARES, wrt=[0]
        ),
        "logits": gradient_case(
            with_its_value(partial(F.binary_cross_entropy_with_logits, pos_weight=SHARES[0] + 2)),
            randn(3, 64) * 30,
            SHARES[1].expand(3, 64).contiguous(),
        ),
        "half": each([F.mse_loss, F.smooth_l1_loss], *(x.half() for x in HALVES)),
        "empty": each(reductions(F.mse_loss)[::2], randn(0, 3), randn(0, 3)),
        "cross_entropy": gradient_case(
            with_its_value(partial(F.cross_entropy, weight=WEIGHTS, ignore_index=2)),
            IMAGE,
            labels(2, 4, 9),
            dynamic=(ANY, dict.fromkeys(range(3), torch.export.Dim.DYNAMIC)),
            also=[(randn(3, 6, 5, 4), labels(3, 5, 4))],
        ),
        "smoothed": gradient_case(
            partial(F.cross_entropy, label_smoothing=0.1), randn(9, 6), labels(9)
        ),
        "soft_labels": each([F.cross_entropy, dice, focal], IMAGE, IMAGE.flip(0).softmax(1)),
        "kl_div": each([partial(F.kl_div, reduction="batchmean")], randn(4, 6), randn(4, 6).exp()),
    }
)

test_lookups_and_products = checked(
    {
        "embedding": gradient_case(
            partial(F.embedding, padding_idx=1, scale_grad_by_freq=True), labels(3, 5), randn(7, 9)
        ),
        "views": each([lambda x: x[1, :, 1::2], lambda x: x.diagonal(1, 3, 1)], IMAGE),
        "convolution": gradient_case(
            partial(F.conv2d, stride=2, padding=1),
            randn(2, 3, 6, 7),
            randn(4, 3, 3, 3),
            dynamic=(ANY, None),
            also=[(randn(3, 3, 9, 4), randn(4, 3, 3, 3))],
        ),
        "wide_padding": gradient_case(partial(F.conv1d, padding=3), randn(2, 3, 7), randn(4, 3, 2)),
        "empty_batch": gradient_case(F.conv1d, randn(0, 3, 7), randn(4, 3, 2), randn(4)),
    }
)


@pytest.mark.parametrize(
    ("loss", "good", "bad", "message"),
    [
        (F.nll_loss, labels(4), labels(4) + 6, "out of range"),
        (F.nll_loss, labels(4), labels(4) - 6, "out of range"),
        (F.binary_cross_entropy, randn(4, 6).sigmoid(), randn(4, 6), "must be from 0 to 1"),
    ],
)
def test_a_bad_target_is_an_error(loss, good, bad, message):
    program = torchloom.compile(loss, (x := randn(4, 6).sigmoid(), good))
    with pytest.raises(torchloom.InputError, match=message):
        program(x, bad)


LONG = randn(4, 6, 190, 256) + 100


def norm_and_gradients(x, weight, gradient):
    return batch_norm(x, weight), vector_jacobian_product(batch_norm)(x, weight, [gradient])


@pytest.mark.parametrize("layout", [torch.Tensor.contiguous, channels_last])
@pytest.mark.parametrize(
    ("function", "inputs"),
    [
        (lambda x, y: (F.mse_loss(x, y), x.mean(), x.flatten().sum()), (LONG, LONG / 2)),
        (norm_and_gradients, (LONG - 97, AFFINE[0], LONG.flip(0) - 100)),
    ],
    ids=["means", "batch_norm"],
)
def test_long_sums_are_accurate_and_the_same_for_any_threads(function, inputs, layout):
    inputs = [layout(x) if x.ndim == 4 else x for x in inputs]
    exported = capture(function, tuple(inputs), None)
    true = function(*(x.double() for x in inputs))
    first, other = (torchloom.compile(exported, threads=n)(*inputs) for n in (1, 3))
    assert_same(first, converted(true, torch.float64, torch.float32), layout=False)
    assert_same(other, first, exact=True)


test_sums_in_parts = checked(
    {
        "dtypes": case(
            lambda x: [y.sum() for y in (x, x > 9, x.int() << 20, x.half() / 4096, x.double())],
            integers(1031, 128),
            backends=("native",),  # The interpreter would take minutes.
        ),
        "dynamic_batch": case(
            lambda x: (x.var((0, 2, 3)), x.logsumexp((0, 2, 3)), x.norm(dim=(2, 3))),
            channels_last(randn(2, 3, 250, 180)),
            dynamic=({0: torch.export.Dim.DYNAMIC},),
            also=[(channels_last(randn(3, 3, 250, 180)),)],
            backends=("native",),
        ),
    }
)
