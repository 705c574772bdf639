"""Decides which ops of a functional graph from `torch.compile` are compiled."""

import operator
from collections.abc import Callable, Iterable
from dataclasses import replace
from functools import cache, partial
from typing import Any

import torch
from torch import fx

from torchloom.base.errors import CompileError
from torchloom.base.torch_dynamo import repeats_a_draw
from torchloom.dynamo.nodes import is_free, is_tensor, origin_of, owner_of, tensors_of
from torchloom.dynamo.parts import Boxed, split
from torchloom.dynamo.products import is_faster_in_pytorch
from torchloom.dynamo.roles import Role
from torchloom.dynamo.variants import Graph, Settings, Variants, is_always_dense
from torchloom.dynamo.weights import Frozen
from torchloom.frontend.pytorch.foreign_ops import OPS
from torchloom.frontend.pytorch.importer.nodes import has_complex
from torchloom.frontend.pytorch.operators import is_importable, is_random, op_name_of
from torchloom.shape_lib import dtypes

_CLONE = torch.ops.aten.clone.default


def in_parts(graph: fx.GraphModule, role: Role, settings: Settings) -> Boxed:
    """Raises `CompileError` if no part of the graph is safe to compile."""
    if names := _names(filter(_addresses_storage, graph.graph.nodes)):
        raise CompileError(f"it depends on where a tensor lies in its storage ({names})")
    shared: dict[Any, Variants] = {}

    def compiled(
        part: fx.GraphModule, loose: tuple[int, ...], instead: Graph | None = None
    ) -> Graph:
        examples = [node.meta.get("val") for node in part.graph.find_nodes(op="placeholder")]
        on_gpu = any(x.is_cuda for node in part.graph.nodes for x in tensors_of(node))
        if on_gpu and not any(map(torch.is_tensor, examples)):
            return part  # Only an argument could tell a program which GPU to use.
        variants = Variants(part, examples, settings, instead, loose, role.is_training)
        variants = shared.setdefault((_structure_of(part.graph), loose), variants)
        return Frozen(variants) if role.has_fixed_weights else variants

    def is_chosen(node: fx.Node) -> bool:
        return is_ours(node) and not (role.is_training and _is_left_by_choice(node))

    def around_unsupported_ops(graph: fx.GraphModule, role: Role) -> Boxed:
        ours, others = _partition(graph, is_chosen)
        lacking = (x for x in others if not (role.is_training and _is_left_by_choice(x)))
        lacking = (x for x in lacking if not _is_for_a_gpus_library(origin_of(x)))
        # AOTAutograd has moved all writes to inputs to the end, as copies.
        if names := _names(node for node in lacking if op_name_of(node.target) != "copy_"):
            settings.warn(f"these ops run in eager: {names}")
        return split(graph, ours, role, compiled)

    def whole_if_complex() -> Boxed:
        """Complex numbers can be within a program, but cannot pass between two."""
        ours, others = _partition(graph, lambda x: is_ours(x) or has_complex(tensors_of(x)))
        if others or not has_complex(list(map(tensors_of, ours))):
            return around_unsupported_ops(graph, role)

        def whole(part: fx.GraphModule, loose: tuple[int, ...]) -> Graph:
            in_pieces = _lazily(partial(around_unsupported_ops, part, replace(role, saved=0)))
            return compiled(part, loose, lambda *inputs: in_pieces(list(inputs)))

        return split(graph, ours, role, whole)

    return _lazily(whole_if_complex)


def _lazily(build: Callable[[], Boxed]) -> Boxed:
    """Builds at the first call.

    While compiling, Dynamo would treat a raised warning as a failure.
    """
    built = cache(build)
    return lambda inputs: built()(inputs)


def _is_left_by_choice(node: fx.Node) -> bool:
    """Whether a training step is meant to run it in PyTorch, which then needs no warning."""
    node = origin_of(node)
    is_copy_of_input = node.target is _CLONE and node.all_input_nodes[0].op == "placeholder"
    is_only_saved = is_copy_of_input and all(user.op == "output" for user in node.users)
    is_draw = is_random(node.target) or repeats_a_draw(node)
    return is_only_saved or is_draw or is_faster_in_pytorch(node)


def _is_for_a_gpus_library(node: fx.Node) -> bool:
    """PyTorch calls it as well as a program would, so it needs no warning."""
    is_left = OPS[op_name_of(node.target)].gpu_lacks or is_faster_in_pytorch(node)
    return is_left and any(x.is_cuda for x in tensors_of(node))


def _structure_of(graph: fx.Graph) -> tuple[Any, ...]:
    """Equal for graphs that differ only in their names, as the layers of a network do."""
    names = {node: f"%{n}" for n, node in enumerate(graph.nodes)}

    def describe(node: fx.Node) -> Any:
        if node.op != "placeholder":
            return node.target, repr(fx.map_arg((node.args, node.kwargs), names.__getitem__))
        x: Any = node.meta.get("val")
        return repr((x.shape, x.stride(), x.dtype, x.device) if is_tensor(node) else (type(x), x))

    return tuple(map(describe, graph.nodes))


def _names(nodes: Iterable[fx.Node]) -> str:
    return ", ".join(sorted({op_name_of(node.target) for node in nodes} - {"getitem", "laid_out"}))


def _addresses_storage(node: fx.Node) -> bool:
    """Whether it needs a storage offset or gaps. A program's tensors are dense, at offset zero."""
    name = op_name_of(node.target) if node.op == "call_function" else ""
    has_offset = name == "as_strided" and node.args[3:] not in ((), (None,))
    has_gaps = name in ("as_strided", "empty_strided", "new_empty_strided") and _has_gaps(node)
    return has_offset or has_gaps or OPS[name].addresses_storage


def _has_gaps(node: fx.Node) -> bool:
    """Whether it is, or is a view of, a tensor that the graph makes and that is not dense."""
    node = owner_of(node)
    return node.op == "call_function" and not is_always_dense(node.meta["val"])


def _partition(
    graph: fx.GraphModule, is_chosen: Callable[[fx.Node], bool]
) -> tuple[list[fx.Node], list[fx.Node]]:
    """The nodes that can be compiled, and the others that do any work."""
    calls = [node for node in graph.graph.nodes if node.op == "call_function"]
    on_gpu = any(x.is_cuda for node in calls for x in tensors_of(node))
    ours, others = [], []
    for node in calls:
        # A program has one device.
        if is_chosen(node) and not (on_gpu and any(x.is_cpu for x in tensors_of(node))):
            ours.append(node)
        elif tensors_of(node) and not is_free(node):
            others.append(node)
    return ours, others


def is_ours(node: fx.Node) -> bool:
    if node.target is operator.getitem:
        return is_ours(node.all_input_nodes[0])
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
