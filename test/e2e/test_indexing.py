import pytest
import torch
import torch.nn.functional as F
from harness import ANY_SIZE, case, checked, integers, randn

import torchloom

X = randn(4, 5, 19)


def positions(*shape, low=0, high=4):
    return integers(*shape, low=low, high=high, dtype=torch.int64)


def assigned(x, i):
    y = x.clone()
    y[:, i] = x[:, :3] * 2
    y[1, ::2, 3:] = 5
    y[y < -1] = 0
    return y, x.index_put((i, i // 4), x[0, 0], accumulate=True)


def with_rows(x, i):
    """Indices repeat, and the last update wins."""
    rows = x[0, :1] * (i[:, None] + torch.arange(len(i))[:, None])
    y = x.clone()
    y[:, i] = rows
    return y, x.index_put((i[:, None], i[None] // 2), rows), x[None].index_put((i * 0,), x[1])


def rows_apart(x, i):
    y = x.clone()
    y[i, :, i.T] = torch.arange(9.0).view(3, 3, 1, 1) + x[0, :, 0]
    return y


def one_update_each(x, i):
    return (
        x.scatter(0, i[:1], -x),
        x.scatter(-1, i[..., :1], 2.5),
        x.scatter_add(1, i[:, :1], x.flip(1)),
        (x > 0).scatter(1, i[:, :1], True),
    )


def reductions(x, i):
    kinds = [("sum", True), ("prod", True), ("mean", False), ("amax", False), ("amin", True)]
    return [x.scatter_reduce(1, i, x + 1, how, include_self=own) for how, own in kinds]


def at_any_size(function):
    others = [(randn(2, 3, *size),) for size in ((4, 4), (5, 33))]
    return case(function, randn(2, 3, 8, 12), dynamic=(ANY_SIZE,), also=others)


def by_own_positions(x):
    at = (x > x.amax(-1, keepdim=True) - 1).long() * (x.shape[3] - 1)
    return x.gather(3, at), x.scatter_add(3, at, x), x[:, :, at[0, 0, 0, :2] % 4]


REARRANGEMENTS = {
    "splits": case(lambda x: (x.split(7, 2), x.chunk(3), x.split([2, 0, 3], 1), x.unbind()), X),
    "roll": case(lambda x: (x.roll((1, -23), (0, 2)), x.roll(7)), X),
    "repeats": case(lambda x: (x.repeat(2, 1, 2, 1), x.tile(2), x.repeat_interleave(3, 1)), X),
    "axes": case(lambda x: (x.movedim(0, -1) + 1, x.swapaxes(0, 1), x[0].expand_as(x), x[0].T), X),
    "triangles": case(lambda x: (x.tril(2), x.triu(-1), x.diagonal(-1, 2, 0), torch.eye(3, 9)), X),
    "slice_scatter": case(
        lambda x: (x.slice_scatter(-x[..., :6], 2, 2, None, 3), x.select_scatter(x[0], 0, -1)), X
    ),
    "dynamic": at_any_size(
        lambda x: (x.roll(5, 3), x.repeat(1, 1, 2, 1), x.tril(), x.split([1, x.shape[3] - 1], 3))
    ),
}

INDEXING = {
    "gather": case(
        lambda x, i: (x.gather(1, i), x.index_select(2, i[0, 0].int()), F.embedding(i, x[0])),
        X,
        positions(3, 7, 11),
    ),
    "advanced": case(
        lambda x, i: (x[i], x[:, i, i[0]], x[i, :, i[:, :1]], x[..., i[0, 0:1]]),
        X,
        positions(2, 9, low=-4),
    ),
    "assignment": case(assigned, X, torch.tensor([3, -4, 0])),
    "rows": case(
        with_rows,
        X,
        positions(6, low=-4),
        dynamic=({2: torch.export.Dim.DYNAMIC}, {0: torch.export.Dim.DYNAMIC}),
        also=[(X, positions(0)), (X[..., :3].contiguous(), positions(2))],
    ),
    "rows of axes apart": case(rows_apart, randn(4, 2, 4, 9), positions(3, 3)),
    "scatter": case(
        lambda x, i: (x.scatter(2, i, i * 0.5), x.scatter(0, i, 2.5), x.scatter_add(1, i, x)),
        X,
        positions(4, 3, 9),
    ),
    "one update in each row": case(one_update_each, X, positions(4, 5, 9)),
    "one update in each row of halves": case(one_update_each, X.half(), positions(4, 5, 9).int()),
    "scatter_reduce": case(reductions, X[0], positions(5, 9)),
    "scatter_reduce_integers": case(reductions, positions(5, 9, low=-9).int(), positions(3, 9)),
    "masked_scatter": case(lambda x: x.masked_scatter(x[0] > 0, x[1:] * 2), X),
    "index_add": case(lambda x, i: x.index_add(1, i, x, alpha=2), X.half(), positions(5)),
    "dynamic": at_any_size(by_own_positions),
}

test_rearrangements = checked(REARRANGEMENTS)
test_indexing = checked(INDEXING)


@pytest.mark.parametrize("backend", ["native", "interpreter"])
@pytest.mark.parametrize(
    ("function", "outside"),
    [
        (lambda x, i: x[:, i], [5, -6, 2**40]),
        (lambda x, i: x.index_put((i,), x[0]), [4, -5]),
        (lambda x, i: x.index_select(1, i), [5, -1]),
        (lambda x, i: x[0].scatter(0, i[None], 1.0), [5, -1, -(2**63)]),
        (lambda x, i: x.new_zeros(11, 5).scatter(1, i[:, None], 1.0), [5, -1, 2**32]),
    ],
)
def test_an_index_out_of_range_is_an_input_error(function, outside, backend):
    program = torchloom.compile(function, (X, positions(11)), backend=backend)
    for position in outside:
        with pytest.raises(torchloom.InputError, match="out of range"):
            program(X, torch.tensor([0] * 10 + [position]))


def test_an_assertion_on_data_is_checked_when_the_program_runs():
    program = torchloom.compile(lambda i: F.one_hot(i, 4), (positions(11),))
    assert program(positions(11)).equal(F.one_hot(positions(11), 4))
    with pytest.raises(torchloom.InputError, match=r"(?i)class values"):
        program(positions(11) + 4)


def test_on_the_cpu_the_last_of_several_updates_wins():
    args = X, 2, positions(4, 3, 9), -X
    assert torch.equal(torchloom.compile(torch.scatter, args)(*args), torch.scatter(*args))
