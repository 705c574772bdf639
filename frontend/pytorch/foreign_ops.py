"""Facts about PyTorch's ops and functions that have no schema here, but that capture meets."""

from torchloom.passes.decompositions import OPS
from torchloom.shape_lib.ops import Layout, Reads, declare

__all__ = ["OPS"]

declare("channel_shuffle", "adaptive_max_pool2d_with_indices", layout=Layout.LIKE_INPUT)
declare("concat", "concatenate", layout=Layout.CAT)
declare("ravel", may_be_view=True)

declare("sym_size.int", "sym_stride.int", "sym_numel", reads=Reads.SHAPE)
declare("sym_storage_offset", "sym_is_contiguous", reads=Reads.SHAPE)
declare("rand_like", "randn_like", "randint_like", reads=Reads.SHAPE)
declare("new_empty_strided", reads=Reads.DTYPE)

declare("as_strided_", "as_strided_copy", "as_strided_scatter", addresses_storage=True)
declare("resize", "resize_", "resize_as", "resize_as_", addresses_storage=True)
declare("resize_as_sparse", "resize_as_sparse_", addresses_storage=True)
for _source in ("Tensor", "Storage", "Storage_storage_offset"):
    declare(f"set.source_{_source}", f"set_.source_{_source}", addresses_storage=True)
declare("set_.source_Tensor_storage_offset", addresses_storage=True)
