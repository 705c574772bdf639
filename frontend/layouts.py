"""How eager lays a tensor out in memory, read from the example that export recorded."""

from typing import Any

import torch
import torch.nn.functional as F
from torch.fx.experimental.symbolic_shapes import statically_known_true
from torch.overrides import TorchFunctionMode

from torchloom.errors import CompileError
from torchloom.shape_lib.indices import Order, strides_of

_CHANNELS_LAST: dict[Order, torch.memory_format] = {
    (0, 2, 3, 1): torch.channels_last,
    (0, 2, 3, 4, 1): torch.channels_last_3d,
}


def _hint(size: Any) -> int:
    """A size or a stride for the example inputs; one that depends on data is taken to be large."""
    if isinstance(size, int):
        return size
    expression = size.node.expr.xreplace(size.node.shape_env.backed_var_to_val)
    return int(expression.xreplace(dict.fromkeys(expression.free_symbols, 1024)))


def memory_order(x: Any, only_dense: bool = False) -> Order:
    """The axes of a tensor from outermost to innermost, preferring PyTorch's named formats."""
    if not isinstance(x, torch.Tensor):
        return ()
    sizes, strides = list(map(_hint, x.shape)), list(map(_hint, x.stride()))
    plain = tuple(range(x.dim()))
    moving = sorted((axis for axis in plain if sizes[axis] > 1), key=lambda axis: -strides[axis])
    steps = [strides[axis] for axis in moving]
    is_dense = tuple(steps) == strides_of([sizes[axis] for axis in moving])
    if 0 in sizes or 0 in steps or (only_dense and not is_dense):
        return plain
    for order in (plain, (*plain[:1], *plain[2:], *plain[1:2])):
        if [axis for axis in order if axis in moving] == moving:
            return order
    return (*(axis for axis in plain if axis not in moving), *moving)


def dense_order(x: torch.Tensor) -> Order:
    """As `memory_order`, for a use of the strides themselves: they must follow at every size."""
    order, step = memory_order(x), 1
    for axis in reversed(order if _hint(x.numel()) else ()):
        size, stride = x.shape[axis], x.stride(axis)
        if not (statically_known_true(size == 1) or statically_known_true(stride == step)):
            raise CompileError(
                "cannot use the strides of a tensor with gaps or overlaps; call .contiguous() first"
            )
        step *= size
    return order


class EagerLayouts(TorchFunctionMode):
    """Keeps channels last through the ops that do so in eager, but not on fake tensors."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **kwargs or {})
        names_dims = len(args) > 2 or "dims" in (kwargs or {})
        is_roll = func in (torch.roll, torch.Tensor.roll) and names_dims
        if is_roll or func in (F.group_norm, torch.group_norm):
            source = args[0] if args else kwargs["input"]
            if memory_format := _CHANNELS_LAST.get(memory_order(source)):
                return result.clone(memory_format=memory_format)
        return result
