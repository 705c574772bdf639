"""Collects the guards of a trace: facts about the examples' sizes on which its graph depends.

Every condition that code tests on a size is a guard, with one exception. An op that the graph
records whole means the same at every size, and we check its arguments ourselves. So the conditions
that its fake kernel tests do not affect the graph, and are dropped. They can still reach the model
in two ways. One is the result's sizes, which the importer confirms (`recorded_sizes.py`). The other
is whether the result is a view (`views.py`).
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any, NamedTuple

import sympy
from torch.overrides import TorchFunctionMode

from torchloom.base.torch_autograd import is_below_autograd
from torchloom.base.torch_internals import FakeTensor, current_tracer, patched
from torchloom.base.torch_number_hooks import Asking, answering_questions, noticing_arithmetic
from torchloom.base.torch_numbers import examples_of_symbols, is_about_strides
from torchloom.dialects.schemas import SCHEMAS
from torchloom.frontend.pytorch.operators import SIZE_ARITHMETIC, VIEW_OR_COPY, op_name_of
from torchloom.frontend.pytorch.terms import Place

_COMPARISONS = ("eq", "ne", "lt", "le", "gt", "ge")


class Guard(NamedTuple):
    fact: Any  # a SymPy tree
    place: Place | None
    unless: Any = sympy.false  # a condition under which the fact need not hold
    is_branch: bool = False  # The model's Python asked, and would go on with either answer.
    is_proof: bool = False  # It confirms what we made of sample sizes, and is not the model's.
    is_pin: bool = False  # Python needed a plain number, and got the example's.


class Recording(NamedTuple):
    guards: list[Guard]
    is_models_turn: Callable[[], bool]  # Its own Python is running, and no function of torch.
    within: list[Any]  # the conditions of the sides that are being traced
    divisors: list[Any]  # the sizes that the model has divided by

    def conditional(self, fact: Any) -> Any:
        return sympy.Or(*(~x for x in self.within), fact) if self.within else fact


class _Calls(TorchFunctionMode):
    """Knows which function of torch is running, if any."""

    name: str | None = None

    def run(self, name: str, func: Any, *args: Any, **kwargs: Any) -> Any:
        outer, self.name = self.name, name
        try:
            return func(*args, **kwargs)
        finally:
            self.name = outer

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        call = partial(func, *args, **kwargs or {})
        return call() if func in SIZE_ARITHMETIC else self.run(op_name_of(func), call)

    @property
    def only_lays_out(self) -> bool:
        """Whether the running function tests sizes only to pick a layout or check for overlap."""
        name, dot, overload = (self.name or "").partition(".")
        is_write = name.endswith("_") and name[:-1] + dot + overload in SCHEMAS
        return is_write or name in VIEW_OR_COPY or name in ("is_contiguous", "to", "type_as")


@contextmanager
def recording_guards(
    guards: list[Guard],
    guards_of_ops: set[Any],
    shapes: Any,
    line: Callable[[], Place | None],
    is_model: bool,
    is_generic: bool = False,
) -> Iterator[Recording]:
    """Adds to `guards`, while a model is traced, or else while its graph is decomposed.

    The conditions that ops test go to `guards_of_ops`. If the trace `is_generic`, no branch fixes a
    size above 1.
    """
    calls = _Calls()
    sizes = examples_of_symbols(shapes).keys() if shapes else set()

    def is_models_turn() -> bool:
        return is_model and not calls.name and current_tracer() is not None

    recording = Recording(guards, is_models_turn, [], [])

    def keep(fact: Any, is_branch: bool, is_pin: bool = False) -> None:
        fact = recording.conditional(fact)
        if all(fact != guard.fact for guard in guards):
            guards.append(Guard(fact, line(), is_branch=is_branch, is_pin=is_pin))

    def listen(fact: Any, asking: Asking) -> bool:
        if sizes.isdisjoint(fact.free_symbols):
            return True  # A retrace makes a constant argument a symbol, then fixes it.
        if is_about_strides(fact, shapes) and (calls.name or not is_model):
            # A program copies its input into a fixed layout, and no op's values depend on strides.
            return False
        is_required = asking is not Asking.BRANCH
        is_in_op = current_tracer() is None or calls.only_lays_out
        is_kept = not is_in_op or (is_required and _settles_a_symbol(fact))
        # Autograd's own code treats empty tensors and single elements apart, where our ops do not.
        is_shortcut = (
            isinstance(fact, sympy.Ne) and fact.rhs in (0, 1) and is_model and is_below_autograd()
        )
        is_branch = (is_models_turn() or is_shortcut) and not is_required
        if not is_kept:
            guards_of_ops.add(recording.conditional(fact))
        else:
            keep(fact, is_branch, asking is Asking.NUMBER)
        if recording.within:
            return False  # It need not hold on the other side.
        if is_branch and is_generic and _may_replace_a_symbol(fact):
            return _settles_a_symbol(fact) and 1 in fact.args  # Only a static 1 broadcasts.
        return is_kept or is_required

    def notice(name: str, function: Any, operands: list[Any], result: Any) -> None:
        """Adds the guards that SymPy skips for `n == 0` or `n // n`, by assuming positive sizes."""
        symbols = set().union(*(x.free_symbols for x in operands))
        if calls.name or not (is_model and symbols and symbols <= sizes):
            return
        if name.endswith(("div", "mod")):
            if (fact := not_zero(operands[1])) != sympy.true:
                recording.divisors.append(operands[1])
        elif (exact := function(*map(may_be_zero, operands))) == may_be_zero(result):
            return
        elif isinstance(result, sympy.Expr):
            fact = sympy.Eq(exact, may_be_zero(result))
        else:
            fact = {sympy.true: exact, sympy.false: ~exact}.get(result, sympy.true)
        if fact != sympy.true:
            keep(fact, name in _COMPARISONS)

    # No mode sees a call from within one of torch's own functions, such as attention.
    inner_calls = patched(FakeTensor, "contiguous", partial(calls.run, "contiguous"))
    with calls, inner_calls, answering_questions(listen), noticing_arithmetic(notice):
        yield recording


def _may_replace_a_symbol(fact: Any) -> bool:
    sides = fact.args if fact.is_Equality else ()
    return any(x.is_Symbol for x in sides) or (
        bool(sides) and all(x.is_polynomial() for x in sides)
    )


def _settles_a_symbol(fact: Any) -> bool:
    """Whether it fixes a symbol (a convolution's channels) or equates two (the sizes in a sum)."""
    if not fact.is_Equality:
        return False
    is_single = len(fact.free_symbols) == 1 and all(side.is_polynomial() for side in fact.args)
    return is_single or all(side.is_Atom for side in fact.args)


def may_be_zero(tree: Any) -> Any:
    """The expression with each positive symbol replaced by a nonnegative one of the same name."""
    positive = (symbol for symbol in tree.free_symbols if symbol.is_positive)
    return tree.xreplace(
        {x: sympy.Symbol(x.name, integer=True, nonnegative=True) for x in positive}
    )


def is_about_small_sizes(fact: Any) -> bool:
    """Whether it can fail only if an input has a size of 0 or 1."""
    larger = {x: 1 + sympy.Dummy(integer=True, positive=True) for x in fact.free_symbols}
    return bool(fact.xreplace(larger) == sympy.true)


def not_zero(number: Any) -> Any:
    is_converted = type(number).__name__ == "ToFloat"
    return sympy.Ne(may_be_zero(number.args[0] if is_converted else number), 0)
