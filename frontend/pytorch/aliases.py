"""Finds which nodes of a traced graph share memory, and makes in-place ops functional if safe."""

from collections import defaultdict
from typing import Any

import torch
from torch import fx

from torchloom.base.torch_internals import StorageWeakRef, pytree, schema_of
from torchloom.frontend.pytorch.autocast import gives_recorded_dtype
from torchloom.frontend.pytorch.layouts import hinted
from torchloom.frontend.pytorch.operators import is_importable

_SCATTERS: dict[Any, Any] = {
    torch.ops.aten.slice.Tensor: torch.ops.aten.slice_scatter.default,
    torch.ops.aten.select.int: torch.ops.aten.select_scatter.default,
}


def storages(*nodes: fx.Node) -> set[StorageWeakRef]:
    return storages_in([node.meta.get("val") for node in nodes])


def storages_in(nest: Any) -> set[StorageWeakRef]:
    examples = pytree.tree_leaves(nest)
    tensors = (x for x in examples if isinstance(x, torch.Tensor) and x.layout == torch.strided)
    return {StorageWeakRef(x.untyped_storage()) for x in tensors}


def written_by(node: fx.Node) -> list[fx.Node]:
    """The arguments that an op changes."""
    parameters = getattr(schema_of(node.target), "arguments", [])
    given = dict(zip((p.name for p in parameters), node.args)) | node.kwargs
    written = pytree.tree_leaves([given.get(p.name) for p in parameters if p.is_write])
    return [x for x in written if isinstance(x, fx.Node)]


def remove_private_mutation(graph: fx.Graph) -> None:
    """PyTorch can remove any mutation, but traces the whole model a second time for it."""
    _replace_last_writes(graph)
    _scatter_writes_to_parts(graph)


def _replace_last_writes(graph: fx.Graph) -> None:
    """Replaces `relu_` by `relu`, and so on, where nothing reads the old tensor again."""
    position = {node: n for n, node in enumerate(graph.nodes)}
    last_seen: dict[StorageWeakRef, int] = defaultdict(int)
    for node, now in position.items():
        if (written := written_by(node)) and written == list(node.args[:1]):
            is_private = all(last_seen[storage] <= now for storage in storages(*written))
            changes_nothing = node.target is torch.ops.aten.detach_.default
            if (is_private or changes_nothing) and (functional := _functional_form(node)):
                node.target = functional
        is_callers = node.op == "placeholder"
        last_use = (
            len(position) if is_callers else max(map(position.__getitem__, node.users), default=0)
        )
        for storage in storages(node):
            last_seen[storage] = max(last_seen[storage], last_use)


def _scatter_writes_to_parts(graph: fx.Graph) -> None:
    """Makes `x[a:b, c] = y` give a new `x`, where no other view of `x` is read again."""
    sharing: dict[StorageWeakRef, list[fx.Node]] = defaultdict(list)  # The first owns the memory.
    for node in list(graph.nodes):
        for storage in storages(node):
            sharing[storage].append(node)
        if node.users or not node.args or written_by(node) != list(node.args[:1]):
            continue
        base, views = node.all_input_nodes[0], []
        while base.target in _SCATTERS and not base.kwargs:
            views.append(base)
            base = base.all_input_nodes[0]
        if not (views and len(memory := storages(base)) == 1 and _owns_memory(base, sharing)):
            continue
        aliases = sharing[memory.pop()]
        is_private = all(user <= node for x in aliases if x is not base for user in x.users)
        if is_private and (functional := _functional_form(node)):
            node.target, new = functional, node
            for view in views:
                with graph.inserting_after(new):
                    whole, *place = view.args
                    new = graph.call_function(_SCATTERS[view.target], (whole, new, *place))
                new.meta = node.meta | {"val": view.all_input_nodes[0].meta["val"]}
            for user in [x for x in base.users if x > new]:
                user.replace_input_with(base, new)
            aliases[:] = [new]


def _owns_memory(node: fx.Node, sharing: dict[StorageWeakRef, list[fx.Node]]) -> bool:
    """Whether it made its memory, and has a place there for each element."""
    is_first = all(sharing[storage][0] is node for storage in storages(node))
    return is_first and bool(schema_of(node.target)) and 0 not in hinted(node.meta["val"])[1]


def _functional_form(node: fx.Node) -> Any:
    """The supported op that returns what `node` writes in place, if there is one."""
    in_place: Any = node.target
    namespace, name, overload = str(in_place).split(".")
    name = name.replace("__i", "__") if name.startswith("__i") else name.removesuffix("_")
    functional: Any = getattr(getattr(torch.ops.aten, name, None), overload, None)
    if namespace != "aten" or not is_importable(functional):
        return None
    ours, theirs = ([str(p.type) for p in schema_of(op).arguments] for op in (functional, in_place))
    if ours != theirs:
        return None
    # In place, the result is converted to the first argument's dtype.
    return functional if gives_recorded_dtype(functional, node) else None
