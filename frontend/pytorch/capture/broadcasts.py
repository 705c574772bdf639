"""Lets a slice such as `x[:, -1:]` broadcast, though its size is a formula.

That size is 1 unless `x` is too short, but only a static 1 broadcasts. So where the example needs
it, the size is assumed to be 1.
"""

from collections.abc import Sequence
from functools import cache
from typing import Any

import torch
from torch import SymInt, Tensor
from torch.overrides import TorchFunctionMode

from torchloom.base.torch_internals import pytree
from torchloom.base.torch_numbers import depends_on_data, example_of, expression_of
from torchloom.frontend.pytorch.operators import function_name_of

_EXPANDING = ("expand", "expand_as", "broadcast_to")
# These broadcast their operands too, but have no op that PyTorch tags as pointwise.
_UNTAGGED = ("and", "or", "xor", "floordiv", "floor_divide", "mod", "copy", "broadcast_tensors")


@cache
def _broadcasts(name: str) -> bool:
    name = name.strip("_")
    packet = getattr(torch.ops.aten, name, None) if name.isidentifier() else None
    overloads = [getattr(packet, x) for x in getattr(packet, "overloads", list)()]
    return name in _UNTAGGED + _EXPANDING or any(torch.Tag.pointwise in x.tags for x in overloads)


def _in_example(size: Any) -> Any:
    return example_of(size) if isinstance(size, SymInt) else size


def _is_formula_for_one(size: Any) -> bool:
    is_formula = isinstance(size, SymInt) and not expression_of(size).is_Atom
    return is_formula and not depends_on_data(size) and example_of(size) == 1


def _with_static_ones(x: Tensor, shapes: Sequence[Sequence[Any]]) -> Tensor:
    for axis in range(-x.dim(), 0):
        others = (_in_example(shape[axis]) for shape in shapes if len(shape) >= -axis)
        is_needed = _is_formula_for_one(x.shape[axis]) and not {1, -1, None}.issuperset(others)
        if is_needed and x.shape[axis] == 1:  # Asking makes it an assumption.
            x = x.select(axis, 0).unsqueeze(axis)
    return x


class BroadcastSlices(TorchFunctionMode):
    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name, kwargs = function_name_of(func), kwargs or {}
        if _broadcasts(name):
            operands = pytree.tree_leaves((args, kwargs))
            shapes: list[Sequence[Any]] = [x.shape for x in operands if isinstance(x, Tensor)]
            if name in _EXPANDING:
                shapes.append([x for x in operands if isinstance(x, int | SymInt)])
            if any(_is_formula_for_one(size) for shape in shapes for size in shape):
                args, kwargs = pytree.tree_map_only(
                    Tensor, lambda x: _with_static_ones(x, shapes), (args, kwargs)
                )
        return func(*args, **kwargs)
