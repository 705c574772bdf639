"""Traces a few more calls in another way, mostly by twin ops as in `symbolic_pools`.

Export would fix the sizes of a fractional pool and of a triangle's indices. It gets the shape and
the layout of `unique` wrong along a later axis. It cannot trace least squares at all. Older
releases cannot trace quantiles either, and give counts the dtype of what is counted. Norms ask
about the size of a batch.
"""

import math
from collections.abc import Sequence
from functools import partial
from inspect import signature
from typing import Any

import torch
import torch.nn.functional as F
from torch.overrides import TorchFunctionMode

from torchloom.base.torch_internals import insist_on, pytree, schema_of, statically_known_true
from torchloom.frontend.pytorch.capture.symbolic_pools import TWINS, inferred_sizes
from torchloom.frontend.pytorch.layouts import has_example
from torchloom.shape_lib.rules import OPS


def _define(name: str, kernel: Any, key: str = "Meta") -> Any:
    function, _, overload = name.partition(".")
    op = getattr(getattr(torch.ops.aten, function), overload or "default")
    schema = str(schema_of(op)).removeprefix("aten::")
    TWINS.define(schema.replace("(int", "(SymInt").replace(", int", ", SymInt"))
    TWINS.impl(name, kernel, key)
    if key == "Meta":
        TWINS.impl(name, op, "CPU")
    twin = getattr(getattr(torch.ops.torchloom, function), overload or "default")
    return partial(_under_autocast, OPS[name].float32_under_autocast, twin)


def _under_autocast(devices: Sequence[str], twin: Any, *args: Any, **kwargs: Any) -> Any:
    """Widens 16-bit floats, where autocast would for the op itself."""

    def widened(x: torch.Tensor) -> torch.Tensor:
        is_on = x.device.type in devices and torch.is_autocast_enabled(x.device.type)
        return x.float() if is_on and x.dtype in (torch.float16, torch.bfloat16) else x

    return twin(*pytree.tree_map_only(torch.Tensor, widened, args), **kwargs)


def _is_dynamic(*sizes: Any) -> bool:
    return pytree.tree_any_only(torch.SymInt, lambda _: True, sizes)


def _fake_pool(name: str, x: torch.Tensor, *arguments: Any) -> Any:
    sizes, _ = inferred_sizes(name, x, *arguments)
    return x.new_empty(sizes), x.new_empty(sizes, dtype=torch.int64)


def _traced_pool(rank: int, twin: Any, func: Any, *args: Any, **kwargs: Any) -> Any:
    call = signature(F.fractional_max_pool2d_with_indices).bind(*args, **kwargs)
    call.apply_defaults()
    x, kernel, size, ratio, _, samples = call.args
    if samples is None:
        raise ValueError("a fractional pool draws random numbers unless it gets _random_samples")
    if (size or ratio) is None or not _is_dynamic(tuple(x.shape), kernel, size):
        return func(*args, **kwargs)

    def per_axis(value: Any) -> list[Any]:
        return list(value) if isinstance(value, list | tuple) else [value] * rank

    if size is None:
        size = [torch.sym_int(n * share) for n, share in zip(x.shape[-rank:], per_axis(ratio))]
    results = twin(x, per_axis(kernel), per_axis(size), samples)
    return results if func.__name__.endswith("_with_indices") else results[0]


def _indices(name: str, *sizes: Any, **options: Any) -> Any:
    if not _is_dynamic(sizes):
        return getattr(torch.ops.aten, name)(*sizes, **options)
    [shape] = inferred_sizes(name, *(*sizes, 0)[:3], None, None, None, None)
    options.setdefault("dtype", torch.int64)
    return torch.empty(shape, **options)


def _traced_indices(twin: Any, func: Any, *args: Any, **kwargs: Any) -> Any:
    return (twin if _is_dynamic(args, kwargs) else func)(*args, **kwargs)


def _fake_solution(x: torch.Tensor, sides: torch.Tensor, rcond: Any = None, **options: Any) -> Any:
    shapes = inferred_sizes("linalg_lstsq", x, sides, rcond, options.get("driver"))
    solution, residuals, rank, spectrum = map(x.new_empty, shapes)
    if sides.dim() == x.dim():
        solution = x.new_empty(solution.mT.shape).mT
    return solution, residuals, rank.long(), spectrum


def _traced_solution(twin: Any, func: Any, *args: Any, **kwargs: Any) -> Any:
    given = [kwargs.pop(name) for name in ("input", "b") if name in kwargs]
    return vars(torch.return_types)["linalg_lstsq"](twin(*args, *given, **kwargs))


def _traced_unique(func: Any, x: torch.Tensor, **options: Any) -> Any:
    dim = options["dim"]
    results = func(x.movedim(dim, 0), **options | {"dim": 0}) if dim else func(x, **options)
    (values, *counts), nest = pytree.tree_flatten(results)
    values = values.movedim(0, dim) if dim else values
    return pytree.tree_unflatten([values, *(_as(torch.int64, y) for y in counts)], nest)


def _traced_counts(func: Any, input: torch.Tensor, weights: Any = None, minlength: Any = 0) -> Any:
    counts = func(input, weights, minlength)
    if weights is None or statically_known_true(input.numel() == 0):
        return _as(torch.int64, counts)
    return _as(torch.float32 if weights.dtype == torch.float32 else torch.float64, counts)


def _as(dtype: torch.dtype, x: torch.Tensor) -> torch.Tensor:
    return x if x.dtype == dtype else x.to(dtype)


def _fake_quantiles(
    name: str,
    x: torch.Tensor,
    q: Any,
    dim: Any = None,
    keepdim: bool = False,
    interpolation: str = "linear",
) -> torch.Tensor:
    [sizes] = inferred_sizes(name, x, q, dim, keepdim, interpolation)
    if isinstance(q, torch.Tensor) and q.dim():
        return x.new_empty([*sizes[1:], sizes[0]]).movedim(-1, 0)
    return x.new_empty(sizes)


def _traced_quantiles(
    twins: Sequence[Any], func: Any, input: torch.Tensor, q: Any, *args: Any, **kwargs: Any
) -> Any:
    if not kwargs.keys() <= {"dim", "keepdim", "interpolation"}:  # such as `out`, or `axis`
        return func(input, q, *args, **kwargs)
    return twins[not isinstance(q, torch.Tensor)](input, q, *args, **kwargs)


def _traced_norm(func: Any, *args: Any, **kwargs: Any) -> Any:
    """A batch's own statistics need more than one value, which no trace knows of a selection."""
    call = signature(func).bind(*args, **kwargs)
    x = call.args[0]
    if call.arguments.get("training") and not all(map(has_example, x.shape)):
        insist_on(math.prod(x.shape[2:], start=x.shape[0]) != 1)
    return func(*args, **kwargs)


_TRACED: dict[Any, Any] = {
    F.batch_norm: _traced_norm,
    **dict.fromkeys((torch.bincount, torch.Tensor.bincount), _traced_counts),
    **{
        getattr(owner, name): _traced_unique
        for owner in (torch, torch.Tensor)
        for name in ("unique", "unique_consecutive")
    },
    torch.linalg.lstsq: partial(_traced_solution, _define("linalg_lstsq", _fake_solution)),
}
for _name in ("tril_indices", "triu_indices"):
    _twin = _define(_name, partial(_indices, _name), "CompositeExplicitAutograd")
    _TRACED[getattr(torch, _name)] = partial(_traced_indices, _twin)
for _name in ("quantile", "nanquantile"):
    _twins = [_define(x, partial(_fake_quantiles, x)) for x in (_name, f"{_name}.scalar")]
    _TRACED |= {
        getattr(x, _name): partial(_traced_quantiles, _twins) for x in (torch, torch.Tensor)
    }
for _rank in (2, 3):
    _name = f"fractional_max_pool{_rank}d"
    _traced = partial(_traced_pool, _rank, _define(_name, partial(_fake_pool, _name)))
    _TRACED |= {getattr(F, _name + ending): _traced for ending in ("", "_with_indices")}


class SymbolicOthers(TorchFunctionMode):
    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if traced := _TRACED.get(func):
            return traced(func, *args, **kwargs or {})
        return func(*args, **kwargs or {})
