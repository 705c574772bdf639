"""Groups items by an integer key, so that each result can gather the items that belong to it."""

from collections.abc import Callable, Sequence

from torchloom.lowering.builder.arithmetic import integer_type_for
from torchloom.lowering.builder.control import Builder
from torchloom.lowering.builder.tensors import Tensor
from torchloom.lowering.builder.values import Value
from torchloom.shape_lib.dtypes import FLOAT32, INT32
from torchloom.shape_lib.meta import Ranked
from torchloom.shape_lib.symbolic import Dim


def bisect(b: Builder, count: Value | int, precedes: Callable[[Value], Value]) -> Value:
    """For how many of the numbers below `count` `precedes` holds. Those must come first.

    It may also be asked about `count` itself, and that answer is ignored.
    """

    def halve(_: Dim, low: Value, high: Value) -> list[Value]:
        middle = low + ((high - low) >> 1)
        goes_up = precedes(middle) & (low < high)
        return [b.select(goes_up, middle + 1, low), b.select(goes_up, high, middle)]

    if isinstance(count, int):
        steps: Dim = count.bit_length()
        count = b.constant(count, integer_type_for(count))
    else:
        exponent = (count.to(FLOAT32).bitcast(INT32) >> 23) - 126
        steps = b.index(exponent.maximum(0), 0, count.dtype.bits)
    return b.fold(steps, [b.constant(0, count.dtype), count], halve)[0]


class Segments:
    """The items of each row of `keys`, by their keys below `count`. Other items are left out."""

    def __init__(self, keys: Tensor, count: Dim) -> None:
        b, (rows, length) = keys.builder, keys.shape
        self.order = order = b.sort(keys, length)

        def start(row: Dim, key: Dim) -> Value:
            def precedes(place: Value) -> Value:
                return keys[row, self._index(order[row, self._index(place)])] < key

            items = length if isinstance(length, int) else b.value(length, order.dtype)
            return bisect(b, items, precedes)

        self.starts = b.tabulate(Ranked((rows, count + 1), order.dtype), start)

    def fold(
        self, row: Dim, key: Dim, initial: Sequence[Value], step: Callable[..., Sequence[Value]]
    ) -> list[Value]:
        """Runs `step(item, *state)` for each item with that key, in the order of the row."""
        b, first = self.order.builder, self.starts[row, key]

        def take(n: Dim, *state: Value) -> Sequence[Value]:
            return step(self._index(self.order[row, self._index(first + n)]), *state)

        return b.fold(b.index(self.starts[row, key + 1] - first, 0), initial, take)

    def _index(self, item: Value) -> Dim:
        last = self.order.shape[1] - 1
        return self.order.builder.index(item.clamp(0, last), 0, last)
