"""The axes of a `loom.separable` or a `loom.convolution`: where each output's taps are."""

from dataclasses import dataclass
from enum import auto
from typing import Any, NamedTuple

from xdsl.ir import Data, SSAValue
from xdsl.parser import AttrParser
from xdsl.printer import Printer
from xdsl.utils.str_enum import StrEnum

from torchloom.shape_lib.symbolic import Dim


class AxisKind(StrEnum):
    """Where tap k of output o is along an axis. All but the windows look it up in `Tables`."""

    WINDOW = auto()
    """At `o * stride - padding + k * dilation`, for k below `taps`. Taps outside are left out."""
    WEIGHTED_WINDOW = auto()
    """As `WINDOW`, and multiplied by `weights[k]`."""
    LOOKUP = auto()
    """There is one tap, at `first[o]`."""
    RANGE = auto()
    """At `first[o] + k * dilation`, up to `last[o]`."""
    WEIGHTED = auto()
    """As `RANGE`, and multiplied by `weights[o, k]`."""
    FIXED_POINT = auto()
    """As `WEIGHTED`, for bytes and weights that fit 16 bits. The sum is shifted back to a byte.
    It must then fit 16 bits before it is clamped. `first[o]` is not negative, and a tap after
    `last[o]` has a weight of zero."""
    WIDE_FIXED_POINT = auto()
    """As `FIXED_POINT`, for weights that fit 32 bits."""


_OPERANDS = {
    AxisKind.WINDOW: (),
    AxisKind.LOOKUP: ("first",),
    AxisKind.RANGE: ("limit", "first", "last"),
    AxisKind.WEIGHTED: ("limit", "first", "last", "weights"),
    AxisKind.FIXED_POINT: ("limit", "first", "last", "weights", "shift"),
    AxisKind.WIDE_FIXED_POINT: ("limit", "first", "last", "weights", "shift"),
    AxisKind.WEIGHTED_WINDOW: ("weights",),
}


class Axis(NamedTuple):
    """How the taps of each output lie along dimension `dim` of the input."""

    dim: int
    taps: int = 0
    stride: int = 1
    padding: int = 0
    dilation: int = 1
    kind: AxisKind = AxisKind.WINDOW

    @property
    def operands(self) -> tuple[str, ...]:
        """What the op has operands for, in their order: the weights, and fields of `Tables`."""
        return _OPERANDS[self.kind]

    @property
    def is_window(self) -> bool:
        return "first" not in self.operands

    @property
    def is_fixed_point(self) -> bool:
        return "shift" in self.operands

    @property
    def extent(self) -> int:
        """How many inputs a window covers."""
        return (self.taps - 1) * self.dilation + 1

    def position(self, output: Dim, tap: Dim = 0) -> Dim:
        """Where a window's tap is. That may be outside the input."""
        return output * self.stride - self.padding + tap * self.dilation


class Tables(NamedTuple):
    """The operands of one axis. Neither `first` nor `last` ever decreases.

    If the axis has a number of `taps`, each output has that many, clamped to `0 .. last[o]`.
    Otherwise they end at `last[o]`, and there are at most `limit`.
    """

    first: SSAValue
    last: SSAValue
    limit: SSAValue | None = None
    shift: SSAValue | None = None


@dataclass(frozen=True)
class AxisAttr(Data[Axis]):
    """`#loom.axis<dim = 3, taps = 3, padding = 1>`, or `#loom.axis<dim = 3, kind = weighted>`"""

    name = "loom.axis"

    @classmethod
    def parse_parameter(cls, parser: AttrParser) -> Axis:
        def parse_field() -> tuple[str, Any]:
            position, key = parser.pos, parser.parse_identifier()
            if key not in (*Axis._fields, "tables"):
                parser.raise_error(f"an axis has no field '{key}'", position)
            parser.parse_punctuation("=")
            if key == "kind":
                return key, parser.parse_str_enum(AxisKind)
            number = parser.parse_integer(allow_negative=False)
            if key != "tables":
                return key, number
            # Text of format version 1 gives the number of operands in place of the kind.
            kinds = [kind for kind, operands in _OPERANDS.items() if len(operands) == number]
            if not kinds:
                parser.raise_error(f"no kind of axis has {number} tables", position)
            return "kind", kinds[0]

        fields = dict(parser.parse_comma_separated_list(parser.Delimiter.ANGLE, parse_field))
        return Axis(**{"dim": 0, **fields})

    def print_parameter(self, printer: Printer) -> None:
        fields = ({"dim": None, "kind": None} | self.data._asdict()).items()
        given = (
            f"{key} = {value}" for key, value in fields if value != Axis._field_defaults.get(key)
        )
        printer.print_string(f"<{', '.join(given)}>")
