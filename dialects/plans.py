"""Plans: how a kernel is computed, as an attribute. `docs/schedules.md` explains each field."""

from dataclasses import MISSING, dataclass, fields
from typing import Any, Literal, get_type_hints

from xdsl.ir import Data, Operation
from xdsl.parser import AttrParser
from xdsl.printer import Printer
from xdsl.utils.hints import isa

from torchloom.base.errors import CompileError

PLAN = "torchloom.plan"
"""On a kernel, on an op that will join one, or on the function that a kernel became."""

Size = int | str
"""A number, or a formula over the kernel's sizes (`formulas.py`)."""
Loops = tuple[tuple[int, ...], ...]
"""For each loop from the outermost, the axes of the result that it runs through as one."""


@dataclass(frozen=True)
class Record:
    """Its text is the class's name in lower case and its fields, as `even<size = 64>`."""

    def __str__(self) -> str:
        given = (x for x in fields(self) if getattr(self, x.name) != x.default)
        text = ", ".join(f"{x.name} = {_as_text(getattr(self, x.name))}" for x in given)
        return f"{type(self).__name__.lower()}<{text}>"


@dataclass(frozen=True)
class Even(Record):
    """As many tiles as `size` needs, made equally long and rounded up to a `multiple`."""

    size: Size
    multiple: int = 1


TileSize = int | str | Even
"""A number is exact. A formula stands for `Even` of that size."""


@dataclass(frozen=True)
class Rows(Record):
    """A pass across the rows in memory: an output row combines whole input rows."""

    dim: int


@dataclass(frozen=True)
class Sliding(Record):
    """A pass along the rows that loads each tap of a window straight from the row."""

    dim: int
    splits_phases: bool = False
    """Whether a row is first stored as one part for each phase of the stride."""


@dataclass(frozen=True)
class Bands(Record):
    """A pass along the rows that transposes `registers` vectors of rows at a time."""

    dim: int
    registers: int


@dataclass(frozen=True)
class Pairs(Record):
    """A pass along rows of bytes that multiplies two taps at a time."""

    dim: int
    shuffles: bool | str = False
    """The condition under which it tries to shuffle the taps out of a row, and not to transpose."""
    window: int = 16
    """How many adjacent bytes one shuffle picks from."""
    picks_rows: bool | str = False
    """The condition under which it takes each tap of the next pass as a row, and no other rows."""


@dataclass(frozen=True)
class Diagonals(Record):
    """A pass along the rows that takes one load for each diagonal of the matrix of weights."""

    dim: int


Pass = Rows | Sliding | Bands | Pairs | Diagonals


@dataclass(frozen=True, kw_only=True)
class Plan(Record):
    when: bool | str = True
    """The condition on the sizes under which this alternative is taken."""


@dataclass(frozen=True, kw_only=True)
class TiledPlan(Plan):
    """For a CPU: threads share out tiles, and compute each with vectors."""

    tile: tuple[TileSize, ...]
    tiles_per_task: Size = 1
    lanes: int
    registers: int = 1
    """How many vectors of results are under way at once."""


@dataclass(frozen=True, kw_only=True)
class Pointwise(TiledPlan):
    loops: Loops
    vectorize: Literal["results", "terms", "few_terms"] = "results"
    """What the lanes hold: neighbouring results, or neighbouring terms of one reduction."""
    unrolled: tuple[int, ...] = ()
    """A short axis that is in no loop, if any. Its elements are computed together."""
    margins: tuple[int, ...] = ()
    """How many results at each end of a row are apart from the rest, if any. No vector has both."""


@dataclass(frozen=True, kw_only=True)
class Transposed(TiledPlan):
    loops: Loops
    along: int
    """The loop along which results are computed. They are written along the last."""


@dataclass(frozen=True, kw_only=True)
class Separable(TiledPlan):
    passes: tuple[Pass, ...]
    stores_input: bool = False
    """Whether a tile's input is computed once before the first pass, and not for each tap."""
    merges_channels: bool = False
    """Whether vectors of results take interleaved pixels and their channels as one axis."""
    merges_input: bool = False
    """The same for the vectors that fill a tile's scratch buffers."""


@dataclass(frozen=True, kw_only=True)
class Scatter(TiledPlan):
    pass


@dataclass(frozen=True, kw_only=True)
class Spread(TiledPlan):
    pass


@dataclass(frozen=True, kw_only=True)
class Sort(TiledPlan):
    most_counted: int = 0
    """Up to this many keys are each compared with all others. More are sorted by their digits."""


@dataclass(frozen=True, kw_only=True)
class Suppress(TiledPlan):
    pass


@dataclass(frozen=True, kw_only=True)
class ConvolutionPlan(TiledPlan):
    pixels: int
    """How many pixels have their sums in registers."""
    input_registers: int = 1
    """As `registers`, for copying a tile's padded input."""
    stores_sums: bool = True
    """Whether the rest of the kernel takes the sums from a buffer, and not from registers."""


@dataclass(frozen=True, kw_only=True)
class Direct(ConvolutionPlan):
    blocks: int
    """How many blocks of filters are summed before the rest of the kernel takes them."""
    channels: int = 0
    """How many channels all pixels go through before the next ones. 0 stands for all."""
    prefetches: int = 0
    """How many lines of the next weights are asked for with each channel."""
    transposes: Literal["nothing", "sums", "results"] = "nothing"
    """What is transposed in the cache, for a result whose channels are not innermost."""
    splits_pairs: bool = False
    """Whether large pairs of unsigned bytes are split, so that their products fit 16 bits."""
    starts_chain: bool = False
    """Whether each tile of pixels goes through the following kernels, up to the next product."""


@dataclass(frozen=True, kw_only=True)
class Winograd(Direct):
    patches: int
    """How many patches have their products in registers."""


@dataclass(frozen=True, kw_only=True)
class Depthwise(ConvolutionPlan):
    vectorize: Literal["channels", "pixels"] = "channels"
    unrolls_row: bool = True
    """Whether the taps along a row are unrolled, so that the pixels share their loads."""
    stores_input: bool = True
    """Whether a tile's input is copied with its padding first, and not read for each tap."""


@dataclass(frozen=True, kw_only=True)
class Grid(Plan):
    """For a GPU: neighbouring threads compute neighbouring results."""

    loops: Loops
    threads: int
    """Of a block."""
    team: int = 1
    """How many threads share the terms of one result."""
    results: int = 1
    """How many results one thread computes, spread over the loop `along`."""
    along: int = 0
    alignment: int = 1
    """What the distance between a thread's results is a multiple of."""
    adjacent: bool = False
    """Whether they are neighbours along that loop instead, so that their windows overlap."""
    lanes: int = 1
    vectorize: Literal["results", "terms"] = "results"
    """Whether the lanes are adjacent results along the last loop, or adjacent terms."""
    spacing: int = 1
    """How far apart a team's threads are. Those between them belong to neighbouring results."""
    parts: Size = 1
    """How many teams share the terms of one result."""
    row: tuple[int, ...] = ()
    """Axes in no loop. A team or a filter's thread computes all results along them."""


@dataclass(frozen=True, kw_only=True)
class Staged(Plan):
    """For a GPU: a block reads a tile in one order of its loops, and writes it in another."""

    loops: Loops
    threads: int
    tile: tuple[int, ...]
    reading: tuple[int, ...]
    """The loops as the tile is read, from the outermost."""
    sources: tuple[int, ...] = ()
    """Which of the kernel's reads go through shared memory. With none, its results do."""


_RECORDS: dict[str, Any] = {
    kind.__name__.lower(): kind
    for kind in (
        *(Pointwise, Transposed, Separable, Scatter, Spread, Sort, Suppress),
        *(Direct, Winograd, Depthwise, Grid, Staged),
        *(Even, Rows, Sliding, Bands, Pairs, Diagonals),
    )
}


@dataclass(frozen=True)
class PlanAttr(Data[tuple[Plan, ...]]):
    """`#loom.plan<a, b>`: the first alternative whose condition holds is taken."""

    name = "loom.plan"

    @classmethod
    def parse_parameter(cls, parser: AttrParser) -> tuple[Plan, ...]:
        position = parser.pos
        plans = parser.parse_comma_separated_list(parser.Delimiter.ANGLE, lambda: _parse(parser))
        if not plans or not all(isinstance(plan, Plan) for plan in plans):
            parser.raise_error("expected one or more plans, such as pointwise<...>", position)
        return tuple(plans)

    def print_parameter(self, printer: Printer) -> None:
        printer.print_string(f"<{', '.join(map(str, self.data))}>")


def plans_of(op: Operation) -> tuple[Plan, ...]:
    if (attribute := op.attributes.get(PLAN)) is None:
        return ()
    if not isinstance(attribute, PlanAttr):
        raise CompileError(f"{PLAN} must be a #loom.plan, but is {attribute}")
    return attribute.data


def _as_text(value: Any) -> str:
    if isinstance(value, tuple):
        return f"[{', '.join(map(_as_text, value))}]"
    if isinstance(value, str):
        return f'"{value}"'
    return str(value).lower() if isinstance(value, bool) else str(value)


def _parse(parser: AttrParser) -> Any:
    position = parser.pos
    if (truth := parser.parse_optional_boolean()) is not None:
        return truth
    if (number := parser.parse_optional_integer()) is not None:
        if not 0 <= number < 2**31:
            parser.raise_error("a plan's numbers must be from 0 to 2^31 - 1", position)
        return number
    if (text := parser.parse_optional_str_literal()) is not None:
        if not text.isprintable() or '"' in text or "\\" in text:
            parser.raise_error("a plan's strings must have no escapes", position)
        return text
    items = parser.parse_optional_comma_separated_list(
        parser.Delimiter.SQUARE, lambda: _parse(parser)
    )
    return _parse_record(parser) if items is None else tuple(items)


def _parse_record(parser: AttrParser) -> Any:
    start, name = parser.pos, parser.parse_identifier()
    if parser.parse_optional_punctuation("="):
        parser.raise_error(f"expected ']' before the field '{name}'", start)
    if (kind := _RECORDS.get(name)) is None:
        parser.raise_error(f"a plan has no '{name}', but only {', '.join(_RECORDS)}", start)
    types = get_type_hints(kind)

    def parse_field() -> tuple[str, Any]:
        position, key = parser.pos, parser.parse_identifier()
        if key not in types:
            parser.raise_error(
                f"{name} has no field '{key}', but only {', '.join(types)}", position
            )
        parser.parse_punctuation("=")
        if not isa(value := _parse(parser), types[key]):
            parser.raise_error(f"the field '{key}' of {name} cannot be {_as_text(value)}", position)
        return key, value

    given = dict(parser.parse_comma_separated_list(parser.Delimiter.ANGLE, parse_field))
    if missing := [x.name for x in fields(kind) if x.default is MISSING and x.name not in given]:
        parser.raise_error(f"{name} needs the field '{missing[0]}'", start)
    return kind(**given)
