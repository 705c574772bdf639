"""Rewrites an `if` that only assigns to variables, so that one trace can run both of its sides.

`if test: x = f(x)` becomes this, where `join` is a `joins.Join`:

    join = begin(place)
    while join.is_asking():
        join.tell(True if test else False)
    for side in join.sides(locals(), names=["x"], needed=["x"]):
        x = join.values["x"]
        if side:
            x = join.pure(f)(x)
        join.keep(locals())
    x = join.values["x"]
"""

import ast
import builtins
import linecache
from collections.abc import Collection, Iterator, Mapping
from itertools import takewhile
from types import CodeType
from typing import Any

_HOOK = "torchloom's joins"  # a constant of the new code, for which `with_hook` puts an object
_PURE_BUILT_INS = {"abs", "divmod", "float", "int", "len", "max", "min", "round"}
# These make no object that outlives the statement unseen, and advance no iterator.
_PURE_EXPRESSIONS = (
    *(ast.Attribute, ast.BinOp, ast.BoolOp, ast.Call, ast.Compare, ast.Constant, ast.IfExp),
    *(ast.List, ast.Name, ast.Slice, ast.Subscript, ast.Tuple, ast.UnaryOp),
)
_TEMPLATE = """
{join} = {hook!r}.begin({place!r})
while {join}.is_asking():
    {join}.tell(True if TEST else False)
for {join}_side in {join}.sides(locals(), {names!r}, {needed!r}):
    {restore}
    if {join}_side: BODY
    else: ORELSE
    {join}.keep(locals())
if True:
    {restore}
"""
_RESTORE = """
    if {name!r} in {join}.values: {name} = {join}.values[{name!r}]
    else: {name} = None; del {name}"""


def joined_code(
    code: CodeType, variables: Mapping[str, Any], lines: Collection[int]
) -> CodeType | None:
    """With the simple `if`s rewritten whose tests are on these lines.

    `variables` are the function's globals. None if its source is unknown, or has changed.
    """
    source = "".join(linecache.getlines(code.co_filename, dict(variables)))
    try:
        tree = ast.parse(source)
    except (SyntaxError, ValueError):
        return None
    own = {*code.co_varnames, *code.co_cellvars}
    hidden = {*own, *code.co_freevars, *variables}
    rewriter = _Rewriter(code.co_filename, lines, own, hidden)
    if "locals" in hidden or _compiled(tree, code) != code:
        return None
    for node in ast.walk(tree):
        if isinstance(node, ast.FunctionDef):
            first = min([node.lineno, *(x.lineno for x in node.decorator_list)])
            if (node.name, first) == (code.co_name, code.co_firstlineno):
                rewriter.needed, rewriter.identified = _needed_names(node), _identified_names(node)
                rewriter.generic_visit(node)
    new = _compiled(ast.fix_missing_locations(tree), code) if rewriter.line else None
    return new if new and new.co_freevars == code.co_freevars else None


def with_hook(code: CodeType, hook: Any) -> CodeType:
    constants = (hook if type(x) is str and x == _HOOK else x for x in code.co_consts)
    return code.replace(co_consts=tuple(constants))


def _compiled(tree: ast.Module, like: CodeType) -> CodeType | None:
    def codes(code: CodeType) -> Iterator[CodeType]:
        yield code
        for x in code.co_consts:
            yield from codes(x) if isinstance(x, CodeType) else ()

    module = builtins.compile(tree, like.co_filename, "exec", dont_inherit=True)
    key = like.co_qualname, like.co_firstlineno
    return next((x for x in codes(module) if (x.co_qualname, x.co_firstlineno) == key), None)


def _needed_names(function: ast.FunctionDef) -> set[str]:
    """All that it reads, but for what an `if` reads right after it has set it."""

    def names(node: ast.AST, kind: type) -> list[ast.Name]:
        return [x for x in ast.walk(node) if isinstance(x, ast.Name) and isinstance(x.ctx, kind)]

    reads = {*names(function, ast.Load), *names(function, ast.Del)}
    for node in ast.walk(function):
        if isinstance(node, ast.AugAssign):
            reads.update(names(node.target, ast.Store))
        for side in (node.body, node.orelse) if isinstance(node, ast.If) else ():
            fresh: set[str] = set()
            for statement in takewhile(lambda x: isinstance(x, ast.Assign), side):
                reads -= {x for x in names(statement, ast.Load) if x.id in fresh}
                fresh.update(x.id for x in names(statement, ast.Store))
    return {x.id for x in reads}


def _identified_names(function: ast.FunctionDef) -> set[str]:
    """Those whose identity or type it asks for. A joined value has one, whichever side is taken."""
    asked: list[ast.expr] = []
    for node in ast.walk(function):
        match node:
            case ast.Compare(_, [ast.Is() | ast.IsNot()], [ast.Constant()]):
                pass
            case ast.Compare(left, ops, others) if {ast.Is, ast.IsNot} & set(map(type, ops)):
                asked += [left, *others]
            case ast.Call(ast.Name("id" | "type"), arguments):
                asked += arguments
    return {x.id for part in asked for x in ast.walk(part) if isinstance(x, ast.Name)}


def _is_pure(expression: ast.expr) -> bool:
    parts = (x for x in ast.walk(expression) if isinstance(x, ast.expr))
    return all(isinstance(x, _PURE_EXPRESSIONS) for x in parts)


def _is_simple(statement: ast.stmt) -> bool:
    match statement:
        case ast.If(test, body, orelse):
            return _is_pure(test) and all(map(_is_simple, body + orelse))
        case ast.Assign(targets, value):
            parts = (x for target in targets for x in ast.walk(target) if isinstance(x, ast.expr))
            return _is_pure(value) and all(isinstance(x, ast.Name | ast.Tuple) for x in parts)
    return isinstance(statement, ast.Pass)


class _Rewriter(ast.NodeTransformer):
    """`own` are the function's variables, and `hidden` the names that are no built-in there."""

    def __init__(self, file: str, lines: Collection[int], own: set[str], hidden: set[str]) -> None:
        self._file, self._lines, self._own, self._hidden = file, lines, own, hidden
        self._joins: list[str] = []  # the variables of those that we are in
        self.needed: set[str] = set()
        self.identified: set[str] = set()
        self.line = 0  # of the last outermost one

    def visit_FunctionDef(self, node: ast.FunctionDef) -> Any:
        return node

    def visit_ClassDef(self, node: ast.ClassDef) -> Any:
        return node

    def visit_Call(self, node: ast.Call) -> Any:
        self.generic_visit(node)
        name = node.func.id if isinstance(node.func, ast.Name) else None
        if self._joins and (name not in _PURE_BUILT_INS or name in self._hidden):
            check = ast.Attribute(ast.Name(self._joins[-1], ast.Load()), "pure", ast.Load())
            node.func = ast.Call(check, [node.func], [])
        return node

    def visit_If(self, node: ast.If) -> Any:
        lines = set(range(node.lineno, (node.test.end_lineno or 0) + 1)).intersection(self._lines)
        stores = (x for x in ast.walk(node) if isinstance(x, ast.Name))
        names = sorted({x.id for x in stores if isinstance(x.ctx, ast.Store)})
        can_join = _is_simple(node) and (self._own - self.identified).issuperset(names)
        if not ((lines or self._joins) and can_join):
            return self.generic_visit(node)
        self.line = self.line if self._joins else min(lines)
        self._joins.append(join := f"_join_{node.lineno}_{node.col_offset}")
        self.generic_visit(node)
        self._joins.pop()
        restore = "pass" + "".join(_RESTORE.format(join=join, name=name) for name in names)
        fields = {"join": join, "hook": _HOOK, "names": names, "restore": restore}
        fields["needed"] = sorted(self.needed.intersection(names))
        statements: Any = ast.parse(_TEMPLATE.format(place=(self._file, self.line), **fields))
        for part in ast.walk(statements):
            ast.copy_location(part, node.test)
        _, asking, sides, _ = statements.body
        asking.body[0].value.args[0].test = node.test
        sides.body[-2].body, sides.body[-2].orelse = node.body, node.orelse
        return statements.body
