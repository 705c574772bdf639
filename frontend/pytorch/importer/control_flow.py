"""Imports `torch.cond` and `torch.while_loop` as `prim.If` and `prim.Loop`."""

from collections.abc import Callable, Sequence
from typing import Any

from torch import fx

from torchloom.dialects import torch_types as types
from torchloom.dialects.torch_builder import TorchBuilder, Traced
from torchloom.dialects.torch_values import any_value_of
from torchloom.shape_lib.dtypes import INT64

Run = Callable[[fx.Graph, Sequence[Any]], list[Any]]
"""Imports a graph for these arguments where the builder stands, and gives its results."""


def cond(
    b: TorchBuilder, run: Run, test: Any, then: fx.Graph, otherwise: fx.Graph, given: Sequence[Any]
) -> list[Any]:
    is_none = [x is None for x in then.output_node().args[0]]  # type: ignore[union-attr]

    def side(graph: fx.Graph) -> Callable[[], list[Any]]:
        return lambda: [x for x in run(graph, given) if x is not None]

    results = iter(b.branch(_truth(b, test), side(then), side(otherwise)))
    return [None if skipped else next(results) for skipped in is_none]


def while_loop(
    b: TorchBuilder,
    run: Run,
    test: fx.Graph,
    body: fx.Graph,
    initial: Sequence[Any],
    given: Sequence[Any],
) -> list[Any]:
    def goes_on(carried: Sequence[Any]) -> Any:
        return _truth(b, run(test, [*carried, *given])[0])

    def iterate(_: Any, *carried: Any) -> list[Any]:
        following = run(body, [*carried, *given])
        return [goes_on(following), *following]

    return b.loop(int(INT64.highest), goes_on(initial), initial, iterate)


def _truth(b: TorchBuilder, x: Any) -> Any:
    if not isinstance(x, Traced):
        return x
    return b.traced(any_value_of(types.BOOL), b.call("Bool.Tensor", x)[0])
