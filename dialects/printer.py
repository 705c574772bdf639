"""IR as text."""

from io import StringIO

from xdsl.dialects.builtin import DenseIntOrFPElementsAttr
from xdsl.ir import Attribute, Operation
from xdsl.printer import Printer

from torchloom.dialects.builtin_types import array_of

_LONGEST_LISTED = 100


class _LoomPrinter(Printer):
    weights: dict[str, bytes] | None = None

    def print_attribute(self, attribute: Attribute) -> None:
        # xDSL would turn all of a weight's elements into Python numbers, and takes -0.0 for 0.0.
        if not isinstance(attribute, DenseIntOrFPElementsAttr):
            return super().print_attribute(attribute)
        array = array_of(attribute)
        if self.weights is not None and array.size:
            self.weights[name := f"weight_{len(self.weights)}"] = bytes(attribute.data.data)
            return self.print_string(f"dense_resource<{name}> : {attribute.type}")
        data = array.tobytes()
        is_splat = data == data[: array.itemsize] * array.size
        if is_splat or (array.size <= _LONGEST_LISTED and (array != array.flat[0]).any()):
            return super().print_attribute(attribute)
        self.print_string(f'dense<"0x{data.hex().upper()}"> : {attribute.type}')


def to_text(op: Operation, generic: bool = False, weights: dict[str, bytes] | None = None) -> str:
    """With `weights`, the text only names each tensor constant, and the data goes there."""
    printer = _LoomPrinter(stream := StringIO(), print_generic_format=generic)
    printer.weights = weights
    printer.print_op(op)
    return stream.getvalue() + "\n"
