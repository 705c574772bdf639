"""Has AOTAutograd turn a graph from `torch.compile` into a functional one, of ops that we know."""

from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import cache, partial
from typing import Any

import torch
from torch import fx

from torchloom.base import torch_dynamo, torch_internals
from torchloom.base.errors import CompileError
from torchloom.base.torch_tensors import in_memory
from torchloom.dynamo.borders import is_dense, laid_out
from torchloom.dynamo.graphs import is_ours
from torchloom.dynamo.joint import rewrite
from torchloom.dynamo.nodes import is_view, origin_of, owner_of
from torchloom.dynamo.parts import Boxed
from torchloom.dynamo.products import is_faster_in_pytorch
from torchloom.dynamo.recomputation import recompute
from torchloom.dynamo.roles import Role
from torchloom.dynamo.variants import Graph, is_always_dense
from torchloom.frontend.pytorch.aliases import storages_in
from torchloom.frontend.pytorch.capture.eager_layouts import EagerLayouts
from torchloom.frontend.pytorch.layouts import memory_order
from torchloom.frontend.pytorch.operators import (
    is_importable,
    is_random,
    op_name_of,
)
from torchloom.frontend.pytorch.whole_ops import kernels_that_keep_ops_whole

_ATEN = torch.ops.aten


@dataclass
class Traced:
    """The traced graph, as `run`. The lists hold positions among its inputs or outputs."""

    run: Graph = field(init=False)
    has_gradients: bool = False
    is_random: bool = False
    mutated: list[int] = field(default_factory=list)
    # With gradients, the autograd node's outputs are these inputs, then all of the graph's outputs,
    # then the bases of these outputs.
    returned_inputs: list[int] = field(default_factory=list)
    returned_bases: list[int] = field(default_factory=list)


def functionalize(
    graph: fx.GraphModule,
    examples: Sequence[Any],
    compile_graph: Callable[[fx.GraphModule, Role], Boxed],
    in_eager_because: Callable[[str], None],
) -> Traced:
    """Raises `CompileError` if the graph must run as it is."""
    traced, visible = Traced(), 0

    def prepare_joint(joint: fx.Graph, forward_outputs: int) -> None:
        nonlocal visible
        visible = forward_outputs
        rewrite(joint)
        recompute(joint, _outputs_of(joint)[:visible], _will_be_compiled)

    def forward(functional: fx.GraphModule, fakes: Any, facts: Any, has_gradients: bool) -> Boxed:
        if len(facts.input_info) != len(examples):
            if [*graph.parameters(), *graph.buffers()]:
                raise CompileError("it holds tensors of its own, as an optimizer's step does")
            raise CompileError("it modifies inputs that share memory, or its inputs wrap tensors")
        traced.has_gradients = has_gradients
        traced.is_random = any(is_random(node.target) for node in functional.graph.nodes)
        traced.mutated = [n for n, x in enumerate(facts.input_info) if x.mutates_data]
        traced.returned_inputs = list(facts.mutated_inp_runtime_indices)
        traced.returned_bases = [
            n
            for n, y in enumerate(facts.output_info)
            if y.output_type.name == "alias_of_intermediate_save_as_output"
        ]
        known = _in_known_ops(functional, fakes, has_gradients)
        if has_gradients:
            if all(is_always_dense(x) for x in facts.traced_tangents if torch.is_tensor(x)):
                torch_dynamo.take_gradients_as_they_lie(facts)
            role = Role(is_training=True, saved=len(_outputs_of(known.graph)) - visible)
        else:
            role = Role(has_fixed_weights=not traced.mutated)
        run = compile_graph(known, role)
        return run if known is functional else _or_whole(run, functional, in_eager_because)

    def backward(functional: fx.GraphModule, fakes: Any) -> Boxed:
        _prepare_backward(functional)
        try:
            with torch_dynamo.python_kernels(kernels_that_keep_ops_whole()):
                known = _in_known_ops(functional, fakes, True)
            run = compile_graph(known, Role(is_training=True, is_backward=True))
        except CompileError as error:
            run = partial(_in_eager, functional, str(error), in_eager_because)
        inputs = enumerate(functional.graph.find_nodes(op="placeholder"))
        run = partial(_run_backward, run, [n for n, x in inputs if not torch_dynamo.is_forward(x)])
        return torch.compiler.disable(run)  # type: ignore[no-any-return]

    if any(map(_draws_in_memory_order, graph.graph.nodes)):
        raise CompileError("a trace would put the draws of bernoulli_ in another order")
    try:
        with torch_dynamo.python_kernels(kernels_that_keep_ops_whole()):
            module = _InEagerLayouts(graph)
            # A compiled function may call `backward()`. Dynamo would then trace our compiler.
            traced.run = torch_dynamo.aot_autograd(
                module, examples, prepare_joint, forward, torch.compiler.disable(backward)
            )
    except Exception as error:
        if isinstance(error, CompileError) or torch_dynamo.asks_dynamo_to_restart(error):
            raise
        reason = str(error).strip().partition("\n")[0]
        raise CompileError(f"PyTorch cannot trace it: {type(error).__name__}: {reason}") from error
    return traced


def _outputs_of(graph: fx.Graph) -> Any:
    return graph.output_node().args[0]


def _will_be_compiled(node: fx.Node) -> bool:
    is_decomposed = origin_of(node).target in _decompositions(True)
    return (is_ours(node) or is_decomposed) and not is_faster_in_pytorch(origin_of(node))


def _run_backward(backward: Boxed, gradients: Sequence[int], inputs: list[Any]) -> Any:
    """The graph's dtypes are settled, so the caller's autocast must not reach its programs."""
    for n in gradients:
        inputs[n] = in_memory(inputs[n])
    with torch_dynamo.without_autocast():
        return backward(inputs)


def _in_eager(
    graph: fx.GraphModule, reason: str, in_eager_because: Callable[[str], None], inputs: list[Any]
) -> Any:
    in_eager_because(reason)
    given = zip(inputs, graph.graph.find_nodes(op="placeholder"), strict=True)
    return graph(
        *(laid_out(x, memory_order(n.meta["val"])) if is_dense(n) else x for x, n in given)
    )


def _or_whole(decomposed: Boxed, whole: Graph, in_eager_because: Callable[[str], None]) -> Boxed:
    """Runs the `decomposed` graph, and falls back to the `whole` one if it raises.

    A decomposition may raise a different error than its op, or raise where the op does not.
    """

    def run(inputs: list[Any]) -> Any:
        try:
            return decomposed(inputs.copy())
        except (IndexError, RuntimeError) as error:
            kind = type(error).__name__
        results = whole(*inputs)
        in_eager_because(f"PyTorch's decomposition of one of its ops raises {kind}")
        return results

    return run


def _prepare_backward(graph: fx.GraphModule) -> None:
    # AOTAutograd keeps unused random ops, which leaves copies of the forward pass's in this graph.
    graph.graph.eliminate_dead_code(lambda node: node.is_impure(impure_random=False))
    for node in graph.graph.nodes:
        if node.target in (_ATEN.view.default, _ATEN._unsafe_view.default):
            node.target = _ATEN.reshape.default  # A real gradient may have another layout.
    _separate_gradients(graph.graph)
    graph.recompile()


def _separate_gradients(graph: fx.Graph) -> None:
    """Copies a view of another gradient. Autograd would make each a `.grad`, and add into both."""
    output = graph.output_node()
    sharers = Counter(map(owner_of, output.all_input_nodes))
    for x in output.all_input_nodes:
        if is_view(x) and sharers[owner_of(x)] > 1 and is_dense(x):
            with graph.inserting_before(output):
                copy = graph.call_function(_ATEN.clone.default, (x,))
            copy.meta["val"] = torch.empty_like(x.meta["val"])
            output.replace_input_with(x, copy)


def _draws_in_memory_order(node: fx.Node) -> bool:
    order = memory_order(node.meta.get("example_value")) if node.target == "bernoulli_" else ()
    return list(order) != sorted(order)


class _InEagerLayouts(torch.nn.Module):
    """Runs a graph with eager's layouts, which decide how `contiguous` and `reshape` are traced."""

    def __init__(self, graph: fx.GraphModule) -> None:
        super().__init__()
        self.graph = graph

    def forward(self, *inputs: Any) -> Any:
        with EagerLayouts():
            return torch_dynamo.run_in_trace(self.graph, inputs)


def _in_known_ops(graph: fx.GraphModule, fakes: Any, has_gradients: bool) -> fx.GraphModule:
    calls = (node.target for node in graph.graph.nodes if node.op == "call_function")
    lacking = {op for op in calls if not is_importable(op)}
    if lacking and not lacking.isdisjoint(table := _decompositions(has_gradients)):
        graph = torch_dynamo.decompose(graph, fakes, table)
    for node in list(graph.graph.nodes):
        if (
            not has_gradients
            and op_name_of(node.target) == "_scaled_dot_product_flash_attention_for_cpu"
        ):
            _restore_attention(node)
    return graph


@cache
def _decompositions(has_gradients: bool) -> dict[Any, Any]:
    """PyTorch's decompositions of the ops that we lack.

    With gradients, most ops with several results are left out: some decompositions give dummy
    values for the results that the backward pass needs.
    """
    table: dict[Any, Any] = torch.export.default_decompositions().materialize()
    return {
        op: partial(_without_aliases, decomposition)
        for op, decomposition in table.items()
        if not (is_importable(op) or is_random(op) or op.is_view)
        and not (schema := torch_internals.schema_of(op)).is_mutable
        and not (has_gradients and len(schema.returns) > 1 and op is not _ATEN.aminmax.default)
    }


def _without_aliases(decomposition: Any, *args: Any, **kwargs: Any) -> Any:
    """Runs a decomposition, and copies any result that aliases an input, as the op's would not."""
    taken = storages_in(args)
    return torch_internals.pytree.tree_map_only(
        torch.Tensor,
        lambda y: y.clone() if storages_in(y) & taken else y,
        decomposition(*args, **kwargs),
    )


def _restore_attention(kernel: fx.Node) -> None:
    """Turns the CPU flash kernel back into the attention op, unless the backward pass needs it."""
    if [user.args[1] for user in kernel.users if user.users] == [0]:
        [result] = (user for user in kernel.users if user.users)
        query, key = (x.meta["val"] for x in kernel.args[:2])  # type: ignore[union-attr]
        result.target, result.args = _ATEN.scaled_dot_product_attention.default, kernel.args[:3]
        result.kwargs = {
            **kernel.kwargs,
            **dict(zip(("dropout_p", "is_causal"), kernel.args[3:])),
            "enable_gqa": bool(query.shape[1] != key.shape[1]),
        }
        for node in [*kernel.users, kernel]:
            node.graph.erase_node(node)
