"""Putting a max pool's results back where they came from."""

from collections.abc import Sequence
from functools import partial

from torchloom.shape_lib import dtypes
from torchloom.shape_lib.meta import TensorMeta, require, require_at_least, require_entries, rule
from torchloom.shape_lib.ops import Layout
from torchloom.shape_lib.symbolic import Dim, all_of, equal


def max_unpool(
    rank: int,
    x: TensorMeta,
    indices: TensorMeta,
    output_size: Sequence[Dim],
    stride: Sequence[Dim] = (1, 1),
    padding: Sequence[Dim] = (0, 0),
) -> TensorMeta:
    x.require_dtype(*dtypes.FLOATS)
    indices.require_dtype(dtypes.INT64, name="indices")
    for name, values in {"output_size": output_size, "stride": stride, "padding": padding}.items():
        require_entries(values, rank, name)
    require_at_least(output_size, 0, "output_size")
    require_at_least(stride, 1, "stride")
    if x.shape is None and indices.shape is None:
        return x
    shape = (indices if x.shape is None else x).with_rank(rank + 1, rank + 2)
    given = indices.with_rank(len(shape), name="indices")
    misfit = f"indices must have the input's shape {list(shape)}, but has {list(given)}"
    require(all_of(*map(equal, shape, given)), misfit)
    require_at_least(shape[1:], 1, "the input's size after its first dimension")
    return TensorMeta((*shape[:-rank], *output_size), x.dtype)


rule("max_unpool2d", layout=Layout.LIKE_INPUT)(partial(max_unpool, 2))
rule("max_unpool3d")(partial(max_unpool, 3))
