"""Keeps pools dynamic where export would fix a size at the example's.

It does so for a kernel or an output size that comes from a dynamic size, for `ceil_mode`, and for
`max_pool1d`. Such a call is traced as a twin of the aten op, `torchloom::avg_pool2d` say, which
takes symbolic integers and never branches on one. The importer reads it as the op itself.
"""

import inspect
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch._prims_common import suggest_memory_format
from torch.overrides import TorchFunctionMode, redispatch_function

from torchloom.dialects.schemas import SCHEMAS
from torchloom.shape_lib.rules.pool import POOL_RANKS
from torchloom.shape_lib.windows import Window

_LIBRARY = torch.library.Library("torchloom", "FRAGMENT")
_FLOAT32_UNDER_AUTOCAST = ("avg_pool3d", "max_pool3d", "adaptive_max_pool3d")


class SymbolicPools(TorchFunctionMode):
    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name, kwargs = getattr(func, "__name__", ""), kwargs or {}
        if inspect.isfunction(func):
            if func.__module__ == "torch.nn.functional" and (
                "pool" in name or name == "interpolate"
            ):
                with self:  # The op is called further in.
                    return redispatch_function(func, types, args, kwargs)
        elif (name := name.removesuffix(".default")) in POOL_RANKS:
            arguments = _bound(name, args, kwargs)
            if _would_specialize(name, arguments):
                return getattr(torch.ops.torchloom, name)(**arguments)
        return func(*args, **kwargs)


def _bound(name: str, args: Any, kwargs: dict[str, Any]) -> dict[str, Any]:
    """All of a call's arguments by name, with a list wherever the schema has one."""
    arguments = {}
    for n, parameter in enumerate(getattr(torch.ops.aten, name).default._schema.arguments):
        key = parameter.name if n else "input"
        value = args[n] if n < len(args) else kwargs.get(key, parameter.default_value)
        if isinstance(parameter.type, torch.ListType) and not isinstance(value, list | tuple):
            value = [] if value is None else [value] * POOL_RANKS[name]
        arguments[key] = list(value) if isinstance(value, tuple) else value
    return arguments


def _would_specialize(name: str, arguments: dict[str, Any]) -> bool:
    def is_dynamic(value: Any) -> bool:
        items = value if isinstance(value, list | tuple) else [value]
        return any(isinstance(item, torch.SymInt) for item in items)

    if name == "max_pool1d" or arguments.get("ceil_mode"):
        if is_dynamic(getattr(arguments["input"], "shape", ())[-POOL_RANKS[name] :]):
            return True
    takes_symbols = name in ("adaptive_avg_pool2d", "adaptive_avg_pool3d")
    return not takes_symbols and any(map(is_dynamic, arguments.values()))


def _pooled_size(size: Any, window: Window) -> Any:
    """`windows.pooled_size`, in PyTorch's symbolic integers."""
    span = size + 2 * window.before - window.extent
    if not window.ceil_mode:
        return span // window.stride + 1
    last_start = torch.sym_min(span + window.stride, size + window.before) - 1
    return last_start // window.stride + 1


def _fake_results(name: str, *args: Any) -> Any:
    """Tensors of the right sizes and layout. The shape rule checks the arguments later."""
    arguments, rank = _bound(name, args, {}), POOL_RANKS[name]
    x, sizes = arguments["input"], arguments.get("output_size")
    if sizes is None:
        kernel, padding = arguments["kernel_size"], arguments["padding"]
        lists = kernel, arguments["stride"] or kernel, padding, padding
        columns = zip(*(items * rank for items in (*lists, arguments.get("dilation", [1]))))
        windows = (Window(*column, arguments["ceil_mode"]) for column in columns)
        sizes = list(map(_pooled_size, x.shape[-rank:], windows))
    keeps_layout = x.dim() == rank + 2 and (rank == 2 or name.startswith("max_pool3d"))
    layout = suggest_memory_format(x) if keeps_layout else torch.contiguous_format
    empty: Callable[..., torch.Tensor] = partial(
        torch.empty, (*x.shape[:-rank], *sizes), device=x.device, memory_format=layout
    )
    values = empty(dtype=x.dtype)
    return (values, empty(dtype=torch.int64)) if len(SCHEMAS[name].results) == 2 else values


for _name in POOL_RANKS:
    _op = getattr(torch.ops.aten, _name).default
    _schema = str(_op._schema).removeprefix("aten::").replace("Tensor self", "Tensor input")
    _LIBRARY.define(_schema.replace(", int", ", SymInt"))
    _LIBRARY.impl(_name, _op, "CPU")
    torch.library.register_fake(f"torchloom::{_name}", partial(_fake_results, _name), lib=_LIBRARY)
for _name in _FLOAT32_UNDER_AUTOCAST:
    torch.library.register_autocast(f"torchloom::{_name}", "cpu", torch.float32, lib=_LIBRARY)
