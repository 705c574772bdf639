"""Where eager's kernels on a GPU give other values than those on the CPU, which ours follow.

The differences change between releases of PyTorch. So the device is asked, once for each kind of
call. That waits for the device.
"""

import math
from collections.abc import Callable
from functools import lru_cache, wraps
from typing import Any, NamedTuple, TypeVar, cast

import numpy as np
import torch

from torchloom.deferred.layouts import CPU, REMEMBERED, Eager

_Question = TypeVar("_Question", bound=Callable[..., Any])
Reciprocal = Callable[[float], float]

_SAMPLES = 4096  # A fused multiply-add changes about every fourth result.
_SPECIAL = (math.nan, math.inf, -math.inf, 0.0, -0.0, 0.5, 1.0, -1.0, 1.5, 2.5, 255.0)
_NUMBERS = {float: (0.3719, 0.8317), int: (3, 7), bool: (True, False)}
_RECIPROCALS: tuple[Reciprocal, ...] = (lambda x: 1 / x, lambda x: float(1 / np.float32(x)))


class Sampled(NamedTuple):
    """Stands for any tensor of a kind."""

    dtype: torch.dtype
    is_scalar: bool
    gpu: int


def _asking(question: _Question) -> _Question:
    @lru_cache(REMEMBERED, typed=True)
    @wraps(question)
    def remembered(*args: Any) -> Any:
        if torch.cuda.is_current_stream_capturing():
            raise Eager("a CUDA graph is being captured, and no earlier call had this op")
        return question(*args)

    return cast(_Question, remembered)


def _samples(dtype: torch.dtype, seed: int) -> torch.Tensor:
    generator = torch.Generator().manual_seed(seed)
    if not dtype.is_floating_point:
        x = torch.randint(-300, 300, (_SAMPLES,), generator=generator)
        return x > 0 if dtype is torch.bool else x.to(dtype)
    x, count = torch.randn(_SAMPLES, generator=generator, dtype=dtype) * 3, len(_SPECIAL)
    # The first two operands meet in every pair of special values.
    x[: count**2] = torch.tensor(_SPECIAL).expand(count, -1).transpose(0, seed % 2).flatten()
    return x


def _are_equal(on_device: torch.Tensor, on_host: torch.Tensor) -> bool:
    x = on_device.cpu()
    return x.dtype == on_host.dtype and bool(((x == on_host) | (x.isnan() & on_host.isnan())).all())


@_asking
def agrees_with_the_cpu(callee: Callable[..., Any], keywords: tuple[str, ...], *kinds: Any) -> bool:
    """For an elementwise function. A class among the `kinds` stands for any such number."""

    def result(trial: int, is_moved: bool) -> Any:
        values = list[Any]()
        for n, x in enumerate(kinds):
            if isinstance(x, Sampled):
                own = _samples(x.dtype, n)[-1 - trial if x.is_scalar else ...]
                values.append(own.cuda(x.gpu) if is_moved and x.gpu != CPU else own)
            else:
                values.append(_NUMBERS[x][(n + trial) % 2] if isinstance(x, type) else x)
        count = len(values) - len(keywords)
        return callee(*values[:count], **dict(zip(keywords, values[count:])))

    try:
        return all(_are_equal(result(n, True), result(n, False)) for n in range(2))
    except RuntimeError:
        return False


@_asking
def reciprocal_for(dtype: torch.dtype, gpu: int) -> Reciprocal | None:
    """To divide by a number, eager may multiply by its reciprocal. This finds it as eager does."""
    x, divisors = _samples(dtype, 0), [255, *(0.1 + n / 17 for n in range(16))]
    moved = x.cuda(gpu)
    quotients = torch.stack([moved / divisor for divisor in divisors])
    for reciprocal in _RECIPROCALS:
        if _are_equal(quotients, torch.stack([x * reciprocal(y) for y in divisors])):
            return reciprocal
    return None


def cast_corrections(source: torch.dtype, dtype: torch.dtype) -> list[tuple[float, int]]:
    """What a GPU makes of floats that the integer cannot hold, where x86 gives another.

    Each pair has the least float that gives the integer. A NaN stands only for itself.
    """
    if dtype in (torch.uint8, torch.int64):  # An unsigned byte is the end of an int64.
        return [(2.0**63, torch.iinfo(dtype).max)]
    if dtype is not torch.int32:
        return [(2.0**31, -1)]
    return [(2.0**31, 2**31 - 1), *[(math.nan, 0)] * (source is torch.float32)]


@_asking
def casts_as_corrected(source: torch.dtype, dtype: torch.dtype, gpu: int) -> bool:
    powers = torch.tensor([2.0**n for n in range(70)], dtype=source)
    x = torch.cat([_samples(source, 0) * 100, powers, -powers, powers * 1.3, powers * -1.3])
    expected = x.to(dtype)
    for least, integer in cast_corrections(source, dtype):
        expected[x.isnan() if math.isnan(least) else x >= least] = integer
    return _are_equal(x.cuda(gpu).to(dtype), expected)
