"""Supports TorchScript, which holds sizes in real tensors and reads them through ops."""

from collections.abc import Callable
from operator import attrgetter
from typing import Any

import torch
from torch.overrides import TorchFunctionMode

from torchloom.base.errors import CompileError
from torchloom.base.torch_internals import (
    OpOverload,
    current_tracer,
    is_fake,
    is_held_by_torch,
    python_behind,
    pytree,
    schema_of,
)

aten = torch.ops.aten


def _item(x: Any) -> Any:
    """`x.item()`, except that a constant made from a number arrives as that number."""
    return x.item() if isinstance(x, torch.Tensor) else x


def _equal(a: Any, b: Any) -> bool:
    """`torch.equal`, but also for numbers: TorchScript compares its constants to merge them."""
    if isinstance(a, torch.Tensor) and isinstance(b, torch.Tensor):
        return torch.equal(a, b)
    return type(a) is type(b) and repr(a) == repr(b)


# Ops that read a tensor's value, each with the Python call that `_ConstantReads` intercepts.
_READS: dict[Any, Callable[..., Any]] = {
    aten.item.default: _item,
    aten.is_nonzero.default: bool,
    aten.equal.default: _equal,
    aten.narrow.Tensor: lambda x, dim, start, length: x.narrow(dim, _item(start), length),
}


def _may_be_size(x: Any) -> bool:
    return isinstance(x, torch.Tensor) and not is_fake(x) and x.dim() == 0


class ScriptedSizes(TorchFunctionMode):
    """Lets sizes be read, and written to as by `size //= 2`."""

    def __init__(self) -> None:
        super().__init__()
        self.written: dict[int, torch.Tensor] = {}

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if not isinstance(func, OpOverload):
            return func(*args, **kwargs or {})
        if schema_of(func).is_mutable and args and _may_be_size(size := args[0]):
            self.written[id(size)] = size
            args = size.clone(), *args[1:]  # The graph needs the value before the write.
        return _READS.get(func, func)(*args, **kwargs or {})

    def __exit__(self, *failure: Any) -> None:
        super().__exit__(*failure)  # type: ignore[no-untyped-call]
        if not any(failure):
            for size in self.written.values():
                _write_to_a_copy(size, current_tracer())


def _write_to_a_copy(size: torch.Tensor, tracer: Any) -> None:
    """Redirects writes to a copy of `size`, which export recorded as an immutable constant."""
    constants = tracer.graph.find_nodes(op="get_attr")
    nodes = [node for node in constants if attrgetter(node.target)(tracer.root) is size]
    if not nodes or is_held_by_torch(size):
        raise CompileError("the model modifies its state, which a program never does")
    with tracer.graph.inserting_after(nodes[0]):
        copy = tracer.graph.call_function(aten.clone.default, (nodes[0],))
    copy.meta = dict(nodes[0].meta)
    for node in nodes:
        node.replace_all_uses_with(copy, lambda user: user is not copy)
        if not node.users:
            tracer.graph.erase_node(node)


class _Calling(torch.nn.Module):
    def __init__(self, function: Any) -> None:
        super().__init__()
        self.function = function

    def forward(self, *args: Any) -> Any:
        return self.function(*args)


def scripted_as_it_runs(model: Any, examples: Any) -> Any:
    """Wraps a TorchScript function in a module, if its Python source no longer does the same.

    Export runs that source, which keeps sizes dynamic. But its behaviour may have changed since it
    was scripted, for example through a global. Export does not look for a module's source.
    """
    if (python := python_behind(model)) and _differ(model, python, examples):
        return torch.jit.trace(_Calling(model), examples, check_trace=False)
    return model


def _differ(a: Callable[..., Any], b: Callable[..., Any], examples: Any) -> bool:
    try:
        with torch.no_grad(), torch.random.fork_rng([]):
            results = [
                f(*pytree.tree_map_only(torch.Tensor, torch.clone, examples)) for f in (a, b)
            ]
        torch.testing.assert_close(*results, equal_nan=True)
    except Exception:
        return True
    return False
