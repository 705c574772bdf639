"""The registry of ops: one record for each, with its functions and the facts about it.

Each layer fills in its own part of a record, with `@rule`, `@decomposes` or `@lowers`. Facts are
keywords of those decorators, or of `declare`. A layer's package exports `OPS` with its part filled
in, so import it from `shape_lib.rules`, `passes.decompositions` or `lowering.linalg`.
"""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from enum import Enum, auto
from typing import Any, Literal

from torchloom.shape_lib.registry import Function


class Layout(Enum):
    """How eager's CPU kernel lays out an op's result. `capture/eager_layouts.py` applies it."""

    LIKE_INPUT = auto()  # channels last if the input is, and otherwise contiguous
    LIKE_IMAGE = auto()  # the same, but a uint8 image may stay interleaved in more cases
    LIKE_ONE_ROW = auto()  # as for a 2-D input of height 1
    LIKE_VOLUME = auto()  # as LIKE_INPUT, also for a 3-D input that has no batch axis
    VIEW = auto()  # the input's memory, with new strides for axes of size 1
    # Each of the rest belongs to one op, and may depend on its other arguments.
    CAT = auto()
    CONSTANT_PAD = auto()
    IM2COL = auto()
    PAD = auto()
    ROLL = auto()


class Reads(Enum):
    """The most that an op needs of its tensor arguments."""

    ELEMENTS = auto()
    SHAPE = auto()  # sizes, strides and dtype, as for `zeros_like`
    DTYPE = auto()  # as for `new_zeros`


class Twin(Enum):
    """When capture replaces a pool by a custom op (its twin), to keep its sizes dynamic."""

    NEVER = auto()
    IF_DYNAMIC = auto()
    ALWAYS = auto()


@dataclass(slots=True)
class Op:
    """An op has either a rule and a lowering, or a decomposition. The defaults suit most ops."""

    rule: Callable[..., Any] | None = None
    """Checks the arguments, and gives the result's shape and dtype."""
    lowering: Callable[..., Any] | None = None
    """Builds the result in linalg. An op on sizes and numbers needs none."""
    decomposition: Callable[..., Any] | None = None
    """Gives the result in terms of other ops."""
    gpu_lowering: Callable[..., Any] | None = None
    """Takes the place of `lowering` on a GPU."""
    gpu_decomposition: Callable[..., Any] | None = None
    """Is tried before `decomposition` on a GPU. It may give None."""

    # What the lowering takes besides the op's arguments.
    depends_on_layout: bool = False
    """Eager's values depend on the input's memory order. The lowering gets `input_order`."""
    depends_on_build: bool = False
    """Some builds of PyTorch fuse a step, and some do not. The lowering gets `is_unfused`."""
    has_exact_form: bool = False
    """The lowering can match eager's last bit, at a cost. It gets `is_rounded`, which says when."""

    # For the passes.
    rounds: bool = False
    """It rounds floats to whole numbers, so the last bit of its input matters."""
    is_cast: bool = False
    """It converts to another dtype, and so rounds if that is an integer type."""
    folds_constants: bool = False
    """What its decomposition computes from constants is computed at once, and so can be checked."""
    picks_elements: Literal[None, "by position", "greatest"] = None
    """Each element of its result is one of its first argument's, whatever their dtype."""
    averages: Literal[None, "windows", "adaptively"] = None
    """It is an average pool. An adaptive one's second argument is the size of its result."""
    is_identity: Callable[..., bool] | None = None
    """From the arguments after the first: whether a result of the input's type is the input."""

    # For capture from PyTorch.
    layout: Layout | None = None
    """Needed only where a fake tensor gets another layout than a real one."""
    reads: Reads = Reads.ELEMENTS
    reads_sizes_of: tuple[int, ...] = ()
    """It reads no element of these arguments, so a backward pass need not keep them."""
    may_be_view: bool = False
    """Eager gives a view or a copy, depending on the input's strides."""
    is_unmarked_view: bool = False
    """Eager always gives a view, but the schema does not say so."""
    float32_under_autocast: tuple[str, ...] = ()
    """Devices where autocast widens the input. Needed only if tracing hides the op from it."""
    pooled_axes: int = 0
    """For a pool, how many axes it reduces."""
    twin: Twin = Twin.NEVER
    prefers_eager: bool = False
    """Its rounding or its ties are up to eager's libraries. So eager computes it on constants."""
    eager_lacks: Callable[..., bool] | None = None
    """From the arguments: whether this is a form that we accept and eager does not."""

    # For torch.compile.
    is_resize: bool = False
    """It has a `.vec` overload, and PyTorch must be kept from decomposing either."""
    is_cheap_to_repeat: bool = False
    """It costs about as much as a copy, so a backward pass may repeat it, as a pointwise op."""
    gpu_lacks: bool = False
    """The GPU back end has no schedule of its own for it, so it is best left to PyTorch there."""
    gives_statistics: bool = False
    """A norm, or its backward op. With mixed dtypes, fake tensors misstate those of its results."""
    for_backward: tuple[int, ...] = ()
    """These results serve only eager's backward pass. Ours differ, so nothing may read them."""
    addresses_storage: bool = False
    """It depends on where a tensor lies in its storage."""


class OpTable(dict[str, Op]):
    """Maps a name such as "add.Tensor" to its record. An unknown name gives a blank record."""

    def __missing__(self, name: str) -> Op:
        return Op()


OPS = OpTable()


def declare(*names: str, **facts: Any) -> None:
    """Sets fields of each op's record. A field can be set only once."""
    blank = Op()
    for name in names:
        record = OPS.setdefault(name, Op())
        for field, value in facts.items():
            if getattr(record, field) != getattr(blank, field):
                raise ValueError(f"the {field} of '{name}' is declared twice")
            setattr(record, field, value)


@dataclass(frozen=True)
class Registrar:
    """A decorator that puts a function into one field of records: `@rule("floor", rounds=True)`."""

    field: str

    def __call__(self, *names: str, **facts: Any) -> Callable[[Function], Function]:
        def register(function: Function) -> Function:
            declare(*names, **{self.field: function}, **facts)
            return function

        return register

    def each(self, functions: Mapping[str, Callable[..., Any]], **facts: Any) -> None:
        """Registers a table of functions by their ops' names."""
        for name, function in functions.items():
            self(name, **facts)(function)


def always(*arguments: Any) -> bool:
    """A value for `is_identity`, if the op's arguments can change only its result's type."""
    return True
