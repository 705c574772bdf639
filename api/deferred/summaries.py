"""Records a pure function of a library as one op, and then skips its Python.

A change of hue is some seventy calls of torch functions, and recording them takes longer than
computing the pixels does. So such a function is recorded once for each kind of arguments.
"""

from collections.abc import Callable
from enum import Enum
from functools import wraps
from typing import Any, NamedTuple, NoReturn

import torch

from torchloom.base import torch_tensors
from torchloom.deferred.buffers import Buffer
from torchloom.deferred.layouts import CPU, LARGE, REMEMBERED, Eager, Layout
from torchloom.deferred.nodes import FUNCTION, INPUT, Node, Op, frozen, given, op
from torchloom.deferred.placeholders import ALIAS
from torchloom.deferred.record import Record, current
from torchloom.deferred.segments import Segment

_CONSTANT_TYPES = {int, float, bool, str, type(None), torch.dtype}
_MOST_CONSTANT_ELEMENTS = 16


class _Summary(NamedTuple):
    """What a function does with one kind of arguments."""

    op: Op | None  # None if it leaves its first image as it is
    operands: list[Any]  # each is a constant's node, or the position of an image
    numbers: list[float]
    layout: Layout | None  # None if it gives its first image
    cls: type[torch.Tensor]
    stream: Any = None
    """If it has constants on a GPU. Another stream might read them too early, or too late."""


_summaries: dict[Any, _Summary | None] = {}


def _kind(r: Record, x: Any, images: list[torch.Tensor]) -> Any:
    kind = type(x)
    if kind in _CONSTANT_TYPES:
        return kind, repr(x) if x == 0 else x  # -0.0 equals 0.0.
    if kind is list or kind is tuple:
        return kind, *[_kind(r, item, images) for item in x]
    if isinstance(x, Enum):
        return x
    layout = r.layout(x)
    if (alias := getattr(x, ALIAS, None)) is None and layout.numel <= _MOST_CONSTANT_ELEMENTS:
        if layout.gpu != CPU:
            raise Eager("to read its constants would mean waiting for the GPU")
        return layout, repr(frozen(x.tolist()))
    if alias.storage.memory is not None if alias else layout.numel < LARGE:
        raise Eager("its input is small, or in memory already")
    images.append(x)
    return layout, kind


def _call(function: Callable[..., Any], r: Record, args: Any, kwargs: Any) -> Any:
    images: list[torch.Tensor] = []
    with torch_tensors.functions_unwatched():
        kinds = _kind(r, (*args, *kwargs.values()), images)
    key = function, kinds, torch_tensors.labels_results(), *kwargs
    home = r.owner.home
    is_cast = torch.is_autocast_enabled("cpu") or (home and torch.is_autocast_enabled("cuda"))
    if not images or is_cast or r.obstacle():
        raise Eager("it has no image, or its ops may now do something else")
    summary = _summaries.get(key, ...)
    if home and summary is not None:
        stream = home.stream if summary is ... else summary.stream
        if home.is_capturing and stream is not None:
            raise Eager("a CUDA graph must not depend on constants that we may drop")
        if stream is not None and stream != home.stream:
            summary = ...
    if summary is ...:
        if len(_summaries) >= REMEMBERED:
            _summaries.clear()
        summary = _summaries[key] = _summarize(function, r, args, kwargs, images)
    if summary is None:
        raise Eager("it must be recorded op by op")
    if summary.op is None:
        return images[0]
    with torch_tensors.functions_unwatched():
        if summary.layout is None:
            r.check_write(*images)
        operands = [r.read(images[x]) if type(x) is int else x for x in summary.operands]
        shape = (summary.layout or r.layout(images[0])).shape
        node = Node(summary.op, operands, summary.numbers, shape)
        return (
            r.new(node, summary.layout, summary.cls) if summary.layout else r.write(images[0], node)
        )


class _NoValues:
    """The evaluator of a function whose images are not known."""

    def store(self, *_: object) -> NoReturn:
        raise Eager("it needs the elements")

    def fill(self, *_: object) -> NoReturn:
        self.store()


def _summarize(
    function: Callable[..., Any], outer: Record, args: Any, kwargs: Any, images: list[Any]
) -> _Summary | None:
    """Runs the function on placeholders that stand for any images. None if that does not work."""
    r = Record(_NoValues(), outer.ledger)  # type: ignore[arg-type]
    r.owner.home = home = outer.owner.home
    with torch_tensors.functions_unwatched():
        layouts = list(map(outer.layout, images))
        nodes = [given(Buffer(torch.empty(0), 0, layout)) for layout in layouts]
        stand_ins = list(map(r.new, nodes, layouts, map(type, images)))
    by_id = dict(zip(map(id, images), stand_ins))
    args, kwargs = (
        [by_id.get(id(x), x) for x in args],
        {k: by_id.get(id(x), x) for k, x in kwargs.items()},
    )
    if sum(hasattr(x, ALIAS) for x in (*args, *kwargs.values())) != len(images):
        return None
    current.record = r
    try:
        result = function(*args, **kwargs)
    except Exception:  # If the arguments are wrong, the real call raises it again.
        return None
    finally:
        current.record = outer
    storages = [getattr(x, ALIAS).storage for x in stand_ins]
    is_first = result is stand_ins[0]
    if (alias := getattr(result, ALIAS, None)) is None or len(by_id) < len(images):
        return None
    if any(x.node is not node for x, node in [*zip(storages, nodes)][is_first:]):
        return None
    if (alias.storage in storages and not is_first) or not (is_first or alias.view.layout.is_dense):
        return None
    layout, root = None if is_first else alias.view.layout, alias.node()
    if root in nodes:
        return _Summary(None, [], [], None, type(result)) if is_first else None
    segment = Segment(root, None)
    # The sizes of the inputs are left out, since the function's operands have their own.
    steps = [
        (op(INPUT, (), x.dtype, x.rank) if x.target == INPUT else x, y)
        for x, y in segment.instructions
    ]
    return _Summary(
        op(FUNCTION, tuple(steps), root.dtype, len(root.shape)),
        [nodes.index(x) if x in nodes else x for x in segment.inputs],
        [x for x in segment.arguments if not isinstance(x, Buffer)],
        layout,
        type(result),
        home.stream
        if home and any(x.gpu != CPU and x not in nodes for x in segment.inputs)
        else None,
    )


def summarizing(function: Callable[..., Any]) -> Callable[..., Any]:
    """`function` must draw nothing at random, and must change no argument but its first image."""

    @wraps(function)
    def wrapper(*args: Any, **kwargs: Any) -> Any:
        if (r := current.record) is not None:
            try:
                return _call(function, r, args, kwargs)
            except Eager:
                pass
        return function(*args, **kwargs)

    vars(wrapper)["__prepare_scriptable__"] = lambda: function  # TorchScript compiles this instead.
    return wrapper
