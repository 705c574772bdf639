"""The two kinds of tensor that a program accepts: NumPy's arrays, and torch's tensors."""

import math
import sys
from collections.abc import Callable, Sequence
from functools import cache
from operator import attrgetter
from typing import Any

import numpy as np
from numpy.typing import NDArray

from torchloom.base.errors import InputError
from torchloom.runtime.memory import RECYCLED_BYTES, Recycler
from torchloom.runtime.signature import TensorSpec, describe, element_strides
from torchloom.runtime.storages import StorageRecycler
from torchloom.shape_lib import dtypes

_SIZES_ADVICE = "; a size may vary only if it was compiled as dynamic"
_TRANSFORMS_ADVICE = (
    ", as within torch.vmap or another transform of torch.func; "
    'compile the transformed function, or use torch.compile(model, backend="torchloom")'
)


def _mismatch(spec: TensorSpec, given: str) -> InputError:
    return InputError(f"expected {spec} for {spec.name}, but got {given}")


def _other_tensor(spec: TensorSpec, dtype: object, shape: tuple[int, ...]) -> InputError:
    is_resized = len(shape) == len(spec.sizes) and not spec.accepts(shape)
    return _mismatch(spec, describe(dtype, shape) + _SIZES_ADVICE * is_resized)


class Recyclers:
    """The memory of one output, for either kind of tensor."""

    def __init__(self, spare_tensors: int = 2) -> None:
        self.arrays, self.tensors = Recycler(), StorageRecycler(spare_tensors)


class Result:
    """How to make one of a program's results at one shape."""

    def __init__(self, spec: TensorSpec, shape: Sequence[Any], recyclers: Recyclers) -> None:
        self.spec, self.shape, self.recyclers = spec, tuple(shape), recyclers
        self.size: int = math.prod(shape) * spec.dtype.size
        self.strides = spec.strides(shape)


class NumpyArrays:
    address_of: Callable[[Any], int] = attrgetter("ctypes.data")

    def laid_out(self, x: Any, spec: TensorSpec) -> tuple[Any, int]:
        """`x`, checked and if need be copied into the layout of `spec`; and its address."""
        dtype = x.dtype if x.dtype.isnative else x.dtype.newbyteorder()
        if dtype != spec.dtype.numpy or not spec.accepts(x.shape):
            raise _other_tensor(spec, x.dtype, x.shape)
        x = np.require(x, spec.dtype.numpy, ["A", "E"])
        if spec.gaps(x.shape, element_strides(x)) is None:
            x = x.transpose(spec.order).copy().transpose(spec.axes)
        return x, x.ctypes.data

    def maker(self, result: Result) -> Callable[[], Any]:
        """A function that allocates such a result."""
        take, size, dtype = result.recyclers.arrays.take, result.size, result.spec.dtype.numpy
        sizes, axes = [result.shape[axis] for axis in result.spec.order], result.spec.axes
        return lambda: take(size)[0].view(dtype).reshape(sizes).transpose(axes)

    def to_numpy(self, x: Any) -> NDArray[Any]:
        return np.asarray(x)

    def from_numpy(self, array: NDArray[Any]) -> Any:
        return array


class TorchTensors(NumpyArrays):
    PLACE = "is_cpu", "the CPU"  # the attribute that tells, and the words for it

    def __init__(self) -> None:
        from torchloom.base.torch_calls import tensor_maker

        self.torch: Any = sys.modules["torch"]
        self.strided, self.cpu = self.torch.strided, self.torch.device("cpu")
        self.dtypes = {dtype: getattr(self.torch, dtype.name) for dtype in dtypes.ALL}
        self.address_of, self.tensor_maker = self.torch.Tensor.data_ptr, tensor_maker

    def laid_out(self, x: Any, spec: TensorSpec) -> tuple[Any, int]:
        if not getattr(x, self.PLACE[0]):
            raise _mismatch(spec, f"a tensor on {x.device}; pass one on {self.PLACE[1]}")
        if x.layout is not self.strided or x.is_nested:
            kind = "nested" if x.is_nested else str(x.layout).removeprefix("torch.")
            raise _mismatch(spec, f"a {kind} tensor; pass a dense one")
        shape = x.shape
        if x.dtype is not self.dtypes[spec.dtype] or not spec.accepts(shape):
            raise _other_tensor(spec, x.dtype, shape)
        if x.is_neg() or spec.gaps(shape, x.stride()) is None:
            x = self._copy(x, spec)
        try:
            address = x.data_ptr()
        except RuntimeError:
            address = 0
        if not address and x.numel():
            advice = _TRANSFORMS_ADVICE * (type(x) is self.torch.Tensor)
            raise _mismatch(spec, f"a {type(x).__name__} that holds no data{advice}")
        return x, address

    def _copy(self, x: Any, spec: TensorSpec) -> Any:
        return x.detach().resolve_neg().permute(spec.order).contiguous().permute(spec.axes)

    def maker(self, result: Result) -> Callable[[], Any]:
        dtype, recycler = self.dtypes[result.spec.dtype], result.recyclers.tensors
        if result.size < RECYCLED_BYTES:
            return self.tensor_maker(result.shape, result.strides, dtype, self.cpu)
        make_empty = self.tensor_maker((0,), (1,), dtype, self.cpu)

        def recycled() -> Any:
            recycler.fill(self.torch, x := make_empty(), result.size, result.shape, result.strides)
            return x

        return recycled

    def to_numpy(self, x: Any) -> NDArray[Any]:
        if x.dtype is self.torch.bfloat16:
            return self.to_numpy(x.detach().view(self.torch.int16)).view(dtypes.BFLOAT16.numpy)
        return np.asarray(x.numpy(force=True))

    def from_numpy(self, array: NDArray[Any]) -> Any:
        if dtypes.is_bfloat16(array.dtype):
            return self.torch.from_numpy(array.view(np.int16)).view(self.torch.bfloat16)
        return self.torch.from_numpy(array)


NUMPY = NumpyArrays()
torch_tensors = cache(TorchTensors)


_KINDS: dict[type, NumpyArrays] = {np.ndarray: NUMPY}


def kind_of(x: object, spec: TensorSpec) -> NumpyArrays:
    if kind := _KINDS.get(type(x)):
        return kind
    if isinstance(x, np.ndarray):
        return NUMPY
    # Whoever passes a tensor has imported torch; we never do.
    if "torch" in sys.modules and isinstance(x, sys.modules["torch"].Tensor):
        return _KINDS.setdefault(sys.modules["torch"].Tensor, torch_tensors())
    raise _mismatch(spec, f"{type(x).__name__}, which is neither a tensor nor a NumPy array")


def scalar_array(x: object, spec: TensorSpec) -> NDArray[Any]:
    accepted = {"bool": "b", "int": "iu", "float": "iuf"}[spec.dtype.kind]
    if isinstance(x, int | np.integer) and not -(2**63) <= int(x) < 2**63:
        raise _mismatch(spec, f"{x}, which does not fit in 64 bits")
    if not np.isscalar(x) or np.asarray(x).dtype.kind not in accepted:
        raise _mismatch(spec, type(x).__name__)
    return np.asarray(x, spec.dtype.numpy)
