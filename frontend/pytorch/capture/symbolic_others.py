"""Traces a few more calls in another way, mostly by twin ops as in `symbolic_pools`.

Export would fix the sizes of a fractional pool and of a triangle's indices. It gets the shape and
the layout of `unique` wrong along a later axis. It cannot trace least squares at all.
"""

from functools import partial
from inspect import signature
from typing import Any

import torch
import torch.nn.functional as F
from torch.overrides import TorchFunctionMode

from torchloom.base.torch_internals import pytree, schema_of
from torchloom.frontend.pytorch.capture.symbolic_pools import TWINS, inferred_sizes
from torchloom.shape_lib.rules import OPS


def _define(name: str, kernel: Any, key: str = "Meta") -> Any:
    op = getattr(torch.ops.aten, name).default
    schema = str(schema_of(op)).removeprefix("aten::")
    TWINS.define(schema.replace("(int", "(SymInt").replace(", int", ", SymInt"))
    TWINS.impl(name, kernel, key)
    if key == "Meta":
        TWINS.impl(name, op, "CPU")
    for device in OPS[name].float32_under_autocast:
        torch.library.register_autocast(f"torchloom::{name}", device, torch.float32, lib=TWINS)
    return getattr(torch.ops.torchloom, name)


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
    if not (dim := options["dim"]):
        return func(x, **options)
    results = func(x.movedim(dim, 0), **options | {"dim": 0})
    if isinstance(results, torch.Tensor):
        return results.movedim(0, dim)
    return results[0].movedim(0, dim), *results[1:]


_TRACED: dict[Any, Any] = {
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
for _rank in (2, 3):
    _name = f"fractional_max_pool{_rank}d"
    _traced = partial(_traced_pool, _rank, _define(_name, partial(_fake_pool, _name)))
    _TRACED |= {getattr(F, _name + ending): _traced for ending in ("", "_with_indices")}


class SymbolicOthers(TorchFunctionMode):
    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if traced := _TRACED.get(func):
            return traced(func, *args, **kwargs or {})
        return func(*args, **kwargs or {})
