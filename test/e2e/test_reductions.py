import math

import pytest
import torch
import torch.nn.functional as F
from harness import ANY_SIZE, case, channels_last, checked, integers, randn, with_holes
from torch import nn

import torchloom

aten = torch.ops.aten
X = randn(3, 5, 19)
TIES = integers(4, 19, high=3)
NANS = with_holes(TIES.float()).index_fill(1, torch.tensor([3, 7]), math.nan).tril(4)
MASKED = torch.cat([with_holes(randn(4, 11)), torch.full((1, 11), -math.inf)])


def totals(x):
    return x.sum(), x.sum(1), x.sum((0, -1), keepdim=True), x.prod(0), x.cumsum(-1), x.cumprod(0)


def extremes(x):
    positions = x.argmax(), x.argmax(0), x.argmin(-1, keepdim=True)
    return *positions, *x.max(1), *x.min(0), x.max(0)[0], x.amin((0, 1)), x.max()


def spreads(x):
    return x.mean(), x.mean((0, 2)), x.var(), x.std(1, False), *torch.var_mean(x, 2, correction=3)


def softmaxes(x):
    return x.softmax(-1), x.softmax(0), x.log_softmax(1), x.logsumexp(1)


def at_any_size(function, *sizes):
    others = [(randn(2, 4, *size),) for size in sizes or ((2, 2), (5, 33))]
    return case(function, randn(2, 4, 8, 12), dynamic=(ANY_SIZE,), also=others)


REDUCTIONS = {
    "totals": case(totals, X),
    "totals_of_bytes": case(totals, integers(3, 5, 19)),
    "totals_of_halves": case(totals, X.half()),
    "totals_of_bools": case(lambda x: (x.sum(1), x.sum(0, dtype=torch.float32), x.prod()), X > 0),
    "any_size_across_a_batch": case(
        lambda x: x.mean((0, 2, 3)),
        randn(4, 3, 8, 9),
        dynamic=(ANY_SIZE,),
        also=[(randn(4, 3, 50, 47),), (randn(4, 3, 2, 3),)],
    ),
    "long_sum": case(lambda x: (x.sum(), x.var(0)), randn(10**6) + 100, backends=["native"]),
    "empty": case(lambda x: (x.sum(1), x.prod(1), x.mean(1), x.all(), x.amax(0)), randn(2, 0)),
    "scalar": case(lambda x: (x.sum(0), x.argmax(), x.cumsum(0), x.softmax(0), x.var()), randn()),
    "extremes": case(extremes, X[0].bfloat16(), exact=True),
    "first_tie": case(extremes, TIES),
    "first_nan": case(extremes, NANS, exact=True),
    "truth": case(lambda x: (x.any(), x.all(0), (x > 1).any(1), x.float().all((0, 1))), TIES),
    "spreads": case(spreads, X),
    "norms": case(lambda x: [x.norm(p, 1) for p in (0, 1, 2, 2.5, -1, math.inf, -math.inf)], X),
    "distances": case(lambda x: (torch.cdist(x, x[0]), torch.cdist(x, -x, 1)), X),
    "distances_between_rows": case(
        lambda x: (F.pdist(x), F.pdist(x, 1), F.pdist(x[:1])), randn(7, 5)
    ),
    "softmax": case(softmaxes, 30 * X),
    "softmax_widens": case(lambda x: (x.softmax(1), x.softmax(1, torch.float64)), X.half()),
    "softmax_masked": case(lambda x: (*softmaxes(x), aten._safe_softmax(x, 1)), MASKED),
    "dynamic": at_any_size(lambda x: (*spreads(x), x.argmax(), *x.max(2), x.softmax(3))),
    "dynamic_cumsum": at_any_size(lambda x: x.cumsum(3), (3, 2), (2, 4200)),
    "long_cumsum": case(
        lambda x: x.cumsum(0),
        randn(99),
        dynamic=({0: torch.export.Dim.DYNAMIC},),
        also=[(randn(10**6),)],
        backends=["native"],
    ),
}


def trained(layer):
    for n, tensor in enumerate(t for t in layer.state_dict().values() if t.is_floating_point()):
        tensor.copy_(randn(*tensor.shape, seed=n).abs() + 0.1)
    return layer.eval()


IMAGE = randn(2, 6, 5, 11) + 3
WEIGHT = randn(6)

NORMS = {
    "batch": case(trained(nn.BatchNorm2d(6)), IMAGE),
    "batch_mixed": case(trained(nn.BatchNorm2d(6)), channels_last(IMAGE).bfloat16()),
    "batch_statistics": case(trained(nn.BatchNorm1d(6, track_running_stats=False)), randn(9, 6)),
    "group": case(trained(nn.GroupNorm(2, 6)), IMAGE),
    "group_half": case(trained(nn.GroupNorm(3, 6)).half(), IMAGE.half()),
    "group_flat": case(nn.GroupNorm(2, 12, affine=False), randn(3, 12)),
    "instance": case(trained(nn.InstanceNorm2d(6, affine=True)), IMAGE),
    "instance_tracked": case(trained(nn.InstanceNorm2d(6, track_running_stats=True)), IMAGE),
    "layer": case(trained(nn.LayerNorm((5, 11))), IMAGE),
    "rms": case(trained(nn.RMSNorm(11)), IMAGE),
    "rms_default_eps": case(lambda x: F.rms_norm(x, [11]), (IMAGE / 1000).bfloat16()),
    "with_statistics": case(
        lambda x, w: (
            aten.native_layer_norm(x, [11], None, None, 1e-5),
            aten.native_group_norm(x, w, None, 2, 6, 55, 3, 1e-5),
            aten._native_batch_norm_legit.no_stats(x, None, w, True, 0.1, 1e-5),
            aten._native_batch_norm_legit_no_training(x, w, w, w, w * w, 0.1, 1e-5),
        ),
        IMAGE,
        WEIGHT,
    ),
    "group_keeps_channels_last": case(
        lambda x: F.group_norm(x, 2), channels_last(randn(2, 6, 5, 7))
    ),
    "dynamic": at_any_size(lambda x: (F.group_norm(x, 2), F.layer_norm(x, x.shape[2:]))),
}

test_reductions = checked(REDUCTIONS)
test_norms = checked(NORMS)


@pytest.mark.parametrize("layer", [nn.BatchNorm2d, nn.InstanceNorm2d])
def test_updating_running_statistics_is_refused(layer):
    with pytest.raises(torchloom.CompileError, match=r"(?s)training mode.*\.eval\(\)"):
        torchloom.compile(layer(6, track_running_stats=True), (IMAGE,))
