"""Frees what torch would keep for ever of each export: its `ShapeEnv`, and its graphs' source."""

import linecache
from collections.abc import Iterator
from contextlib import contextmanager
from itertools import islice

from torch._export.utils import _get_shape_env_from_gm
from torch.export import ExportedProgram
from torch.fx.experimental.symbolic_shapes import ShapeEnv
from torch.fx.graph_module import _loader


def untrack_examples(program: ExportedProgram) -> None:
    """Only export reads them. They refer back through C++, a cycle that no collector sees."""
    if shape_env := _get_shape_env_from_gm(program.graph_module):
        shape_env.tracked_fakes = []


@contextmanager
def leaving_nothing_behind() -> Iterator[None]:
    # These memos are global, and hold each `ShapeEnv` that they have seen.
    for method in vars(ShapeEnv).values():
        if hasattr(method, "cache_clear"):
            method.cache_clear()
    sources = _loader.eval_cache  # for tracebacks through graphs, which the user never runs
    earlier = len(sources)
    try:
        yield
    finally:
        for name in list(islice(sources, earlier, None)):
            del sources[name]
            linecache.cache.pop(name, None)
