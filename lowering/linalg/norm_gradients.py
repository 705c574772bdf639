"""The backward ops of normalisation layers.

With `z` for the normalised input and `h` for the gradient times the weight, the input's gradient
is `(h - mean(h) - z * mean(h * z)) / deviation`. The layers differ in what a mean runs over.
"""

from collections.abc import Sequence
from typing import Any

from torchloom.lowering.builder.tensors import Tensor, TensorBuilder
from torchloom.lowering.builder.values import Value
from torchloom.lowering.linalg import lowers
from torchloom.lowering.linalg.norms import Parameter, Results, affine, reciprocal_deviation
from torchloom.lowering.linalg.reductions import Reduction, Term, deviation, finished
from torchloom.lowering.linalg.views import shaped
from torchloom.shape_lib.indices import Shape
from torchloom.shape_lib.meta import Ranked
from torchloom.shape_lib.symbolic import Dim, Float


class _Normalised:
    """An input and the gradient of its result, with statistics that broadcast to both."""

    def __init__(self, g: Tensor, x: Tensor, mean: Tensor, reciprocal: Tensor, shape: Shape):
        self.g, self.x, self.dtype = g, x, x.dtype.widened
        self.mean, self.reciprocal = (shaped(s, shape).to(self.dtype) for s in (mean, reciprocal))

    def gradient(self, index: Shape) -> Value:
        return self.g[index].to(self.dtype)

    def z(self, index: Shape) -> Value:
        return deviation(self.x, self.mean, index) * self.reciprocal.broadcast_at(index)

    def sums(self, reduction: Reduction, h: Term) -> list[Tensor]:
        """Of `h * z`, and of `h`. Without a weight in `h`, they give the parameters' gradients."""
        totals = reduction.sums(self.dtype, lambda i: h(i) * self.z(i), h)
        return [total.to(self.dtype) for total in totals]

    def of_input(self, like: Ranked, h: Term, sums: Sequence[Tensor], count: Dim) -> Tensor:
        slope, level = (total.map(lambda sum_: sum_ / count) for total in sums)

        def element(*i: Dim) -> Value:
            explained = level.broadcast_at(i) + self.z(i) * slope.broadcast_at(i)
            return (h(i) - explained) * self.reciprocal.broadcast_at(i)

        return self.x.builder.tabulate(like, element)


def _with_parameters(results: Results, of_input: Tensor, sums: Sequence[Tensor]) -> list[Any]:
    return [of_input, *(like and finished(like, x) for like, x in zip(results[1:], sums))]


@lowers("native_batch_norm_backward")
def batch_norm(
    b: TensorBuilder,
    results: Results,
    g: Tensor,
    x: Tensor,
    weight: Parameter,
    running_mean: Tensor,
    running_var: Tensor,
    mean: Tensor,
    reciprocal: Tensor,
    training: bool,
    eps: Float,
    wanted: object,
) -> list[Tensor | None]:
    if not training:
        mean, reciprocal = running_mean, reciprocal_deviation(running_var, eps)
    channels = Reduction(x, [0, *range(2, x.rank)])
    layer = _Normalised(g, x, mean, reciprocal, channels.shape)
    sums = layer.sums(channels, layer.gradient)

    def h(index: Shape) -> Value:
        return affine(layer.gradient(index), weight, None, index[:2])

    if training:
        weighted = [b.tabulate(s, lambda *i: affine(s[i], weight, None, i[:2])) for s in sums]
        of_input = layer.of_input(x, h, weighted, channels.count)
    else:
        of_input = b.tabulate(x, lambda *i: h(i) * layer.reciprocal.broadcast_at(i))
    return _with_parameters(results, of_input, sums)


@lowers("native_group_norm_backward")
def group_norm(
    b: TensorBuilder,
    results: Results,
    g: Tensor,
    x: Tensor,
    mean: Tensor,
    reciprocal: Tensor,
    weight: Parameter,
    *sizes: Any,
) -> list[Tensor | None]:
    """Sums over each channel's plane first, as the forward op does."""
    (batch, channels, *plane), groups = x.shape, sizes[-2]
    width, shape = channels // groups, (batch, channels, *(plane or [1]))
    planes = Reduction(flat := shaped(x, shape), range(2, len(shape)))

    def for_each_channel(statistic: Tensor) -> Tensor:
        own, like = shaped(statistic, (batch, groups)), Ranked(planes.shape, statistic.dtype)
        return b.tabulate(like, lambda n, channel, *_: own[n, channel // width])

    def over_groups(sums: Tensor) -> Tensor:
        weighted = b.tabulate(sums, lambda *i: affine(sums[i], weight, None, i[:2]))
        grouped = shaped(weighted, (batch, groups, width))
        [total] = Reduction(grouped, 2).sums(sums.dtype, grouped.__getitem__)
        return for_each_channel(total.to(sums.dtype))

    def h(index: Shape) -> Value:
        return affine(layer.gradient(index), weight, None, index[:2])

    statistics = for_each_channel(mean), for_each_channel(reciprocal)
    layer = _Normalised(shaped(g, shape), flat, *statistics, planes.shape)
    sums = layer.sums(planes, layer.gradient)
    of_input = layer.of_input(flat, h, list(map(over_groups, sums)), planes.count * width)
    totals = Reduction(sums[0], 0).sums(layer.dtype, *(s.__getitem__ for s in sums))
    return _with_parameters(results, shaped(of_input, x.shape), totals)


@lowers("native_layer_norm_backward")
def layer_norm(
    b: TensorBuilder,
    results: Results,
    g: Tensor,
    x: Tensor,
    shape: Shape,
    mean: Tensor,
    reciprocal: Tensor,
    weight: Parameter,
    *_: object,
) -> list[Tensor | None]:
    whole = x.shape
    g, x = (shaped(t, (1, *whole)) if x.rank == len(shape) else t for t in (g, x))
    row, rows = Reduction(x, range(-len(shape), 0)), Reduction(x, range(x.rank - len(shape)))
    layer = _Normalised(g, x, mean, reciprocal, row.shape)

    def h(index: Shape) -> Value:
        return affine(layer.gradient(index), weight, None, index)

    of_input = layer.of_input(x, h, layer.sums(row, h), row.count)
    return _with_parameters(results, shaped(of_input, whole), layer.sums(rows, layer.gradient))
