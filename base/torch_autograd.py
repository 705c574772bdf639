"""PyTorch's private API for running autograd within a trace."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager, contextmanager
from typing import Any

import torch
from torch._decomp import decomposition_table, meta_table
from torch._subclasses.fake_impls import op_implementations_dict
from torch.autograd.grad_mode import _force_original_view_tracking
from torch.fx.experimental.proxy_tensor import (
    PreDispatchTorchFunctionMode,
    ProxyTorchDispatchMode,
    get_proxy_mode,
)

from torchloom.base.torch_internals import patched

_AUTOCAST = (torch.amp.autocast_mode._enter_autocast, torch.amp.autocast_mode._exit_autocast)


@contextmanager
def recording_below_autograd(
    before: Callable[..., Any], after: Callable[..., Any]
) -> Iterator[Callable[[], AbstractContextManager[Any]]]:
    """Has the trace record the ops that autograd sees, and not the calls that they are part of.

    Otherwise the graph lacks what those ops save, such as a max pool's indices. `before` gets each
    op and its arguments, and may give a result in its place. `after` gets the op, its result and
    its arguments, and gives the result.
    The context that this yields goes back to recording whole calls.
    """
    above: Any = get_proxy_mode()

    class Below(ProxyTorchDispatchMode):
        def __torch_dispatch__(
            self, func: Any, types: Any, args: Any = (), kwargs: Any = None
        ) -> Any:
            with torch._C.DisableTorchFunction():
                with self:
                    result = before(func, *args, **kwargs or {})
                if result is not None:
                    return result
                result = super().__torch_dispatch__(func, types, args, kwargs)
                with self:
                    return after(func, result, *args, **kwargs or {})

    def note(original: Any, mode: Any, func: Any, types: Any, args: Any = (), kwargs: Any = None):  # type: ignore[no-untyped-def]
        """Export has nodes for grad mode and `torch.func`, but their work is done in the trace."""
        if func in _AUTOCAST:
            return original(mode, func, types, args, kwargs)
        return func(*args, **kwargs or {})

    below = Below(above.tracer, above.tracing_mode, False, above._allow_fake_constant, False)
    with (
        patched(PreDispatchTorchFunctionMode, "__torch_function__", note),
        torch.autograd.set_multithreading_enabled(False),  # Our hooks are for one thread.
        _force_original_view_tracking(True),  # and not `as_strided`
        below,
    ):
        yield lambda: above


def is_below_autograd() -> bool:
    """Whether a trace records so now. False while a recorded op computes its fake result."""
    return not getattr(get_proxy_mode(), "pre_dispatch", True)


def next_node_number() -> int:
    """Autograd numbers its nodes as it makes them."""
    return torch._C._autograd._get_sequence_nr()


def running_node_number() -> int | None:
    node = torch._C._current_autograd_node()
    return None if node is None else node._sequence_nr()


def has_symbolic_fake_kernel(op: Any) -> bool:
    """Those that are written in C++ fix dynamic sizes."""
    return op in meta_table or op in decomposition_table or op in op_implementations_dict


@contextmanager
def faked_by_meta_kernels(ops: Iterable[Any]) -> Iterator[None]:
    """Export fakes an op that it keeps whole by its composite kernel, unless the op has a rule."""
    rules = {op: lambda *_, **__: NotImplemented for op in ops if op not in op_implementations_dict}
    op_implementations_dict.update(rules)
    try:
        yield
    finally:
        for op in rules:
            op_implementations_dict.pop(op, None)


def leaves_behind(results: Iterable[torch.Tensor]) -> list[torch.Tensor]:
    """The tensors whose `.grad` a backward pass from `results` adds to."""
    results = list(results)
    pending: list[Any] = [y.grad_fn for y in results if y.grad_fn]
    seen = set(pending)
    while pending:
        new = {node for node, _ in pending.pop().next_functions if node} - seen
        seen |= new
        pending += new
    return [
        *(y for y in results if y.is_leaf),
        *(x.variable for x in seen if hasattr(x, "variable")),
    ]
