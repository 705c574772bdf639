"""What export assumed about dynamic sizes, as conditions that the program checks when called."""

import ast
import math
import operator
import os
import re
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import sympy
import torch
from torch._guards import detect_fake_mode
from torch.export import ExportedProgram
from torch.utils import _pytree as pytree
from torch.utils._sympy.printers import PythonPrinter

from torchloom.errors import CompileError, Diagnostic
from torchloom.frontend.operators import SIZE_ARITHMETIC
from torchloom.frontend.terms import Place, with_python_sizes
from torchloom.frontend.tracing import guard_line
from torchloom.shape_lib.meta import Requirement, TensorMeta
from torchloom.shape_lib.symbolic import Dim, Symbol, all_of, equal, symbols_of

# Where guards come from that say nothing of the model. An op that stays whole means the same at
# every size and has our own checks; one that PyTorch decomposed may have taken a branch.
_PYTORCH_CODE = re.compile(rf"/torch/|{re.escape(os.path.dirname(__file__))}/")
_OPERATOR_CODE = re.compile(r"/torch/_")
_LAYOUT_CODE = re.compile(r"/torch/(_prims|_subclasses|_meta)|in _reshape_view_helper")

_SYMBOL = re.compile(r"\bs\d+\b")
_STRIDE = re.compile(r"\.(stride|storage_offset)\(\)")

_PYTHON_OPERATORS: dict[Any, Any] = {
    ast.Add: operator.add,
    ast.Sub: operator.sub,
    ast.Mult: operator.mul,
    ast.Div: operator.truediv,
    ast.FloorDiv: operator.floordiv,
    ast.Mod: operator.mod,
    ast.Pow: operator.pow,
    ast.USub: operator.neg,
    ast.Not: torch.sym_not,
    ast.And: operator.and_,
    ast.Or: operator.or_,
    ast.Eq: operator.eq,
    ast.NotEq: operator.ne,
    ast.Lt: operator.lt,
    ast.LtE: operator.le,
    ast.Gt: operator.gt,
    ast.GtE: operator.ge,
    "min": torch.sym_min,
    "max": torch.sym_max,
    "sym_min": torch.sym_min,
    "sym_max": torch.sym_max,
    "abs": operator.abs,
    "round": round,
    "int": torch.sym_int,
    "float": torch.sym_float,
    "sym_float": torch.sym_float,
    "trunc": math.trunc,
    "floor": math.floor,
    "ceil": math.ceil,
    "sqrt": torch._sym_sqrt,  # type: ignore[attr-defined]
    "_sym_sqrt": torch._sym_sqrt,  # type: ignore[attr-defined]
}


def _roots(sizes: Sequence[tuple[Symbol, Any]]) -> dict[Any, Dim]:
    """Export's symbols in terms of the inputs' sizes, which may be such as `2*k + 1`."""
    roots: dict[Any, Dim] = {}
    for size, expression in sorted(sizes, key=lambda pair: not pair[1].is_Symbol):
        if len(expression.free_symbols) == 1 and expression.is_polynomial():
            [root], (scale, *rest) = expression.free_symbols, sympy.Poly(expression).all_coeffs()
            if len(rest) == 1:
                roots.setdefault(root, (size - int(rest[0])) // int(scale))
    return roots


def range_guards(
    program: ExportedProgram, sizes: Sequence[tuple[Symbol, Any]]
) -> Iterator[Requirement]:
    """Each size's range, and its relation to others. `sizes` pairs each with its SymPy form."""
    roots = {str(root): size for root, size in _roots(sizes).items()}
    for size, expression in sizes:
        if (limits := program.range_constraints.get(expression)) is not None:
            # Export gives 2 as the least size only because it never looks at 0 and 1.
            if limits.lower.is_Integer and limits.lower > 2:
                yield Requirement(
                    size >= int(limits.lower), f"{size} must be at least {limits.lower}"
                )
            if limits.upper.is_Integer:
                yield Requirement(
                    size <= int(limits.upper), f"{size} must be at most {limits.upper}"
                )
        code = PythonPrinter().doprint(expression)
        expected = _evaluate(ast.parse(code, mode="eval").body, roots)
        form = _SYMBOL.sub("k", code)
        rule = f"be {form} for some k" if size in symbols_of(expected) else f"equal {expected}"
        yield Requirement(equal(size, expected), f"{size} must {rule}")


def relation_guards(
    program: ExportedProgram, sizes: Sequence[tuple[Symbol, Any]], inputs: Mapping[str, Any]
) -> Iterator[tuple[Requirement, Place | None]]:
    """The branches that the model took on sizes, and where. `inputs` is by export's names."""
    known = {**inputs, **{str(root): size for root, size in _roots(sizes).items()}}
    for code, place in _guard_codes(program):
        text = _SYMBOL.sub(lambda match: str(known.get(match[0], match[0])), code)
        for name, value in inputs.items():
            for axis, size in enumerate(value.dims if isinstance(value, TensorMeta) else ()):
                text = text.replace(f"{name}.size()[{axis}]", str(size))
            if not isinstance(value, TensorMeta):
                text = text.replace(name, str(value))
        try:
            condition = _evaluate(ast.parse(code, mode="eval").body, known)
        except (KeyError, IndexError, AttributeError) as error:
            fault = f"cannot check what export assumed: {with_python_sizes(text)}"
            raise CompileError(Diagnostic(fault, *place or ())) from error
        yield Requirement(condition, f"the model was captured assuming that {text}"), place


def _guard_codes(program: ExportedProgram) -> list[tuple[str, Place | None]]:
    """Python expressions. Where export still knows who asked, its own bookkeeping is left out."""
    fake_mode = detect_fake_mode([node.meta.get("val") for node in program.graph.nodes])
    shapes = fake_mode and fake_mode.shape_env
    if not shapes or not shapes.guards:
        # A file has lost the origins. There `> 1` is kept, as it may be the model's own question.
        return [
            (c, None)
            for c in program._guards_code
            if not _only_chose_layout(c) or re.search("[<>]", c)
        ]
    is_decomposed = any("original_aten" in node.meta for node in program.graph.nodes)
    ignored = _LAYOUT_CODE if is_decomposed else _OPERATOR_CODE
    strides = {
        str(symbol): source.name
        for symbol, sources in shapes.var_to_sources.items()
        for source in sources[:1]
        if _STRIDE.search(source.name)
    }
    codes = []
    for guard in shapes.guards:
        origin = str(guard.sloc.framework_loc)
        code = PythonPrinter().doprint(shapes.replace(guard.expr))
        code = _SYMBOL.sub(lambda match: strides.get(match[0], match[0]), code)
        is_for_layout = _PYTORCH_CODE.search(origin) and _only_chose_layout(code)
        if not ignored.search(origin) and not is_for_layout:
            codes.append((code, guard_line(guard)))
    return codes


def _only_chose_layout(code: str) -> bool:
    """PyTorch asks about strides, and whether a size exceeds 1, to lay out a fake tensor."""
    is_comparison = isinstance(ast.parse(code, mode="eval").body, ast.Compare)
    exceeds_one = is_comparison and re.search(r"^1 (<|!=) |^2 <= | (>|!=) 1$| >= 2$", code)
    return bool(exceeds_one or _STRIDE.search(code))


def _evaluate(node: ast.expr, inputs: Mapping[str, Any]) -> Any:
    def apply(kind: Any, *operands: ast.expr) -> Any:
        return SIZE_ARITHMETIC[_PYTHON_OPERATORS[kind]](*(_evaluate(x, inputs) for x in operands))

    match node:
        case ast.Constant(value):
            return value
        case ast.Subscript(ast.Call(ast.Attribute(tensor, "size")), ast.Constant(axis)):
            return inputs[ast.unparse(tensor)].dims[axis]
        case ast.BinOp(left, op, right):
            return apply(type(op), left, right)
        case ast.UnaryOp(op, operand):
            return apply(type(op), operand)
        case ast.BoolOp(op, operands):
            return apply(type(op), *operands)
        case ast.Compare(left, ops, others):
            return all_of(
                *(apply(type(op), a, b) for op, a, b in zip(ops, [left, *others], others))
            )
        case ast.Call(function, arguments):
            return apply(ast.unparse(function).rpartition(".")[2], *arguments)
    return inputs[ast.unparse(node)]


def guard_names(program: ExportedProgram, leaves: Sequence[Any]) -> dict[str, Any]:
    """Each input under every name that a guard may have for it."""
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
