"""Keeps pools dynamic where export would fix a size at the example's.

It would for a kernel or an output size that comes from a dynamic size, for `ceil_mode`, and for
`max_pool1d`. Such a call is traced as a twin of the aten op, `torchloom::avg_pool2d` say, which
takes symbolic integers and never branches on one. The importer reads it as the op itself.
"""

import inspect
import math
import operator
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch.overrides import TorchFunctionMode

from torchloom.base.torch_internals import patched, pytree, schema_of, statically_known_true
from torchloom.frontend.pytorch.capture.eager_layouts import eager_order
from torchloom.passes.inference import infer
from torchloom.shape_lib.indices import Order
from torchloom.shape_lib.meta import ShapeError, TensorMeta, checked_when_lowered
from torchloom.shape_lib.ops import Twin
from torchloom.shape_lib.rules import OPS
from torchloom.shape_lib.symbolic import Dim, Sym, Symbol

TWINS = torch.library.Library("torchloom", "FRAGMENT")
_OPERATORS: dict[str, Callable[..., Any]] = {
    "floordiv": operator.floordiv,
    "min": torch.sym_min,
    "max": torch.sym_max,
}
# Python functions that call a pool but are not named for one of our pools.
_CALLERS_OF_POOLS = {
    F.interpolate,
    *(F.lp_pool1d, F.lp_pool2d, F.lp_pool3d),
    *(F.max_unpool1d, F.max_unpool2d, F.max_unpool3d),
    *(getattr(F, f"adaptive_max_pool{rank}d_with_indices") for rank in (1, 2, 3)),
}


def define_on_numbers(name: str, parameters: str, dtype: torch.dtype = torch.float32) -> None:
    """An op that only marks a place in a graph. PyTorch 2.11 passes a device to any such op."""
    TWINS.define(f"{name}({parameters}, *, Device? device=None) -> Tensor")
    TWINS.impl(
        name,
        lambda *_, device=None: torch.empty((), dtype=dtype, device=device or "cpu"),
        "CompositeExplicitAutograd",
    )


class SymbolicPools(TorchFunctionMode):
    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name, kwargs = getattr(func, "__name__", ""), kwargs or {}
        if inspect.isfunction(func):
            may_pool = OPS[name].pooled_axes or func in _CALLERS_OF_POOLS
            if may_pool and func.__module__ == "torch.nn.functional":
                # The op is called further in, so stay active. The patch keeps the function from
                # dispatching to this mode again.
                with self, patched(F, "has_torch_function_unary", lambda *_: False):
                    return func(*args, **kwargs)
        elif OPS[name := name.removesuffix(".default")].twin is not Twin.NEVER:
            arguments = _bound(name, args, kwargs)
            if _needs_twin(name, arguments):
                return getattr(torch.ops.torchloom, name)(**arguments)
        return func(*args, **kwargs)


def _bound(name: str, args: Any, kwargs: dict[str, Any]) -> dict[str, Any]:
    """All of a call's arguments by name, with a list wherever the schema has one."""
    arguments = {}
    for n, parameter in enumerate(schema_of(getattr(torch.ops.aten, name).default).arguments):
        key = parameter.name if n else "input"
        named = kwargs.get(key, kwargs.get(parameter.name, parameter.default_value))
        value = args[n] if n < len(args) else named
        if isinstance(parameter.type, torch.ListType) and not isinstance(value, list | tuple):
            value = [] if value is None else [value] * OPS[name].pooled_axes
        arguments[key] = list(value) if isinstance(value, tuple) else value
    return arguments


def _needs_twin(name: str, arguments: dict[str, Any]) -> bool:
    if OPS[name].twin is Twin.ALWAYS:
        return True
    sizes = arguments["input"].shape[-OPS[name].pooled_axes :] if arguments.get("ceil_mode") else ()
    return pytree.tree_any_only(torch.SymInt, lambda _: True, [*sizes, *arguments.values()])


def inferred_sizes(name: str, *arguments: Any) -> list[list[Any]]:
    """The sizes of each result by the op's shape rule, from all of its arguments."""
    values: dict[Sym, torch.SymInt] = {}

    def to_ours(x: Any) -> Any:
        if isinstance(x, torch.Tensor):
            return TensorMeta(tuple(map(to_ours, x.shape)), None)
        if isinstance(x, torch.SymInt):
            values[symbol := Symbol(str(x), low=0 if statically_known_true(x >= 0) else None)] = x
            return symbol
        return x

    def to_torch(size: Dim) -> Any:
        if isinstance(size, int):
            return size
        if size.op == "sum":
            return sum(math.prod(map(to_torch, factors), start=c) for factors, c in size.args)
        return values[size] if size in values else _OPERATORS[size.op](*map(to_torch, size.args))

    try:
        with checked_when_lowered():
            results = pytree.tree_leaves(infer(name, *pytree.tree_map(to_ours, arguments)))
    # Raised anew, so that it points at the user's line, not the rule's.
    except ShapeError as error:
        raise ValueError(f"{name}: {error}") from None
    return [list(map(to_torch, result.shape)) for result in results]


def empty_in_order(like: torch.Tensor, sizes: Sequence[Any], order: Order | None) -> torch.Tensor:
    axes = [*range(len(sizes))]
    places = list(order or axes)
    return like.new_empty([sizes[axis] for axis in places]).movedim(axes, places)


def _fake_results(name: str, x: torch.Tensor, *args: Any) -> Any:
    """Tensors of the sizes that the op's shape rule gives, in the layout that eager gives."""
    sizes, *indices = inferred_sizes(name, *_bound(name, (x, *args), {}).values())
    y = empty_in_order(x, sizes, eager_order(name, x))
    return (y, torch.empty_like(y, dtype=torch.int64)) if indices else y


def _define_twin(name: str) -> None:
    op = getattr(torch.ops.aten, name).default
    schema = str(schema_of(op)).removeprefix("aten::").replace("Tensor self", "Tensor input")
    TWINS.define(schema.replace(", int", ", SymInt"))
    TWINS.impl(name, op, "CPU")
    # register_fake would look up its caller's source, which slows the first compile.
    TWINS.impl(name, partial(_fake_results, name), "Meta")
    for device in OPS[name].float32_under_autocast:
        torch.library.register_autocast(f"torchloom::{name}", device, torch.float32, lib=TWINS)


for _name, _record in OPS.items():
    if _record.twin is not Twin.NEVER:
        _define_twin(_name)
