import math

import pytest
import torch
import torch.nn.functional as F
from harness import ANY_SIZE, case, channels_last, checked, integers, randn

import torchloom

SPECIAL = torch.tensor([math.nan, math.inf, -math.inf, 0.0, -0.0, 1.0, -1.0, 0.5, -2.5, 3.0, -3.0])
X = torch.cat([SPECIAL, 2 * randn(26)])
Y = torch.cat([SPECIAL.roll(4), 2 * randn(26, seed=1)])
INTS = integers(37, low=-128, high=128, dtype=torch.int8)
DIVISORS = integers(37, low=-4, high=5, dtype=torch.int8, seed=1) | 1


def each(names, space=torch):
    return lambda *inputs: [getattr(space, name)(*inputs) for name in names.split()]


def divisions(x, y):
    rounded = [torch.div(x, d, rounding_mode=mode) for d in (y, 3) for mode in ("trunc", "floor")]
    return *rounded, x // y, x // -3, x % y, x % -3, x.fmod(y), x.fmod(3), 7 % y


def activations(x):
    plain = "relu6 hardtanh leaky_relu silu hardswish hardsigmoid elu selu mish softplus logsigmoid"
    return (
        *each(f"{plain} hardshrink", F)(x),
        F.gelu(x, approximate="tanh"),
        F.celu(x, 0.7),
        F.softplus(x, 2, 3),
        F.threshold(x, 0.5, -4),
    )


def comparisons(x, y):
    return *each("eq ne lt le gt ge")(x, y), x == 0.1, x > 1, x <= -0.5


POINTWISE = {
    "math": case(each("sqrt rsqrt exp expm1 log log2 log1p erf tanh sigmoid reciprocal"), X),
    "math_promotes": case(each("sqrt exp2 log10 sin cos atan"), integers(19, high=9)),
    "trigonometry": case(each("tan asin acos sinh cosh asinh acosh atanh"), X.double()),
    "rounding": case(each("floor ceil trunc round frac sign nan_to_num"), X, exact=True),
    "rounding_integers": case(each("floor round sign abs neg square"), INTS),
    "binary": case(each("fmax fmin max copysign atan2 rsub"), X, Y),
    "powers": case(lambda x, y: [x**p for p in (0, 2, 3, 0.5, -0.5, -2, 1.7, y)] + [2**y], X, Y),
    "integer_powers": case(lambda x, y: (x**5, x**y, 2**y, x**0.5), INTS, DIVISORS),
    "divide_floats": case(divisions, X, Y),
    "divide_integers": case(divisions, INTS, DIVISORS),
    "floor_of_exact_quotient": case(lambda x: x // 0.1, torch.arange(9.0).double(), exact=True),
    "compare": case(comparisons, X, Y),
    "compare_bfloat16": case(comparisons, torch.arange(9).div(10).bfloat16(), torch.tensor(0.3)),
    "compare_mixed": case(comparisons, integers(37), INTS),
    "classify": case(lambda x, n: [each("isnan isinf isfinite")(v) for v in (x, n)], X, INTS),
    "logical": case(each("logical_and logical_or logical_xor"), X, INTS % 2),
    "bools": case(lambda p, q: (p & q, p | q, p ^ q, ~p, p + q, p < q, p * 2), X > 0, Y > 0),
    "bits": case(lambda x, n: (x & n, x | 5, x ^ n, ~x, x << n * 3, x >> n * 3), INTS, DIVISORS),
    "where": case(
        lambda x, n: (x.where(n > 0, n), torch.where(x > 0, n, 2.5), torch.where(x > 0, 1, 0)),
        X,
        INTS[:3, None],
    ),
    "masked_fill": case(
        lambda x, n: (x.masked_fill(n > 0, -math.inf), n.masked_fill(x > 0, x[9])), X, INTS
    ),
    "clamp": case(lambda x, y: (x.clamp(y, y + 1), x.clamp_min(0), x.clip(max=y)), X, Y),
    "lerp": case(lambda x, y: (x.lerp(y, 0.8), x.lerp(y, y), x.addcmul(y, y), 1 - x), X, Y),
    "copy": case(lambda x, n: (x.type_as(n), x.clone().copy_(n)), 9 * randn(2, 37), INTS),
}

ACTIVATIONS = {
    "float32": case(activations, X),
    "float64": case(activations, X.double()),
    "bfloat16": case(activations, X.bfloat16()),
    "gelu": case(F.gelu, 3 * randn(99)),
    "prelu": case(F.prelu, channels_last(randn(2, 5, 3, 4)), randn(5)),
    "glu": case(lambda x: F.glu(x, 1), randn(2, 6, 9, dtype=torch.float16)),
    "dropout": case(lambda x: F.dropout2d(F.dropout(x, 0.5, False), 0), randn(1, 2, 3, 4)),
}


def sized_like(x):
    height, width = x.shape[2:]
    return (
        torch.arange(width) + x,
        torch.arange(height, 0, -2),
        torch.arange(0.5, width, 1.5),
        torch.linspace(-1, width, 7),
        torch.full((height,), width),
        x.new_ones(width, 2),
        torch.zeros_like(x, dtype=torch.bool),
    )


FACTORIES = {
    "constant": case(
        lambda x: (torch.zeros(2, 3), torch.full_like(x, 2.7), x.new_full((3,), -1), x * 0),
        integers(4),
    ),
    "ranges": case(
        lambda x: (
            torch.arange(3, 20, 4) + x,
            torch.arange(1, 0, -0.1),
            torch.linspace(0, 9, 5, dtype=torch.int32),
            torch.linspace(2, 3, 1),
        ),
        randn(5),
    ),
    "dynamic": case(
        sized_like, randn(1, 2, 5, 6), dynamic=(ANY_SIZE,), also=[(randn(1, 2, 2, 19),)]
    ),
}

test_pointwise = checked(POINTWISE)
test_activations = checked(ACTIVATIONS)
test_factories = checked(FACTORIES)


@pytest.mark.parametrize("backend", ["native", "interpreter"])
@pytest.mark.parametrize("divide", [torch.floor_divide, torch.fmod])
def test_integer_division_by_zero_is_an_input_error(divide, backend):
    program = torchloom.compile(lambda x, y: divide(x, y), (INTS, DIVISORS), backend=backend)
    with pytest.raises(torchloom.InputError, match="division by zero"):
        program(INTS, DIVISORS.index_fill(0, torch.tensor([20]), 0))


@pytest.mark.parametrize(
    ("function", "message"),
    [
        (lambda x: F.dropout(x, 0.5, training=True), r"training mode.*\.eval\(\)"),
        (lambda x: x.to(torch.int8).clamp(max=300), "max does not fit int8"),
    ],
)
def test_refusals(function, message):
    with pytest.raises(torchloom.CompileError, match=message):
        torchloom.compile(function, (X,))
