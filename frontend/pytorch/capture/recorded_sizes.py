"""Compares the sizes that export recorded for each op's result with those of our shape rules.

The model saw export's sizes. They may depend on a guard that was dropped, such as whether a slice
reaches the end. Where the two cannot be proved equal, the program checks that they are.
"""

import copy
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from torch import SymBool, SymInt, Tensor, fx
from torch.overrides import TorchFunctionMode

from torchloom.base.torch_internals import metadata_assertion, node_of, pytree
from torchloom.base.torch_numbers import depends_on_data, expression_of, limits_of_symbol
from torchloom.frontend.pytorch.aliases import written_by
from torchloom.frontend.pytorch.operators import (
    RUN_TIME_FLOAT,
    is_importable,
    op_name_of,
    reads_only_sizes,
)
from torchloom.frontend.pytorch.size_expressions import UnknownTermError, from_sympy
from torchloom.frontend.pytorch.size_search import Limits
from torchloom.passes.inference import infer
from torchloom.runtime.check_messages import RECORDED_SIZE
from torchloom.shape_lib.meta import Requirement, ShapeError, TensorMeta, deferred_requirements
from torchloom.shape_lib.symbolic import Dim, Node, NotConstantError, Sym, Truth, equal, symbols_of


class RecordedSizes:
    def __init__(self, symbols: Mapping[Any, Dim], graph: fx.Graph | None = None) -> None:
        """`symbols` maps export's symbols to expressions in the inputs' sizes."""
        self._symbols = symbols
        self._computed = computed_nodes(graph, {graph.output_node()}) if graph else set()
        self._sizes: dict[Any, Dim] = {}
        self._settled: set[Truth] = {True}

    def for_region(self, graph: fx.Graph) -> "RecordedSizes":
        """For a side of a branch or a loop's body, whose checks prove nothing outside it."""
        return RecordedSizes(self._symbols, graph)

    def for_side(self) -> "RecordedSizes":
        """For ops of the same graph that run only under a condition."""
        side = copy.copy(self)
        side._settled = set(self._settled)
        return side

    def doubts(
        self, node: fx.Node, target: str, args: Sequence[Any], values: Mapping[fx.Node, Any]
    ) -> Iterator[Requirement]:
        """The run-time checks for `node`. `values` has the imported value of each node so far."""
        examples = pytree.tree_leaves([node.meta.get("val")])
        shapes = [x.shape if isinstance(x, Tensor) else () for x in examples]
        if isinstance(node.meta.get("val"), tuple):  # Unused results may only serve gradients.
            used = {user.args[1] for user in node.users if user.users}
            shapes = [shape if n in used else () for n, shape in enumerate(shapes)]
        is_computed = node in self._computed  # Otherwise the passes drop the op, with its checks.
        is_static = all(isinstance(size, int) for shape in shapes for size in shape)
        if not self._symbols or (is_static and is_computed):
            return
        try:
            with deferred_requirements() as own:
                results = pytree.tree_leaves(
                    [infer(target, *self._as_recorded(node, args, values))]
                )
            claims = [
                (size if is_computed else inferred, inferred, self.size(claimed))
                for x, result, shape in zip(pytree.tree_leaves([values[node]]), results, shapes)
                if isinstance(x, TensorMeta)
                for size, inferred, claimed in zip(x.dims, result.dims, shape)
            ]
        except (UnknownTermError, NotConstantError, ShapeError):
            return  # Export checks sizes that come from data, and the passes report an invalid op.
        name = target.partition(".")[0]
        for condition, message in () if is_computed else own:
            if symbols_of(condition) <= symbols_of(*self._symbols.values()):  # Others are of data.
                yield Requirement(condition, f"{name}: {message}")
        for size, inferred, claimed in claims:
            if (condition := equal(inferred, claimed)) not in self._settled:
                self._settled.add(condition)
                yield Requirement(equal(size, claimed), f"{RECORDED_SIZE}{name} is {claimed}")

    def size(self, example: Any) -> Dim:
        """What export recorded, in terms of the inputs' sizes."""
        if (tree := expression_of(example)) not in self._sizes:
            self._sizes[tree] = from_sympy(tree, self._symbols).value
        return self._sizes[tree]

    def _as_recorded(
        self, node: fx.Node, args: Sequence[Any], values: Mapping[fx.Node, Any]
    ) -> Any:
        """The arguments in terms of the inputs' sizes, rather than each result's own symbols."""
        forms: dict[int, Any] = {}
        for source in node.all_input_nodes:
            pairs = zip(
                *(pytree.tree_leaves([x]) for x in (values[source], source.meta.get("val")))
            )
            for value, example in pairs:
                if isinstance(value, TensorMeta):
                    forms[id(value)] = TensorMeta(tuple(map(self.size, example.shape)), value.dtype)
                elif isinstance(value, Node) and not _is_dynamic_float(source):
                    forms[id(value)] = self.size(example)

        def form(x: Any) -> Any:
            if isinstance(x, Sym) and id(x) not in forms:
                raise UnknownTermError(str(x))  # The importer introduced it, and checks it.
            return forms.get(id(x), x)

        return pytree.tree_map(form, list(args))


def _is_dynamic_float(node: fx.Node) -> bool:
    return any(op_name_of(x.target) == RUN_TIME_FLOAT for x in node.all_input_nodes)


class RangesFromOps(TorchFunctionMode):
    """Notes the range of each size from data as an op makes it, before any check narrows it."""

    def __init__(self, ranges: dict[Any, Limits], shapes: Any) -> None:
        super().__init__()
        self._ranges, self._shapes = ranges, shapes

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **kwargs or {})
        for x in pytree.tree_leaves(result):
            sizes = (n for n in x.shape if isinstance(n, SymInt)) if isinstance(x, Tensor) else ()
            for symbol in (expression_of(n) for n in sizes if depends_on_data(n)):
                if symbol.is_Symbol and symbol not in self._ranges:
                    self._ranges[symbol] = limits_of_symbol(symbol, self._shapes)
        return result


def is_ensured_by_an_op(condition: Any, ranges: Mapping[Any, Limits]) -> bool:
    """Whether it only bounds a size by its range in `ranges`."""
    if not isinstance(condition, SymBool) or not (tree := expression_of(condition)).is_Relational:
        return False
    low, high = ranges.get(tree.lhs, (None, None))
    return tree.rhs.is_Integer and int(tree.rhs) == {">=": low, "<=": high}.get(tree.rel_op)


def computed_nodes(graph: fx.Graph, results: set[Any]) -> set[fx.Node]:
    """The nodes whose values reach the results. Reading only a tensor's sizes does not count."""
    for node in reversed(graph.nodes):
        if node in results or written_by(node):
            results |= {node, *(() if reads_only_sizes(node.target) else node.all_input_nodes)}
    return results


def keep_ops_that_only_gave_sizes(tracer: Any, result: Any) -> None:
    """Export would drop the op in `x.squeeze().dim()`, whose sizes we must still confirm."""
    tensors = (x for x in pytree.tree_leaves(result) if isinstance(x, Tensor))
    live = computed_nodes(tracer.graph, {node_of(x, tracer) for x in tensors})
    nodes = list(tracer.graph.nodes)
    known = {node for node in nodes if node in live or node.op != "call_function"}
    for node in nodes:
        if (
            node in known
            or not is_importable(node.target)
            or not known >= set(node.all_input_nodes)
        ):
            continue
        known.add(node)
        shapes = (getattr(x.meta.get("val"), "shape", ()) for x in node.all_input_nodes)
        is_dynamic = any(isinstance(size, SymInt) for shape in shapes for size in shape)
        if is_dynamic and isinstance(example := node.meta.get("val"), Tensor):
            anchor = tracer.graph.call_function(
                metadata_assertion, (node,), {"dtype": example.dtype}
            )
            anchor.meta = node.meta | {"val": None}
