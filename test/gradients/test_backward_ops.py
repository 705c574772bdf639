"""Backward ops that are called by name, as text holds them, with arguments that autograd varies."""

import pytest
import torch
from harness import assert_same, case, checked, integers, randn, tensors_of

import torchloom

aten = torch.ops.aten
ALL = [True] * 3


def labels(*shape, classes=5):
    return integers(*shape, high=classes, dtype=torch.int64)


def likelihood(name, reduction, weight=None):
    def both(x, target):
        options = target, weight, reduction, 2
        loss, total = getattr(aten, f"{name}_forward")(x, *options)
        return loss, total, getattr(aten, f"{name}_backward")(loss + 1, x, *options, total)

    return both


def convolution(stride, padding, dilation, transposed=False, extra=0, groups=1, wanted=ALL):
    def gradients(x, w):
        options = [stride], [padding], [dilation], transposed, [extra], groups
        y = aten.convolution(x, w, None, *options)
        results = aten.convolution_backward(y, x, w, y.shape[1:2], *options, wanted)
        return [result for result, is_wanted in zip(results, wanted) if is_wanted]

    return gradients


def batch_norm(training):
    def both(g, x, weight, mean, variance):
        y, *saved = aten._native_batch_norm_legit_functional(
            x, weight, mean, mean, variance, training, 0.1, 1e-5
        )
        options = *saved[:2], training, 1e-5, ALL
        return y, saved, aten.native_batch_norm_backward(g, x, weight, mean, variance, *options)

    return both


def batch(dtype):
    tensors = randn(2, 3, 4, 9, dtype=dtype), randn(2, 3, 4, 9, dtype=dtype, seed=1)
    return *tensors, randn(3), randn(3, seed=1), randn(3, seed=2).abs()


G, X = randn(3, 5, 9), randn(3, 5, 9, seed=1)

test_backward_ops = checked(
    {
        "threshold": case(lambda g, x: aten.threshold_backward(g, x, 0.5), G, X),
        "softmax": case(lambda g, y: aten._softmax_backward_data(g, y, 1, y.dtype), G, X),
        "log_softmax": case(lambda g, y: aten._log_softmax_backward_data(g, y, -1, y.dtype), G, X),
        "slice": case(lambda g: aten.slice_backward(g, [3, 12, 9], 1, 2, 2**63 - 1, 2), G),
        "select": case(lambda g: aten.select_backward(g, [3, 5, 4, 9], 2, -1), G),
        "diagonal": case(lambda g: aten.diagonal_backward(g, [9, 3, 12, 5], -2, 2, 0), G),
        "nll_of_each": case(likelihood("nll_loss", 0, randn(5)), randn(9, 5), labels(9)),
        "nll_of_one": case(likelihood("nll_loss", 0), randn(5), torch.tensor(3)),
        "nll_mean": case(likelihood("nll_loss2d", 1, randn(5)), randn(2, 5, 3, 9), labels(2, 3, 9)),
        "nll_sum": case(likelihood("nll_loss2d", 2), randn(2, 5, 3, 9), labels(2, 3, 9)),
        "nll_all_ignored": case(likelihood("nll_loss", 1), randn(2, 5), torch.tensor([2, 2])),
        "batch_norm": case(batch_norm(True), *batch(torch.float32)),
        "batch_norm_in_eval_mode": case(batch_norm(False), *batch(torch.float32)),
        "batch_norm_mixed": case(batch_norm(True), *batch(torch.bfloat16)),
        "convolution": case(convolution(1, 1, 1, groups=2), randn(2, 4, 5, 6), randn(6, 2, 3, 2)),
        "strided": case(convolution(3, 2, 2), randn(2, 2, 12), randn(3, 2, 3)),
        "transposed": case(convolution(2, 1, 3, True, 2, 2), randn(2, 4, 5), randn(4, 3, 3)),
        "only_the_bias": case(
            convolution(1, 0, 1, wanted=[False, False, True]), randn(2, 2, 5), randn(3, 2, 3)
        ),
    }
)


@pytest.mark.parametrize("name", ["nll_mean", "batch_norm_mixed", "only_the_bias"])
def test_text_holds_them(name, tmp_path):
    own, path = test_backward_ops.cases[name], tmp_path / "backward.mlir"
    path.write_text(torchloom.lower(own.function, own.inputs, to="torch"))
    actual = torchloom.compile(path)(*own.inputs)
    assert_same(tensors_of(actual), tensors_of(own.function(*own.inputs)))
