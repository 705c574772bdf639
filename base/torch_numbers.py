"""PyTorch's private API for reading symbolic numbers, and what a trace knows of them."""

from typing import Any

import sympy
import torch
from torch.export import Dim


def expression_of(number: Any) -> Any:
    """An `int` or a `SymInt` as a SymPy tree, which no public function gives."""
    return sympy.Integer(number) if isinstance(number, int) else number.node.expr


def symbol_of(size: torch.SymInt) -> Any:
    """An input's own symbol. In `expression_of`, whatever it was found to equal takes its place."""
    return size.node._expr


def shapes_behind(number: Any) -> Any:
    return number.node.shape_env


def depends_on_data(number: Any) -> bool:
    return not number.node.has_hint()


def example_of(number: Any) -> Any:
    """Its value for the example inputs. Asking with `int` or `float` would fix it."""
    return number.node.hint


def dynamic_range(dim: Any) -> tuple[Any, Any] | None:
    """The limits of `Dim.DYNAMIC` or `Dim.AUTO`, whose class is private. None for anything else."""
    is_hint = isinstance(dim, type(Dim.AUTO))
    return (dim.min, dim.max) if is_hint and dim.type != Dim.STATIC.type else None


def as_subclass_of_sym_int(cls: type, number: torch.SymInt) -> Any:
    """The same traced number, as an instance of `cls`."""
    return cls(number.node)


def complete_ranges(shapes: Any) -> None:
    """A loaded program has no range for the strides of an input with gaps, and a retrace fails."""
    for symbol in shapes.backed_var_to_val.keys() - shapes.var_to_range.keys():
        if symbol.is_Symbol:
            shapes.var_to_range[symbol] = shapes._default_value_range()


def is_about_strides(expression: Any, shapes: Any) -> bool:
    """Whether it has a symbol for a stride or an offset of an input with gaps."""
    sources = (shapes.var_to_sources.get(symbol, ()) for symbol in expression.free_symbols)
    names = (getattr(getattr(source[0], "prop", None), "name", "") for source in sources if source)
    return not {"STRIDE", "STORAGE_OFFSET"}.isdisjoint(names)


def symbols_named(name: str, shapes: Any) -> set[Any]:
    """Export's errors call a size by its source, or by its `Dim`."""
    dims = shapes.source_name_to_debug_name
    return {
        symbol
        for symbol, sources in shapes.var_to_sources.items()
        if any(name in (source.name, dims.get(source.name)) for source in sources)
    }


def limits_of_symbol(symbol: Any, shapes: Any) -> tuple[float, float]:
    """The least and the greatest value that the trace so far allows a size."""
    limits = shapes.var_to_range[symbol]
    return max(float(limits.lower), 0), float(limits.upper)


def replaced_symbols(shapes: Any) -> set[Any]:
    """Those for which the trace has put in what they were found to equal."""
    return set(shapes.replacements)


def examples_of_symbols(shapes: Any) -> dict[Any, Any]:
    """What each symbol is for the example inputs. Asking with `int` would fix it."""
    return dict(shapes.backed_var_to_val)
