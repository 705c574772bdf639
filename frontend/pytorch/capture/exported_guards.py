"""The guards of a program that the user exported, where we could not see what caused each one.

Export lists each guard once, whether it came from the model or from an op's fake kernel, and a file
does not say which. Ops ask whether each size is 1, in order to lay out their results. Such guards
are waived, just as export itself ignores a model's branch on an input's size being 0 or 1.
"""

import ast
import operator
import re
from collections.abc import Iterator, Sequence
from contextlib import suppress
from typing import Any

import torch
from torch import fx
from torch.export import ExportedProgram

from torchloom.base.torch_exports import guards_as_text, recorded_guards
from torchloom.base.torch_internals import ask_about_layout, call_on_fakes, pytree, schema_of
from torchloom.base.torch_number_hooks import answering_questions
from torchloom.base.torch_numbers import depends_on_data, expression_of
from torchloom.frontend.pytorch.capture.guards import Guard, not_zero
from torchloom.frontend.pytorch.size_expressions import UnknownTermError, from_sympy
from torchloom.frontend.pytorch.terms import source_line
from torchloom.shape_lib.symbolic import NotConstantError, Symbol


def guards_of(program: ExportedProgram) -> list[Guard]:
    """A guard from a file is a Python syntax tree. Any other is a SymPy expression."""
    if (recorded := recorded_guards(program)) is not None:
        guards = [Guard(fact, place) for fact, place, is_from_op in recorded if not is_from_op]
    else:
        facts = (ast.parse(text, mode="eval").body for text in guards_as_text(program))
        guards = [Guard(fact, None) for fact in facts if not _compares_strides(fact)]
    return [*_divisors(program), *guards]


def _divisors(program: ExportedProgram) -> Iterator[Guard]:
    """Guards that no size used as a divisor is zero, since Python would raise."""
    for node in program.graph.nodes:
        if node.target in (operator.truediv, operator.floordiv, operator.mod):
            divisor = getattr(node.args[1], "meta", {}).get("val")
            if isinstance(divisor, torch.SymInt | torch.SymFloat) and not depends_on_data(divisor):
                yield Guard(not_zero(expression_of(divisor)), source_line(node))


def _compares_strides(fact: ast.expr) -> bool:
    """Whether it tests strides, as `is_contiguous` does. A program accepts any strides."""
    nodes = list(ast.walk(fact))
    names = {getattr(x, "attr", "") for x in nodes}
    is_equality = not any(isinstance(x, ast.Lt | ast.LtE | ast.Gt | ast.GtE) for x in nodes)
    return "_base" in names or (is_equality and bool(names & {"stride", "storage_offset"}))


def layout_questions(program: ExportedProgram) -> list[Any]:
    """The guards that the graph's ops add when run again, and that hold for all sizes from 2 up."""
    facts: dict[Any, None] = {}
    least: dict[Any, int] = {}  # for each size's symbolic part, the minimum that makes the size 2
    with answering_questions(lambda fact, _: bool(facts.setdefault(fact))):
        for node in program.graph.nodes:
            for x in pytree.tree_leaves([_run_again(node)]):
                if isinstance(x, torch.Tensor) and not any(map(_is_from_data, x.shape)):
                    ask_about_layout(x)
                    for size in x.shape:
                        constant, part = expression_of(size).as_coeff_Add()
                        least[part] = max(2 - int(constant), least.get(part, 2 - int(constant)))
    larger = {part: low + Symbol() for part, low in least.items() if not part.is_Number}
    return [fact for fact in facts if _holds(fact, larger)]


def _is_from_data(size: Any) -> bool:
    return isinstance(size, torch.SymInt) and depends_on_data(size)


def _run_again(node: fx.Node) -> Any:
    if schema_of(node.target):
        with suppress(Exception):  # On failure its guards are not waived, and so are checked.
            args, kwargs = fx.map_arg((node.args, node.kwargs), lambda x: x.meta["val"])
            if not any(_is_from_data(n) for n in getattr(node.meta["val"], "shape", ())):
                copies = pytree.tree_map_only(torch.Tensor, torch.Tensor.detach, args)
                call_on_fakes(node.target, copies, kwargs)
    return node.meta.get("val")


def _holds(fact: Any, symbols: dict[Any, Any]) -> bool:
    try:
        return from_sympy(fact, symbols).value is True
    except (UnknownTermError, NotConstantError):
        return False


def argument_spellings(program: ExportedProgram, leaves: Sequence[Any]) -> dict[str, Any]:
    """Each input under every name that a file's guards may have for it."""
    args, kwargs = pytree.tree_unflatten(range(len(leaves)), program.call_spec.in_spec)
    declared = program.module_call_graph[0].signature.forward_arg_names or ()
    spellings: list[Any] = [
        {"flat_args": list(range(len(leaves)))},
        dict(zip(declared, args)) | kwargs,
    ]
    # The elements of `*args` are declared as `args_0`, `args_1` and so on.
    starred = [n for n, name in enumerate(declared) if re.fullmatch(r".+_0", name)]
    spellings += [{"args": args}, *({declared[n].removesuffix("_0"): args[n:]} for n in starred)]
    spellings.append({"kwargs": kwargs})
    paths = (entry for spelling in spellings for entry in pytree.tree_leaves_with_path(spelling))
    return {f"L{pytree.keystr(path)}": leaves[position] for path, position in paths}
