"""Recognises arguments that are just like those of an earlier call, and so need no checks.

That matters even for large tensors. A kernel that streams through memory evicts Python's code from
the cache, so each line costs several times what it would alone.
"""

import sys
from collections.abc import Callable, Hashable, Sequence
from operator import methodcaller
from typing import Any

import numpy as np

from torchloom.runtime.arrays import NUMPY
from torchloom.runtime.signature import TensorSpec

Matcher = Callable[..., bool]


def sizes_key(arguments: Sequence[Any]) -> Hashable:
    """Equal for arguments that match. It takes any objects."""
    try:
        return hash(tuple([(type(x), getattr(x, "shape", None)) for x in arguments]))
    except (RuntimeError, TypeError):
        return None


def matcher(arguments: Sequence[Any]) -> Matcher | None:
    """Takes checked tensors, arrays and numbers. None if calls with such must always be checked."""
    plain = {id(x): n for n, x in enumerate(arguments) if _is_plain_tensor(x)}
    positions, guard = sorted(plain.values()), None
    if positions:
        from torchloom.base.torch_calls import tensor_guard

        guard = tensor_guard([arguments[n] for n in positions])
    guarded = positions if guard else []
    others = [(n, _traits(x)) for n, x in enumerate(arguments) if n not in guarded]
    has_gradients = any(arguments[n].requires_grad for n in guarded)
    if not all(traits for _, traits in others) or (has_gradients and _is_grad_enabled()):
        return None
    if not others and not has_gradients:
        return guard

    def matches(*given: Any) -> bool:
        for n, traits in others:
            if _traits(given[n]) != traits:
                return False
        if has_gradients and _is_grad_enabled():
            return False
        return guard is None or guard(*[given[n] for n in guarded])

    return matches


def address_getter(x: Any, spec: TensorSpec) -> Callable[[Any], int]:
    """For arguments like `x`. It gives 0 for one that must be checked after all."""
    if not spec.is_scalar:
        if isinstance(x, np.ndarray):
            return NUMPY.address_of
        return type(x).data_ptr if _is_plain_tensor(x) else methodcaller("data_ptr")
    cell = np.zeros(1, spec.dtype.numpy)
    address = NUMPY.address_of(cell)

    def stored(number: Any) -> int:
        try:
            cell[0] = number
        except OverflowError:
            return 0
        return address

    return stored


def _is_plain_tensor(x: Any) -> bool:
    """A subclass may override what it tells of itself."""
    torch = sys.modules.get("torch")
    return torch is not None and (type(x) is torch.Tensor or type(x) is torch.nn.Parameter)


def _is_grad_enabled() -> bool:
    """A tensor that requires a gradient then gets a warning."""
    is_enabled: bool = sys.modules["torch"].is_grad_enabled()
    return is_enabled


def _traits(x: Any) -> tuple[Any, ...] | None:
    """All that decides how an argument is passed. None for one that is never passed as it is."""
    kind = type(x)
    if kind is int or kind is float or kind is bool:
        return (kind,)
    if kind is np.ndarray:
        return kind, x.dtype, x.shape, x.strides, x.flags.aligned
    try:
        if x.is_neg() or (x.requires_grad and _is_grad_enabled()):
            return None
        return kind, x.dtype, x.device, x.layout, x.shape, x.stride()
    except (AttributeError, RuntimeError):
        return None
