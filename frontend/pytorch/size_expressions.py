"""Converts export's size expressions, as SymPy trees or Python syntax trees, to `Dim`s."""

import ast
from collections.abc import Callable, Mapping
from functools import partial, reduce
from typing import Any, NamedTuple

from torchloom.shape_lib import numbers
from torchloom.shape_lib.symbolic import Truth, all_of, any_of, negate, real


class UnknownTermError(Exception):
    """An expression has a symbol or a function that the program cannot compute."""


class Term(NamedTuple):
    value: Any  # a number or a truth value
    text: str  # as Python, in the user's names
    is_defined: Truth = True  # the condition that no divisor is zero
    binding: int = 9  # the precedence of its outermost operator


class _Operation(NamedTuple):
    compute: Callable[..., Any]
    form: str  # an infix operator between spaces, or a format for the joined operands
    binding: int = 9


def _folded(operation: Callable[[Any, Any], Any]) -> Callable[..., Any]:
    return lambda *operands: reduce(operation, operands)


def _where(condition: Any, a: Any, b: Any) -> Any:
    chosen = numbers.number(condition)
    return numbers.add(numbers.mul(chosen, a), numbers.mul(1 - chosen, b))


def _piecewise(*pieces: Any) -> Any:
    *firsts, (otherwise, _) = pieces
    return reduce(lambda rest, piece: _where(piece[1], piece[0], rest), firsts[::-1], otherwise)


# By the name of SymPy's class, of Python's operator, or of the function that a file calls.
_OPERATIONS = {
    name: _Operation(*operation)  # type: ignore[arg-type]
    for names, operation in {
        "Or": (any_of, " or ", 1),
        "And": (all_of, " and ", 2),
        "Not": (negate, "not ({})", 3),
        "Equality Eq": (numbers.COMPARISONS["eq"], " == ", 4),
        "Unequality NotEq": (numbers.COMPARISONS["ne"], " != ", 4),
        "StrictLessThan Lt": (numbers.COMPARISONS["lt"], " < ", 4),
        "LessThan LtE": (numbers.COMPARISONS["le"], " <= ", 4),
        "StrictGreaterThan Gt": (numbers.COMPARISONS["gt"], " > ", 4),
        "GreaterThan GtE": (numbers.COMPARISONS["ge"], " >= ", 4),
        "Add": (_folded(numbers.add), " + ", 5),
        "Sub": (numbers.sub, " - ", 5),
        "Mul Mult": (_folded(numbers.mul), " * ", 6),
        "IntTrueDiv FloatTrueDiv Div": (numbers.truediv, " / ", 6),
        "FloorDiv CleanDiv": (numbers.floordiv, " // ", 6),
        "Mod PythonMod": (numbers.mod, " % ", 6),
        "Pow PowByNatural FloatPow": (numbers.power, " ** ", 7),
        "USub": (numbers.neg, "-({})", 6),
        "OpaqueUnaryFn_sqrt sqrt _sym_sqrt": (partial(real, "sqrt"), "sqrt({})"),
        "Abs abs": (numbers.absolute, "abs({})"),
        "Min min sym_min": (numbers.least, "min({})"),
        "Max max sym_max": (numbers.greatest, "max({})"),
        "ToFloat float sym_float": (numbers.to_float, "float({})"),
        "TruncToInt trunc int": (numbers.to_int, "int({})"),
        "FloorToInt floor": (partial(numbers.rounded, "floor"), "floor({})"),
        "CeilToInt ceiling ceil": (partial(numbers.rounded, "ceil"), "ceil({})"),
        "RoundToInt round": (partial(numbers.rounded, "roundeven"), "round({})"),
        "Identity": (lambda x: x, "({})"),
        "IfExp": (_where, "where({})"),
        "Piecewise": (_piecewise, "piecewise({})"),
        "ExprCondPair": (lambda *pair: pair, " if ", 0),
        "BooleanTrue": (lambda: True, "True"),
        "BooleanFalse": (lambda: False, "False"),
    }.items()
    for name in names.split()
}


def combined(name: str, *operands: Term) -> Term:
    if name not in _OPERATIONS:
        raise UnknownTermError(name)
    compute, form, binding = _OPERATIONS[name]
    value = compute(*(x.value for x in operands))
    is_defined = all_of(*(x.is_defined for x in operands))
    if form in (" / ", " // ", " % "):
        is_defined = all_of(is_defined, numbers.truth(operands[1].value))
    elif name == "Or":  # One true operand is enough, even if another divides by zero.
        value, is_defined = any_of(*(all_of(x.value, x.is_defined) for x in operands)), True
    if name == "Piecewise":
        text = " else ".join(x.text for x in operands).removesuffix(" if True")
        return Term(value, f"({text})", is_defined)
    if not form.startswith(" "):
        return Term(value, form.format(", ".join(x.text for x in operands)), is_defined, binding)
    text = form.join(x.text if x.binding > binding else f"({x.text})" for x in operands)
    text = text.replace("+ -1 * ", "- ").replace("+ -", "- ")
    if form in (" // ", " % "):
        return Term(value, f"({text})", is_defined)
    return Term(value, text, is_defined, binding)


def _atom(value: Any) -> Term:
    return Term(value, text := str(value), binding=5 if " " in text else 9)


def from_sympy(tree: Any, symbols: Mapping[Any, Any]) -> Term:
    """`symbols` has what each symbol, or larger part, stands for."""
    if tree in symbols:
        return _atom(symbols[tree])
    if tree.is_Symbol:
        raise UnknownTermError(str(tree))
    if tree.is_Integer or tree.is_Float:
        return _atom(int(tree) if tree.is_Integer else float(tree))
    operands = sorted(tree.args, key=_is_subtracted) if tree.is_Add else tree.args
    return combined(type(tree).__name__, *(from_sympy(x, symbols) for x in operands))


def _is_subtracted(x: Any) -> bool:
    return bool(x.is_Number or x.could_extract_minus_sign())


def from_python(tree: ast.expr, inputs: Mapping[str, Any]) -> Term:
    """`inputs` has each argument, by the names that a file has for it."""

    def apply(name: str, *operands: ast.expr) -> Term:
        return combined(name, *(from_python(x, inputs) for x in operands))

    match tree:
        case ast.Constant(value):
            return _atom(value)
        case ast.UnaryOp(ast.USub(), ast.Constant(int() | float() as number)):
            return _atom(-number)
        case ast.Subscript(ast.Call(ast.Attribute(tensor, "size")), ast.Constant(axis)):
            return _atom(from_python(tensor, inputs).value.dims[axis])
        case ast.BinOp(left, op, right):
            return apply(type(op).__name__, left, right)
        case ast.UnaryOp(op, operand):
            return apply(type(op).__name__, operand)
        case ast.BoolOp(op, operands):
            return apply(type(op).__name__, *operands)
        case ast.IfExp(condition, a, b):
            return apply("IfExp", condition, a, b)
        case ast.Compare(left, ops, others):
            links = (
                apply(type(op).__name__, a, b) for op, a, b in zip(ops, [left, *others], others)
            )
            return reduce(partial(combined, "And"), links)
        case ast.Call(function, arguments):
            return apply(ast.unparse(function).rpartition(".")[2], *arguments)
    if (name := ast.unparse(tree)) not in inputs:
        raise UnknownTermError(name)
    return _atom(inputs[name])
