"""The gradients of random resizes, pools and pads."""

from dataclasses import dataclass, replace
from functools import partial

import pytest
import torch
from eager_faults import corrected
from gradient_cases import gradient_case
from hypothesis import assume, given
from hypothesis import strategies as st
from test_pool_results import RANKS, adaptive, averages, maxima
from test_resize_results import MODES, resizes
from torch.export import Dim
from trials import FLOATS, Call, lists, seeded, trials


@st.composite
def pads(draw, rank):
    mode = draw(st.sampled_from(["reflect", "replicate", "circular", "constant"]))
    crops = [] if mode == "circular" else [-1, -2]  # Eager would wrap around what is gone.
    widths = draw(lists(st.sampled_from([1, 0, 2, 3, 7, 20, *crops]), 2 * rank))
    options = {"pad": widths, "mode": mode}
    return draw(trials(Call("pad", options), rank, FLOATS))


FAMILIES = {
    **{family: resizes(family) for family in MODES},
    **{draws.__name__: RANKS.flatmap(draws) for draws in (averages, maxima, adaptive, pads)},
}


@dataclass(frozen=True)
class Widened:
    """The call in float32 at least, as many of eager's backward kernels add in 16 bits."""

    call: Call

    def __call__(self, x):
        results = self.call(x.to(torch.promote_types(x.dtype, torch.float32)))
        return [y.to(x.dtype) if y.is_floating_point() else y for y in results]


def first_result(trial, x):
    return trial(x)[0]


def has_an_empty_window(trial):
    """A dilated window may miss every pixel. Eager's backward kernel then writes anywhere."""
    if "dilation" not in trial.call.options:
        return False
    return any(trial(torch.zeros(shape))[0].isinf().any() for shape in trial.shapes)


@pytest.mark.parametrize("family", FAMILIES)
@seeded(2, shrink=False)
@given(data=st.data())
def test_gradient_equals_eagers(family, data):
    trial = data.draw(FAMILIES[family])
    assume(trial.dtype.is_floating_point and not has_an_empty_window(trial))
    example, *others = [(trial.input(shape),) for shape in trial.shapes]
    dynamic = {n: Dim.AUTO for n, axis in enumerate(zip(*trial.shapes)) if len(set(axis)) > 1}

    made = gradient_case(
        partial(first_result, trial),
        *example,
        dynamic=(dynamic,),
        also=others,
        reference=partial(first_result, replace(trial, call=Widened(trial.call))),
        layout=False,
        backends=("native", "interpreter"),
    ).case()
    replace(made, reference=corrected(made.reference)).check()
