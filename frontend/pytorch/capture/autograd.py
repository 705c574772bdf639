"""Lets PyTorch's autograd run in a trace, so that the graph holds aten's backward ops.

A trace starts without it. A model that turns out to take a gradient is then traced again.
So is one that uses `torch.vmap`, whose batched tensors are plain ones below autograd.
"""

from bisect import bisect_right
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from operator import itemgetter
from typing import Any

import torch
from torch import Tensor, fx
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.overrides import TorchFunctionMode
from torch.utils.checkpoint import set_checkpoint_early_stop

from torchloom.base.errors import CompileError
from torchloom.base.torch_autograd import (
    leaves_behind,
    next_node_number,
    recording_below_autograd,
    running_node_number,
)
from torchloom.base.torch_dynamo import python_kernels
from torchloom.base.torch_internals import (
    OpOverload,
    OpOverloadPacket,
    current_tracer,
    is_fake,
    node_of,
    pytree,
    schema_of,
)
from torchloom.base.torch_tensors import is_in_transform
from torchloom.frontend.pytorch.aliases import written_by
from torchloom.frontend.pytorch.capture.eager_layouts import in_eager_layout
from torchloom.frontend.pytorch.capture.symbolic_pools import empty_in_order
from torchloom.frontend.pytorch.capture.twin_gradients import call_twin
from torchloom.frontend.pytorch.foreign_ops import OPS
from torchloom.frontend.pytorch.layouts import hint
from torchloom.frontend.pytorch.operators import VIEW_OR_COPY, function_name_of, op_name_of
from torchloom.frontend.pytorch.terms import Place, mark_new_nodes
from torchloom.frontend.pytorch.whole_ops import kernels_that_keep_ops_whole

_ACCUMULATING = {torch.autograd.backward, Tensor.backward}
_NEEDING_AUTOGRAD = {*_ACCUMULATING, torch.autograd.grad, Tensor.retain_grad, Tensor.register_hook}
_GRAD: Any = Tensor.grad
_UNREAD = (
    "the model calls backward(), but returns nothing that it computes from the gradients; "
    'a program leaves no .grad behind, so train with torch.compile(model, backend="torchloom")'
)


class NeedsAutograd(BaseException):
    """Ends a trace that has no autograd. It is no `Exception`, so that no model catches it."""


class _SparingGradients(TorchFunctionMode):
    """Puts back the `.grad` of real tensors, such as the parameters of a module in a closure."""

    def __init__(self) -> None:
        super().__init__()
        self._earlier: dict[int, tuple[Tensor, Tensor | None]] = {}

    def _set_aside(self, x: Tensor) -> None:
        """Each call starts without gradients."""
        if not is_fake(x) and x.is_leaf and id(x) not in self._earlier:
            self._earlier[id(x)], x.grad = (x, x.grad), None

    def __exit__(self, *error: Any) -> None:
        super().__exit__(*error)  # type: ignore[no-untyped-call]
        for x, gradient in self._earlier.values():
            x.grad = gradient


class WithoutAutograd(_SparingGradients):
    has_raised = False  # What cleans up afterwards must be left to run.

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if (func in _NEEDING_AUTOGRAD or is_in_transform()) and not self.has_raised:
            self.has_raised = True
            raise NeedsAutograd
        if func == _GRAD.__set__:
            self._set_aside(args[0])
        return func(*args, **kwargs or {})

    def detached(self, result: Any) -> Any:
        return result


class Autograd(_SparingGradients):
    """Records whole the calls that autograd has no part in, as a trace without it does."""

    def __init__(
        self, whole: Callable[[], AbstractContextManager[Any]], line: Callable[[], Place | None]
    ) -> None:
        super().__init__()
        self._whole, self._line = whole, line
        self._places: list[tuple[int, Place | None]] = []  # by the first node that a call makes
        self._accumulated: set[fx.Node] = set()  # what `backward()` added to the graph

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if func in (_GRAD.__get__, _GRAD.__set__):
            self._set_aside(args[0])
        if func in _ACCUMULATING:
            return self._backward(func, args, kwargs)
        if func is torch.autograd.grad or getattr(func, "__name__", "") in ("__get__", "__set__"):
            return func(*args, **kwargs)
        tensors = (x for x in pytree.tree_leaves((args, kwargs)) if isinstance(x, Tensor))
        is_seen = torch.is_grad_enabled() and any(x.requires_grad for x in tensors)
        if is_seen:
            self._places.append((next_node_number(), self._line()))
        # A reshape saves nothing, and `views.py` looks for it.
        if not is_in_transform() and (not is_seen or function_name_of(func) in VIEW_OR_COPY):
            with self._whole():
                return func(*args, **kwargs)
        if isinstance(func, OpOverload | OpOverloadPacket) and str(func).startswith("torchloom."):
            return call_twin(func, *args, **kwargs)
        return func(*args, **kwargs)

    def place_new_nodes(self, number: int) -> None:
        """A backward op gets the line of its forward op, which made that node of autograd."""
        count = bisect_right(self._places, number, key=itemgetter(0))
        if count and (place := self._places[count - 1][1]):
            mark_new_nodes(current_tracer().graph, place)

    def _backward(self, func: Any, args: Any, kwargs: Any) -> None:
        for leaf in leaves_behind(x for x in pytree.tree_leaves(args[0]) if isinstance(x, Tensor)):
            self._set_aside(leaf)
        graph = current_tracer().graph
        count = len(graph.nodes)
        func(*args, **kwargs)
        self._accumulated.update(list(graph.nodes)[count:])

    def detached(self, result: Any) -> Any:
        """The model's result, as a program gives it."""
        result = pytree.tree_map_only(
            Tensor, lambda y: y.detach() if y.requires_grad else y, result
        )
        tracer = current_tracer()
        needed = {node_of(y, tracer) for y in pytree.tree_leaves(result) if isinstance(y, Tensor)}
        for node in reversed(tracer.graph.nodes):
            if node in needed or (written_by(node) and node not in self._accumulated):
                needed.update(node.all_input_nodes)
        if self._accumulated and needed.isdisjoint(self._accumulated):
            raise CompileError(_UNREAD)
        return result


@contextmanager
def running_autograd(line: Callable[[], Place | None]) -> Iterator[Autograd]:
    """`line` tells where the model is."""

    def amend(op: Any, result: Any, *args: Any, **kwargs: Any) -> Any:
        """No torch function mode sees the ops of a backward pass."""
        if "_backward" in op.__name__:
            result = in_eager_layout(op, result, args, kwargs)
        if (number := running_node_number()) is not None:
            mode.place_new_nodes(number)
        return result

    with (
        python_kernels(kernels_that_keep_ops_whole()),
        recording_below_autograd(_in_place_of, amend) as whole,
        torch.enable_grad(),
        sdpa_kernel(SDPBackend.MATH),  # A fused kernel has a backward op of its own.
        set_checkpoint_early_stop(False),  # Its exception would upset export's stack of modules.
        Autograd(whole, line) as mode,
    ):
        yield mode


def _new_empty_strided(like: Tensor, sizes: Any, strides: Any, **options: Any) -> Tensor:
    """Autograd makes a dense tensor so, for a leaf's gradient or a write through a view."""
    order = tuple(sorted(range(len(sizes)), key=lambda axis: -hint(strides[axis])))
    return empty_in_order(like.new_empty((), **options), sizes, order)


def _in_place_of(op: Any, *args: Any, **kwargs: Any) -> Tensor | None:
    given = dict(zip((p.name for p in schema_of(op).arguments), args)) | kwargs
    written = pytree.tree_leaves([given.get(p.name) for p in schema_of(op).arguments if p.is_write])
    if any(isinstance(x, Tensor) and not is_fake(x) for x in written):  # Export would do it.
        raise CompileError("a hook or a backward function modifies a tensor that it refers to")
    is_strided = op is torch.ops.aten.new_empty_strided.default
    return _new_empty_strided(*args, **kwargs) if is_strided else None


def drop_unused_gradients(graph: fx.Graph) -> None:
    """`backward()` asks an op such as a convolution for its weights' gradients too."""
    for node in graph.nodes:
        names = [p.name for p in getattr(schema_of(node.target), "arguments", ())]
        if "output_mask" in names[: len(node.args)]:
            used = {user.args[1] for user in node.users if user.users}
            mask = node.args[position := names.index("output_mask")]
            node.update_arg(position, [is_on and n in used for n, is_on in enumerate(mask)])
            if OPS[op_name_of(node.target)].gives_statistics:  # Only its rule gives those a dtype.
                examples = enumerate(node.meta["val"])
                node.meta["val"] = tuple(y if n in used else None for n, y in examples)
