"""Groups items by an integer key, so that each result can gather the items that belong to it."""

from collections.abc import Callable, Sequence

from torchloom.lowering.builder.arithmetic import integer_type_for
from torchloom.lowering.builder.tensors import Tensor
from torchloom.lowering.builder.values import Value
from torchloom.shape_lib.meta import Ranked
from torchloom.shape_lib.symbolic import Dim, bounds, choose


class Segments:
    """The items of each row of `keys`, by their keys below `count`. Other items are left out."""

    def __init__(self, keys: Tensor, count: Dim) -> None:
        b, (rows, length) = keys.builder, keys.shape
        self.order = order = b.sort(keys, length)
        dtype = integer_type_for(length + 1)
        halvings = int(min(bounds(length)[1], 2**48)).bit_length()

        def start(row: Dim, key: Dim) -> Value:
            def halve(_: Dim, low: Value, high: Value) -> list[Value]:
                middle = low + ((high - low) >> 1)
                item = order[row, b.index(middle.clamp(0, length - 1), 0, length - 1)]
                precedes = (keys[row, self._index(item)] < key) & (low < high)
                return [b.select(precedes, middle + 1, low), b.select(precedes, high, middle)]

            ends = [b.constant(0, dtype), b.value(length, dtype)]
            return b.fold(choose(length > 0, halvings, 0), ends, halve)[0]

        self.starts = b.tabulate(Ranked((rows, count + 1), dtype), start)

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
