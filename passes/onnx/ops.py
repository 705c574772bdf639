"""The builder with which a converter applies aten ops."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Annotated, Any, Literal

import numpy as np
from xdsl.dialects.func import FuncOp
from xdsl.ir import Block, Operation, Region, SSAValue

from torchloom.dialects.locations import spelling_of
from torchloom.dialects.shorthands import converted, filled
from torchloom.dialects.torch_builder import Traced
from torchloom.passes.inference import infer
from torchloom.passes.onnx.known import Known, can_fold, flattened, fold, known
from torchloom.passes.tracer import Tracer
from torchloom.shape_lib.dtypes import BOOL, INT64, DType
from torchloom.shape_lib.meta import (
    Ranked,
    TensorMeta,
    axis_of,
    deferred_requirements,
    require,
    require_at_least,
)
from torchloom.shape_lib.symbolic import (
    Dim,
    Float,
    Symbol,
    Truth,
    constant,
    maximum,
    product,
    real,
    symbols_of,
)

Tensor = Ranked
Ints = Sequence[int]
Floats = Sequence[float]
Flag = Literal[0, 1]
ElementType = Annotated[int, "a number in TensorProto.DataType, where 0 stands for none"]

_FEW = 64  # The most elements that are read out of a tensor as numbers.
_DEEPEST = 50  # How many ops back those are followed, within Python's limit on recursion.


def axes_of(axes: Iterable[Dim], rank: int) -> list[int]:
    named = [axis_of(axis, rank, "an axis") for axis in axes]
    require(rank > 0 or not named, "a tensor without dimensions has no axes")
    require(len(set(named)) == len(named), f"axes must not repeat, but are {named}")
    return named


@dataclass(frozen=True, eq=False)
class Computed(Traced):
    """A tensor with the op that gave it, so that a converter can recognise an idiom."""

    target: str
    arguments: Sequence[Any]


def _is_few_integers(argument: Any) -> bool:
    if not isinstance(argument, TensorMeta):
        return not symbols_of(argument)
    count = product(argument.dims)
    return argument.dtype in (INT64, BOOL) and isinstance(count, int) and 0 < count <= _FEW


class OnnxOps(Tracer):
    """`ops("permute", x, [1, 0])` applies an aten op to all of its arguments.

    `ops.apply` does the same for an op that gives anything but one tensor.
    """

    opset: int
    node: Operation
    subgraph: Callable[[Region, Sequence[Any], int], Sequence[Any]]
    """Converts the nodes of a subgraph, given its inputs and how many outputs it must have."""

    def __init__(self, function: FuncOp) -> None:
        super().__init__(function)
        self._stored: dict[Known, Traced] = {}
        self._read: dict[Tensor, Known] = {}

    @property
    def wanted(self) -> list[bool]:
        """For each output that the current node has, whether anything reads it."""
        return [result.first_use is not None for result in self.node.results]

    def __call__(self, target: str, *arguments: Any) -> Tensor:
        result: Tensor = self.apply(target, *arguments)
        return result

    @contextmanager
    def own_values(self) -> Iterator[None]:
        before = dict(self._stored), dict(self._read)
        try:
            yield
        finally:
            self._stored, self._read = before

    @contextmanager
    def trial(self) -> Iterator[None]:
        """Discards the ops and the checks that are made meanwhile."""
        block = Block()
        try:
            with self.builder.scope(block), self.own_values(), deferred_requirements():
                yield
        finally:
            block.erase(safe_erase=False)

    def check(self, condition: Truth, message: str) -> None:
        """As `require`, but before the ops that follow, whose own messages would say less."""
        with self.checking(spelling_of(self.node)):
            require(condition, message)

    def constant(self, elements: Any, dtype: DType) -> Tensor:
        """A tensor of a number or of nested lists, whose elements may be symbolic."""
        return known(np.array(elements, object), dtype)

    def full(self, shape: Sequence[Dim], value: object, dtype: DType) -> Tensor:
        result: Tensor = filled(self, shape, value, dtype)
        return result

    def arange(self, start: Dim, end: Dim) -> Tensor:
        return self("arange.start_step", start, end, 1, INT64, None, None, None)

    def axis(self, x: Tensor, axis: int) -> int:
        return axes_of([axis], x.rank)[0]

    def cast(self, x: Tensor, dtype: DType) -> Tensor:
        return x if x.dtype is dtype else converted(self, x, dtype)

    def widened(self, x: Tensor) -> Tensor:
        return self.cast(x, x.dtype.widened)

    def forgetting(self, x: Tensor, axes: Ints) -> Tensor:
        """`x`, with a new symbol for the size of each of `axes`."""
        if not axes:
            return x
        shape = tuple(Symbol() if axis in axes else size for axis, size in enumerate(x.shape))
        result: Tensor = self.builder.traced(TensorMeta(shape, x.dtype), self.stored(x).ssa)
        return result

    def numbers(self, x: Tensor | Sequence[Any] | float) -> list[Any]:
        """The elements of an attribute or of a small input, read at run time if need be."""
        if not isinstance(x, TensorMeta):
            return list(x) if isinstance(x, Sequence) else [x]
        return list(self._elements(x).array.ravel().tolist())

    def _elements(self, x: Tensor, depth: int = _DEEPEST) -> Known:
        if isinstance(x, Known):
            return x
        if x not in self._read:
            self._read[x] = self._recomputed(x, depth) or self.items(x)
        return self._read[x]

    def _recomputed(self, x: Tensor, depth: int) -> Known | None:
        """Does the integer op that gave `x` on numbers.

        That needs no kernel, and a static size that was joined to a computed one stays static.
        """
        if not depth or not isinstance(x, Computed) or not can_fold(x.target):
            return None
        if not all(map(_is_few_integers, [x, *flattened(x.arguments)])):
            return None

        def read(a: Any) -> Any:
            if isinstance(a, list | tuple):
                return list(map(read, a))
            is_tensor = isinstance(a, TensorMeta)
            return self._elements(a, depth - 1) if is_tensor else a

        return fold(x.target, read(x.arguments), x)

    def items(self, x: Tensor) -> Known:
        """Reads each element as a symbol of its own."""
        count = constant(product(x.dims))
        require(count <= _FEW, f"expected a few numbers, but got a tensor of shape {list(x.dims)}")
        flat = self("view", x, [count])
        items = [self.apply("item", self("select.int", flat, 0, n)) for n in range(count)]
        return known(np.array(items, object).reshape(x.shape), x.dtype)

    def sizes(self, x: Tensor | Ints, name: str) -> list[Dim]:
        """Integers that must not be negative, in a form that shows that they are not."""
        sizes = self.ints(x)
        with self.checking(spelling_of(self.node)):
            require_at_least(sizes, 0, name)
        return [maximum(size, 0) for size in sizes]

    def ints(self, x: Tensor | Ints | int) -> list[Dim]:
        if isinstance(x, TensorMeta):
            require(x.dtype.kind == "int", f"expected integers, but got {x.dtype}")
        return self.numbers(x)

    def floats(self, x: Tensor | Floats | float) -> list[Float]:
        return [real("float", number) for number in self.numbers(x)]

    def number(self, x: Tensor | float) -> Any:
        numbers = self.numbers(x)
        require(len(numbers) == 1, f"expected one number, but got {len(numbers)}")
        return numbers[0]

    def emit(self, target: str, arguments: Sequence[Any], result: Any) -> Any:
        if target == "item" and isinstance(arguments[0], Known):
            return self.number(arguments[0])
        if folded := fold(target, arguments, result):
            infer(target, *arguments)  # The op is folded away, so check its arguments now.
            return folded
        x = super().emit(target, self.stored(arguments), result)
        return Computed(x.shape, x.dtype, x.ssa, target, arguments) if isinstance(x, Traced) else x

    def stored(self, value: Any) -> Any:
        """`value` with its known tensors put into the IR."""
        if isinstance(value, list | tuple):
            return [self.stored(item) for item in value]
        if not isinstance(value, Known):
            return value
        if value not in self._stored:
            self._stored[value] = self.record(self._store(value), value)
        return self._stored[value]

    def _store(self, x: Known) -> SSAValue:
        if x.steps:
            target, arguments = x.recipe
            return self.builder.operand(super().emit(target, self.stored(arguments), x))
        if not x.is_symbolic:
            return self.builder.literal(x.array)
        pieces = [self.full([1], n, x.dtype) for n in x.array.flat]
        return self.builder.operand(self("view", self("cat", pieces, 0), list(x.shape)))
