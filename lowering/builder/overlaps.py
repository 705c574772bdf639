"""How much two boxes overlap. Each step rounds as in torchvision and in ONNX Runtime."""

from collections.abc import Sequence
from typing import NamedTuple

from torchloom.lowering.builder.values import Value


def greater(a: Value, b: Value) -> Value:
    """`b` if either is NaN. That takes one instruction, where `maximum` takes three."""
    return a.builder.select(a > b, a, b)


def lesser(a: Value, b: Value) -> Value:
    return a.builder.select(a < b, a, b)


class Rectangle(NamedTuple):
    left: Value
    top: Value
    right: Value
    bottom: Value
    area: Value

    @classmethod
    def of(cls, corners: Sequence[Value]) -> "Rectangle":
        left, top, right, bottom = corners
        return cls(left, top, right, bottom, (right - left) * (bottom - top))

    def overlap(self, other: "Rectangle") -> Value:
        """The intersection over the union. A NaN in a corner reaches it through the area."""
        zero = self.area.builder.constant(0, self.area.dtype)
        width = lesser(self.right, other.right) - greater(self.left, other.left)
        height = lesser(self.bottom, other.bottom) - greater(self.top, other.top)
        shared = greater(width, zero) * greater(height, zero)
        return shared / (self.area + other.area - shared)
