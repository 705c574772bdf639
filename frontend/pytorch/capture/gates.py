"""Makes a traced backward pass show which results each gradient comes from.

Autograd skips a node that only unused results lead to. A backward program finds such ops by what
they read (`driver/backward_functions.py`). But a hook or a `backward` may ignore its incoming
gradient, as that of `round` does. So gradients pass a gate, which reads the results' gradients.
"""

from collections import defaultdict
from collections.abc import Sequence
from functools import partial, reduce
from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import BackwardCFunction


def gate_by_results(results: Sequence[Tensor], seeds: Sequence[Tensor]) -> None:
    """Adds gates where the ways from different results meet. `seeds` are their gradients."""
    leading_to = _results_leading_to(results)
    sources = {node: [x for x, _ in node.next_functions if x] for node in leading_to}
    meetings = {
        x for node, own in sources.items() for x in own if leading_to[x] != leading_to[node]
    }
    for node, numbers in leading_to.items():
        gate = partial(_gated, [seeds[n] for n in sorted(numbers)])
        if not meetings.isdisjoint(sources[node]):
            node.register_hook(gate)
        # It runs if any of its results is used, and gets zeros for the others.
        if isinstance(node, BackwardCFunction) and len(numbers) > 1:
            node.register_prehook(gate)


def _results_leading_to(results: Sequence[Tensor]) -> dict[Any, set[int]]:
    """For each node of autograd behind the results, the numbers of those that it is behind."""
    found: dict[Any, set[int]] = defaultdict(set)
    for n, y in enumerate(results):
        pending: list[Any] = [y.grad_fn]
        while pending:
            if (node := pending.pop()) is not None and n not in found[node]:
                found[node].add(n)
                pending += (source for source, _ in node.next_functions)
    return found


def _gated(seeds: Sequence[Tensor], gradients: Sequence[Tensor | None], *_: object) -> Any:
    """The same gradients. Each condition is true, until it is cut away with its seed."""
    is_open = reduce(torch.logical_or, (seed.unsqueeze(0)[:0].all() for seed in seeds))
    return tuple(x if x is None else x.where(is_open, 0) for x in gradients)
