"""What a node may give other than a tensor, and how each travels through a branch or a loop."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import reduce
from typing import Self

from torchloom.dialects.shorthands import flat
from torchloom.passes.onnx.ops import OnnxOps, Tensor
from torchloom.shape_lib.dtypes import INT64, DType
from torchloom.shape_lib.meta import ShapeError, TensorMeta, require
from torchloom.shape_lib.symbolic import Cond, Dim, Symbol, symbols_of


@dataclass(frozen=True)
class Form:
    """What several tensors have in common. A size in which they may differ is None."""

    dtype: DType
    sizes: tuple[Dim | None, ...]

    @classmethod
    def of(cls, x: Tensor) -> Self:
        return cls(x.dtype, tuple(x.shape))

    def is_like(self, other: "Form") -> bool:
        return self.dtype is other.dtype and len(self.sizes) == len(other.sizes)

    def joined(self, other: "Form") -> "Form":
        require(self.is_like(other), f"ranks and types must not vary, but are {self} and {other}")
        return Form(
            self.dtype, tuple(a if a == b else None for a, b in zip(self.sizes, other.sizes))
        )

    def before(self, mark: Symbol) -> "Form":
        """Without the sizes that came to be known after `mark` was made."""
        kept = (
            None if any(s.serial > mark.serial for s in symbols_of(n)) else n for n in self.sizes
        )
        return Form(self.dtype, tuple(kept))

    def zeros(self, ops: OnnxOps, *leading: int) -> Tensor:
        return ops.full([*leading, *(0 if n is None else n for n in self.sizes)], 0, self.dtype)

    def __str__(self) -> str:
        return (
            f"{self.dtype}[{', '.join(str(n) if isinstance(n, int) else '?' for n in self.sizes)}]"
        )


class TensorSequence:
    """ONNX's sequence of tensors."""


Value = Tensor | TensorSequence


@dataclass(frozen=True)
class Listed(TensorSequence):
    """A sequence whose length is static."""

    items: tuple[Tensor, ...]


@dataclass(frozen=True)
class Packed(TensorSequence):
    """Any other: the elements of its items end to end, and a row of sizes for each item."""

    elements: Tensor
    shapes: Tensor
    item: Form


@dataclass(frozen=True)
class Either:
    """The result of a branch whose sides differ in rank. Only the side that ran gave its tensor."""

    condition: Cond
    then: Value
    otherwise: Value

    def on(self, condition: Cond, is_true: bool) -> "Value | Either":
        """What is left of it where `condition` is known."""
        return self if condition is not self.condition else self.then if is_true else self.otherwise

    def __str__(self) -> str:
        return " or ".join(str(Carriage.of(x).forms[0]) for x in (self.then, self.otherwise))


def require_one_rank(x: object, name: str) -> None:
    if isinstance(x, Either):
        raise ShapeError(f"{name} must have one rank, but a condition makes it {x}")


def packed(ops: OnnxOps, sequence: TensorSequence, item: Form | None = None) -> Packed:
    """`item` says what an empty sequence would hold."""
    if isinstance(sequence, Packed):
        return sequence
    assert isinstance(sequence, Listed)
    items = sequence.items
    item = reduce(Form.joined, map(Form.of, items)) if items else item
    require(item is not None, "the sequence is empty")
    assert item is not None
    elements = (
        ops("cat", [flat(ops, x) for x in items], 0) if items else ops.full([0], 0, item.dtype)
    )
    sizes = ops.constant([size for x in items for size in x.shape], INT64)
    return Packed(elements, ops("view", sizes, [len(items), len(item.sizes)]), item)


@dataclass(frozen=True)
class Carriage:
    """How a value enters or leaves a region: as tensors, of which this says what is fixed.

    `forms` has the form of a tensor, those of a listed sequence, or that of a packed one's items.
    """

    kind: type
    forms: tuple[Form, ...]

    @classmethod
    def of(cls, x: Value | Either) -> Self:
        require_one_rank(x, "a subgraph's output")
        if isinstance(x, Listed):
            return cls(Listed, tuple(map(Form.of, x.items)))
        if isinstance(x, Packed):
            return cls(Packed, (x.item,))
        assert isinstance(x, TensorMeta)
        return cls(Tensor, (Form.of(x),))

    def joined(self, other: "Carriage") -> "Carriage":
        is_mixed = (self.kind is Tensor) != (other.kind is Tensor)
        require(not is_mixed, "a value must not be a tensor at one time and a sequence at another")
        if self.kind is other.kind and len(self.forms) == len(other.forms):
            return Carriage(self.kind, tuple(map(Form.joined, self.forms, other.forms)))
        return Carriage(Packed, (reduce(Form.joined, self.forms + other.forms),))

    def before(self, mark: Symbol) -> "Carriage":
        return Carriage(self.kind, tuple(form.before(mark) for form in self.forms))

    def holds(self, other: "Carriage") -> bool:
        """Whether `other`, which was joined from this, still travels in the same way."""
        return other.kind is not Packed or self == other

    def differs_in_rank(self, other: "Carriage") -> bool:
        if self.kind is not Tensor or other.kind is not Tensor:
            return False
        [ours], [theirs] = self.forms, other.forms
        return ours.dtype is theirs.dtype and not ours.is_like(theirs)

    def zeros(self, ops: OnnxOps) -> Sequence[Tensor]:
        return [form.zeros(ops) for form in self.forms]

    def tensors(self, ops: OnnxOps, x: Value) -> Sequence[Tensor]:
        if not isinstance(x, TensorSequence):
            return [x]
        if self.kind is Listed and isinstance(x, Listed):
            return x.items
        whole = packed(ops, x, self.forms[0])
        return [whole.elements, whole.shapes]

    def value(self, tensors: Iterator[Tensor]) -> Value:
        """Takes as many of `tensors` as it needs."""
        if self.kind is Packed:
            return Packed(next(tensors), next(tensors), self.forms[0])
        items = tuple(next(tensors) for _ in self.forms)
        return Listed(items) if self.kind is Listed else items[0]
