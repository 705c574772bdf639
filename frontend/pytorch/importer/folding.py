"""Has eager compute the ops on constants that a program could not, so that they need no lowering.

Other ops on constants stay. `loom-fold-constants` decides which of their results are worth storing.
"""

import operator
from collections.abc import Mapping
from typing import Any

import torch
from torch import fx

from torchloom.base.errors import CompileError, errors_at
from torchloom.base.torch_internals import OpOverload, outside_of_the_trace, pytree
from torchloom.frontend.pytorch.autocast import autocast_only_on
from torchloom.frontend.pytorch.foreign_ops import OPS
from torchloom.frontend.pytorch.importer.complex_ops import COMPLEX_OPS
from torchloom.frontend.pytorch.layouts import hinted
from torchloom.frontend.pytorch.operators import (
    IGNORED,
    RUN_TIME_FLOAT,
    is_importable,
    is_random,
    op_name_of,
    reads_only_sizes,
)
from torchloom.frontend.pytorch.terms import source_line
from torchloom.shape_lib import dtypes


def folded_nodes(graph: fx.Graph, state: Mapping[fx.Node, Any]) -> dict[fx.Node, Any]:
    """The value of each node to import as a constant, and None for those that only led to one.

    `state` has the weight that each placeholder stands for.
    """
    constants = {node for node, x in state.items() if isinstance(x, torch.Tensor) and not x.is_meta}
    for node in graph.nodes:
        if _is_repeatable(node) and constants.issuperset(_operands(node)):
            constants.add(node)
    imported, folded, computed = set[fx.Node](), set[fx.Node](), set[fx.Node]()
    for node in reversed(graph.nodes):
        if node in constants and node in imported and (_needs_eager(node) or _is_checked(node)):
            folded.add(node)
        elif (node in imported or node not in constants) and op_name_of(node.target) not in IGNORED:
            imported.update(node.all_input_nodes)
        if node in folded or node in computed:
            computed.update([node, *_operands(node)])
    values = _values([node for node in graph.nodes if node in computed], state, folded)
    unused = constants - imported if folded else ()
    return {**dict.fromkeys(unused), **values}


def _tensors(*nodes: fx.Node) -> list[torch.Tensor]:
    examples = pytree.tree_leaves([node.meta.get("val") for node in nodes])
    return [x for x in examples if isinstance(x, torch.Tensor)]


def _operands(node: fx.Node) -> list[fx.Node]:
    """The inputs whose values matter. A tensor that only lends its static sizes is not one."""
    results = _tensors(node)
    is_static = results and all(isinstance(size, int) for x in results for size in x.shape)
    return node.all_input_nodes[1 if is_static and reads_only_sizes(node.target) else 0 :]


def _is_repeatable(node: fx.Node) -> bool:
    has_value = node.op == "call_function" and node.meta.get("val") is not None
    is_op = isinstance(node.target, OpOverload) or is_importable(node.target)
    is_fixed = not is_random(node.target) and op_name_of(node.target) != RUN_TIME_FLOAT
    return has_value and is_op and is_fixed


def _needs_eager(node: fx.Node) -> bool:
    if node.op != "call_function" or not _tensors(node):
        return False
    if node.target is operator.getitem:
        return _needs_eager(node.all_input_nodes[0])
    name, tensors = op_name_of(node.target), _tensors(node, *node.all_input_nodes)
    if any(x.is_complex() for x in tensors) and name not in COMPLEX_OPS:
        return True
    return not is_importable(node.target) or OPS[name].prefers_eager or not all(map(_fits, tensors))


def _is_checked(node: fx.Node) -> bool:
    """Whether it computes a parameter, such as a scale, that is checked if it is a constant."""
    ops = (x for x in node.users if isinstance(x.target, OpOverload) and is_importable(x.target))
    is_parameter = any(
        node in x.args[1:] and OPS[op_name_of(x.target)].folds_constants for x in ops
    )
    return is_parameter and node.op == "call_function" and bool(_tensors(node))


def _fits(x: torch.Tensor) -> bool:
    name = str(x.dtype.to_real()).removeprefix("torch.")
    return x.layout == torch.strided and name in dtypes.BY_NAME


def _values(
    nodes: list[fx.Node], state: Mapping[fx.Node, Any], wanted: set[fx.Node]
) -> dict[fx.Node, Any]:
    """Computes `nodes` in turn. It holds on to those that are `wanted`, or still to be read."""
    last_reader = {x: node for node in nodes for x in _operands(node)}
    values: dict[fx.Node, Any] = {}
    with outside_of_the_trace(), torch.no_grad(), autocast_only_on([]):
        for node in nodes:
            with errors_at(*source_line(node) or ()):
                values[node] = state[node] if node in state else _computed(node, values)
            for x in _operands(node):
                if last_reader[x] is node and x not in wanted:
                    del values[x]
    return values


def _computed(node: fx.Node, values: Mapping[fx.Node, Any]) -> Any:
    def argument(x: fx.Node) -> Any:
        if x in values:
            return values[x]
        like = x.meta["val"]
        return torch.empty_strided(*hinted(like), dtype=like.dtype, device=like.device)

    callee: Any = node.target
    name, (args, kwargs) = op_name_of(callee), fx.map_arg((node.args, node.kwargs), argument)
    try:
        result = callee(*args, **kwargs)
        # A custom op need not say that it is random, or that it has a state.
        is_custom = getattr(callee, "namespace", "aten") != "aten"
        again = callee(*args, **kwargs) if is_custom else result
    except Exception as error:
        raise CompileError(f"{name} fails on constants: {error}") from error
    if is_custom and not _are_equal(result, again):
        raise CompileError(f"{name} is not supported, and its results differ from call to call")
    if isinstance(result, torch.Tensor) and result.dtype != (traced := node.meta["val"].dtype):
        raise CompileError(f"{name} gave {traced} when it was traced, but now gives {result.dtype}")
    return result


def _are_equal(first: Any, second: Any) -> bool:
    try:
        torch.testing.assert_close(first, second, rtol=0, atol=0, equal_nan=True)
    except AssertionError:
        return False
    return True
