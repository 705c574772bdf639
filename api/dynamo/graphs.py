"""Decides which ops of a functional graph from `torch.compile` are compiled."""

import operator
from collections.abc import Callable, Iterable
from copy import deepcopy
from functools import cache
from typing import Any

import torch
from torch import fx

from torchloom.base.errors import CompileError
from torchloom.dynamo.parts import is_free, split, tensors_of
from torchloom.dynamo.variants import Graph, Settings, Variants, is_always_dense
from torchloom.dynamo.weights import Frozen
from torchloom.frontend.pytorch.foreign_ops import OPS
from torchloom.frontend.pytorch.importer.nodes import has_complex
from torchloom.frontend.pytorch.layouts import memory_order
from torchloom.frontend.pytorch.operators import is_importable, is_random, op_name_of
from torchloom.shape_lib import dtypes
from torchloom.shape_lib.indices import Order


def in_parts(graph: fx.GraphModule, has_fixed_weights: bool, settings: Settings) -> Graph:
    """Raises `CompileError` if no part of the graph is safe to compile."""
    if names := _names(filter(_addresses_storage, graph.graph.nodes)):
        raise CompileError(f"it depends on where a tensor lies in its storage ({names})")

    def compiled(part: fx.GraphModule, instead: Graph | None = None) -> Graph:
        examples = [node.meta.get("val") for node in part.graph.find_nodes(op="placeholder")]
        variants = Variants(_with_layouts_pinned(part), examples, settings, instead)
        return Frozen(variants) if has_fixed_weights else variants

    def around_unsupported_ops(graph: fx.GraphModule) -> Graph:
        ours, others = _partition(graph, _is_ours)
        # AOTAutograd has moved all writes to inputs to the end, as copies.
        if names := _names(node for node in others if op_name_of(node.target) != "copy_"):
            settings.warn(f"these ops run in eager: {names}")
        return split(graph, ours, compiled)

    def whole_if_complex(graph: fx.GraphModule) -> Graph:
        """Complex numbers can be within a program, but cannot pass between two."""
        ours, others = _partition(
            graph, lambda node: _is_ours(node) or has_complex(tensors_of(node))
        )
        if others or not has_complex(list(map(tensors_of, ours))):
            return around_unsupported_ops(graph)
        return split(
            graph, ours, lambda part: compiled(part, _lazily(around_unsupported_ops, part))
        )

    return _lazily(whole_if_complex, graph)


def _lazily(build: Callable[[fx.GraphModule], Graph], graph: fx.GraphModule) -> Graph:
    """Builds at the first call.

    While compiling, Dynamo would treat a raised warning as a failure.
    """
    built = cache(lambda: build(graph))
    return lambda *inputs: built()(*inputs)


def _names(nodes: Iterable[fx.Node]) -> str:
    return ", ".join(sorted({op_name_of(node.target) for node in nodes} - {"getitem"}))


def _addresses_storage(node: fx.Node) -> bool:
    """Whether it needs a storage offset or gaps. A program's tensors are dense, at offset zero."""
    name = op_name_of(node.target) if node.op == "call_function" else ""
    has_offset = name == "as_strided" and node.args[3:] not in ((), (None,))
    has_gaps = name in ("as_strided", "empty_strided", "new_empty_strided") and _has_gaps(node)
    return has_offset or has_gaps or OPS[name].addresses_storage


def _has_gaps(node: fx.Node) -> bool:
    """Whether it is, or is a view of, a tensor that the graph makes and that is not dense."""
    while node.op == "call_function" and is_free(node):
        node = node.all_input_nodes[0]
    return node.op == "call_function" and not is_always_dense(node.meta["val"])


def _partition(
    graph: fx.GraphModule, is_ours: Callable[[fx.Node], bool]
) -> tuple[list[fx.Node], list[fx.Node]]:
    """The nodes that can be compiled, and the others that do any work."""
    calls = [node for node in graph.graph.nodes if node.op == "call_function"]
    on_gpu = any(x.is_cuda for node in calls for x in tensors_of(node))
    ours, others = [], []
    for node in calls:
        # A program has one device.
        if is_ours(node) and not (on_gpu and any(x.is_cpu for x in tensors_of(node))):
            ours.append(node)
        elif tensors_of(node) and not is_free(node):
            others.append(node)
    return ours, others


def _is_ours(node: fx.Node) -> bool:
    if node.target is operator.getitem:
        return _is_ours(node.all_input_nodes[0])
    tensors = tensors_of(node)
    return (
        is_importable(node.target)
        and {x.device.type for x in tensors} in (set(), {"cpu"}, {"cuda"})
        and all(str(x.dtype).removeprefix("torch.") in dtypes.BY_NAME for x in tensors)
        and all(x.layout is torch.strided for x in tensors)
        and not _needs_eager(node)
    )


def _needs_eager(node: fx.Node) -> bool:
    """Whether this call of a supported op is one that a program would refuse, or get wrong."""
    name, tensors = op_name_of(node.target), tensors_of(node)
    if name in ("as_strided", "sym_stride.int"):  # A program's tensors have no gaps.
        source = node.all_input_nodes[0]
        is_laid_out_by_export = name != "as_strided" and source.op != "placeholder"
        return is_laid_out_by_export or not is_always_dense(source.meta["val"])
    if hidden := OPS[name].for_backward:
        return any(user.users and user.args[1] in hidden for user in node.users)
    if name == "convolution" and _is_dynamic(node.args[1]):
        return True  # The size of its filters must be fixed.
    if OPS[name].gpu_lacks:
        return any(x.is_cuda for x in tensors)
    return is_random(node.target)


def _is_dynamic(node: Any) -> bool:
    return not all(isinstance(size, int) for size in node.meta["val"].shape)


def _with_layouts_pinned(part: fx.GraphModule) -> fx.GraphModule:
    """Fixes the layouts of results and of `as_strided` operands to those in AOTAutograd's trace.

    Later ops rely on those layouts. Export knows less about the sizes, and may choose others.
    """
    graph = deepcopy(part.graph)
    for node in list(graph.nodes):
        if node.op == "output" or op_name_of(node.target) == "as_strided":
            for source in node.all_input_nodes:
                if isinstance(x := source.meta.get("val"), torch.Tensor) and is_always_dense(x):
                    with graph.inserting_before(node):
                        pinned = graph.call_function(_laid_out, (source, memory_order(x)))
                    node.replace_input_with(source, pinned)
    return fx.GraphModule(part, graph)


def _laid_out(x: torch.Tensor, order: Order) -> Any:
    if memory_order(x) == order:
        return x
    return x.permute(order).contiguous().movedim(tuple(range(x.dim())), order)
