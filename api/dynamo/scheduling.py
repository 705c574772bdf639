"""Orders a graph's nodes so that ours form few runs. PyTorch's ops keep their order."""

from collections.abc import Collection, Sequence

from torch import fx

from torchloom.dynamo.nodes import bytes_of, origin_of

# Moving an op of PyTorch's keeps memory in use for longer. For each run, that may amount to this
# many of the graph's largest tensors.
_SLACK = 1


def scheduled(
    nodes: Sequence[fx.Node], ours: Collection[fx.Node], repeated: Collection[fx.Node]
) -> list[list[fx.Node]]:
    """Lists of PyTorch's nodes and runs of ours, in turns. `repeated` nodes are in none.

    An op of PyTorch's goes before the current run if it can. Otherwise it waits until the run ends.
    """
    budget = _SLACK * max(map(bytes_of, nodes))
    turns: list[list[fx.Node]] = [[], [], []]  # before the current run, the run, and after it
    earliest: dict[fx.Node, int] = {}  # the turn in which a node's value comes to exist
    moved, is_blocked = 0, False
    for node in nodes:
        ready = max((earliest[x] for x in node.all_input_nodes), default=0)
        run = len(turns) - 2
        if node in repeated:
            earliest[node] = ready
            continue
        if (origin := origin_of(node)) is not node and origin not in repeated:
            turn = ready
        elif node in ours:
            if ready > run or moved > budget or is_blocked:
                turns += [[], []]
                run, moved, is_blocked = run + 2, 0, False
            turn = run
        elif ready < run and not turns[-1] and not (turns[run] and _must_stay(node)):
            turn = run - 1
            moved += bytes_of(node) if turns[run] else 0
        else:
            turn = run + 1
            moved += max(map(bytes_of, node.all_input_nodes), default=0)
            is_blocked = is_blocked or _must_stay(node)
        turns[turn].append(node)
        earliest[node] = turn
    return turns


def _must_stay(node: fx.Node) -> bool:
    """Whether it has an effect that our ops could notice, as a write to an input has."""
    return node.is_impure(impure_random=False)
