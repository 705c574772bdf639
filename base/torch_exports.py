"""PyTorch's private API for exported programs."""

import linecache
import os
from collections.abc import Iterator
from contextlib import contextmanager
from itertools import islice
from typing import Any

import torch
from torch._export.utils import (
    _get_shape_env_from_gm,
)
from torch.export import ExportedProgram
from torch.export._remove_effect_tokens_pass import _remove_effect_tokens
from torch.fx.experimental.symbolic_shapes import (
    ShapeEnv,
)
from torch.fx.graph_module import _loader

_FAKE_KERNELS = tuple(
    os.path.join(os.path.dirname(torch.__file__), name)
    for name in ("_decomp", "_meta_registrations", "_ops", "_prims", "_refs", "_subclasses")
)


def shapes_of(program: ExportedProgram) -> Any:
    """Its `ShapeEnv`, if it has dynamic sizes."""
    return _get_shape_env_from_gm(program.graph_module)


def recorded_guards(program: ExportedProgram) -> list[tuple[Any, Any, bool]] | None:
    """Each guard, its file and line, and whether an op's fake kernel asked. None for a file."""
    shapes = shapes_of(program)
    if shapes is None or not any(shapes.var_to_sources.values()):
        return None  # What guards it has are from loading it.
    frames = [guard.sloc.framework_loc for guard in shapes.guards]
    places = [(x.filename, x.lineno) if hasattr(x, "filename") else None for x in frames]
    return [
        (guard.expr, place, place is not None and place[0].startswith(_FAKE_KERNELS))
        for guard, place in zip(shapes.guards, places)
    ]


def guards_as_text(program: ExportedProgram) -> list[str]:
    """Python expressions: all that a `.pt2` file keeps of the branches that were taken."""
    return list(program._guards_code)


def set_guards_as_text(program: ExportedProgram, guards: list[str]) -> None:
    """Replaces the guards. A retrace fails on those that name the elements of `*args`."""
    program._guards_code = guards


def without_effect_tokens(program: ExportedProgram) -> ExportedProgram:
    """Decomposing wraps each op that has an effect in another, which hides its name."""
    return _remove_effect_tokens(program)


# What torch would keep for ever of each export


def untrack_examples(program: ExportedProgram) -> None:
    """Drops export's list of fake inputs. It forms a cycle through C++, which is never freed."""
    if shapes := shapes_of(program):
        shapes.tracked_fakes = []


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
