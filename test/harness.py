"""Compares compiled programs with eager PyTorch, by the numerical contract.

One line in a table is one test: `"name": case(function, *inputs)`, and then
`test_it = checked(TABLE)`. It runs on both back ends, and as plain linalg in the interpreter.
"""

import resource
import zlib
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cache, partial
from pathlib import Path

import devices
import pytest
import torch
from torch.utils import _pytree as pytree

import torchloom
from torchloom.base.collector import collector_paused
from torchloom.compiler import build_program
from torchloom.driver.compilation import import_entry, lower_module
from torchloom.frontend.mlir.parser import parse_text
from torchloom.frontend.pytorch.capture.export import capture

TOLERANCES = {
    torch.float64: 1e-12,
    torch.float32: 1e-5,
    torch.float16: 2 * 2.0**-10,
    torch.bfloat16: 2 * 2.0**-7,
}
ANY_SIZE = {2: torch.export.Dim.DYNAMIC, 3: torch.export.Dim.DYNAMIC}


def since(release, reason):
    return pytest.mark.skipif(torch.__version__ < release, reason=f"before {release}, {reason}")


KNOWN_SLICES = since("2.14", "a slice's size may be unknown, and the model is then refused")


def _generator(*key):
    return torch.Generator().manual_seed(zlib.crc32(repr(key).encode()))


def randn(*shape, dtype=torch.float32, seed=0):
    """The same numbers whichever tests run, and in whatever order."""
    return torch.randn(shape, generator=_generator(shape, seed)).to(dtype)


def integers(*shape, low=0, high=256, dtype=torch.uint8, seed=0):
    return torch.randint(low, high, shape, generator=_generator(shape, seed)).to(dtype)


def channels_last(x):
    return x.movedim(1, -1).contiguous().movedim(-1, 1)


def with_holes(x):
    """A NaN, an infinity, and a corner of minus infinity."""
    x = x.clone()
    flat = x.view(-1)
    flat[len(flat) // 5], flat[len(flat) // 2] = float("nan"), float("inf")
    x[..., -2:, -2:] = float("-inf")
    return x


def assert_same(actual, expected, exact=False, tolerance=None, layout=True):
    """Same nesting, dtypes, shapes and layouts; integers equal, floats within the contract."""
    (ours, our_nesting), (theirs, their_nesting) = map(pytree.tree_flatten, (actual, expected))
    assert our_nesting == their_nesting
    for a, e in zip(ours, theirs):
        if not isinstance(e, torch.Tensor):
            assert (a, type(a)) == (e, type(e))
            continue
        assert (a.dtype, a.shape) == (e.dtype, e.shape)
        finite = e[e.isfinite()].double().abs()
        largest = finite.max().item() if finite.numel() else 0
        share = 0 if exact or e.dtype not in TOLERANCES else tolerance or TOLERANCES[e.dtype]
        torch.testing.assert_close(a, e, rtol=0, atol=share * largest, equal_nan=True)
        if layout and e.numel() and torch.empty_like(e).stride() == e.stride():
            strides = [[s for s, n in zip(x.stride(), x.shape) if n > 1] for x in (a, e)]
            assert strides[0] == strides[1]


@contextmanager
def memory_cap(spare=1 << 30):
    used = int(Path("/proc/self/statm").read_text().split()[0]) * resource.getpagesize()
    soft, hard = resource.getrlimit(resource.RLIMIT_AS)
    resource.setrlimit(resource.RLIMIT_AS, (used + spare, hard))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_AS, (soft, hard))


def as_loops(exported):
    module, calling = import_entry(exported, None, None)
    lower_module(module, "loops", lambda step: None)
    return module, calling


def as_linalg(exported):
    """The printed linalg, parsed again and interpreted: the plain meaning, with no schedule."""
    return build_program(parse_text(torchloom.lower(exported, to="linalg")), None, "interpreter")


def compile_on(backend, model, inputs=None):
    if backend in ("native", "interpreter"):
        return torchloom.compile(model, inputs, backend=backend)
    return devices.compile_for(backend, model, inputs)


def tensors_of(nest):
    return [leaf for leaf in pytree.tree_leaves(nest) if isinstance(leaf, torch.Tensor)]


@dataclass
class Case:
    function: object
    inputs: tuple
    dynamic: object = None  # as `dynamic_shapes`
    also: tuple = ()  # further inputs for the same compiled program
    exact: bool = False
    tolerance: float | None = None
    reference: object = None  # where eager lacks the op or is wrong
    layout: bool = True
    backends: tuple = ("native", "interpreter", "linalg")

    def check(self):
        exported = capture(self.function, self.inputs, self.dynamic)
        loops = cache(partial(as_loops, exported))  # Both back ends run the same ones.
        is_exempt = devices.chosen == "plain" and "linalg" not in self.backends
        for backend in [devices.chosen] if devices.chosen and not is_exempt else self.backends:
            is_plain = backend == "linalg"
            if backend in ("native", "interpreter"):
                program = build_program(*loops(), backend)
            else:
                program = as_linalg(exported) if is_plain else compile_on(backend, exported)
            for inputs in (self.inputs, *self.also):
                before = [x.clone() for x in tensors_of(inputs)]
                with torch.no_grad():
                    expected = (self.reference or self.function)(*inputs)
                actual = program(*tensors_of(inputs)) if is_plain else program(*inputs)
                if is_plain:
                    actual, expected = tensors_of(actual), tensors_of(expected)
                try:
                    assert_same(actual, expected, self.exact, self.tolerance, self.layout)
                except AssertionError as error:
                    error.add_note(f"on {backend}, for {[list(x.shape) for x in before]}")
                    raise
                assert_same(tensors_of(inputs), before, exact=True, layout=False)


def case(function, *inputs, **options):
    return Case(function, inputs, **options)


def checked(cases):
    @pytest.mark.parametrize("name", cases)
    def test(name):
        with collector_paused():
            cases[name].check()

    test.cases = cases
    return test


def checked_on_gpu(cases):
    """For cases that other tests emulate. Only a device can show a race, or what cuDNN does."""

    @pytest.mark.parametrize("name", cases)
    def test(name, gpu):
        cases[name].check()

    return test
