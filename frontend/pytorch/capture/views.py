"""Guards for `reshape` and similar ops, which give a view or a copy depending on the strides.

That matters only where the model writes to one of the two tensors, and then reads the other.
"""

import itertools
from collections.abc import Iterator
from contextlib import suppress
from typing import Any

import sympy
import torch
import torch.nn.functional as F
from torch import fx
from torch.overrides import TorchFunctionMode

from torchloom.base.torch_internals import (
    GuardOnDataDependentSymNode,
    base_of,
    current_tracer,
    insist_on,
    node_of,
    outside_of_the_trace,
    pytree,
    schema_of,
)
from torchloom.base.torch_numbers import examples_of_symbols, expression_of, is_about_strides
from torchloom.frontend.pytorch.aliases import storages, storages_in, written_by
from torchloom.frontend.pytorch.capture.guards import Guard, may_be_zero
from torchloom.frontend.pytorch.foreign_ops import OPS
from torchloom.frontend.pytorch.layouts import (
    channels_last,
    has_example,
    hint,
    hinted,
    memory_order,
)
from torchloom.frontend.pytorch.operators import VIEW_OR_COPY, function_name_of, op_name_of
from torchloom.frontend.pytorch.terms import source_line
from torchloom.shape_lib.ops import Reads

_MAKE_CONTIGUOUS = {"contiguous", "ravel"}


class RecordedContiguous(TorchFunctionMode):
    """Records a no-op `contiguous()` as an alias. A trace would leave it out."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result, tracer = func(*args, **kwargs or {}), current_tracer()
        if func is not torch.Tensor.contiguous or result is not args[0] or not tracer:
            return result
        alias = torch.ops.aten.alias.default(result)
        if node := node_of(alias, tracer):
            node.meta["contiguous_as"] = (kwargs or {}).get(
                "memory_format", torch.contiguous_format
            )
        return alias


class EagerViews(TorchFunctionMode):
    """Makes a view wherever eager does. With dynamic sizes, a fake `reshape` may copy instead."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **kwargs or {})
        if function_name_of(func) not in VIEW_OR_COPY - _MAKE_CONTIGUOUS:
            return result
        x = args[0] if args else kwargs["input"]
        if base_of(result) is base_of(x) or not _has_view(x, result):
            return result
        view = x.view(result.shape)
        if (tracer := current_tracer()) and (node := node_of(view, tracer)):
            node.meta["is_reshape"] = True
        return view


def _has_view(x: torch.Tensor, reshaped: torch.Tensor) -> bool:
    """Whether eager can give the example `x` that shape without a copy."""
    if not all(map(has_example, (*x.shape, *x.stride(), *reshaped.shape))):
        return False
    with outside_of_the_trace(), suppress(RuntimeError):
        torch.empty_strided(*hinted(x), dtype=torch.uint8, device="cpu").view(hinted(reshaped)[0])
        return True
    return False


class UnbindAsSelects(TorchFunctionMode):
    """PyTorch fixes all dynamic sizes when it removes a write to a result of `unbind`."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is not torch.ops.aten.unbind.int:
            return func(*args, **kwargs or {})
        x, dim = (*args, (kwargs or {}).get("dim", 0))[:2]
        return [x.select(dim, n) for n in range(x.size(dim))]


class GuardedSqueeze(TorchFunctionMode):
    """A dynamic size that `squeeze` drops in the example must be 1 in every call.

    Such an axis is dropped by `select`, because our `squeeze` keeps every dynamic axis.
    """

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if (name := op_name_of(func).partition(".")[0]) in ("squeeze", "squeeze_") and args:
            x, dims = args[0], pytree.tree_leaves((args[1:], kwargs or {}))
            sizes = {dim: x.size(dim) for dim in dims or range(x.dim())} if x.dim() else {}
            dropped = {dim: size for dim, size in sizes.items() if _is_one(size)}
            if name == "squeeze" and any(isinstance(n, torch.SymInt) for n in dropped.values()):
                for axis in sorted({dim % x.dim() for dim in dropped}, reverse=True):
                    x = x.select(axis, 0)
                return x
        return func(*args, **kwargs or {})


def _is_one(size: Any) -> bool:
    """Asking records a guard, or is a branch on data."""
    if has_example(size):
        return hint(size) == 1 and bool(size == 1)
    try:
        return bool(size == 1)
    except GuardOnDataDependentSymNode:  # No trace can be steered here.
        insist_on(size != 1)
        return False


class IdleDropout(TorchFunctionMode):
    """Makes an inactive dropout return its input, as eager does. Some releases trace a copy."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result, options = func(*args, **kwargs or {}), kwargs or {}
        is_idle = func is F.dropout and not (options["training"] and options["p"])
        return args[0] if is_idle and not storages_in(result) & storages_in(args) else result


def erase_idle_contiguous(graph: fx.Graph) -> None:
    for node in list(graph.nodes):
        if "contiguous_as" in node.meta and not any(user.op == "output" for user in node.users):
            node.replace_all_uses_with(node.all_input_nodes[0])
            graph.erase_node(node)


def deciding_layouts(graph: fx.Graph) -> set[fx.Node]:
    """The nodes whose layout decides whether a write is visible through another tensor."""
    nodes = list(graph.nodes)
    if not any(map(written_by, nodes)):
        return set()
    deciding = {
        node
        for bases in _families(nodes)
        for node in bases
        if _is_view_or_copy(node) and _is_copy_observable(node, bases)
    }
    sources = {node.all_input_nodes[0] for node in deciding}
    for node in reversed(nodes):
        if (
            node in sources
            and _memory_format(node) is None
            and OPS[op_name_of(node.target)].reads is not Reads.DTYPE
        ):
            sources |= {
                x for x in node.all_input_nodes if isinstance(x.meta.get("val"), torch.Tensor)
            }
    return deciding | {node for node in sources if _memory_format(node) is None}


def view_guards(deciding: set[fx.Node], shapes: Any) -> Iterator[Guard]:
    examples = examples_of_symbols(shapes) if shapes else {}
    keeping_layouts = [
        fact
        for fact in _facts_that_keep_layouts(deciding)
        if fact.free_symbols <= examples.keys() and fact.xreplace(examples) == sympy.true
    ]
    for node in sorted(filter(_is_view_or_copy, deciding)) if shapes else ():
        x = node.all_input_nodes[0].meta["val"]
        facts, count = _view_or_copy(node, x), _tree(x.numel())
        unless = sympy.Eq(may_be_zero(count), 0)
        if count.free_symbols <= examples.keys():
            yield from (Guard(fact, source_line(node), unless) for fact in keeping_layouts)
        symbols = count.free_symbols.union(*(fact.free_symbols for fact in facts))
        if not symbols <= examples.keys():
            # Sizes from data have no example. A trace then copies wherever a view is not certain.
            if (
                storages(node).isdisjoint(storages(node.all_input_nodes[0]))
                and facts[1] != sympy.true
            ):
                yield Guard(facts[1], source_line(node))
        else:
            # The strides of an input with gaps are fixed, and so its sizes must be too.
            if any(is_about_strides(fact, shapes) for fact in facts):
                facts = ()
            pinned = sympy.And(
                *(sympy.Eq(symbol, examples[symbol]) for symbol in count.free_symbols)
            )
            fact = next((fact for fact in facts if fact.xreplace(examples) == sympy.true), pinned)
            if fact != sympy.true:
                yield Guard(fact, source_line(node), unless)


def _facts_that_keep_layouts(nodes: set[fx.Node]) -> Iterator[Any]:
    """Guards that channels_last tensors have sizes above 1, or ops may take them for contiguous."""
    for x in (node.meta["val"] for node in sorted(nodes)):
        if (order := memory_order(x)) != tuple(sorted(order)):
            sizes = (size for size in x.shape[1:] if not isinstance(size, int))
            yield from (fact for size in sizes if (fact := expression_of(size) > 1) != sympy.true)


def _memory_format(node: fx.Node) -> Any:
    """The layout that `contiguous` gives its result, whatever that of its source."""
    if op_name_of(node.target) in _MAKE_CONTIGUOUS:
        return node.kwargs.get("memory_format", torch.contiguous_format)
    return node.meta.get("contiguous_as")


def _is_view_or_copy(node: fx.Node) -> bool:
    is_marked = "contiguous_as" in node.meta or "is_reshape" in node.meta
    return is_marked or function_name_of(node.target) in VIEW_OR_COPY


def _base(node: fx.Node) -> fx.Node | None:
    """The argument whose memory the result may share. Schemas count too: a file has no aliases."""
    if not node.all_input_nodes or node.op == "output":
        return None
    source, returns = node.all_input_nodes[0], getattr(schema_of(node.target), "returns", ())
    dtypes = {getattr(x.meta.get("val"), "dtype", None) for x in (node, source)} - {None}
    is_declared = op_name_of(node.target) == "getitem" or any(x.alias_info for x in returns)
    return (
        source if (is_declared and len(dtypes) < 2) or storages(node) & storages(source) else None
    )


def _families(nodes: list[fx.Node]) -> list[dict[fx.Node, fx.Node | None]]:
    """The sets of nodes that may share memory, each node with its base. The first has none."""
    families: dict[fx.Node, dict[fx.Node, fx.Node | None]] = {}
    for node in nodes:
        families[node] = families[base] if (base := _base(node)) else {}
        families[node][node] = base
    return [family for node, family in families.items() if family[node] is None]


def _is_copy_observable(node: fx.Node, bases: dict[fx.Node, fx.Node | None]) -> bool:
    root = next(iter(bases))
    # Split the nodes that share memory into aliases of the source, and of the result.
    source_aliases, result_aliases = {root}, {node}
    for x, base in bases.items():
        if x is not node and (
            side := next(
                (aliases for aliases in (source_aliases, result_aliases) if base in aliases), None
            )
        ):
            side.add(x)
    later = sorted({user for x in bases for user in x.users if user > node})
    for written, other in ((source_aliases, result_aliases), (result_aliases, source_aliases)):
        from_write = list(itertools.dropwhile(lambda x: written.isdisjoint(written_by(x)), later))
        if any(other.intersection(x.all_input_nodes) for x in from_write[1:]):
            return True
        if from_write and root in other and root.op == "placeholder":
            return True
    return False


def _tree(number: Any) -> Any:
    """A size or stride without `max(1, n)`, which matters only for an empty tensor."""
    return expression_of(number).replace(
        lambda x: type(x).__name__ == "Max" and len(x.args) == 2 and x.args[0] == 1,
        lambda x: x.args[1],
    )


def _view_or_copy(node: fx.Node, x: torch.Tensor) -> tuple[Any, ...]:
    """A condition that ensures a view, and one that ensures a copy.

    A view needs each axis to be contiguous with the next, unless the result also splits there.
    """
    layout = _memory_format(node)
    order = range(x.dim()) if layout in (None, torch.contiguous_format) else channels_last(x.dim())
    axes = [(_tree(x.shape[n]), _tree(x.stride(n))) for n in order if _tree(x.shape[n]) != 1]
    parts = set(itertools.accumulate(map(_tree, node.meta["val"].shape), sympy.Mul))
    if layout is not None:
        axes, parts = [*axes, (None, sympy.S.One)], set()
    joins, gaps, count = [], [], sympy.S.One
    for (size, stride), (inner, step) in itertools.pairwise(axes):
        if (count := count * size) not in parts:
            joins.append(sympy.Eq(sympy.expand(stride), sympy.expand(step * (inner or 1))))
            is_joined = sympy.And(*(sympy.Ne(count, part) for part in parts))
            gaps.append(sympy.And(~joins[-1], is_joined, size > 1, inner is None or inner > 1))
    return sympy.And(*joins), sympy.Or(*gaps)
