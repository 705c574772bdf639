"""Branches and loops around whole tensors. Symbolic numbers may pass through them too."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

from xdsl.dialects import scf
from xdsl.ir import Attribute, Block, Region, SSAValue

from torchloom.dialects.builtin_types import INDEX, scalar_type, tensor_type
from torchloom.dialects.loop_bodies import settled_body
from torchloom.lowering.builder.tensors import Tensor, TensorBuilder
from torchloom.shape_lib.control import either
from torchloom.shape_lib.dtypes import BOOL, FLOAT64, INT64, DType
from torchloom.shape_lib.meta import Ranked, TensorMeta
from torchloom.shape_lib.operands import scalar_dtype
from torchloom.shape_lib.symbolic import Dim, Symbol, Truth, symbols_of

Build = Callable[..., Sequence[Any]]

_MOST_UNROLLED = 4  # steps, which can then fuse, and be folded


def branch(b: TensorBuilder, condition: Truth, then: Build, otherwise: Build) -> list[Any]:
    """An `scf.if`. A size that the sides do not agree on becomes a new symbol."""
    if isinstance(condition, bool):
        return list(then() if condition else otherwise())
    test, blocks, sides = b.value(condition, BOOL).ssa, (Block(), Block()), []
    for block, side in zip(blocks, (then, otherwise)):
        with b.region(block):
            sides.append(side())
    results = list(map(either, *sides))
    for block, values in zip(blocks, sides):
        with b.region(block):
            b.add(scf.YieldOp(*_given(b, values, results)))
    first, second = map(Region, blocks)
    op = b.add(scf.IfOp(test, list(map(_type, results)), first, second))
    return _received(b, results, op.results)


def loop(
    b: TensorBuilder,
    most: Dim,
    condition: Truth,
    initial: Sequence[Any],
    assumed: Sequence[Any],
    body: Build,
) -> list[Any]:
    """An `scf.while`. `body(i, *values)` gives whether to go on, and then the next values.

    `assumed` is what may hold of the values in every iteration. The rest is as for `settle`.
    """
    for x, like in zip(initial, assumed):
        for size, symbol in zip(x.shape, like.shape) if isinstance(x, Tensor) else ():
            if not b.is_bound(symbol):
                b.bind(symbol, b.value(size, INDEX))

    def iterate(block: Block, carried: list[Any]) -> tuple[Sequence[Any], None]:
        with b.region(block):
            count, _, *values = _received(b, carried, block.args)
            b.bind(i := Symbol("i"), b.value(count, INT64))
            following = [count + 1, *body(i, *values)]
            if all(map(_fits, following, carried)):
                b.add(scf.YieldOp(*_given(b, following, carried)))
        return following, None

    results, block, _ = settled_body([0, True, *assumed], partial(map, _type), iterate)
    types, first = list(map(_type, results)), _given(b, [0, condition, *initial], results)
    with b.region(test := Block(arg_types=types)):
        count, goes_on = (b.wrap(x) for x in test.args[:2])
        b.add(scf.ConditionOp((goes_on & (count < b.value(most, INT64))).ssa, *test.args))
    op = b.add(scf.WhileOp(first, types, Region(test), Region(block)))
    return _received(b, results, op.results)[2:]


def repeated(b: TensorBuilder, count: Dim, initial: Sequence[Tensor], step: Build) -> list[Tensor]:
    """Updates tensors by `step(n, *tensors)`, for each n below `count`. Their shapes stay."""
    tensors = list(initial)
    if isinstance(count, int) and count <= _MOST_UNROLLED:
        for n in range(count):
            tensors = list(step(n, *tensors))
        return tensors

    def body(n: Dim, *carried: Tensor) -> list[Any]:
        return [True, *step(b.index(b.value(n, INT64), 0, count - 1), *carried)]

    return loop(b, count, True, tensors, tensors, body)


def _number_dtype(number: Any) -> DType:
    return FLOAT64 if scalar_dtype(number).is_float else scalar_dtype(number)


def _type(value: Any) -> Attribute:
    if isinstance(value, TensorMeta):
        assert value.dtype is not None
        return tensor_type(value.dims, value.dtype)
    type_: Attribute = scalar_type(_number_dtype(value))
    return type_


def _fits(value: Any, like: Any) -> bool:
    sizes = zip(value.dims, like.dims) if isinstance(like, TensorMeta) else ()
    return all(own == wanted for own, wanted in sizes if isinstance(wanted, int))


def _given(b: TensorBuilder, values: Sequence[Any], likes: Sequence[Any]) -> list[SSAValue]:
    return [
        _loosened(x, like).ssa if isinstance(x, Tensor) else b.value(x, _number_dtype(like)).ssa
        for x, like in zip(values, likes, strict=True)
    ]


def _loosened(x: Tensor, like: TensorMeta) -> Tensor:
    """`x`, with a type that hides the sizes that are dynamic in `like`."""
    b = x.builder
    shape = tuple(
        b.index(b.constant(own, INDEX), 0) if isinstance(own, int) and symbols_of(wanted) else own
        for own, wanted in zip(x.shape, like.dims)
    )
    if shape == x.shape:
        return x
    result = Ranked(shape, x.dtype)
    return b.empty(result) if 0 in x.shape else b.tabulate(result, lambda *i: x[i])


def _received(b: TensorBuilder, likes: Sequence[Any], values: Sequence[SSAValue]) -> list[Any]:
    """Binds the symbols that are new in `likes`."""
    received = []
    for like, ssa in zip(likes, values, strict=True):
        if isinstance(like, TensorMeta):
            for axis, size in enumerate(like.dims):
                if not b.is_bound(size):
                    b.bind_size(size, ssa, axis)
            assert like.dtype is not None
            like = Tensor(like.dims, like.dtype, b, ssa)
        elif not b.is_bound(like):
            [symbol], number = symbols_of(like), b.wrap(ssa)
            b.bind(symbol, number.to(INT64) if number.dtype is BOOL else number)
        received.append(like)
    return received
