"""What the call targets of an FX graph are to us: aten ops by name, and arithmetic on sizes."""

import math
import operator
import re
from collections.abc import Callable
from functools import partial, reduce
from typing import Any

import torch
from torch import fx
from torch._dispatch.python import enable_python_dispatcher
from torch._guards import detect_fake_mode

from torchloom.dialects.schemas import SCHEMAS
from torchloom.shape_lib import symbolic
from torchloom.shape_lib.symbolic import (
    Cond,
    Real,
    all_of,
    any_of,
    equal,
    less,
    negate,
    real,
    trunc,
)


def _is_float(*values: Any) -> bool:
    return any(isinstance(value, float | Real) for value in values)


def _number(x: Any) -> Any:
    return symbolic.choose(x, 1, 0) if isinstance(x, Cond) else x


def _arithmetic(name: str) -> Callable[[Any, Any], Any]:
    def apply(a: Any, b: Any) -> Any:
        a, b = _number(a), _number(b)
        return real(name, a, b) if _is_float(a, b) else getattr(operator, name)(a, b)

    return apply


def _floordiv(a: Any, b: Any) -> Any:
    return real("floor", real("div", a, b)) if _is_float(a, b) else a // b


def _equal(a: Any, b: Any) -> Any:
    if _is_float(a, b):
        return all_of(negate(less(a, b)), negate(less(b, a)))
    return equal(_number(a), _number(b))


def _rounded(name: str, x: Any, digits: int | None = None) -> Any:
    if digits is not None:
        return real("div", real(name, real("mul", x, 10.0**digits)), 10.0**digits)
    return trunc(real(name, x)) if _is_float(x) else x


def _extreme(of_integers: Callable[[Any, Any], Any], prefers_less: bool, *values: Any) -> Any:
    def pick(a: Any, b: Any) -> Any:
        if not _is_float(a, b):
            return of_integers(a, b)
        takes_a = symbolic.choose(less(a, b) if prefers_less else less(b, a), 1, 0)
        return real("add", real("mul", a, takes_a), real("mul", b, 1 - takes_a))

    return reduce(pick, values)


def _power(base: Any, exponent: Any) -> Any:
    if exponent == 0.5:
        return real("sqrt", base)
    if not symbolic.symbols_of(base, exponent):
        return base**exponent
    if not isinstance(exponent, int) or exponent < 0:
        raise symbolic.NotConstantError(f"cannot raise a size to the power {exponent}")
    return reduce(_arithmetic("mul"), [base] * exponent, 1)


SIZE_ARITHMETIC: dict[Any, Callable[..., Any]] = {
    **{getattr(operator, name): _arithmetic(name) for name in ("add", "sub", "mul")},
    operator.truediv: partial(real, "div"),
    operator.floordiv: _floordiv,
    operator.mod: lambda a, b: _arithmetic("sub")(a, _arithmetic("mul")(_floordiv(a, b), b)),
    operator.pow: _power,
    operator.neg: partial(_arithmetic("mul"), -1),
    operator.pos: lambda x: x,
    operator.abs: lambda x: _extreme(symbolic.maximum, False, x, _arithmetic("mul")(-1, x)),
    operator.eq: _equal,
    operator.ne: lambda a, b: negate(_equal(a, b)),
    operator.lt: less,
    operator.gt: lambda a, b: less(b, a),
    operator.le: lambda a, b: negate(less(b, a)),
    operator.ge: lambda a, b: negate(less(a, b)),
    operator.and_: all_of,
    operator.or_: any_of,
    math.floor: partial(_rounded, "floor"),
    math.ceil: partial(_rounded, "ceil"),
    math.trunc: trunc,
    round: partial(_rounded, "roundeven"),
    torch.sym_int: lambda x: trunc(_number(x)),
    torch.sym_float: partial(real, "float"),
    torch.sym_not: negate,
    torch.sym_min: partial(_extreme, symbolic.minimum, True),
    torch.sym_max: partial(_extreme, symbolic.maximum, False),
    torch.sym_ite: symbolic.choose,
    torch.sym_sum: symbolic.total,
    torch._sym_sqrt: partial(real, "sqrt"),  # type: ignore[attr-defined]
}

# Ops that the importer handles itself, or that mean nothing once a program is exported.
BUILT_IN = {"sym_size.int", "sym_stride.int", "sym_numel", "_assert_scalar", "_local_scalar_dense"}
IGNORED = {"_assert_tensor_metadata", "sym_constrain_range_for_size", "sym_constrain_range"}


def target_of(callee: Any) -> str:
    """An op's name as `SCHEMAS` has it, whether or not it is there."""
    if isinstance(callee, torch._ops.OpOverload):
        return re.sub(r"^(aten|torchloom)\.|\.default$", "", str(callee))
    return str(getattr(callee, "__name__", callee))


def is_importable(callee: Any) -> bool:
    if isinstance(callee, torch._ops.OpOverload):
        return target_of(callee) in SCHEMAS or target_of(callee) in BUILT_IN | IGNORED
    return callee is operator.getitem or callee in SIZE_ARITHMETIC


def is_random(callee: Any) -> bool:
    return torch.Tag.nondeterministic_seeded in getattr(callee, "tags", ())


def gives_recorded_dtype(callee: Any, node: fx.Node) -> bool:
    """Whether `callee`, on the arguments of `node` without autocast, gives that node's dtype."""
    args, kwargs = fx.map_arg((node.args, node.kwargs), lambda x: x.meta["val"])
    example, fake_mode = node.meta.get("val"), detect_fake_mode(args)
    if not isinstance(example, torch.Tensor) or fake_mode is None:
        return True
    # PyTorch's C++ kernels would fix dynamic sizes; its Python ones are what export traced.
    with fake_mode, enable_python_dispatcher(), torch.autocast("cpu", enabled=False):
        return bool(callee(*args, **kwargs).dtype == example.dtype)
