import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from trials import FLOATS, Call, lists, seeded, sizes, trials

INTEGERS = [torch.uint8, torch.int8, torch.int16, torch.int32, torch.int64]
RANKS = st.sampled_from([2, 2, 1, 3])


@st.composite
def windows(draw, rank):
    kernel = draw(lists(st.sampled_from([2, 3, 1, 2, 3, 4, 5, 7, 17]), rank))
    return {
        "kernel_size": kernel,
        "stride": draw(st.just(kernel) | lists(st.sampled_from([1, 2, 3, 4, 5, 9]), rank)),
        "padding": [draw(st.integers(0, size // 2)) for size in kernel],
        "ceil_mode": draw(st.booleans()),
    }


@st.composite
def averages(draw, rank):
    options = {**draw(windows(rank)), "count_include_pad": draw(st.booleans())}
    if rank > 1:
        options["divisor_override"] = draw(st.sampled_from([None, None, 3, -2]))
    return draw(trials(Call(f"avg_pool{rank}d", options), rank, [*FLOATS, torch.int64]))


@st.composite
def maxima(draw, rank):
    options = {
        **draw(windows(rank)),
        "dilation": draw(st.just(1) | lists(st.integers(1, 4), rank)),
        "return_indices": draw(st.booleans()),
    }
    return draw(trials(Call(f"max_pool{rank}d", options, exact=True), rank, FLOATS + INTEGERS))


@st.composite
def adaptive(draw, rank):
    options = {"output_size": draw(st.just([1] * rank) | sizes(rank))}
    if draw(st.booleans()):
        return draw(trials(Call(f"adaptive_avg_pool{rank}d", options), rank, FLOATS))
    options["return_indices"] = draw(st.booleans())
    return draw(trials(Call(f"adaptive_max_pool{rank}d", options, exact=True), rank, FLOATS))


@pytest.mark.parametrize("pools", [averages, maxima, adaptive], ids=["avg", "max", "adaptive"])
@seeded(4, shrink=False)
@given(data=st.data())
def test_pool_equals_eager(pools, data):
    data.draw(RANKS.flatmap(pools)).check()
