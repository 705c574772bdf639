"""The private API of PyTorch that is needed while calling, each with the reason for it.

It is apart from `torch_internals.py`, whose imports take over a second.
"""

import sys
from collections.abc import Sequence
from contextlib import AbstractContextManager, nullcontext
from types import FrameType
from typing import Any

import torch
from torch.autograd import forward_ad
from torch.utils._python_dispatch import _disable_current_modes

functions_unwatched = torch._C.DisableTorchFunction
"""A context in which neither modes nor subclasses see calls of torch functions."""
subclasses_override_functions = torch._C._is_torch_function_enabled
"""False while a subclass's `__torch_function__` calls the function that it overrides."""
swap: Any = torch._C._swap_tensor_impl
"""Exchanges what two Python objects are as tensors. Each keeps its class and its attributes."""
is_tracing = torch.compiler.is_compiling
DYNAMO_ENTRIES = ("torch", "compile"), ("torch._dynamo.eval_frame", "_callback_from_stance")
"""One is called before Dynamo traces or runs anything. An argument of None turns it off."""


class _Hollow(torch.Tensor):
    """Only a class with this method may have no memory. PyTorch then asks the object for it."""

    @classmethod
    def __torch_dispatch__(cls, *arguments: Any) -> Any:
        return NotImplemented


_make_hollow: Any = torch.Tensor._make_wrapper_subclass
_storage_of: Any = torch._C._storage_address  # type: ignore[attr-defined]
_refuse_address: Any = torch._C._set_storage_data_ptr_access_error_msg
NO_ADDRESS = (
    "native code asked for the memory of a tensor that torchloom.accelerate has not computed yet; "
    "call the tensor's data_ptr() first, which computes it"
)


def hollow(
    cls: type[torch.Tensor],
    shape: Sequence[int],
    strides: Sequence[int],
    offset: int,
    dtype: Any,
    gpu: int,
) -> torch.Tensor:
    """A tensor without memory. Its ops go to a `__torch_dispatch__` that the caller must set."""
    place = () if gpu < 0 else (torch.strided, torch.device("cuda", gpu))
    x: torch.Tensor = _make_hollow(_Hollow, shape, strides, offset, None, dtype, *place)
    x.__class__ = cls
    _refuse_address(_storage_of(x), NO_ADDRESS)  # An extension gets an error, not a null pointer.
    return x


def current_stream() -> Any:
    """Tells the current GPU and its stream, far sooner than `torch.cuda.current_stream` does."""
    return torch._C._cuda_getCurrentStream(torch._C._cuda_getDevice())


def shares_storage(x: torch.Tensor, other: torch.Tensor) -> bool:
    return bool(_storage_of(x) == _storage_of(other))


def move_like(x: torch.Tensor, other: torch.Tensor) -> None:
    """Gives a hollow tensor other sizes, also for code in C++ that holds it."""
    with torch._C._DisableTorchDispatch():
        x.as_strided_(other.shape, other.stride(), other.storage_offset())


def as_caller_expects(op: Any, result: Any, caller: FrameType | None) -> Any:
    """Making a subclass's instance, as `nn.Parameter(x)` does, takes an alias of `x` in C++.

    PyTorch fails unless that alias has the class already, and does not tell us which that is. But
    the caller's code names it.
    """
    if op not in (torch.ops.aten.detach.default, torch.ops.aten.alias.default) or not caller:
        return result
    names = caller.f_code.co_names
    # With a mode on, a call of the op itself would have gone there.
    if torch._C._len_torch_function_stack() or {"_make_subclass", "as_subclass"} & set(names):
        seen = *caller.f_locals.values(), *map(caller.f_globals.get, names)
        classes = {x for x in seen if isinstance(x, type) and issubclass(x, torch.Tensor)}
        for cls in classes - {torch.Tensor}:
            if all(issubclass(cls, other) for other in classes):
                return torch.Tensor._make_subclass(cls, result)
    return result


def labels_results() -> bool:
    """Whether `tv_tensors.set_return_type` has made ops keep those classes."""
    state = sys.modules.get("torchvision.tv_tensors._torch_function_helpers")
    return getattr(state, "_TORCHFUNCTION_SUBCLASS", False)


def is_transparent(cls: type[torch.Tensor]) -> bool:
    """Whether the class only labels results, as torchvision's do."""
    label = getattr(sys.modules.get("torchvision.tv_tensors"), "TVTensor", None)
    return cls is torch.Tensor or (
        label is not None
        and issubclass(cls, label)
        and getattr(cls.__torch_function__, "__func__", None) is label.__torch_function__.__func__
        and cls.__torch_dispatch__ is torch.Tensor.__torch_dispatch__
    )


def remove_mode(mode: object) -> None:
    """From anywhere in the stack of torch function modes, if it is there."""
    count = torch._C._len_torch_function_stack()
    for other in reversed([torch._C._pop_torch_function_stack() for _ in range(count)]):
        if other is not mode:
            torch._C._push_on_torch_function_stack(other)


def ops_unwatched() -> AbstractContextManager[Any]:
    """A context in which no dispatch mode, such as one for fake tensors, sees ops."""
    return _disable_current_modes() if torch._C._len_torch_dispatch_stack() else nullcontext()


def oddity(x: torch.Tensor) -> str:
    """What makes `x` more than an array of numbers on the CPU or a GPU, or else nothing."""
    if not isinstance(x, torch.Tensor):
        return f"an argument is a {type(x).__name__}"
    if x.requires_grad:
        return "a tensor needs a gradient"
    if not (x.is_cpu or x.is_cuda) or x.layout != torch.strided or x.is_nested or x.is_quantized:
        return "a tensor is not a dense one on the CPU or a GPU"
    return "" if is_transparent(type(x)) else f"a tensor is a {type(x).__name__}"


def unusual_state() -> str:
    """What would make an op do something else now than later, or else nothing."""
    if torch._C._len_torch_dispatch_stack() or torch._C._get_tracing_state():
        return "a tracer or a dispatch mode is on"
    if torch._C._are_functorch_transforms_active() or forward_ad._current_level >= 0:
        return "a function transform is on"
    if not (torch._C._is_fwd_grad_enabled() or torch.is_inference_mode_enabled()):
        return "it is within an autograd.Function, whose results may get gradients"
    return "" if torch.get_default_dtype() is torch.float32 else "the default dtype is not float32"


def other_modes() -> str:
    """As `unusual_state`, before a call is recorded."""
    if torch._C._len_torch_function_stack() or not torch._C._is_torch_function_enabled():
        return "a mode, such as a default device, is on"
    return unusual_state()


def is_in_transform() -> bool:
    """Whether a function of `torch.func`, such as `vmap` or `grad`, is running."""
    return bool(torch._C._functorch.get_interpreter_stack())


def is_batched(gradient: torch.Tensor) -> bool:
    """Whether it stands for many. Autograd's `is_grads_batched` has an older `vmap` of its own."""
    kinds = torch._C._functorch.is_batchedtensor, torch._C._functorch.is_legacy_batchedtensor
    return any(is_kind(gradient) for is_kind in kinds)


def in_memory(gradient: torch.Tensor) -> torch.Tensor:
    """Autograd may hand on a gradient that is sparse, or zeros that have no memory."""
    if gradient._is_zerotensor():
        return torch.zeros(gradient.shape, dtype=gradient.dtype, device=gradient.device)
    return gradient if gradient.layout is torch.strided else gradient.to_dense()


autocast_disabled: Any = torch._C._DisableAutocast
"""A context like `torch.autocast(enabled=False)`, which takes microseconds to enter."""


def tensor_at(
    address: int, shape: Sequence[int], strides: Sequence[int], dtype: torch.dtype, device: Any
) -> torch.Tensor:
    """A tensor in memory that it does not own. The public ways take no bfloat16, or are slow."""
    extent = 0 if 0 in shape else 1 + sum((n - 1) * step for n, step in zip(shape, strides))
    storage = torch._C._construct_storage_from_data_pointer(
        address, device, extent * dtype.itemsize
    )
    return torch.empty(0, dtype=dtype, device=device).set_(storage, 0, shape, strides)
