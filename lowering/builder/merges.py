"""A stable merge sort of integer keys, in which every element finds its place by itself."""

from torchloom.lowering.builder.arithmetic import integer_type_for
from torchloom.lowering.builder.control import Condition
from torchloom.lowering.builder.tensors import Tensor
from torchloom.lowering.builder.values import Value
from torchloom.shape_lib.dtypes import INT64
from torchloom.shape_lib.indices import Shape
from torchloom.shape_lib.meta import Ranked
from torchloom.shape_lib.symbolic import Dim, ceil_div, maximum, minimum, surely

# How many sorted runs a pass merges. Runs of one element need no search, so more of them pay.
FIRST_WAYS, _WAYS = 32, 8

# With a dynamic length the passes must end somewhere: the one that meets such runs merges all.
_LONGEST_DYNAMIC_RUN = 1 << 20


def _merged_places(keys: Tensor, run: int, ways: Dim) -> Tensor:
    """Where each key goes when every `ways` sorted runs of `run` keys become one."""
    b, length, halvings = keys.builder, keys.shape[1], run.bit_length() - 1
    like = Ranked(keys.shape, integer_type_for(2 * length + run * ways))
    runs = ceil_div(length, run)

    def first(i: Shape) -> Dim:
        return 0 if surely(runs <= ways) else i[1] // (run * ways) * (run * ways)

    def precedes(i: Shape, at: Dim, is_earlier: Condition) -> Value:
        own, other = keys[i], keys[i[0], at]
        return b.select(is_earlier, other <= own, other < own)

    def compare(i: Shape, k: Shape) -> Value:
        at = first(i) + k[0]
        return (precedes(i, minimum(at, length - 1), at < i[1]) & (at < length)).to(like.dtype)

    if run == 1:
        counts = b.sum(like, [minimum(ways, runs)], compare)
        return b.tabulate(like, lambda *i: counts[i] + first(i))

    def search(i: Shape, k: Shape, place: Value, found: Value) -> list[Value]:
        """Step `k[1]` of a binary search for how much of another run, the `k[0]`th, precedes."""
        own, start = (b.value(n, like.dtype) for n in (i[1], first(i)))
        start += b.value(k[0] * run, like.dtype)
        start = b.select(start + run > own, start + run, start)
        found = b.select(k[1] > 0, found, 0)
        step = (b.constant(run // 2, like.dtype) >> k[1]).maximum(1)
        at = start + found + step - 1
        within = b.index(at.minimum(length - 1), 0, length - 1)
        step = b.select(precedes(i, within, at < own) & (at < length), step, 0)
        return [place + step, found + step]

    in_own_run = b.tabulate(like, lambda *i: first(i) + i[1] % run)
    others = maximum(minimum(ways, runs) - 1, 0)
    return b.reduce([in_own_run, b.full(like, 0)], [others, halvings + 1], search)[0]


def merged_order(keys: Tensor) -> Tensor:
    """The positions of each row's keys, from least to greatest."""
    b, length, run = keys.builder, keys.shape[1], 1
    order = b.tabulate(Ranked(keys.shape, integer_type_for(length)), lambda *i: i[1])
    while not surely(length <= run):
        is_last = run >= _LONGEST_DYNAMIC_RUN and not isinstance(length, int)
        ways = FIRST_WAYS if run == 1 else _WAYS
        places = _merged_places(keys, run, ceil_div(length, run) if is_last else ways)
        places = places.to(INT64)
        order = b.scatter("replace", order, order, places)
        if is_last or surely(length <= run * ways):
            break
        keys, run = b.scatter("replace", keys, keys, places), run * ways
    return order
