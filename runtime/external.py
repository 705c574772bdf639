"""Calls cuDNN and cuBLAS on a program's buffers, through the PyTorch that holds them.

So the choice of an algorithm, and settings such as TF32, are eager's own.
"""

import ctypes
import json
from collections.abc import Callable, Sequence
from functools import partial
from importlib import import_module
from itertools import islice
from operator import attrgetter
from typing import Any, NamedTuple

from torchloom.base.errors import DeviceError
from torchloom.runtime.cuda_driver import torch_failure

_MOST_REMEMBERED = 1 << 13


class Function(NamedTuple):
    path: str  # within torch
    tensors: tuple[int, ...]  # how many it may take
    options: tuple[str, ...] = ()
    strided_axes: tuple[int, ...] = ()
    """It reads a view in place if one of these axes is contiguous. Others must be dense."""
    takes_expanded: bool = True
    alignment: int = 1  # Its kernels fault unless each tensor starts on a multiple of these bytes.
    requires_bias: bool = False
    """It gets None for that, and then its options by position, which is quicker."""


FUNCTIONS = {
    "convolution": Function(
        "convolution",
        (2,),
        ("stride", "padding", "dilation", "transposed", "output_padding", "groups"),
        requires_bias=True,
    ),
    "matmul": Function("matmul", (2,), strided_axes=(-1, -2)),
    "linear": Function("nn.functional.linear", (2, 3)),
    "attention": Function(
        "nn.functional.scaled_dot_product_attention",
        (3, 4),
        ("is_causal", "scale", "enable_gqa"),
        strided_axes=(-1,),
        takes_expanded=False,  # A fused kernel has been wrong for keys with a stride of 0.
        alignment=16,
    ),
}


class _Layout(NamedTuple):
    offset: int
    shape: tuple[int, ...]
    strides: tuple[int, ...]


def layouts_of(description: dict[str, Any], words: Sequence[int]) -> list[_Layout]:
    numbers = iter(words)
    return [
        _Layout(next(numbers), tuple(islice(numbers, rank)), tuple(islice(numbers, rank)))
        for rank in description["ranks"]
    ]


class Call:
    """One `loom.external_call`, at given addresses and sizes. It keeps no memory alive."""

    def __init__(self, description: dict[str, Any], words: Sequence[int], device: Any) -> None:
        """`words` are the inputs' addresses, and then the op's `layouts`."""
        from torchloom.base.torch_tensors import autocast_disabled, tensor_at

        torch, self._autocast_disabled = import_module("torch"), autocast_disabled
        *dtypes, self._dtype = (getattr(torch, name) for name in description["dtypes"])
        *layouts, self._result = layouts_of(description, words[len(dtypes) :])
        inputs: list[Any] = [
            tensor_at(address + offset * dtype.itemsize, shape, strides, dtype, device)
            for address, dtype, (offset, shape, strides) in zip(words, dtypes, layouts)
        ]
        function = FUNCTIONS[description["function"]]
        options = description["options"]
        callee = attrgetter(function.path)(torch)
        self._run: Callable[[], Any] = partial(callee, *inputs, **options)
        if function.requires_bias:
            self._run = partial(callee, *inputs, None, *map(options.get, function.options))
        if any(x.data_ptr() % function.alignment for x in inputs):  # An argument may be a view.
            self._run = lambda: callee(*(x.clone() for x in inputs), **options)
        given = ", ".join(f"{x.dtype}{list(x.shape)}".removeprefix("torch.") for x in inputs)
        self._name = f"torch.{function.path}({given})"

    def __call__(self) -> Any:
        """A new tensor, in the layout that the program expects."""
        _, shape, strides = self._result
        try:
            with self._autocast_disabled():
                result = self._run()
            if result.stride() == strides and result.shape == shape and result.dtype is self._dtype:
                return result
            return self._laid_out(result)
        except RuntimeError as error:
            raise torch_failure(self._name, error) from error

    def _laid_out(self, result: Any) -> Any:
        """The layout of a result is up to the algorithm that PyTorch picks."""
        _, shape, strides = self._result
        if (result.shape, result.dtype) != (shape, self._dtype):
            given = f"{result.dtype}{list(result.shape)}"
            raise DeviceError(f"{self._name} gave {given}, and not {self._dtype}{list(shape)}")
        if all(own == wanted or n == 1 for n, own, wanted in zip(shape, result.stride(), strides)):
            return result
        return result.new_empty_strided(shape, strides).copy_(result)


class Calls:
    """Serves `abi.CALL`. torch's allocator repeats its addresses, so most calls are known."""

    def __init__(self, device: Any) -> None:
        self._device, self._known = device, dict[bytes, Call]()

    def make(self, table: int, size: int) -> Any:
        """The table's words are the address of a description in JSON, and those of a `Call`."""
        key = ctypes.string_at(table, size)
        if (call := self._known.get(key)) is None:
            if len(self._known) >= _MOST_REMEMBERED:
                self._known.clear()
            text, *words = memoryview(key).cast("q")
            call = self._known[key] = Call(json.loads(ctypes.string_at(text)), words, self._device)
        return call()
