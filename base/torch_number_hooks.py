"""Changes how a trace computes with symbolic numbers, and listens to its questions about them.

Each hook patches PyTorch's private API, for one thread.
"""

import math
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, nullcontext
from enum import Enum, auto
from functools import partial, reduce
from typing import Any

import sympy
import torch
from torch._export import non_strict_utils
from torch._library.fake_impl import FakeImplCtx
from torch.export import _trace as export_steps
from torch.fx.experimental import _config as shape_config
from torch.fx.experimental import sym_node, symbolic_shapes
from torch.fx.experimental.sym_node import SymNode
from torch.fx.experimental.symbolic_shapes import (
    ConstraintViolationError,
    GuardOnDataDependentSymNode,
    ShapeEnv,
)
from torch.utils._sympy.functions import FloorDiv, Identity, Mod, PythonMod

from torchloom.base.torch_internals import current_tracer, patched, replaced
from torchloom.base.torch_numbers import depends_on_data


@contextmanager
def sizes_as_in_python() -> Iterator[None]:
    """Keeps a trace from deciding questions by rules that Python's numbers do not follow.

    It would take a dynamic size to be at least 2, and arithmetic on floats to be associative.
    """

    def create_symbol(original: Any, shapes: Any, val: Any, *args: Any, **kwargs: Any) -> Any:
        is_zero = isinstance(val, int) and val == 0  # It would be positive all the same.
        with patched(symbolic_shapes, "make_symbol", nonnegative) if is_zero else nullcontext():
            return original(shapes, val, *args, **kwargs)

    def nonnegative(original: Any, *args: Any, positive: Any, **facts: Any) -> Any:
        return original(*args, nonnegative=positive, **facts)

    def bracketed(x: Any) -> Any:
        if x.pytype is not float or not (x.expr.is_Add or x.expr.is_Mul):
            return x
        return SymNode(Identity(x.expr), x.shape_env, float, x.hint, fx_node=x.fx_node)

    def unbracketed(x: Any) -> Any:
        """SymPy cannot compute with a number in brackets, as when a size is fixed later."""
        return x if x.is_Number else None

    def arithmetic(original: Any, *operands: Any) -> Any:
        # A tracer records the call, and then repeats it to get the result.
        return original(*(operands if current_tracer() else map(bracketed, operands)))

    def extreme(original: Any, *args: Any, tensor_callable: Any, **kwargs: Any) -> Any:
        """Export has `min` and `max` add no guard for integers. This does the same for floats."""
        numbers = args[0] if len(args) == 1 and type(args[0]) in (list, tuple) else args
        is_symbolic = any(isinstance(x, torch.SymFloat) for x in numbers)
        if "key" in kwargs or len(numbers) < 2 or not is_symbolic or not all(map(finite, numbers)):
            return original(*args, tensor_callable=tensor_callable, **kwargs)
        return reduce(torch.sym_max if tensor_callable is torch.maximum else torch.sym_min, numbers)

    def finite(x: Any) -> bool:
        if isinstance(x, torch.SymFloat):
            return not depends_on_data(x)
        return type(x) is float and math.isfinite(x)

    def size_from_data(original: Any, context: Any, **limits: Any) -> Any:
        """The deprecated form, which torchvision's `nms` uses, starts at 2."""
        return context.new_dynamic_size(**limits)

    with ExitStack() as stack:
        if hasattr(FakeImplCtx, "create_unbacked_symint"):
            stack.enter_context(patched(FakeImplCtx, "create_unbacked_symint", size_from_data))
        stack.enter_context(replaced(Identity, "eval", staticmethod(unbracketed)))
        stack.enter_context(patched(non_strict_utils, "_tensor_min_max", extreme))
        stack.enter_context(shape_config.patch(backed_size_oblivious=True))  # type: ignore[attr-defined]
        stack.enter_context(patched(ShapeEnv, "create_symbol", create_symbol))
        for name in ("_add", "_sub", "_mul"):
            stack.enter_context(patched(SymNode, name, arithmetic))
        stack.enter_context(_plain_formulas())
        yield


def _rounded_up(total: Any) -> Any:
    """`k * ((n + k - 1) // k)` for `n + -n % k`, however that is spelled. Otherwise None."""
    for padding in total.args if total.is_Add else ():
        if not (
            isinstance(padding, Mod | PythonMod) and (k := padding.args[1]).is_Integer and k > 1
        ):
            continue
        n, parts = total - padding, (total - padding + padding.args[0]).as_coefficients_dict()
        same = {x: x.args[0] for x in parts if isinstance(x, Mod | PythonMod) and x.args[1] == k}
        rest = sympy.Add(*(factor * same.get(x, x) for x, factor in parts.items()))
        if all(factor % k == 0 for factor in rest.as_coefficients_dict().values()):
            return k * FloorDiv(n + k - 1, k)
    return None


def _in_one_division(quotient: Any) -> Any:
    """`(n + a * k) // (k * m)` for `(n // k + a) // m`. Otherwise None."""
    if type(quotient) is not FloorDiv:
        return None
    (a, inner), m = quotient.args[0].as_coeff_Add(), quotient.args[1]
    if type(inner) is not FloorDiv or not all(x.is_Integer and x > 0 for x in (inner.args[1], m)):
        return None
    n, k = inner.args
    return FloorDiv(n + a * k, k * m)


@contextmanager
def _plain_formulas() -> Iterator[None]:
    """Shows SymPy that a padded size is a multiple, and keeps repeated halving one division.

    Windows and pyramids then trace much faster.
    """

    def compute(plain: Callable[[Any], Any], original: Any, *operands: Any) -> Any:
        x = original(*operands)
        if current_tracer() or x.pytype is not int or (formula := plain(x.expr)) is None:
            return x
        return SymNode(formula, x.shape_env, int, x.hint, fx_node=x.fx_node)

    with (
        patched(SymNode, "_add", partial(compute, _rounded_up)),
        patched(SymNode, "_int_floordiv", partial(compute, _in_one_division)),
    ):
        yield


class Asking(Enum):
    BRANCH = auto()  # The code would go on with either answer.
    CHECK = auto()  # It insists on the fact, as `torch._check` does.
    NUMBER = auto()  # It needs a plain number, as `range` does.


@contextmanager
def answering_questions(listen: Callable[[Any, Asking], bool]) -> Iterator[None]:
    """Calls `listen` with each condition on sizes that code tests, as it holds for the examples.

    Export's own list lacks any that follows from earlier ones. The trace learns the fact, and
    simplifies by it, only if `listen` returns true.
    """
    is_checking = False

    def check(original: Any, *args: Any) -> Any:
        nonlocal is_checking
        is_checking = True
        try:
            return original(*args)
        finally:
            is_checking = False

    def evaluate(original: Any, shapes: Any, question: Any, *args: Any, **kwargs: Any) -> Any:
        ask = partial(original, shapes, question, *args, **kwargs)
        if not question.free_symbols or shapes._suppress_guards_tls():
            return ask()
        if not question.free_symbols <= shapes.backed_var_to_val.keys():
            known, answer = len(shapes.guards), ask()  # It involves data, but may not need it.
            for guard in shapes.guards[known:]:
                listen(guard.expr, Asking.CHECK)
            return answer
        with shapes.suppress_guards():
            answer = ask()
        if isinstance(question, sympy.Expr):
            learns = listen(sympy.Eq(question, answer, evaluate=False), Asking.NUMBER)
        else:
            learns = listen(
                question if answer else ~question, Asking.CHECK if is_checking else Asking.BRANCH
            )
        # PyTorch can fail as it draws conclusions from an `or`.
        return (
            ask()
            if learns and not isinstance(question, sympy.Or if answer else sympy.And)
            else answer
        )

    with patched(ShapeEnv, "evaluate_expr", evaluate), patched(SymNode, "expect_true", check):
        yield


@contextmanager
def answering_branches(answer: Callable[[torch.SymBool], bool | None]) -> Iterator[None]:
    """Lets `answer` decide a condition, of which the trace then knows nothing, or give None."""

    def guard(original: Any, node: Any, *args: Any) -> bool:
        value = answer(torch.SymBool(node)) if node.expr.free_symbols else None
        return bool(original(node, *args)) if value is None else value

    with patched(SymNode, "guard_bool", guard):
        yield


@contextmanager
def answering_on_data(answer: Callable[[torch.SymBool], bool | None]) -> Iterator[None]:
    """Calls `answer` where a condition depends on data. If it gives None, the trace tries again."""

    def guard(original: Any, node: Any, *args: Any) -> bool:
        try:
            return bool(original(node, *args))
        except GuardOnDataDependentSymNode:
            value = answer(torch.SymBool(node))
        return bool(original(node, *args)) if value is None else value

    with patched(SymNode, "guard_bool", guard):
        yield


@contextmanager
def deferring_violations(note: Callable[[Exception], None]) -> Iterator[None]:
    """Lets an export finish whose guards exclude some of the sizes that a `Dim` allows."""

    def solve(original: Any, *args: Any, **kwargs: Any) -> None:
        try:
            original(*args, **kwargs)
        except ConstraintViolationError as error:
            note(error)

    with patched(export_steps, "produce_guards_and_solve_constraints", solve):
        yield


@contextmanager
def noticing_arithmetic(notice: Callable[[str, Any, list[Any], Any], None]) -> Iterator[None]:
    """Tells of operations that SymPy may simplify: their name, function, operands and result."""

    def operate(name: str, original: Any, *operands: Any) -> Any:
        result = original(*operands)
        if current_tracer():  # It records the call, and then repeats it to get the result.
            notice(name, sym_node.magic_methods[name], [x.expr for x in operands], result.expr)
        return result

    names = "eq ne lt le gt ge sym_min sym_max abs int_truediv float_truediv int_floordiv mod"
    with ExitStack() as stack:
        for name in names.split():
            stack.enter_context(patched(SymNode, f"_{name}", partial(operate, name)))
        yield


@contextmanager
def noticing_plain_numbers(notice: Callable[[bool], None]) -> Iterator[None]:
    """Tells when Python needs a traced number as a plain one, and whether it depends on data."""

    def fix(original: Any, number: Any, *args: Any) -> Any:
        notice(not number.has_hint())
        return original(number, *args)

    with patched(SymNode, "guard_int", fix), patched(SymNode, "guard_float", fix):
        yield
