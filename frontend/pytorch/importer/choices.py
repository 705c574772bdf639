"""Finds the ops of a trace that belong on one side of a `chosen`, which becomes a `prim.If`."""

from typing import Any

from torch import fx

from torchloom.frontend.pytorch.operators import CHOSEN, IGNORED, SIZE_ARITHMETIC, op_name_of

Side = tuple[fx.Node, int]  # a `chosen`, and 0 or 1


def sides_of_nodes(graph: fx.Graph) -> dict[fx.Node, Side]:
    """The innermost side for each node after a `branching` whose elements nothing else reads."""
    sides: dict[fx.Node, Side] = {}

    def path(side: Side | None) -> list[Side]:
        return [*path(sides.get(side[0])), side] if side else []

    def readers(node: fx.Node) -> Any:
        for user in node.users:
            if (name := op_name_of(user.target)) == CHOSEN:
                given: Any = user.args[1:3]
                yield from (path((user, n)) for n in (0, 1) if node in given[n])
            elif name not in ("sym_size.int", *IGNORED):
                yield path(sides.get(user))

    if any(op_name_of(node.target) == CHOSEN for node in graph.nodes):
        for node in reversed(graph.nodes):
            is_number = node.target in SIZE_ARITHMETIC or op_name_of(node.target) == "sym_size.int"
            if node.op == "call_function" and not is_number:
                for level in zip(*readers(node)):
                    if len(set(level)) > 1 or node < level[0][0].all_input_nodes[0]:
                        break
                    sides[node] = level[0]
    return sides
