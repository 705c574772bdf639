"""The structured ops that linalg lacks, and the attributes that torchloom puts on upstream ops."""

import math
from collections.abc import Sequence
from typing import Any, ClassVar

from xdsl.dialects.builtin import (
    ArrayAttr,
    IndexType,
    IntegerAttr,
    MemRefType,
    StringAttr,
    TensorType,
    UnitAttr,
    f64,
    i8,
    i64,
)
from xdsl.ir import Attribute, Dialect, SSAValue
from xdsl.irdl import (
    AttrSizedOperandSegments,
    IRDLOperation,
    irdl_op_definition,
    operand_def,
    opt_operand_def,
    opt_prop_def,
    prop_def,
    result_def,
    var_operand_def,
    var_result_def,
)
from xdsl.traits import SymbolTable
from xdsl.utils.exceptions import VerifyException

from torchloom.dialects.builtin_types import dtype_of, sizes_of
from torchloom.dialects.loom_axes import Axis, AxisAttr, AxisKind, Tables
from torchloom.dialects.loom_external import ExternalCallOp, ExternalOp
from torchloom.dialects.loom_vectors import DotOp, ExchangeOp, GatherRunsOp, PermuteOp
from torchloom.dialects.plans import PlanAttr
from torchloom.shape_lib.dtypes import BOOL, FLOAT32, FLOAT64, INT8, INT16, INT32, INT64

ORDER = "torchloom.order"
"""The axes in memory, from the outermost. The default is row-major.
It is on an argument or a result, on a torch op for its input, or on a kernel for its results."""
STRIDED = "torchloom.strided"
"""On an argument whose rows may lie apart in memory, as those of a crop do."""
VIEW = "torchloom.view"
"""On a kernel that need not run: its result is read where its source lies, with other strides."""
ROUNDED = "torchloom.rounded"
"""On a torch op whose result goes into a float that is rounded to an integer.
It is on a function's result if the caller may round that."""
UNFUSED = "torchloom.unfused"
"""On a resize, a quantile or an affine grid, from a PyTorch that rounds a position once more."""
ONE_THREAD = "torchloom.one_thread"
"""On a resize that eager would run with one thread, for which it may pick another kernel."""
RECTIFIED = "torchloom.rectified"
"""On a convolution of unsigned bytes, most of which are likely to be small, as after a ReLU.
It bears only on the choice of a plan."""
NAME = "torchloom.name"
"""On an argument: what the user calls it."""
UNSIGNED = "torchloom.unsigned"
"""On an argument or a result whose signless `i8` or `i16` is unsigned."""
SCALAR = "torchloom.scalar"
"""On an argument or a result whose 0-d tensor stands for a Python number."""
TARGET = "torchloom.target"
"""On a module: the name of the processor that it is lowered for, if not this one."""
WIDE = "torchloom.wide"
"""Marks a branch with equal sides, of which the first pays only if its buffers are aligned."""
BLOCK = "torchloom.block"
"""On a threaded loop for a GPU: each iteration is a block of this many threads."""
THREAD = "torchloom.thread"
"""On an `scf.parallel` in a block: each iteration is one of its threads. They wait for each other
between two such loops. What the block allocates is in shared memory."""
TEAM = "torchloom.team"
"""In stored text, on an `scf.parallel` in a block: it means `THREAD`, whatever its value."""
THREADED = "torchloom.threaded"
"""On an `scf.parallel` whose iterations are shared among threads."""
PREPARE = "torchloom.prepare"
"""The name of a function that runs once, before any call. It computes from constants alone.
On tensors, it returns what `loom.prepared` gives. As loops, it fills the uninitialized globals."""


_MOST_REDUCED = 256  # A tile holds all of a reduced axis, and must still fit in the cache.


class AnchorOp(IRDLOperation):
    """A primitive: an op with a schedule of its own, which the ops around it can join."""

    TAKES_READERS: ClassVar[bool] = True
    """Whether its schedule can compute a box of its results and pass each element on."""

    @property
    def streamed(self) -> Sequence[SSAValue]:
        """The operands whose elements it can compute as it goes. The others are in memory."""
        raise NotImplementedError

    @property
    def reducible(self) -> Sequence[int]:
        """The axes of its results that a reader in the same kernel may reduce over."""
        return ()


@irdl_op_definition
class SeparableOp(AnchorOp):
    """Reduces each output's taps along one axis after another: every filter and every pool.

    `combiner` is `sum`, `max`, `copy` or `argmax`. `copy` takes the one tap of each `lookup` axis.
    `argmax` has a second input and result: the payload of the first maximum, or of the last NaN.

    Inputs and weights are converted to the result's element type, in which the taps are combined.
    An input of `i8` is signed unless the op is marked `unsigned`.

    Axes are listed outermost first, and reduced last to first. Any other order will do unless the
    op `is_ordered`. One that is marked `ordered` also rounds each step of a sum as PyTorch does.
    A `reversible` op has an index after its tables. Unless that is 0, the order is first to last.
    """

    name = "loom.separable"
    inputs = var_operand_def(TensorType)
    tables = var_operand_def()
    outputs = var_operand_def(TensorType)
    res = var_result_def(TensorType)
    combiner = prop_def(StringAttr)
    axes = prop_def(ArrayAttr[AxisAttr])
    ordered = opt_prop_def(UnitAttr)
    reversible = opt_prop_def(UnitAttr)
    unsigned = opt_prop_def(UnitAttr)
    irdl_options = (AttrSizedOperandSegments(as_property=True),)
    assembly_format = (
        "(`ordered` $ordered^)? (`reversible` $reversible^)? (`unsigned` $unsigned^)?"
        " $combiner $axes `ins` `(` $inputs `:` type($inputs) `)`"
        " (`tables` `(` $tables^ `:` type($tables) `)`)?"
        " `outs` `(` $outputs `:` type($outputs) `)` attr-dict `->` type($res)"
    )

    @property
    def streamed(self) -> Sequence[SSAValue]:
        return self.inputs

    @property
    def reducible(self) -> Sequence[int]:
        own = [axis.data.dim for axis in self.axes]
        sizes = enumerate(sizes_of(self.res[0].type))
        return [
            dim for dim, size in sizes if dim not in own and (size or math.inf) <= _MOST_REDUCED
        ]

    def axes_with_tables(self) -> list[tuple[Axis, Tables | None, SSAValue | None]]:
        """Each axis, with its tables unless it is a window, and its weights if it has any."""
        operands, found = iter(self.tables), []
        for axis in (attribute.data for attribute in self.axes):
            own = dict(zip(axis.operands, operands))
            weights = own.pop("weights", None)
            found.append((axis, Tables(**{"last": own["first"], **own}) if own else None, weights))
        return found

    @property
    def is_ordered(self) -> bool:
        rounds = any(axis.data.is_fixed_point for axis in self.axes)
        return rounds or self.ordered is not None or self.combiner.data == "argmax"

    def verify_(self) -> None:
        count = {"sum": 1, "max": 1, "copy": 1, "argmax": 2}.get(self.combiner.data)
        if count is None:
            raise VerifyException(f"has no combiner {self.combiner}")
        if (
            len(self.inputs) != count
            or self.outputs.types != self.res.types
            or len(self.res) != count
        ):
            raise VerifyException(f"needs {count} of each: input, output, result like the output")
        axes = [attribute.data for attribute in self.axes]
        rank = len(sizes_of(self.inputs[0].type))
        dims = [axis.dim for axis in axes]
        if not dims or dims != sorted(set(dims)) or dims[-1] >= rank:
            raise VerifyException(f"needs increasing axes below rank {rank}")
        operands = [name for axis in axes for name in axis.operands]
        operands += ["forwards"] if self.reversible else []
        if len(operands) != len(self.tables):
            raise VerifyException(f"needs these tables for its axes: [{', '.join(operands)}]")
        if self.reversible and self.tables[-1].type != IndexType():
            raise VerifyException("needs an index after its tables to be reversible")
        if self.reversible and not all(axis.is_fixed_point for axis in axes):
            raise VerifyException("can be reversible only with fixed-point axes")
        _verify_unsigned(self)
        lookups = [axis.taps for axis in axes if axis.kind is AxisKind.LOOKUP]
        if lookups != [1] * len(axes) * (self.combiner.data == "copy"):
            raise VerifyException('needs lookup axes of one tap for "copy", and only for that')


@irdl_op_definition
class ConvolutionOp(AnchorOp):
    """Every convolution and matrix product: sliding windows along `axes`, summed over channels.

    The channels are the dimension before the first axis. The dimensions before that are the batch.
    The input and the weights are converted to the result's element type, in which they are summed.
    An input of `i8` is signed unless the op is marked `unsigned`.

    The weights have one of four forms. Their batch dimensions may have the size 1.
    - `unpacked`: [*batch, group, filter, *taps, channel].
    - Packed, if there is no mark: [*batch, group, block, *taps, channel, filter within the block].
      The last block of each group is filled up with zeros.
    - Packed for `loom.dot`, if they have one more dimension. That holds a run of 2 or 4 channels.
      The input and the weights are then bytes, the sums are `i32`, and `pairs_fit` is as there.
    - `depthwise`, with one filter for each channel: [*taps, channel].

    `winograd`, if given, is packed weights transformed, as [block, row, column, channel, filter].
    With runs of 2 channels it has those too. It is then `i16`, and doubled for each side of 4.
    """

    name = "loom.convolution"
    input = operand_def(TensorType)
    weights = operand_def(TensorType)
    winograd = opt_operand_def(TensorType)
    output = operand_def(TensorType)
    result = result_def(TensorType)
    axes = prop_def(ArrayAttr[AxisAttr])
    depthwise = opt_prop_def(UnitAttr)
    unpacked = opt_prop_def(UnitAttr)
    unsigned = opt_prop_def(UnitAttr)
    pairs_fit = opt_prop_def(UnitAttr)
    assembly_format = (
        "(`depthwise` $depthwise^)? (`unpacked` $unpacked^)? (`unsigned` $unsigned^)?"
        " (`pairs_fit` $pairs_fit^)? $axes `ins` `(` $input `,` $weights `:` type($input) `,`"
        " type($weights) `)` (`winograd` `(` $winograd^ `:` type($winograd) `)`)?"
        " `outs` `(` $output `:` type($output) `)` attr-dict `->` type($result)"
    )

    @property
    def streamed(self) -> Sequence[SSAValue]:
        return [self.input]

    @property
    def windows(self) -> list[Axis]:
        return [attribute.data for attribute in self.axes]

    @property
    def channel_dim(self) -> int:
        return len(sizes_of(self.input.type)) - len(self.axes) - 1

    @property
    def multiplies_bytes(self) -> bool:
        dtypes = [dtype_of(x.type) for x in (self.input, self.weights, self.result)]
        return dtypes == [INT8, INT8, INT32]

    @property
    def depth(self) -> int:
        """How many channels lie together in the packed weights, for one `loom.dot`."""
        weights = sizes_of(self.weights.type)
        return (weights[-1] or 0) if len(weights) == len(sizes_of(self.input.type)) + 4 else 1

    def verify_(self) -> None:
        rank, count = len(sizes_of(self.input.type)), len(self.axes)
        if count >= rank or [axis.dim for axis in self.windows] != list(range(rank - count, rank)):
            raise VerifyException("needs an axis for each dimension after the channels")
        if any(axis.kind is not AxisKind.WINDOW for axis in self.windows):
            raise VerifyException("needs axes that are windows")
        if sum(x is not None for x in (self.depthwise, self.unpacked, self.winograd)) > 1:
            raise VerifyException("may have only one of depthwise, unpacked and winograd")
        _verify_unsigned(self)
        weights = count + 1 if self.depthwise else rank + 2 if self.unpacked else rank + 3
        if self.depth != 1 and not (self.depthwise or self.unpacked):
            if self.depth not in (2, 4) or not self.multiplies_bytes:
                raise VerifyException("needs bytes, sums of i32 and 2 or 4 channels for loom.dot")
            if self.winograd and (self.depth, dtype_of(self.winograd.type)) != (2, INT16):
                raise VerifyException("needs runs of 2 channels and i16 for integers by winograd")
            weights += 1
        _verify_ranks(
            self, rank, weights, *[5 + (self.depth > 1)] * (self.winograd is not None), rank
        )


@irdl_op_definition
class ScatterOp(AnchorOp):
    """`output`, with each `updates[b, n]` in turn combined into `[b, positions[b, n]]`."""

    name = "loom.scatter"
    TAKES_READERS: ClassVar[bool] = False
    COMBINERS: ClassVar[tuple[str, ...]] = ("replace", "sum", "product", "max", "min")
    updates = operand_def(TensorType)
    positions = operand_def(TensorType)
    output = operand_def(TensorType)
    result = result_def(TensorType)
    combiner = prop_def(StringAttr)
    assembly_format = (
        "$combiner `ins` `(` $updates `,` $positions `:` type($updates) `,` type($positions) `)`"
        " `outs` `(` $output `:` type($output) `)` attr-dict `->` type($result)"
    )

    @property
    def streamed(self) -> Sequence[SSAValue]:
        return list(self.operands)

    @property
    def is_atomic(self) -> bool:
        """Whether a `loom.atomic` can apply its updates, in any order."""
        return AtomicOp.accepts(self.combiner.data, self.output.type)

    def verify_(self) -> None:
        if self.combiner.data not in self.COMBINERS:
            raise VerifyException(f"has no combiner {self.combiner}")
        _verify_ranks(self, 2, 2, 2)


@irdl_op_definition
class AtomicOp(IRDLOperation):
    """Combines an integer into an element of a buffer, while other threads may do so too."""

    name = "loom.atomic"
    value = operand_def()
    buffer = operand_def(MemRefType)
    index = operand_def(IndexType)
    combiner = prop_def(StringAttr)
    assembly_format = (
        "$combiner $value `,` $buffer `[` $index `]` attr-dict `:` type($value) `,` type($buffer)"
    )

    @staticmethod
    def accepts(combiner: str, type_: Attribute) -> bool:
        return combiner in ("sum", "max", "min") and dtype_of(type_) in (INT32, INT64)

    def verify_(self) -> None:
        buffer: Any = self.buffer.type
        if len(buffer.shape) != 1 or buffer.element_type != self.value.type:
            raise VerifyException("needs a flat buffer of its value's type")
        if not self.accepts(self.combiner.data, buffer):
            raise VerifyException('needs "sum", "max" or "min", and i32 or i64')


@irdl_op_definition
class SpreadOp(AnchorOp):
    """The transpose of sampling: each point adds its channels to the places of its taps.

    From zeros, `weights[b, tap, *point] * updates[b, channel, *point]` is added to
    `[b, channel, *place]`, for each point in turn and then each tap. `positions[b, tap, *point]`
    counts the places in row-major order. A tap whose position is outside is left out.
    """

    name = "loom.spread"
    MOST_TAPS: ClassVar[int] = 64
    updates = operand_def(TensorType)
    positions = operand_def(TensorType)
    weights = operand_def(TensorType)
    output = operand_def(TensorType)
    result = result_def(TensorType)
    assembly_format = (
        "`ins` `(` $updates `,` $positions `,` $weights `:` type($updates) `,` type($positions) `,`"
        " type($weights) `)` `outs` `(` $output `:` type($output) `)` attr-dict `->` type($result)"
    )

    @property
    def streamed(self) -> Sequence[SSAValue]:
        return [self.updates, self.positions, self.weights]

    def verify_(self) -> None:
        updates, positions, weights, output = (sizes_of(x.type) for x in self.operands)
        _verify_ranks(self, *[max(len(updates), 3)] * 3, max(len(output), 3))
        if positions != weights or (positions[0], updates[1], *positions[2:]) != tuple(updates):
            raise VerifyException("needs a position and a weight for each tap of each point")
        if output[:2] != updates[:2] or positions[1] not in range(1, self.MOST_TAPS + 1):
            raise VerifyException(
                f"needs an output with the updates' channels, and 1 to {self.MOST_TAPS} taps"
            )
        dtypes = {dtype_of(x.type) for x in (self.updates, self.weights, self.output)}
        if dtypes not in ({FLOAT32}, {FLOAT64}) or dtype_of(self.positions.type) not in (
            INT32,
            INT64,
        ):
            raise VerifyException("needs positions of i32 or i64, and all else of f32 or of f64")


@irdl_op_definition
class SuppressOp(AnchorOp):
    """Takes each of the `boxes` in turn, and gives whether it is kept.

    A box is dropped if its intersection over union with a kept box of its group is above the
    `threshold`, or if its group has `limit` kept boxes already. Equal `groups` must be adjacent.
    """

    name = "loom.suppress"
    TAKES_READERS: ClassVar[bool] = False
    boxes = operand_def(TensorType)
    groups = operand_def(TensorType)
    threshold = operand_def(f64)
    limit = operand_def(IndexType)
    output = operand_def(TensorType)
    result = result_def(TensorType)
    assembly_format = (
        "`above` $threshold `limit` $limit `ins` `(` $boxes `,` $groups `:` type($boxes) `,`"
        " type($groups) `)` `outs` `(` $output `:` type($output) `)` attr-dict `->` type($result)"
    )

    @property
    def streamed(self) -> Sequence[SSAValue]:
        return [self.boxes, self.groups]

    def verify_(self) -> None:
        _verify_ranks(self, 2, 1, 1)
        (count, corners), output = sizes_of(self.boxes.type), self.output.type
        if corners != 4 or not dtype_of(self.boxes.type).is_float:
            raise VerifyException("needs four floats for each box")
        if {sizes_of(self.groups.type), sizes_of(output)} != {(count,)}:
            raise VerifyException("needs a group and an output for each box")
        if dtype_of(output) is not BOOL:
            raise VerifyException("needs an output of i1")


@irdl_op_definition
class SortOp(AnchorOp):
    """The positions of the least `keys` of each row, in order, as many as `output` has columns.

    The keys are signed, so an `i1` that is set comes first. Equal keys keep their order.
    """

    name = "loom.sort"
    TAKES_READERS: ClassVar[bool] = False
    keys = operand_def(TensorType)
    output = operand_def(TensorType)
    result = result_def(TensorType)
    assembly_format = (
        "`ins` `(` $keys `:` type($keys) `)`"
        " `outs` `(` $output `:` type($output) `)` attr-dict `->` type($result)"
    )

    @property
    def streamed(self) -> Sequence[SSAValue]:
        return [self.keys]

    def verify_(self) -> None:
        _verify_ranks(self, 2, 2)
        keys, output = (dtype_of(x.type) for x in self.operands)
        if keys not in (BOOL, INT32, INT64) or output not in (INT32, INT64):
            raise VerifyException("needs keys of i1, i32 or i64, and an output of i32 or i64")
        (rows, length), (own_rows, count) = (sizes_of(x.type) for x in self.operands)
        if rows != own_rows or (length is not None and (count or 0) > length):
            raise VerifyException("needs an output with the keys' rows, and no more columns")


@irdl_op_definition
class PreparedOp(IRDLOperation):
    """The result at `position` of the function `PREPARE`. It is read like a constant."""

    name = "loom.prepared"
    result = result_def(TensorType)
    position = prop_def(IntegerAttr.constr(type=i64))
    assembly_format = "$position attr-dict `:` type($result)"

    @classmethod
    def of(cls, position: int, type_: Attribute) -> "PreparedOp":
        return cls(result_types=[type_], properties={"position": IntegerAttr(position, i64)})

    def verify_(self) -> None:
        function: Any = SymbolTable.lookup_symbol(self, PREPARE)
        types = function.function_type.outputs.data if hasattr(function, "function_type") else ()
        n = self.position.value.data
        if n not in range(len(types)) or types[n] != self.result.type:
            raise VerifyException(f"must name a result of @{PREPARE} that has its type")
        if function.is_ancestor(self):
            raise VerifyException(f"cannot be in @{PREPARE}")


def _verify_unsigned(op: SeparableOp | ConvolutionOp) -> None:
    if op.unsigned and getattr(op.operands[0].type, "element_type", None) != i8:
        raise VerifyException("can be unsigned only with an input of i8")


def _verify_ranks(op: AnchorOp, *ranks: int) -> None:
    if tuple(len(sizes_of(x.type)) for x in op.operands if isinstance(x.type, TensorType)) != ranks:
        raise VerifyException(f"needs operands of ranks {list(ranks)}")
    if op.operands[-1].type != op.results[0].type:
        raise VerifyException("needs a result like its output")


LOOM = Dialect(
    "loom",
    [
        SeparableOp,
        ConvolutionOp,
        ScatterOp,
        AtomicOp,
        SpreadOp,
        SortOp,
        SuppressOp,
        PreparedOp,
        ExternalOp,
        ExternalCallOp,
        DotOp,
        PermuteOp,
        GatherRunsOp,
        ExchangeOp,
    ],
    [AxisAttr, PlanAttr],
)
