"""Frees the `ShapeEnv` of a dynamic export, 170 kB or more, which torch would keep for ever."""

from torch._export.utils import _get_shape_env_from_gm
from torch.export import ExportedProgram
from torch.fx.experimental.symbolic_shapes import ShapeEnv


def untrack_examples(program: ExportedProgram) -> None:
    """Only export reads them. They refer back through C++, a cycle that no collector sees."""
    if shape_env := _get_shape_env_from_gm(program.graph_module):
        shape_env.tracked_fakes = []


def forget_shape_queries() -> None:
    """The memos of `ShapeEnv`'s methods are global, and hold each instance that they have seen."""
    for method in vars(ShapeEnv).values():
        if hasattr(method, "cache_clear"):
            method.cache_clear()
