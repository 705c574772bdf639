import math

import torch
from harness import case, checked, integers, randn

ANY_LENGTH = ({1: torch.export.Dim.DYNAMIC},)
NATIVE = ["native"]  # Plain linalg scatters in quadratic time.


def with_ties(*shape, dtype=torch.float32):
    special = torch.tensor([math.nan, -math.nan, math.inf, -math.inf, 0.0, -0.0])
    values = torch.cat([special, randn(30)])
    return values[integers(*shape, high=len(values), dtype=torch.int64)].to(dtype)


def both_ways(x):
    return *x.sort(stable=True), *x.sort(stable=True, descending=True)


def top(k, x, dim=-1, largest=True, **options):
    """Eager's `topk` orders ties as it likes."""

    def stable(x):
        return tuple(y.narrow(dim, 0, k) for y in x.sort(stable=True, dim=dim, descending=largest))

    return case(
        lambda x: tuple(x.topk(k, dim, largest)), x, reference=stable, exact=True, **options
    )


def half_of(x):
    return x.topk(x.shape[1] // 2).values


SORTS = {
    **{f"length {n}": case(both_ways, with_ties(2, n), exact=True) for n in (0, 1, 32, 300)},
    "no dimensions": case(lambda x: (*x.sort(), *x.topk(1), x.argsort()), randn()),
    "outer axis": case(lambda x: tuple(x.sort(stable=True, dim=1)), with_ties(2, 70, 9)),
    "float64": case(both_ways, with_ties(30, dtype=torch.float64), exact=True),
    "bfloat16": case(both_ways, with_ties(30, dtype=torch.bfloat16), exact=True),
    "uint8": case(both_ways, integers(30)),
    "bool": case(both_ways, integers(30) > 99),
    "int64": case(both_ways, torch.tensor([2**63 - 1, 0, -(2**63), -1] * 5)),
    "long rows of each type": case(
        lambda *xs: [both_ways(x) for x in xs],
        with_ties(2, 150, dtype=torch.float64),
        torch.tensor([2**63 - 1, 0, -(2**63), -1] * 40),
        integers(3, 130, high=3),
        exact=True,
    ),
    "long": case(both_ways, with_ties(200_000), exact=True, backends=NATIVE),
    "dynamic": case(
        lambda x: tuple(x.sort(stable=True)),
        with_ties(2, 40),
        dynamic=ANY_LENGTH,
        also=[(with_ties(2, n),) for n in (0, 1, 257, 3000, 2**20 + 5)],
        backends=NATIVE,
    ),
    "top of few": top(3, with_ties(2, 19)),
    "top of many": top(3, with_ties(2, 403)),
    "least along an outer axis": top(2, with_ties(99, 9), 0, largest=False),
    "top of a third": top(140, with_ties(2, 403)),
    "top of the least integers": top(40, integers(200, high=9, dtype=torch.int32) + -(2**31)),
    "top of equals": top(4, torch.full((99,), -(2**31), dtype=torch.int32)),
    "top of detections": top(300, randn(2, 25_200), backends=NATIVE),
    "top of a dynamic length": top(
        5,
        with_ties(2, 40),
        dynamic=ANY_LENGTH,
        also=[(with_ties(2, n),) for n in (5, 41, 3001)],
        backends=NATIVE,
    ),
    "dynamic k": case(
        half_of, randn(2, 40), dynamic=ANY_LENGTH, also=[(randn(2, 75),)], backends=NATIVE
    ),
}

test_sorting = checked(SORTS)
