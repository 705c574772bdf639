"""Ops that only assert a tensor's metadata, which torch-mlir's importer leaves in its text."""

from collections.abc import Sequence

from torchloom.shape_lib.meta import TensorMeta, dtype_argument, require_shape, rule
from torchloom.shape_lib.symbolic import Dim


@rule("_assert_tensor_metadata")
def assert_metadata(
    x: TensorMeta,
    size: Sequence[Dim] | None,
    stride: Sequence[Dim] | None,
    dtype: Dim | None,
    *placement: object,
) -> tuple[()]:
    """A tensor here is a value: it has sizes and a dtype, but neither strides nor a device."""
    if wanted := dtype_argument(dtype, None):
        x.require_dtype(wanted)
    if size is not None:
        require_shape(x.dims, size, "input")
    return ()
