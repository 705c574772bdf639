"""Keeps torchvision's resize, crops, padding and rotation from fixing a dynamic image's size.

Its Python rounds sizes with `int` and branches on them, so a trace holds for one aspect ratio at
best. While a model is captured, those few functions are replaced by forms without branches.
"""

import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial
from inspect import signature, unwrap
from types import FunctionType
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, sym_max, sym_min

from torchloom.base.torch_internals import patched, pytree, replaced, statically_known_true
from torchloom.base.torch_numbers import as_subclass_of_sym_int


class _Changed:
    """A size that equals no other, so that `resize` never takes its shortcut for equal sizes."""

    def __eq__(self, other: object) -> bool:
        return False


class _ChangedInt(_Changed, int):
    __hash__ = int.__hash__


class _ChangedSymInt(_Changed, torch.SymInt):  # type: ignore[misc]
    __hash__ = torch.SymInt.__hash__


def _has_dynamic(*numbers: Any) -> bool:
    return any(isinstance(n, torch.SymInt) for n in pytree.tree_leaves(numbers))


def _is_instance(x: Any, kinds: Any) -> bool:
    """One number stands for both sides of an image, if it is an `int`."""
    return isinstance(x, kinds) or (isinstance(x, torch.SymInt) and issubclass(int, kinds))


def _resized_size(original: Any, sizes: Any, size: Any, max_size: Any, *options: Any) -> Any:
    if size is not None and len(size) == 2:
        new = list(size)
    else:
        if not _has_dynamic(size, max_size) or (size and max_size and max_size <= size[0]):
            original((1, 1), size, max_size, *options)  # It checks the arguments.
        if size is None:
            new = [max_size * side // sym_max(*sizes) for side in sizes]
        else:
            # The maximum changes nothing, but tells export that a smaller crop fits.
            new = [sym_max(size[0] * side // sym_min(*sizes), size[0]) for side in sizes]
            if max_size is not None:
                longest = sym_max(*new)
                new = [side * sym_min(longest, max_size) // longest for side in new]
    return [
        _ChangedInt(n) if isinstance(n, int) else as_subclass_of_sym_int(_ChangedSymInt, n)
        for n in new
    ]


def _padded_narrow(image: Tensor, axis: int, start: Any, length: Any, *margins: Any) -> Tensor:
    padded = F.pad(image, [0, 0] * (-1 - axis) + list(margins))
    return padded.narrow(axis, start + margins[0], length)


def _crop(original: Any, image: Tensor, top: Any, left: Any, height: Any, width: Any) -> Tensor:
    for axis, start, length in ((-2, top, height), (-1, left, width)):
        margins = sym_max(-start, 0), sym_max(start + length, 0)
        image = _padded_narrow(image, axis, start, length, *margins)
    return image


def _center_crop(original: Any, image: Tensor, output_size: Any) -> Tensor:
    sizes = list(output_size) if isinstance(output_size, Sequence) else [torch.sym_int(output_size)]
    if len(sizes) not in (1, 2):
        return original(image, output_size)  # type: ignore[no-any-return]
    for axis, length in ((-2, sizes[0]), (-1, sizes[-1])):
        excess = image.shape[axis] - length
        cut, lack = sym_max(excess, 0), sym_max(-excess, 0)
        start = (cut + cut // 2 % 2) // 2  # Half of it, rounded to even.
        if statically_known_true(excess >= 0):
            image = image.narrow(axis, start, length)
        else:
            image = _padded_narrow(image, axis, start - lack // 2, length, length, length)
    return image


def _pad_symmetric(original: Any, image: Tensor, padding: Sequence[int]) -> Tensor:
    image = F.pad(image, [min(margin, 0) for margin in padding])
    for axis, margins in ((-1, padding[:2]), (-2, padding[2:])):
        before, after = (max(margin, 0) for margin in margins)
        leading = image.narrow(axis, 0, before)
        trailing = image.narrow(axis, image.shape[axis] - after, after)
        image = torch.cat([leading.flip(axis), image, trailing.flip(axis)], axis)
    return image.contiguous()  # The original's result is contiguous too.


def _rotate(original: Any, image: Tensor, angle: float, *options: Any) -> Any:
    """Without a center, it asks whether the image is square. Only a right angle needs to know."""
    interpolation, expand, center, fill = options
    if center is None and angle % 90:
        center = [image.shape[-1] * 0.5, image.shape[-2] * 0.5]
    return original(image, angle, interpolation, expand, center, fill)


def _expanded_size(original: Any, matrix: Sequence[float], w: int, h: int) -> Any:
    """In a trace torchvision uses another formula than in eager, which can be a pixel off."""
    with patched(torch.compiler, "is_compiling", lambda _: False):
        return original([float(x) for x in matrix], int(w), int(h))


_FOR_DYNAMIC_SIZES: dict[tuple[str, str], Callable[..., Any]] = {
    ("functional", "_compute_resized_output_size"): _resized_size,
    ("functional", "center_crop"): _center_crop,
    ("_functional_tensor", "crop"): _crop,
    ("_functional_tensor", "_pad_symmetric"): _pad_symmetric,
    ("v2.functional._geometry", "center_crop_image"): _center_crop,
    ("v2.functional._geometry", "crop_image"): _crop,
    ("v2.functional._geometry", "rotate_image"): _rotate,
}


def _if_dynamic(replacement: Any, original: Any, /, *args: Any, **kwargs: Any) -> Any:
    """The first argument is an image, or its height and width."""
    call = signature(original).bind(*args, **kwargs)
    call.apply_defaults()
    sizes = getattr(call.args[0], "shape", call.args[0])
    wanted = [call.arguments.get(name) for name in ("size", "max_size", "output_size")]
    if isinstance(sizes, Sequence) and _has_dynamic(*sizes[-2:], wanted):
        return replacement(original, *call.args)
    return original(*call.args)


_REPLACEMENTS: dict[tuple[str, str], Callable[..., Any]] = {
    **{key: partial(_if_dynamic, function) for key, function in _FOR_DYNAMIC_SIZES.items()},
    ("v2.functional._geometry", "_compute_affine_output_size"): _expanded_size,
}


def _forward(*args: Any, _to: Any, **kwargs: Any) -> Any:
    return _to(*args, **kwargs)


@contextmanager
def diverted(function: Any, replacement: Callable[..., Any]) -> Iterator[None]:
    """Replaces the function's code in place, since dispatch tables and imports refer to it."""
    saved = function.__code__, function.__kwdefaults__
    original = FunctionType(function.__code__, function.__globals__, None, function.__defaults__)
    function.__kwdefaults__ = {"_to": partial(replacement, original)}
    function.__code__ = _forward.__code__
    try:
        yield
    finally:
        function.__code__, function.__kwdefaults__ = saved


@contextmanager
def size_generic_torchvision() -> Iterator[None]:
    """Does nothing unless the user has imported torchvision."""
    with ExitStack() as stack:
        for module in {module for module, _ in _REPLACEMENTS}:
            if functions := sys.modules.get(f"torchvision.transforms.{module}"):
                stack.enter_context(replaced(functions, "isinstance", _is_instance))
        for (module, name), replacement in _REPLACEMENTS.items():
            if function := getattr(sys.modules.get(f"torchvision.transforms.{module}"), name, None):
                stack.enter_context(diverted(unwrap(function), replacement))
        yield
