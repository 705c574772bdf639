"""Keeps the work that a call puts off in its place among the GPU's other work.

A call records for one device and one stream: those that are current at its first op on a GPU.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cache
from typing import Any

import torch

from torchloom.base import torch_tensors
from torchloom.deferred.layouts import Eager


@cache
def wrap_ordering_methods(wrap: Callable[[Any], Any]) -> None:
    """For good. They order other work after what a stream has been given so far."""
    cuda = torch.cuda
    for cls, name in (
        (cuda.Event, "record"),  # `wait_stream` calls it.
        (cuda.Stream, "synchronize"),
        (cuda.CUDAGraph, "capture_begin"),
        (cuda.CUDAGraph, "capture_end"),
    ):
        setattr(cls, name, wrap(getattr(cls, name)))


class Home:
    def __init__(self) -> None:
        self.gpu, self.stream = torch.cuda.current_device(), torch.cuda.current_stream()
        self._identity = torch_tensors.current_stream()
        self.is_capturing = torch.cuda.is_current_stream_capturing()

    def is_current(self) -> bool:
        return bool(torch_tensors.current_stream() == self._identity)

    def check(self, gpu: int) -> None:
        if gpu != self.gpu:
            raise Eager("a tensor is not on the current GPU")

    @contextmanager
    def visited(self) -> Iterator[None]:
        """What is queued within is on the call's stream. The current one then waits for it."""
        if self.is_current():
            yield
            return
        other = torch.cuda.current_stream(self.gpu)
        with torch.cuda.stream(self.stream):
            yield
        other.wait_stream(self.stream)
