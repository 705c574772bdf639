"""Losses, and their backward ops."""

from typing import Any

from torchloom.lowering.builder.arithmetic import integer_type_for
from torchloom.lowering.builder.tensors import Tensor, TensorBuilder
from torchloom.lowering.builder.values import Value
from torchloom.lowering.linalg import lowers
from torchloom.lowering.linalg.elementwise import select
from torchloom.lowering.linalg.indexing import checked_position
from torchloom.lowering.linalg.reductions import SUM, Reduction, Term
from torchloom.lowering.linalg.views import shaped
from torchloom.shape_lib.dtypes import INT64
from torchloom.shape_lib.indices import Shape
from torchloom.shape_lib.meta import Ranked
from torchloom.shape_lib.rules.losses import Reduce, class_axis, reduce_of, samples_of
from torchloom.shape_lib.symbolic import Dim


class _Targets:
    """The class of each sample of the scores `x`, and its weight."""

    def __init__(self, x: Tensor, target: Tensor, weight: Tensor | None, ignored: Dim) -> None:
        self.b, self.axis, self.dtype = x.builder, class_axis(x), x.dtype.widened
        self.labels, self.classes = shaped(target, samples_of(x)), x.shape[self.axis]
        self.weights, self.ignored = weight, ignored

    def counts(self, index: Shape) -> Value:
        return self.labels[index].to(INT64).ne(self.ignored)

    def label(self, index: Shape) -> Dim:
        """Zero for a sample that is ignored."""
        label = select(self.counts(index), self.labels[index].to(INT64), 0)
        return checked_position(self.b, label, self.classes)

    def weighted(self, index: Shape, x: Value) -> Value:
        x = x.to(self.dtype)
        x = x * self.weights[self.label(index)].to(self.dtype) if self.weights else x
        return select(self.counts(index), x, 0)

    def sum(self, term: Term) -> Tensor:
        total = Reduction(self.labels, None).combined(SUM, self.dtype, term)
        return shaped(total.to(self.dtype), ())


@lowers("nll_loss_forward", "nll_loss2d_forward")
def likelihood(
    b: TensorBuilder,
    results: Any,
    x: Tensor,
    target: Tensor,
    weight: Tensor | None,
    reduction: Dim,
    ignore_index: Dim,
) -> list[Tensor]:
    targets, how = _Targets(x, target, weight, ignore_index), reduce_of(reduction)

    def loss(i: Shape) -> Value:
        return targets.weighted(i, -x[*i[: targets.axis], targets.label(i), *i[targets.axis :]])

    if results[0].shape:
        return [b.tabulate(results[0], lambda *i: loss(i)), b.full(Ranked((), x.dtype), 0)]
    total = targets.sum(loss)
    count = targets.sum(lambda i: targets.weighted(i, b.constant(1, targets.dtype)))
    total = total.map(lambda sum_: sum_ / count[()]) if how is Reduce.MEAN else total
    return [total.to(x.dtype), count.to(x.dtype)]


@lowers("nll_loss_backward", "nll_loss2d_backward")
def likelihood_backward(
    b: TensorBuilder,
    result: Ranked,
    gradient: Tensor,
    x: Tensor,
    target: Tensor,
    weight: Tensor | None,
    reduction: Dim,
    ignore_index: Dim,
    total_weight: Tensor,
) -> Tensor:
    """Each score compares its class with the target. A scatter would not fuse with its readers."""
    targets, how = _Targets(x, target, weight, ignore_index), reduce_of(reduction)
    samples, axis = targets.labels.shape, targets.axis
    gradient = shaped(gradient, samples if how is Reduce.NONE else ()).to(targets.dtype)
    if how is Reduce.MEAN:
        count = shaped(total_weight, ()).to(targets.dtype)
        gradient = gradient.map(lambda value: value / count[()])
    labels = b.tabulate(
        Ranked(samples, integer_type_for(targets.classes)), lambda *i: targets.label(i)
    )
    slopes = b.tabulate(
        Ranked(samples, targets.dtype), lambda *i: targets.weighted(i, -gradient.broadcast_at(i))
    )

    def element(*index: Dim) -> Value:
        sample = (*index[:axis], *index[axis + 1 :])
        return select(labels[sample].eq(index[axis]), slopes[sample], 0)

    return b.tabulate(result, element)
