"""The call targets of an FX graph: aten ops by name, and arithmetic on sizes."""

import math
import operator
from collections.abc import Callable
from functools import partial
from typing import Any

import torch

from torchloom.base.torch_internals import OpOverload, sym_sqrt
from torchloom.dialects.schemas import SCHEMAS
from torchloom.frontend.pytorch.foreign_ops import OPS
from torchloom.shape_lib import numbers, symbolic
from torchloom.shape_lib.ops import Op, Reads
from torchloom.shape_lib.symbolic import all_of, any_of, negate, real, trunc

SIZE_ARITHMETIC: dict[Any, Callable[..., Any]] = {
    **{
        getattr(operator, name): getattr(numbers, name)
        for name in ("add", "sub", "mul", "truediv", "floordiv", "mod", "neg")
    },
    **{getattr(operator, name): compare for name, compare in numbers.COMPARISONS.items()},
    operator.pow: numbers.power,
    operator.pos: lambda x: x,
    operator.abs: numbers.absolute,
    operator.and_: all_of,
    operator.or_: any_of,
    math.floor: partial(numbers.rounded, "floor"),
    math.ceil: partial(numbers.rounded, "ceil"),
    math.trunc: trunc,
    round: partial(numbers.rounded, "roundeven"),
    torch.sym_int: numbers.to_int,
    torch.sym_float: partial(real, "float"),
    torch.sym_not: negate,
    torch.sym_min: numbers.least,
    torch.sym_max: numbers.greatest,
    torch.sym_ite: symbolic.choose,
    torch.sym_sum: symbolic.total,
    sym_sqrt: partial(real, "sqrt"),
}

RUN_TIME_FLOAT = "run_time_float"  # our op that stands for a dynamic float
ANSWER = "answer"  # our op that checks which side of a branch on data a trace took
# Our ops before and after the two sides of an `if` on sizes
BRANCHING, CHOSEN = "branching", "chosen"
# Ops that the importer handles itself, or that mean nothing once a program is exported.
_BUILT_IN = {"sym_size.int", "sym_stride.int", "sym_numel", "_assert_scalar", "_local_scalar_dense"}
IGNORED = {"_assert_tensor_metadata", "sym_constrain_range_for_size", "sym_constrain_range"}


def op_name_of(callee: Any) -> str:
    """An op's name as `SCHEMAS` has it, whether or not it is there."""
    if isinstance(callee, OpOverload):
        name = str(callee).removesuffix(".default")
        # Those of ours that have no schema are twins of other ops.
        is_aten = callee.namespace in ("aten", "torchloom") and name not in SCHEMAS
        return name.partition(".")[2] if is_aten else name
    return str(getattr(callee, "__name__", callee))


def function_name_of(callee: Any) -> str:
    """An op's name without its overload, as a call such as `torch.flatten` has it."""
    return op_name_of(callee).partition(".")[0]


def functions_where(has_fact: Callable[[Op], object]) -> set[str]:
    """The names, without overloads, of the ops whose records pass the test."""
    return {name.partition(".")[0] for name, record in OPS.items() if has_fact(record)}


VIEW_OR_COPY = functions_where(lambda op: op.may_be_view)
_READING_NO_ELEMENTS = functions_where(lambda op: op.reads is not Reads.ELEMENTS)


def is_importable(callee: Any) -> bool:
    if isinstance(callee, OpOverload):
        name = op_name_of(callee)
        return (
            name in SCHEMAS
            or name in _BUILT_IN | IGNORED
            or name in (RUN_TIME_FLOAT, ANSWER, BRANCHING, CHOSEN)
        )
    return callee is operator.getitem or callee in SIZE_ARITHMETIC


def reads_only_sizes(callee: Any) -> bool:
    return function_name_of(callee) in _READING_NO_ELEMENTS


def is_random(callee: Any) -> bool:
    return torch.Tag.nondeterministic_seeded in getattr(callee, "tags", ())
